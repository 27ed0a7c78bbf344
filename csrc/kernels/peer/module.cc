#include "kernels/peer/peer.h"

namespace pmd {

PMD_DEFINE_MODULE(peer, PeerModule, OpenPeerChannel);

}  // namespace pmd

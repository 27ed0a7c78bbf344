// What a rank shares besides its inbox: this block, then one header per rank.
#pragma once

#include "kernels/peer/peer.h"

namespace pmd {

struct PeerControl {
  // Written by the other ranks. A rank is at most one barrier ahead, so two slots are enough.
  uint64_t flags[2][kMaxPeers];

  // Only this rank writes the rest. The epoch is on the device, so that replays of a CUDA graph
  // advance it.
  alignas(128) uint64_t epoch;
  int32_t fault;
  int32_t may_send;  // tokens: all, or none after a barrier that failed
  int32_t num_received;
  PeerControl* controls[kMaxPeers];
  char* inboxes[kMaxPeers];

  PMD_HOST_DEVICE int32_t* HeaderFrom(int rank, int num_ranks) {
    return reinterpret_cast<int32_t*>(this + 1) + rank * HeaderWords(num_ranks);
  }
  static int64_t Bytes(int num_ranks) {
    return sizeof(PeerControl) + 4 * num_ranks * HeaderWords(num_ranks);
  }
};

}  // namespace pmd

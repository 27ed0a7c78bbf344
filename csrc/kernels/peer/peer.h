// The peer transport's channel between the GPUs of one host. Each rank has an inbox, a buffer that
// the other ranks map and access directly. Each exchange is one round: barrier, write, barrier,
// read. docs/peer.md gives the protocol and its proof.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/common/module.h"
#include "kernels/exchange/exchange.h"

namespace pmd {

constexpr int kMaxPeers = 64;
// What PeerChannel::Export returns: two CUDA IPC handles, then the PCI bus id of the GPU.
constexpr int kExportBytes = 160;

// Why a channel stopped for good. A fault code is kind * kMaxPeers + the rank at fault, or 0.
enum PeerFault { kNoFault, kTimedOut, kOutOfStep };

// What a dispatch leaves on the device for its combine and its backward passes.
struct PeerRoute {
  int32_t is_void;  // a rank refused or disagreed, so no rank moves anything along this route
  int32_t num_received;
  int32_t serial;  // tells routes apart
  // For each rank: add this to a row of the send buffer to get its row in that rank's inbox.
  int32_t first_row[kMaxPeers];
};

struct BarrierArgs {
  uint32_t tag = 0;            // what the round is; ranks that differ are out of step
  PeerRoute* route = nullptr;  // optional
  // The first barrier of a dispatch also exchanges headers, and computes `route` from them.
  const Header* header = nullptr;
  int32_t* headers = nullptr;  // one per rank
  int num_experts = 0;
  bool opens_route = false;  // in both barriers of a dispatch, which run even if it is void
};

// One rank's end of a channel. Its methods are virtual because they live in the `peer` module.
class PeerChannel {
 public:
  virtual ~PeerChannel() = default;
  PeerChannel(const PeerChannel&) = delete;
  PeerChannel& operator=(const PeerChannel&) = delete;

  // What the other ranks need in order to connect.
  virtual std::string Export() const = 0;
  // Takes every rank's Export(), end to end, or channels of this process. Throws if this rank's GPU
  // has no native atomics to another's, since the barrier relies on them.
  virtual void Connect(const std::string& exports) = 0;
  virtual void Connect(const std::vector<const PeerChannel*>& channels) = 0;

  // CUDA forbids freeing memory that another process still maps. So once connected, the destructor
  // frees an inbox only after one of the next two calls.
  //
  // Unmaps the other ranks' inboxes, then waits at a barrier until they have unmapped this one. The
  // flags of that last barrier are never freed.
  virtual void Leave(const CudaContext& ctx, int64_t timeout_ns) = 0;
  // Undoes Connect before any round. All ranks must meet between this and the destructor.
  virtual void Disconnect() = 0;

  // These enclose each round, so that rounds run one after another even on different streams.
  virtual void BeginRound(const CudaContext& ctx) = 0;
  virtual void EndRound(const CudaContext& ctx) = 0;
  virtual void Barrier(const CudaContext& ctx, const BarrierArgs& args,
                       int64_t timeout_ns) const = 0;
  // Rewrites `row_map`, from rows of a send buffer to rows of the inboxes.
  virtual void AddressInboxes(const CudaContext& ctx, const PeerRoute* route,
                              const int32_t* send_ranks, int64_t num_slots,
                              int32_t* row_map) const = 0;
  // Blocks the host until the last round has ended.
  virtual void Drain() const = 0;

  // A map from this rank's tokens to the inboxes, to be used after a barrier. A write through it
  // does nothing if that barrier failed.
  virtual RowMap ToInboxes(RowMap map, bool writes) const = 0;
  // Points to the number of tokens in this rank's inbox, on the device: 0 if that barrier failed.
  virtual const int32_t* num_received() const = 0;
  virtual char* inbox() const = 0;
  // A PeerFault code, as of the last barrier that has run. It does not block.
  virtual int fault() const = 0;

  int rank() const { return rank_; }
  int num_ranks() const { return num_ranks_; }
  int device() const { return device_; }
  int64_t max_tokens() const { return max_tokens_; }
  int64_t inbox_tokens() const { return max_tokens_ * num_ranks_; }
  int64_t token_bytes() const { return token_bytes_; }

 protected:
  PeerChannel(int rank, int num_ranks, int64_t max_tokens, int64_t token_bytes)
      : rank_(rank), num_ranks_(num_ranks), max_tokens_(max_tokens), token_bytes_(token_bytes) {}

  int rank_, num_ranks_, device_ = 0;
  int64_t max_tokens_, token_bytes_;
};

// On the current GPU. An inbox holds `num_ranks * max_tokens` tokens of `token_bytes`.
std::shared_ptr<PeerChannel> OpenPeerChannel(int rank, int num_ranks, int64_t max_tokens,
                                             int64_t token_bytes);

struct PeerModule {
  decltype(&OpenPeerChannel) open;
};
PMD_DECLARE_MODULE(peer, PeerModule);

}  // namespace pmd

// A channel between the GPUs of one host. Each rank has an inbox that the others can reach, and
// every round is: barrier, write, barrier, read. docs/peer.md gives the protocol and its proof.
#pragma once

#include <string>
#include <vector>

#include "kernels/exchange/exchange.h"

namespace pmd {

constexpr int kMaxPeers = 64;
constexpr int kIpcHandleBytes = 128;  // one handle for the flags, one for the inbox

// Why a channel stopped for good: kind * kMaxPeers + the rank to blame, or 0.
enum PeerFault { kNoFault, kTimedOut, kOutOfStep };

// What a dispatch leaves on the device for the rounds that follow its route.
struct PeerRoute {
  int32_t is_void;  // a rank refused or disagreed, so no rank moves anything along this route
  int32_t num_received;
  int32_t serial;  // tells routes apart
  int32_t
      first_row[kMaxPeers];  // of this rank's tokens in each inbox, less that of the send buffer
};

struct BarrierArgs {
  uint32_t tag = 0;            // what the round is; ranks that differ are out of step
  PeerRoute* route = nullptr;  // optional
  // The first barrier of a dispatch also swaps headers, and from them fills in `route`.
  const Header* header = nullptr;
  int32_t* headers = nullptr;  // one per rank
  int num_experts = 0;
  bool opens_route = false;  // in both barriers of a dispatch, which run even if it is void
};

class PeerChannel {
 public:
  // On the current GPU. An inbox holds `num_ranks * max_tokens` tokens of `token_bytes`.
  PeerChannel(int rank, int num_ranks, int64_t max_tokens, int64_t token_bytes);
  ~PeerChannel();
  PeerChannel(const PeerChannel&) = delete;
  PeerChannel& operator=(const PeerChannel&) = delete;

  std::string Export() const;
  // From every rank's Export(), end to end, or from channels of this process.
  void Connect(const std::string& exports);
  void Connect(const std::vector<const PeerChannel*>& channels);

  // CUDA forbids freeing memory that another process still maps. So the destructor frees only what
  // one of these has given back.
  // Unmaps the other inboxes, and meets their ranks, which have then unmapped this one. The flags
  // for that meeting are never freed.
  void Leave(const CudaContext& ctx, int64_t timeout_ns);
  // Undoes Connect before any round. All ranks must meet between this and the destructor.
  void Disconnect();

  // Rounds must run one after another, even on different streams.
  void BeginRound(const CudaContext& ctx);
  void EndRound(const CudaContext& ctx);
  void Barrier(const CudaContext& ctx, const BarrierArgs& args, int64_t timeout_ns) const;
  // Turns rows of a send buffer into rows of the inboxes.
  void AddressInboxes(const CudaContext& ctx, const PeerRoute* route, const int32_t* send_ranks,
                      int64_t num_slots, int32_t* row_map) const;
  // Waits for the last round, with the host.
  void Drain() const;

  // Valid after a barrier. A map from this rank's tokens to the inboxes; a write through it does
  // nothing if that barrier failed.
  RowMap ToInboxes(RowMap map, bool writes) const;
  // The tokens in this rank's inbox, on the device: 0 if that barrier failed.
  const int32_t* num_received() const;

  char* inbox() const { return inbox_.mine; }
  int rank() const { return rank_; }
  int num_ranks() const { return num_ranks_; }
  int device() const { return device_; }
  int64_t max_tokens() const { return max_tokens_; }
  int64_t inbox_tokens() const { return max_tokens_ * num_ranks_; }
  int64_t token_bytes() const { return token_bytes_; }
  // As of the last barrier that has run. Waits for nothing.
  int fault() const { return *static_cast<volatile int32_t*>(fault_); }

 private:
  // One allocation on each rank.
  struct Shared {
    char* mine = nullptr;
    std::vector<void*> opened;
    bool is_lent = false;  // other processes may map `mine`

    void Allocate(int64_t bytes);
    char* Open(const char* handle, int rank);
    void CloseOpened();
  };

  void Release();
  void Install(const std::vector<char*>& controls, const std::vector<char*>& inboxes);

  int rank_, num_ranks_, device_ = 0, shift_ = 0;
  int64_t max_tokens_, token_bytes_;
  Shared control_, inbox_;
  int32_t* fault_ = nullptr;    // pinned
  void* last_round_ = nullptr;  // an event
  void* last_stream_ = nullptr;
};

}  // namespace pmd

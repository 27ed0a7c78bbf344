// The PeerChannel whose ranks map each other's memory through CUDA IPC.
#pragma once

#include "kernels/peer/peer.h"

namespace pmd {

class IpcChannel final : public PeerChannel {
 public:
  IpcChannel(int rank, int num_ranks, int64_t max_tokens, int64_t token_bytes);
  ~IpcChannel() override;

  std::string Export() const override;
  void Connect(const std::string& exports) override;
  void Connect(const std::vector<const PeerChannel*>& channels) override;
  void Leave(const CudaContext& ctx, int64_t timeout_ns) override;
  void Disconnect() override;

  void BeginRound(const CudaContext& ctx) override;
  void EndRound(const CudaContext& ctx) override;
  void Barrier(const CudaContext& ctx, const BarrierArgs& args, int64_t timeout_ns) const override;
  void AddressInboxes(const CudaContext& ctx, const PeerRoute* route, const int32_t* send_ranks,
                      int64_t num_slots, int32_t* row_map) const override;
  void Drain() const override;

  RowMap ToInboxes(RowMap map, bool writes) const override;
  const int32_t* num_received() const override;
  char* inbox() const override { return inbox_.mine; }
  int fault() const override { return *static_cast<volatile int32_t*>(fault_); }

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

  int shift_ = 0;  // an inbox has at most 2^shift_ rows
  std::string bus_id_;
  Shared control_, inbox_;
  int32_t* fault_ = nullptr;    // pinned
  void* last_round_ = nullptr;  // an event
  void* last_stream_ = nullptr;
};

}  // namespace pmd

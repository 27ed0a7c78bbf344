// A channel's memory, and the order of its rounds.
#include <cstring>

#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/peer_arena.cuh"
#include "kernels/runtime.h"

namespace pmd {
namespace {

static_assert(sizeof(cudaIpcMemHandle_t) == kIpcHandleBytes);

cudaEvent_t AsEvent(void* event) { return static_cast<cudaEvent_t>(event); }
PeerControl* AsControl(char* arena) { return reinterpret_cast<PeerControl*>(arena); }

}  // namespace

// The arena comes from cudaMalloc, not from a pool: IPC shares whole allocations.
PeerChannel::PeerChannel(int rank, int num_ranks, int64_t max_tokens, int64_t token_bytes)
    : rank_(rank), num_ranks_(num_ranks), max_tokens_(max_tokens), token_bytes_(token_bytes) {
  while ((int64_t{1} << shift_) < inbox_tokens()) ++shift_;
  try {
    const int64_t shared_bytes = PeerControl::InboxOffset(num_ranks);
    CheckCuda(cudaGetDevice(&device_), "finding the current GPU");
    CheckCuda(cudaMalloc(&arena_, shared_bytes + inbox_tokens() * token_bytes),
              "allocating an inbox");
    CheckCuda(cudaMemset(arena_, 0, shared_bytes), "clearing the flags");
    CheckCuda(cudaHostAlloc(&fault_, sizeof(*fault_), cudaHostAllocPortable | cudaHostAllocMapped),
              "allocating pinned memory");
    *fault_ = kNoFault;
    CheckCuda(cudaEventCreateWithFlags(reinterpret_cast<cudaEvent_t*>(&last_round_),
                                       cudaEventDisableTiming),
              "making an event");
    CheckCuda(cudaStreamSynchronize(nullptr), "clearing the flags");
  } catch (...) {
    Release();
    throw;
  }
}

PeerChannel::~PeerChannel() { Release(); }

void PeerChannel::Release() {
  for (void* arena : opened_) cudaIpcCloseMemHandle(arena);
  if (last_round_) cudaEventDestroy(AsEvent(last_round_));
  if (arena_) cudaFree(arena_);
  if (fault_) cudaFreeHost(fault_);
  cudaGetLastError();
}

std::string PeerChannel::Export() const {
  cudaIpcMemHandle_t handle{};
  if (num_ranks_ > 1) CheckCuda(cudaIpcGetMemHandle(&handle, arena_), "sharing an inbox");
  return {handle.reserved, sizeof(handle)};
}

void PeerChannel::Connect(const std::string& exports) {
  std::vector<char*> arenas(num_ranks_, arena_);
  for (int rank = 0; rank < num_ranks_; ++rank) {
    if (rank == rank_) continue;
    cudaIpcMemHandle_t handle;
    std::memcpy(&handle, &exports.at(rank * sizeof(handle)), sizeof(handle));
    void* arena;
    CheckCuda(cudaIpcOpenMemHandle(&arena, handle, cudaIpcMemLazyEnablePeerAccess),
              ("opening the inbox of rank " + std::to_string(rank)).c_str());
    opened_.push_back(arena);
    arenas[rank] = static_cast<char*>(arena);
  }
  Install(arenas);
}

void PeerChannel::Connect(const std::vector<const PeerChannel*>& channels) {
  std::vector<char*> arenas;
  for (const PeerChannel* channel : channels) arenas.push_back(channel->arena_);
  Install(arenas);
}

// Copies only the tables: a faster rank may already have written its flag.
void PeerChannel::Install(const std::vector<char*>& arenas) {
  std::vector<char*> inboxes;
  for (char* arena : arenas) inboxes.push_back(arena + PeerControl::InboxOffset(num_ranks_));
  const size_t bytes = sizeof(char*) * arenas.size();
  PeerControl* control = AsControl(arena_);
  CheckCuda(cudaMemcpy(control->controls, arenas.data(), bytes, cudaMemcpyDefault), "connecting");
  CheckCuda(cudaMemcpy(control->inboxes, inboxes.data(), bytes, cudaMemcpyDefault), "connecting");
  CheckCuda(cudaStreamSynchronize(nullptr), "connecting");
}

void PeerChannel::BeginRound(const CudaContext& ctx) {
  if (ctx.stream == last_stream_ || IsCapturing(ctx)) return;
  CheckCuda(cudaStreamWaitEvent(StreamOf(ctx), AsEvent(last_round_)), "ordering two rounds");
}

void PeerChannel::EndRound(const CudaContext& ctx) {
  if (IsCapturing(ctx)) return;
  CheckCuda(cudaEventRecord(AsEvent(last_round_), StreamOf(ctx)), "marking a round's end");
  last_stream_ = ctx.stream;
}

void PeerChannel::Drain() const {
  CheckCuda(cudaEventSynchronize(AsEvent(last_round_)), "waiting for a round");
}

RowMap PeerChannel::ToInboxes(RowMap map, bool writes) const {
  map.num_rows = int64_t{num_ranks_} << shift_;
  map.peer = {writes ? &AsControl(arena_)->may_send : nullptr, nullptr, AsControl(arena_)->inboxes,
              shift_};
  return map;
}

const int32_t* PeerChannel::num_received() const { return &AsControl(arena_)->num_received; }

char* PeerChannel::inbox() const { return arena_ + PeerControl::InboxOffset(num_ranks_); }

}  // namespace pmd

// A channel's memory, and the order of its rounds.
#include <cstring>

#include "kernels/common/launch.cuh"
#include "kernels/common/runtime.h"
#include "kernels/peer/control.cuh"

namespace pmd {
namespace {

static_assert(2 * sizeof(cudaIpcMemHandle_t) == kIpcHandleBytes);

cudaEvent_t AsEvent(void* event) { return static_cast<cudaEvent_t>(event); }
PeerControl* AsControl(char* memory) { return reinterpret_cast<PeerControl*>(memory); }

}  // namespace

// From cudaMalloc and not from a pool, in whole pages of 2 MiB: IPC shares nothing smaller.
void PeerChannel::Shared::Allocate(int64_t bytes) {
  CheckCuda(cudaMalloc(&mine, RoundUp(bytes, 2 << 20)), "allocating an inbox");
}

char* PeerChannel::Shared::Open(const char* handle, int rank) {
  cudaIpcMemHandle_t aligned;
  std::memcpy(&aligned, handle, sizeof(aligned));
  void* theirs;
  CheckCuda(cudaIpcOpenMemHandle(&theirs, aligned, cudaIpcMemLazyEnablePeerAccess),
            ("opening the inbox of rank " + std::to_string(rank)).c_str());
  opened.push_back(theirs);
  return static_cast<char*>(theirs);
}

void PeerChannel::Shared::CloseOpened() {
  for (void* theirs : opened) cudaIpcCloseMemHandle(theirs);
  opened.clear();
}

PeerChannel::PeerChannel(int rank, int num_ranks, int64_t max_tokens, int64_t token_bytes)
    : rank_(rank), num_ranks_(num_ranks), max_tokens_(max_tokens), token_bytes_(token_bytes) {
  while ((int64_t{1} << shift_) < inbox_tokens()) ++shift_;
  try {
    CheckCuda(cudaGetDevice(&device_), "finding the current GPU");
    control_.Allocate(PeerControl::Bytes(num_ranks));
    inbox_.Allocate(inbox_tokens() * token_bytes);
    CheckCuda(cudaMemset(control_.mine, 0, PeerControl::Bytes(num_ranks)), "clearing the flags");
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
  for (Shared* shared : {&control_, &inbox_}) {
    shared->CloseOpened();
    if (shared->mine && !shared->is_lent) cudaFree(shared->mine);
  }
  if (last_round_) cudaEventDestroy(AsEvent(last_round_));
  if (fault_) cudaFreeHost(fault_);
  cudaGetLastError();
}

std::string PeerChannel::Export() const {
  std::string handles;
  for (char* mine : {control_.mine, inbox_.mine}) {
    cudaIpcMemHandle_t handle{};
    if (num_ranks_ > 1) CheckCuda(cudaIpcGetMemHandle(&handle, mine), "sharing an inbox");
    handles.append(handle.reserved, sizeof(handle));
  }
  return handles;
}

void PeerChannel::Connect(const std::string& exports) {
  control_.is_lent = inbox_.is_lent = num_ranks_ > 1;
  std::vector<char*> controls(num_ranks_, control_.mine), inboxes(num_ranks_, inbox_.mine);
  for (int rank = 0; rank < num_ranks_; ++rank) {
    if (rank == rank_) continue;
    const char* handles = &exports.at(rank * kIpcHandleBytes);
    controls[rank] = control_.Open(handles, rank);
    inboxes[rank] = inbox_.Open(handles + sizeof(cudaIpcMemHandle_t), rank);
  }
  Install(controls, inboxes);
}

void PeerChannel::Connect(const std::vector<const PeerChannel*>& channels) {
  std::vector<char*> controls, inboxes;
  for (const PeerChannel* channel : channels) {
    controls.push_back(channel->control_.mine);
    inboxes.push_back(channel->inbox_.mine);
  }
  Install(controls, inboxes);
}

void PeerChannel::Leave(const CudaContext& ctx, int64_t timeout_ns) {
  // Replayed graphs may use the inboxes too, and the event of the last round does not cover them.
  CheckCuda(cudaDeviceSynchronize(), "waiting for the last round");
  inbox_.CloseOpened();
  Barrier(ctx, {}, timeout_ns);
  CheckCuda(cudaStreamSynchronize(StreamOf(ctx)), "meeting the other ranks");
  if (fault() == kNoFault) inbox_.is_lent = false;
}

void PeerChannel::Disconnect() {
  for (Shared* shared : {&control_, &inbox_}) {
    shared->CloseOpened();
    shared->is_lent = false;
  }
}

// Copies only the tables: a faster rank may already have written its flag.
void PeerChannel::Install(const std::vector<char*>& controls, const std::vector<char*>& inboxes) {
  const size_t bytes = sizeof(char*) * controls.size();
  PeerControl* control = AsControl(control_.mine);
  CheckCuda(cudaMemcpy(control->controls, controls.data(), bytes, cudaMemcpyDefault), "connecting");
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
  map.peer = {writes ? &AsControl(control_.mine)->may_send : nullptr, nullptr,
              AsControl(control_.mine)->inboxes, shift_};
  return map;
}

const int32_t* PeerChannel::num_received() const { return &AsControl(control_.mine)->num_received; }

}  // namespace pmd

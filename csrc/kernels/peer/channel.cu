// A channel's memory, and the order of its rounds.
#include <cstring>

#include "kernels/common/launch.cuh"
#include "kernels/common/runtime.h"
#include "kernels/peer/atomics.h"
#include "kernels/peer/channel.h"
#include "kernels/peer/control.cuh"

namespace pmd {
namespace {

constexpr int kHandlesBytes = 2 * sizeof(cudaIpcMemHandle_t);
constexpr int kBusIdBytes = kExportBytes - kHandlesBytes;
static_assert(kBusIdBytes >= sizeof("00000000:00:00.0"));

cudaEvent_t AsEvent(void* event) { return static_cast<cudaEvent_t>(event); }
PeerControl* AsControl(char* memory) { return reinterpret_cast<PeerControl*>(memory); }

}  // namespace

// From cudaMalloc and not from a pool, in whole pages of 2 MiB: IPC shares nothing smaller.
void IpcChannel::Shared::Allocate(int64_t bytes) {
  CheckCuda(cudaMalloc(&mine, RoundUp(bytes, 2 << 20)), "allocating an inbox");
}

char* IpcChannel::Shared::Open(const char* handle, int rank) {
  cudaIpcMemHandle_t aligned;
  std::memcpy(&aligned, handle, sizeof(aligned));
  void* theirs;
  CheckCuda(cudaIpcOpenMemHandle(&theirs, aligned, cudaIpcMemLazyEnablePeerAccess),
            ("opening the inbox of rank " + std::to_string(rank)).c_str());
  opened.push_back(theirs);
  return static_cast<char*>(theirs);
}

void IpcChannel::Shared::CloseOpened() {
  for (void* theirs : opened) cudaIpcCloseMemHandle(theirs);
  opened.clear();
}

IpcChannel::IpcChannel(int rank, int num_ranks, int64_t max_tokens, int64_t token_bytes)
    : PeerChannel(rank, num_ranks, max_tokens, token_bytes) {
  while ((int64_t{1} << shift_) < inbox_tokens()) ++shift_;
  try {
    CheckCuda(cudaGetDevice(&device_), "finding the current GPU");
    char bus_id[kBusIdBytes] = {};
    CheckCuda(cudaDeviceGetPCIBusId(bus_id, kBusIdBytes - 1, device_), "identifying the GPU");
    bus_id_ = bus_id;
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

IpcChannel::~IpcChannel() { Release(); }

void IpcChannel::Release() {
  for (Shared* shared : {&control_, &inbox_}) {
    shared->CloseOpened();
    if (shared->mine && !shared->is_lent) cudaFree(shared->mine);
  }
  if (last_round_) cudaEventDestroy(AsEvent(last_round_));
  if (fault_) cudaFreeHost(fault_);
  cudaGetLastError();
}

std::string IpcChannel::Export() const {
  std::string handles;
  for (char* mine : {control_.mine, inbox_.mine}) {
    cudaIpcMemHandle_t handle{};
    if (num_ranks_ > 1) CheckCuda(cudaIpcGetMemHandle(&handle, mine), "sharing an inbox");
    handles.append(handle.reserved, sizeof(handle));
  }
  handles += bus_id_;
  handles.resize(kExportBytes);
  return handles;
}

void IpcChannel::Connect(const std::string& exports) {
  control_.is_lent = inbox_.is_lent = num_ranks_ > 1;
  for (int rank = 0; rank < num_ranks_; ++rank) {
    const std::string padded = exports.substr(rank * kExportBytes + kHandlesBytes, kBusIdBytes);
    RequireNativeAtomics(bus_id_, padded.c_str(), rank);
  }
  std::vector<char*> controls(num_ranks_, control_.mine), inboxes(num_ranks_, inbox_.mine);
  for (int rank = 0; rank < num_ranks_; ++rank) {
    if (rank == rank_) continue;
    const char* handles = &exports.at(rank * kExportBytes);
    controls[rank] = control_.Open(handles, rank);
    inboxes[rank] = inbox_.Open(handles + sizeof(cudaIpcMemHandle_t), rank);
  }
  Install(controls, inboxes);
}

void IpcChannel::Connect(const std::vector<const PeerChannel*>& channels) {
  std::vector<char*> controls, inboxes;
  for (const PeerChannel* other : channels) {
    const auto* channel = static_cast<const IpcChannel*>(other);
    RequireNativeAtomics(bus_id_, channel->bus_id_, channel->rank_);
    controls.push_back(channel->control_.mine);
    inboxes.push_back(channel->inbox_.mine);
  }
  Install(controls, inboxes);
}

void IpcChannel::Leave(const CudaContext& ctx, int64_t timeout_ns) {
  // Replayed graphs may use the inboxes too, and the event of the last round does not cover them.
  CheckCuda(cudaDeviceSynchronize(), "waiting for the last round");
  inbox_.CloseOpened();
  Barrier(ctx, {}, timeout_ns);
  CheckCuda(cudaStreamSynchronize(StreamOf(ctx)), "meeting the other ranks");
  if (fault() == kNoFault) inbox_.is_lent = false;
}

void IpcChannel::Disconnect() {
  for (Shared* shared : {&control_, &inbox_}) {
    shared->CloseOpened();
    shared->is_lent = false;
  }
}

// Writes only the pointer tables, since a faster rank may already have set its flag.
void IpcChannel::Install(const std::vector<char*>& controls, const std::vector<char*>& inboxes) {
  const size_t bytes = sizeof(char*) * controls.size();
  PeerControl* control = AsControl(control_.mine);
  CheckCuda(cudaMemcpy(control->controls, controls.data(), bytes, cudaMemcpyDefault), "connecting");
  CheckCuda(cudaMemcpy(control->inboxes, inboxes.data(), bytes, cudaMemcpyDefault), "connecting");
  CheckCuda(cudaStreamSynchronize(nullptr), "connecting");
}

void IpcChannel::BeginRound(const CudaContext& ctx) {
  if (ctx.stream == last_stream_ || IsCapturing(ctx)) return;
  CheckCuda(cudaStreamWaitEvent(StreamOf(ctx), AsEvent(last_round_)), "ordering two rounds");
}

void IpcChannel::EndRound(const CudaContext& ctx) {
  if (IsCapturing(ctx)) return;
  CheckCuda(cudaEventRecord(AsEvent(last_round_), StreamOf(ctx)), "marking a round's end");
  last_stream_ = ctx.stream;
}

void IpcChannel::Drain() const {
  CheckCuda(cudaEventSynchronize(AsEvent(last_round_)), "waiting for a round");
}

RowMap IpcChannel::ToInboxes(RowMap map, bool writes) const {
  map.num_rows = int64_t{num_ranks_} << shift_;
  map.peer = {writes ? &AsControl(control_.mine)->may_send : nullptr, nullptr,
              AsControl(control_.mine)->inboxes, shift_};
  return map;
}

const int32_t* IpcChannel::num_received() const { return &AsControl(control_.mine)->num_received; }

std::shared_ptr<PeerChannel> OpenPeerChannel(int rank, int num_ranks, int64_t max_tokens,
                                             int64_t token_bytes) {
  return std::make_shared<IpcChannel>(rank, num_ranks, max_tokens, token_bytes);
}

}  // namespace pmd

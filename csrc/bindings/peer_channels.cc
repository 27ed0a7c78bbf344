// Procedures that open, connect and close channels.
#include "bindings/peer_channels.h"

#include <map>
#include <mutex>

#include "ops/modules.h"

namespace pmd {
namespace {

std::mutex mutex;
// Never freed: Python closes every channel at exit, while CUDA still works.
auto& users = *new std::map<int64_t, std::shared_ptr<PeerUser>>;

Tensor HostBytes(const std::string& bytes) {
  const Tensor tensor =
      Allocate({static_cast<int64_t>(bytes.size())}, DataType::UINT8, phi::CPUPlace());
  bytes.copy(DataOf<char>(tensor), bytes.size());
  return tensor;
}

// Makes user `number`, on the channel of user `shared` or on a new one. Returns its IPC handles.
Tensors Open(int64_t number, int64_t shared, int64_t device, int64_t rank, int64_t num_ranks,
             int64_t max_tokens, int64_t token_bytes, int64_t timeout_ns, int64_t max_blocks,
             int64_t max_results) {
  RequireRange(num_ranks, "the number of ranks", 1, kMaxPeers);
  RequireRange(max_tokens, "max_tokens", 1, (kMaxRows + 1) / 2 / num_ranks / num_ranks);
  const CudaDeviceGuard guard(device);
  const auto user = std::make_shared<PeerUser>(
      PeerUser{shared == kUnset ? PMD_MODULE(peer).open(rank, num_ranks, max_tokens, token_bytes)
                                : FindUser(shared)->channel,
               timeout_ns, static_cast<int>(max_blocks), max_results});
  const Tensor handle = HostBytes(user->channel->Export());
  const std::lock_guard<std::mutex> lock(mutex);
  users[number] = user;
  return {handle};
}

Tensors Connect(int64_t number, const Tensor& handles) {
  PeerChannel& channel = *FindUser(number)->channel;
  PMD_REQUIRE(handles.is_cpu(), "the handles must be on the CPU");
  RequireDtype(handles, "handles", {DataType::UINT8});
  RequireShape(handles, "handles", "[W * bytes]", {channel.num_ranks() * kExportBytes});
  const CudaDeviceGuard guard(channel.device());
  channel.Connect(std::string(DataOf<char>(handles), handles.numel()));
  return {};
}

Tensors Disconnect(int64_t number) {
  PeerChannel& channel = *FindUser(number)->channel;
  const CudaDeviceGuard guard(channel.device());
  channel.Disconnect();
  return {};
}

Tensors ConnectHere(const std::vector<int>& numbers) {
  std::vector<const PeerChannel*> channels;
  for (int number : numbers) channels.push_back(FindUser(number)->channel.get());
  for (int number : numbers) FindUser(number)->channel->Connect(channels);
  return {};
}

// Has the current stream wait for the last round. An allocator that does not follow the current
// stream may hand out memory which that round still uses, so this precedes a call's first kernel.
Tensors Follow(int64_t number, const Tensor& on_gpu) {
  RunRound(Device(on_gpu, "on_gpu"), *FindUser(number), [](auto) {});
  return {};
}

Tensors Check(int64_t number) {
  const auto user = FindUser(number);
  user->channel->Drain();
  RequireWorking(*user->channel);
  return {};
}

// The last user of a channel meets the other ranks once more, since they may still be reading its
// inbox. A `timeout_ns` of 0 leaves that out.
Tensors Close(int64_t number, const Tensor& on_gpu, int64_t timeout_ns) {
  const auto user = FindUser(number);
  {
    const std::lock_guard<std::mutex> lock(mutex);
    users.erase(number);
  }
  if (user->channel.use_count() > 1) return {};
  const CudaDeviceGuard guard(user->channel->device());
  if (timeout_ns > 0) {
    RunRound(Device(on_gpu, "on_gpu"), *user,
             [&](auto ctx) { user->channel->Leave(ctx, timeout_ns); });
  }
  user->channel->Drain();
  user->channel.reset();
  return {};
}

const bool registered = [] {
  Procedures()["peer_open"] = AsDirectKernel(Open);
  Procedures()["peer_connect"] = AsDirectKernel(Connect);
  Procedures()["peer_disconnect"] = AsDirectKernel(Disconnect);
  Procedures()["peer_connect_here"] = AsDirectKernel(ConnectHere);
  Procedures()["peer_follow"] = AsDirectKernel(Follow);
  Procedures()["peer_check"] = AsDirectKernel(Check);
  Procedures()["peer_close"] = AsDirectKernel(Close);
  return true;
}();

}  // namespace

std::shared_ptr<PeerUser> FindUser(int64_t number) {
  const std::lock_guard<std::mutex> lock(mutex);
  const auto found = users.find(number);
  if (found == users.end()) throw std::runtime_error("this Dispatcher is closed");
  return found->second;
}

void RequireWorking(const PeerChannel& channel) {
  const int fault = channel.fault();
  if (fault == kNoFault) return;
  throw std::runtime_error(Text(
      "rank ", fault % kMaxPeers,
      fault / kMaxPeers == kTimedOut ? " did not reach an exchange within the time limit"
                                     : " is out of step: it made another call, used another "
                                       "handle, sent rows of another width or dtype, or closed",
      ". The peer transport has stopped; close every Dispatcher that uses it"));
}

}  // namespace pmd

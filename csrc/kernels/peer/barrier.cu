// The barrier between ranks: one block, with a thread for each rank's flag. It is the only kernel
// that waits for another GPU, and it gives up after a time limit.
#include <cuda/atomic>

#include "kernels/common/launch.cuh"
#include "kernels/common/ptx.cuh"
#include "kernels/peer/channel.h"
#include "kernels/peer/control.cuh"

namespace pmd {
namespace {

constexpr int kThreads = 512;
// A flag holds an epoch, the number of the barrier, above a tag that says what the round is. The
// highest epoch means that the writer gave up, and the tag is then its fault code.
constexpr int kTagBits = 24;
constexpr uint64_t kTagMask = (uint64_t{1} << kTagBits) - 1;
constexpr uint64_t kGaveUp = ~uint64_t{0} >> kTagBits;

using Flag = cuda::atomic_ref<uint64_t, cuda::thread_scope_system>;

struct Self {
  PeerControl* control;
  int32_t* host_fault;
  int rank;
  int num_ranks;
  int64_t timeout_ns;
};

// Skips the unused counts after the last expert, unless an error message is stored there.
__device__ void CopyHeader(int32_t* to, const int32_t* from, int num_experts, int num_ranks) {
  const int lane = threadIdx.x % kWarpSize;
  const int used = from[0] != 0 ? kHeaderTokensAt : kHeaderCountsAt + num_experts;
#pragma unroll 8
  for (int i = lane; i < used; i += kWarpSize) to[i] = from[i];
  for (int i = lane; i < num_ranks; i += kWarpSize)
    to[kHeaderTokensAt + i] = from[kHeaderTokensAt + i];
}

// Signals rank `peer`, and waits for its signal. Returns a fault code or 0.
__device__ int Meet(Self self, int peer, uint64_t epoch, uint32_t tag) {
  const uint64_t mine = epoch << kTagBits | (tag & kTagMask);
  Flag(self.control->controls[peer]->flags[epoch % 2][self.rank])
      .store(mine, cuda::memory_order_release);
  const Flag flag(self.control->flags[epoch % 2][peer]);
  const uint64_t start = NanosecondClock();
  for (;;) {
    const uint64_t theirs = flag.load(cuda::memory_order_acquire);
    if (theirs == mine) return kNoFault;
    if (theirs >> kTagBits == kGaveUp) return theirs & kTagMask;
    if (theirs >> kTagBits == epoch) return kOutOfStep * kMaxPeers + peer;
    if (static_cast<int64_t>(NanosecondClock() - start) > self.timeout_ns) {
      return kTimedOut * kMaxPeers + peer;
    }
    __nanosleep(40);
  }
}

// Computes the route from the headers. All ranks have the same ones, so all agree on whether the
// dispatch is void.
__device__ void OpenRoute(Self self, const BarrierArgs& args, uint64_t epoch) {
  const int words = HeaderWords(self.num_ranks), peer = threadIdx.x;
  const auto tokens = [&](int from, int to) {
    return args.headers[from * words + kHeaderTokensAt + to];
  };
  bool objects = false;
  if (peer < self.num_ranks) {
    const int32_t* fields = args.headers + peer * words;
    objects = fields[0] != 0;
    for (int f = 1; f <= kSharedFields; ++f) objects |= fields[f] != args.headers[f];
    int before_mine = 0, sent_before = 0, all = 0;
    for (int rank = 0; rank < self.num_ranks; ++rank) {
      all += tokens(rank, peer);
      if (rank < self.rank) before_mine += tokens(rank, peer);
      if (rank < peer) sent_before += tokens(self.rank, rank);
    }
    args.route->first_row[peer] = before_mine - sent_before;
    if (peer == self.rank) args.route->num_received = all;
  }
  const bool is_void = __syncthreads_or(objects);
  if (threadIdx.x == 0) {
    args.route->is_void = is_void;
    args.route->serial = static_cast<int32_t>(epoch);
  }
}

__global__ void __launch_bounds__(kThreads) BarrierKernel(Self self, BarrierArgs args) {
  __shared__ int fault;
  PeerControl& control = *self.control;
  const int warp = threadIdx.x / kWarpSize, num_ranks = self.num_ranks;
  const uint64_t epoch = control.epoch + 1;
  const bool follows = args.route && !args.opens_route;
  const bool meets = control.fault == kNoFault && !(follows && args.route->is_void);
  if (threadIdx.x == 0) fault = control.fault;

  for (int peer = warp; meets && args.header && peer < num_ranks; peer += kThreads / kWarpSize) {
    CopyHeader(control.controls[peer]->HeaderFrom(self.rank, num_ranks),
               reinterpret_cast<const int32_t*>(args.header), args.num_experts, num_ranks);
  }
  __syncthreads();
  if (meets && threadIdx.x < num_ranks) {
    const uint32_t tag = args.tag + (follows ? args.route->serial * 2654435761u >> 8 : 0);
    // The lowest code wins, so a rank that timed out is reported before one that is out of step.
    const int found = Meet(self, threadIdx.x, epoch, tag);
    if (found != kNoFault && atomicCAS(&fault, kNoFault, found) != kNoFault)
      atomicMin(&fault, found);
  }
  // The host reads whole headers, and CopyHeader leaves out a part of each.
  const int header_words = args.header ? num_ranks * HeaderWords(num_ranks) : 0;
  for (int i = threadIdx.x; i < header_words; i += kThreads) args.headers[i] = 0;
  __syncthreads();

  if (fault == kNoFault && args.header) {
    for (int peer = warp; peer < num_ranks; peer += kThreads / kWarpSize) {
      CopyHeader(args.headers + peer * HeaderWords(num_ranks), control.HeaderFrom(peer, num_ranks),
                 args.num_experts, num_ranks);
    }
    __syncthreads();
    OpenRoute(self, args, epoch);
  }
  if (fault != kNoFault && meets && threadIdx.x < num_ranks) {
    for (auto& flags : control.controls[threadIdx.x]->flags) {
      Flag(flags[self.rank]).store(kGaveUp << kTagBits | fault, cuda::memory_order_release);
    }
  }
  if (threadIdx.x > 0) return;
  if (meets) control.epoch = epoch;
  if (fault != kNoFault) {
    control.fault = *self.host_fault = fault;
    if (args.route) args.route->is_void = true;
  }
  const bool moves = args.route && !args.route->is_void;
  control.may_send = moves ? INT32_MAX : 0;
  control.num_received = moves ? args.route->num_received : 0;
}

__global__ void AddressKernel(const PeerRoute* route, const int32_t* send_ranks, int shift,
                              int64_t num_slots, int32_t* row_map) {
  WaitForPriorKernel();
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
  for (int64_t slot = blockIdx.x * blockDim.x + threadIdx.x; slot < num_slots; slot += threads) {
    const int row = route->is_void ? -1 : row_map[slot];
    row_map[slot] =
        row < 0 ? -1 : (send_ranks[row] << shift) + route->first_row[send_ranks[row]] + row;
  }
}

}  // namespace

void IpcChannel::Barrier(const CudaContext& ctx, const BarrierArgs& args,
                         int64_t timeout_ns) const {
  const Self self{reinterpret_cast<PeerControl*>(control_.mine), fault_, rank_, num_ranks_,
                  timeout_ns};
  // No programmatic dependent launch here: earlier kernels must have ended, so that the flag's
  // release store publishes their writes.
  Launch(ctx, BarrierKernel, {1, kThreads, 0, false}, self, args);
}

void IpcChannel::AddressInboxes(const CudaContext& ctx, const PeerRoute* route,
                                const int32_t* send_ranks, int64_t num_slots,
                                int32_t* row_map) const {
  Launch(ctx, AddressKernel, {LoopingBlocks(ctx, CeilDiv(num_slots, kThreads)), kThreads}, route,
         send_ranks, shift_, num_slots, row_map);
}

}  // namespace pmd

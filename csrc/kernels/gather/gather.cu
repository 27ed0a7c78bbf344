// The gather. A warp sums one chunk of columns over one token's rows, with several loads in flight.
#include "kernels/gather/gather.h"

#include "kernels/common/ptx.cuh"
#include "kernels/common/slots.cuh"
#include "kernels/gather/pack.cuh"

namespace pmd {
namespace {

constexpr int kThreads = 64;
constexpr int kWarps = kThreads / kWarpSize;

// kBatchFor is the number of rows loaded together, and kUnrollFor the packs that a lane loads from
// each. kFew is for too few tokens to fill the GPU, where only memory latency matters.
template <int TopK, bool kFew>
constexpr int kBatchFor = kFew        ? 8
                          : TopK == 6 ? 3
                                      : Min(TopK, 4);
template <int TopK, bool kFew>
constexpr int kUnrollFor = kFew        ? 1
                           : TopK == 1 ? 4
                                       : 2;

template <typename T, int N, int TopK, bool kFew, bool kBias, bool kPeer>
__device__ __forceinline__ void GatherTask(const GatherArgs& args, const RowMap& map, void* out,
                                           WarpTask task) {
  using Sum = SumOf<T>;
  constexpr int kBatch = kBatchFor<TopK, kFew>, kUnroll = kUnrollFor<TopK, kFew>;
  constexpr int kStep = kWarpSize * N;
  const auto [token, chunk] = task;
  const int lane = threadIdx.x % kWarpSize;
  const int64_t column = int64_t{chunk} * kUnroll * kStep + lane * N;
  const int columns_left = Min<int64_t>(args.hidden - column, kUnroll * kStep);
  const T* const rows = static_cast<const T*>(args.rows.data) + column;
  if (!kPeer) {
    WaitForPriorKernel();
    ReleaseNextKernel();
  }

  // Start from -0, so that a sum whose only term is -0 keeps its sign.
  Sum sums[kUnroll][N];
#pragma unroll
  for (int i = 0; i < kUnroll * N; ++i) sums[i / N][i % N] = -Sum{0};
  bool has_rows = false;

  for (int k = lane; k - lane < SlotsToWalk<TopK>(map); k += kWarpSize) {
    const int loaded_row = LoadSlot(map, token, k);
    const Sum my_weight =
        args.weights && k < map.top_k ? args.weights.Load<Sum>(token * map.top_k + k) : 1;
    const int my_row = CheckedRow(map, loaded_row);
    unsigned lanes = __ballot_sync(kAllLanes, my_row >= 0);
    has_rows |= lanes != 0;
    while (lanes) {
      Pack<T, N> packs[kBatch][kUnroll];
      int holders[kBatch], batch_rows[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        holders[j] = PopLane(lanes);
        batch_rows[j] = __shfl_sync(kAllLanes, my_row, holders[j]);
        const int64_t stride = args.hidden * sizeof(T);
        const char* row =
            reinterpret_cast<const char*>(rows) +
            (kPeer ? map.peer.OffsetOf(Max(batch_rows[j], 0), stride) : batch_rows[j] * stride);
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          if (holders[j] < 0 || u * kStep >= columns_left) continue;
          packs[j][u] = Pack<T, N>::Load(row, u * kStep);
        }
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const Sum weight = __shfl_sync(kAllLanes, my_weight, holders[j]);
#pragma unroll
        for (int u = 0; u < kUnroll; ++u) {
          if (holders[j] < 0 || u * kStep >= columns_left) continue;
          Sum values[N];
          RowValues<kBias>(args, packs[j][u], batch_rows[j], column + u * kStep, values);
#pragma unroll
          for (int i = 0; i < N; ++i) sums[u][i] = fma(weight, values[i], sums[u][i]);
        }
      }
      if (TopK <= kBatch) break;
    }
  }

#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    if (u * kStep >= columns_left) break;
    const int64_t at = token * args.hidden + column + u * kStep;
#pragma unroll
    for (int i = 0; i < N; ++i) sums[u][i] = has_rows ? sums[u][i] : 0;
    if (args.residual) AddFloats<ResultOf<T>>(args.residual, at, sums[u]);
    Pack<ResultOf<T>, N>::Narrowed(sums[u]).Store(out, at);
  }
}

// The first blocks prefetch the row map and the weights, a cache line for each thread, while the
// previous kernel finishes. The experts' work has evicted them from L2.
__device__ __forceinline__ void PrefetchSlots(const GatherArgs& args) {
  constexpr int kBlocks = 64;
  const uint32_t slot = (blockIdx.x * kThreads + threadIdx.x) * 32;
  if (blockIdx.x >= kBlocks || slot >= args.map.num_tokens * args.map.top_k) return;
  PrefetchToL2(args.map.rows + slot);
  const Floats& weights = args.weights;
  if (weights) PrefetchToL2(static_cast<const char*>(weights.data) + slot * weights.ItemBytes());
}

template <typename T, int N, int TopK, bool kFew, bool kBias>
__global__ void __launch_bounds__(kThreads)
    GatherKernel(GatherArgs args, void* out, WarpTasks tasks) {
  const WarpTask task = tasks.Mine(kWarps);
  PrefetchSlots(args);
  if (task.token < args.map.num_tokens)
    GatherTask<T, N, TopK, kFew, kBias, false>(args, args.map, out, task);
}

template <typename T, int N>
__global__ void __launch_bounds__(kMaxLoopingThreads)
    PeerGatherKernel(GatherArgs args, void* out, WarpTasks tasks) {
  WaitForPriorKernel();
  const RowMap map = args.map.InUse();
  tasks.ForEach(map.num_tokens, [&](WarpTask task) {
    GatherTask<T, N, kMaxTopK, false, false, true>(args, map, out, task);
  });
}

template <typename T, int N, int TopK, bool kBias, bool kFew = false>
void LaunchGather(const CudaContext& ctx, const GatherArgs& args, void* out) {
  const auto tasks = WarpTasks::Of(CeilDiv(args.hidden, kUnrollFor<TopK, kFew> * kWarpSize * N));
  if (args.map.peer) {
    return Launch(ctx, PeerGatherKernel<T, N>, tasks.LoopingGrid(ctx, args.map.num_tokens), args,
                  out, tasks);
  }
  Launch(ctx, GatherKernel<T, N, TopK, kFew, kBias>,
         {CeilDiv(args.map.num_tokens * tasks.chunks, kWarps), kThreads}, args, out, tasks);
}

}  // namespace

void Gather(const CudaContext& ctx, const GatherArgs& args, void* out) {
  VisitFloatOrFloat8(args.rows.type, [&](auto element) {
    using T = decltype(element);
    if (!FitsPacks<T>(args.hidden, args.rows.data, args.bias.data, args.residual.data, out)) {
      return LaunchGather<T, 1, kMaxTopK, true>(ctx, args, out);
    }
    if (args.bias || args.map.peer)
      return LaunchGather<T, kPackSize<T>, kMaxTopK, true>(ctx, args, out);
    const int top_k = args.map.top_k;
    const int64_t packs = args.map.num_tokens * args.hidden / kPackSize<T>;
    if (4 < top_k && top_k <= kWarpSize && packs <= TraitsOf(ctx).num_sms * 512) {
      return LaunchGather<T, kPackSize<T>, kWarpSize, false, true>(ctx, args, out);
    }
    VisitBucket<1, 2, 4, 6, kWarpSize, kMaxTopK>(top_k, [&](auto bucket) {
      LaunchGather<T, kPackSize<T>, decltype(bucket)::value, false>(ctx, args, out);
    });
  });
}

}  // namespace pmd

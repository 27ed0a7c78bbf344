// A block takes two neighbouring slots, or more where most are empty. For each it reads the row and
// the token's gradient, writes the row's gradient, and reduces their dot product in a fixed order.
// A token's blocks run together, so its gradient comes from memory once.
#include "kernels/cuda/pack.cuh"
#include "kernels/cuda/ptx.cuh"
#include "kernels/cuda/slots.cuh"
#include "kernels/gather.h"

namespace pmd {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kUnroll = 4;

// Returns this thread's part of the dot product.
template <typename T, int N, bool kBias>
__device__ __forceinline__ SumOf<T> RowGrad(const GatherGradArgs& args, int64_t token, int row,
                                            SumOf<T> weight) {
  using Sum = SumOf<T>;
  using GradPack = Pack<ResultOf<T>, N>;
  const int64_t hidden = args.forward.hidden;
  const int step = blockDim.x * N;
  Sum dot = 0;
  for (int64_t column = threadIdx.x * N; column < hidden; column += kUnroll * step) {
    const int left = Min<int64_t>(hidden - column, kUnroll * step);
    const int64_t row_at = row * hidden + column, token_at = token * hidden + column;
    Pack<T, N> packs[kUnroll];
    GradPack grad_packs[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (u * step >= left) continue;
      grad_packs[u] = GradPack::Load(args.out_grad, token_at + u * step);
      packs[u] = Pack<T, N>::Load(args.forward.rows.data, row_at + u * step);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (u * step >= left) continue;
      Sum values[N], grads[N];
      RowValues<kBias>(args.forward, packs[u], row, column + u * step, values);
      grad_packs[u].WidenTo(grads);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        dot = fma(values[i], grads[i], dot);
        grads[i] *= weight;
      }
      if (!kIsFloat8<T>) GradPack::Narrowed(grads).Store(args.rows_grad, row_at + u * step);
    }
  }
  return dot;
}

template <typename T, int N, bool kBias>
__device__ __forceinline__ void GradOfSlots(const GatherGradArgs& args, const RowMap& map,
                                            int64_t worker, int block_slots, PaddingShare padding) {
  using Sum = SumOf<T>;
  __shared__ Sum warp_dots[kMaxThreads / kWarpSize][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int64_t first_slot = worker * block_slots, slot = first_slot + lane;
  const bool has_slot = lane < block_slots && slot < map.num_tokens * map.top_k;

  const Sum my_weight = has_slot ? args.forward.weights.Load<Sum>(slot) : 0;
  const int my_row = has_slot ? map.rows[slot] : -1;
  const int checked_expert = kIsFloat8<T> ? 0 : padding.LoadExpert(map, worker, lane);
  Sum my_dot = 0;
  ForEachRow(CheckedRow(map, my_row), [&](int row, int holder) {
    const uint32_t token = static_cast<uint32_t>(first_slot + holder) / map.top_k;
    const Sum weight = __shfl_sync(kAllLanes, my_weight, holder);
    const Sum dot = WarpTotal(RowGrad<T, N, kBias>(args, token, row, weight));
    if (lane == holder) my_dot = dot;
  });
  ForEachRow(padding.PaddingRow(checked_expert, worker, lane), [&](int row, int) {
    for (int64_t column = threadIdx.x * N; column < args.forward.hidden; column += blockDim.x * N) {
      Pack<ResultOf<T>, N>{}.Store(args.rows_grad, row * args.forward.hidden + column);
    }
  });

  warp_dots[warp][lane] = my_dot;
  __syncthreads();
  if (warp > 0 || !has_slot) return;
  for (int other = 1; other < blockDim.x / kWarpSize; ++other) my_dot += warp_dots[other][lane];
  args.weights_grad.Store(slot, my_dot);
}

template <typename T, int N, bool kBias>
__global__ void __launch_bounds__(kMaxThreads)
    GatherGradKernel(GatherGradArgs args, int block_slots, PaddingShare padding) {
  WaitForPriorKernel();
  GradOfSlots<T, N, kBias>(args, args.forward.map, blockIdx.x, block_slots, padding);
}

template <typename T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    PeerGatherGradKernel(GatherGradArgs args, int block_slots) {
  WaitForPriorKernel();
  const RowMap map = args.forward.map.InUse();
  const auto padding = PaddingShare::Among(CeilDiv(map.num_tokens * map.top_k, block_slots), map);
  for (int64_t worker = blockIdx.x; worker < padding.workers; worker += gridDim.x) {
    GradOfSlots<T, N, false>(args, map, worker, block_slots, padding);
    __syncthreads();
  }
}

template <typename T, int N, bool kBias>
void LaunchGatherGrad(const CudaContext& ctx, const GatherGradArgs& args) {
  const RowMap& map = args.forward.map;
  const int64_t num_slots = map.num_tokens * map.top_k;
  const int64_t slots_per_row = Max<int64_t>(num_slots / Max<int64_t>(map.num_rows, 1), 1);
  const int block_slots = Min<int64_t>(map.peer ? map.top_k : 2 * slots_per_row, kWarpSize);
  const auto padding = PaddingShare::Among(CeilDiv(num_slots, block_slots), map);
  const int threads =
      Min<int64_t>(RoundUp(CeilDiv(args.forward.hidden, kUnroll * N), kWarpSize), kMaxThreads);
  if (map.peer) {
    return Launch(ctx, PeerGatherGradKernel<T, N>, {LoopingBlocks(ctx, padding.workers), threads},
                  args, block_slots);
  }
  Launch(ctx, GatherGradKernel<T, N, kBias>, {padding.workers, threads}, args, block_slots,
         padding);
}

}  // namespace

void GatherGrad(const CudaContext& ctx, const GatherGradArgs& args) {
  const GatherArgs& forward = args.forward;
  VisitFloatOrFloat8(forward.rows.type, [&](auto element) {
    using T = decltype(element);
    if (!FitsPacks<T>(forward.hidden, forward.rows.data, forward.bias.data, args.out_grad,
                      args.rows_grad)) {
      return LaunchGatherGrad<T, 1, true>(ctx, args);
    }
    if (forward.bias) return LaunchGatherGrad<T, kPackSize<T>, true>(ctx, args);
    LaunchGatherGrad<T, kPackSize<T>, false>(ctx, args);
  });
}

}  // namespace pmd

// The gather's backward pass. A block takes a run of consecutive slots. For each it reads the row
// and the token's gradient, writes the row's gradient, and reduces their dot product, which is the
// weight's gradient. The order of that sum does not depend on the length of the run. A token's
// blocks run together, so its gradient is read from DRAM once.
#include "kernels/common/ptx.cuh"
#include "kernels/common/runtime.h"
#include "kernels/common/slots.cuh"
#include "kernels/gather/gather.h"
#include "kernels/gather/pack.cuh"

namespace pmd {
namespace {

constexpr int kMaxThreads = 256;
constexpr int kUnroll = 4;
constexpr int kMinTokenBlocks = 1024;

// The columns that a block covers at once, of which this thread has kUnroll packs.
template <typename T, int N>
struct Columns {
  using Sum = SumOf<T>;
  using GradPack = Pack<ResultOf<T>, N>;

  int64_t hidden;
  int64_t first;  // this thread's
  int step;

  __device__ bool Has(int u) const { return first + u * step < hidden; }

  template <typename AnyPack>
  __device__ void Load(const void* rows, int64_t row, AnyPack (&packs)[kUnroll]) const {
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (Has(u)) packs[u] = AnyPack::Load(rows, row * hidden + first + u * step);
    }
  }

  // Writes the row's gradient, and returns the warp's part of the dot product.
  template <bool kBias>
  __device__ Sum RowGrad(const GatherGradArgs& args, int row, Sum weight,
                         const Pack<T, N> (&packs)[kUnroll],
                         const GradPack (&grad_packs)[kUnroll]) const {
    Sum dot = 0;
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (!Has(u)) continue;
      Sum values[N], grads[N];
      RowValues<kBias>(args.forward, packs[u], row, first + u * step, values);
      grad_packs[u].WidenTo(grads);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        dot = fma(values[i], grads[i], dot);
        grads[i] *= weight;
      }
      if (!kIsFloat8<T>) {
        GradPack::Narrowed(grads).Store(args.rows_grad, row * hidden + first + u * step);
      }
    }
    return WarpTotal(dot);
  }
};

// With kOneToken the run is one token's slots: its gradient stays in registers, and two rows are in
// flight.
template <typename T, int N, bool kBias, bool kOneToken>
__device__ __forceinline__ void GradOfSlots(const GatherGradArgs& args, const RowMap& map,
                                            int64_t worker, int block_slots, PaddingShare padding) {
  using Sum = SumOf<T>;
  constexpr int kBatch = kOneToken ? 2 : 1;
  __shared__ Sum warp_dots[kMaxThreads / kWarpSize][kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int64_t first_slot = worker * block_slots, slot = first_slot + lane;
  const bool has_slot = lane < block_slots && slot < map.num_tokens * map.top_k;

  const int64_t hidden = args.forward.hidden;
  Columns<T, N> columns{hidden, threadIdx.x * N, static_cast<int>(blockDim.x) * N};
  Pack<ResultOf<T>, N> grad_packs[kUnroll];
  // This load does not depend on the row map, so the two loads overlap.
  const bool has_token = kOneToken && worker < map.num_tokens;
  if (has_token) columns.Load(args.out_grad, worker, grad_packs);
  const int loaded_row = has_slot ? map.rows[slot] : -1;
  const int checked_expert = kIsFloat8<T> ? 0 : padding.LoadExpert(map, worker, lane);
  const Sum my_weight = has_slot ? args.forward.weights.Load<Sum>(slot) : 0;
  Sum my_dot = 0;
  for (int64_t at = 0; at < hidden; at += kUnroll * columns.step) {
    columns.first = at + threadIdx.x * N;
    if (has_token && at > 0) columns.Load(args.out_grad, worker, grad_packs);
    const int my_row = CheckedRow(map, loaded_row);
    for (unsigned lanes = __ballot_sync(kAllLanes, my_row >= 0); lanes;) {
      Pack<T, N> packs[kBatch][kUnroll];
      int holders[kBatch], rows[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        holders[j] = PopLane(lanes);
        rows[j] = __shfl_sync(kAllLanes, my_row, holders[j]);
        if (j == 0 || holders[j] >= 0) columns.Load(args.forward.rows.data, rows[j], packs[j]);
      }
      if (!kOneToken) {
        const uint32_t token = static_cast<uint32_t>(first_slot + holders[0]) / map.top_k;
        columns.Load(args.out_grad, token, grad_packs);
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (j > 0 && holders[j] < 0) break;
        const Sum weight = __shfl_sync(kAllLanes, my_weight, holders[j]);
        const Sum dot =
            columns.template RowGrad<kBias>(args, rows[j], weight, packs[j], grad_packs);
        if (lane == holders[j]) my_dot += dot;
      }
    }
  }
  ForEachRow(padding.PaddingRow(checked_expert, worker, lane), [&](int row, int) {
    for (int64_t column = threadIdx.x * N; column < hidden; column += columns.step) {
      Pack<ResultOf<T>, N>{}.Store(args.rows_grad, row * hidden + column);
    }
  });

  warp_dots[warp][lane] = my_dot;
  __syncthreads();
  if (warp > 0 || !has_slot) return;
  for (int other = 1; other < blockDim.x / kWarpSize; ++other) my_dot += warp_dots[other][lane];
  args.weights_grad.Store(slot, my_dot);
}

template <typename T, int N, bool kBias, bool kOneToken>
__global__ void __launch_bounds__(kMaxThreads, kOneToken ? 2 : 4)
    GatherGradKernel(GatherGradArgs args, int block_slots, PaddingShare padding) {
  WaitForPriorKernel();
  GradOfSlots<T, N, kBias, kOneToken>(args, args.forward.map, blockIdx.x, block_slots, padding);
}

template <typename T, int N>
__global__ void __launch_bounds__(kMaxThreads)
    PeerGatherGradKernel(GatherGradArgs args, int block_slots) {
  WaitForPriorKernel();
  const RowMap map = args.forward.map.InUse();
  const auto padding = PaddingShare::Among(CeilDiv(map.num_tokens * map.top_k, block_slots), map);
  for (int64_t worker = blockIdx.x; worker < padding.workers; worker += gridDim.x) {
    GradOfSlots<T, N, false, false>(args, map, worker, block_slots, padding);
    __syncthreads();
  }
}

template <typename T, int N, bool kBias>
void LaunchGatherGrad(const CudaContext& ctx, const GatherGradArgs& args) {
  const RowMap& map = args.forward.map;
  const int64_t num_slots = map.num_tokens * map.top_k;
  const int64_t slots_per_row = Max<int64_t>(num_slots / Max<int64_t>(map.num_rows, 1), 1);
  // Use one block for each token if there are enough tokens to fill the GPU and they average two
  // rows or more. Otherwise give each block about two rows.
  const bool by_token = !kBias && map.top_k <= kWarpSize && map.num_tokens >= kMinTokenBlocks &&
                        map.top_k >= 2 * slots_per_row;
  const int block_slots =
      Min<int64_t>(map.peer || by_token ? map.top_k : 2 * slots_per_row, kWarpSize);
  const auto padding = PaddingShare::Among(CeilDiv(num_slots, block_slots), map);
  const int threads =
      Min<int64_t>(RoundUp(CeilDiv(args.forward.hidden, kUnroll * N), kWarpSize), kMaxThreads);
  if (map.peer) {
    return Launch(ctx, PeerGatherGradKernel<T, N>, {LoopingBlocks(ctx, padding.workers), threads},
                  args, block_slots);
  }
  Launch(ctx,
         by_token ? GatherGradKernel<T, N, kBias, !kBias> : GatherGradKernel<T, N, kBias, false>,
         {padding.workers, threads}, args, block_slots, padding);
}

// Returns `data` if it is aligned to 16 bytes, and otherwise an aligned copy.
void* Aligned(const CudaContext& ctx, const void* data, int64_t bytes) {
  if (CommonAlignment(data) == 16) return const_cast<void*>(data);
  char* copy = ctx.Scratch<char>(bytes);
  CopyBytes(ctx, copy, data, bytes);
  return copy;
}

}  // namespace

void GatherGrad(const CudaContext& ctx, const GatherGradArgs& given) {
  VisitFloatOrFloat8(given.forward.rows.type, [&](auto element) {
    using T = decltype(element);
    const int64_t hidden = given.forward.hidden;
    if (!FitsPacks<T>(hidden, given.rows_grad)) return LaunchGatherGrad<T, 1, true>(ctx, given);
    // The vector width sets the order of the dot product's sum. So misaligned inputs are copied and
    // not read with narrower loads: the result must not depend on an address.
    GatherGradArgs args = given;
    const RowMap& map = args.forward.map;
    Floats &rows = args.forward.rows, &bias = args.forward.bias;
    rows.data = Aligned(ctx, rows.data, map.num_rows * hidden * sizeof(T));
    bias.data = Aligned(ctx, bias.data, args.forward.num_experts * hidden * bias.ItemBytes());
    args.out_grad = Aligned(ctx, args.out_grad, map.num_tokens * hidden * sizeof(ResultOf<T>));
    if (bias) return LaunchGatherGrad<T, kPackSize<T>, true>(ctx, args);
    LaunchGatherGrad<T, kPackSize<T>, false>(ctx, args);
  });
}

}  // namespace pmd

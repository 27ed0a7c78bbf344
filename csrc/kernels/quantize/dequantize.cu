// Dequantising. A warp takes one chunk of a row, with several packs in flight for each lane.
#include "kernels/common/slots.cuh"
#include "kernels/gather/pack.cuh"
#include "kernels/quantize/quantize.h"

namespace pmd {
namespace {

constexpr int kThreads = 128;
constexpr int kUnroll = 4;

// N divides the width, and 128.
template <typename From, typename To, int N>
__global__ void __launch_bounds__(kThreads) DequantizeKernel(DequantizeArgs args, WarpTasks tasks) {
  const WarpTask task = tasks.Mine(kThreads / kWarpSize);
  if (task.token >= args.num_rows) return;
  WaitForPriorKernel();
  ReleaseNextKernel();
  const int64_t row = task.token * args.hidden;
  const int64_t first = (int64_t{task.chunk} * kUnroll * kWarpSize + threadIdx.x % kWarpSize) * N;
  Pack<From, N> packs[kUnroll];
  float scales[kUnroll];
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    const int64_t column = first + u * kWarpSize * N;
    if (column >= args.hidden) continue;
    packs[u] = Pack<From, N>::Load(args.rows.data, row + column);
    scales[u] = args.scales.At(task.token, column);
  }
#pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    const int64_t column = first + u * kWarpSize * N;
    if (column >= args.hidden) continue;
    SumOf<To> values[N];
    packs[u].WidenTo(values);
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] *= scales[u];
    Pack<To, N>::Narrowed(values).Store(args.out.data, row + column);
  }
}

template <typename From, typename To, int N>
void LaunchDequantize(const CudaContext& ctx, const DequantizeArgs& args) {
  const auto tasks = WarpTasks::Of(CeilDiv(args.hidden, kUnroll * kWarpSize * N));
  const Grid grid{CeilDiv(args.num_rows * tasks.chunks, kThreads / kWarpSize), kThreads};
  Launch(ctx, DequantizeKernel<From, To, N>, grid, args, tasks);
}

}  // namespace

void Dequantize(const CudaContext& ctx, const DequantizeArgs& args) {
  if (args.num_rows == 0) return;
  VisitTypes(args, [&](auto from, auto to) {
    using From = decltype(from);
    using To = decltype(to);
    constexpr int N = sizeof(To) == 2 ? 8 : 4;
    if (args.hidden % N == 0 && CommonAlignment(args.rows.data, args.out.data) == 16) {
      return LaunchDequantize<From, To, N>(ctx, args);
    }
    LaunchDequantize<From, To, 1>(ctx, args);
  });
}

}  // namespace pmd

// The bias gradient. A block takes a narrow tile of one expert's columns. Groups of lanes (teams)
// stride over the expert's rows, and their partial sums are added in a fixed order.
#include "kernels/common/ptx.cuh"
#include "kernels/gather/gather.h"
#include "kernels/gather/pack.cuh"

namespace pmd {
namespace {

constexpr int kTeamLanes = 8;
constexpr int kTeams = 32;

template <typename T, int N>
__global__ void __launch_bounds__(kTeams* kTeamLanes) BiasGradKernel(BiasGradArgs args, int tiles) {
  using Sum = SumOf<T>;
  __shared__ Sum team_sums[kTeams][kTeamLanes * N];
  const int team = threadIdx.x / kTeamLanes, lane = threadIdx.x % kTeamLanes;
  const int expert = blockIdx.x / tiles;
  const int64_t tile_column = int64_t{blockIdx.x % tiles} * kTeamLanes * N;
  const int64_t column = tile_column + lane * N;
  WaitForPriorKernel();

  Sum sums[N] = {};
  const int64_t end = column < args.hidden ? args.FirstRow(expert + 1) : 0;
#pragma unroll 4
  for (int64_t row = args.FirstRow(expert) + team; row < end; row += kTeams) {
    const int slot = args.slot_of_row[row];
    if (slot < 0) continue;
    const Sum weight = args.weights ? args.weights.Load<Sum>(slot) : 1;
    Sum grads[N];
    Pack<T, N>::Load(args.out_grad.data, slot / args.map.top_k * args.hidden + column)
        .WidenTo(grads);
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = fma(weight, grads[i], sums[i]);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) team_sums[team][lane * N + i] = sums[i];
  __syncthreads();

  if (threadIdx.x >= kTeamLanes * N || tile_column + threadIdx.x >= args.hidden) return;
  Sum total = 0;
  for (int other = 0; other < kTeams; ++other) total += team_sums[other][threadIdx.x];
  args.bias_grad.Store(expert * args.hidden + tile_column + threadIdx.x, total);
}

template <typename T, int N>
void LaunchBiasGrad(const CudaContext& ctx, const BiasGradArgs& args) {
  const int64_t tiles = CeilDiv(args.hidden, kTeamLanes * N);
  Launch(ctx, BiasGradKernel<T, N>, {tiles * args.num_experts, kTeams * kTeamLanes}, args,
         static_cast<int>(tiles));
}

}  // namespace

void BiasGrad(const CudaContext& ctx, const BiasGradArgs& args) {
  VisitFloat(args.out_grad.type, [&](auto element) {
    using T = decltype(element);
    if (!FitsPacks<T>(args.hidden, args.out_grad.data)) return LaunchBiasGrad<T, 1>(ctx, args);
    LaunchBiasGrad<T, kPackSize<T>>(ctx, args);
  });
}

}  // namespace pmd

// The top-k and its gradient on the GPU. A warp takes one token.
#include "kernels/router/top_k.h"
#include "kernels/router/warp.cuh"

namespace pmd::router {
namespace {

constexpr int kMaxWarps = 4;
constexpr int kMaxHeld = 16;  // keys in a lane's registers. More experts go to shared memory.

template <typename Sum, int kHeld>
__global__ void TopKKernel(TopKArgs args, int num_cells) {
  const int64_t token = TokenOfWarp();
  WaitForPriorKernel();
  ReleaseNextKernel();
  if (token >= args.num_tokens) return;
  RouteToken<Sum, kHeld>(ThisWarp(), args, token,
                         SharedCells<KeyOf<Sum>>() + threadIdx.x / kWarpSize * num_cells);
}

template <typename Sum>
__global__ void TopKGradKernel(TopKGradArgs args) {
  const int64_t token = TokenOfWarp();
  WaitForPriorKernel();
  ReleaseNextKernel();
  if (token >= args.num_tokens) return;
  GradOfToken(ThisWarp(), args, token,
              SharedCells<Sum>() + threadIdx.x / kWarpSize * args.num_experts);
}

Grid WarpPerToken(int64_t num_tokens, size_t bytes_each) {
  const int warps = WarpsThatFit(bytes_each, kMaxWarps);
  return {CeilDiv(num_tokens, warps), warps * kWarpSize, warps * bytes_each};
}

template <typename Sum, int kHeld>
void LaunchTopK(const CudaContext& ctx, const TopKArgs& args) {
  const int num_cells = CellsToRoute(args, kHeld > 0);
  Launch(ctx, TopKKernel<Sum, kHeld>, WarpPerToken(args.num_tokens, num_cells * sizeof(Sum)), args,
         num_cells);
}

}  // namespace

void TopK(const CudaContext& ctx, const TopKArgs& args) {
  if (args.logits.type == FloatType::kFloat64) return LaunchTopK<double, 0>(ctx, args);
  const int per_lane = CeilDiv(args.num_experts, kWarpSize);
  if (per_lane > kMaxHeld) return LaunchTopK<float, 0>(ctx, args);
  VisitBucket<1, 2, 4, 8, kMaxHeld>(
      per_lane, [&](auto held) { LaunchTopK<float, decltype(held)::value>(ctx, args); });
}

void TopKGrad(const CudaContext& ctx, const TopKGradArgs& args) {
  VisitSum(args.logits.type, [&](auto sum) {
    Launch(ctx, TopKGradKernel<decltype(sum)>,
           WarpPerToken(args.num_tokens, args.num_experts * sizeof(sum)), args);
  });
}

}  // namespace pmd::router

// Expert-choice routing and its gradient on the GPU. One warp computes each token's softmax.
#include "kernels/common/warp.cuh"
#include "kernels/portable/cuda.cuh"
// After SelectTop.
#include "kernels/expert_choice/expert_choice_impl.h"

namespace pmd {
namespace {

constexpr int kWarps = 8;

// A block takes 32 tokens. It writes their scores with a lane per token, so the stores coalesce.
template <typename Sum>
__global__ void ScoreKernel(ChoiceArgs args, Sum* scores) {
  __shared__ Softmax<Sum> softmaxes[kWarpSize];
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int64_t first_token = int64_t{blockIdx.x} * kWarpSize;
  const int tokens = Min<int64_t>(args.batch * args.seq_len - first_token, kWarpSize);
  WaitForPriorKernel();

  for (int t = warp; t < tokens; t += kWarps) {
    const int64_t first = (first_token + t) * args.num_experts;
    const auto softmax = Softmax<Sum>::Of(Warp{lane}, args.logits, first, args.num_experts);
    if (lane == 0) softmaxes[t] = softmax;
    for (int e = lane; e < args.num_experts; e += kWarpSize) {
      args.expert_idx[first + e] = -1;
      args.weights.Store(first + e, Sum{0});
    }
  }
  __syncthreads();

  if (lane >= tokens) return;
  const int64_t token = first_token + lane, sequence = token / args.seq_len;
  Sum* column = scores + sequence * args.num_experts * args.seq_len + token % args.seq_len;
  for (int e = warp; e < args.num_experts; e += kWarps) {
    column[e * args.seq_len] = softmaxes[lane](args.logits.Load<Sum>(token * args.num_experts + e));
  }
}

template <typename Sum>
__global__ void ChoiceGradKernel(ChoiceGradArgs args) {
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  WaitForPriorKernel();
  if (token >= args.num_tokens) return;
  ChoiceGradOfToken<Sum>(Warp{static_cast<int>(threadIdx.x % kWarpSize)}, args, token);
}

}  // namespace

void ScoreTokens(const CudaContext& ctx, const ChoiceArgs& args, void* scores) {
  VisitSum(args.logits.type, [&](auto sum) {
    using Sum = decltype(sum);
    Launch(ctx, ScoreKernel<Sum>,
           {CeilDiv(args.batch * args.seq_len, kWarpSize), kWarps * kWarpSize}, args,
           static_cast<Sum*>(scores));
  });
}

void ExpertChoiceGrad(const CudaContext& ctx, const ChoiceGradArgs& args) {
  VisitSum(args.logits.type, [&](auto sum) {
    Launch(ctx, ChoiceGradKernel<decltype(sum)>,
           {CeilDiv(args.num_tokens, kWarps), kWarps * kWarpSize}, args);
  });
}

template void ExpertChoice(const CudaContext&, const ChoiceArgs&);

}  // namespace pmd

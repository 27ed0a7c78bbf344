// Padding, the tally and the losses on the GPU. Only integers are summed by atomics.
#include "kernels/portable/cuda.cuh"
#include "kernels/router/warp.cuh"
// After ForEach and SelectTop.
#include "kernels/router/balancing_impl.h"

namespace pmd::router {
namespace {

constexpr int kCountThreads = 256;
constexpr int kTokenWarps = 4;
constexpr int kSumThreads = kWarpSize * kWarpSize;

// Returns what the cell held before.
__device__ __forceinline__ int64_t AddTo(int64_t& cell, int count) {
  return atomicAdd(reinterpret_cast<unsigned long long*>(&cell), count);
}

// A block takes a chunk of one sequence, with a thread for each token.
__global__ void CountKernel(CountArgs args, int64_t seq_len, int64_t chunks_per_sequence) {
  const Tally tally = args.tally;
  int* slots = SharedCells<int>();
  for (int e = threadIdx.x; e < tally.num_experts; e += kCountThreads) slots[e] = 0;
  const int64_t sequence = blockIdx.x / chunks_per_sequence;
  const int64_t position = blockIdx.x % chunks_per_sequence * kCountThreads + threadIdx.x;
  const int64_t token = sequence * seq_len + position;
  __syncthreads();
  WaitForPriorKernel();

  const bool is_token = position < seq_len && (!args.is_token || args.is_token[token]);
  for (int k = 0; is_token && k < args.top_k; ++k) {
    const int64_t expert = args.expert_idx[token * args.top_k + k];
    if (InRange(expert, tally.num_experts)) atomicAdd(&slots[expert], 1);
  }
  const int tokens = __syncthreads_count(is_token);

  for (int e = threadIdx.x; e < tally.num_experts; e += kCountThreads) {
    if (slots[e] > 0) AddTo(tally.SlotsOf(sequence)[e], slots[e]);
  }
  if (threadIdx.x > 0 || tokens == 0) return;
  AddTo(tally.Tokens(), tokens);
  if (AddTo(tally.TokensOf(sequence), tokens) == 0) AddTo(tally.Sequences(), 1);
}

template <typename Sum>
__global__ void TermsKernel(LossesArgs args, LossTerms* terms) {
  const int64_t token = TokenOfWarp();
  WaitForPriorKernel();
  if (token >= args.num_tokens) return;
  const LossTerms found = TermsOfToken<Sum>(ThisWarp(), args, token);
  if (ThisWarp().lane == 0) terms[token] = found;
}

// One block, whose first warp adds up the warps' sums.
__global__ void __launch_bounds__(kSumThreads) SumKernel(LossesArgs args, const LossTerms* terms) {
  __shared__ LossTerms of_warps[kWarpSize];
  const Warp team = ThisWarp();
  WaitForPriorKernel();

  LossTerms sum{0, 0};
  for (int64_t token = threadIdx.x; token < args.num_tokens; token += kSumThreads) {
    sum = {sum.loss + terms[token].loss, sum.z_loss + terms[token].z_loss};
  }
  sum = {team.Total(sum.loss), team.Total(sum.z_loss)};
  if (team.lane == 0) of_warps[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;

  sum = {team.Total(of_warps[team.lane].loss), team.Total(of_warps[team.lane].z_loss)};
  if (team.lane > 0) return;
  args.loss.Store(0, sum.loss);
  args.z_loss.Store(0, sum.z_loss);
}

template <typename Sum>
__global__ void LossesGradKernel(LossesGradArgs args) {
  const int64_t token = TokenOfWarp();
  WaitForPriorKernel();
  if (token < args.num_tokens) LossesGradOfToken<Sum>(ThisWarp(), args, token);
}

Grid GridOf(const LossesArgs& args) {
  return {CeilDiv(args.num_tokens, kTokenWarps), kTokenWarps * kWarpSize};
}

}  // namespace

void CountSlots(const CudaContext& ctx, const CountArgs& args) {
  if (args.from_zero) ClearTally(ctx, args.tally);
  const int64_t seq_len = args.num_tokens / args.tally.num_sequences;
  const int64_t chunks = CeilDiv(seq_len, kCountThreads);
  Launch(ctx, CountKernel,
         {args.tally.num_sequences * chunks, kCountThreads, args.tally.num_experts * sizeof(int)},
         args, seq_len, chunks);
}

void Losses(const CudaContext& ctx, const LossesArgs& args) {
  LossTerms* terms = ctx.Scratch<LossTerms>(args.num_tokens);
  VisitSum(args.logits.type,
           [&](auto sum) { Launch(ctx, TermsKernel<decltype(sum)>, GridOf(args), args, terms); });
  Launch(ctx, SumKernel, {1, kSumThreads}, args, static_cast<const LossTerms*>(terms));
}

void LossesGrad(const CudaContext& ctx, const LossesGradArgs& args) {
  VisitSum(args.logits.type,
           [&](auto sum) { Launch(ctx, LossesGradKernel<decltype(sum)>, GridOf(args), args); });
}

template void ClearPadding(const CudaContext&, const PaddingArgs&);
template void LimitSlots(const CudaContext&, const LimitArgs&);
template void FillScaled(const CudaContext&, const ScaleArgs&);

}  // namespace pmd::router

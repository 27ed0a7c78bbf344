// Expert-choice routing: a softmax over experts, then each expert's top tokens per sequence.
#pragma once

#include <cmath>

#include "kernels/common/module.h"
#include "kernels/common/numeric.h"

namespace pmd {

struct ChoiceArgs {
  Floats logits;  // [batch, seq_len, num_experts]
  int64_t batch = 0;
  int64_t seq_len = 0;
  int num_experts = 0;
  int64_t capacity = 0;
  Integers seq_lens;  // [batch], optional

  int32_t* expert_idx = nullptr;  // as logits
  Floats weights;                 // as logits
};

template <typename Ctx>
void ExpertChoice(const Ctx& ctx, const ChoiceArgs& args);

// Writes the scores as [batch, num_experts, seq_len], and marks every slot as not chosen.
// `scores` are doubles for float64 logits and floats otherwise.
void ScoreTokens(const CpuContext& ctx, const ChoiceArgs& args, void* scores);
void ScoreTokens(const CudaContext& ctx, const ChoiceArgs& args, void* scores);

struct ChoiceGradArgs {
  Floats logits;  // [num_tokens, num_experts]
  int64_t num_tokens = 0;
  int num_experts = 0;
  const int32_t* expert_idx = nullptr;
  Floats weights_grad;
  Floats logits_grad;
};

void ExpertChoiceGrad(const CpuContext& ctx, const ChoiceGradArgs& args);
void ExpertChoiceGrad(const CudaContext& ctx, const ChoiceGradArgs& args);

struct ExpertChoiceModule {
  ModuleKernel<ChoiceArgs> forward;
  ModuleKernel<ChoiceGradArgs> backward;
};
PMD_DECLARE_MODULE(expert_choice, ExpertChoiceModule);

// One token's softmax, computed by a `Team` of lanes: a warp on the GPU, one thread on the CPU.
template <typename Sum>
struct Softmax {
  Sum peak;
  Sum total;

  template <typename Team>
  PMD_HOST_DEVICE static Softmax Of(Team team, Floats logits, int64_t first, int num_experts) {
    Sum peak = -INFINITY;
    for (int e = team.lane; e < num_experts; e += Team::kSize) {
      peak = Max(peak, logits.Load<Sum>(first + e));
    }
    peak = team.Largest(peak);
    // In double, so that tokens with the same logits in another order still tie.
    double total = 0;
    for (int e = team.lane; e < num_experts; e += Team::kSize) {
      total += std::exp(logits.Load<Sum>(first + e) - peak);
    }
    return {peak, static_cast<Sum>(team.Total(total))};
  }

  PMD_HOST_DEVICE Sum operator()(Sum logit) const { return std::exp(logit - peak) / total; }
};

template <typename Sum, typename Team>
PMD_HOST_DEVICE void ChoiceGradOfToken(Team team, const ChoiceGradArgs& args, int64_t token) {
  const int64_t first = token * args.num_experts, last = first + args.num_experts;
  const auto softmax = Softmax<Sum>::Of(team, args.logits, first, args.num_experts);
  Sum mean = 0;
  int chosen = 0;
  for (int64_t i = first + team.lane; i < last; i += Team::kSize) {
    if (args.expert_idx[i] < 0) continue;
    mean += args.weights_grad.Load<Sum>(i) * softmax(args.logits.Load<Sum>(i));
    chosen = 1;
  }
  mean = team.Total(mean);
  chosen = team.Largest(chosen);
  for (int64_t i = first + team.lane; i < last; i += Team::kSize) {
    const Sum grad = args.expert_idx[i] < 0 ? 0 : args.weights_grad.Load<Sum>(i);
    // A token that nobody chose may be padding full of NaN.
    args.logits_grad.Store(i, chosen ? softmax(args.logits.Load<Sum>(i)) * (grad - mean) : Sum{0});
  }
}

}  // namespace pmd

// The router: logits, each token's top-k experts, the balancing loss, and their gradients.
//
// Results and sums are float64 for float64 inputs, and float32 for all others.
#pragma once

#include "kernels/common/module.h"
#include "kernels/common/numeric.h"

namespace pmd::router {

struct LogitsArgs {
  int64_t num_tokens = 0;
  int64_t hidden = 0;
  int num_experts = 0;
  Floats x;       // [num_tokens, hidden]
  Floats weight;  // [hidden, num_experts], of x's type or of the logits'
  Floats bias;    // [num_experts], optional
  Floats logits;  // [num_tokens, num_experts]. The backward pass reads their gradient here.
};

// Each gradient has its input's shape and type.
struct LogitsGradArgs : LogitsArgs {
  Floats x_grad;
  Floats weight_grad;
  Floats bias_grad;
};

enum class Score { kSoftmax, kSigmoid, kSqrtSoftplus };

// What the forward and backward passes of the top-k share.
struct Routing {
  Floats logits;  // [num_tokens, num_experts]
  int64_t num_tokens = 0;
  int num_experts = 0;
  int top_k = 0;
  Score score = Score::kSoftmax;
  bool renormalize = true;
  double routed_scale = 1;
  Integers expert_idx;  // [num_tokens, top_k]
  Floats weights;       // as expert_idx. The backward pass reads their gradient here.

  // The balancing loss is optional. It is a mean over sequences, which are equal runs of tokens.
  int64_t num_sequences = 0;
  int32_t* counts = nullptr;  // [num_sequences, num_experts]: the slots that chose each expert
  Floats loss;                // one value. The backward pass reads its gradient here.

  PMD_HOST_DEVICE int64_t SeqLen() const { return num_tokens / num_sequences; }

  // The loss is this times the sum, over tokens and experts, of count times share of score.
  PMD_HOST_DEVICE double LossFactor() const {
    return num_experts / (static_cast<double>(top_k) * num_tokens * SeqLen());
  }
};

struct TopKArgs : Routing {
  Floats bias;                    // [num_experts], optional
  const uint8_t* mask = nullptr;  // [num_tokens], optional
  int num_groups = 1;
  int top_groups = 1;
  bool sum_top2 = true;  // rank a group by its two best experts, not by its best

  PMD_HOST_DEVICE bool ClosesGroups() const { return top_groups < num_groups; }
};

struct TopKGradArgs : Routing {
  Floats logits_grad;
};

void Logits(const CpuContext& ctx, const LogitsArgs& args);
void Logits(const CudaContext& ctx, const LogitsArgs& args);
void LogitsGrad(const CpuContext& ctx, const LogitsGradArgs& args);
void LogitsGrad(const CudaContext& ctx, const LogitsGradArgs& args);

// Writes expert_idx and weights.
void TopK(const CpuContext& ctx, const TopKArgs& args);
void TopK(const CudaContext& ctx, const TopKArgs& args);
// Writes counts and loss, from the logits and expert_idx.
void BalancingLoss(const CpuContext& ctx, const Routing& args);
void BalancingLoss(const CudaContext& ctx, const Routing& args);
// The gradient through the weights, and through the loss if there is one.
void TopKGrad(const CpuContext& ctx, const TopKGradArgs& args);
void TopKGrad(const CudaContext& ctx, const TopKGradArgs& args);

// Those of balancing.h.
struct PaddingArgs;
struct CountArgs;
struct LimitArgs;
struct LossesArgs;
struct LossesGradArgs;
struct ScaleArgs;

}  // namespace pmd::router

namespace pmd {

struct RouterModule {
  ModuleKernel<router::LogitsArgs> logits;
  ModuleKernel<router::LogitsGradArgs> logits_grad;
  ModuleKernel<router::TopKArgs> top_k;
  ModuleKernel<router::Routing> balancing_loss;
  ModuleKernel<router::TopKGradArgs> top_k_grad;
  ModuleKernel<router::PaddingArgs> clear_padding;
  ModuleKernel<router::CountArgs> count_slots;
  ModuleKernel<router::LimitArgs> limit_slots;
  ModuleKernel<router::LossesArgs> losses;
  ModuleKernel<router::LossesGradArgs> losses_grad;
  ModuleKernel<router::ScaleArgs> fill_scaled;
};
PMD_DECLARE_MODULE(router, RouterModule);

}  // namespace pmd

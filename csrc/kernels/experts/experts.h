// The experts' matrix products, over rows that are grouped by expert. Only the device reads the
// offsets that say where each expert's rows lie, so the host never waits.
#pragma once

#include "kernels/common/module.h"
#include "kernels/experts/activation.h"
#include "kernels/quantize/quantize.h"

namespace pmd {

// Expert e has the rows from offsets[e] up to offsets[e + 1]. An offset that falls counts as the
// highest one before it, and one past `num_rows` as `num_rows`.
struct ExpertRows {
  const int32_t* offsets = nullptr;  // [num_experts + 1]
  int num_experts = 0;
  int64_t num_rows = 0;
};

// out = x @ weight[e] + bias[e]. Rows of no expert are not read, and give zeros.
struct GroupedArgs {
  FloatType type;  // of every array
  ExpertRows rows;
  int64_t in_width = 0, out_width = 0;
  const void *x = nullptr, *weight = nullptr, *bias = nullptr;
  void* out = nullptr;
};

// A gradient that is null is not computed.
struct GroupedGradArgs {
  GroupedArgs forward;
  const void* out_grad = nullptr;
  void *x_grad = nullptr, *weight_grad = nullptr, *bias_grad = nullptr;
};

// Rows [N, C] with scales [N, ceil(C / 128)]. Or the experts' matrices, transposed: [E, O, C], with
// scales [E, ceil(O / 128), ceil(C / 128)].
struct Float8Array {
  uint8_t* codes = nullptr;  // e4m3
  float* scales = nullptr;
};

struct Float8Operands {
  Float8Array x, gate_up, down;
  ModuleKernel<QuantizeArgs> quantize;  // for the rows that a pass makes
};

// out = activation(x @ gate_up[e] + gate_up_bias[e]) @ down[e] + down_bias[e], a row at a time.
struct MlpArgs {
  FloatType type;
  ExpertRows rows;
  int64_t hidden = 0, inner = 0;
  Activation activation;
  // With `slots.top_k` above 0, `x` holds tokens, and each row is read from its slot's token.
  // Otherwise `x` holds the rows, and those of no expert give zeros.
  RowMap slots;
  const void *x = nullptr, *gate_up = nullptr, *down = nullptr;
  const void *gate_up_bias = nullptr, *down_bias = nullptr;
  void* pre_activation = nullptr;  // optional: [num_rows, the width of gate_up]
  void* out = nullptr;             // optional: [num_rows, hidden]
  // If set, the products are in float8, and `x`, `gate_up` and `down` point to its members.
  const Float8Operands* float8 = nullptr;

  int64_t gate_up_width() const { return inner * (IsGated(activation) ? 2 : 1); }
};

// With slots, `out_grad` is the gradient of each token's weighted sum of its rows.
struct MlpGradArgs {
  MlpArgs forward;
  Floats weights, weights_grad;  // [num_tokens, top_k]
  const void* out_grad = nullptr;
  void* rows_grad = nullptr;  // [num_rows, hidden]: that of each row's input
  void *gate_up_grad = nullptr, *down_grad = nullptr;
  void *gate_up_bias_grad = nullptr, *down_bias_grad = nullptr;
};

// How many values of each expert's matrix stand for it in a sample.
constexpr int kSampleSize = 256;

// Rounds matrices [E, C, O] to float8, with a scale for each 128 x 128 values.
struct QuantizeWeightsArgs {
  Floats weights;
  int num_experts = 0;
  int64_t in_width = 0, out_width = 0;
  Float8Array out;
  // Optional: [E, kSampleSize], which is renewed. With `skips_same`, `out` holds an earlier result,
  // and an expert whose sample is as it was then is left alone.
  float* sample = nullptr;
  bool skips_same = false;
};

void GroupedMatmul(const CpuContext& ctx, const GroupedArgs& args);
void GroupedMatmul(const CudaContext& ctx, const GroupedArgs& args);
void GroupedMatmulGrad(const CpuContext& ctx, const GroupedGradArgs& args);
void GroupedMatmulGrad(const CudaContext& ctx, const GroupedGradArgs& args);
void Mlp(const CpuContext& ctx, const MlpArgs& args);
void Mlp(const CudaContext& ctx, const MlpArgs& args);
void MlpGrad(const CpuContext& ctx, const MlpGradArgs& args);
void MlpGrad(const CudaContext& ctx, const MlpGradArgs& args);
void QuantizeWeights(const CpuContext& ctx, const QuantizeWeightsArgs& args);
void QuantizeWeights(const CudaContext& ctx, const QuantizeWeightsArgs& args);

struct ExpertsModule {
  ModuleKernel<GroupedArgs> matmul;
  ModuleKernel<GroupedGradArgs> matmul_grad;
  ModuleKernel<MlpArgs> mlp;
  ModuleKernel<MlpGradArgs> mlp_grad;
  ModuleKernel<QuantizeWeightsArgs> quantize_weights;
};
PMD_DECLARE_MODULE(experts, ExpertsModule);

}  // namespace pmd

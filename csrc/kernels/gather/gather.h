// The gather and sum, which is the scatter's transpose, and its gradients.
#pragma once

#include "kernels/common/numeric.h"

namespace pmd {

constexpr int kColumnsPerScale = 128;

// The scales of float8 rows: float32, or ue8m0 bytes, which are powers of two.
struct Scales {
  const void* data = nullptr;
  int64_t per_row = 0;
  bool is_ue8m0 = false;

  PMD_HOST_DEVICE float At(int64_t row, int64_t column) const {
    if (!data) return 1.0f;
    const int64_t i = row * per_row + column / kColumnsPerScale;
    if (!is_ue8m0) return static_cast<const float*>(data)[i];
    const uint32_t exponent = static_cast<const uint8_t*>(data)[i];
    // 0 is 2^-127, a subnormal, and 255 is NaN: both set the first bit of the fraction.
    return BitCast<float>(exponent << 23 | (exponent == 0 || exponent == 255 ? 1u << 22 : 0u));
  }
};

// out[t] = residual[t] + the sum over t's rows, in slot order, of weight * (row + bias[expert]).
// `bias` and `residual` are float32 or of the result's type.
struct GatherArgs {
  RowMap map;
  Floats rows;  // [num_rows, hidden]
  int64_t hidden = 0;
  Scales scales;
  Floats weights;  // [num_tokens, top_k], optional
  Floats bias;     // [num_experts, hidden], optional; needs map.expert_indices
  int num_experts = 0;
  Floats residual;  // [num_tokens, hidden], optional

  // Where the row's bias starts, or -1 if it has none.
  PMD_HOST_DEVICE int64_t BiasOf(int row) const {
    if (!bias) return -1;
    const int expert = map.expert_indices[row];
    return InRange(expert, num_experts) ? expert * hidden : -1;
  }
};

void Gather(const CpuContext& ctx, const GatherArgs& args, void* out);
void Gather(const CudaContext& ctx, const GatherArgs& args, void* out);

// The gradients of a weighted gather's rows and weights. Float8 rows get none.
struct GatherGradArgs {
  GatherArgs forward;
  const void* out_grad = nullptr;
  void* rows_grad = nullptr;
  Floats weights_grad;
};

void GatherGrad(const CpuContext& ctx, const GatherGradArgs& args);
void GatherGrad(const CudaContext& ctx, const GatherGradArgs& args);

// Each expert sums weight * out_grad[token] over its rows, in a fixed order.
struct BiasGradArgs {
  RowMap map;
  const int32_t* offsets = nullptr;      // [num_experts + 1]
  const int32_t* slot_of_row = nullptr;  // [num_rows], from InvertRowMap
  int num_experts = 0;
  int64_t hidden = 0;
  Floats weights;  // optional
  Floats out_grad;
  Floats bias_grad;

  PMD_HOST_DEVICE int64_t FirstRow(int expert) const {
    return Min<int64_t>(Max(offsets[expert], 0), map.num_rows);
  }
};

void BiasGrad(const CpuContext& ctx, const BiasGradArgs& args);
void BiasGrad(const CudaContext& ctx, const BiasGradArgs& args);

}  // namespace pmd

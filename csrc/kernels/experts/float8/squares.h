// The GPU's fast ways to make float8 operands. Each returns false for what it does not serve:
// widths that are no multiple of 16, unaligned data, float64 weights, and rows in float32 or
// float64.
#pragma once

#include "kernels/experts/float8/product.h"

namespace pmd {

// With `is_stale`, only the experts for which it is not 0.
struct BlocksJob {
  QuantizeWeightsArgs args;
  const int32_t* is_stale;
};

struct TransposeJob {
  Float8Array from, to;
  int64_t num_experts, height, width;
};

// If the type is e4m3, `rows` come with `row_scales`.
struct ColumnsJob {
  Schedule schedule;
  Matrix rows;
  FloatType type;
  const float* row_scales;
  Float8Array to;
};

bool RunInSquares(const CudaContext& ctx, const BlocksJob& job);
bool RunInSquares(const CudaContext& ctx, const TransposeJob& job);
bool RunInSquares(const CudaContext& ctx, const ColumnsJob& job);

template <typename Job>
bool RunInSquares(const CpuContext&, const Job&) {
  return false;
}

}  // namespace pmd

// One ragged product in float8. Its sum goes in steps of 128 terms. A step's terms lie side by side
// in both operands, as the tensor cores need, and share one scale in each.
#pragma once

#include "kernels/experts/product.h"

namespace pmd {

constexpr int kStepTerms = kColumnsPerScale;

PMD_HOST_DEVICE constexpr int64_t StepsFor(int64_t terms) { return CeilDiv(terms, kStepTerms); }

// The number of scales that a run has. A whole tile's may be read, wherever the width ends.
PMD_HOST_DEVICE constexpr int64_t ScalesPerRun(int64_t width) { return RoundUp(width, 256); }

// `a.data` and `b.data` are e4m3, and `type` is the result's. There are two forms.
//
// In Form::kRowsTransposed the operands are Float8Arrays: rows, and the experts' matrices.
//
// In Form::kWeights the sum runs over an expert's rows, so a step is one run of the schedule. An
// operand is [runs, width, 128], with zeros after a run's last row. Its scales are
// [runs, ScalesPerRun(width)].
struct Float8Product : Product {
  const float *a_scales = nullptr, *b_scales = nullptr;
  const int32_t* first_runs = nullptr;  // [num_experts], for Form::kWeights
};

// For sm_90a. These need half precision, and rows of codes that are multiples of 16 bytes and start
// at such addresses. A gated activation needs an inner width that is a multiple of kFusedColumns.
constexpr int kFusedColumns = 64;
void MultiplyOnHopper(const CudaContext&, const Float8Product&, const Schedule&);
void MultiplyOnHopper(const CudaContext&, const Float8Product&, const Schedule&,
                      const ActivationStep&);
void MultiplyOnHopper(const CudaContext&, const Float8Product&, const Schedule&,
                      const GradientStep&);

}  // namespace pmd

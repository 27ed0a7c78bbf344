// pmd_permute, its transpose pmd_sum_rows, and pmd_digest_permute: moe_a2a_dispatch on one rank.
#include "ops/registration.h"

namespace pmd {
namespace {

Shapes PermuteShapes(const Shape& x, const MaybeShape& scale, const Shape&, const Shape& indices) {
  return {{Dim(indices, 0), Dim(x, 1)}, scale ? Shape{Dim(indices, 0), Dim(*scale, 1)} : Shape{0}};
}

Dtypes PermuteDtypes(DataType x, const MaybeDtype& scale, DataType, DataType) {
  return {x, scale ? *scale : DataType::FLOAT32};
}

Shapes PermuteGradShapes(const Shape& row_map, const Shape& y_grad) {
  return {{Dim(row_map, 0), Dim(y_grad, 1)}};
}

// Without this, Paddle would assume that the gradient is float32.
Dtypes PermuteGradDtypes(DataType, DataType y_grad) { return {y_grad}; }

// Unlike pmd_unpermute, this keeps no rows alive for its backward pass.
Tensors SumRowsOp(const Tensor& y, const Tensor& row_map, const Tensor& expert_indices) {
  RequireShape(y, "y", "[N, H]", {RowMapOf(row_map, expert_indices).num_rows, kAny});
  return {SumRows(y, row_map)};
}

Shapes SumRowsShapes(const Shape& y, const Shape& row_map, const Shape&) {
  return {{Dim(row_map, 0), Dim(y, 1)}};
}

Dtypes SumRowsDtypes(DataType y, DataType, DataType) { return {y}; }

Tensors SumRowsGrad(const Tensor& row_map, const Tensor& expert_indices, const Tensor& out_grad) {
  RequireRetained(row_map);
  return {ScatterRows(out_grad, Tensor(), row_map, expert_indices)[0]};
}

Shapes SumRowsGradShapes(const Shape&, const Shape& indices, const Shape& out_grad) {
  return {{Dim(indices, 0), Dim(out_grad, 1)}};
}

Dtypes SumRowsGradDtypes(DataType, DataType, DataType out_grad) { return {out_grad}; }

Tensors DigestPermute(const Tensor& x, const Tensor& scale, const Tensor& expert_idx,
                      int64_t num_experts) {
  const Device device(x, "x");
  const Slots slots = RequireDispatchInputs(device, x, scale, expert_idx, Tensor());
  DigestArgs args = DigestOf(slots, num_experts);

  const Tensor row_map = device.Empty({slots.num_tokens, slots.top_k});
  const Tensor counts = device.Empty({1, num_experts});
  args.row_map = DataOf<int32_t>(row_map);
  args.counts = DataOf<int32_t>(counts);

  Tensors moved;
  device.Run([&](auto ctx) {
    const auto scatter = [&](int64_t rows) {
      const RowMap map{args.row_map, nullptr, slots.num_tokens, slots.top_k, rows};
      moved = ScatterBy(device, map, x, scale);
    };
    if (slots.top_k > 1) return scatter(DigestAndRead(ctx, args, slots, [] {}).status.rows_needed);
    // With one slot per token the result is at most as large as x, so the copy need not wait for
    // the host to learn N.
    const int64_t rows =
        DigestAndRead(ctx, args, slots, [&] { scatter(slots.num_tokens); }).status.rows_needed;
    Shrink(moved[0], {rows, x.shape()[1]});
    if (scale.defined()) Shrink(moved[1], {rows, scale.shape()[1]});
  });
  return {moved[0], moved[1], counts, row_map};
}

Shapes DigestPermuteShapes(const Shape& x, const MaybeShape& scale, const Shape& expert_idx,
                           int64_t num_experts) {
  Shapes shapes = PermuteShapes(x, scale, {}, {kAny});
  shapes.push_back({1, num_experts});
  shapes.push_back({Dim(expert_idx, 0), Dim(expert_idx, 1, 1)});
  return shapes;
}

Dtypes DigestPermuteDtypes(DataType x, const MaybeDtype& scale, DataType) {
  return {x, scale ? *scale : DataType::FLOAT32, DataType::INT32, DataType::INT32};
}

}  // namespace
}  // namespace pmd

PMD_BUILD_OP(pmd_permute)
    .Inputs({"X", paddle::Optional("Scale"), "RowMap", "ExpertIndices"})
    .Outputs({"Y", "YScale"})
    .SetKernelFn(PMD_KERNEL(pmd::ScatterRows))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::PermuteShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::PermuteDtypes));

PMD_BUILD_GRAD_OP(pmd_permute)
    .Inputs({"RowMap", paddle::Grad("Y")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PMD_KERNEL(pmd::ScatterRowsGrad))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::PermuteGradShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::PermuteGradDtypes));

PMD_BUILD_OP(pmd_sum_rows)
    .Inputs({"Y", "RowMap", "ExpertIndices"})
    .Outputs({"Out"})
    .SetKernelFn(PMD_KERNEL(pmd::SumRowsOp))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::SumRowsShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::SumRowsDtypes));

PMD_BUILD_GRAD_OP(pmd_sum_rows)
    .Inputs({"RowMap", "ExpertIndices", paddle::Grad("Out")})
    .Outputs({paddle::Grad("Y")})
    .SetKernelFn(PMD_KERNEL(pmd::SumRowsGrad))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::SumRowsGradShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::SumRowsGradDtypes));

PMD_BUILD_OP(pmd_digest_permute)
    .Inputs({"X", paddle::Optional("Scale"), "ExpertIdx"})
    .Outputs({"Y", "YScale", "Counts", "RowMap"})
    .Attrs({"num_experts: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::DigestPermute))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::DigestPermuteShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::DigestPermuteDtypes));

PMD_BUILD_GRAD_OP(pmd_digest_permute)
    .Inputs({"RowMap", paddle::Grad("Y")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PMD_KERNEL(pmd::ScatterRowsGrad))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::PermuteGradShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::PermuteGradDtypes));

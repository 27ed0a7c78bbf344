// pmd_permute_weights and pmd_unpermute_weights: one float per slot, to rows and back.
#include "kernels/slots/slots.h"
#include "ops/registration.h"

namespace pmd {
namespace {

Words WordsOf(const Tensor& tensor) {
  return {DataOf(tensor), static_cast<int>(ItemBytes(tensor))};
}

Tensors PermuteWeights(const Tensor& weights, const Tensor& row_map, const Tensor& indices) {
  const Device device(weights, "weights");
  device.RequireHere(row_map, "the route");
  device.RequireHere(indices, "the route");
  const RowMap map = RowMapOf(row_map, indices);
  const Floats values = FloatsOf(weights, "weights");
  RequirePerSlot(weights, "weights", map.num_tokens, map.top_k);
  const Tensor out = device.Empty({map.num_rows}, weights.dtype());
  device.Run([&](auto ctx) { SlotsToRows(ctx, map, values.data, WordsOf(out)); });
  return {out};
}

// `per_row` is [N] or [N, 1].
RowMap RowMapFor(const Device& device, const Tensor& per_row, const Tensor& row_map) {
  device.RequireHere(row_map, "the row map");
  const int64_t num_rows = Dim(per_row.shape(), 0);
  PMD_REQUIRE(num_rows == per_row.numel(), "the rows' weights have shape ",
              ShapeText(per_row.shape()), "; expected [N] or [N, 1]");
  return RowMapOf(row_map, Tensor(), num_rows);
}

Tensors UnpermuteWeights(const Tensor& per_row, const Tensor& row_map) {
  const Device device(per_row, "the rows' weights");
  const RowMap map = RowMapFor(device, per_row, row_map);
  const Floats values = FloatsOf(per_row, "the rows' weights");
  const Tensor out = device.Empty({map.num_tokens, map.top_k}, per_row.dtype());
  device.Run([&](auto ctx) { RowsToSlots(ctx, map, values.data, WordsOf(out)); });
  return {out};
}

Tensors PermuteWeightsGrad(const Tensor& weights, const Tensor& row_map, const Tensor& out_grad) {
  RequireRetained(row_map);
  Tensor grad = UnpermuteWeights(out_grad, row_map)[0];
  RequirePerSlot(weights, "weights", grad.shape()[0], grad.shape()[1]);
  Shrink(grad, weights.shape());
  return {grad};
}

Tensors UnpermuteWeightsGrad(const Tensor& per_row, const Tensor& row_map, const Tensor& out_grad) {
  RequireRetained(row_map);
  const char* name = "the weights' gradient";
  const Device device(out_grad, name);
  const RowMap map = RowMapFor(device, per_row, row_map);
  RequireShape(out_grad, name, "[T, K]", {map.num_tokens, map.top_k});
  const Tensor grad = device.Empty(per_row.shape(), per_row.dtype());
  device.Run(
      [&](auto ctx) { AddSlotsToRows(ctx, map, FloatsOf(out_grad, name), FloatsOf(grad, name)); });
  return {grad};
}

Shapes PermuteWeightsShapes(const Shape&, const Shape&, const Shape& indices) { return {indices}; }
Dtypes PermuteWeightsDtypes(DataType weights, DataType, DataType) { return {weights}; }
Shapes UnpermuteWeightsShapes(const Shape&, const Shape& row_map) { return {row_map}; }
Dtypes UnpermuteWeightsDtypes(DataType per_row, DataType) { return {per_row}; }
Shapes GradShapes(const Shape& input, const Shape&, const Shape&) { return {input}; }

}  // namespace
}  // namespace pmd

PMD_BUILD_OP(pmd_permute_weights)
    .Inputs({"Weights", "RowMap", "ExpertIndices"})
    .Outputs({"Out"})
    .SetKernelFn(PMD_KERNEL(pmd::PermuteWeights))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::PermuteWeightsShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::PermuteWeightsDtypes));

PMD_BUILD_GRAD_OP(pmd_permute_weights)
    .Inputs({"Weights", "RowMap", paddle::Grad("Out")})
    .Outputs({paddle::Grad("Weights")})
    .SetKernelFn(PMD_KERNEL(pmd::PermuteWeightsGrad))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::GradShapes));

PMD_BUILD_OP(pmd_unpermute_weights)
    .Inputs({"Weights", "RowMap"})
    .Outputs({"Out"})
    .SetKernelFn(PMD_KERNEL(pmd::UnpermuteWeights))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::UnpermuteWeightsShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::UnpermuteWeightsDtypes));

PMD_BUILD_GRAD_OP(pmd_unpermute_weights)
    .Inputs({"Weights", "RowMap", paddle::Grad("Out")})
    .Outputs({paddle::Grad("Weights")})
    .SetKernelFn(PMD_KERNEL(pmd::UnpermuteWeightsGrad))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::GradShapes));

// pmd_unpermute: the gather with weights, bias, residual or float8 rows.
#include "kernels/gather/gather.h"
#include "kernels/slots/slots.h"
#include "ops/gather_inputs.h"
#include "ops/registration.h"

namespace pmd {
namespace {

Tensors Unpermute(const Tensor& y, const Tensor& scale, const Tensor& row_map,
                  const Tensor& indices, const Tensor& offsets, const Tensor& weights,
                  const Tensor& bias, const Tensor& residual, const std::string& float8_format) {
  const Device device(y, "y");
  const GatherArgs args =
      GatherOf(device, y, scale, row_map, indices, offsets, weights, bias, residual, float8_format);
  const Tensor out = device.Empty({args.map.num_tokens, args.hidden}, ResultDtype(y.dtype()));
  device.Run([&](auto ctx) { Gather(ctx, args, DataOf(out)); });
  return {out};
}

Tensors UnpermuteGrad(const Tensor& y, const Tensor& scale, const Tensor& row_map,
                      const Tensor& indices, const Tensor& offsets, const Tensor& weights,
                      const Tensor& bias, const Tensor& residual, const Tensor& out_grad,
                      const std::string& float8_format) {
  RequireRetained(row_map);
  // A saved tensor of no elements comes back from `recompute` with no place.
  const char* grad_name = "the result's gradient";
  const Device device(out_grad, grad_name);
  const GatherArgs args =
      GatherOf(device, y, scale, row_map, indices, offsets, weights, bias, residual, float8_format);

  RequireDtype(out_grad, grad_name, {ResultDtype(y.dtype())});
  RequireShape(out_grad, grad_name, "[T, H]", {args.map.num_tokens, args.hidden});

  const auto like = [&](const Tensor& input) {
    return input.defined() ? device.Empty(input.shape(), input.dtype()) : Tensor();
  };
  const bool is_float8 = ItemBytes(y) == 1;
  const Tensor y_grad = is_float8 ? device.Empty({0}, y.dtype()) : like(y);
  const Tensor weights_grad = like(weights), bias_grad = like(bias), residual_grad = like(residual);
  device.Run([&](auto ctx) {
    const Floats grad = FloatsOf(out_grad, grad_name);
    if (IsGiven(weights)) {
      GatherGrad(ctx, {args, grad.data, DataOf(y_grad), FloatsOf(weights_grad, "weights")});
    } else if (!is_float8) {
      Scatter(ctx, {args.map, PlaneOf(out_grad, y_grad)});
    }
    if (IsGiven(bias)) {
      int32_t* slot_of_row = ctx.template Scratch<int32_t>(args.map.num_rows);
      InvertRowMap(ctx, args.map, slot_of_row);
      BiasGrad(ctx, {args.map, DataOf<int32_t>(offsets), slot_of_row, args.num_experts, args.hidden,
                     args.weights, grad, FloatsOf(bias_grad, "bias")});
    }
    if (IsGiven(residual) && residual.dtype() == out_grad.dtype()) {
      CopyBytes(ctx, DataOf(residual_grad), grad.data, out_grad.numel() * ItemBytes(out_grad));
    } else if (IsGiven(residual)) {
      ConvertFloats(ctx, grad, FloatsOf(residual_grad, "residual"), out_grad.numel());
    }
  });
  return {y_grad, weights_grad, bias_grad, residual_grad};
}

Shapes UnpermuteShapes(const Shape& y, const MaybeShape&, const Shape& row_map, const Shape&,
                       const MaybeShape&, const MaybeShape&, const MaybeShape&, const MaybeShape&) {
  return {{Dim(row_map, 0), Dim(y, 1)}};
}

Dtypes UnpermuteDtypes(DataType y, const MaybeDtype&, DataType, DataType, const MaybeDtype&,
                       const MaybeDtype&, const MaybeDtype&, const MaybeDtype&) {
  return {ResultDtype(y)};
}

Shapes UnpermuteGradShapes(const Shape& y, const MaybeShape&, const Shape&, const Shape&,
                           const MaybeShape&, const MaybeShape& weights, const MaybeShape& bias,
                           const MaybeShape& residual, const Shape&) {
  const auto like = [](const MaybeShape& input) { return input ? *input : Shape{}; };
  return {y, like(weights), like(bias), like(residual)};
}

}  // namespace
}  // namespace pmd

PMD_BUILD_OP(pmd_unpermute)
    .Inputs({"Y", paddle::Optional("Scale"), "RowMap", "ExpertIndices", paddle::Optional("Offsets"),
             paddle::Optional("Weights"), paddle::Optional("Bias"), paddle::Optional("Residual")})
    .Outputs({"Out"})
    .Attrs({"float8_format: std::string"})
    .SetKernelFn(PMD_KERNEL(pmd::Unpermute))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::UnpermuteShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::UnpermuteDtypes));

PMD_BUILD_GRAD_OP(pmd_unpermute)
    .Inputs({"Y", paddle::Optional("Scale"), "RowMap", "ExpertIndices", paddle::Optional("Offsets"),
             paddle::Optional("Weights"), paddle::Optional("Bias"), paddle::Optional("Residual"),
             paddle::Grad("Out")})
    .Outputs({paddle::Grad("Y"), paddle::Grad(paddle::Optional("Weights")),
              paddle::Grad(paddle::Optional("Bias")), paddle::Grad(paddle::Optional("Residual"))})
    .Attrs({"float8_format: std::string"})
    .SetKernelFn(PMD_KERNEL(pmd::UnpermuteGrad))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::UnpermuteGradShapes));

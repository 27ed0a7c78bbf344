// pmd_grouped_matmul
#include "ops/expert_inputs.h"
#include "ops/modules.h"
#include "ops/registration.h"

namespace pmd {
namespace {

GroupedArgs GroupedOf(const Device& device, const Tensor& x, const Tensor& weight,
                      const Tensor& offsets, const Tensor& bias) {
  device.RequireHere(x, "x");
  const Shape rows = RequireShape(x, "x", "[N, C]", {kAny, kAny});
  const FloatType type = FloatsOf(x, "x").type;
  const Shape shape =
      RequireMatrices(device, weight, "weight", "[E, C, O]", {kAny, rows[1], kAny}, x.dtype());
  return {type,
          ExpertRowsOf(device, offsets, shape[0], rows[0]),
          shape[1],
          shape[2],
          DataOf(x),
          DataOf(weight),
          BiasOf(device, bias, "bias", "[E, O]", {shape[0], shape[2]}, x.dtype())};
}

Tensors GroupedMatmulOp(const Tensor& x, const Tensor& weight, const Tensor& offsets,
                        const Tensor& bias, int64_t) {
  const Device device(x, "x");
  GroupedArgs args = GroupedOf(device, x, weight, offsets, bias);
  const Tensor out = device.Empty({args.rows.num_rows, args.out_width}, x.dtype());
  args.out = DataOf(out);
  device.Run([&](auto ctx) { PMD_MODULE(experts).matmul(ctx, args); });
  return {out};
}

Tensors GroupedMatmulGradOp(const Tensor& x, const Tensor& weight, const Tensor& offsets,
                            const Tensor& bias, const Tensor& out_grad, int64_t wanted) {
  RequireRetained(offsets);
  const char* name = "the result's gradient";
  const Device device(out_grad, name);
  const GroupedArgs forward = GroupedOf(device, x, weight, offsets, bias);
  RequireDtype(out_grad, name, {x.dtype()});
  RequireShape(out_grad, name, "[N, O]", {forward.rows.num_rows, forward.out_width});
  Wanted grads(device, wanted);
  const GroupedGradArgs args{forward, DataOf(out_grad), grads.Next(x), grads.Next(weight),
                             grads.Next(bias)};
  device.Run([&](auto ctx) { PMD_MODULE(experts).matmul_grad(ctx, args); });
  return grads.results;
}

Shapes MatmulShapes(const Shape& x, const Shape& weight, const Shape&, const MaybeShape&) {
  return {{Dim(x, 0), Dim(weight, 2)}};
}

Dtypes MatmulDtypes(DataType x, DataType, DataType, const MaybeDtype&) { return {x}; }

Shapes MatmulGradShapes(const Shape& x, const Shape& weight, const Shape&, const MaybeShape& bias,
                        const Shape&) {
  return {x, weight, bias ? *bias : Shape{}};
}

}  // namespace
}  // namespace pmd

PMD_BUILD_OP(pmd_grouped_matmul)
    .Inputs({"X", "Weight", "Offsets", paddle::Optional("Bias")})
    .Outputs({"Out"})
    .Attrs({"wanted: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::GroupedMatmulOp))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::MatmulShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::MatmulDtypes));

PMD_BUILD_GRAD_OP(pmd_grouped_matmul)
    .Inputs({"X", "Weight", "Offsets", paddle::Optional("Bias"), paddle::Grad("Out")})
    .Outputs({paddle::Grad("X"), paddle::Grad("Weight"), paddle::Grad(paddle::Optional("Bias"))})
    .Attrs({"wanted: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::GroupedMatmulGradOp))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::MatmulGradShapes));

// pmd_router_logits: x @ weight + bias in true float32, or float64.
#include "kernels/router/router.h"
#include "ops/gather_inputs.h"
#include "ops/modules.h"
#include "ops/registration.h"

namespace pmd {
namespace {

DataType LogitsDtype(DataType x) { return x == DataType::FLOAT64 ? x : DataType::FLOAT32; }

// x's shape with E in place of H, or [T, E].
Shape LogitsShape(Shape x, int64_t num_experts, bool flatten) {
  if (!x.empty()) x.pop_back();
  if (flatten) {
    int64_t tokens = 1;
    for (int64_t size : x) tokens = tokens < 0 || size < 0 ? kAny : tokens * size;
    x = {tokens};
  }
  x.push_back(num_experts);
  return x;
}

router::LogitsArgs LogitsOf(const Device& device, const Tensor& x, const Tensor& weight,
                            const Tensor& bias) {
  PMD_REQUIRE(x.defined(), "x is missing");
  device.RequireHere(x, "x");
  device.RequireHere(weight, "weight");
  device.RequireHere(bias, "bias");
  router::LogitsArgs args;
  args.x = FloatsOf(x, "x");
  RequireDtype(weight, "weight", {LogitsDtype(x.dtype()), x.dtype()});
  args.weight = FloatsOf(weight, "weight");
  const Shape shape = RequireShape(weight, "weight", "[H, E]", {kAny, kAny}), x_shape = x.shape();
  RequireRange(shape[0], "the hidden size in weight", 1, kMaxRows);
  RequireRange(shape[1], "the number of experts in weight", 1, kMaxExperts);
  PMD_REQUIRE(!x_shape.empty() && x_shape.back() == shape[0], "x has shape ", ShapeText(x_shape),
              "; expected [..., ", shape[0], "]");
  args.hidden = shape[0];
  args.num_experts = static_cast<int>(shape[1]);
  args.num_tokens = x.numel() / args.hidden;
  RequireRange(args.num_tokens, "the number of tokens in x", 0, kMaxRows);
  if (IsGiven(bias)) {
    args.bias = FloatsOf(bias, "bias");
    RequireShape(bias, "bias", "[E]", {shape[1]});
  }
  return args;
}

Tensors RouterLogits(const Tensor& x, const Tensor& weight, const Tensor& bias, bool flatten) {
  const Device device(x, "x");
  router::LogitsArgs args = LogitsOf(device, x, weight, bias);
  const Tensor logits =
      device.Empty(LogitsShape(x.shape(), args.num_experts, flatten), LogitsDtype(x.dtype()));
  args.logits = FloatsOf(logits, "logits");
  device.Run([&](auto ctx) { PMD_MODULE(router).logits(ctx, args); });
  return {logits};
}

Tensors RouterLogitsGrad(const Tensor& x, const Tensor& weight, const Tensor& bias,
                         const Tensor& logits_grad, bool flatten) {
  const char* name = "the logits' gradient";
  const Device device(logits_grad, name);
  router::LogitsGradArgs args{LogitsOf(device, x, weight, bias)};
  RequireDtype(logits_grad, name, {LogitsDtype(x.dtype())});
  RequireShape(logits_grad, name, "[..., E]", LogitsShape(x.shape(), args.num_experts, flatten));
  const auto like = [&](const Tensor& input) {
    return input.defined() ? device.Empty(input.shape(), input.dtype()) : Tensor();
  };
  const Tensors grads{like(x), like(weight), like(bias)};
  args.logits = FloatsOf(logits_grad, name);
  args.x_grad = FloatsOf(grads[0], "x");
  args.weight_grad = FloatsOf(grads[1], "weight");
  if (IsGiven(bias)) args.bias_grad = FloatsOf(grads[2], "bias");
  device.Run([&](auto ctx) { PMD_MODULE(router).logits_grad(ctx, args); });
  return grads;
}

Shapes LogitsShapes(const Shape& x, const Shape& weight, const MaybeShape&, bool flatten) {
  return {LogitsShape(x, Dim(weight, 1), flatten)};
}

Dtypes LogitsDtypes(DataType x, DataType, const MaybeDtype&) { return {LogitsDtype(x)}; }

Shapes LogitsGradShapes(const Shape& x, const Shape& weight, const MaybeShape& bias, const Shape&) {
  return {x, weight, bias ? *bias : Shape{}};
}

}  // namespace
}  // namespace pmd

PMD_BUILD_OP(pmd_router_logits)
    .Inputs({"X", "Weight", paddle::Optional("Bias")})
    .Outputs({"Logits"})
    .Attrs({"flatten: bool"})
    .SetKernelFn(PMD_KERNEL(pmd::RouterLogits))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::LogitsShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::LogitsDtypes));

PMD_BUILD_GRAD_OP(pmd_router_logits)
    .Inputs({"X", "Weight", paddle::Optional("Bias"), paddle::Grad("Logits")})
    .Outputs({paddle::Grad("X"), paddle::Grad("Weight"), paddle::Grad(paddle::Optional("Bias"))})
    .Attrs({"flatten: bool"})
    .SetKernelFn(PMD_KERNEL(pmd::RouterLogitsGrad))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::LogitsGradShapes));

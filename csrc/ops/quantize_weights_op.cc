// pmd_quantize_weights, and the same into the tensors of an earlier call.
#include "ops/expert_inputs.h"
#include "ops/modules.h"
#include "ops/quantize.h"
#include "ops/registration.h"

namespace pmd {
namespace {

QuantizeWeightsArgs ArgsOf(const Device& device, const Tensor& weights) {
  const Shape shape =
      RequireMatrices(device, weights, "weights", "[E, C, O]", {kAny, kAny, kAny}, weights.dtype());
  return {FloatsOf(weights, "weights"), static_cast<int>(shape[0]), shape[1], shape[2]};
}

Shapes ResultShapes(const Shape& weights) {
  const auto blocks = [](int64_t size) {
    return size < 0 ? kAny : CeilDiv(size, int64_t{kColumnsPerScale});
  };
  const int64_t experts = Dim(weights, 0), in = Dim(weights, 1), out = Dim(weights, 2);
  return {{experts, out, in}, {experts, blocks(out), blocks(in)}};
}

Dtypes ResultDtypes(DataType) { return {DataType::UINT8, DataType::FLOAT32}; }

Tensors QuantizeWeightsOp(const Tensor& weights) {
  const Device device(weights, "weights");
  QuantizeWeightsArgs args = ArgsOf(device, weights);
  const Shapes shapes = ResultShapes(weights.shape());
  const Tensor codes = device.Empty(shapes[0], DataType::UINT8);
  const Tensor scale = device.Empty(shapes[1], DataType::FLOAT32);
  args.out = {DataOf<uint8_t>(codes), DataOf<float>(scale)};
  device.Run([&](auto ctx) { PMD_MODULE(experts).quantize_weights(ctx, args); });
  return {codes, scale};
}

// Writes into `codes`, `scale` and `sample`, and returns those three. It makes them if `codes` is
// absent. With `skips_same` it leaves out each expert whose weights still agree with its sample.
Tensors Requantize(const Tensor& weights, const Tensor& codes, const Tensor& scale,
                   const Tensor& sample, bool skips_same) {
  const Device device(weights, "weights");
  QuantizeWeightsArgs args = ArgsOf(device, weights);
  const Shape per_expert{args.num_experts, kSampleSize};
  if (!codes.defined()) {
    const Shapes shapes = ResultShapes(weights.shape());
    return Requantize(weights, device.Empty(shapes[0], DataType::UINT8),
                      device.Empty(shapes[1], DataType::FLOAT32),
                      device.Empty(per_expert, DataType::FLOAT32), false);
  }
  RequireFloat8Matrices(device, {codes, scale}, "weights", "[E, O, C]", weights.shape(), args.out);
  device.RequireHere(sample, "sample");
  RequireDtype(sample, "sample", {DataType::FLOAT32});
  RequireShape(sample, "sample", "a row for each expert", per_expert);
  args.sample = DataOf<float>(sample);
  args.skips_same = skips_same;
  device.Run([&](auto ctx) { PMD_MODULE(experts).quantize_weights(ctx, args); });
  return {codes, scale, sample};
}

const bool registered = Procedures().emplace("requantize", AsDirectKernel(Requantize)).second;

}  // namespace
}  // namespace pmd

PMD_BUILD_OP(pmd_quantize_weights)
    .Inputs({"Weights"})
    .Outputs({"Codes", "Scale"})
    .SetKernelFn(PMD_KERNEL(pmd::QuantizeWeightsOp))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::ResultShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::ResultDtypes));

PMD_BUILD_GRAD_OP(pmd_quantize_weights)
    .Inputs({"Weights", paddle::Grad("Scale")})
    .Outputs({paddle::Grad("Weights")})
    .SetKernelFn(PMD_KERNEL(pmd::RefuseGradient));

// pmd_clear_padding: a copy of x in which padding is overwritten, and which tokens are real.
#include "kernels/router/balancing.h"
#include "ops/modules.h"
#include "ops/registration.h"

namespace pmd {
namespace {

// For an x of no known rank, one unknown size.
Shape TokensShape(const Shape& x) {
  int64_t tokens = x.empty() ? kAny : 1;
  for (size_t i = 0; i + 1 < x.size(); ++i) tokens = tokens < 0 || x[i] < 0 ? kAny : tokens * x[i];
  return {tokens};
}

router::PaddingArgs RowsOf(const Tensor& x, const Tensor& y) {
  return {DataOf(x), DataOf(y), TokensShape(x.shape())[0], x.shape().back() * ItemBytes(x)};
}

void RequireRows(const Tensor& x, const char* name) {
  const Shape shape = x.shape();
  PMD_REQUIRE(shape.size() >= 2 && shape.back() > 0, name, " has shape ", ShapeText(shape),
              "; expected [..., H] with a leading axis");
}

void SetLengths(router::PaddingArgs& args, const Tensor& seq_lens, Shape leading) {
  args.seq_len = leading.back();
  args.seq_lens = IntegersOf(seq_lens, "seq_lens");
  leading.pop_back();
  if (seq_lens.shape() != leading) {
    leading.push_back(1);
    RequireShape(seq_lens, "seq_lens", "[B]", TokensShape(leading));
  }
  // On a GPU the host reads nothing, so a length acts as if it were clipped.
  for (int64_t b = 0; seq_lens.is_cpu() && b < seq_lens.numel(); ++b) {
    PMD_REQUIRE(InRange(args.seq_lens[b], args.seq_len + 1), "seq_lens[", b, "] is ",
                args.seq_lens[b], "; expected 0 to ", args.seq_len);
  }
}

// `mask` has x's leading shape, or is flat.
Tensors ClearPaddingOp(const Tensor& x, const Tensor& seq_lens, const Tensor& mask,
                       bool fill_ones) {
  const Device device(x, "x");
  device.RequireHere(seq_lens, "seq_lens");
  device.RequireHere(mask, "mask");
  RequireRows(x, "x");
  PMD_REQUIRE(seq_lens.defined() != mask.defined(), "expected one of seq_lens and mask");
  Shape leading = x.shape();
  const Shape flat = TokensShape(leading);
  const Tensors results{device.Empty(leading, x.dtype()), device.Empty(flat, DataType::BOOL)};
  leading.pop_back();
  router::PaddingArgs args = RowsOf(x, results[0]);
  args.fill_ones = fill_ones;
  args.is_token = DataOf<uint8_t>(results[1]);
  if (mask.defined()) {
    RequireDtype(mask, "mask", {DataType::BOOL});
    if (mask.shape() != flat) RequireShape(mask, "mask", "x's leading shape", leading);
    args.mask = DataOf<uint8_t>(mask);
  } else {
    SetLengths(args, seq_lens, leading);
  }
  device.Run([&](auto ctx) { PMD_MODULE(router).clear_padding(ctx, args); });
  return results;
}

Tensors ClearPaddingGradOp(const Tensor& is_token, const Tensor& y_grad) {
  if (!is_token.defined() || is_token.dtype() != DataType::BOOL) RaiseFreedGraph();
  const char* name = "the result's gradient";
  const Device device(y_grad, name);
  device.RequireHere(is_token, "is_token");
  RequireRows(y_grad, name);
  RequireShape(is_token, "is_token", "[T]", TokensShape(y_grad.shape()));
  const Tensor grad = device.Empty(y_grad.shape(), y_grad.dtype());
  router::PaddingArgs args = RowsOf(y_grad, grad);
  args.mask = DataOf<uint8_t>(is_token);
  device.Run([&](auto ctx) { PMD_MODULE(router).clear_padding(ctx, args); });
  return {grad};
}

Shapes PaddingShapes(const Shape& x, const MaybeShape&, const MaybeShape&) {
  return {x, TokensShape(x)};
}

Dtypes PaddingDtypes(DataType x, const MaybeDtype&, const MaybeDtype&) {
  return {x, DataType::BOOL};
}

Shapes PaddingGradShapes(const Shape&, const Shape& y_grad) { return {y_grad}; }

}  // namespace
}  // namespace pmd

PMD_BUILD_OP(pmd_clear_padding)
    .Inputs({"X", paddle::Optional("SeqLens"), paddle::Optional("Mask")})
    .Outputs({"Y", "IsToken"})
    .Attrs({"fill_ones: bool"})
    .SetKernelFn(PMD_KERNEL(pmd::ClearPaddingOp))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::PaddingShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::PaddingDtypes));

PMD_BUILD_GRAD_OP(pmd_clear_padding)
    .Inputs({"IsToken", paddle::Grad("Y")})
    .Outputs({paddle::Grad("X")})
    .SetKernelFn(PMD_KERNEL(pmd::ClearPaddingGradOp))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::PaddingGradShapes));

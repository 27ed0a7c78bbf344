// pmd_expert_choice
#include "kernels/expert_choice/expert_choice.h"
#include "ops/modules.h"
#include "ops/registration.h"

namespace pmd {
namespace {

// Returns [B, S, E].
Shape RequireLogits(const Tensor& logits) {
  const Shape shape = RequireShape(logits, "logits", "[B, S, E]", {kAny, kAny, kAny});
  RequireRange(shape[2], "the number of experts in logits", 1, kMaxExperts);
  PMD_REQUIRE(logits.numel() <= kMaxRows, "logits has shape ", ShapeText(shape),
              "; expected fewer than 2^31 elements");
  return shape;
}

// The kernel clips the lengths, which is all that a captured graph can do.
template <typename Ctx>
void RequireLengths(const Ctx& ctx, const ChoiceArgs& args) {
  if (!args.seq_lens.data || IsCapturing(ctx)) return;
  std::vector<int64_t> copy(args.batch);
  ReadBytes(ctx, copy.data(), args.seq_lens.data, args.batch * (args.seq_lens.is_int64 ? 8 : 4));
  const Integers lengths{copy.data(), args.seq_lens.is_int64};
  for (int64_t b = 0; b < args.batch; ++b) {
    PMD_REQUIRE(InRange(lengths[b], args.seq_len + 1), "seq_lens[", b, "] is ", lengths[b],
                "; expected 0 to ", args.seq_len);
  }
}

Tensors ExpertChoiceOp(const Tensor& logits, const Tensor& seq_lens, int64_t capacity) {
  const Device device(logits, "logits");
  device.RequireHere(seq_lens, "seq_lens");
  const Shape shape = RequireLogits(logits);
  PMD_REQUIRE(capacity >= 0, "capacity is ", capacity, "; expected at least 0");
  ChoiceArgs args{FloatsOf(logits, "logits"), shape[0], shape[1], static_cast<int>(shape[2]),
                  capacity};
  if (seq_lens.defined()) {
    args.seq_lens = IntegersOf(seq_lens, "seq_lens");
    RequireShape(seq_lens, "seq_lens", "[B]", {args.batch});
  }
  const Tensor expert_idx = device.Empty({shape[0] * shape[1], shape[2]});
  const Tensor weights = device.Empty(expert_idx.shape(), logits.dtype());
  args.expert_idx = DataOf<int32_t>(expert_idx);
  args.weights = FloatsOf(weights, "weights");
  device.Run([&](auto ctx) {
    RequireLengths(ctx, args);
    PMD_MODULE(expert_choice).forward(ctx, args);
  });
  return {expert_idx, weights};
}

Tensors ExpertChoiceGradOp(const Tensor& logits, const Tensor& expert_idx,
                           const Tensor& weights_grad) {
  RequireRetained(expert_idx);
  const char* name = "the weights' gradient";
  const Device device(weights_grad, name);
  device.RequireHere(expert_idx, "expert_idx");
  device.RequireHere(logits, "logits");
  const Shape shape = RequireLogits(logits), flat{shape[0] * shape[1], shape[2]};
  RequireDtype(expert_idx, "expert_idx", {DataType::INT32});
  RequireShape(expert_idx, "expert_idx", "[B * S, E]", flat);
  RequireShape(weights_grad, name, "[B * S, E]", flat);
  const Tensor grad = device.Empty(shape, logits.dtype());
  device.Run([&](auto ctx) {
    PMD_MODULE(expert_choice)
        .backward(ctx, {FloatsOf(logits, "logits"), flat[0], static_cast<int>(flat[1]),
                        DataOf<int32_t>(expert_idx), FloatsOf(weights_grad, name),
                        FloatsOf(grad, "logits")});
  });
  return {grad};
}

Shapes ChoiceShapes(const Shape& logits, const MaybeShape&) {
  const int64_t batch = Dim(logits, 0), seq_len = Dim(logits, 1);
  return Shapes(2, {batch < 0 || seq_len < 0 ? kAny : batch * seq_len, Dim(logits, 2)});
}

Dtypes ChoiceDtypes(DataType logits, const MaybeDtype&) { return {DataType::INT32, logits}; }
Shapes ChoiceGradShapes(const Shape& logits, const Shape&, const Shape&) { return {logits}; }

}  // namespace
}  // namespace pmd

PMD_BUILD_OP(pmd_expert_choice)
    .Inputs({"Logits", paddle::Optional("SeqLens")})
    .Outputs({"ExpertIdx", "Weights"})
    .Attrs({"capacity: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::ExpertChoiceOp))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::ChoiceShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::ChoiceDtypes));

PMD_BUILD_GRAD_OP(pmd_expert_choice)
    .Inputs({"Logits", "ExpertIdx", paddle::Grad("Weights")})
    .Outputs({paddle::Grad("Logits")})
    .SetKernelFn(PMD_KERNEL(pmd::ExpertChoiceGradOp))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::ChoiceGradShapes));

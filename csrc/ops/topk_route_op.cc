// pmd_topk_route, and pmd_topk_route_with_loss, which adds the balancing loss. As one operator the
// two need one backward kernel, and no sum of two gradients of the logits.
#include <cmath>

#include "kernels/router/router.h"
#include "ops/modules.h"
#include "ops/registration.h"

namespace pmd {
namespace {

using router::Score;

DataType WeightsDtype(DataType logits) {
  return logits == DataType::FLOAT64 ? logits : DataType::FLOAT32;
}

Score ScoreOf(const std::string& name) {
  if (name == "softmax") return Score::kSoftmax;
  if (name == "sigmoid") return Score::kSigmoid;
  PMD_REQUIRE(name == "sqrtsoftplus", "score is '", name,
              "'; expected 'softmax' or 'sigmoid' or 'sqrtsoftplus'");
  return Score::kSqrtSoftplus;
}

// Paddle's float attributes are float32, so the scale comes as the bits of a float64.
router::Routing RoutingOf(const Tensor& logits, int64_t top_k, const std::string& score,
                          bool renormalize, int64_t routed_scale_bits) {
  const Shape shape = RequireShape(logits, "logits", "[T, E]", {kAny, kAny});
  RequireRange(shape[1], "the number of experts in logits", 1, kMaxExperts);
  RequireRange(top_k, "top_k", 1, shape[1]);
  PMD_REQUIRE(shape[0] <= kMaxRows / top_k, "logits and top_k give ", shape[0], " x ", top_k,
              " slots; expected fewer than 2^31");
  const double scale = BitCast<double>(routed_scale_bits);
  PMD_REQUIRE(std::isfinite(scale) && scale > 0, "routed_scale is ", scale,
              "; expected a finite number above 0");
  router::Routing args{FloatsOf(logits, "logits"), shape[0], static_cast<int>(shape[1]),
                       static_cast<int>(top_k)};
  args.score = ScoreOf(score);
  args.renormalize = renormalize;
  args.routed_scale = scale;
  return args;
}

void SetGroups(router::TopKArgs& args, int64_t num_groups, int64_t top_groups,
               const std::string& group_score) {
  PMD_REQUIRE(num_groups > 0 && args.num_experts % num_groups == 0, "num_groups is ", num_groups,
              "; expected a divisor of ", args.num_experts);
  RequireRange(top_groups, "top_groups", 1, num_groups);
  const int64_t reachable = args.num_experts / num_groups * top_groups;
  PMD_REQUIRE(args.top_k <= reachable, "top_k is ", args.top_k, "; expected at most the ",
              reachable, " in top_groups");
  PMD_REQUIRE(group_score == "top2" || group_score == "max", "group_score is '", group_score,
              "'; expected 'top2' or 'max'");
  args.num_groups = static_cast<int>(num_groups);
  args.top_groups = static_cast<int>(top_groups);
  args.sum_top2 = group_score == "top2";
}

void SetSequences(router::Routing& args, int64_t num_sequences) {
  RequireRange(num_sequences, "num_sequences", 1, Max<int64_t>(args.num_tokens, 1));
  PMD_REQUIRE(args.num_tokens % num_sequences == 0, "num_sequences is ", num_sequences,
              "; expected a divisor of ", args.num_tokens);
  args.num_sequences = num_sequences;
}

// Returns the ids and the weights. With sequences set in `args`, also the loss and the counts.
Tensors Route(const Device& device, router::TopKArgs args, const Tensor& logits, const Tensor& bias,
              bool int64_ids) {
  if (bias.defined()) {
    device.RequireHere(bias, "bias");
    args.bias = FloatsOf(bias, "bias");
    RequireShape(bias, "bias", "[E]", {args.num_experts});
  }
  const Shape slots{args.num_tokens, args.top_k};
  const DataType dtype = WeightsDtype(logits.dtype());
  Tensors results{device.Empty(slots, int64_ids ? DataType::INT64 : DataType::INT32),
                  device.Empty(slots, dtype)};
  args.expert_idx = IntegersOf(results[0], "expert_idx");
  args.weights = FloatsOf(results[1], "weights");
  if (args.num_sequences > 0) {
    args.loss = FloatsOf(results.emplace_back(device.Empty({}, dtype)), "the loss");
    args.counts =
        DataOf<int32_t>(results.emplace_back(device.Empty({args.num_sequences, args.num_experts})));
  }
  device.Run([&](auto ctx) {
    PMD_MODULE(router).top_k(ctx, args);
    if (args.loss) PMD_MODULE(router).balancing_loss(ctx, args);
  });
  return results;
}

Tensors TopKRoute(const Tensor& logits, const Tensor& bias, const Tensor& mask, int64_t top_k,
                  const std::string& score, bool renormalize, int64_t routed_scale_bits,
                  int64_t num_groups, int64_t top_groups, const std::string& group_score,
                  bool int64_ids) {
  const Device device(logits, "logits");
  router::TopKArgs args{RoutingOf(logits, top_k, score, renormalize, routed_scale_bits)};
  SetGroups(args, num_groups, top_groups, group_score);
  if (mask.defined()) {
    device.RequireHere(mask, "mask");
    RequireDtype(mask, "mask", {DataType::BOOL});
    RequireShape(mask, "mask", "[T]", {args.num_tokens});
    args.mask = DataOf<uint8_t>(mask);
  }
  return Route(device, args, logits, bias, int64_ids);
}

Tensors RouteWithLoss(const Tensor& logits, const Tensor& bias, int64_t top_k,
                      const std::string& score, bool renormalize, int64_t routed_scale_bits,
                      int64_t num_groups, int64_t top_groups, const std::string& group_score,
                      bool int64_ids, int64_t num_sequences) {
  const Device device(logits, "logits");
  router::TopKArgs args{RoutingOf(logits, top_k, score, renormalize, routed_scale_bits)};
  SetGroups(args, num_groups, top_groups, group_score);
  SetSequences(args, num_sequences);
  return Route(device, args, logits, bias, int64_ids);
}

// `counts` is read only if there is a `loss_grad`.
Tensors RouteGrad(const Tensor& logits, const Tensor& expert_idx, const Tensor& counts,
                  const Tensor& weights_grad, const Tensor& loss_grad, int64_t top_k,
                  const std::string& score, bool renormalize, int64_t routed_scale_bits) {
  if (!expert_idx.defined() || expert_idx.dtype() != DataType::INT64) RequireRetained(expert_idx);
  const char* name = "the weights' gradient";
  const Device device(weights_grad, name);
  device.RequireHere(logits, "logits");
  device.RequireHere(expert_idx, "expert_idx");
  router::TopKGradArgs args{RoutingOf(logits, top_k, score, renormalize, routed_scale_bits)};
  RequireShape(expert_idx, "expert_idx", "[T, K]", {args.num_tokens, top_k});
  RequireShape(weights_grad, name, "[T, K]", {args.num_tokens, top_k});
  args.expert_idx = IntegersOf(expert_idx, "expert_idx");
  args.weights = FloatsOf(weights_grad, name);
  if (loss_grad.defined()) {
    device.RequireHere(counts, "counts");
    device.RequireHere(loss_grad, "the loss's gradient");
    RequireDtype(counts, "counts", {DataType::INT32});
    SetSequences(args, RequireShape(counts, "counts", "[B, E]", {kAny, args.num_experts})[0]);
    RequireRange(loss_grad.numel(), "the size of the loss's gradient", 1, 1);
    args.counts = DataOf<int32_t>(counts);
    args.loss = FloatsOf(loss_grad, "the loss's gradient");
  }
  const Tensor grad = device.Empty(logits.shape(), logits.dtype());
  args.logits_grad = FloatsOf(grad, "logits");
  device.Run([&](auto ctx) { PMD_MODULE(router).top_k_grad(ctx, args); });
  return {grad};
}

Tensors TopKRouteGrad(const Tensor& logits, const Tensor& expert_idx, const Tensor& weights_grad,
                      int64_t top_k, const std::string& score, bool renormalize,
                      int64_t routed_scale_bits) {
  return RouteGrad(logits, expert_idx, {}, weights_grad, {}, top_k, score, renormalize,
                   routed_scale_bits);
}

Shapes RouteShapes(const Shape& logits, const MaybeShape&, const MaybeShape&, int64_t top_k,
                   const std::string&, bool, int64_t, int64_t, int64_t, const std::string&, bool) {
  return Shapes(2, {Dim(logits, 0), top_k});
}

Dtypes RouteDtypes(DataType logits, const MaybeDtype&, const MaybeDtype&, int64_t,
                   const std::string&, bool, int64_t, int64_t, int64_t, const std::string&,
                   bool int64_ids) {
  return {int64_ids ? DataType::INT64 : DataType::INT32, WeightsDtype(logits)};
}

Shapes RouteGradShapes(const Shape& logits, const Shape&, const Shape&) { return {logits}; }

Shapes LossShapes(const Shape& logits, const MaybeShape&, int64_t top_k, const std::string&, bool,
                  int64_t, int64_t, int64_t, const std::string&, bool, int64_t num_sequences) {
  const Shape slots{Dim(logits, 0), top_k};
  return {slots, slots, {}, {num_sequences, Dim(logits, 1)}};
}

Dtypes LossDtypes(DataType logits, const MaybeDtype&, int64_t, const std::string&, bool, int64_t,
                  int64_t, int64_t, const std::string&, bool int64_ids, int64_t) {
  const DataType floats = WeightsDtype(logits);
  return {int64_ids ? DataType::INT64 : DataType::INT32, floats, floats, DataType::INT32};
}

Shapes LossGradShapes(const Shape& logits, const Shape&, const Shape&, const Shape&, const Shape&) {
  return {logits};
}

}  // namespace
}  // namespace pmd

#define PMD_WEIGHT_ATTRIBUTES \
  "top_k: int64_t", "score: std::string", "renormalize: bool", "routed_scale_bits: int64_t"
#define PMD_CHOICE_ATTRIBUTES \
  "num_groups: int64_t", "top_groups: int64_t", "group_score: std::string", "int64_ids: bool"

PMD_BUILD_OP(pmd_topk_route)
    .Inputs({"Logits", paddle::Optional("Bias"), paddle::Optional("Mask")})
    .Outputs({"ExpertIdx", "Weights"})
    .Attrs({PMD_WEIGHT_ATTRIBUTES, PMD_CHOICE_ATTRIBUTES})
    .SetKernelFn(PMD_KERNEL(pmd::TopKRoute))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::RouteShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::RouteDtypes));

PMD_BUILD_GRAD_OP(pmd_topk_route)
    .Inputs({"Logits", "ExpertIdx", paddle::Grad("Weights")})
    .Outputs({paddle::Grad("Logits")})
    .Attrs({PMD_WEIGHT_ATTRIBUTES})
    .SetKernelFn(PMD_KERNEL(pmd::TopKRouteGrad))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::RouteGradShapes));

PMD_BUILD_OP(pmd_topk_route_with_loss)
    .Inputs({"Logits", paddle::Optional("Bias")})
    .Outputs({"ExpertIdx", "Weights", "Loss", "Counts"})
    .Attrs({PMD_WEIGHT_ATTRIBUTES, PMD_CHOICE_ATTRIBUTES, "num_sequences: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::RouteWithLoss))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::LossShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::LossDtypes));

PMD_BUILD_GRAD_OP(pmd_topk_route_with_loss)
    .Inputs({"Logits", "ExpertIdx", "Counts", paddle::Grad("Weights"), paddle::Grad("Loss")})
    .MayLack({paddle::Grad("Loss")})
    .Outputs({paddle::Grad("Logits")})
    .Attrs({PMD_WEIGHT_ATTRIBUTES})
    .SetKernelFn(PMD_KERNEL(pmd::RouteGrad))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::LossGradShapes));

// What only eager training needs of the router: the tally, and the losses and capacity that follow
// from it. Python's floats arrive as float32, so factors come as the bits of a float64.
#include "kernels/router/balancing.h"

#include <cmath>

#include "ops/modules.h"
#include "ops/registration.h"

namespace pmd {
namespace {

router::Tally TallyOf(const Device& device, const Tensor& tally, int64_t num_tokens) {
  device.RequireHere(tally, "tally");
  RequireDtype(tally, "tally", {DataType::INT64});
  const Shape shape = RequireShape(tally, "tally", "[B + 1, E + 1]", {kAny, kAny});
  RequireRange(shape[1] - 1, "the number of experts in tally", 1, kMaxExperts);
  PMD_REQUIRE(shape[0] > 1 && num_tokens % (shape[0] - 1) == 0, "tally has ", shape[0] - 1,
              " sequences; expected a divisor of ", num_tokens);
  return {DataOf<int64_t>(tally), shape[0] - 1, static_cast<int>(shape[1] - 1)};
}

const uint8_t* FlagsOf(const Device& device, const Tensor& is_token, int64_t num_tokens) {
  if (!is_token.defined()) return nullptr;
  device.RequireHere(is_token, "is_token");
  RequireDtype(is_token, "is_token", {DataType::BOOL});
  RequireShape(is_token, "is_token", "[T]", {num_tokens});
  return DataOf<uint8_t>(is_token);
}

router::Choices ChoicesOf(const Device& device, const Tensor& expert_idx, const Tensor& tally) {
  const Slots slots = SlotsOf(expert_idx);
  return {slots.ids, slots.num_tokens, slots.top_k, TallyOf(device, tally, slots.num_tokens)};
}

// Writes into `tally`.
Tensors CountSlots(const Tensor& expert_idx, const Tensor& is_token, const Tensor& tally,
                   bool from_zero) {
  const Device device(expert_idx, "expert_idx");
  router::CountArgs args{ChoicesOf(device, expert_idx, tally)};
  args.is_token = FlagsOf(device, is_token, args.num_tokens);
  args.from_zero = from_zero;
  device.Run([&](auto ctx) { PMD_MODULE(router).count_slots(ctx, args); });
  return {};
}

Tensors LimitSlots(const Tensor& expert_idx, const Tensor& weights, const Tensor& tally,
                   int64_t factor_bits) {
  const Device device(expert_idx, "expert_idx");
  router::LimitArgs args{ChoicesOf(device, expert_idx, tally)};
  device.RequireHere(weights, "weights");
  RequireShape(weights, "weights", "[T, K]", expert_idx.shape());
  args.weights = FloatsOf(weights, "weights");
  args.factor = BitCast<double>(factor_bits);
  PMD_REQUIRE(std::isfinite(args.factor) && args.factor > 0, "capacity_factor is ", args.factor,
              "; expected a finite number above 0");
  const Tensor kept = device.Empty(expert_idx.shape());
  args.kept = DataOf<int32_t>(kept);
  device.Run([&](auto ctx) { PMD_MODULE(router).limit_slots(ctx, args); });
  return {kept};
}

router::LossesArgs LossesOf(const Device& device, const Tensor& logits, const Tensor& is_token,
                            const Tensor& tally, int64_t top_k, int64_t score, int64_t num_ranks) {
  RequireDtype(logits, "logits", {DataType::FLOAT32, DataType::FLOAT64});
  const int64_t num_tokens = RequireShape(logits, "logits", "[T, E]", {kAny, kAny})[0];
  const router::Tally counts = TallyOf(device, tally, num_tokens);
  RequireShape(logits, "logits", "[T, E]", {kAny, counts.num_experts});
  RequireRange(top_k, "top_k", 0, counts.num_experts);
  RequireRange(score, "score", 0, static_cast<int>(router::Score::kSqrtSoftplus));
  return {FloatsOf(logits, "logits"),
          num_tokens,
          FlagsOf(device, is_token, num_tokens),
          counts,
          static_cast<int>(top_k),
          static_cast<router::Score>(score),
          static_cast<double>(num_ranks)};
}

// With a tally that is the sum of `num_ranks`, the mean of their results is the loss of all tokens.
Tensors Losses(const Tensor& logits, const Tensor& is_token, const Tensor& tally, int64_t top_k,
               int64_t score, int64_t num_ranks) {
  const Device device(logits, "logits");
  router::LossesArgs args = LossesOf(device, logits, is_token, tally, top_k, score, num_ranks);
  const Tensors losses{device.Empty({}, logits.dtype()), device.Empty({}, logits.dtype())};
  args.loss = FloatsOf(losses[0], "the loss");
  args.z_loss = FloatsOf(losses[1], "the z-loss");
  device.Run([&](auto ctx) { PMD_MODULE(router).losses(ctx, args); });
  return losses;
}

Tensors LossesGrad(const Tensor& logits, const Tensor& is_token, const Tensor& tally,
                   const Tensor& loss_grad, const Tensor& z_loss_grad, int64_t top_k, int64_t score,
                   int64_t num_ranks) {
  const Device device(logits, "logits");
  router::LossesGradArgs args{LossesOf(device, logits, is_token, tally, top_k, score, num_ranks)};
  device.RequireHere(loss_grad, "the loss's gradient");
  device.RequireHere(z_loss_grad, "the z-loss's gradient");
  args.loss = FloatsOf(loss_grad, "the loss's gradient");
  args.z_loss = FloatsOf(z_loss_grad, "the z-loss's gradient");
  const Tensor grad = device.Empty(logits.shape(), logits.dtype());
  args.logits_grad = FloatsOf(grad, "logits");
  device.Run([&](auto ctx) { PMD_MODULE(router).losses_grad(ctx, args); });
  return {grad};
}

// Writes into `values`.
Tensors FillScaled(const Tensor& values, const Tensor& scale, int64_t factor_bits) {
  const Device device(values, "the loss");
  device.RequireHere(scale, "the scaler's scale");
  RequireRange(scale.defined() ? scale.numel() : 0, "the size of the scaler's scale", 1, 1);
  const router::ScaleArgs args{FloatsOf(values, "the loss"), values.numel(),
                               FloatsOf(scale, "the scaler's scale"), BitCast<double>(factor_bits)};
  device.Run([&](auto ctx) { PMD_MODULE(router).fill_scaled(ctx, args); });
  return {};
}

// Paddle knows none of these, so no saved model can hold them.
const bool registered = [] {
  Procedures().emplace("count_slots", AsDirectKernel(CountSlots));
  Procedures().emplace("limit_slots", AsDirectKernel(LimitSlots));
  Procedures().emplace("fill_scaled", AsDirectKernel(FillScaled));
  const std::string is_token = paddle::Optional("IsToken");
  const Names attributes{"top_k", "score", "num_ranks"};
  const Names gradients{paddle::Grad("Loss"), paddle::Grad("ZLoss")};
  Operators()["router_losses"] = {
      {"Logits", is_token, "Tally"}, {"Loss", "ZLoss"}, attributes, AsDirectKernel(Losses)};
  Operators()["router_losses_grad"] = {{"Logits", is_token, "Tally", gradients[0], gradients[1]},
                                       {paddle::Grad("Logits")},
                                       attributes,
                                       AsDirectKernel(LossesGrad),
                                       gradients};
  return true;
}();

}  // namespace
}  // namespace pmd

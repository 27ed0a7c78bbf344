#include "ops/expert_calls.h"

#include "ops/modules.h"

namespace pmd {
namespace {

constexpr const char* kGradName = "the result's gradient";

template <typename Ctx>
void* ScratchRows(const Ctx& ctx, const MlpArgs& args, int64_t width, DataType dtype) {
  RequireAddressable({args.rows.num_rows, width}, dtype);
  return ctx.template Scratch<char>(args.rows.num_rows * width * phi::SizeOf(dtype));
}

// With no rows unless a gradient is wanted.
Tensor MakePreActivation(const Device& device, MlpArgs& args, DataType dtype, int64_t wanted) {
  const Tensor saved = device.Empty({wanted ? args.rows.num_rows : 0, args.gate_up_width()}, dtype);
  args.pre_activation = DataOf(saved);
  return saved;
}

// Runs the backward pass, after computing the pre-activation again if it was not saved.
template <typename Ctx>
void RunBackward(const Ctx& ctx, const Device& device, MlpGradArgs args, const Tensor& saved,
                 DataType dtype) {
  MlpArgs& forward = args.forward;
  if (saved.defined() && saved.numel() > 0) {
    device.RequireHere(saved, "the pre-activation");
    RequireDtype(saved, "the pre-activation", {dtype});
    RequireShape(saved, "the pre-activation", "[N, the width of gate_up]",
                 {forward.rows.num_rows, forward.gate_up_width()});
    forward.pre_activation = DataOf(saved);
  } else {
    forward.pre_activation = ScratchRows(ctx, forward, forward.gate_up_width(), dtype);
    PMD_MODULE(experts).mlp(ctx, forward);
  }
  PMD_MODULE(experts).mlp_grad(ctx, args);
}

void WantMatrices(Wanted& grads, const MlpTensors& mlp, MlpGradArgs& args) {
  args.gate_up_grad = grads.Next(mlp.gate_up);
  args.down_grad = grads.Next(mlp.down);
  args.gate_up_bias_grad = grads.Next(mlp.gate_up_bias);
  args.down_bias_grad = grads.Next(mlp.down_bias);
}

const void* OutGradOf(const Tensor& out_grad, const Tensor& x) {
  RequireDtype(out_grad, kGradName, {x.dtype()});
  RequireShape(out_grad, kGradName, "x's shape", x.shape());
  return DataOf(out_grad);
}

Floats RoutingWeightsOf(const Device& device, const Tensor& weights, const Tensor& x, int top_k) {
  device.RequireHere(weights, "weights");
  RequireDtype(weights, "weights", {x.dtype(), ItemBytes(x) == 2 ? DataType::FLOAT32 : x.dtype()});
  RequirePerSlot(weights, "weights", x.shape()[0], top_k);
  return FloatsOf(weights, "weights");
}

}  // namespace

Tensors RoutedMlp(const Tensor& x, const Tensor& expert_idx, const Tensor& weights,
                  const MlpTensors& mlp, const std::string& activation, int64_t capacity,
                  int64_t wanted) {
  const Device device(x, "x");
  MlpArgs args = MlpOf(device, x, mlp, activation);
  const Slots slots = RequireDispatchInputs(device, x, Tensor(), expert_idx, Tensor());
  const Floats slot_weights = RoutingWeightsOf(device, weights, x, slots.top_k);
  const int num_experts = args.rows.num_experts;
  DigestArgs digest = DigestOf(slots, num_experts);
  const Floats priority =
      SetCapacity(digest, slots, capacity, capacity == kUnset ? Tensor() : weights);

  const Tensor row_map = device.Empty({slots.num_tokens, slots.top_k});
  const Tensor offsets = device.Empty({num_experts + 1}), counts = device.Empty({num_experts + 1});
  digest.row_map = DataOf<int32_t>(row_map);
  digest.offsets = DataOf<int32_t>(offsets);
  digest.counts = DataOf<int32_t>(counts);
  digest.num_dropped = digest.counts + num_experts;
  args.rows = {digest.offsets, num_experts, slots.size()};
  args.slots = {digest.row_map, nullptr, slots.num_tokens, slots.top_k, slots.size()};
  const Tensor pre_activation = MakePreActivation(device, args, x.dtype(), wanted);
  const Tensor out = device.Empty(x.shape(), x.dtype());
  device.Run([&](auto ctx) {
    if constexpr (std::is_same_v<decltype(ctx), CpuContext>) {
      DigestAndRead(ctx, digest, slots, [] {});  // which raises on an invalid id
    } else {
      Digest(ctx, digest);
    }
    if (priority) ApplyPriority(ctx, digest, priority);
    args.out = ScratchRows(ctx, args, args.hidden, x.dtype());
    PMD_MODULE(experts).mlp(ctx, args);
    Gather(ctx, {args.slots, {args.out, args.type}, args.hidden, {}, slot_weights}, DataOf(out));
  });
  return {out, counts, pre_activation, row_map, offsets};
}

Tensors RoutedMlpGrad(const Tensor& x, const Tensor& weights, const MlpTensors& mlp,
                      const Tensor& pre_activation, const Tensor& row_map, const Tensor& offsets,
                      const Tensor& out_grad, const std::string& activation, int64_t wanted) {
  RequireRetained(offsets);
  const Device device(out_grad, kGradName);
  MlpGradArgs args{MlpOf(device, x, mlp, activation)};
  MlpArgs& forward = args.forward;
  device.RequireHere(row_map, "row_map");
  RequireShape(row_map, "row_map", "[T, K]", {x.shape()[0], kAny});
  forward.slots = RowMapOf(row_map, Tensor(), row_map.numel());
  forward.rows = ExpertRowsOf(device, offsets, forward.rows.num_experts, row_map.numel());
  args.weights = RoutingWeightsOf(device, weights, x, forward.slots.top_k);
  args.out_grad = OutGradOf(out_grad, x);

  Wanted grads(device, wanted);
  void* const x_grad = grads.Next(x);
  args.weights_grad = {grads.Next(weights), args.weights.type};
  WantMatrices(grads, mlp, args);
  device.Run([&](auto ctx) {
    if (x_grad) args.rows_grad = ScratchRows(ctx, forward, forward.hidden, x.dtype());
    RunBackward(ctx, device, args, pre_activation, x.dtype());
    if (x_grad)
      Gather(ctx, {forward.slots, {args.rows_grad, forward.type}, forward.hidden}, x_grad);
  });
  return grads.results;
}

Tensors GroupedMlp(const Tensor& x, const Tensor& offsets, const MlpTensors& mlp,
                   const std::string& activation, int64_t wanted) {
  const Device device(x, "x");
  MlpArgs args = MlpOf(device, x, mlp, activation);
  args.rows = ExpertRowsOf(device, offsets, args.rows.num_experts, x.shape()[0]);
  const Tensor pre_activation = MakePreActivation(device, args, x.dtype(), wanted);
  const Tensor out = device.Empty(x.shape(), x.dtype());
  args.out = DataOf(out);
  device.Run([&](auto ctx) { PMD_MODULE(experts).mlp(ctx, args); });
  return {out, pre_activation};
}

Tensors GroupedMlpGrad(const Tensor& x, const Tensor& offsets, const MlpTensors& mlp,
                       const Tensor& pre_activation, const Tensor& out_grad,
                       const std::string& activation, int64_t wanted) {
  RequireRetained(offsets);
  const Device device(out_grad, kGradName);
  MlpGradArgs args{MlpOf(device, x, mlp, activation)};
  args.forward.rows = ExpertRowsOf(device, offsets, args.forward.rows.num_experts, x.shape()[0]);
  args.out_grad = OutGradOf(out_grad, x);
  Wanted grads(device, wanted);
  args.rows_grad = grads.Next(x);
  WantMatrices(grads, mlp, args);
  device.Run([&](auto ctx) { RunBackward(ctx, device, args, pre_activation, x.dtype()); });
  return grads.results;
}

}  // namespace pmd

#include "ops/routing.h"

#include "kernels/gather/gather.h"

namespace pmd {

DigestArgs DigestOf(const Slots& slots, int64_t num_experts) {
  RequireRange(num_experts, "num_experts", 1, kMaxExperts);
  return {slots.ids, static_cast<uint32_t>(slots.size()), static_cast<int>(num_experts)};
}

void SetAlignment(DigestArgs& args, int64_t padding_alignment) {
  PMD_REQUIRE(padding_alignment >= 1, "padding_alignment is ", padding_alignment,
              "; expected at least 1");
  args.alignment = Min<int64_t>(padding_alignment, kTooManyRows);
}

Floats SetCapacity(DigestArgs& args, const Slots& slots, int64_t capacity, const Tensor& priority) {
  if (capacity == kUnset) {
    PMD_REQUIRE(!priority.defined(), "priority needs a capacity");
    return {};
  }
  PMD_REQUIRE(capacity >= 0, "capacity is ", capacity, "; expected at least 0");
  args.capacity = Min(capacity, kMaxRows);
  RequirePerSlot(priority, "priority", slots.num_tokens, slots.top_k);
  return FloatsOf(priority, "priority");
}

void RequireValid(const DigestStatus& status, const Slots& slots, int num_experts) {
  const int64_t slot = status.first_invalid_slot;
  // route.py says the same where the status is read later, or by another rank.
  PMD_REQUIRE(status.num_invalid == 0, "expert_idx is ", status.first_invalid_id, " at token ",
              slot / slots.top_k, ", slot ", slot % slots.top_k,
              "; expected -1 or an expert from 0 to ", num_experts - 1,
              " (invalid ids: ", status.num_invalid, ")");
  PMD_REQUIRE(status.rows_needed <= kMaxRows,
              "padding_alignment makes 2^31 rows or more; expected fewer");
}

void RequireTokens(const Tensor& x, const Tensor& scale, int64_t num_tokens) {
  const int64_t hidden = RequireShape(x, "x", "[T, H]", {num_tokens, kAny})[1];
  PMD_REQUIRE(hidden >= 1, "x has shape ", ShapeText(x.shape()), "; expected H of at least 1");
  if (scale.defined()) {
    PMD_REQUIRE(ItemBytes(x) == 1 && x.dtype() != DataType::BOOL, "x has dtype ", NameOf(x.dtype()),
                "; expected float8 beside a scale");
    RequireDtype(scale, "scale", {DataType::FLOAT32, DataType::INT32});
    RequireShape(scale, "scale", "[T, S]", {num_tokens, kAny});
  }
}

Slots RequireDispatchInputs(const Device& device, const Tensor& x, const Tensor& scale,
                            const Tensor& expert_idx, const Tensor& weights) {
  device.RequireHere(scale, "scale");
  device.RequireHere(expert_idx, "expert_idx");
  device.RequireHere(weights, "weights");
  const Slots slots = SlotsOf(expert_idx);
  RequireTokens(x, scale, slots.num_tokens);
  FloatsOf(weights, "weights");
  RequirePerSlot(weights, "weights", slots.num_tokens, slots.top_k);
  return slots;
}

Tensor Absent() {
  // Never freed, since Paddle's allocator may be gone by the time that statics are.
  static const Tensor* const absent = new Tensor(Allocate({0}, DataType::FLOAT32, phi::CPUPlace()));
  return *absent;
}

Tensor RowsLike(const Device& device, const Tensor& like, int64_t num_rows) {
  if (!like.defined()) return Absent();
  return device.Empty({num_rows, like.shape()[1]}, like.dtype());
}

Tensors ScatterBy(const Device& device, const RowMap& map, const Tensor& x, const Tensor& scale) {
  const Tensor y = RowsLike(device, x, map.num_rows);
  const Tensor y_scale = RowsLike(device, scale, map.num_rows);
  device.Run([&](auto ctx) { Scatter(ctx, {map, PlaneOf(x, y), {PlaneOf(scale, y_scale)}}); });
  return {y, y_scale};
}

Tensors ScatterRows(const Tensor& x, const Tensor& scale, const Tensor& row_map,
                    const Tensor& expert_indices) {
  const Device device(x, "x");
  device.RequireHere(scale, "scale");
  device.RequireHere(row_map, "the route");
  device.RequireHere(expert_indices, "the route");
  const RowMap map = RowMapOf(row_map, expert_indices);
  RequireTokens(x, scale, map.num_tokens);
  return ScatterBy(device, map, x, scale);
}

Tensor SumRows(const Tensor& y, const Tensor& row_map) {
  const Device device(y, "y");
  device.RequireHere(row_map, "the route");
  const Shape shape = RequireShape(y, "y", "[N, H]", {kAny, kAny});
  PMD_REQUIRE(shape[1] >= 1, "y has shape ", ShapeText(shape), "; expected H of at least 1");
  GatherArgs args{RowMapOf(row_map, Tensor(), shape[0])};
  if (y.dtype() == DataType::COMPLEX64 || y.dtype() == DataType::COMPLEX128) {
    args.rows = {DataOf(y), ItemBytes(y) == 8 ? FloatType::kFloat32 : FloatType::kFloat64};
    args.hidden = 2 * shape[1];
  } else {
    args.rows = FloatsOf(y, "y");
    args.hidden = shape[1];
  }
  const Tensor out = RowsLike(device, y, args.map.num_tokens);
  device.Run([&](auto ctx) { Gather(ctx, args, DataOf(out)); });
  return out;
}

Tensors ScatterRowsGrad(const Tensor& row_map, const Tensor& y_grad) {
  RequireRetained(row_map);
  return {SumRows(y_grad, row_map)};
}

}  // namespace pmd

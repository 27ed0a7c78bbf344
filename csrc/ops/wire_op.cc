// pmd_exchange_pack and pmd_exchange_unpack: the one pass over the rows on each side of the wire.
// They are never traced, so they have no inference functions.
#include "ops/placement.h"
#include "ops/registration.h"

namespace pmd {
namespace {

// A token on the wire: its row, scales, slots' homes and weights, so one collective carries all.
struct WireLayout {
  int64_t weights_bytes, scale_at, homes_at, weights_at, stride;

  WireLayout(const Tensor& x, const Tensor& scale, const Tensor& slot_homes,
             const Tensor& weights) {
    RequireDtype(slot_homes, "slot_homes", {DataType::INT32});
    const Slots slots = SlotsOf(slot_homes);
    RequireShape(slot_homes, "slot_homes", "[T, K]", {kAny, kAny});
    RequireTokens(x, scale, slots.num_tokens);
    FloatsOf(weights, "weights");
    RequirePerSlot(weights, "weights", slots.num_tokens, slots.top_k);
    weights_bytes = weights.defined() ? slots.top_k * ItemBytes(weights) : 0;
    scale_at = RoundUp(RowBytes(x), 4);
    homes_at = scale_at + RowBytes(scale);
    weights_at = RoundUp(homes_at + RowBytes(slot_homes), 8);
    stride = RoundUp(weights_at + weights_bytes, 32);  // whole sectors of GPU memory
  }
};

Tensors Pack(const Tensor& x, const Tensor& scale, const Tensor& slot_homes, const Tensor& weights,
             const Tensor& row_map, int64_t num_rows) {
  const Device device(x, "x");
  for (const Tensor* input : {&scale, &slot_homes, &weights, &row_map}) {
    device.RequireHere(*input, "an input of the exchange");
  }
  const WireLayout layout(x, scale, slot_homes, weights);
  const RowMap map = RowMapOf(row_map, Tensor(), num_rows);
  RequireShape(x, "x", "[T, H]", {map.num_tokens, kAny});
  const Tensor wire = device.Empty({num_rows, layout.stride}, DataType::UINT8);
  const auto plane = [&](const Tensor& from, int64_t bytes, int64_t at) {
    return Plane{DataOf<char>(from), DataOf<char>(wire) + at, bytes, bytes, layout.stride};
  };
  device.Run([&](auto ctx) {
    if (num_rows == 0) return;
    Scatter(ctx, {map,
                  plane(x, RowBytes(x), 0),
                  {plane(scale, RowBytes(scale), layout.scale_at),
                   plane(slot_homes, RowBytes(slot_homes), layout.homes_at),
                   plane(weights, layout.weights_bytes, layout.weights_at)}});
  });
  return {wire};
}

// `x`, `scale`, `slot_homes` and `weights` are this rank's own, and give only dtypes and widths.
// Tokens arrive in (source rank, token) order, so a stable digest puts them in the one order.
Tensors Unpack(const Tensor& wire, const Tensor& x, const Tensor& scale, const Tensor& slot_homes,
               const Tensor& weights, const Tensor& headers, const Tensor& homes,
               int64_t num_experts, int64_t num_ranks, int64_t rank, int64_t num_local_experts,
               int64_t padding_alignment, int64_t num_rows) {
  const Device device(wire, "wire");
  device.RequireHere(headers, "headers");
  const WireLayout layout(x, scale, slot_homes, weights);
  RequireDtype(wire, "wire", {DataType::UINT8});
  const int64_t num_tokens = RequireShape(wire, "wire", "[R, bytes]", {kAny, layout.stride})[0];
  const int top_k = slot_homes.shape()[1];
  const Placement placement = PlacementOf(device, homes, num_experts, num_ranks);
  RequireDtype(headers, "headers", {DataType::INT32});
  RequireShape(headers, "headers", "[W * words]", {num_ranks * HeaderWords(num_ranks)});
  RequireRange(rank, "rank", 0, num_ranks - 1);
  RequireRange(num_local_experts, "num_local_experts", 0, num_experts);
  RequireRange(num_rows, "num_rows", 0, kMaxRows);
  RequireRange(num_tokens * top_k, "the number of received slots", 0, kMaxRows);

  const Tensor y = RowsLike(device, x, num_rows), y_scale = RowsLike(device, scale, num_rows);
  const Tensor slot_weights = weights.defined() ? device.Empty({num_tokens, top_k}, weights.dtype())
                                                : RowsLike(device, weights, 0);
  const Tensor row_map = device.Empty({num_tokens, top_k}), indices = device.Empty({num_rows});
  // The digest needs one expert, even on a rank that owns none.
  const int64_t digested = Max<int64_t>(num_local_experts, 1);
  Tensor counts = device.Empty({digested}), offsets = device.Empty({digested + 1});
  const Tensor recv_counts = device.Empty({num_ranks, num_local_experts});

  const auto on_wire = [&](int64_t at) { return num_tokens ? DataOf<char>(wire) + at : nullptr; };
  const auto plane = [&](const Tensor& like, const Tensor& to, int64_t at) {
    return Plane{on_wire(at), DataOf<char>(to), RowBytes(like), layout.stride, RowBytes(like)};
  };
  device.Run([&](auto ctx) {
    int32_t* local_ids = ctx.template Scratch<int32_t>(num_tokens * top_k);
    DigestArgs digest = DigestOf({{local_ids}, num_tokens, top_k}, digested);
    SetAlignment(digest, padding_alignment);
    digest.max_rows = num_rows;
    digest.row_map = DataOf<int32_t>(row_map);
    digest.counts = DataOf<int32_t>(counts);
    digest.offsets = DataOf<int32_t>(offsets);
    digest.expert_indices = DataOf<int32_t>(indices);
    UnpackSlots(
        ctx, UnpackArgs{
                 on_wire(layout.homes_at), weights.defined() ? on_wire(layout.weights_at) : nullptr,
                 layout.stride, num_tokens, top_k, DataOf<int32_t>(headers), HeaderWords(num_ranks),
                 placement, static_cast<int>(rank), static_cast<int>(num_local_experts), local_ids,
                 Words{DataOf(slot_weights), static_cast<int>(ItemBytes(slot_weights))},
                 DataOf<int32_t>(recv_counts)});
    Digest(ctx, digest);
    Scatter(ctx, {{digest.row_map, digest.expert_indices, num_tokens, top_k, num_rows},
                  plane(x, y, 0),
                  {plane(scale, y_scale, layout.scale_at)}});
  });
  Shrink(counts, {num_local_experts});
  Shrink(offsets, {num_local_experts + 1});
  return {y, y_scale, slot_weights, row_map, counts, offsets, indices, recv_counts};
}

}  // namespace
}  // namespace pmd

PD_BUILD_OP(pmd_exchange_pack)
    .Inputs({"X", paddle::Optional("Scale"), "SlotHomes", paddle::Optional("Weights"), "RowMap"})
    .Outputs({"Wire"})
    .Attrs({"num_rows: int64_t"})
    .SetKernelFn(PMD_FORWARD_KERNEL(pmd::Pack));

PD_BUILD_OP(pmd_exchange_unpack)
    .Inputs({"Wire", "X", paddle::Optional("Scale"), "SlotHomes", paddle::Optional("Weights"),
             "Headers", paddle::Optional("Homes")})
    .Outputs({"Y", "YScale", "SlotWeights", "RowMap", "Counts", "Offsets", "ExpertIndices",
              "RecvCounts"})
    .Attrs({"num_experts: int64_t", "num_ranks: int64_t", "rank: int64_t",
            "num_local_experts: int64_t", "padding_alignment: int64_t", "num_rows: int64_t"})
    .SetKernelFn(PMD_FORWARD_KERNEL(pmd::Unpack));

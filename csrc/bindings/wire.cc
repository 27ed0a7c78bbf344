#include "bindings/wire.h"

#include "paddle/float8.h"

namespace pmd {

Wire::Wire(const Device& device, const Tensor& x, const Tensor& scale, const Tensor& slot_homes,
           const Tensor& weights, bool quantizes)
    : x(x), scale(scale), slot_homes(slot_homes), weights(weights), weights_bytes(0) {
  if (slot_homes.defined()) {
    RequireDtype(slot_homes, "slot_homes", {DataType::INT32});
    RequireShape(slot_homes, "slot_homes", "[T, K]", {kAny, kAny});
    const Slots slots = RequireDispatchInputs(device, x, scale, slot_homes, weights);
    if (weights.defined()) weights_bytes = slots.top_k * ItemBytes(weights);
  } else {
    device.RequireHere(scale, "scale");
    RequireTokens(x, scale, RequireShape(x, "x", "[T, H]", {kAny, kAny})[0]);
  }
  if (quantizes) {
    floats = x;
    this->x = device.Empty({0, x.shape()[1]}, kE4M3Dtype);
    this->scale = device.Empty({0, CeilDiv(x.shape()[1], kColumnsPerScale)}, DataType::FLOAT32);
  }
  scale_at = RoundUp(RowBytes(this->x), 4);
  homes_at = scale_at + RowBytes(this->scale);
  weights_at = RoundUp(homes_at + RowBytes(slot_homes), 8);
  // Tokens are aligned to the GPU's 32-byte memory sectors, and long ones to its cache lines.
  // Float8 is chosen to spare the link, so it gets the lesser padding.
  stride =
      RoundUp(weights_at + weights_bytes, weights_at < 2048 || this->scale.defined() ? 32 : 128);
}

int64_t Wire::Count(const Tensor& tokens) const {
  RequireDtype(tokens, "wire", {DataType::UINT8});
  return RequireShape(tokens, "wire", "[R, bytes]", {kAny, stride})[0];
}

ScatterArgs Wire::Packing(const RowMap& map, char* wire) const {
  RequireShape(floats.defined() ? floats : x, "x", "[T, H]", {map.num_tokens, kAny});
  const auto plane = [&](const Tensor& from, int64_t bytes, int64_t at) {
    return Plane{DataOf<char>(from), Advanced(wire, at), bytes, bytes, stride};
  };
  return {
      map,
      plane(x, RowBytes(x), 0),
      {plane(scale, RowBytes(scale), scale_at), plane(slot_homes, RowBytes(slot_homes), homes_at),
       plane(weights, weights_bytes, weights_at)}};
}

QuantizeArgs Wire::Quantizing(const ScatterArgs& packing) const {
  const auto& [map, rows, sides] = packing;
  return {map,
          FloatsOf(floats, "x"),
          floats.shape()[1],
          false,
          {rows.to, stride},
          {sides[0].to, stride},
          {sides[1], sides[2]}};
}

ScatterArgs Wire::Unpacking(const RowMap& map, const char* wire, const Tensor& y,
                            const Tensor& y_scale) const {
  const auto plane = [&](const Tensor& like, const Tensor& to, int64_t at) {
    return Plane{Advanced(wire, at), DataOf<char>(to), RowBytes(like), stride, RowBytes(like)};
  };
  return {map, plane(x, y, 0), {plane(scale, y_scale, scale_at)}};
}

Arrival::Arrival(const Device& device, const Wire& wire, const Tensor& headers,
                 ArrivalOptions options)
    : wire_(wire) {
  const auto [placement, rank, num_local_experts, alignment, num_tokens, num_rows] = options;
  const int top_k = RequireShape(wire.slot_homes, "slot_homes", "[T, K]", {kAny, kAny})[1];
  const int64_t header_words = HeaderWords(placement.num_ranks);
  device.RequireHere(headers, "headers");
  RequireDtype(headers, "headers", {DataType::INT32});
  RequireShape(headers, "headers", "[W * words]", {placement.num_ranks * header_words});
  RequireRange(rank, "rank", 0, placement.num_ranks - 1);
  RequireRange(num_local_experts, "num_local_experts", 0, placement.num_experts);
  RequireRange(num_rows, "the number of rows", 0, kMaxRows);
  RequireRange(num_tokens * top_k, "the number of received slots", 0, kMaxRows);

  y_ = RowsLike(device, wire.x, num_rows);
  y_scale_ = RowsLike(device, wire.scale, num_rows);
  weights_ =
      wire.weights.defined() ? device.Empty({num_tokens, top_k}, wire.weights.dtype()) : Absent();
  local_ids_ = device.Empty({num_tokens, top_k});
  row_map_ = device.Empty({num_tokens, top_k});
  indices_ = device.Empty({num_rows});
  recv_counts_ = device.Empty({placement.num_ranks, num_local_experts});
  // The digest needs one expert, even on a rank that owns none.
  const int64_t digested = Max<int64_t>(num_local_experts, 1);
  counts_ = device.Empty({digested});
  offsets_ = device.Empty({digested + 1});

  digest_ = DigestOf(SlotsOf(local_ids_), digested);
  SetAlignment(digest_, alignment);
  digest_.max_rows = num_rows;
  digest_.row_map = DataOf<int32_t>(row_map_);
  digest_.counts = DataOf<int32_t>(counts_);
  digest_.offsets = DataOf<int32_t>(offsets_);
  digest_.expert_indices = DataOf<int32_t>(indices_);
  Shrink(counts_, {num_local_experts});
  Shrink(offsets_, {num_local_experts + 1});

  unpack_.wire_stride = wire.stride;
  unpack_.num_tokens = num_tokens;
  unpack_.top_k = top_k;
  unpack_.headers = DataOf<int32_t>(headers);
  unpack_.header_words = header_words;
  unpack_.placement = placement;
  unpack_.rank = rank;
  unpack_.num_local_experts = num_local_experts;
  unpack_.local_ids = DataOf<int32_t>(local_ids_);
  unpack_.weights = {DataOf(weights_), static_cast<int>(ItemBytes(weights_))};
  unpack_.recv_counts = DataOf<int32_t>(recv_counts_);
}

}  // namespace pmd

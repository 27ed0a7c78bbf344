// The wire format, in which tokens travel between ranks, and unpacking it into the experts' rows.
#pragma once

#include "kernels/quantize/quantize.h"
#include "ops/modules.h"
#include "ops/placement.h"
#include "ops/routing.h"

namespace pmd {

// The pointer may be null: there may be no tokens, or it may be an offset into several arrays.
template <typename Char>
Char* Advanced(Char* pointer, int64_t bytes) {
  return reinterpret_cast<Char*>(reinterpret_cast<intptr_t>(pointer) + bytes);
}

// A token on the wire is its row, scales, slots' homes and weights, so that one transfer has all.
// All but `x` may be absent. On the receiving side the tensors give only dtypes and widths.
struct Wire {
  Tensor x, scale, slot_homes, weights;
  Tensor floats;  // if defined, `x` and `scale` only describe what these are quantised to
  int64_t weights_bytes, scale_at, homes_at, weights_at, stride;

  Wire(const Device& device, const Tensor& x, const Tensor& scale, const Tensor& slot_homes,
       const Tensor& weights, bool quantizes = false);

  // The tokens in a buffer of this format.
  int64_t Count(const Tensor& tokens) const;

  // From this rank's tokens to rows at `wire`.
  ScatterArgs Packing(const RowMap& map, char* wire) const;
  template <typename Ctx>
  void Pack(const Ctx& ctx, const ScatterArgs& packing) const {
    if (!floats.defined()) return Scatter(ctx, packing);
    PMD_MODULE(quantize).quantize(ctx, Quantizing(packing));
  }
  QuantizeArgs Quantizing(const ScatterArgs& packing) const;
  // From the tokens at `wire` to the rows of `y` and `y_scale`.
  ScatterArgs Unpacking(const RowMap& map, const char* wire, const Tensor& y,
                        const Tensor& y_scale) const;
};

struct ArrivalOptions {
  Placement placement;
  int64_t rank, num_local_experts, padding_alignment;
  int64_t num_tokens, num_rows;  // exact, or bounds in a peer exchange
};

// Tokens arrive ordered by source rank. A stable counting sort then groups them by expert.
class Arrival {
 public:
  Arrival(const Device& device, const Wire& wire, const Tensor& headers, ArrivalOptions options);

  // The last two are UnpackArgs' fields of those names.
  template <typename Ctx>
  void Unpack(const Ctx& ctx, const char* tokens, const int32_t* num_received = nullptr,
              const int32_t* is_void = nullptr) const {
    UnpackArgs unpack = unpack_;
    unpack.wire_homes = Advanced(tokens, wire_.homes_at);
    unpack.wire_weights = wire_.weights.defined() ? Advanced(tokens, wire_.weights_at) : nullptr;
    unpack.num_received = num_received;
    unpack.is_void = is_void;
    UnpackSlots(ctx, unpack);
    Digest(ctx, digest_);
    RowMap map{digest_.row_map, digest_.expert_indices, unpack.num_tokens, unpack.top_k,
               digest_.max_rows};
    if (num_received) map.peer = {num_received, digest_.offsets + digest_.num_experts};
    Scatter(ctx, wire_.Unpacking(map, tokens, y_, y_scale_));
  }

  // y, its scales, the slots' weights, the row map, counts, offsets, expert indices, recv_counts.
  Tensors Results() const {
    return {y_, y_scale_, weights_, row_map_, counts_, offsets_, indices_, recv_counts_};
  }

 private:
  const Wire& wire_;
  Tensor y_, y_scale_, weights_, row_map_, counts_, offsets_, indices_, recv_counts_, local_ids_;
  UnpackArgs unpack_;
  DigestArgs digest_;
};

}  // namespace pmd

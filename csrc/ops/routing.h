// What the operators that run a digest or move rows have in common.
#pragma once

#include "kernels/digest/digest.h"
#include "kernels/scatter/scatter.h"
#include "ops/device.h"

namespace pmd {

// The value of an integer attribute that was not given.
constexpr int64_t kUnset = -1;

// A digest of `slots` with no option set and no output attached.
DigestArgs DigestOf(const Slots& slots, int64_t num_experts);
void SetAlignment(DigestArgs& args, int64_t padding_alignment);
// Returns the priorities, if there are any.
Floats SetCapacity(DigestArgs& args, const Slots& slots, int64_t capacity, const Tensor& priority);

// Raises if the digest met an invalid id, or needs more rows than int32 can number.
void RequireValid(const DigestStatus& status, const Slots& slots, int num_experts);

// Runs the digest and reads its status. `behind` queues more kernels first; the host does not wait
// for those.
template <typename Ctx, typename Behind>
const Mailbox& DigestAndRead(const Ctx& ctx, DigestArgs args, const Slots& slots, Behind behind) {
  args.mailbox = OpenMailbox(ctx, args);
  Digest(ctx, args);
  behind();
  AwaitMailbox(ctx, args);
  RequireValid(args.mailbox->status, slots, args.num_experts);
  return *args.mailbox;
}

// Checks rows [T, H] of any dtype, and their optional scales [T, S].
void RequireTokens(const Tensor& x, const Tensor& scale, int64_t num_tokens);

// Checks all that a dispatch moves against the ids.
Slots RequireDispatchInputs(const Device& device, const Tensor& x, const Tensor& scale,
                            const Tensor& expert_idx, const Tensor& weights);

inline int64_t RowBytes(const Tensor& rows) {
  return rows.defined() ? rows.shape()[1] * ItemBytes(rows) : 0;
}

inline Plane PlaneOf(const Tensor& from, const Tensor& to) {
  return Plane::Dense(DataOf(from), DataOf(to), RowBytes(from));
}

// The result for an input that was not given: an empty vector.
Tensor Absent();

// `num_rows` rows like those of `like`, or Absent().
Tensor RowsLike(const Device& device, const Tensor& like, int64_t num_rows);

// The rows and their scales, from inputs that have been checked.
Tensors ScatterBy(const Device& device, const RowMap& map, const Tensor& x, const Tensor& scale);

// The scatter and the plain gather as whole operators. Each is the other's gradient.
Tensors ScatterRows(const Tensor& x, const Tensor& scale, const Tensor& row_map,
                    const Tensor& expert_indices);
Tensor SumRows(const Tensor& y, const Tensor& row_map);
Tensors ScatterRowsGrad(const Tensor& row_map, const Tensor& y_grad);

// For shape inference, which must not fail on a shape that the kernel will refuse.
inline int64_t Dim(const Shape& shape, size_t axis, int64_t otherwise = kAny) {
  return axis < shape.size() ? shape[axis] : otherwise;
}

}  // namespace pmd

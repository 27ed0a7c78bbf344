#include "ops/digest.h"

#include <algorithm>

#include "ops/results.h"

namespace pmd {

int64_t FixedRows(int64_t num_experts, int64_t alignment, int64_t capacity, bool pad_to_capacity,
                  int64_t max_rows) {
  if (max_rows != kUnset) return max_rows;
  if (!pad_to_capacity || capacity < 0 || alignment < 1) return kAny;
  const auto limit = [](int64_t rows) { return Min<int64_t>(rows, kTooManyRows); };
  return limit(limit(num_experts) * limit(RoundUp(limit(capacity), limit(alignment))));
}

Tensors DigestInto(const EagerDigest* eager, const Tensor& expert_idx, const Tensor& priority,
                   const Tensor& expert_rows, int64_t num_experts, int64_t padding_alignment,
                   int64_t capacity, bool pad_to_capacity, int64_t max_rows) {
  const Device device(expert_idx, "expert_idx");
  device.RequireHere(priority, "priority");
  device.RequireHere(expert_rows, "expert_rows");
  const Slots slots = SlotsOf(expert_idx);
  DigestArgs args = DigestOf(slots, num_experts);
  SetAlignment(args, padding_alignment);
  const Floats priorities = SetCapacity(args, slots, capacity, priority);
  PMD_REQUIRE(!pad_to_capacity || capacity != kUnset, "pad_to_capacity needs a capacity");
  args.pad_to_capacity = pad_to_capacity;
  if (max_rows != kUnset) RequireRange(max_rows, "max_rows", 0, kMaxRows);
  if (expert_rows.defined()) {
    PMD_REQUIRE(max_rows != kUnset, "expert_rows needs max_rows");
    RequireDtype(expert_rows, "expert_rows", {DataType::INT32});
    RequireShape(expert_rows, "expert_rows", "[E]", {num_experts});
    args.expert_rows = DataOf<int32_t>(expert_rows);
  }
  const int64_t fixed_rows =
      FixedRows(num_experts, padding_alignment, capacity, pad_to_capacity, max_rows);
  PMD_REQUIRE(fixed_rows <= kMaxRows, "pad_to_capacity with capacity ", capacity,
              " and padding_alignment ", padding_alignment, " makes 2^31 rows or more for ",
              num_experts, " experts; expected fewer");

  int32_t* const host_counts = eager ? eager->host_counts : nullptr;
  const int64_t most_padding = Min(num_experts, slots.size()) * (args.alignment - 1);
  const int64_t most_rows = fixed_rows == kAny ? slots.size() + most_padding : fixed_rows;
  const int64_t most_words = slots.size() + most_rows + 2 * num_experts + 2;
  Results results(device, eager, 4 * most_words + sizeof(DigestStatus), 6);
  const Tensor row_map = results.Empty({slots.num_tokens, slots.top_k});
  const Tensor counts = results.Empty({num_experts}), offsets = results.Empty({num_experts + 1});
  const Tensor num_dropped = results.Empty({1});
  const Tensor status =
      host_counts ? Tensor() : results.Empty({kDigestStatusFields}, DataType::INT64);
  Tensor expert_indices;
  args.row_map = DataOf<int32_t>(row_map);
  args.counts = DataOf<int32_t>(counts);
  args.offsets = DataOf<int32_t>(offsets);
  args.num_dropped = DataOf<int32_t>(num_dropped);
  args.status = DataOf<DigestStatus>(status);
  const auto make_room = [&](int64_t rows) {
    expert_indices = results.Empty({rows});
    args.expert_indices = DataOf<int32_t>(expert_indices);
    args.max_rows = rows;
  };

  device.Run([&](auto ctx) {
    const auto read_rows = [&] {
      DigestArgs reading = args;
      reading.mails_counts = host_counts != nullptr;
      const Mailbox& mail = DigestAndRead(ctx, reading, slots, [&] {
        if (!eager || !eager->behind || most_padding > 0 || capacity != kUnset) return;
        eager->behind({args.row_map, nullptr, slots.num_tokens, slots.top_k, slots.size()});
      });
      if (host_counts) std::copy_n(mail.counts, num_experts + 1, host_counts);
      return mail.status.rows_needed;
    };
    // expert_indices is written before N is known, into room for the most rows there can be.
    // A huge alignment makes that bound too loose, so then a first digest finds N.
    if (fixed_rows == kAny && most_padding <= (1 << 20)) {
      make_room(Min(most_rows, kMaxRows));
      Shrink(expert_indices, {read_rows()});
    } else {
      make_room(fixed_rows == kAny ? read_rows() : fixed_rows);
      Digest(ctx, args);
    }
    if (priorities) ApplyPriority(ctx, args, priorities);
  });
  return {row_map, counts, offsets, expert_indices, num_dropped, status};
}

}  // namespace pmd

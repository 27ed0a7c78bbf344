// Include after the context's ForEach and SelectTop.
#pragma once

#include "kernels/digest/digest.h"
#include "kernels/portable/segment.h"

namespace pmd {

// One segment per expert: all the slots that name it, in order.
template <typename Sum>
struct PrioritySegments {
  DigestArgs capped, all;
  Sum* priorities;
  int32_t* slots;

  PMD_HOST_DEVICE Segment<Sum> At(int64_t expert) const {
    const int length = all.counts[expert] > capped.capacity ? all.counts[expert] : 0;
    return {priorities + all.offsets[expert], length, Min(length, capped.capacity)};
  }
  PMD_HOST_DEVICE void Emit(int64_t expert, int i, int rank) const {
    capped.row_map[slots[all.offsets[expert] + i]] =
        InRange(rank, capped.counts[expert]) ? capped.offsets[expert] + rank : -1;
  }
};

template <typename Sum, typename Ctx>
void ApplyPriorityAs(const Ctx& ctx, const DigestArgs& args, Floats priority) {
  DigestArgs all{args.ids, args.num_slots, args.num_experts};
  all.row_map = ctx.template Scratch<int32_t>(args.num_slots);
  all.counts = ctx.template Scratch<int32_t>(2 * args.num_experts + 1);
  all.offsets = all.counts + args.num_experts;
  Digest(ctx, all);

  const PrioritySegments<Sum> segments{args, all, ctx.template Scratch<Sum>(args.num_slots),
                                       ctx.template Scratch<int32_t>(args.num_slots)};
  ForEach(ctx, args.num_slots, [=] PMD_LAMBDA(int64_t slot) {
    const int row = segments.all.row_map[slot];
    if (row < 0) return;
    segments.priorities[row] = priority.Load<Sum>(slot);
    segments.slots[row] = slot;
  });
  SelectTop<Sum>(ctx, args.num_experts, args.num_slots / args.num_experts, segments);
}

template <typename Ctx>
void ApplyPriority(const Ctx& ctx, const DigestArgs& args, Floats priority) {
  VisitSum(priority.type, [&](auto sum) { ApplyPriorityAs<decltype(sum)>(ctx, args, priority); });
}

}  // namespace pmd

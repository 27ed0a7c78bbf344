// Include after the context's SelectTop.
#pragma once

#include "kernels/expert_choice/expert_choice.h"
#include "kernels/portable/segment.h"

namespace pmd {

// One segment per sequence and expert.
template <typename Sum>
struct ChoiceSegments {
  ChoiceArgs args;
  const Sum* scores;

  PMD_HOST_DEVICE Segment<Sum> At(int64_t index) const {
    int64_t length = args.seq_lens.data ? args.seq_lens[index / args.num_experts] : args.seq_len;
    length = Min(Max<int64_t>(length, 0), args.seq_len);
    return {scores + index * args.seq_len, static_cast<int>(length),
            static_cast<int>(Min(length, args.capacity))};
  }
  PMD_HOST_DEVICE void Emit(int64_t index, int i, int rank) const {
    if (rank < 0) return;
    const int expert = index % args.num_experts;
    const int64_t slot = (index / args.num_experts * args.seq_len + i) * args.num_experts + expert;
    args.expert_idx[slot] = expert;
    args.weights.Store(slot, scores[index * args.seq_len + i]);
  }
};

template <typename Ctx>
void ExpertChoice(const Ctx& ctx, const ChoiceArgs& args) {
  if (args.batch == 0 || args.seq_len == 0) return;
  VisitSum(args.logits.type, [&](auto sum) {
    using Sum = decltype(sum);
    Sum* scores = ctx.template Scratch<Sum>(args.batch * args.num_experts * args.seq_len);
    ScoreTokens(ctx, args, scores);
    SelectTop<Sum>(ctx, args.batch * args.num_experts, args.seq_len,
                   ChoiceSegments<Sum>{args, scores});
  });
}

}  // namespace pmd

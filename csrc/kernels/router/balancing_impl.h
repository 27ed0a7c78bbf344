// What the CPU and the GPU share of balancing.h. Include after the context's ForEach and SelectTop.
#pragma once

#include "kernels/portable/segment.h"
#include "kernels/router/balancing.h"
#include "kernels/router/scores.h"

namespace pmd::router {

struct alignas(16) WideWord {
  uint64_t low, high;
};

template <typename Word, typename Ctx>
void ClearPaddingBy(const Ctx& ctx, const PaddingArgs& args) {
  const int64_t words = args.row_bytes / sizeof(Word);
  Word fill;
  std::memset(&fill, args.fill_ones ? 0xff : 0, sizeof(Word));
  ForEach(ctx, args.num_tokens * words, [=] PMD_LAMBDA(int64_t i) {
    const int64_t token = i / words;
    const bool is_token = args.IsToken(token);
    Word word = fill;
    if (is_token) word = static_cast<const Word*>(args.x)[i];
    static_cast<Word*>(args.y)[i] = word;
    if (args.is_token && i == token * words) args.is_token[token] = is_token;
  });
}

template <typename Ctx>
void ClearPadding(const Ctx& ctx, const PaddingArgs& args) {
  const size_t alignment = CommonAlignment(args.x, args.y, args.row_bytes);
  if (alignment >= sizeof(WideWord)) return ClearPaddingBy<WideWord>(ctx, args);
  if (alignment >= sizeof(uint32_t)) return ClearPaddingBy<uint32_t>(ctx, args);
  ClearPaddingBy<uint8_t>(ctx, args);
}

template <typename Ctx>
void ClearTally(const Ctx& ctx, Tally tally) {
  ForEach(ctx, tally.Size(), [=] PMD_LAMBDA(int64_t i) { tally.cells[i] = 0; });
}

template <typename Ctx>
void FillScaled(const Ctx& ctx, const ScaleArgs& args) {
  ForEach(ctx, args.count, [=] PMD_LAMBDA(int64_t i) {
    args.values.Store(i, args.factor * args.scale.Load<double>(0));
  });
}

// One segment per expert, with each token's weight for it, or NaN if the token did not choose it.
template <typename Sum>
struct LimitSegments {
  LimitArgs args;
  Sum* weights;  // [num_experts, num_tokens]

  PMD_HOST_DEVICE Segment<Sum> At(int64_t expert) const {
    // The same arithmetic as `even_share` in Python.
    const double share = args.factor * args.tally.Tokens() * args.top_k / args.tally.num_experts;
    const double capacity = std::ceil(std::rint(share * 1e6) / 1e6);
    const int length = args.tally.SlotsOf(0)[expert] > capacity ? args.num_tokens : 0;
    const int keep = static_cast<int>(Max(Min<double>(capacity, length), 0.0));
    return {weights + expert * args.num_tokens, length, keep};
  }
  PMD_HOST_DEVICE void Emit(int64_t expert, int token, int rank) const {
    const Sum weight = weights[expert * args.num_tokens + token];
    if (rank >= 0 || weight != weight) return;
    for (int k = 0; k < args.top_k; ++k) {
      const int64_t slot = int64_t{token} * args.top_k + k;
      if (args.expert_idx[slot] == expert) args.kept[slot] = -1;
    }
  }
};

template <typename Sum, typename Ctx>
void LimitSlotsAs(const Ctx& ctx, const LimitArgs& args) {
  const int num_experts = args.tally.num_experts;
  Sum* weights = ctx.template Scratch<Sum>(num_experts * args.num_tokens);
  ForEach(ctx, num_experts * args.num_tokens, [=] PMD_LAMBDA(int64_t i) { weights[i] = NAN; });
  ForEach(ctx, args.num_tokens * args.top_k, [=] PMD_LAMBDA(int64_t slot) {
    const int64_t expert = args.expert_idx[slot];
    args.kept[slot] = InRange(expert, num_experts) ? expert : -1;
    if (!InRange(expert, num_experts)) return;
    const Sum weight = args.weights.Load<Sum>(slot);
    weights[expert * args.num_tokens + slot / args.top_k] = weight == weight ? weight : -INFINITY;
  });
  SelectTop<Sum>(ctx, num_experts, args.num_tokens, LimitSegments<Sum>{args, weights});
}

template <typename Ctx>
void LimitSlots(const Ctx& ctx, const LimitArgs& args) {
  if (args.weights.type == FloatType::kFloat64) return LimitSlotsAs<double>(ctx, args);
  LimitSlotsAs<float>(ctx, args);
}

// One real token's part in the two losses. A `Team` of lanes works on it together.
template <typename Sum>
struct TokenLosses {
  TokenLogits<Sum> logit_of;
  Shares<Sum> share_of, softmax;
  const int64_t* slots;
  Sum even = 0;    // the slots of an expert under even routing, rounded down
  Sum excess = 0;  // the mean, by the token's shares, of the experts' slots less `even`
  double loss_factor = 0, z_factor;

  template <typename Team>
  PMD_HOST_DEVICE TokenLosses(Team team, const LossesArgs& args, int64_t token)
      : logit_of(args.logits, token * args.tally.num_experts) {
    const Tally tally = args.tally;
    const int64_t sequence = token / (args.num_tokens / tally.num_sequences);
    slots = tally.SlotsOf(sequence);
    z_factor = args.factor / tally.Tokens();
    share_of = softmax = Shares<Sum>::Of(team, Score::kSoftmax, tally.num_experts, logit_of);
    if (args.top_k == 0) return;
    if (args.score != Score::kSoftmax) {
      share_of = Shares<Sum>::Of(team, args.score, tally.num_experts, logit_of);
    }
    const double length = tally.TokensOf(sequence);
    const double sequences = Min(tally.Sequences(), tally.num_sequences);
    loss_factor = args.factor * tally.num_experts / (args.top_k * length * length * sequences);
    even = std::floor(length * args.top_k / tally.num_experts);
    for (int e = team.lane; e < tally.num_experts; e += Team::kSize) {
      excess += share_of(logit_of(e)) * (slots[e] - even);
    }
    excess = team.Total(excess);
  }

  PMD_HOST_DEVICE Sum LogSumExp() const { return softmax.peak + std::log(softmax.total); }
};

struct LossTerms {
  double loss, z_loss;
};

template <typename Sum, typename Team>
PMD_HOST_DEVICE LossTerms TermsOfToken(Team team, const LossesArgs& args, int64_t token) {
  if (args.is_token && !args.is_token[token]) return {0, 0};
  const TokenLosses<Sum> one(team, args, token);
  const double log_sum = one.LogSumExp();
  return {one.loss_factor * (static_cast<double>(one.even) + one.excess),
          one.z_factor * log_sum * log_sum};
}

template <typename Sum, typename Team>
PMD_HOST_DEVICE void LossesGradOfToken(Team team, const LossesGradArgs& args, int64_t token) {
  const int num_experts = args.tally.num_experts;
  const int64_t first = token * num_experts;
  if (args.is_token && !args.is_token[token]) {
    for (int e = team.lane; e < num_experts; e += Team::kSize) {
      args.logits_grad.Store(first + e, Sum{0});
    }
    return;
  }
  const TokenLosses<Sum> one(team, args, token);
  const Sum by_loss = args.loss ? args.loss.Load<Sum>(0) * one.loss_factor : 0;
  const Sum by_z = args.z_loss ? args.z_loss.Load<Sum>(0) * one.z_factor * 2 * one.LogSumExp() : 0;
  for (int e = team.lane; e < num_experts; e += Team::kSize) {
    const Sum logit = one.logit_of(e);
    Sum grad = by_z != 0 ? by_z * one.softmax(logit) : 0;
    if (by_loss != 0) {
      grad += by_loss * one.share_of(logit) * LogSlope(args.score, logit) *
              (one.slots[e] - one.even - one.excess);
    }
    args.logits_grad.Store(first + e, grad);
  }
}

}  // namespace pmd::router

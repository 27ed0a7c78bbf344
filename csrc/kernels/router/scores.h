// Scores as functions of logits, in forms whose ratios survive however small the scores are.
#pragma once

#include <cmath>

#include "kernels/router/router.h"

namespace pmd::router {

// a - b, but 0 for two equal infinities.
template <typename Sum>
PMD_HOST_DEVICE Sum Gap(Sum a, Sum b) {
  return a == b ? Sum{0} : a - b;
}

// softplus(logit) / exp(min(logit, 0)), given tail = exp(-|logit|).
template <typename Sum>
PMD_HOST_DEVICE Sum SoftplusFactor(Sum logit, Sum tail) {
  if (logit > 0) return logit + std::log1p(tail);
  return tail < Sum(1e-20) ? Sum{1} : std::log1p(tail) / tail;
}

// The score, times a factor that depends on `peak` alone and keeps the score of a logit equal to
// `peak` from vanishing. With a peak of 0, a sigmoid or sqrtsoftplus score is the true one.
template <typename Sum>
PMD_HOST_DEVICE Sum ScaledScore(Score score, Sum logit, Sum peak) {
  if (score == Score::kSoftmax) return std::exp(Gap(logit, peak));
  const Sum exponent = Gap(Min(logit, Sum{0}), Min(peak, Sum{0}));
  const Sum tail = std::exp(-std::fabs(logit));
  if (score == Score::kSigmoid) return std::exp(exponent) / (1 + tail);
  return std::exp(exponent / 2) * std::sqrt(SoftplusFactor(logit, tail));
}

// The derivative of log(ScaledScore) by the logit.
template <typename Sum>
PMD_HOST_DEVICE Sum LogSlope(Score score, Sum logit) {
  if (score == Score::kSoftmax) return 1;
  const Sum tail = std::exp(-std::fabs(logit));
  if (score == Score::kSigmoid) return (logit > 0 ? tail : Sum{1}) / (1 + tail);
  return Sum(0.5) / ((1 + tail) * SoftplusFactor(logit, tail));
}

// Turns a logit into its score's share of a sum of scores. By default the sum is 1.
template <typename Sum>
struct Shares {
  Score score;
  Sum peak = 0;
  Sum total = 1;

  // Over logit_at(0) to logit_at(count - 1), leaving out NaNs. A `Team` of lanes works on a token
  // together: a warp on the GPU, one thread on the CPU.
  template <typename Team, typename LogitAt>
  PMD_HOST_DEVICE static Shares Of(Team team, Score score, int count, LogitAt logit_at) {
    Sum peak = -INFINITY, total = 0;
    for (int i = team.lane; i < count; i += Team::kSize) peak = Max(peak, logit_at(i));
    peak = team.Largest(peak);
    for (int i = team.lane; i < count; i += Team::kSize) {
      const Sum logit = logit_at(i);
      if (logit == logit) total += ScaledScore(score, logit, peak);
    }
    return {score, peak, team.Total(total)};
  }

  PMD_HOST_DEVICE Sum operator()(Sum logit) const {
    return ScaledScore(score, logit, peak) / total;
  }
};

// One token's logits.
template <typename Sum>
struct TokenLogits {
  Floats logits;
  int64_t first;

  PMD_HOST_DEVICE TokenLogits(Floats all, int64_t start) : logits(all), first(start) {}
  PMD_HOST_DEVICE TokenLogits(const Routing& args, int64_t token)
      : logits(args.logits), first(token * args.num_experts) {}
  PMD_HOST_DEVICE Sum operator()(int expert) const { return logits.Load<Sum>(first + expert); }
};

// Turns a token's logits into its true scores.
template <typename Sum, typename Team>
PMD_HOST_DEVICE Shares<Sum> ScoresOf(Team team, const Routing& args, TokenLogits<Sum> logit_of) {
  if (args.score != Score::kSoftmax) return {args.score};
  return Shares<Sum>::Of(team, args.score, args.num_experts, logit_of);
}

}  // namespace pmd::router

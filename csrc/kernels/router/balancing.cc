// Padding, the tally and the losses on the CPU.
#include "kernels/portable/cpu.h"
// After ForEach and SelectTop.
#include "kernels/router/balancing_impl.h"

namespace pmd::router {
namespace {

constexpr int kBytesPerLogit = 128;  // what its exponentials cost, in bytes moved

}  // namespace

void CountSlots(const CpuContext& ctx, const CountArgs& args) {
  const Tally tally = args.tally;
  if (args.from_zero) ClearTally(ctx, tally);
  for (int64_t token = 0; token < args.num_tokens; ++token) {
    if (args.is_token && !args.is_token[token]) continue;
    const int64_t sequence = token / (args.num_tokens / tally.num_sequences);
    if (tally.TokensOf(sequence)++ == 0) ++tally.Sequences();
    ++tally.Tokens();
    for (int k = 0; k < args.top_k; ++k) {
      const int64_t expert = args.expert_idx[token * args.top_k + k];
      if (InRange(expert, tally.num_experts)) ++tally.SlotsOf(sequence)[expert];
    }
  }
}

void Losses(const CpuContext&, const LossesArgs& args) {
  std::vector<LossTerms> terms(args.num_tokens);
  VisitSum(args.logits.type, [&](auto sum) {
    ForEachIndex(args.num_tokens, kBytesPerLogit * args.tally.num_experts, [&](int64_t token) {
      terms[token] = TermsOfToken<decltype(sum)>(OneThread{}, args, token);
    });
  });
  LossTerms total{0, 0};
  for (const LossTerms& one : terms) total = {total.loss + one.loss, total.z_loss + one.z_loss};
  args.loss.Store(0, total.loss);
  args.z_loss.Store(0, total.z_loss);
}

void LossesGrad(const CpuContext&, const LossesGradArgs& args) {
  VisitSum(args.logits.type, [&](auto sum) {
    ForEachIndex(args.num_tokens, kBytesPerLogit * args.tally.num_experts, [&](int64_t token) {
      LossesGradOfToken<decltype(sum)>(OneThread{}, args, token);
    });
  });
}

template void ClearPadding(const CpuContext&, const PaddingArgs&);
template void LimitSlots(const CpuContext&, const LimitArgs&);
template void FillScaled(const CpuContext&, const ScaleArgs&);

}  // namespace pmd::router

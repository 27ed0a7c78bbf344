// Expert-choice routing and its gradient on the CPU.
#include "kernels/portable/cpu.h"
// After SelectTop.
#include "kernels/expert_choice/expert_choice_impl.h"

namespace pmd {
namespace {

constexpr int kBytesPerLogit = 64;  // what its exponentials cost, in bytes moved

template <typename Sum>
void ScoreToken(const ChoiceArgs& args, int64_t token, Sum* scores) {
  const int64_t first = token * args.num_experts, sequence = token / args.seq_len;
  const auto softmax = Softmax<Sum>::Of(OneThread{}, args.logits, first, args.num_experts);
  Sum* column = scores + sequence * args.num_experts * args.seq_len + token % args.seq_len;
  for (int e = 0; e < args.num_experts; ++e) {
    column[e * args.seq_len] = softmax(args.logits.Load<Sum>(first + e));
    args.expert_idx[first + e] = -1;
    args.weights.Store(first + e, Sum{0});
  }
}

}  // namespace

void ScoreTokens(const CpuContext&, const ChoiceArgs& args, void* scores) {
  VisitSum(args.logits.type, [&](auto sum) {
    ForEachIndex(args.batch * args.seq_len, kBytesPerLogit * args.num_experts, [&](int64_t token) {
      ScoreToken(args, token, static_cast<decltype(sum)*>(scores));
    });
  });
}

void ExpertChoiceGrad(const CpuContext&, const ChoiceGradArgs& args) {
  VisitSum(args.logits.type, [&](auto sum) {
    ForEachIndex(args.num_tokens, kBytesPerLogit * args.num_experts, [&](int64_t token) {
      ChoiceGradOfToken<decltype(sum)>(OneThread{}, args, token);
    });
  });
}

template void ExpertChoice(const CpuContext&, const ChoiceArgs&);

}  // namespace pmd

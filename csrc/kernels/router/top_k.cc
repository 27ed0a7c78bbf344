// The top-k, the balancing loss and their gradient on the CPU.
#include "kernels/router/top_k.h"

#include <algorithm>
#include <vector>

#include "kernels/common/parallel.h"

namespace pmd::router {
namespace {

constexpr int kBytesPerLogit = 64;  // what its exponentials cost, in bytes moved
constexpr int kChunkTokens = 128;   // fixed, so that the number of threads changes no sum

// Calls body(token, cells) for each token. Each thread has its own cells.
template <typename Cell, typename Body>
void ForEachToken(const Routing& args, int num_cells, Body body) {
  ParallelFor(args.num_tokens, kBytesPerLogit * args.num_experts, [&](int64_t begin, int64_t end) {
    std::vector<Cell> cells(num_cells);
    for (int64_t token = begin; token < end; ++token) body(token, cells.data());
  });
}

template <typename Sum>
double LossOf(const Routing& args) {
  const int num_experts = args.num_experts;
  const int64_t seq_len = args.SeqLen(), chunks = CeilDiv(seq_len, kChunkTokens);
  for (int64_t token = 0; token < args.num_tokens; ++token) {
    int32_t* counts = args.counts + token / seq_len * num_experts;
    for (int k = 0; k < args.top_k; ++k) {
      const int64_t expert = args.expert_idx[token * args.top_k + k];
      if (InRange(expert, num_experts)) ++counts[expert];
    }
  }
  std::vector<double> parts(args.num_sequences * chunks);
  const int64_t cost = Min<int64_t>(seq_len, kChunkTokens) * kBytesPerLogit * num_experts;
  ForEachIndex(parts.size(), cost, [&](int64_t part) {
    const int64_t sequence = part / chunks, begin = part % chunks * kChunkTokens;
    std::vector<Sum> sums(num_experts);
    for (int64_t t = begin; t < Min(begin + kChunkTokens, seq_len); ++t) {
      AddShares(OneThread{}, args, sequence * seq_len + t, sums.data());
    }
    for (int e = 0; e < num_experts; ++e) {
      parts[part] += static_cast<double>(sums[e]) * args.counts[sequence * num_experts + e];
    }
  });
  double total = 0;
  for (double part : parts) total += part;
  return total * args.LossFactor();
}

}  // namespace

void TopK(const CpuContext&, const TopKArgs& args) {
  VisitSum(args.logits.type, [&](auto sum) {
    using Sum = decltype(sum);
    ForEachToken<KeyOf<Sum>>(args, CellsToRoute(args, false), [&](int64_t token, auto* cells) {
      RouteToken<Sum, 0>(OneThread{}, args, token, cells);
    });
  });
}

void BalancingLoss(const CpuContext&, const Routing& args) {
  std::fill_n(args.counts, args.num_sequences * args.num_experts, 0);
  VisitSum(args.logits.type, [&](auto sum) {
    args.loss.Store(0, args.num_tokens > 0 ? LossOf<decltype(sum)>(args) : 0.0);
  });
}

void TopKGrad(const CpuContext&, const TopKGradArgs& args) {
  VisitSum(args.logits.type, [&](auto sum) {
    ForEachToken<decltype(sum)>(args, args.num_experts, [&](int64_t token, auto* cells) {
      GradOfToken(OneThread{}, args, token, cells);
    });
  });
}

}  // namespace pmd::router

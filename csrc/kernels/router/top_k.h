// One token's top-k, its part of the balancing loss, and their gradient, for the CPU and the GPU.
//
// Lane l of the team owns experts l, l + kSize, and so on, and slots in the same way. `cells` is
// memory that the team shares.
#pragma once

#include "kernels/router/scores.h"

namespace pmd::router {

// Experts are ranked by unsigned keys. The lowest is for one that is taken, or in a closed group.
constexpr uint32_t kUnavailable = 0;
constexpr uint32_t kNanKey = 1;

template <typename Sum>
PMD_HOST_DEVICE KeyOf<Sum> RankKey(Sum value) {
  return Max<KeyOf<Sum>>(OrderKey(value), +kNanKey);
}

// The inverse of RankKey. kNanKey gives a NaN.
template <typename Sum>
PMD_HOST_DEVICE Sum ValueOfKey(KeyOf<Sum> key) {
  constexpr KeyOf<Sum> kSign = KeyOf<Sum>{1} << (8 * sizeof(Sum) - 1);
  return BitCast<Sum>(key & kSign ? key ^ kSign : ~key);
}

// Calls body(i, expert) for this lane's experts. With kHeld > 0 the lane keeps that many keys in
// registers, and i counts them. With 0 the keys lie in memory, and i is the expert.
template <int kHeld, typename Team, typename Body>
PMD_HOST_DEVICE void ForOwnExperts(Team team, int num_experts, Body body) {
  if constexpr (kHeld > 0) {
    PMD_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (team.lane + i * Team::kSize < num_experts) body(i, team.lane + i * Team::kSize);
    }
  } else {
    for (int e = team.lane; e < num_experts; e += Team::kSize) body(e, e);
  }
}

// Makes the experts outside the best groups unavailable. `keys` has one for each expert, and then
// room for one for each group. They are keys of scores plus bias, or with no bias of logits.
template <typename Sum, typename Team>
PMD_HOST_DEVICE void CloseGroups(Team team, const TopKArgs& args, KeyOf<Sum>* keys, Sum peak) {
  using Key = KeyOf<Sum>;
  const int size = args.num_experts / args.num_groups;
  Key* worth = keys + args.num_experts;
  // Each lane starts at another member, so that lanes use different banks of shared memory.
  const auto for_members = [&](int group, auto body) {
    for (int n = 0, i = group % size; n < size; ++n, i = i + 1 < size ? i + 1 : 0) {
      body(keys[group * size + i]);
    }
  };
  const auto score_of = [&](Key key) {
    const Sum value = ValueOfKey<Sum>(key);
    return args.bias ? value : ScaledScore(args.score, value, peak);
  };
  for (int group = team.lane; group < args.num_groups; group += Team::kSize) {
    Key best = kUnavailable, second = kUnavailable;
    for_members(group, [&](Key key) {
      second = Max(second, Min(best, key));
      best = Max(best, key);
    });
    worth[group] = args.sum_top2 && size > 1 ? RankKey(score_of(best) + score_of(second)) : best;
  }
  team.Sync();
  for (int group = team.lane; group < args.num_groups; group += Team::kSize) {
    const Key own = worth[group];
    int ahead = 0;
    for (int other = 0; other < args.num_groups; ++other) {
      ahead += worth[other] > own || (worth[other] == own && other < group);
    }
    if (ahead >= args.top_groups) for_members(group, [](Key& key) { key = kUnavailable; });
  }
  team.Sync();
}

PMD_HOST_DEVICE void StoreId(Integers ids, int64_t slot, int expert) {
  void* data = const_cast<void*>(ids.data);
  if (ids.is_int64) {
    static_cast<int64_t*>(data)[slot] = expert;
  } else {
    static_cast<int32_t*>(data)[slot] = expert;
  }
}

// How many keys RouteToken needs in `cells`.
inline int CellsToRoute(const TopKArgs& args, bool keys_in_registers) {
  if (args.ClosesGroups()) return args.num_experts + args.num_groups;
  return keys_in_registers ? 0 : args.num_experts;
}

// Fills this lane's `keys`, which may be `cells` itself.
template <typename Sum, int kHeld, typename Team>
PMD_HOST_DEVICE void RankExperts(Team team, const TopKArgs& args, TokenLogits<Sum> logit_of,
                                 KeyOf<Sum>* keys, KeyOf<Sum>* cells) {
  using Key = KeyOf<Sum>;
  const auto for_own = [&](auto body) { ForOwnExperts<kHeld>(team, args.num_experts, body); };
  // The usual type has a loop with no branch, whose loads are all in flight at once.
  if (args.logits.ItemBytes() == sizeof(Sum)) {
    const Key* bits = static_cast<const Key*>(args.logits.data) + logit_of.first;
    for_own([&](int i, int e) { keys[i] = bits[e]; });
  } else {
    for_own([&](int i, int e) { keys[i] = BitCast<Key>(logit_of(e)); });
  }
  if (args.bias) {
    const Shares<Sum> score_of = ScoresOf(team, args, logit_of);
    for_own([&](int i, int e) {
      keys[i] = RankKey(score_of(BitCast<Sum>(keys[i])) + args.bias.Load<Sum>(e));
    });
  } else {
    // Scores rise with logits, and logits still differ where scores round to 0 or 1.
    for_own([&](int i, int) { keys[i] = RankKey(BitCast<Sum>(keys[i])); });
  }
  if (!args.ClosesGroups()) return;
  Key top = kUnavailable;
  for_own([&](int i, int e) {
    top = Max(top, keys[i]);
    cells[e] = keys[i];
  });
  team.Sync();
  CloseGroups(team, args, cells, ValueOfKey<Sum>(team.Largest(top)));
  for_own([&](int i, int e) { keys[i] = cells[e]; });
}

template <typename Sum, int kHeld, typename Team>
PMD_HOST_DEVICE void RouteToken(Team team, const TopKArgs& args, int64_t token, KeyOf<Sum>* cells) {
  using Key = KeyOf<Sum>;
  const int64_t first_slot = token * args.top_k;
  if (args.mask && !args.mask[token]) {
    for (int k = team.lane; k < args.top_k; k += Team::kSize) {
      StoreId(args.expert_idx, first_slot + k, -1);
      args.weights.Store(first_slot + k, Sum{0});
    }
    return;
  }
  const TokenLogits<Sum> logit_of(args, token);
  Key held[kHeld > 0 ? kHeld : 1] = {};  // those past the last expert stay unavailable
  Key* const keys = kHeld > 0 ? held : cells;
  RankExperts<Sum, kHeld>(team, args, logit_of, keys, cells);

  // Each round takes the best expert left. The open groups hold at least top_k.
  const int span = kHeld > 0 ? kHeld * Team::kSize : args.num_experts;
  int own_first = 0;  // the expert in this lane's first slot
  for (int k = 0; k < args.top_k; ++k) {
    Key best = kUnavailable;
    uint32_t at = 0;
    ForOwnExperts<kHeld>(team, span, [&](int i, int e) {
      if (keys[i] > best) best = keys[i], at = e;
    });
    // Among the lanes that hold the best key, the lowest id has the largest complement.
    const int chosen = ~team.Largest(best == team.Largest(best) ? ~at : 0u);
    if constexpr (kHeld > 0) {
      ForOwnExperts<kHeld>(team, span, [&](int i, int e) {
        if (e == chosen) keys[i] = kUnavailable;
      });
    } else if (chosen % Team::kSize == team.lane) {
      keys[chosen] = kUnavailable;
    }
    if (k == team.lane) own_first = chosen;
    if (k >= Team::kSize && k % Team::kSize == team.lane) {
      StoreId(args.expert_idx, first_slot + k, chosen);
    }
  }
  if (team.lane < args.top_k) StoreId(args.expert_idx, first_slot + team.lane, own_first);

  const Sum first_logit = logit_of(own_first);
  const auto slot_logit = [&](int k) {
    return k == team.lane ? first_logit : logit_of(args.expert_idx[first_slot + k]);
  };
  const Shares<Sum> weight_of = args.renormalize
                                    ? Shares<Sum>::Of(team, args.score, args.top_k, slot_logit)
                                    : ScoresOf(team, args, logit_of);
  for (int k = team.lane; k < args.top_k; k += Team::kSize) {
    args.weights.Store(first_slot + k,
                       weight_of(slot_logit(k)) * static_cast<Sum>(args.routed_scale));
  }
}

// Adds each expert's share of the token's scores to `sums`. With kHeld > 0 the logits must be of
// type Sum. Each is then read and scored once.
template <int kHeld = 0, typename Sum, typename Team>
PMD_HOST_DEVICE void AddShares(Team team, const Routing& args, int64_t token, Sum* sums) {
  const TokenLogits<Sum> logit_of(args, token);
  const auto for_own = [&](auto body) { ForOwnExperts<kHeld>(team, args.num_experts, body); };
  if constexpr (kHeld == 0) {
    const auto share_of = Shares<Sum>::Of(team, args.score, args.num_experts, logit_of);
    for_own([&](int, int e) { sums[e] += share_of(logit_of(e)); });
  } else {
    const Sum* logits = static_cast<const Sum*>(args.logits.data) + logit_of.first;
    Sum held[kHeld] = {}, peak = -INFINITY, total = 0;
    for_own([&](int i, int e) { held[i] = logits[e]; });
    for_own([&](int i, int) { peak = Max(peak, held[i]); });
    peak = team.Largest(peak);
    for_own([&](int i, int) {
      const bool is_number = held[i] == held[i];
      held[i] = ScaledScore(args.score, held[i], peak);
      if (is_number) total += held[i];
    });
    total = team.Total(total);
    for_own([&](int i, int e) { sums[e] += held[i] / total; });
  }
}

// Sets `grads` to the gradient of a token's logits through the balancing loss.
template <typename Sum, typename Team>
PMD_HOST_DEVICE void SetLossGrad(Team team, const Routing& args, int64_t token, Sum loss_grad,
                                 Sum* grads) {
  const TokenLogits<Sum> logit_of(args, token);
  const auto share_of = Shares<Sum>::Of(team, args.score, args.num_experts, logit_of);
  const int32_t* counts = args.counts + token / args.SeqLen() * args.num_experts;
  // The shares sum to 1, so an offset to the counts changes nothing but the rounding.
  const Sum even = static_cast<Sum>(args.SeqLen() * args.top_k / args.num_experts);
  Sum mean = 0;
  for (int e = team.lane; e < args.num_experts; e += Team::kSize) {
    grads[e] = share_of(logit_of(e));
    mean += grads[e] * (counts[e] - even);
  }
  mean = team.Total(mean);
  const Sum factor = loss_grad * static_cast<Sum>(args.LossFactor());
  for (int e = team.lane; e < args.num_experts; e += Team::kSize) {
    grads[e] *= factor * LogSlope(args.score, logit_of(e)) * (counts[e] - even - mean);
  }
}

// Adds to `grads` the gradient of a token's logits through its weights.
template <typename Sum, typename Team>
PMD_HOST_DEVICE void AddWeightsGrad(Team team, const Routing& args, int64_t token, Sum* grads) {
  const TokenLogits<Sum> logit_of(args, token);
  const int64_t first_slot = token * args.top_k;
  const auto slot_logit = [&](int k) {
    const int64_t expert = args.expert_idx[first_slot + k];
    return InRange(expert, args.num_experts) ? logit_of(expert) : static_cast<Sum>(NAN);
  };
  const auto slot_grad = [&](int k) { return args.weights.Load<Sum>(first_slot + k); };
  const Shares<Sum> weight_of = args.renormalize
                                    ? Shares<Sum>::Of(team, args.score, args.top_k, slot_logit)
                                    : ScoresOf(team, args, logit_of);
  const Sum scale = static_cast<Sum>(args.routed_scale);

  // Weights that are shares of a sum pass a gradient to every score in that sum.
  Sum mean = 0;
  if (args.renormalize || args.score == Score::kSoftmax) {
    for (int k = team.lane; k < args.top_k; k += Team::kSize) {
      mean += slot_grad(k) * weight_of(slot_logit(k));
    }
    mean = team.Total(mean);
  }
  if (!args.renormalize && args.score == Score::kSoftmax) {
    for (int e = team.lane; e < args.num_experts; e += Team::kSize) {
      grads[e] -= scale * weight_of(logit_of(e)) * mean;
    }
    mean = 0;
  }
  team.Sync();
  for (int k = team.lane; k < args.top_k; k += Team::kSize) {
    const int64_t expert = args.expert_idx[first_slot + k];
    if (!InRange(expert, args.num_experts)) continue;
    const Sum logit = logit_of(expert);
    grads[expert] += scale * weight_of(logit) * LogSlope(args.score, logit) * (slot_grad(k) - mean);
  }
  team.Sync();
}

// `cells` has room for one value for each expert.
template <typename Sum, typename Team>
PMD_HOST_DEVICE void GradOfToken(Team team, const TopKGradArgs& args, int64_t token, Sum* cells) {
  // A masked token may be padding full of NaN.
  const bool is_routed = args.expert_idx[token * args.top_k] >= 0;
  const Sum loss_grad = args.loss ? args.loss.Load<Sum>(0) : Sum{0};
  if (is_routed && loss_grad != 0) {
    SetLossGrad(team, args, token, loss_grad, cells);
  } else {
    for (int e = team.lane; e < args.num_experts; e += Team::kSize) cells[e] = 0;
  }
  if (is_routed) AddWeightsGrad(team, args, token, cells);
  for (int e = team.lane; e < args.num_experts; e += Team::kSize) {
    args.logits_grad.Store(token * args.num_experts + e, cells[e]);
  }
}

}  // namespace pmd::router

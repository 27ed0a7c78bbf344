// Include after the context's ForEach.
#pragma once

#include "kernels/exchange/exchange.h"

namespace pmd {

template <typename Ctx>
void TokenRanks(const Ctx& ctx, const TokenRanksArgs& args) {
  ForEach(ctx, args.num_tokens * args.top_k, [=] PMD_LAMBDA(int64_t slot) {
    const int row = args.row_map[slot], expert = args.ids[slot];
    unsigned copy = 0;
    if (row >= 0 && args.placement.starts) {
      copy = (unsigned(row - args.offsets[expert]) + args.rank) % args.placement.CopiesOf(expert);
    }
    args.slot_homes[slot] = row < 0 ? -1 : args.placement.HomeOf(expert, copy);
  });
  ForEach(ctx, args.num_tokens, [=] PMD_LAMBDA(int64_t token) {
    const int num_ranks = args.placement.num_ranks;
    const int32_t* homes = args.slot_homes + token * args.top_k;
    int32_t* next = args.ranks + token * args.MaxRanks();
    int32_t* const end = next + args.MaxRanks();
    for (int first = 0; first < num_ranks; first += 64) {
      uint64_t named = 0;
      for (int k = 0; k < args.top_k; ++k) {
        const int bit = homes[k] / kMaxExperts - first;
        if (homes[k] >= 0 && InRange(bit, 64)) named |= uint64_t{1} << bit;
      }
      for (int rank = first; rank < Min(first + 64, num_ranks); ++rank, named >>= 1) {
        if (named & 1) *next++ = rank;
        if (args.in_rank) args.in_rank[token * num_ranks + rank] = named & 1;
      }
    }
    while (next < end) *next++ = -1;
  });
}

template <typename Ctx>
void RunsOfHomes(const Ctx& ctx, const RunsArgs& args) {
  ForEach(ctx, args.num_tokens * args.top_k, [=] PMD_LAMBDA(int64_t slot) {
    const char* token = args.homes + slot / args.top_k * args.stride;
    const int home = reinterpret_cast<const int32_t*>(token)[slot % args.top_k];
    const int rank = home / kMaxExperts - args.first_rank;
    args.runs[slot] = home >= 0 && InRange(rank, args.num_runs * args.run) ? rank / args.run : -1;
  });
}

template <typename Ctx>
void FinishHeader(const Ctx& ctx, const HeaderArgs& args) {
  ForEach(ctx, kMaxExperts, [=] PMD_LAMBDA(int64_t i) {
    if (i >= args.num_experts) args.header->slots_per_expert[i] = 0;
    if (i > 0) return;
    for (int f = 0; f < kHeaderFields; ++f) args.header->fields[f] = args.fields[f];
    args.header->num_dropped = *args.num_dropped;
  });
}

template <typename Ctx>
void UnpackSlots(const Ctx& ctx, const UnpackArgs& args) {
  const int64_t num_slots = args.num_tokens * args.top_k;
  const int num_experts = args.placement.num_experts;
  const int64_t num_counts = int64_t{args.placement.num_ranks} * num_experts;
  const int64_t my_first_home = int64_t{args.rank} * kMaxExperts;
  ForEach(ctx, Max(num_slots, num_counts), [=] PMD_LAMBDA(int64_t i) {
    if (i < num_slots && args.num_received && i / args.top_k >= *args.num_received) {
      args.local_ids[i] = -1;
    } else if (i < num_slots) {
      const int64_t at = i / args.top_k * args.wire_stride, k = i % args.top_k;
      const int64_t local = reinterpret_cast<const int*>(args.wire_homes + at)[k] - my_first_home;
      args.local_ids[i] = InRange(local, args.num_local_experts) ? local : -1;
      if (args.wire_weights) args.weights.CopyFrom(i, args.wire_weights + at, k);
    }
    if (i < num_counts) {
      const int64_t source = i / num_experts, expert = i % num_experts;
      const int32_t* counts = args.headers + source * args.header_words + kHeaderCountsAt;
      for (int copy = 0, copies = args.placement.CopiesOf(expert); copy < copies; ++copy) {
        const int64_t local = args.placement.HomeOf(expert, copy) - my_first_home;
        if (!InRange(local, args.num_local_experts)) continue;
        const int count = args.is_void && *args.is_void ? 0 : counts[expert];
        args.recv_counts[source * args.num_local_experts + local] =
            Placement::ShareOf(count, source, copy, copies);
      }
    }
  });
}

}  // namespace pmd

// Which rank each token goes to, for pmd_dispatch_layout and for an exchange.
#pragma once

#include "kernels/exchange/exchange.h"
#include "ops/device.h"

namespace pmd {

// Without `homes`, each rank owns an equal run of the experts. With copies, the table has the
// experts' starts first.
inline Placement PlacementOf(const Device& device, const Tensor& homes, int64_t num_experts,
                             int64_t num_ranks) {
  RequireRange(num_experts, "num_experts", 1, kMaxExperts);
  RequireRange(num_ranks, "num_ranks", 1, kMaxRanks);
  if (homes.defined()) {
    device.RequireHere(homes, "the placement");
    RequireDtype(homes, "the placement", {DataType::INT32});
    if (homes.numel() > 2 * num_experts + 1) {
      const int32_t* starts = DataOf<int32_t>(homes);
      const int experts = num_experts, copies = Min(homes.numel(), kMaxRows) - experts - 1;
      return {starts + experts + 1, experts, static_cast<int>(num_ranks), starts, copies};
    }
    RequireShape(homes, "the placement", "[E]", {num_experts});
  } else {
    PMD_REQUIRE(num_experts % num_ranks == 0, "num_experts is ", num_experts,
                "; expected a multiple of the number of ranks, ", num_ranks);
  }
  return {DataOf<int32_t>(homes), static_cast<int>(num_experts), static_cast<int>(num_ranks)};
}

// Finds each token's ranks, then runs the digest with ranks in place of experts. That counts the
// tokens for each rank, and gives each token its rows in the send buffer.
template <typename Ctx>
void DigestRanks(const Ctx& ctx, TokenRanksArgs args, int32_t* counts, int32_t* send_map = nullptr,
                 int32_t* send_ranks = nullptr) {
  const int64_t num_slots = args.num_tokens * args.MaxRanks();
  args.ranks = ctx.template Scratch<int32_t>(num_slots);
  TokenRanks(ctx, args);
  DigestArgs by_rank{{args.ranks}, static_cast<uint32_t>(num_slots), args.placement.num_ranks};
  by_rank.row_map = send_map ? send_map : ctx.template Scratch<int32_t>(num_slots);
  by_rank.counts = counts;
  by_rank.expert_indices = send_ranks;
  by_rank.max_rows = num_slots;
  Digest(ctx, by_rank);
}

}  // namespace pmd

// What the operators on both sides of an exchange check alike.
#pragma once

#include "kernels/exchange/exchange.h"
#include "ops/device.h"

namespace pmd {

// Without `homes`, each rank owns an equal run of the experts.
inline Placement PlacementOf(const Device& device, const Tensor& homes, int64_t num_experts,
                             int64_t num_ranks) {
  RequireRange(num_experts, "num_experts", 1, kMaxExperts);
  RequireRange(num_ranks, "num_ranks", 1, kMaxRanks);
  if (homes.defined()) {
    device.RequireHere(homes, "the placement");
    RequireDtype(homes, "the placement", {DataType::INT32});
    RequireShape(homes, "the placement", "[E]", {num_experts});
  } else {
    PMD_REQUIRE(num_experts % num_ranks == 0, "num_experts is ", num_experts,
                "; expected a multiple of the number of ranks, ", num_ranks);
  }
  return {DataOf<int32_t>(homes), static_cast<int>(num_experts), static_cast<int>(num_ranks)};
}

}  // namespace pmd

// pmd_dispatch_layout
#include "ops/placement.h"
#include "ops/registration.h"

namespace pmd {
namespace {

Tensors DispatchLayout(const Tensor& expert_idx, int64_t num_experts, int64_t num_ranks) {
  const Device device(expert_idx, "expert_idx");
  const Slots slots = SlotsOf(expert_idx);
  DigestArgs by_expert = DigestOf(slots, num_experts);
  const Placement placement = PlacementOf(device, Tensor(), num_experts, num_ranks);
  const Tensor per_rank = device.Empty({num_ranks}), per_expert = device.Empty({num_experts});
  const Tensor in_rank = device.Empty({slots.num_tokens, num_ranks}, DataType::BOOL);
  by_expert.counts = DataOf<int32_t>(per_expert);
  device.Run([&](auto ctx) {
    by_expert.row_map = ctx.template Scratch<int32_t>(slots.size());
    TokenRanksArgs ranks{slots.ids, by_expert.row_map, slots.num_tokens, slots.top_k, placement};
    ranks.slot_homes = ctx.template Scratch<int32_t>(slots.size());
    ranks.in_rank = DataOf<bool>(in_rank);
    DigestAndRead(ctx, by_expert, slots,
                  [&] { DigestRanks(ctx, ranks, DataOf<int32_t>(per_rank)); });
  });
  return {per_rank, per_expert, in_rank};
}

Shapes LayoutShapes(const Shape& expert_idx, int64_t num_experts, int64_t num_ranks) {
  return {{num_ranks}, {num_experts}, {Dim(expert_idx, 0), num_ranks}};
}

Dtypes LayoutDtypes(DataType) { return {DataType::INT32, DataType::INT32, DataType::BOOL}; }

}  // namespace
}  // namespace pmd

PMD_BUILD_OP(pmd_dispatch_layout)
    .Inputs({"ExpertIdx"})
    .Outputs({"TokensPerRank", "TokensPerExpert", "TokenInRank"})
    .Attrs({"num_experts: int64_t", "num_ranks: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::DispatchLayout))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::LayoutShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::LayoutDtypes));

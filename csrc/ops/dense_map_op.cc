// Between this library's [T, K] row map and the [T, E] map of Paddle's moe_permute.
#include "kernels/slots/slots.h"
#include "ops/registration.h"

namespace pmd {
namespace {

Tensors FirstSlots(const Tensor& expert_idx) {
  const Device device(expert_idx, "expert_idx");
  const Slots slots = SlotsOf(expert_idx);
  const Tensor kept = device.Empty(expert_idx.shape(), DataType::INT64);
  device.Run([&](auto ctx) {
    KeepFirstSlots(ctx, slots.ids, slots.num_tokens, slots.top_k, DataOf<int64_t>(kept));
  });
  return {kept};
}

Shapes FirstSlotsShapes(const Shape& expert_idx) { return {expert_idx}; }
Dtypes FirstSlotsDtypes(DataType) { return {DataType::INT64}; }

Tensors Densify(const Tensor& row_map, const Tensor& indices, int64_t num_experts) {
  const Device device(row_map, "row_map");
  device.RequireHere(indices, "expert_indices");
  const RowMap map = RowMapOf(row_map, indices);
  RequireRange(num_experts, "num_experts", 1, kMaxExperts);
  const Tensor dense = device.Empty({map.num_tokens, num_experts});
  device.Run([&](auto ctx) { DensifyRowMap(ctx, map, num_experts, DataOf<int32_t>(dense)); });
  return {dense};
}

Shapes DensifyShapes(const Shape& row_map, const Shape&, int64_t num_experts) {
  return {{Dim(row_map, 0), num_experts}};
}
Dtypes DensifyDtypes(DataType, DataType) { return {DataType::INT32}; }

// `rows` and `per_row` give only their length.
Tensors Sparsify(const Tensor& dense, const Tensor& expert_idx, const Tensor& rows,
                 const Tensor& per_row, int64_t num_experts) {
  const char* name = "zipped_expertwise_rowmap";
  const Device device(dense, name);
  device.RequireHere(expert_idx, "expert_idx");
  const Slots slots = SlotsOf(expert_idx);
  RequireRange(num_experts, "num_experts", 1, kMaxExperts);
  RequireDtype(dense, name, {DataType::INT32});
  RequireShape(dense, name, "[T, E]", {slots.num_tokens, num_experts});
  const int64_t num_rows = RequireShape(rows, "hidden_states_unzipped", "[N, H]", {kAny, kAny})[0];
  RequireRange(num_rows, "the number of rows", 0, kMaxRows);
  if (!per_row.defined() || per_row.shape() != Shape{num_rows, 1}) {
    RequireShape(per_row, "token_prob_unzipped", "[N]", {num_rows});
  }
  const Tensor by_slot = device.Empty({slots.num_tokens, slots.top_k});
  const Tensor by_expert = device.Empty(by_slot.shape()), indices = device.Empty({num_rows});
  device.Run([&](auto ctx) {
    SparsifyRowMap(ctx,
                   SparsifyArgs{DataOf<int32_t>(dense), slots.ids, slots.num_tokens, slots.top_k,
                                static_cast<int>(num_experts), num_rows, DataOf<int32_t>(by_slot),
                                DataOf<int32_t>(by_expert), DataOf<int32_t>(indices)});
  });
  return {by_slot, by_expert, indices};
}

Shapes SparsifyShapes(const Shape&, const Shape& expert_idx, const Shape& rows, const Shape&) {
  const Shape map{Dim(expert_idx, 0), Dim(expert_idx, 1, 1)};
  return {map, map, {Dim(rows, 0)}};
}
Dtypes SparsifyDtypes(DataType, DataType, DataType, DataType) { return Dtypes(3, DataType::INT32); }

}  // namespace
}  // namespace pmd

PMD_BUILD_OP(pmd_first_slots)
    .Inputs({"ExpertIdx"})
    .Outputs({"Out"})
    .SetKernelFn(PMD_KERNEL(pmd::FirstSlots))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::FirstSlotsShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::FirstSlotsDtypes));

PMD_BUILD_OP(pmd_densify_row_map)
    .Inputs({"RowMap", "ExpertIndices"})
    .Outputs({"Dense"})
    .Attrs({"num_experts: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::Densify))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::DensifyShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::DensifyDtypes));

PMD_BUILD_OP(pmd_sparsify_row_map)
    .Inputs({"Dense", "ExpertIdx", "Rows", "RowWeights"})
    .Outputs({"BySlot", "ByExpert", "ExpertIndices"})
    .Attrs({"num_experts: int64_t"})
    .SetKernelFn(PMD_KERNEL(pmd::Sparsify))
    .SetInferShapeFn(PD_INFER_SHAPE(pmd::SparsifyShapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(pmd::SparsifyDtypes));

// pmd_exchange_pack and pmd_exchange_unpack: the one pass over the rows on each side of the wire.
// They are never traced, so they have no inference functions.
#include "ops/registration.h"
#include "ops/wire.h"

namespace pmd {
namespace {

Tensors Pack(const Tensor& x, const Tensor& scale, const Tensor& slot_homes, const Tensor& weights,
             const Tensor& send_map, int64_t num_rows) {
  const Device device(x, "x");
  device.RequireHere(send_map, "send_map");
  const Wire wire(device, x, scale, slot_homes, weights);
  const RowMap map = RowMapOf(send_map, Tensor(), num_rows);
  const Tensor tokens = device.Empty({num_rows, wire.stride}, DataType::UINT8);
  device.Run([&](auto ctx) { Scatter(ctx, wire.Packing(map, DataOf<char>(tokens))); });
  return {tokens};
}

Tensors Unpack(const Tensor& tokens, const Tensor& x, const Tensor& scale, const Tensor& slot_homes,
               const Tensor& weights, const Tensor& headers, const Tensor& homes,
               int64_t num_experts, int64_t num_ranks, int64_t rank, int64_t num_local_experts,
               int64_t padding_alignment, int64_t num_rows) {
  const Device device(tokens, "wire");
  const Wire wire(device, x, scale, slot_homes, weights);
  RequireDtype(tokens, "wire", {DataType::UINT8});
  const int64_t num_tokens = RequireShape(tokens, "wire", "[R, bytes]", {kAny, wire.stride})[0];
  const Arrival arrival(device, wire, headers,
                        {PlacementOf(device, homes, num_experts, num_ranks), rank,
                         num_local_experts, padding_alignment, num_tokens, num_rows});
  device.Run([&](auto ctx) { arrival.Unpack(ctx, DataOf<char>(tokens)); });
  return arrival.Results();
}

}  // namespace
}  // namespace pmd

PD_BUILD_OP(pmd_exchange_pack)
    .Inputs({"X", paddle::Optional("Scale"), "SlotHomes", paddle::Optional("Weights"), "SendMap"})
    .Outputs({"Wire"})
    .Attrs({"num_rows: int64_t"})
    .SetKernelFn(PMD_FORWARD_KERNEL(pmd::Pack));

PD_BUILD_OP(pmd_exchange_unpack)
    .Inputs({"Wire", "X", paddle::Optional("Scale"), "SlotHomes", paddle::Optional("Weights"),
             "Headers", paddle::Optional("Homes")})
    .Outputs({"Y", "YScale", "SlotWeights", "RowMap", "Counts", "Offsets", "ExpertIndices",
              "RecvCounts"})
    .Attrs({"num_experts: int64_t", "num_ranks: int64_t", "rank: int64_t",
            "num_local_experts: int64_t", "padding_alignment: int64_t", "num_rows: int64_t"})
    .SetKernelFn(PMD_FORWARD_KERNEL(pmd::Unpack));

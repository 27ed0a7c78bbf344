// A rank's own work in an exchange: planning it, and one pass over the rows on each side of the
// all-to-all.
#include <algorithm>

#include "bindings/wire.h"
#include "ops/gather_inputs.h"
#include "ops/registration.h"

namespace pmd {
namespace {

// Makes every check that can refuse this rank's input, since it is the last chance to tell the
// others. Invalid ids go into the header, so the host reads nothing here.
Tensors Plan(const Tensor& x, const Tensor& scale, const Tensor& expert_idx, const Tensor& weights,
             const Tensor& priority, const Tensor& homes, int64_t num_experts, int64_t num_ranks,
             int64_t rank, bool quantizes, int64_t capacity, const std::vector<int>& fields,
             bool host_reads) {
  const Device device(x, "x");
  device.RequireHere(priority, "priority");
  const Slots slots = RequireDispatchInputs(device, x, scale, expert_idx, weights);
  if (quantizes) {
    FloatsOf(x, "x");
    PMD_MODULE(quantize);  // its first use compiles it, which may fail
  }
  DigestArgs by_expert = DigestOf(slots, num_experts);
  const Floats priorities = SetCapacity(by_expert, slots, capacity, priority);

  RequireRange(fields.size(), "the number of header fields", 0, kHeaderFields);
  TokenRanksArgs ranks{slots.ids, nullptr, slots.num_tokens, slots.top_k,
                       PlacementOf(device, homes, num_experts, num_ranks)};
  RequireRange(rank, "rank", 0, num_ranks - 1);
  ranks.rank = rank;

  const Tensor header = device.Empty({HeaderWords(num_ranks)}), num_dropped = device.Empty({1});
  const Tensor slot_homes = device.Empty({slots.num_tokens, slots.top_k});
  const Tensor send_map = device.Empty({slots.num_tokens, ranks.MaxRanks()});
  const Tensor send_ranks = device.Empty({send_map.numel()});
  HeaderArgs finish{
      {}, DataOf<int32_t>(num_dropped), by_expert.num_experts, DataOf<Header>(header)};
  std::copy(fields.begin(), fields.end(), finish.fields);
  by_expert.counts = finish.header->slots_per_expert;
  by_expert.status = &finish.header->status;
  by_expert.num_dropped = DataOf<int32_t>(num_dropped);
  device.Run([&](auto ctx) {
    if (host_reads && IsCapturing(ctx)) {
      throw std::runtime_error(
          "a CUDA graph cannot capture an exchange by collectives; use transport=\"peer\"");
    }
    by_expert.row_map = ctx.template Scratch<int32_t>(slots.size());
    if (priorities || ranks.placement.starts) {
      ranks.offsets = by_expert.offsets = ctx.template Scratch<int32_t>(num_experts + 1);
    }
    Digest(ctx, by_expert);
    if (priorities) ApplyPriority(ctx, by_expert, priorities);
    ranks.row_map = by_expert.row_map;
    ranks.slot_homes = DataOf<int32_t>(slot_homes);
    DigestRanks(ctx, ranks, reinterpret_cast<int32_t*>(finish.header + 1),
                DataOf<int32_t>(send_map), DataOf<int32_t>(send_ranks));
    FinishHeader(ctx, finish);
  });
  return {header, slot_homes, send_map, send_ranks, num_dropped};
}

Tensors Pack(const Tensor& x, const Tensor& scale, const Tensor& slot_homes, const Tensor& weights,
             const Tensor& send_map, int64_t num_rows, bool quantizes) {
  const Device device(x, "x");
  device.RequireHere(send_map, "send_map");
  const Wire wire(device, x, scale, slot_homes, weights, quantizes);
  const RowMap map = RowMapOf(send_map, Tensor(), num_rows);
  const Tensor tokens = device.Empty({num_rows, wire.stride}, DataType::UINT8);
  device.Run([&](auto ctx) { wire.Pack(ctx, wire.Packing(map, DataOf<char>(tokens))); });
  return {tokens};
}

// A level of an exchange in two. It is the end of Plan(), with runs of ranks in place of ranks.
Tensors FanOut(const Tensor& tokens, const Tensor& x, const Tensor& scale, const Tensor& slot_homes,
               const Tensor& weights, int64_t first_rank, int64_t run, int64_t num_runs,
               bool quantizes) {
  const Device device(x, "x");
  const Wire wire(device, x, scale, slot_homes, weights, quantizes);
  const Slots slots = SlotsOf(slot_homes);
  RequireRange(num_runs, "the number of runs", 1, kMaxRanks);
  RequireRange(run, "the length of a run", 1, kMaxRanks / num_runs);
  RequireRange(first_rank, "the first rank", 0, kMaxRanks);
  RunsArgs args{DataOf<char>(slot_homes), RowBytes(slot_homes), slots.num_tokens, slots.top_k};
  args.first_rank = first_rank, args.run = run, args.num_runs = num_runs;
  if (tokens.defined()) {
    device.RequireHere(tokens, "wire");
    args.num_tokens = wire.Count(tokens);
    args.homes = Advanced(DataOf<char>(tokens), wire.homes_at), args.stride = wire.stride;
  }
  const int64_t num_slots = args.num_tokens * args.top_k;
  RequireRange(num_slots, "the number of relayed slots", 0, kMaxRows);
  TokenRanksArgs ranks{
      {}, nullptr, args.num_tokens, args.top_k, {nullptr, args.num_runs, args.num_runs}};
  const Tensor send_map = device.Empty({args.num_tokens, ranks.MaxRanks()});
  const Tensor targets = device.Empty({send_map.numel()}), counts = device.Empty({num_runs});
  device.Run([&](auto ctx) {
    ranks.row_map = args.runs = ctx.template Scratch<int32_t>(num_slots);
    ranks.ids = {args.runs};
    ranks.slot_homes = ctx.template Scratch<int32_t>(num_slots);
    RunsOfHomes(ctx, args);
    DigestRanks(ctx, ranks, DataOf<int32_t>(counts), DataOf<int32_t>(send_map),
                DataOf<int32_t>(targets));
  });
  return {send_map, targets, counts};
}

Tensors Unpack(const Tensor& tokens, const Tensor& x, const Tensor& scale, const Tensor& slot_homes,
               const Tensor& weights, const Tensor& headers, const Tensor& homes,
               int64_t num_experts, int64_t num_ranks, int64_t rank, int64_t num_local_experts,
               int64_t padding_alignment, int64_t num_rows, bool quantizes) {
  const Device device(tokens, "wire");
  const Wire wire(device, x, scale, slot_homes, weights, quantizes);
  const Arrival arrival(device, wire, headers,
                        {PlacementOf(device, homes, num_experts, num_ranks), rank,
                         num_local_experts, padding_alignment, wire.Count(tokens), num_rows});
  device.Run([&](auto ctx) { arrival.Unpack(ctx, DataOf<char>(tokens)); });
  return arrival.Results();
}

// These two only raise what sending or summing the rows would, so that a rank can tell the others
// before any of them starts to move rows.
Tensors CheckSend(const Tensor& x, const Tensor& scale, const Tensor& expert_offsets) {
  const Device device(expert_offsets, "the route");
  device.RequireHere(x, "x");
  device.RequireHere(scale, "scale");
  RequireTokens(x, scale, RequireShape(x, "x", "[T, H]", {kAny, kAny})[0]);
  return {};
}

Tensors CheckSum(const Tensor& y, const Tensor& scale, const Tensor& row_map, const Tensor& indices,
                 const Tensor& weights, const std::string& float8_format) {
  const Device device(y, "y");
  if (y.dtype() == DataType::COMPLEX64 || y.dtype() == DataType::COMPLEX128) {
    if (!weights.defined() && !scale.defined() && float8_format.empty()) {  // pmd_sum_rows
      device.RequireHere(row_map, "the route");
      RequireShape(y, "y", "[N, H]", {RowMapOf(row_map, indices).num_rows, kAny});
      return {};
    }
  }
  GatherOf(device, y, scale, row_map, indices, {}, weights, {}, {}, float8_format);
  return {};
}

const bool registered = [] {
  Procedures()["exchange_plan"] = AsDirectKernel(Plan);
  Procedures()["exchange_pack"] = AsDirectKernel(Pack);
  Procedures()["exchange_fan_out"] = AsDirectKernel(FanOut);
  Procedures()["exchange_unpack"] = AsDirectKernel(Unpack);
  Procedures()["check_send"] = AsDirectKernel(CheckSend);
  Procedures()["check_sum"] = AsDirectKernel(CheckSum);
  return true;
}();

}  // namespace
}  // namespace pmd

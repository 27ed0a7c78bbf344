// The rounds of the peer transport. Each makes its checks and allocates its results before its
// first barrier, so that a refusal never leaves a round half done.
#include "bindings/peer_channels.h"
#include "bindings/wire.h"
#include "kernels/slots/slots.h"
#include "ops/gather_inputs.h"

namespace pmd {
namespace {

enum Kind : uint32_t { kDispatch = 1, kOutward, kOutwardWeighted, kHomeward };

constexpr int64_t kRouteWords = sizeof(PeerRoute) / 4;

// The two barriers of one round.
struct Round {
  const PeerUser& user;
  BarrierArgs args;

  Round(const PeerUser& user, Kind kind, const Tensor& route, int64_t token_bytes = 0,
        DataType dtype = DataType::UNDEFINED)
      : user(user) {
    RequireWorking(*user.channel);
    RequireDtype(route, "route", {DataType::INT32});
    RequireShape(route, "route", "[words]", {kRouteWords});
    RequireFits(token_bytes);
    args.tag = 2 * (kind + 5 * (static_cast<uint32_t>(dtype) + 37 * token_bytes));
    args.route = DataOf<PeerRoute>(route);
    args.opens_route = kind == kDispatch;
  }

  void RequireFits(int64_t token_bytes) const {
    PMD_REQUIRE(token_bytes <= user.channel->token_bytes(), "a token takes ", token_bytes,
                " bytes; expected at most max_token_bytes, ", user.channel->token_bytes());
  }

  // After this, every rank has finished with the inboxes, so they may be written.
  void Begin(const CudaContext& ctx) const { user.channel->Barrier(ctx, args, user.timeout_ns); }
  // After this, every rank has written, so they may be read.
  void Flip(const CudaContext& ctx) const {
    user.channel->Barrier(ctx, {args.tag + 1, args.route, nullptr, nullptr, 0, args.opens_route},
                          user.timeout_ns);
  }
};

// Ranks compare the terms of a dispatch through their headers, which say more than a tag can.
Round DispatchRound(const PeerUser& user, const Tensor& header, const Tensor& headers,
                    const Tensor& route, int64_t num_experts) {
  Round round(user, kDispatch, route);
  RequireDtype(header, "header", {DataType::INT32});
  RequireShape(header, "header", "[words]", {HeaderWords(user.channel->num_ranks())});
  RequireRange(num_experts, "num_experts", 1, kMaxExperts);
  round.args.header = DataOf<Header>(header);
  round.args.headers = DataOf<int32_t>(headers);
  round.args.num_experts = num_experts;
  return round;
}

void RequireFreeBuffer(PeerUser& user) {
  user.results.remove_if([](const auto& result) { return result.expired(); });
  if (user.max_results == kUnset || user.results.size() < user.max_results) return;
  throw std::runtime_error(Text("all ", user.max_results,
                                " of num_buffers are held by earlier results or by autograd; "
                                "release one, or raise num_buffers"));
}

void HoldBuffer(PeerUser& user, const Tensor& rows) {
  if (user.max_results != kUnset) user.results.push_back(WatchMemory(rows));
}

// From the tokens in this rank's inbox to its experts' rows.
RowMap FromInbox(const PeerChannel& channel, RowMap map, const Tensor& offsets) {
  RequireRange(map.num_tokens, "the row map's tokens", channel.inbox_tokens(),
               channel.inbox_tokens());
  RequireDtype(offsets, "expert_offsets", {DataType::INT32});
  map.peer = {channel.num_received(), DataOf<int32_t>(offsets) + offsets.numel() - 1};
  return map;
}

// `send_map` comes as rows of a send buffer, and leaves as rows of the inboxes.
// Returns Arrival's results, then the headers and the route.
Tensors Dispatch(int64_t number, const Tensor& x, const Tensor& scale, const Tensor& slot_homes,
                 const Tensor& weights, const Tensor& header, const Tensor& send_map,
                 const Tensor& send_ranks, const Tensor& homes, int64_t num_experts,
                 int64_t num_local_experts, int64_t padding_alignment, int64_t num_rows,
                 bool quantizes) {
  const auto user = FindUser(number);
  const PeerChannel& channel = *user->channel;
  const Device device(x, "x");
  const Wire wire(device, x, scale, slot_homes, weights, quantizes);
  PMD_REQUIRE(x.shape()[0] <= channel.max_tokens(), "x has ", x.shape()[0],
              " tokens; expected at most max_tokens, ", channel.max_tokens());
  const Tensor headers = device.Empty({channel.num_ranks() * header.numel()});
  const Tensor route = device.Empty({kRouteWords});
  const Round round = DispatchRound(*user, header, headers, route, num_experts);
  round.RequireFits(wire.stride);
  RequireFreeBuffer(*user);
  const Arrival arrival(
      device, wire, headers,
      {PlacementOf(device, homes, num_experts, channel.num_ranks()), channel.rank(),
       num_local_experts, padding_alignment, channel.inbox_tokens(), num_rows});
  const auto packing =
      wire.Packing(channel.ToInboxes(RowMapOf(send_map, Tensor(), 0), true), nullptr);
  RunRound(device, *user, [&](auto ctx) {
    round.Begin(ctx);
    channel.AddressInboxes(ctx, round.args.route, DataOf<int32_t>(send_ranks), send_map.numel(),
                           DataOf<int32_t>(send_map));
    wire.Pack(ctx, packing);
    round.Flip(ctx);
    arrival.Unpack(ctx, channel.inbox(), channel.num_received(), &round.args.route->is_void);
  });
  Tensors results = arrival.Results();
  HoldBuffer(*user, results[0]);
  results.insert(results.end(), {headers, route});
  return results;
}

// This rank's part in a dispatch that it refused.
Tensors Refuse(int64_t number, const Tensor& header, int64_t num_experts) {
  const auto user = FindUser(number);
  const Device device(header, "header");
  const Tensor headers = device.Empty({user->channel->num_ranks() * header.numel()});
  const Tensor route = device.Empty({kRouteWords});
  const Round round = DispatchRound(*user, header, headers, route, num_experts);
  RunRound(device, *user, [&](auto ctx) {
    round.Begin(ctx);
    round.Flip(ctx);
  });
  return {};
}

// Tokens to their experts' rows, along a known route. Returns the rows and their scales.
Tensors Outward(int64_t number, const Tensor& route, const Tensor& send_map, const Tensor& row_map,
                const Tensor& indices, const Tensor& offsets, const Tensor& x, const Tensor& scale,
                bool is_result) {
  const auto user = FindUser(number);
  const PeerChannel& channel = *user->channel;
  const Device device(x, "x");
  const Wire wire(device, x, scale, Tensor(), Tensor());
  const Round round(*user, kOutward, route, wire.stride, x.dtype());
  if (is_result) RequireFreeBuffer(*user);
  const auto packing =
      wire.Packing(channel.ToInboxes(RowMapOf(send_map, Tensor(), 0), true), nullptr);
  const RowMap map = FromInbox(channel, RowMapOf(row_map, indices), offsets);
  const Tensor y = RowsLike(device, x, map.num_rows),
               y_scale = RowsLike(device, scale, map.num_rows);
  RunRound(device, *user, [&](auto ctx) {
    round.Begin(ctx);
    Scatter(ctx, packing);
    round.Flip(ctx);
    Scatter(ctx, wire.Unpacking(map, channel.inbox(), y, y_scale));
  });
  if (is_result) HoldBuffer(*user, y);
  return {y, y_scale};
}

// Outward, as the backward pass of a weighted Homeward. Returns the gradients of rows and weights.
Tensors OutwardWeighted(int64_t number, const Tensor& route, const Tensor& send_map,
                        const Tensor& row_map, const Tensor& indices, const Tensor& offsets,
                        const Tensor& out_grad, const Tensor& y, const Tensor& scale,
                        const Tensor& weights, const std::string& float8_format) {
  const auto user = FindUser(number);
  const PeerChannel& channel = *user->channel;
  const Device device(out_grad, "the result's gradient");
  GatherArgs forward =
      GatherOf(device, y, scale, row_map, indices, {}, weights, {}, {}, float8_format);
  forward.map = FromInbox(channel, forward.map, offsets);
  const RowMap sending = channel.ToInboxes(RowMapOf(send_map, Tensor(), 0), true);
  RequireDtype(out_grad, "the result's gradient", {ResultDtype(y.dtype())});
  RequireShape(out_grad, "the result's gradient", "[T, H]", {sending.num_tokens, forward.hidden});
  const Round round(*user, kOutwardWeighted, route, RowBytes(out_grad), out_grad.dtype());
  const Tensor y_grad = device.Empty(ItemBytes(y) == 1 ? Shape{0} : y.shape(), y.dtype());
  const Tensor weights_grad = device.Empty(weights.shape(), weights.dtype());
  RunRound(device, *user, [&](auto ctx) {
    round.Begin(ctx);
    Scatter(ctx, {sending, Plane::Dense(DataOf(out_grad), nullptr, RowBytes(out_grad))});
    round.Flip(ctx);
    GatherGrad(ctx, {forward, channel.inbox(), DataOf(y_grad), FloatsOf(weights_grad, "weights")});
  });
  return {y_grad, weights_grad};
}

// The transpose of Outward. Each rank sums its rows into its own inbox, and the tokens' ranks read
// those sums in ascending rank.
Tensors Homeward(int64_t number, const Tensor& route, const Tensor& send_map, const Tensor& row_map,
                 const Tensor& indices, const Tensor& offsets, const Tensor& y, const Tensor& scale,
                 const Tensor& weights, const std::string& float8_format) {
  const auto user = FindUser(number);
  const PeerChannel& channel = *user->channel;
  const Device device(y, "y");
  GatherArgs local =
      GatherOf(device, y, scale, row_map, indices, {}, weights, {}, {}, float8_format);
  local.map = FromInbox(channel, local.map, offsets);
  local.map.peer.num_rows = nullptr;  // a gather reads only the rows that it is pointed to
  const RowMap reading = channel.ToInboxes(RowMapOf(send_map, Tensor(), 0), false);
  const Tensor out = device.Empty({reading.num_tokens, local.hidden}, ResultDtype(y.dtype()));
  const Round round(*user, kHomeward, route, RowBytes(out), out.dtype());
  RunRound(device, *user, [&](auto ctx) {
    round.Begin(ctx);
    Gather(ctx, local, channel.inbox());
    round.Flip(ctx);
    Gather(ctx, {reading, {nullptr, FloatsOf(out, "y").type}, local.hidden}, DataOf(out));
  });
  return {out};
}

const bool registered = [] {
  Procedures()["peer_dispatch"] = AsDirectKernel(Dispatch);
  Procedures()["peer_refuse"] = AsDirectKernel(Refuse);
  Procedures()["peer_outward"] = AsDirectKernel(Outward);
  Procedures()["peer_outward_weighted"] = AsDirectKernel(OutwardWeighted);
  Procedures()["peer_homeward"] = AsDirectKernel(Homeward);
  return true;
}();

}  // namespace
}  // namespace pmd

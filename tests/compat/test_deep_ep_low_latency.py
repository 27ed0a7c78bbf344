"""The low-latency calls of the drop-in for DeepEP, against a NumPy model of DeepEP's rules."""

import contextlib

import numpy as np
import pytest
from support import deep_ep_model as model
from support import float8, paddle
from support import reference as ref
from support.arrays import array, assert_bits, assert_rounded, tensor
from support.internals import HAS_FLOAT8, dtype_name, forced_amp
from support.ranks import NCCL, TWO_AND_FOUR, on_one_rank, on_ranks
from support.streams import capture

from paddle_moe_dispatch.compat import deep_ep

MOST = 6


@contextlib.contextmanager
def buffer_of(world):
    buffer = deep_ep.Buffer(world.group, 0, 0, True, low_latency_transport=world.transport)
    yield buffer
    buffer.destroy()


class Case:
    def __init__(self, world, dtype="bfloat16", hidden=8, top_k=3, local=2, lengths=None):
        self.world, self.rank, self.dtype = world, world.rank, dtype
        lengths, self.num_experts = lengths or model.draw_lengths(world, MOST), local * world.size
        self.ids = model.draw_ids(world, lengths, top_k, self.num_experts)
        self.xs = [ref.random_values(world.rng, (one, hidden), dtype) for one in lengths]
        self.weights = [world.rng.random((one, top_k), np.float32) for one in lengths]
        self.model = model.LowLatency(self.ids, self.num_experts, MOST)
        self.ys = ref.random_values(world.rng, (self.num_experts, self.model.length, hidden), dtype)
        for rows, origins in zip(self.ys, self.model.origins):
            rows[len(origins) :] = ref.narrow(np.nan, dtype)

    def own(self):
        """This rank's x, topk_idx, topk_weights and experts' results."""
        arrays = [self.xs[self.rank], self.ids[self.rank], self.weights[self.rank]]
        return [tensor(one) for one in (*arrays, self.ys[self.model.experts(self.rank)])]

    def dispatch(self, buffer, scale=None, use_fp8=False, **options):
        x, ids, *_ = self.own()
        sent = buffer.low_latency_dispatch(
            x, ids, scale, MOST, self.num_experts, use_fp8, **options
        )
        assert_bits(sent[1], self.model.counts(self.rank))
        return sent[0], sent[2]

    def assert_rows(self, rows, arrays=None):
        assert_bits(rows, self.model.rows(arrays or self.xs, self.rank))

    def assert_sums(self, out, ids=None):
        ids, ys = self.ids[self.rank] if ids is None else ids, ref.widen(self.ys, self.dtype)
        exact, magnitude = self.model.combine(ys, ids, self.weights[self.rank], self.rank)
        assert_rounded(out, exact, self.dtype, magnitude, ids.shape[1])

    def combine(self, buffer, handle):
        _, ids, weights, y = self.own()
        out, _, hook = buffer.low_latency_combine(y, ids, weights, handle)
        assert hook is None
        self.assert_sums(out)


def scenario_random_round_trips(world):
    with buffer_of(world) as buffer:
        for dtype in ref.FLOATS:
            sizes = world.rng.integers(1, [40, 6, 4]).tolist()
            cases = [Case(world, dtype, *sizes) for _ in range(3)]
            sent = [case.dispatch(buffer) for case in cases]  # DeepEP could hold only two
            for case, (rows, handle) in reversed(list(zip(cases, sent))):
                case.assert_rows(rows)
                case.combine(buffer, handle)


def scenario_a_rank_with_no_tokens_and_every_row_in_use(world):
    with buffer_of(world) as buffer:
        for lengths in ([0, 3, 6, 1][: world.size], [MOST] * world.size):
            case = Case(world, lengths=lengths)
            case.ids = [np.tile([0, -1, 0], (one, 1)) for one in lengths]
            case.model = model.LowLatency(case.ids, case.num_experts, MOST)
            case.ys = ref.random_values(world.rng, case.ys.shape, case.dtype)
            rows, handle = case.dispatch(buffer)
            case.assert_rows(rows)
            case.combine(buffer, handle)


def scenario_float8_rows(world):
    with buffer_of(world) as buffer:
        for hidden, rounds, packs in [(256, False, False), (200, True, False), (1024, True, True)]:
            for lengths in (None, [0, 3, 6, 1][-world.size :], [0] * world.size):
                case = Case(world, hidden=hidden, lengths=lengths)
                for x in case.xs:
                    x[:1, -1] = ref.narrow(3e4, case.dtype)  # its exponent sets an int32's sign
                options = {"round_scale": rounds, "use_ue8m0": packs}
                (rows, scale), handle = case.dispatch(buffer, use_fp8=True, **options)
                values, scales = zip(*(float8.quantize(x, case.dtype, rounds) for x in case.xs))
                if packs:
                    scales = [(np.log2(one) + 127).astype(np.uint8).view("<i4") for one in scales]
                assert dtype_name(rows.dtype) == ("float8_e4m3fn" if HAS_FLOAT8 else "uint8")
                assert scale.strides[1:] == [1, case.model.length]
                case.assert_rows(rows, values)
                case.assert_rows(scale.contiguous(), scales)
                case.combine(buffer, handle)


def scenario_int8_rows_by_each_experts_scale(world):
    with buffer_of(world) as buffer:
        for lengths in (None, [MOST] * world.size, [0] * world.size):
            case = Case(world, "float32", lengths=lengths)
            scale = np.float32(1 / 127) * np.float32(4) ** (np.arange(case.num_experts) % 4)
            for x in case.xs:
                x[:, :4] = [0.5, -2.5, 0.49999997, 300]  # halves go away from zero
            rows, handle = case.dispatch(buffer, tensor(scale.astype(np.float32)))
            factors = np.float32(127) * scale[case.model.experts(world.rank), None, None]
            products = factors.astype(np.float32) * case.model.rows(case.xs, world.rank)
            exact = np.clip(products, -127, 127).astype(np.float64)
            assert_bits(rows, np.trunc(exact + np.copysign(0.5, exact)).astype(np.int8))
            case.combine(buffer, handle)


def scenario_calls_as_fastdeploy_makes_them(world):
    case, group = Case(world, hidden=128, lengths=[4] * world.size), world.group
    (x, ids, weights, y), sizes = case.own(), (MOST, case.num_experts)
    options = {"async_finish": False, "return_recv_hook": True}
    with buffer_of(world) as buffer:
        buffer.clean_low_latency_buffer(MOST, 128, case.num_experts)
        for arguments in [(None, *sizes), sizes]:  # Paddle's order, and DeepSeek's
            rows, _, handle, _, hook = buffer.low_latency_dispatch(
                x, ids, *arguments, use_fp8=False, **options
            )
            hook()
            case.assert_rows(rows)
            src_info, layout_range, most, num_experts = handle
            assert (most, num_experts) == sizes and buffer.group is group
            handle = (src_info, layout_range, most, None, num_experts)
            out, _, hook = buffer.low_latency_combine(y, ids, weights, handle, **options)
            hook()
            case.assert_sums(out)
        (rows, _), counts, _, handle, _, hook = buffer.low_latency_dispatch_two_stage(
            x, ids, weights, *sizes, use_fp8=True, num_per_channel=128, **options
        )
        hook()
        case.assert_rows(rows, [float8.quantize(one, case.dtype)[0] for one in case.xs])
        assert_bits(counts, case.model.counts(world.rank))
        out, event, _ = buffer.low_latency_combine_two_stage(
            y, ids, weights, handle, async_finish=True, dispatch_use_fp8=True, num_per_channel=128
        )
        event.current_stream_wait()
        case.assert_sums(out)


def scenario_other_slots_out_zero_copy_and_statistics(world):
    case = Case(world, "float32", lengths=[5] * world.size)
    (_, ids, weights, y), stats = case.own(), tensor(np.array([10, 20], np.int32))
    with buffer_of(world) as buffer, forced_amp("O2", "bfloat16"):
        _, handle = case.dispatch(buffer, cumulative_local_expert_recv_stats=stats)
        assert_bits(stats, case.model.counts(world.rank) + np.array([10, 20], np.int32))
        others = case.ids[world.rank][:, [2, 0, 0]]
        others[::2, 1] = -1
        case.assert_sums(buffer.low_latency_combine(y, tensor(others), weights, handle)[0], others)

        buffer.get_next_low_latency_combine_buffer(handle).copy_(y, False)
        whole = tensor(np.ones((8, 8), np.float32))
        out = whole._slice(2, 7)
        assert buffer.low_latency_combine(None, ids, weights, handle, True, out=out)[0] is out
        case.assert_sums(out)
        assert_bits(whole, np.concatenate([[[1] * 8] * 2, array(out), [[1] * 8]], dtype=np.float32))


def scenario_bad_input_on_one_rank_raises_on_all(world):
    case, is_bad = Case(world, lengths=[4] * world.size), world.rank == world.size - 1
    x, ids, weights, y = case.own()
    most, scale = "num_max_dispatch_tokens_per_rank", tensor(np.ones(case.num_experts, np.float32))
    sending = {"x": x, "topk_idx": ids, most: MOST, "num_experts": case.num_experts}
    with buffer_of(world) as buffer:
        for fault in [
            {"x": (x, x)},
            {"topk_idx": tensor(np.full((4, 3), case.num_experts))},
            {most: 3},
            {"num_experts": None},
            {"use_fp8": None},
            {"expertwise_scale": scale},
            {"expertwise_scale": weights, "use_fp8": False},
            {"num_per_channel": -1},
            {"quant_group_size": 32},
            {"use_ue8m0": True},
            {"cumulative_local_expert_recv_stats": scale},
            {"dispatch_wait_recv_cost_stats": scale},
            *[{most: MOST + 1}, {"use_fp8": False}, {"round_scale": True}] * (world.size > 1),
        ]:
            with pytest.raises((TypeError, ValueError), match=rf"\b{next(iter(fault))}\b"):
                buffer.low_latency_dispatch(**sending | (fault if is_bad else {}))
        _, handle = case.dispatch(buffer)
        summing = {"x": y, "topk_idx": ids, "topk_weights": weights, "handle": handle}
        for fault in [
            {"x": x},
            {"topk_idx": tensor(np.full((4, 3), case.num_experts))},
            {"topk_weights": ids},
            {"handle": (None,) * 4},
            {"zero_copy": True},
            {"out": weights},
            {"use_logfmt": True},
        ]:
            with pytest.raises((TypeError, ValueError), match=rf"\b{next(iter(fault))}\b"):
                buffer.low_latency_combine(**summing | (fault if is_bad else {}))
        case.combine(buffer, handle)

        ids = tensor(np.tile([0, -1, -1], (4, 1)))
        handle = buffer.low_latency_dispatch(**sending | {"topk_idx": ids})[2]
        with pytest.raises(ValueError, match="topk_idx is 1 at token 0, slot 0; expected -1 or"):
            others = tensor(np.tile([int(is_bad), -1, -1], (4, 1)))
            buffer.low_latency_combine(y, others, weights, handle)


def scenario_a_cuda_graph_replays_new_tokens(world):
    if world.transport != "peer":
        pytest.skip("needs the peer transport")
    cases = [Case(world, hidden=128, lengths=[4] * world.size) for _ in range(3)]
    x, ids, weights, y = inputs = cases[0].own()

    def step():
        (rows, _), _, handle, _, hook = buffer.low_latency_dispatch(
            x, ids, None, MOST, cases[0].num_experts, return_recv_hook=True
        )
        hook()
        return rows, buffer.low_latency_combine(y, ids, weights, handle)[0]

    with buffer_of(world) as buffer:
        step()
        graph, (rows, out) = capture(step)
        for case in cases:
            for old, new in zip(inputs, case.own()):
                old.copy_(new, True)
            paddle.device.synchronize()
            graph.replay()
            paddle.device.synchronize()
            case.assert_rows(rows, [float8.quantize(one, case.dtype)[0] for one in case.xs])
            case.assert_sums(out)
        graph.reset()


test_on_ranks = on_ranks(__name__, TWO_AND_FOUR, transport="collective")
test_one_rank = on_one_rank(__name__, transport="collective")
test_peer_on_ranks = on_ranks(__name__, NCCL[:1], transport="peer")
test_peer_on_one_rank = on_one_rank(__name__, gpu_only=True, transport="peer")

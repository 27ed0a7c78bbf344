"""The normal calls of the drop-in for DeepEP, against a NumPy model of DeepEP's rules."""

import numpy as np
import pytest
from support import deep_ep_model as model
from support import reference as ref
from support.arrays import assert_bits, tensor
from support.deep_ep_imports import undoing_install
from support.internals import forced_amp
from support.ranks import TWO_AND_FOUR, on_one_rank, on_ranks, subgroups

from paddle_moe_dispatch.compat import deep_ep


def layout_of(buffer, ids, num_experts):
    """`dispatch`'s keywords."""
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, num_experts)
    return {
        "num_tokens_per_rank": per_rank,
        "num_tokens_per_rdma_rank": per_node,
        "num_tokens_per_expert": per_expert,
        "is_token_in_rank": in_rank,
    }


class Case:
    def __init__(self, world, dtype="float32", lengths=None, top_k=3, local=2, hidden=5):
        self.world, self.rank, self.dtype = world, world.rank, dtype
        self.lengths, self.num_experts = lengths or model.draw_lengths(world), local * world.size
        self.ids = model.draw_ids(world, self.lengths, top_k, self.num_experts)
        self.xs, self.weights = self.draw(hidden, dtype), self.draw(top_k, "float32")
        self.model, self.buffer = (
            model.Normal(self.ids, self.num_experts),
            deep_ep.Buffer(world.group),
        )

    def draw(self, width, dtype):
        return [ref.random_bits(self.world.rng, (one, width), dtype) for one in self.lengths]

    def results(self, width, dtype, length=None):
        shapes = [(length or len(one), width) for one in self.model.origins]
        return [ref.random_values(self.world.rng, shape, dtype) for shape in shapes]

    def arguments(self):
        ids = tensor(self.ids[self.rank])
        return layout_of(self.buffer, ids, self.num_experts) | {
            "x": tensor(self.xs[self.rank], self.dtype),
            "topk_idx": ids,
            "topk_weights": tensor(self.weights[self.rank]),
        }

    def dispatch(self, length=None, **options):
        """Check all that comes back, and give the handle."""
        rows, ids, weights, counts, handle, _ = self.buffer.dispatch(**self.arguments() | options)
        assert_bits(rows, self.model.rows(self.xs, self.rank, length))
        for found, expected in zip(
            (ids, weights), self.model.slots(self.weights, self.rank, length)
        ):
            assert_bits(found, expected)
        alignment = options.get("expert_alignment", 1)
        assert counts == ([] if length else self.model.counts(self.rank, alignment))
        assert isinstance(handle, tuple) and all(type(count) is int for count in counts)
        return handle

    def combine(self, handle, dtype, length=None, width=7):
        ys, weights = self.results(width, dtype, length), self.results(2, "float32", length)
        y = tensor(ys[self.rank])
        out, sums, _ = self.buffer.combine(y, handle, tensor(weights[self.rank]))
        assert_bits(out, self.model.combine(ys, self.rank, dtype))
        assert_bits(sums, self.model.combine(weights, self.rank, "float32"))


def scenario_random_round_trips(world):
    for number in range(16):
        dtype = ref.FLOATS[number % 4]
        top_k, local, hidden, alignment = world.rng.integers(1, [6, 4, 40, 5]).tolist()
        case = Case(world, dtype, None, top_k, local, hidden)
        found = case.buffer.get_dispatch_layout(tensor(case.ids[world.rank]), case.num_experts)
        expected = model.layout(case.ids[world.rank], case.num_experts, world.size)
        for one, other in zip([found[0], *found[2:4]], expected):
            assert_bits(one, other)
        assert found[1] is None
        handle = case.dispatch(expert_alignment=alignment)
        case.combine(handle, dtype)
        others = case.draw(3, dtype)
        rows, *rest, _ = case.buffer.dispatch(tensor(others[world.rank]), handle)
        assert_bits(rows, case.model.rows(others, world.rank))
        assert rest == [None] * 4


def scenario_a_rank_that_sends_nothing_and_one_that_receives_nothing(world):
    case = Case(world, "bfloat16", [0, 7, 2, 5][-world.size :] if world.size != 2 else [0, 7])
    case.ids = [np.where(ids >= case.num_experts - 2, -1, ids) for ids in case.ids]
    case.model = model.Normal(case.ids, case.num_experts)
    assert not case.model.origins[-1]
    case.combine(case.dispatch(), "bfloat16")


def scenario_float8_rows_with_their_scales(world):
    for scale_dtype in ["float32", "int32"] * 2:
        case = Case(world, "float8_e4m3fn", hidden=256)
        scales, arguments = case.draw(2, scale_dtype), case.arguments()
        x = (arguments.pop("x"), tensor(scales[world.rank]))
        first = case.buffer.dispatch(x, **arguments)
        for rows, scale in (first[0], case.buffer.dispatch(x, handle=first[4])[0]):
            assert rows.dtype == x[0].dtype
            assert_bits(rows, case.model.rows(case.xs, world.rank))
            assert_bits(scale, case.model.rows(scales, world.rank))


def scenario_the_layout_alone_routes_the_rows(world):
    case = Case(world, lengths=[6] * world.size)
    arguments = case.arguments() | {"topk_weights": None}
    _, ids, weights, *_ = case.buffer.dispatch(**arguments)
    assert_bits(ids, case.model.slots(case.weights, world.rank)[0])
    assert weights is None
    rows, ids, weights, counts, *_ = case.buffer.dispatch(**arguments | {"topk_idx": None})
    assert_bits(rows, case.model.rows(case.xs, world.rank))
    assert (ids, weights, counts) == (None, None, case.model.counts(world.rank))
    everywhere = tensor(np.ones((6, world.size), bool))
    rows = case.buffer.dispatch(**arguments | {"is_token_in_rank": everywhere})[0]
    assert_bits(rows, np.concatenate(case.xs))


def scenario_a_fixed_number_of_rows(world):
    for _ in range(4):
        case, worst = Case(world, "float16"), 9 * world.size
        handle = case.dispatch(worst, num_worst_tokens=worst)
        case.combine(handle, "float16", worst)
        rows = case.buffer.dispatch(tensor(case.xs[world.rank]), handle)[0]
        assert_bits(rows, case.model.rows(case.xs, world.rank, worst))


def scenario_biases_are_added_to_the_sums(world):
    for count in (1, 2, 2):
        case = Case(world)
        ys, handle = case.results(4, "float32"), case.dispatch()
        biases = [np.full((case.lengths[world.rank], 4), one, np.float32) for one in (0.3, 7)]
        bias = tensor(biases[0]) if count == 1 else tuple(map(tensor, biases))
        out, weights, _ = case.buffer.combine(tensor(ys[world.rank]), handle, bias=bias)
        assert_bits(out, sum(biases[:count], case.model.combine(ys, world.rank, "float32")))
        assert weights is None


def scenario_handles_outlive_their_buffer_and_come_back_in_any_order(world):
    cases = [Case(world) for _ in range(3)]
    handles = [case.dispatch() for case in cases]
    for index in (1, 2, 0, 1):
        cases[index].buffer = deep_ep.Buffer(world.group, 2**30)
        cases[index].combine(handles[index], "float32")


def scenario_events_configs_and_hints_change_nothing(world):
    case = Case(world)
    case.buffer.barrier_all()
    options = {"async_finish": True, "allocate_on_comm_stream": True, "unzip_alignment": 0}
    options |= {"config": deep_ep.Config(24, 6, 256), "skip_x_record_stream": True}
    handle = case.dispatch(previous_event=deep_ep.Buffer.capture(), **options)
    ys = case.results(3, "float32")
    deep_ep.get_event_from_calc_stream(0).comm_stream_wait(0)
    out, _, event = case.buffer.internode_combine(tensor(ys[world.rank]), handle, **options)
    with event:
        deep_ep.get_event_from_comm_stream(0).calc_stream_wait(0)
    assert_bits(out, case.model.combine(ys, world.rank, "float32"))


def scenario_strided_inputs_that_need_gradients_under_amp(world):
    case = Case(world, lengths=[5] * world.size, local=600)  # ids that bfloat16 would round
    x = tensor(case.xs[world.rank].T, grad=True).transpose([1, 0])
    ids = tensor(case.ids[world.rank].T.astype(np.int32)).transpose([1, 0])
    with forced_amp("O2", "bfloat16"):
        handle = case.dispatch(x=x, topk_idx=ids)
    rows = case.buffer.dispatch(x, handle)[0]
    assert rows.stop_gradient and case.buffer.combine(rows, handle)[0].stop_gradient
    assert not x.stop_gradient


def scenario_each_nodes_sum_crosses_once(world):
    if world.size < 4:
        pytest.skip("needs two nodes of two ranks")
    with undoing_install():
        deep_ep.install(ranks_per_node=2)
        cases = [Case(world, "bfloat16", top_k=6) for _ in range(4)]
    for case in cases:
        ys, handle = case.results(32, "bfloat16"), case.dispatch()
        by_node = [
            case.model.combine(
                [y * (r // 2 == node) for r, y in enumerate(ys)], world.rank, "bfloat16"
            )
            for node in range(2)
        ]
        expected = ref.narrow(sum(ref.widen(one, "bfloat16") for one in by_node), "bfloat16")
        assert_bits(case.buffer.combine(tensor(ys[world.rank]), handle)[0], expected)


def scenario_subgroups(world):
    for part in subgroups(world) if world.size > 1 else [world]:
        case = Case(part)
        assert (case.buffer.rank, case.buffer.group_size) == (part.rank, part.size)
        assert case.buffer.group is part.group
        handle = case.dispatch()
        case.combine(handle, "float32")
        if part.size < world.size and part.size > 1:
            with pytest.raises(ValueError, match="another group"):
                deep_ep.Buffer(part.group).combine(None, handle._replace(group_id=0))


def scenario_bad_input_on_one_rank_raises_on_all(world):
    case = Case(world, lengths=[4] * world.size)
    buffer, good, is_bad = case.buffer, case.arguments(), world.rank == world.size - 1
    handle = case.dispatch()
    y = tensor(case.results(3, "float32")[world.rank])
    for call, arguments, faults in [
        (
            buffer.dispatch,
            good,
            [
                {"x": None},
                {"x": tensor(np.ones((4, 2, 2), np.float32))},
                {"is_token_in_rank": None},
                {"is_token_in_rank": tensor(np.ones((4, world.size + 1), bool))},
                {"num_tokens_per_expert": good["topk_idx"]},
                {"topk_idx": good["topk_weights"]},
                {"topk_idx": None},
                {"topk_weights": tensor(np.ones((4, 3)))},
                {"handle": handle},
                {"expert_alignment": 0},
                {"num_worst_tokens": -1},
                {"config": 512},
                {"previous_event": "event"},
                {"unzip_alignment": 128},
                {"no_such_keyword": None},
            ],
        ),
        (
            buffer.dispatch,
            {"x": good["x"], "handle": handle},
            [{"x": good["x"][:3]}, {"handle": ()}],
        ),
        (
            buffer.combine,
            {"x": y, "handle": handle},
            [
                {"x": tensor(np.ones((99, 3), np.float32))},
                {"handle": None},
                {"topk_weights": tensor(np.ones((99, 3), np.float32))},
                {"bias": tensor(np.ones((4, 2), np.float32))},
                {"zip_done": good["topk_idx"]},
            ],
        ),
    ]:
        for fault in faults:
            with pytest.raises((TypeError, ValueError), match=rf"\b{next(iter(fault))}\b"):
                call(**arguments | (fault if is_bad else {}))
    with pytest.raises(ValueError, match="topk_idx is 99 at token 0"):
        ids = tensor(np.full((4, 3), 99 if is_bad else 0))
        buffer.dispatch(**good | layout_of(buffer, ids, case.num_experts))
    with pytest.raises(ValueError, match="num_worst_tokens is 3, but rank 0 receives"):
        ids = tensor(np.zeros((4, 3), np.int64))
        buffer.dispatch(**good | layout_of(buffer, ids, case.num_experts), num_worst_tokens=3)
    case.combine(handle, "float32")


def scenario_ranks_that_disagree_all_raise(world):
    if world.size == 1:
        pytest.skip("needs ranks")
    case = Case(world, lengths=[4] * world.size)
    good, handles = case.arguments(), [case.dispatch(), case.dispatch()]
    for fault, cause in [
        ({"x": good["x"][:, :2]}, "hidden size of x"),
        ({"topk_weights": None}, "topk_weights"),
        ({"topk_idx": good["topk_idx"][:, :2], "topk_weights": good["x"][:, :2]}, "topk_idx"),
        (layout_of(case.buffer, good["topk_idx"], 2 * case.num_experts), "num_experts"),
    ]:
        with pytest.raises(ValueError, match=f"ranks disagree on .*{cause}"):
            case.buffer.dispatch(**good | (fault if world.rank else {}))
    y = tensor(case.results(3, "float32")[world.rank])
    for _ in range(5):  # past a Dispatcher's first calls
        case.combine(handles[0], "float32")
    with pytest.raises(ValueError, match=r"ranks disagree on .*topk_weights"):
        case.buffer.combine(y, handles[0], y if world.rank else None)
    with pytest.raises(ValueError, match=r"ranks disagree on .*handle"):
        case.buffer.combine(y, handles[world.rank % 2])
    with pytest.raises(ValueError, match="num_experts is 5; expected a multiple"):
        case.buffer.get_dispatch_layout(good["topk_idx"], 5)
    case.combine(case.dispatch(), "float32")


test_on_ranks = on_ranks(__name__, TWO_AND_FOUR)
test_one_rank = on_one_rank(__name__)


@pytest.mark.parametrize("num_ranks", [8, 12, 16, 24])
def test_tokens_for_each_node_of_eight_ranks(place, rng, num_ranks):
    buffer, ids = deep_ep.Buffer(None), ref.random_ids(rng, 20, 4, 48)
    buffer._calls.size = num_ranks  # the layout is local, so no rank need run
    per_rank, per_node, *_ = buffer.get_dispatch_layout(tensor(ids), 48)
    assert_bits(per_rank, model.layout(ids, 48, num_ranks)[0])
    if num_ranks < 16:
        assert per_node is None
    else:
        assert_bits(per_node, model.layout(ids, 48, num_ranks // 8)[0])

"""A call that fails on one rank, or differs between ranks, raises on all, and the group goes on."""

import numpy as np
import pytest
from support import paddle
from support.arrays import assert_bits, tensor
from support.dispatch_case import Case
from support.internals import counting_collectives
from support.ranks import NCCL, on_ranks

import paddle_moe_dispatch as pmd


def make(world, **options):
    """A case, and its dispatch. With `world.peer`, the checks must be asked for."""
    if world.peer:
        world.options = {"transport": "peer", "max_tokens": 24, "max_token_bytes": 1024}
        options |= world.options | {"always_check": True}
    case = Case(world, dispatcher=pmd.Dispatcher(3 * world.size, **options))
    return case, case.dispatch(frozen={"x", "weights"})[0]


def ones(num_rows, width, dtype="float32"):
    one = np.uint16(0x3F80) if dtype == "bfloat16" else np.dtype(dtype).type(1)
    return tensor(np.full((num_rows, width), one))


def scenario_combine_with_other_rows_on_one_rank(world):
    case, sent = make(world)
    num_rows, last = sent.tokens.shape[0], world.size - 1
    for message, odd in [
        (f"the dtype of y: rank {last} has bfloat16", ones(num_rows, 4, "bfloat16")),
        (f"the hidden size of y: rank {last} has 6", ones(num_rows, 6, "float16")),
        (rf"^rank {last}: .*y has shape", ones(num_rows + 1, 4, "float16")),
        (rf"^rank {last}: .*y has dtype int32", ones(num_rows, 4, "int32")),
        (rf"^rank {last}: y is of type NoneType", None),
    ]:
        y = odd if world.rank == last else ones(num_rows, 4, "float16")
        with pytest.raises((ValueError, TypeError), match=message):
            case.dispatcher.combine(y, sent.handle)
    case.round_trip()


def scenario_other_rows_along_a_handle_on_one_rank(world):
    case, sent = make(world)
    num_tokens, last = len(case.ids[world.rank]), world.size - 1
    usual = ones(num_tokens, 4, "uint8")
    for message, odd in [
        (f"the dtype of x: rank {last} has float16", ones(num_tokens, 4, "float16")),
        (f"the hidden size of x: rank {last} has 6", ones(num_tokens, 6, "uint8")),
        (f"the dtype of the scales: rank {last}", (usual, ones(num_tokens, 1))),
        (rf"^rank {last}: .*scale has shape", (usual, ones(num_tokens + 1, 1))),
        (rf"^rank {last}: x has leading shape", ones(num_tokens + 1, 4, "uint8")),
    ]:
        with pytest.raises(ValueError, match=message):
            case.dispatcher.dispatch(odd if world.rank == last else usual, handle=sent.handle)
    case.round_trip()


def scenario_different_calls_handles_and_names(world):
    case, sent = make(world)
    dispatcher, is_last = case.dispatcher, world.rank == world.size - 1
    x, ids = tensor(case.xs[world.rank]), tensor(case.ids[world.rank])
    with pytest.raises(ValueError, match=r"disagree on the call: .*dispatch\(handle=\).*combine"):
        if is_last:
            dispatcher.dispatch(x, handle=sent.handle)
        else:
            dispatcher.combine(sent.tokens, sent.handle)
    if not world.peer:  # its barriers find these two, and stop the channel
        with pytest.raises(ValueError, match=r"disagree on the call: .*dispatch .*combine"):
            dispatcher.dispatch(x, ids) if is_last else dispatcher.combine(sent.tokens, sent.handle)
        other = dispatcher.dispatch(x, tensor(np.zeros_like(case.ids[world.rank])))
        used = other if is_last else sent
        with pytest.raises(ValueError, match="disagree on the checksum of the handle's route"):
            dispatcher.combine(used.tokens, used.handle)
    for name in ("second", "first"):  # so that every rank knows both texts
        dispatcher.name = name
        dispatcher.dispatch(x, ids).check()
    dispatcher.name = "second" if is_last else "first"
    with pytest.raises(
        ValueError, match=f"rank {world.size - 1} has 'second' and rank 0 has 'first'"
    ):
        dispatcher.dispatch(x, ids).check()
    dispatcher.name = "first"
    case.round_trip()


def scenario_an_error_under_a_guard(world):
    case, sent = make(world)
    x, ids = tensor(case.xs[world.rank]), tensor(case.ids[world.rank])
    kind, message = RuntimeError, "^rank 0: ZeroDivisionError: division by zero"
    if world.rank == 0:
        kind, message = ZeroDivisionError, "^division by zero"
    with pytest.raises(kind, match=message):
        with case.dispatcher.guard(sent.handle):
            1 / world.rank
        case.dispatcher.combine(sent.tokens, sent.handle)
    with pytest.raises(kind, match=message):
        with case.dispatcher.guard():
            1 / world.rank
        sent = case.dispatcher.dispatch(x, ids)
        case.dispatcher.combine(sent.tokens, sent.handle)
    case.round_trip()


def scenario_two_routes_of_equal_counts(world):
    if world.peer:
        pytest.skip("its barriers find this, and stop the channel")
    dispatcher, x = pmd.Dispatcher(world.size), ones(2, 1)
    both = [dispatcher.dispatch(x, tensor(np.array(ids))) for ids in ([0, 1], [1, 0])]
    used = both[world.rank == 0]
    with pytest.raises(ValueError, match="disagree on the checksum of the handle's route"):
        dispatcher.combine(used.tokens, used.handle)


def scenario_a_rank_that_misses_the_backward_pass(world):
    if world.peer:
        pytest.skip("its barriers find this, and stop the channel")
    case, _ = make(world, always_check=True)
    dispatcher, ids = case.dispatcher, tensor(np.arange(3 * world.size))

    def fail(_):
        raise MemoryError("no room")

    for fault in ("raises", "no_grad", "skips"):
        here = fault if world.rank == 1 else None
        x = tensor(np.ones((3 * world.size, 2), np.float32), grad=True)
        sent = dispatcher.dispatch(x, ids)
        y = sent.tokens * 2
        if here == "raises":
            y.register_hook(fail)
        with paddle.set_grad_enabled(here != "no_grad"):
            out = dispatcher.combine(y, sent.handle)
        if here in (None, "raises"):
            message = "no room" if here else "rank 1 is not in this backward pass"
            with pytest.raises(Exception, match=message):
                out.sum().backward()
        case.round_trip()


def scenario_which_calls_are_checked(world):
    on_cpu = paddle.get_device() == "cpu"
    for always_check, expected in [(False, 12 if on_cpu else 8), (True, 12)][world.peer :]:
        case, sent = make(world, always_check=always_check)
        with counting_collectives() as calls:
            outs = [case.dispatcher.combine(sent.tokens, sent.handle) for _ in range(12)]
        assert calls.count("all_gather") == calls.count("read") == expected
        assert_bits(outs[-1], outs[0].numpy())


def scenario_ranks_that_differ_in_always_check(world):
    """They would make different collectives. Gloo checks every call anyway."""
    if world.peer:
        pytest.skip("only a rank that checks reads the peer transport's headers")
    case = Case(world, dispatcher=pmd.Dispatcher(3 * world.size, always_check=world.rank == 1))
    if paddle.get_device() == "cpu":
        return case.round_trip()
    with pytest.raises(ValueError, match=r"ranks disagree.*always_check"):
        case.dispatch()


test_on_ranks = on_ranks(__name__, peer=False)
test_on_ranks_with_the_peer_transport = on_ranks(__name__, NCCL, peer=True)

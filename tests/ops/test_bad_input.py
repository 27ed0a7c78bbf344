"""Each refusal names the argument, what came and what was expected, and the next call works."""

import numpy as np
import pytest
from support.arrays import assert_bits, tensor
from support.internals import HAS_FLOAT8

import paddle_moe_dispatch as pmd

IDS = np.array([[0, 1], [3, -1], [1, 1]])


def ones(*shape, dtype="float32", grad=False):
    return tensor(np.ones(shape, dtype), grad=grad)


def ids():
    return tensor(IDS)


def route():
    return pmd.routemap_digest(ids(), 4)


def digest(**options):
    return pmd.routemap_digest(ids(), 4, **options)


def a2a(x=None, expert_idx=None, num_experts=4, group=None):
    x = ones(3, 8) if x is None else x
    return pmd.moe_a2a_dispatch(x, ids() if expert_idx is None else expert_idx, num_experts, group)


def bytes_and_scale(rows, scale):
    return ones(rows, 8, dtype="uint8"), scale


def choose(capacity=1, seq_lens=None):
    return pmd.expert_choice_route(ones(2, 3, 4), capacity, seq_lens)


TYPE_ERRORS = {
    "x is of type ndarray; expected a paddle.Tensor": lambda: a2a(x=np.ones((3, 8))),
    "x has 3 items": lambda: a2a(x=(ones(3, 8),) * 3),
    "expert_idx is of type list": lambda: a2a(expert_idx=[0, 1, 2]),
    "num_experts is of type float; expected an int": lambda: a2a(num_experts=4.0),
    "num_experts is of type bool": lambda: a2a(num_experts=True),
    "group is of type list": lambda: a2a(group=[0]),
    "route is of type Tensor": lambda: pmd.permute(ones(3, 8), route().row_map),
    "weights is of type float": lambda: pmd.unpermute(ones(5, 8), route(), 1.0),
    "capacity is of type str": lambda: digest(capacity="3"),
}
VALUE_ERRORS = {
    "x has shape [3]; expected [T, H]": lambda: a2a(x=ones(3)),
    "x has shape [4, 8]; expected [T, H] = [3, any]": lambda: a2a(x=ones(4, 8)),
    "expected H of at least 1": lambda: a2a(x=ones(3, 0)),
    "expert_idx has dtype float32; expected int32 or int64": lambda: a2a(expert_idx=ones(3, 2)),
    "expert_idx has shape [3, 1, 1]": lambda: a2a(expert_idx=ones(3, 1, 1, dtype="int32")),
    "0 slots per token; expected 1 to 4096": lambda: a2a(expert_idx=ones(3, 0, dtype="int32")),
    "4097 slots per token": lambda: a2a(expert_idx=ones(3, 4097, dtype="int32")),
    "expert_idx is 3 at token 1, slot 0; expected -1 or an expert from 0 to 2": lambda: a2a(
        num_experts=3
    ),
    "expert_idx is 4 at token 2, slot 0": lambda: a2a(expert_idx=tensor(np.array([0, 1, 4]))),
    "num_experts is 0; expected 1 to 4096": lambda: a2a(num_experts=0),
    "num_experts is 4097": lambda: a2a(num_experts=4097),
    "expected float8 beside a scale": lambda: a2a(x=(ones(3, 8), ones(3, 1))),
    "scale has shape [2, 1]": lambda: a2a(x=bytes_and_scale(3, ones(2, 1))),
    "scale has dtype float64": lambda: a2a(x=bytes_and_scale(3, ones(3, 1, dtype="float64"))),
    "scales carry no gradient": lambda: a2a(x=bytes_and_scale(3, ones(3, 1, grad=True))),
    "padding_alignment is 0; expected at least 1": lambda: digest(padding_alignment=0),
    "padding_alignment makes 2^31 rows": lambda: digest(padding_alignment=2**30),
    "capacity is -1": lambda: digest(capacity=-1),
    "priority needs a capacity": lambda: digest(priority=ones(3, 2)),
    "pad_to_capacity needs a capacity": lambda: digest(pad_to_capacity=True),
    "2^31 rows or more for 4 experts": lambda: digest(capacity=2**70, pad_to_capacity=True),
    "priority has shape [3]": lambda: digest(capacity=1, priority=ones(3)),
    "priority has dtype int64": lambda: digest(capacity=1, priority=ids()),
    "max_rows is 2147483648": lambda: digest(max_rows=2**31),
    "expected a multiple of the number of ranks, 3": lambda: pmd.dispatch_layout(ids(), 4, 3),
    "expert_idx is 3 at token 1, slot 0": lambda: pmd.dispatch_layout(ids(), 2, 2),
    "x has shape [5, 8]": lambda: pmd.permute(ones(5, 8), route()),
    "weights has shape [2, 3]": lambda: pmd.permute_weights(ones(2, 3), route()),
    "weights has dtype int64": lambda: pmd.permute_weights(ids(), route()),
    "y has shape [3, 8]; expected [N, H] = [5, any]": lambda: pmd.unpermute(ones(3, 8), route()),
    "y has dtype int32": lambda: pmd.unpermute(ones(5, 8, dtype="int32"), route()),
    "weights has dtype float64; expected float32": lambda: pmd.unpermute(
        ones(5, 8), route(), ones(3, 2, dtype="float64")
    ),
    "bias has shape [3, 8]; expected [E, H] = [4, 8]": lambda: pmd.unpermute(
        ones(5, 8), route(), bias=ones(3, 8)
    ),
    "residual has shape [3, 7]": lambda: pmd.unpermute(ones(5, 8), route(), residual=ones(3, 7)),
    "scale has shape [5, 2]; expected [N, ceil(H / 128)]": lambda: pmd.unpermute(
        bytes_and_scale(5, ones(5, 2)), route(), float8_format="e4m3"
    ),
    "float8_format is 'e3m4'": lambda: pmd.unpermute(ones(5, 8), route(), float8_format="e3m4"),
    "logits has shape [6, 4]; expected [B, S, E]": lambda: pmd.expert_choice_route(ones(6, 4), 1),
    "capacity is -2": lambda: choose(capacity=-2),
    "seq_lens[1] is 4; expected 0 to 3": lambda: choose(seq_lens=tensor(np.array([3, 4]))),
    "seq_lens has shape [1]": lambda: choose(seq_lens=[3]),
}


@pytest.mark.parametrize("message", [*TYPE_ERRORS, *VALUE_ERRORS])
def test_refusal(place, message):
    with pytest.raises(TypeError if message in TYPE_ERRORS else ValueError) as caught:
        {**TYPE_ERRORS, **VALUE_ERRORS}[message]()
    assert message in str(caught.value)
    assert_bits(a2a()[1], np.array([[1, 3, 0, 1]], np.int32))


@pytest.mark.skipif(not HAS_FLOAT8, reason="this Paddle has no float8")
def test_float8_rows_refuse_a_gradient(place):
    x = tensor(np.ones((3, 8), np.uint8), "float8_e4m3fn")
    x.stop_gradient = False
    with pytest.raises(ValueError, match="float8_e4m3fn rows carry no gradient"):
        pmd.permute(x, route())


def test_places_must_agree(gpu):
    with pytest.raises(ValueError, match=r"expert_idx is on Place\(cpu\); expected Place\(gpu:0\)"):
        a2a(expert_idx=ids().cpu())
    with pytest.raises(ValueError, match=r"the route is on Place\(gpu:0\); expected Place\(cpu\)"):
        pmd.permute(ones(3, 8).cpu(), route())

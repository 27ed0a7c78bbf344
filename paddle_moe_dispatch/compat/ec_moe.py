"""`fused_ec_moe` of Paddle 2.6's `paddle.incubate.nn.functional`, which Paddle 3 dropped."""

from __future__ import annotations

from .. import _arguments as check
from .._paddle import paddle
from .._paddle.tracing import untraced
from ..ops.expert_choice import expert_choice_route
from ..ops.experts import expert_mlp
from ..ops.permutation import permute, permute_weights, unpermute
from ..ops.route import routemap_digest
from ..ops.shapes import flatten, reshape, shape_of

_TOKENS_PER_CHOICE = 16  # an expert takes one token for each 16 of a sequence


@untraced
def fused_ec_moe(
    x: paddle.Tensor,
    gate: paddle.Tensor,
    bmm0_weight: paddle.Tensor,
    bmm0_bias: paddle.Tensor,
    bmm1_weight: paddle.Tensor,
    bmm1_bias: paddle.Tensor,
    act_type: str,
) -> paddle.Tensor:
    """An expert-choice layer, with its residual.

    In each sequence, each expert takes the `S // 16` tokens of highest `softmax(gate)`. It adds
    `act(x @ bmm0_weight + bmm0_bias) @ bmm1_weight + bmm1_bias`, times that score, to each of them.

    Args:
        x: `[B, S, H]`.
        gate: the logits, `[B, S, E]`.
        bmm0_weight: `[E, H, I]`.
        bmm0_bias: `[E, 1, I]`.
        bmm1_weight: `[E, I, H]`.
        bmm1_bias: `[E, 1, H]`.
        act_type: `"gelu"` or `"relu"`.

    Returns:
        `[B, S, H]`. Differentiable in every tensor. It is `x` itself if S is below 16.

    Examples:
        >>> import paddle, paddle_moe_dispatch as pmd
        >>> x, gate = paddle.ones([1, 16, 1]), paddle.zeros([1, 16, 2])
        >>> weight, bias = paddle.full([2, 1, 1], 3.0), paddle.zeros([2, 1, 1])
        >>> out = pmd.compat.fused_ec_moe(x, gate, weight, bias, weight, bias, "relu")
        >>> out.tolist()[0][:3]
        [[10.0], [1.0], [1.0]]
    """
    activation = check.one_of(act_type, "act_type", "gelu", "relu")
    sizes = _sizes_of(
        x=(x, "BSH"),
        gate=(gate, "BSE"),
        bmm0_weight=(bmm0_weight, "EHI"),
        bmm0_bias=(bmm0_bias, "E1I"),
        bmm1_weight=(bmm1_weight, "EIH"),
        bmm1_bias=(bmm1_bias, "E1H"),
    )
    if "S" not in sizes:
        raise ValueError("x has an unknown sequence length while tracing; expected a fixed one")
    capacity, num_experts = sizes["S"] // _TOKENS_PER_CHOICE, sizes["E"]
    if capacity == 0 or sizes.get("B") == 0:
        return x
    expert_idx, weights = expert_choice_route(gate, capacity)
    # Most of the E slots of a token are empty, so the experts get only the rows that they chose.
    num_rows = sizes["B"] * num_experts * capacity if "B" in sizes else None
    route, tokens = routemap_digest(expert_idx, num_experts, max_rows=num_rows), flatten(x, 2)
    rows = expert_mlp(
        permute(tokens, route),
        reshape(route.expert_indices, [-1, 1]),
        reshape(permute_weights(weights, route), [-1, 1]),
        bmm0_weight,
        bmm1_weight,
        activation=activation,
        gate_up_bias=flatten(bmm0_bias, 2),
        down_bias=flatten(bmm1_bias, 2),
    )
    return reshape(unpermute(rows, route, residual=tokens), shape_of(x))


def _sizes_of(**arguments: tuple[paddle.Tensor, str]) -> dict[str, int]:
    """The size that each letter stands for, where it is known. Raises if two axes disagree."""
    sizes = {"1": 1}
    for name, (tensor, letters) in arguments.items():
        shape = list(check.tensor(tensor, name).shape)
        expected = ", ".join(str(sizes.get(letter, letter)) for letter in letters)
        if len(shape) != 3 or any(
            size >= 0 and sizes.setdefault(letter, size) != size
            for letter, size in zip(letters, shape)
        ):
            raise ValueError(f"{name} has shape {shape}; expected [{expected}]")
    return sizes

"""PaddleFormers' token dispatcher, without DeepEP."""

from __future__ import annotations

import math
from typing import Any

from .. import _arguments as check
from .._native.tensors import empty
from .._paddle import Group, paddle
from ..dispatch.dispatcher import Dispatcher
from ..ops.shapes import reshape, zeros_after


class MoEFlexTokenDispatcher:
    """A drop-in for the class in `paddleformers.transformers.token_dispatcher` 1.2.0.

    It also runs on the CPU, on one rank, and in any float dtype.

    Args:
        num_local_experts: the experts on each rank.
        moe_router_topk: K.
        num_moe_experts: E.
        ep_group: the ranks. None is the default group, or a single rank if none was started.

    Examples:
        >>> import paddle
        >>> from paddle_moe_dispatch.compat import MoEFlexTokenDispatcher
        >>> dispatcher = MoEFlexTokenDispatcher(2, 1, 2, None)
        >>> x, probs = paddle.to_tensor([[1.0], [2.0]]), paddle.to_tensor([[0.0, 0.5], [1.0, 0.0]])
        >>> rows, tokens_per_expert = dispatcher.token_permutation(x, probs, probs > 0)
        >>> rows.tolist(), tokens_per_expert
        ([[2.0], [1.0]], [1, 1])
        >>> dispatcher.token_unpermutation(rows)[0].tolist()
        [[0.5], [2.0]]
    """

    def __init__(
        self,
        num_local_experts: int,
        moe_router_topk: int,
        num_moe_experts: int,
        ep_group: Group | None,
    ) -> None:
        self._dispatcher = Dispatcher(num_moe_experts, ep_group)
        self._top_k = check.integer(moe_router_topk, "moe_router_topk", 1, num_moe_experts)
        self.ep_group, self.ep_size = ep_group, self._dispatcher.num_ranks
        self.num_local_experts = check.integer(num_local_experts, "num_local_experts", 1)
        if num_local_experts * self.ep_size != num_moe_experts:
            raise ValueError(
                f"num_local_experts is {num_local_experts}; expected {num_moe_experts} experts"
                f" over {self.ep_size} ranks"
            )
        self._handle: Any = None

    def token_permutation(
        self, hidden_states: paddle.Tensor, probs: paddle.Tensor, routing_map: paddle.Tensor
    ) -> tuple[paddle.Tensor, list[int]]:
        """Send each token to the experts of its K highest `probs`.

        Args:
            hidden_states: `[..., H]`.
            probs: floats, E for each token.
            routing_map: not read. The original takes only its length.

        Returns:
            This rank's rows `[N, H]` by expert, and how many each local expert has.
        """
        with self._dispatcher.guard():
            self.hidden_shape = list(check.tensor(hidden_states, "hidden_states").shape)
            *leading, width = self.hidden_shape
            shape = [math.prod(leading), self._dispatcher.num_experts]
            if math.prod(check.tensor(probs, "probs").shape) != math.prod(shape):
                raise ValueError(f"probs has shape {list(probs.shape)}; expected [T, E] = {shape}")
            if shape[0]:
                rows = reshape(hidden_states, [-1, width])
                weights, expert_idx = paddle.topk(probs.reshape(shape), self._top_k)
            else:  # Paddle's kernels fail on no rows
                rows = zeros_after(hidden_states, [0, width])
                weights = zeros_after(probs, [0, self._top_k])
                expert_idx = empty([0, self._top_k], paddle.int64, probs.place)
        sent = self._dispatcher.dispatch(rows, expert_idx.detach(), weights)
        self._handle = sent.handle
        return sent.tokens, sent.tokens_per_expert_list

    def token_unpermutation(
        self, hidden_states: paddle.Tensor, bias: paddle.Tensor | None = None
    ) -> tuple[paddle.Tensor, None]:
        """Sum the experts' rows for each token, weighted by its `probs`.

        Args:
            hidden_states: `[N, H]`, row for row as `token_permutation` gave them.
            bias: must be None, as in the original.

        Returns:
            The sums, in the shape of the tokens that were sent, and None.
        """
        if bias is not None:
            raise ValueError("bias is given; expected None, as MoEFlexTokenDispatcher adds none")
        if self._handle is None:
            raise RuntimeError("token_unpermutation needs a token_permutation before it")
        out = self._dispatcher.combine(hidden_states, self._handle)
        self._handle = None
        shape = self.hidden_shape
        return (zeros_after(out, shape) if 0 in shape else reshape(out, shape)), None

"""`Buffer`, which holds DeepEP's calls."""

from __future__ import annotations

from ... import _arguments as check
from ..._paddle import Group
from .calls import Calls
from .config import Config
from .events import EventHandle, EventOverlap, Runtime
from .low_latency import TRANSPORTS, LowLatencyCalls
from .normal import NormalCalls


class Buffer(NormalCalls, LowLatencyCalls):
    """DeepEP's calls over a group. Every rank makes the same ones in the same order.

    Calls run on the current stream and record no gradient. Bad input on one rank raises on all of
    them, and the group stays usable. Making a Buffer reserves no memory: DeepEP's
    sizes and its options for the network are accepted, and change nothing.

    Args:
        group: the ranks. None is the default group, or a single rank if none was started.
        low_latency_transport: `"collective"`, or `"peer"` for the GPUs of one host, with which a
            CUDA graph can capture the low-latency calls. By default, what `install` was given.
        ranks_per_node: as for `Dispatcher`, in the normal calls. It has the same kind of default.

    Attributes:
        rank: this rank, in the group.
        group_size: W.
        group, num_nvl_bytes, num_rdma_bytes, low_latency_mode, explicitly_destroy: as given.
        runtime: has `get_comm_stream()`.

    Examples:
        >>> import paddle
        >>> from paddle_moe_dispatch.compat import deep_ep
        >>> buffer = deep_ep.Buffer(None)
        >>> x, ids = paddle.to_tensor([[1.0], [2.0]]), paddle.to_tensor([[-1, -1], [1, 0]])
        >>> _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, num_experts=2)
        >>> rows, local_ids, _, counts, handle, _ = buffer.dispatch(
        ...     x, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert, topk_idx=ids
        ... )
        >>> rows.tolist(), local_ids.tolist(), counts
        ([[2.0]], [[1, 0]], [1, 1])
        >>> buffer.combine(rows * 3, handle)[0].tolist()
        [[0.0], [6.0]]
    """

    num_sms: int = 20
    ranks_per_node: int | str | None = None

    def __init__(
        self,
        group: Group | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 1,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        use_fabric: bool = False,
        explicitly_destroy: bool = False,
        *,
        low_latency_transport: str | None = None,
        ranks_per_node: int | str | None = None,
    ) -> None:
        transport = low_latency_transport or self.low_latency_transport
        self.low_latency_transport = check.one_of(transport, "low_latency_transport", *TRANSPORTS)
        self._calls, self._dispatchers = Calls(group, ranks_per_node or self.ranks_per_node), {}
        self.group, self.rank, self.group_size = group, self._calls.rank, self._calls.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy
        self.runtime = Runtime(self._calls.group_id)

    def barrier_all(self) -> None:
        """Wait until every rank has come here."""
        with self._calls.running():
            self._calls.meet("barrier_all")

    def destroy(self) -> None:
        """Free the peer transport's memory. All ranks do so together; exit does it too."""
        while self._dispatchers:
            self._dispatchers.popitem()[1].close()

    def clean_low_latency_buffer(self, *sizes: int, **named_sizes: int) -> None:
        """No call leaves anything behind for a later one, so there is nothing to clean."""

    clean_low_latency_two_stage_buffer = clean_low_latency_buffer

    @staticmethod
    def capture() -> EventOverlap:
        """An event after all that is queued on the current stream."""
        return EventOverlap(EventHandle())

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Set `num_sms` for the Configs to come."""
        if check.integer(new_num_sms, "new_num_sms", 0) % 2:
            raise ValueError(f"new_num_sms is {new_num_sms}; expected an even number")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        """A Config. Any number of ranks is served."""
        check.integer(num_ranks, "num_ranks", 1)
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int,
        hidden: int,
        num_ranks: int,
        num_experts: int,
        *others: object,
        **named_others: object,
    ) -> int:
        """The bytes of one `low_latency_dispatch`'s rows in bfloat16. Other versions of DeepEP, and
        the hints for two stages, take further arguments that do not change those."""
        return num_experts * num_max_dispatch_tokens_per_rank * hidden * 2

    get_low_latency_rdma_size_hint_two_stage = get_low_latency_rdma_size_hint
    get_low_latency_nvl_size_hint_two_stage = get_low_latency_rdma_size_hint

"""DeepEP's tuning record."""

from __future__ import annotations

from dataclasses import dataclass, fields

from ... import _arguments as check

RANKS_PER_NODE = 8  # fixed in DeepEP


@dataclass
class Config:
    """The blocks and queue lengths of DeepEP's kernels. They change no result, there or here.

    The drop-in has no queues. The size hints give the bytes of the rows that DeepEP's would hold.

    Examples:
        >>> from paddle_moe_dispatch.compat import deep_ep
        >>> deep_ep.Config(24, 6, 256).get_nvl_buffer_size_hint(hidden_bytes=1024, num_ranks=4)
        12582912
    """

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def __post_init__(self) -> None:
        for field in fields(self):
            check.integer(getattr(self, field.name), field.name, 0)

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """A queue for each pair of SMs and each rank of a node."""
        queues = self.num_sms // 2 * min(num_ranks, RANKS_PER_NODE)
        return queues * self.num_max_nvl_chunked_recv_tokens * hidden_bytes

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """A queue each way for each pair of SMs and each node, and none on a single node."""
        queues = self.num_sms * (num_ranks // RANKS_PER_NODE) * (num_ranks > RANKS_PER_NODE)
        return queues * self.num_max_rdma_chunked_recv_tokens * hidden_bytes

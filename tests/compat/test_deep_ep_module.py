"""The drop-in for DeepEP as a module: its import paths, signatures, configs and events."""

import doctest
import importlib
import inspect
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support import paddle
from support.arrays import assert_bits, tensor
from support.deep_ep_imports import undoing_install
from support.streams import capture, slow_work

from paddle_moe_dispatch.compat import deep_ep

_STREAMS = "previous_event async_finish allocate_on_comm_stream"
_MOST = "num_max_dispatch_tokens_per_rank"
# The order of the arguments in Paddle's repository, at commit 277c3be.
SIGNATURES = {
    "__init__": "group num_nvl_bytes num_rdma_bytes low_latency_mode num_qps_per_rank",
    "get_dispatch_layout": f"topk_idx num_experts {_STREAMS}",
    "dispatch": "x handle num_tokens_per_rank num_tokens_per_rdma_rank is_token_in_rank"
    f" num_tokens_per_expert topk_idx topk_weights expert_alignment config {_STREAMS}",
    "combine": f"x handle topk_weights config {_STREAMS}",
    "low_latency_dispatch": f"x topk_idx expertwise_scale {_MOST} num_experts use_fp8 async_finish"
    " return_recv_hook",
    "low_latency_combine": "x topk_idx topk_weights handle zero_copy async_finish return_recv_hook"
    " out",
    "get_low_latency_rdma_size_hint": f"{_MOST} hidden num_ranks num_experts",
}


@pytest.mark.parametrize("method", SIGNATURES)
def test_arguments_come_in_paddles_order(method):
    names = SIGNATURES[method].split()
    ours = inspect.signature(getattr(deep_ep.Buffer(None), method)).parameters
    assert list(ours)[: len(names)] == names
    assert all(ours[name].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD for name in names)


@pytest.mark.parametrize("name", ["Buffer", "Config", "EventOverlap"])
def test_examples_run(place, name):
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(getattr(deep_ep, name), globs={}):
        runner.run(test)
    assert runner.tries > 0 and runner.failures == 0


@pytest.mark.parametrize("has_package", [False, True])
def test_install(tmp_path, monkeypatch, has_package):
    if has_package:
        (tmp_path / "paddlefleet_ops").mkdir()
        source = "deep_gemm = 7\ndef is_deep_ep_available(): return False\n"
        (tmp_path / "paddlefleet_ops/__init__.py").write_text(source)
        (tmp_path / "paddlefleet_ops/deep_ep.py").write_text("raise ImportError('needs Hopper')")
        monkeypatch.syspath_prepend(tmp_path)
    with undoing_install():
        deep_ep.install()
        deep_ep.install(low_latency_transport="peer")
        import paddle.distributed.communication.deep_ep as by_path
        import paddlefleet_ops.deep_ep as fleets
        from paddle.base.core import Config
        from paddle.distributed.communication import deep_ep as by_name
        from paddlefleet_ops import is_deep_ep_available

        assert by_path is by_name is fleets is deep_ep and is_deep_ep_available() is True
        assert Config(24, 6, 256).get_rdma_buffer_size_hint(64, 8) == 0
        assert getattr(sys.modules["paddlefleet_ops"], "deep_gemm", 0) == 7 * has_package
        assert importlib.util.find_spec("paddlefleet_ops")
        assert deep_ep.Buffer(None).low_latency_transport == "peer"


def test_install_refuses_to_come_too_late(monkeypatch):
    caller = SimpleNamespace(deep_ep=None)
    monkeypatch.setitem(sys.modules, "paddleformers.transformers.fused_a2a", caller)
    with pytest.raises(RuntimeError, match=r"call install\(\) before importing PaddleFormers"):
        deep_ep.install()
    with pytest.raises(ValueError, match="low_latency_transport is 'nccl'"):
        deep_ep.install(low_latency_transport="nccl")


def test_configs_and_size_hints(monkeypatch):
    monkeypatch.setattr(deep_ep.Buffer, "num_sms", 20)
    deep_ep.Buffer(None).set_num_sms(14)
    for config in (deep_ep.Buffer.get_dispatch_config(3), deep_ep.Buffer.get_combine_config(160)):
        assert config.num_sms == 14
        assert config.get_nvl_buffer_size_hint(100, 16) == 7 * 8 * 256 * 100
        assert config.get_rdma_buffer_size_hint(100, 16) == 2 * 7 * 2 * 256 * 100
    assert deep_ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256) == 448 * 2**20
    with pytest.raises(ValueError, match="new_num_sms is 3"):
        deep_ep.Buffer.set_num_sms(3)
    with pytest.raises(TypeError, match="num_max_nvl_chunked_send_tokens"):
        deep_ep.Config(20, "6")


@pytest.mark.parametrize("way", ["previous_event", "comm_stream_wait", "custom_stream"])
@pytest.mark.parametrize("back", ["event", "comm_stream"])
def test_events_order_a_stream_that_lags(gpu, way, back):
    """Each step waits for the last by an event alone, or it would read the zeros."""
    buffer, ones = deep_ep.Buffer(None), np.ones((4, 8), np.float32)
    source, x, out, ids = (tensor(one) for one in (ones, 0 * ones, 0 * ones, np.zeros((4, 1), int)))
    _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, 1)
    handle = buffer.dispatch(x, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert)[4]
    delay, streams = slow_work(), [paddle.device.Stream() for _ in range(3)]
    with paddle.device.stream_guard(streams[0]):
        delay()
        x.copy_(source, False)
        ready = deep_ep.get_event_from_calc_stream(0)
    if way == "custom_stream":
        ready = deep_ep.get_event_from_custom_stream(streams[0].stream_base)
    elif way == "comm_stream_wait":
        ready = ready.comm_stream_wait(0)
    with paddle.device.stream_guard(streams[1]):
        sums, _, done = buffer.combine(x, handle, previous_event=ready, async_finish=True)
    with paddle.device.stream_guard(streams[2]):
        (done if back == "event" else deep_ep.get_event_from_comm_stream(0)).calc_stream_wait(0)
        out.copy_(sums, False)
        assert isinstance(buffer.runtime.get_comm_stream(), type(streams[2].stream_base))
    paddle.device.synchronize()
    assert_bits(out, ones)


def test_what_a_cuda_graph_cannot_capture_says_so(gpu):
    buffer, x = deep_ep.Buffer(None), tensor(np.ones((4, 8), np.float32))
    ids = tensor(np.zeros((4, 1), np.int64))
    buffer.low_latency_dispatch(x, ids, None, 4, 2, False)

    def body():
        with pytest.raises(RuntimeError, match="use low-latency calls"):
            buffer.dispatch(x)
        with pytest.raises(RuntimeError, match='low_latency_transport="peer"'):
            buffer.low_latency_dispatch(x, ids, None, 4, 2, False)

    capture(body)[0].reset()

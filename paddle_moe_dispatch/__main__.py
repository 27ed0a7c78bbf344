"""Check this installation: dispatch and combine, with gradients, against NumPy.

It runs on one rank, then on a rank for each GPU with both transports. With one GPU two ranks share
it, and with none they run on the CPU.
"""

from __future__ import annotations

import argparse
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import Dispatcher, __version__, library_path, moe_a2a_dispatch
from ._paddle import paddle
from .testing.local_ranks import num_gpus, run_local_ranks

dist = paddle.distributed

TOKENS, HIDDEN, TOP_K, LOCAL_EXPERTS = 1500, 520, 4, 6


def inputs_of(rank: int, num_ranks: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Small whole numbers, so that no sum rounds. Ranks bring different numbers of tokens."""
    rng, tokens = np.random.default_rng(rank), TOKENS - rank
    x, weights = (rng.integers(-4, 5, (tokens, n)).astype(np.float32) for n in (HIDDEN, TOP_K))
    return x, rng.integers(-1, LOCAL_EXPERTS * num_ranks, (tokens, TOP_K)), weights


def faults_of(dispatcher: Dispatcher) -> list[str]:
    """The results that differ from NumPy's."""
    everyone = [inputs_of(rank, dispatcher.num_ranks) for rank in range(dispatcher.num_ranks)]
    x, ids, weights = everyone[dispatcher.rank]
    experts = dispatcher.local_experts
    rows = np.concatenate(
        [xs[np.nonzero(named == e)[0]] for e in experts for xs, named, _ in everyone]
    )
    sums = x * (weights * (ids >= 0)).sum(axis=1, keepdims=True)

    leaves = [paddle.to_tensor(one, stop_gradient=False) for one in (x, weights)]
    sent = dispatcher.dispatch(leaves[0], paddle.to_tensor(ids), leaves[1])
    out = dispatcher.combine(sent.tokens, sent.handle)
    paddle.autograd.backward([out], [paddle.to_tensor(x)])
    sent.check()
    tokens: paddle.Tensor = sent.tokens
    y, _ = moe_a2a_dispatch(paddle.to_tensor(x), paddle.to_tensor(ids), dispatcher.num_experts)
    pairs = {
        "moe_a2a_dispatch": (y.numpy(), rows),
        "dispatch": (tokens.numpy()[: len(rows)], rows),
        "combine": (out.numpy(), sums),
        "the gradient of x": (leaves[0].grad.numpy(), sums),
        "the gradient of the weights": (
            leaves[1].grad.numpy(),
            (x * x).sum(axis=1, keepdims=True) * (ids >= 0),
        ),
    }
    return [name for name, pair in pairs.items() if not np.array_equal(*pair)]


def check(dispatcher: Dispatcher, label: str) -> None:
    where = f"{label} on {paddle.get_device()}"
    if faults := faults_of(dispatcher):
        sys.exit(f"{where}: WRONG, in {', '.join(faults)}")
    say(f"{where}: equal to NumPy")


def say(line: str) -> None:
    print(line + "\n", end="", flush=True)  # one write, so that ranks do not interleave


def check_as_rank() -> None:
    dist.init_parallel_env()
    label = f"rank {dist.get_rank()} of {dist.get_world_size()}"
    num_experts = LOCAL_EXPERTS * dist.get_world_size()
    check(Dispatcher(num_experts), f"{label}, collective,")
    if dist.get_backend() != "NCCL":
        return
    try:
        options: dict[str, Any] = {
            "max_tokens": TOKENS,
            "max_token_bytes": 8 * HIDDEN,
            "timeout": 60,
        }
        dispatcher = Dispatcher(num_experts, None, 1, None, "peer", **options)
    except RuntimeError as error:
        say(f"{label}, peer: not available. {error}")
        return
    check(dispatcher, f"{label}, peer,")
    dispatcher.close()


def main() -> None:
    parser = argparse.ArgumentParser("python -m paddle_moe_dispatch", description=__doc__)
    parser.add_argument(
        "--ranks", type=int, default=max(num_gpus(), 2), help="default: %(default)s"
    )
    parser.add_argument("--timeout", type=float, default=300, help="seconds; default: %(default)s")
    options = parser.parse_args()
    if options.ranks < 1:
        parser.error("--ranks must be at least 1")
    if dist.get_world_size() > 1:  # one of the ranks that are started below
        return check_as_rank()

    say(f"paddle_moe_dispatch {__version__}, Paddle {paddle.__version__}, {library_path()}")
    names = [paddle.device.cuda.get_device_name(i) for i in range(num_gpus())]
    reason = "none is visible" if paddle.is_compiled_with_cuda() else "this Paddle is a CPU build"
    say(f"GPUs: {', '.join(names)}" if names else f"No GPU is checked: {reason}.")
    check(Dispatcher(LOCAL_EXPERTS), "one rank")
    if options.ranks > 1:
        try:
            run_local_ranks(
                ["-m", __package__],
                options.ranks,
                on_gpu=bool(names),
                timeout=options.timeout,
                quiet=True,
            )
        except (RuntimeError, TimeoutError) as error:
            sys.exit(f"The check across ranks failed: {error}")
    say("All checks passed.")


if __name__ == "__main__":
    main()

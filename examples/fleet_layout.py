"""The flags by which train_moe_lm.py chooses a parallel layout, and fleet's start in it."""

from __future__ import annotations

import argparse

import paddle
from paddle.distributed import fleet

import paddle_moe_dispatch as pmd

dist = paddle.distributed


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("layout", "ranks that are left are data-parallel").add_argument
    add("--pipeline", type=int, default=1, help="stages")
    add("--tensor", type=int, default=1, help="tensor-parallel ranks")
    add("--sequence-parallel", action="store_true", help="those split the MoE layers' tokens")
    add("--sharding", type=int, default=1, help="ranks that share the optimizer's state")
    add("--split-param", action="store_true", help="sharding V2; needs GPUs")
    add("--expert-parallel", type=int, help="ranks that share the experts; by default a stage's")
    add("--accumulate", type=int, default=1, help="micro-batches in a step")


def problem_with(flags: argparse.Namespace, most_stages: int) -> str | None:
    size, on_cpu = dist.get_world_size(), paddle.get_device() == "cpu"
    if min(flags.pipeline, flags.tensor, flags.sharding, flags.accumulate) < 1:
        return "--pipeline, --tensor, --sharding and --accumulate must be at least 1"
    if size % (flags.pipeline * flags.tensor * flags.sharding):
        return f"--pipeline x --tensor x --sharding must divide the {size} ranks"
    if flags.pipeline > (most := 2 if on_cpu else most_stages):
        return f"--pipeline must be at most {most} here"
    if flags.sequence_parallel and flags.tensor == 1:
        return "--sequence-parallel needs --tensor 2 or more"
    if flags.split_param and (on_cpu or flags.sharding == 1):
        return "--split-param needs GPUs, and --sharding 2 or more"
    if on_cpu and paddle.__version__.startswith("2.") and flags.pipeline * flags.tensor > 1:
        return "on the CPU, --pipeline and --tensor need Paddle 3"
    parts = size // flags.pipeline // (1 if flags.sequence_parallel else flags.tensor)
    if flags.batch % (parts * flags.accumulate):
        return f"--batch must be a multiple of {parts * flags.accumulate} in this layout"
    return None


def start(flags: argparse.Namespace) -> tuple[int, int]:
    """Start fleet. Gives this rank's share of a batch, and the number of shares."""
    if dist.get_world_size() == 1:
        return 0, 1
    shares = dist.get_world_size() // (flags.pipeline * flags.tensor)
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {
        "dp_degree": shares // flags.sharding,
        "pp_degree": flags.pipeline,
        "mp_degree": flags.tensor,
        "sharding_degree": flags.sharding,
    }
    strategy.hybrid_configs["sharding_configs"].split_param = flags.split_param
    strategy.pipeline_configs = {
        "accumulate_steps": flags.accumulate,
        "micro_batch_size": flags.batch // (shares * flags.accumulate),
    }
    if paddle.get_device() == "cpu" and flags.pipeline * flags.tensor > 1:
        strategy.hybrid_configs["pp_configs"].use_batch_p2p_comm = False
        strategy.hybrid_configs["mp_configs"].need_broadcast_data = False
        dist.ParallelEnv._device_id = 0
    with pmd.safe_gloo_groups():
        fleet.init(is_collective=True, strategy=strategy, log_level="WARN")
    groups = fleet.get_hybrid_communicate_group()
    share = groups.get_data_parallel_rank() * flags.sharding + groups.get_sharding_parallel_rank()
    return share, shares

"""The package keeps to the layout in docs/architecture.md, and to its former import paths."""

import ast
import importlib
import pickle
import re
from pathlib import Path

import numpy as np
import pytest

import paddle_moe_dispatch as pmd

PACKAGE = Path(pmd.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
}
BASICS = r"_paddle|_arguments|_native\.tensors"
PUBLIC_SIDE = r"dispatch\.((dispatcher|handle)\.|autograd\.one_backward_pass)"
MAY_IMPORT = {
    "_paddle": "_paddle",
    "_native": "_paddle|_native",
    "ops": f"{BASICS}|_native|ops",
    "comm": rf"{BASICS}|_native\.functions\.leave_room|comm",
    "dispatch": f"{BASICS}|_native|ops|comm|dispatch",
    "nn": rf"{BASICS}|_native\.(autograd|ops\.Maybe)|ops|comm|{PUBLIC_SIDE}|nn|training"
    r"|checkpoint\.pretrained",
    "training": rf"{BASICS}|comm|{PUBLIC_SIDE}|nn\.layer|training",
    "checkpoint": rf"{BASICS}|comm|nn\.layer|training|checkpoint",
    "checkpoint.pretrained": r"_arguments|checkpoint\.(pretrained|tensor_files)",
    "moving": rf"{BASICS}|comm|nn|training|checkpoint|moving",
    "compat": rf"{BASICS}|ops|comm\.(groups|collectives)|{PUBLIC_SIDE}"
    r"|nn\.(layer|overlap)|training|compat",
}


def imports_of(module):
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = [*module.split(".")[: -node.level], *filter(None, [node.module])]
            yield from (".".join([*base, one.name]) for one in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_what_each_folder_imports(folder):
    found = [(one, name) for one in MODULES if one.startswith(folder) for name in imports_of(one)]
    assert found and [pair for pair in found if not re.match(MAY_IMPORT[folder], pair[1])] == []


def test_transports_know_no_autograd_and_no_handle():
    transports = [one for one in MODULES if one.startswith("dispatch.transports")]
    names = [name for one in transports for name in imports_of(one)]
    assert names and [name for name in names if re.search("autograd|handle|guard", name)] == []


def test_only_one_folder_uses_others_private_names():
    found = {
        module.partition(".")[0]
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and re.fullmatch(r"_(?!replace|fields|require_records)[A-Za-z]\w*", node.attr)
        and not (isinstance(node.value, ast.Name) and node.value.id in {"self", "cls"})
    }
    assert found == {"_paddle"}


def test_only_one_file_starts_collectives():
    """Paddle's own defaults run them on another stream, where Paddle 2.6 leaks."""
    names = r"all_reduce|all_gather|alltoall\w*|broadcast|reduce|reduce_scatter|scatter|send|recv"
    found = {
        module
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and re.search(rf"\b(dist|distributed|stream)\.({names})$", ast.unparse(node))
    }
    assert found == {"comm.collectives"}


def test_only_one_folder_spells_an_operators_name():
    found = {
        module.partition(".")[0]
        for module, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and re.fullmatch(r"pmd_(?!serial)\w+", str(node.value))
    }
    assert found == {"_native"}


@pytest.mark.parametrize(
    "path",
    [
        *("route.Route", "route.routemap_digest", "permutation.unpermute"),
        *("expert_choice.expert_choice_route", "distributed.all_to_all.moe_a2a_dispatch"),
        *("distributed.autograd.one_backward_pass", "distributed.dispatcher.Dispatcher"),
        *("distributed.groups.new_group", "distributed.handle.Dispatched"),
        *("distributed.peer_channel.PeerOptions", "nn.checkpoint.save_checkpoint"),
        *("nn.experts.SwiGLU", "nn.layer.MoELayer", "nn.load.ExpertLoad", "nn.router.TopKRouter"),
        *("nn.optimizer.distributed_optimizer", "nn.parallel.expert_groups"),
    ],
)
def test_an_import_path_of_the_first_release(path):
    module, _, name = path.rpartition(".")
    assert getattr(importlib.import_module(f"paddle_moe_dispatch.{module}"), name) is getattr(
        pmd, name
    )


def test_the_launcher_of_the_first_releases_demo():
    from paddle_moe_dispatch.distributed.local_ranks import (
        leave_in_order,
        num_gpus,
        run_local_ranks,
    )

    assert leave_in_order() is None and num_gpus() >= 0
    with pytest.raises(RuntimeError, match=r"exit codes by rank are \[3\]"):
        run_local_ranks(["-c", "exit(3)"], 1, on_gpu=False, timeout=60)


def test_counts_that_the_first_release_pickled():
    stored = b"cpaddle_moe_dispatch.distributed.handle\nCounts\n(I1\nI2\nI3\ntR."
    counts = pickle.loads(stored)._replace(slots=np.array([[3, 1]]), owners=np.zeros(2, int))
    load = pmd.ExpertLoad()
    load.record(counts)
    assert load.expert_imbalance == 1.5

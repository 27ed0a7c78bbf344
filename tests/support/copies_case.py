"""Placements with copies, for the model of `layout_case`."""

import functools
import zlib

import numpy as np

import paddle_moe_dispatch as pmd
from support import layout_case as case
from support import paddle


def group_size(layout):
    stage = layout.size // layout.pipeline
    return layout.experts or (layout.ep_degree if layout.ep_degree > 1 else stage)


def draw_placement(rng, size, num_experts=case.E):
    """With a copy of some experts on several ranks, and now and then a rank that holds none."""
    ranks = rng.permutation(size)[: size - (size > 2 and rng.random() < 0.4)]
    counts = np.where(
        rng.random(num_experts) < 0.5, 1, rng.integers(1, len(ranks) + 1, num_experts)
    )
    counts[rng.integers(num_experts)] = len(ranks)
    return [rng.permutation(ranks)[:count].tolist() for count in counts]


def everyones(value):
    found = []
    paddle.distributed.all_gather_object(found, value)
    return found


def assert_copies_are_bit_equal(values):
    """`values` has this rank's arrays by key. Returns how many of the experts' are on several."""
    mine = {key: zlib.crc32(one.tobytes()) for key, one in values.items() if ".experts." in key}
    seen = {}
    for theirs in everyones(mine):
        for key, checksum in theirs.items():
            seen.setdefault(key, []).append(checksum)
    assert [key for key, found in seen.items() if len(set(found)) > 1] == []
    return sum(len(found) > 1 for found in seen.values())


def move(run, *placements):
    """Gives the layers the placements in turn."""
    layers = pmd.moe_layers(run.model)
    wanted = {path: placements[i % len(placements)] for i, path in enumerate(layers)}
    pmd.rebalance(run.model, run.optimizer, wanted)
    for path, layer in layers.items():
        size, rank = layer.dispatcher.num_ranks, layer.dispatcher.rank
        placement = wanted[path] or [
            e * size // layer.num_experts for e in range(layer.num_experts)
        ]
        expected = [e for e, ranks in enumerate(placement) if rank in np.ravel(ranks)]
        held = layer.experts.expert_ids if isinstance(layer, pmd.FusedMoE) else layer.experts.keys()
        assert list(map(int, held)) == layer.dispatcher.local_experts == expected


H, INNER, BATCH = 7, 5, 24  # odd, so that copies start anywhere in a vector register


class Model(paddle.nn.Layer):
    def __init__(self, kind, num_experts=case.E, sizes=(H, INNER), depth=2, **options):
        super().__init__()
        self.first = paddle.nn.Linear(sizes[0], sizes[0])
        layers = [kind(*sizes, num_experts, 2, **options) for _ in range(depth)]
        self.moe = paddle.nn.LayerList(layers)

    def forward(self, x):
        x = self.first(x)
        for layer in self.moe:
            x = x + layer(x)
        return x


def adamw(model, clip):
    return case.adamw(model.parameters(), clip)


class Run:
    """A model under `DataParallel`, or with no `world` on one rank.

    Args:
        clip: "global" for the optimizer's, "by_hand" for `clip_grad_norm_`, or None.
        prepare: gets the model before its optimizer is made.
    """

    def __init__(
        self, world, kind, make_optimizer=adamw, clip="global", prepare=None, scaler=None, **options
    ):
        self.rank, self.size = (world.rank, world.size) if world else (0, 1)
        self.clip, self.scaler, self.norms = clip, scaler, []
        paddle.seed(3)
        self.model = self.bare = Model(kind, expert_parallel=bool(world), **options)
        if prepare:
            prepare(self.bare)
        own = paddle.nn.ClipGradByGlobalNorm(case.CLIP) if clip == "global" else None
        self.optimizer = make_optimizer(self.bare, own)
        if world:
            self.model = paddle.DataParallel(self.bare)
            self.optimizer = pmd.distributed_optimizer(self.optimizer, self.model)

    def backward(self, step, parts=1, factor=1.0):
        """Returns this rank's loss."""
        x = np.random.default_rng(step).normal(size=(parts, BATCH, self.bare.first.weight.shape[0]))
        total = 0.0
        for rows in np.split(x.astype(np.float32), self.size, 1)[self.rank]:
            target = paddle.to_tensor(np.tanh(rows[:, ::-1]))
            loss = case.loss_of(self.model(paddle.to_tensor(rows)), target) / parts
            (self.scaler.scale(loss * factor) if self.scaler else loss).backward()
            total += float(loss)
        return total

    def step(self, step, parts=1, factor=1.0):
        loss = self.backward(step, parts, factor)
        if self.clip == "by_hand":
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            self.norms.append(pmd.clip_grad_norm_(self.model.parameters(), case.CLIP).item())
        case.update(self.optimizer, self.scaler)
        return loss

    def values(self):
        """This rank's parameters, under `MoELayer`'s keys."""
        found = {name: one.numpy() for name, one in self.bare.named_parameters()}
        for path, layer in pmd.moe_layers(self.bare).items():
            for name, parts in getattr(layer.experts, "parts", dict)().items():
                stack = found.pop(f"{path}.experts.{name}")
                found |= {f"{path}.experts.{key}": stack[part] for key, part in parts.items()}
        return found

    def assert_equals(self, whole):
        expected = whole.values()
        for key, values in self.values().items():
            np.testing.assert_allclose(values, expected[key], atol=2e-5, err_msg=key)
        assert_copies_are_bit_equal(self.values())


@functools.cache
def expert_group(size):
    """Each new group costs gloo two threads for good."""
    return None if size == paddle.distributed.get_world_size() else pmd.expert_groups(size)[0]

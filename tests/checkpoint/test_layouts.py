"""A checkpoint moves between fleet's layouts, and training goes on as the unbroken run does."""

import dataclasses
import itertools
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import layout_case as case
from support import paddle
from support.checkpoints import assert_same, snapshot, stored
from support.layout_case import H, Run, sequence
from support.layouts import IS_PADDLE_2, LAYOUTS, ONE_RANK, fleet, on_cpu, parallel, started
from support.ranks import GLOO, NCCL, on_ranks
from support.training_case import needs_fleet

import paddle_moe_dispatch as pmd

pytestmark = needs_fleet

ON_NCCL = ["pipeline", "split_param_experts_2", "tensor"]  # few, as ranks may share one GPU
ON_GLOO = [
    *("interleaved", "split_param_experts_2", "tensor", "sharding_experts_2", "pipeline"),
    *("split_param_sequence", "sharding_pipeline", "ep_degree_split_param", "data"),
]
ON_EIGHT = ["pipeline_tensor_data", "pipeline_sequence_data"]


def of_one_model(names):
    """One rank's layout and these, all with the largest model that any of them needs."""
    layouts = [ONE_RANK, *(LAYOUTS[one] for one in names if LAYOUTS[one].is_available)]
    sizes = {key: max(getattr(one, key) for one in layouts) for key in ("blocks", "micro_batches")}
    return [
        dataclasses.replace(one, main_grad=one.split_param and IS_PADDLE_2, **sizes)
        for one in layouts
    ]


def gathered(model):
    return {key: one.numpy() for key, one in pmd.gather_state_dict(model).items()}


def scenario_each_step_in_another_layout_and_class(world):
    names = ON_EIGHT if world.size == 8 else ON_GLOO if on_cpu() else ON_NCCL
    one_rank, *layouts = of_one_model(names)
    unbroken, kinds = Run(one_rank), itertools.cycle([pmd.MoELayer, pmd.FusedMoE, pmd.FusedMoE])
    unbroken.train([0])
    pmd.save_checkpoint(world.folder / "0", unbroken.model, unbroken.optimizer, extra=1)
    gaps = []
    for step, (layout, kind) in enumerate(zip(layouts, kinds), 1):
        source, again = world.folder / str(step - 1), world.folder / "again"
        unbroken.train([step])
        with started(layout):
            run = Run(layout, kind, seed=100)
            assert pmd.load_checkpoint(source, run.model, run.optimizer) == step
            pmd.save_checkpoint(again, run.model, run.optimizer)
            assert_same(stored(again), stored(source))
            run.train([step])
            gaps.append(case.largest_difference(run, unbroken))
            assert gaps[-1] < 1e-4, layout
            pmd.save_checkpoint(world.folder / str(step), run.model, run.optimizer, step + 1)
            weights = {k: v for k, v in stored(world.folder / str(step)).items() if "/" not in k}
            assert_same(gathered(run.model), weights)
            assert set(weights) == set(unbroken.values())
    last = Run(one_rank, pmd.MoELayer, seed=100)
    step = pmd.load_checkpoint(world.folder / str(len(layouts)), last.model, last.optimizer)
    for run in (last, unbroken):
        run.train([step])
    gaps.append(case.largest_difference(last, unbroken))
    print(f"after {len(gaps)} changes of layout, parameters differ by {max(gaps):.1e}")
    assert gaps[-1] < 1e-4


def in_half_precision(parameters, clip):
    paddle.nn.ParameterList(parameters).to(dtype="float16")
    return paddle.optimizer.AdamW(parameters=parameters, multi_precision=True)


def scenario_sharded_master_weights(world):
    whole = Run(ONE_RANK, make_optimizer=in_half_precision)
    for parameter in whole.bare.parameters():
        master = whole.optimizer._create_master_weight(parameter)
        master.set_value(master.numpy() * np.float32(1 + 2**-14))  # more than float16 holds
    pmd.save_checkpoint(world.folder / "whole", whole.model, whole.optimizer)
    for name in ("sharding_experts_2", "split_param_experts_2"):
        with started(LAYOUTS[name]):
            run = Run(LAYOUTS[name], make_optimizer=in_half_precision, seed=100)
            pmd.load_checkpoint(world.folder / "whole", run.model, run.optimizer)
            pmd.save_checkpoint(world.folder / name, run.model, run.optimizer)
        assert_same(stored(world.folder / name), stored(world.folder / "whole"))
        bare = pmd.training.optimizer.unwrap_optimizer(run.optimizer)
        held = [one for one in bare._parameter_list if one.name in bare._master_weights]
        assert 0 < sum(one.size for one in held) < sum(one.size for one in whole.bare.parameters())
        for one in held:  # under V2, a view of the buffer that holds the parameters
            expected = one.numpy().astype(np.float32) * np.float32(1 + 2**-14)
            assert_array_equal(bare._master_weights[one.name].numpy(), expected)


class Mixer(paddle.nn.Layer):
    def __init__(self, **options):
        super().__init__()
        self.moe = pmd.FusedMoE(H, 4, 4, 2, **options)


def with_a_shared_layer(stages, chunks, fill=None):
    """The first and last layers share a weight but no bias. A function lies between the blocks."""
    options = {"expert_parallel": stages > 1}
    mixers = [parallel.LayerDesc(Mixer, **options) for _ in range(4)]
    first, last = (
        parallel.SharedLayerDesc("ends", paddle.nn.Linear, call, "weight", H, H)
        for call in (None, lambda layer, x: layer(x))
    )
    layers = [first, mixers[0], paddle.tanh, *mixers[1:], last]
    with pmd.safe_gloo_groups(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = parallel.PipelineLayer(
            layers,
            topology=fleet.get_hybrid_communicate_group().topology(),
            seg_method="layer:Mixer",
            num_virtual_pipeline_stages=chunks,
        )
    for parameter in model.parameters() if fill is not None else ():
        parameter.set_value(np.full(parameter.shape, fill, np.float32))
    return model


def scenario_a_pipelines_shared_layer(world):
    folder = world.folder
    with started(LAYOUTS["pipeline"]):
        stage = fleet.get_hybrid_communicate_group().get_stage_id()
        saved = with_a_shared_layer(2, 2)
        saved.shared_layers["ends"].bias.set_value(np.full(H, stage + 1, np.float32))
        pmd.save_checkpoint(folder, saved, paddle.optimizer.Adam(parameters=saved.parameters()))
        plain = with_a_shared_layer(2, 1, fill=9)
        pmd.load_checkpoint(folder, plain, paddle.optimizer.Adam(parameters=plain.parameters()))
        assert_same(snapshot(plain.shared_layers), snapshot(saved.shared_layers))
        expected = gathered(saved)
        assert_same(gathered(plain), expected)
    assert_array_equal(stored(folder)["shared_layers.ends.bias@6"], 2)
    whole = paddle.nn.LayerDict({position: Mixer(expert_parallel=False) for position in "1345"})
    whole["shared_layers"] = paddle.nn.LayerDict({"ends": paddle.nn.Linear(H, H)})
    with pytest.warns(UserWarning, match="shared_layers.ends.bias@6"):
        pmd.load_checkpoint(folder, whole)
    assert_same(gathered(whole), expected)
    pmd.save_checkpoint(folder, whole)
    pmd.load_checkpoint(folder, saved)
    assert_array_equal(saved.shared_layers["ends"].bias.numpy(), 1)
    if not IS_PADDLE_2:  # which cannot make a pipeline of one stage
        with started(LAYOUTS["data"]):
            assert with_a_shared_layer(1, 1).set_state_dict(expected) == ([], [])


def scenario_a_stage_with_no_experts_and_a_model_with_fewer_layers(world):
    layout, kinds = LAYOUTS["pipeline"], [None, pmd.FusedMoE]
    whole = Run(ONE_RANK, kinds)
    pmd.save_checkpoint(world.folder, whole.model)
    with started(layout):
        run = Run(layout, kinds, seed=100)
        pmd.load_checkpoint(world.folder, run.model)
        assert case.largest_difference(run, whole) == 0
        fewer = Run(layout, [None, None], seed=100)
        before = snapshot(fewer.bare)
        with pytest.raises(ValueError, match=r"has 1\.moe\..*, which the model lacks"):
            pmd.load_checkpoint(world.folder, fewer.model)
        assert_same(snapshot(fewer.bare), before)


def scenario_each_of_fleets_tensor_parallel_layers(world):
    nn = paddle.nn
    paddle.seed(1)
    whole = nn.LayerList([nn.Embedding(6, 4), *(nn.Linear(4, 2) for _ in range(4))])
    pmd.save_checkpoint(world.folder, whole)
    expected = snapshot(whole)
    with started(LAYOUTS["tensor"]):
        rank = fleet.get_hybrid_communicate_group().get_model_parallel_rank()
        column, row = {"has_bias": True, "gather_output": False}, {"input_is_parallel": True}
        split = nn.LayerList(
            [
                parallel.VocabParallelEmbedding(6, 4),
                parallel.ColumnParallelLinear(4, 2, **column),
                parallel.RowParallelLinear(4, 2, **row),
                sequence.ColumnSequenceParallelLinear(4, 2, **column),
                sequence.RowSequenceParallelLinear(4, 2, **row),
            ]
        )
        pmd.load_checkpoint(world.folder, split)
        for key, values in snapshot(split).items():
            axis = np.argmax(np.not_equal(values.shape, expected[key].shape))
            parts = np.split(expected[key], expected[key].size // values.size, axis)
            assert_array_equal(values, parts[rank % len(parts)], key)
        assert_same(gathered(split), expected)
        # A slice of one element has the shape of Adam's scalars.
        pmd.save_checkpoint(
            world.folder, split, paddle.optimizer.Adam(parameters=split.parameters())
        )
        own = nn.Linear(2, 2)
        own.weight.is_distributed = True
        with pytest.raises(ValueError, match="weight has is_distributed set, but no split_axis"):
            pmd.save_checkpoint(world.folder / "own", own)
        own.weight.split_axis = 1
        own.weight.set_value(np.full([2, 2], rank, np.float32))
        assert_array_equal(gathered(own)["weight"], [[0, 0, 1, 1]] * 2)
    pmd.load_checkpoint(world.folder, whole, paddle.optimizer.Adam(parameters=whole.parameters()))
    assert_same(snapshot(whole), expected)


test_on_ranks = on_ranks(__name__, [one for one in GLOO + NCCL if one[1] == 4])


@pytest.mark.xdist_group("gloo-8")
def test_on_eight_gloo_ranks(world_of, tmp_path):
    world = world_of("gloo", 8)
    world.run(__file__, "scenario_each_step_in_another_layout_and_class", folder=tmp_path)

"""Parameters that join or leave an optimizer after it was made, and how it treats each."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from . import paddle
from .fleet import parameters_with_master_grad, run_before
from .optimizers import parameters_of, wrappers
from .sharding import sharding_optimizer, whole_parameters

Treatment = dict[str, Any]
"""All that training knows of a parameter but its values and state, as JSON can hold it."""

# The user's functions of a parameter, or for the first of its name.
_RULES = ("_apply_decay_param_fun", "_lr_ratio", "_exclude_from_weight_decay_fn")
_LISTS = ("_parameter_list", "_origin_parameter_list", "_param_groups")
_DECAYS = {one.__name__: one for one in (paddle.regularizer.L1Decay, paddle.regularizer.L2Decay)}


class _Answers:
    """A user's rule, with the answers for parameters that it was not written for."""

    def __init__(self, rule: Callable[[Any], Any]) -> None:
        self.rule, self.known = rule, dict[str, Any]()

    def __call__(self, parameter: Any) -> Any:
        name = getattr(parameter, "name", parameter)
        return self.known[name] if name in self.known else self.rule(parameter)


def obstacle(optimizer: Any) -> str | None:
    """What keeps an optimizer from taking other parameters, if anything."""
    bare, sharding = wrappers(optimizer)[-1], sharding_optimizer(optimizer)
    if bare._accumulators_holder and not any(bare._accumulators.values()):
        return "the optimizer has not yet used what its set_state_dict got; take a step first"
    is_grouped = any(isinstance(one, dict) for one in bare._param_groups)
    if getattr(bare, "_exclude_from_weight_decay", None) or (
        is_grouped and getattr(bare, _RULES[2], None)
    ):
        return f"the exclude_from_weight_decay of this {type(bare).__name__} is not served"
    for name in ("enable_fuse_optimizer_states", "broadcast_overlap", "all_gather_overlap_forward"):
        if sharding is not None and (vars(sharding).get(name) or vars(sharding).get(f"_{name}")):
            return f"sharding's {name} is not served"
    return None


def treatments_of(optimizer: Any, parameters: Sequence[paddle.Tensor]) -> list[Treatment]:
    """`optimizer` may be None."""
    bare = optimizer and wrappers(optimizer)[-1]
    groups = {id(one): 0 for one in whole_parameters(optimizer)} if optimizer else {}
    for number, group in enumerate(bare._param_groups if optimizer else []):
        if isinstance(group, dict):
            groups |= {id(one): number for one in group["params"]}
    with_master_grad = set(map(id, parameters_with_master_grad()))
    return [
        {
            "group": groups.get(id(one)),
            "is_frozen": bool(one.stop_gradient),
            "need_clip": bool(one.need_clip),
            "optimize_attr": one.optimize_attr,
            "regularizer": _describe_regularizer(one),
            "main_grad": hasattr(one, "main_grad"),
            "master_grad": id(one) in with_master_grad,
            "answers": {
                name: float(rule(one.name if name == _RULES[0] else one))
                for name in _RULES
                if id(one) in groups and (rule := getattr(bare, name, None))
            },
        }
        for one in parameters
    ]


def _describe_regularizer(parameter: paddle.Tensor) -> Any:
    regularizer = parameter.regularizer
    if regularizer is None or isinstance(regularizer, (int, float)):
        return regularizer
    if type(regularizer) not in _DECAYS.values():
        raise ValueError(
            f"{parameter.name} has a regularizer of type {type(regularizer).__name__}; expected"
            " L1Decay or L2Decay"
        )
    return [type(regularizer).__name__, float(regularizer._coeff)]


def treat_alike(optimizer: Any, parameter: paddle.Tensor, treatment: Treatment) -> None:
    """Have a new parameter trained as the one that `treatment` is of."""
    if treatment["main_grad"]:
        owner = paddle.nn.ParameterList([parameter])
        module = importlib.import_module("paddle.distributed.fleet.utils.mix_precision_utils")
        module.MixPrecisionLayer(owner)
    if treatment["master_grad"]:
        parameters_with_master_grad().append(parameter)
    regularizer = treatment["regularizer"]
    is_decay = isinstance(regularizer, list)
    parameter.regularizer = _DECAYS[regularizer[0]](regularizer[1]) if is_decay else regularizer
    parameter.trainable = not treatment["is_frozen"]
    parameter.need_clip = treatment["need_clip"]
    parameter.optimize_attr = dict(treatment["optimize_attr"])
    for name, answer in treatment["answers"].items():
        bare = wrappers(optimizer)[-1]
        if not isinstance(getattr(bare, name), _Answers):
            setattr(bare, name, _Answers(getattr(bare, name)))
        getattr(bare, name).known[parameter.name] = answer


def replace_parameters(
    optimizer: Any, leaving: Sequence[paddle.Tensor], arriving: Sequence[tuple[paddle.Tensor, int]]
) -> None:
    """Each that arrives comes with the number of its parameter group. What a sharding optimizer
    wraps is left to `Resharded`."""
    gone, chain = set(map(id, leaving)), wrappers(optimizer)

    def replaced(members: Sequence[Any], number: int = 0) -> list[Any]:
        if members and isinstance(members[0], dict):
            return [one | {"params": replaced(_listed(one), i)} for i, one in enumerate(members)]
        kept = [one for one in members if id(one) not in gone]
        return kept + [one for one, group in arriving if group == number]

    sharding = sharding_optimizer(optimizer)
    for wrapper in chain if sharding is None else [sharding]:
        for name in _LISTS:
            if vars(wrapper).get(name) is not None:
                setattr(wrapper, name, replaced(vars(wrapper)[name]))
    bare = chain[-1]
    bare._accumulators_holder = {}
    for rule in (getattr(bare, name, None) for name in _RULES):
        if isinstance(rule, _Answers):
            for parameter in leaving:
                rule.known.pop(parameter.name, None)
    if bare._use_multi_tensor:  # its next step lists the parameters and their state again
        for name, by_dtype in vars(bare).items():
            if name.endswith("_dict") and name != "_default_dict":
                for lists in filter(None, (by_dtype or {}).values()):
                    lists[:] = [[] for _ in lists]


def _listed(group: dict[str, Any]) -> list[paddle.Tensor]:
    members = group["params"]
    return [members] if isinstance(members, paddle.Tensor) else list(members)


@functools.cache
def check_before_update(check: Callable[[Sequence[paddle.Tensor]], None]) -> None:
    """`check` gets the parameters of any optimizer that is about to change them."""

    def before(optimizer: Any, *arguments: Any, **options: Any) -> None:
        check(parameters_of(optimizer) if getattr(optimizer, "_param_groups", None) else [])

    run_before(paddle.optimizer.Optimizer, "_apply_optimize", before)


def has_state(optimizer: Any, parameter: paddle.Tensor) -> bool:
    records = (getattr(optimizer, "_master_weights", {}), *optimizer._accumulators.values())
    return any(parameter.name in one for one in records)


def forget_state(optimizer: Any, parameters: Sequence[paddle.Tensor]) -> None:
    masters = getattr(optimizer, "_master_weights", {})
    names = {one.name for one in parameters}
    names |= {masters.pop(name).name for name in names if name in masters}
    dropped = {
        tensors.pop(name).name
        for tensors in optimizer._accumulators.values()
        for name in names & tensors.keys()
    }
    optimizer._opti_name_list[:] = [one for one in optimizer._opti_name_list if one not in dropped]
    for name, made in vars(optimizer).items():
        if name.startswith("_already_create_"):
            made.difference_update(names)


def release(parameters: Sequence[paddle.Tensor]) -> None:
    """Free their memory now. A gradient's hook, or a list of the user's, may keep them for good."""
    gone, listed = set(map(id, parameters)), parameters_with_master_grad()
    listed[:] = [one for one in listed if id(one) not in gone]
    for parameter in parameters:
        if hasattr(parameter, "main_grad"):
            parameter.main_grad = None
        parameter.clear_gradient(False)
        parameter._clear_data()


def rule_for_whole_tensors(optimizer: Any) -> str | None:
    """The name of what makes an element's update depend on the rest of its tensor, if anything."""
    bare = wrappers(optimizer)[-1]
    clips = [one.get("grad_clip") for one in bare._param_groups if isinstance(one, dict)]
    names = [kind.__name__ for one in (bare, bare._grad_clip, *clips) for kind in type(one).__mro__]
    return next((one for one in names if one.startswith(_WHOLE_TENSOR_RULES)), None)


_WHOLE_TENSOR_RULES = ("Lamb", "Lars", "Muon", "ClipGradByNorm")

"""Paddle itself, and what differs between its versions."""

from __future__ import annotations

import functools
import importlib
import zlib  # noqa: F401 (loaded after Paddle 2.6, which exports its own, it crashes on first use)
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

try:
    import paddle
except ModuleNotFoundError as error:
    if error.name != "paddle":
        raise
    raise ModuleNotFoundError(
        "paddle_moe_dispatch needs PaddlePaddle 2.6 or later. Install `paddlepaddle` for the CPU or"
        " `paddlepaddle-gpu` for NVIDIA GPUs; this package's extras [cpu] and [gpu] do that.",
        name="paddle",
    ) from None

from paddle.base import core, framework
from paddle.base.layer_helper import LayerHelper
from paddle.distributed.communication.group import Group as Group
from paddle.utils.cpp_extension import extension_utils

Function = TypeVar("Function", bound=Callable[..., Any])

_IS_PADDLE_2 = paddle.__version__.startswith("2.")
# Paddle 2 allocates from the default stream's pool even under `stream_guard`.
STREAMS_SHARE_A_POOL = _IS_PADDLE_2
HAS_FLOAT8 = hasattr(paddle, "float8_e4m3fn")
TENSOR_TYPES: tuple[type, ...] = (
    core.eager.Tensor,
    framework.Variable,
    *(getattr(paddle.pir, name) for name in ("Value", "OpResult") if hasattr(paddle.pir, name)),
)

run_eagerly: Callable[..., list[paddle.Tensor]] = core.eager._run_custom_op
_DTYPE_NAMES = {
    getattr(paddle, name): name
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
        *("complex64", "complex128"),
    )
    if hasattr(paddle, name)
}


def dtype_name(dtype: Any) -> str:
    """The name that Paddle's own functions accept for `dtype`."""
    return _DTYPE_NAMES.get(dtype) or str(dtype).rpartition(".")[2].lower()


def untraced(function: Function) -> Function:
    """Keep `to_static` from rewriting a function that already works in both modes."""
    paddle.jit.not_to_static(function)
    return function


def operator_call(function: Function) -> Function:
    """Make Paddle 3's bytecode tracer record a function as one step, as it does its own."""
    mark = getattr(getattr(paddle.jit, "marker", None), "unified", untraced)
    mark(function)
    return function


def eager_only(function: Function) -> Function:
    """Make Paddle 3's bytecode tracer end its graph at a function, and run that as it is."""
    mark = getattr(getattr(paddle.jit, "marker", None), "force_dynamic", None)
    if mark:
        function = importlib.import_module("paddle.jit.sot.utils").no_eval_frame(function)
        mark(function)
    return untraced(function)


def load_operators(library: str) -> None:
    extension_utils.load_op_meta_info_and_register_op(library)


def append_operator(name: str, arguments: Sequence[Any]) -> list[paddle.Tensor]:
    """Add an operator to the static program that is being built."""
    if framework.in_pir_mode():
        return list(paddle._C_ops._run_custom_op(name, *arguments))
    input_names, attribute_names, output_names = extension_utils.parse_op_info(name)
    helper = LayerHelper(name)
    outputs = {output: helper.create_variable(dtype="float32") for output in output_names}
    helper.append_op(
        type=name,
        inputs={key: value for key, value in zip(input_names, arguments) if value is not None},
        outputs=outputs,
        attrs=dict(zip(attribute_names, arguments[len(input_names) :])),
    )
    return list(outputs.values())


def inputs_for_backward(inputs: list[Any], differentiable: Sequence[int]) -> list[Any]:
    """Adapt the inputs of an operator whose gradient operator has optional results.

    An absent input becomes a tensor of shape [0, 0, 0] where Paddle needs one: its programs cannot
    hold a gradient operator with an absent result, and 2.6 crashes on saving an absent input under
    non-reentrant `recompute`. The programs of 2.6 also need every gradient to be wanted, or none.
    """
    is_frozen = all(inputs[i] is None or inputs[i].stop_gradient for i in differentiable)
    if paddle.in_dynamic_mode():
        if is_frozen or not _IS_PADDLE_2:
            return inputs
        return [_eager_placeholder() if one is None else one for one in inputs]
    is_pir, inputs = framework.in_pir_mode(), list(inputs)
    if is_frozen and not is_pir:
        return inputs
    for i in differentiable:
        if inputs[i] is None:
            inputs[i] = paddle.empty([0, 0, 0])
            inputs[i].stop_gradient = is_pir
        elif inputs[i].stop_gradient and not is_pir:
            inputs[i] = paddle.assign(inputs[i])
            inputs[i].stop_gradient = False
    return inputs


@functools.cache
def _eager_placeholder() -> paddle.Tensor:
    return paddle._C_ops.empty([0, 0, 0], paddle.float32, paddle.CPUPlace())


@contextmanager
def without_amp() -> Iterator[None]:
    """`auto_cast(enable=False)` without its setting up of lists, and in 2.6's static mode too."""
    state = getattr(core, "_get_amp_attrs", framework._dygraph_tracer)()
    if state is None:
        yield
        return
    level, state._amp_level = state._amp_level, core.AmpLevel.O0
    try:
        yield
    finally:
        state._amp_level = level


def current_place() -> Any:
    return framework._current_expected_place()


def nccl_batch(group: Any) -> AbstractContextManager[None]:
    """Make the sends and receives inside one NCCL group call."""
    module = importlib.import_module("paddle.distributed.communication.batch_isend_irecv")
    batch: AbstractContextManager[None] = (
        module._coalescing_manager(group)
        if hasattr(module, "_coalescing_manager")
        else module._with_batch_p2p_guard("NCCL")
    )
    return batch


def fleet_layout() -> list[str]:
    """The kinds of parallelism, other than data parallelism, that fleet was started with."""
    state = importlib.import_module("paddle.distributed.fleet").fleet
    topology = getattr(state, "_hcg", None)
    if topology is None:
        return []
    is_v2 = state._user_defined_strategy.hybrid_configs["sharding_configs"].split_param
    sizes = {
        f"sharding V{2 if is_v2 else 1}": topology.get_sharding_parallel_world_size(),
        "tensor parallelism": topology.get_model_parallel_world_size(),
        "pipeline parallelism": topology.get_pipe_parallel_world_size(),
        "segment parallelism": topology.get_sep_parallel_world_size(),
    }
    return [name for name, size in sizes.items() if size > 1]


def all_reduce_gradients(parameters: Sequence[paddle.Tensor], group: Any, divisor: int) -> None:
    """Sum gradients over a group in fused buckets, and divide them."""
    module = importlib.import_module("paddle.distributed.fleet.utils.hybrid_parallel_util")
    module.fused_allreduce_gradients_with_group(parameters, group, scale=1 / divisor)


def optimizer_tensors(
    optimizer: Any, parameters: Sequence[paddle.Tensor]
) -> list[dict[str, paddle.Tensor]]:
    """Each parameter's live state by kind, made now if no step has made it yet.

    `state_dict` keys it by generated names, which depend on how many layers a process has made.
    """
    if getattr(optimizer, "helper", None) is None:
        optimizer.helper = LayerHelper(type(optimizer).__name__)
    with paddle.no_grad():
        optimizer._create_accumulators(framework.default_main_program().global_block(), parameters)
    prefix = f"{optimizer._name}_" if optimizer._name else ""
    found = []
    for parameter in parameters:
        master = getattr(optimizer, "_master_weights", {}).get(parameter.name)
        name = parameter.name if master is None else master.name
        state = {} if master is None else {"master_weight": master}
        for kind, tensors in optimizer._accumulators.items():
            if name in tensors:
                state[kind.removeprefix(prefix)] = tensors[name]
        found.append(state)
    return found


def keep_random_state() -> Callable[[], None]:
    """A function that puts the CPU's and the current device's generators back as they are now."""
    on_cpu, on_device = core.default_cpu_generator().get_state(), paddle.get_rng_state()

    def restore() -> None:
        paddle.set_rng_state(on_device)
        core.default_cpu_generator().set_state(on_cpu)

    return restore


def overwrite(tensor: paddle.Tensor, values: Any) -> None:
    """`set_value`, which would move to the GPU the state that Adam keeps on the CPU."""
    tensor.get_tensor().set(
        values, paddle.CPUPlace() if tensor.place.is_cpu_place() else current_place()
    )


@functools.cache
def let_data_parallel_skip_parameters() -> None:
    """`DataParallel` in 2.6 raises on a `no_sync` parameter, unless it seems frozen at the time."""
    if not _IS_PADDLE_2:
        return
    original = paddle.DataParallel.init_reducer

    def init_reducer(self: Any) -> None:
        skipped = [p for p in self.parameters() if p.trainable and getattr(p, "no_sync", False)]
        for parameter in skipped:
            parameter.trainable = False
        try:
            original(self)
        finally:
            for parameter in skipped:
                parameter.trainable = True

    paddle.DataParallel.init_reducer = init_reducer

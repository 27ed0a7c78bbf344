"""Static programs, and the tracers that build them."""

from __future__ import annotations

import functools
import importlib
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from paddle.base.layer_helper import LayerHelper

from . import IS_PADDLE_2, TENSOR_TYPES, core, dtype_name, extension_utils, framework, paddle

Function = TypeVar("Function", bound=Callable[..., Any])

_serials = itertools.count()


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
        function = unseen_by_tracer(function)
        mark(function)
    return untraced(function)


def unseen_by_tracer(function: Function) -> Function:
    """For a function that native code calls while a bytecode tracer may be taking every frame."""
    if sys.version_info >= (3, 12) and IS_PADDLE_2:  # which has no such tracer
        return function
    hidden: Function = importlib.import_module("paddle.jit.sot.utils").no_eval_frame(function)
    return hidden


def append_operator(name: str, arguments: Sequence[Any]) -> list[paddle.Tensor]:
    """Add an operator to the static program that is being built."""
    results = _append(name, arguments)
    for result in results:  # Paddle marks all of an operator's results alike
        if dtype_name(result.dtype) in {"bool", "int32", "int64"}:
            result.stop_gradient = True
    return results


def _append(name: str, arguments: Sequence[Any]) -> list[paddle.Tensor]:
    input_names, attribute_names, output_names = extension_utils.parse_op_info(name)
    # Paddle 3's bytecode tracer makes a tensor of a number that has changed between calls, on which
    # an operator would abort the process. A TypeError has it pass the number itself.
    if any(isinstance(one, TENSOR_TYPES) for one in arguments[len(input_names) :]):
        raise TypeError(f"the options of {name} must be constants")
    if framework.in_pir_mode():
        _forbid_second_derivatives()
        return list(paddle._C_ops._run_custom_op(name, *arguments))
    helper = LayerHelper(name)
    outputs = {output: helper.create_variable(dtype="float32") for output in output_names}
    helper.append_op(
        type=name,
        inputs={key: value for key, value in zip(input_names, arguments) if value is not None},
        outputs=outputs,
        attrs=dict(zip(attribute_names, arguments[len(input_names) :])),
    )
    return list(outputs.values())


@functools.cache
def _forbid_second_derivatives() -> None:
    """Paddle 3 takes the results of a custom gradient operator for constants, so a second
    derivative would silently lack their part. Once they are marked as variables, it raises."""
    original = core.call_vjp

    def call_vjp(op: Any, *arguments: Any) -> Any:
        gradients = original(op, *arguments)
        if op.name().startswith("custom_op.pmd_"):
            for gradient in itertools.chain.from_iterable(gradients):
                if gradient is not None and gradient.initialized():
                    gradient.stop_gradient = False
        return gradients

    core.call_vjp = call_vjp  # type: ignore[assignment]


def without_gradient(tensor: paddle.Tensor) -> paddle.Tensor:
    """`detach`, also while tracing. A traced `detach` shares its input's memory, which Paddle 3
    lets a later operator overwrite in place, before or while the result is read."""
    if paddle.in_dynamic_mode():
        return tensor.detach()
    if not tensor.stop_gradient:
        tensor = paddle.assign(tensor)
        tensor.stop_gradient = True
    return tensor


def give_own_shape(result: Any) -> None:
    """Mark the operator behind `result` as one whose shapes depend on its inputs' values.

    CINN's shape pass gives two custom operators the same symbolic shapes if their attributes and
    their inputs' shapes are equal. An attribute that no other operator has keeps them apart.
    """
    if framework.in_pir_mode() and -1 in result.shape:
        result.get_defining_op().set_int_attr("pmd_serial", next(_serials))


def inputs_for_backward(inputs: Sequence[Any], differentiable: Sequence[int]) -> list[Any]:
    """Adapt the traced inputs of an operator whose gradient operator has optional results.

    A static program cannot hold a gradient operator with an absent result, so a tensor of shape
    [0, 0, 0] stands in for an absent input. Paddle 2.6 also needs all gradients wanted, or none.
    """
    is_frozen = all(inputs[i] is None or inputs[i].stop_gradient for i in differentiable)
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

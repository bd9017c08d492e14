"""The two ways in which a lowering rule names what it replaces."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from gerewrite import Context, Node, Operator, Pass, Value, decline, is_replaceable, node_rule, op, require, rule

Decorator = Callable[[Callable[..., Any]], Pass]


def lowers(pattern: Callable[..., Any], **options: Any) -> Decorator:
    """A rule for a portable operator."""
    return rule(pattern, only=is_replaceable, **options)


def unfuses(*operators: Operator, in_float32: bool = False, **options: Any) -> Decorator:
    """A rule for operators that have no portable form. Its parameters are their inputs, and its keywords attributes.

    It declines a node with any other input or attribute, or with a reader of an output that the function does not
    give. With `in_float32`, float16 operands are widened and the results narrowed, as onnxruntime's kernels do inside.
    """

    def decorate(function: Callable[..., Any]) -> Pass:
        takes_context = "context" in inspect.signature(function).parameters

        @functools.wraps(function)
        def at_node(node: Node, context: Context) -> tuple[Value, ...] | None:
            # The standard has operators of the same names.
            if node.domain != operators[0].domain:
                return None
            is_half = in_float32 and any(value and value.dtype == np.float16 for value in node.inputs[:3])
            inputs = [widened(value) if value and is_half else value for value in node.inputs]
            results = _called(function, inputs, {**node.attrs, **({"context": context} if takes_context else {})})
            if is_half:
                results = [
                    cast(value, np.float16) if value and value.dtype == np.float32 else value for value in results
                ]
            found = dict(zip(node.outputs, results, strict=False))
            for output in node.outputs:
                require(found.get(output) or not output.is_read, f"its output {output.index} is not handled")
            return tuple(found.get(output) or output for output in node.outputs)

        at_node.__signature__ = inspect.signature(at_node, follow_wrapped=False)  # type: ignore[attr-defined]
        return node_rule(*operators, **options)(at_node)

    return decorate


def _called(function: Callable[..., Any], inputs: list[Value | None], attrs: dict[str, Any]) -> list[Value | None]:
    """The function's results, unless its signature has no place for an input or an attribute."""
    while inputs and inputs[-1] is None:
        inputs.pop()
    signature = inspect.signature(function)
    try:
        arguments = signature.bind(*inputs, **attrs).arguments
    except TypeError as error:
        decline(f"it has inputs or attributes that are not handled: {error}")
    for name, argument in arguments.items():
        require(argument is not None or signature.parameters[name].default is None, f"its input {name} is missing")
    results = function(*inputs, **attrs)
    return list(results) if isinstance(results, tuple) else [results]


def cast(x: Value, dtype: DTypeLike) -> Value:
    """`x` in this dtype, if it has another."""
    return x if x.dtype == dtype else op.Cast(x, to=dtype)


def widened(x: Value) -> Value:
    """A float16 value as float32, and any other as it is."""
    return cast(x, np.float32) if x.dtype == np.float16 else x


def plus(x: Value, addend: Value | None) -> Value:
    """`x` and an optional addend, such as a bias."""
    return x if addend is None else x + addend

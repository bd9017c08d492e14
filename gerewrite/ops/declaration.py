"""Declares operators. A function's signature gives the ports and the attributes.

Positional parameters are the inputs: `=None` makes one optional, and `*xs` takes any number.
Keyword-only parameters are the attributes, with their defaults. The annotations in this module say
what a port holds, and which values of an attribute are worth trying.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from gerewrite.ir.desc import Facts
from gerewrite.ir.traits import Trait
from gerewrite.ops.behavior import NOTHING_KNOWN, Behavior
from gerewrite.ops.portable import OPERATORS, REQUIRED, Body, Content, Indexing, OperatorSignature, Port, Portable
from gerewrite.ops.sites import BOOL, F32, I64, Operands

Function = TypeVar("Function", bound=Callable[..., Any])


class Tried(NamedTuple):
    """Annotates an attribute with values for `check_pass` to try. Unlike a `Literal`, it allows others too."""

    values: tuple[object, ...]


def indices(into: int, axis: int | str | None) -> Port:
    """Annotates a port whose elements index the operand at port `into`. `Indexing` has the forms of `axis`."""
    return Port("", dtype=I64, content=Content.INDICES, indexing=Indexing(into, axis))


Condition = Annotated[Facts, Port("", dtype=BOOL)]
Sizes = Annotated[Facts, Port("", dtype=I64, content=Content.SIZES)]
Scales = Annotated[Facts, Port("", dtype=F32, content=Content.SCALES)]
Flag = Literal[0, 1]
Epsilon = Annotated[float, Tried((1e-5, 1e-12, 1e-3, 0.25))]


class Native(NamedTuple):
    """An operator that only one dialect has, or the nodes of a portable one's name that are no instance of it."""

    behavior: Behavior
    # Gives the types of its results. The module that declares it says from what.
    infer: Callable[..., Any] | None
    # Its attributes, if its dialect has no schema for it.
    attributes: frozenset[str] | None


# The homes of native operators: a domain of ONNX, or GE.
ONNX, MICROSOFT, GE = "ai.onnx", "com.microsoft", "ge"
# By home and type.
NATIVES: dict[tuple[str, str], Native] = {}


def declare(
    names: str,
    traits: Trait = Trait.NONE,
    *,
    body: Body | None = None,
    outputs: str = "y",
    count_outputs: Callable[[Mapping[str, object]], int | None] | None = None,
    operands: Operands | None = None,
    in_onnx: bool = True,
    native: str | None = None,
    attributes: str | None = None,
    **known: Any,
) -> Callable[[Function], Function]:
    """Declare the operators in `names`. The decorated function maps the facts of the operands to those of the results.

    - `body` takes the same arguments, and computes the operator in simpler ones. It is written wherever a dialect or
      an opset lacks the operator.
    - `outputs` is as in "y present_key? present_value?" or "parts*". For a star, `count_outputs` tells from a call's
      attributes how many there are, or gives None.
    - `operands` grows operands that fit together, for `check_pass`. The default broadcasts them against each other.
    - `in_onnx` says that ONNX has an operator of this name, with these ports and attributes.
    - `native` is the home of an operator that is not portable. That takes none of the above, and needs no function.
    - `known` has the other fields of `Behavior`.
    """
    behavior = Behavior(traits, **known)

    def register(infer: Function) -> Function:
        if native is not None:
            listed = None if attributes is None else frozenset(attributes.split())
            NATIVES.update({(native, name): Native(behavior, infer, listed) for name in names.split()})
            return infer
        signature = signature_of(infer)
        sizes = tuple(k for k, port in enumerate(signature.ports) if port.content in (Content.SIZES, Content.SCALES))
        for name in names.split():
            OPERATORS[name] = Portable(
                name,
                signature,
                infer,
                behavior._replace(size_ports=sizes),
                body=body,
                outputs=outputs,
                count_outputs=count_outputs,
                operands=operands,
                in_onnx=in_onnx,
            )
        return infer

    for name in names.split():
        if (name in OPERATORS) if native is None else ((native, name) in NATIVES):
            raise ValueError(f"{name} is declared twice")
        if native is not None:
            NATIVES[native, name] = Native(behavior, None, None)
    return register


def declared_behavior(home: str, type: str) -> Behavior:
    """That of the portable operator of this name, or else of the native one. An unknown operator has none."""
    declared = OPERATORS.get(type) or NATIVES.get((home, type))
    return NOTHING_KNOWN if declared is None else declared.behavior


def signature_of(function: Callable[..., object], *, evaluate: bool = True) -> OperatorSignature:
    """The ports and attributes that a function's parameters stand for.

    Without `evaluate`, annotations that are strings are passed over: a plugin's may name things that it never imports.
    """
    signature = OperatorSignature([], {}, {}, {})
    for parameter in inspect.signature(function, eval_str=evaluate).parameters.values():
        name, parts = parameter.name, list(_parts(parameter.annotation))
        if parameter.kind is parameter.KEYWORD_ONLY:
            signature.defaults[name] = REQUIRED if parameter.default is parameter.empty else parameter.default
            for part in parts:
                if isinstance(part, Tried):
                    signature.tried[name] = part.values
                elif typing.get_origin(part) is Literal:
                    signature.tried[name] = signature.allowed[name] = typing.get_args(part)
        elif parameter.kind is not parameter.VAR_KEYWORD:
            port = next((part for part in parts if isinstance(part, Port)), Port(""))
            is_variadic = parameter.kind is parameter.VAR_POSITIONAL
            signature.ports.append(port._replace(name=name, optional=parameter.default is None, variadic=is_variadic))
    return signature


def _parts(annotation: object) -> Iterator[object]:
    """An annotation and all within it, so that `Sizes | None` shows what `Sizes` does."""
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)

"""Declares operators. A function's signature gives the ports and the attributes.

Positional parameters are the inputs: `=None` makes one optional, and `*xs` takes any number.
Keyword-only parameters are the attributes, with their defaults. The annotations in this module say
what a port holds, and which values of an attribute are worth trying.
"""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, TypeVar, Unpack

from gerewrite.ir.desc import Facts
from gerewrite.ir.traits import Trait
from gerewrite.ops import abstract
from gerewrite.ops.portable import (
    OPERATORS,
    REQUIRED,
    Body,
    Content,
    Indexing,
    Infer,
    OnnxName,
    OperatorSignature,
    Port,
    Portable,
)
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


class Options(TypedDict, total=False):
    """The parts of a declaration that most operators leave out."""

    # The outputs, as in "y present_key? present_value?" or "parts*". The default is one.
    outputs: str
    # For an output with a star: how many there are, given a call's attributes; None if those do not say.
    count_outputs: Callable[[Mapping[str, object]], int | None]
    # Grows operands that fit together, for `check_pass`. The default broadcasts them against each other.
    operands: Operands
    # The ONNX operator that has the same ports and attributes, if that is not the standard one of the same name:
    # "com.microsoft.FastGelu", or None for none.
    onnx: str | None


def declare(
    names: str, traits: Trait = Trait.NONE, *, body: Body | None = None, **options: Unpack[Options]
) -> Callable[[Function], Function]:
    """Declare the operators in `names`. The decorated function maps the facts of the operands to those of the results.

    `body` takes the same arguments, and computes the operator in simpler ones. It is the spelling
    wherever a dialect or an opset has no other.
    """

    def register(infer: Function) -> Function:
        signature = signature_of(infer)
        for name in names.split():
            _register(name, signature, infer, body, traits, options)
        return infer

    return register


def declare_by_body(
    name: str, traits: Trait = Trait.NONE, **options: Unpack[Options]
) -> Callable[[Function], Function]:
    """Declare an operator by its body alone. The types of its results are found by running that on types."""

    def register(body: Function) -> Function:
        def infer(*inputs: Facts | None, **attrs: object) -> list[Facts]:
            return abstract.run(lambda *operands: body(*operands, **attrs), inputs)

        _register(name, signature_of(body), infer, body, traits, options)
        return body

    return register


def _register(
    name: str, signature: OperatorSignature, infer: Infer, body: Body | None, traits: Trait, options: Options
) -> None:
    if name in OPERATORS:
        raise ValueError(f"op.{name} is declared twice")
    onnx_name = options.get("onnx", name)
    OPERATORS[name] = Portable(
        name,
        signature,
        infer,
        body=body,
        traits=traits,
        outputs=options.get("outputs", "y"),
        count_outputs=options.get("count_outputs"),
        operands=options.get("operands"),
        onnx=None if onnx_name is None else OnnxName.parse(onnx_name),
    )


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

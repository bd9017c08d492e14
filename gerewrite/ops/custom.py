"""Operators of one's own: the usual target of a fusion."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from gerewrite import registrations
from gerewrite.errors import ArgumentError, PluginError
from gerewrite.ir.attrs import plain
from gerewrite.ir.desc import Facts, TensorDesc, stated_facts
from gerewrite.ir.operator import Result, Returning
from gerewrite.ir.traits import Trait
from gerewrite.ops import abstract, numpy_types
from gerewrite.ops.behavior import Behavior
from gerewrite.ops.declaration import signature_of
from gerewrite.ops.portable import Portable, Shaped
from gerewrite.ops.sites import Operands

# The latest declaration of each domain and name. It gives the meaning of such a node in a file that holds no bodies.
DECLARED: dict[tuple[str, str], CustomOp] = {}


class CustomOp(Portable):
    """What `custom_op` makes of a function. It is the same node type in both dialects."""

    def __init__(
        self,
        function: Callable[..., Any],
        domain: str,
        version: int,
        numpy: Callable[..., Any] | None,
        shapes: Callable[..., Any] | None,
        behavior: Behavior,
        outputs: str,
        operands: Operands | None,
    ) -> None:
        name, parameters = function.__name__, inspect.signature(function).parameters.values()
        for each in parameters:
            if each.kind is each.POSITIONAL_OR_KEYWORD and each.default is not None and each.default is not each.empty:
                raise PluginError(
                    f"custom_op {name}: {each.name} is an input; put it after `*` to make it an attribute"
                )
        signature = signature_of(function, evaluate=False)
        if reserved := {"name", "outputs"} & signature.defaults.keys():
            raise PluginError(f"custom_op {name}: {min(reserved)}= is for the node, and cannot be an attribute")
        body = function if numpy is None and shapes is None else None
        super().__init__(
            name, signature, self._infer, behavior, body=body, outputs=outputs, operands=operands, domain=domain
        )
        functools.update_wrapper(self, function, updated=())
        self.version = version
        self.numpy = numpy
        self.shapes = shapes
        # Whether it takes `**attrs`, and so has every attribute.
        self._is_open = any(each.kind is each.VAR_KEYWORD for each in parameters)

    def body(self, operands: Sequence[object], attrs: Mapping[str, object]) -> list[Any]:
        results = super().body(operands, attrs)
        if results and results[0] is None:
            raise PluginError(f"custom_op {self.name} returns nothing; give it a body, numpy= or shapes=")
        return results

    def bind(self, args: Sequence[Any], attrs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        known = {*self.defaults, *(port.name for port in self.ports)}
        extra = {key: value for key, value in attrs.items() if self._is_open and key not in known}
        operands, given = super().bind(args, {key: value for key, value in attrs.items() if key not in extra})
        return operands, {**given, **{key: value for key, value in extra.items() if value is not None}}

    def complete(self, inputs: Sequence[Shaped | None], attrs: Mapping[str, Any]) -> dict[str, Any]:
        extra = {
            key: value
            for key, value in attrs.items()
            if self._is_open and not key.startswith("_") and key != "pass_name"
        }
        return {**extra, **super().complete(inputs, attrs)}

    def knows(self, attribute: str) -> bool:
        return self._is_open or super().knows(attribute)

    def __repr__(self) -> str:
        return self.name

    def _infer(self, *inputs: Facts | None, **attrs: Any) -> list[Facts]:
        if self.has_body:
            return abstract.run(lambda *operands: self.body(operands, attrs), inputs)
        if self.shapes is None:
            implementation: Any = self.numpy
            return numpy_types.probe(lambda *arrays: implementation(*arrays, **plain(attrs)), inputs)
        results = self.shapes(
            *(None if facts is None else abstract.Abstract(facts) for facts in inputs), **plain(attrs)
        )
        return [_facts_of(result) for result in (results if isinstance(results, tuple | list) else [results])]


def _facts_of(result: object) -> Facts:
    if isinstance(result, abstract.Abstract):
        return Facts(result.dtype, result.shape)
    if not isinstance(result, TensorDesc):
        raise ArgumentError(f"shapes= returns operands or TensorDescs, not {result!r:.80}")
    return stated_facts(result)


def custom_op(
    *,
    domain: str,
    version: int = 1,
    numpy: Callable[..., Any] | None = None,
    shapes: Callable[..., Any] | None = None,
    traits: Trait = Trait.NONE,
    outputs: str = "y*",
    operands: Operands | None = None,
    steps_at: Sequence[float] = (),
    inverse: Callable[[float], float] | None = None,
) -> Callable[[Callable[..., Result]], Returning[Result]]:
    """Declare an operator. Positional parameters are its inputs, keyword-only ones its attributes.

    The body gives its shapes and meaning, and is saved as an ONNX function. Where none can be
    written, `numpy=` computes it on arrays, and `shapes=` returns an operand or a `TensorDesc` for each output.
    `traits`, `outputs` and `operands` are as in the declaration of a portable operator.

    The checks cannot look into `numpy=`. So `steps_at` lists the values of an operand at which the result jumps or
    bends, and `inverse` gives the operand for a result. The checks aim inputs by them.
    """
    if not isinstance(domain, str) or domain in ("", "ai.onnx"):
        raise PluginError(f"custom_op needs a domain of your own, such as 'acme', not {domain!r}")

    def declare(function: Callable[..., Result]) -> Returning[Result]:
        behavior = Behavior(traits, steps_at=tuple(steps_at), inverse=inverse)
        op = CustomOp(function, domain, version, numpy, shapes, behavior, outputs, operands)
        registrations.add(function, lambda: registrations.assign(DECLARED, (domain, op.name), op))
        return cast("Returning[Result]", op)

    return declare

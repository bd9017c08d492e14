"""The definition of a portable operator: its ports, its attributes and the type of its result."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gerewrite.errors import ArgumentError, suggest
from gerewrite.ir.desc import DType, Facts
from gerewrite.ir.operator import Operator

Infer = Callable[..., "Facts | Sequence[Facts]"]
F = TypeVar("F", bound=Infer)

# The default of an attribute that has none.
REQUIRED: Any = object()
OPERATORS: dict[str, Portable] = {}


class Mismatch(Exception):
    """Inference found operands or attributes that the operator cannot take."""


class Inapplicable(ValueError):
    """A reader or a meaning does not cover this node, or needs to know more of its operands. That is no fault."""


class Port(NamedTuple):
    """An input of an operator. `dtype` is what a literal becomes there, if not its sibling's."""

    name: str
    optional: bool = False
    variadic: bool = False
    dtype: DType | None = None

    @classmethod
    def parse(cls, text: str) -> Port:
        """Read `x`, `bias?`, `xs*` or `shape:int64`."""
        head, _, dtype = text.partition(":")
        return cls(head.rstrip("?*"), head.endswith("?"), head.endswith("*"), np.dtype(dtype) if dtype else None)


class Portable(Operator):
    """An operator with one spelling for both dialects and every opset.

    A default may be a function of the inputs, as the strides of a Conv follow its rank; it gives
    None where it cannot tell.
    """

    def __init__(
        self,
        name: str,
        ports: Sequence[Port],
        defaults: Mapping[str, Any],
        infer: Infer,
        *,
        commutative: bool = False,
        elementwise: bool = False,
        domain: str = "",
    ) -> None:
        super().__init__(name, domain=domain)
        self.ports = tuple(ports)
        self.defaults = dict(defaults)
        self.infer = infer
        self.commutative = commutative
        self.elementwise = elementwise
        self.variadic = any(port.variadic for port in ports)

    def port(self, index: int) -> Port:
        """The port that the operand at `index` goes to."""
        return self.ports[min(index, len(self.ports) - 1)]

    def knows(self, attribute: str) -> bool:
        """Whether the operator has an attribute of this name."""
        return attribute in self.defaults

    def bind(self, args: Sequence[Any], attrs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Sort a call's arguments into one operand per port and the attributes given.

        An input may be passed by keyword, and `axes` and the like by position, as some opset does each.
        """
        operands, given = list(args), dict(attrs)
        if not self.variadic:
            for extra, key in zip(operands[len(self.ports) :], self.defaults, strict=False):
                if key not in ("axes", "perm", "split", "value") or key in given:
                    break
                given[key] = extra
                del operands[len(self.ports)]
            if len(operands) > len(self.ports):
                raise ArgumentError(f"{self!r} takes {self._usage()}, not {len(args)} operands")
            operands += [given.pop(port.name, None) for port in self.ports[len(operands) :]]
        for key in given:
            if key not in self.defaults:
                raise ArgumentError(f"{self!r} has no attribute {key!r}{suggest(key, self.defaults)}")
        return operands, {key: value for key, value in given.items() if value is not None}

    def require_operands(self, operands: Sequence[Any]) -> None:
        """Refuse a call that leaves a required input out."""
        for index, operand in enumerate(operands or [None] * len(self.ports)):
            if operand is None and not self.port(index).optional:
                raise ArgumentError(f"{self!r} takes {self._usage()}; {self.port(index).name} is missing")

    def complete(self, inputs: Sequence[Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
        """`attrs`, with every default filled in."""
        complete = {}
        for key in self.defaults:
            value = attrs.get(key)
            complete[key] = self.default(key, inputs) if value is None else value
            if complete[key] is REQUIRED:
                raise ArgumentError(f"{self!r} needs the attribute {key}=")
        return complete

    def default(self, key: str, inputs: Sequence[Any]) -> Any:
        """The default of one attribute, given the inputs as values or as facts."""
        default = self.defaults[key]
        if not callable(default):
            return default
        return default(*(None if operand is None else operand.shape for operand in inputs))

    def _usage(self) -> str:
        return f"({', '.join('*' * p.variadic + p.name + '=None' * p.optional for p in self.ports)})"


def portable(
    names: str, ports: str, *, commutative: bool = False, elementwise: bool = False, **defaults: Any
) -> Callable[[F], F]:
    """Define the operators in `names`, with the decorated function as their inference."""

    def define(infer: F) -> F:
        parsed = [Port.parse(port) for port in ports.split()]
        for name in names.split():
            OPERATORS[name] = Portable(name, parsed, defaults, infer, commutative=commutative, elementwise=elementwise)
        return infer

    return define

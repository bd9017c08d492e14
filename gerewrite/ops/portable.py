"""A portable operator: its ports, attributes, outputs and traits, the types of its results, and its body."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from gerewrite.errors import ArgumentError, suggest
from gerewrite.ir.attrs import plain
from gerewrite.ir.desc import DType, Facts
from gerewrite.ir.dims import Dim, Shape
from gerewrite.ir.operator import Operator
from gerewrite.ir.traits import Trait
from gerewrite.ops.behavior import Behavior

if TYPE_CHECKING:
    from gerewrite.ops.sites import Operands

# Both take one argument for each port, and every attribute by keyword.
Infer = Callable[..., "Facts | Sequence[Facts]"]
Body = Callable[..., Any]

# The default of an attribute that has none.
REQUIRED: Any = object()
# Attributes that some opset has as inputs, and that a call may therefore pass by position.
_POSITIONAL_ATTRIBUTES = ("axes", "perm", "split", "value")
OPERATORS: dict[str, Portable] = {}


class _Namespace:
    """Each portable operator as an attribute, for bodies and meanings. Those run after all have been declared."""

    def __getattr__(self, name: str) -> Portable:
        if name not in OPERATORS:
            raise AttributeError(f"op.{name} is not a portable operator")
        return OPERATORS[name]


op = _Namespace()


class Mismatch(Exception):
    """Inference found operands or attributes that the operator cannot take."""


class Inapplicable(ValueError):
    """A reader or a meaning does not cover this node, or needs to know more of its operands. That is no fault."""


class Content(enum.Enum):
    """What the elements at a port are. That decides which the numeric checks may draw."""

    DATA = enum.auto()
    # Sizes, bounds or axes: numbers that must stay small, and most often say how large the result is.
    SIZES = enum.auto()
    # Sizes as floating-point factors. A shape function finds those of a constant in `Facts.data`.
    SCALES = enum.auto()
    INDICES = enum.auto()


class Indexing(NamedTuple):
    """What the indices at a port point into. `axis` is a number, the name of an attribute, or None for every axis."""

    port: int
    axis: int | str | None

    def limits(self, shape: Shape, attrs: Mapping[str, Any]) -> Sequence[Dim]:
        """The sizes that the indices must stay below, given the shape of the indexed operand."""
        if self.axis is None:
            return shape
        axis = attrs.get(self.axis, 0) if isinstance(self.axis, str) else self.axis
        return shape[axis:][:1]


class Port(NamedTuple):
    """An input or an output of an operator. `dtype` is what a literal becomes there, if not its sibling's."""

    name: str
    optional: bool = False
    variadic: bool = False
    dtype: DType | None = None
    content: Content = Content.DATA
    indexing: Indexing | None = None

    @classmethod
    def parse(cls, text: str) -> Port:
        """Read `x`, `bias?`, `xs*` or `shape:int64`."""
        head, _, dtype = text.partition(":")
        return cls(head.rstrip("?*"), head.endswith("?"), head.endswith("*"), np.dtype(dtype) if dtype else None)


class Derived(NamedTuple):
    """A default that follows from the operands' shapes, as the strides of a Conv do. None if they cannot tell."""

    function: Callable[..., object]


def derived(function: Callable[..., object]) -> Any:
    """A `Derived` that a type checker takes as the default of any parameter."""
    return Derived(function)


class OperatorSignature(NamedTuple):
    """The inputs of an operator, and its attributes by name."""

    ports: list[Port]
    defaults: dict[str, Any]
    # All the values that an attribute may have, where they can be listed; and those that `check_pass` tries.
    allowed: dict[str, tuple[object, ...]]
    tried: dict[str, tuple[object, ...]]


class Shaped(Protocol):
    """A value, or the facts of one."""

    @property
    def shape(self) -> Shape | None:
        """Its dims, if its rank is known."""


class Portable(Operator):
    """An operator that is written in one way for both dialects and every opset. `ops.declaration` makes these."""

    def __init__(
        self,
        name: str,
        signature: OperatorSignature,
        infer: Infer,
        behavior: Behavior,
        *,
        body: Body | None = None,
        outputs: str = "y",
        count_outputs: Callable[[Mapping[str, object]], int | None] | None = None,
        operands: Operands | None = None,
        in_onnx: bool = False,
        domain: str = "",
    ) -> None:
        super().__init__(name, domain=domain)
        self.ports = tuple(signature.ports)
        self.defaults = MappingProxyType(signature.defaults)
        self.allowed = signature.allowed
        self.tried = signature.tried
        self.outputs = tuple(map(Port.parse, outputs.split()))
        self.infer = infer
        self.behavior = behavior
        self.traits = traits = behavior.traits
        self.operands = operands
        self.in_onnx = in_onnx
        self.has_body = body is not None
        self._body = body
        self._count_outputs = count_outputs
        # These follow from the rest. They are stored because matching and inference ask at every node.
        self.commutative = Trait.COMMUTATIVE in traits
        self.elementwise = Trait.ELEMENTWISE in traits
        self.variadic = any(port.variadic for port in self.ports)
        self.has_variadic_output = any(port.variadic for port in self.outputs)
        self.has_optional_output = any(port.optional for port in self.outputs)
        self._required_outputs = sum(not port.optional for port in self.outputs)
        self.reads_scales = any(port.content is Content.SCALES for port in self.ports)

    def body(self, operands: Sequence[object], attrs: Mapping[str, object]) -> list[Any]:
        """Build what the operator computes, on whatever the operands are. Returns every output."""
        if self._body is None:
            raise Inapplicable(f"{self!r} has no body")
        results = self._body(*operands, **plain(attrs))
        return list(results) if isinstance(results, tuple | list) else [results]

    def output_count(self, attrs: Mapping[str, object], asked: int | None = None) -> int | None:
        """How many outputs a call has, if that is known. Optional ones are left out unless `outputs=` has `asked`."""
        if self.has_variadic_output:
            counted = self._count_outputs(attrs) if self._count_outputs else None
            return counted or asked
        required = self._required_outputs
        if asked is None or not self.has_optional_output:
            return required
        if not required <= asked <= len(self.outputs):
            raise ArgumentError(f"{self!r} has from {required} to {len(self.outputs)} outputs, not {asked}")
        return asked

    def asking_for(self, count: int) -> dict[str, int]:
        """The keywords with which a call gets the outputs of a node that has `count`."""
        if self.has_variadic_output:
            return {"outputs": count}
        return {"outputs": min(count, len(self.outputs))} if self.has_optional_output else {}

    def port(self, index: int) -> Port:
        """The port that the operand at `index` goes to."""
        return self.ports[min(index, len(self.ports) - 1)]

    def knows(self, attribute: str) -> bool:
        """Whether the operator has an attribute of this name."""
        return attribute in self.defaults

    def allows(self, attrs: Mapping[str, object]) -> bool:
        """Whether each attribute whose values are listed has one of them."""
        return all(attrs.get(key) is None or attrs[key] in values for key, values in self.allowed.items())

    def bind(self, args: Sequence[Any], attrs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        """Sort a call's arguments into one operand per port and the attributes given.

        An input may be passed by keyword, and `axes` and the like by position, as some opset does each.
        """
        if not attrs and len(args) == len(self.ports):
            return list(args), {}
        operands, given = list(args), dict(attrs)
        if not self.variadic:
            for extra, key in zip(operands[len(self.ports) :], self.defaults, strict=False):
                if key not in _POSITIONAL_ATTRIBUTES or key in given:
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

    def require_operands(self, operands: Sequence[object]) -> None:
        """Refuse a call that leaves a required input out."""
        for index, operand in enumerate(operands or [None] * len(self.ports)):
            if operand is None and not self.port(index).optional:
                raise ArgumentError(f"{self!r} takes {self._usage()}; {self.port(index).name} is missing")

    def complete(self, inputs: Sequence[Shaped | None], attrs: Mapping[str, Any]) -> dict[str, Any]:
        """`attrs`, with every default filled in."""
        complete = {}
        for key in self.defaults:
            value = attrs.get(key)
            complete[key] = self.default(key, inputs) if value is None else value
            if complete[key] is REQUIRED:
                raise ArgumentError(f"{self!r} needs the attribute {key}=")
        return complete

    def default(self, key: str, inputs: Sequence[Shaped | None]) -> Any:
        """The default of one attribute, given the inputs as values or as facts."""
        default = self.defaults[key]
        if not isinstance(default, Derived):
            return default
        return default.function(*(None if operand is None else operand.shape for operand in inputs))

    def _usage(self) -> str:
        return f"({', '.join(map(_as_parameter, self.ports))})"


def _as_parameter(port: Port) -> str:
    if port.variadic:
        return f"*{port.name}"
    return f"{port.name}=None" if port.optional else port.name

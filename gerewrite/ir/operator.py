"""Operators as callable handles, and the arithmetic that is shorthand for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar, cast

from gerewrite.errors import ArgumentError
from gerewrite.ir import protocols
from gerewrite.ir.traits import Trait

if TYPE_CHECKING:
    from gerewrite.ir.value import Value

Result = TypeVar("Result")

# Where `op.X(...)` builds while a pass, a rule or a trace is running.
active_builder: ContextVar[protocols.Builder | None] = ContextVar("gerewrite.builder", default=None)


@contextmanager
def building(builder: protocols.Builder | None) -> Iterator[None]:
    """Have `op.X(...)` build with `builder` in the block."""
    token = active_builder.set(builder)
    try:
        yield
    finally:
        active_builder.reset(token)


class Operator:
    """A portable operator, or with `dialect` set, a native one. Calling it builds a node."""

    # Whether it works element by element, with NumPy's broadcasting.
    elementwise = False
    traits = Trait.NONE

    def __init__(self, name: str, dialect: str | None = None, domain: str = "", version: int = 1) -> None:
        self.name = name
        self.dialect = dialect
        self.domain = domain
        # The version at which an ONNX model imports `domain`, if it does not yet.
        self.version = version

    def __call__(self, *args: Any, **attrs: Any) -> Any:
        builder = active_builder.get()
        for arg in (*args, *attrs.values()):
            if isinstance(arg, Operand):
                builder = arg._builder(builder)
        if builder is None:
            raise ArgumentError(f"{self!r}(...) needs a value of some graph among its operands")
        return builder.call(self, args, attrs)

    def __repr__(self) -> str:
        return ".".join(filter(None, ("op", self.dialect, self.domain, self.name)))


class Returning(Operator, Generic[Result]):
    """For type checkers only: an operator whose call gives a `Result`."""

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **attrs: Any) -> Result: ...


class Call(NamedTuple):
    """A node, seen as an application of some operator."""

    inputs: Sequence[Value | None]
    attrs: Mapping[str, Any]


class Operand:
    """Something that operators apply to: a value of a graph, or a tracer's stand-in for one."""

    __slots__ = ()
    # Makes `array + value` call `__radd__`, not loop over the array.
    __array_ufunc__ = None

    def _builder(self, proposed: protocols.Builder | None) -> protocols.Builder | None:
        """The builder for a call that has this operand, given the one proposed so far."""
        return proposed

    def _apply(self, name: str, *args: Any) -> Self:
        return cast("Self", protocols.services().operator(name)(*args))

    def __add__(self, other: Any) -> Self:
        return self._apply("Add", self, other)

    def __radd__(self, other: Any) -> Self:
        return self._apply("Add", other, self)

    def __sub__(self, other: Any) -> Self:
        return self._apply("Sub", self, other)

    def __rsub__(self, other: Any) -> Self:
        return self._apply("Sub", other, self)

    def __mul__(self, other: Any) -> Self:
        return self._apply("Mul", self, other)

    def __rmul__(self, other: Any) -> Self:
        return self._apply("Mul", other, self)

    def __truediv__(self, other: Any) -> Self:
        return self._apply("Div", self, other)

    def __rtruediv__(self, other: Any) -> Self:
        return self._apply("Div", other, self)

    def __pow__(self, other: Any) -> Self:
        return self._apply("Pow", self, other)

    def __rpow__(self, other: Any) -> Self:
        return self._apply("Pow", other, self)

    def __matmul__(self, other: Any) -> Self:
        return self._apply("MatMul", self, other)

    def __rmatmul__(self, other: Any) -> Self:
        return self._apply("MatMul", other, self)

    def __neg__(self) -> Self:
        return self._apply("Neg", self)

"""Grows a graph from a pattern.

Each term is asked for a value of some type. A capture becomes exactly that. An operator's
declaration says which operands would give it; `ops/sites.py` has what it can ask.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from gerewrite.dialects.onnx import tensors
from gerewrite.dialects.onnx.schemas import schema_of
from gerewrite.ir.desc import Array, DType
from gerewrite.ir.dims import Dim, Shape
from gerewrite.ir.operator import Operator
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS
from gerewrite.ops.portable import REQUIRED, Content, Derived, Portable
from gerewrite.ops.sites import I64, Operands, OperandSource, Type, Unbuildable, broadcast_operands, numbers_of
from gerewrite.rewrite.terms import Apply, Capture, Keyword, Literal, Named, OneOf, Output, Term
from gerewrite.testing import ge_operands
from gerewrite.testing.sketch import DTYPES, Sketch

T = TypeVar("T")
_NEWEST_OPSET = 23
_FACTORS = (0.5, 1.0, 2.0, 0.0, 0.01, -0.5)
# What to try for an attribute that no declaration describes, by its name.
_BY_NAME: dict[str, Sequence[object]] = {
    "approximate": ("none", "tanh"),
    "epsilon": (1e-5, 1e-12, 1e-3, 0.25),
    "keepdims": (1, 0),
    **dict.fromkeys(("exclusive", "reverse", "largest", "select_last_index"), (0, 1)),
}


class Grower:
    """Builds one instance of a pattern."""

    def __init__(self, sketch: Sketch) -> None:
        self.sketch = sketch
        # What each capture stands for: a value, or an attribute.
        self.bound: dict[object, Any] = {}
        self.earlier: dict[str, Any] = {}
        self.results: dict[Apply, Sequence[Value]] = {}
        self._keys: dict[Term, str] = {}

    def key(self, term: Term) -> str:
        """A name for a term's decisions."""
        if term not in self._keys:
            stem = str(term) if isinstance(term, Apply) else "alternative"
            self._keys[term] = f"{stem}{sum(key.startswith(stem) for key in self._keys.values())}"
        return self._keys[term]

    def resolve(self, term: Term | None) -> Term | None:
        """The term that stands in a place, once an alternative has been chosen."""
        while isinstance(term, OneOf | Named | Keyword):
            term = self.sketch.choices.pick(self.key(term), term.parts) if isinstance(term, OneOf) else term.parts[0]
        return None if isinstance(term, Literal) and term.value is None else term

    def grow(self, term: Term | None, want: Type, *, positive: bool = False, const: float = 0.35) -> Value:
        """A value for a term: of the wanted type where that is up to us."""
        term = self.resolve(term)
        if isinstance(term, Capture):
            value = self.bound.get(term.key)
            if not isinstance(value, Value):
                value = self.bound[term.key] = self.sketch.leaf(_name(term), want, positive=positive, const=const)
            return value
        if isinstance(term, Literal):
            return self.sketch.graph.add_const(np.asarray(term.value).astype(want.dtype))
        apply, index = (term.apply, term.index) if isinstance(term, Output) else (term, 0)
        if not isinstance(apply, Apply):
            raise Unbuildable
        if apply not in self.results:
            self.results[apply] = _PatternSite(self, apply).build(want)
        if index >= len(self.results[apply]):
            raise Unbuildable
        return self.results[apply][index]


class _PatternSite(OperandSource):
    """One operator of the pattern. `OperandSource` documents the methods."""

    def __init__(self, grower: Grower, term: Apply) -> None:
        self._grower, self._sketch, self._choices = grower, grower.sketch, grower.sketch.choices
        self._term, self._op, self._key = term, term.op, grower.key(term)
        self._terms, self._given = list(term.inputs), dict(term.attrs)
        if (portable := _spelled_as(term.op, self._given)) is not None:
            self._op = portable
            self._terms, self._given = portable.bind(self._terms, self._given)
        if (at := term.variadic) is not None and (each := self._terms[at]) is not None:
            count = self._choices.pick("repeats", (2, 1, 3), (3, 1, 2))
            self._terms[at : at + 1] = [each.instance(k) for k in range(count)]
        self._inputs: dict[int, Value] = {}
        self._attrs: dict[str, Any] = {}
        self._omitted: set[int] = set()
        self.earlier = grower.earlier
        self.ports = range(len(self._terms))
        self.output_count = term.count

    def build(self, want: Type) -> Sequence[Value]:
        """Grow the operands, and add the node."""
        op = self._op
        if op.name == "Const" and not op.domain:
            return [self._const(want)]
        if op is OPERATORS["Data"]:
            return [self._sketch.input(self._key.lower(), want)]
        (self._declared_operands() or self._any_operands)(self, want)
        self._settle_other_attributes()
        if op is OPERATORS["Cast"] and isinstance(code := self._attrs.get("to"), int):
            # The pattern has `op.onnx.Cast`, with ONNX's number for the dtype.
            self._attrs["to"] = tensors.DTYPES[code]
        inputs = [self._inputs.get(port) for port in range(max(self._inputs, default=-1) + 1)]
        if inputs and inputs[0] is not None:
            _require_onnx_takes(op, inputs[0].dtype)
        if self.output_count and (not isinstance(op, Portable) or op.has_optional_output):
            self._attrs["outputs"] = self.output_count
        result = op(*inputs, **self._attrs)
        return result if isinstance(result, tuple) else (result,)

    def _declared_operands(self) -> Operands | None:
        if isinstance(self._op, Portable):
            return self._op.operands
        return ge_operands.operands_of(self._op.name) if self._op.dialect == "ge" else None

    def _any_operands(self, site: OperandSource, want: Type) -> None:
        """The data broadcasts together. Each size is 1, and each index 0."""
        op, data = self._op, []
        for index in self.ports:
            port = op.port(index) if isinstance(op, Portable) else None
            if port is None or port.content is Content.DATA:
                data.append(index)
            else:
                site.constant(index, [int(port.content is not Content.INDICES)], port.dtype or I64)
        if data:
            broadcast_operands(site, Type(want.dtype, site.with_rank(want.shape, 0)), data)

    def _const(self, want: Type) -> Value:
        type = Type(want.dtype, tuple(numbers_of(want.shape)))
        array = self.attr("value", lambda: self.array("value", type))
        return self._sketch.graph.add_const(self._sketch.array(self._key, type) if array is None else array)

    def _settle_other_attributes(self) -> None:
        """Those that the pattern names, or leaves open, and the operator's own function has not settled."""
        keys = list(self._given)
        if self._term.rest is not None and isinstance(self._op, Portable):
            keys += self._op.defaults
        for key in keys:
            if key not in self._attrs and (options := self._options(key)):
                self.attr(key, options)

    def _options(self, key: str) -> Sequence[object]:
        if (fixed := self.fixed(key)) is not None:
            return [fixed]
        default, is_named = None, key in self._given
        if isinstance(self._op, Portable):
            if key in self._op.tried:
                return self._op.tried[key]
            default = self._op.defaults.get(key)
        if key in _BY_NAME:
            return _BY_NAME[key]
        if isinstance(default, float) or (is_named and key.endswith(("alpha", "beta", "scale", "slope", "value"))):
            return _FACTORS
        if key.startswith(("adj_", "transpose_", "keep_")):
            return False, True
        if not is_named:
            return ()
        return [1 if default is None or default is REQUIRED or isinstance(default, Derived) else default]

    def _operand_term(self, port: int) -> Term | None:
        return self._grower.resolve(self._terms[port]) if port < len(self._terms) else None

    def _is_unbound(self, term: Term | None) -> bool:
        return isinstance(term, Capture) and term.key not in self._grower.bound

    def _is_any_constant(self, term: Term | None) -> bool:
        """Whether a term is a Const that has not been made yet, and whose value the pattern leaves open."""
        if not isinstance(term, Apply) or term.op.name != "Const" or term in self._grower.results:
            return False
        return not isinstance(term.attrs.get("value"), Literal)

    def pick(self, name: str, options: Sequence[T], weights: Sequence[float] | None = None) -> T:
        return self._choices.pick(f"{self._key}.{name}", options, weights)

    def weighted(self, name: str, options: Mapping[T, float], *, shared: bool = False) -> T:
        return self._choices.weighted(name if shared else f"{self._key}.{name}", options)

    def maybe(self, name: str, chance: float) -> bool:
        return self._choices.maybe(f"{self._key}.{name}", chance)

    def some_dtype(self) -> DType:
        return self._choices.weighted("dtype", DTYPES)

    def dim(self, name: str, *, least: int = 0, shared: bool = False) -> Dim:
        return self._sketch.dim(name if shared else f"{self._key}.{name}", least=least)

    def shape(self, name: str, rank: int) -> Shape:
        return self._sketch.shape(f"{self._key}.{name}", rank)

    def with_rank(self, shape: Shape, least: int, most: int | None = None) -> Shape:
        for key in ("axis", "axes"):
            fixed = self.fixed(key)
            if fixed is not None and not isinstance(fixed, Value):
                least = max([least, *(axis + 1 if axis >= 0 else -axis for axis in np.ravel(fixed).tolist())])
        shape = (*self.shape("more", max(least - len(shape), 0)), *shape)
        return shape if most is None or len(shape) <= most else shape[len(shape) - most :]

    def broadcastable(self, name: str, shape: Shape, *, may_widen: bool = True) -> Shape:
        return self._sketch.broadcastable(f"{self._key}.{name}", shape, may_widen=may_widen)

    def array(self, name: str, type: Type) -> Array:
        return self._sketch.array(f"{self._key}.{name}", type)

    def has(self, port: int) -> bool:
        term = self._operand_term(port)
        if isinstance(term, Capture) and term.optional and self._is_unbound(term):
            return port not in self._omitted and self._choices.maybe(f"{term.key}.present", 0.6)
        return term is not None

    def omit(self, port: int) -> None:
        self._omitted.add(port)

    def is_free(self, port: int) -> bool:
        term = self._operand_term(port)
        return isinstance(term, Literal) or self._is_unbound(term) or self._is_any_constant(term)

    def rigid_first(self, ports: Sequence[int]) -> list[int]:
        return sorted(ports, key=lambda port: (self._freedom(self._operand_term(port)), port))

    def _freedom(self, term: Term | None) -> int:
        """A value that exists cannot adapt, an operator partly can, a new capture wholly, and a number to anything."""
        if isinstance(term, Literal):
            return 3
        if isinstance(term, Capture):
            return 2 if self._is_unbound(term) else 0
        return 1

    def literal(self, port: int) -> Any:
        term, fixed = self._operand_term(port), None
        if isinstance(term, Literal):
            fixed = term.value
        elif isinstance(term, Capture) and isinstance(bound := self._grower.bound.get(term.key), Value):
            fixed = bound.const
        return None if fixed is None else np.asarray(fixed).tolist()

    def operand(
        self, port: int, dtype: DType, shape: Sequence[Dim], *, positive: bool = False, const: float = 0.35
    ) -> Type:
        want = Type(dtype, tuple(shape))
        if not self.has(port):
            return want
        value = self._inputs[port] = self._grower.grow(self._terms[port], want, positive=positive, const=const)
        if value.dtype is None or value.shape is None:
            raise Unbuildable
        return Type(value.dtype, value.shape)

    def constant(self, port: int, numbers: Any, dtype: DType = I64) -> None:
        if not self.has(port):
            return
        term, array = self._operand_term(port), np.asarray(numbers, dtype)
        if isinstance(term, Capture) and self._is_unbound(term):
            self._grower.bound[term.key] = self._sketch.graph.add_const(array)
        self._inputs[port] = self._grower.grow(term, Type(dtype, array.shape))

    def fixed(self, key: str) -> Any:
        term = self._grower.resolve(self._given.get(key))
        if isinstance(term, Literal):
            return term.value
        return self._grower.bound.get(term.key) if isinstance(term, Capture) else None

    def attr(self, key: str, options: Callable[[], Any] | Sequence[Any], default: Any = None) -> Any:
        term, value = self._grower.resolve(self._given.get(key)), self.fixed(key)
        is_required = isinstance(self._op, Portable) and self._op.defaults.get(key) is REQUIRED
        is_open = term is not None or is_required or (self._term.rest is not None and self.maybe(f"{key}.set", 0.55))
        if value is None and is_open:
            value = options() if callable(options) else self.pick(key, options)
            if isinstance(term, Capture):
                self._grower.bound[term.key] = value
        if value is None:
            return default
        self._attrs[key] = self.earlier[key] = value
        return value

    def set_attr(self, key: str, value: Any) -> None:
        self._attrs[key] = value

    def axis(self, key: str, rank: int, default: int | None = None) -> int:
        if not rank:
            raise Unbuildable
        return int(self.attr(key, lambda: self.some_axis(key, rank), default) or 0) % rank

    def some_axis(self, name: str, rank: int) -> int:
        earlier = self.earlier.get("axis")
        if isinstance(earlier, int) and -rank <= earlier < rank and self.maybe(f"{name}.echo", 0.4):
            return earlier
        axis = self.pick(name, range(rank))
        return axis - rank if self.maybe(f"{name}.negative", 0.35) else axis

    def some_axes(self, name: str, among: Sequence[int], rank: int) -> list[int]:
        if not among:
            raise Unbuildable
        earlier = self.earlier.get("axes")
        fits = isinstance(earlier, list) and all(-rank <= axis < rank and axis % rank in among for axis in earlier)
        if fits and self.maybe(f"{name}.echo", 0.4):
            return list(self.earlier["axes"])
        count = self.pick(f"{name}.count", (1, 2, 3), (6, 3, 1))
        axes = dict.fromkeys(self.pick(f"{name}.{k}", among) for k in range(count))
        return [axis - rank if self.maybe(f"{name}.{k}.negative", 0.3) else axis for k, axis in enumerate(axes)]


def _name(capture: Capture) -> str:
    return capture.key if isinstance(capture.key, str) else "".join(map(str, capture.key))


def _spelled_as(native: Operator, attrs: Mapping[str, Term]) -> Portable | None:
    """The portable operator that is written as this ONNX one, in the form that each opset has."""
    portable = OPERATORS.get(native.name) if native.dialect == "onnx" and not native.domain else None
    if portable is None or not attrs.keys() <= {*portable.defaults, *(port.name for port in portable.ports)}:
        return None
    return portable


def _require_onnx_takes(op: Operator, dtype: DType | None) -> None:
    """GE's prototypes here have no dtypes, so an operator is held to those that it takes in ONNX."""
    type = "Gemm" if op.name == "Linear" else op.name
    schema = None if op.domain else schema_of(type, "", _NEWEST_OPSET)
    if schema and schema.input_types and dtype not in schema.input_types[0][1]:
        raise Unbuildable(f"{op.name} does not take {dtype}")

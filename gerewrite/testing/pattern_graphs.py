"""Grows a graph from a pattern.

Each term is asked for a value of some type. A capture becomes exactly that. An operator's recipe
asks its operands for what would give it, and then fits the rest to what they really are.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.onnx.schemas import schema_of
from gerewrite.ir.desc import DType
from gerewrite.ir.dims import Shape
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS
from gerewrite.ops.portable import REQUIRED, Derived, Portable
from gerewrite.rewrite.terms import Apply, Capture, Keyword, Literal, Named, OneOf, Output, Term
from gerewrite.testing.sketch import I64, Sketch, Type, Unbuildable

_NEWEST_OPSET = 23
Recipe = Callable[["Site", Type], Any]


class Grower:
    """Builds one instance of a pattern."""

    def __init__(self, sketch: Sketch, recipes: Mapping[str, Recipe]) -> None:
        self.sketch = sketch
        self._recipes = recipes
        self.bound: dict[Any, Any] = {}
        self.results: dict[Apply, Sequence[Value]] = {}
        # The last value drawn for each attribute, which the next operator may echo or invert.
        self.earlier: dict[str, Any] = {}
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

    def grow(self, term: Term | None, want: Type, **leaf: Any) -> Value:
        """A value for a term: of the wanted type where that is up to us."""
        term = self.resolve(term)
        if isinstance(term, Capture):
            if not isinstance(self.bound.setdefault(term.key, None), Value):
                self.bound[term.key] = self.sketch.leaf(_name(term), want, **leaf)
            return self.bound[term.key]  # type: ignore[no-any-return]
        if isinstance(term, Literal):
            return self.sketch.graph.add_const(np.asarray(term.value).astype(want.dtype))
        apply, index = (term.apply, term.index) if isinstance(term, Output) else (term, 0)
        if not isinstance(apply, Apply):
            raise Unbuildable
        if apply not in self.results:
            site = Site(self, apply)
            result = self._recipes.get(site.name, self._recipes["*"])(site, want)
            self.results[apply] = result if isinstance(result, tuple) else (result,)
        if index >= len(self.results[apply]):
            raise Unbuildable
        return self.results[apply][index]


class Site:
    """One operator of the pattern, while its recipe runs."""

    def __init__(self, grower: Grower, term: Apply) -> None:
        self.grower, self.sketch, self.choices = grower, grower.sketch, grower.sketch.choices
        self.term, self.op, self.key = term, term.op, grower.key(term)
        self.terms, self.given = list(term.inputs), dict(term.attrs)
        twin = None if self.op.domain or isinstance(self.op, Portable) else OPERATORS.get(self.op.name)
        if (
            twin is not None
            and self.op.dialect == "onnx"
            and self.given.keys() <= {*twin.defaults, *(port.name for port in twin.ports)}
        ):
            # The portable operator is spelled as this native one, in the form that each opset has.
            self.op, (self.terms, self.given) = twin, twin.bind(self.terms, self.given)
        self.name = (
            f"ge.{self.op.name}"
            if self.op.dialect == "ge"
            else self.op.name
            if isinstance(self.op, Portable) and not self.op.domain
            else "*"
        )
        if (at := term.variadic) is not None and (each := self.terms[at]) is not None:
            count = self.choices.pick("repeats", (2, 1, 3), (3, 1, 2))
            self.terms[at : at + 1] = [each.instance(k) for k in range(count)]
        self.inputs: dict[int, Value | None] = {}
        self.attrs: dict[str, Any] = {}

    def has(self, port: int) -> bool:
        """Whether a port is connected in this instance."""
        term = self.grower.resolve(self.terms[port]) if port < len(self.terms) else None
        if isinstance(term, Capture) and term.optional and term.key not in self.grower.bound:
            return self.choices.maybe(f"{term.key}.present", 0.6)
        return term is not None

    def is_free(self, port: int) -> bool:
        """Whether an operand can be given any type."""
        term = self.grower.resolve(self.terms[port])
        return isinstance(term, Literal) or (isinstance(term, Capture) and term.key not in self.grower.bound)

    def rigid_first(self, ports: Sequence[int]) -> list[int]:
        """The ports, ordered so that those which can adapt come last."""
        terms = [self.grower.resolve(self.terms[port]) for port in ports]
        ranks = [
            2 * isinstance(term, Literal) + self.is_free(port) - (isinstance(term, Capture) and not self.is_free(port))
            for port, term in zip(ports, terms, strict=True)
        ]
        return [port for _, port in sorted(zip(ranks, ports, strict=True))]

    def operand(self, port: int, dtype: DType, shape: Sequence[Any], **leaf: Any) -> Type:
        """Grow an operand if it is connected, and return the type that it got."""
        if not self.has(port):
            return Type(dtype, tuple(shape))
        value = self.inputs[port] = self.grower.grow(self.terms[port], Type(dtype, tuple(shape)), **leaf)
        if value.dtype is None or value.shape is None:
            raise Unbuildable
        return Type(value.dtype, value.shape)

    def literal(self, port: int) -> Any:
        """What the pattern fixes an operand to, if it does."""
        term = self.grower.resolve(self.terms[port]) if port < len(self.terms) else None
        bound = self.grower.bound.get(term.key) if isinstance(term, Capture) else None
        fixed = term.value if isinstance(term, Literal) else bound.const if isinstance(bound, Value) else None
        return None if fixed is None else np.asarray(fixed).tolist()

    def integers(self, port: int, numbers: Any, dtype: DType = I64) -> None:
        """Give a port that takes a shape, indices or bounds these numbers, unless the pattern says what it is."""
        if not self.has(port):
            return
        term, array = self.grower.resolve(self.terms[port]), np.asarray(numbers, dtype)
        if isinstance(term, Capture) and term.key not in self.grower.bound:
            self.grower.bound[term.key] = self.sketch.graph.add_const(array)
        self.inputs[port] = self.grower.grow(term, Type(dtype, array.shape))

    def fixed(self, key: str) -> Any:
        """The value that an attribute must have, if that is known before the operands are."""
        term = self.grower.resolve(self.given.get(key))
        return (
            term.value
            if isinstance(term, Literal)
            else self.grower.bound.get(term.key)
            if isinstance(term, Capture)
            else None
        )

    def attr(self, key: str, draw: Callable[[str], Any] | Sequence[Any], default: Any = None) -> Any:
        """An attribute: as the pattern has it, drawn if it is captured, and else `default`. Returns it."""
        term, value = self.grower.resolve(self.given.get(key)), self.fixed(key)
        is_required = isinstance(self.op, Portable) and self.op.defaults.get(key) is REQUIRED
        is_open = (
            term is not None
            or is_required
            or (self.term.rest is not None and self.choices.maybe(f"{self.key}.{key}.set", 0.55))
        )
        if value is None and is_open:
            value = draw(f"{self.key}.{key}") if callable(draw) else self.choices.pick(f"{self.key}.{key}", draw)
            if isinstance(term, Capture):
                self.grower.bound[term.key] = value
        if value is not None:
            self.attrs[key] = self.grower.earlier[key] = value
        return default if value is None else value

    def axis(self, key: str, rank: int, default: int | None = None) -> int:
        """An axis attribute, spelled from either end. Returns it counted from the front."""
        if not rank:
            raise Unbuildable
        return int(self.attr(key, lambda name: self.some_axis(name, rank), default) or 0) % rank

    def some_axis(self, key: str, rank: int) -> int:
        """Any axis; often the one that the previous operator had."""
        earlier = self.grower.earlier.get("axis")
        if isinstance(earlier, int) and -rank <= earlier < rank and self.choices.maybe(f"{key}.echo", 0.4):
            return earlier
        return self.choices.pick(key, range(rank)) - rank * self.choices.maybe(f"{key}.negative", 0.35)

    def some_axes(self, key: str, among: Sequence[int], rank: int) -> list[int]:
        """One or more distinct axes, in any order."""
        if not among:
            raise Unbuildable
        earlier = self.grower.earlier.get("axes")
        if (
            isinstance(earlier, list)
            and all(-rank <= a < rank and a % rank in among for a in earlier)
            and self.choices.maybe(f"{key}.echo", 0.4)
        ):
            return list(earlier)
        count = self.choices.pick(f"{key}.count", (1, 2, 3), (6, 3, 1))
        axes = dict.fromkeys(self.choices.pick(f"{key}.{k}", among) for k in range(count))
        return [axis - rank * self.choices.maybe(f"{key}.{k}.negative", 0.3) for k, axis in enumerate(axes)]

    def with_rank(self, shape: Shape, least: int, most: int | None = None) -> Shape:
        """A shape like this one, whose rank also fits the axes that the pattern names."""
        named = [
            axis
            for key in ("axis", "axes")
            if (fixed := self.fixed(key)) is not None and not isinstance(fixed, Value)
            for axis in np.ravel(fixed)
        ]
        least = (
            least
            if self.name.endswith("Unsqueeze")
            else max([least, *(axis + 1 if axis >= 0 else -axis for axis in named)])
        )
        shape = (*self.sketch.shape(f"{self.key}.more", max(least - len(shape), 0)), *shape)
        return shape if most is None or len(shape) <= most else shape[len(shape) - most :]

    def finish(self, **extra: Any) -> Any:
        """Add the node. Attributes that no recipe has set are varied by the type of their default."""
        defaults = self.op.defaults if isinstance(self.op, Portable) else {}
        for key in (*self.given, *(defaults if self.term.rest is not None else ())):
            if key not in self.attrs and (
                options := _variations(key, defaults.get(key), self.fixed(key), key in self.given)
            ):
                self.attr(key, options)
        inputs = [self.inputs.get(port) for port in range(max(self.inputs, default=-1) + 1)]
        # GE's prototypes here have no dtypes, so an operator is held to those that it takes in ONNX.
        schema = (
            None if self.op.domain else schema_of({"Linear": "Gemm"}.get(self.op.name, self.op.name), "", _NEWEST_OPSET)
        )
        if (
            schema
            and schema.input_types
            and inputs
            and inputs[0] is not None
            and inputs[0].dtype not in schema.input_types[0][1]
        ):
            raise Unbuildable(f"{self.op.name} does not take {inputs[0].dtype}")
        count = {"outputs": self.term.count} if self.term.count and not isinstance(self.op, Portable) else {}
        return self.op(*inputs, **{**extra, **self.attrs, **count})


def _name(capture: Capture) -> str:
    return capture.key if isinstance(capture.key, str) else "".join(map(str, capture.key))


def _variations(key: str, default: Any, fixed: Any, is_named: bool) -> Sequence[Any]:
    known: dict[str, Sequence[Any]] = {
        "approximate": ("none", "tanh"),
        "epsilon": (1e-5, 1e-12, 1e-3, 0.25),
        "keepdims": (1, 0),
    }
    if fixed is not None or key in known:
        return known.get(key, [fixed])
    if isinstance(default, float) or (is_named and key.endswith(("alpha", "beta", "scale", "slope", "value"))):
        return (0.5, 1.0, 2.0, 0.0, 0.01, -0.5)
    if key.startswith(("adj_", "transpose_", "keep_")) or key in (
        "exclusive",
        "reverse",
        "largest",
        "select_last_index",
    ):
        return (False, True) if "_" in key and key != "select_last_index" else (0, 1)
    return [1 if default is None or default is REQUIRED or isinstance(default, Derived) else default] * is_named

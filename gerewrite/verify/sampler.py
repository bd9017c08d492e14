"""Seeded inputs for a region. They probe what rewrites get wrong, within what its operators accept."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from gerewrite.dialects.onnx import natives
from gerewrite.ir import order
from gerewrite.ir.desc import Array, DType, Facts, is_float
from gerewrite.ir.dims import Dim, is_unknown, substitute
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.verify.sizes import Sizes

_finfo: Any = ml_dtypes.finfo


class Kind(NamedTuple):
    """One distribution. Each keeps to one scale, so that small elements do not hide behind large ones."""

    name: str
    scale: float = 1.0


ORDINARY, POSITIVE, ROUND, ZERO = Kind("ordinary", 2), Kind("positive"), Kind("round"), Kind("zero", 0)
SMALL, TINY, LARGE, HUGE = Kind("small", 1e-3), Kind("tiny", 1e-6), Kind("large", 30), Kind("huge", 1e4)
NAN, INFINITE = Kind("NaN"), Kind("infinite")
# One row of -inf, as in an attention mask for a token of padding.
MASKED = Kind("masked")
# The same with the least finite number, as most exporters write it.
MASKED_FINITELY = Kind("finitely masked")
# Masks of bools or integers: nothing set, everything set, and some of each.
ALL_FALSE, ALL_TRUE, BINARY = Kind("all-false", 0), Kind("all-true"), Kind("binary")
# Large, but no larger than the activations of real models. Only an overflow counts on these.
OVERFLOWING = Kind("fairly large", 100)
# A large mean with little spread, at which a variance from E[x²] - E[x]² turns negative. Only a NaN counts here too.
OFFSET = Kind("nearly equal", 100)
# Ordinary, but with elements at a constant of the region, or with those that the solver has chosen.
DIRECTED, SOLVED = Kind("directed", 2), Kind("solved", 2)
# Not drawn at all, but a user's own.
GIVEN = Kind("given")
NOT_FINITE = (NAN, INFINITE, MASKED)


class Needs:
    """What the operators of some lowered regions need of their leaves, by leaf name."""

    def __init__(self, graphs: Iterable[Graph]) -> None:
        # The leaves whose elements matter at all, and those whose elements say how large a result is.
        self.read: set[str] = set()
        self.sizes: set[str] = set()
        self.reshapes: set[str] = set()
        # For indices: the sizes of the axes that they index, and whether they are used as they are.
        self.bounds: dict[str, list[Dim | None]] = {}
        self.computed: set[str] = set()
        self.slice_bounds: set[int] = set()
        # The queries and keys of a masked attention. With an infinity among them a masked score is inf - inf, which
        # a fused kernel never computes. Rows without a finite score are tried through the mask instead.
        self.finite: set[str] = set()
        self.divides = self.casts = self.nan_unspecified = self.is_empty = False
        # Attributes have 32 bits, so an operator with a floating-point one is no more precise than that.
        self.has_float_attributes = False
        # The range of the integers that a float is cast to, if one is. Beyond it the result is undefined.
        self.limits: tuple[int, int] | None = None
        # Whether every region spells out the root of a mean or a sum.
        self.has_deviation = True
        for graph in graphs:
            nodes = graph.get_all_nodes()
            types = {node.type for node in nodes}
            self.has_deviation &= bool(types & {"ReduceMean", "ReduceSum"}) and bool(types & {"Sqrt", "Pow"})
            for node in nodes:
                self._note(node)
            self.read |= _leaves_behind(graph.outputs)
            sizing = (value for node in nodes for value in natives.size_operands(node))
            self.sizes |= _leaves_behind(sizing)
            self.read |= self.sizes | _leaves_behind(_deciding_sizes(nodes))

    def _note(self, node: Node) -> None:
        inputs, output = node.operands, next(iter(node.outputs), None)
        traits = node.traits
        is_integer = output is not None and output.dtype is not None and output.dtype.kind in "iu"
        self.divides |= is_integer and node.type in ("Div", "Mod")
        self.is_empty |= output is not None and 0 in (output.shape or ()) and is_float(output.dtype)
        attrs = {**(node.graph.state.dialect.definition(node) or {}), **node.frozen_attrs()}
        self.has_float_attributes |= Trait.FLOAT32_CONSTANTS in traits or float in map(type, attrs.values())
        self.casts |= node.type == "Cast"
        if is_integer and output and node.type == "Cast" and inputs[0] is not None and is_float(inputs[0].dtype):
            info, (low, high) = np.iinfo(str(output.dtype)), self.limits or (-(2**62), 2**62)
            self.limits = max(low, info.min // 2), min(high, info.max // 2)
        self.nan_unspecified |= Trait.NAN_UNSPECIFIED in traits
        if node.type == "Softmax" and inputs[0] is not None:
            self.finite |= _leaves_behind(_masked_products(inputs[0]))
        if node.type == "Slice":
            stored = [node.frozen_attrs().get(key, ()) for key in ("starts", "ends")]
            bounds = [*stored, *(value.elements or () for value in inputs[1:3] if value is not None)]
            self.slice_bounds |= {abs(bound) for each in bounds for bound in each if isinstance(bound, int)}
        if node.type == "Reshape" and len(inputs) > 1 and inputs[1] is not None:
            self.reshapes.add(inputs[1].name)
        for indices, limits in natives.index_operands(node):
            for name in _leaves_behind([indices]):
                self.bounds.setdefault(name, []).extend(limits or [None])
                if name != indices.name:
                    self.computed.add(name)

    def kinds(self, dtypes: Iterable[DType], *, approximate: bool) -> list[Kind]:
        """The distributions, other than the ordinary one, that can tell something here."""
        floats = [dtype for dtype in dtypes if is_float(dtype)]
        kinds = [ROUND, LARGE, POSITIVE, ZERO] + [HUGE] * (not approximate and (bool(floats) or self.casts))
        if floats:
            kinds = [SMALL, *kinds] + [TINY] * all(dtype.itemsize >= 4 for dtype in floats)
            if not approximate and not self.limits and not self.is_empty:
                kinds += [INFINITE] + [NAN] * (not self.nan_unspecified)
            kinds.append(OVERFLOWING)
            # The sign of a rounding error is chance, so this takes several draws.
            kinds += [OFFSET] * 4 * self.has_deviation
        return kinds


def _masked_products(scores: Value) -> list[Value]:
    """The results of matrix products that become these scores once a mask is added or applied."""
    products, stack = [], [(scores, False)]
    seen = set(stack)
    while stack:
        value, is_masked = stack.pop()
        node = value.producer
        if node is None:
            continue
        if node.type in ("MatMul", "Einsum") and is_masked:
            products.append(value)
        elif Trait.ELEMENTWISE in node.traits or node.type in ("Cast", "Reshape"):
            variables = [each for each in order.reads(node) if not each.is_const]
            is_masked |= node.type in ("Add", "Where") and len(variables) > 1
            earlier = [(each, is_masked) for each in variables if (each, is_masked) not in seen]
            seen.update(earlier)
            stack += earlier
    return products


def _deciding_sizes(nodes: Iterable[Node]) -> Iterator[Value]:
    """The operands of the nodes whose result has a size that only a run will tell."""
    for node in nodes:
        shapes = [value.facts().shape for value in node.outputs if value.readers]
        given = {dim for value in order.reads(node) for dim in value.facts().shape or ()}
        if any(shape is None or any(is_unknown(dim) and dim not in given for dim in shape) for shape in shapes):
            yield from order.reads(node)


def _leaves_behind(values: Iterable[Value]) -> set[str]:
    """The inputs on whose elements these values depend."""
    seen, stack = set(), list(values)
    while stack:
        if (value := stack.pop()) not in seen and value.producer is not None:
            seen.add(value)
            if value.producer.type not in ("Shape", "Size"):
                stack += order.reads(value.producer)
    return {value.name for value in seen if value.producer is not None and value.producer.type == "Data"}


def draw(
    name: str,
    facts: Facts,
    sizes: Sizes,
    kind: Kind,
    needs: Needs,
    rng: np.random.Generator,
    *,
    small_integers: bool = False,
    numbers: Array | None = None,
) -> Array:
    """One leaf, with `numbers` among its elements. `small_integers` are 0 or 1, for a region that fails on others."""
    dtype: DType = np.dtype(facts.dtype)
    shape = tuple(substitute(dim, sizes) for dim in facts.shape or ())
    array: Any
    if dtype.kind == "b":
        array = _bools(shape, kind, rng)
    elif dtype.kind == "O":
        array = rng.choice(np.array(["a", "B", "", "1"], object), shape)
    elif name in needs.bounds and dtype.kind in "iu":
        limit = 1 if small_integers else min(max(_size(bound, sizes), 1) for bound in needs.bounds[name])
        negative = kind is ROUND and dtype.kind == "i" and name not in needs.computed
        array = rng.integers(-limit * negative, min(limit, np.iinfo(dtype).max), shape)
    elif name in needs.sizes:
        array = rng.uniform(0.5, 1.5, shape) if is_float(dtype) else rng.integers(1, 2 if small_integers else 4, shape)
        if name in needs.reshapes and array.size:
            array = np.ones(shape, dtype)
            array.reshape(-1)[_last_unknown(facts)] = -1
    elif dtype.kind in "iu":
        is_a_mask = small_integers or kind in (ALL_FALSE, ALL_TRUE, BINARY)
        array = _bools(shape, kind, rng) if is_a_mask else _integers(dtype, shape, kind, needs, rng)
    else:
        array = _floats(dtype, shape, kind, rng)
    if numbers is not None:
        array = _with_numbers(np.array(array, dtype, order="C"), numbers, rng)
    if needs.divides and dtype.kind in "iu" and name not in needs.bounds:
        array = np.where(array == 0, 1, array)
    if needs.limits and dtype.kind not in "bO":
        array = np.clip(array, *needs.limits)
    array = np.array(array, dtype, order="C")
    for index, element in enumerate(facts.data or ()):
        if element is not None:
            array.reshape(-1)[index] = substitute(element, sizes)
    return np.asarray(array)


def draw_weight(facts: Facts, kind: Kind, rng: np.random.Generator) -> Array:
    """A floating-point weight whose value is unknown, scaled so that sums over it stay near 1."""
    shape = tuple(dim if isinstance(dim, int) else 1 for dim in facts.shape or ())
    array = rng.standard_normal(shape, np.float32) / math.sqrt(max(math.prod(shape[1:]), 1))
    return np.asarray(abs(array) + 0.1 if kind is POSITIVE else array, facts.dtype)


def _size(dim: Dim | None, sizes: Mapping[Any, int]) -> int:
    try:
        return 2 if dim is None else substitute(dim, sizes)
    except KeyError:
        return 2


def _last_unknown(facts: Facts) -> int:
    data = facts.data or (None,)
    return max((index - len(data) for index, element in enumerate(data) if element is None), default=-1)


def _with_numbers(array: Array, numbers: Array, rng: np.random.Generator) -> Array:
    """Put the numbers first, and then at half of the other places."""
    flat = array.reshape(-1)
    is_replaced = rng.random(flat.size) < 0.5
    flat[is_replaced] = rng.choice(numbers, int(is_replaced.sum()))
    flat[: numbers.size] = numbers[: flat.size]
    return array


def _bools(shape: tuple[int, ...], kind: Kind, rng: np.random.Generator) -> Array:
    if kind in (ZERO, ALL_FALSE, ALL_TRUE):
        return np.full(shape, kind is ALL_TRUE)
    array = np.asarray(rng.random(shape, np.float32) < 0.5)
    if kind is MASKED:
        array.reshape(-1)[: shape[-1] if shape else 1] = False
    return array


def _integers(dtype: DType, shape: tuple[int, ...], kind: Kind, needs: Needs, rng: np.random.Generator) -> Any:
    limits = np.iinfo(dtype)
    # Sums and products of huge integers overflow, so those are only for regions that may narrow them.
    reach = {ZERO: 0, ROUND: 2, LARGE: 300, HUGE: 2**40 if needs.casts else 300}.get(kind, 9)
    return rng.integers(
        1 if kind is POSITIVE else max(-reach, limits.min), min(reach, limits.max), shape, endpoint=True
    )


def _floats(dtype: DType, shape: tuple[int, ...], kind: Kind, rng: np.random.Generator) -> Any:
    if kind is ROUND:
        return rng.integers(-6, 7, shape) / 2
    array: Any = np.asarray(rng.standard_normal(shape, np.float64 if dtype.itemsize > 4 else np.float32))
    if kind is POSITIVE:
        return abs(array) + 0.1
    if kind is OFFSET:
        return kind.scale + array / 1000
    if kind in (NAN, INFINITE) and array.size:
        flat = array.reshape(-1)
        special = rng.choice(flat.size, min(flat.size // 4 + 1, 16), replace=False)
        flat[special] = np.nan if kind is NAN else np.copysign(np.inf, flat[special])
    if kind is OVERFLOWING and array.size:
        # A small tensor might otherwise have no element whose square is beyond float16.
        array.reshape(-1)[rng.integers(array.size)] = 3
    if kind is MASKED and array.size:
        array.reshape(-1)[: shape[-1] if shape else 1] = -np.inf
    if kind is MASKED_FINITELY:
        return np.where(_bools(shape, MASKED, rng), 0, _finfo(dtype).min)
    # In float16 a product of three larger numbers overflows, whatever their order.
    is_capped = dtype == np.float16 and kind is not OVERFLOWING
    return array * (min(kind.scale, 12) if is_capped else kind.scale)

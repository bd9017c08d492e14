"""A graph that is being generated: its dialect, its dims, and its inputs and constants."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence

import numpy as np

from gerewrite.ir.desc import Array, TensorDesc, is_float
from gerewrite.ir.dims import Dim, Shape, Symbol, is_unknown, unknown_dim
from gerewrite.ir.graph import Graph
from gerewrite.ir.value import Value
from gerewrite.ops.sites import F16, F32, F64, I32, I64, Type, static
from gerewrite.testing.choices import Choices

DTYPES = {F32: 10, I32: 2, I64: 1, F64: 1, F16: 1}
OPSETS = {21: 4, 11: 2, 13: 2, 17: 1, 18: 1, 23: 1}
_FILL_WEIGHTS = {
    "mixed": 9, "ones": 3, "zeros": 3, "minus one": 1, "two": 1.5, "half": 1, "three": 0.5, "positive": 2, "rough": 1,
}  # fmt: skip
_FILLS: dict[str, float] = {"ones": 1, "zeros": 0, "minus one": -1, "two": 2, "half": 0.5, "three": 3}


class Sketch:
    """`graph` is where operators go: the root, or a branch of an If around them."""

    def __init__(self, choices: Choices, dialects: Sequence[str], opset: int | None) -> None:
        self.choices = choices
        dialect = choices.pick("dialect", dialects)
        opset = None if dialect == "ge" else opset or choices.weighted("opset", OPSETS)
        self.root = self.graph = Graph("generated", dialect, opset=opset)
        # In GE, the values that the If hands to its branch.
        self.passed: list[Value] = []
        self.leaves: list[Value] = []
        # Equal dims hide a wrong axis from every check but the numbers, so they get a mode of their own.
        self._dims = choices.weighted("dims", {"mixed": 6, "square": 2, "symbolic": 2, "tiny": 1})

    def dim(self, key: str, *, least: int = 0) -> Dim:
        """A size, which is a number if it must be at least something."""
        if self._dims == "square":
            return max(self.choices.pick("side", (2, 3)), least)
        weights = {"mixed": (6, 6, 3, 3, 1, 0.5, 0.3), "symbolic": (3, 3, 1, 1, 5, 3, 0), "tiny": (2, 1, 0, 6, 1, 0, 2)}
        options: tuple[Dim, ...] = (2, 3, 4, 1, Symbol("N"), Symbol("M"), 0)
        dim = self.choices.pick(key, options, weights[self._dims])
        if not least:
            return dim
        return max(dim if isinstance(dim, int) else 2, least)

    def shape(self, key: str, rank: int) -> Shape:
        """Dims are keyed from the back, so that a change of rank keeps the last ones."""
        return tuple(self.dim(f"{key}.dim{back}") for back in range(rank, 0, -1))

    def leaf(self, name: str, type: Type, *, positive: bool = False, const: float = 0.35) -> Value:
        """An input, a constant, or a value that is there already."""
        choices, (dtype, shape) = self.choices, type
        twins = [leaf for leaf in self.leaves if leaf.dtype == dtype and leaf.shape == shape and not positive]
        if twins and choices.maybe(f"{name}.same", 0.08):
            return twins[-1]
        is_static = all(isinstance(dim, int) for dim in shape)
        style = choices.weighted("constants", {"some": 5, "all but the first": 4, "none": 1})
        chance = {"some": const, "none": 0.02, "all but the first": 0.93 if self.leaves else 0.1}[style]
        if is_static and choices.maybe(f"{name}.const", chance):
            value = self.graph.add_const(self.array(name, type, positive=positive))
        else:
            value = self.input(name, type)
        self.leaves.append(value)
        return value

    def input(self, name: str, type: Type) -> Value:
        """An input of the model."""
        names = {value.name for value in self.root.inputs}
        name = next(each for each in (name, *(f"{name}{k}" for k in range(len(names) + 1))) if each not in names)
        # A size that inference could not name belongs to the node that made it.
        shape = tuple(unknown_dim() if is_unknown(dim) else dim for dim in type.shape)
        value = self.root.add_input(name, TensorDesc(type.dtype, shape))
        if self.graph is self.root or self.root.dialect == "onnx":
            return value
        self.passed.append(value)
        return self.graph.add_input(f"{name}_inner", TensorDesc(*type))

    def array(self, name: str, type: Type, *, positive: bool = False) -> Array:
        """The elements of a constant: all alike, or mixed, or alike but for the last."""
        shape = tuple(map(static, type.shape))
        # Rules single out a lone 0 or 1 more than any other constant.
        fills = {**_FILL_WEIGHTS, "ones": 6, "zeros": 6} if math.prod(shape) == 1 else _FILL_WEIGHTS
        fill = self.choices.weighted(f"{name}.fill", fills)
        rng = np.random.default_rng(zlib.crc32(name.encode()) + self.choices.pick(f"{name}.seed", range(8)))
        if fill in _FILLS:
            array = np.full(shape, _FILLS[fill], float)
            if array.size > 1 and self.choices.maybe(f"{name}.odd one", 0.2):
                array.reshape(-1)[-1] += 3
        else:
            array = rng.integers(1, 8, shape) * (0.5 if is_float(type.dtype) else 1)
            if fill != "positive":
                array = array * rng.choice([-1, 1], shape)
            if fill == "rough":
                # Products of halves are exact, which would hide a change of rounding.
                array = array * 1.37
        return np.asarray(abs(array) if positive or type.dtype.kind == "u" else array).astype(type.dtype)

    def broadcastable(self, key: str, shape: Shape, *, may_widen: bool = True) -> Shape:
        """A shape that broadcasts with this one, in one of the ways that rules overlook."""
        ways = {"same": 5, "scalar": 4, "last": 4, "one": 1, "ones": 1.5, "channels": 1.5, "column": 3, "row": 1}
        way = self.choices.weighted(f"{key}.broadcast", ways | ({"higher": 1, "wider": 2} if may_widen else {}))
        if way == "ones":
            return tuple(1 if self.choices.maybe(f"{key}.one{axis}", 0.5) else dim for axis, dim in enumerate(shape))
        if way == "wider":
            widened = tuple(3 if dim == 1 else dim for dim in shape)
            return widened if 1 in shape else (2, *shape)
        return {
            "same": shape,
            "scalar": (),
            "last": shape[-1:],
            "one": (1,) if shape or may_widen else (),
            "channels": (*shape[1:2], *[1] * (len(shape) - 2)),
            "column": (*shape[-2:-1], 1) if len(shape) > 1 else shape,
            "row": (*[1] * (len(shape) - 1), *shape[-1:]),
            "higher": (1,) * (len(shape) + 1),
        }[way]

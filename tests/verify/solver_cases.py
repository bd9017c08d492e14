"""Single nodes with concrete operands, for each operator that the solver has a meaning of."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import onnx

FLOATS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 0.3, 7.0, 100.0, -100.0, 6e4, np.inf, -np.inf, np.nan]
FLOAT_TYPES, INTEGER_TYPES = ["float32", "float16", "float64"], ["int64", "int32", "int8", "uint8"]
ENDS = [2**31 - 1, 2**63 - 1, -(2**63), -(2**31)]


class Fixed(NamedTuple):
    """An operand that is a constant. The others are inputs, whose dims and elements the solver does not know."""

    array: np.ndarray


class Listed(NamedTuple):
    """An input whose shape is known, as that of a list of sizes must be."""

    array: np.ndarray


class Case(NamedTuple):
    operands: list
    attrs: Mapping = MappingProxyType({})
    opset: int = 21
    outputs: int = 1


class Cases:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self, least_rank=0, most_rank=3):
        return [self.pick([0, 1, 1, 2, 2, 3, 3]) for _ in range(self.rng.integers(least_rank, most_rank + 1))]

    def array(self, dtype, shape):
        dtype = np.dtype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.5)
        if dtype.kind == "f":
            return np.asarray(self.rng.choice(FLOATS, shape), dtype)
        info = np.iinfo(dtype)
        numbers = [0, 1, 2, 3, 7, 100, -1, -2, -7, info.max, info.min, 2**31, 2**32 + 1, -(2**31) - 1, 2**53 + 1]
        return np.asarray(self.rng.choice(np.array([n for n in numbers if info.min <= n <= info.max], dtype), shape))

    def counting(self, shape):
        return np.arange(1, np.prod(shape, dtype=int) + 1, dtype=self.pick(["float32", "int64"])).reshape(shape)

    def integers(self, least, most, count):
        return self.rng.integers(least, most + 1, count)

    def sizes(self, numbers):
        return self.pick([Fixed, Listed])(np.array(numbers, np.int64))

    def broadcast(self, *dtypes):
        shape = self.shape(most_rank=2)
        shapes = [[self.pick([dim, dim, dim, 1, 1, 2]) for dim in shape[self.pick([0, 0, 1]) :]] for _ in dtypes]
        arrays = map(self.array, dtypes, shapes)
        return [Fixed(array) if self.rng.random() < 0.25 else array for array in arrays]

    def alike(self, dtypes, count):
        return Case(self.broadcast(*[self.pick(dtypes)] * count))

    def make(self, type):
        numbers = FLOAT_TYPES + INTEGER_TYPES
        if hasattr(self, type):
            return getattr(self, type)()
        if type in ("Add", "Sub", "Mul", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
            return self.alike(numbers, 2)
        if type in ("Max", "Min", "Sum"):
            return self.alike(FLOAT_TYPES if type == "Sum" else numbers, self.pick([1, 2, 2, 3]))
        if type in ("Not", "And", "Or", "Xor"):
            return self.alike(["bool"], 1 if type == "Not" else 2)
        if type.startswith("Bitwise"):
            return self.alike(["int32"], 1 if type == "BitwiseNot" else 2)
        if type in ("Neg", "Abs", "Relu", "Identity", "Size"):
            return self.alike(numbers, 1)
        if type in ("Pow", "PRelu"):
            return Case([self.array("float32", [3])] * 2)
        # Distinct, since a kernel may round the same number otherwise at another place.
        return Case([self.rng.permutation(np.float32(FLOATS))[:6]], opset=24)

    def Div(self):
        case = self.alike(FLOAT_TYPES + INTEGER_TYPES, 2)
        divisor = getattr(case.operands[1], "array", case.operands[1])
        if divisor.dtype.kind != "f":
            # On these the process would die.
            divisor[(divisor == 0) | (divisor == -1)] = 3
        return case

    def Mod(self):
        case = self.Div()
        is_float = getattr(case.operands[0], "array", case.operands[0]).dtype.kind == "f"
        return case._replace(attrs={"fmod": 1 if is_float else self.pick([0, 0, 1])})

    def Where(self):
        return Case(self.broadcast("bool", *[self.pick(["float32", "int64", "float16"])] * 2))

    def Clip(self):
        dtype = self.pick(["float32", "float64", "int64", "int32"])
        bounds = [self.pick([None, Listed(self.array(dtype, [])), Fixed(self.array(dtype, []))]) for _ in range(2)]
        if self.rng.random() < 0.2:
            return Case([self.array("float32", [6])], self.pick([{}, {"min": 0.3}, {"min": -1.0, "max": 2.5}]), 10)
        return Case([self.array(dtype, [6]), *bounds])

    def Cast(self):
        dtypes = [*FLOAT_TYPES, *INTEGER_TYPES, "bool"]
        to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(self.pick(dtypes)))
        array = self.array(self.pick(dtypes), [6])
        return Case([self.pick([array, Fixed(array)])], {"to": to})

    def CastLike(self):
        return Case([self.Cast().operands[0], self.array(self.pick(["int32", "float32"]), [1])])

    def Shape(self):
        attrs = {name: int(self.rng.integers(-4, 5)) for name in ("start", "end") if self.rng.random() < 0.6}
        return Case([self.counting(self.shape())], attrs)

    def Reshape(self):
        shape = self.shape()
        target = [int(dim) for dim in self.rng.permutation(shape)]
        if len(target) > 1 and self.rng.random() < 0.5:
            target[:2] = [target[0] * target[1]]
        target = [self.pick([dim, dim, dim, 0, 2]) for dim in target + [1] * self.pick([0, 1])]
        attrs = {"allowzero": self.pick([0, 0, 1])}
        if target and self.rng.random() < 0.5:
            target[self.rng.integers(len(target))] = -1
            return Case([self.counting(shape), Fixed(np.array(target, np.int64))], attrs)
        return Case([self.counting(shape), self.sizes(target)], attrs)

    def Flatten(self):
        shape = self.shape(1)
        return Case([self.counting(shape)], {"axis": int(self.rng.integers(-len(shape), len(shape) + 1))})

    def Squeeze(self):
        shape = self.shape(1)
        axes = self.integers(-len(shape), len(shape) - 1, 1)
        shape[axes[0]] = self.pick([1, 1, 1, 2])
        x = self.counting(shape)
        return self.pick([Case([x, Fixed(axes)]), Case([x], {"axes": axes.tolist()}, 11), Case([Listed(x)])])

    def Unsqueeze(self):
        x = self.counting(self.shape())
        axes = self.integers(-x.ndim - 2, x.ndim + 1, 2)
        return self.pick([Case([x, Fixed(axes)]), Case([x], {"axes": axes.tolist()}, 11)])

    def Expand(self):
        shape = self.shape(most_rank=2)
        target = [self.pick([dim, dim, 1, 2, 0, -1]) for dim in [2, *shape][self.pick([0, 1, 2]) :]]
        return Case([self.counting(shape), self.sizes(target)])

    def ConstantOfShape(self):
        value = onnx.numpy_helper.from_array(self.array(self.pick(["float32", "int64", "bool"]), [1]))
        return Case([self.sizes(self.integers(-1, 3, self.pick([0, 1, 2])))], self.pick([{}, {"value": value}]))

    def Range(self):
        dtype = self.pick(["int64", "int32"])
        start, limit = (self.pick([Fixed, Listed])(np.array(n, dtype)) for n in self.integers(-6, 6, 2))
        return Case([start, limit, Fixed(np.array(self.pick([1, 2, 3, -1, -2]), dtype))])

    def Transpose(self):
        x = self.counting(self.shape(1))
        attrs = self.pick([{}, {"perm": self.rng.permutation(x.ndim).tolist()}])
        return Case([self.pick([x, Listed(x)])], attrs)

    def Concat(self):
        shape = self.shape(1, 2)
        axis = int(self.rng.integers(-len(shape), len(shape)))
        parts = []
        for number in range(self.pick([1, 2, 3])):
            shape[self.pick([axis] * 5 + [0])] = self.pick([0, 1, 2])
            parts.append(self.counting(shape).astype("f") + np.float32(10 * number))
        return Case(parts, {"axis": axis})

    def Split(self):
        lengths = self.integers(0, 3, 2)
        x = self.counting([2, lengths.sum() + self.pick([0, 0, 0, 1])])
        ways = [
            Case([x, self.sizes(lengths)], {"axis": -1}),
            Case([x], {"axis": 1, "num_outputs": 2}),
            Case([x], {"axis": 1}, 13),
            Case([x], {"axis": 1, "split": lengths.tolist()}, 11),
        ]
        return self.pick(ways)._replace(outputs=2)

    def Slice(self):
        x = self.counting([2, self.pick([0, 1, 3, 5])])
        start, end = ([self.pick([*range(-6, 7), *ENDS])] for _ in range(2))
        if self.rng.random() < 0.15:
            return Case([x], {"starts": start, "ends": end, "axes": [1]}, 9)
        axis, step = np.int64([self.pick([1, -1])]), np.int64([self.pick([1, 1, 2, 3, -1, -2])])
        return Case([x, self.sizes(start), self.sizes(end), Fixed(axis), Fixed(step)])

    def Gather(self):
        x = self.counting(self.shape(1, 2))
        indices = np.asarray(self.integers(-3, 2, self.shape(0, 1)))
        return Case([x, self.pick([indices, Fixed(indices)])], {"axis": int(self.rng.integers(-x.ndim, x.ndim))})

    def Tile(self):
        x = self.counting(self.shape(1, 2))
        return Case([x, self.sizes(self.integers(0, 2, x.ndim))])

    def Pad(self):
        x = self.counting(self.shape(1, 2)).astype("f")
        pads = [self.pick([0, 0, 1, 1, 2, -1]) for _ in range(2 * x.ndim)]
        filler = self.pick([None, Listed(np.array(-5, "f"))])
        ways = [
            Case([x, self.sizes(pads), filler]),
            Case([x, self.sizes(pads[:2]), filler, Fixed(np.int64([-1]))]),
            Case([x], {"pads": pads, "value": 9.0}, 10),
        ]
        return self.pick(ways)

    def Trilu(self):
        offset = self.pick([None, Listed(np.array(self.rng.integers(-3, 4)))])
        return Case([self.counting(self.shape(2, 3)), offset], {"upper": self.pick([0, 1])})

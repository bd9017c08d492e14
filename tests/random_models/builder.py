"""Builds a graph node by node, and knows enough of each value to pick operands that fit."""

import math
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64, BOOL = TensorProto.FLOAT, TensorProto.INT64, TensorProto.BOOL
LARGEST_SYMBOL = 8
MOST_ELEMENTS = 6000

# The opset from which an operator takes as inputs what used to be attributes.
INPUTS_SINCE = {"Slice": 10, "Clip": 11, "Pad": 11, "Split": 13, "Squeeze": 13, "Unsqueeze": 13, "ReduceSum": 13}
INPUTS_SINCE |= dict.fromkeys(["ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1"], 18)


@dataclass(frozen=True)
class Size:
    """A dim that is not a number. Equal instances are the same size in every run."""

    name: str
    most: int
    label: str | None = None  # What the file calls it, which need not be true.
    stretches: bool = False  # In some runs it is 1, and not the size that its name stands for.


@dataclass(frozen=True)
class Value:
    name: str
    dims: tuple
    dtype: int = FLOAT
    rounded: bool = False  # A sound rewrite may change its last bits, so no discontinuous operator may read it.
    span: tuple = (0, 0)  # For a computed size, its least and greatest value.

    @property
    def rank(self):
        return len(self.dims)


def most(dim):
    return dim.most if isinstance(dim, Size) else dim


def labels(dims):
    return [dim.label if isinstance(dim, Size) else dim for dim in dims]


def declare(value, shape=None):
    """The value's type: with the given shape, or else with its rank alone."""
    return helper.make_tensor_value_info(value.name, value.dtype, shape or [None] * value.rank)


@dataclass
class Shared:
    """What the graphs of one model have in common."""

    values: dict = field(default_factory=dict)
    inputs: list = field(default_factory=list)
    functions: list = field(default_factory=list)
    names: int = 0


class Builder:
    def __init__(self, rng, opset, shared, in_function=False):
        self.rng = rng
        self.opset = opset
        self.shared = shared
        self.in_function = in_function  # A function sees no outer values, and has no initializers.
        self.nodes = []
        self.initializers = []
        self.tensors = []  # Finite float tensors that later steps may read.
        self.sizes = []  # Computed sizes, each an int64[1].
        self.outputs = []

    def nested(self):
        """A builder for a subgraph, which may capture the values made so far."""
        inner = Builder(self.rng, self.opset, self.shared, self.in_function)
        inner.tensors = list(self.tensors)
        inner.sizes = list(self.sizes)
        return inner

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, *options):
        return self.rng.choice(options)

    def axis(self, x):
        return self.rng.randrange(x.rank)

    def either_sign(self, axis, rank):
        return axis - rank if self.opset >= 11 and self.chance(0.3) else axis

    def name(self, prefix):
        self.shared.names += 1
        return f"{prefix}{self.shared.names}"

    def unknown(self, at_most):
        return Size(self.name("size"), at_most)

    def value(self, prefix, dims, dtype=FLOAT, **facts):
        value = Value(self.name(prefix), tuple(dims), dtype, **facts)
        self.shared.values[value.name] = value
        return value

    def symbol(self):
        """A dim for an input."""
        if self.chance(0.2):
            return Size(self.name("free"), LARGEST_SYMBOL, self.pick("dynamic", "dynamic", "unk", None))
        if self.chance(0.25):
            false_name = self.pick("N", "N", "M", "M", "N + 1", "N + M", "2*N")
            return Size(self.name("misnamed"), LARGEST_SYMBOL, false_name)
        if self.chance(0.1):
            return Size("N + M", 2 * LARGEST_SYMBOL, self.pick("N + M", "N+M"))
        name = self.pick("N", "N", "M", "M", "K")
        return Size(name, LARGEST_SYMBOL, name)

    def any_dim(self):
        return self.symbol() if self.chance(0.55) else self.pick(1, 1, 2, 2, 3, 4, 6, 8)

    def input(self, dims, dtype=FLOAT, **facts):
        value = self.value("x", dims, dtype, **facts)
        self.shared.inputs.append(value)
        return value

    def const(self, data, dtype=INT64):
        array = np.asarray(data).astype(helper.tensor_dtype_to_np_dtype(dtype))
        span = (int(array.min()), int(array.max())) if dtype == INT64 and array.size else (0, 0)
        value = self.value("c", array.shape, dtype, span=span)
        tensor = numpy_helper.from_array(array, value.name)
        if self.in_function or self.chance(0.2):
            self.nodes.append(helper.make_node("Constant", [], [value.name], value=tensor))
        else:
            self.initializers.append(tensor)
        return value

    def weights(self, *dims, low=-2):
        """Quarters, whose sums and products are exact."""
        quarters = [self.rng.randint(round(4 * low), 8) for _ in range(math.prod(dims))]
        return self.const(np.reshape(quarters, dims) / 4, FLOAT)

    def node(self, op, inputs, outputs, **attributes):
        """Add a node. An input or an attribute that is None is left out."""
        names = [value.name if value else "" for value in inputs]
        while names and not names[-1]:
            names.pop()
        self.nodes.append(helper.make_node(op, names, [value.name for value in outputs], **attributes))

    def add(self, op, *inputs, dims=None, dtype=None, rounded=False, span=(0, 0), **attributes):
        """Add a node with one output, which by default has the type of the first input."""
        dtype = dtype or inputs[0].dtype
        dims = inputs[0].dims if dims is None else dims
        rounded = rounded or any(value.rounded for value in inputs if value)
        result = self.value("v", dims, dtype, rounded=rounded and dtype != INT64, span=span)
        self.node(op, inputs, [result], **attributes)
        return result

    def add_with(self, op, x, operands, **keywords):
        """Add a node whose constant operands are attributes or inputs, as the opset has it."""
        if self.opset < INPUTS_SINCE[op]:
            return self.add(op, x, **operands, **keywords)
        dtype = FLOAT if op == "Clip" else INT64
        constants = [None if data is None else self.const(data, dtype) for data in operands.values()]
        return self.add(op, x, *constants, **keywords)

    def cast(self, x, dtype, **facts):
        return self.add("Cast", x, to=dtype, dtype=dtype, **facts)

    def shape(self, x):
        return self.add("Shape", x, dims=[x.rank], dtype=INT64)

    def scalar(self, size):
        return self.add_with("Squeeze", size, {"axes": [0]}, dims=[], span=size.span)

    def vector(self, scalar):
        return self.add_with("Unsqueeze", scalar, {"axes": [0]}, dims=[1], span=scalar.span)

    def join(self, parts):
        """One int64 vector, from computed sizes and numbers."""
        if all(isinstance(part, int) for part in parts):
            return self.const(parts)
        values = [self.const([part]) if isinstance(part, int) else part for part in parts]
        return self.add("Concat", *values, axis=0, dims=[len(parts)])

    def keep(self, x):
        """Offer a tensor to later steps, unless they might make it huge."""
        if is_small(x):
            self.tensors.append(x)
        else:
            self.outputs.append(x)

    def tensor(self, fits=lambda x: True):
        """An earlier tensor that fits, most often the latest. None if there is none."""
        candidates = [x for x in self.tensors if fits(x)]
        if not candidates:
            return None
        return candidates[-1] if self.chance(0.55) else self.rng.choice(candidates)

    def graph(self, inputs, outputs):
        return helper.make_graph(self.nodes, self.name("graph"), inputs, outputs, self.initializers)


def is_small(x):
    return 1 <= x.rank <= 5 and math.prod(max(most(dim), 1) for dim in x.dims) <= MOST_ELEMENTS


def replaced(dims, axis, *new):
    return [*dims[:axis], *new, *dims[axis + 1 :]]

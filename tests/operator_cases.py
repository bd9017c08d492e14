"""Draws one node of a standard ONNX operator, with attributes and operands, in the form that an opset gives it."""

import random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from gerewrite.dialects.onnx import schemas
from gerewrite.ir.dims import is_unknown, substitute
from gerewrite.ir.internals import type_fault_of

INT64_MAX, INT32_MAX = 2**63 - 1, 2**31 - 1
# The name that a parameter has as an input, where that is not its name as an attribute.
PORT_NAMES = {"value": "constant_value", "k": "K"}
CASES = {}


class Case(NamedTuple):
    model: onnx.ModelProto
    feeds: dict
    # What each symbol in the shapes of the inputs stands for.
    sizes: dict

    def __str__(self):
        return f"{onnx.printer.to_text(self.model)}\nwith {self.sizes}"


class Draw(random.Random):
    """The choices of one case. With `plain`, no size is 0 and every rank is known."""

    def __init__(self, seed, opset, plain=False):
        super().__init__(seed)
        self.opset, self.plain = opset, plain
        self.numbers = np.random.default_rng(self.getrandbits(32))

    def maybe(self, value, chance=0.5):
        return value if self.random() < chance else None

    def pick(self, *options):
        return self.choice(options)

    def flag(self):
        return self.pick(None, 0, 1)

    def size(self):
        return 0 if not self.plain and self.random() < 0.1 else self.pick(1, 1, 2, 3, 4, 5, 7, 10)

    def shape(self, least=0, most=4):
        return [self.size() for _ in range(self.randint(least, most))]

    def narrowed(self, shape):
        """A shape that broadcasts to `shape`."""
        return [self.pick(size, size, 1) for size in shape[self.randint(0, len(shape)) :]]

    def axis(self, rank):
        return self.randrange(-rank if self.opset >= 11 else 0, rank)

    def axes(self, rank, least=0):
        chosen = self.sample(range(rank), self.randint(min(least, rank), rank))
        return [self.pick(axis, axis - rank) if self.opset >= 11 else axis for axis in chosen]

    def ints(self, count, low, high):
        return [self.randint(low, high) for _ in range(count)]

    def array(self, shape=None, dtype=np.float32):
        shape = self.shape() if shape is None else shape
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.numbers.uniform(0.1, 2, shape), dtype)
        return np.asarray(self.numbers.integers(0 if dtype is bool else 1, 2 if dtype is bool else 5, shape), dtype)

    def data(self, shape=None):
        """Floats, or integers, whose elements inference follows."""
        return self.array(shape, self.pick(np.float32, np.int64))

    def indices(self, shape, size):
        return np.asarray(self.numbers.integers(-size if self.opset >= 11 else 0, max(size, 1), shape), np.int64)


def call(*operands, outputs=1, **parameters):
    """A parameter becomes an attribute or an input, whichever the opset has; it is left out if it has neither."""
    return operands, parameters, outputs


def case(types):
    def register(function):
        CASES.update(dict.fromkeys(types.split(), function))
        return function

    return register


def draw_case(type, seed, opsets, *, plain=False, spoiled=False):
    """A model of that one operator, at one of the opsets that have it. None if none has."""
    offered = [opset for opset in opsets if onnx.defs.has(type, opset) and schemas.schema_of(type, "", opset)]
    if not offered:
        return None
    d = Draw(f"{type} {seed}", random.Random(f"{seed} {type}").choice(offered), plain)
    operands, parameters, outputs = CASES[type](d)
    if spoiled:
        operands, parameters = _spoil(d, list(operands), parameters)
    schema, maker = schemas.schema_of(type, "", d.opset), _Maker(d)
    inputs = ["" if operand is None else maker.operand(operand, 0.15) for operand in operands]
    ports, attrs = [port.name for port in schema.ports], {}
    for name, value in parameters.items():
        port = name if name in ports else PORT_NAMES.get(name)
        if value is not None and name in schema.kinds:
            attrs[name] = _attribute(name, value, schema.kinds[name])
        elif value is not None and port in ports:
            index = ports.index(port)
            inputs += [""] * (index + 1 - len(inputs))
            inputs[index] = maker.operand(value if isinstance(value, np.ndarray) else np.int64(value), 0.7)
    while inputs and not inputs[-1]:
        inputs.pop()
    names = [f"y{index}" for index in range(min(outputs, schema.max_outputs))]
    node = helper.make_node(type, inputs, names)
    node.attribute.extend(attrs.values())
    results = [onnx.ValueInfoProto(name=name) for name in names]
    graph = helper.make_graph([*maker.nodes, node], "g", maker.inputs, results, maker.constants)
    imports = [helper.make_opsetid("", d.opset)]
    version = max(4, helper.find_min_ir_version_for(imports))
    return Case(helper.make_model(graph, opset_imports=imports, ir_version=version), maker.feeds, maker.sizes)


def untruth(value, result, sizes):
    """What inference states of a value and its result refutes, or None."""
    if type_fault_of(value.producer):
        return f"it runs, but inference says: {type_fault_of(value.producer)}"
    if value.dtype is not None and value.dtype != result.dtype:
        return f"dtype {value.dtype}, but it is {result.dtype}"
    for stated, actual in ((value.shape, result.shape), (value.elements, result.ravel().tolist())):
        if stated is None:
            continue
        pairs = zip(stated, actual, strict=False)
        if len(stated) != len(actual) or any(not is_unknown(a) and substitute(a, sizes) != b for a, b in pairs):
            return f"{stated}, but it is {actual}"
    return None


def in_a_branch(model):
    """Move the nodes into both branches of an If."""
    graph = model.graph
    branch = onnx.helper.make_graph(graph.node, "branch", [], graph.output)
    names = [f"branch_{info.name}" for info in graph.output]
    node = onnx.helper.make_node("If", ["always"], names, then_branch=branch, else_branch=branch)
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "always"))
    del graph.node[:], graph.output[:]
    graph.node.append(node)
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)


def in_a_function(model):
    """Move the last node into a function, whose attributes come from the call."""
    node = model.graph.node[-1]
    inner = onnx.helper.make_node(node.op_type, node.input, node.output)
    for attribute in node.attribute:
        inner.attribute.add(name=attribute.name, type=attribute.type, ref_attr_name=attribute.name)
    node.input[:] = dict.fromkeys(filter(None, node.input))
    names = [attribute.name for attribute in node.attribute]
    model.functions.append(
        onnx.helper.make_function("local", "F", node.input, node.output, [inner], model.opset_import, names)
    )
    node.domain, node.op_type = "local", "F"
    model.opset_import.add(domain="local", version=1)
    model.ir_version = max(model.ir_version, 8)


def _spoil(d, operands, parameters):
    """Change one shape or one number, so that the node is most likely wrong."""
    given = [index for index, operand in enumerate(operands) if operand is not None]
    numeric = [name for name, value in parameters.items() if np.asarray(value).dtype == np.int64]
    numeric = [name for name in numeric if name not in ("to", "value", "k")]
    if numeric and (not given or d.maybe(True)):
        name = d.choice(numeric)
        numbers = np.ravel(parameters[name]).tolist()
        changed = [d.pick(number, d.randint(-5, 5)) for number in numbers]
        if np.ndim(parameters[name]):
            parameters[name] = d.pick(changed, numbers[1:], numbers + numbers[:1])
        else:
            parameters[name] = d.randint(-5, 5)
    elif given:
        index = d.choice(given)
        shape = list(operands[index].shape)
        shape = d.pick(shape[1:], [1, *shape], [d.pick(size, d.size()) for size in shape])
        operands[index] = np.resize(operands[index], shape)
    return operands, parameters


def _attribute(name, value, kind):
    if kind == onnx.AttributeProto.TENSOR:
        return helper.make_attribute(name, numpy_helper.from_array(value))
    if kind in (onnx.AttributeProto.INT, onnx.AttributeProto.FLOAT):
        value = np.asarray(value).item()
    elif isinstance(value, np.ndarray):
        value = value.tolist()
    return helper.make_attribute(name, value, attr_type=kind)


class _Maker:
    """Makes each operand a constant, an input, or integers that are computed from the sizes of an input."""

    def __init__(self, d):
        self.d, self.symbolic = d, d.pick(0, 0.5, 1)
        self.nodes, self.inputs, self.constants, self.feeds, self.sizes = [], [], [], {}, {}

    def operand(self, array, constant_chance):
        array = np.asarray(array)
        if self.d.random() < constant_chance:
            return self._constant(array)
        is_small = array.size <= 6 and array.dtype == np.int64 and all(-12 <= each <= 12 for each in array.flat)
        if not is_small or array.size == 0 or self.d.random() < 0.25:
            return self._input(array)
        # The last axis is empty, so that the tensor is no burden whatever its other sizes.
        sizes = self._node("Shape", self._input(np.zeros([*abs(array).ravel(), 0], np.float32)))
        magnitudes = self._node("Gather", sizes, self._constant(np.arange(array.size).reshape(array.shape)))
        return self._node("Mul", magnitudes, self._constant(np.where(array < 0, -1, 1)))

    def _node(self, type, *inputs):
        self.nodes.append(helper.make_node(type, inputs, [f"t{len(self.nodes)}"]))
        return self.nodes[-1].output[0]

    def _constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def _input(self, array):
        name, dims = f"x{len(self.inputs)}", [self._dim(size) for size in array.shape]
        if not self.d.plain and self.d.random() < 0.04:
            dims = None
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), dims))
        self.feeds[name] = array
        return name

    def _dim(self, size):
        if self.d.random() >= self.symbolic:
            return size
        name = f"{self.d.pick('n', 'n', 'm')}{size}"
        self.sizes[name] = size
        return name


# Elementwise

case(
    "Sqrt Reciprocal Erf Exp Log Sin Cos Tan Atan Floor Ceil Round Sign Relu Sigmoid Tanh Softplus Softsign HardSwish "
    "Mish Gelu Acos Acosh Asin Asinh Atanh Cosh Sinh Selu Shrink IsNaN IsInf Bernoulli RandomNormalLike "
    "RandomUniformLike"
)(lambda d: call(d.array()))
case("LeakyRelu Elu HardSigmoid Celu ThresholdedRelu Swish")(lambda d: call(d.array(), alpha=d.maybe(0.5)))
case("Identity Abs Neg Size NonZero")(lambda d: call(d.data()))
case("Not")(lambda d: call(d.array(dtype=bool)))
case("BitwiseNot")(lambda d: call(d.array(dtype=np.int32)))
case("Cast")(lambda d: call(d.data(), to=d.pick(1, 2, 3, 6, 7, 9, 10, 12, 13), saturate=d.flag()))
case("CastLike")(lambda d: call(d.data(), d.data()))
case("Clip")(lambda d: call(d.array(), min=d.maybe(d.array([])), max=d.maybe(d.array([]))))
case("Dropout")(lambda d: call(d.array(), ratio=d.maybe(np.array(0.3, "f")), outputs=d.pick(1, 2)))


def _broadcasting(d, count, dtype):
    shape = d.shape()
    return [d.array(d.narrowed(shape), dtype) for _ in range(count)]


case("Add Sub Mul Div Pow Equal Less Greater LessOrEqual GreaterOrEqual")(
    lambda d: call(*_broadcasting(d, 2, d.pick(np.float32, np.int64)))
)
case("Max Min Sum Mean")(lambda d: call(*_broadcasting(d, d.randint(1, 3), d.pick(np.float32, np.int64))))
case("And Or Xor")(lambda d: call(*_broadcasting(d, 2, bool)))
case("BitwiseAnd BitwiseOr BitwiseXor")(lambda d: call(*_broadcasting(d, 2, np.int32)))
case("BitShift")(lambda d: call(*_broadcasting(d, 2, np.uint8), direction=d.pick("LEFT", "RIGHT")))
case("Mod")(lambda d: call(*_broadcasting(d, 2, np.int64), fmod=d.flag()))


@case("Where")
def _where(d):
    condition, x, y = _broadcasting(d, 3, d.pick(np.float32, np.int64))
    return call(np.asarray(condition > 1), x, y)


@case("PRelu")
def _prelu(d):
    shape = d.shape()
    return call(-d.array(d.pick(shape, shape, d.narrowed(shape))), d.array(d.narrowed(shape)))


@case("QuantizeLinear DequantizeLinear")
def _quantize(d):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    scales = [shape[axis]] if d.opset >= 13 and d.maybe(True) else []
    x = d.array(shape, d.pick(np.float32, np.uint8))
    return call(x, d.array(scales), d.maybe(d.array(scales, np.uint8)), axis=axis)


case("DynamicQuantizeLinear")(lambda d: call(d.array(), outputs=3))

# Movement

case("Shape")(lambda d: call(d.array(), start=d.maybe(d.randint(-6, 6)), end=d.maybe(d.randint(-6, 6))))
case("ConstantOfShape")(lambda d: call(input=d.shape(), value=d.maybe(d.data([1]))))
case("Range")(lambda d: call(start=d.randint(-6, 6), limit=d.randint(-6, 9), delta=d.pick(1, 1, 2, 3, -1, -2)))
case("Trilu")(lambda d: call(d.data(d.shape(2)), k=d.maybe(d.randint(-2, 2)), upper=d.flag()))
case("EyeLike")(lambda d: call(d.array(d.shape(2, 2)), k=d.flag(), dtype=d.maybe(TensorProto.INT64)))
case("Det")(lambda d: call(d.array([*d.shape(0, 2), *[d.randint(1, 3)] * 2])))
case("RandomNormal RandomUniform")(lambda d: call(shape=d.shape(1)))
case("HannWindow HammingWindow BlackmanWindow")(lambda d: call(size=d.size(), periodic=d.flag()))


def _with_axis(d, array=None):
    x = d.data(d.shape(1)) if array is None else array
    return x, d.axis(x.ndim)


@case("Reshape")
def _reshape(d):
    shape = d.shape()
    cut = d.randint(0, len(shape))
    target = d.pick(d.sample(shape, len(shape)), [*shape[:cut], int(np.prod(shape[cut:]))], [*shape, 1])
    target = [d.pick(size, size, size, 0) if shape[k : k + 1] == [size] else size for k, size in enumerate(target)]
    if target and d.maybe(True):
        target[d.randrange(len(target))] = -1
    return call(d.data(shape), shape=target, allowzero=d.flag())


@case("Flatten")
def _flatten(d):
    x, axis = _with_axis(d)
    return call(x, axis=d.pick(axis, axis, x.ndim, None))


@case("Squeeze")
def _squeeze(d):
    shape = [d.pick(1, size) for size in d.shape()]
    return call(d.data(shape), axes=d.maybe([axis for axis in d.axes(len(shape)) if shape[axis] == 1], 0.8))


@case("Unsqueeze")
def _unsqueeze(d):
    rank = d.randint(1, 4)
    axes = d.axes(rank)
    return call(d.data(d.shape(rank - len(axes), rank - len(axes))), axes=axes)


@case("Transpose")
def _transpose(d):
    x = d.data(d.shape(1))
    return call(x, perm=d.maybe(d.sample(range(x.ndim), x.ndim), 0.8))


@case("Concat")
def _concat(d):
    x, axis = _with_axis(d)
    others = [d.array(_replaced(x.shape, axis, d.size()), x.dtype) for _ in range(d.randint(0, 2))]
    return call(x, *others, axis=axis)


def _replaced(shape, axis, size):
    shape = list(shape)
    shape[axis] = size
    return shape


@case("Split")
def _split(d):
    x, axis = _with_axis(d)
    count = d.randint(1, 3)
    if d.maybe(True):
        return call(x, axis=axis, num_outputs=count, outputs=count)
    cuts = sorted(d.ints(count - 1, 0, x.shape[axis]))
    return call(x, axis=axis, split=np.diff([0, *cuts, x.shape[axis]]), outputs=count)


@case("Slice")
def _slice(d):
    x = d.data(d.shape(1, 3))
    axes = d.axes(x.ndim, 1)
    far = (INT64_MAX, INT32_MAX, INT32_MAX + 1, -INT64_MAX, -INT64_MAX - 1, -INT32_MAX)

    def bounds():
        return [d.pick(d.randint(-11, 11), d.randint(-2, 2), d.choice(far)) for _ in axes]

    steps = [d.pick(1, 1, 2, 3, -1, -1, -2) for _ in axes]
    return call(x, starts=bounds(), ends=bounds(), axes=d.maybe(axes, 0.8), steps=d.maybe(steps, 0.7))


@case("Gather")
def _gather(d):
    x, axis = _with_axis(d)
    return call(x, indices=d.indices(d.shape(0, 2), x.shape[axis]), axis=axis)


def _elements(d):
    x, axis = _with_axis(d)
    shape = _replaced([d.randint(min(size, 1), size) for size in x.shape], axis, 1)
    return x, d.indices(shape, x.shape[axis]), axis


@case("GatherElements")
def _gather_elements(d):
    x, indices, axis = _elements(d)
    return call(x, indices, axis=axis)


@case("Scatter ScatterElements")
def _scatter_elements(d):
    x, indices, axis = _elements(d)
    return call(x, indices, d.array(indices.shape, x.dtype), axis=axis, reduction=d.maybe("add"))


@case("GatherND")
def _gather_nd(d):
    x = d.data(d.shape(1))
    batch = d.randrange(x.ndim) if d.opset >= 12 else 0
    shape = [*x.shape[:batch], *d.shape(0, 2), d.randint(1, x.ndim - batch)]
    return call(x, np.zeros(shape, np.int64), batch_dims=batch)


@case("ScatterND")
def _scatter_nd(d):
    x = d.data(d.shape(1))
    depth, count = d.randint(1, x.ndim), d.pick(0, 1, 1)
    return call(x, np.zeros([count, depth], np.int64), d.array([count, *x.shape[depth:]], x.dtype))


@case("Tile")
def _tile(d):
    x = d.data(d.shape(0, 3))
    return call(x, repeats=d.ints(x.ndim, 0, 3))


@case("Expand")
def _expand(d):
    shape = d.shape()
    return call(d.data(d.narrowed(shape)), shape=d.narrowed(shape))


@case("Pad")
def _pad(d):
    x = d.array(d.shape(1, 3))
    axes = d.maybe(d.axes(x.ndim, 1), 0.4) if d.opset >= 18 else None
    pads = d.ints(2 * (x.ndim if axes is None else len(axes)), d.pick(0, -1, -3), 2)
    mode = d.pick(None, "constant", "edge", "reflect", "wrap" if d.opset >= 19 else None)
    return call(x, pads=pads, axes=axes, value=d.maybe(d.array([])), mode=mode)


@case("OneHot")
def _one_hot(d):
    indices, depth = d.array(d.shape(0, 3), np.int64) - 3, d.randint(1, 4)
    depth = d.pick(np.array(depth), np.array([depth]), np.array(depth + 0.5, "f"))
    return call(indices, depth=depth, values=d.data([2]), axis=d.maybe(d.axis(indices.ndim + 1)))


@case("Compress")
def _compress(d):
    x, axis = _with_axis(d)
    return call(x, d.array([d.randint(0, x.shape[axis])], bool), axis=d.maybe(axis))


@case("Unique")
def _unique(d):
    x, axis = _with_axis(d)
    return call(x, axis=d.maybe(axis), outputs=d.randint(1, 4))


@case("ReverseSequence")
def _reverse_sequence(d):
    x = d.array(d.shape(2))
    return call(x, np.full(x.shape[1], x.shape[0]))


@case("DepthToSpace")
def _depth_to_space(d):
    block = d.randint(1, 3)
    return call(d.array([d.size(), d.size() * block**2, d.size(), d.size()]), blocksize=block, mode=d.maybe("CRD"))


@case("SpaceToDepth")
def _space_to_depth(d):
    block = d.randint(1, 3)
    return call(d.array([d.size(), d.size(), d.size() * block, d.size() * block]), blocksize=block)


# Reductions


@case(
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL2 ReduceL1 ReduceLogSum ReduceLogSumExp ReduceSumSquare"
)
def _reduce(d):
    x = d.pick(d.array(), d.data())
    return call(x, axes=d.maybe(d.axes(x.ndim), 0.8), keepdims=d.flag(), noop_with_empty_axes=d.flag())


@case("ArgMax ArgMin")
def _arg(d):
    x, axis = _with_axis(d, d.array(d.shape(1)))
    return call(x, axis=d.maybe(axis, 0.8), keepdims=d.flag(), select_last_index=d.flag())


@case("TopK")
def _top_k(d):
    x, axis = _with_axis(d, d.array(d.shape(1)))
    return call(x, k=[d.randint(0, x.shape[axis])], axis=axis, largest=d.flag(), outputs=2)


@case("CumSum")
def _cum_sum(d):
    x, axis = _with_axis(d)
    return call(x, axis=axis, exclusive=d.flag(), reverse=d.flag())


@case("Softmax LogSoftmax Hardmax LpNormalization")
def _softmax(d):
    x, axis = _with_axis(d, d.array(d.shape(1)))
    # The default was 1, which a vector does not have.
    return call(x, axis=axis if x.ndim == 1 and d.opset < 13 else d.maybe(axis, 0.7))


# Products and normalisation


def _factors(d, dtype):
    batch, inner = d.shape(0, 2), d.size()
    left = d.pick([inner], *[[*d.narrowed(batch), d.size(), inner]] * 3)
    right = d.pick([inner], *[[*d.narrowed(batch), inner, d.size()]] * 3)
    return d.array(left, dtype), d.array(right, dtype)


def _quantised(d, x, w):
    scale, zero = d.array([]), d.array([], np.uint8)
    return x, scale, zero, w, scale, zero, scale, zero


case("MatMul")(lambda d: call(*_factors(d, np.float32)))
case("MatMulInteger")(lambda d: call(*_factors(d, np.uint8)))
case("QLinearMatMul")(lambda d: call(*_quantised(d, *_factors(d, np.uint8))))


@case("Gemm")
def _gemm(d):
    rows, inner, columns = d.shape(3, 3)
    a, b, swap_a, swap_b = d.array([rows, inner]), d.array([inner, columns]), d.flag(), d.flag()
    c = d.maybe(d.array(d.narrowed([rows, columns])), 0.8)
    return call(a.T.copy() if swap_a else a, b.T.copy() if swap_b else b, c, transA=swap_a, transB=swap_b)


@case("Einsum")
def _einsum(d):
    equation = d.choice(
        ["ij,jk->ik", "ij,jk", "bij,bjk->bik", "ii->i", "ji", "ij->", "...ij,...jk->...ik", "i...,i...", "ib, Ab"]
    )
    sizes, batch, operands = {label: d.size() for label in "ijkbA"}, d.shape(0, 2), []
    for term in equation.replace(" ", "").partition("->")[0].split(","):
        shape = []
        for label in term.replace("...", "."):
            shape += batch if label == "." else [sizes[label]]
        operands.append(d.array([d.pick(size, size, size, 1) for size in shape]))
    return call(*operands, equation=equation)


@case("BatchNormalization")
def _batch_norm(d):
    x = d.array(d.shape(2))
    spatial = d.pick(None, 1, 0) if d.opset < 9 else None
    statistics = [d.array(x.shape[1:] if spatial == 0 else x.shape[1:2]) for _ in range(4)]
    training = d.maybe(1, 0.2) if d.opset >= 14 else None
    return call(x, *statistics, spatial=spatial, training_mode=training, outputs=3 if training else 1)


@case("InstanceNormalization")
def _instance_norm(d):
    x = d.array(d.shape(3))
    return call(x, d.array(x.shape[1:2]), d.array(x.shape[1:2]))


@case("GroupNormalization")
def _group_norm(d):
    groups, each = d.ints(2, 1, 3)
    count = groups if d.opset < 21 else groups * each
    x = d.array([d.size(), groups * each, *d.shape(1, 2)])
    return call(x, d.array([count]), d.array([count]), num_groups=groups, epsilon=d.maybe(0.1))


@case("LayerNormalization")
def _layer_norm(d):
    x, axis = _with_axis(d, d.array(d.shape(1)))
    shape = d.pick(x.shape[axis:], d.narrowed(x.shape))
    return call(x, d.array(shape), d.maybe(d.array(shape)), axis=axis, outputs=d.pick(1, 1, 3))


@case("RMSNormalization")
def _rms_norm(d):
    x, axis = _with_axis(d, d.array(d.shape(1)))
    return call(x, d.array(d.pick(x.shape[axis:], d.narrowed(x.shape))), axis=axis)


case("LRN")(lambda d: call(d.array(d.shape(4, 4)), size=d.pick(1, 3)))
case("MeanVarianceNormalization")(lambda d: call(d.array(d.shape(4, 4)), axes=d.maybe([0, 1, 2, 3])))

# Images

case("GlobalAveragePool GlobalMaxPool GlobalLpPool")(lambda d: call(d.array(d.shape(3, 5))))


def _window(d, kernel):
    count = len(kernel)
    auto_pad = d.pick(None, None, None, "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", d.maybe("", 0.4))
    pads = [d.randrange(size) for size in kernel * 2]
    return {
        "auto_pad": auto_pad,
        "pads": d.maybe(pads, 0.7 if auto_pad in (None, "", "NOTSET") else 0.1),
        "strides": d.maybe(d.ints(count, 1, 4), 0.7),
        "dilations": d.maybe(d.ints(count, 1, 3), 0.3),
    }


@case("MaxPool AveragePool LpPool")
def _pool(d):
    kernel = d.ints(d.pick(1, 1, 2), 1, 4)
    x = d.array([d.size(), d.size(), *d.shape(len(kernel), len(kernel))])
    flags = {"ceil_mode": d.flag(), "count_include_pad": d.flag()}
    return call(x, kernel_shape=kernel, **flags, **_window(d, kernel), outputs=d.pick(1, 1, 2))


def _convolution(d, dtype):
    kernel, group, (channels, filters) = d.ints(d.pick(1, 1, 2), 1, 4), d.pick(1, 1, 2), d.ints(2, 1, 2)
    x = d.array([d.size(), channels * group, *d.shape(len(kernel), len(kernel))], dtype)
    attrs = {"group": group, "kernel_shape": d.maybe(kernel), **_window(d, kernel)}
    return x, d.array([filters * group, channels, *kernel], dtype), attrs


@case("Conv")
def _conv(d):
    x, w, attrs = _convolution(d, np.float32)
    return call(x, w, d.maybe(d.array(w.shape[:1])), **attrs)


@case("ConvInteger")
def _conv_integer(d):
    x, w, attrs = _convolution(d, np.uint8)
    return call(x, w, **attrs)


@case("QLinearConv")
def _q_linear_conv(d):
    x, w, attrs = _convolution(d, np.uint8)
    return call(*_quantised(d, x, w), **attrs)


@case("ConvTranspose")
def _conv_transpose(d):
    x, w, attrs = _convolution(d, np.float32)
    count = x.ndim - 2
    extra = [d.randrange(stride) for stride in attrs["strides"] or [1] * count]
    stated = d.maybe(d.ints(count, 1, 12), 0.2)
    return call(x, d.array([x.shape[1], *w.shape[1:]]), output_padding=d.maybe(extra), output_shape=stated, **attrs)


@case("Resize Upsample")
def _resize(d):
    x, mode = d.array(d.shape(4, 4)), d.pick(None, "nearest", "linear")
    growing = [1, 2, 3, 1.5, 1.1, 2.3, 1.7]
    factors = growing if d.opset < 10 or d.maybe(True, 0.3) else [*growing, 0.5, 0.25, 0.7, 0.6, 0.3, 0.9, 1 / 3]
    axes = d.maybe(d.pick([2, 3], [3, 2], [-1, -2])) if d.opset >= 18 else None
    scales, sizes = [d.choice(factors), d.choice(factors)], d.shape(2, 2)
    if axes is None:
        scales, sizes = [1, 1, *scales], [*x.shape[:2], *sizes]
    transform = d.pick(None, "asymmetric", "align_corners", "pytorch_half_pixel", "tf_crop_and_resize")
    roi = [0.0] * len(scales) + [1.0] * (len(scales) - 1) + [0.5] if transform == "tf_crop_and_resize" else []
    attrs = {"mode": mode, "axes": axes, "coordinate_transformation_mode": transform}
    attrs["roi"] = np.float32(roi) if roi or d.opset < 13 else None
    if d.opset < 11 or d.maybe(True):
        return call(x, scales=np.float32(scales), **attrs)
    policy = d.pick(None, "stretch", "not_larger", "not_smaller")
    return call(
        x, scales=np.float32([]) if d.opset < 13 else None, sizes=sizes, keep_aspect_ratio_policy=policy, **attrs
    )


@case("GridSample")
def _grid_sample(d):
    x = d.array(d.shape(4, 4))
    modes = ("bilinear", "bicubic") if d.opset < 20 else ("linear", "cubic")
    grid = d.array([x.shape[0], *d.shape(2, 2), 2]) - 1
    return call(x, grid, mode=d.pick(None, "nearest", *modes), align_corners=d.flag())


@case("RoiAlign")
def _roi_align(d):
    x, count = d.array([d.randint(1, 2), d.size(), *d.ints(2, 2, 6)]), d.size()
    boxes = d.array([count, 4]) + np.float32([0, 0, 2, 2])
    size = {"output_height": d.maybe(d.randint(1, 3)), "output_width": d.maybe(d.randint(1, 3))}
    return call(x, boxes, np.zeros(count, np.int64), mode=d.maybe("max"), **size)


@case("NonMaxSuppression")
def _non_max_suppression(d):
    batch, boxes, classes = d.shape(3, 3)
    return call(d.array([batch, boxes, 4]), d.array([batch, classes, boxes]), max_output_boxes_per_class=[2])


# Sequences and signals


def _recurrent(d, gates):
    (steps, batch), (width, hidden) = d.shape(2, 2), d.ints(2, 1, 3)
    direction = d.pick(None, "forward", "reverse", "bidirectional")
    ways = 2 if direction == "bidirectional" else 1
    gates *= hidden
    operands = d.array([steps, batch, width]), d.array([ways, gates, width]), d.array([ways, gates, hidden])
    return call(*operands, hidden_size=hidden, direction=direction, layout=d.maybe(0), outputs=d.randint(1, 3))


case("RNN")(lambda d: _recurrent(d, 1))
case("GRU")(lambda d: _recurrent(d, 3))
case("LSTM")(lambda d: _recurrent(d, 4))


@case("Attention")
def _attention(d):
    (batch, queries, keys), (shared, ratio, width, value_width) = d.shape(3, 3), d.ints(4, 1, 3)
    shapes = [(shared * ratio, queries, width), (shared, keys, width), (shared, keys, value_width)]
    past = [d.array([batch, shared, length, size]) for length in [d.size()] for size in (width, value_width)]
    past, outputs = d.pick(([], 1), (past, 3), (past, 4))
    options = {"is_causal": d.flag(), "outputs": outputs}
    if d.maybe(True):
        return call(*(d.array([batch, *shape]) for shape in shapes), None, *past, **options)
    operands = [d.array([batch, length, heads * size]) for heads, length, size in shapes]
    return call(*operands, None, *past, q_num_heads=shared * ratio, kv_num_heads=shared, **options)


@case("RotaryEmbedding")
def _rotary_embedding(d):
    (batch, length), (heads, half) = d.shape(2, 2), d.ints(2, 1, 3)
    shape = d.pick([batch, heads, length, 2 * half], [batch, length, heads * 2 * half])
    return call(d.array(shape), d.array([batch, length, half]), d.array([batch, length, half]), num_heads=heads)


@case("STFT")
def _stft(d):
    length = d.randint(1, 5)
    signal = d.array([d.size(), d.size() + d.pick(0, 6), *d.pick([], [1], [1], [2])])
    window, stated = d.pick((d.array([length]), None), (None, length), (d.array([length]), length))
    return call(signal, frame_step=d.randint(1, 3), window=window, frame_length=stated, onesided=d.flag())


@case("DFT")
def _dft(d):
    x = d.array([*d.shape(2, 3), d.pick(1, 2)])
    axis = d.pick(None, 1, -2, x.ndim - 2)
    return call(x, dft_length=d.maybe(d.randint(1, 6), 0.3), axis=axis, onesided=d.flag(), inverse=d.flag())

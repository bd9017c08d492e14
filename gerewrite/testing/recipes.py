"""For each operator, how to choose operands and attributes that fit together."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from gerewrite.ir.dims import Dim, product
from gerewrite.ops import OPERATORS
from gerewrite.ops.algebra import broadcast
from gerewrite.testing.pattern_graphs import Recipe, Site
from gerewrite.testing.sketch import BOOL, DTYPES, F16, F32, F64, I32, I64, Type, Unbuildable

# By portable name, or by `ge.` and GE's own. `*` is for all others.
RECIPES: dict[str, Recipe] = {}
_CAST_TYPES = {F32: 5, F16: 3, F64: 3, I32: 3, I64: 3, BOOL: 1, np.dtype("int8"): 1, np.dtype("uint8"): 1}
_COMPARISONS = "Equal Less Greater LessOrEqual GreaterOrEqual ge.Equal ge.Less ge.Greater ge.LessEqual ge.GreaterEqual"
_END = 2**31 - 1


def recipe(names: str) -> Callable[[Recipe], Recipe]:
    """Register the decorated function for each of `names`."""

    def register(function: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _static(dim: Dim) -> int:
    if not isinstance(dim, int):
        raise Unbuildable
    return dim


def _broadcast_operands(s: Site, want: Type, ports: list[int]) -> Type:
    """The first operand has the wanted shape, unless it is the one that is broadcast."""
    ports = s.rigid_first([port for port in ports if s.has(port)])
    if (
        len(ports) > 1
        and all(map(s.is_free, ports))
        and s.literal(ports[-1]) is None
        and s.choices.maybe(f"{s.key}.swap", 0.15)
    ):
        ports.reverse()
    if len(ports) > 1 and want.shape and s.choices.maybe(f"{s.key}.narrow", 0.12):
        axis = len(want.shape) - 1 - s.choices.pick(f"{s.key}.narrow.axis", range(len(want.shape)))
        dtype, shape = s.operand(ports[0], want.dtype, (*want.shape[:axis], 1, *want.shape[axis + 1 :]))
        shape = broadcast([shape, want.shape]) or ()
    else:
        dtype, shape = s.operand(ports[0], *want)
    for port in ports[1:]:
        other = (
            s.sketch.broadcastable(f"{s.key}.{port}", shape)
            if s.is_free(port) or s.choices.maybe(f"{s.key}.{port}.other", 0.25)
            else shape
        )
        shape = broadcast([shape, s.operand(port, dtype, other).shape]) or ()
    return Type(dtype, shape)


@recipe("*")
def _any(s: Site, want: Type) -> Any:
    if s.terms:
        _broadcast_operands(s, want._replace(shape=s.with_rank(want.shape, 0)), list(range(len(s.terms))))
    return s.finish()


@recipe("Const ge.Const")
def _const(s: Site, want: Type) -> Any:
    static = Type(want.dtype, tuple(dim if isinstance(dim, int) else 1 for dim in want.shape))
    array = s.attr("value", lambda key: s.sketch.array(key, static))
    return s.sketch.graph.add_const(s.sketch.array(s.key, static) if array is None else array)


RECIPES["Data"] = lambda s, want: s.sketch.input(s.key.lower(), want)


@recipe(_COMPARISONS)
def _comparison(s: Site, want: Type) -> Any:
    return _any(s, want._replace(dtype=s.choices.weighted("dtype", DTYPES)))


@recipe("Not And Or ge.LogicalNot ge.LogicalAnd ge.LogicalOr")
def _logic(s: Site, want: Type) -> Any:
    return _any(s, want._replace(dtype=BOOL))


@recipe("Where ge.SelectV2")
def _where(s: Site, want: Type) -> Any:
    shape = _broadcast_operands(s, want, [1, 2]).shape
    s.operand(0, BOOL, s.sketch.broadcastable(f"{s.key}.condition", shape))
    return s.finish()


@recipe("Cast ge.Cast")
def _cast(s: Site, want: Type) -> Any:
    key = "to" if s.name == "Cast" else "dst_type"
    source = s.operand(0, s.choices.weighted(f"{s.key}.from", _CAST_TYPES), want.shape).dtype
    first = s.grower.earlier.setdefault("first dtype", source)
    s.attr(key, lambda name: s.choices.pick(f"{name}.which", (want.dtype, first, source), (5, 3, 1)))
    if isinstance(s.attrs.get("to"), int):
        s.attrs["to"] = next(
            each for each in _CAST_TYPES if s.sketch.root.state.dialect.dtype_code(each) == s.attrs["to"]
        )
    return s.finish()


@recipe("Clip ge.ClipByValue")
def _clip(s: Site, want: Type) -> Any:
    dtype = s.operand(0, *want).dtype
    low = s.choices.pick(f"{s.key}.low", (0, -1, 1, -3, 4))
    for port, bound in ((1, low), (2, low + s.choices.pick(f"{s.key}.width", (6, 1, 2, 0)))):
        if s.has(port) and s.choices.maybe(f"{s.key}.{port}.variable", 0.1):
            s.operand(port, dtype, (), const=0)
        else:
            s.integers(port, bound, dtype)
    return s.finish()


@recipe("PRelu")
def _prelu(s: Site, want: Type) -> Any:
    dtype, shape = s.operand(0, *want)
    s.operand(1, dtype, s.sketch.broadcastable(s.key, shape, may_widen=False))
    return s.finish()


@recipe("MatMul Gemm Linear ge.MatMul ge.MatMulV2 ge.MatMulV3 ge.BatchMatMul ge.BatchMatMulV2 ge.GEMM")
def _product(s: Site, want: Type) -> Any:
    is_batched = s.name == "MatMul" or "Batch" in s.name
    flags = {"Gemm": ("transA", "transB"), "ge.GEMM": ("transpose_a", "transpose_b")}.get(s.name)
    flags = flags or (("adj_x1", "adj_x2") if is_batched else ("transpose_x1", "transpose_x2"))
    options = (0, 1) if s.name == "Gemm" else (False, True)
    swaps = [s.name not in ("MatMul", "Linear") and bool(s.attr(flag, options)) for flag in flags]
    ranks = [
        s.choices.weighted(f"{s.key}.rank{k}", {2: 8 + 6 * k, 3: 4, 1: s.name == "MatMul", 4: 1}) if is_batched else 2
        for k in (0, 1)
    ]
    full = s.with_rank(want.shape, 4)
    inner, dtype, batch = s.sketch.dim(f"{s.key}.inner"), want.dtype, full[:-2]
    outer = list(full[-2:])
    shape: Any
    for port in s.rigid_first([0, 1]):
        matrix = (outer[0], inner) if port == 0 else (inner, outer[1])
        shape = (
            (*batch[len(batch) - ranks[port] + 2 :], *matrix[:: -1 if swaps[port] else 1])
            if ranks[port] > 1
            else (inner,)
        )
        dtype, shape = s.operand(port, dtype, shape)
        if not shape:
            raise Unbuildable
        matrix = (shape * 2)[-2:][:: -1 if swaps[port] else 1]
        inner, outer[port], batch = matrix[1 - port], matrix[port], (*batch, *shape[:-2])[-2:]
    is_vector = s.name.startswith("ge.") and s.name != "ge.GEMM"
    if s.has(2):
        s.operand(
            2,
            dtype,
            outer[1:]
            if is_vector or not s.choices.maybe(f"{s.key}.c", 0.4)
            else s.sketch.broadcastable(f"{s.key}.c", tuple(outer), may_widen=False),
        )
    for port in (3, 4) if s.name == "ge.GEMM" else ():
        s.integers(port, s.choices.pick(f"{s.key}.{port}", (1, 2)), dtype)
    return s.finish()


def _window(s: Site, shape: tuple[Dim, ...], *, dilates: bool = True) -> list[int]:
    """Set the attributes of a sliding window, and return a kernel that fits."""
    count = len(shape) - 2

    def each(options: tuple[int, ...], times: int = 1) -> Callable[[str], list[int]]:
        return lambda key: [s.choices.pick(f"{key}.{axis}", options) for axis in range(count * times)]

    auto_pad = s.attr(
        "auto_pad", lambda key: s.choices.weighted(key, {"NOTSET": 8, "SAME_UPPER": 1, "VALID": 1}), "NOTSET"
    )
    s.attr("strides", each((1, 2)))
    kernel = s.attr("kernel_shape", each((2, 1, 3))) or each((2, 1, 3))(f"{s.key}.kernel")
    s.attr("dilations", each((1, 1, 2) if dilates and auto_pad == "NOTSET" else (1,)))
    s.attr(
        "pads",
        lambda key: [
            min(pad, size - (not dilates)) * (auto_pad == "NOTSET")
            for pad, size in zip(each((0, 1), 2)(key), kernel * 2, strict=False)
        ],
    )
    return list(kernel)


def _image(s: Site, want: Type, channels: Dim | None = None) -> Type:
    fixed = next(
        (
            len(value) // (1 + (key == "pads"))
            for key in ("kernel_shape", "strides", "pads", "dilations")
            if (value := s.fixed(key)) is not None
        ),
        None,
    )
    count = fixed or s.choices.weighted("spatial", {2: 6, 1: 1})
    spatial = [s.choices.pick(f"{s.key}.size{axis}", (5, 6, 4)) for axis in range(count)]
    type = s.operand(
        0, want.dtype, (s.sketch.dim("batch"), channels or s.sketch.dim(f"{s.key}.channels", least=1), *spatial)
    )
    if len(type.shape) < 3:
        raise Unbuildable
    return type


@recipe("Conv ConvTranspose")
def _conv(s: Site, want: Type) -> Any:
    group = s.attr("group", (1, 2), 1)
    dtype, shape = _image(s, want, group * s.sketch.dim(f"{s.key}.in", least=1))
    kernel, filters = _window(s, shape), group * s.sketch.dim(f"{s.key}.out", least=1)
    weights = s.operand(
        1,
        dtype,
        (filters, shape[1] // group, *kernel) if s.name == "Conv" else (shape[1], filters // group, *kernel),
        const=0.7,
    ).shape
    s.operand(2, dtype, weights[:1] if s.name == "Conv" else (weights[1] * group,), const=0.7)
    return s.finish()


@recipe("ge.Conv2D")
def _conv_2d(s: Site, want: Type) -> Any:
    group = s.attr("groups", (1, 2), 1)
    dtype, shape = s.operand(0, want.dtype, (1, 2 * group, 5, 5))
    s.operand(1, dtype, (2 * group, shape[1] // group, 2, 2), const=0.7)
    s.operand(2, dtype, (2 * group,), const=0.7)
    for key, options in (
        ("strides", ([1] * 4, [1, 1, 2, 1])),
        ("pads", ([0] * 4, [0, 1, 1, 0])),
        ("dilations", ([1] * 4, [1, 1, 1, 2])),
        ("data_format", ("NCHW",)),
    ):
        s.attr(key, options)
    return s.finish(strides=[1] * 4, pads=[0] * 4, data_format="NCHW")


@recipe("MaxPool AveragePool GlobalAveragePool")
def _pool(s: Site, want: Type) -> Any:
    shape = _image(s, want).shape
    if s.name != "GlobalAveragePool":
        _window(s, shape, dilates=False)
        s.attr("ceil_mode", (0, 0, 1))
    if s.name == "AveragePool":
        s.attr("count_include_pad", (0, 1))
    return s.finish()


@recipe("BatchNormalization")
def _batch_norm(s: Site, want: Type) -> Any:
    dtype, shape = s.operand(0, want.dtype, s.with_rank(want.shape, 2))
    for port in range(1, 5):
        s.operand(port, dtype, shape[1:2], positive=port == 4, const=0.85)
    s.attr("epsilon", (1e-5, 1e-3, 0.25))
    s.attr("momentum", (0.9,))
    s.attr("training_mode", (0,))
    return s.finish()


@recipe("Softmax LogSoftmax LayerNormalization RMSNormalization ArgMax Flatten TopK CumSum")
def _along_an_axis(s: Site, want: Type) -> Any:
    dtype, shape = s.operand(0, want.dtype, s.with_rank(want.shape, 1 + (s.name == "Flatten")))
    if s.name == "CumSum":
        s.integers(1, s.some_axis(f"{s.key}.axis", max(len(shape), 1)))
        return s.finish()
    axis = s.axis("axis", len(shape), OPERATORS[s.name].defaults["axis"])
    if s.name == "TopK":
        s.integers(1, [s.choices.pick(f"{s.key}.k", (1, 2))])
    for port in (1, 2) if s.name.endswith("Normalization") else ():
        s.operand(port, dtype, shape[axis:], const=0.7)
    return s.finish()


@recipe("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL2 ge.ReduceSum ge.ReduceMean ge.ReduceMax")
def _reduce(s: Site, want: Type) -> Any:
    keeps = s.attr("keep_dims", (True, False), False) if s.name.startswith("ge.") else s.attr("keepdims", (1, 0), 1)
    shape = s.operand(0, want.dtype, s.with_rank(want.shape, max(1, min(len(want.shape) + (not keeps), 4)))).shape
    if 0 in shape and not s.name.endswith("Sum"):
        raise Unbuildable("runtimes differ on the mean and the extremes of nothing")
    rank = len(shape)
    if s.name.startswith("ge."):
        s.integers(1, s.some_axes(f"{s.key}.axes", range(rank), rank))
    else:
        s.attr("axes", lambda key: s.some_axes(key, range(rank), rank))
        s.attr("noop_with_empty_axes", (0,))
    return s.finish()


@recipe("Transpose ge.Transpose ge.TransposeD")
def _transpose(s: Site, want: Type) -> Any:
    fixed, shape = s.fixed("perm") or s.literal(1), want.shape
    shape = s.with_rank(shape, 2) if fixed is None else s.with_rank(shape, len(fixed), len(fixed))

    def some_perm(key: str) -> list[int]:
        rank, earlier = len(shape), s.grower.earlier.get("perm")
        ways = {"swap": 3, "any": 6, "identity": 1} | (
            {"inverse": 3, "echo": 2} if earlier and len(earlier) == rank else {}
        )
        way = s.choices.weighted(f"{key}.way", ways)
        if way in ("inverse", "echo"):
            return np.argsort(earlier).tolist() if way == "inverse" else list(earlier)  # type: ignore[arg-type]
        if way == "any" and rank <= 5:
            return list(s.choices.pick(key, list(itertools.permutations(range(rank)))))
        return [*range(rank - 2), rank - 1, rank - 2] if way == "swap" and rank > 1 else list(range(rank))

    # A free operand is shaped to give the wanted result. Any other decides the rank first.
    if not s.is_free(0):
        shape = s.operand(0, want.dtype, shape if fixed is None else [shape[k] for k in np.argsort(fixed)]).shape
    perm = (
        (fixed or some_perm(f"{s.key}.perm"))
        if s.name == "ge.Transpose"
        else s.attr("perm", some_perm, list(range(len(shape)))[::-1])
    )
    if 0 not in s.inputs:
        s.operand(0, want.dtype, [shape[k] for k in np.argsort(perm)])
    s.integers(1, perm)
    return s.finish()


@recipe("Reshape ge.Reshape")
def _reshape(s: Site, want: Type) -> Any:
    fixed = s.literal(1)
    wanted = want.shape if fixed is None else tuple(dim if dim > 0 else 2 for dim in np.ravel(fixed).tolist())
    shape = s.operand(0, want.dtype, wanted).shape
    earlier = s.grower.earlier.setdefault("first shape", shape)
    ways = {"flat": 2, "same": 2, "reversed": 2, "merge first": 2, "merge last": 2, "add one": 2, "first": 2}
    target = list(
        {
            "flat": (product(shape),),
            "same": shape,
            "reversed": shape[::-1],
            "merge first": (product(shape[:2]), *shape[2:]),
            "merge last": (*shape[:-2], product(shape[-2:])),
            "add one": (1, *shape),
            "first": earlier if product(earlier) == product(shape) else shape,
        }[s.choices.weighted(f"{s.key}.way", ways)]
    )
    allowzero = s.attr("allowzero", (0, 1), 0) if s.name == "Reshape" else 0
    for axis, dim in enumerate(target):
        spelling = s.choices.pick(f"{s.key}.spell{axis}", ("as is", "copied", "inferred"), (6, 2.5, 1.5))
        if shape[axis : axis + 1] == (dim,) and not allowzero and (spelling == "copied" or not isinstance(dim, int)):
            target[axis] = 0
        elif -1 not in target and (spelling == "inferred" or not isinstance(dim, int)) and 0 not in shape:
            target[axis] = -1
    s.integers(1, list(map(_static, target)))
    return s.finish()


@recipe("Squeeze ge.Squeeze")
def _squeeze(s: Site, want: Type) -> Any:
    key, shape = "axes" if s.name == "Squeeze" else "axis", list(want.shape[-3:])
    fixed = s.fixed(key)
    places = fixed or [
        s.choices.pick(f"{s.key}.at{k}", range(len(shape) + 1)) for k in range(1 + s.choices.maybe(f"{s.key}.two", 0.3))
    ]
    rank = len(shape) + len(places)
    for place in sorted(axis % rank for axis in places) if s.is_free(0) else ():
        shape.insert(place, 1)
    actual = s.operand(0, want.dtype, shape).shape
    s.attr(key, lambda name: s.some_axes(name, [axis for axis, dim in enumerate(actual) if dim == 1], len(actual)))
    return s.finish()


@recipe("Unsqueeze ge.Unsqueeze")
def _unsqueeze(s: Site, want: Type) -> Any:
    rank = len(s.operand(0, want.dtype, want.shape[-3:]).shape)

    def some(key: str) -> list[int]:
        earlier = s.grower.earlier.get("axes")
        if earlier and s.choices.maybe(f"{key}.echo", 0.4):
            return list(earlier)
        wide = rank + 1 + s.choices.maybe(f"{key}.two", 0.25)
        free = list(range(wide))
        places = [free.pop(s.choices.pick(f"{key}.{k}", range(len(free)))) for k in range(wide - rank)]
        return [place - wide * s.choices.maybe(f"{key}.{k}.negative", 0.3) for k, place in enumerate(places)]

    s.attr("axes", some)
    return s.finish()


@recipe("Concat ge.ConcatD ge.ConcatV2D ge.Concat ge.ConcatV2")
def _concat(s: Site, want: Type) -> Any:
    axis_port = {"ge.Concat": 0, "ge.ConcatV2": len(s.terms) - 1}.get(s.name)
    first, *rest = s.rigid_first([port for port in range(len(s.terms)) if port != axis_port])
    dtype, shape = s.operand(first, want.dtype, s.with_rank(want.shape, 1))
    if axis_port is None:
        axis = s.axis("axis" if s.name == "Concat" else "concat_dim", len(shape))
    else:
        s.integers(axis_port, axis := s.some_axis(f"{s.key}.axis", len(shape)))
        axis %= len(shape)
    for port in rest:
        size = s.sketch.dim(f"{s.key}.{port}.size") if s.choices.maybe(f"{s.key}.{port}.other", 0.5) else shape[axis]
        s.operand(port, dtype, (*shape[:axis], size, *shape[axis + 1 :]), const=0.15)
    return s.finish()


@recipe("Split")
def _split(s: Site, want: Type) -> Any:
    count, shape, split = s.term.count or 2, list(s.with_rank(want.shape, 1)), s.fixed("split")
    axis = s.axis("axis", len(shape), 0)
    shape[axis] = sum(split) if split else count * s.sketch.dim(f"{s.key}.part", least=1)
    size = _static(s.operand(0, want.dtype, shape).shape[axis])
    split = s.attr(
        "split",
        lambda key: [
            first := s.choices.pick(key, (size // count, 1)),
            *[size // count] * (count - 2),
            size - first - size // count * (count - 2),
        ],
    )
    s.attr("num_outputs", (None if split else count,))
    return s.finish(**{} if split else {"num_outputs": count})


@recipe("Gather GatherElements")
def _gather(s: Site, want: Type) -> Any:
    shape = s.operand(0, want.dtype, s.with_rank(want.shape, 1)).shape
    size = shape[s.axis("axis", len(shape), 0)]
    picks = (
        s.choices.pick(f"{s.key}.indices", ((2,), (), (1,), (2, 2)))
        if s.name == "Gather"
        else tuple(map(_static, shape))
    )
    if s.is_free(1) and s.literal(1) is None and s.choices.maybe(f"{s.key}.variable", 0.3):
        s.operand(1, I64, picks, const=0)
    elif s.name == "Gather" and isinstance(size, int) and s.choices.maybe(f"{s.key}.in order", 0.2):
        s.integers(1, range(size))
    else:
        bound, start = max(size if isinstance(size, int) else 1, 1), s.choices.pick(f"{s.key}.start", (0, 1, -1))
        s.integers(1, ((start + bound + np.arange(np.prod(picks, dtype=int))) % (2 * bound) - bound).reshape(picks))
    return s.finish()


@recipe("Slice")
def _slice(s: Site, want: Type) -> Any:
    named = s.literal(3) or []
    shape = s.operand(0, want.dtype, s.with_rank(want.shape, max([1, *(a + 1 if a >= 0 else -a for a in named)]))).shape
    rank, length = (
        len(shape),
        next((len(fixed) for port in range(1, 5) if isinstance(fixed := s.literal(port), list)), None),
    )
    axes = named or (
        s.some_axes(f"{s.key}.axes", range(rank), rank)
        if s.has(3)
        else list(range(length or min(rank, 1 + s.choices.maybe(f"{s.key}.two", 0.3))))
    )
    axes = s.grower.earlier["axes"] = axes[:length]
    steps = [s.choices.weighted(f"{s.key}.step{k}", {1: 6, 2: 2, -1: 2}) if s.has(4) else 1 for k in range(len(axes))]
    starts = [
        s.choices.weighted(f"{s.key}.start{k}", {0: 5, 1: 3, -1: 1 + 8 * (step < 0), -2: 1})
        for k, step in enumerate(steps)
    ]
    sizes = [dim if isinstance(dim := shape[axis], int) else 4 for axis in axes]
    ends = [
        s.choices.pick(f"{s.key}.end{k}", (_END * np.sign(step), size, 2, 1, -1), (4, 2, 2, 1, 2))
        for k, (step, size) in enumerate(zip(steps, sizes, strict=True))
    ]
    for port, numbers in enumerate((starts, ends, axes, steps), 1):
        s.integers(port, numbers)
    return s.finish()


@recipe("Pad")
def _pad(s: Site, want: Type) -> Any:
    fixed = s.literal(1)
    dtype, shape = s.operand(
        0,
        want.dtype,
        s.with_rank(want.shape, 1) if fixed is None else s.with_rank(want.shape, len(fixed) // 2, len(fixed) // 2),
    )
    where = s.choices.weighted(f"{s.key}.where", {"spatial": 5, "any": 3, "nowhere": 1})
    padded = [
        where == "any" or (where == "spatial" and axis >= min(2, len(shape) - 1)) for axis in range(len(shape))
    ] * 2
    s.integers(
        1, [s.choices.pick(f"{s.key}.pad{k}", (1, 0, 2), (4, 3, 1)) if each else 0 for k, each in enumerate(padded)]
    )
    s.integers(2, s.choices.weighted(f"{s.key}.value", {0: 3, 2: 1, -1: 1}), dtype)
    s.attr("mode", lambda key: s.choices.weighted(key, {"constant": 3, "edge": 1, "reflect": 1}))
    return s.finish()


@recipe("Tile Expand")
def _repeat(s: Site, want: Type) -> Any:
    narrow = s.sketch.broadcastable(s.key, want.shape, may_widen=False) if s.name == "Expand" else want.shape
    shape = s.operand(0, want.dtype, narrow).shape
    if s.name == "Tile":
        s.integers(1, [s.choices.pick(f"{s.key}.{axis}", (1, 2)) for axis in range(len(shape))])
    else:
        s.integers(1, [dim if isinstance(dim, int) else 1 for dim in s.sketch.broadcastable(f"{s.key}.to", shape)])
    return s.finish()


@recipe("ConstantOfShape")
def _constant_of_shape(s: Site, want: Type) -> Any:
    s.integers(0, [dim if isinstance(dim, int) else 1 for dim in want.shape])
    s.attr("value", lambda key: s.sketch.array(key, Type(want.dtype, (1,))))
    return s.finish()


@recipe("Shape Size")
def _measure(s: Site, want: Type) -> Any:
    s.operand(0, s.choices.weighted("dtype", DTYPES), s.sketch.shape(s.key, s.choices.pick(f"{s.key}.rank", (2, 1, 3))))
    if s.name == "Shape":
        s.attr("start", (0, 1))
        s.attr("end", (None, -1))
    return s.finish()


@recipe("Range")
def _range(s: Site, want: Type) -> Any:
    for port, options in enumerate(((0, 1), (4, 5, 0), (1, 2))):
        s.integers(port, s.choices.pick(f"{s.key}.{port}", options), want.dtype)
    return s.finish()

"""How a node of each standard operator is written at a later opset, so that it computes what it did.

This covers every change from opset 7 on. Most only move an attribute to an input; the others are listed by operator.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.onnx import schemas
from gerewrite.dialects.onnx.tensors import code_of
from gerewrite.errors import SpellingError
from gerewrite.ir import edits
from gerewrite.ir.attrs import freeze
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.dims import lower_bound
from gerewrite.ir.internals import attrs_of, inputs_of, stored_name_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import building
from gerewrite.ir.value import Value
from gerewrite.ops.library.attention import with_infinities

FIRST_OPSET = 7
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
# The name that an attribute has as an input, where that is another.
_PORT_NAMES = {"value": "constant_value", "k": "K"}


class Upgrade:
    """One node of the `old` opset, on its way to the opset that the builder's graph has now."""

    def __init__(self, builder: GraphBuilder, node: Node, old: int) -> None:
        self.builder = builder
        self.node = node
        self.old = old
        self.new = builder.graph.opset or 0
        self.inputs: list[Any] = list(inputs_of(node))
        self.attrs = {name: value for name, value in attrs_of(node).items() if not name.startswith("__")}

    def add(self, type: str, *inputs: Value | None, **attrs: Any) -> Value:
        """A node with one output, whose parameters may be attributes or inputs."""
        return _add(self.builder, type, inputs, attrs, 1)[0]

    def rebuilt(self, type: str = "", outputs: int = 0) -> Sequence[Value]:
        """The node with its present `inputs` and `attrs`."""
        results = _add(self.builder, type or self.node.type, self.inputs, self.attrs, outputs or len(self.node.outputs))
        # An output without a name is one that is not computed.
        for old, new in zip(self.node.outputs, results, strict=False):
            if not stored_name_of(old):
                edits.set_value_name(new, "")
        return results

    def ints(self, *numbers: int) -> Value:
        """A constant vector."""
        return self.builder.const(numbers, INT64)


def _add(
    b: GraphBuilder, type: str, inputs: Sequence[Value | None], parameters: dict[str, Any], outputs: int
) -> Sequence[Value]:
    """Add a node, with a constant input for each parameter that is not an attribute at this opset."""
    schema = schemas.require(type, b.graph.opset)
    names = [port.name for port in schema.ports]
    ports = list(inputs)
    attrs = {}
    for name, value in parameters.items():
        port = _PORT_NAMES.get(name, name)
        if name in schema.kinds:
            attrs[name] = freeze(value)
        elif port in names:
            index = names.index(port)
            ports += [None] * (index + 1 - len(ports))
            ports[index] = _constant(b, name, value, ports[0])
        else:
            raise SpellingError(f"{type} has no {name} there")
    return b.node(type, ports, attrs, outputs).outputs


def _constant(b: GraphBuilder, name: str, value: Any, x: Value | None) -> Value:
    if name in ("ratio", "roi", "scales"):
        return b.const(value, FLOAT32)
    if name not in ("min", "max", "value"):
        return b.const([value] if name == "k" else value, INT64)
    if x is not None and x.dtype is not None:
        with np.errstate(over="ignore"):
            return b.const(np.float32(value).astype(x.dtype))
    if schemas.schema_of("CastLike", "", b.graph.opset) is None:
        raise SpellingError(f"its {name} needs the dtype of its input, which is not known")
    return b.node("CastLike", [b.const(value, FLOAT32), x], {}).outputs[0]


Upgrader = Callable[[Upgrade], Sequence[Value]]
# Operators whose meaning changed, or whose attributes did more than move: the opsets of that, and what to do.
_UPGRADERS: dict[str, tuple[tuple[int, ...], Upgrader]] = {}


def _changed(types: str, *opsets: int) -> Callable[[Upgrader], Upgrader]:
    def register(upgrader: Upgrader) -> Upgrader:
        _UPGRADERS.update(dict.fromkeys(types.split(), (opsets, upgrader)))
        return upgrader

    return register


@functools.cache
def differs(type: str, old: int, new: int) -> bool:
    """Whether a node that is valid at the old opset may be invalid, or mean something else, at the new one."""
    before = schemas.schema_of(type, "", old)
    after = schemas.schema_of(type, "", new)
    if type in _UPGRADERS and any(old < opset <= new for opset in _UPGRADERS[type][0]):
        return True
    if before is None or after is None:
        return before is not None
    return (
        after.min_inputs > before.min_inputs
        or not set(after.required) <= set(before.required)
        or any(name not in after.kinds for name in before.kinds)
        or any(after.defaults.get(name, default) != default for name, default in before.defaults.items())
    )


def covers(type: str, opset: int) -> bool:
    """Whether the operator has, at that opset, a definition that `respell` knows."""
    if opset >= FIRST_OPSET:
        return True
    early = schemas.schema_of(type, "", opset)
    known = schemas.schema_of(type, "", FIRST_OPSET)
    return early is not None and known is not None and early.native.since_version == known.native.since_version


def respell(builder: GraphBuilder, node: Node, old: int) -> Sequence[Value]:
    """Build at the graph's opset what `node` computed at the `old` one. Raises `SpellingError` if there is no way."""
    upgrade = Upgrade(builder, node, old)
    if node.type in _UPGRADERS:
        return _UPGRADERS[node.type][1](upgrade)
    # A default that changes, in an ONNX later than these upgraders, is kept by spelling it out.
    before = schemas.schema_of(node.type, "", old)
    after = schemas.schema_of(node.type, "", upgrade.new)
    if before is not None and after is not None:
        for name, default in before.defaults.items():
            if after.defaults.get(name, default) != default:
                upgrade.attrs.setdefault(name, default)
    return upgrade.rebuilt()


@_changed("Scatter", 11)
def _scatter(u: Upgrade) -> Sequence[Value]:
    return u.rebuilt("ScatterElements")


@_changed("Scan", 9)
def _scan(u: Upgrade) -> Sequence[Value]:
    raise SpellingError("at opset 8 it scans a batch of sequences, and later only one")


@_changed("Split", 18)
def _split(u: Upgrade) -> Sequence[Value]:
    if u.attrs.get("split") == []:
        del u.attrs["split"]
    if u.new >= 18 and "split" not in u.attrs and not any(u.inputs[1:]):
        u.inputs = u.inputs[:1]
        u.attrs["num_outputs"] = len(u.node.outputs)
    return u.rebuilt()


@_changed("RoiAlign", 16)
def _roi_align(u: Upgrade) -> Sequence[Value]:
    u.attrs["coordinate_transformation_mode"] = "output_half_pixel"
    return u.rebuilt()


@_changed("GridSample", 20)
def _grid_sample(u: Upgrade) -> Sequence[Value]:
    u.attrs["mode"] = u.attrs.get("mode", "bilinear").removeprefix("bi")
    return u.rebuilt()


@_changed("Attention", 25)
def _attention(u: Upgrade) -> Sequence[Value]:
    """With a cache and more new keys than queries, onnxruntime aligns the causal mask differently from then on.

    It also no longer gives zeros for a query whose keys are all masked by the least float.
    """
    q, k = u.inputs[:2]
    has_cache = any(u.inputs[4:6])
    have_one_length = q.shape and k.shape and q.shape[-2:-1] == k.shape[-2:-1]
    if u.attrs.get("is_causal") and has_cache and not have_one_length:
        raise SpellingError("its causal mask may be aligned differently, unless queries and keys have one length")
    if any(u.inputs[3:4]) and u.inputs[3].dtype is not None:
        with building(u.builder):
            u.inputs[3] = with_infinities(u.inputs[3])
    return u.rebuilt()


@_changed("MeanVarianceNormalization", 13)
def _mean_variance_norm(u: Upgrade) -> Sequence[Value]:
    """From then on ONNX infers it through its body, and that fails unless the axes are spelled out."""
    u.attrs.setdefault("axes", [0, 2, 3])
    return u.rebuilt()


@_changed("DFT", 20)
def _dft(u: Upgrade) -> Sequence[Value]:
    u.attrs.setdefault("axis", 1)
    return u.rebuilt()


@_changed("Dropout", 10, 12)
def _dropout(u: Upgrade) -> Sequence[Value]:
    if any(mask.is_read for mask in u.node.outputs[1:]):
        raise SpellingError("its mask is read, and before opset 12 that has no defined value outside training")
    return u.rebuilt(outputs=1)


@_changed("BatchNormalization", 9, 14)
def _batch_norm(u: Upgrade) -> Sequence[Value]:
    """Without `spatial`, the statistics are per element of a sample, and so broadcast as they are."""
    is_spatial = u.attrs.pop("spatial", 1)
    if any(stored_name_of(value) for value in u.node.outputs[1:]):
        if u.new >= 14 or not is_spatial:
            raise SpellingError("it trains, and its further outputs have changed")
        return u.rebuilt()
    if is_spatial:
        return u.rebuilt(outputs=1)
    x, scale, bias, mean, variance = u.inputs
    epsilon = _constant(u.builder, "value", u.attrs.get("epsilon", 1e-5), x)
    factor = u.add("Div", scale, u.add("Sqrt", u.add("Add", variance, epsilon)))
    return [u.add("Add", u.add("Mul", u.add("Sub", x, mean), factor), bias)]


@_changed("GroupNormalization", 21)
def _group_norm(u: Upgrade) -> Sequence[Value]:
    """Its scale and bias were per group, and become per channel."""
    x = u.inputs[0]
    groups = u.attrs["num_groups"]
    channels = x.shape[1] if x.shape is not None and len(x.shape) > 1 else None
    for port in (1, 2):
        per_group = u.inputs[port]
        if isinstance(channels, int) and per_group.const is not None:
            u.inputs[port] = u.builder.const(np.repeat(per_group.const, channels // groups))
            continue
        repeats = u.add("Div", u.add("Shape", x, start=1, end=2), u.ints(groups))
        column = u.add("Reshape", per_group, u.ints(-1, 1))
        table = u.add("Expand", column, u.add("Concat", u.ints(groups), repeats, axis=0))
        u.inputs[port] = u.add("Reshape", table, u.ints(-1))
    if x.dtype is not None and x.dtype == np.float64:
        u.attrs["stash_type"] = code_of(x.dtype)
    return u.rebuilt()


@_changed("Softmax LogSoftmax Hardmax", 13)
def _softmax(u: Upgrade) -> Sequence[Value]:
    """It took all the axes from its own on as one, and now takes its own alone."""
    x = u.inputs[0]
    axis = u.attrs.get("axis", 1)
    type = u.node.type
    if axis == -1 or (x.shape is not None and axis < len(x.shape) and all(dim == 1 for dim in x.shape[axis:][1:])):
        return [u.add(type, x, axis=axis)]

    def flattened(inner: Upgrade, **options: int) -> Value:
        rows = inner.add(type, inner.add("Flatten", x, axis=axis), axis=-1)
        return inner.add("Reshape", rows, inner.add("Shape", x), **options)

    if u.new >= 14:
        return [flattened(u, allowzero=1)]
    if x.shape is not None and 0 in x.shape:
        return [u.add("Identity", x)]
    # Without `allowzero`, a size of 0 copies a dim of the matrix. That is right only for the batch.
    if x.shape is not None:
        must_not_be_empty = x.shape[1:] if axis == 1 else x.shape
        if all(lower_bound(dim) > 0 for dim in must_not_be_empty):
            return [flattened(u)]
    branches = {}
    for role, build in (("then_branch", flattened), ("else_branch", lambda inner: inner.add("Identity", x))):
        branch = u.builder.graph.new_subgraph(role)
        branches[role] = branch.set_outputs([build(Upgrade(GraphBuilder(branch), u.node, u.old))])
    return [u.add("If", u.add("Cast", u.add("Size", x), to=code_of(np.dtype(bool))), **branches)]


@_changed("Upsample", 9, 10)
@_changed("Resize", 11, 13)
def _resize(u: Upgrade) -> Sequence[Value]:
    if u.old >= 11:
        return _resize_from_11(u)
    if u.new <= 10:
        return u.rebuilt("Resize" if u.new == 10 else "Upsample")
    x = u.inputs[0]
    scales = u.builder.const(u.attrs["scales"], FLOAT32) if "scales" in u.attrs else u.inputs[1]
    mode = u.attrs.get("mode", "nearest")
    known = scales.const

    def resize(source: Value, factors: Value, rounding: str) -> Value:
        options = {"mode": mode, "coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        region: dict[str, Any] = {"roi": []} if u.new < 13 else {}
        return u.add("Resize", source, None, factors, **options, **region)

    # The nearest element was found by rounding down on an axis that grows, and up on one that shrinks.
    if mode != "nearest" or u.node.type == "Upsample" or (known is not None and (known >= 1).all()):
        return [resize(x, scales, "floor")]
    if known is not None and (known <= 1).all():
        return [resize(x, scales, "ceil")]
    one, two, half = (u.builder.const(number, FLOAT32) for number in (1, 2, 0.5))
    shrinks = u.add("Less", scales, one)
    shrunk = resize(x, u.add("Where", shrinks, scales, one), "ceil")
    # onnxruntime copies its input if no size changes, whatever the scales. The shrunk axes are doubled and halved
    # again, so that the last step changes a size just when the original did.
    doubled = resize(shrunk, u.add("Where", shrinks, two, one), "floor")
    return [resize(doubled, u.add("Where", shrinks, half, scales), "floor")]


def _resize_from_11(u: Upgrade) -> Sequence[Value]:
    if u.attrs.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise SpellingError("tf_half_pixel_for_nn is withdrawn from opset 13 on")
    # An empty tensor stood for the scales that `sizes` replaces. Now they must be left out.
    if len(u.inputs) > 3 and u.inputs[3] is not None and u.inputs[3].shape != (0,):
        u.inputs[2] = None
    return u.rebuilt()

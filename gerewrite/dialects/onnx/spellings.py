"""The portable operators in ONNX, at every opset from 7 on.

Most have ONNX's own name and form. The rest differ by opset in whether a parameter is an
attribute or a constant input, or in what a default means.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.onnx import ambiguities, natives, schemas
from gerewrite.dialects.onnx.stated_defaults import defaults_to_state
from gerewrite.dialects.onnx.tensors import DTYPES, code_of
from gerewrite.dialects.table import Table, constant_ints, reads_undeclared_output, split_parts
from gerewrite.errors import SpellingError
from gerewrite.ir import edits
from gerewrite.ir.attrs import freeze
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import DType, is_float
from gerewrite.ir.internals import attrs_of, dialect_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Call
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value, detached_const
from gerewrite.ops import OPERATORS
from gerewrite.ops.portable import Portable

TABLE = Table(schemas.OnnxDeclarations(), native_traits=natives.traits_of)
INT64 = np.dtype(np.int64)
# Portable inputs that early opsets keep as attributes: the name there of each input after the first.
_EARLY_ATTRIBUTES = {
    "Clip": ("min", "max"),
    "Pad": ("pads", "value"),
    "Reshape": ("shape",),
    "Slice": ("starts", "ends", "axes", "steps"),
    "TopK": ("k",),
}
# A hint of the first opsets, their switch for broadcasting, and the order of indices that nothing reads.
_WITHOUT_EFFECT = ("consumed_inputs", "broadcast", "storage_order")


def _read(op: Portable, node: Node) -> Call | None:
    """Read a node that has the operator's name."""
    if len(node.outputs) > 1 and reads_undeclared_output(op, node):
        return None
    if not op.defaults and op.name not in _EARLY_ATTRIBUTES and not attrs_of(node):
        return Call(inputs_of(node), {})
    schema = schemas.schema_of(node.type, "", dialect_of(node.graph).opset or 0)
    if schema is None:
        return None
    inputs, stored = inputs_of(node), attrs_of(node)
    if any(_is_lost(op, schema, key, value) for key, value in stored.items() if key not in op.defaults):
        return None
    attrs = {key: stored.get(key, schema.defaults.get(key)) for key in op.defaults}
    if op.name in _EARLY_ATTRIBUTES and len(schema.ports) == 1 and (x := inputs[0]) is not None:
        inputs = list[Value | None]([x])
        for key, port in zip(_EARLY_ATTRIBUTES[op.name], op.ports[1:], strict=True):
            if key in stored and port.dtype is None and x.dtype is None:
                return None
            held = [stored[key]] if key == "k" else stored.get(key)
            dtype = x.dtype if port.dtype is None else INT64
            inputs.append(None if held is None else detached_const(node.graph, held, dtype))
    for index, port in enumerate(schema.ports):
        if port.name in op.defaults and index < len(inputs):
            if inputs[index] is not None and (held := constant_ints(inputs[index])) is None:
                return None
            attrs[port.name] = None if inputs[index] is None else freeze(held)
            inputs = inputs[:index]
    call = Call(inputs, attrs)
    return None if ambiguities.is_ambiguous(op, call) else call


def _is_lost(op: Portable, schema: schemas.Schema, key: str, value: object) -> bool:
    """Whether an attribute that the portable operator lacks has a say in the result."""
    if key not in schema.kinds or key in _WITHOUT_EFFECT or key in _EARLY_ATTRIBUTES.get(op.name, ()):
        return False
    return bool(value != schema.defaults.get(key))


def _write(
    op: Portable, b: GraphBuilder, inputs: Sequence[Value | None], attrs: dict[str, Any], outputs: int | None = None
) -> Sequence[Value]:
    """Write a node that has the operator's name, with a default only where exporters state it, or as given axes."""
    schema = schemas.require(op.name, b.graph.opset)
    ports, stored = list(inputs), {}
    for key, value in attrs.items():
        default = schema.defaults[key] if key in schema.defaults else op.default(key, inputs)
        is_needed = key in schema.required or (key == "axes" and key in b.given and np.size(value) > 0)
        if value is None or (not is_needed and not isinstance(value, Tensor) and _same(value, default)):
            continue
        if key in ("axis", "axes") and (b.graph.opset or 0) < 11 and np.min(value, initial=0) < 0:
            value = _from_the_front(op, inputs[0], value)
        if key in schema.kinds:
            stored[key] = freeze(value)
        elif any(port.name == key for port in schema.ports):
            ports.append(b.const(value, INT64))
        else:
            raise SpellingError(f"at opset {b.graph.opset}, {op.name} has no {key}={value!r}")
    if op.name in _EARLY_ATTRIBUTES and len(schema.ports) == 1:
        for key, value in zip(_EARLY_ATTRIBUTES[op.name], ports[1:], strict=True):
            if value is None or (key == "steps" and set(constant_ints(value) or [0]) == {1}):
                continue
            if value.const is None or key not in schema.kinds:
                raise SpellingError(f"at opset {b.graph.opset}, {op.name} cannot take {key} as an input")
            stored[key] = freeze(value.const.item() if key in ("min", "max", "value", "k") else value.const.tolist())
        ports = ports[:1]
    while len(ports) > schema.min_inputs and ports[-1] is None:
        ports.pop()
    ports += [None] * (schema.min_inputs - len(ports))
    if len(ports) > schema.max_inputs:
        raise SpellingError(f"at opset {b.graph.opset}, {op.name} has no input {op.port(len(ports) - 1).name}")
    node = b.node(op.name, ports, stored, outputs or op.output_count(attrs, b.outputs) or 1)
    edits.add_attrs_to_new_node(node, defaults_to_state(node, schema))
    x = ports[0] if ports else None
    if x is not None and x.dtype is not None and x.dtype not in schema.input_types[0][1]:
        raise SpellingError(f"at opset {b.graph.opset}, {op.name} does not take {x.dtype.name}")
    return node.outputs


def _from_the_front(op: Portable, x: Value | None, axes: Any) -> Any:
    """Negative axes came with opset 11."""
    if x is None or x.rank is None:
        raise SpellingError(f"before opset 11, a negative axis of {op.name} needs the rank of its input")
    rank = x.rank + (np.size(axes) if op.name in ("Unsqueeze", "OneHot") else 0)
    return np.where(np.less(axes, 0), np.add(axes, rank), axes).tolist()


def _same(value: object, default: object) -> bool:
    if isinstance(value, float) and isinstance(default, float) and value != default:
        return bool(np.float32(value) == np.float32(default))
    return bool(value == default)


def _spell_regularly(op: Portable) -> None:
    """Give an operator the spelling that its declaration implies. An irregular one, further down, replaces it."""
    TABLE.reads(op, op.name)(lambda node: _read(op, node))
    TABLE.writes(op)(lambda b, *inputs, **attrs: _write(op, b, inputs, attrs))


for _op in OPERATORS.values():
    if _op.in_onnx:
        _spell_regularly(_op)
TABLE.writes("Const")(lambda b, *, value: b.const(value))


@TABLE.reads("Const", "Const Constant")
def _read_const(node: Node) -> Call | None:
    tensor = dialect_of(node.graph).tensor(node) if node.is_const else None
    return None if tensor is None else Call((), {"value": tensor})


@TABLE.reads("Data", "Data")
def _read_data(node: Node) -> Call | None:
    return Call((), attrs_of(node)) if node.is_input else None


@TABLE.writes("Data")
def _write_data(b: GraphBuilder, *, index: int | None) -> Value:
    return b.node("Data", (), {} if index is None else {"index": index}).outputs[0]


@TABLE.reads("Cast", "Cast")
def _read_cast(node: Node) -> Call | None:
    attrs = attrs_of(node)
    if attrs.get("saturate", 1) != 1 or attrs.get("round_mode", "up") != "up":
        return None
    return Call(inputs_of(node), {"to": attrs["to"] if isinstance(attrs["to"], np.dtype) else DTYPES[attrs["to"]]})


@TABLE.writes("Cast")
def _write_cast(b: GraphBuilder, x: Value | None, *, to: DType) -> Sequence[Value]:
    if to not in schemas.require("Cast", b.graph.opset).output_types[0][1]:
        raise SpellingError(f"at opset {b.graph.opset}, Cast cannot give {to.name}")
    return _write(OPERATORS["Cast"], b, [x], {"to": code_of(to)})


@TABLE.writes("ConstantOfShape")
def _write_constant_of_shape(b: GraphBuilder, shape: Value | None, *, value: object) -> Sequence[Value]:
    fill = Tensor.of(np.reshape(Tensor.of(value).array(), 1))  # type: ignore[arg-type]
    return _write(OPERATORS["ConstantOfShape"], b, [shape], {"value": fill})


@TABLE.reads("Gemm", "Gemm")
def _read_gemm(node: Node) -> Call | None:
    """From opset 29 the first operand may have any rank. The portable operator is that on matrices."""
    x = inputs_of(node)[0]
    return None if (node.graph.opset or 0) >= 29 and x and x.rank != 2 else _read(OPERATORS["Gemm"], node)


@TABLE.reads("Linear", "Gemm")
def _read_linear(node: Node) -> Call | None:
    attrs = attrs_of(node)
    if _read_gemm(node) is None:
        return None
    plain = all(attrs.get(key, default) == default for key, default in OPERATORS["Gemm"].defaults.items())
    return Call(inputs_of(node), {}) if plain and len(inputs_of(node)) == 3 and inputs_of(node)[2] is not None else None


@TABLE.writes("Linear")
def _write_linear(b: GraphBuilder, x: Value | None, w: Value | None, bias: Value | None) -> Sequence[Value]:
    if x is not None and x.dtype is not None and not is_float(x.dtype):
        raise SpellingError(f"Linear is a Gemm in ONNX, and runtimes have no Gemm for {x.dtype.name}")
    return _write(OPERATORS["Gemm"], b, [x, w, bias], {})


@TABLE.writes("Gemm")
def _write_gemm(b: GraphBuilder, x: Value | None, w: Value | None, c: Value | None, **attrs: Any) -> Sequence[Value]:
    if c is None and x is not None and schemas.require("Gemm", b.graph.opset).min_inputs == 3:
        c = b.const([0], x.dtype)
    return _write(OPERATORS["Gemm"], b, [x, w, c], attrs)


@TABLE.reads("Pad", "Pad")
def _read_pad(node: Node) -> Call | None:
    """From opset 18 the pads may be for some axes only."""
    call = _read(OPERATORS["Pad"], node)
    if call is None or not any(call.inputs[3:]):
        return call
    x, pads, fill, axes = call.inputs
    amounts, chosen = constant_ints(pads), constant_ints(axes)
    if x is None or x.rank is None or amounts is None or chosen is None:
        return None
    full = np.zeros((2, x.rank), INT64)
    full[:, chosen] = np.reshape(amounts, (2, -1))
    return Call([x, detached_const(node.graph, full.ravel()), fill], call.attrs)


@TABLE.reads("Split", "Split")
def _read_split(node: Node) -> Call | None:
    call = _read(OPERATORS["Split"], node)
    return call and Call(call.inputs, {**call.attrs, "num_outputs": None if call.attrs["split"] else len(node.outputs)})


@TABLE.writes("Split")
def _write_split(
    b: GraphBuilder, x: Value | None, *, split: Sequence[int] | None, axis: int, num_outputs: int | None
) -> Sequence[Value]:
    count, uneven = split_parts(b, x, split, axis, num_outputs)
    # An opset that has `num_outputs` works out uneven parts itself.
    counted = "num_outputs" in schemas.require("Split", b.graph.opset).kinds
    if not counted:
        split = uneven
    attrs = {"split": split, "axis": axis, "num_outputs": count if counted and split is None else None}
    return _write(OPERATORS["Split"], b, [x], attrs, count)


@TABLE.writes("TopK")
def _write_top_k(b: GraphBuilder, x: Value | None, k: Value | None, **attrs: Any) -> Sequence[Value]:
    if k is not None and k.const is not None and k.rank == 0:
        k = detached_const(b.graph, k.const.reshape(1))
    return _write(OPERATORS["TopK"], b, [x, k], attrs)


@TABLE.reads("Resize", "Resize")
def _read_resize(node: Node) -> Call | None:
    """Opset 10 has other ports and another meaning. Opsets 11 and 12 leave an input out by making it empty."""
    call = _read(OPERATORS["Resize"], node) if (node.graph.opset or 0) >= 11 else None
    if call is None:
        return None
    x, *others = call.inputs
    return Call([x, *(None if value is None or value.shape == (0,) else value for value in others)], call.attrs)


@TABLE.writes("Resize")
def _write_resize(b: GraphBuilder, *inputs: Value | None, **attrs: Any) -> Sequence[Value]:
    opset, (x, roi, scales, sizes) = b.graph.opset or 0, inputs
    needed = 19 if attrs["coordinate_transformation_mode"] == "half_pixel_symmetric" else 11
    if opset < needed:
        raise SpellingError(f"this op.Resize needs opset {needed}, and the model has {opset}")
    if opset < 13:
        roi, scales = (value or b.const(np.zeros(0, np.float32)) for value in (roi, scales))
    return _write(OPERATORS["Resize"], b, [x, roi, scales, sizes], attrs)


@TABLE.reads("BatchNormalization", "BatchNormalization")
def _read_batch_norm(node: Node) -> Call | None:
    attrs, opset = attrs_of(node), node.graph.opset or 0
    training = attrs.get("training_mode") or len(node.outputs) > 1 or (opset < 7 and not attrs.get("is_test"))
    # Momentum has no effect outside training, so it never prevents a match.
    return None if training or not attrs.get("spatial", 1) else Call(inputs_of(node), {"epsilon": attrs.get("epsilon")})


def _softmax(op: Portable) -> None:
    """Before opset 13, Softmax flattens from its axis on. That is one axis only if it is the last."""

    def is_one_axis(x: Value | None, axis: int) -> bool:
        return axis == -1 or (x is not None and x.shape is not None and all(d == 1 for d in x.shape[axis:][1:]))

    @TABLE.reads(op, op.name)
    def read(node: Node) -> Call | None:
        call = _read(op, node)
        if call is None or (node.graph.opset or 0) >= 13:
            return call
        return call if is_one_axis(call.inputs[0], call.attrs["axis"]) else None

    @TABLE.writes(op)
    def write(b: GraphBuilder, x: Value | None, *, axis: int) -> Sequence[Value]:
        if (b.graph.opset or 0) >= 13 or is_one_axis(x, axis):
            return _write(op, b, [x], {"axis": axis})
        if x is None or x.rank is None:
            raise SpellingError(f"before opset 13, {op.name} over an inner axis needs the rank of its input")
        perm = list(range(x.rank))
        perm[axis], perm[-1] = perm[-1], perm[axis]
        (moved,) = _write(OPERATORS["Transpose"], b, [x], {"perm": perm})
        (result,) = _write(op, b, [moved], {"axis": x.rank - 1})
        return _write(OPERATORS["Transpose"], b, [result], {"perm": perm})


def _reduction(op: Portable) -> None:
    @TABLE.reads(op, op.name)
    def read(node: Node) -> Call | None:
        call = _read(op, node)
        if call is None:
            return None
        axes, noop = call.attrs["axes"], call.attrs["noop_with_empty_axes"]
        if axes:
            return Call(call.inputs, {**call.attrs, "noop_with_empty_axes": 0})
        attrs = {"axes": freeze([]) if noop else None, "noop_with_empty_axes": int(bool(noop))}
        return Call(call.inputs, {**call.attrs, **attrs})

    @TABLE.writes(op)
    def write(
        b: GraphBuilder, x: Value | None, *, axes: Sequence[int] | None, keepdims: int, noop_with_empty_axes: int
    ) -> Sequence[Value]:
        noop = int(noop_with_empty_axes and not axes)
        return _write(op, b, [x], {"axes": axes or None, "keepdims": keepdims, "noop_with_empty_axes": noop})


for _name in ("Softmax", "LogSoftmax"):
    _softmax(OPERATORS[_name])
for _name in ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2"):
    _reduction(OPERATORS[_name])

"""The `ge_onnx` dump: a GE model in the messages of an ONNX one, for viewers."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import onnx
from google.protobuf import text_format

from gerewrite.dialects.ge import attributes, descs
from gerewrite.dialects.ge.formats.edges import PEER_INDEX, split_entry
from gerewrite.dialects.ge.schema import DataType

PREFIX = "ge:"
# The fields of a node, and those of a desc, that become attributes under their own names.
NODE_FIELDS = (
    "input_name", "src_name", "src_index", "dst_name", "dst_index", "input_i", "output_i", "workspace",
    "workspace_bytes", "is_input_const",
)  # fmt: skip
DESC_FIELDS = (
    "size", "weight_size", "reuse_input", "output_tensor", "device_type", "input_tensor", "real_dim_cnt",
    "data_offset", "cmps_size", "cmps_tab", "cmps_tab_offset",
)  # fmt: skip
# From this many descs on a side, each is one JSON string.
MANY_DESCS = 20
# For each Python type, its type of ONNX attribute and the field for one value.
_ONNX_KINDS = {bytes: ("STRING", "s"), float: ("FLOAT", "f"), int: ("INT", "i")}
Pairs = Iterator[tuple[str, Any]]


def encode(model: Any, content: int, dialect: str = "ge") -> onnx.ModelProto:
    """`content` is as `DUMP_GE_GRAPH`. The operators of an ONNX graph keep their bare names, which viewers know."""
    result = onnx.ModelProto(ir_version=6, producer_name="GE")
    prefix = PREFIX if dialect == "ge" else ""
    _graph(model.graph[0], result.graph, content, prefix, is_root=True)
    for subgraph in model.graph[1:]:
        holder = result.graph.node.add(name=subgraph.name, op_type="subgraph")
        _graph(subgraph, holder.attribute.add(name="graph", type=onnx.AttributeProto.GRAPH).g, content, prefix)
    return result


def _graph(graph: Any, proto: onnx.GraphProto, content: int, prefix: str, *, is_root: bool = False) -> None:
    proto.name = graph.name
    read_ports: dict[str, set[int]] = {}
    for entry in (entry for op in graph.op for entry in op.input):
        if (edge := split_entry(entry)) is not None:
            name, port = edge
            read_ports.setdefault(name, set()).add(port)
    for op in graph.op:
        # Only outputs that are read are listed, and the control output last.
        ports = sorted(read_ports.get(op.name, ()), key=lambda port: (port < 0, port))
        outputs = [f"{op.name}:{port}" for port in ports]
        node = proto.node.add(name=op.name, op_type=prefix + op.type, input=op.input, output=outputs)
        if content < 3:
            for name, value in sorted(dict(_attributes(op, content)).items()):
                _store(node.attribute.add(name=name), value)
    by_name = {op.name: op for op in graph.op}
    if not is_root:
        _boundary(proto.input, graph.input, by_name)
    _boundary(proto.output, graph.output, by_name)


def _boundary(infos: Any, entries: Iterable[str], by_name: Mapping[str, Any]) -> None:
    """Inputs and outputs name nodes. As in GE, each has the dtype of the node's last output, and the dims of all."""
    for entry in entries:
        op = by_name.get(entry.rpartition(":")[0])
        if op is None:
            continue
        tensor = infos.add(name=op.name).type.tensor_type
        tensor.shape.SetInParent()
        for desc in op.output_desc:
            dtype = descs.DTYPES.get(desc.dtype)
            tensor.elem_type = 0 if dtype is None else onnx.helper.np_dtype_to_tensor_dtype(dtype)
            tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension(dim_value=dim) for dim in desc.shape.dim)


def _attributes(op: Any, content: int) -> Pairs:
    yield "id", op.id
    yield "stream_id", op.stream_id
    for field in NODE_FIELDS:
        if held := getattr(op, field):
            yield field, list(held)
    # An optional input that is left out has no desc here, and does not count.
    fed = {index: desc for index, desc in enumerate(op.input_desc) if desc.dtype or desc.layout != "FORMAT_RESERVED"}
    yield from _descs("input", fed, content)
    yield from _descs("output", dict(enumerate(op.output_desc)), content)
    if op.type in ("Const", "Constant") and "value" not in op.attr and op.output_desc:
        yield from _tensor_fields("value", op.output_desc[0])
    for key, held in op.attr.items():
        if key != PEER_INDEX and not key.startswith("_output_name_"):
            # The names of inputs are the only strings that every level has.
            yield from _flattened(key, held, 1 if key == "_input_name_key" else content)


def _descs(side: str, by_port: Mapping[int, Any], content: int) -> Pairs:
    yield f"{side}_desc_nums", len(by_port)
    for port, desc in by_port.items():
        if len(by_port) >= MANY_DESCS:
            texts = {key: text_format.MessageToString(desc.attr[key], as_one_line=True) for key in sorted(desc.attr)}
            yield f"{side}_desc_{port}", json.dumps({**texts, **dict(_desc_fields(desc))})
            continue
        for field, value in _desc_fields(desc):
            yield f"{side}_desc_{field}:{port}", value
        for key, held in desc.attr.items():
            yield from _flattened(f"{side}_desc_attr_{key}:{port}", held, content)


def _dtype_name(desc: Any) -> str:
    known = DataType.values_by_number.get(desc.dtype)
    return str(known.name if known else desc.dtype)


def _desc_fields(desc: Any) -> Pairs:
    def text(key: str, default: str) -> str:
        return str(desc.attr[key].s.decode(errors="replace")) if key in desc.attr else default

    yield "dtype", _dtype_name(desc)
    yield "origin_dtype", text("origin_data_type", "DT_UNDEFINED")
    yield "shape", list(desc.shape.dim)
    yield "origin_shape", list(desc.attr["origin_shape"].list.i) if "origin_shape" in desc.attr else []
    yield "layout", desc.layout
    yield "origin_layout", text("origin_format", "RESERVED")
    yield from ((field, getattr(desc, field)) for field in DESC_FIELDS)


def _flattened(name: str, attr: Any, content: int) -> Pairs:
    """An attribute as numbers, strings and lists of them. Strings and weights are only in a full dump."""
    kind = attributes.stored_kind(attr) or ""
    if kind in ("i", "f", "b") or (kind == "s" and content == 1):
        yield name, getattr(attr, kind)
    elif kind in ("[i]", "[f]", "[b]") or (kind == "[s]" and content == 1):
        if items := getattr(attr.list, kind.strip("[]")):
            yield name, list(items)
    elif kind == "list_list_int":
        yield from ((f"{name}_{k}", list(row.list_i)) for k, row in enumerate(attr.list_list_int.list_list_i))
    elif kind == "t":
        yield from _tensor_fields(name, attr.t.desc)
        if content == 1:
            yield f"{name}_data", attr.t.data


def _tensor_fields(name: str, desc: Any) -> Pairs:
    fields = dict(_desc_fields(desc))
    return ((f"{name}_desc_{field}", fields[field]) for field in ("dtype", "shape", "layout", "device_type"))


def _store(proto: onnx.AttributeProto, value: Any) -> None:
    """Make `proto` hold a number, a string or a list of them. As in GE, a zero or empty value has only its type."""
    items = [_item(each) for each in (value if isinstance(value, list) else [value])]
    kind, field = _ONNX_KINDS[type(items[0]) if items else int]
    if isinstance(value, list):
        proto.type = getattr(onnx.AttributeProto, f"{kind}S")
        getattr(proto, f"{kind.lower()}s").extend(items)
    else:
        proto.type = getattr(onnx.AttributeProto, kind)
        if items[0]:
            setattr(proto, field, items[0])


def _item(value: str | bytes | int | float) -> bytes | int | float:
    if isinstance(value, str):
        return value.encode()
    return int(value) if isinstance(value, bool) else value

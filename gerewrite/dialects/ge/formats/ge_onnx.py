"""The `ge_onnx` dump: a GE model in the messages of an ONNX one, for viewers.

It is read back with names, types, edges and descs, and the attributes that its level kept.
"""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf import text_format

from gerewrite.dialects.ge import attributes, descs
from gerewrite.dialects.ge.dialect import DOMAIN_KEY, TENSORS_KEY, GeDialect
from gerewrite.dialects.ge.formats import reader
from gerewrite.dialects.ge.formats.edges import PEER_INDEX, split_entry
from gerewrite.dialects.ge.prototypes.catalog import declared
from gerewrite.dialects.ge.schema import AttrDef, DataType, ModelDef
from gerewrite.errors import ReadError
from gerewrite.files import prototext
from gerewrite.files.wire import Blobs
from gerewrite.ir.builder import ROLES
from gerewrite.ir.graph import Graph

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
_DESC = re.compile(r"(?P<side>input|output)_desc_(?P<field>.+):(?P<port>\d{1,6})(?:_(?P<row>\d{1,4}))?", re.S)
_PACKED_DESC = re.compile(r"(?P<side>input|output)_desc_(?P<port>\d{1,6})")
_TENSOR = re.compile(r"(?P<name>.+)_(?:desc_(?P<field>dtype|shape|layout|device_type)|data)", re.S)
_ORIGINS = {"origin_dtype": "origin_data_type", "origin_layout": "origin_format"}
_KINDS = {1: "f", 2: "i", 3: "s", 6: "floats", 7: "ints", 8: "strings"}
# The kinds of attribute that the format never holds, and those that go at levels 2 and 3.
_NEVER = {"dt", "[dt]"}
_STRINGS = {"s", "[s]"}
_NUMBERS = {"i", "f", "b", "[i]", "[f]", "[b]"}


# Writing


def encode(model: Any, content: int, dialect: str = "ge") -> onnx.ModelProto:
    """`content` is as `DUMP_GE_GRAPH`. The operators of an ONNX graph keep their bare names, which viewers know."""
    result = onnx.ModelProto(ir_version=6, producer_name="GE")
    prefix = PREFIX if dialect == "ge" else ""
    _write_graph(model.graph[0], result.graph, content, prefix, is_root=True)
    for subgraph in model.graph[1:]:
        holder = result.graph.node.add(name=subgraph.name, op_type="subgraph")
        _write_graph(subgraph, holder.attribute.add(name="graph", type=onnx.AttributeProto.GRAPH).g, content, prefix)
    return result


def _write_graph(graph: Any, proto: onnx.GraphProto, content: int, prefix: str, *, is_root: bool = False) -> None:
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
                _store_in_onnx(node.attribute.add(name=name), value)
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
            # The names of inputs and of tensors are the only strings that every level has.
            yield from _flattened(key, held, 1 if key in ("_input_name_key", TENSORS_KEY) else content)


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


def _desc_fields(desc: Any) -> Pairs:
    def text(key: str, default: str) -> str:
        return str(desc.attr[key].s.decode(errors="replace")) if key in desc.attr else default

    known = DataType.values_by_number.get(desc.dtype)
    yield "dtype", str(known.name if known else desc.dtype)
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


def _store_in_onnx(proto: onnx.AttributeProto, value: Any) -> None:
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


# Reading


def is_dump(model: onnx.ModelProto) -> bool:
    """Whether an ONNX model is GE's `ge_onnx` dump."""
    return model.producer_name == "GE" or any(node.op_type.startswith(PREFIX) for node in model.graph.node[:8])


def read(dump: onnx.ModelProto, path: Path) -> Graph:
    """Read a dump. Its subgraphs belong to no node, since the format does not say whose they are."""
    model = ModelDef()
    pending = deque([dump.graph])
    while pending:
        graph = pending.popleft()
        _read_graph(graph, model.graph.add(name=graph.name), path)
        holders = [node for node in graph.node if node.op_type == "subgraph"]
        pending += [each.g for node in holders for each in node.attribute if each.HasField("g")]
    dialect = GeDialect(model)
    dialect.unstated = _unstated_kinds(dump, model)
    loss = "a ge_onnx dump lacks some attributes and the owners of subgraphs, so GE cannot compile the result"
    dialect.losses.append(loss)
    return reader.read_model(dialect, path, adopts_orphans=True)


def _read_graph(graph: onnx.GraphProto, proto: Any, path: Path) -> None:
    for node in graph.node:
        if node.op_type == "subgraph":
            continue
        try:
            _read_node(node, proto.op.add())
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ReadError(f"{path}: the attributes of node {node.name!r} are not those of a dump: {error}") from None
    producers = {op.name for op in proto.op if op.type != "NetOutput"}
    proto.output.extend(f"{info.name}:0" for info in graph.output if info.name in producers)


def _unstated_kinds(dump: onnx.ModelProto, model: Any) -> frozenset[str]:
    """A dump does not state its level, so that is told by what it has."""
    unstated = set(_NEVER)
    # These attributes are there at every level.
    attrs = (
        held
        for graph in model.graph
        for op in graph.op
        for key, held in op.attr.items()
        if key not in ("_input_name_key", DOMAIN_KEY, TENSORS_KEY)
    )
    if not any(attributes.stored_kind(held) in _STRINGS or held.t.data for held in attrs):
        unstated |= _STRINGS
    if not any(node.attribute for node in dump.graph.node if node.op_type != "subgraph"):
        unstated |= _NUMBERS
    return frozenset(unstated)


def _read_node(node: onnx.NodeProto, op: Any) -> None:
    op.name = node.name
    op.type = node.op_type.removeprefix(PREFIX)
    op.has_out_attr = True
    op.input.extend(node.input)
    if op.type == node.op_type and op.type not in ROLES:
        op.attr[DOMAIN_KEY].s = b"ai.onnx"
    values = {each.name: _value(each) for each in node.attribute if each.type in _KINDS}
    prototype = declared(op.type)
    kinds = prototype.kinds if prototype else {}
    for name, value in values.items():
        if name in ("id", "stream_id"):
            setattr(op, name, value)
        elif name in NODE_FIELDS and isinstance(value, list):
            getattr(op, name).extend(map(bool, value) if name == "is_input_const" else value)
        elif match := _DESC.fullmatch(name):
            _desc_entry(_desc(op, match["side"], match["port"]), match["field"], match["row"], value)
        elif match := _PACKED_DESC.fullmatch(name):
            _packed_desc(_desc(op, match["side"], match["port"]), value, node.name)
        elif (match := _TENSOR.fullmatch(name)) and f"{match['name']}_desc_dtype" in values:
            tensor = op.attr[match["name"]].t
            if match["field"]:
                _desc_entry(tensor.desc, match["field"], None, value)
            else:
                tensor.data = value
        elif name not in ("input_desc_nums", "output_desc_nums"):
            _store_in_ge(op.attr[name], value, kinds.get(name))
    # An optional input that is left out has no desc in the dump.
    for desc in op.input_desc:
        desc.layout = desc.layout or "FORMAT_RESERVED"


def _packed_desc(desc: Any, text: bytes, node_name: str) -> None:
    """Read a desc that is one JSON object of its fields, and of its attributes as protobuf text."""
    for key, held in json.loads(text).items():
        if key in (*DESC_FIELDS, *_ORIGINS, "dtype", "shape", "layout") or isinstance(held, list):
            _desc_entry(desc, key, None, held)
        elif isinstance(held, str) and key != "attr_groups":
            desc.attr[key].CopyFrom(prototext.parse(held, AttrDef, Path(node_name)))


def _value(attribute: onnx.AttributeProto) -> Any:
    held = getattr(attribute, _KINDS[attribute.type])
    return list(held) if attribute.type > onnx.AttributeProto.GRAPH else held


def _desc(op: Any, side: str, index: str) -> Any:
    listed = getattr(op, f"{side}_desc")
    if int(index) > len(listed) + len(op.input) + 4096:
        raise ValueError(f"it has no {side} {index}")
    while len(listed) <= int(index):
        listed.add(has_out_attr=True)
    return listed[int(index)]


def _desc_entry(desc: Any, field: str, row: str | None, value: Any) -> None:
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    if field == "dtype":
        known = DataType.values_by_name.get(text)
        desc.dtype = known.number if known else 0
    elif field == "shape":
        desc.shape.dim[:] = value
    elif field in _ORIGINS:
        if text not in ("DT_UNDEFINED", "RESERVED", ""):
            desc.attr[_ORIGINS[field]].s = text.encode()
    elif field == "origin_shape":
        if value:
            _store_in_ge(desc.attr[field], value, None)
    elif field in ("layout", *DESC_FIELDS):
        setattr(desc, field, type(getattr(desc, field))(text))
    elif field.startswith("attr_") and field != "attr_groups":
        held = desc.attr[field.removeprefix("attr_")]
        if row is None:
            _store_in_ge(held, value, "b" if field.endswith("_initialized") else None)
            return
        rows = held.list_list_int.list_list_i
        while len(rows) <= int(row):
            rows.add()
        rows[int(row)].list_i[:] = value


def _store_in_ge(proto: Any, value: Any, kind: str | None) -> None:
    # ONNX's strings are bytes, which would otherwise be stored as GE's bytes.
    if isinstance(value, bytes):
        kind = "s"
    elif isinstance(value, list) and value and isinstance(value[0], bytes):
        kind = "[s]"
    attributes.encode(proto, value, kind, Blobs())

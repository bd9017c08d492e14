"""Reads a `ge_onnx` dump back: names, types, edges and descs, and the attributes that its level kept."""

from __future__ import annotations

import json
import re
from collections import deque
from pathlib import Path
from typing import Any

import onnx

from gerewrite.dialects.ge import attributes
from gerewrite.dialects.ge.dialect import DOMAIN_KEY, GeDialect
from gerewrite.dialects.ge.formats import reader
from gerewrite.dialects.ge.formats.ge_onnx import DESC_FIELDS, NODE_FIELDS, PREFIX
from gerewrite.dialects.ge.prototypes.catalog import declared
from gerewrite.dialects.ge.schema import AttrDef, DataType, ModelDef
from gerewrite.errors import ReadError
from gerewrite.files import prototext
from gerewrite.files.wire import Blobs
from gerewrite.ir.builder import ROLES
from gerewrite.ir.graph import Graph

_DESC = re.compile(r"(?P<side>input|output)_desc_(?P<field>.+):(?P<port>\d{1,6})(?:_(?P<row>\d{1,4}))?", re.S)
_PACKED_DESC = re.compile(r"(?P<side>input|output)_desc_(?P<port>\d{1,6})")
_TENSOR = re.compile(r"(?P<name>.+)_(?:desc_(?P<field>dtype|shape|layout|device_type)|data)", re.S)
_ORIGINS = {"origin_dtype": "origin_data_type", "origin_layout": "origin_format"}
_KINDS = {1: "f", 2: "i", 3: "s", 6: "floats", 7: "ints", 8: "strings"}
# The kinds of attribute that the format never holds, and those that go at levels 2 and 3.
_NEVER = {"dt", "[dt]"}
_STRINGS = {"s", "[s]"}
_NUMBERS = {"i", "f", "b", "[i]", "[f]", "[b]"}


def is_dump(model: onnx.ModelProto) -> bool:
    """Whether an ONNX model is GE's `ge_onnx` dump."""
    return model.producer_name == "GE" or any(node.op_type.startswith(PREFIX) for node in model.graph.node[:8])


def read(dump: onnx.ModelProto, path: Path) -> Graph:
    """Read a dump. Its subgraphs belong to no node, since the format does not say whose they are."""
    model = ModelDef()
    dialect = GeDialect(model)
    pending = deque([dump.graph])
    while pending:
        graph = pending.popleft()
        _graph(graph, model.graph.add(name=graph.name), path)
        holders = [node for node in graph.node if node.op_type == "subgraph"]
        pending += [each.g for node in holders for each in node.attribute if each.HasField("g")]
    dialect.unstated = _unstated_kinds(dump, model)
    loss = "a ge_onnx dump lacks some attributes and the owners of subgraphs, so GE cannot compile the result"
    dialect.losses.append(loss)
    return reader.read_model(dialect, path, adopts_orphans=True)


def _graph(graph: onnx.GraphProto, proto: Any, path: Path) -> None:
    for node in graph.node:
        if node.op_type == "subgraph":
            continue
        try:
            _node(node, proto.op.add())
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ReadError(f"{path}: the attributes of node {node.name!r} are not those of a dump: {error}") from None
    producers = {op.name for op in proto.op if op.type != "NetOutput"}
    proto.output.extend(f"{info.name}:0" for info in graph.output if info.name in producers)


def _unstated_kinds(dump: onnx.ModelProto, model: Any) -> frozenset[str]:
    """A dump does not state its level, so that is told by what it has."""
    unstated = set(_NEVER)
    # These two attributes are there at every level.
    attrs = (
        held
        for graph in model.graph
        for op in graph.op
        for key, held in op.attr.items()
        if key not in ("_input_name_key", DOMAIN_KEY)
    )
    if not any(attributes.stored_kind(held) in _STRINGS or held.t.data for held in attrs):
        unstated |= _STRINGS
    if not any(node.attribute for node in dump.graph.node if node.op_type != "subgraph"):
        unstated |= _NUMBERS
    return frozenset(unstated)


def _node(node: onnx.NodeProto, op: Any) -> None:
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
            _store(op.attr[name], value, kinds.get(name))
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


def _desc_entry(desc: Any, field: str | None, row: str | None, value: Any) -> None:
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
            _store(desc.attr[field], value, None)
    elif field in ("layout", *DESC_FIELDS):
        setattr(desc, field, type(getattr(desc, field))(text))
    elif field and field.startswith("attr_") and field != "attr_groups":
        held = desc.attr[field.removeprefix("attr_")]
        if row is None:
            _store(held, value, "b" if field.endswith("_initialized") else None)
            return
        rows = held.list_list_int.list_list_i
        while len(rows) <= int(row):
            rows.add()
        rows[int(row)].list_i[:] = value


def _store(proto: Any, value: Any, kind: str | None) -> None:
    # ONNX's strings are bytes, which would otherwise be stored as GE's bytes.
    if isinstance(value, bytes):
        kind = "s"
    elif isinstance(value, list) and value and isinstance(value[0], bytes):
        kind = "[s]"
    attributes.encode(proto, value, kind, Blobs())

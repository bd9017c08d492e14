"""The `ge_onnx` dump: a GE model dressed as an ONNX one, for viewers."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

import onnx
from google.protobuf import text_format

from gerewrite.dialects.ge import attributes, descs
from gerewrite.dialects.ge.edges import PEER_INDEX, split_entry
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
    read: dict[str, set[int]] = {}
    for edge in filter(None, (split_entry(entry) for op in graph.op for entry in op.input)):
        read.setdefault(edge[0], set()).add(edge[1])
    for op in graph.op:
        ports = sorted(read.get(op.name, ()), key=lambda port: (port < 0, port))
        node = proto.node.add(
            name=op.name, op_type=prefix + op.type, input=op.input, output=[f"{op.name}:{port}" for port in ports]
        )
        for name, value in sorted(dict(_attributes(op, content)).items()) if content < 3 else ():
            _store(node.attribute.add(name=name), value)
    by_name = {op.name: op for op in graph.op}
    for infos, entries in ((proto.input, () if is_root else graph.input), (proto.output, graph.output)):
        for op in (by_name[name] for entry in entries if (name := entry.rpartition(":")[0]) in by_name):
            tensor = infos.add(name=op.name).type.tensor_type
            tensor.shape.SetInParent()
            for desc in op.output_desc:
                dtype = descs.DTYPES.get(desc.dtype)
                tensor.elem_type = 0 if dtype is None else onnx.helper.np_dtype_to_tensor_dtype(dtype)
                tensor.shape.dim.extend(onnx.TensorShapeProto.Dimension(dim_value=dim) for dim in desc.shape.dim)


def _attributes(op: Any, content: int) -> Pairs:
    yield from (("id", op.id), ("stream_id", op.stream_id))
    yield from ((field, list(held)) for field in NODE_FIELDS if (held := getattr(op, field)))
    for side in ("input", "output"):
        # An optional input that is left out has no desc here, and does not count.
        listed = [
            each
            for each in enumerate(getattr(op, f"{side}_desc"))
            if side == "output" or each[1].dtype or each[1].layout != "FORMAT_RESERVED"
        ]
        yield f"{side}_desc_nums", len(listed)
        for index, desc in listed:
            if len(listed) >= MANY_DESCS:
                texts = {
                    key: text_format.MessageToString(held, as_one_line=True) for key, held in sorted(desc.attr.items())
                }
                yield f"{side}_desc_{index}", json.dumps({**texts, **dict(_desc_fields(desc))})
                continue
            yield from ((f"{side}_desc_{field}:{index}", value) for field, value in _desc_fields(desc))
            for key, held in desc.attr.items():
                yield from _flattened(f"{side}_desc_attr_{key}:{index}", held, content)
    if op.type in ("Const", "Constant") and "value" not in op.attr and op.output_desc:
        yield from _tensor_fields("value", op.output_desc[0])
    for key, held in op.attr.items():
        if key != PEER_INDEX and not key.startswith("_output_name_"):
            yield from _flattened(key, held, 1 if key == "_input_name_key" else content)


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
        yield from [(name, list(held))] if (held := getattr(attr.list, kind[1])) else []
    elif kind == "list_list_int":
        yield from ((f"{name}_{k}", list(row.list_i)) for k, row in enumerate(attr.list_list_int.list_list_i))
    elif kind == "t":
        yield from _tensor_fields(name, attr.t.desc)
        yield from [(f"{name}_data", attr.t.data)] * (content == 1)


def _tensor_fields(name: str, desc: Any) -> Pairs:
    fields = dict(_desc_fields(desc))
    return ((f"{name}_desc_{field}", fields[field]) for field in ("dtype", "shape", "layout", "device_type"))


def _store(proto: onnx.AttributeProto, value: Any) -> None:
    """A zero or empty value has only its type."""
    items = value if isinstance(value, list) else [value]
    items = [
        item.encode() if isinstance(item, str) else int(item) if isinstance(item, bool) else item for item in items
    ]
    kind, field = {bytes: ("STRING", "s"), float: ("FLOAT", "f")}.get(type(items[0]) if items else int, ("INT", "i"))
    if isinstance(value, list):
        proto.type = getattr(onnx.AttributeProto, f"{kind}S")
        getattr(proto, f"{kind.lower()}s").extend(items)
    else:
        proto.type = getattr(onnx.AttributeProto, kind)
        if items[0]:
            setattr(proto, field, items[0])

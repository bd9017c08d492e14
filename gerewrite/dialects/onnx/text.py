"""ONNX's own text syntax, `.onnxtxt`, and its JSON."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Any

import onnx
from google.protobuf import json_format, unknown_fields
from google.protobuf.message import DecodeError

from gerewrite.dialects.onnx.dialect import ORIGIN_KEY
from gerewrite.dialects.onnx.reader import read_parsed
from gerewrite.dialects.onnx.storage import to_message
from gerewrite.dialects.onnx.tensors import to_array
from gerewrite.errors import GerewriteWarning, ReadError, WriteError
from gerewrite.ir.graph import Graph

# The parser recurses in C++, where too deep a text would end the process.
MAX_NESTING = 200
_BRACKETS = re.compile(r'"(?:[^"\\]|\\.)*"|#.*|[({<]|[)}]|(?<!=)>')
# Fields that the syntax cannot hold, and whose loss does not change what the model computes.
_REMARKS = frozenset({"doc_string", "metadata_props", "denotation", "quantization_annotation"})


def read(text: str, path: Path) -> Graph:
    """Parse a model."""
    depth = 0
    for match in _BRACKETS.finditer(text):
        depth += (match[0] in "({<") - (match[0] in ")}>")
        if depth > MAX_NESTING:
            raise ReadError(f"{path}: its brackets are nested more than {MAX_NESTING} deep")
    try:
        model = onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, DecodeError, ValueError, IndexError, OverflowError, RuntimeError) as error:
        fault = "cut-off or invalid" if depth > 0 or not text.rstrip().endswith("}") else "invalid"
        raise ReadError(f"{path}: {fault} ONNX text: {_explain(error)}") from None
    return read_parsed(model, path)


def read_json(text: str, path: Path) -> Graph:
    """Parse what `onnx.save` writes to a `.json`, which is protobuf's own mapping."""
    try:
        model = json_format.Parse(text, onnx.ModelProto())
    except json_format.ParseError as error:
        # The message names each field on the way down, and then lists those that there are.
        fields = re.findall(r"Failed to parse (\w+) field: ", str(error))
        cause = re.sub(r"Failed to (parse \w+ field|load JSON): ", "", str(error)).partition("\n")[0].rstrip(".")
        place = f" in {'.'.join(fields[-4:])}" if fields else ""
        raise ReadError(f"{path}: cut-off or invalid ONNX JSON{place}: {cause[:200]}") from None
    return read_parsed(model, path)


def write(graph: Graph, path: Path) -> bytes:
    """Print a model, and read it back to be sure that the text holds the same one."""
    model = to_message(graph)
    # The syntax has no place for a node's origin, and its loss is not worth a warning.
    for node in model.graph.node:
        if [entry.key for entry in node.metadata_props] == [ORIGIN_KEY]:
            node.ClearField("metadata_props")
    try:
        text = onnx.printer.to_text(model)
        lost = _differences(model, onnx.parser.parse_model(text))
    except Exception as error:
        raise WriteError(f"ONNX's text syntax cannot hold this model ({_explain(error)}); write .onnx") from None
    if harmful := sorted(lost - _REMARKS - {"unknown fields"}):
        raise WriteError(f"ONNX's text syntax cannot hold this model's {', '.join(harmful)}; write .onnx")
    if lost:
        warnings.warn(f"{path}: ONNX's text syntax leaves out {', '.join(sorted(lost))}", GerewriteWarning, 2)
    return text.encode() + b"\n"


def _explain(error: Exception) -> str:
    detail = error.args[0] if error.args else error
    text = detail.decode(errors="replace") if isinstance(detail, bytes) else str(detail)
    place = re.search(r"line: (\d+) column: (\d+)", text)
    cause = text.strip().splitlines()[-1][:200] if text.strip() else type(error).__name__
    return f"line {place[1]}, column {place[2]}: {cause}" if place else cause


def _differences(original: Any, parsed: Any) -> set[str]:
    """The names of the fields in which two models differ, other than in how they write a value."""
    lost = set()
    stack = [(original, parsed, "")]
    while stack:
        a, b, where = stack.pop()
        if a == b:
            continue
        if len(unknown_fields.UnknownFieldSet(a)):
            lost.add("unknown fields")
        is_tensor = isinstance(a, onnx.TensorProto)
        if is_tensor and not _same_elements(a, b):
            lost.add("tensor values")
        for field in a.DESCRIPTOR.fields:
            name = field.name
            x = getattr(a, name)
            y = getattr(b, name)
            if is_tensor and (name.endswith("_data") or name == "data_location" or (name == "name" and where == "t")):
                continue
            if name == "value_info":
                # The parser lists a type here for each node output that the text gives one.
                by_name = {info.name: info for info in y}
                stack += [(info, by_name[info.name], name) for info in x if info.name in by_name]
            elif name in _REMARKS or field.message_type is None:
                if x != y and str(x) != str(y):
                    lost.add(name)
            elif not hasattr(x, "add"):
                stack.append((x, y, name))
            elif len(x) == len(y):
                stack += [(p, q, name) for p, q in zip(x, y, strict=True)]
            else:
                lost.add(name)
    return lost


def _same_elements(a: onnx.TensorProto, b: onnx.TensorProto) -> bool:
    x = to_array(a)
    y = to_array(b)
    if x.dtype != y.dtype or x.shape != y.shape:
        return False
    return (x.dtype != object and x.tobytes() == y.tobytes()) or bool(((x == y) | ((x != x) & (y != y))).all())

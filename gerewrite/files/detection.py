"""Tells a file's format by its content."""

from __future__ import annotations

import codecs
import itertools
import re
from pathlib import Path

from gerewrite.errors import ReadError
from gerewrite.files import read_log, wire
from gerewrite.files.reading import Source, is_lfs_pointer

_HEAD = 64 << 10
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_CONTROL = re.compile(rb"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_FOREIGN = {
    b"PK\x03\x04": "a ZIP archive (a PyTorch checkpoint, an .npz, or GE's OM2)",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x93NUMPY": "a NumPy array",
    b"\x89HDF": "an HDF5 file",
    b"\x89PNG": "an image",
    b"GGUF": "a GGUF file",
}
# The wire type of each top-level field: 0 for a number, 2 for the rest.
_FIELDS = {
    "onnx": {1: 0, 2: 2, 3: 2, 4: 2, 5: 0, 6: 2, 7: 2, 8: 2, 14: 2, 20: 2, 25: 2, 26: 2},
    "air": {1: 2, 2: 0, 3: 2, 7: 2, 11: 2, 12: 2},
}
# Fields that tell the binary formats apart, each as its number and its wire type.
_IR_VERSION = (1, 0)
_GRAPH = (7, 2)
_CAFFE_NAME = (1, 2)
_CAFFE_OLD_LAYER = (2, 2)
_CAFFE_LAYER = (100, 2)
# The number of the field that holds a GE graph's operators.
_GE_OP = 6
_TEXTS = {
    "onnxtxt": re.compile(
        r"<\s*(ir_version|opset_import|producer_\w+|domain|model_version|doc_string|metadata_props)\s*:|[\w.\"]+\s*\(.*?\)\s*=>",
        re.S,
    ),
    "ge_readable": re.compile(r'graph\("'),
    # In GE's JSON, `graph` is a list.
    "onnx_json": re.compile(
        r'\{\s*(?=")(?:(?!"graph"\s*:).)*?"(?:graph"\s*:\s*\{|(?:ir_?version|opset_?import|op_?type)"\s*:)', re.S | re.I
    ),
    "json": re.compile(r'\{\s*"'),
}
# Protobuf text has no header, and newer releases may add fields, so it is told by the first field that only one has.
_PROTOTEXT = re.compile(r"\w+\s*[:{<]")
_TELLING = re.compile(
    r'"(?:[^"\\\n]|\\.)*+"|\b(?:(?P<caffe>layers?\s*:?\s*[{<]|input_dim\s*:)'
    r"|(?P<ge_onnx>(?:ir_version|producer_name|op_type)\s*:)|(?P<ge_proto>(?:op|attr|attr_groups)\s*:?\s*[{<\[])|(?P<graph>graph\s*:?\s*[{<]))"
)
# TorchAir's dumps have their nodes at the top level: as `op` messages, or as `node` messages with an `op` string.
_NAME_FIELD = r'name\s*:\s*"(?:[^"\\\n]|\\.)*+"\s*'
_TORCHAIR = {
    "torchair_txt": re.compile(rf"(?:{_NAME_FIELD})?(?:(?:in|out)put\s*:\s*\S++\s*)*+op\s*:?\s*\{{"),
    "torchair_pbtxt": re.compile(rf"node\s*:?\s*\{{\s*(?:{_NAME_FIELD})?op\s*:"),
}
NOT_A_MODEL = "it is not an ONNX model or a GE graph, nor a Caffe network"
_OTHER_ENCODING = "is not UTF-8 or UTF-16 text; gerewrite reads no other encoding, so save it as UTF-8"
# Words and spaces with NULs between the letters: UTF-16 or UTF-32 that has no BOM.
_WIDE_TEXT = re.compile(rb"(?:[\t-~]\x00{1,3}){24}")
# A model has a few fields at its top level, but for metadata and functions.
_MAX_TOP_FIELDS = 1_000_000


def detect(source: Source) -> tuple[str, str]:
    """The name of the file's format, and its text if it is a text format."""
    head = source.read(0, min(source.size, _HEAD))
    # Fields may come in any order, so the start of a whole ONNX model can look like anything, even text.
    if _is_whole_onnx(source):
        return "onnx", ""
    if is_lfs_pointer(head):
        raise ReadError(f"{source.path}: it is a Git LFS pointer, not the model; run `git lfs pull`")
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise ReadError(f"{source.path}: it is {what}")
    # A bundle of models has no magic.
    if head.startswith(b"IMOD") or (head.startswith(b"\0\0\0\0\0\1\0\0") and head[82:83] == b"\5"):
        return "om", ""
    encoding = _encoding(head)
    if encoding is None:
        return _binary_format(source, head), ""
    text = _decode(source, encoding)
    start = re.sub(r"(?m)^[ \t]*#.*", "", text[: 4 * _HEAD]).lstrip()
    if not start:
        raise ReadError(f"{source.path}: the file is empty")
    if start.startswith("version https://git-lfs"):
        raise ReadError(f"{source.path}: it is a Git LFS pointer, not the model; run `git lfs pull`")
    for name, opening in (*_TEXTS.items(), *_TORCHAIR.items()):
        if opening.match(start):
            return name, text
    if told := _prototext_format(start):
        return told, text
    if re.match(r"(?i)<(!doctype|html)", start):
        raise ReadError(f"{source.path}: {NOT_A_MODEL} (it looks like a web page; the download may have failed)")
    if re.match(r'(//|/\*|```).*\s*\{\s*"', start):
        raise ReadError(f"{source.path}: line 1: invalid JSON: nothing may come before its first brace")
    raise ReadError(f"{source.path}: {NOT_A_MODEL}")


def _prototext_format(start: str) -> str | None:
    """Both of GE's text formats have a `graph`, so after that one the next telling field decides."""
    if not _PROTOTEXT.match(start):
        return None
    telling = (match.lastgroup for match in _TELLING.finditer(start) if match.lastgroup)
    first_two = list(itertools.islice(telling, 2))
    if not first_two:
        return None
    return next((name for name in first_two if name != "graph"), "ge_proto")


def read_text(path: Path) -> str:
    """The content of a text file in UTF-8 or UTF-16, with plain line ends."""
    source = Source(path)
    read_log.note(path)
    encoding = _encoding(source.read(0, min(source.size, _HEAD)))
    if encoding is None:
        raise ReadError(f"{source.path}: it {_OTHER_ENCODING}")
    return _decode(source, encoding)


def _encoding(head: bytes) -> str | None:
    """How to decode a text; None for a binary file."""
    for bom, encoding in _BOMS:
        if head.startswith(bom):
            return encoding
    if re.match(rb"(?:[\t-~]\x00){8}", head):
        return "utf-16-le"
    if re.match(rb"(?:\x00[\t-~]){8}", head):
        return "utf-16-be"
    return None if _CONTROL.search(head.rstrip(b"\0")) or head.startswith(b"\0") else "utf-8-sig"


def _decode(source: Source, encoding: str) -> str:
    data = source.read(0, source.size)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        doubt = "is cut off in the middle of a character, or " if error.end >= len(data) else ""
        raise ReadError(f"{source.path}: line {line} {doubt}{_OTHER_ENCODING}") from None
    # To look for one character is many times quicker than to replace two.
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.rstrip("\x1a\0")


def _is_whole_onnx(source: Source) -> bool:
    """Whether the file is a message with an IR version and a graph, whatever else it has."""
    numbers = set()
    try:
        for number, kind, *_ in itertools.islice(wire.fields(source, 0, source.size), _MAX_TOP_FIELDS):
            if _FIELDS["onnx"].get(number, kind) != kind:
                return False
            numbers.add(number)
    except wire.WireError:
        return False
    return {1, 7} <= numbers


def _binary_format(source: Source, head: bytes) -> str:
    seen: list[tuple[int, int]] = []
    has_ops = False
    failure = None
    try:
        for number, kind, _, start, end in wire.fields(source, 0, source.size):
            seen.append((number, kind))
            if len(seen) == 1 and (number, kind) == _GRAPH:
                has_ops = any(field[0] == _GE_OP for field in wire.fields(source, start, end))
            if len(seen) > 64:
                break
    except wire.WireError as error:
        failure = error
        seen += error.field
    has_graph = _GRAPH in seen
    is_model = seen[:1] == [_IR_VERSION] or has_graph
    if failure is not None and not is_model and _WIDE_TEXT.search(head):
        raise ReadError(f"{source.path}: it is text in an encoding that gerewrite does not read; save it as UTF-8")
    has_old_layers = seen.count(_CAFFE_OLD_LAYER) > 1 and seen[0] in (_CAFFE_NAME, _CAFFE_OLD_LAYER)
    if (_CAFFE_LAYER in seen and not is_model) or (has_old_layers and not has_graph):
        return "caffe"
    # Both formats have their graph in field 7. An ONNX model always has more.
    is_likelier_ge = has_ops or [number for number, _ in seen] == [_GRAPH[0]]
    candidates = ("air", "onnx") if is_likelier_ge else ("onnx", "air")
    for name in candidates:
        fields = _FIELDS[name]
        if not seen or seen[0][0] not in fields or any(fields.get(number, kind) != kind for number, kind in seen):
            continue
        if failure is None and has_graph:
            return name
        starts_as_onnx = name == "onnx" and seen[0] == _IR_VERSION and all(number in fields for number, _ in seen)
        if has_graph or starts_as_onnx:
            damage = "is cut off" if failure is None or failure.cut_off else "is damaged"
            raise ReadError(f"{source.path}: the model {damage}: {failure or 'it ends before its graph'}")
    raise ReadError(f"{source.path}: {NOT_A_MODEL}, or it is cut off")

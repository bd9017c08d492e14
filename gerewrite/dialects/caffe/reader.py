"""Builds the IR from a Caffe network. The text gives the structure, and the binary only the blobs."""

from __future__ import annotations

import functools
import math
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from gerewrite.dialects.caffe.dialect import CaffeDialect
from gerewrite.errors import ArgumentError, GerewriteWarning, ReadError
from gerewrite.files import node_limit, raw_names, read_log, wire
from gerewrite.files.prototext import syntax
from gerewrite.files.prototext.syntax import TextError, Tree
from gerewrite.files.reading import Source, Span, is_lfs_pointer
from gerewrite.ir import loading
from gerewrite.ir.attrs import freeze
from gerewrite.ir.desc import Array, DType, TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import Role, attrs_of, inputs_of, members_of
from gerewrite.ir.node import Node
from gerewrite.ir.tensor import ComputedTensor, Tensor
from gerewrite.ir.value import Value

# Old layers have an enum for a type. Most become the new name in title case; these do not, or may be numbers.
_OLD_TYPES = {
    "RELU": "ReLU",
    "TANH": "TanH",
    "LRN": "LRN",
    "BNLL": "BNLL",
    "MVN": "MVN",
    "ABSVAL": "AbsVal",
    "ARGMAX": "ArgMax",
    "SOFTMAX_LOSS": "SoftmaxWithLoss",
    "HDF5_DATA": "HDF5Data",
}
_OLD_NUMBERS = {
    3: "CONCAT", 4: "CONVOLUTION", 5: "DATA", 6: "DROPOUT", 8: "FLATTEN", 14: "INNER_PRODUCT", 15: "LRN", 17: "POOLING",
    18: "RELU", 19: "SIGMOID", 20: "SOFTMAX", 22: "SPLIT", 23: "TANH", 25: "ELTWISE", 33: "SLICE", 39: "DECONVOLUTION",
}  # fmt: skip
_WIRING = ("name", "type", "bottom", "top")
Fields = dict[str, list[Any]]
# The field of a net that holds layers, and in those the numbers of: its name, and its blobs.
_LAYERS = {100: (1, 7), 2: (4, 6)}
_ELEMENTS: dict[int, DType] = {5: np.dtype("<f4"), 8: np.dtype("<f8"), 10: np.dtype("i1")}


def read(text: str, path: Path, binary: Path | None = None) -> Graph:
    """Read a network, with the weights in `binary` or else in the file beside it."""
    try:
        tree = syntax.read_tree(text)
        layers = [
            _flattened(value) for name, value, _ in tree if name in ("layer", "layers") and not isinstance(value, str)
        ]
        net = _flattened([field for field in tree if field[0] not in ("layer", "layers")])
    except TextError as error:
        raise ReadError(f"{path}: {error.describe(text)}") from None
    if not layers:
        raise ReadError(f"{path}: the Caffe network has no layers; it may be cut off")
    binary = binary or beside(path, ".caffemodel")
    if binary is None:
        warnings.warn(f"{path}: there is no .caffemodel beside it, so its weights are unknown", GerewriteWarning, 2)
    else:
        read_log.note(binary, read_log.FileUse.WEIGHTS)
    try:
        return _Reader(path, net, {} if binary is None else _read_blobs(Source(binary))).read(layers)
    except ArgumentError as error:
        raise ReadError(f"{path}: the shape of an input is wrong: {error}") from None


def beside(path: Path, suffix: str) -> Path | None:
    """The file of that suffix that has the same stem, or else the only one in the folder."""
    files = (each for each in path.parent.iterdir() if not each.name.startswith("._") and each != path)
    found = sorted(each for each in files if each.suffix.lower() == suffix and each.is_file())
    same = [each for each in found if each.stem in (path.stem, path.name)]
    only = found[0] if len(found) == 1 else None
    return same[0] if same else only


def _flattened(tree: Tree, prefix: str = "", into: Fields | None = None) -> Fields:
    """All the values of each field, under names such as `pooling_param.stride`. A shape is one list."""
    fields = {} if into is None else into
    for name, value, position in tree:
        if isinstance(value, str):
            fields.setdefault(prefix + name, []).append(_scalar(value, position))
        elif name.endswith("shape"):
            fields.setdefault(prefix + name, []).append(_flattened(value).get("dim", []))
        else:
            _flattened(value, f"{prefix}{name}.", fields)
    return fields


def _scalar(text: str, position: int) -> Any:
    try:
        if syntax.is_string(text):
            return raw_names.decode(syntax.unquote(text))
    except ValueError as error:
        raise TextError(f"a string is wrong: {error}", position) from None
    for convert in (int, lambda text: float(text.removesuffix("f") if text[-2:-1].isdigit() else text)):
        try:
            return convert(text)
        except ValueError:
            continue
    return {"true": True, "false": False}.get(text.lower(), text)


class _Reader:
    def __init__(self, path: Path, net: Fields, blobs: dict[str, list[Tensor]]) -> None:
        self.path, self.net, self.blobs = path, net, blobs
        self.graph = loading.new_graph(str(net.get("name", [path.stem])[0]), None, CaffeDialect())
        self.latest: dict[str, Value] = {}

    def read(self, layers: list[Fields]) -> Graph:
        node_limit.require(len(layers), self.path)
        graph, net = self.graph, self.net
        dims = net.get("input_dim", [])
        shapes = net.get("input_shape") or [dims[k : k + 4] for k in range(0, len(dims), 4)]
        for index, name in enumerate(map(str, net.get("input", ()))):
            (value,) = loading.add_implicit(graph, "Data", Role.INPUT, {}, [name]).outputs
            loading.set_desc(value, TensorDesc(np.dtype(np.float32), shapes[index] if index < len(shapes) else None))
            self.latest[name] = value
        for fields in layers:
            self._layer(fields)
        nodes = list(members_of(graph))
        running = [node for node in nodes if attrs_of(node).get("include.phase") != "TRAIN"]
        read = {value for node in running for value in inputs_of(node)}
        results = [value for node in running if node.is_operator for value in node.outputs if value not in read]
        loading.connect(loading.add_implicit(graph, "NetOutput", Role.OUTPUT, {}), list(results))
        _name_apart(nodes)
        return loading.finish(graph, tuple(value.name for value in results))

    def _layer(self, fields: Fields) -> None:
        name, type = (str(fields.get(key, [""])[0]) for key in ("name", "type"))
        type = _OLD_NUMBERS.get(int(type), type) if type.isdecimal() and len(type) < 9 else type
        if type.isupper() and (
            type in _OLD_TYPES
            or type in _OLD_NUMBERS.values()
            or "_" in type
            or type in ("POWER", "EXP", "ACCURACY", "THRESHOLD", "SILENCE")
        ):
            type = _OLD_TYPES.get(type) or type.title().replace("_", "")
        attrs = {
            key: freeze(held[0] if len(held) == 1 and not key.endswith("shape") else held)
            for key, held in fields.items()
            if key not in _WIRING
        }
        if self.blobs.get(name):
            attrs["blobs"] = freeze(self.blobs[name])
        bottoms, tops = (list(map(str, fields.get(key, ()))) for key in ("bottom", "top"))
        if missing := [bottom for bottom in bottoms if bottom not in self.latest]:
            raise ReadError(f"{self.path}: layer {name!r} reads {missing[0]!r}, which no layer before it makes")
        role = Role.INPUT if type == "Input" and len(tops) == 1 else Role.OP
        node = loading.add_node(self.graph, type, name, None, tops, role)
        loading.set_attrs(node, attrs)
        loading.connect(node, [self.latest[bottom] for bottom in bottoms])
        self.latest.update(zip(tops, node.outputs, strict=True))
        if type == "Input":
            shapes = fields.get("input_param.shape", [None])
            for index, value in enumerate(node.outputs):
                loading.set_desc(value, TensorDesc(np.dtype(np.float32), shapes[min(index, len(shapes) - 1)]))


def _name_apart(nodes: list[Node]) -> None:
    """A blob that layers overwrite in place is several values. An input keeps the name, or else the last one."""
    values = [value for node in nodes for value in node.outputs]
    inputs = [value for node in nodes if node.is_input for value in node.outputs]
    owners = {value.name: value for value in (*values, *inputs)}
    counts = Counter[str]()
    for value in values:
        if owners[value.name] is not value:
            counts[value.name] += 1
            loading.set_name(value, f"{value.name}#{counts[value.name]}")


def _read_blobs(source: Source) -> dict[str, list[Tensor]]:
    """Each layer's blobs in a `.caffemodel`, by its name. They stay in their file until they are asked for."""
    if is_lfs_pointer(source.read(0, min(source.size, 64))):
        raise ReadError(f"{source.path}: it is a Git LFS pointer, not the weights; run `git lfs pull`")
    layers: dict[str, list[Tensor]] = {}
    try:
        for number, kind, _, start, end in wire.fields(source, 0, source.size):
            if number in _LAYERS and kind == wire.LENGTH_DELIMITED:
                name_field, blob_field = _LAYERS[number]
                parts = [(n, a, b) for n, k, _, a, b in wire.fields(source, start, end) if k == wire.LENGTH_DELIMITED]
                name = next((raw_names.decode(source.read(a, b - a)) for n, a, b in parts if n == name_field), "")
                layers[name] = layers.get(name) or [_blob(source, a, b) for n, a, b in parts if n == blob_field]
    except wire.WireError as error:
        raise ReadError(
            f"{source.path}: the weights are {'cut off' if error.cut_off else 'damaged'}: {error}"
        ) from None
    if not layers:
        raise ReadError(f"{source.path}: it holds no layers")
    return layers


def _blob(source: Source, start: int, end: int) -> Tensor:
    old, shape, runs = dict[int, int](), None, dict[int, list[tuple[int, int]]]()
    for number, kind, _, a, b in wire.fields(source, start, end):
        if number <= 4 and kind == 0:
            old[number] = next(wire.varints(source.read(a, b - a)))
        elif number == 7 and kind == wire.LENGTH_DELIMITED:
            shape = [dim for _, _, _, c, d in wire.fields(source, a, b) for dim in wire.varints(source.read(c, d - c))]
        elif number in _ELEMENTS:
            runs.setdefault(number, []).append((a, b))
    dims = tuple([old.get(k, 1) for k in range(1, 5)] if shape is None and old else shape or ())
    dtype, places = next(((_ELEMENTS[number], each) for number, each in runs.items()), (_ELEMENTS[5], []))
    if places and sum(b - a for a, b in places) != math.prod(dims) * dtype.itemsize:
        raise wire.WireError(f"a blob at byte {start:,} does not have the size of its shape")
    return ComputedTensor(dtype, dims, functools.partial(_array, source, places, dtype, dims))


def _array(source: Source, places: list[tuple[int, int]], dtype: DType, shape: tuple[int, ...]) -> Array | None:
    if not places:
        return None
    first = places[0][0]
    whole = Span(source, first, places[-1][1] - first).read()
    data = whole if len(places) == 1 else b"".join(whole[a - first : b - first] for a, b in places)
    return np.frombuffer(data, dtype).reshape(shape)

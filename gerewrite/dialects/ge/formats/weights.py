"""Finds the weights that a GE model keeps in files of their own. One that cannot be found is an unknown value."""

from __future__ import annotations

import math
import os
import re
import warnings
from pathlib import Path, PurePosixPath
from typing import Any

from gerewrite.dialects.ge import attributes
from gerewrite.dialects.ge.dialect import GeDialect
from gerewrite.dialects.ge.schema import OpDef, recast
from gerewrite.errors import GerewriteWarning, ReadError, plural
from gerewrite.files import raw_names, reading
from gerewrite.files.reading import Span, WeightFiles
from gerewrite.ir import loading
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, desc_of, graphs_in, members_of, message_of, stored_name_of
from gerewrite.ir.node import Node
from gerewrite.ir.tensor import Tensor

# TorchAir's folder for the weights of one rank. Those of all ranks have the same names and sizes.
_RANK_FOLDER = re.compile(r"rank_\d+")


def location_key(op: Any) -> str | None:
    """The attribute that names the file with a node's weights, if one does."""
    return next((key for key in ("location", "file_path") if key in op.attr and op.attr[key].s), None)


def place_in(folder: Path, key: str, stored: str) -> str:
    """Where a model in `folder` looks for the file that its attribute `key` names.

    A `location` starts at the model. A `file_path` is absolute, or starts at the working directory of the exporter,
    which is not known. The weights were written beside the model, though, so it is the longest end of the path that
    exists in the folder.
    """
    if key == "location":
        return stored
    parts = PurePosixPath(stored.replace("\\", "/")).parts
    for start, first in enumerate(parts):
        ending = "/".join(parts[start:])
        if not first.startswith("/") and ".." not in parts[start:] and _exists(folder, ending):
            return ending
        if _RANK_FOLDER.fullmatch(first) and first != folder.name:
            break
    return stored


def attach(graph: Graph, dialect: GeDialect, path: Path) -> None:
    """Record in the dialect where each node's weights are, and warn once of those that stay unknown."""
    weight_files = WeightFiles(path)
    problems, guesses = [], []
    for node in (node for each in graphs_in(graph) for node in members_of(each) if _has_outside_weights(node)):
        op = recast(message_of(node), OpDef)
        key = location_key(op)
        if key is None:
            continue
        stored = raw_names.decode(op.attr[key].s)
        location = place_in(weight_files.folder, key, stored)
        try:
            span = _span(node, op.attr, location, weight_files)
        except ReadError as error:
            # GE writes the file of a Const itself, so anything but its absence is damage.
            if node.is_const and not _is_merely_absent(weight_files.folder, location):
                raise
            problems.append(str(error))
            continue
        dialect.outside[node] = span
        if isinstance(tensor := attrs_of(node).get("value"), Tensor):
            loading.set_attrs(node, {**attrs_of(node), "value": attributes.read_tensor(tensor.source, span)})
        dialect.side_files[stored] = Span(span.source, 0, span.source.size)
        if _is_guess(weight_files.folder, stored, location):
            guesses.append(f"{path}: weights file {stored!r} is taken to be {location!r}, beside the model")
    if problems:
        _warn(f"{problems[0]}; its value is unknown, and its path stays as it is", len(problems))
    if guesses:
        _warn(guesses[0], len(guesses))


def _warn(message: str, count: int) -> None:
    others = f" (and likewise for {plural(count - 1, 'other weight')})" if count > 1 else ""
    warnings.warn(message + others, GerewriteWarning, 3)


def _has_outside_weights(node: Node) -> bool:
    if not node.is_const:
        return node.type == "FileConstant" and not node.domain
    if "location" not in attrs_of(node):
        return False
    attr = recast(message_of(node), OpDef).attr
    return "value" in attr and not attr["value"].t.data


def _span(node: Node, attr: Any, location: str, weight_files: WeightFiles) -> Span:
    offset = attr["offset"].i if "offset" in attr else 0
    length = attr["length"].i if "length" in attr else 0
    span = weight_files.span(stored_name_of(node), location, offset, length or None)
    needed = _size_of_file_constant(node)
    if needed not in (None, span.length):
        has = f"has {span.length:,} bytes for {stored_name_of(node)!r}"
        raise ReadError(f"{weight_files.model}: weights file {location!r} {has}, whose type needs {needed:,}")
    return span


def _size_of_file_constant(node: Node) -> int | None:
    desc = desc_of(node.outputs[0]) if node.type == "FileConstant" and node.outputs else None
    if desc is None or desc.dtype is None or desc.shape is None:
        return None
    dims = [dim for dim in desc.shape if isinstance(dim, int)]
    return math.prod(dims) * desc.dtype.itemsize if len(dims) == len(desc.shape) else None


def _exists(folder: Path, location: str) -> bool:
    # `Path.is_file` raises on a name that is too long.
    return os.path.isfile(reading.locate(folder, location))  # noqa: PTH113


def _is_merely_absent(folder: Path, location: str) -> bool:
    is_inside = Path(os.path.normpath(reading.locate(folder, location))).is_relative_to(folder)
    return is_inside and not _exists(folder, location)


def _is_guess(folder: Path, stored: str, location: str) -> bool:
    """Whether the part of the path that was dropped does not end in the model's folder, as it would for an export."""
    parts = PurePosixPath(stored.replace("\\", "/")).parts
    dropped = parts[: len(parts) - len(PurePosixPath(location).parts)]
    return bool(dropped) and dropped[-1] != folder.name

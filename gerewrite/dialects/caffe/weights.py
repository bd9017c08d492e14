"""The blobs of a `.caffemodel`, which stay in their file until they are asked for."""

from __future__ import annotations

import functools
import math

import numpy as np

from gerewrite.errors import ReadError
from gerewrite.files import raw_names, wire
from gerewrite.files.reading import Source, Span, is_lfs_pointer
from gerewrite.ir.desc import Array, DType
from gerewrite.ir.tensor import Tensor

# The field of a net that holds layers, and in those the numbers of: its name, and its blobs.
_LAYERS = {100: (1, 7), 2: (4, 6)}
_ELEMENTS: dict[int, DType] = {5: np.dtype("<f4"), 8: np.dtype("<f8"), 10: np.dtype("i1")}


def read(source: Source) -> dict[str, list[Tensor]]:
    """Each layer's blobs, by its name."""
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
    return Tensor(dtype, dims, functools.partial(_array, source, places, dtype, dims))


def _array(source: Source, places: list[tuple[int, int]], dtype: DType, shape: tuple[int, ...]) -> Array | None:
    if not places:
        return None
    first = places[0][0]
    whole = Span(source, first, places[-1][1] - first).read()
    data = whole if len(places) == 1 else b"".join(whole[a - first : b - first] for a, b in places)
    return np.frombuffer(data, dtype).reshape(shape)

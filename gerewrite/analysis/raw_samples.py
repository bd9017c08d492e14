"""Gives a dtype and a shape to the bytes of a raw file, as Ascend's tools take them: those of its input."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

import numpy as np

from gerewrite.analysis.sample_files import Raw
from gerewrite.errors import UsageError
from gerewrite.ir.desc import Array, Facts
from gerewrite.ir.dims import Dim, Shape, Symbol, format_shape


def shaped(arrays: Mapping[str, Array], types: Mapping[str, Facts]) -> dict[str, Array]:
    """The arrays, with the raw ones decoded. Where a length leaves a shape open, the other inputs settle it."""
    waiting = {name: _elements(name, array, types[name]) for name, array in arrays.items() if isinstance(array, Raw)}
    done = {name: array for name, array in arrays.items() if name not in waiting}
    while waiting:
        sizes = {
            dim: size
            for name, array in done.items()
            for dim, size in zip(types[name].shape or (), array.shape, strict=False)
            if isinstance(dim, Symbol) and not dim.is_unknown
        }
        shapes = {name: _shape(name, array.size, types[name], sizes) for name, array in waiting.items()}
        if all(shape is None for shape in shapes.values()):
            name, array = next(iter(waiting.items()))
            raise UsageError(
                f"the {array.size:,} raw elements for {name!r} fit its shape {format_shape(types[name].shape)} in more "
                "than one way; fix the sizes with --shape, or save the array as .npy"
            )
        done |= {name: waiting.pop(name).reshape(shape) for name, shape in shapes.items() if shape is not None}
    return {name: done[name] for name in arrays}


def _elements(name: str, raw: Raw, facts: Facts) -> Array:
    if raw.element_type is None:
        raw.element_type = facts.dtype
    dtype = raw.element_type
    # Strings have no fixed size, and types of less than a byte may be packed or not.
    if dtype is None or dtype.kind == "O" or re.match(r"(u?int|float)[1-7](?!\d)", dtype.name):
        raise UsageError(f"{name!r} is {facts}, which cannot be read from raw bytes; save the array as .npy")
    if raw.size % dtype.itemsize or (dtype.kind == "b" and (raw > 1).any()):
        raise UsageError(f"the {raw.size:,} raw bytes for {name!r} are not elements of {dtype.name}")
    return np.asarray(raw).view(dtype)


def _shape(name: str, count: int, facts: Facts, sizes: Mapping[Symbol, int]) -> tuple[int, ...] | None:
    """The one shape of that many elements, or None if there may be several."""
    if facts.shape is None:
        return None
    shape: Shape = facts.shape
    # A name is only a claim, so the other inputs are asked only if the length is not enough.
    if len(_open(shape)) > 1:
        shape = tuple(sizes.get(dim, dim) if isinstance(dim, Symbol) else dim for dim in shape)
    fixed = math.prod(dim for dim in shape if isinstance(dim, int))
    rest = count // fixed if fixed else 1
    axes = _open(shape)
    if fixed * rest != count or (not axes and rest != 1):
        raise UsageError(f"the {count:,} raw elements for {name!r} do not fit {facts._replace(shape=shape)}")
    if axes and not fixed:
        return None
    size = round(rest ** (1 / len(axes))) if axes else 1
    is_one_size = len(set(axes)) == 1 and (len(axes) == 1 or not axes[0].is_unknown)
    if rest != 1 and not (is_one_size and size ** len(axes) == rest):
        return None
    return tuple(dim if isinstance(dim, int) else size for dim in shape)


def _open(shape: tuple[Dim, ...]) -> list[Symbol]:
    return [dim for dim in shape if isinstance(dim, Symbol)]

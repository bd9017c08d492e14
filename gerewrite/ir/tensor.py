"""Constant tensors, whose elements stay in their file until someone asks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gerewrite.errors import ArgumentError
from gerewrite.ir.desc import Array, DType, Facts, as_dtype, tracks_data
from gerewrite.ir.memo import last_read

# Larger arrays are kept only while a caller holds them, so a pass can read every weight in turn.
_KEEP_BYTES = 4096

# A file, by its absolute path, and an offset in it.
Place: TypeAlias = tuple[Path, int]


class Tensor:
    """An immutable constant. `source` is the message it came from, or None if a pass made it.

    `place()` tells where its elements lie as plain little-endian bytes, if they do and that file is still there.
    `home` is what its dialect needs to find those bytes, into whichever model the tensor is copied.
    """

    __slots__ = ("dtype", "shape", "source", "place", "home", "_read", "_cached")

    def __init__(
        self,
        dtype: DType | None,
        shape: tuple[int, ...],
        read: Callable[[], Array | None],
        source: Any = None,
        place: Callable[[], Place | None] = lambda: None,
        home: Any = None,
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.source = source
        self.place = place
        self.home = home
        self._read = read
        self._cached: Callable[[], Array | None] | None = None

    @classmethod
    def of(cls, value: Any, dtype: DType | None = None) -> Tensor:
        """Copy `value`. Python numbers become float32 or int64 unless `dtype` says otherwise."""
        if isinstance(value, Tensor):
            return value
        try:
            array = np.array(value, dtype=dtype, order="C")
            if array.dtype.kind in "SU" and not isinstance(value, np.ndarray):
                # NumPy's string types drop trailing NULs.
                array = np.array(value, dtype=object, order="C")
        except (ValueError, TypeError, OverflowError) as error:
            raise ArgumentError(f"cannot make a constant of {value!r:.60}: {error}") from None
        if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
            raise ArgumentError(f"cannot make a constant of {value!r:.60}")
        if dtype is None and array.dtype == np.float64 and not isinstance(value, np.ndarray | np.generic):
            array = array.astype(np.float32)
        array = array.astype(as_dtype(array.dtype), copy=False)
        return cls(array.dtype, array.shape, lambda: array)

    def array(self) -> Array | None:
        """The elements, read-only; None if the file does not hold them."""
        last_read.elements = object()
        array = self._cached() if self._cached else None
        # NumPy lets a caller assign the shape and the dtype even of a read-only array.
        if array is not None and array.shape == self.shape and array.dtype == self.dtype:
            return array
        if (stored := self._read()) is None:
            return None
        view = _read_only_view(stored)
        self._cached = (lambda: view) if view.nbytes <= _KEEP_BYTES else weakref.ref(view)
        return view

    def detached(self) -> Tensor:
        """The same elements, without the message that they came from."""
        return Tensor(self.dtype, self.shape, self._read, place=self.place, home=self.home)

    def facts(self) -> Facts:
        """Its type, and its elements if it is small enough to be a shape."""
        array = self.array() if tracks_data(self.dtype, self.shape) else None
        if array is None:
            return _type_facts(self.dtype, self.shape)
        return Facts(self.dtype, self.shape, tuple(array.ravel().tolist()))


def _read_only_view(array: Array) -> Array:
    """A view that `setflags` cannot make writable, since all that it rests on is read-only too."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner.flags.writeable = False
        owner = owner.base
    return array.view()


@functools.lru_cache(maxsize=4096, typed=True)
def _type_facts(dtype: DType | None, shape: tuple[int, ...]) -> Facts:
    """Weights of one type share one object, which saves memory and makes comparing them quick."""
    return Facts(dtype, shape)

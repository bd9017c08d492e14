"""Constant tensors, whose elements stay in their file until someone asks."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gerewrite.errors import ArgumentError
from gerewrite.ir.desc import UNKNOWN, Array, DType, Facts, as_dtype, tracks_data
from gerewrite.ir.memo import last_read

# Larger arrays are kept only while a caller holds them, so a pass can read every weight in turn.
_KEEP_BYTES = 4096

# A file, by its absolute path, and an offset in it.
Place: TypeAlias = tuple[Path, int]


class Tensor:
    """An immutable constant, whose elements are not known unless a subclass reads them.

    `source` is the message it came from, or None if a pass made it. `home` is what its dialect needs to find the
    bytes, into whichever model the tensor is copied.
    """

    __slots__ = ("dtype", "shape", "source", "home", "_cached")

    def __init__(self, dtype: DType | None, shape: tuple[int, ...], source: Any = None, home: Any = None) -> None:
        self.dtype = dtype
        self.shape = shape
        self.source = source
        self.home = home
        self._cached: Callable[[], Array | None] | None = None

    @staticmethod
    def of(value: Any, dtype: DType | None = None) -> Tensor:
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
        return ComputedTensor(array.dtype, array.shape, lambda: array)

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

    def place(self) -> Place | None:
        """Where its elements lie as plain little-endian bytes, if they do and that file is still there."""
        return None

    def detached(self) -> Tensor:
        """The same elements, without the message that they came from."""
        return ComputedTensor(self.dtype, self.shape, self._read, self.place, self.home)

    def facts(self) -> Facts:
        """Its type, and its elements if it is small enough to be a shape."""
        if (facts := facts_by_type(self.dtype, self.shape)) is not None:
            return facts
        if min(self.shape, default=0) < 0:
            return UNKNOWN
        array = self.array() if tracks_data(self.dtype, self.shape) else None
        return Facts(self.dtype, self.shape, None if array is None else tuple(array.ravel().tolist()))

    def _read(self) -> Array | None:
        return None


class ComputedTensor(Tensor):
    """A tensor that gets its elements, and their place, from functions."""

    __slots__ = ("_compute", "_locate")

    def __init__(
        self,
        dtype: DType | None,
        shape: tuple[int, ...],
        compute: Callable[[], Array | None],
        locate: Callable[[], Place | None] = lambda: None,
        home: Any = None,
    ) -> None:
        super().__init__(dtype, shape, None, home)
        self._compute = compute
        self._locate = locate

    def place(self) -> Place | None:
        return self._locate()

    def _read(self) -> Array | None:
        return self._compute()


def _read_only_view(array: Array) -> Array:
    """A view that `setflags` cannot make writable, since all that it rests on is read-only too."""
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner.flags.writeable = False
        owner = owner.base
    return array.view()


@functools.lru_cache(maxsize=4096, typed=True)
def facts_by_type(dtype: DType | None, shape: tuple[int, ...]) -> Facts | None:
    """Those of every tensor of a type. None if the type is damaged, or if they would have the elements too.

    Weights of one type share one object, which saves memory and makes comparing them quick.
    """
    is_plain = dtype is not None and min(shape, default=0) >= 0 and not tracks_data(dtype, shape)
    return Facts(dtype, shape) if is_plain else None

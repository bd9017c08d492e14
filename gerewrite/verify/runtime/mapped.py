"""Weights that stay in their file while a model runs, so that no model is too large to check."""

from __future__ import annotations

import math
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from gerewrite.ir.tensor import Tensor

# A smaller weight is cheaper to read than to map.
_LARGE_BYTES = 256 << 10


class Mapped(NamedTuple):
    """An array, by where its bytes lie."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    def read(self) -> np.ndarray[Any, np.dtype[Any]]:
        """A copy in memory."""
        return np.fromfile(self.path, self.dtype, self.size, offset=self.offset).reshape(self.shape)


Feed: TypeAlias = np.ndarray[Any, np.dtype[Any]] | Mapped
Feeds: TypeAlias = Mapping[str, Feed]


def is_large(tensor: Tensor) -> bool:
    """Whether a constant is worth leaving in its file."""
    return tensor.dtype is not None and math.prod(tensor.shape) * tensor.dtype.itemsize >= _LARGE_BYTES


def feed_of(tensor: Tensor | None) -> Feed | None:
    """A constant's elements, or where they are. None if its file does not hold them."""
    if tensor is None:
        return None
    if tensor.dtype is not None and is_large(tensor) and (place := tensor.place()) is not None:
        return Mapped(*place, tensor.dtype, tensor.shape)
    return tensor.array()


def in_memory(feed: Feed) -> np.ndarray[Any, np.dtype[Any]]:
    """The array itself."""
    return feed.read() if isinstance(feed, Mapped) else feed


def as_views(feeds: Feeds) -> dict[str, np.ndarray[Any, np.dtype[Any]]]:
    """Arrays for all the feeds. A file is mapped once, and for as long as one of its arrays lives."""
    files: dict[Path, mmap.mmap] = {}
    arrays = {}
    for name, feed in feeds.items():
        if isinstance(feed, Mapped):
            if feed.path not in files:
                with feed.path.open("rb") as file:
                    files[feed.path] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            feed = np.frombuffer(files[feed.path], feed.dtype, feed.size, feed.offset).reshape(feed.shape)
        arrays[name] = feed
    return arrays

"""Keeps what has been worked out, and tells when that depended on more than its key."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

T = TypeVar("T")
_MAX_ENTRIES = 20_000


class Memo(dict[Hashable, Any]):
    """A cache that starts again when it is full. The clone of a model has an empty one."""

    def keep(self, key: Hashable, value: T) -> T:
        """Store a value, and return it."""
        if len(self) >= _MAX_ENTRIES:
            self.clear()
        self[key] = value
        return value


@dataclass(slots=True)
class _LastRead:
    """Each field gets a new object at every read of its kind. A read by another thread only costs a cache entry."""

    # The elements of a constant.
    elements: object = None
    # Anything else that is no part of a node's form.
    surroundings: object = None


last_read = _LastRead()


def note_surroundings_read() -> None:
    """A reader, a writer or a meaning calls this if it looks at producers, readers or the descs of outputs."""
    last_read.surroundings = object()

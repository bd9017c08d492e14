"""Keeps Python's cycle collector out of work that allocates a whole graph's worth of objects."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Only the cheap collections of young objects run. A full one would walk the graph again and again.
_THRESHOLDS = (1_000_000, 10_000, 10_000)


class _Collector:
    """The thresholds are the whole process's, so the first block to start raises them and the last restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks = 0
        self._usual = gc.get_threshold()

    def relax(self) -> None:
        with self._lock:
            self._blocks += 1
            if self._blocks == 1:
                self._usual = gc.get_threshold()
                if self._usual[0]:
                    gc.set_threshold(*_THRESHOLDS)

    def restore(self) -> None:
        with self._lock:
            self._blocks -= 1
            # Thresholds that someone else has set meanwhile stay.
            if not self._blocks and gc.get_threshold()[0] == _THRESHOLDS[0]:
                gc.set_threshold(*self._usual)


_COLLECTOR = _Collector()


@contextmanager
def bulk_work() -> Iterator[None]:
    """Such blocks may nest, and may run in several threads at once."""
    _COLLECTOR.relax()
    try:
        yield
    finally:
        _COLLECTOR.restore()

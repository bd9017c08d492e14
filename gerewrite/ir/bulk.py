"""Keeps Python's cycle collector out of work that allocates a whole graph's worth of objects."""

from __future__ import annotations

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Only the cheap collections of young objects run. A full one would walk the graph again and again.
_THRESHOLDS = (1_000_000, 10_000, 10_000)
# The thresholds are the whole process's, so the first block to start raises them and the last restores them.
_lock = threading.Lock()
_blocks = 0
_usual = gc.get_threshold()


@contextmanager
def bulk_work() -> Iterator[None]:
    """Such blocks may nest, and may run in several threads at once."""
    global _blocks, _usual
    with _lock:
        _blocks += 1
        if _blocks == 1:
            _usual = gc.get_threshold()
            if _usual[0]:
                gc.set_threshold(*_THRESHOLDS)
    try:
        yield
    finally:
        with _lock:
            _blocks -= 1
            # Thresholds that someone else has set meanwhile stay.
            if not _blocks and gc.get_threshold()[0] == _THRESHOLDS[0]:
                gc.set_threshold(*_usual)

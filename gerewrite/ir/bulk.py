"""Keeps Python's cycle collector out of work that allocates a whole graph's worth of objects."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def bulk_work() -> Iterator[None]:
    """Let only the cheap collections of young objects run. A full one would walk the graph again and again."""
    thresholds = gc.get_threshold()
    if thresholds[0]:
        gc.set_threshold(1_000_000, 10_000, 10_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)

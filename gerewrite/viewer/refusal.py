"""The evidence against a refused rewrite: the failing input, both results, and the worst element."""

from __future__ import annotations

import numpy as np

from gerewrite.errors import PassError
from gerewrite.ir.desc import Array
from gerewrite.ir.dims import format_shape
from gerewrite.rewrite.records import attempt_of
from gerewrite.verify.runtime.mapped import in_memory
from gerewrite.verify.tolerance import Gap
from gerewrite.verify.verdict import Verdict
from gerewrite.viewer import texts
from gerewrite.viewer.data import Excerpt, Refusal, Worst

_MAX_ELEMENTS = 16
Index = tuple[int, ...]


def refusal_of(error: PassError) -> Refusal:
    """An error that is not about values has only its message."""
    refusal = Refusal(message=str(error), sizes="", inputs=[], results=[], worst=None)
    verdict = error.evidence
    if not isinstance(verdict, Verdict):
        return refusal
    attempt = attempt_of(error)
    refusal["sizes"] = ", ".join(f"{name}={size}" for name, size in verdict.sizes.items() if not name.is_unknown)
    element, shape = None, None
    if verdict.gaps:
        gap = verdict.gaps[0]
        old, new = (side[gap.output] for side in verdict.results)
        element, shape = gap.element, old.shape
        refusal["worst"] = _worst(attempt.result, gap)
        refusal["results"] = [_excerpt("before", old, element), _excerpt("after", new, element)]
    for name, feed in attempt.inputs.items():
        # Only in an input of the result's shape is there an element that corresponds to the worst.
        refusal["inputs"].append(_excerpt(name, in_memory(feed), element if feed.shape == shape else None))
    return refusal


def _worst(result: str, gap: Gap) -> Worst:
    subscript = format_shape(gap.element) if gap.element else ""
    allowed = f"{gap.allowed:.2g}" if 0 < gap.allowed < np.inf else ""
    return Worst(element=result + subscript, before=str(gap.old), after=str(gap.new), allowed=allowed)


def _excerpt(name: str, array: Array, marked: Index | None) -> Excerpt:
    """Some elements in a row: the first ones, or those around a marked one."""
    position = None if marked is None else int(np.arange(array.size).reshape(array.shape)[marked])
    start = max(min((position or 0) - _MAX_ELEMENTS // 2, array.size - _MAX_ELEMENTS), 0)
    elements = array.reshape(-1)[start : start + _MAX_ELEMENTS]
    return Excerpt(
        name=name,
        type=array.dtype.name + format_shape(array.shape),
        size=array.size,
        start=start,
        elements=[texts.shortened(str(each), 40) for each in elements],
        marked=position,
    )

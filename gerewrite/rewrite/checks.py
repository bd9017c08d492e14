"""The frame around every pass: settle, run, check, and undo all of it on a failure."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gerewrite.analysis import invariants, settling
from gerewrite.analysis.changes import Changes
from gerewrite.analysis.invariants import Violation
from gerewrite.analysis.samples import Sample
from gerewrite.analysis.signature import Signature
from gerewrite.errors import GerewriteError, PassError
from gerewrite.ir.graph import Graph
from gerewrite.ir.journal import is_own_module
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.rewrite.passes import Pass

if TYPE_CHECKING:
    from gerewrite.analysis.numeric.checker import Checker
    from gerewrite.analysis.numeric.trial import Verdict

UNCHECKED = "numeric checks are off"
_LISTED = 4


@dataclass
class Settings:
    """How passes are run."""

    verify: bool = True
    # Whether a failure is undone and noted, rather than raised.
    skip_errors: bool = False
    options: Mapping[str, str] = field(default_factory=dict)
    seed: int = 0
    # Whether ONNX's reference evaluator decides, even where onnxruntime is installed.
    reference: bool = False
    # Whether a rewrite that claims to keep values, and cannot be checked, has failed.
    require_verified: bool = False
    # The user's own inputs for the whole model, and facts about its sizes.
    samples: Sequence[Sample] = ()
    assume: Sequence[str] = ()

    @functools.cached_property
    def checker(self) -> Checker:
        """Imported on first use, since it brings in a runtime."""
        from gerewrite.analysis.numeric.checker import Checker

        return Checker(self.seed, reference=self.reference)


class Frame:
    """The state of a graph before a pass, to hold the result against."""

    def __init__(self, graph: Graph, mark: int) -> None:
        self.graph = graph
        self.mark = mark
        self.known = invariants.check_graph(graph)
        self.signature = Signature.of(graph)

    def changes(self) -> Changes:
        """What has been edited since."""
        return Changes(self.graph._book.journal.entries[self.mark :])

    def require_valid(
        self, preserves: str, culprit: Callable[[Violation], Pass], changes: Changes | None = None
    ) -> None:
        """Raise `PassError` if the graph has new violations, or has lost a signature that it must keep."""
        found = invariants.beyond(invariants.check_graph(self.graph), self.known)
        found += changes.lost_orderings() if changes else ()
        broken = "broke the graph"
        if not found and preserves != "structure":
            found, broken = (
                list(self.signature.changes(self.graph)),
                f"claims to preserve {preserves}, but changed the signature",
            )
        if found:
            changes, name = changes or self.changes(), culprit(found[0]).name
            lines = [
                f"{each} (edit at {site})" if index < 5 and (site := changes.site_of(each)) else each
                for index, each in enumerate(found)
            ]
            raise PassError(f"pass {name!r} {broken}, and was undone: {invariants.describe(lines)}", name)


@contextmanager
def framed(graph: Graph, preserves: str) -> Iterator[Frame]:
    """Run a pass in the block. If the block raises, the graph is as it was."""
    settling.settle(graph)
    journal = graph._book.journal
    with journal as mark:
        yield Frame(graph, mark)
        if len(journal.entries) > mark:
            settling.settle(graph, keep_signature=preserves != "structure")


def raised(culprit: Pass, error: BaseException, where: str = "") -> PassError:
    """The error for an exception in a pass's own code."""
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if not is_own_module(frame)]
    own = [(frame, line) for frame, line in frames if culprit.site and frame.f_code.co_filename == culprit.site.file]
    at = "".join(f" at {frame.f_code.co_filename}:{line}" for frame, line in (own or frames)[-1:])
    what = str(error) if isinstance(error, GerewriteError) else f"{type(error).__name__}: {error}"
    failure = PassError(f"pass {culprit.name!r} failed{where}{at}, and was undone: {what}", culprit.name)
    failure.__cause__ = error
    return failure


def listed(nodes: Sequence[Node]) -> str:
    """The first few nodes, for a message."""
    more = f" and {len(nodes) - _LISTED} more" if len(nodes) > _LISTED else ""
    return ", ".join(node.label for node in nodes[:_LISTED]) + more


def values_changed(
    culprit: Pass, nodes: Sequence[Node], value: Value, verdict: Verdict, site: object = None
) -> PassError:
    """The error for a rewrite that gives other numbers."""
    where = f" ({site or culprit.site})" if site or culprit.site else ""
    message = f"pass {culprit.name!r}{where} changed the values of {value.name!r} at {listed(nodes)}, and was undone"
    error = PassError(f"{message}: {verdict.different}", culprit.name)
    error.evidence = verdict
    return error

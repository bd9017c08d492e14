"""The frame around every pass: a checked edit, which also holds the pass to its claim."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from gerewrite.analysis import invariants
from gerewrite.analysis.assumptions import without_repeats, words_in
from gerewrite.analysis.changes import Changes
from gerewrite.analysis.implied import bounds_for_positive
from gerewrite.analysis.invariants import Violation
from gerewrite.analysis.signature import Signature
from gerewrite.editing.checked_edit import CheckedEdit, checked_edit
from gerewrite.errors import GerewriteError, PassError, UncoveredFaultError
from gerewrite.ir.desc import is_float
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import facts_of, journal_of, state_of
from gerewrite.ir.journal import is_own_module
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.rewrite.failure_files import FailureFiles
from gerewrite.rewrite.passes import Pass
from gerewrite.rewrite.records import Attempt, Trace, attempt_of
from gerewrite.rewrite.report import Caveats, advice_to_assume
from gerewrite.rewrite.target import ChosenTarget
from gerewrite.verify.checks import CheckSettings

if TYPE_CHECKING:
    from gerewrite.verify.rewrites.rewrite_check import Checker
    from gerewrite.verify.runtime.mapped import Feed
    from gerewrite.verify.verdict import Verdict

_LISTED = 4
_NO_CAVEATS = Caveats()


@dataclass
class Settings:
    """How passes are run."""

    checks: CheckSettings = field(default_factory=CheckSettings)
    # Whether a failure is undone and noted, rather than raised.
    skip_errors: bool = False
    options: Mapping[str, str] = field(default_factory=dict)
    target: ChosenTarget = field(default_factory=ChosenTarget)
    # Whether ONNX's reference evaluator decides, even where onnxruntime is installed.
    reference: bool = False
    checks_whole_model: bool = True
    failure_files: FailureFiles = field(default_factory=FailureFiles)
    # That of the stretch of passes that is running.
    trace: Trace = field(default_factory=Trace)

    @functools.cached_property
    def checker(self) -> Checker:
        """Imported on first use, since it brings in a runtime."""
        from gerewrite.verify.rewrites.rewrite_check import Checker

        return Checker(self.checks.seed, reference=self.reference, finite="finite" in words_in(self.checks.assume))

    def assuming(self, more: Sequence[str]) -> Settings:
        """These settings with further assumptions, for an attempt that leaves no files and no trace."""
        return replace(self.checking(assume=[*self.checks.assume, *more]), failure_files=FailureFiles(), trace=Trace())

    def checking(self, **changes: Any) -> Settings:
        """These settings, with other values for some fields of `checks`."""
        return replace(self, checks=replace(self.checks, **changes))


class PassFrame:
    """The state of a graph before a pass, to hold the result against."""

    def __init__(self, edit: CheckedEdit) -> None:
        self.edit = edit
        self._signature = Signature.of(edit.graph)

    def require_valid(
        self,
        preserves: str,
        culprit: Callable[[Violation], Pass],
        changes: Changes | None = None,
        *,
        is_verified: bool = False,
    ) -> None:
        """Raise `PassError` if the graph has new violations, or has lost a signature that it must keep.

        `is_verified` says that every edit has been seen to keep the values.
        """
        found = self.edit.new_violations()
        if changes is not None:
            found += changes.lost_orderings()
        offence = "broke the graph"
        if not found and preserves != "structure":
            found = list(self._signature.changes(self.edit.graph, keeps_values=preserves == "values"))
            offence = f"claims to preserve {preserves}, but changed the signature"
        if not found:
            return
        changes = changes or self.edit.changes()
        name = culprit(found[0]).name
        if preserves == "values" and all(_is_uncovered(each, changes) for each in found):
            whose = "had already" if is_verified else "may have had already"
            message = f"pass {name!r} was undone, since it brought to light a fault that the model {whose}"
            error: PassError = UncoveredFaultError(f"{message}: {invariants.describe(found)}", name)
        else:
            error = PassError(f"pass {name!r} {offence}, and was undone: {_with_sites(found, changes)}", name)
        attempt_of(error).nodes = [found[0].node]
        raise error


def _with_sites(violations: Sequence[Violation], changes: Changes) -> str:
    """Describe violations, each with the line that caused it. That is looked up only for those that are shown."""
    lines: list[object] = list(violations)
    for index, violation in enumerate(violations[: invariants.LISTED]):
        if site := changes.site_of(violation):
            lines[index] = f"{violation} (edit at {site})"
    return invariants.describe(lines)


def _is_uncovered(violation: Violation, changes: Changes) -> bool:
    """Whether a node that is as it was only turns out not to fit its operands, now that more is known of them."""
    node = violation.node
    return violation.code == "shape" and node not in changes.added and node not in changes.altered


@contextmanager
def framed(graph: Graph, preserves: str) -> Iterator[PassFrame]:
    """Run a pass in the block. If the block raises, the graph is as it was."""
    with checked_edit(graph, keep_signature=preserves != "structure") as edit:
        entries = journal_of(graph).entries
        start = len(entries)
        try:
            yield PassFrame(edit)
        except PassError as error:
            attempt = attempt_of(error)
            attempt.history = list(entries)
            attempt.start = start
            raise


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
    culprit: Pass, nodes: Sequence[Node], value: Value, verdict: Verdict, settings: Settings, site: object = None
) -> PassError:
    """The error for a rewrite that gives other numbers. A list of nodes goes last, since it would hide the reason."""
    subject = f"{_named(culprit, site)} changed the values of {value.name!r}"
    if len(nodes) == 1:
        message = f"{subject} at {listed(nodes)}, and was undone: {verdict.different}"
    else:
        message = f"{subject}, and was undone: {verdict.different}; it rewrote {listed(nodes)}"
    leaves = enumerate(verdict.leaves)
    drawn = {leaf: verdict.inputs[k] for k, leaf in leaves if k in verdict.inputs and not leaf.is_const}
    assume = _ruling_out(drawn, value.graph)
    message += advice_to_assume(assume) + settings.failure_files.save_region(culprit.name, verdict)
    error = PassError(message, culprit.name)
    error.evidence = verdict
    inputs = {leaf.name: feed for leaf, feed in drawn.items()}
    error.attempt = Attempt(nodes, result=value.name, inputs=inputs, assume=assume)
    return error


def _ruling_out(drawn: Mapping[Value, Feed], graph: Graph) -> list[str]:
    """The assumptions that would exclude the input which has shown a difference, if it is empty or not finite."""
    sizes = (pair for leaf, feed in drawn.items() for pair in zip(facts_of(leaf).shape or (), feed.shape, strict=False))
    if empty := [dim for dim, size in sizes if not size]:
        return without_repeats(bounds_for_positive(empty), state_of(graph).types.inference_context.sizes.own)
    floats = (feed for feed in drawn.values() if isinstance(feed, np.ndarray) and is_float(feed.dtype))
    return [] if all(np.isfinite(array).all() for array in floats) else ["finite"]


def not_verified(culprit: Pass, nodes: Sequence[Node], reason: str) -> PassError:
    """The error for a rewrite that could not be checked."""
    message = f"{_named(culprit)} could not be verified at {listed(nodes)}, and was undone: {reason}"
    message += (
        f". Give an unknown operator its meaning with custom_op, or say --preserves {culprit.name}=signature to claim "
        "less, or --no-require-verified to keep what cannot be checked"
    )
    error = PassError(message, culprit.name)
    error.attempt = Attempt(nodes)
    return error


def caveats_of(verdicts: Sequence[Verdict], asked: Mapping[Value, bool], settings: Settings) -> Caveats:
    """What a rewrite that has passed these checks relies on."""
    if not asked and not verdicts:
        return _NO_CAVEATS
    is_proved = bool(verdicts) and all(verdict.is_proved for verdict in verdicts)
    is_proved_over_reals = not is_proved and bool(verdicts) and all(verdict.has_a_proof for verdict in verdicts)
    return Caveats(settings.trace.preconditions(asked, verdicts), is_proved, is_proved_over_reals)


def _named(culprit: Pass, site: object = None) -> str:
    site = site or culprit.site
    return f"pass {culprit.name!r} ({site})" if site else f"pass {culprit.name!r}"

"""Runs a pass on one graph, and checks all that it must keep."""

from __future__ import annotations

import contextlib
import dataclasses
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gerewrite.analysis import assumptions, invariants
from gerewrite.commands.keywords import completed
from gerewrite.errors import ArgumentError, GerewriteWarning, PassError, SpellingError, UncoveredFaultError
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.options import Select
from gerewrite.plugins.registry import loader
from gerewrite.plugins.selection import choose
from gerewrite.rewrite.pass_frame import Settings
from gerewrite.rewrite.passes import GraphPass, Pass
from gerewrite.rewrite.report import PassReport
from gerewrite.run.settings import run_settings
from gerewrite.run.stage_runner import Pipeline
from gerewrite.testing import graph_sources
from gerewrite.testing.canonical_text import Listing, difference
from gerewrite.verify.runtime.mapped import Feed, in_memory
from gerewrite.verify.verdict import Fault, Verdict

# A graph pass that still finds work after this many runs does not settle.
_MAX_RUNS = 8


class Outcome(NamedTuple):
    """`failure` says what is wrong, if anything is."""

    report: PassReport
    failure: str | None = None
    error: PassError | None = None


def assert_valid(subject: Model | Graph) -> None:
    """Assert that a model or graph has no violation of the invariants."""
    __tracebackhide__ = True
    if found := invariants.check(subject):
        raise AssertionError(f"the graph is not valid: {invariants.describe(found)}")


def assert_sound(
    item: Pass | type,
    graph: graph_sources.Subject,
    *,
    dialects: str | Iterable[str] | None = None,
    opset: int | None = None,
    options: Mapping[str, str] | None = None,
    target: str = "onnx",
    assume: str | Iterable[str] = (),
) -> None:
    """Assert that on this one graph the pass either declines, or keeps all that `check_pass` checks."""
    __tracebackhide__ = True
    examiner, skipped = Examiner(item, options, target, assume), []
    chosen = graph_sources.dialects_of(examiner.item.dialect or dialects) if graph_sources.is_builder(graph) else ("",)
    for dialect in chosen:
        try:
            outcome = examiner.examine(lambda dialect=dialect: graph_sources.model_of(graph, dialect, opset))  # type: ignore[misc]
        except SpellingError as error:
            skipped.append(f"{dialect}: {error}")
            continue
        if outcome.failure:
            raise AssertionError(describe(outcome, graph_sources.model_of(graph, dialect, opset).graph))
        if outcome.report.applied and outcome.report.unverified == outcome.report.applied:
            raise AssertionError(f"nothing could be verified: {', '.join(outcome.report.reasons)}")
    if len(skipped) == len(chosen):
        raise AssertionError(f"every dialect was skipped: {'; '.join(skipped)}")


class Examiner:
    """Examines one pass. Graphs of one structure share their numeric checks."""

    def __init__(
        self,
        item: Pass | type,
        options: Mapping[str, str] | None = None,
        target: str = "onnx",
        assume: str | Iterable[str] = (),
    ) -> None:
        if not isinstance(item, Pass | str | type):
            raise ArgumentError(f"{item!r} is not a pass; decorate it with @graph_pass or @rule")
        self.scheduled = choose([item])[:1]
        self.item = self.scheduled[0].item
        settings = run_settings(completed(Select, {"options": options, "target": target, "assume": assume}), loader())
        # Whoever gives two dims of a test's graph one name means them to be equal.
        settings = settings.assuming(["names"]).checking(required=False)
        self.settings = dataclasses.replace(settings, checks_whole_model=False)
        self._assume = self.settings.checks.assume
        self._unchecked = self.settings.checking(verify=False)
        self._reference = dataclasses.replace(self.settings, reference=True)

    def apply(self, model: Model, settings: Settings | None = None) -> PassReport:
        """Run the pass once."""
        settings = settings or self.settings
        # Changed in place, so that the checker and what it has verified are kept.
        settings.checks = dataclasses.replace(settings.checks, assume=self.assumed_of(model))
        with _quiet():
            return Pipeline(model.graph, self.scheduled, settings).run().passes[0]

    def assumed_of(self, model: Model) -> list[str]:
        """The assumptions that apply to a graph. A generated one may lack a size that some are about."""
        return assumptions.still_about(model.graph, self._assume)

    def examine(self, make: Callable[[], Model], model: Model | None = None) -> Outcome:
        """`make` gives a fresh copy of the graph each time; `model` is one, if there is one already."""
        model = model or make()
        known = invariants.check_graph(model.graph)
        try:
            report = self.apply(model)
            if not report.applied:
                return Outcome(report)
            if new := invariants.beyond(invariants.check_graph(model.graph), known):
                return Outcome(report, f"it leaves the graph invalid: {invariants.describe(new)}")
            result = str(Listing(model.graph))
            self.apply(second_copy := make(), self._unchecked)
            if (again := str(Listing(second_copy.graph))) != result:
                return Outcome(report, f"it is not deterministic: two runs give\n{difference(result, again)}")
            if isinstance(self.item, GraphPass) and all(self.apply(model).applied for _ in range(_MAX_RUNS)):
                return Outcome(report, f"it does not settle: it still changes its own result after {_MAX_RUNS} runs")
        except UncoveredFaultError:
            return Outcome(PassReport(self.item.name, ""))
        except PassError as error:
            return self._failure(make, error)
        return Outcome(report)

    def _failure(self, make: Callable[[], Model], error: PassError) -> Outcome:
        """A fault of onnxruntime in a corner is no fault of the pass, so a difference needs a second opinion."""
        report, verdict = PassReport(self.item.name, "", matched=1, undone=1), error.evidence
        if isinstance(verdict, Verdict):
            if verdict.fault is Fault.UNLOADABLE and all(
                leaf.dtype in (np.float32, np.int32) for leaf in verdict.leaves[:1]
            ):
                return Outcome(report, str(error), error)
            try:
                second = self.apply(make(), self._reference) if self._is_corner(verdict) else None
            except PassError as confirmed:
                error = error if verdict.gaps else confirmed
            else:
                if second is not None and (second.verified == second.applied or not verdict.gaps):
                    return Outcome(second)
        return Outcome(report, str(error), error)

    def _is_corner(self, verdict: Verdict) -> bool:
        """Empty tensors, a missing kernel, non-finite inputs, and types other than float32."""
        arrays = [*map(in_memory, verdict.inputs.values()), *verdict.results[0]]
        floats = [array for array in arrays if array.dtype.kind == "f"]
        return (
            not verdict.gaps
            or any(not array.size for array in arrays)
            or any(array.dtype != np.float32 or not np.isfinite(array).all() for array in floats)
        )


def describe(outcome: Outcome, graph: Graph) -> str:
    """A failure, with the graph, and for a change of values, the inputs and both results."""
    target = graph.dialect + (f", opset {graph.opset}" if graph.opset else "")
    sections: dict[str, Any] = {f"The graph ({target})": Listing(graph)}
    verdict = outcome.error.evidence if outcome.error else None
    if isinstance(verdict, Verdict) and verdict.inputs:
        inputs = [
            f"{leaf.name} = {_array(verdict.inputs[k])}" for k, leaf in enumerate(verdict.leaves) if not leaf.is_const
        ]
        sections["Inputs"] = "\n".join(inputs) or "none; all operands are constants"
        for gap in verdict.gaps[:1]:
            sections["Result before"], sections["Result after"] = (_array(side[gap.output]) for side in verdict.results)
    return "\n\n".join(
        [str(outcome.failure), *(f"{title}:\n{textwrap.indent(str(text), '  ')}" for title, text in sections.items())]
    )


def _array(feed: Feed) -> str:
    array = in_memory(feed)
    return f"{array.dtype.name}{list(array.shape)} ".replace(", ", ",") + " ".join(
        np.array2string(array, separator=", ", threshold=48).split()
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Generated constants include zeros, which a rule may well divide by."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", GerewriteWarning)
        yield

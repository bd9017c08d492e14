"""What the fixtures `rewrites` and `declines` do."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path

import pytest

from gerewrite.analysis import invariants
from gerewrite.commands.apply import explain
from gerewrite.errors import PassError, SpellingError, UsageError
from gerewrite.ir.model import Model
from gerewrite.rewrite.passes import Pass
from gerewrite.rewrite.report import PassReport
from gerewrite.rewrite.rules import Rule
from gerewrite.testing import graph_sources
from gerewrite.testing.canonical_text import Listing, difference
from gerewrite.testing.graph_sources import Subject
from gerewrite.testing.soundness import Examiner, Outcome, describe


class Kit:
    """One test in one dialect."""

    def __init__(self, request: pytest.FixtureRequest) -> None:
        self.dialect: str = request.param
        self._request = request
        self._folder = request.path.parent
        self._calls = 0

    def rewrites(
        self,
        item: Pass | type,
        before: Subject,
        after: Subject = None,
        *,
        snapshot: str | PathLike[str] | bool = False,
        dialects: str | Iterable[str] | None = None,
        opset: int | None = None,
        options: Mapping[str, str] | None = None,
        target: str = "onnx",
        assume: str | Iterable[str] = (),
    ) -> Model:
        """Assert that the pass turns `before` into `after`, or into what a snapshot file holds. Returns the result."""
        __tracebackhide__ = True
        if (after is None) == (snapshot is False):
            raise UsageError("rewrites takes exactly one of after= and snapshot=")
        examiner = Examiner(item, options, target, assume)
        model = self._open([before, after], examiner.item.dialect or dialects, opset)
        if not self._apply(examiner, model).applied:
            why = explain(model, examiner.item, options=options, target=target, assume=examiner.assumed_of(model))
            raise AssertionError(f"{examiner.item.name} did not fire.\n\n{why}\n\n{Listing(model.graph)}")
        if after is None:
            self._compare_with_snapshot(model, snapshot)
            return model
        expected = Listing(graph_sources.model_of(after, model.graph.dialect, model.graph.opset, self._folder).graph)
        if (actual := Listing(model.graph, like=expected)).lines != expected.lines:
            raise AssertionError(f"{examiner.item.name} gives another graph:\n{difference(str(expected), str(actual))}")
        return model

    def declines(
        self,
        item: Pass | type,
        graph: Subject,
        because: str | re.Pattern[str] | None = None,
        *,
        dialects: str | Iterable[str] | None = None,
        opset: int | None = None,
        options: Mapping[str, str] | None = None,
        target: str = "onnx",
        assume: str | Iterable[str] = (),
    ) -> None:
        """Assert that the pass leaves `graph` alone, and that `because` is among the reasons that `explain` gives."""
        __tracebackhide__ = True
        examiner = Examiner(item, options, target, assume)
        model = self._open([graph], examiner.item.dialect or dialects, opset)
        before, name = str(Listing(model.graph)), examiner.item.name
        if self._apply(examiner, model).applied:
            raise AssertionError(f"{name} should decline, but fired:\n{difference(before, str(Listing(model.graph)))}")
        if because is None:
            return
        if not isinstance(examiner.item, Rule):
            raise AssertionError(f"{name} is a graph pass, which gives no reasons; leave because= out")
        why = explain(model, examiner.item, options=options, target=target, assume=examiner.assumed_of(model))
        pattern = because if isinstance(because, re.Pattern) else re.compile(re.escape(because))
        if not any(map(pattern.search, (*(miss.detail for miss in (*why.misses, *why.unrelated)), *why.notes))):
            raise AssertionError(f"{name} declines, but not because {because!r}:\n{why}")

    def _open(self, subjects: list[Subject], dialects: str | Iterable[str] | None, opset: int | None) -> Model:
        """The first graph in this run's dialect. Where the call is not for that one, the run is skipped."""
        __tracebackhide__ = True
        self._calls += 1
        chosen, reasons = graph_sources.dialects_of(dialects), {}
        for dialect in sorted(graph_sources.DIALECTS, key=lambda each: each != self.dialect):
            try:
                models = [
                    graph_sources.model_of(each, dialect, opset, self._folder) for each in subjects if each is not None
                ]
            except SpellingError as error:
                reasons[dialect] = str(error)
                continue
            if dialect not in chosen or any(model.graph.dialect != dialect for model in models):
                reasons[dialect] = f"this check is not for the {dialect} dialect"
                continue
            # The other run may have been skipped at an earlier call, so a later one always runs somewhere.
            if dialect != self.dialect and self._calls == 1:
                pytest.skip(reasons[self.dialect])
            if graph_sources.is_builder(subjects[0]) and (found := invariants.check(models[0])):
                raise AssertionError(f"the test's own graph is not valid: {invariants.describe(found)}")
            return models[0]
        raise AssertionError("every dialect was skipped: " + "; ".join(f"{key}: {why}" for key, why in reasons.items()))

    def _apply(self, examiner: Examiner, model: Model) -> PassReport:
        __tracebackhide__ = True
        try:
            return examiner.apply(model)
        except PassError as error:
            outcome = Outcome(PassReport(examiner.item.name, ""), str(error), error)
            raise AssertionError(describe(outcome, model.graph)) from error.__cause__

    def _compare_with_snapshot(self, model: Model, snapshot: str | PathLike[str] | bool) -> None:
        __tracebackhide__ = True
        listing = Listing(model.graph)
        dialect, actual = model.graph.dialect, f"{listing}\n"
        if isinstance(snapshot, bool):
            test = re.sub(rf"[^\w.]+|(?<=\W){self.dialect}(?=\W)", "-", self._request.node.name)
            stem = re.sub("-+", "-", test).strip("-")
            if self._calls > 1:
                stem += f"-{self._calls}"
            snapshot = Path("snapshots", self._request.path.stem, stem)
        path = self._folder / f"{snapshot}.{dialect}.txt"
        if self._request.config.getoption("--update-graphs"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(actual, encoding="utf-8", newline="\n")
        elif not path.exists():
            raise AssertionError(f"there is no snapshot {path}; `pytest --update-graphs` writes this one:\n{actual}")
        elif not listing.matches(expected := path.read_text(encoding="utf-8-sig")):
            raise AssertionError(
                f"the result differs from {path}; `pytest --update-graphs` accepts it:\n{difference(expected, actual)}"
            )

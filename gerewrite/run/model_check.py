"""The whole-model check of a stretch of passes that all claim to preserve values.

A region is checked at the shapes that inference gives its leaves, so a rewrite that acts on a wrong
inference passes its own check. This one shares nothing with inference: it runs the model as it was
before the stretch and as it is after. On a difference it bisects the journal for the step to blame.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gerewrite.analysis.samples import Sample
from gerewrite.analysis.signature import Signature
from gerewrite.errors import EvaluationError, GerewriteError, ModelCheckError, PassError, plural
from gerewrite.ir import type_state
from gerewrite.ir.desc import Facts
from gerewrite.ir.graph import Graph
from gerewrite.ir.inference_context import NamedSizes
from gerewrite.rewrite.pass_frame import UNCHECKED, Settings, listed
from gerewrite.rewrite.records import Attempt, Step
from gerewrite.rewrite.report import ModelCheck
from gerewrite.rewrite.run_cost import ADVICE, stated_inputs, why_not_draw
from gerewrite.verify.exporting import UnverifiableError
from gerewrite.verify.models.whole import Finding, Original, Rival
from gerewrite.verify.trial import TooCostlyError


class Culprit(NamedTuple):
    """The first step after which the model differs, and where in the journal it ends."""

    step: Step
    position: int
    finding: Finding


class StretchCheck:
    """Make it before the stretch. If `outcome` is set then, the check cannot run; otherwise `compare` sets it."""

    def __init__(
        self,
        graph: Graph,
        settings: Settings,
        samples: Sequence[Sample],
        assumed: NamedSizes,
        announce: Callable[[str], None],
    ) -> None:
        self._announce = announce
        self._graph = graph
        self._settings = settings
        self._samples = samples
        self._names = [terminal.name for terminal in Signature.of(graph).outputs]
        self._tolerance = 0.0
        # What stands for the drawn inputs' outcome, if none are to be drawn.
        self._not_drawn = why_not_draw(graph) if settings.checks.verify else ModelCheck("not run", UNCHECKED)
        self.outcome: ModelCheck | None = None
        if self._not_drawn and not samples:
            self.outcome = self._not_drawn
        elif not graph.outputs:
            self.outcome = ModelCheck("unverified", "the graph has no outputs")
        else:
            with self._giving_up_on_a_fault():
                self._original = Original(graph.outputs, stated_inputs(graph, assumed), is_light=True)

    def compare(self, steps: Sequence[Step]) -> Finding | None:
        """Hold the graph as it is now against the original. Returns a difference, or else sets `outcome`."""
        if not steps and not self._samples:
            self.outcome = ModelCheck("equal", "no rewrite has changed it")
            return None
        self._tolerance = max((step.item.tolerance for step in steps), default=0.0)
        with self._giving_up_on_a_fault():
            return self._compare_with(self._original.against(self._graph.outputs), steps)
        return None

    def _compare_with(self, rival: Rival, steps: Sequence[Step]) -> Finding | None:
        doubts = []
        samples = 0
        for sample in self._samples:
            self._announce(f"running {sample.label}")
            finding = rival.on(sample.arrays, self._tolerance, sample.label)
            if finding.verdict.different and steps:
                return finding
            if finding.verdict.unverified and not finding.verdict.runs:
                raise EvaluationError(f"{sample.label} cannot be run: {finding.verdict.unverified}")
            # With no step to blame, it is the runtime that does not repeat itself.
            if not finding.verdict.is_equal:
                doubts.append(f"on {sample.label}, {finding.verdict.unverified or finding.verdict.different}")
            samples += finding.verdict.is_equal
        drawn = self._on_drawn(rival) if steps else ModelCheck()
        if isinstance(drawn, Finding):
            return drawn
        self.outcome = _outcome(doubts, samples, drawn)
        return None

    @contextlib.contextmanager
    def _giving_up_on_a_fault(self) -> Iterator[None]:
        """If the model cannot be run, the outcome says so. But whoever has given a sample counts on its being run."""
        try:
            yield
        except GerewriteError:
            raise
        except UnverifiableError as error:
            reason = str(error)
        except Exception as error:
            reason = f"the check failed with {type(error).__name__}: {error}"
        else:
            return
        if self._samples:
            raise EvaluationError(f"{self._samples[0].label} cannot be run: {reason}")
        self.outcome = ModelCheck("unverified", reason)

    def _on_drawn(self, rival: Rival) -> Finding | ModelCheck:
        if self._not_drawn:
            return self._not_drawn
        try:
            finding = rival.on_drawn({}, self._tolerance, self._settings.checks.seed)
        except TooCostlyError as error:
            return ModelCheck("not run", f"{error}; {ADVICE}")
        verdict = finding.verdict
        if verdict.different:
            return finding
        if verdict.unverified:
            return ModelCheck("unverified", f"on drawn inputs, {verdict.unverified}")
        return ModelCheck("equal", drawn=verdict.runs)

    def culprit(self, steps: Sequence[tuple[int, Step]], finding: Finding) -> Culprit:
        """Bisect the steps, each with its end in the journal. The graph is left at the end of the one to blame."""
        findings = {len(steps) - 1: finding}
        with self._graph.state.journal.travelling() as go_to:

            def differs(index: int) -> bool:
                go_to(steps[index][0])
                try:
                    rival = self._original.against(self._graph.outputs)
                except UnverifiableError:
                    return False
                findings[index] = rival.on(finding.inputs, self._tolerance, finding.sample)
                return findings[index].verdict.different is not None

            first = bisect.bisect_left(range(len(steps) - 1), True, key=differs)
            position, step = steps[first]
            go_to(position)
        return Culprit(step, position, dataclasses.replace(findings[first], inputs=finding.inputs))

    def mark_refuted_unknown(self, finding: Finding) -> bool:
        """With the graph as it was before the stretch: withdraw what these inputs refute, and say if there is any."""
        refuted = self._original.refuted(finding.inputs)
        type_state.mark_unknown(refuted)
        return bool(refuted)

    def error(self, culprit: Culprit) -> PassError:
        """Ask once the step has been undone, so that its nodes have their own names again."""
        item, _, site, nodes = culprit.step
        finding = culprit.finding
        verdict = finding.verdict
        result = self._names[verdict.gaps[0].output] if verdict.gaps else ""
        what = f"output {result!r}: " if verdict.gaps else ""
        shapes = ", ".join(f"{name}={Facts(each.dtype, each.shape)}" for name, each in list(finding.inputs.items())[:4])
        inputs = finding.sample or f"drawn inputs ({shapes})"
        defined = f" ({item.site})" if item.site else ""
        replay = "" if finding.sample else self._settings.failure_files.save_model_inputs(item.name, finding.inputs)
        error = ModelCheckError(
            f"pass {item.name!r}{defined} changed the results of the whole model at {listed(nodes)}, and was undone: "
            f"on {inputs}, {what}{verdict.gaps[0] if verdict.gaps else verdict.different}{replay}",
            item.name,
        )
        error.evidence = verdict
        error.attempt = Attempt(nodes, is_of_one_match=site is not None, result=result, inputs=finding.inputs)
        return error


def _outcome(doubts: Sequence[str], samples: int, drawn: ModelCheck) -> ModelCheck:
    """A sample that could not be compared is a doubt. Drawn inputs that could not are none, beside samples."""
    if doubts:
        return ModelCheck("unverified", "; ".join(doubts), samples, drawn.drawn)
    if not samples and drawn.verdict != "equal":
        return drawn
    counts = [plural(count, noun) for count, noun in ((samples, "sample"), (drawn.drawn, "drawn input")) if count]
    return ModelCheck("equal", f"on {' and '.join(counts)}", samples, drawn.drawn)

"""Runs the sites of one structure on their own weights, hundreds in one call of the runtime.

A call costs far more than a small region does. So once a structure has had many sites, each further one passes on
credit, and waits for a stack: the same regions as the body of a Scan, which goes through the sites' weights. A site
that its stack leaves in any doubt is run alone, as the first ones were.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np
import onnx

from gerewrite.dialects.namespace import having
from gerewrite.errors import PassError
from gerewrite.ir.desc import is_float
from gerewrite.ir.traits import Trait
from gerewrite.verify import sides, tolerance
from gerewrite.verify.checks import DeferredFailure
from gerewrite.verify.inputs import plans
from gerewrite.verify.process import RunError
from gerewrite.verify.runtime import half_precision
from gerewrite.verify.runtime.mapped import Feed, in_memory
from gerewrite.verify.sides import Side
from gerewrite.verify.trial import Log, Run, Trial, are_identical
from gerewrite.verify.verdict import Verdict

# So many sites are run alone first. To load a stack costs as much as some of those.
_ALONE = 16
_FEWEST, _MOST = 8, 1024
# A site's constants, by the number of their leaf.
Constants = Mapping[int, Feed]


class Backlog:
    """The sites of one run that have passed on credit."""

    def __init__(self) -> None:
        # The numbers of the rewrites that should not have passed so.
        self.failed: list[int] = []
        self.waiting: dict[WeightRuns, None] = {}
        # None unless the backlog is open.
        self.rewrites_so_far: Callable[[], int] | None = None

    @contextlib.contextmanager
    def open(self, rewrites_so_far: Callable[[], int]) -> Iterator[None]:
        """Sites may wait in the block, unless one has ever failed after that. At its end all have been run."""
        if self.failed or self.rewrites_so_far is not None:
            yield
            return
        self.rewrites_so_far = rewrites_so_far
        try:
            yield
        except PassError:
            # The error may follow from an earlier rewrite that should not have passed.
            self._settle()
            raise
        else:
            self._settle()
        finally:
            self.rewrites_so_far = None
            # After any other exception, those that still wait have not passed.
            self.failed += (number for runs in self.waiting for number, _ in runs.waiting)

    def _settle(self) -> None:
        for runs in list(self.waiting):
            runs.run_waiting()
        if self.failed:
            raise DeferredFailure(min(self.failed))


class WeightRuns:
    """Of one structure. `run_alone` compares one site, and `weights` has the numbers of the leaves that vary."""

    def __init__(
        self,
        trial: Trial,
        run_alone: Callable[..., Verdict],
        weights: Sequence[int],
        tolerance: float,
        backlog: Backlog,
    ) -> None:
        self._run_alone = run_alone
        self._new_stack = functools.partial(_Stack.of, trial, weights, tolerance)
        self._backlog = backlog
        self._passed = 0
        self._stack: _Stack | None = None
        # That of the site from which the stack has its samples.
        self._usual = Verdict()
        # Each with the number of its rewrite.
        self.waiting: list[tuple[int, Constants]] = []

    def verdict(self, given: Constants) -> Verdict:
        """On a site's constants. It is only expected if the site is left waiting."""
        if self._stack is not None and self._backlog.rewrites_so_far is not None and not self._backlog.failed:
            self.waiting.append((self._backlog.rewrites_so_far(), given))
            self._backlog.waiting[self] = None
            if len(self.waiting) == self._stack.capacity:
                self.run_waiting()
            return self._usual
        log: Log | None = [] if self._passed == _ALONE else None
        verdict = self._run_alone(given, log=log)
        self._passed += verdict.is_equal
        if log and verdict.is_equal and not verdict.is_proved:
            self._stack, self._usual = self._new_stack(log), verdict
        return verdict

    def run_waiting(self) -> None:
        """Tell the backlog if one of the waiting sites has another verdict than it was given."""
        assert self._stack is not None
        numbers, sites = zip(*self.waiting, strict=True)
        may_flip = self._usual.may_flip_zeros
        try:
            for index in self._stack.in_doubt(sites, may_flip=may_flip):
                verdict = self._run_alone(sites[index])
                if not verdict.is_equal or verdict.may_flip_zeros > may_flip:
                    self._backlog.failed.append(numbers[index])
                    break
        except Exception:
            # A check that itself fails is left to the second run, which knows what to make of that.
            self._backlog.failed.append(numbers[0])
        self.waiting = []
        del self._backlog.waiting[self]


class _Stack:
    """Both sides of a trial, for many sites at once. Each site gets the samples that one has had alone."""

    def __init__(self, trial: Trial, weights: Sequence[int], tolerance: float, log: Log, capacity: int) -> None:
        self.capacity = capacity
        self._trial = trial
        self._weights = weights
        self._tolerance = tolerance
        self._runs = [run for run, _ in log]
        example = {f"leaf{number}": log[0][0].feeds[f"leaf{number}"] for number in weights}
        self._old, self._new = (_stacked(side, example) for side in (trial.old, trial.new))

    @staticmethod
    def of(trial: Trial, weights: Sequence[int], tolerance: float, log: Log) -> _Stack | None:
        """None for large regions, and unless a stack gives the very bits that the logged site has given alone."""
        cost = sum(trial.plan.elements(run.draw.sizes) + trial.plan.work(run.draw.sizes) for run, _ in log)
        capacity = min(_MOST, 8 * plans.BIG // max(cost, 1))
        # The samples of a look-up are aimed at rows of the site's own table.
        if capacity < _FEWEST or not weights or trial.plan.needs.bounds or not all(map(_fits, (trial.old, trial.new))):
            return None
        try:
            stack = _Stack(trial, weights, tolerance, log, capacity)
            site = {number: log[0][0].feeds[f"leaf{number}"] for number in weights}
            stacked = [[*run.results, *results] for run, results in stack._run([site, site])]
        except RunError:
            return None
        alone = [[*run.results, *results] for run, results in log]
        pairs = (pair for sample in zip(stacked, alone, strict=True) for pair in zip(*sample, strict=True))
        return stack if all(are_identical(np.asarray(both[1]), one) for both, one in pairs) else None

    def in_doubt(self, sites: Sequence[Constants], *, may_flip: bool) -> Sequence[int]:
        """The numbers of the sites that may not pass. Unless they `may_flip` zeros, those that do are among them."""
        try:
            log = self._run(sites)
        except RunError:
            return range(len(sites))
        doubts = []
        for run, results in log:
            standard, nudging = self._trial.standard(run.draw.kind, self._tolerance)
            evidence = sides.evidence(self._old, self._new, run.feeds, nudging, run.limits)
            for index, (old, new) in enumerate(zip(run.results, results, strict=True)):
                if old.shape != new.shape:
                    return range(len(sites))
                doubts.append(tolerance.in_doubt(index, old, new, standard, evidence))
                if is_float(old.dtype):
                    doubts += [~np.isfinite(old), *([] if may_flip else [tolerance.flipped_zeros(old, new)])]
        by_site = [each.any(tuple(range(1, each.ndim))) for each in doubts]
        numbers: list[int] = np.flatnonzero(np.any(by_site, 0)).tolist()
        return numbers

    def _run(self, sites: Sequence[Constants]) -> Log:
        """Raises `RunError`. Each result has a first axis for the sites."""
        weights = {f"leaf{k}": np.array([in_memory(site[k]) for site in sites]) for k in self._weights}
        batch = [{**run.feeds, **weights} for run in self._runs]
        limits = self._runs[0].limits
        log: Log = []
        outcomes = self._old.run_each(batch, limits), self._new.run_each(batch, limits)
        for run, feeds, old, new in zip(self._runs, batch, *outcomes, strict=True):
            if isinstance(old, RunError) or isinstance(new, RunError):
                raise RunError
            log.append((Run(run.draw, feeds, limits, old), new))
        return log


def _fits(side: Side) -> bool:
    """Whether a Scan runs it as it runs alone. There onnxruntime could skip a Cast, or the rounding of a float16."""
    graph = side.exported.graph
    rounds = half_precision.computed_in_float16(graph) or having(Trait.CASTS, graph.get_all_nodes())
    return side.in_onnxruntime and not side.exported.has_loop and not rounds


def _stacked(side: Side, weights: Mapping[str, Feed]) -> Side:
    """A side whose weights and results have a further first axis. Raises `RunError`."""
    model = onnx.ModelProto()
    model.CopyFrom(side.exported.model)
    graph = model.graph
    body = onnx.helper.make_graph(graph.node, "site", [], graph.output, graph.initializer)
    shared = [info for info in graph.input if info.name not in weights]
    stacks = []
    for name, weight in weights.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(weight.dtype)
        body.input.append(onnx.helper.make_tensor_value_info(name, code, weight.shape))
        stacks.append(onnx.helper.make_tensor_value_info(name, code, [None, *weight.shape]))
    results = [onnx.ValueInfoProto(name=f"stacked {info.name}") for info in graph.output]
    scan = onnx.helper.make_node("Scan", [*weights], [info.name for info in results], body=body)
    scan.attribute.append(onnx.helper.make_attribute("num_scan_inputs", len(weights)))
    graph.CopyFrom(onnx.helper.make_graph([scan], "sites", [*shared, *stacks], results))
    stacked = Side(dataclasses.replace(side.exported, model=model))
    stacked.load(in_onnxruntime=True)
    return stacked

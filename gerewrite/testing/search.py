"""`check_pass`: look for a graph on which a pass is wrong.

Blind graphs seldom get past a rule's guards, and a missing guard shows just beside those that do.
So most graphs are made by changing a decision or two of one on which the pass fired.
"""

from __future__ import annotations

import dataclasses
import functools
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import hypothesis
from hypothesis import strategies as st

from gerewrite.errors import plural
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.ir.operator import Operator
from gerewrite.ops.sites import Unbuildable
from gerewrite.rewrite.explanation import explain_pass
from gerewrite.rewrite.passes import Context, Pass
from gerewrite.rewrite.report import PassReport
from gerewrite.testing import choices as sources
from gerewrite.testing.choices import Choices
from gerewrite.testing.generators import Generator
from gerewrite.testing.graph_sources import Subject, dialects_of
from gerewrite.testing.soundness import Examiner, Outcome, describe
from gerewrite.testing.source import regression_test
from gerewrite.testing.strategies import generators_for

# Hypothesis seeds this many rounds. A graph on which the pass does not fire costs a fraction of one where it does.
_ROUNDS, _ATTEMPTS_PER_FIRING, _SHRINK_STEPS = 10, 10, 300
Decisions = dict[str, int]


@dataclasses.dataclass
class Tally:
    """The graphs on which a pass has fired, by the weakest verdict among the rewrites of each."""

    proved: int = 0
    proved_over_reals: int = 0
    sampled: int = 0
    unverified: int = 0

    def __str__(self) -> str:
        graphs = plural(sum(dataclasses.astuple(self)), "graph")
        proofs = f"{self.proved:,} proved, {self.proved_over_reals:,} proved in exact arithmetic"
        others = f", {self.unverified:,} not verified" if self.unverified else ""
        return f"of {graphs}, {proofs}, {self.sampled:,} tested on samples{others}"


def check_pass(
    item: Pass | type,
    *,
    examples: Iterable[Subject] = (),
    ops: Iterable[Operator] = (),
    dialects: str | Iterable[str] | None = None,
    opset: int | None = None,
    options: Mapping[str, str] | None = None,
    firings: int = 200,
    seed: int | None = None,
    target: str = "onnx",
    assume: str | Iterable[str] = (),
    require_proved: bool = False,
) -> Tally:
    """Raise `AssertionError`, with a small graph and a regression test, if the pass can be shown wrong.

    It also fails if the pass never fires, or if it claims to keep values and none could be compared.
    `examples` are graphs to vary; `ops` are the operators that a graph pass cares about; `firings`
    is the number of graphs to rewrite. Without `seed`, Hypothesis's settings and `--hypothesis-seed` decide.
    `assume` is as for `apply`. It prints and returns on how many graphs the pass was proved right; with
    `require_proved`, it fails unless that is all of them.
    """
    __tracebackhide__ = True
    examiner = Examiner(item, options, target, assume)
    given = list(examples) if isinstance(examples, Iterable) and not isinstance(examples, str) else [examples]
    search = _Search(
        examiner, generators_for(examiner.item, given, list(ops), dialects_of(examiner.item.dialect or dialects), opset)
    )
    for round, number in enumerate(_seeds(seed), 1):
        search.explore(random.Random(number), firings * round // _ROUNDS)
    if search.failure is not None:
        decisions, outcome = search.shrink(*search.failure)
        graph = search.build(decisions).graph
        test = regression_test(graph, getattr(item, "__name__", examiner.item.name), dict(options or {}), target)
        raise AssertionError(f"{describe(outcome, graph)}\n\nA regression test:\n\n{test}") from (
            outcome.error and outcome.error.__cause__
        )
    if problem := search.why_nothing_was_shown():
        raise AssertionError(problem)
    summary = f"{examiner.item.name}: {search.tally}"
    if require_proved and (unproved := search.smallest_unproved()) is not None:
        raise AssertionError(describe(Outcome(PassReport(examiner.item.name, ""), summary), unproved))
    print(summary)
    return search.tally


def _seeds(seed: int | None) -> list[int]:
    if seed is not None:
        # Hypothesis's own draws also depend on the constants in whatever modules are loaded.
        return [random.Random(f"{seed} {round}").getrandbits(64) for round in range(_ROUNDS)]
    found: list[int] = []

    @hypothesis.settings(
        max_examples=_ROUNDS,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(st.integers(0, 2**64))
    def collect(number: int) -> None:
        found.append(number)

    collect()
    return [hash((number, *found)) for number in (found * _ROUNDS)[:_ROUNDS]]


class _Search:
    def __init__(self, examiner: Examiner, generators: Sequence[Generator]) -> None:
        self.failure: tuple[Decisions, Outcome] | None = None
        self.tally = Tally()
        self._examiner = examiner
        self._generators = generators
        self._fired: list[Choices] = []
        self._unproved: list[Choices] = []
        self._matched: list[Choices] = []
        self._built: list[Choices] = []
        self._seen: set[frozenset[tuple[str, int]]] = set()
        self._attempts = self._verified = 0
        self._unbuildable: Counter[str] = Counter()
        self._unverified: Counter[str] = Counter()

    def build(self, decisions: Decisions | Choices) -> Model:
        choices = decisions if isinstance(decisions, Choices) else Choices(fixed=decisions)
        return choices.pick("generator", self._generators)(choices)

    def explore(self, rng: random.Random, firings: int) -> None:
        """Go on until the pass has fired that often in all, or has had its share of attempts."""
        while not self.failure and len(self._fired) < firings and self._attempts < firings * _ATTEMPTS_PER_FIRING:
            choices = self._next(rng)
            self._attempts += 1
            try:
                model = self.build(choices)
            except Unbuildable as error:
                self._unbuildable[str(error)] += 1
                continue
            if (key := frozenset(choices.made.items())) in self._seen:
                continue
            self._seen.add(key)
            outcome = self._examiner.examine(functools.partial(self.build, choices.made), model)
            report = outcome.report
            if report.applied:
                self._fired.append(choices)
                self._count(choices, report)
            elif report.matched:
                self._matched.append(choices)
            else:
                self._built.append(choices)
            self._verified += report.verified
            self._unverified.update(report.reasons)
            if outcome.failure:
                self.failure = choices.made, outcome

    def smallest_unproved(self) -> Graph | None:
        """Among the graphs on which the pass has fired without a proof."""
        smallest = min((choices.made for choices in self._unproved), key=self._size, default=None)
        return None if smallest is None else self.build(smallest).graph

    def _count(self, choices: Choices, report: PassReport) -> None:
        if report.proved == report.applied:
            self.tally.proved += 1
        elif report.proved + report.proved_over_reals == report.applied:
            self.tally.proved_over_reals += 1
        else:
            self._unproved.append(choices)
            self.tally.sampled += report.verified == report.applied
            self.tally.unverified += report.verified < report.applied

    def _next(self, rng: random.Random) -> Choices:
        if self._attempts < 2 * len(self._generators):
            # First each example as it is, in each dialect.
            return Choices(fixed=dict(zip(("generator", "dialect"), divmod(self._attempts, 2), strict=True)))
        parents = self._fired or self._matched
        if not parents or rng.random() < 0.45:
            return Choices(sources.seeded(rng))
        parent = rng.choice(parents)
        fixed = dict(parent.made)
        keys = [key for key, count in parent.counts.items() if count > 1 and not key.endswith(".seed")]
        for key in rng.sample(keys, min(rng.choice((1, 2, 2, 3, 4, 6)), len(keys))):
            if rng.random() < 0.5:
                fixed[key] = (fixed[key] + rng.randrange(1, parent.counts[key])) % parent.counts[key]
            else:
                del fixed[key]
        return Choices(sources.seeded(rng), fixed)

    def shrink(self, decisions: Decisions, outcome: Outcome) -> tuple[Decisions, Outcome]:
        """Take each decision back to a simpler option, for as long as the pass still fails."""
        steps, improved = 0, True
        while improved and steps < _SHRINK_STEPS:
            improved = False
            for key in list(decisions):
                for simpler in range(min(decisions.get(key, 0), 3)):
                    steps += 1
                    choices = Choices(fixed={**decisions, key: simpler})
                    try:
                        model = self.build(choices)
                    except Unbuildable:
                        continue
                    again = self._examiner.examine(functools.partial(self.build, choices.made), model)
                    if again.failure and self._size(choices.made) <= self._size(decisions):
                        decisions, outcome, improved = choices.made, again, True
                        break
        return decisions, outcome

    def _size(self, decisions: Decisions) -> int:
        return sum(node.type not in ("Const", "Data") for node in self.build(decisions).graph.get_all_nodes())

    def why_nothing_was_shown(self) -> str | None:
        """Why the search has shown nothing, if it has not."""
        item, tried = self._examiner.item, [*self._matched, *self._built]
        if not self._fired and not tried:
            causes = "; ".join(cause for cause, _ in self._unbuildable.most_common(3) if cause)
            return f"every dialect was skipped: no graph for {item.name} could be built ({causes}); give it examples="
        if not self._fired:
            reasons: Counter[str] = Counter()
            for choices in tried[:40]:
                graph, settings = self.build(choices.made).graph, self._examiner.settings
                why = explain_pass(
                    graph,
                    item,
                    Context(graph, self._examiner.scheduled[0].stage, settings.options, target=settings.target),
                    settings,
                )
                reasons.update(miss.detail for miss in why.misses[:1])
            listed = "".join(f"\n  {reason}" for reason, _ in reasons.most_common(3))
            hint = "give it examples= on which it does, or for a graph pass, ops="
            return f"{item.name} never fired on {plural(len(tried), 'graph')}; {hint}{listed}"
        if item.preserves == "values" and not self._verified:
            return f"nothing could be verified: {'; '.join(reason for reason, _ in self._unverified.most_common(3))}"
        return None

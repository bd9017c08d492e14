"""How many wrong rules the checks refuse.

While `optimize` works on real models, each rule is stopped at its first few sites. Every mutation of the replacement
that it builds there is tried in turn, and undone. Only the check of the region is counted, not that of the whole model.

The checks were improved against those mutants. With `--seed` it draws fresh ones: on other models, at sites that the
seed chooses, and with errors of other sizes at other elements.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import random
import runpy
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import onnx

import gerewrite
from gerewrite import GerewriteError, Node, PassError, Value
from gerewrite.ir import events
from gerewrite.ir.internals import journal_of
from gerewrite.rewrite.matcher import Match
from gerewrite.rewrite.passes import Context
from gerewrite.rewrite.replacement import Replacer
from gerewrite.rewrite.rules import Declined, Rule
from gerewrite.verify import regions
from mutants import Mutation, Slip, mutations
from timing import HERE, table
from workloads import CORPUS, download, filled

SITES_PER_RULE = 2
# With a seed: the chance that a site is taken, and how many of its mutations are. A rule has one site in each model.
CHANCE_OF_A_SITE, DRAWN_PER_SITE = 0.5, 5
EXAMPLE = HERE.parent / "examples" / "fuse_transformer.py"
REFUSALS = ("refused by numbers", "refused by types")
OUTCOMES = (*REFUSALS, "proved equal", "proved in exact arithmetic", "unverified", "verified")


class Result(NamedTuple):
    model: str
    rule: str
    mutation: Mutation
    outcome: str


class NoMoreMutationsError(Declined):
    """The replacement has fewer mutations than were asked for."""


class Mutator:
    """Stands in for `Replacer.replace`."""

    def __init__(self, model: str, seed: int | None) -> None:
        self._rng = None if seed is None else random.Random(f"{seed} {model}")
        self.results: list[Result] = []
        self._model = model
        self._replace = Replacer.replace
        self._sites: dict[str, set[Hashable]] = {}
        self._planted: Mutation | None = None

    def replace(self, replacer: Replacer, rule: Rule, match: Match, *rest: Any) -> Any:
        sites = self._sites.setdefault(rule.name, set())
        site = tuple((node.type, str(node.outputs[0].shape)) for node in match.nodes)
        if self._rng is None:
            is_wanted = site not in sites and len(sites) < SITES_PER_RULE
        else:
            is_wanted = not sites and self._rng.random() < CHANCE_OF_A_SITE
        is_wanted &= rule.preserves == "values"
        if is_wanted and (results := list(self._try_all(replacer, rule, match, rest))):
            sites.add(site)
            self.results += results
        return self._replace(replacer, rule, match, *rest)

    def _try_all(self, replacer: Replacer, rule: Rule, match: Match, rest: tuple[Any, ...]) -> Iterator[Result]:
        journal = journal_of(match.roots[0].graph)
        seed = None if self._rng is None else self._rng.random()
        for number in itertools.count():
            mark, self._planted = len(journal.entries), None
            try:
                outcome = self._outcome(replacer, self._mutant(rule, number, seed), match, rest)
            finally:
                journal.rollback(mark)
            if self._planted is None:
                return
            if outcome is not None:
                yield Result(self._model, rule.name, self._planted, outcome)

    def _outcome(self, replacer: Replacer, mutant: Rule, match: Match, rest: tuple[Any, ...]) -> str | None:
        """None for a mutant that cannot even be built."""
        try:
            rewrite = self._replace(replacer, mutant, match, *rest)
        except Declined:
            return None
        except PassError as error:
            if error.__cause__ is not None:
                return None
            return "refused by types" if error.evidence is None else "refused by numbers"
        if rewrite is None:
            return None
        if rewrite.unverified:
            return "unverified"
        if rewrite.caveats.is_proved_over_reals:
            return "proved in exact arithmetic"
        return "proved equal" if rewrite.caveats.is_proved else "verified"

    def _mutant(self, rule: Rule, number: int, seed: float | None) -> Rule:
        def build(match: Match, context: Context) -> object:
            graph = match.roots[0].graph
            mark = len(journal_of(graph).entries)
            built = rule.build(match, context)
            if built is None:
                return None
            returned = built if isinstance(built, tuple) else (built,)
            results = [each if isinstance(each, Value) else gerewrite.op.Const(each) for each in returned]
            edits = journal_of(graph).entries[mark:]
            nodes = [edit.subject for edit in edits if isinstance(edit, events.SetPresent) and edit.new]
            # A rule may build what it then does not use.
            needed = regions.collect(results, nodes.__contains__)
            nodes = [node for node in nodes if node in needed.nodes or not set(needed.leaves).isdisjoint(node.outputs)]
            self._planted = next(itertools.islice(chosen(nodes, results, seed), number, None), None)
            if self._planted is None:
                raise NoMoreMutationsError
            replaced = self._planted.plant()
            for old, new in replaced.items():
                for port in [port for node in nodes for port in node.in_ports if port.value is old]:
                    graph.reconnect(port, new)
            return tuple(replaced.get(each, each) for each in results)

        mutant = copy.copy(rule)
        vars(mutant)["build"] = build
        return mutant


def chosen(nodes: Sequence[Node], results: Sequence[Value], seed: float | None) -> Iterable[Mutation]:
    """All the mutations of a replacement, or a few that the seed draws."""
    if seed is None:
        return mutations(nodes, results, Slip())
    rng = random.Random(seed)
    every = list(mutations(nodes, results, Slip.drawn(rng)))
    return rng.sample(every, min(len(every), DRAWN_PER_SITE))


def fresh_runs(folder: Path) -> Iterator[tuple[str, Path, dict[str, Any]]]:
    """Small exports of many families of models, for the standard's operators and for onnxruntime's in turn."""
    fill = runpy.run_path(str(CORPUS / "fill.py"))["filled"]
    ways: Iterable[dict[str, Any]] = itertools.cycle([{"opset": 23}, {"target": "onnxruntime"}])
    for packed, keywords in zip(sorted((CORPUS / "families").glob("*.onnx.xz")), ways, strict=False):
        path = folder / packed.stem
        onnx.save(fill(packed), path)
        yield path.stem, path, keywords


def runs(folder: Path) -> Iterator[tuple[str, Path, dict[str, Any]]]:
    """Each model, with the keywords of `optimize`."""
    yield "MiniLM", download("MiniLM"), {"opset": 23}
    yield "MiniLM for onnxruntime", download("MiniLM"), {"target": "onnxruntime"}
    example = {"passes": ["fuse_attention", "fuse_normalize", "fuse_erf_gelu"], "plugins": [EXAMPLE]}
    yield "MiniLM with the example", download("MiniLM"), example
    yield "Piper", download("Piper"), {}
    yield "Kokoro", download("Kokoro"), {}
    for name in ("two_layers_smollm2_ts", "two_layers_smollm2_dynamo", "two_layers_dinov2_ts", "resnet50_qdq"):
        if CORPUS.is_dir():
            yield name, filled(name, folder), {"opset": 23}
        else:
            print(f"{name} is left out, since {CORPUS} is missing", file=sys.stderr)


def score(name: str, path: Path, keywords: dict[str, Any], seed: int | None) -> list[Result]:
    mutator = Mutator(name, seed)
    with mock.patch.object(Replacer, "replace", lambda *args: mutator.replace(*args)), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            gerewrite.optimize(gerewrite.load(path), assume=["usual"], require_verified=False, **keywords)
        except GerewriteError as error:
            sys.exit(f"{name}: {error}")
    return mutator.results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="the models whose names contain this", default="")
    parser.add_argument("--seed", help="draw fresh mutants with this seed", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        every = runs(Path(folder)) if arguments.seed is None else fresh_runs(Path(folder))
        results = [result for run in every if arguments.only in run[0] for result in score(*run, arguments.seed)]
    counts = Counter((result.mutation.kind, result.outcome) for result in results)
    counts.update(("all", result.outcome) for result in results)
    kinds = [*sorted({result.mutation.kind for result in results}), "all"]
    head = ["Mutation", *map(str.capitalize, OUTCOMES)]
    table(head, ([kind, *(str(counts[kind, outcome]) for outcome in OUTCOMES)] for kind in kinds))
    print(f"\n{len({result.rule for result in results})} rules. Mutants that were not refused:")
    for model, rule, mutation, outcome in results:
        if outcome not in REFUSALS:
            print(f"{outcome}: {rule} on {model}: {mutation.description}")


if __name__ == "__main__":
    main()

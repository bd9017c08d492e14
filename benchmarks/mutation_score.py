"""How many wrong rules the checks refuse.

While `optimize` works on real models, each rule is stopped at its first few sites. Every mutation of the replacement
that it builds there is tried in turn, and undone. Only the check of the region is counted, not that of the whole model.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import gerewrite
from gerewrite import GerewriteError, PassError, Value
from gerewrite.ir import events
from gerewrite.rewrite.matcher import Match
from gerewrite.rewrite.passes import Context
from gerewrite.rewrite.replacement import Replacer
from gerewrite.rewrite.rules import Declined, Rule
from gerewrite.verify import regions
from mutants import Mutation, mutations
from timing import HERE, table
from workloads import CORPUS, download, filled

SITES_PER_RULE = 2
EXAMPLE = HERE.parent / "examples" / "fuse_transformer.py"
REFUSALS = ("refused by numbers", "refused by types")
OUTCOMES = (*REFUSALS, "proved equal", "unverified", "verified")


class Result(NamedTuple):
    model: str
    rule: str
    mutation: Mutation
    outcome: str


class NoMoreMutationsError(Declined):
    """The replacement has fewer mutations than were asked for."""


class Mutator:
    """Stands in for `Replacer.replace`."""

    def __init__(self, model: str) -> None:
        self.results: list[Result] = []
        self._model = model
        self._replace = Replacer.replace
        self._sites: dict[str, set[Hashable]] = {}
        self._planted: Mutation | None = None

    def replace(self, replacer: Replacer, rule: Rule, match: Match, *rest: Any) -> Any:
        sites = self._sites.setdefault(rule.name, set())
        site = tuple((node.type, str(node.outputs[0].shape)) for node in match.nodes)
        is_wanted = rule.preserves == "values" and site not in sites and len(sites) < SITES_PER_RULE
        if is_wanted and (results := list(self._try_all(replacer, rule, match, rest))):
            sites.add(site)
            self.results += results
        return self._replace(replacer, rule, match, *rest)

    def _try_all(self, replacer: Replacer, rule: Rule, match: Match, rest: tuple[Any, ...]) -> Iterator[Result]:
        journal = match.roots[0].graph.state.journal
        for number in itertools.count():
            mark, self._planted = len(journal.entries), None
            try:
                outcome = self._outcome(replacer, self._mutant(rule, number), match, rest)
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
        return "proved equal" if rewrite.caveats.is_proved else "verified"

    def _mutant(self, rule: Rule, number: int) -> Rule:
        def build(match: Match, context: Context) -> object:
            graph = match.roots[0].graph
            mark = len(graph.state.journal.entries)
            built = rule.build(match, context)
            if built is None:
                return None
            returned = built if isinstance(built, tuple) else (built,)
            results = [each if isinstance(each, Value) else gerewrite.op.Const(each) for each in returned]
            edits = graph.state.journal.entries[mark:]
            nodes = [edit.subject for edit in edits if isinstance(edit, events.SetPresent) and edit.new]
            # A rule may build what it then does not use.
            needed = regions.collect(results, nodes.__contains__)
            nodes = [node for node in nodes if node in needed.nodes or not set(needed.leaves).isdisjoint(node.outputs)]
            self._planted = next(itertools.islice(mutations(nodes, results), number, None), None)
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


def score(name: str, path: Path, keywords: dict[str, Any]) -> list[Result]:
    mutator = Mutator(name)
    with mock.patch.object(Replacer, "replace", lambda *args: mutator.replace(*args)), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            gerewrite.optimize(gerewrite.load(path), **keywords)
        except GerewriteError as error:
            sys.exit(f"{name}: {error}")
    return mutator.results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", help="the models whose names contain this", default="")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        results = [result for run in runs(Path(folder)) if only in run[0] for result in score(*run)]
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

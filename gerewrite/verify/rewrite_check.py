"""Checks that new values equal the old ones that they stand for."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from gerewrite.ir import order, type_state
from gerewrite.ir.desc import Facts, is_float
from gerewrite.ir.dims import unknown_dim
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.verify import refutation, regions
from gerewrite.verify.lowering import UnverifiableError, can_run, lower
from gerewrite.verify.mapped import Feed, feed_of
from gerewrite.verify.regions import Region
from gerewrite.verify.sizes import atoms_of
from gerewrite.verify.trial import Trial
from gerewrite.verify.verdict import EQUAL, Fault, Verdict

_WIDENINGS = (1, 1, 2, 4, 8)
_MAX_WIDENED, _MAX_CACHED = 400, 128
_GUESSED_RANKS = (2, 3, 4, 1, 0)


@dataclasses.dataclass
class _Known:
    """What earlier sites of one structure have shown."""

    trial: Trial
    sites: int = 0
    for_any_weights: Verdict | None = None
    last: tuple[list[Any], Verdict] | None = None


class Checker:
    """Sites of the same structure share their loaded models, and where they can, their verdict."""

    def __init__(self, seed: int = 0, *, reference: bool = False) -> None:
        """With `reference`, ONNX's own evaluator decides even where onnxruntime is installed."""
        self._reference = reference
        self._seed = seed
        self._known: dict[Hashable, _Known | Verdict] = {}

    def compare(
        self, pairs: Sequence[tuple[Value, Value]], inside: Callable[[Node], bool], tolerance: float = 0.0
    ) -> Verdict:
        """Run the nodes `inside` that compute the old and the new value of each pair.

        The leaves take any value of their types. Before a difference counts, the region is widened
        to the producers that may rule out the inputs that showed it: an Abs after a Relu may go.
        Whatever inference had wrong on such an input is withdrawn.
        """
        if all(regions.are_twins(old, new, inside) for old, new in pairs):
            return EQUAL
        olds, news = [old for old, _ in pairs], [new for _, new in pairs]
        widened: set[Node] = set()

        def sides() -> tuple[Region, Region]:
            within = (lambda node: node in widened or inside(node)) if widened else inside
            return regions.collect(olds, within), regions.collect(news, within)

        old, new = guilty = sides()
        verdict = best = self._compare(old, new, tolerance)
        # Where each side has leaves of its own, a failure may only show that those were drawn apart.
        are_apart = set(old.leaves) - set(new.leaves) and set(new.leaves) - set(old.leaves)
        may_be_an_artefact = best.fault is Fault.FAILS and are_apart
        for depth in _WIDENINGS:
            if best.is_equal and not best.fails_at_zero:
                break
            count = len(widened)
            for _ in range(depth):
                widened.update(_worth_including(old, new, is_stuck=verdict.unverified is not None))
                old, new = sides()
            if len(widened) == count or len(widened) > _MAX_WIDENED:
                break
            verdict = self._compare(old, new, tolerance)
            if (
                verdict.is_equal
                or (verdict.different and not best.different)
                or (may_be_an_artefact and verdict.never_runs)
            ):
                best, guilty = verdict, (old, new)
        if best.different and best.inputs:
            _withdraw_refuted(guilty[0], best)
        return best

    def _compare(self, old: Region, new: Region, tolerance: float) -> Verdict:
        if old.outputs == new.outputs:
            return EQUAL
        leaves = list(dict.fromkeys([*old.leaves, *new.leaves]))
        dialect = new.outputs[0].graph.state.dialect
        key = (
            dialect.name,
            dialect.opset,
            id(dialect) if old.nodes and old.nodes[-1].domain else 0,
            tolerance,
            regions.structure((old, new), leaves),
        )
        known = self._known.get(key)
        if known is None:
            known = self._prepare(old, new, leaves, tolerance)
            if len(self._known) >= _MAX_CACHED:
                del self._known[next(iter(self._known))]
            self._known[key] = known
        if isinstance(known, Verdict):
            return known
        verdict = known.for_any_weights or self._run(known, old, leaves, tolerance)
        fails_at_zero = verdict.fails_at_zero
        if fails_at_zero:
            # The trial has the symbols of the first site.
            own = dict(zip(known.trial.plan.chooser.atoms, atoms_of([leaf.facts() for leaf in leaves]), strict=False))
            fails_at_zero = {own.get(size, size): cause for size, cause in fails_at_zero.items()}
        return dataclasses.replace(
            verdict, leaves=leaves, compares_sizes=_compares_sizes(old, new), fails_at_zero=fails_at_zero
        )

    def _prepare(self, old: Region, new: Region, leaves: list[Value], tolerance: float) -> _Known | Verdict:
        for node in (*old.nodes, *new.nodes):
            for inner in (node, *(each for subgraph in node.subgraphs for each in subgraph.get_all_nodes())):
                if inner.graph.state.dialect.is_stateful(inner) and Trait.RANDOM in inner.traits:
                    return Verdict(unverified=f"{inner.type} is random")
        numbers, failure = {leaf: number for number, leaf in enumerate(leaves)}, None
        for facts, is_guess in _types(leaves):
            try:
                trial = Trial(old, new, numbers, facts, reference=self._reference)
                if is_guess:
                    trial.probe(_constants(leaves))
                return _Known(trial)
            except UnverifiableError as error:
                failure = failure or error
        return Verdict(unverified=str(failure))

    def _run(self, known: _Known, old: Region, leaves: list[Value], tolerance: float) -> Verdict:
        weights = [leaf for leaf in leaves if regions.is_weight(leaf)]
        tensors = [leaf.tensor() for leaf in weights]
        if known.last is not None and known.last[0] == tensors:
            return known.last[1]
        known.sites += 1
        if known.sites == 2 and all(leaf in old.leaves and is_float(leaf.dtype) for leaf in weights):
            scalars = _constants([None if leaf in weights else leaf for leaf in leaves])
            if (verdict := known.trial.run(scalars, tolerance, seed=self._seed)).is_equal:
                known.for_any_weights = verdict
                return verdict
        known.last = tensors, known.trial.run(_constants(leaves), tolerance, seed=self._seed)
        return known.last[1]


def _constants(leaves: Sequence[Value | None]) -> dict[int, Feed]:
    """The known values among the leaves. A weight that a dump lacks is sampled."""
    feeds = {number: feed_of(leaf.tensor()) for number, leaf in enumerate(leaves) if leaf}
    return {number: feed for number, feed in feeds.items() if feed is not None}


def _compares_sizes(old: Region, new: Region) -> bool:
    """Whether one side may take a size from another tensor than the other side does."""
    before, after = ({leaf for leaf in side.leaves if not leaf.is_const} for side in (old, new))
    reads_a_shape = any(node.type in ("Shape", "Size") for node in (*old.nodes, *new.nodes))
    return before != after or reads_a_shape or any(leaf.facts().data for leaf in before)


def _withdraw_refuted(old: Region, verdict: Verdict) -> None:
    """The rewrite may have acted on a wrong inference. No other pass may then go on believing it."""
    numbers = {leaf: number for number, leaf in enumerate(verdict.leaves)}
    facts = [
        leaf.facts()._replace(dtype=verdict.inputs[number].dtype, shape=verdict.inputs[number].shape)
        for leaf, number in numbers.items()
    ]
    with contextlib.suppress(UnverifiableError):
        type_state.withdraw(refutation.refuted(lower(old, numbers, facts), verdict.inputs))


def _types(leaves: Sequence[Value]) -> Iterator[tuple[list[Facts], bool]]:
    """The leaves' facts; or where a dtype or a rank is unknown, guesses to try in turn."""
    facts = [leaf.facts() for leaf in leaves]
    if all(each.dtype is not None and each.shape is not None for each in facts):
        yield facts, False
        return
    dtypes = [each.dtype for each in facts if each.dtype is not None]
    for dtype in dict.fromkeys([*filter(is_float, dtypes), np.dtype(np.float32), *dtypes]):
        for rank in _GUESSED_RANKS if any(each.shape is None for each in facts) else (0,):
            shape = tuple(unknown_dim() for _ in range(rank))
            yield (
                [
                    Facts(dtype if f.dtype is None else f.dtype, shape if f.shape is None else f.shape, f.data)
                    for f in facts
                ],
                True,
            )


def _worth_including(old: Region, new: Region, *, is_stuck: bool) -> list[Node]:
    """The producers of the leaves that may know something that the leaves' types do not say."""
    before, after = set(old.leaves), set(new.leaves)
    present = before | after | {value for node in (*old.nodes, *new.nodes) for value in node.outputs}
    chosen = []
    for leaf in dict.fromkeys((*old.leaves, *new.leaves)):
        node = leaf.producer
        if node is None or not can_run(node):
            continue
        variables = [value for value in order.reads(node) if not value.is_const]
        lifted = node.graph.state.dialect.lift(node)
        name = lifted[0].name if lifted else node.type
        adds_no_vector = name in ("Add", "Sub", "Sum") and not any(map(regions.is_weight, order.reads(node)))
        # Widening through an operator that confines nothing would only hide a difference: after a MatMul and
        # a bias, no input is small enough to show a wrong epsilon.
        if (
            not is_float(leaf.dtype)
            or leaf.shape is None
            or all(value in present for value in variables)
            or (leaf in before) != (leaf in after)
            or (not is_stuck and (Trait.CONFINES in node.traits or adds_no_vector))
        ):
            chosen.append(node)
    return chosen

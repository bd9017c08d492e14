"""Checks that new values equal the old ones that they stand for."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np

from gerewrite.analysis.input_bounds import bounded_facts
from gerewrite.dialects.namespace import has_trait
from gerewrite.errors import RuntimeUnavailableError
from gerewrite.ir import order, type_state
from gerewrite.ir.desc import Facts, is_float
from gerewrite.ir.dims import unknown_dim
from gerewrite.ir.internals import attrs_of, dialect_of, facts_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.verify import refutation, regions
from gerewrite.verify.exporting import UnverifiableError, can_run, export
from gerewrite.verify.inputs.sizes import atoms_of
from gerewrite.verify.regions import Region
from gerewrite.verify.rewrites import context
from gerewrite.verify.rewrites.comparison import Comparison, Criteria, Means, RegionPair
from gerewrite.verify.rewrites.counterexample import with_named_input
from gerewrite.verify.rewrites.signed_zeros import sign_of_zero_matters
from gerewrite.verify.trial import Trial
from gerewrite.verify.verdict import PROVED, Fault, Verdict

_WIDENINGS = (1, 1, 2, 4, 8)
_MAX_CACHED = 128
# Unless a bound calls for more, random sizes are no larger than this.
_USUAL_SIZE = 7
_GUESSED_RANKS = (2, 3, 4, 5, 1, 0)
_MAX_GUESSED_RANK = 8
# Among inputs of unknown rank, so many are each tried with fewer axes than the others, and with more.
_MAX_RANKED_APART = 3


class Checker:
    """Checks the rewrites of one run."""

    def __init__(self, seed: int = 0, *, reference: bool = False, finite: bool = False) -> None:
        """With `reference`, ONNX's own evaluator decides even where onnxruntime is installed."""
        self._means = Means(seed, reference, finite)
        self._known: dict[Hashable, list[Comparison] | Verdict] = {}

    def compare(
        self, pairs: Sequence[tuple[Value, Value]], inside: Callable[[Node], bool], tolerance: float = 0.0
    ) -> Verdict:
        """Compare the nodes `inside` that compute the old and the new value of each pair.

        The inputs take any value of their types. Before a difference counts, the region is widened
        to the producers that may rule out the inputs that showed it: an Abs after a Relu may go.
        It takes a proof to overrule the difference, unless the wider region's samples are as telling.
        Whatever inference had wrong on such an input is marked unknown. If the check itself fails, it is unverified.
        """
        try:
            return self._verdict(pairs, _without_shared_noise(pairs, inside), tolerance)
        except RuntimeUnavailableError:
            raise
        except Exception as error:
            return Verdict(unverified=f"its check failed with {type(error).__name__}: {error}")

    @contextlib.contextmanager
    def deferring(self, rewrites_so_far: Callable[[], int]) -> Iterator[None]:
        """In the block, a site that is like many before it passes at once, and is run on its weights with others.

        Raises `DeferredFailure` at the end if one of those has failed. From then on, each site is run in its turn.
        """
        try:
            with self._means.backlog.open(rewrites_so_far):
                yield
        except BaseException:
            # A comparison keeps the verdict of its last site, which may have been given on credit.
            if self._means.backlog.failed:
                self._known.clear()
            raise

    def _verdict(
        self, pairs: Sequence[tuple[Value, Value]], inside: Callable[[Node], bool], tolerance: float
    ) -> Verdict:
        if all(regions.are_twins(old, new, inside) for old, new in pairs):
            return PROVED
        values = [value for pair in pairs for value in pair]
        makes_scores = context.may_be_a_mask(values)
        criteria = Criteria(tolerance, finite=self._means.finite and not makes_scores, makes_scores=makes_scores)
        verdict = self._in_context(pairs, inside, criteria)
        if verdict.is_equal and verdict.may_flip_zeros and any(map(sign_of_zero_matters, values)):
            return self._in_context(pairs, inside, criteria._replace(signed_zeros=True))
        return verdict

    def _in_context(
        self, pairs: Sequence[tuple[Value, Value]], inside: Callable[[Node], bool], criteria: Criteria
    ) -> Verdict:
        narrow = guilty = _site(pairs, inside, set())
        best = self._compare(narrow, criteria)
        if best.is_equal:
            return best
        # Where each side has inputs of its own, a failure may only show that those got unrelated random values.
        before, after = set(narrow.old.leaves), set(narrow.new.leaves)
        may_be_an_artefact = best.fault is Fault.FAILS and before - after and after - before
        first = (narrow, best) if best.different else None
        for site, verdict in self._widened(narrow, best, inside, criteria):
            if verdict.is_equal and first and not (verdict.is_proved or verdict.holds_for_numbers):
                if not _may_stand_for(site, *first):
                    continue
                # This region's samples may only be blunter, as where a random input is multiplied by the least float.
                nodes = context.sources_without_weights(narrow.leaves) | {*site.old.nodes, *site.new.nodes}
                widest = _site(pairs, inside, nodes)
                if widest.leaves != site.leaves and (second := self._compare(widest, criteria)).different:
                    best, guilty = second, widest
                    break
            if verdict.is_equal:
                return verdict
            if verdict.different:
                first = first or (site, verdict)
            is_more_telling = verdict.different and (not best.different or _is_aimed(verdict))
            if is_more_telling or (may_be_an_artefact and verdict.never_runs):
                best, guilty = verdict, site
        if best.different and best.inputs:
            _mark_refuted_unknown(guilty.old, best)
        return best

    def _widened(
        self, narrow: RegionPair, verdict: Verdict, inside: Callable[[Node], bool], criteria: Criteria
    ) -> Iterator[tuple[RegionPair, Verdict]]:
        """Ever wider regions around a site, each with its verdict."""
        pairs = list(zip(narrow.old.outputs, narrow.new.outputs, strict=True))
        site, widened = narrow, set[Node]()
        last_tied = narrow
        for depth in _WIDENINGS:
            count = len(widened)
            for _ in range(depth):
                widened.update(_worth_including(site.old, site.new, is_stuck=verdict.unverified is not None))
                site = _site(pairs, inside, widened)
            if len(widened) == count or len(widened) > context.MAX_NODES:
                break
            # What lies further back, such as a norm, may blunt the samples.
            tied = _only_tied(pairs, inside, narrow, site)
            if tied.leaves not in (last_tied.leaves, site.leaves):
                last_tied = tied
                yield tied, self._compare(tied, criteria)
            verdict = self._compare(site, criteria)
            yield site, verdict
        sources = context.sources_without_weights(narrow.leaves)
        if sources and sources != widened:
            # What has made the sides agree must stay inside, or the difference that it ruled out would be back.
            site = _site(pairs, inside, sources | widened if verdict.is_equal else sources)
            yield site, self._compare(site, criteria)

    def _compare(self, site: RegionPair, criteria: Criteria) -> Verdict:
        old, new, leaves = site
        if old.outputs == new.outputs:
            return PROVED
        dialect = dialect_of(new.outputs[0].graph)
        key = (
            dialect.name,
            dialect.opset,
            id(dialect) if old.nodes and old.nodes[-1].domain else 0,
            criteria,
            regions.structure((old, new), leaves),
        )
        known = self._known.get(key)
        if known is None:
            known = self._prepare(site, criteria)
            if len(self._known) >= _MAX_CACHED:
                del self._known[next(iter(self._known))]
            self._known[key] = known
        if isinstance(known, Verdict):
            return known
        comparison, verdict = _worst(known, site)
        verdict = verdict.but(leaves=leaves)
        if not verdict.different:
            return verdict
        # The comparison has the symbols of the first site of its structure.
        own = dict(zip(atoms_of(comparison.facts), atoms_of([facts_of(leaf) for leaf in leaves]), strict=False))
        sizes = {own.get(name, name): size for name, size in verdict.sizes.items()}
        return with_named_input(verdict.but(sizes=sizes))

    def _prepare(self, site: RegionPair, criteria: Criteria) -> list[Comparison] | Verdict:
        """A comparison for each guess at the inputs' types on which the original runs."""
        for node in (*site.old.nodes, *site.new.nodes):
            if (random := _random_part(node)) is not None:
                return Verdict(unverified=f"{random.type} is random")
        failure = None
        for guesses, is_guess in _types(site.leaves, _rank_beyond_axes(site)):
            comparisons = []
            for facts in guesses:
                try:
                    comparisons.append(Comparison(site, facts, criteria, self._means, is_guess=is_guess))
                except UnverifiableError as error:
                    if is_guess and _original_runs(site, facts, self._means):
                        return Verdict(unverified=f"on {', '.join(map(str, facts))}, {error}")
                    failure = failure or error
            if comparisons:
                return comparisons
        return Verdict(unverified=str(failure))


def _worst(comparisons: Sequence[Comparison], site: RegionPair) -> tuple[Comparison, Verdict]:
    """The first difference; or else the first doubt. What holds at one guessed type is not proved."""
    results = []
    for comparison in comparisons:
        verdict = comparison.verdict(site)
        if verdict.different or not comparison.is_guess:
            return comparison, verdict
        results.append((comparison, verdict.but(is_proved=False, is_proved_over_reals=False)))
    return max(results, key=lambda each: (each[1].unverified is not None, each[1].may_flip_zeros))


def _original_runs(site: RegionPair, facts: Sequence[Facts], means: Means) -> bool:
    try:
        Trial(site.old, site.old, site.numbers, facts, reference=means.reference).probe(site.constants())
    except UnverifiableError:
        return False
    return True


def _may_stand_for(wider: RegionPair, site: RegionPair, difference: Verdict) -> bool:
    """Whether samples of a wider region are no blunter than those that showed a difference in this one.

    If they are blunter, it takes a proof to rule the difference out.
    """
    # Samples would miss a rare value whether it can occur or not.
    if _is_rare(difference):
        return False
    own = {*site.old.nodes, *site.new.nodes}
    nodes = list(dict.fromkeys([*wider.old.nodes, *wider.new.nodes]))
    added = {node for node in nodes if node not in own and not context.hands_on_samples(node)}
    if not difference.is_provable:
        # Masks and positions get samples of their own.
        added -= context.computed_without_floats(nodes, wider.leaves)
    return added <= _tying(site.leaves, nodes)


def _only_tied(
    pairs: Sequence[tuple[Value, Value]], inside: Callable[[Node], bool], site: RegionPair, wider: RegionPair
) -> RegionPair:
    """The site, with those nodes of a wider one that tie its inputs together."""
    tying = _tying(site.leaves, list(dict.fromkeys([*wider.old.nodes, *wider.new.nodes])))
    return _site(pairs, inside, {*site.old.nodes, *site.new.nodes, *tying})


def _tying(leaves: Sequence[Value], nodes: Sequence[Node]) -> set[Node]:
    """Among `nodes`, those that compute inputs from one another or from a common source, and so tie them together.

    A sample that gives such inputs unrelated values is no counterexample.
    """
    within = set(nodes).__contains__
    behind = {leaf: regions.collect([leaf], within) for leaf in leaves if not leaf.is_const}
    readers = Counter(source for region in behind.values() for source in region.leaves if not source.is_const)
    tied = [region for region in behind.values() if any(readers[source] > 1 for source in region.leaves)]
    counts = Counter(node for region in tied for node in region.nodes)
    # What lies behind them all only computes their source.
    return {node for node, count in counts.items() if count < len(tied)}


def _site(pairs: Sequence[tuple[Value, Value]], inside: Callable[[Node], bool], widened: set[Node]) -> RegionPair:
    within = (lambda node: node in widened or inside(node)) if widened else inside
    old = regions.collect([old for old, _ in pairs], within)
    new = regions.collect([new for _, new in pairs], within)
    return RegionPair(old, new, list(dict.fromkeys([*old.leaves, *new.leaves])))


def _random_part(node: Node) -> Node | None:
    """The node, or one in its subgraphs, if it draws random numbers."""
    parts = (node, *(each for subgraph in node.subgraphs for each in subgraph.get_all_nodes()))
    return next((part for part in parts if Trait.RANDOM in part.traits and part.is_stateful), None)


def _without_shared_noise(
    pairs: Sequence[tuple[Value, Value]], inside: Callable[[Node], bool]
) -> Callable[[Node], bool]:
    """A random node that both sides read gives them the same numbers, whichever they are. So its result is an input."""
    old, new, _ = _site(pairs, inside, set())
    shared = {node for node in set(old.nodes).intersection(new.nodes) if _random_part(node) is not None}
    return (lambda node: node not in shared and inside(node)) if shared else inside


def _is_rare(verdict: Verdict) -> bool:
    """Whether a difference has shown only at particular values of some elements."""
    return verdict.draw is not None and bool(verdict.draw.numbers or verdict.draw.pinned)


def _is_aimed(verdict: Verdict) -> bool:
    """Whether a difference needed a particular input. In a wider region that is nearer to one of the model's own."""
    return _is_rare(verdict) or any(size > _USUAL_SIZE for size in verdict.sizes.values())


def _mark_refuted_unknown(old: Region, verdict: Verdict) -> None:
    """The rewrite may have acted on a wrong inference. No other pass may then rely on it."""
    numbers = {leaf: number for number, leaf in enumerate(verdict.leaves)}
    facts = [
        facts_of(leaf)._replace(dtype=verdict.inputs[number].dtype, shape=verdict.inputs[number].shape)
        for leaf, number in numbers.items()
    ]
    with contextlib.suppress(UnverifiableError):
        type_state.mark_unknown(refutation.refuted(export(old, numbers, facts), verdict.inputs))


def _rank_beyond_axes(site: RegionPair) -> int:
    """A rank with an axis to spare after the last one that either side names."""
    attrs = [attrs_of(node) for node in (*site.old.nodes, *site.new.nodes)]
    axes = [axis for each in attrs for name in ("axis", "start", "end") if isinstance(axis := each.get(name), int)]
    return max((abs(axis) + 1 for axis in axes if abs(axis) < _MAX_GUESSED_RANK), default=0)


def _types(leaves: Sequence[Value], high_rank: int) -> Iterator[tuple[list[list[Facts]], bool]]:
    """The inputs' facts; or where they are not all known, for each guess at the dtype, the guesses at the ranks."""
    facts = [bounded_facts(leaf) for leaf in leaves]
    if all(each.dtype is not None and each.shape is not None for each in facts):
        yield [facts], False
        return
    dtypes = [each.dtype for each in facts if each.dtype is not None]
    unranked = [number for number, each in enumerate(facts) if each.shape is None]
    for dtype in dict.fromkeys([*filter(is_float, dtypes), np.dtype(np.float32), *dtypes]):
        typed = [each._replace(dtype=dtype) if each.dtype is None else each for each in facts]
        guesses = [_with_ranks(typed, ranks) for ranks in _ranks(unranked, high_rank)]
        if len(unranked) > 1:
            # With sizes of its own, each input may be the one that is broadcast.
            apart = {number: (unknown_dim(), unknown_dim()) for number in unranked}
            guesses.append([each._replace(shape=apart.get(k, each.shape)) for k, each in enumerate(typed)])
        yield guesses, True


def _ranks(unranked: Sequence[int], high_rank: int) -> Iterator[dict[int, int]]:
    """The ranks to try, by input number."""
    ranks = dict.fromkeys([*_GUESSED_RANKS, high_rank])
    yield from (dict.fromkeys(unranked, rank) for rank in (ranks if unranked else [0]))
    for number in unranked[:_MAX_RANKED_APART] if len(unranked) > 1 else ():
        yield from ({**dict.fromkeys(unranked, 2), number: rank} for rank in (1, 3))


def _with_ranks(facts: Sequence[Facts], ranks: Mapping[int, int]) -> list[Facts]:
    """Inputs of one rank get one shape, and the others its last axes."""
    dims = tuple(unknown_dim() for _ in range(max(ranks.values(), default=0)))
    shapes = {number: dims[len(dims) - rank :] for number, rank in ranks.items()}
    return [each._replace(shape=shapes.get(number, each.shape)) for number, each in enumerate(facts)]


def _worth_including(old: Region, new: Region, *, is_stuck: bool) -> list[Node]:
    """The producers of the region's inputs that may know something that the types of those do not say."""
    before, after = set(old.leaves), set(new.leaves)
    present = before | after | {value for node in (*old.nodes, *new.nodes) for value in node.outputs}
    chosen = []
    for leaf in dict.fromkeys((*old.leaves, *new.leaves)):
        node = leaf.producer
        if node is None or not can_run(node):
            continue
        variables = [value for value in order.reads(node) if not value.is_const]
        adds_no_vector = has_trait(node, Trait.ADDS) and not any(map(regions.is_weight, order.reads(node)))
        # Widening through an operator that bounds nothing would only hide a difference: after a MatMul and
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

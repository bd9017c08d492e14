"""Two whole models, loaded side by side. Inference has no say in what their runs show."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from gerewrite.dialects.onnx.tensors import write_type
from gerewrite.ir.desc import Array, Facts, stated_facts
from gerewrite.ir.dims import Dim, Symbol
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import desc_of, facts_of, live_producer
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.verify import regions
from gerewrite.verify.exporting import Exported, UnverifiableError, draft, finish
from gerewrite.verify.inputs.plans import Coverage
from gerewrite.verify.inputs.sampler import Kind
from gerewrite.verify.models import noise
from gerewrite.verify.models.default_session import DefaultSessions
from gerewrite.verify.models.leaves import Leaves, Types, sizes_for, with_sizes
from gerewrite.verify.models.relations import Part, Relation, RelationSide
from gerewrite.verify.models.stand_ins import StandIns, paired
from gerewrite.verify.regions import Region
from gerewrite.verify.sides import Side
from gerewrite.verify.trial import Trial
from gerewrite.verify.verdict import Verdict

# Values to compare, each pair under the words by which messages name it. The first of a pair is the subject's.
Pairs = Mapping[str, tuple[Value, Value]]


@dataclass(frozen=True)
class Models:
    """What is compared. Inputs are made for `subject`, and `other` gets the same.

    If `other` is a relation, each of the `outputs` has the subject's value twice.
    """

    subject: Graph
    other: Graph | Relation
    outputs: Pairs
    is_subject_original: bool

    def nodes(self) -> tuple[list[Node], list[Node]]:
        """On each side, the nodes that the outputs need, in running order."""
        others = self.other.graphs if isinstance(self.other, Relation) else [self.other]
        ours, *theirs = (regions.collect(graph.outputs, lambda node: True).nodes for graph in (self.subject, *others))
        return ours, [node for nodes in theirs for node in nodes]

    @property
    def copies(self) -> Mapping[Node, Node]:
        """The nodes that are known to be the same on both sides."""
        return self.other.copies if isinstance(self.other, Relation) else {}

    @property
    def splits_inputs(self) -> bool:
        """Whether the other side runs on parts of the inputs."""
        return isinstance(self.other, Relation) and self.other.splits_inputs


class ModelPair:
    """Raises `UnverifiableError` if they cannot be loaded. `inner` values only say where a difference starts."""

    def __init__(
        self, models: Models, stand_ins: StandIns, types: Types, inner: Pairs, *, thorough: bool, finite: bool
    ) -> None:
        self._models = models
        self._coverage = None if thorough else Coverage.SIZES
        self._stand_ins = stand_ins
        self._default_sessions = DefaultSessions()
        self._types = {**types, **self._stand_in_types(types)}
        ours, theirs = models.nodes()
        self._seeds = _seeds(ours, theirs, models.copies)
        compared = {
            label: pair
            for label, pair in {**models.outputs, **stand_ins.operands}.items()
            if stand_ins.unreachable.isdisjoint(value.producer for value in pair)
        }
        if not compared or (stand_ins.obstacles and isinstance(models.other, Relation)):
            raise UnverifiableError(f"the meaning of {stand_ins.obstacles[0].type} is not known")
        self._labels = [*compared, *inner]
        self._inner = inner
        pairs = [*compared.values(), *inner.values()]
        self.leaves = Leaves(self._types, stand_ins.names)
        region = self._region(value for value, _ in pairs)
        subject = self._side(region, self.leaves)
        self._lacks_weights = bool(self.leaves.missing_weights(region))
        self._share = _count(region.nodes) / _count(ours) if ours else 1.0
        if isinstance(models.other, Relation):
            other: Side = self._relation_side(models.other, subject)
        else:
            other_region = self._region(value for _, value in pairs)
            other = self._side(other_region, self.leaves)
            if missing := self.leaves.missing_weights(region) ^ self.leaves.missing_weights(other_region):
                raise UnverifiableError(f"the value of {min(missing)!r} is not in the file")
        self.original, new = (subject, other) if models.is_subject_original else (other, subject)
        numbers, facts = self.leaves.numbers, self.leaves.facts
        self._trial = Trial(
            self.original, new, numbers, facts, decisive=len(compared), is_whole=not thorough, finite=finite
        )

    def on_random(self, given: Mapping[str, Array], tolerance: float, seed: int) -> Verdict:
        """Compare on random values of the inputs that are not given."""
        # No check of single nodes stands behind that of a batch, so it gets every kind of input.
        coverage = Coverage.ALL if self._models.splits_inputs else self._coverage
        return self._named(self._trial.run(self.leaves.with_arrays(given), tolerance, seed=seed, coverage=coverage))

    def on(self, inputs: Mapping[str, Array], kind: Kind, tolerance: float) -> Verdict:
        """Compare on these inputs."""
        return self._named(self._trial.run_on(self.leaves.with_arrays(inputs), kind, tolerance))

    def in_default_session(self, tolerance: float) -> Verdict | None:
        """A difference that shows only as the models are deployed, on the first input of the latest comparison."""
        verdict = self._default_sessions.difference(self._trial, tolerance)
        return verdict and self._named(verdict)

    def _named(self, verdict: Verdict) -> Verdict:
        """A verdict of the trial, with the models' own names in it."""
        left_out = list(dict.fromkeys(node.type for node in self._stand_ins.nodes))
        verdict = verdict.but(share=self._share, left_out=left_out, lacks_weights=self._lacks_weights)
        if not verdict.different:
            return verdict
        verdict = verdict.but(named_inputs=self.leaves.named(verdict.inputs))
        if not verdict.gaps:
            return verdict
        gaps = {self._labels[gap.output]: gap for gap in verdict.gaps}
        tensor = next(iter(gaps))
        text = f"output {tensor!r}: {gaps[tensor]}" if tensor in self._models.outputs else f"{tensor}: {gaps[tensor]}"
        if first := next((label for label in self._inner if label in gaps), None):
            tensor = self._inner[first][0].name
            text += f"\nthe first tensor that differs is {tensor!r}: {gaps[first]}"
        return verdict.but(different=text, tensor=tensor)

    def _stand_in_types(self, types: Types) -> dict[str, Facts]:
        """Their sizes follow those at which the inputs are tried."""
        sizes: dict[Symbol, Dim] = {}
        for value in self._models.subject.inputs:
            sizes |= sizes_for(facts_of(value).shape, types[value.name].shape)
        return {name: with_sizes(facts, sizes) for name, facts in self._stand_ins.types.items()}

    def _region(self, outputs: Iterable[Value]) -> Region:
        return regions.collect(list(outputs), lambda node: node not in self._stand_ins.nodes)

    def _side(self, region: Region, leaves: Leaves) -> Side:
        leaves.add(region)
        drafted = draft(region, leaves.numbers, leaves.facts)
        for node, seed in self._seeds.items():
            if (copy := drafted.copies.get(node.outputs[0])) is not None:
                noise.replace_by_table(live_producer(copy), None if self._models.splits_inputs else seed)
        exported = finish(drafted)
        _state_dtypes(exported)
        exported.demands[:0] = leaves.claims(region)
        side = Side(exported)
        self._default_sessions.add(side, leaves)
        return side

    def _relation_side(self, relation: Relation, subject: Side) -> Side:
        operands = [value for _, value in self._stand_ins.operands.values()]
        own_graph = self._models.subject
        # The other graphs may read an input that this one ignores.
        self.leaves.add(Region([], [value for value in own_graph.inputs if value.dtype is not None], []))
        parts = {own_graph: Part(subject, self.leaves, [])}
        for graph in relation.graphs:
            own = [value for value in operands if value.graph is graph]
            types = {**self._types, **{value.name: facts_of(value) for value in graph.inputs}}
            leaves = Leaves(types, self._stand_ins.names)
            parts[graph] = Part(self._side(self._region([*graph.outputs, *own]), leaves), leaves, own)
        return RelationSide(relation, parts, own_graph, operands)


def _state_dtypes(exported: Exported) -> None:
    """Inference cannot check the dtype that a file states behind another domain's operator. A runtime will."""
    for value, name in exported.names.items():
        dtype = stated_facts(desc_of(value)).dtype
        if exported.is_native and dtype is not None and value.producer and value.producer.domain:
            write_type(exported.model.graph.value_info.add(name=name).type, dtype, None)


def _seeds(ours: Sequence[Node], theirs: Sequence[Node], copies: Mapping[Node, Node]) -> dict[Node, int]:
    """A number for each node that makes noise. Those that are the same in both models share one."""
    ours, theirs = (list(filter(noise.is_noise, _with_inner(nodes))) for nodes in (ours, theirs))
    seeds = {node: seed for seed, node in enumerate([*ours, *theirs])}
    return seeds | {other: seeds[node] for node, other in paired(ours, theirs, copies).items()}


def _count(nodes: Sequence[Node]) -> int:
    return sum(node.is_operator for node in _with_inner(nodes))


def _with_inner(nodes: Sequence[Node]) -> list[Node]:
    return [*nodes, *(inner for node in nodes for graph in node.subgraphs for inner in graph.get_all_nodes())]

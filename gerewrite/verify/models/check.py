"""`check_model`: the one comparison of whole models, whatever has changed them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from gerewrite.analysis import assumptions
from gerewrite.analysis.facts import conflicts
from gerewrite.analysis.signature import Signature
from gerewrite.editing.preconditions import Preconditions
from gerewrite.errors import EvaluationError, GerewriteError
from gerewrite.ir.desc import Array, Facts
from gerewrite.ir.dims import Shape
from gerewrite.ir.graph import Graph
from gerewrite.ir.inference_context import NamedSizes
from gerewrite.ir.internals import facts_of, journal_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.verify import refutation, regions
from gerewrite.verify.checks import CheckSettings
from gerewrite.verify.exporting import UnverifiableError
from gerewrite.verify.inputs import sampler
from gerewrite.verify.models import leaves, noise
from gerewrite.verify.models.leaves import Types
from gerewrite.verify.models.pair import ModelPair, Models, Pairs
from gerewrite.verify.models.relations import Relation
from gerewrite.verify.models.stand_ins import StandIns, without_kernel
from gerewrite.verify.process import RunError
from gerewrite.verify.runtime import runtimes
from gerewrite.verify.verdict import Fault, Verdict

# A message shows the types of this many inputs.
_SHOWN = 4


@dataclass(frozen=True)
class Method:
    """How two models are compared, besides what the user's `CheckSettings` say."""

    # How much more they may differ than rounding explains.
    tolerance: float = 0.0
    # Whether to try as many kinds of input as on one rewrite, to allow no more rounding than there, and to look for
    # the first tensor that differs.
    thorough: bool = False
    # Whether a thorough check does look for that tensor. To do so, it holds all the tensors of both models.
    locates: bool = True
    # The inputs' sizes under the user's assumptions, if the caller has worked them out.
    assumed: NamedSizes | None = None
    # What is fixed of the random inputs: some whole arrays, and some shapes.
    arrays: Mapping[str, Array] = field(default_factory=dict)
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    # An earlier difference. Only its inputs are tried.
    replay: Verdict | None = None
    # Is told what is running, since it may take long.
    announce: Callable[[str], None] = lambda activity: None


def check_model(
    before: Graph | Relation, after: Graph | Relation, checks: CheckSettings, method: Method | None = None
) -> Verdict:
    """Compare on the samples, which must have been fitted to the inputs, and with `checks.verify` on random inputs.

    At least one side is a graph. Raises `EvaluationError` if `before` cannot be run on a sample, unless the
    method is thorough: that is for callers who show the verdict itself.
    """
    models = _models(before, after)
    if isinstance(models, Verdict):
        return models
    method = method or Method()
    try:
        verdict = _Check(models, checks, method).verdict()
    except GerewriteError:
        raise
    except Exception as error:
        verdict = _never_runs(f"the check failed with {type(error).__name__}: {error}")
    if verdict.never_runs and checks.samples and not method.thorough:
        raise EvaluationError(f"{verdict.sample or checks.samples[0].label} cannot be run: {verdict.unverified}")
    return verdict


def why_unloadable(graph: Graph) -> str | None:
    """Why onnxruntime does not load a model, if it knows all its operators."""
    pair = _with_itself(graph)
    if pair is None or pair.original.exported.opaque or not runtimes.onnxruntime():
        return None
    try:
        pair.original.load(in_onnxruntime=True)
    except RunError as error:
        return str(error)
    return None


def refuted_by(graph: Graph, inputs: Mapping[str, Array]) -> list[Value]:
    """The values of a model that inference has wrong on these inputs."""
    pair = _with_itself(graph)
    return [] if pair is None else refutation.refuted(pair.original.exported, pair.leaves.with_arrays(inputs))


def _with_itself(graph: Graph) -> ModelPair | None:
    models = Models(graph, graph, output_pairs(graph, graph), is_subject_original=True)
    types = leaves.stated_types(graph, NamedSizes())
    with contextlib.suppress(UnverifiableError):
        return ModelPair(models, StandIns([], [], {}, guesses=False), types, {}, thorough=False, finite=False)
    return None


class _Check:
    def __init__(self, models: Models, checks: CheckSettings, method: Method) -> None:
        self._models = models
        self._checks = checks
        self._method = method
        self._types = self._input_types()
        self._stand_ins = StandIns([], [], {}, guesses=False)
        self._loaded: ModelPair | None = None

    def verdict(self) -> Verdict:
        """Leave out ever more, until the original runs."""
        verdict = None
        for stand_ins in self._ways_to_leave_out():
            self._stand_ins = stand_ins
            self._loaded = None
            attempt = self._on_all_inputs()
            if not attempt.never_runs:
                return self._with_doubts(attempt)
            verdict = verdict or attempt
        assert verdict is not None
        return verdict

    def _ways_to_leave_out(self) -> Iterator[StandIns]:
        """Random nodes whose numbers cannot be fixed; then also those that cannot be run; then all after these too."""
        if self._models.splits_inputs:
            yield self._stand_ins
            return
        ours, theirs = self._models.nodes()

        def leaving_out(nodes: set[Node], *, guesses: bool) -> StandIns:
            own, others = ([node for node in side if node in nodes] for side in (ours, theirs))
            return StandIns(own, others, self._models.copies, guesses=guesses)

        random = {node for node in (*ours, *theirs) if noise.is_random(node) and not noise.is_noise(node)}
        yield leaving_out(random, guesses=True)
        nodes = random | without_kernel([*ours, *theirs])
        if nodes != random:
            yield leaving_out(nodes, guesses=True)
        if self._stand_ins.has_guessed:
            yield leaving_out(nodes, guesses=False)

    def _with_doubts(self, verdict: Verdict) -> Verdict:
        """Equal results do not show that the models are equal if too much was left out."""
        stand_ins = self._stand_ins
        # In two files of unknown origin, even a node that looks the same may mean something else.
        is_doubtful = self._method.thorough or not verdict.share
        doubtful = stand_ins.obstacles or (list(stand_ins.nodes) if is_doubtful else [])
        if not verdict.is_equal or not doubtful:
            return verdict
        reason = f"the meaning of {doubtful[0].type} is not known"
        return verdict.but(unverified=reason, never_runs=True)

    def _on_all_inputs(self) -> Verdict:
        """A sample that could not be compared is a doubt. Random inputs that could not are none, beside samples."""
        if (earlier := self._method.replay) is not None:
            kind = earlier.draw.kind if earlier.draw else sampler.ORDINARY
            return self._on(earlier.named_inputs, kind, earlier.sample)
        verdicts = []
        for sample in self._checks.samples:
            self._method.announce(f"running {sample.label}")
            verdicts.append(verdict := self._on(sample.arrays, sampler.GIVEN, sample.label))
            if verdict.different or verdict.never_runs:
                return verdict
        doubts = [f"on {each.sample}, {each.unverified}" for each in verdicts if each.unverified]
        random = self._on_random() if self._checks.verify else Verdict()
        if random.different or not verdicts:
            return random
        return verdicts[0].but(
            unverified="; ".join(doubts) or None,
            samples=len(verdicts) - len(doubts),
            runs=random.runs if random.is_equal else 0,
        )

    def _on(self, inputs: Mapping[str, Array], kind: sampler.Kind, label: str | None) -> Verdict:
        try:
            # What stands for a node must have the sizes that go with these inputs.
            pair = self._load(self._types_of(inputs), {}) if self._stand_ins.types else self._usual_pair()
            verdict = self._as_deployed(pair, pair.on(inputs, kind, self._method.tolerance))
        except UnverifiableError as error:
            verdict = _never_runs(str(error))
        return self._described(verdict.but(sample=label))

    def _on_random(self) -> Verdict:
        """A difference at any rank counts, and a rank at which the original cannot run does not."""
        method = self._method
        method.announce("comparing the whole model")
        verdicts = []
        for types in leaves.at_each_rank(self._types):
            try:
                pair = self._usual_pair() if types == self._types else self._load(types, {})
                verdict = pair.on_random(method.arrays, method.tolerance, self._checks.seed)
                verdicts.append(self._as_deployed(pair, verdict))
            except UnverifiableError as error:
                verdicts.append(_never_runs(str(error)))
        return self._described(min(verdicts, key=lambda each: (not each.different, each.never_runs, each.is_equal)))

    def _as_deployed(self, pair: ModelPair, verdict: Verdict) -> Verdict:
        """The verdict on the pair's latest comparison, unless a default session shows a difference that it missed."""
        method = self._method
        seeks_another = method.replay is not None and not method.replay.is_of_default_session
        if verdict.different or method.thorough or seeks_another:
            return verdict
        return pair.in_default_session(method.tolerance) or verdict

    def _described(self, verdict: Verdict) -> Verdict:
        """A difference, with the inputs that showed it."""
        if not verdict.different:
            return verdict
        inputs = verdict.named_inputs
        locates = self._method.thorough and self._method.locates
        if locates and verdict.gaps and verdict.draw and isinstance(self._models.other, Graph):
            with contextlib.suppress(UnverifiableError):
                pair = self._load(self._types_of(inputs), self._inner_values())
                located = pair.on(inputs, verdict.draw.kind, self._method.tolerance)
                if located.gaps:
                    verdict = verdict.but(different=located.different, tensor=located.tensor)
        shown = [f"{name}={Facts(each.dtype, each.shape)}" for name, each in inputs.items() if name in self._types]
        text = str(verdict.different if verdict.gaps else verdict.reason or verdict.different)
        if verdict.is_of_default_session:
            text = f"in a default onnxruntime session, which optimises the model, {text}"
        if verdict.sample:
            text = f"on {verdict.sample}, {text}"
        elif shown and verdict.fault is not Fault.UNLOADABLE:
            first, *more = text.split("\n")
            text = "\n".join([f"{first}, on random inputs ({', '.join(shown[:_SHOWN])})", *more])
        return verdict.but(different=text)

    def _usual_pair(self) -> ModelPair:
        self._loaded = self._loaded or self._load(self._types, {})
        return self._loaded

    def _load(self, types: Types, inner: Pairs) -> ModelPair:
        finite = "finite" in assumptions.words_in(self._checks.assume)
        return ModelPair(self._models, self._stand_ins, types, inner, thorough=self._method.thorough, finite=finite)

    def _types_of(self, arrays: Mapping[str, Array]) -> Types:
        shapes = {name: array.shape for name, array in arrays.items() if name in self._types}
        return leaves.with_shapes(self._types, shapes)

    def _input_types(self) -> Types:
        """A size that either model fixes is fixed, and so is what the caller has fixed."""
        models, method = self._models, self._method
        assumed = method.assumed
        if assumed is None:
            with journal_of(models.subject).trying():
                assumed = Preconditions(models.subject, self._checks.assume, self._checks.samples).assumed
        types = leaves.stated_types(models.subject, assumed)
        if isinstance(models.other, Graph):
            types = leaves.with_sizes_of(models.other, types)
        shapes = {name: array.shape for name, array in method.arrays.items()}
        return leaves.with_shapes(types, {**method.shapes, **shapes})

    def _inner_values(self) -> Pairs:
        """The tensors that have one name in both models, in running order."""
        skipped = self._stand_ins.unreachable.union(self._stand_ins.nodes)
        ours, theirs = (
            {value.name: value for node in nodes if node not in skipped for value in node.outputs if value.is_read}
            for nodes in self._models.nodes()
        )
        common = [name for name, value in ours.items() if name in theirs and regions.is_plain(value.dtype)]
        return {f"tensor {name!r}": (ours[name], theirs[name]) for name in common}


def _never_runs(reason: str) -> Verdict:
    return Verdict(unverified=reason, never_runs=True)


def _models(before: Graph | Relation, after: Graph | Relation) -> Models | Verdict:
    """Or the answer, if the models' inputs and outputs are enough to give it."""
    subject, other = (before, after) if isinstance(before, Graph) else (after, before)
    assert isinstance(subject, Graph)
    twin = other if isinstance(other, Graph) else subject
    ours, theirs = ({value.name: value for value in leaves.required_inputs(graph)} for graph in (subject, twin))
    if ours.keys() != theirs.keys():
        return Verdict(different=f"the inputs are {list(ours)} in one, and {list(theirs)} in the other")
    if len(subject.outputs) != len(twin.outputs):
        return Verdict(different=f"they have {len(subject.outputs)} and {len(twin.outputs)} outputs")
    if not subject.outputs:
        return Verdict(unverified="the graph has no outputs")
    for name, value in ours.items():
        if conflicts(first := facts_of(value), second := facts_of(theirs[name])):
            return Verdict(different=f"input {name!r} is {first} in one, and {second} in the other", tensor=name)
    return Models(subject, other, output_pairs(subject, twin), is_subject_original=subject is before)


def output_pairs(a: Graph, b: Graph) -> Pairs:
    """The outputs in pairs: by name if the names agree, and else by position."""
    ours, theirs = ([terminal.name for terminal in Signature.of(graph).outputs] for graph in (a, b))
    by_name = len(set(ours)) == len(ours) and sorted(ours) == sorted(theirs)
    others = [b.outputs[theirs.index(name)] for name in ours] if by_name else b.outputs
    labels = [name if ours.count(name) == 1 else f"{name} ({place})" for place, name in enumerate(ours)]
    return dict(zip(labels, zip(a.outputs, others, strict=True), strict=True))

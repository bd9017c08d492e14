"""Running whole models: to evaluate one, or to compare two."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gerewrite.analysis.facts import conflicts
from gerewrite.analysis.numeric import regions, runtimes
from gerewrite.analysis.numeric.lowering import UnverifiableError, lower
from gerewrite.analysis.numeric.regions import Region
from gerewrite.analysis.numeric.trial import Trial
from gerewrite.analysis.signature import Signature
from gerewrite.errors import ArgumentError, EvaluationError, UsageError, suggest
from gerewrite.ir.desc import Array, Facts, is_float
from gerewrite.ir.dims import Dim, Shape, Symbol
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.ir.value import Value


def evaluate(subject: Model | Graph | Iterable[Value], inputs: Mapping[str, Any] | None = None) -> list[Array]:
    """Compute a model's outputs, or any values, in either dialect. `inputs` may name inner values too.

    Raises `EvaluationError` if an input is missing, or an operator's meaning is not known.
    """
    subject = subject.graph if isinstance(subject, Model) else subject
    outputs = subject.outputs if isinstance(subject, Graph) else list(subject)
    if not all(isinstance(value, Value) for value in outputs):
        raise ArgumentError("evaluate takes a model, a graph or a list of values")
    if not outputs:
        return []
    given = {outputs[0].graph.value(name): array for name, array in (inputs or {}).items()}
    cut = {value.producer for value in given}
    region = regions.collect(outputs, lambda node: node not in cut)
    arrays = []
    for leaf in region.leaves:
        array = np.asarray(given[leaf], leaf.dtype) if leaf in given else _stored(leaf)
        if array is None:
            raise EvaluationError(f"the value of {leaf.name!r} is not known; give it among the inputs")
        arrays.append(array)
    facts = [
        leaf._infer() if leaf.is_const and leaf not in given else Facts(a.dtype, a.shape)
        for leaf, a in zip(region.leaves, arrays, strict=True)
    ]
    feeds = {f"leaf{number}": array for number, array in enumerate(arrays)}
    try:
        lowered = lower(region, {leaf: number for number, leaf in enumerate(region.leaves)}, facts)
        with contextlib.suppress(runtimes.RunError):
            if runtimes.onnxruntime() and not lowered.numpy_ops:
                return runtimes.in_onnxruntime(lowered.model)(feeds)
        return runtimes.in_reference(lowered.model, lowered.numpy_ops)(feeds)
    except (UnverifiableError, runtimes.RunError) as error:
        raise EvaluationError(f"cannot evaluate {outputs[0].name!r}: {error}") from None


@dataclass
class Comparison:
    """`verdict` is "equal" (on the samples), "different" or "unverified"."""

    verdict: str
    detail: str = ""
    # The first tensor, of those that both models have under one name, that differs.
    tensor: str | None = None
    # The inputs that showed the difference, and the outputs of both models on them.
    inputs: Mapping[str, Array] | None = None
    results: tuple[Sequence[Array], Sequence[Array]] = ((), ())


def compare_models(
    a: Graph,
    b: Graph,
    inputs: Mapping[str, Array] | None = None,
    shapes: Mapping[str, Shape] | None = None,
    *,
    tolerance: float = 0.0,
    seed: int = 0,
) -> Comparison:
    """Run two models on the same inputs: those given, and samples of the rest."""
    inputs, shapes = inputs or {}, shapes or {}
    first, second = ({value.name: value for value in graph.inputs} for graph in (a, b))
    for name in (*inputs, *shapes):
        if name not in first:
            raise UsageError(f"the model has no input {name!r}{suggest(name, first)}")
    required = [[name for name, value in side.items() if _stored(value) is None] for side in (first, second)]
    if sorted(required[0]) != sorted(required[1]):
        return Comparison("different", f"the inputs are {required[0]} in one, and {required[1]} in the other")
    pairs = _outputs(a, b)
    if not pairs:
        counts = len(a.outputs), len(b.outputs)
        return (
            Comparison("different", f"they have {counts[0]} and {counts[1]} outputs")
            if any(counts)
            else Comparison("unverified", "they have no outputs")
        )
    for name in required[0]:
        if conflicts(first[name]._infer(), second[name]._infer()):
            return Comparison(
                "different",
                f"input {name!r} is {first[name]._infer()} in one, and {second[name]._infer()} in the other",
                name,
            )
    try:
        return _Runs(first, second, inputs, shapes).compare(pairs, tolerance, seed)
    except UnverifiableError as error:
        return Comparison("unverified", str(error))


class _Runs:
    def __init__(
        self,
        first: dict[str, Value],
        second: dict[str, Value],
        inputs: Mapping[str, Array],
        shapes: Mapping[str, Shape],
    ) -> None:
        self.first, self.second, self.inputs = first, second, inputs
        self.fixed: dict[str, Shape] = {**shapes, **{name: array.shape for name, array in inputs.items()}}
        # A size given for one input holds for all that have its symbol.
        self.sizes: dict[Dim, Dim] = {}
        for name, shape in self.fixed.items():
            if conflicts(Facts(None, shape), first[name]._infer()):
                raise UsageError(f"input {name!r} is {first[name]._infer()}, so it cannot have the shape {list(shape)}")
            self.sizes |= {
                old: new for old, new in zip(first[name].shape or (), shape, strict=False) if isinstance(old, Symbol)
            }
        for name in first.keys() & second.keys():
            pairs = zip(first[name].shape or (), second[name].shape or (), strict=False)
            self.sizes = {
                old: new for old, new in pairs if isinstance(old, Symbol) and isinstance(new, int)
            } | self.sizes

    def compare(self, outputs: dict[str, tuple[Value, Value]], tolerance: float, seed: int) -> Comparison:
        trial, given, names = self._trial(list(outputs.values()), len(outputs))
        if any(
            node.type.startswith(("Random", "Bernoulli", "Multinomial", "Dropout"))
            for node in trial.old.graph.get_all_nodes()
        ):
            runs = zip(*trial.results(given), strict=True)
            if not all(np.array_equal(x, y, equal_nan=is_float(x.dtype)) for x, y in runs):
                return Comparison("unverified", "the first model is random: two runs of it differ")
        verdict = trial.run(given, tolerance, seed=seed)
        if verdict.different is None:
            return Comparison("unverified", verdict.unverified) if verdict.unverified else Comparison("equal")
        fed = {name: verdict.inputs[number] for name, number in names.items()}
        if not verdict.gaps:
            return Comparison("different", f"the second model: {verdict.different}", None, fed)
        tensor = list(outputs)[verdict.gaps[0].output]
        detail = f"output {tensor!r}: {verdict.different}"
        inner = self._common(outputs)
        with contextlib.suppress(UnverifiableError):
            trial, given, names = self._trial([*outputs.values(), *inner.values()], len(outputs))
            given |= {number: fed[name] for name, number in names.items() if name in fed}
            if gap := next(
                (gap for gap in trial.run(given, tolerance, vary=False).gaps if gap.output >= len(outputs)), None
            ):
                tensor = list(inner)[gap.output - len(outputs)]
                detail += f"\nthe first tensor that differs is {tensor!r}: {gap}"
        return Comparison("different", detail, tensor, fed, verdict.results)

    def _common(self, outputs: dict[str, tuple[Value, Value]]) -> dict[str, tuple[Value, Value]]:
        """The inner tensors that have one name in both models, in running order."""
        old, new = (
            {
                value.name: value
                for node in _whole([pair[side] for pair in outputs.values()]).nodes
                for value in node._outputs
                if value._uses
            }
            for side in (0, 1)
        )
        return {name: (value, new[name]) for name, value in old.items() if name in new and value.dtype is not None}

    def _trial(self, pairs: list[tuple[Value, Value]], decisive: int) -> tuple[Trial, dict[int, Array], dict[str, int]]:
        old, new = (_whole([pair[side] for pair in pairs]) for side in (0, 1))
        numbers: dict[Value, int] = {}
        slots: dict[object, int] = {}
        facts: list[Facts] = []
        given: dict[int, Array] = {}
        for leaf in (*old.leaves, *new.leaves):
            is_input = leaf.name in self.first and leaf in (self.first[leaf.name], self.second.get(leaf.name))
            array = self.inputs.get(leaf.name) if is_input else None
            # An input, or a weight that both dumps lack, is one leaf for both models.
            stored = _stored(leaf) if array is None else None
            slot = leaf if stored is not None else leaf.name
            if slot not in slots:
                if not is_input and stored is None and not leaf.is_const:
                    raise UnverifiableError(f"nothing produces {leaf.name!r}")
                slots[slot] = len(facts)
                facts.append(
                    self._facts(leaf) if stored is None or leaf.is_const else Facts(stored.dtype, stored.shape)
                )
                if array is not None or stored is not None:
                    given[slots[slot]] = np.asarray(array, leaf.dtype) if stored is None else stored
            numbers[leaf] = slots[slot]
        missing = [
            {leaf.name for leaf in side.leaves if leaf.is_const and numbers[leaf] not in given} for side in (old, new)
        ]
        if missing[0] != missing[1]:
            raise UnverifiableError(f"the value of {min(missing[0] ^ missing[1])!r} is not in the file")
        names = {name: number for name, number in slots.items() if isinstance(name, str)}
        return Trial(old, new, numbers, facts, decisive=decisive), given, names

    def _facts(self, leaf: Value) -> Facts:
        facts = leaf._infer()
        shape = self.fixed.get(leaf.name, facts.shape)
        if facts.dtype is None or shape is None:
            raise UnverifiableError(f"the type of {leaf.name!r} is {facts}; give its shape or its value")
        return facts._replace(shape=tuple(self.sizes.get(dim, dim) for dim in shape))


def _whole(outputs: Sequence[Value]) -> Region:
    return regions.collect(outputs, lambda node: True)


def _outputs(a: Graph, b: Graph) -> dict[str, tuple[Value, Value]]:
    """The outputs in pairs: by name if the names agree, and else by position."""
    names = [[terminal.name for terminal in Signature.of(graph).outputs] for graph in (a, b)]
    if not len(names[0]) == len(names[1]) == len(a.outputs) == len(b.outputs):
        return {}
    by_name = len(set(names[0])) == len(names[0]) and sorted(names[0]) == sorted(names[1])
    others = [b.outputs[names[1].index(name)] for name in names[0]] if by_name else b.outputs
    labels = [name if names[0].count(name) == 1 else f"{name} ({k})" for k, name in enumerate(names[0])]
    return dict(zip(labels, zip(a.outputs, others, strict=True), strict=True))


def _stored(leaf: Value) -> Array | None:
    """A constant's value, or an input's default."""
    default = None if leaf.producer is None or leaf.is_const else leaf.producer.attrs.get("value")
    return default if isinstance(default, np.ndarray) else leaf.const

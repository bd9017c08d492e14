"""Compares the results of two models, and finds the first tensor that differs."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gerewrite.analysis.assumptions import words_in
from gerewrite.analysis.facts import conflicts
from gerewrite.analysis.samples import Sample, fitted
from gerewrite.analysis.signature import Signature
from gerewrite.editing.preconditions import Preconditions
from gerewrite.errors import UsageError, suggest
from gerewrite.ir.desc import Array, Facts
from gerewrite.ir.dims import Dim, Shape, Symbol, replace_atoms
from gerewrite.ir.graph import Graph
from gerewrite.ir.inference_context import NamedSizes
from gerewrite.ir.value import Value
from gerewrite.verify import regions
from gerewrite.verify.exporting import UnverifiableError
from gerewrite.verify.models.whole import Finding, Original, Rival, default_of

Pairs = Mapping[str, tuple[Value, Value]]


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
    samples: Sequence[Sample] = (),
    assume: Sequence[str] = (),
    tolerance: float = 0.0,
    seed: int = 0,
) -> Comparison:
    """Run two models on each of the `samples`; or without any, on the `inputs` that are given and drawn ones."""
    inputs, shapes = dict(inputs or {}), shapes or {}
    first = {value.name: value for value in a.inputs}
    for name in (*inputs, *shapes):
        if name not in first:
            raise UsageError(f"the model has no input {name!r}{suggest(name, first)}")
    pairs = _outputs(a, b)
    if (mismatch := _other_signature(a, b, pairs)) is not None:
        return mismatch
    samples = [fitted(Sample(each.label, {**inputs, **each.arrays}), a, shapes) for each in samples]
    with a.state.journal.trying():
        assumed = Preconditions(a, assume, samples).assumed
    types = _input_types(a, b, assumed, {**shapes, **_shapes_of(inputs)})
    inputs = {name: array.astype(first[name].dtype, copy=False) for name, array in inputs.items()}
    try:
        rival = _side_by_side(pairs, {}, types, finite="finite" in words_in(assume))
        findings = (rival.on(each.arrays, tolerance, each.label) for each in samples)
        unverified = None
        for finding in findings if samples else [rival.on_drawn(inputs, tolerance, seed)]:
            if finding.verdict.different:
                return _difference(finding, pairs, types, tolerance)
            if finding.verdict.unverified:
                unverified = unverified or _labelled(finding, finding.verdict.unverified)
    except UnverifiableError as error:
        unverified = str(error)
    return Comparison("unverified", unverified) if unverified else Comparison("equal")


def _shapes_of(arrays: Mapping[str, Array]) -> dict[str, Shape]:
    return {name: array.shape for name, array in arrays.items()}


def _labelled(finding: Finding, text: str) -> str:
    return f"on {finding.sample}, {text}" if finding.sample else text


def _other_signature(a: Graph, b: Graph, outputs: Pairs) -> Comparison | None:
    """The answer, if the models' inputs and outputs are enough to give it."""
    first, second = ({value.name: value for value in each.inputs if default_of(value) is None} for each in (a, b))
    if first.keys() != second.keys():
        return Comparison("different", f"the inputs are {list(first)} in one, and {list(second)} in the other")
    if not a.outputs and not b.outputs:
        return Comparison("unverified", "they have no outputs")
    if not outputs:
        return Comparison("different", f"they have {len(a.outputs)} and {len(b.outputs)} outputs")
    for name, value in first.items():
        ours, theirs = value.facts(), second[name].facts()
        if conflicts(ours, theirs):
            return Comparison("different", f"input {name!r} is {ours} in one, and {theirs} in the other", name)
    return None


def _input_types(a: Graph, b: Graph, assumed: NamedSizes, fixed: Mapping[str, Shape]) -> dict[str, Facts]:
    """The types to draw the inputs at. A size that is fixed for one input holds for all that have its symbol."""
    types = {value.name: assumed.of_input(value.name, value.facts()) for value in a.inputs}
    sizes: dict[Symbol, Dim] = {}
    for value in b.inputs:
        pairs = zip(types.get(value.name, Facts()).shape or (), value.shape or (), strict=False)
        sizes |= {old: new for old, new in pairs if isinstance(old, Symbol) and isinstance(new, int)}
    for name, shape in fixed.items():
        if conflicts(Facts(None, shape), types[name]):
            raise UsageError(f"input {name!r} is {types[name]}, so it cannot have the shape {list(shape)}")
        pairs = zip(types[name].shape or (), shape, strict=False)
        sizes |= {old: new for old, new in pairs if isinstance(old, Symbol)}
    for name, facts in types.items():
        if name in fixed:
            types[name] = facts._replace(shape=fixed[name])
        elif facts.shape is not None:
            types[name] = facts._replace(shape=tuple(_with_sizes(dim, sizes) for dim in facts.shape))
    return types


def _with_sizes(dim: Dim, sizes: Mapping[Symbol, Dim]) -> Dim:
    return sizes[dim] if isinstance(dim, Symbol) and dim in sizes else replace_atoms(dim, sizes)


def _side_by_side(outputs: Pairs, inner: Pairs, types: Mapping[str, Facts], *, finite: bool = False) -> Rival:
    pairs = [*outputs.values(), *inner.values()]
    original = Original([old for old, _ in pairs], types, is_light=False)
    return original.against([new for _, new in pairs], decisive=len(outputs), finite=finite)


def _difference(finding: Finding, outputs: Pairs, types: Mapping[str, Facts], tolerance: float) -> Comparison:
    verdict = finding.verdict
    if not verdict.gaps:
        return Comparison(
            "different", _labelled(finding, f"the second model: {verdict.different}"), None, finding.inputs
        )
    tensor = list(outputs)[verdict.gaps[0].output]
    detail = _labelled(finding, f"output {tensor!r}: {verdict.different}")
    inner = _common(outputs)
    with contextlib.suppress(UnverifiableError):
        gaps = _side_by_side(outputs, inner, types).on(finding.inputs, tolerance, finding.sample).verdict.gaps
        if gap := next((gap for gap in gaps if gap.output >= len(outputs)), None):
            tensor = list(inner)[gap.output - len(outputs)]
            detail += f"\nthe first tensor that differs is {tensor!r}: {gap}"
    return Comparison("different", detail, tensor, finding.inputs, verdict.results)


def _common(outputs: Pairs) -> Pairs:
    """The inner tensors that have one name in both models, in running order."""

    def by_name(side: int) -> dict[str, Value]:
        nodes = regions.collect([pair[side] for pair in outputs.values()], lambda node: True).nodes
        return {value.name: value for node in nodes for value in node.outputs if value.readers}

    old, new = by_name(0), by_name(1)
    return {name: (value, new[name]) for name, value in old.items() if name in new and regions.is_plain(value.dtype)}


def _outputs(a: Graph, b: Graph) -> Pairs:
    """The outputs in pairs: by name if the names agree, and else by position."""
    names = [[terminal.name for terminal in Signature.of(graph).outputs] for graph in (a, b)]
    if not len(names[0]) == len(names[1]) == len(a.outputs) == len(b.outputs):
        return {}
    by_name = len(set(names[0])) == len(names[0]) and sorted(names[0]) == sorted(names[1])
    others = [b.outputs[names[1].index(name)] for name in names[0]] if by_name else b.outputs
    labels = [name if names[0].count(name) == 1 else f"{name} ({k})" for k, name in enumerate(names[0])]
    return dict(zip(labels, zip(a.outputs, others, strict=True), strict=True))

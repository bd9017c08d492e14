"""Computes the values of a graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gerewrite.errors import ArgumentError, EvaluationError
from gerewrite.ir.desc import Array, Facts
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import facts_of, tensor_of
from gerewrite.ir.model import Model
from gerewrite.ir.value import Value
from gerewrite.verify import regions
from gerewrite.verify.exporting import Exported, UnverifiableError, export
from gerewrite.verify.models.leaves import default_of
from gerewrite.verify.process import RunError
from gerewrite.verify.regions import Region
from gerewrite.verify.runtime import foldable, runtimes
from gerewrite.verify.runtime.mapped import Feed, Feeds, feed_of, in_memory
from gerewrite.verify.sides import Side
from gerewrite.verify.worker import Limits

_STRICT, _STRICT_WITH_LOOP = Limits(60, 8 << 30), Limits(3, 8 << 30)


def evaluate(
    subject: Model | Graph | Iterable[Value], inputs: Mapping[str, Any] | None = None, *, strict: bool = False
) -> list[Array]:
    """Compute a model's outputs, or any values, in either dialect. `inputs` may name inner values too.

    Each float16 result is rounded, as on a device.
    Raises `EvaluationError` if an input is missing, or an operator's meaning is not known. With `strict`, as for
    folding constants, also if the results might not be those of a real runtime, or take long.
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
    arrays = {leaf: np.asarray(given[leaf], leaf.dtype) for leaf in region.leaves if leaf in given}
    return evaluate_region(region, arrays, strict=strict)


def evaluate_region(
    region: Region, given: Mapping[Value, Feed], *, strict: bool = False, limits: Limits | None = None
) -> list[Array]:
    """The outputs of a region, whose leaves are given or constant. Raises `EvaluationError`."""
    feeds, facts = dict[str, Feed](), list[Facts]()
    for number, leaf in enumerate(region.leaves):
        feed = given[leaf] if leaf in given else feed_of(tensor_of(leaf) or default_of(leaf))
        if feed is None:
            raise EvaluationError(f"the value of {leaf.name!r} is not known; give it among the inputs")
        feeds[f"leaf{number}"] = feed
        facts.append(facts_of(leaf) if leaf.is_const and leaf not in given else Facts(feed.dtype, feed.shape))
    try:
        exported = export(region, {leaf: number for number, leaf in enumerate(region.leaves)}, facts)
        if strict:
            limits = _STRICT_WITH_LOOP if exported.has_loop else _STRICT
        return _run(exported, feeds, limits or Limits(), strict=strict)
    except (UnverifiableError, RunError) as error:
        raise EvaluationError(f"cannot evaluate {region.outputs[0].name!r}: {error}") from None


def _run(exported: Exported, feeds: Feeds, limits: Limits, *, strict: bool) -> list[Array]:
    """What onnxruntime loads, it decides: if the run fails there, no other runtime is asked."""
    side = Side(exported)
    if runtimes.onnxruntime() and exported.suits_onnxruntime:
        try:
            side.load(in_onnxruntime=True, true_float16=not strict)
        except RunError:
            pass
        else:
            return side.run(feeds, limits)
    if not strict:
        side.load(in_onnxruntime=False)
        return side.run(feeds, limits)
    if exported.has_loop:
        raise UnverifiableError("without onnxruntime, a Loop is not run")
    return _run_where_certain(exported, feeds, limits)


def _run_where_certain(exported: Exported, feeds: Feeds, limits: Limits) -> list[Array]:
    """Run in the reference evaluator, and look at what each node took and gave."""
    nodes = [node for node in exported.graph.get_direct_nodes() if node.is_operator]
    inner = [value for node in nodes for value in node.outputs if value.name]
    count = len(exported.model.graph.output)
    for value in inner:
        exported.model.graph.output.add(name=value.name)
    side = Side(exported)
    side.load(in_onnxruntime=False)
    results = side.run(feeds, limits)
    computed = dict(zip(inner, results[count:], strict=True))

    def arrays(values: Iterable[Value | None]) -> list[Array]:
        found = []
        for value in values:
            if value in computed:
                found.append(computed[value])
            elif value is not None and value.const is not None:
                found.append(value.const)
            elif value is not None and value.name in feeds:
                found.append(in_memory(feeds[value.name]))
        return found

    for node in nodes:
        if node.type not in exported.numpy_ops:
            why = node.type if node.domain else foldable.why_uncertain(node, arrays(node.inputs), arrays(node.outputs))
            if why:
                raise UnverifiableError(f"onnxruntime does not run it, and runtimes may differ on {why}")
    return results[:count]

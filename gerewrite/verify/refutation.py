"""Holds what inference says of a region's values against a run of it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

import onnx

from gerewrite.ir.dims import Dim, Symbol, substitute
from gerewrite.ir.internals import facts_of, live_producer
from gerewrite.ir.value import Value
from gerewrite.verify.exporting import Exported
from gerewrite.verify.process import RunError
from gerewrite.verify.runtime import runtimes
from gerewrite.verify.runtime.mapped import Feed, in_memory
from gerewrite.verify.sides import Side
from gerewrite.verify.worker import Limits

_LIMITS = Limits(seconds=120)


def refuted(exported: Exported, inputs: Mapping[int, Feed]) -> list[Value]:
    """The values whose inferred shape or elements are wrong on these inputs, while their operands' are right."""
    sizes: dict[Symbol, int] = {}
    for leaf, number in exported.leaves.items():
        if number in inputs:
            facts = facts_of(leaf)
            _agree(facts.shape, inputs[number].shape, sizes)
            if facts.data is not None:
                _agree(facts.data, in_memory(inputs[number]).ravel().tolist(), sizes)
    wrong: dict[Value, None] = {}
    for value, shape, elements in _observed(exported, inputs):
        facts = facts_of(value)
        if not (_agree(facts.shape, shape, sizes) and (elements is None or _agree(facts.data, elements, sizes))):
            wrong[value] = None
    return [value for value in wrong if not any(operand in wrong for operand in live_producer(value).inputs)]


def _observed(exported: Exported, inputs: Mapping[int, Feed]) -> list[tuple[Value, list[int], list[int] | None]]:
    """Each value of which inference knows something, with its shape in a run, and its elements if those are tracked."""
    values = [
        value
        for value in exported.names
        if value.producer and not value.producer.is_removed and value.is_read and facts_of(value).shape is not None
    ]
    model = onnx.ModelProto()
    model.CopyFrom(exported.model)
    del model.graph.output[:]
    for number, value in enumerate(values):
        for reader in ("Shape", "Identity") if facts_of(value).data is not None else ("Shape",):
            name = f"observed/{number}/{reader}"
            model.graph.node.add(op_type=reader, input=[exported.names[value]], output=[name])
            model.graph.output.add(name=name)
    side = Side(dataclasses.replace(exported, model=model))
    with contextlib.suppress(RunError):
        side.load(in_onnxruntime=bool(runtimes.onnxruntime()) and exported.suits_onnxruntime)
        feeds = {f"leaf{number}": feed for number, feed in inputs.items()}
        results = (result.ravel().tolist() for result in side.run(feeds, _LIMITS))
        return [(value, next(results), None if facts_of(value).data is None else next(results)) for value in values]
    return []


def _agree(inferred: Sequence[Dim | None] | None, actual: Sequence[int], sizes: dict[Symbol, int]) -> bool:
    """Whether some dims can be these numbers. A symbol that is met for the first time takes its number."""
    if inferred is None:
        return True
    if len(inferred) != len(actual):
        return False
    for dim, number in zip(inferred, actual, strict=True):
        if isinstance(dim, Symbol) and dim.is_plain:
            sizes.setdefault(dim, number)
        with contextlib.suppress(KeyError, ZeroDivisionError):
            if dim is not None and substitute(dim, sizes) != number:
                return False
    return True

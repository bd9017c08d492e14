"""Steps for the operators that read or write elements by their positions."""

from __future__ import annotations

import functools

import numpy as np

from gerewrite.dialects.onnx.downgrades.calls import (
    INT64,
    Downgrade,
    Results,
    cast,
    changed,
    known,
    positions_along,
    size_along,
)
from gerewrite.errors import SpellingError
from gerewrite.ir import edits
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.dims import unknown_dim
from gerewrite.ir.graph import Graph
from gerewrite.ir.operator import building
from gerewrite.ir.value import Value
from gerewrite.ops.abstract import dtype_of, rank_of
from gerewrite.ops.algebra import axes_of, axis_of
from gerewrite.ops.portable import op

# Each reduction of a scatter: the operator that it applies, and the opset that brought it.
_REDUCTIONS = {"add": ("Add", 16), "mul": ("Mul", 16), "max": ("Max", 18), "min": ("Min", 18)}


@changed("ArgMax ArgMin", 12)
def _last_extreme(call: Downgrade) -> Results | None:
    if not call.take("select_last_index"):
        return None
    (x,) = call.inputs
    axis = call.get("axis")
    backwards = op.Slice(x, [-1], [np.iinfo(np.int64).min], [axis], [-1])
    return [size_along(x, axis) - 1 - call.add(call.type, backwards, **call.attrs)]


@changed("GatherND", 12)
def _gather_in_batches(call: Downgrade) -> None:
    """Each tuple of indices gets its own place in the batch in front."""
    count = call.take("batch_dims")
    if not count:
        return
    x, indices = call.inputs[0], cast(call.inputs[1], INT64)
    one_each = op.Concat(op.Slice(op.Shape(indices), [0], [-1]), [1], axis=0)
    if x.shape and indices.shape and x.shape[:count] == indices.shape[:count]:
        places = [op.Expand(positions_along(indices, axis), one_each) for axis in range(count)]
    else:
        places = [call.add("Reshape", each, one_each, allowzero=1) for each in _even_shares(call, one_each, count)]
    call.inputs = [x, op.Concat(*places, indices, axis=-1)]


def _even_shares(call: Downgrade, shape: Value, count: int) -> list[Value]:
    """For each batch axis, the place of each tuple. onnxruntime shares them out evenly, whatever their own batch is."""
    one = call.builder.const(1, INT64)
    sizes = [call.add("Max", size_along(call.inputs[0], axis), one) for axis in range(count)]
    tuples = op.ReduceProd(shape, axes=[0], keepdims=0)
    batches = op.Range(0, tuples, 1) / call.add("Max", tuples / functools.reduce(op.Mul, sizes), one)
    places: list[Value] = []
    for size in reversed(sizes[1:]):
        places.append(op.Mod(batches, size))
        batches = batches / size
    return [batches, *reversed(places)]


@changed("Trilu", 14)
def _triangle(call: Downgrade) -> Results | None:
    """Runtimes have no Where for booleans."""
    x, diagonal = call.operands(2)
    if x.dtype is None or x.dtype.kind != "b":
        return None
    return [cast(op.Trilu(cast(x, np.dtype(np.int32)), diagonal, upper=call.get("upper")), x.dtype)]


@changed("TensorScatter", 24)
def _write_into_cache(call: Downgrade) -> Results:
    cache, update, starts = call.operands(3)
    rank = rank_of(cache)
    axis = axis_of(call.get("axis"), rank)
    positions = positions_along(update, axis)
    if starts is not None:
        positions = positions + op.Unsqueeze(starts, axes=list(range(1, rank)))
    if call.get("mode") == "circular":
        positions = op.Mod(positions, size_along(cache, axis))
    return [op.ScatterElements(cache, op.Expand(positions, op.Shape(update)), update, axis=axis)]


@changed("ScatterElements ScatterND", 16, 18, 29)
def _scatter_and_reduce(call: Downgrade) -> Results | None:
    reduction = call.get("reduction")
    if reduction == "none":
        return None
    if reduction not in _REDUCTIONS:
        raise SpellingError(f"at opset {call.new}, {call.type} has no reduction={reduction!r}")
    combine, since = _REDUCTIONS[reduction]
    if call.new >= since:
        return None
    x, indices, updates = call.inputs
    shape = op.Shape(x)
    places = call.add("Reshape", op.Range(0, op.Size(x), 1), shape, allowzero=1)
    if call.type == "ScatterND":
        targets = op.GatherND(places, cast(indices, INT64))
    else:
        targets = op.GatherElements(places, indices, axis=call.get("axis"))
    state = [op.Reshape(each, [-1]) for each in (x, targets, updates)]
    attrs = {"body": _round_of_updates(call, combine, state)}
    loop = call.builder.node("Loop", [None, op.Greater(op.Size(targets), 0), *state], attrs, len(state))
    return [call.add("Reshape", loop.outputs[0], shape, allowzero=1)]


def _round_of_updates(call: Downgrade, combine: str, state: list[Value]) -> Graph:
    """A Loop's body that applies the first of the updates that are left for each element.

    So the updates of one element are applied in order, and it takes as many rounds as any element has of them.
    """
    body = call.builder.graph.new_subgraph("updates")
    builder = GraphBuilder(body, stem=call.builder.stem)
    descs = [TensorDesc(INT64, ()), TensorDesc(np.dtype(bool), ())]
    descs += [TensorDesc(dtype_of(value), (unknown_dim(),)) for value in state]
    inputs = [builder.node("Data", (), {}).outputs[0] for _ in descs]
    for value, desc in zip(inputs, descs, strict=True):
        edits.set_desc(value, desc)
    x, targets, updates = inputs[2:]
    with building(builder):
        distinct, firsts = builder.node("Unique", [targets], {}, 2).outputs
        operands = [op.Gather(x, distinct), op.Gather(updates, firsts)]
        combined = Downgrade(builder, combine, operands, {}, [True], call.old).write()[0]
        is_left = op.ScatterElements(op.Equal(targets, targets), firsts, op.Less(firsts, 0))
        left = [builder.node("Compress", [each, is_left], {"axis": 0}).outputs[0] for each in (targets, updates)]
        return body.set_outputs([op.Greater(op.Size(left[0]), 0), op.ScatterElements(x, distinct, combined), *left])


@changed("Gather OneHot", 11)
def _negative_indices(call: Downgrade) -> None:
    """They came with that opset."""
    port = 1 if call.type == "Gather" else 0
    indices = call.inputs[port]
    if indices.const is None or (indices.const < 0).any():
        size = size_along(call.inputs[0], call.get("axis")) if port else op.Reshape(call.inputs[1], [])
        call.inputs[port] = op.Where(op.Less(indices, 0), indices + cast(size, dtype_of(indices)), indices)


@changed("Slice", 11)
def _negative_axes(call: Downgrade) -> None:
    x, _, _, axes = call.operands(4)
    if axes is not None and (listed := known(axes)) and min(listed) < 0:
        call.inputs[3] = call.builder.const(axes_of(listed, rank_of(x)), axes.dtype)


@changed("Scan", 9)
def _scan(call: Downgrade) -> Results:
    raise SpellingError("at opset 8 it scans a batch of sequences, and later only one")

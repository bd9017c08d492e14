"""Takes int64 out of a model, but for the ports where the standard allows nothing else."""

from __future__ import annotations

import numpy as np

from gerewrite import (
    Application,
    Content,
    Context,
    Graph,
    Node,
    Trait,
    Value,
    as_ints,
    as_scalar,
    behavior_of,
    bounds_of,
    decline,
    graph_pass,
    is_movable,
    node_rule,
    op,
)
from gerewrite_passes._values import made_by
from gerewrite_passes.lower._rules import cast
from gerewrite_passes.lower._sizes import dtype_of
from gerewrite_passes.precision.int32 import int64_to_int32
from gerewrite_passes.precision.intervals import INT32, Intervals, holds_sizes

_NAMED_BOUNDS = 8
_WHOLE_IN_FLOAT32 = 2**24


@graph_pass
def lower_int64(graph: Graph, context: Context) -> None:
    """Compute in int32 where the values certainly fit, also on sizes, for which `int64_to_int32` sees no gain."""
    if not any(_is_refused(node, context) for node in graph.get_direct_nodes()):
        return
    for node in graph.find(op.Reshape):
        _copy_kept_sizes(node)
    graph.prune()
    int64_to_int32(graph, context)
    for node in reversed(graph.topological_order()):
        if not node.is_removed and _is_refused(node, context):
            _cast_earlier(node)
    intervals = Intervals()
    for node in graph.topological_order():
        call = node.portable() if is_movable(node) else None
        if call is not None and not call.op.domain:
            intervals.note(node.outputs[0], call)
            if _is_refused(node, context):
                _narrow(node, call, intervals)
    graph.prune()


@node_rule()
def lower_int64_within_bounds(node: Node, context: Context) -> None:
    """Say what would let `lower_int64` narrow a node. A sum of two sizes need not fit, and nor need an input."""
    if _is_refused(node, context):
        inputs = node.graph.root().inputs
        sizes = {dim: None for value in inputs for dim in value.shape or () if bounds_of(dim)[1] >= INT32.max}
        values = [value for value in inputs if value.dtype == np.int64 and not Intervals().fits(value)]
        bounds = [*(f"'0<={value.name}<N'" for value in values), *(f"'{size}<=N'" for size in sizes)]
        decline(f"its values may not fit in int32; --assume takes bounds such as {', '.join(bounds[:_NAMED_BOUNDS])}")


def _is_refused(node: Node, context: Context) -> bool:
    return "int64" in (context.objection(node) or "")


def _copy_kept_sizes(node: Node) -> None:
    """A Reshape's 0 copies a size however large it is. With such zeros, a shape may need no computing."""
    call = node.portable(op.Reshape) if is_movable(node) else None
    if call is None or call.attrs["allowzero"]:
        return
    x, shape = call.inputs
    if shape.is_const or not holds_sizes(shape):
        return
    before = dict(enumerate(x.shape or ()))
    target = as_ints([0 if size == before.get(axis) else size for axis, size in enumerate(shape.elements or ())])
    if target is not None:
        node.graph.reconnect(node.in_ports[1], node.graph.add_const(np.array(target, np.int64)))


def _cast_earlier(node: Node) -> None:
    """Where moved elements are only cast, as those of a mask are, cast them first. Then they may be of any size."""
    call, result = node.portable() if is_movable(node) else None, node.outputs[0]
    if call is None or Trait.COPIES not in call.op.traits or result.dtype != np.int64:
        return
    readers = {port.node for port in result.uses}
    if all(reader.is_a(op.Cast) and is_movable(reader) for reader in readers):
        for reader in sorted(readers, key=lambda reader: reader.outputs[0].name):
            early = op.Cast(call.inputs[0], to=reader.outputs[0].dtype)
            node.graph.replace_uses(reader.outputs[0], call.op(early, *call.inputs[1:], **call.attrs))
            node.graph.remove_node(reader)
        node.graph.remove_node(node)


def _narrow(node: Node, call: Application, intervals: Intervals) -> None:
    """Build the node again between Casts, if that changes no value."""
    if call.op is op.Clip and call.inputs[0].dtype == np.int64 and not intervals.fits(call.inputs[0]):
        _clip_as_floats(node, call, intervals)
        return
    results_fit = all(intervals.fits(value) for value in node.outputs if value.dtype == np.int64)
    picks = call.op in (op.Gather, op.Slice, op.Split) and results_fit
    # Elements that are left behind, or are never read, may wrap in the Cast.
    may_wrap = picks or Trait.READS_SHAPE in call.op.traits
    operands = list(call.inputs)
    for index, value in enumerate(operands):
        content = call.op.port(index).content  # type: ignore[attr-defined]
        takes_int32 = index in behavior_of(node).int32_ports or call.op is op.Range
        if value is None or value.dtype != np.int64 or (content is not Content.DATA and not takes_int32):
            continue
        if call.op is op.Slice and index and value.const is not None:
            # A bound beyond 32 bits means "to the end".
            operands[index] = node.graph.add_const(np.clip(value.const, -INT32.max, INT32.max).astype(np.int32))
        # An index that does not fit is beyond any axis, and the original fails on it.
        elif content is Content.INDICES or intervals.fits(value) or (index == 0 and may_wrap):
            operands[index] = _as_int32(value)
        else:
            return
    attrs = dict(call.attrs)
    if call.op is op.ConstantOfShape and attrs["value"].dtype == np.int64:
        attrs["value"] = attrs["value"].astype(np.int32)
    # Elements that are only moved still fit, and a shape or a place stays int64.
    is_safe = call.op.traits & (Trait.REARRANGES | Trait.READS_SHAPE) or call.op in (op.ArgMax, op.TopK, op.NonZero)
    if not is_safe and not results_fit:
        return
    results = call.op(*operands, **attrs)
    for old, new in zip(node.outputs, [results] if isinstance(results, Value) else results, strict=False):
        node.graph.replace_uses(old, cast(new, dtype_of(old)))


def _clip_as_floats(node: Node, call: Application, intervals: Intervals) -> None:
    """A Cast to int32 would wrap a large number into the bounds. One to float32 keeps it beyond them."""
    x, *bounds = call.inputs
    numbers = [as_scalar(bound) if bound else None for bound in bounds]
    if all(number is not None and abs(number) <= _WHOLE_IN_FLOAT32 for number in numbers):
        clipped = cast(cast(op.Clip(cast(x, np.float32), *numbers), np.int32), np.int64)
        node.graph.replace_uses(node.outputs[0], clipped)
        if widening := made_by(clipped, op.Cast):
            intervals.note(clipped, widening)


def _as_int32(value: Value) -> Value:
    if value.const is not None:
        return value.graph.add_const(value.const.astype(np.int32))
    widening = made_by(value, op.Cast)
    return widening.inputs[0] if widening and widening.inputs[0].dtype == np.int32 else cast(value, np.int32)

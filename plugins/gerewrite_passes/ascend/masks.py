"""The opt-in pass that keeps attention masks within the range of float16, in which atc computes by default."""

from __future__ import annotations

import numpy as np

from gerewrite import Context, Graph, Node, Trait, UsageError, Value, behavior_of, graph_pass, has_trait, is_float, op
from gerewrite_passes._values import Array

_LARGEST = float(np.finfo(np.float16).max)
# Where a large number is a scale, and no mask.
_SCALING = (op.Div, op.Pow)


@graph_pass(opt_in=True, preserves="signature", subgraphs=False)
def clamp_masks_to_float16(graph: Graph, context: Context) -> None:
    """Bring the constants that mask the scores of a Softmax to -65504, or to `--option mask_value=-10000`."""
    limit = _limit(context)
    clamped: dict[Value, Value | None] = {}
    changed = []
    for node in _mask_makers(graph):
        if (fill := node.portable(op.ConstantOfShape)) and (array := _clamped(fill.attrs["value"], limit)) is not None:
            node.graph.replace_uses(node.outputs[0], op.ConstantOfShape(fill.inputs[0], value=array))
            changed.append(node)
        for port in node.in_ports:
            value = port.value
            if not value.is_const or not is_float(value) or any(map(node.is_a, _SCALING)):
                continue
            if value not in clamped:
                array = _clamped(value.const, limit)
                clamped[value] = None if array is None else value.graph.add_const(array)
            if (constant := clamped[value]) is not None:
                node.graph.reconnect(port, constant)
                changed.append(node)
    if changed:
        context.remark(
            f"masks are now {-limit:g}. Results are not compared: they change where a row is masked whole, "
            "or where scores differ by nearly that much",
            dict.fromkeys(changed),
        )
        graph.prune()


def _limit(context: Context) -> float:
    text = context.options.get("mask_value", str(-_LARGEST))
    try:
        limit = -float(text)
    except ValueError:
        limit = 0.0
    if not 0 < limit <= _LARGEST:
        raise UsageError(f"--option mask_value={text}: it takes a negative number from {-_LARGEST:g} on")
    return limit


def _mask_makers(graph: Graph) -> list[Node]:
    """The nodes that take a mask, and those before them as far back as a layer of the network."""
    found: dict[Node, None] = {}
    stack: list[Value | None] = []
    for node in graph.get_all_nodes():
        if (port := behavior_of(node).mask_port) is not None and port < len(node.inputs):
            found[node] = None
            stack.append(node.inputs[port])
    while stack:
        maker = value.producer if (value := stack.pop()) is not None else None
        if maker is not None and maker not in found and not has_trait(maker, Trait.MIXES | Trait.READS_SHAPE):
            found[maker] = None
            stack += maker.inputs
    return list(found)


def _clamped(array: Array | None, limit: float) -> Array | None:
    """None if float16 holds all its elements, as it does infinities. A mask that is subtracted is positive."""
    if array is None or array.dtype.kind in "biu":
        return None
    overflows = np.isfinite(array) & (abs(array) > _LARGEST)
    return np.where(overflows, np.sign(array) * limit, array).astype(array.dtype) if overflows.any() else None

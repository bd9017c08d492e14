"""Constant folding."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import gerewrite
from gerewrite import (
    Context,
    Node,
    Trait,
    Value,
    as_ints,
    decline,
    has_one_reader,
    has_trait,
    is_float,
    is_replaceable,
    may_be_overwritten,
    node_rule,
    require,
    size_in_bytes,
)
from gerewrite_passes._values import SLACK_BYTES, Array

# Nothing larger is computed, whatever would be stored.
MAX_BYTES = 1 << 30
# How far back to look for constants, through results that were too large to store; and how large those may be.
_REACH, _MAX_UNSTORED_BYTES = 3, MAX_BYTES // 16
_TOO_LARGE = "the result would be larger than the constants that it replaces"
# Exact on floating-point operands, and much quicker than loading a runtime.
_IN_NUMPY: dict[str, Callable[..., Array]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Concat": lambda *xs, axis: np.concatenate(xs, axis),
    "Div": np.divide,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Transpose": lambda x, perm: np.transpose(x, perm),
}


@node_rule(only=is_replaceable)
def fold_constants(node: Node, context: Context) -> tuple[Array | Value, ...] | None:
    """Compute what depends on constants only, where the file does not grow."""
    # This rule sees every node of the model, and None is the quickest way to pass one by.
    if not _reads_only_constants(node, _REACH):
        return None
    if reason := _why_kept(node):
        decline(reason)
    results = [value for value in node.outputs if value.is_read or value.index == 0]
    require(not any(map(may_be_overwritten, results)), "a reader may write into its result")
    sources = _constants_read(node)
    freed = sum(size_in_bytes(each) or 0 for each in sources if _is_needed_only_by(each, node))
    allowed = min(freed + int(context.options.get("fold_growth", SLACK_BYTES)), MAX_BYTES)
    require(sum(size_in_bytes(each) or 0 for each in results) <= allowed, _TOO_LARGE)
    require(all(each.dtype is not None for each in results), "the result is not a tensor of known dtype")
    require(all(each.const is not None for each in sources), "the file does not hold its weights")
    require(not _may_trap(node), "an integer division by 0 or -1 can crash a runtime")
    computed = dict(zip(results, _compute(node, results, allowed), strict=True))
    require(sum(array.nbytes for array in computed.values()) <= allowed, _TOO_LARGE)
    require(all(array.dtype == value.dtype for value, array in computed.items()), "no runtime has its dtype")
    return tuple(computed.get(value, value) for value in node.outputs)


def _compute(node: Node, results: list[Value], allowed_bytes: int) -> list[Array]:
    if any(as_ints(each.shape) is None for each in results):
        require(has_trait(node, Trait.SIZED_BY_VALUES), "the size of its result is not known")
        require(node.type != "Range" or _range_length(node) * 8 <= allowed_bytes, "the range is too long")
    elif (array := _in_numpy(node)) is not None:
        return [array]
    try:
        return list(gerewrite.evaluate(results, strict=True))
    except gerewrite.EvaluationError as error:
        decline(str(error))


def _reads_only_constants(node: Node, reach: int) -> bool:
    """Whether each operand is a constant, or could be computed from constants in `reach` steps."""
    inputs = node.inputs
    for value in inputs:
        if value is None or value.is_const:
            continue
        producer = value.producer
        if not reach or producer is None or not _reads_only_constants(producer, reach - 1) or _why_kept(producer):
            return False
        size = size_in_bytes(value)
        if size is None or size > _MAX_UNSTORED_BYTES:
            return False
    return any(inputs)


def _why_kept(node: Node) -> str | None:
    """Why a node is not computed even where its operands are constant."""
    if node.subgraphs:
        return "it runs a subgraph"
    if has_trait(node, Trait.QUANTIZES) or _dequantizes(node):
        return "quantised weights stay quantised"
    if node.is_stateful:
        return "it may give another result each time, or its meaning is unknown"
    return None


def _may_trap(node: Node) -> bool:
    if not has_trait(node, Trait.DIVIDES) or len(node.inputs) != 2:
        return False
    dividend, divisor = (None if value is None else value.const for value in node.inputs)
    if dividend is None or divisor is None or dividend.dtype.kind not in "iu":
        return False
    may_overflow = (divisor == -1).any() and (dividend == np.iinfo(dividend.dtype).min).any()
    return bool((divisor == 0).any() or may_overflow)


def _dequantizes(node: Node) -> bool:
    """Whether it widens weights that are stored in 8 bits or fewer."""
    source = node.inputs[0]
    if not has_trait(node, Trait.CASTS) or source is None or source.dtype is None or source.dtype.kind == "b":
        return False
    target = node.outputs[0].dtype
    return source.dtype.itemsize == 1 and target is not None and target.itemsize > 1 and size_in_bytes(source) != 1


def _constants_read(node: Node) -> list[Value]:
    found: list[Value] = []
    for port in node.in_ports:
        value = port.value
        found += [value] if value.is_const or value.producer is None else _constants_read(value.producer)
    return list(dict.fromkeys(found))


def _is_needed_only_by(value: Value, node: Node) -> bool:
    if not has_one_reader(value) or not value.is_read:
        return False
    reader = value.uses[0].node
    return reader is node or (len(reader.outputs) == 1 and _is_needed_only_by(reader.outputs[0], node))


def _range_length(node: Node) -> float:
    """NaN where an operand is not one known number, so that every comparison fails."""
    arrays = [None if value is None else value.const for value in node.inputs]
    start, limit, delta = (np.nan if each is None or each.size != 1 else float(each.item()) for each in arrays)
    return (limit - start) / delta if delta else np.inf


def _in_numpy(node: Node) -> Array | None:
    """The node's one result, where NumPy gives exactly what a runtime would."""
    call, result = node.portable(), node.outputs[0]
    if call is None or len(node.outputs) > 1:
        return None
    shape = as_ints(result.shape) or []
    if (elements := as_ints(result.elements)) is not None:
        return np.array(elements, result.dtype).reshape(shape)
    name, arrays = call.op.name, [value.const for value in call.inputs if value is not None]
    if call.op.domain or any(array is None for array in arrays):
        return None
    first: Array = arrays[0]
    if Trait.RESHAPES in call.op.traits:
        return first.reshape(shape)
    with np.errstate(all="ignore"):
        if name == "ConstantOfShape":
            return np.full(shape, call.attrs["value"].ravel()[0])
        if name == "Cast" and first.dtype.kind in "bif" and result.dtype in (np.float32, np.float64):
            return first.astype(result.dtype)
        if name in _IN_NUMPY and (is_float(result) or Trait.REARRANGES in call.op.traits):
            return np.asarray(_IN_NUMPY[name](*arrays, **call.attrs), result.dtype)
    return None

"""Constant folding."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import gerewrite
from gerewrite import Context, Node, Value, require
from gerewrite_passes._guards import (
    QUANTIZERS,
    SLACK_BYTES,
    Array,
    fixed,
    has_one_reader,
    is_float,
    may_be_overwritten,
    node_rule,
    size_in_bytes,
)

# Nothing larger is computed, whatever would be stored.
MAX_BYTES = 1 << 30
# How far back to look for constants, through results that were too large to store.
_REACH = 3
_RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# Exact on floating-point operands, and much quicker than loading a runtime.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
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


@node_rule()
def fold_constants(node: Node, context: Context) -> Any:
    """Compute what depends on constants only, where the file does not grow."""
    if not _is_static(node, _REACH):
        return None
    results = [value for value in node.outputs if value.uses or not value.index]
    require(not any(map(may_be_overwritten, results)), "a reader may write into its result")
    sources = _sources(node)
    allowed = int(context.options.get("fold_growth", SLACK_BYTES)) + sum(
        size_in_bytes(each) or 0 for each in sources if _goes_with(each, node)
    )
    require(
        sum(size_in_bytes(each) or 0 for each in results) <= min(allowed, MAX_BYTES),
        "the result would be larger than the constants that it replaces",
    )
    require(all(each.dtype is not None for each in results), "the result is not a tensor of known dtype")
    require(all(each.const is not None for each in sources), "the file does not hold its weights")
    require(not _may_trap(node), "an integer division by 0 or -1 can crash a runtime")
    if all(fixed(each.shape) is not None for each in results):
        arrays = _in_numpy(node)
    else:
        require(node.type in ("NonZero", "Range", "Compress", "Unique"), "the size of its result is not known")
        require(node.type != "Range" or _range_length(node) * 8 <= min(allowed, MAX_BYTES), "the range is too long")
        arrays = None
    if arrays is None:
        try:
            arrays = gerewrite.evaluate(results, strict=True)
        except gerewrite.EvaluationError as error:
            require(False, str(error))
            return None
    require(
        sum(array.nbytes for array in arrays) <= allowed,
        "the result would be larger than the constants that it replaces",
    )
    require(
        all(array.dtype == each.dtype for array, each in zip(arrays, results, strict=True)), "no runtime has its dtype"
    )
    computed = dict(zip(results, arrays, strict=True))
    return tuple(computed.get(value, value) for value in node.outputs)


def _is_static(node: Node, reach: int) -> bool:
    inputs = node.inputs
    for value in inputs:
        if value is not None and not value.is_const:
            producer = value.producer
            if not reach or producer is None or not _is_static(producer, reach - 1):
                return False
            size = size_in_bytes(value)
            if size is None or size > MAX_BYTES >> 4:
                return False
    return any(inputs) and not (node.subgraphs or node.type in QUANTIZERS or node.is_stateful or _dequantizes(node))


def _may_trap(node: Node) -> bool:
    if node.type not in ("Div", "Mod") or len(node.inputs) != 2:
        return False
    dividend, divisor = (None if value is None else value.const for value in node.inputs)
    if dividend is None or divisor is None or dividend.dtype.kind not in "iu":
        return False
    return bool((divisor == 0).any() or ((divisor == -1).any() and (dividend == np.iinfo(dividend.dtype).min).any()))


def _dequantizes(node: Node) -> bool:
    """Whether it widens weights that are stored in 8 bits or fewer."""
    source = node.inputs[0]
    if node.type not in ("Cast", "CastLike") or source is None or source.dtype is None or source.dtype.kind == "b":
        return False
    target = node.outputs[0].dtype
    return source.dtype.itemsize == 1 and target is not None and target.itemsize > 1 and size_in_bytes(source) != 1


def _sources(node: Node) -> list[Value]:
    inputs = [value for value in node.inputs if value is not None]
    return list(
        dict.fromkeys(
            each
            for value in inputs
            for each in ([value] if value.is_const or not value.producer else _sources(value.producer))
        )
    )


def _goes_with(value: Value, node: Node) -> bool:
    """Whether nothing but `node` needs the value."""
    if not value.uses or not has_one_reader(value):
        return False
    reader = value.uses[0].node
    return reader is node or (len(reader.outputs) == 1 and _goes_with(reader.outputs[0], node))


def _range_length(node: Node) -> float:
    numbers = [None if value is None else value.const for value in node.inputs]
    start, limit, delta = (np.nan if each is None or each.size != 1 else float(each.item()) for each in numbers)
    return (limit - start) / delta if delta else np.inf


def _in_numpy(node: Node) -> list[Array] | None:
    call, result = node.portable(), node.outputs[0]
    if call is None or len(node.outputs) > 1:
        return None
    if (elements := fixed(result.elements)) is not None:
        return [np.array(elements, result.dtype).reshape(fixed(result.shape) or ())]
    name, arrays = call.op.name, [value.const for value in call.inputs if value is not None]
    if call.op.domain or any(array is None for array in arrays):
        return None
    if name in _RESHAPES:
        return [arrays[0].reshape(result.shape)]
    with np.errstate(all="ignore"):
        if name == "ConstantOfShape":
            return [np.full(arrays[0], call.attrs["value"].ravel()[0])]
        if name == "Cast" and arrays[0].dtype.kind in "bif" and result.dtype in (np.float32, np.float64):
            return [arrays[0].astype(result.dtype)]
        if name in _IN_NUMPY and (is_float(result) or name in ("Concat", "Transpose")):
            return [np.asarray(_IN_NUMPY[name](*arrays, **call.attrs), result.dtype)]
    return None

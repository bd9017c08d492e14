"""Reductions whose axes are put back or taken away afterwards."""

from __future__ import annotations

from gerewrite import Value, as_ints, call_of, decline, named, one_of, op, require, require_one_reader, rule
from gerewrite_passes._quantized import is_fusable
from gerewrite_passes._values import Attrs

_PORTABLE = (op.ReduceSum, op.ReduceMean, op.ReduceMax, op.ReduceMin, op.ReduceProd, op.ReduceL2, op.ArgMax)
_ONNX_ONLY = {
    name: getattr(op.onnx, name)
    for name in ("ReduceL1", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare", "ArgMin")
}


def _reduction(x: Value, axes_input: Value | None, keepdims: int, attrs: Attrs) -> Value:
    """The pattern of any reduction. Those that only ONNX has take their axes as an input from opset 18 on."""
    portable = [reduce(x, keepdims=keepdims, **attrs) for reduce in _PORTABLE]
    native = [reduce(x, axes_input, keepdims=keepdims, **attrs) for reduce in _ONNX_ONLY.values()]
    return named("reduced", one_of(*portable, *native))


@rule(
    lambda x, axes, axes_input=None, **attrs: op.Unsqueeze(_reduction(x, axes_input, 0, attrs), axes=axes),
    only=is_fusable,
)
def fold_unsqueeze_into_reduction(
    x: Value, axes_input: Value | None, attrs: Attrs, reduced: Value, axes: list[int]
) -> Value:
    """Have a reduction keep its axes, where an Unsqueeze puts them back."""
    require(x.graph.dialect == "onnx" or "axis" not in attrs, "GE's ArgMax cannot keep its axis")
    return _reduce_again(x, axes_input, attrs, reduced, axes, keepdims=1)


@rule(
    lambda x, axes, axes_input=None, **attrs: op.Squeeze(_reduction(x, axes_input, 1, attrs), axes=axes),
    only=is_fusable,
)
def fold_squeeze_into_reduction(
    x: Value, axes_input: Value | None, attrs: Attrs, reduced: Value, axes: list[int] | None
) -> Value:
    """Have a reduction drop its axes, where a Squeeze takes them away."""
    if axes is None:
        decline("the Squeeze names no axes")
    return _reduce_again(x, axes_input, attrs, reduced, axes, keepdims=0)


def _reduce_again(
    x: Value, axes_input: Value | None, attrs: Attrs, reduced: Value, axes: list[int], keepdims: int
) -> Value:
    """The same reduction with another `keepdims`, if `axes` are the ones that it reduces."""
    require_one_reader(reduced)
    rank = x.rank
    if not rank:
        decline("the rank is unknown")
    own = _reduced_axes(axes_input, attrs, rank)
    is_same = len(own) == len(axes) and {axis % rank for axis in own} == {axis % rank for axis in axes}
    require(is_same, "the axes are not those that were reduced")
    assert reduced.producer is not None
    call = call_of(reduced)
    reduce = _ONNX_ONLY[reduced.producer.type] if call is None else call.op
    operands = [x] if axes_input is None else [x, axes_input]
    result: Value = reduce(*operands, keepdims=keepdims, **attrs)
    return result


def _reduced_axes(axes_input: Value | None, attrs: Attrs, rank: int) -> list[int]:
    if "axis" in attrs:
        return [attrs["axis"]]
    axes = attrs.get("axes", []) if axes_input is None else as_ints(axes_input.elements)
    if axes is None:
        decline("the reduced axes are not constant")
    return axes if axes or attrs.get("noop_with_empty_axes") else list(range(rank))

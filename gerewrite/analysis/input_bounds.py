"""What `--assume` says of the elements of a model's integer inputs, as in `0<=input_ids<50000`."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from gerewrite.analysis.samples import Sample
from gerewrite.errors import UsageError
from gerewrite.ir import dim_syntax
from gerewrite.ir.desc import DType, Facts
from gerewrite.ir.dims import Bounds
from gerewrite.ir.internals import facts_of, state_of
from gerewrite.ir.value import Value

# For `input SIGN number`: how far from the number the least and the most element can be. None for no limit.
_OFFSETS: dict[type, tuple[int | None, int | None]] = {
    ast.Lt: (None, -1), ast.LtE: (None, 0), ast.Eq: (0, 0), ast.GtE: (0, None), ast.Gt: (1, None),
}  # fmt: skip


class InputBound(NamedTuple):
    """One `--assume`, and the bounds that it puts on each element of an input."""

    text: str
    input: str
    bounds: Bounds


def range_of(dtype: DType) -> Bounds:
    """The numbers that an integer type holds."""
    info = np.iinfo(dtype)
    return Bounds(int(info.min), int(info.max))


def read_bound(text: str, inputs: Mapping[str, Value]) -> InputBound | None:
    """None if the text compares none of these inputs. Raises `UsageError` if it does, and cannot be assumed."""
    try:
        tree = dim_syntax.parse(dim_syntax.with_odd_names_quoted(text, [name for name in inputs if not name.isdigit()]))
    except dim_syntax.NotArithmeticError:
        return None
    if not isinstance(tree, ast.Compare):
        return None
    sides = [tree.left, *tree.comparators]
    name = next((name for side in sides for part in ast.walk(side) if (name := _name_of(part)) in inputs), None)
    if name is None or any(isinstance(part, ast.Subscript) for part in ast.walk(tree)):
        return None
    dtype = inputs[name].dtype
    if dtype is None or dtype.kind not in "iu":
        raise UsageError(f"--assume {text!r}: only integers can be bounded, and {name!r} is {facts_of(inputs[name])}")
    misread = UsageError(f"--assume {text!r}: an input is compared with whole numbers, as in '0<={name}<1000'")

    def refuse(other: str) -> int:
        raise misread

    least, most = range_of(dtype)
    for sign, (left, right) in zip(tree.ops, itertools.pairwise(sides), strict=True):
        if type(sign) not in _OFFSETS or name not in (_name_of(left), _name_of(right)):
            raise misread
        low, high = _OFFSETS[type(sign)]
        if _name_of(left) != name:
            low, high, right = high and -high, low and -low, left
        try:
            number = dim_syntax.compute(right, refuse, {})
        except dim_syntax.NotArithmeticError:
            raise misread from None
        least = least if low is None else max(least, number + low)
        most = most if high is None else min(most, number + high)
    return InputBound(text, name, Bounds(least, most))


def _name_of(part: ast.AST) -> str | None:
    if isinstance(part, ast.Constant):
        return part.value if isinstance(part.value, str) else None
    return ast.unparse(part) if isinstance(part, ast.Name | ast.Attribute) else None


def combined(assumed: Iterable[InputBound]) -> dict[str, Bounds]:
    """The bounds of each input under them all. Raises `UsageError` if no number is within them."""
    bounds: dict[str, Bounds] = {}
    for text, name, (least, most) in assumed:
        earlier = bounds.get(name, Bounds(least, most))
        bounds[name] = Bounds(max(least, earlier.least), min(most, earlier.most))
        if bounds[name].least > bounds[name].most:
            raise UsageError(f"--assume {text!r}: it leaves no number that {name!r} could hold")
    return bounds


def require_within(assumed: Iterable[InputBound], sample: Sample) -> None:
    """Raise `UsageError` for a sample with an element out of bounds."""
    for text, name, (least, most) in assumed:
        array = sample.arrays.get(name)
        if array is not None and (outside := array[(array < least) | (array > most)]).size:
            raise UsageError(f"{sample.label} has {outside[0]} in {name!r}, which --assume {text!r} rules out")


def bounded_facts(value: Value) -> Facts:
    """A value's facts; for an input of the model, with the bounds that are assumed while passes run."""
    graph = value.graph
    assumed = state_of(graph).types.inference_context.input_bounds
    if assumed and graph.parent is None and value.producer is not None and value.producer.is_input:
        return facts_of(value)._replace(bounds=assumed.get(value.name))
    return facts_of(value)

"""An Einsum as Transposes, sums and a MatMul for each further operand."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from gerewrite import Value, op, require
from gerewrite_passes.lower._rules import lowers
from gerewrite_passes.lower._sizes import (
    Size,
    positions,
    product,
    reshaped,
    shape_of,
    size_of,
    sizes_of,
    transposed,
    unsqueezed,
    vector,
)


class _Term(NamedTuple):
    """A tensor, and the label of each of its axes."""

    value: Value
    labels: list[str]

    def arranged(self, labels: Sequence[str]) -> Value:
        """With its axes in the order of `labels`, and an axis of size 1 for each label that it lacks."""
        ordered = transposed(self.value, [self.labels.index(label) for label in labels if label in self.labels])
        return unsqueezed(ordered, [axis for axis, label in enumerate(labels) if label not in self.labels])


@lowers(lambda *xs, equation: op.Einsum(*xs, equation=equation))
def lower_einsum(xs: list[Value], equation: str) -> Value:
    """Write an Einsum as MatMuls, from its first operand to its last."""
    left, arrow, right = equation.replace(" ", "").replace("...", ".").partition("->")
    texts = left.split(",")
    require(len(texts) == len(xs), "its equation is for another number of operands")
    terms = [_Term(x, _labels(text, len(shape_of(x)) - len(text) + 1)) for x, text in zip(xs, texts, strict=True)]
    require(all(len(term.labels) == term.value.rank for term in terms), "its equation is for other ranks")
    if not arrow:
        right = "." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    wanted = _labels(right, max(sum(label.isdigit() for label in term.labels) for term in terms))

    result, *others = map(_on_diagonals, terms)
    while others:
        term, *others = others
        result = _contracted(result, term, {*wanted, *(label for other in others for label in other.labels)})
    return _summed(result, wanted).arranged(wanted)


def _labels(text: str, spanned: int) -> list[str]:
    """The axes of an ellipsis get numbers for labels. They are counted from the last, as broadcasting aligns them."""
    before, dot, after = text.partition(".")
    return [*before, *map(str, reversed(range(spanned if dot else 0))), *after]


def _on_diagonals(term: _Term) -> _Term:
    """The term with each label once. In a flattened square, the diagonal has a step of the side plus 1."""
    x, labels = term
    while repeated := next((label for label in labels if labels.count(label) > 1), None):
        pair = [axis for axis, label in enumerate(labels) if label == repeated][:2]
        rest = [axis for axis in range(len(labels)) if axis not in pair]
        side, sizes = size_of(x, pair[0]), [size_of(x, axis) for axis in rest]
        flat = reshaped(transposed(x, [*rest, *pair]), [*sizes, product([side, side])])
        x = op.Gather(flat, positions(side) * vector(side + 1), axis=len(rest))
        labels = [*(labels[axis] for axis in rest), repeated]
    return _Term(x, labels)


def _summed(term: _Term, kept: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in kept]
    value = op.ReduceSum(term.value, axes=axes, keepdims=0) if axes else term.value
    return _Term(value, [label for label in term.labels if label in kept])


def _contracted(a: _Term, b: _Term, needed: set[str]) -> _Term:
    """The product of two terms, summed over the labels that are not `needed` later."""
    a, b = _summed(a, {*needed, *b.labels}), _summed(b, {*needed, *a.labels})
    inner = [label for label in a.labels if label not in needed]
    outer = [label for label in dict.fromkeys([*a.labels, *b.labels]) if label in needed]
    if not inner:
        return _Term(a.arranged(outer) * b.arranged(outer), outer)
    # Each side gives the MatMul one label of its own, if it has any. All other labels broadcast, as its batch.
    row = [label for label in a.labels if label not in b.labels][-1:]
    column = [label for label in b.labels if label not in a.labels][-1:]
    batch = [label for label in outer if label not in (*row, *column)]
    a, b = _stretched(a, b, inner), _stretched(b, a, inner)
    rows = _merged(a.arranged([*batch, *(row or ["row"]), *inner]), len(batch) + 1, len(inner))
    columns = _merged(b.arranged([*batch, *inner, *(column or ["column"])]), len(batch), len(inner))
    idle = [axis for axis, own in enumerate((row, column), len(batch)) if not own]
    y = rows @ columns
    return _Term(op.Squeeze(y, axes=idle) if idle else y, [*batch, *row, *column])


def _stretched(term: _Term, other: _Term, labels: Collection[str]) -> _Term:
    """An Einsum broadcasts the axes that it sums over too, and a MatMul does not."""
    sizes: list[Size] = [1] * len(term.labels)
    for label in labels:
        axis, other_axis = term.labels.index(label), other.labels.index(label)
        own, theirs = shape_of(term.value)[axis], shape_of(other.value)[other_axis]
        if theirs not in (own, 1) and (own == 1 or not isinstance(own, int)):
            sizes[axis] = size_of(other.value, other_axis)
    return term._replace(value=op.Expand(term.value, vector(*sizes))) if any(size != 1 for size in sizes) else term


def _merged(x: Value, start: int, count: int) -> Value:
    sizes = sizes_of(x)
    return x if count == 1 else reshaped(x, [*sizes[:start], product(sizes[start:][:count]), *sizes[start + count :]])

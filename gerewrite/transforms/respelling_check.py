"""Compares a node with its spelling at another opset."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gerewrite.dialects.onnx.function_graphs import onnx_dialect_of
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.copies import copy_node
from gerewrite.ir.desc import Array, DType, Facts, TensorDesc
from gerewrite.ir.dims import Dim, Shape, unknown_dim
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import facts_of, inputs_of, stored_name_of, tensor_of
from gerewrite.ir.node import Node
from gerewrite.ir.protocols import Dialect
from gerewrite.ir.state import ModelState
from gerewrite.ir.value import Value
from gerewrite.rewrite.splice import Pairs
from gerewrite.verify import regions
from gerewrite.verify.exporting import Exported, UnverifiableError, export
from gerewrite.verify.sides import Side
from gerewrite.verify.trial import Trial
from gerewrite.verify.verdict import Verdict

_GUESSED_DTYPES = tuple(map(np.dtype, ("float32", "int64", "bool")))
_GUESSED_RANKS = (1, 2, 3, 4, 5, 0)
# What these make of an infinite operand, other than a mask, follows from the order in which a kernel works.
_UNSPECIFIED_ON_INFINITY = ("Attention", "DFT", "STFT")


def _scales(x: Shape, *_: Shape) -> list[Array]:
    scales = np.ones(len(x))
    scales[-1:] = 2.5
    return [scales]


def _boxes(x: Shape, boxes: Shape, images: Shape) -> list[Array]:
    """Drawn boxes would be so large that one run takes minutes."""
    count = _fixed_or(3, *boxes[:1], *images[:1])
    return [np.random.default_rng(0).uniform(-1, 6, (count, 4)), np.zeros(count)]


def _scattered(x: Shape, indices: Shape, updates: Shape) -> list[Array]:
    shape = [_fixed_or(1, *dims) for dims in zip(indices, updates, strict=False)]
    return [np.zeros(shape), np.arange(math.prod(shape)).reshape(shape)]


def _fixed_or(default: int, *dims: Dim) -> int:
    return next((dim for dim in dims if isinstance(dim, int)), default)


# For operators whose further operands must fit in ways that inference does not know: examples, from all the shapes.
_EXAMPLES: dict[str, Callable[..., list[Array]]] = {"RoiAlign": _boxes, "Scatter": _scattered, "Upsample": _scales}


class LoneNode:
    """A copy of a node in a graph of its own, at the opset of `dialect`."""

    def __init__(self, node: Node, dialect: Dialect) -> None:
        self.graph = Graph("node", _state=ModelState(dialect.scratch()))
        # The copy of each of the node's operands and results.
        self.twins: dict[Value, Value] = {}
        builder = GraphBuilder(self.graph)
        region = regions.collect(node.outputs, lambda each: each is node)
        for leaf in region.leaves:
            if leaf.is_const and not regions.is_weight(leaf):
                self.twins[leaf] = builder.const(tensor_of(leaf))
            else:
                self.twins[leaf] = self.graph.add_input(f"x{len(self.twins)}", TensorDesc(leaf.dtype, leaf.shape))
        self._copy = copy_node(builder, node, self.twins)
        self.graph.set_outputs([self.twins[value] for value in node.outputs if stored_name_of(value)])
        self._node = node

    def compare(self, pairs: Pairs, created: Sequence[Node], *, finite: bool) -> Verdict:
        """With the nodes that have been built for its results. Unknown types are tried in each way that runs."""
        finite = finite or self._node.type in _UNSPECIFIED_ON_INFINITY
        old = regions.collect([self.twins[value] for value, _ in pairs], lambda each: each is self._copy)
        new = regions.collect([value for _, value in pairs], created.__contains__)
        operands = zip(inputs_of(self._copy), inputs_of(self._node), strict=True)
        originals = {twin: value for twin, value in operands if twin and value}
        leaves = list(dict.fromkeys((*originals.values(), *new.leaves)))
        numbers = {leaf: number for number, leaf in enumerate(leaves)}
        numbers |= {twin: numbers[value] for twin, value in originals.items()}
        stated = [facts_of(leaf)._replace(dtype=self._dtype_of(leaf)) for leaf in leaves]
        try:
            after = Side(export(new, numbers, stated))
        except UnverifiableError as error:
            return Verdict(unverified=str(error))

        def first_telling(guesses: Iterable[list[Facts]]) -> Verdict:
            failures = []
            for guess in guesses:
                given = self._given(leaves, guess)
                facts = [
                    Facts(each.dtype, given[number].shape) if number in given and not leaf.is_const else each
                    for number, (leaf, each) in enumerate(zip(leaves, guess, strict=True))
                ]
                try:
                    before = Side(_with_ranks_as(stated, export(old, numbers, facts)))
                    verdict = Trial(before, after, numbers, facts, finite=finite).run(given)
                except (UnverifiableError, KeyError) as error:
                    verdict = Verdict(unverified=str(error))
                if not verdict.unverified:
                    return verdict
                failures.append(verdict)
            return failures[0]

        verdicts = map(first_telling, _with_ranks_guessed(stated))
        # A difference at any rank counts, and a rank at which the node cannot run does not.
        return min(verdicts, key=lambda verdict: (not verdict.different, not verdict.is_equal))

    def _given(self, leaves: Sequence[Value], facts: Sequence[Facts]) -> dict[int, Array]:
        """By their numbers: the constants, and values for the operands that cannot be drawn."""
        given = {}
        if examples := _EXAMPLES.get(self._node.type):
            numbers = [leaves.index(value) for value in inputs_of(self._node) if value is not None]
            arrays = examples(*(facts[number].shape or () for number in numbers))
            given = {
                number: array.astype(facts[number].dtype) for number, array in zip(numbers[1:], arrays, strict=False)
            }
        return given | {number: leaf.const for number, leaf in enumerate(leaves) if leaf.const is not None}

    def _dtype_of(self, leaf: Value) -> DType:
        """If it is unknown: that of an operand that must have the same, or the most usual one that its port takes."""
        if leaf.dtype is not None:
            return leaf.dtype
        schema = onnx_dialect_of(self.graph).schema(self._copy)
        operands = inputs_of(self._node)
        if schema is None or leaf not in operands:
            return _GUESSED_DTYPES[0]
        ports = [schema.input_types[min(index, len(schema.ports) - 1)] for index in range(len(operands))]
        variable, allowed = ports[operands.index(leaf)]
        for value, (other, _) in zip(operands, ports, strict=True):
            if value is not None and value.dtype is not None and variable and other == variable:
                return value.dtype
        return next((dtype for dtype in _GUESSED_DTYPES if dtype in allowed), min(allowed, key=str))


def _with_ranks_guessed(stated: Sequence[Facts]) -> list[list[list[Facts]]]:
    """For each rank of the first leaf that has none, types for all the leaves, of which one may run."""
    unranked = [number for number, facts in enumerate(stated) if facts.shape is None]
    by_rank = []
    for rank in _GUESSED_RANKS if unranked else (0,):
        # The other operands are like the first, or are its parameters.
        choices = dict.fromkeys((rank, *[other] * len(unranked[1:])) for other in (rank, 1, 0))
        by_rank.append([_with_ranks(stated, dict(zip(unranked, ranks, strict=False))) for ranks in choices])
    return by_rank


def _with_ranks_as(stated: Sequence[Facts], exported: Exported) -> Exported:
    """A runtime is not told of a guessed rank, so that it loads the node as it does in the model."""
    unranked = {f"leaf{number}" for number, facts in enumerate(stated) if facts.shape is None}
    for info in exported.model.graph.input:
        if info.name in unranked:
            info.type.tensor_type.ClearField("shape")
    return exported


def _with_ranks(known: Sequence[Facts], ranks: dict[int, int]) -> list[Facts]:
    return [
        facts._replace(shape=tuple(unknown_dim() for _ in range(ranks[number]))) if number in ranks else facts
        for number, facts in enumerate(known)
    ]

"""`--batch`: another first dim for the inputs, and for the constants that hold the old one."""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import NodeProto

from gerewrite.errors import GerewriteWarning, InvariantError, UsageError
from gerewrite.ir.clone import clone
from gerewrite.ir.desc import Array
from gerewrite.ir.dims import Dim, Shape, Symbol, format_dim, format_shape, is_unknown, replace_atoms
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import facts_of, journal_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS
from gerewrite.rewrite.report import UNCHECKED, ModelCheck
from gerewrite.transforms import batch_sizes, input_shapes, opsets
from gerewrite.transforms.batch_sizes import BatchConstant
from gerewrite.transforms.step import check_step, refuse_unverified
from gerewrite.verify import CheckSettings, Relation
from gerewrite.verify.models.leaves import required_inputs
from gerewrite.verify.models.relations import Arrays, RunGraph
from gerewrite.verify.process import RunError

# A batch of up to this size is always run. A larger one is, if its run computes no more elements than this.
_SMALL_BATCH, _MAX_ELEMENTS = 16, 1 << 22


def set_batch(graph: Graph, batch: int | str, checks: CheckSettings) -> list[ModelCheck]:
    """Give the model a batch of that size or that name, or raise and change nothing. Returns its checks."""
    new = input_shapes.parse_size(batch, "--batch")
    if new == 0:
        raise UsageError("--batch: a batch has at least one element")
    batcher = _Batcher(graph, new, checks)
    if new == batcher.old and isinstance(new, int):
        return []
    with graph.transaction():
        try:
            check = batcher.change()
        except InvariantError:
            if graph.dialect != "onnx" or not opsets.inline_where(graph, _may_hold_the_batch):
                raise
            check = batcher.change()
            _warn("functions that held the old batch have been inlined")
        if check.verdict == "unverified":
            refuse_unverified("--batch: that a batch equals single runs of its elements", check.detail, checks)
    if others := [repr(value.name) for value in required_inputs(graph) if value.rank and value not in batcher.axes]:
        _warn(f"the first dim of {', '.join(others)} is not the batch of {format_dim(batcher.old)}, and stays as it is")
    return [check]


class _Batcher:
    def __init__(self, graph: Graph, new: Dim, checks: CheckSettings) -> None:
        self.graph = graph
        self.checks = checks
        self.original = clone(graph)
        self.new = new
        self.shapes = {value: value.shape for value in required_inputs(graph) if value.shape}
        self.old = _old_batch(list(self.shapes.values()))
        # For each input that has the batch, the axes at which it has.
        self.axes = {value: axes for value, shape in self.shapes.items() if (axes := self._batch_axes(shape))}
        self.inputs = [value for value, axes in self.axes.items() if axes[0] == 0]
        if isinstance(new, Symbol) and new != self.old and new in input_shapes.named_sizes(graph):
            raise UsageError(f"--batch: {str(new)!r} names another size of the model's inputs")

    def _batch_axes(self, shape: Shape) -> list[int]:
        if isinstance(self.old, int):
            return [0] if shape[0] == self.old else []
        named = [axis for axis, dim in enumerate(shape) if dim == self.old]
        return named or ([0] if is_unknown(shape[0]) else [])

    def change(self) -> ModelCheck:
        """Make the first choice of sites with which the model is valid, and does not mix the batch's elements."""
        refusals: list[str] = []
        for sites in self._choices():
            try:
                with self.graph.transaction():
                    outcomes = self._change(sites)
            except InvariantError as error:
                refusals.append(str(error))
            else:
                return ModelCheck.least_sure([each for each in outcomes if each.verdict != "not run"], UNCHECKED)
        hint = "" if is_unknown(self.old) or isinstance(self.old, int) else f"; --dim {self.old}=... only sets the size"
        raise InvariantError(f"the model cannot take another batch: {refusals[0]}{hint}")

    def _choices(self) -> Iterator[list[BatchConstant]]:
        """A fixed batch is likely to be in every target that starts with it. A named one is only where it shows."""
        tried = []
        is_fixed = isinstance(self.old, int)
        for with_guesses in (is_fixed, not is_fixed):
            sites = batch_sizes.find_sites(self.graph, self.inputs, self._made_for, with_guesses=with_guesses)
            if sites not in tried:
                tried.append(sites)
                yield sites
        if not is_fixed and [] not in tried:
            yield []

    @property
    def _made_for(self) -> int:
        """An exporter may have named the batch, and still have written 1 into the targets."""
        return self.old if isinstance(self.old, int) else 1

    def _resize(self, sites: Sequence[BatchConstant], size: Dim) -> None:
        names = {self.old: size} if isinstance(self.old, Symbol) else {}
        shapes = {
            value: tuple(
                size if axis in self.axes.get(value, ()) else replace_atoms(dim, names)
                for axis, dim in enumerate(shape)
            )
            for value, shape in self.shapes.items()
        }
        changed = {value: shape for value, shape in shapes.items() if shape != self.shapes[value]}

        def retarget() -> None:
            for site in sites:
                batch_sizes.retarget(site, self._made_for, self.inputs[0])

        input_shapes.resize(self.graph, changed, f"a batch of {format_dim(size)}", names=names, adjust=retarget)

    def _change(self, sites: Sequence[BatchConstant]) -> list[ModelCheck]:
        """A small batch is checked too if the new one is 1, which mixes nothing, or is too costly to run."""
        with journal_of(self.graph).trying():
            self._resize(sites, self.new)
            is_costly = self._is_costly()
            shapes = [facts_of(value).shape for value in self.graph.outputs]
        outcomes = []
        if is_costly or self.new == 1:
            small = 2 if self.old == 3 else 3
            with journal_of(self.graph).trying():
                self._resize(sites, small)
                self._require_proportion(small, shapes)
                outcomes.append(self._check(dataclasses.replace(self.checks, samples=())))
        self._resize(sites, self.new)
        checks = dataclasses.replace(self.checks, verify=False) if is_costly else self.checks
        return [*outcomes, self._check(checks)]

    def _is_costly(self) -> bool:
        if not isinstance(self.new, int) or self.new <= _SMALL_BATCH:
            return False
        # Each element is also run alone, and reads all the weights then.
        values = (value for node in self.graph.get_all_nodes() for value in node.outputs)
        return sum(_elements(value) * (self.new if value.is_const else 1) for value in values) > _MAX_ELEMENTS

    def _require_proportion(self, size: int, shapes: Sequence[Shape | None]) -> None:
        """The graph has a batch of `size` now. With the new one, each dim of an output must stay or grow with it."""
        for value, shape in zip(self.graph.outputs, shapes, strict=True):
            for now, then in zip(facts_of(value).shape or (), shape or (), strict=False):
                if isinstance(now, int) and isinstance(then, int) and then != now and then * size != now * self.new:
                    raise InvariantError(f"its output {value.name!r} would have the shape {format_shape(shape)}")

    def _check(self, checks: CheckSettings) -> ModelCheck:
        single_runs = Relation([self.original], self._one_by_one, splits_inputs=True)
        check = check_step(single_runs, self.graph, checks, "a batch does not equal single runs of its elements")
        # The check gives all the elements one noise, so it cannot see that the model does too.
        before = {_noise_of(node) for node in self.original.get_all_nodes()} - {None}
        shared = next((node for node in self.graph.get_all_nodes() if _noise_of(node) in before), None)
        if check.verdict == "equal" and shared is not None:
            return ModelCheck("unverified", f"{shared.label} gives every element of the batch the same numbers")
        return check

    def _one_by_one(self, run: RunGraph, inputs: Arrays) -> list[Array]:
        """What the original gives for each element. If its own batch is larger, it is filled with that element."""
        sizes = {inputs[value.name].shape[axis] for value, axes in self._fed(inputs) for axis in axes} or {1}
        size = sizes.pop()
        if sizes or not size:
            raise RunError("the inputs do not make up a batch")
        if size == self._made_for != 1:
            raise RunError("at the old batch, the outputs' shapes do not tell which axis has it")
        runs = [run(self.original, self._element(inputs, index)) for index in range(size)]
        try:
            # Only its shapes are used: they say along which axis each output has the batch.
            shapes = [array.shape for array in run(self.graph, inputs)]
        except RunError:
            return runs[0]
        return [_joined(arrays, self._made_for, shape) for *arrays, shape in zip(*runs, shapes, strict=True)]

    def _fed(self, inputs: Arrays) -> list[tuple[Value, list[int]]]:
        """The inputs that have the batch, with its axes. One that nothing reads is not fed."""
        return [(value, axes) for value, axes in self.axes.items() if value.name in inputs]

    def _element(self, inputs: Arrays, index: int) -> Arrays:
        single = dict(inputs)
        for value, axes in self._fed(inputs):
            for axis in axes:
                single[value.name] = single[value.name].take([index] * self._made_for, axis)
        return single


def _may_hold_the_batch(node: NodeProto) -> bool:
    """Whether a node of a function takes a size or a factor for each axis."""
    declared = OPERATORS.get(node.op_type)
    return declared is not None and (declared.behavior.shape_port is not None or Trait.RESIZES in declared.traits)


def _elements(value: Value) -> int:
    return math.prod(dim for dim in facts_of(value).shape or () if isinstance(dim, int))


def _noise_of(node: Node) -> tuple[str, Shape] | None:
    """The name and the shape of what a node draws, if it is random and that shape is fixed."""
    shape = facts_of(node.outputs[0]).shape if Trait.RANDOM in node.traits and node.is_stateful else None
    is_fixed = shape is not None and all(isinstance(dim, int) for dim in shape)
    return (node.outputs[0].name, shape) if shape is not None and is_fixed else None


def _old_batch(shapes: Sequence[Shape]) -> Dim:
    """The first dim of most inputs. Between as many, that of the input of the highest rank, and then a name."""
    if not shapes:
        raise UsageError("--batch: no input of the model has a first dim")
    counts = Counter(format_dim(shape[0]) for shape in shapes)
    return max(shapes, key=lambda shape: (counts[format_dim(shape[0])], len(shape), isinstance(shape[0], Symbol)))[0]


def _joined(arrays: Sequence[Array], old_batch: int, shape: tuple[int, ...]) -> Array:
    """One output for a whole batch, from that of each element. It has `shape`, if the batch can account for that."""
    single = arrays[0].shape
    if any(array.shape != single for array in arrays):
        raise RunError("the shape of an output depends on the values, so single runs do not make up a batch")
    grown = [axis for axis, (size, one) in enumerate(zip(shape, single, strict=False)) if size != one]
    if len(shape) == len(single) and len(grown) == 1 and single[grown[0]] % old_batch == 0:
        return np.concatenate([np.split(array, old_batch, grown[0])[0] for array in arrays], grown[0])
    # An output without the batch must be the same for each element.
    if shape == single and all(np.array_equal(array, arrays[0], equal_nan=array.dtype.kind == "f") for array in arrays):
        return arrays[0]
    # A Squeeze without axes drops a batch of one.
    return np.stack(arrays)


def _warn(message: str) -> None:
    warnings.warn(f"--batch: {message}", GerewriteWarning, 3)

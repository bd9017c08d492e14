"""`--batch`: another first dim for the inputs, and for the constants that hold the old one."""

from __future__ import annotations

import dataclasses
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from onnx import NodeProto

from gerewrite.errors import GerewriteWarning, InvariantError, UsageError
from gerewrite.ir.clone import clone
from gerewrite.ir.desc import Array
from gerewrite.ir.dims import Dim, Shape, Symbol, format_dim, is_unknown, replace_atoms
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import journal_of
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

# A batch of 1 cannot show that elements are mixed, and one above the limit costs too much. This one is checked then.
_CHECKED, _MAX_CHECKED = 3, 16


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
                    outcomes = self._check_three(sites)
                    self._resize(sites, self.new)
                    if not self._is_large:
                        outcomes.append(self._check(self.checks))
                    elif self.checks.samples:
                        outcomes.append(self._check(dataclasses.replace(self.checks, verify=False)))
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

    @property
    def _is_large(self) -> bool:
        return isinstance(self.new, int) and self.new > _MAX_CHECKED

    def _check_three(self, sites: Sequence[BatchConstant]) -> list[ModelCheck]:
        """The check of a batch of three, if the one that is asked for would show too little or cost too much."""
        if self.new != 1 and not self._is_large:
            return []
        with journal_of(self.graph).trying():
            self._resize(sites, _CHECKED)
            return [self._check(dataclasses.replace(self.checks, samples=()))]

    def _check(self, checks: CheckSettings) -> ModelCheck:
        single_runs = Relation([self.original, self.graph], self._one_by_one, splits_inputs=True)
        return check_step(single_runs, self.graph, checks, "a batch does not equal single runs of its elements")

    def _one_by_one(self, run: RunGraph, inputs: Arrays) -> list[Array]:
        """What the original gives for each element. If its own batch is larger, it is filled with that element."""
        sizes = {inputs[value.name].shape[axis] for value, axes in self._fed(inputs) for axis in axes} or {1}
        size = sizes.pop()
        if sizes or not size:
            raise RunError("the inputs do not make up a batch")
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

"""`--batch`: another first dim for the inputs, and for the constants that hold the old one."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from gerewrite.errors import EvaluationError, GerewriteWarning, InvariantError, UsageError
from gerewrite.ir.desc import Array
from gerewrite.ir.dims import Dim, Shape, Symbol, format_dim, is_unknown, replace_atoms
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.transforms import batch_sizes, expectations, input_shapes, opsets
from gerewrite.transforms.batch_sizes import BatchConstant
from gerewrite.transforms.expectations import Feeds, Finding
from gerewrite.verify.runtime.evaluation import evaluate

_CHECKED = 3
# The operators whose sizes may hold the batch.
_SIZED = ("ConstantOfShape", "Expand", "Reshape", "Resize", "Tile")


def set_batch(graph: Graph, batch: int | str, *, verify: bool = True, require_verified: bool = False) -> None:
    """Give the model a batch of that size or that name, or raise and change nothing."""
    new = input_shapes.parse_size(batch, "--batch")
    if new == 0:
        raise UsageError("--batch: a batch has at least one element")
    batcher = _Batcher(graph, new)
    if new == batcher.old and isinstance(new, int):
        return
    with graph.transaction():
        try:
            finding = batcher.change(verify=verify)
        except InvariantError:
            if graph.dialect != "onnx" or not opsets.inline_where(graph, lambda node: node.op_type in _SIZED):
                raise
            finding = batcher.change(verify=verify)
            _warn("functions that held the old batch have been inlined")
        unverified = f"that a batch of three equals three single runs is unverified: {finding.unverified}"
        if finding.unverified and require_verified:
            raise InvariantError(f"--batch: {unverified}")
    if finding.unverified:
        _warn(unverified)
    if others := [
        repr(value.name) for value in expectations.required_inputs(graph) if value.rank and value not in batcher.axes
    ]:
        _warn(f"the first dim of {', '.join(others)} is not the batch of {format_dim(batcher.old)}, and stays as it is")


class _Batcher:
    def __init__(self, graph: Graph, new: Dim) -> None:
        self.graph = graph
        self.new = new
        self.shapes = {value: value.shape for value in expectations.required_inputs(graph) if value.shape}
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

    def change(self, *, verify: bool) -> Finding:
        """Make the first choice of sites with which the model is valid, and does not mix the batch's elements."""
        refusals: list[str] = []
        for sites in self._choices():
            try:
                with self.graph.transaction():
                    finding = self._check(sites) if verify else Finding(unverified="numeric checks are off")
                    if finding.different:
                        raise InvariantError(f"a batch of three does not equal three single runs: {finding.different}")
                    self._resize(sites, self.new)
            except InvariantError as error:
                refusals.append(str(error))
            else:
                return finding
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

    @contextmanager
    def _for_now(self, sites: Sequence[BatchConstant], size: Dim) -> Iterator[None]:
        with self.graph.state.journal.trying():
            self._resize(sites, size)
            yield

    def _check(self, sites: Sequence[BatchConstant]) -> Finding:
        graph = self.graph
        # What is checked is the model as it will be, but for a fixed batch, which has to be three.
        size = _CHECKED if isinstance(self.new, int) else self.new
        with self._for_now(sites, size):
            batched = Model(graph).copy().graph
        # Where the original takes a batch of one, it is the judge.
        single = graph
        if self._made_for != 1:
            with self._for_now(sites, 1):
                single = Model(graph).copy().graph
        axes = {value.name: axes for value, axes in self.axes.items()}
        fixed = {size: _CHECKED} if isinstance(size, Symbol) else {}
        runs: list[list[Array]] = []

        def one_by_one(feeds: Feeds) -> list[Array]:
            runs[:] = [evaluate(single, _element(feeds, axes, index)) for index in range(_CHECKED)]
            if not all(isinstance(array, np.ndarray) for array in runs[0]):
                raise EvaluationError("an output is not a tensor")
            return [np.stack(arrays) for arrays in _same_shaped(runs)]

        def at_once(feeds: Feeds) -> list[Array]:
            return [
                _in_elements(array, one.shape) for array, one in zip(evaluate(batched, feeds), runs[0], strict=True)
            ]

        return expectations.probe(batched, one_by_one, at_once, fixed)


def _old_batch(shapes: Sequence[Shape]) -> Dim:
    """The first dim of most inputs. Between as many, that of the input of the highest rank, and then a name."""
    if not shapes:
        raise UsageError("--batch: no input of the model has a first dim")
    counts = Counter(format_dim(shape[0]) for shape in shapes)
    return max(shapes, key=lambda shape: (counts[format_dim(shape[0])], len(shape), isinstance(shape[0], Symbol)))[0]


def _element(feeds: Feeds, axes: dict[str, list[int]], index: int) -> Feeds:
    """The inputs for one element of the batch."""
    single = dict(feeds)
    for name in axes:
        for axis in axes[name]:
            single[name] = single[name].take([index], axis)
    return single


def _same_shaped(runs: Sequence[Sequence[Array]]) -> Iterator[tuple[Array, ...]]:
    for arrays in zip(*runs, strict=True):
        if len({array.shape for array in arrays}) > 1:
            raise EvaluationError("the shape of an output depends on the values, so single runs do not make up a batch")
        yield arrays


def _in_elements(array: Array, single: tuple[int, ...]) -> Array:
    """An output of a batch, with a new first axis for its elements. One that has not grown is that of each."""
    grown = [axis for axis, (size, one) in enumerate(zip(array.shape, single, strict=False)) if size != one]
    if array.ndim == len(single) and len(grown) == 1 and array.shape[grown[0]] == _CHECKED * single[grown[0]]:
        return np.stack(np.split(array, _CHECKED, grown[0]))
    # A Squeeze without axes drops a batch of one.
    if array.shape == (_CHECKED, *single):
        return array
    return np.stack([array] * _CHECKED)


def _warn(message: str) -> None:
    warnings.warn(f"--batch: {message}", GerewriteWarning, 3)

"""Whether a model works as it is deployed: in a session of onnxruntime that has all its optimisations on.

Those are rewrites too, and have faults of their own. A result can run into one that the original does not.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import onnx

from gerewrite.ir.traits import Trait
from gerewrite.verify.models.leaves import Leaves
from gerewrite.verify.models.relations import RelationSide
from gerewrite.verify.process import RunError
from gerewrite.verify.runtime import half_precision, runtimes
from gerewrite.verify.runtime.mapped import Feed, Feeds, in_memory
from gerewrite.verify.runtime.runtimes import Outcome
from gerewrite.verify.sides import Side
from gerewrite.verify.trial import Trial
from gerewrite.verify.verdict import Fault, Verdict
from gerewrite.verify.worker import Limits

# onnxruntime's own fusions round differently. Its integer kernels are off by whole steps of the quantisation.
_TOLERANCE, _QUANTIZED_TOLERANCE = 1e-4, 0.02
# Most optimisations need to see constants. So many bytes are built in, the smallest first. The rest are fed.
_CONSTANT_BYTES = 16 << 20
# From this version of the format on, an initializer need not be an input.
_CONSTANTS_IR = 4
# A fault of the original excuses those that are no graver.
_BY_GRAVITY = (Fault.VALUES, Fault.FAILS, Fault.UNLOADABLE)


class _Session(Side):
    """A model that onnxruntime runs as it likes, so without rounding each float16. It is loaded when first needed."""

    def __init__(self, side: Side, constants: Mapping[str, Feed], *, optimized: bool, threads: int) -> None:
        super().__init__(side.exported)
        self._constants = constants
        self._optimized = optimized
        self._threads = threads

    def load(self, *, in_onnxruntime: bool, threads: int = 1, true_float16: bool = False) -> None:
        if not self._runners:
            model = _with_constants(self.exported.model, self._constants)
            self._runners[True] = runtimes.in_onnxruntime(model, threads=self._threads, optimized=self._optimized)

    def run_each(self, batch: Sequence[Feeds], limits: Limits) -> list[Outcome]:
        try:
            self.load(in_onnxruntime=True)
        except RunError as error:
            return [error] * len(batch)
        return super().run_each(batch, limits)


class DefaultSessions:
    """Of the models in one comparison."""

    def __init__(self) -> None:
        self._threads = 1
        self._leaves: dict[Side, Leaves] = {}
        self._sessions: dict[tuple[Side, bool], Side] = {}

    def add(self, side: Side, leaves: Leaves) -> None:
        """Note one of the models. Nothing is loaded yet."""
        self._leaves[side] = leaves

    def difference(self, trial: Trial, tolerance: float) -> Verdict | None:
        """How the result fails there, on the first input of the latest comparison, unless the original does so too.

        The original's default session is opened only once the result's has failed.
        """
        is_for_onnxruntime = trial.new.exported.is_native and all(s.exported.suits_onnxruntime for s in self._leaves)
        if not is_for_onnxruntime or not runtimes.onnxruntime():
            return None
        self._threads = trial.threads
        tolerance = max(tolerance, _QUANTIZED_TOLERANCE if self._is_quantized() else _TOLERANCE)
        verdict = self._fault_of(trial.new, trial, tolerance)
        if verdict is None:
            return None
        own = self._fault_of(trial.old, trial, tolerance)
        if own is not None and _BY_GRAVITY.index(own.fault) >= _BY_GRAVITY.index(verdict.fault):
            return None
        return verdict.but(is_of_default_session=True)

    def _fault_of(self, side: Side, trial: Trial, tolerance: float) -> Verdict | None:
        """How a side's default session differs from the original without optimisations."""
        session = self._reloaded(side, optimized=True)
        has_halves = any(half_precision.computed_in_float16(each.exported.graph) for each in self._leaves)
        expected = self._reloaded(trial.old, optimized=False) if has_halves else trial.old
        verdict = trial.again(expected, session, tolerance)
        try:
            session.load(in_onnxruntime=True)
        except RunError as error:
            reason = f"{Fault.UNLOADABLE.value}: {error}"
            return Verdict(different=reason, fault=Fault.UNLOADABLE, inputs=verdict.inputs)
        return verdict if verdict.different else None

    def _reloaded(self, side: Side, *, optimized: bool) -> Side:
        if isinstance(side, RelationSide):
            return side.with_sides(functools.partial(self._reloaded, optimized=optimized))
        if (side, optimized) not in self._sessions:
            # Without optimisations the constants stay feeds, since the noise of a result is found by moving them.
            constants = self._leaves[side].constants() if optimized else {}
            self._sessions[side, optimized] = _Session(side, constants, optimized=optimized, threads=self._threads)
        return self._sessions[side, optimized]

    def _is_quantized(self) -> bool:
        nodes = (node for side in self._leaves for node in side.exported.graph.get_all_nodes())
        return any(node.is_operator and Trait.QUANTIZES in node.traits for node in nodes)


def _with_constants(model: onnx.ModelProto, constants: Mapping[str, Feed]) -> onnx.ModelProto:
    """The model with initializers in place of the inputs that are constants, as far as they are affordable."""
    result = onnx.ModelProto()
    result.CopyFrom(model)
    result.ir_version = max(model.ir_version, _CONSTANTS_IR)
    sizes = {
        info.name: feed.size * feed.dtype.itemsize
        for info in model.graph.input
        if (feed := constants.get(info.name)) is not None
    }
    total = 0
    for name in sorted(sizes, key=sizes.__getitem__):
        total += sizes[name]
        if total > _CONSTANT_BYTES:
            break
        result.graph.initializer.append(onnx.numpy_helper.from_array(in_memory(constants[name]), name))
    built_in = {tensor.name for tensor in result.graph.initializer}
    del result.graph.input[:]
    result.graph.input.extend(info for info in model.graph.input if info.name not in built_in)
    return result

"""Runs a throwaway model, in onnxruntime or in ONNX's reference evaluator."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import re
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from gerewrite.errors import GerewriteWarning, RuntimeUnavailableError
from gerewrite.ir.desc import Array
from gerewrite.verify import worker
from gerewrite.verify.process import WORKER, RunError
from gerewrite.verify.runtime.mapped import Feeds, as_views
from gerewrite.verify.worker import Limits, Reply

if TYPE_CHECKING:
    import onnx

    from gerewrite.verify.runtime.slices import Slicer

_LOADING = Limits(seconds=300)
_INSTALL = "run `pip install onnxruntime`, or install its build for your GPU or NPU"
_numbers = itertools.count()


# A model's results on one input, or why it has none.
Outcome: TypeAlias = list[Array] | RunError


class Runner(Protocol):
    """A loaded model."""

    def __call__(self, batch: Sequence[Feeds], limits: Limits) -> list[Outcome]:
        """Its outcome on each of some inputs, which may have more than it reads. The limits are for them all."""


@functools.cache
def onnxruntime() -> str | None:
    """Its version; or None, with a warning, if it is not installed. Only the worker imports it."""
    try:
        version: str | None = WORKER.call("version", limits=_LOADING) if _is_installed() else None
    except RunError as error:
        raise RuntimeUnavailableError(f"onnxruntime is there, but cannot be imported: {error}; {_INSTALL}") from None
    if version is None:
        consequence = "so models run in ONNX's reference evaluator, which is much slower and can check less"
        warnings.warn(f"onnxruntime is not installed, {consequence}; {_INSTALL}", GerewriteWarning, 2)
    return version


def _is_installed() -> bool:
    try:
        return importlib.util.find_spec("onnxruntime") is not None
    except ImportError:
        return False


def description() -> str:
    """What decides the checks, with its version."""
    if version := onnxruntime():
        return f"onnxruntime {version}"
    import onnx

    return f"onnx.reference {onnx.__version__}"


@functools.cache
def known_operators() -> set[tuple[str, str]]:
    """The domain and the name of each operator that onnxruntime defines."""
    operators: set[tuple[str, str]] = WORKER.call("operators", limits=_LOADING)
    return operators


def in_onnxruntime(model: onnx.ModelProto, *, threads: int = 1, optimized: bool = False) -> Runner:
    """Load a model, in slices if it is large. With `threads=0` it runs on all the cores.

    If it is `optimized`, onnxruntime rewrites it as a default session does.
    """
    from gerewrite.verify.runtime.slices import Slicer

    slicer = Slicer(model)
    ends = list(slicer.ends())
    load = functools.partial(_session, threads=threads, optimized=optimized)
    return _InSlices(model, slicer, ends, load) if len(ends) > 1 else load(model)


def measured(method: str, *arguments: Any) -> Any:
    """The result of one of the worker's methods that time a model. Raises `RunError`."""
    try:
        return WORKER.call(method, *arguments, limits=Limits())
    except RunError as error:
        raise RunError(_cause(str(error))) from None


def _session(model: onnx.ModelProto, *, threads: int, optimized: bool) -> _InWorker:
    outputs = [info.name for info in model.graph.output]
    message = model if optimized else _keeping_casts(model)
    return _InWorker(model, "load_in_onnxruntime", message.SerializeToString(), outputs, threads, optimized)


def _keeping_casts(model: onnx.ModelProto) -> onnx.ModelProto:
    """Even unoptimised, onnxruntime drops a Cast that a second one undoes, unless the value between is an output."""
    casts = [node for node in model.graph.node if node.op_type == "Cast"]
    results = {node.output[0] for node in casts} - {info.name for info in model.graph.output}
    between = dict.fromkeys(node.input[0] for node in casts if node.input[0] in results)
    if not between:
        return model
    copy = type(model)()
    copy.CopyFrom(model)
    for name in between:
        copy.graph.output.add(name=name)
    return copy


def in_reference(model: onnx.ModelProto, numpy_ops: Mapping[str, Any]) -> Runner:
    """Load a model in the reference evaluator. A plugin's NumPy functions cannot be sent to the worker."""
    if numpy_ops:
        return _InThisProcess(model, numpy_ops)
    return _InWorker(model, "load_in_reference", model.SerializeToString())


class _InWorker:
    def __init__(self, model: onnx.ModelProto, method: str, *arguments: Any) -> None:
        self.inputs = [info.name for info in model.graph.input]
        self.outputs = [info.name for info in model.graph.output]
        self.types: worker.Types = {}
        self._number = next(_numbers)
        self._load = functools.partial(WORKER.call, method, self._number, *arguments, limits=_LOADING)
        self._generation = -1
        weakref.finalize(self, WORKER.dropped.append, self._number)
        try:
            self._ensure_loaded()
        except RunError as error:
            raise type(error)(_cause(str(error))) from None

    def __call__(self, batch: Sequence[Feeds], limits: Limits) -> list[Outcome]:
        own = [{name: feeds[name] for name in self.inputs} for feeds in batch]
        try:
            replies: list[Reply] = WORKER.call("run", self._number, own, limits=limits, prepare=self._ensure_loaded)
        except RunError as error:
            # The worker has died. Of a batch, it is not known on which input.
            return [error] if len(batch) == 1 else [self([feeds], limits)[0] for feeds in batch]
        return [reply.result if reply.error is None else RunError(_cause(reply.error)) for reply in replies]

    def _ensure_loaded(self) -> None:
        with WORKER.lock:
            if self._generation != WORKER.generation:
                self.types = self._load()
                self._generation = WORKER.generation


class _InSlices:
    """Each slice has a session of its own. What later ones need of its results waits in this process."""

    def __init__(
        self, model: onnx.ModelProto, slicer: Slicer, ends: Sequence[int], load: Callable[[onnx.ModelProto], _InWorker]
    ) -> None:
        self._slicer = slicer
        self._outputs = [info.name for info in model.graph.output]
        self._sessions: dict[int, _InWorker] = {}
        types = {info.name: info.type for info in model.graph.input}
        start = 0
        for end in ends:
            session = load(slicer.slice(start, end, types))
            tensors = {name: type for name in session.outputs if (type := slicer.tensor_type(*session.types[name]))}
            # A sequence cannot leave its session, so that slice goes on to the next end.
            if len(tensors) == len(session.outputs) or end == ends[-1]:
                self._sessions[end] = session
                types |= tensors
                start = end

    def __call__(self, batch: Sequence[Feeds], limits: Limits) -> list[Outcome]:
        return [self._outcome(feeds, limits) for feeds in batch]

    def _outcome(self, feeds: Feeds, limits: Limits) -> Outcome:
        results: dict[str, Array] = {}
        for end, session in self._sessions.items():
            own = {name: results[name] if name in results else feeds[name] for name in session.inputs}
            (outcome,) = session([own], limits)
            if isinstance(outcome, RunError):
                return outcome
            results.update(zip(session.outputs, outcome, strict=True))
            results = {name: array for name, array in results.items() if self._slicer.is_needed(name, end)}
        return [results[name] for name in self._outputs]


class _InThisProcess:
    """It cannot be held to limits."""

    def __init__(self, model: onnx.ModelProto, numpy_ops: Mapping[str, Any]) -> None:
        from gerewrite.verify.runtime import reference

        self._inputs = [info.name for info in model.graph.input]
        try:
            self._session = reference.load(model, numpy_ops)
        except Exception as error:
            raise RunError(_cause(str(error) or type(error).__name__)) from None

    def __call__(self, batch: Sequence[Feeds], limits: Limits) -> list[Outcome]:
        return [self._outcome(feeds) for feeds in batch]

    def _outcome(self, feeds: Feeds) -> Outcome:
        try:
            return worker.tensors(self._session(as_views({name: feeds[name] for name in self._inputs})))
        except Exception as error:
            cause = error.__cause__ or error
            return RunError(_cause(str(cause) or type(cause).__name__))


def _cause(message: str) -> str:
    """A runtime's message, without its status codes and the places in its source."""
    text = " ".join(message.split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned.*?Status Message: ", "", text)
    return re.sub(r"\S*/\S+\.(cc|h):\d+ .*?\)( const)?( \[with .*?\])? ", "", text)[:240]

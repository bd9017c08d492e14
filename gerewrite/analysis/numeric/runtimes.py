"""Runs a throwaway model, in onnxruntime or in ONNX's reference evaluator."""

from __future__ import annotations

import functools
import importlib.util
import itertools
import re
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Protocol

from gerewrite.analysis.numeric import worker
from gerewrite.analysis.numeric.mapped import Feeds, as_views
from gerewrite.analysis.numeric.process import WORKER, RunError
from gerewrite.analysis.numeric.worker import Limits
from gerewrite.ir.desc import Array

if TYPE_CHECKING:
    import onnx

_LOADING = Limits(seconds=300)
_numbers = itertools.count()


class Runner(Protocol):
    """A loaded model."""

    def __call__(self, feeds: Feeds, limits: Limits) -> list[Array]:
        """Its results. `feeds` may have more than its inputs. Raises `RunError`."""


@functools.cache
def onnxruntime() -> str | None:
    """Its version, or None if it is not installed. Only the worker imports it."""
    try:
        if importlib.util.find_spec("onnxruntime") is None:
            return None
        version: str | None = WORKER.call("version", limits=_LOADING)
    except (ImportError, RunError):
        return None
    return version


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


def in_onnxruntime(model: onnx.ModelProto, *, threads: int = 1) -> Runner:
    """Load a model. With `threads=0` it runs on all the cores."""
    outputs = [info.name for info in model.graph.output]
    return _InWorker(model, "load_in_onnxruntime", _keeping_casts(model).SerializeToString(), outputs, threads)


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
        self._inputs = [info.name for info in model.graph.input]
        self._number = next(_numbers)
        self._load = functools.partial(WORKER.call, method, self._number, *arguments, limits=_LOADING)
        self._generation = -1
        weakref.finalize(self, WORKER.dropped.append, self._number)
        self._call()

    def __call__(self, feeds: Feeds, limits: Limits) -> list[Array]:
        results: list[Array] = self._call({name: feeds[name] for name in self._inputs}, limits)
        return results

    def _call(self, feeds: Feeds | None = None, limits: Limits = _LOADING) -> Any:
        """Load the model if this worker does not have it, and with `feeds`, run it."""
        try:
            with WORKER.lock:
                if self._generation != WORKER.generation:
                    self._load()
                    self._generation = WORKER.generation
                return None if feeds is None else WORKER.call("run", self._number, feeds, limits=limits)
        except RunError as error:
            raise type(error)(_cause(error)) from None


class _InThisProcess:
    """It cannot be held to limits."""

    def __init__(self, model: onnx.ModelProto, numpy_ops: Mapping[str, Any]) -> None:
        from gerewrite.analysis.numeric import reference

        self._inputs = [info.name for info in model.graph.input]
        try:
            self._session = reference.load(model, numpy_ops)
        except Exception as error:
            raise RunError(_cause(error)) from None

    def __call__(self, feeds: Feeds, limits: Limits) -> list[Array]:
        try:
            return worker.tensors(self._session(as_views({name: feeds[name] for name in self._inputs})))
        except Exception as error:
            raise RunError(_cause(error.__cause__ or error)) from None


def _cause(error: BaseException) -> str:
    """A runtime's message, without its status codes and the places in its source."""
    text = " ".join(str(error).split())
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned.*?Status Message: ", "", text)
    return re.sub(r"\S*/\S+\.(cc|h):\d+ .*?\)( const)?( \[with .*?\])? ", "", text)[:240] or type(error).__name__

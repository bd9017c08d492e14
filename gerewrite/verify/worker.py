"""The process in which models run.

A kernel can crash, a Loop may never end, and a drawn size can ask for more memory than there is. None
of that may take the command with it, so models are loaded and run here, at the request of `runtimes`.
"""

from __future__ import annotations

import faulthandler
import mmap
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gerewrite.verify.mapped import Feeds, as_views

Session = Callable[[dict[str, Any]], list[Any]]


class Limits(NamedTuple):
    """When a request is given up. None is no limit."""

    seconds: float | None = None
    extra_bytes: int | None = None


class Request(NamedTuple):
    """A call of one method of `Worker`. `dropped` are sessions that nobody needs any more."""

    method: str
    arguments: tuple[Any, ...]
    limits: Limits
    dropped: list[int]


class Reply(NamedTuple):
    """The method's result, or the text of what it raised."""

    result: Any
    error: str | None = None


class Worker:
    """Holds the loaded models, each under a number."""

    def __init__(self) -> None:
        self.sessions: dict[int, Session] = {}

    def version(self) -> str | None:
        """That of onnxruntime, or None if it cannot be imported."""
        try:
            import onnxruntime
        except ImportError:
            return None
        return str(onnxruntime.__version__)

    def operators(self) -> set[tuple[str, str]]:
        """The domain and the name of each operator that onnxruntime has a definition of."""
        from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

        return {(schema.domain, schema.name) for schema in get_all_operator_schema()}

    def load_in_onnxruntime(self, number: int, model: bytes, outputs: list[str], threads: int) -> None:
        """Load a model with all optimisation off, since that is rewriting too."""
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self.sessions[number] = lambda arrays: session.run(outputs, arrays)

    def load_in_reference(self, number: int, model: bytes) -> None:
        """Load a model in the evaluator that ships with `onnx`."""
        import onnx

        from gerewrite.verify import reference

        self.sessions[number] = reference.load(onnx.ModelProto.FromString(model), {})

    def run(self, number: int, batch: list[Feeds]) -> list[Reply]:
        """The results of a loaded model on each of some inputs."""
        return [_attempt(lambda feeds: tensors(self.sessions[number](as_views(feeds))), feeds) for feeds in batch]


def tensors(results: list[Any]) -> list[Any]:
    """The results as arrays. A sequence or a map cannot be compared."""
    if not all(isinstance(result, np.ndarray | np.generic) for result in results):
        raise TypeError("a result is not a tensor")
    return [np.asarray(result) for result in results]


def serve() -> None:
    """Answer the requests on standard input until it ends."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    # What a runtime prints must not get among the replies.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    worker = Worker()
    worker.version()
    with suppress(EOFError):
        while True:
            pickle.dump(_answer(worker, pickle.load(sys.stdin.buffer)), replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()


def _answer(worker: Worker, request: Request) -> Reply:
    for number in request.dropped:
        worker.sessions.pop(number, None)
    with _deadline(request.limits.seconds), _memory_limit(request.limits.extra_bytes):
        return _attempt(getattr(worker, request.method), *request.arguments)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Reply:
    try:
        return Reply(function(*arguments))
    except Exception as error:
        cause = error.__cause__ or error
        return Reply(None, str(cause) or type(cause).__name__)


@contextmanager
def _deadline(seconds: float | None) -> Iterator[None]:
    """End the process if the block takes longer. The watchdog is a thread that needs no help from Python."""
    if seconds is not None:
        faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def _memory_limit(extra_bytes: int | None) -> Iterator[None]:
    """Have allocations fail once the block has taken that much. Only Linux can do that."""
    if extra_bytes is None or sys.platform != "linux":
        yield
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    data_pages = int(Path("/proc/self/statm").read_bytes().split()[5])
    limit = data_pages * mmap.PAGESIZE + extra_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (limit if soft == resource.RLIM_INFINITY else min(limit, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))

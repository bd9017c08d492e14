"""The process in which models run.

A kernel can crash, a Loop may never end, and a drawn size can ask for more memory than there is. None
of that may take the command with it, so models are loaded and run here, at the request of `runtimes`.
"""

from __future__ import annotations

import json
import mmap
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gerewrite.verify.runtime import narrow_types
from gerewrite.verify.runtime.mapped import Feeds, as_views

Session = Callable[[dict[str, Any]], list[Any]]
# For each value by name, its type and its shape in onnxruntime's words.
Types = dict[str, tuple[str, list[int | str | None]]]
# The first runs of a session allocate its memory and plan its reuse.
_WARM_UP = 2
# The exit status of a worker that has used up a request's time.
if sys.platform == "win32":
    OUT_OF_TIME = 124
else:
    OUT_OF_TIME = -signal.SIGPROF


class Limits(NamedTuple):
    """When a request is given up. None is no limit."""

    # CPU time, summed over the worker's threads. So it measures work, whatever the load and the number of cores.
    seconds: float | None = None
    extra_bytes: int | None = None


class Request(NamedTuple):
    """A call of one method of `Worker`. `dropped` are sessions that nobody needs any more."""

    method: str
    arguments: tuple[Any, ...]
    limits: Limits
    dropped: list[int]


class Reply(NamedTuple):
    """The method's result, or the text of what it raised; and the CPU time that it took."""

    result: Any
    error: str | None = None
    seconds: float = 0.0


class KernelCall(NamedTuple):
    """One execution of a node, by the node's name. `shapes` are those of the tensors that it gave."""

    name: str
    seconds: float
    shapes: list[tuple[int, ...]]


class Worker:
    """Holds the loaded models, each under a number."""

    def __init__(self) -> None:
        self.sessions: dict[int, Session] = {}

    def version(self) -> str | None:
        """That of onnxruntime, or None if it is not installed. One that is broken raises."""
        try:
            import onnxruntime
        except ModuleNotFoundError as error:
            if error.name != "onnxruntime":
                raise
            return None
        return str(onnxruntime.__version__)

    def operators(self) -> set[tuple[str, str]]:
        """The domain and the name of each operator that onnxruntime has a definition of."""
        from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

        return {(schema.domain, schema.name) for schema in get_all_operator_schema()}

    def load_in_onnxruntime(
        self, number: int, model: bytes, outputs: list[str], threads: int, optimized: bool
    ) -> Types:
        """Returns the types of the model's outputs. Optimisation is rewriting too, so it is off unless asked for."""
        import onnxruntime

        options = _session_options(threads, optimized=optimized)
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        self.sessions[number] = narrow_types.NarrowSession(session, outputs)
        return {each.name: (each.type, each.shape) for each in session.get_outputs()}

    def time_runs(self, paths: list[str], feeds: list[Feeds], threads: int, runs: int) -> list[list[float]]:
        """For each model, the seconds of some runs as it would be deployed: with all of onnxruntime's optimisation.

        The models take turns, so that a change in the machine's load meets them alike.
        """
        sessions = [_open(path, _session_options(threads, optimized=True)) for path in paths]
        seconds: list[list[float]] = [[] for _ in paths]
        for _ in range(_WARM_UP + runs):
            for session, arrays, times in zip(sessions, map(as_views, feeds), seconds, strict=True):
                started = time.perf_counter()
                session(arrays)
                times.append(time.perf_counter() - started)
        return [times[_WARM_UP:] for times in seconds]

    def trace_kernels(self, path: str, feeds: Feeds, threads: int, runs: int) -> list[list[KernelCall]]:
        """For each of some runs, what onnxruntime's profiler saw. Optimisation is off, so each node is one kernel."""
        options = _session_options(threads, optimized=False)
        options.enable_profiling = True
        options.profile_file_prefix = path
        loaded = _open(path, options)
        for _ in range(1 + runs):
            loaded(as_views(feeds))
        traces: list[list[KernelCall]] = [[]]
        for event in json.loads(Path(loaded.session.end_profiling()).read_bytes().decode(errors="replace")):
            if event["name"] == "model_run":
                traces.append([])
            elif event["name"].endswith("_kernel_time"):
                name = event["name"].removesuffix("_kernel_time")
                shapes = [tuple(shape) for each in event["args"]["output_type_shape"] for shape in each.values()]
                traces[-1].append(KernelCall(name, event["dur"] / 1e6, shapes))
        # The first run warms up. The last list is empty, unless the profiler's buffer ran full within that run.
        return traces[1:-1]

    def load_in_reference(self, number: int, model: bytes) -> None:
        """Load a model in the evaluator that ships with `onnx`."""
        import onnx

        from gerewrite.verify.runtime import reference

        self.sessions[number] = reference.load(onnx.ModelProto.FromString(model), {})

    def run(self, number: int, batch: list[Feeds]) -> list[Reply]:
        """The results of a loaded model on each of some inputs."""
        return [_attempt(lambda feeds: tensors(self.sessions[number](as_views(feeds))), feeds) for feeds in batch]


def _session_options(threads: int, *, optimized: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    # A thread that spins while it waits would use more CPU time on a busy machine.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def _open(path: str, options: Any) -> narrow_types.NarrowSession:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return narrow_types.NarrowSession(session, [each.name for each in session.get_outputs()])


def tensors(results: list[Any]) -> list[Any]:
    """The results as arrays. A sequence or a map cannot be compared."""
    if not all(isinstance(result, np.ndarray | np.generic) for result in results):
        raise TypeError("a result is not a tensor")
    return [np.asarray(result) for result in results]


def serve(*pipes: int) -> None:
    """Answer requests until the parent ends. `pipes` are those of the requests, of the replies, and the lifeline."""
    if sys.platform == "win32":
        import msvcrt

        pipes = tuple(msvcrt.open_osfhandle(handle, 0) for handle in pipes)
    requests, replies = os.fdopen(pipes[0], "rb"), os.fdopen(pipes[1], "wb")
    _end_with_parent(pipes[2])
    worker = Worker()
    _attempt(worker.version)
    # The parent keeps standard error only to say why a start has failed.
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    replies.write(b"\n")
    with suppress(EOFError):
        while True:
            replies.flush()
            pickle.dump(_answer(worker, pickle.load(requests)), replies, pickle.HIGHEST_PROTOCOL)


def _end_with_parent(lifeline: int) -> None:
    """End this process once the other end of that pipe is closed."""
    if sys.platform == "linux":
        import fcntl

        # The kernel then sends a signal, which also ends a call that holds the GIL.
        _let_kill(signal.SIGIO)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def _let_kill(number: int) -> None:
    """A process inherits the signals that its parent ignores or blocks."""
    signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])


def _answer(worker: Worker, request: Request) -> Reply:
    for number in request.dropped:
        worker.sessions.pop(number, None)
    started = time.process_time()
    with _deadline(request.limits.seconds), _memory_limit(request.limits.extra_bytes):
        reply = _attempt(getattr(worker, request.method), *request.arguments)
    return reply._replace(seconds=time.process_time() - started)


def _attempt(function: Callable[..., Any], *arguments: Any) -> Reply:
    try:
        return Reply(function(*arguments))
    except Exception as error:
        cause = error.__cause__ or error
        return Reply(None, str(cause) or type(cause).__name__)


@contextmanager
def _deadline(seconds: float | None) -> Iterator[None]:
    """End the process if the block takes more CPU time than that."""
    if seconds is None:
        yield
    elif sys.platform == "win32":
        # Windows has no timer of CPU time.
        end, is_done = time.process_time() + seconds, threading.Event()

        def watch() -> None:
            while not is_done.wait(0.1):
                if time.process_time() > end:
                    os._exit(OUT_OF_TIME)

        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            is_done.set()
    else:
        _let_kill(signal.SIGPROF)
        # A time of 0 would turn the timer off.
        signal.setitimer(signal.ITIMER_PROF, max(seconds, 1e-6))
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)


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

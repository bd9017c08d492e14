"""Starts the worker process when it is first needed, and again after it has died."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from typing import Any

from gerewrite.errors import RuntimeUnavailableError
from gerewrite.verify.worker import OUT_OF_TIME, Limits, Reply, Request

_PROGRAM = (
    "import json, sys; sys.path[:], pipes = json.loads(sys.argv[1]); "
    "from gerewrite.verify.worker import serve; serve(*pipes)"
)
# Idle BLAS threads spin, which would count as work.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# glibc then asks for huge pages. Otherwise a third of a run on large tensors goes to page faults.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
# The signals by which a process ends through its own fault. Any other comes from outside.
_FAULTS = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV", "SIGSYS", "SIGTRAP")
_MAX_KILLS = 3
_START_SECONDS = 300


class RunError(Exception):
    """A model does not load, or fails on these inputs."""


class CrashError(RunError):
    """The model makes the runtime's process die."""


class StallError(RunError):
    """The run did not end within its CPU time."""


class _DiedError(Exception):
    """The worker has ended, with this exit status."""

    def __init__(self, status: int) -> None:
        self.status = status
        self.is_from_outside = status < 0 and not any(-status == getattr(signal, name, None) for name in _FAULTS)
        super().__init__(signal.strsignal(-status) if status < 0 else f"exit status {status}")


class _Connection:
    """One worker, and the pipes to it. They are not its standard streams, which any start-up code may use."""

    def __init__(self) -> None:
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            # These come first, so that no pipe gets the number of a standard stream that is closed.
            stdin = theirs.enter_context(open(os.devnull, "rb"))  # noqa: PTH123
            stdout = theirs.enter_context(open(os.devnull, "wb"))  # noqa: PTH123
            self._stderr = ours.enter_context(tempfile.TemporaryFile())
            ends = []

            def pipe(mode: str) -> Any:
                reading, writing = os.pipe()
                own, other = (reading, writing) if mode == "rb" else (writing, reading)
                theirs.callback(os.close, other)
                ends.append(other)
                return ours.enter_context(os.fdopen(own, mode))

            self._requests = pipe("wb")
            self._replies = pipe("rb")
            # Nothing is written to it. The system closes it when this process ends, and the worker follows.
            self.lifeline = pipe("wb")
            self.process = _spawn(ends, stdin=stdin, stdout=stdout, stderr=self._stderr)
            self._files = ours.pop_all()
        self._is_ready = False

    def exchange(self, request: Request) -> Reply:
        """Raises `_DiedError`."""
        if not self._is_ready:
            self._await_start()
        try:
            pickle.dump(request, self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()
            reply: Reply = pickle.load(self._replies)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise _DiedError(self.process.wait()) from None
        return reply

    def close(self) -> None:
        """End the worker now, whatever it is doing."""
        self.process.kill()
        self.process.wait()
        with contextlib.suppress(OSError):
            self._files.close()

    def _await_start(self) -> None:
        """The worker writes one byte once it has imported all that it needs."""
        # Windows cannot wait for a pipe with a timeout.
        if sys.platform != "win32":
            with selectors.DefaultSelector() as selector:
                selector.register(self._replies, selectors.EVENT_READ)
                if not selector.select(_START_SECONDS):
                    raise _cannot_start(f"it does not answer within {_START_SECONDS} s")
        self._is_ready = bool(self._replies.read(1))
        if self._is_ready:
            return
        death = _DiedError(self.process.wait())
        if death.is_from_outside:
            raise death
        self._stderr.seek(0)
        last_words = self._stderr.read().decode(errors="replace").strip().splitlines()[-1:]
        raise _cannot_start(": ".join([str(death), *last_words]))


def _spawn(pipes: Sequence[int], **options: Any) -> subprocess.Popen[bytes]:
    if sys.platform == "win32":
        import msvcrt

        pipes = [msvcrt.get_osfhandle(each) for each in pipes]
        for handle in pipes:
            os.set_handle_inheritable(handle, True)
        options["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList={"handle_list": pipes})
    else:
        options["pass_fds"] = pipes
    command = [sys.executable, "-P", "-c", _PROGRAM, json.dumps([list(map(str, sys.path)), pipes])]
    environment = {"GLIBC_TUNABLES": _HUGE_PAGES, **os.environ, **_ENVIRONMENT}
    # Ctrl-C is for the command, which then stops the worker.
    return subprocess.Popen(command, env=environment, start_new_session=True, **options)


def _cannot_start(cause: str) -> RuntimeUnavailableError:
    return RuntimeUnavailableError(
        f"cannot start the process in which models run (sys.executable is {sys.executable!r}): {cause}"
    )


class WorkerProcess:
    """One request at a time. What was loaded in an earlier `generation` has gone with that process."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.generation = 0
        self.requests = 0
        # The CPU time of all the requests that were answered.
        self.seconds = 0.0
        # Finalisers add to this at any moment, so it is only ever appended to and popped from.
        self.dropped: list[int] = []
        self._connection: _Connection | None = None

    def start(self) -> subprocess.Popen[bytes]:
        """Start it if it is not running. This does not wait, so its imports overlap with the caller's work."""
        return self._connect().process

    def call(self, method: str, *arguments: Any, limits: Limits, prepare: Callable[[], None] = lambda: None) -> Any:
        """Have the worker run one of its methods. `prepare` is called before each attempt, to load what it needs.

        Raises `RunError` for a fault of the model, and `RuntimeUnavailableError` for one of the machine.
        """
        kills = 0
        has_crashed = False
        with self.lock:
            while True:
                prepare()
                try:
                    return self._attempt(method, arguments, limits)
                except _DiedError as death:
                    if death.status == OUT_OF_TIME and limits.seconds is not None:
                        raise StallError(f"it does not end within {limits.seconds:.0f} s of CPU time") from None
                    if death.is_from_outside:
                        kills += 1
                    # Only a crash that a new process repeats is this request's doing.
                    elif has_crashed:
                        raise CrashError(f"the runtime crashes: {death}") from None
                    else:
                        has_crashed = True
                    if kills == _MAX_KILLS:
                        raise RuntimeUnavailableError(
                            f"the process in which models run was ended from outside {kills} times in a row ({death}); "
                            "the machine may be out of memory"
                        ) from None

    def stop(self) -> None:
        """End it now, whatever it is doing."""
        if (connection := self._disown()) is not None:
            connection.close()

    def after_fork(self) -> None:
        """A forked child must not talk to its parent's worker, nor keep it alive."""
        self.lock = threading.RLock()
        if (connection := self._disown()) is not None:
            connection.lifeline.close()

    def _connect(self) -> _Connection:
        with self.lock:
            if self._connection is None:
                if not sys.executable or getattr(sys, "frozen", False):
                    raise _cannot_start("set it to the path of a Python interpreter")
                try:
                    self._connection = _Connection()
                except OSError as error:
                    raise _cannot_start(error.strerror or str(error)) from None
            return self._connection

    def _attempt(self, method: str, arguments: tuple[Any, ...], limits: Limits) -> Any:
        self.requests += 1
        dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
        try:
            reply = self._connect().exchange(Request(method, arguments, limits, dropped))
        except BaseException:
            self.stop()
            raise
        self.seconds += reply.seconds
        if reply.error is not None:
            raise RunError(reply.error)
        return reply.result

    def _disown(self) -> _Connection | None:
        connection, self._connection = self._connection, None
        self.generation += 1
        return connection


WORKER = WorkerProcess()
atexit.register(WORKER.stop)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=WORKER.after_fork)

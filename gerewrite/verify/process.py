"""Starts the worker process when it is first needed, and again after it has died."""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from typing import Any

from gerewrite.verify.worker import Limits, Reply, Request

_PROGRAM = "import sys; sys.path[:] = sys.argv[1:]; from gerewrite.verify.worker import serve; serve()"


class RunError(Exception):
    """A model does not load, or fails on these inputs."""


class CrashError(RunError):
    """The runtime's process died."""


class StallError(RunError):
    """The run did not end in time."""


class WorkerProcess:
    """One request at a time. What was loaded in an earlier `generation` has gone with that process."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.generation = 0
        self.requests = 0
        # Finalisers add to this at any moment, so it is only ever appended to and popped from.
        self.dropped: list[int] = []
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        """Start it if it is not running. This does not wait, so its imports overlap with the caller's work."""
        with self.lock:
            if self._process is None:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _PROGRAM, *map(str, sys.path)],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    # Ctrl-C is for the command, which then stops the worker.
                    start_new_session=True,
                )
            return self._process

    def call(self, method: str, *arguments: Any, limits: Limits) -> Any:
        """Have the worker run one of its methods. Raises `RunError` for whatever goes wrong there."""
        with self.lock:
            process, started = self.start(), time.monotonic()
            assert process.stdin is not None
            assert process.stdout is not None
            self.requests += 1
            dropped = [self.dropped.pop() for _ in range(len(self.dropped))]
            try:
                pickle.dump(Request(method, arguments, limits, dropped), process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
                reply: Reply = pickle.load(process.stdout)
            except (EOFError, OSError, pickle.UnpicklingError):
                self.stop()
                raise _death(process.returncode, time.monotonic() - started, limits) from None
            except BaseException:
                self.stop()
                raise
        if reply.error is not None:
            raise RunError(reply.error)
        return reply.result

    def stop(self) -> None:
        """End it now, whatever it is doing."""
        process = self._process
        self.disown()
        if process is not None:
            process.kill()
            # Leaving the block closes its pipes and waits for it.
            with contextlib.suppress(OSError), process:
                pass

    def disown(self) -> None:
        """Forget it without ending it."""
        self._process = None
        self.generation += 1

    def after_fork(self) -> None:
        """A forked child must not talk to its parent's worker."""
        self.lock = threading.RLock()
        self.disown()


def _death(status: int, seconds: float, limits: Limits) -> RunError:
    if limits.seconds is not None and seconds >= limits.seconds:
        return StallError(f"it does not end within {limits.seconds:.0f} s")
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    return CrashError(f"the runtime crashes: {how}")


WORKER = WorkerProcess()
atexit.register(WORKER.stop)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=WORKER.after_fork)

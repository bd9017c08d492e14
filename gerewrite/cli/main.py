"""The entry point: runs a command, and turns its errors into a message and an exit status."""

from __future__ import annotations

import contextlib
import gc
import importlib
import json
import os
import signal
import sys
import threading
import traceback
import warnings
from argparse import Namespace
from collections.abc import Iterator, Sequence
from typing import Any

from gerewrite import registrations
from gerewrite.cli.arguments import build_parser, keywords_of
from gerewrite.cli.output import Result, Stream, say
from gerewrite.errors import GerewriteError, GerewriteWarning, PassError, WriteError
from gerewrite.files import read_log
from gerewrite.ir.bulk import bulk_work


def run() -> int:
    """The console script. What is still in memory at the end is left to the operating system to free."""
    with bulk_work():
        status = main()
        gc.freeze()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    out: Any = Stream(sys.stdout)
    errors: Any = Stream(sys.stderr)
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(errors):
        try:
            status = _run_command(argv)
        finally:
            out.flush()
        # A reader that has seen enough closes the pipe, as `head` does.
        if out.failure is None or isinstance(out.failure, BrokenPipeError):
            return status
        say(f"gerewrite: error: cannot write to standard output: {out.failure.strerror}")
        return status or WriteError.exit_status


@registrations.run()
def _run_command(argv: Sequence[str] | None) -> int:
    parser = build_parser()
    if "_ARGCOMPLETE" in os.environ:
        from argcomplete.finders import CompletionFinder

        # It answers the shell, and exits.
        CompletionFinder()(parser)
    arguments = parser.parse_args(argv)
    # Whatever a plugin prints goes to standard error, so that it cannot spoil the JSON.
    quiet_stdout = contextlib.redirect_stdout(sys.stderr) if arguments.json else contextlib.nullcontext()
    try:
        with quiet_stdout, _warnings_as_notes(), _termination_as_interrupt(), read_log.recording():
            arguments.keywords = keywords_of(arguments)
            _start_worker_for(arguments)
            module, function = arguments.handler.split(".")
            with _prototypes(getattr(arguments, "prototypes", None)):
                result: Result = getattr(importlib.import_module(f"gerewrite.cli.{module}"), function)(arguments)
    except GerewriteError as error:
        show_error(error, arguments)
        result = Result(error.to_dict(), "", error.exit_status)
    except MemoryError:
        say("gerewrite: error: out of memory")
        result = Result({"error": "out of memory"}, "", 2)
    except KeyboardInterrupt:
        say("gerewrite: interrupted")
        return 130
    if arguments.json:
        say(json.dumps(result.data, indent=2, default=str), sys.stdout)
    elif result.text:
        say(result.text, sys.stdout)
    return result.status


def _start_worker_for(arguments: Namespace) -> None:
    """A command that checks numbers has its worker start up while it imports and loads. A failure shows later."""
    if "verify" in arguments.accepted and arguments.keywords.get("verify", True):
        from gerewrite.verify.process import WORKER

        with contextlib.suppress(GerewriteError):
            WORKER.start()


def show_error(error: GerewriteError, arguments: Namespace) -> None:
    """Say on standard error why a command has failed."""
    _show_plugin_traceback(error)
    say(f"gerewrite: error: {error}")
    has_an_input = isinstance(error, PassError) and getattr(error.evidence, "inputs", None)
    if has_an_input and "save_failure" in arguments.accepted and "save_failure" not in arguments.keywords:
        say("gerewrite: to replay this input, run again with --save-failure DIR")


def _show_plugin_traceback(error: GerewriteError) -> None:
    """Show the frames of a plugin's own code, if that is where the error came from."""
    from gerewrite.ir.journal import is_own_module

    cause = error.__cause__
    frames = [
        entry for entry in traceback.walk_tb(cause.__traceback__ if cause else None) if not is_own_module(entry[0])
    ]
    if frames:
        say("Traceback (most recent call last):\n" + "".join(traceback.StackSummary.extract(frames).format()).rstrip())


@contextlib.contextmanager
def _prototypes(paths: Sequence[str] | None) -> Iterator[None]:
    """Load GE prototypes for one command. Without any, the GE dialect is not even imported."""
    with contextlib.ExitStack() as stack:
        if paths:
            from gerewrite.dialects.ge.prototypes import catalog, prototype_files

            stack.enter_context(catalog.scope())
            for path in paths:
                prototype_files.load_prototypes(path)
        yield


@contextlib.contextmanager
def _warnings_as_notes() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("always", GerewriteWarning)
        show = warnings.showwarning
        said = set()

        def note(message: Any, category: Any, *args: Any, **kwargs: Any) -> None:
            if not issubclass(category, GerewriteWarning):
                show(message, category, *args, **kwargs)
            elif str(message) not in said:
                said.add(str(message))
                say(f"gerewrite: warning: {message}")

        warnings.showwarning = note
        yield


@contextlib.contextmanager
def _termination_as_interrupt() -> Iterator[None]:
    """Let `kill` and a terminal that closes clean up, as Ctrl-C does. What `nohup` has ignored stays ignored."""
    with contextlib.ExitStack() as stack:
        # Only the main thread may set handlers.
        if threading.current_thread() is threading.main_thread():
            # Windows has no SIGHUP.
            for number in (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")):
                if signal.getsignal(number) is not signal.SIG_IGN:
                    previous = signal.signal(number, signal.default_int_handler)
                    stack.callback(signal.signal, number, previous)
        yield

"""`gerewrite run`."""

from __future__ import annotations

import contextlib
import gc
import runpy
import sys
import traceback
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path

from gerewrite.cli.output import Result
from gerewrite.compat import discovery
from gerewrite.errors import UsageError
from gerewrite.files import read_log


def run(arguments: Namespace) -> Result:
    """Run a script as Python would, with our `ge` importable. The exit status is the script's."""
    script = Path(arguments.script)
    if not script.is_file():
        raise UsageError(f"{script}: {'it is not a file' if script.exists() else 'no such script'}")
    read_log.note(script, read_log.FileUse.CODE)
    status = 0
    with _as_main_program(script, arguments.arguments), discovery.registering({}), read_log.keeping_folder():
        try:
            runpy.run_path(arguments.script, run_name="__main__")
        except SystemExit as exit:
            status = _exit_status(exit)
        except Exception as error:
            _print_traceback(error, arguments.script)
            status = 1
    return Result({"script": arguments.script, "status": status}, "", status)


@contextlib.contextmanager
def _as_main_program(script: Path, arguments: Sequence[str]) -> Iterator[None]:
    argv, path, thresholds = sys.argv, list(sys.path), gc.get_threshold()
    # Commands hold the cycle collector back, but a script may run for long. These are Python's own thresholds.
    gc.set_threshold(700, 10, 10)
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        yield
    finally:
        sys.argv = argv
        sys.path[:] = path
        gc.set_threshold(*thresholds)


def _exit_status(exit: SystemExit) -> int:
    if exit.code is None or isinstance(exit.code, int):
        return exit.code or 0
    print(exit.code, file=sys.stderr)
    return 1


def _print_traceback(error: Exception, script: str) -> None:
    """Leave out the frames that lead to the script."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename != script:
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)

"""Runs contenders, each in a process of its own, and times what they make."""

from __future__ import annotations

import compileall
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).parent
Command = Sequence[str | Path]
# A child's peak memory starts at its parent's, so a small process in between starts it. The kernel knows the peak
# of the largest process only; that of a contender with a worker process is found by adding them up as they run.
_LAUNCHER = """
import contextlib, json, psutil, resource, subprocess, sys, threading, time
together = 0
def watch():
    global together
    while True:
        with contextlib.suppress(psutil.Error):
            together = max(together, sum(each.memory_info().rss for each in psutil.Process().children(recursive=True)))
        time.sleep(0.05)
threading.Thread(target=watch, daemon=True).start()
started = time.perf_counter()
done = subprocess.run(sys.argv[1:], capture_output=True, text=True)
seconds, usage = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
megabytes = max(together, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)) / 1e6
print(json.dumps([seconds, usage.ru_utime + usage.ru_stime, megabytes, done.returncode, done.stdout, done.stderr]))
"""


class Run(NamedTuple):
    seconds: float
    # With that of its worker.
    cpu_seconds: float
    megabytes: float
    status: int
    output: str
    errors: str


def ours(*arguments: str | Path) -> Command:
    return ["-m", "gerewrite", *arguments]


def peer(job: str, source: Path, result: Path) -> Command:
    return [HERE / "peers.py", job, source, result]


def race(commands: Mapping[str, Command], repeat: int) -> dict[str, Run]:
    """The fastest run of each. They take turns, so that a slow spell of the machine falls on all."""
    for folder in ("gerewrite", "plugins"):  # as pip does for the peers
        compileall.compile_dir(HERE.parent / folder, quiet=2)
    best: dict[str, Run] = {}
    for _ in range(repeat):
        for name, command in commands.items():
            run = Run(*json.loads(subprocess.check_output([sys.executable, "-c", _LAUNCHER, sys.executable, *command])))
            if run.status and name.startswith("gerewrite"):
                sys.exit(f"{name} failed:\n{run.errors}")
            best[name] = min(best.get(name, run), run)
    return best


def cpu_time_ratio(before: Any, after: Any, inputs: Mapping[str, Any], *, seconds: float) -> float:
    """Of two sessions, the least CPU time of the second over that of the first. They take turns for that long."""
    best = [float("inf")] * 2
    rounds, end = 0, time.process_time() + seconds
    while rounds < 3 or time.process_time() < end:
        rounds += 1
        for side, session in enumerate((before, after)):
            started = time.process_time()
            session.run(None, inputs)
            best[side] = min(best[side], time.process_time() - started)
    return best[1] / best[0]


def verified_share(run: Run) -> float:
    """From the output of `--json`."""
    passes = json.loads(run.output)["passes"]
    return float(sum(each["verified"] for each in passes) / sum(each["applied"] for each in passes))


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in itertools.chain([head, ["---"] * len(head)], rows):
        print(f"| {' | '.join(row)} |", flush=True)

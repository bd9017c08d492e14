"""`optimize` on real models, beside the ONNX optimisers; and how fast the results run."""

import argparse
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnxruntime

from timing import ours, peer, race, table, verified_share
from workloads import EXPORTS, MODELS, download, export_feeds, feeds, filled

PEERS = ("onnxsim", "onnxsim_uncertified", "onnxslim", "onnxscript", "onnxoptimizer")
OURS = "gerewrite --no-verify"
ROUNDS = {"MiniLM": 100, "Piper": 20, "Kokoro": 4} | dict.fromkeys(EXPORTS, 4)
# One ulp in an input of Kokoro can nearly double its loudness somewhere.
ALLOWED = {"MiniLM": 1e-4, "Piper": 1e-3, "Kokoro": 1.0} | dict.fromkeys(EXPORTS, 1e-3)


def operators(graph: onnx.GraphProto) -> int:
    """Those of subgraphs too, and no Constant."""
    return sum((node.op_type != "Constant") + sum(operators(each.g) for each in node.attribute) for node in graph.node)


def session(model: Path | bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options)


def difference(model: str, expected: Any, actual: Any) -> float:
    """Relative to the largest element. Of Kokoro the loudness counts: rounding shifts its phases."""
    if expected.shape != actual.shape:
        return float("inf")
    if model == "Kokoro":
        expected, actual = (each.reshape(-1, 600).std(axis=1) for each in (expected, actual))
    return float(abs(actual - expected).max() / abs(expected).max())


def running(model: str, original: Any, path: Path) -> tuple[float, float]:
    """How far its results are from the original's; and its best time beside the original's, run in turns."""
    sessions, best = [original, session(path)], [float("inf")] * 2
    inputs = next(iter(export_feeds(original).values())) if model in EXPORTS else feeds(model)
    gap = difference(model, *(each.run(None, inputs)[0] for each in sessions))
    for _ in range(ROUNDS[model]):
        for side, each in enumerate(sessions):
            started = time.perf_counter()
            each.run(None, inputs)
            best[side] = min(best[side], time.perf_counter() - started)
    return gap, best[1] / best[0]


def rows(model: str, repeat: int, peers: Sequence[str]) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        if model in EXPORTS:
            source = filled(EXPORTS[model], Path(folder))
        else:
            source = Path(shutil.copy(download(model), folder))
        outs = {name: Path(folder, f"{name}.onnx") for name in (OURS, "gerewrite", *peers)}
        commands = {
            OURS: ours("optimize", source, "--no-verify", "-o", outs[OURS]),
            "gerewrite": ours("optimize", source, "--json", "-o", outs["gerewrite"]),
            **{name: peer(name, source, outs[name]) for name in peers},
        }
        runs, original = race(commands, repeat), session(source)
        for name, run in runs.items():
            if run.status:
                yield [model, name, "failed", *[""] * 5]
                continue
            gap, speed = running(model, original, outs[name])
            if name.startswith("gerewrite") and not gap <= ALLOWED[model]:
                sys.exit(f"{name} changed the results of {model} by {gap}")
            nodes = operators(onnx.load(outs[name]).graph)
            label = f"{name}, {verified_share(run):.1%} verified" if name == "gerewrite" else name
            ratio = run.seconds / runs[OURS].seconds
            cost = [f"{run.seconds:.1f} s", f"{ratio:.2f}", f"{run.megabytes:.0f} MB"]
            yield [model, label, *cost, f"{nodes:,}", f"{gap:.1g}", f"{speed:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, *EXPORTS], default=[*MODELS, *EXPORTS])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--repeat", type=int, default=2)
    arguments = parser.parse_args()
    head = ["Model", "Tool", "Time", "Ratio", "Peak memory", "Operators", "Difference", "Running the result"]
    table(head, (row for model in arguments.models for row in rows(model, arguments.repeat, arguments.peers)))


if __name__ == "__main__":
    main()

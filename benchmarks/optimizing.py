"""`optimize` on real models, beside the ONNX optimisers; and how fast the results run."""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from timing import ours, peer, race, table, verified_share
from workloads import MODELS, download, feeds

PEERS = ("onnxsim", "onnxslim", "onnxscript", "onnxoptimizer")
OURS = "gerewrite --no-verify"
ROUNDS = 15


def operators(graph: onnx.GraphProto) -> int:
    """Those of subgraphs too, and no Constant."""
    return sum((node.op_type != "Constant") + sum(operators(each.g) for each in node.attribute) for node in graph.node)


def session(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(str(path), options)


def agrees(model: str, expected: Any, actual: Any) -> bool:
    """Kokoro's vocoder turns rounding into shifts of phase, so there the loudness is compared, 25 ms at a time."""
    if expected.shape != actual.shape:
        return False
    if model == "Kokoro":
        expected, actual = (each.reshape(-1, 600).std(axis=1) for each in (expected, actual))
    return bool(np.allclose(actual, expected, atol=(0.1 if model == "Kokoro" else 1e-3) * abs(expected).max()))


def running(model: str, original: Any, path: Path) -> str:
    """The best time in onnxruntime beside the original's, run in turns; or what is wrong with the file."""
    try:
        sessions = [original, session(path)]
        if not agrees(model, *(each.run(None, feeds(model))[0] for each in sessions)):
            return "other values"
    except Exception:
        return "does not run"
    best, inputs = [float("inf")] * 2, feeds(model)
    for _ in range(ROUNDS // 5 if model == "Kokoro" else ROUNDS):
        for side, each in enumerate(sessions):
            started = time.perf_counter()
            each.run(None, inputs)
            best[side] = min(best[side], time.perf_counter() - started)
    return f"{best[1] / best[0]:.2f}"


def rows(model: str, repeat: int) -> Iterator[list[str]]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "model.onnx")
        source.write_bytes(download(model).read_bytes())
        outs = {name: Path(folder, f"{name}.onnx") for name in (OURS, "gerewrite", *PEERS)}
        commands = {
            OURS: ours("optimize", source, "--no-verify", "-o", outs[OURS]),
            "gerewrite": ours("optimize", source, "--json", "-o", outs["gerewrite"]),
            **{name: peer(name, source, outs[name]) for name in PEERS},
        }
        runs, original = race(commands, repeat), session(source)
        for name, run in runs.items():
            if run.status:
                yield [model, name, "failed", "", "", "", ""]
                continue
            speed = running(model, original, outs[name])
            if name.startswith("gerewrite") and not speed[0].isdigit():
                sys.exit(f"{name} on {model}: {speed}")
            nodes = operators(onnx.load(outs[name]).graph)
            label = f"{name}, {verified_share(run):.1%} verified" if name == "gerewrite" else name
            ratio = run.seconds / runs[OURS].seconds
            yield [model, label, f"{run.seconds:.1f} s", f"{ratio:.2f}", f"{run.megabytes:.0f} MB", f"{nodes:,}", speed]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--repeat", type=int, default=2)
    arguments = parser.parse_args()
    head = ["Model", "Tool", "Time", "Ratio", "Peak memory", "Operators", "Running the result"]
    table(head, [row for model in arguments.models for row in rows(model, arguments.repeat)])


if __name__ == "__main__":
    main()

"""`optimize` with all its checks on a large mixture of experts, beside the ONNX optimisers."""

import argparse
import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx

from optimizing import PEERS, operators, session
from timing import ours, peer, race, table
from workloads import make_experts

# Of the largest logit.
ALLOWED = 1e-3


def logits(path: Path) -> np.ndarray:
    """Those of three tokens after five cached ones, in a batch of two."""
    loaded, rng = session(path), np.random.default_rng(0)
    feeds = {
        "input_ids": rng.integers(1, 256, (2, 3)),
        "attention_mask": np.ones((2, 8), np.int64),
        "position_ids": np.tile(np.arange(5, 8), (2, 1)),
    }
    caches = sorted(each.name for each in loaded.get_inputs() if each.name not in feeds)
    feeds |= {name: rng.standard_normal((2, 2, 5, 16), np.float32) for name in caches}
    return np.asarray(loaded.run(["logits"], feeds)[0])


def rows(sizes: Sequence[int], peers: Sequence[str], repeat: int) -> Iterator[list[str]]:
    earlier: dict[str, float] = {}
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            source = make_experts(Path(folder, "experts.onnx"), size)
            nodes, expected = len(onnx.load(source).graph.node), logits(source)
            outs = {name: Path(folder, f"{name}.onnx") for name in ("gerewrite", *peers)}
            commands = {"gerewrite": ours("optimize", source, "--json", "-o", outs["gerewrite"])}
            runs = race(commands | {name: peer(name, source, outs[name]) for name in peers}, repeat)
            if (check := json.loads(runs["gerewrite"].output)["model_check"])["verdict"] != "equal":
                sys.exit(f"the whole model was not found equal: {check}")
            if not abs(logits(outs["gerewrite"]) - expected).max() <= ALLOWED * abs(expected).max():
                sys.exit("gerewrite changed the logits")
            for name, run in runs.items():
                if run.status:
                    yield [f"{nodes:,}", name, "failed", *[""] * 3]
                    continue
                growth = f"{run.seconds / earlier[name]:.1f}" if name in earlier else ""
                earlier[name] = run.seconds
                left = operators(onnx.load(outs[name]).graph)
                yield [f"{nodes:,}", name, f"{run.seconds:.1f} s", growth, f"{run.megabytes:.0f} MB", f"{left:,}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000, help="it is also run on a tenth of that")
    # onnxscript takes thirty times as long on ten times the nodes.
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["onnxsim_uncertified"])
    parser.add_argument("--repeat", type=int, default=1)
    arguments = parser.parse_args()
    head = ["Nodes", "Tool", "Time", "Growth", "Peak memory", "Operators"]
    table(head, rows([arguments.nodes // 10, arguments.nodes], arguments.peers, arguments.repeat))


if __name__ == "__main__":
    main()

"""Loading dumps: one of many nodes beside protobuf's own text parser, and one of weights beside reading its text."""

import random
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from google.protobuf import text_format

import gerewrite
from gerewrite import Graph, Model, op
from gerewrite.dialects.ge.schema import ModelDef

MEGABYTES = 50


def write_dump(path: Path, layers: int) -> None:
    """A network whose widths vary, so that not every desc is alike. The weights are left out, as at level 2."""
    graph, rng, width = Graph("net", dialect="ge"), random.Random(0), 8
    x = graph.add_input("x", "float32[1,8,8,8]")
    for layer in range(layers):
        before, width = width, rng.randrange(1, 64)
        x = op.Conv(x, np.zeros((width, before, 1, 1), np.float32), name=f"block{layer}/conv")
        x = op.LeakyRelu(x, alpha=rng.random(), name=f"block{layer}/act")
    options = gerewrite.DumpOptions(level=4, format="ge_proto", path=path.parent)
    Path(gerewrite.apply(Model(graph.set_outputs([x])), [], dump=options).dumps[0]).replace(path)


def time_weights(path: Path) -> None:
    """A `ge_onnx` dump that is nearly all weights, each in one long line."""
    graph, rng = Graph("net", dialect="ge"), np.random.default_rng(0)
    x = graph.add_input("x", "float32[1,512]")
    for _ in range(104):
        x = x @ rng.normal(size=(512, 512)).astype(np.float32)
    with warnings.catch_warnings(action="ignore"):
        Model(graph.set_outputs([x])).save(path, format="ge_onnx")
    started = time.perf_counter()
    path.read_text().splitlines()
    reading = time.perf_counter() - started
    gerewrite.load(path)
    ours = time.perf_counter() - started - reading
    print(f"{path.stat().st_size / 1e6:.0f} MB of weights")
    print(f"reading its lines {reading:.1f} s, gerewrite.load {ours:.1f} s: {ours / reading:.1f} times as long")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dump.txt")
        write_dump(path, 100)
        write_dump(path, 100 * MEGABYTES * 10**6 // path.stat().st_size)
        started = time.perf_counter()
        nodes = len(gerewrite.load(path).graph.get_all_nodes())
        ours = time.perf_counter() - started
        message = text_format.Parse(path.read_text(), ModelDef())
        theirs = time.perf_counter() - started - ours
        if nodes != len(message.graph[0].op):
            raise SystemExit("the two disagree on the number of nodes")
        print(f"{path.stat().st_size / 1e6:.0f} MB, {nodes:,} nodes")
        print(f"text_format {theirs:.1f} s, gerewrite.load {ours:.1f} s: {theirs / ours:.1f} times as fast")
        time_weights(Path(folder, "dump.pbtxt"))


if __name__ == "__main__":
    main()

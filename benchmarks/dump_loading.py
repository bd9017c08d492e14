"""Loading a 50 MB `ge_proto` dump: `gerewrite.load` beside protobuf's own text parser, which builds no graph."""

import random
import tempfile
import time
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


if __name__ == "__main__":
    main()

"""The time that ten times the nodes take, on graphs that are wide, deep or shared."""

import argparse
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from gerewrite import Graph, Model, Value, op
from timing import ours, race, table


def wide_concat(x: Value, nodes: int) -> Value:
    return op.Concat(*(op.Identity(x * (k + 2.0)) for k in range(nodes // 2)), axis=0)


def chain_of_concats(x: Value, nodes: int) -> Value:
    result = x
    for k in range(nodes // 2):
        result = op.Concat(result, x * (k + 2.0), axis=0)
    return result


def shared_constant(x: Value, nodes: int) -> Value:
    constant = x.graph.add_const(np.ones(3, np.float32))
    for k in range(nodes // 2):
        x = x / (constant + float(k))
    return x


def wide_split(x: Value, nodes: int) -> Value:
    parts = op.Split(op.Tile(x, [nodes, 1]), split=[2] * nodes, axis=0)
    return op.Concat(*map(op.Tanh, parts), axis=1)


CASES: dict[str, tuple[Callable[[Value, int], Value], str]] = {
    "One Concat whose inputs are each rewritten": (wide_concat, "optimize"),
    "A chain of Concats": (chain_of_concats, "optimize"),
    "One constant whose readers are all folded": (shared_constant, "optimize"),
    "`summary` of one wide Split": (wide_split, "summary"),
}


def rows(folder: Path, nodes: int) -> Iterator[list[str]]:
    """The time of a graph of a few nodes, which is that of starting, is taken off."""
    for name, (function, command) in CASES.items():
        for dialect, suffix in (("onnx", ".onnx"), ("ge", ".air")):
            commands = {}
            for count in (4, nodes // 10, nodes):
                graph, path = Graph("g", dialect), folder / f"{count}{suffix}"
                Model(graph.set_outputs([function(graph.add_input("x", "float32[2,3]"), count)])).save(path)
                output: list[str | Path] = ["-o", folder / f"out{suffix}"] if command == "optimize" else []
                commands[f"gerewrite {count}"] = ours(command, path, "--no-verify", *output)
            start, few, many = (run.seconds for run in race(commands, repeat=2).values())
            yield [
                name,
                dialect,
                f"{few - start:.2f} s",
                f"{many - start:.1f} s",
                f"{(many - start) / (few - start):.0f}",
            ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=20_000)
    nodes = parser.parse_args().nodes
    with tempfile.TemporaryDirectory() as folder:
        table(["Graph", "Dialect", f"{nodes // 10:,} nodes", f"{nodes:,} nodes", "Ratio"], rows(Path(folder), nodes))


if __name__ == "__main__":
    main()

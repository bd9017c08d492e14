"""MatMul + Add -> Gemm on a long chain."""

import argparse
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx

from timing import HERE, ours, peer, race, table, verified_share
from workloads import make_chain

FLOOR, OURS = "load, visit, save", "gerewrite --no-verify"
IN_GE = f"{OURS}, the same chain in GE"


def is_fused(path: Path, nodes: int) -> bool:
    """Whether the file is the chain, with each pair as one Gemm of the same weights."""
    graph = onnx.load(path).graph
    readers, value = {node.input[0]: node for node in graph.node}, graph.input[0].name
    for k in range(nodes // 2):
        if value not in readers or readers[value].input[1:] != [f"w{k}", f"b{k}"]:
            return False
        value = readers[value].output[0]
    return value == graph.output[0].name and Counter(node.op_type for node in graph.node) == {"Gemm": nodes // 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000)
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        long, short = (
            make_chain(Path(folder, f"{size}.onnx"), size) for size in (arguments.nodes, arguments.nodes // 10)
        )
        outs = [Path(folder, f"out{number}.onnx") for number in range(7)]
        fuse = ["--json", "--pass", "fuse_matmul_add"]
        idle = [*(f"idle_{number}" for number in range(200)), "--plugin", str(HERE / "idle_rules.py")]
        commands = {
            OURS: ours("apply", long, *fuse, "--no-verify", "-o", outs[0]),
            "onnxscript": peer("onnxscript_rule", long, outs[1]),
            "onnx-graphsurgeon": peer("graphsurgeon_loop", long, outs[2]),
            FLOOR: peer("floor", long, outs[3]),
            f"{OURS}, a tenth of the nodes": ours("apply", short, *fuse, "--no-verify", "-o", outs[4]),
            f"{OURS}, 200 idle rules": ours("apply", long, *fuse, *idle, "--no-verify", "-o", outs[5]),
            "gerewrite, verifying": ours("apply", long, *fuse, "-o", outs[6]),
        }
        in_ge = Path(folder, "chain.air")
        race({"gerewrite convert": ours("convert", long, in_ge, "--dialect", "ge", "--no-verify")}, repeat=1)
        fuse_in_ge = ours("apply", in_ge, *fuse, "--no-verify", "-o", Path(folder, "out.air"))
        runs = race({**commands, IN_GE: fuse_in_ge}, arguments.repeat)
        if json.loads(runs[IN_GE].output)["passes"][0]["applied"] != arguments.nodes // 2:
            sys.exit(f"{IN_GE} did not fuse the chain")
        for (name, command), out in zip(commands.items(), outs, strict=True):
            if runs[name].status or (
                name != FLOOR and not is_fused(out, arguments.nodes // (10 if short in command else 1))
            ):
                sys.exit(f"{name} did not fuse the chain\n{runs[name].errors}")
    rows = (
        [name, f"{run.seconds:.1f} s", f"{run.seconds / runs[OURS].seconds:.2f}", f"{run.megabytes:.0f} MB"]
        for name, run in runs.items()
    )
    table(["Contender", "Time", "Ratio", "Peak memory"], rows)
    print(f"\n{verified_share(runs['gerewrite, verifying']):.1%} of the rewrites were verified.")


if __name__ == "__main__":
    main()

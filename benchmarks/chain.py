"""MatMul + Add -> Gemm on a long chain: gerewrite beside onnxscript's rewriter, and beside doing nothing.

Each contender is a process of its own that loads, rewrites and saves. Times are ratios within one run.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

WIDTH = 4
FLOOR = """
import sys, onnx
model = onnx.load(sys.argv[1])
sum(node.op_type == "Add" for node in model.graph.node)
onnx.save(model, sys.argv[2])
"""
ONNXSCRIPT = """
import sys
from onnxscript import ir
from onnxscript.rewriter import pattern

def fits(context, x, w, b):
    return all(v.shape is not None for v in (w, b)) and len(w.shape) == 2 and list(b.shape) == [w.shape[1]]

rule = pattern.RewriteRule(lambda op, x, w, b: op.Add(op.MatMul(x, w), b), lambda op, x, w, b: op.Gemm(x, w, b), fits)
model = ir.load(sys.argv[1])
pattern.RewriteRuleSet([rule]).apply_to_model(model)
ir.save(model, sys.argv[2])
"""


def make_chain(path: Path, nodes: int) -> None:
    """Write a model of `nodes` operators, each pair with weights of its own."""
    rng, model = np.random.default_rng(0), onnx.ModelProto(ir_version=8)
    model.opset_import.add(domain="", version=17)
    graph = model.graph
    graph.name = "chain"
    for k in range(nodes // 2):
        graph.initializer.append(numpy_helper.from_array(rng.random((WIDTH, WIDTH), np.float32) / 2, f"w{k}"))
        graph.initializer.append(numpy_helper.from_array(rng.random(WIDTH, np.float32), f"b{k}"))
        graph.node.add(op_type="MatMul", name=f"matmul{k}", input=[f"x{k}", f"w{k}"], output=[f"p{k}"])
        graph.node.add(op_type="Add", name=f"add{k}", input=[f"p{k}", f"b{k}"], output=[f"x{k + 1}"])
    graph.input.append(helper.make_tensor_value_info("x0", onnx.TensorProto.FLOAT, ["N", WIDTH]))
    graph.output.append(helper.make_tensor_value_info(f"x{nodes // 2}", onnx.TensorProto.FLOAT, ["N", WIDTH]))
    onnx.save(model, path)


def main() -> None:
    """Print each contender's best time."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=100_000)
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "chain.onnx"), Path(folder, "out.onnx")
        make_chain(source, arguments.nodes)
        ours = ["-m", "gerewrite", "apply", str(source), "--pass", "fuse_matmul_add", "-o", str(result)]
        commands = {
            "onnxscript": ["-c", ONNXSCRIPT, str(source), str(result)],
            "gerewrite --no-verify": [*ours, "--no-verify"],
            "gerewrite": ours,
            "load, visit, save": ["-c", FLOOR, str(source), str(result)],
        }
        best = dict.fromkeys(commands, float("inf"))
        for _ in range(arguments.repeat):
            for name, command in commands.items():
                started = time.perf_counter()
                subprocess.run([sys.executable, *command], check=True, stdout=subprocess.DEVNULL)
                best[name] = min(best[name], time.perf_counter() - started)
                found = Counter(node.op_type for node in onnx.load(result).graph.node)
                if FLOOR not in command and found != {"Gemm": arguments.nodes // 2}:
                    sys.exit(f"{name} gave {dict(found)}")
    for name, seconds in best.items():
        print(f"{name:24}{seconds:7.2f} s{seconds / best['onnxscript']:7.2f} x onnxscript")


if __name__ == "__main__":
    main()

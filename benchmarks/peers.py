"""`python peers.py JOB IN OUT`: what the other tools do in the benchmarks. Each job imports only what it needs."""

from __future__ import annotations

import sys
from typing import Any


def floor(source: str, result: str) -> None:
    import onnx

    model = onnx.load(source)
    sum(node.op_type == "Add" for node in model.graph.node)
    onnx.save(model, result)


def onnxscript_rule(source: str, result: str) -> None:
    from onnxscript import ir
    from onnxscript.rewriter import pattern

    def fits(context: Any, x: Any, w: Any, b: Any) -> bool:
        return all(v.shape is not None for v in (w, b)) and len(w.shape) == 2 and list(b.shape) == [w.shape[1]]

    rule = pattern.RewriteRule(
        lambda op, x, w, b: op.Add(op.MatMul(x, w), b), lambda op, x, w, b: op.Gemm(x, w, b), fits
    )
    model = ir.load(source)
    pattern.RewriteRuleSet([rule]).apply_to_model(model)
    ir.save(model, result)


def graphsurgeon_loop(source: str, result: str) -> None:
    import onnx
    import onnx_graphsurgeon as gs

    graph = gs.import_onnx(onnx.load(source))
    for node in graph.nodes:
        if node.op == "Add" and node.inputs[0].inputs and (product := node.i()).op == "MatMul":
            node.op, node.inputs = "Gemm", [*product.inputs, node.inputs[1]]
            product.outputs.clear()
    onnx.save(gs.export_onnx(graph.cleanup()), result)


def onnxsim(source: str, result: str) -> None:
    import onnx
    from onnxsim import simplify

    onnx.save(simplify(source)[0], result)


def onnxsim_uncertified(source: str, result: str) -> None:
    import onnx
    from onnxsim import simplify

    onnx.save(simplify(source, certify=False)[0], result)


def onnxslim(source: str, result: str) -> None:
    from onnxslim import slim

    slim(source, result)


def onnxscript(source: str, result: str) -> None:
    from onnxscript import ir, optimizer

    ir.save(optimizer.optimize(ir.load(source)), result)


def onnxscript_for_ort(source: str, result: str) -> None:
    from onnxscript import ir
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    ir.save(optimize_for_ort(ir.load(source))[0], result)


def onnxruntime_transformers(source: str, result: str) -> None:
    """It has to be told a family, and has none for Llama. Its own converter for Llama says GPT-2."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(source, model_type="gpt2", num_heads=9, hidden_size=576, opt_level=0).save_model_to_file(result)


def onnxoptimizer(source: str, result: str) -> None:
    import onnx
    from onnxoptimizer import optimize

    onnx.save(optimize(onnx.load(source)), result)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])

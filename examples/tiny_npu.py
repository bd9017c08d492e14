"""A target for an imagined small NPU.

gerewrite check model.onnx --plugin examples/tiny_npu.py --target tiny-npu
gerewrite optimize model.onnx -o npu.onnx --plugin examples/tiny_npu.py --target tiny-npu --assume usual
"""

import math

from gerewrite import Node, Objection, Target, Value, custom_op, decline, hookimpl, node_rule, one_of, op, require, rule

OPERATORS = """
    Add Sub Mul Div Max Min Sqrt Exp Log Tanh Sigmoid Relu Equal Less Not Cast
    MatMul Conv MaxPool AveragePool ReduceSum ReduceMax Softmax
    Reshape Transpose Concat Slice Gather Shape Unsqueeze Squeeze Identity tiny::Gelu
""".split()
LARGEST_KERNEL = 7


@custom_op(domain="tiny")
def Gelu(x: Value) -> Value:
    """The NPU's own GELU. The body tells the checks, and onnxruntime, what it computes."""
    return 0.5 * x * (1.0 + op.Erf(x / math.sqrt(2.0)))


def limits(node: Node) -> Objection | None:
    """Why the NPU does not take a node, although it has the operator."""
    if node.type == "Softmax" and node.attrs.get("axis", -1) not in (-1, (node.outputs[0].rank or 0) - 1):
        return Objection("it ignores the axis, and takes the last", "misread")
    if node.type == "Conv" and max(node.attrs.get("kernel_shape", [1])) > LARGEST_KERNEL:
        return Objection(f"a kernel larger than {LARGEST_KERNEL} runs on the host", "advice")
    return None


@node_rule(op.Softmax)
def softmax_on_the_last_axis(node: Node) -> Value:
    """Swap the axis of a Softmax with the last one, and back."""
    call = node.portable(op.Softmax)
    x = node.in_ports[0].value
    if call is None or x.rank is None:
        decline("its axis is not known")
    require(call.attrs["axis"] not in (-1, x.rank - 1), "it is on the last axis already")
    swap = list(range(x.rank))
    swap[call.attrs["axis"]], swap[-1] = swap[-1], swap[call.attrs["axis"]]
    return op.Transpose(op.Softmax(op.Transpose(x, perm=swap), axis=-1), perm=swap)


@rule(lambda x: one_of(op.Gelu(x), x * (op.Erf(x / math.sqrt(2.0)) + 1.0) * 0.5))
def use_own_gelu(x: Value) -> Value:
    """The NPU has no Erf, but most are a part of a GELU."""
    fused: Value = Gelu(x)
    return fused


@hookimpl
def add_targets() -> list[Target]:
    return [
        Target(
            "tiny-npu",
            "An imagined small NPU",
            opset=13,
            operators=OPERATORS,
            max_rank=4,
            limits=[limits],
            rules=[softmax_on_the_last_axis, use_own_gelu],
            notes=lambda graph, context: ["next: tinyc MODEL.onnx"],
        )
    ]

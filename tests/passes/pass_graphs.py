"""The built-in passes by name, and parts of the graphs that their tests build."""

import math

import numpy as np

from gerewrite import Target, op
from gerewrite.plugins.registry import Registry

PASSES = {each.item.name: each.item for each in Registry().hooked if each.plugin == "gerewrite_passes"}

# These write onnxruntime's operators, and so run only for that target.
FOR_ONNXRUNTIME = {name for name in PASSES if "multi_head" in name or "skip" in name or name == "fuse_biased_gelu"}
FOR_ASCEND = {"fuse_add_rms_norm", "fuse_swiglu", "unflatten_batched_matmul", "move_hidden_rows_after_attention"} | {
    name for name in PASSES if "into_ascend" in name
}


# onnxruntime is slower with what these write, so they are for other backends.
FOR_OTHERS = {"fuse_swish", "fuse_group_norm"}
BACKEND = Target("backend")


def target_of(name):
    if name in FOR_OTHERS:
        return BACKEND
    if name in FOR_ASCEND or name == "list_summed_axes":
        return "ascend"
    return "onnxruntime" if name in FOR_ONNXRUNTIME else "onnx"


def opset_of(name):
    """An opset that has what a transformer fusion writes; None for the other passes."""
    if name.endswith("into_ascend_norm") or name == "list_summed_axes":
        return 18
    if name == "fuse_skip_layer_norm":
        return 16
    words = ("attention", "rota", "fuse_swish", "skip", "biased", "group_norm")
    return 24 if any(word in name for word in words) else None


def w(*shape):
    return np.random.default_rng(len(shape) + math.prod(shape)).uniform(0.5, 2, shape).astype("f")


def x(b, dims="N,3,4", name="x", dtype="float32"):
    return b.input(name, f"{dtype}[{dims}]")


def size(value, axis):
    return op.Unsqueeze(op.Gather(op.Shape(value), axis), axes=[0])


def batch_norm(value, channels):
    return op.BatchNormalization(value, w(channels), w(channels) - 1, w(channels) / 2, w(channels) + 1, epsilon=0.01)


def t(value, *perm):
    return op.Transpose(value, perm=perm)


def normalized(value):
    return value / op.Sqrt(op.ReduceMean(value**2, axes=[-1]) + 1e-3)


def npu_norm(value):
    return op.onnx.domain("npu").NPURmsNorm(value, np.ones(value.shape[-1], value.dtype))[0]


def branching(b):
    value, branches = x(b), {}
    for role, function in (("then_branch", op.Tanh), ("else_branch", op.Neg)):
        with b.subgraph(role) as branches[role]:
            branches[role].set_outputs([function(value if b.dialect == "onnx" else x(b, name=f"{role}_x"))])
    return op.onnx.If(b.const(True), **branches) if b.dialect == "onnx" else op.ge.If(b.const(True), value, **branches)


def with_dead_code(b):
    op.Exp(x(b))
    return op.Tanh(x(b))


def beside_a_data_edge(b):
    first = op.ge.Relu(x(b))
    second = op.Tanh(first)
    b.graph.add_control_edge(first.producer, second.producer)
    return second


def summarized(b):
    op.ge.Summary(x(b), outputs=0)
    return op.Tanh(x(b))


def image(b):
    return x(b, "N,4,5,5")


def small(b, dtype="uint8"):
    return x(b, "N,2,4,4", dtype=dtype)


def integer_conv(b, fill, *zero_points):
    padded = op.Pad(small(b), [0, 0, 1, 0, 0, 0, 1, 2], np.uint8(fill).reshape(()))
    filters = np.arange(8, dtype="uint8").reshape(1, 2, 2, 2)
    return op.onnx.ConvInteger(padded, filters, *(np.array(each, "uint8") for each in zero_points))


def framed(value, *fill):
    return op.Pad(value, [0, 0, 1, 0, 0, 0, 1, 1], *fill)


def overwritten(b, start=0):
    rows = op.Range(start, op.Gather(op.Shape(x(b)), 0), 1)
    updates = x(b, name="new") if start == 0 else op.Slice(x(b, name="new"), [start], [2**40])
    return op.Tanh(op.onnx.ScatterND(x(b), op.Unsqueeze(rows, axes=[-1]), updates))


def sequence(b):
    return op.onnx.SequenceConstruct(x(b), x(b, name="y"))


def at(tensors, position):
    return op.onnx.SequenceAt(tensors, np.array(position))


def attend(b, axis=2):
    def repeated(name):
        wide = op.Expand(op.Unsqueeze(x(b, "1,2,3,4", name), axes=[2]), [1, 2, 2, 3, 4])
        return op.Reshape(wide, [1, 4, 3, 4] if axis == 2 else [1, 2, 6, 4])

    return op.onnx.Attention(x(b, "1,4,3,4", "q"), repeated("k"), repeated("v"), outputs=1)


def rotated(b, cut=2):
    value = x(b, "N,2,S,4")
    cos, sin = (op.Unsqueeze(op.Concat(*[x(b, "N,S,2", name)] * 2, axis=-1), axes=[1]) for name in ("cos", "sin"))
    low, high = op.Slice(value, [0], [cut], [3]), op.Slice(value, [cut], [2**63 - 1], [-1])
    return value * cos + op.Concat(-high, low, axis=-1) * sin


def in_groups(b, groups, back=(1, 4, 2, 3)):
    """A GroupNorm without its gain, as PyTorch exports it."""
    grouped = op.Reshape(x(b, "1,4,2,3"), [1, groups, -1])
    return op.Reshape(op.InstanceNormalization(grouped, w(groups), w(groups) - 1), list(back))


def written_out_layer_norm(value):
    centred = value - op.ReduceMean(value, axes=[-1])
    return centred / op.Sqrt(op.ReduceMean(centred**2, axes=[-1]) + 1e-3) * w(4) + (w(4) - 1)

"""Every built-in pass under `check_pass`, from graphs on which it must fire; and what `optimize` makes of those."""

import math

import numpy as np
import pytest

import gerewrite
from gerewrite import op
from gerewrite.pipeline.plugins import Registry
from gerewrite.testing import check_pass
from gerewrite.testing.graph_sources import model_of
from helpers import ops

PASSES = {each.item.name: each.item for each in Registry().hooked if each.plugin == "gerewrite_passes"}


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


# For each pass: graphs on which it fires, each with the ONNX operators that `optimize` leaves, or None.
CASES = {
    "insert_abs": [(lambda b: x(b) + w(4), None)],
    "remove_abs": [(lambda b: x(b) + op.Abs(b.const(w(4))), None)],
    "remove_dead_code": [(with_dead_code, "Tanh")],
    "remove_summaries": [(summarized, None)],
    "remove_idle_control_edges": [(beside_a_data_edge, None)],
    "remove_tensor_moves": [(lambda b: op.Tanh(op.ge.TensorMove(op.Relu(x(b)))), None)],
    "spread_formats": [(lambda b: op.Conv(op.Tanh(image(b)), w(2, 4, 1, 1)), None)],
    "inline_constant_branches": [(branching, "Tanh")],
    "fold_constants": [
        (lambda b: x(b) * op.Exp(t(b.const(w(4, 3)), 1, 0)), "Mul"),
        (lambda b: x(b) + op.ReduceSum(op.Expand(b.const(w(4)), [900, 4]), axes=[0]), "Add"),
    ],
    "fold_shapes": [(lambda b: op.Expand(x(b, "1", "y"), size(x(b), 1) * 2), "Expand")],
    "merge_equal_shapes": [
        (lambda b: (op.Neg(size(x(b), 0)), op.Abs(size(op.Tanh(x(b)), 0) - 9)), "Shape Gather Neg Sub Abs")
    ],
    "merge_shape_reads": [
        (
            lambda b: op.Concat(
                *(op.Unsqueeze(op.Gather(s, k), axes=[0]) for s in [op.Shape(x(b, "N,M,4"))] for k in (1, 0)), axis=0
            ),
            "Shape Gather",
        )
    ],
    "merge_equal_constants": [(lambda b: (x(b) + w(4)) * w(4), "Add Mul")],
    "merge_common_subexpressions": [
        (lambda b: op.Tanh(x(b) * x(b, "4", "y")) - op.Tanh(x(b, "4", "y") * x(b)), "Mul Tanh Sub")
    ],
    "remove_no_ops": [
        (lambda b: op.Tanh(op.Neg(op.Neg(op.Identity(x(b)) * 1 + 0))), "Tanh"),
        (lambda b: op.Relu(op.Relu(op.Slice(op.Reshape(x(b), [0, 3, 4]), [0], [9], [1]))), "Relu"),
        (lambda b: op.Tanh(op.Where(b.const(True), op.Pad(x(b), [0] * 6), 0.0)), "Tanh"),
    ],
    "remove_needless_broadcasts": [(lambda b: x(b) + op.Expand(x(b, "4", "y"), [3, 4]), "Add")],
    "fold_reshape_targets": [(lambda b: op.Reshape(x(b), op.Concat(np.array([12]), size(x(b), 0), axis=0)), "Reshape")],
    "merge_reshapes": [
        (lambda b: op.Reshape(op.Unsqueeze(op.Flatten(x(b)), axes=[0]), [-1, 6]), "Reshape"),
        (lambda b: op.Unsqueeze(op.Unsqueeze(x(b, "N,M"), axes=[0]), axes=[2]), "Unsqueeze"),
    ],
    "cancel_reshapes": [(lambda b: op.Squeeze(op.Tanh(op.Unsqueeze(x(b), axes=[1])), axes=[1]), "Tanh")],
    "resolve_cast_like": [(lambda b: op.onnx.CastLike(x(b), x(b, "1", "y", "float64")), "Cast")],
    "merge_casts": [(lambda b: op.Cast(op.Cast(x(b, dtype="int32"), to=np.int64), to=np.float32), "Cast")],
    "merge_slices": [
        (lambda b: op.Slice(op.Slice(x(b, "N,9"), [-1], [-99], [1], [-2]), [1], [4], [1], [2]), "Slice"),
        (lambda b: op.Slice(op.Slice(x(b), [1], [99], [0]), [1, 0], [3, 2], [0, -1]), "Slice"),
    ],
    "merge_concats": [
        (lambda b: op.Concat(op.Concat(x(b), x(b, "N,1,4", "y"), axis=1), x(b, "N,0,4", "z"), x(b), axis=-2), "Concat")
    ],
    "merge_clips": [
        (lambda b: op.Clip(op.Relu(x(b)), -1.0, 2.0), "Clip"),
        (lambda b: op.Clip(op.Clip(x(b), -1.0, 0.5), 1.0, 2.0), "Clip"),
    ],
    "merge_expands": [(lambda b: op.Expand(op.Expand(x(b, "N,1"), [1, 4]), [2, 1, 1]), "Expand")],
    "merge_transposes": [(lambda b: t(t(x(b), 1, 2, 0), 0, 2, 1), "Transpose")],
    "move_transposes": [
        (lambda b: t(op.Relu(t(x(b), 0, 2, 1) * w(3) + t(x(b, name="y"), 0, 2, 1)), 0, 2, 1), "Mul Add Relu"),
        (lambda b: t(op.Softmax(t(x(b), 1, 2, 0), axis=0), 2, 0, 1), "Softmax"),
    ],
    "sink_transposes": [(lambda b: t(x(b), 1, 2, 0) - t(x(b, name="y"), 1, 2, 0), "Sub Transpose")],
    "fold_transposes_into_gemm": [(lambda b: t(x(b, "3,N"), 1, 0) @ x(b, "3,2", "y"), "Gemm")],
    "fuse_matmul_add": [(lambda b: w(2) + x(b, "N,3") @ w(3, 2), "Gemm")],
    "fuse_gemm_addend": [(lambda b: x(b, "N,3") @ w(3, 2) + x(b, "N,1", "y"), "Gemm")],
    "fold_into_gemm": [
        (lambda b: batch_norm(op.Gemm(x(b, "N,3"), w(2, 3), w(1), alpha=0.5, beta=3.0, transB=1), 2), "Gemm"),
        (lambda b: x(b) @ w(4, 2) / w(2), "MatMul"),
    ],
    "fold_into_conv": [
        (lambda b: batch_norm(op.Conv(image(b), w(2, 2, 3, 3), group=2), 2), "Conv"),
        (
            lambda b: w(6, 1, 1) - op.ConvTranspose(image(b), w(4, 3, 2, 2), w(6), group=2) * w(1, 6, 1, 1),
            "ConvTranspose",
        ),
    ],
    "fold_scale_before_conv": [
        (lambda b: op.Conv(image(b) * w(4, 1, 1), w(6, 2, 3, 3), group=2, pads=[1] * 4), "Conv")
    ],
    "fold_pad_into_conv": [
        (lambda b: op.Conv(op.Pad(image(b), [0, 0, 1, 0, 0, 0, 2, 3]), w(2, 4, 3, 3), pads=[0, 1, 1, 0]), "Conv")
    ],
    "fuse_layer_norm": [
        (
            lambda b: normalized(x(b) - op.ReduceMean(x(b), axes=[-1])) * x(b, "4", "g") + w(1, 1, 4),
            "LayerNormalization",
        )
    ],
    "fuse_rms_norm": [(lambda b: w(4) * normalized(x(b)), "RMSNormalization")],
    "fold_into_norm": [(lambda b: op.LayerNormalization(x(b), w(4), w(4)) * w(4) + 2, "LayerNormalization")],
    "fuse_gelu": [(lambda b: 0.5 * x(b) * (1 + op.Erf(x(b) * math.sqrt(0.5))), "Gelu")],
    "fuse_tanh_gelu": [
        (lambda b: 0.5 * x(b) * (1 + op.Tanh(math.sqrt(2 / math.pi) * (x(b) + 0.044715 * x(b) ** 3))), "Gelu")
    ],
    "conv1d_to_conv2d": [
        (
            lambda b: op.Conv(op.Relu(op.Conv(x(b), w(2, 3, 2), pads=[1, 0])), w(2, 2, 1), w(2)),
            "Unsqueeze Conv Relu Conv Squeeze",
        )
    ],
    "split_grouped_conv": [(lambda b: op.Conv(image(b), w(6, 2, 3, 3), w(6), group=2), "Split Conv Conv Concat")],
    "merge_parallel_matmuls": [(lambda b: (x(b) @ w(4, 2), x(b) @ w(4, 3)), "MatMul Split")],
    "split_parallel_matmuls": [
        (lambda b: op.Split(x(b) @ w(4, 5) + w(5), split=[2, 3], axis=-1), "MatMul Add MatMul Add")
    ],
    "flatten_batched_matmul": [
        (lambda b: x(b) @ w(4, 2) + w(2), "Reshape Gemm Reshape"),
        (lambda b: x(b, "N,M,4") @ w(4, 2), "Shape Gather Concat Reshape MatMul Reshape"),
    ],
    "gathers_to_split": [(lambda b: (op.Gather(x(b), -1, axis=1), op.Gather(x(b), [0, 1], axis=1)), "Split Squeeze")],
    "relu_before_concat": [(lambda b: op.Relu(op.Concat(x(b), x(b, name="y"), axis=1)), "Relu Relu Concat")],
    "parallelize_branches": [(lambda b: op.Tanh(x(b)) + op.Exp(x(b)), "Tanh Exp Add")],
    "int64_to_int32": [
        (lambda b: op.Gather(x(b), op.Cast(x(b, "2", "i", "bool"), to=np.int64) + 1, axis=1), "Cast Add Gather")
    ],
    "float32_to_float16": [(lambda b: op.Tanh(x(b) @ w(4, 2)), "Cast MatMul Tanh Cast")],
}


def test_every_pass_has_a_case():
    assert set(CASES) == set(PASSES) - {"inline_functions"}


def test_removing_a_summary_is_unverified():
    model = model_of(summarized, "ge")
    (entry,) = gerewrite.apply(model, "remove_summaries").passes
    assert (ops(model), entry.applied, entry.unverified) == (["Tanh"], 1, 1)


@pytest.mark.parametrize("name", [name for name in CASES if name != "remove_summaries"])
def test_is_sound(name):
    check_pass(PASSES[name], examples=[graph for graph, _ in CASES[name]], firings=60, seed=0)


@pytest.mark.filterwarnings("error::gerewrite.GerewriteWarning")
@pytest.mark.parametrize(
    ("name", "graph", "left"), [(name, *case) for name, cases in CASES.items() for case in cases if case[1]]
)
def test_optimize_leaves(name, graph, left):
    model = model_of(graph, "onnx", 23)
    report = gerewrite.optimize(model, [name])
    assert sorted(ops(model)) == sorted(left.split())
    assert sum(entry.unverified for entry in report.passes) == 0
    if name == "resolve_cast_like":
        return
    twin = model_of(graph, "ge")
    gerewrite.optimize(twin, [name])
    assert gerewrite.check(twin) == []

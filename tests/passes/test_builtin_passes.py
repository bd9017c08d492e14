"""Every built-in pass under `check_pass`, from graphs on which it must fire; and what `optimize` makes of those."""

import math

import attention_graphs as blocks
import numpy as np
import pytest
from pass_graphs import (
    PASSES,
    at,
    attend,
    batch_norm,
    beside_a_data_edge,
    branching,
    framed,
    image,
    in_groups,
    integer_conv,
    normalized,
    npu_norm,
    opset_of,
    overwritten,
    rotated,
    sequence,
    size,
    summarized,
    t,
    target_of,
    w,
    with_dead_code,
    written_out_layer_norm,
    x,
)

import gerewrite
from effort import effort
from gerewrite import op
from gerewrite.errors import SpellingError
from gerewrite.testing import check_pass
from gerewrite.testing.graph_sources import model_of
from helpers import ops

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
    "remove_needless_broadcasts": [
        (lambda b: x(b) + op.Expand(x(b, "4", "y"), [3, 4]), "Add"),
        (lambda b: op.Max(x(b, "N,3,1"), op.Expand(x(b, "4", "y"), [3, 4])), "Max"),
    ],
    "remove_expand_before_matmul": [(lambda b: x(b, "2,3,4") @ op.Expand(x(b, "1,4,2", "y"), [2, 1, 1]), "MatMul")],
    "remove_reshapes_around_matmul": [
        (lambda b: op.Reshape(op.Reshape(x(b), [-1, 4]) @ w(4, 2), [-1, 3, 2]), None),
        (
            lambda b: op.Reshape(
                op.Reshape(x(b, "2,3,1,4"), [6, 1, 4]) @ op.Reshape(x(b, "2,3,4,2", "y"), [6, 4, 2]), [2, 3, 1, 2]
            ),
            "MatMul",
        ),
    ],
    "remove_reshapes_around_gemm": [
        (lambda b: op.Reshape(op.Gemm(op.Reshape(x(b, "2,3,4"), [-1, 4]), w(4, 2), w(2)), [2, 3, 2]), "MatMul Add")
    ],
    "fold_cast_into_fill": [
        (lambda b: op.Cast(op.ConstantOfShape(op.Shape(x(b)), value=w(1) + 2), to=np.int32), "Shape ConstantOfShape")
    ],
    "fold_not_into_where": [(lambda b: op.Where(op.Not(x(b, "4", "c", "bool")), x(b), 1.0), "Where")],
    "fold_unsqueeze_into_reduction": [
        (lambda b: op.Unsqueeze(op.ReduceSum(x(b), axes=[1, 2], keepdims=0), axes=[-1, 1]), "ReduceSum"),
        (lambda b: op.Unsqueeze(op.ArgMax(x(b), axis=1, keepdims=0), axes=[1]), "ArgMax"),
        (lambda b: op.Unsqueeze(op.onnx.ArgMin(x(b), axis=1, keepdims=0), axes=[1]), "ArgMin"),
    ],
    "fold_squeeze_into_reduction": [(lambda b: op.Squeeze(op.ReduceMean(x(b), axes=[1]), axes=[-2]), "ReduceMean")],
    "remove_whole_scatters": [
        (overwritten, "Tanh"),
        (lambda b: op.onnx.ScatterND(x(b, "2,3"), np.array([[0], [1]]), x(b, "2,3", "y")), "Identity"),
    ],
    "unpack_sequences": [
        (lambda b: op.onnx.ConcatFromSequence(sequence(b), axis=1), "Concat"),
        (lambda b: op.onnx.ConcatFromSequence(sequence(b), axis=-1, new_axis=1), "Unsqueeze Unsqueeze Concat"),
        (
            lambda b: -at(op.onnx.SequenceErase(op.onnx.SequenceInsert(sequence(b), op.Exp(x(b)), np.array(-1))), -1),
            "Exp Neg",
        ),
        (
            lambda b: (lambda parts: at(parts, 0) - at(parts, 2))(op.onnx.SplitToSequence(x(b), axis=1, keepdims=0)),
            "Split Squeeze Squeeze Sub",
        ),
        (lambda b: at(op.onnx.SplitToSequence(x(b), np.array(3), axis=-1), 1), "Split"),
        (lambda b: x(b, dtype="int64", name="n") * op.onnx.SequenceLength(sequence(b)), "Mul"),
    ],
    "merge_extrema": [
        (lambda b: op.Max(w(4), op.Max(x(b), 1.0)), "Max"),
        (lambda b: op.Min(op.Min(x(b), 2.0), 1.0), "Min"),
    ],
    "fuse_clip": [
        (lambda b: op.Min(op.Max(x(b), -1.0), 2.0), "Clip"),
        (lambda b: op.Max(op.Min(x(b), -1.0), 2.0), "Clip"),
        (lambda b: op.Relu(op.Min(x(b), 6.0)), "Clip"),
    ],
    "fuse_hard_swish": [
        (lambda b: x(b) * op.Clip(x(b) + 3, 0, 6) / 6, "HardSwish"),
        (lambda b: op.HardSigmoid(x(b), alpha=1 / 6) * x(b), "HardSwish"),
    ],
    "fuse_hard_sigmoid": [(lambda b: op.Clip(x(b) + 3, 0, 6) / 6, "HardSigmoid")],
    "fuse_rotary_embedding": [(rotated, "RotaryEmbedding")],
    "fold_repeated_heads_into_attention": [(attend, "Attention")],
    "fuse_swish": [(lambda b: x(b) * op.Sigmoid(x(b) * 1.7), "Swish")],
    "fuse_rotated_pairs": [
        (lambda b: blocks.rotated(blocks.with_heads(b, "x"), x(b, "1,3,2", "a"), "pairs"), "Cos Sin RotaryEmbedding")
    ],
    "merge_transposed_matrices": [(lambda b: blocks.stacked_transpose(x(b, "N,4,T,4")), "Transpose")],
    "fuse_attention": [(blocks.core, "Transpose Attention")],
    "fold_cache_into_attention": [
        (lambda b: op.Attention(blocks.with_heads(b, "q"), blocks.cached(b, "k"), blocks.cached(b, "v")), "Attention")
    ],
    "fold_heads_into_attention": [
        (lambda b: blocks.joined(op.Attention(*(blocks.split(blocks.flat(b, name)) for name in "qkv"))), "Attention")
    ],
    "fold_scale_into_attention": [
        (lambda b: op.Attention(x(b, "1,2,3,4") * 0.3, *[x(b, "1,2,3,4", "k")] * 2, scale=2.0), "Attention")
    ],
    "unpack_heads": [(lambda b: blocks.first_part(x(b) @ w(4, 12)), "MatMul")],
    "fold_gather_into_matmul": [(lambda b: op.Gather(x(b) @ w(4, 6) + w(6), [4, 1], axis=-1), "MatMul Add")],
    "group_queries_of_multi_head_attention": [
        (blocks.grouped, "Reshape Transpose Reshape MultiHeadAttention Reshape Transpose Reshape")
    ],
    "fold_cache_into_multi_head_attention": [
        (
            lambda b: blocks.multi_head(blocks.flat(b, "q"), blocks.cached(b, "k"), blocks.cached(b, "v")),
            "Transpose Reshape Transpose Reshape MultiHeadAttention",
        )
    ],
    "fold_heads_into_multi_head_attention": [
        (
            lambda b: blocks.multi_head(blocks.flat(b, "q"), *(blocks.split(blocks.flat(b, name)) for name in "kv")),
            "MultiHeadAttention",
        )
    ],
    "pad_queries_of_multi_head_attention": [
        (
            lambda b: blocks.multi_head(
                blocks.flat(b, "q", 8), *(blocks.flat(b, name) for name in "kv"), x(b, "1,1,8,3", "bias")
            ),
            "Pad Pad MultiHeadAttention Slice",
        )
    ],
    "fuse_group_norm": [
        (lambda b: in_groups(b, 2) * w(4, 1, 1) + w(4, 1, 1), "GroupNormalization"),
        (lambda b: in_groups(b, 4), "InstanceNormalization"),
    ],
    "fold_into_instance_norm": [
        (lambda b: op.InstanceNormalization(x(b), w(3), -w(3)) * w(3, 1) + w(1, 3, 1), "InstanceNormalization")
    ],
    "fuse_skip_layer_norm": [(lambda b: written_out_layer_norm(x(b) + x(b, name="y")), "SkipLayerNormalization")],
    "fuse_skip_rms_norm": [
        (lambda b: op.RMSNormalization(x(b) + x(b, name="y"), w(4)), "SkipSimplifiedLayerNormalization")
    ],
    "fuse_add_rms_norm": [(lambda b: op.RMSNormalization(x(b) + x(b, name="y"), w(4)), None)],
    "unflatten_batched_matmul": [
        (
            lambda b: op.Reshape(
                op.Reshape(x(b, "2,2,3,4"), [4, 3, 4]) @ op.Reshape(x(b, "2,1,2,4,2", "y"), [4, 4, 2]), [2, 12]
            ),
            None,
        )
    ],
    "fold_casts_into_ascend_norm": [
        (lambda b: op.Cast(npu_norm(op.Cast(x(b, dtype="float16"), to="float32")), to="float16"), None)
    ],
    "fold_gain_into_ascend_norm": [(lambda b: npu_norm(x(b)) * w(1, 4), None)],
    "move_hidden_rows_after_attention": [
        (lambda b: op.Where(w(3, 1) > 1, 0.0, op.Softmax(x(b), axis=-1)) @ w(4, 2), None)
    ],
    "fuse_swiglu": [
        (lambda b: x(b) * op.Sigmoid(x(b)) * x(b, name="y"), None),
        (lambda b: (gate := x(b) @ w(4, 2)) * op.Sigmoid(gate) * (x(b) @ -w(4, 2)), None),
    ],
    "fold_repeated_heads_into_ascend_attention": [
        (lambda b: blocks.ascend_attention(b, *(blocks.fixed_repeat(blocks.with_heads(b, n, 2)) for n in "kv")), None)
    ],
    "fuse_biased_gelu": [
        (lambda b: op.Gelu(x(b) + w(4)), "BiasGelu"),
        (lambda b: op.Gelu(x(b) + w(4), approximate="tanh"), "FastGelu"),
    ],
    "fold_shift_before_conv": [
        (lambda b: op.Conv(image(b) * 0.5 - w(4, 1, 1), w(6, 2, 3, 3), group=2), "Conv"),
        (lambda b: op.Conv(batch_norm(image(b), 4), w(2, 4, 1, 1), w(2)), "Conv"),
    ],
    "fold_pad_into_conv_integer": [
        (lambda b: integer_conv(b, 0), "ConvInteger"),
        (lambda b: integer_conv(b, 7, 7, 2), "ConvInteger"),
    ],
    "fold_pad_into_average_pool": [(lambda b: op.AveragePool(framed(image(b)), kernel_shape=[3, 2]), "AveragePool")],
    "fold_pad_into_max_pool": [
        (lambda b: op.MaxPool(framed(image(b), -np.inf), kernel_shape=[3, 3], pads=[1, 1, 0, 0]), "MaxPool")
    ],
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
    "empty_top_k_to_slice": [(lambda b: op.onnx.TopK(x(b), np.int64([0]), axis=1, outputs=2), "Slice Cast")],
    "gathers_to_split": [(lambda b: (op.Gather(x(b), -1, axis=1), op.Gather(x(b), [0, 1], axis=1)), "Split Squeeze")],
    "list_summed_axes": [(lambda b: op.ReduceSum(x(b), keepdims=0), "ReduceSum")],
    "slices_to_split": [(lambda b: (op.Slice(x(b), [-1], [9], [2]), op.Slice(x(b), [0], [3], [-1])), "Split")],
    "batch_norm_between_transposes": [
        (lambda b: t(batch_norm(t(x(b), 0, 2, 1), 4), 0, 2, 1), "Mul Add"),
        (lambda b: t(op.Relu(batch_norm(t(x(b), 2, 1, 0), 3)), 1, 0, 2), "Mul Add Relu Transpose"),
    ],
    "reflecting_pad_to_slices": [
        (lambda b: op.Pad(x(b, "N,3,T"), [0, 0, 2, 0, 2, 1], mode="reflect"), "Slice Concat Slice Slice Concat")
    ],
    "split_large_pools": [(lambda b: op.MaxPool(x(b, "1,1,H,W"), kernel_shape=[16, 17]), "MaxPool MaxPool")],
    "split_large_kernels": [
        (lambda b: op.Conv(x(b, "1,1,T"), w(2, 1, 193), w(2), pads=[3, 0]), "Pad Slice Conv Slice Conv Add")
    ],
    "clamp_masks_to_float16": [(lambda b: op.Softmax(x(b) + x(b, name="y") * -1e9), "Mul Add Softmax")],
    "relu_before_concat": [(lambda b: op.Relu(op.Concat(x(b), x(b, name="y"), axis=1)), "Relu Relu Concat")],
    "parallelize_branches": [(lambda b: op.Tanh(x(b)) + op.Exp(x(b)), "Tanh Exp Add")],
    "int64_to_int32": [
        (lambda b: op.Gather(x(b), op.Cast(x(b, "2", "i", "bool"), to=np.int64) + 1, axis=1), "Cast Add Gather")
    ],
}


def test_every_pass_has_a_case():
    # One needs functions and the other a sample. Each has a file of tests.
    assert set(CASES) == set(PASSES) - {"inline_functions", "float32_to_float16"}


def test_a_summary_is_removed():
    model = model_of(summarized, "ge")
    (entry,) = gerewrite.apply(model, "remove_summaries").passes
    assert (ops(model), entry.applied, entry.verified) == (["Tanh"], 1, 1)


@pytest.mark.parametrize("name", [name for name in CASES if name != "remove_summaries"])
def test_is_sound(name):
    examples = [graph for graph, _ in CASES[name]]
    firings = effort(6, long=10) if opset_of(name) else effort(12, long=25)
    assume = "finite" if name == "move_hidden_rows_after_attention" else ()
    where = {"opset": opset_of(name), "target": target_of(name), "assume": assume}
    check_pass(PASSES[name], examples=examples, firings=firings, seed=0, **where)


@pytest.mark.filterwarnings("error::gerewrite.GerewriteWarning")
@pytest.mark.parametrize(
    ("name", "graph", "left"), [(name, *case) for name, cases in CASES.items() for case in cases if case[1]]
)
def test_optimize_leaves(name, graph, left):
    model = model_of(graph, "onnx", opset_of(name) or 23)
    report = gerewrite.optimize(model, [name], target=target_of(name), assume="names")
    assert sorted(ops(model)) == sorted(left.split())
    assert sum(entry.unverified for entry in report.passes) == 0
    try:
        twin = model_of(graph, "ge")
    except SpellingError:
        # The graph is written in ONNX's own operators.
        return
    gerewrite.optimize(twin, [name])
    assert gerewrite.check(twin) == []

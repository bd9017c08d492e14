"""For each built-in pass, a graph that is nearly one of its own, and the reason that it gives for leaving it."""

import math

import attention_graphs as blocks
import numpy as np
import pytest
from pass_graphs import (
    FOR_ASCEND,
    PASSES,
    at,
    attend,
    batch_norm,
    framed,
    image,
    in_groups,
    integer_conv,
    npu_norm,
    opset_of,
    overwritten,
    rotated,
    sequence,
    t,
    target_of,
    w,
    written_out_layer_norm,
    x,
)

import gerewrite
from gerewrite import op
from gerewrite.rewrite.rules import PatternRule, Rule
from gerewrite.testing.graph_sources import model_of


def with_other_reader(inner, outer):
    return outer(inner), op.Exp(inner)


def normalized(value, axis):
    return value / op.Sqrt(op.ReduceMean(value**2, axes=[axis]) + 1e-3)


def undecided(b):
    branches = {}
    for role, function in (("then_branch", op.Tanh), ("else_branch", op.Neg)):
        with b.subgraph(role) as branches[role]:
            branches[role].set_outputs([function(x(b))])
    return op.onnx.If(x(b, "", "c", "bool"), **branches)


def double(b):
    return x(b, dtype="float64")


RULES = {
    "inline_functions": (lambda b: op.Tanh(x(b)), "it calls no function of the model"),
    "inline_constant_branches": (undecided, "its condition is not constant"),
    "fold_constants": (lambda b: x(b, "1") + op.Expand(b.const(w(4)), [900, 4]), "the result would be larger"),
    "fold_shapes": (lambda b: op.Shape(x(b)), "known only when the model runs"),
    "merge_shape_reads": (
        lambda b: op.Concat(op.Shape(x(b)), op.Shape(x(b, "M", "y")), axis=0),
        "no one shape that it is computed from has all the sizes",
    ),
    "remove_no_ops": (lambda b: x(b, "N,1") + np.zeros(4, "f"), "the neutral operand may broadcast the other"),
    "remove_tensor_moves": (lambda b: op.Tanh(op.ge.TensorMove(x(b))), "what it copies has another owner"),
    "remove_needless_broadcasts": (
        lambda b: x(b, "4") + op.Expand(x(b, "4", "y"), [3, 4]),
        "without the Expand its result may have another shape",
    ),
    "remove_expand_before_matmul": (
        lambda b: x(b, "1,3,4") @ op.Expand(x(b, "1,4,2", "y"), [2, 1, 1]),
        "the other operand does not have the whole batch",
    ),
    "remove_reshapes_around_matmul": (
        lambda b: op.Reshape(
            op.Reshape(x(b, "2,1,3,4"), [1, 2, 3, 4]) @ op.Reshape(w(1, 2, 4, 2), [2, 1, 4, 2]), [2, 2, 3, 2]
        ),
        "the Reshapes pair the matrices differently",
    ),
    "remove_reshapes_around_gemm": (
        lambda b: op.Reshape(op.Gemm(op.Reshape(x(b, "2,3,4"), [6, 4]), w(4, 2), w(2)), [3, 2, 2]),
        "the last Reshape does not restore the batch",
    ),
    "empty_top_k_to_slice": (lambda b: op.TopK(x(b), [1], outputs=2), "its k is not a constant 0"),
    "remove_whole_scatters": (
        lambda b: op.onnx.ScatterND(x(b, "2,3"), np.array([[1], [0]]), x(b, "2,3", "y")),
        "the indices are not known to be every row in order",
    ),
    "unpack_sequences": (
        lambda b: op.onnx.SequenceLength(op.onnx.SplitToSequence(x(b))),
        "the number of parts is not fixed",
    ),
    "fold_reshape_targets": (
        lambda b: op.Reshape(x(b, "N,M"), op.Shape(t(x(b, "N,M"), 1, 0))),
        "no constant can say its target",
    ),
    "merge_reshapes": (
        lambda b: with_other_reader(op.Flatten(x(b)), lambda y: op.Unsqueeze(y, axes=[0])),
        "has other readers",
    ),
    "cancel_reshapes": (
        lambda b: op.Unsqueeze(op.Tanh(op.Unsqueeze(x(b), axes=[1])), axes=[1]),
        "the two reshapes do not undo each other",
    ),
    "resolve_cast_like": (lambda b: op.onnx.CastLike(x(b), x(b, "1", "y", "float8_e4m3fn")), "not a plain number"),
    "merge_casts": (lambda b: op.Cast(op.Cast(x(b), to=np.int32), to=np.float32), "the first Cast may lose something"),
    "fold_cast_into_fill": (
        lambda b: op.Cast(op.ConstantOfShape(op.Shape(x(b)), value=np.float32([-1])), to=np.uint8),
        "the number is out of the dtype's range",
    ),
    "fold_not_into_where": (lambda b: op.Where(x(b, "4", "c", "bool"), x(b), 1.0), "not from Not"),
    "fold_unsqueeze_into_reduction": (
        lambda b: op.Unsqueeze(op.ReduceSum(x(b), axes=[1], keepdims=0), axes=[2]),
        "the axes are not those that were reduced",
    ),
    "fold_squeeze_into_reduction": (
        lambda b: op.Squeeze(op.ReduceSum(x(b), axes=[1, 2]), axes=[2]),
        "the axes are not those that were reduced",
    ),
    "merge_slices": (
        lambda b: op.Slice(op.Slice(x(b), [-3], [99], [0]), [1], [2], [0]),
        "a bound is counted from the end, and the size is not fixed",
    ),
    "merge_concats": (
        lambda b: op.Concat(op.Concat(x(b, "2,2"), w(2, 2), axis=1), w(1, 4), axis=0),
        "the inner Concat is along another axis",
    ),
    "merge_clips": (lambda b: op.Clip(op.Relu(x(b)), x(b, "", "low")), "a bound is not one constant number"),
    "merge_extrema": (lambda b: op.Max(op.Max(x(b), w(3, 1)), w(4)), "one bound would be larger than the two"),
    "fuse_clip": (lambda b: op.Max(op.Relu(x(b)), 1.0), "the result is bounded on one side only"),
    "merge_expands": (lambda b: op.Expand(op.Expand(x(b, "1", "y"), [4]), op.Shape(x(b))), "a target is not constant"),
    "merge_transposes": (lambda b: t(op.Tanh(t(x(b), 1, 2, 0)), 0, 2, 1), "not from Transpose"),
    "move_transposes": (lambda b: t(x(b) + x(b, name="y"), 0, 2, 1), "moving it would not save a Transpose"),
    "sink_transposes": (
        lambda b: t(x(b, "2,2,2"), 1, 2, 0) - t(x(b, "2,2,2", "y"), 2, 1, 0),
        "has perm=[2, 1, 0], and the pattern has [1, 2, 0]",
    ),
    "fold_transposes_into_gemm": (
        lambda b: t(x(b, "3,N", dtype="int32"), 1, 0) @ x(b, "3,2", "y", "int32"),
        "runtimes have no Gemm for its dtype",
    ),
    "fuse_matmul_add": (lambda b: x(b) @ w(4, 2) + w(2), "operands are not matrices"),
    "fuse_gemm_addend": (lambda b: x(b, "1,3") @ w(3, 2) + x(b, "N,2", "y"), "the addend may widen the product"),
    "fold_into_gemm": (lambda b: x(b, "2,3") @ w(3, 2) * w(2, 1), "the constant is not one number per channel"),
    "fold_into_conv": (
        lambda b: with_other_reader(op.Conv(image(b), w(2, 4, 3, 3)), lambda y: batch_norm(y, 2)),
        "has other readers",
    ),
    "fold_scale_before_conv": (
        lambda b: op.Conv(image(b) * w(5), w(2, 4, 3, 3)),
        "the constant is not one number per channel",
    ),
    "fold_shift_before_conv": (
        lambda b: op.Conv(image(b) + 1, w(2, 4, 3, 3), pads=[1] * 4),
        "the padding would get the shift too",
    ),
    "fold_pad_into_conv": (lambda b: op.Conv(framed(image(b), 1.0), w(2, 4, 3, 3)), "it does not pad with zeros"),
    "fold_pad_into_conv_integer": (lambda b: integer_conv(b, 0, 7), "it does not pad with the zero point"),
    "fold_pad_into_average_pool": (
        lambda b: op.AveragePool(framed(image(b)), kernel_shape=[3, 3], pads=[1] * 4),
        "a padding of its own that it does not count",
    ),
    "fold_pad_into_max_pool": (
        lambda b: op.MaxPool(framed(image(b), 0.0), kernel_shape=[3, 3]),
        "the padding may be the maximum",
    ),
    "fuse_layer_norm": (
        lambda b: normalized(x(b) - op.ReduceMean(x(b), axes=[1]), 1),
        "the axes are not the last ones",
    ),
    "fuse_rms_norm": (lambda b: normalized(x(b, "2,N"), -1), "the normalised sizes are not fixed"),
    "fold_into_norm": (
        lambda b: op.LayerNormalization(x(b), w(4)) * w(3, 1),
        "the other operand varies along an axis that is not normalised",
    ),
    "fuse_gelu": (lambda b: 0.5 * x(b) * (1 + op.Erf(x(b) * 0.7)), "is 0.7; the pattern has 0.707"),
    "fuse_tanh_gelu": (
        lambda b: 0.5 * double(b) * (1 + op.Tanh(math.sqrt(2 / math.pi) * (double(b) + 0.044715 * double(b) ** 3))),
        "runtimes have no Gelu for its dtype",
    ),
    "fuse_hard_swish": (lambda b: x(b) * op.HardSigmoid(x(b)), "has alpha=0.2"),
    "fuse_hard_sigmoid": (lambda b: op.Clip(x(b) + 3, 0, 5) / 6, "is 5.0; the pattern has 6"),
    "fuse_rotary_embedding": (lambda b: rotated(b, cut=1), "neither the two halves of the operand"),
    "fold_repeated_heads_into_attention": (lambda b: attend(b, axis=3), "more than the heads is repeated"),
    "fuse_swish": (lambda b: x(b) * op.Sigmoid(x(b) * w(4)), "alpha is not one number"),
    "fuse_rotated_pairs": (
        lambda b: blocks.rotated(blocks.with_heads(b, "x"), x(b, "1,3,1", "a"), "pairs"),
        "neither the two halves of one operand",
    ),
    "merge_transposed_matrices": (
        lambda b: op.Reshape(t(op.Reshape(x(b, "2,2,3,4"), [4, 4, 3]), 0, 2, 1), [2, 2, 4, 3]),
        "the Reshapes may change the matrices",
    ),
    "fuse_attention": (lambda b: blocks.core(b, scale=-1.0), "the scale is not positive"),
    "fold_cache_into_attention": (
        lambda b: op.Attention(blocks.with_heads(b, "q"), blocks.cached(b, "k"), blocks.cached(b, "v"), is_causal=1),
        "is_causal would count the cached tokens",
    ),
    "fold_heads_into_attention": (
        lambda b: op.Attention(blocks.split(blocks.flat(b, "q")), *[blocks.with_heads(b, "k")] * 2),
        "not all of its operands were split",
    ),
    "fold_scale_into_attention": (
        lambda b: op.Attention(x(b, "1,2,3,4") * -0.3, *[x(b, "1,2,3,4", "k")] * 2, scale=2.0),
        "the product is not positive",
    ),
    "unpack_heads": (lambda b: blocks.first_part(x(b, "N,3,12")), "the columns are scattered"),
    "fold_gather_into_matmul": (lambda b: op.Gather(x(b) @ w(4, 3), [2, 1, 0], axis=-1), "most of the product"),
    "group_queries_of_multi_head_attention": (
        lambda b: blocks.grouped(b, x(b, "1,4,3,3", "bias")),
        "the mask differs from head to head",
    ),
    "fold_cache_into_multi_head_attention": (
        lambda b: blocks.multi_head(blocks.flat(b, "q"), blocks.cached(b, "k", 4), blocks.cached(b, "v", 4)),
        "on CUDA it appends one key for each query",
    ),
    "fold_heads_into_multi_head_attention": (
        lambda b: blocks.multi_head(blocks.flat(b, "q"), *[blocks.with_heads(b, "k")] * 2),
        "were not split from flat tensors",
    ),
    "fuse_skip_layer_norm": (lambda b: written_out_layer_norm(x(b) + w(3, 4)), "may be broadcast"),
    "fuse_group_norm": (lambda b: in_groups(b, 2, back=(1, 2, 4, 3)), "do more than group the channels"),
    "fold_into_instance_norm": (
        lambda b: op.InstanceNormalization(x(b), w(3), w(3)) * w(4),
        "not one number per channel",
    ),
    "pad_queries_of_multi_head_attention": (
        lambda b: blocks.multi_head(*(blocks.flat(b, name, 8) for name in "qkv"), x(b, "1,1,8,8", "bias")),
        "that kernel takes its mask",
    ),
    "fuse_skip_rms_norm": (lambda b: op.RMSNormalization(x(b, "1,2,3,4") + 1, w(4)), "two or three axes"),
    "fuse_add_rms_norm": (lambda b: op.RMSNormalization(x(b) + w(3, 4), w(4)), "may be broadcast"),
    "unflatten_batched_matmul": (
        lambda b: op.Reshape(x(b, "2,2,3,4"), [2, 6, 4]) @ op.Reshape(x(b, "8,3", "y"), [2, 4, 3]),
        "not the batch and the heads",
    ),
    "fold_casts_into_ascend_norm": (
        lambda b: op.Cast(op.RMSNormalization(op.Cast(x(b, dtype="float16"), to="float32"), w(4)), to="float16"),
        "more digits",
    ),
    "fold_gain_into_ascend_norm": (lambda b: npu_norm(x(b)) * w(3, 4), "not one gain for each feature"),
    "move_hidden_rows_after_attention": (
        lambda b: op.Where(w(3, 4) > 1, 0.0, op.Softmax(x(b), axis=-1)) @ w(4, 2),
        "single weights",
    ),
    "fuse_swiglu": (lambda b: x(b) * op.Sigmoid(x(b)) * w(4), "do not have one shape"),
    "fold_repeated_heads_into_ascend_attention": (
        lambda b: blocks.ascend_attention(
            b, blocks.fixed_repeat(blocks.with_heads(b, "k", 2)), op.Expand(blocks.with_heads(b, "v", 1), [4, 1, 1])
        ),
        "repeated unevenly",
    ),
    "fuse_biased_gelu": (lambda b: op.Gelu(x(b) + w(3, 4)), "not one bias per channel"),
    "list_summed_axes": (lambda b: op.onnx.ReduceSum(x(b), noop_with_empty_axes=1), "it sums over no axis"),
    "conv1d_to_conv2d": (lambda b: op.Conv(image(b), w(2, 4, 1, 1)), "it is not one-dimensional"),
    "batch_norm_between_transposes": (
        lambda b: with_other_reader(batch_norm(t(x(b), 0, 2, 1), 4), lambda y: t(y, 0, 2, 1)),
        "has other readers",
    ),
    "reflecting_pad_to_slices": (lambda b: op.Pad(x(b), [0, 0, -1, 0, 0, 2], mode="reflect"), "do not add anything"),
    "split_large_pools": (lambda b: op.AveragePool(x(b, "1,1,300"), kernel_shape=[257]), "no smaller windows"),
    "split_large_kernels": (lambda b: op.Conv(x(b, "1,1,200"), w(1, 1, 192)), "no side of its kernel is over 192"),
    "split_grouped_conv": (lambda b: op.Conv(image(b), w(2, 4, 1, 1)), "it has one group"),
    "split_parallel_matmuls": (
        lambda b: op.Split(x(b) @ w(4, 5), split=[2, 1], axis=1),
        "it does not split the columns",
    ),
    "flatten_batched_matmul": (lambda b: x(b) @ w(1, 4, 2), "it is not a batch times a fixed matrix"),
    "relu_before_concat": (
        lambda b: with_other_reader(op.Concat(x(b), x(b, name="y"), axis=1), op.Relu),
        "is also read by Exp",
    ),
}


def ordered(b):
    first, second = op.ge.Relu(x(b)), op.Tanh(x(b))
    b.graph.add_control_edge(first.producer, second.producer)
    return first, second


# A graph pass gives no reasons. Each of these graphs lacks the one thing that the comment names.
GRAPH_PASSES = {
    # A constant.
    "insert_abs": lambda b: x(b) + x(b, name="y"),
    "remove_abs": lambda b: x(b) + op.Abs(x(b, name="y")),
    # Something unused, other than an input.
    "remove_dead_code": lambda b: (x(b, name="unused"), op.Tanh(x(b)))[1],
    # A Summary that nothing reads.
    "remove_summaries": lambda b: op.ge.Summary(x(b), outputs=1),
    # A data edge beside the control edge.
    "remove_idle_control_edges": ordered,
    # An operator that depends on the format.
    "spread_formats": lambda b: op.ge.Relu(op.Tanh(image(b))),
    # The same size, the same sign of zero, the same order of operands.
    "merge_equal_shapes": lambda b: (-op.Shape(x(b, "N")), -op.Shape(x(b, "M", "y"))),
    "merge_equal_constants": lambda b: (x(b) / np.float32([0.0]), x(b) / np.float32([-0.0])),
    "merge_common_subexpressions": lambda b: op.Exp(x(b) - x(b, name="y")) * op.Exp(x(b, name="y") - x(b)),
    # One input for both products.
    "merge_parallel_matmuls": lambda b: (x(b) @ w(4, 2), x(b, name="y") @ w(4, 3)),
    # The last row.
    "gathers_to_split": lambda b: (op.Gather(x(b), 0, axis=1), op.Gather(x(b), 1, axis=1)),
    "slices_to_split": lambda b: (op.Slice(x(b), [0], [1], [1]), op.Slice(x(b), [1], [2], [1])),
    # A Softmax.
    "clamp_masks_to_float16": lambda b: x(b) + x(b, name="y") * -1e9,
    # A second branch.
    "parallelize_branches": lambda b: op.Tanh(op.Exp(x(b))),
    # A known range.
    "int64_to_int32": lambda b: op.Gather(x(b), x(b, "2", "i", "int64"), axis=1),
    "float32_to_float16": lambda b: x(b) * 1e6,
}
ONLY_IN_GE = ("remove_tensor_moves", "remove_summaries", "remove_idle_control_edges", "spread_formats", *FOR_ASCEND)


def model_for(name, graph):
    if name == "fold_gain_into_ascend_norm":
        return model_of(graph, "onnx", 18)
    return model_of(graph, "ge") if name in ONLY_IN_GE else model_of(graph, "onnx", opset_of(name) or 23)


def test_every_pass_has_a_near_miss():
    assert set(RULES) == {name for name, item in PASSES.items() if isinstance(item, Rule)}
    assert set(GRAPH_PASSES) == set(PASSES) - set(RULES)


def test_most_passes_are_patterns():
    assert sum(isinstance(item, PatternRule) for item in PASSES.values()) > len(PASSES) / 2


@pytest.mark.parametrize("name", RULES)
def test_a_rule_says_why_it_declines(name):
    graph, reason = RULES[name]
    explanation = gerewrite.explain(model_for(name, graph), name, target=target_of(name), assume="matching")
    assert not explanation.fired
    assert reason in explanation.misses[0].detail


@pytest.mark.parametrize("name", GRAPH_PASSES)
def test_a_graph_pass_leaves_its_near_miss(name):
    samples = [{"x": np.ones((2, 3, 4))}] if name == "float32_to_float16" else []
    (entry, *_) = gerewrite.apply(model_for(name, GRAPH_PASSES[name]), name, samples=samples).passes
    assert (entry.applied, entry.undone) == (0, 0)


@pytest.mark.parametrize(
    ("name", "graph", "reason"),
    [
        ("fold_squeeze_into_reduction", lambda b: op.Squeeze(op.ReduceSum(x(b), axes=[1])), "names no axes"),
        ("remove_whole_scatters", lambda b: overwritten(b, start=1), "not known to be every row"),
        ("unpack_sequences", lambda b: at(sequence(b), 2), "a position is outside the sequence"),
        (
            "fold_pad_into_average_pool",
            lambda b: op.AveragePool(framed(x(b, "1,1,H,W")), kernel_shape=[2, 2]),
            "the image may be empty",
        ),
    ],
)
def test_a_rule_declines_at_the_edge(name, graph, reason):
    explanation = gerewrite.explain(model_for(name, graph), name)
    assert not explanation.fired
    assert reason in explanation.misses[0].detail

"""The built-in passes. This is an ordinary plugin: it uses gerewrite's public names only."""

from __future__ import annotations

from gerewrite import Pass, hookimpl
from gerewrite_passes import (
    activations,
    affine,
    ascend,
    ascend_fusions,
    attention,
    branches,
    broadcasts,
    casts,
    clips,
    constants,
    duplicates,
    formats,
    heads,
    linear,
    multi_head,
    narrowing,
    no_ops,
    normalization,
    padding,
    reductions,
    reshapes,
    rotary,
    sequences,
    shapes,
    skip_norms,
    slices,
    streams,
    transposes,
)
from gerewrite_passes.absolute import insert_abs, remove_abs
from gerewrite_passes.functions import inline_functions
from gerewrite_passes.linear import fuse_matmul_add

__all__ = ["fuse_matmul_add", "inline_functions", "insert_abs", "remove_abs"]

_FOLDING = [shapes.fold_shapes, constants.fold_constants, branches.inline_constant_branches]
_SHARING = [shapes.merge_equal_shapes, duplicates.merge_equal_constants, duplicates.merge_common_subexpressions]
_MERGES = [
    no_ops.remove_no_ops,
    # Before the Reshapes of its pattern are merged with their neighbours.
    heads.merge_transposed_matrices,
    reshapes.fold_reshape_targets,
    reshapes.merge_reshapes,
    reshapes.cancel_reshapes,
    shapes.merge_shape_reads,
    broadcasts.remove_needless_broadcasts,
    casts.resolve_cast_like,
    casts.merge_casts,
    casts.fold_cast_into_fill,
    slices.merge_slices,
    slices.merge_concats,
    slices.remove_whole_scatters,
    slices.empty_top_k_to_slice,
    sequences.unpack_sequences,
    clips.merge_clips,
    clips.merge_extrema,
    broadcasts.merge_expands,
    branches.fold_not_into_where,
    transposes.merge_transposes,
    transposes.move_transposes,
    transposes.sink_transposes,
]
_FUSIONS = [
    normalization.fuse_layer_norm,
    normalization.fuse_rms_norm,
    normalization.fold_into_norm,
    activations.fuse_gelu,
    activations.fuse_tanh_gelu,
    clips.fuse_clip,
    activations.fuse_hard_swish,
    activations.fuse_hard_sigmoid,
    activations.fuse_swish,
    rotary.fuse_rotary_embedding,
    rotary.fuse_rotated_pairs,
    attention.fuse_attention,
    attention.fold_repeated_heads_into_attention,
    attention.fold_cache_into_attention,
    attention.fold_heads_into_attention,
    attention.fold_scale_into_attention,
    multi_head.group_queries_of_multi_head_attention,
    multi_head.fold_cache_into_multi_head_attention,
    multi_head.fold_heads_into_multi_head_attention,
    heads.unpack_heads,
    heads.fold_gather_into_matmul,
    reductions.fold_unsqueeze_into_reduction,
    reductions.fold_squeeze_into_reduction,
    padding.fold_pad_into_conv,
    padding.fold_pad_into_conv_integer,
    padding.fold_pad_into_average_pool,
    padding.fold_pad_into_max_pool,
    affine.fold_into_conv,
    affine.fold_scale_before_conv,
    affine.fold_shift_before_conv,
    linear.remove_reshapes_around_matmul,
    linear.remove_reshapes_around_gemm,
    linear.remove_expand_before_matmul,
    fuse_matmul_add,
    affine.fold_into_gemm,
    linear.fuse_gemm_addend,
    transposes.fold_transposes_into_gemm,
    skip_norms.fuse_skip_layer_norm,
    skip_norms.fuse_skip_rms_norm,
    activations.fuse_biased_gelu,
    ascend_fusions.fuse_swiglu,
    ascend_fusions.fuse_add_rms_norm,
    ascend_fusions.fold_repeated_heads_into_ascend_attention,
]


@hookimpl
def run_stage_passes() -> dict[str, list[Pass]]:
    dead = duplicates.remove_dead_code
    return {
        "PreRunAfterHandleSummaryOp": [no_ops.remove_summaries],
        "PrepareAfterProcessBeforeInfershape": [branches.inline_constant_branches],
        "AfterFirstInferformat": [formats.spread_formats],
        "AfterInfershape": [shapes.merge_equal_shapes, *_FOLDING],
        "AfterSecondInferformat": [formats.spread_formats],
        "PrepareAfterPrepareOptimize": [dead, *_SHARING, *_FOLDING, *_MERGES, *_FUSIONS, formats.spread_formats],
        "OptimizeStage1_1": _SHARING,
        "OptimizeStage1_2": [duplicates.remove_idle_control_edges, dead, *_FOLDING, *_MERGES],
        "PreRunAfterOptimize2": [dead, *_FOLDING],
        "PreRunAfterOptimizeTensorMove": [no_ops.remove_tensor_moves],
    }


@hookimpl
def run_custom_pass_before_infer_shape() -> list[Pass]:
    return [inline_functions, insert_abs, remove_abs]


@hookimpl
def run_custom_pass_after_builtin_fusion() -> list[Pass]:
    return [
        ascend.split_parallel_matmuls,
        ascend.merge_parallel_matmuls,
        ascend.gathers_to_split,
        ascend.conv1d_to_conv2d,
        ascend.split_grouped_conv,
        ascend.flatten_batched_matmul,
        ascend.relu_before_concat,
    ]


@hookimpl
def run_custom_pass_after_origin_graph_optimize() -> list[Pass]:
    return [narrowing.int64_to_int32, narrowing.float32_to_float16]


@hookimpl
def run_custom_pass_after_assign_logic_stream() -> list[Pass]:
    return [streams.parallelize_branches]

"""The built-in passes, and the stages at which they run. This is an ordinary plugin: it uses public names only.

Each folder lists its own passes in order, so a new rule touches only its folder.
"""

from __future__ import annotations

from gerewrite import Pass, Target, hookimpl
from gerewrite_passes import ascend, fold, fuse, lower, onnxruntime, precision, simplify, transformer
from gerewrite_passes.absolute import insert_abs, remove_abs
from gerewrite_passes.ascend import formats, streams, target
from gerewrite_passes.fold.linear import fuse_matmul_add
from gerewrite_passes.simplify import FOLDING, SHARING, branches, duplicates, no_ops, shapes
from gerewrite_passes.simplify.branches import inline_functions
from gerewrite_passes.transformer import cuda

__all__ = ["fuse_matmul_add", "inline_functions", "insert_abs", "remove_abs"]

_FUSIONS = [*fuse.PASSES, *transformer.PASSES, *fold.PASSES, *onnxruntime.PASSES, *ascend.FUSIONS]


@hookimpl
def run_stage_passes() -> dict[str, list[Pass]]:
    dead = duplicates.remove_dead_code
    return {
        "PreRunAfterHandleSummaryOp": [no_ops.remove_summaries],
        "PrepareAfterProcessBeforeInfershape": [branches.inline_constant_branches],
        "AfterFirstInferformat": [formats.spread_formats],
        "AfterInfershape": [shapes.merge_equal_shapes, *FOLDING],
        "AfterSecondInferformat": [formats.spread_formats],
        "PrepareAfterPrepareOptimize": [dead, *SHARING, *FOLDING, *simplify.PASSES, *_FUSIONS, formats.spread_formats],
        "OptimizeStage1_1": [cuda.pad_queries_of_multi_head_attention, *SHARING],
        "OptimizeStage1_2": [duplicates.remove_idle_control_edges, dead, *FOLDING, *simplify.PASSES],
        "PreRunAfterOptimize2": [dead, *FOLDING],
        "PreRunAfterOptimizeTensorMove": [no_ops.remove_tensor_moves],
    }


@hookimpl
def run_custom_pass_before_infer_shape() -> list[Pass]:
    return [inline_functions, insert_abs, remove_abs]


@hookimpl
def run_custom_pass_after_builtin_fusion() -> list[Pass]:
    return ascend.PASSES


@hookimpl
def run_custom_pass_after_origin_graph_optimize() -> list[Pass]:
    return precision.PASSES


@hookimpl
def run_custom_pass_after_assign_logic_stream() -> list[Pass]:
    return [streams.parallelize_branches]


@hookimpl
def add_targets() -> list[Target]:
    return [*onnxruntime.TARGETS, target.TARGET]


@hookimpl
def add_lowering_rules() -> list[Pass]:
    return lower.RULES

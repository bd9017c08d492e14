"""The clean-up: passes that leave fewer nodes, and bring in no fused operator. Each list is in running order."""

from gerewrite_passes.simplify import (
    branches,
    broadcasts,
    casts,
    clips,
    constants,
    duplicates,
    no_ops,
    reshapes,
    sequences,
    shapes,
    slices,
    transposes,
)

FOLDING = [shapes.fold_shapes, constants.fold_constants, branches.inline_constant_branches]
SHARING = [shapes.merge_equal_shapes, duplicates.merge_equal_constants, duplicates.merge_common_subexpressions]
PASSES = [
    no_ops.remove_no_ops,
    # Before the Reshapes of its pattern are merged with their neighbours.
    transposes.merge_transposed_matrices,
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

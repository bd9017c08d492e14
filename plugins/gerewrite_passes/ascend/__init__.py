"""Passes for Ascend devices. Each list is in running order."""

from gerewrite_passes.ascend import batches, fusions, importer_rules, masks, rewrites, splits, two_dimensions, windows

# These run after all other fusions.
FUSIONS = [
    batches.unflatten_batched_matmul,
    fusions.move_hidden_rows_after_attention,
    fusions.fuse_swiglu,
    fusions.fold_casts_into_ascend_norm,
    fusions.fold_gain_into_ascend_norm,
    fusions.fuse_add_rms_norm,
    fusions.fold_repeated_heads_into_ascend_attention,
]
PASSES = [
    importer_rules.list_summed_axes,
    rewrites.split_parallel_matmuls,
    rewrites.merge_parallel_matmuls,
    splits.gathers_to_split,
    splits.slices_to_split,
    rewrites.batch_norm_between_transposes,
    windows.reflecting_pad_to_slices,
    windows.split_large_pools,
    windows.split_large_kernels,
    two_dimensions.conv1d_to_conv2d,
    rewrites.split_grouped_conv,
    rewrites.flatten_batched_matmul,
    rewrites.relu_before_concat,
    masks.clamp_masks_to_float16,
]

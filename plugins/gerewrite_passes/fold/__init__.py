"""Passes that fold a neighbour into a reduction, a convolution, a pool or a matrix product, in running order."""

from gerewrite_passes.fold import affine, linear, padding, reductions

PASSES = [
    reductions.fold_unsqueeze_into_reduction,
    reductions.fold_squeeze_into_reduction,
    padding.fold_pad_into_conv,
    padding.fold_pad_into_conv_integer,
    padding.fold_pad_into_average_pool,
    padding.fold_pad_into_max_pool,
    affine.fold_into_conv,
    affine.fold_into_instance_norm,
    affine.fold_scale_before_conv,
    affine.fold_shift_before_conv,
    linear.remove_reshapes_around_matmul,
    linear.remove_reshapes_around_gemm,
    linear.remove_expand_before_matmul,
    linear.fuse_matmul_add,
    affine.fold_into_gemm,
    linear.fuse_gemm_addend,
    linear.fold_transposes_into_gemm,
]

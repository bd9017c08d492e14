"""Fusions of normalisations and activations, in running order."""

from gerewrite_passes.fuse import activations, normalization
from gerewrite_passes.simplify import clips

PASSES = [
    normalization.fuse_layer_norm,
    normalization.fuse_rms_norm,
    normalization.fold_into_norm,
    normalization.fuse_group_norm,
    activations.fuse_gelu,
    activations.fuse_tanh_gelu,
    clips.fuse_clip,
    activations.fuse_hard_swish,
    activations.fuse_hard_sigmoid,
    activations.fuse_swish,
]

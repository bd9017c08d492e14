"""Fusions of rotary embeddings and attention, in running order."""

from gerewrite_passes.transformer import attention, heads, multi_head, rotary

PASSES = [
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
]

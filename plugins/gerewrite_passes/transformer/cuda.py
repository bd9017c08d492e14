"""What onnxruntime's MultiHeadAttention needs on CUDA beyond what it needs on the CPU.

All of this goes by its source in `contrib_ops/cuda/bert`. No GPU has run it.
"""

from __future__ import annotations

import numpy as np

from gerewrite import Context, Graph, Node, Value, decline, node_rule, op, require
from gerewrite_passes._targets import for_onnxruntime, microsoft
from gerewrite_passes._values import least_of, made_by
from gerewrite_passes.transformer._heads import sizes_of
from gerewrite_passes.transformer._masks import may_hold

# The CUTLASS kernel is chosen if the number of queries is a multiple of this, but needs that of the keys to be one.
_ALIGNMENT = 8
_BIAS_PORT = 5
_FOR_THE_CPU = "--target onnxruntime-cpu allows it"


def without_overflow(mask: Value) -> Value:
    """The mask with its lowest numbers raised. The CUTLASS kernel multiplies by log2(e), and a row of -inf is NaN.

    They keep their order and still swallow any score, and -inf stays.
    """
    least = least_of(mask)
    return _raised(mask) if mask.dtype == np.float32 and may_hold(mask, least, least / 2) else mask


def _raised(mask: Value) -> Value:
    if call := made_by(mask, op.Where):
        # Its branches are mostly constants, which are folded.
        condition, *branches = call.inputs
        return op.Where(condition, *map(_raised, branches))
    return op.Max(mask, mask * 0.5 + least_of(mask) / 8)


def require_appendable(q: Value, k: Value, bias: Value | None) -> None:
    """Decline unless the kernel can append these keys to a cache. It takes their number to be that of the queries."""
    has_key_per_query = q.shape and q.shape[1] == sizes_of(k).tokens
    require(has_key_per_query, f"on CUDA it appends one key for each query; {_FOR_THE_CPU}")
    require(bias is None, f"on CUDA a mask may need a further query, and a cache allows none; {_FOR_THE_CPU}")


def _for_cuda_too(graph: Graph, context: Context) -> None:
    for_onnxruntime(graph, context)
    require(not context.is_for("onnxruntime-cpu"), "only CUDA needs it")


@node_rule(microsoft.MultiHeadAttention, when=_for_cuda_too)
def pad_queries_of_multi_head_attention(node: Node) -> Value:
    """Add an idle query at the sizes where CUDA would choose a kernel that then refuses the mask."""
    q, *others = node.inputs
    bias = node.inputs[_BIAS_PORT] if len(node.inputs) == _BIAS_PORT + 1 else None
    if q is None or bias is None or bias.shape is None or len(node.outputs) > 1:
        decline("it has no mask, or has a cache", matched=False)
    is_plain = q.rank == 3 and bias.rank == 4 and not any(others[2:4]) and not node.attrs.get("unidirectional")
    require(is_plain, "it is packed or causal, or has a further mask or bias")
    require(not (made_by(q, op.Pad) and made_by(bias, op.Pad)), "its queries are padded already", matched=False)
    queries, keys = bias.shape[2:]
    is_never_chosen = isinstance(queries, int) and queries % _ALIGNMENT != 0
    is_aligned = queries == keys or (isinstance(keys, int) and keys % _ALIGNMENT == 0)
    require(not is_never_chosen and not is_aligned, "that kernel takes its mask whenever it is chosen", matched=False)

    query_count, key_count = (op.Gather(op.Shape(bias), [axis]) for axis in (2, 3))
    is_chosen = op.Max(1 - op.Mod(query_count, _ALIGNMENT), 0)
    # It is 1 or 0. No queries at all stay none.
    added = op.Min(is_chosen, op.Mod(key_count, _ALIGNMENT), query_count)
    padded_q = op.Pad(q, op.Concat([0, 0, 0, 0], added, [0], axis=0))
    padded_bias = op.Pad(bias, op.Concat([0, 0, 0, 0, 0, 0], added, [0], axis=0))
    y = microsoft.MultiHeadAttention(padded_q, *others[:-1], padded_bias, outputs=1, **node.attrs)
    return op.Slice(y, [0], query_count, [1])

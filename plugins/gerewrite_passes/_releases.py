"""The oldest release of onnxruntime that runs a model.

The tables go by the CPU packages of its releases 1.15 to 1.32: what each loads, which kernels and attributes it lists,
and whether it gives the right results for the fused forms that the built-in passes write.
"""

from __future__ import annotations

from collections.abc import Iterator

from gerewrite import Context, Graph, Node

# Releases are given by their second number. None older than this one was tried.
_OLDEST = 15
# The first release to take each opset, and each version of the format, that the oldest does not.
_OPSETS = {20: 17, 21: 18, 22: 21, 23: 23, 24: 24, 25: 24, 26: 25, 27: 32, 28: 32}
_IR_VERSIONS = {10: 18, 11: 23, 12: 24, 13: 24, 14: 32}
_NEWEST = 32
_MICROSOFT = "com.microsoft"
_OPERATORS = {
    # 1.23 has it, but differs on masked rows and on grouped heads.
    ("", "Attention"): 24,
    # 1.15 has it, but gives wrong results.
    (_MICROSOFT, "MultiHeadAttention"): 16,
    (_MICROSOFT, "RotaryEmbedding"): 17,
    (_MICROSOFT, "SkipSimplifiedLayerNormalization"): 16,
    (_MICROSOFT, "MatMulNBits"): 16,
    (_MICROSOFT, "GroupQueryAttention"): 18,
    (_MICROSOFT, "SparseAttention"): 19,
    (_MICROSOFT, "DecoderMaskedMultiHeadAttention"): 20,
    (_MICROSOFT, "GatherBlockQuantized"): 20,
    (_MICROSOFT, "MoE"): 23,
    (_MICROSOFT, "QMoE"): 23,
}
# Earlier releases refuse a mask that is broadcast, or silently give wrong results for it.
_MASKED_ATTENTION, _MASK_PORT = 21, 5


def oldest_release(graph: Graph, context: Context) -> list[str]:
    """The `notes` of a target: the release that the model needs, and what in it needs that."""
    if graph.dialect != "onnx":
        return []
    needs = dict(_needs(graph))
    release = max(needs.values(), default=_OLDEST)
    if release <= _OLDEST:
        return [f"the result needs nothing that onnxruntime 1.{_OLDEST} lacks; older releases were not tried"]
    causes = " and ".join(cause for cause, own in needs.items() if own == release)
    if release > _NEWEST:
        return [f"the result needs an onnxruntime later than 1.{_NEWEST}, for {causes}"]
    return [f"the result needs onnxruntime 1.{release} or later, for {causes}"]


def _needs(graph: Graph) -> Iterator[tuple[str, int]]:
    for name, version, releases in (("opset", graph.opset, _OPSETS), ("IR version", graph.ir_version, _IR_VERSIONS)):
        if version is not None and version >= min(releases):
            yield f"{name} {version}", releases.get(version, _NEWEST + 1)
    for node in graph.get_all_nodes():
        if _is_masked_attention(node):
            yield f"{node.type} with a mask", _MASKED_ATTENTION
        elif (release := _OPERATORS.get((node.domain, node.type))) is not None:
            yield node.type, release


def _is_masked_attention(node: Node) -> bool:
    return (node.domain, node.type) == (_MICROSOFT, "MultiHeadAttention") and any(node.inputs[_MASK_PORT:][:1])

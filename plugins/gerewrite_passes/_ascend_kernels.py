"""Which Ascend chips have which fused kernels, and within what limits.

This goes by the kernels' published definitions and manuals. A chip for which none names a kernel is taken to lack it.
"""

from __future__ import annotations

import enum
import fnmatch
from collections.abc import Callable

import numpy as np

from gerewrite import Context, Graph, Operator, Value, decline, importer_opsets, op, require
from gerewrite_passes._targets import for_ascend
from gerewrite_passes._values import Dim, Shape

npu = op.onnx.domain("npu")


class Family(enum.Enum):
    """Chips that have the same kernels. The value has their names in atc, with wildcards."""

    ASCEND_310 = ("Ascend310",)
    ASCEND_310B = ("Ascend310B", "Ascend310B[1-9]")
    ASCEND_310P = ("Ascend310P", "Ascend310P[1-9]")
    ASCEND_910 = ("Ascend910", "Ascend910A", "Ascend910Pro[AB]", "Ascend910PremiumA")
    # Atlas A2 and A3.
    ASCEND_910B = ("Ascend910B", "Ascend910B[1-9]*", "Ascend910_93*")
    ASCEND_950 = ("Ascend950*", "Ascend910_95*")
    KIRIN = ("KirinX90", "Kirin9030")


SOC_VERSIONS = [pattern for family in Family for pattern in family.value]
# The families that are sold for transformers. An ONNX model for no particular chip must suit them all.
_CURRENT = {Family.ASCEND_310P, Family.ASCEND_910B, Family.ASCEND_950}
# By GE's type.
_FAMILIES_WITH = {
    "RmsNorm": {*_CURRENT, Family.ASCEND_910, Family.KIRIN},
    "AddRmsNorm": {*_CURRENT, Family.KIRIN},
    "SwiGlu": {*_CURRENT, Family.KIRIN},
    "GeluV2": {*_CURRENT, Family.ASCEND_910},
    "RotaryMul": {*_CURRENT, Family.ASCEND_910},
    "RotaryPositionEmbedding": {Family.ASCEND_910B, Family.ASCEND_950},
    "PromptFlashAttention": {Family.ASCEND_310P, Family.ASCEND_910B},
    "FusedInferAttentionScore": {Family.ASCEND_910B, Family.ASCEND_950},
}
# atc's importer gives the RMS norms this epsilon, whatever the ONNX node says.
IMPORTED_EPSILON = 1e-6
# The axes of the batch, the heads and the tokens in the layouts BNSD, BSND and SBND.
_ROTARY_LAYOUTS = ((0, 1, 2), (0, 2, 1), (1, 2, 0))


def family_of(context: Context) -> Family:
    """The family whose limits hold: that of `--soc-version`, or else the Atlas A2's."""
    chip = context.soc_version
    if chip is None:
        return Family.ASCEND_910B
    for family in Family:
        if any(fnmatch.fnmatchcase(chip, pattern) for pattern in family.value):
            return family
    decline(f"the kernels of the {chip} are not known")


def why_lacking(type: str, graph: Graph, context: Context) -> str | None:
    """Why a fused operator, named as in GE, cannot go into this graph."""
    if graph.dialect == "onnx" and importer_opsets(f"NPU{type}", "npu") is None:
        return f"atc's importer has no {type}; a GE graph could have it"
    if family_of(context) not in _FAMILIES_WITH[type]:
        return f"the {context.soc_version} has no {type}"
    if graph.dialect == "onnx" and context.soc_version is None and not _FAMILIES_WITH[type] >= _CURRENT:
        return f"not every chip has {type}; name yours with --soc-version"
    return None


def kernel(type: str, graph: Graph, context: Context) -> Operator:
    """A fused operator as the graph's dialect has it. Declines if the chip or the importer lacks it."""
    if reason := why_lacking(type, graph, context):
        decline(reason)
    operator: Operator = getattr(op.ge, type) if graph.dialect == "ge" else getattr(npu, f"NPU{type}")
    return operator


def with_kernel(type: str) -> Callable[[Graph, Context], None]:
    """The `when=` of a rule that writes this fused operator."""

    def when(graph: Graph, context: Context) -> None:
        for_ascend(graph, context)
        kernel(type, graph, context)

    return when


def gelu(x: Value, approximate: str, context: Context) -> Value:
    """GELU, either exact ("none") or by "tanh"."""
    y: Value = kernel("GeluV2", x.graph, context)(x, approximate=approximate)
    return y


def rms_norm(x: Value, gain: object, epsilon: float, context: Context) -> Value:
    """An RMSNorm over the axes that `gain` spans."""
    require_epsilon(epsilon, x.graph)
    y: Value = kernel("RmsNorm", x.graph, context)(x, gain, epsilon=epsilon)[0]
    return y


def require_epsilon(epsilon: float, graph: Graph) -> None:
    """Decline if an RMS norm would not reach the chip with this epsilon."""
    is_kept = graph.dialect == "ge" or np.float32(epsilon) == np.float32(IMPORTED_EPSILON)
    require(is_kept, f"atc's importer would replace the epsilon of {epsilon:g} with {IMPORTED_EPSILON:g}")


def _is_at_most(size: Dim, limit: int) -> bool:
    """A size that is not fixed passes. The kernel checks it when it runs."""
    return not isinstance(size, int) or size <= limit


def require_rotary_fits(x: Shape, table: Shape, interleaved: int, context: Context) -> None:
    """Decline unless the chip's kernel turns an operand of this shape by such tables. Both have four axes."""
    family, width = family_of(context), x[3]
    if family is Family.ASCEND_950:
        require(_is_at_most(width, 1024), f"a head of {width} is wider than the kernel's 1024")
        return
    if family is not Family.ASCEND_910B:
        require(width == 128, f"the {context.soc_version} turns only heads of 128, not of {width}")
    require(_is_at_most(width, 895), f"a head of {width} is wider than the kernel's 895")
    for batch, heads, tokens in _ROTARY_LAYOUTS:
        # The axes along which the tables may vary.
        choices = [{tokens}] if interleaved else [{tokens}, {tokens, batch}, {tokens, batch, heads}]
        shapes = [tuple(x[axis] if axis in varying else 1 for axis in range(3)) for varying in choices]
        counts = [x[batch] * x[heads]] if interleaved else [x[batch], x[heads]]
        if table[:3] in shapes and all(_is_at_most(count, 999) for count in counts):
            return
    if interleaved:
        decline("the kernel for pairs takes one table for the whole batch, and fewer than 1000 heads in all")
    decline("the kernel does not broadcast the tables in this way, or takes a smaller batch or fewer heads")


def attention_type(graph: Graph, context: Context) -> str:
    """The operator that takes both a prompt and a single step, where there is that; else the one for prompts."""
    is_lacking = why_lacking("FusedInferAttentionScore", graph, context)
    return "PromptFlashAttention" if is_lacking else "FusedInferAttentionScore"


def adds_to_scores(context: Context) -> bool:
    """Whether the chip's attention takes a `pse_shift`."""
    return family_of(context) is not Family.ASCEND_310P


def require_attention_fits(type: str, q: Shape, k: Shape, shift: object, hidden: object, context: Context) -> None:
    """Decline unless the chip's kernel takes such operands. They are [batch, heads, tokens, width]."""
    (batch, heads, queries, width), (_, shared, keys, _) = q, k
    is_one_step = type == "FusedInferAttentionScore" and queries == 1
    require(int(width) <= 512, f"a head of {width} is wider than the kernel's 512")
    require(is_one_step or int(width) % 16 == 0, f"the kernel takes heads in multiples of 16, not of {width}")
    require(int(heads) <= 256, f"the kernel takes 256 heads at most, not {heads}")
    require(int(heads) <= 64 * int(shared), "the kernel shares a key among 64 heads at most")
    require(shift is None or adds_to_scores(context), "the chip's attention only hides keys, and adds no mask")
    most_items, most_tokens = 65536, 20 << 20
    if family_of(context) is Family.ASCEND_310P:
        most_items, most_tokens = 128, 65535
        require(heads == shared, "the Ascend310P's attention shares no keys among heads")
        is_aligned = queries == keys and isinstance(keys, int) and keys % 128 == 0
        require(hidden is None or is_aligned, "the Ascend310P takes only a square mask, in multiples of 128 tokens")
    is_small = _is_at_most(batch, most_items) and _is_at_most(queries, most_tokens) and _is_at_most(keys, most_tokens)
    require(is_small, f"the kernel takes a batch of {most_items} and {most_tokens} tokens at most")

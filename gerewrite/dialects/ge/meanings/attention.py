"""GE's three attention operators, without quantisation, paging or prefixes.

What a kernel gives for a query that sees no key is unreliable. Here it is NaN, so no rewrite can count on it.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from gerewrite.dialects.ge import ports
from gerewrite.dialects.ge.meanings.registry import like, means, swap_last_axes, wide
from gerewrite.dialects.ge.nodes import attr
from gerewrite.dialects.ge.prototypes.catalog import PROTOTYPES
from gerewrite.ir.node import Node
from gerewrite.ops import op
from gerewrite.ops.abstract import Input, dtype_of, rank_of, shape_of
from gerewrite.ops.algebra import agree
from gerewrite.ops.portable import Inapplicable, Mismatch

_INCREMENTAL, _FUSED = "IncreFlashAttention", "FusedInferAttentionScore"
_LAYOUTS = ("BSH", "BSND", "BNSD", "BNSD_BSND")
_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]
# The values of `sparse_mode`.
_MASK_AND_BAND, _MASK, _CAUSAL_FROM_START, _CAUSAL_TO_END, _BAND = range(5)
# The size of the mask that the last three modes need, though it says nothing.
_FIXED_MASK = (2048, 2048)
# Attributes that must be 0, where an operator has them.
_FURTHER_MODES = "block_size antiquant_mode key_antiquant_mode value_antiquant_mode query_quant_mode pse_type out_dtype"
_FIELDS = {
    "query": "query", "key": "key", "key0": "key", "value": "value", "value0": "value", "pse_shift": "shift",
    "atten_mask": "mask", "actual_seq_lengths": "query_lengths", "actual_seq_lengths_kv": "key_lengths",
}  # fmt: skip


class _Operands(NamedTuple):
    query: Input
    key: Input
    value: Input
    shift: Input | None = None
    mask: Input | None = None
    query_lengths: Input | None = None
    key_lengths: Input | None = None


@means(f"PromptFlashAttention {_INCREMENTAL} {_FUSED}")
def _attention(node: Node, *operands: Input | None) -> object:
    given, layout = _by_role(node, operands), attr(node, "input_layout")
    heads = attr(node, "num_heads")
    shared = attr(node, "num_key_value_heads") or heads
    modes = [attr(node, name) for name in _FURTHER_MODES.split() if name in PROTOTYPES[node.type].kinds]
    if layout not in _LAYOUTS or any(modes) or min(heads, shared) < 1 or heads % shared:
        raise Inapplicable("its layout, its modes or its heads are not the common ones")
    query = _by_head(given.query, layout, heads)
    key, value = (_by_head(each, layout, shared) for each in (given.key, given.value))
    for each in (key, value):
        agree(shape_of(query)[0], shape_of(each)[0], "the batches")
    if node.type == _INCREMENTAL:
        agree(shape_of(query)[2], 1, "the number of queries")
    if shared != heads:
        key, value = (op.Gather(each, np.arange(heads) // (heads // shared), axis=1) for each in (key, value))

    scores = query @ swap_last_axes(like(key, query)) * attr(node, "scale" if node.type == _FUSED else "scale_value")
    grid = _Grid(node, given, scores)
    if given.shift is not None:
        scores = scores + like(grid.cropped(given.shift), scores)
    if hidden := grid.hidden():
        scores = op.Where(functools.reduce(op.Or, hidden), -np.inf, scores)
    peak = op.ReduceMax(scores, axes=[3])
    powers = op.Exp(scores - peak)
    total = op.ReduceSum(powers, axes=[3])
    y = (powers / total) @ like(value, query)
    if given.query_lengths is not None:
        y = op.Where(grid.is_padding(), 0, y)

    y = like(_in_layout(y, layout, heads), given.query)
    if node.type != _FUSED:
        return y
    if not attr(node, "softmax_lse_flag"):
        return y, op.Const(value=np.zeros(0, np.float32))
    return y, op.Cast(peak + op.Log(total), to=np.float32)


def _by_role(node: Node, operands: tuple[Input | None, ...]) -> _Operands:
    slots = ports.input_ports(node)
    connected = {port.name: each for port, each in zip(slots, operands, strict=False) if each is not None}
    if len(operands) > len(slots) or not connected.keys() <= _FIELDS.keys():
        raise Inapplicable("it has several key tensors, or an input after the lengths")
    fields = {_FIELDS[name]: each for name, each in connected.items()}
    if not {"query", "key", "value"} <= fields.keys():
        raise Inapplicable("it is not known which inputs are the key and the value")
    if node.type == _INCREMENTAL and "query_lengths" in fields:
        fields["key_lengths"] = fields.pop("query_lengths")
    return _Operands(**fields)


def _by_head(x: Input, layout: str, heads: int) -> Any:
    """An operand as [batch, heads, tokens, width], and `wide`."""
    if rank_of(x) != (3 if layout == "BSH" else 4):
        raise Mismatch(f"an operand of rank {rank_of(x)} is not {layout}")
    x = wide(x)
    if layout == "BSH":
        hidden = shape_of(x)[2]
        if not isinstance(hidden, int) or hidden % heads:
            raise Inapplicable("the width of a head is not known")
        x = op.Reshape(x, [0, 0, heads, hidden // heads])
    if layout.startswith("BS"):
        x = op.Transpose(x, perm=_SWAP_HEADS_AND_TOKENS)
    agree(shape_of(x)[1], heads, "the numbers of heads")
    return x


def _in_layout(y: Input, layout: str, heads: int) -> Any:
    if layout == "BNSD":
        return y
    width = shape_of(y)[3]
    y = op.Transpose(y, perm=_SWAP_HEADS_AND_TOKENS)
    return op.Reshape(y, [0, 0, heads * width]) if layout == "BSH" else y


class _Grid:
    """The pairs of a query and a key. What it gives broadcasts to the scores, [batch, heads, queries, keys]."""

    def __init__(self, node: Node, given: _Operands, scores: Input) -> None:
        self._node = node
        self._given = given
        self._has_one_query = shape_of(scores)[2] == 1
        # An ONNX model may be at opset 11, whose Shape has no `start`.
        self._sizes = op.Gather(op.Shape(scores), [2, 3])
        self._queries, self._keys = (op.Gather(self._sizes, axis) for axis in (0, 1))
        self._query = op.Unsqueeze(op.Range(0, self._queries, 1), axes=[1])
        self._key = op.Range(0, self._keys, 1)

    def cropped(self, padded: Input) -> Any:
        """A mask or a shift may be larger than the scores. One that is smaller fails, as it is not broadcast."""
        if rank_of(padded) != 4:
            raise Inapplicable("its mask or its shift has another rank")
        target = op.Concat(op.Gather(op.Shape(padded), [0, 1]), self._sizes, axis=0)
        return op.Reshape(op.Slice(padded, [0, 0], self._sizes, [2, 3]), target)

    def is_padding(self) -> Any:
        """Whether a query lies beyond the actual length."""
        return self._for_prompts(op.GreaterOrEqual(self._query, _lengths(self._given.query_lengths, self._queries)))

    def hidden(self) -> list[Any]:
        """Each reason for which a query may not see a key."""
        given = self._given
        keys = _lengths(given.key_lengths, self._keys)
        reasons = [] if given.key_lengths is None else [op.GreaterOrEqual(self._key, keys)]
        mode = _MASK if self._node.type == _INCREMENTAL else attr(self._node, "sparse_mode")
        if mode in (_MASK_AND_BAND, _MASK):
            if given.mask is None:
                return reasons
            reasons.append(self._by_mask(given.mask))
        elif mode not in range(5) or given.mask is None or shape_of(given.mask)[-2:] != _FIXED_MASK:
            raise Inapplicable("its sparse_mode is not known, or lacks the fixed mask")
        if mode == _MASK:
            return reasons
        ahead = self._key - self._query
        if mode in (_CAUSAL_TO_END, _BAND):
            ahead = ahead - (keys - _lengths(given.query_lengths, self._queries))
        if mode in (_CAUSAL_FROM_START, _CAUSAL_TO_END):
            return [*reasons, self._for_prompts(op.Greater(ahead, 0))]
        before, after = attr(self._node, "pre_tokens"), attr(self._node, "next_tokens")
        return [*reasons, self._for_prompts(op.Or(op.Greater(-ahead, before), op.Greater(ahead, after)))]

    def _for_prompts(self, condition: Input) -> Any:
        """With one query, the fused operator is the incremental one, which has no such conditions."""
        return op.And(condition, op.Greater(self._queries, 1)) if self._node.type == _FUSED else condition

    def _by_mask(self, mask: Input) -> Any:
        if dtype_of(mask).kind not in "biu":
            raise Inapplicable("its mask holds floats")
        if rank_of(mask) == 4:
            agree(shape_of(mask)[1], 1, "the heads of the mask")
        is_incremental = self._node.type == _INCREMENTAL or (self._node.type == _FUSED and self._has_one_query)
        missing = {2: [1, 2] if is_incremental else [0, 1], 3: [1]}.get(rank_of(mask))
        return op.Cast(self.cropped(op.Unsqueeze(mask, axes=missing) if missing else mask), to=bool)


def _lengths(actual: Input | None, full: Input) -> Any:
    """There is one actual length for each item of the batch, or one for all."""
    return full if actual is None else op.Reshape(op.Cast(actual, to=np.int64), [-1, 1, 1, 1])

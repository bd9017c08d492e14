"""What the Attention and RotaryEmbedding of opset 23 can do themselves."""

from __future__ import annotations

import numpy as np

from gerewrite import Value, decline, named, one_of, op, require, rule
from gerewrite_passes._values import Attrs, call_of, fixed


def _repeated_heads(name: str, x: Value, wide: Value, flat: Value) -> Value:
    """[batch, heads, length, size] with each head repeated, as PyTorch exports `repeat_kv`."""
    return named(
        f"{name}_repeated", op.Reshape(named(f"{name}_wide", op.Expand(op.Unsqueeze(x, axes=[2]), wide)), flat)
    )


@rule(
    lambda q, k, v, k_target, v_target, k_flat, v_flat, mask=None, **attrs: op.onnx.Attention(
        q,
        _repeated_heads("k", k, k_target, k_flat),
        _repeated_heads("v", v, v_target, v_flat),
        mask,
        outputs=1,
        **attrs,
    ),
    shared=True,
)
def fold_repeated_heads_into_attention(
    q: Value,
    k: Value,
    v: Value,
    k_wide: Value,
    v_wide: Value,
    k_repeated: Value,
    v_repeated: Value,
    mask: Value | None,
    attrs: Attrs,
) -> Value:
    """Leave it to Attention to repeat the heads of the keys and the values."""
    require(_repeats(k, k_wide, k_repeated) == _repeats(v, v_wide, v_repeated), "keys and values are repeated unevenly")
    # With four axes the operands themselves say how many heads there are.
    attrs = {key: value for key, value in attrs.items() if key not in ("q_num_heads", "kv_num_heads")}
    result: Value = op.onnx.Attention(q, k, v, mask, outputs=1, **attrs)
    return result


def _repeats(x: Value, wide: Value, repeated: Value) -> int:
    if x.shape is None or len(x.shape) != 4 or wide.shape is None or len(wide.shape) != 5:
        decline("the operands are not [batch, heads, length, size]")
    batch, heads, length, size = x.shape
    count = wide.shape[2]
    if not isinstance(count, int) or not isinstance(heads, int) or not count:
        decline("the number of heads is not fixed")
    only_repeats = wide.shape == (batch, heads, count, length, size)
    require(only_repeats and repeated.shape == (batch, heads * count, length, size), "more than the heads is repeated")
    return count


def _rotated(x: Value, cos: Value, sin: Value, low: Value, high: Value) -> Value:
    """`x * cos + rotate_half(x) * sin`, with each table doubled and given an axis for the heads."""

    def spread(table: Value) -> Value:
        doubled_first = op.Unsqueeze(op.Concat(table, table, axis=-1), axes=[1])
        with_heads = op.Unsqueeze(table, axes=[1])
        return one_of(doubled_first, op.Concat(with_heads, with_heads, axis=-1))

    return x * spread(cos) + op.Concat(-high, low, axis=-1) * spread(sin)


@rule(_rotated, shared=True)
def fuse_rotary_embedding(x: Value, cos: Value, sin: Value, low: Value, high: Value) -> Value:
    """Fuse a rotation of the two halves of each head by tables of cosines and sines."""
    require(x.graph.dialect == "onnx" and (x.graph.opset or 0) >= 23, "RotaryEmbedding came with ONNX's opset 23")
    require(x.dtype in (np.float32, np.float16), "runtimes have no RotaryEmbedding for its dtype")
    if x.shape is None or len(x.shape) != 4 or not isinstance(size := x.shape[3], int) or not size or size % 2:
        decline("the operand is not [batch, heads, length, size] with a fixed and even size")
    batch, _, length, _ = x.shape
    half = size // 2
    require(cos.shape == sin.shape == (batch, length, half), "the tables are not [batch, length, size / 2]")
    are_halves = _columns(low, x, size) == range(half) and _columns(high, x, size) == range(half, size)
    require(are_halves, "what is rotated is not the two halves of the operand")
    result: Value = op.onnx.RotaryEmbedding(x, cos, sin)
    return result


def _columns(part: Value, x: Value, size: int) -> range | None:
    """Which columns of `x` a Slice or a Split along its last axis has taken."""
    call = call_of(part)
    if call is None or call.op not in (op.Slice, op.Split) or call.inputs[0] is not x or part.producer is None:
        return None
    if call.op is op.Split:
        widths = fixed([each.shape[-1] if each.shape else None for each in part.producer.outputs])
        if call.attrs["axis"] not in (3, -1) or widths is None:
            return None
        start = sum(widths[: part.index])
        return range(start, start + widths[part.index])
    starts, ends, axes, steps = (None if each is None else fixed(each.elements) for each in call.inputs[1:])
    has_unit_step = call.inputs[4] is None or steps == [1]
    if not starts or not ends or axes not in ([3], [-1]) or not has_unit_step:
        return None
    return range(size)[starts[0] : ends[0]]

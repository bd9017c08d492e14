"""GE's fused and quantised operators, each against its published formula in NumPy."""

import math

import numpy as np
import pytest

import gerewrite
from gerewrite import TensorDesc, op, rule
from gerewrite.errors import EvaluationError
from helpers import build

RNG = np.random.default_rng(0)
ge = op.ge


def normal(*shape, dtype="f"):
    return RNG.normal(size=shape).astype(dtype)


def int8(*shape):
    return RNG.integers(-128, 128, shape, np.int8)


def model_on(function, *arrays):
    return build("ge", function, *(TensorDesc(array.dtype, array.shape) for array in arrays))


def results(function, *arrays):
    """The outputs of `function`, whose inferred types must be theirs."""
    model = model_on(function, *arrays)
    assert gerewrite.check(model) == []
    outputs = gerewrite.evaluate(model, {f"x{k}": array for k, array in enumerate(arrays)})
    assert [(value.dtype, value.shape) for value in model.graph.outputs] == [(y.dtype, y.shape) for y in outputs]
    return outputs


def agree(function, arrays, *expected, tolerance=1e-5):
    for result, right in zip(results(function, *arrays), expected, strict=True):
        assert result.shape == right.shape
        if right.dtype.kind == "i":
            assert result.dtype == right.dtype
        np.testing.assert_allclose(result, right, rtol=tolerance, atol=tolerance)


def is_opaque(function, *arrays):
    with pytest.raises(EvaluationError):
        gerewrite.evaluate(model_on(function, *arrays), {f"x{k}": array for k, array in enumerate(arrays)})
    return True


def to_int8(x):
    return np.clip(np.rint(x), -128, 127).astype(np.int8)


X, Y, GAMMA, BETA = normal(2, 3, 8), normal(2, 3, 8), normal(8), normal(8)


def rstd(x, epsilon=1e-6, axes=-1):
    return 1 / np.sqrt(np.mean(np.float64(x) ** 2, axes, keepdims=True) + epsilon)


def test_the_rms_norms():
    total = X + Y
    y = total * rstd(total, 0.5) * GAMMA
    agree(ge.GemmaRmsNorm, [X, GAMMA], X * rstd(X) * (1 + GAMMA), rstd(X))
    agree(ge.RmsNorm, [X, Y[0]], X * rstd(X, axes=(1, 2)) * Y[0], rstd(X, axes=(1, 2)))
    for operator in (ge.AddRmsNorm, ge.InplaceAddRmsNorm):
        agree(lambda *xs, operator=operator: operator(*xs, epsilon=0.5), [X, Y, GAMMA], y, rstd(total, 0.5), total)
    halves = [each.astype("e") for each in (X, Y, GAMMA)]
    outputs = results(lambda *xs: ge.AddRmsNormCast(*xs, epsilon=0.5), *halves)
    assert [each.dtype.char for each in outputs] == list("fefe")
    for result, right in zip(outputs, (y, y, rstd(total, 0.5), total), strict=True):
        np.testing.assert_allclose(result, right, atol=1e-2)


def test_a_norm_of_halves_does_not_overflow():
    x = (X * 1000).astype("e")
    agree(lambda x, gamma: ge.RmsNorm(x, gamma)[0], [x, GAMMA.astype("e")], x * rstd(x) * GAMMA, tolerance=5e-3)


def test_add_layer_norm():
    total = X + Y + BETA * 2
    mean = total.mean(-1, keepdims=True)
    scale = 1 / np.sqrt(total.var(-1, keepdims=True) + 1e-5)
    operands, y = [X, Y, GAMMA, BETA, BETA * 2], (total - mean) * scale * GAMMA + BETA
    agree(lambda *xs: ge.AddLayerNorm(*xs, additional_output=True), operands, y, mean, scale, total)
    assert is_opaque(lambda *xs: ge.AddLayerNorm(*xs)[3], *operands)


@pytest.mark.parametrize("dim", [-1, 0])
def test_the_gated_activations(dim):
    a, b = np.split(X, 2, dim)
    agree(lambda x: ge.SwiGlu(x, dim=dim), [X], a / (1 + np.exp(-a)) * b)
    tanh = 0.5 * b * (1 + np.tanh(math.sqrt(2 / math.pi) * (b + 0.044715 * b**3)))
    agree(lambda x: ge.GeGluV2(x, dim=dim), [X], a * tanh, tanh)
    exact = 0.5 * a * (1 + np.vectorize(math.erf)(a / math.sqrt(2)))
    agree(lambda x: ge.GeGluV2(x, dim=dim, approximate=0, activate_left=True), [X], b * exact, exact)


def rotated(x, cos, sin, mode):
    if mode == 3:
        return rotated(np.concatenate([x[..., ::2], x[..., 1::2]], -1), cos, sin, 0)
    if mode == 1:
        turned = np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    elif mode == 2:
        a, b, c, d = np.split(x, 4, -1)
        turned = np.concatenate([-b, a, -d, c], -1)
    else:
        a, b = np.split(x, 2, -1)
        turned = np.concatenate([-b, a], -1)
    return x * cos + turned * sin


def test_the_rotary_embeddings():
    q, k, cos, sin = normal(2, 5, 4, 8), normal(2, 5, 2, 8), normal(2, 5, 1, 8), normal(2, 5, 1, 8)
    agree(ge.RotaryMul, [q, cos, sin], rotated(q, cos, sin, 0))
    for mode in range(4):
        agree(lambda *xs, m=mode: ge.RotaryPositionEmbedding(*xs, mode=m), [q, cos, sin], rotated(q, cos, sin, mode))
    for mode, name in enumerate(("half", "interleave", "quarter")):
        both = rotated(q, cos, sin, mode), rotated(k, cos, sin, mode)
        agree(lambda *xs, name=name: ge.ApplyRotaryPosEmb(*xs, rotary_mode=name), [q, k, cos, sin], *both)
    assert is_opaque(lambda *xs: ge.RotaryPositionEmbedding(*xs, mode=4), q, cos, sin)


def test_writing_into_a_cache():
    cache, new = normal(3, 2, 6, 4), normal(3, 2, 2, 4)
    by_position, by_pair = cache.copy(), cache.copy()
    for item, start in enumerate([4, 0, 1]):
        by_position[item, :, start : start + 2] = new[item]
    by_pair[2, :, 3:5], by_pair[0, :, 1:3] = new[:2]

    def scatter(*xs):
        return ge.Scatter(*xs, reduce="update", axis=-2)

    agree(scatter, [cache, np.int32([4, 0, 1]), new], by_position)
    agree(scatter, [cache, np.int64([[2, 3], [0, 1]]), new[:2]], by_pair)
    rows = cache.copy()
    rows[1, 0, 5], rows[0, 1, 2] = new[0, 0]
    agree(ge.ScatterNdUpdate, [cache, np.int32([[1, 0, 5], [0, 1, 2]]), new[0, 0]], rows)
    assert is_opaque(lambda *xs: ge.Scatter(*xs, reduce="add", axis=2), cache, np.int32([4, 0, 1]), new)


@pytest.mark.parametrize(
    ("mode", "rounding"), [("Round", np.rint), ("Floor", np.floor), ("Ceil", np.ceil), ("Trunc", np.trunc)]
)
def test_quantising(mode, rounding):
    x = np.arange(-96, 96, dtype="f").reshape(2, 3, 32) / 4
    agree(lambda x: ge.AscendQuant(x, scale=2.0, offset=1.0, round_mode=mode), [x * 4], to_int8(rounding(x * 8 + 1)))
    agree(
        lambda x: ge.AscendQuant(x, scale=0.5, offset=0.0, sqrt_mode=True, round_mode=mode),
        [x],
        to_int8(rounding(x / 4)),
    )
    scale, offset = np.float32([1, 2, 8]), np.float32([0, -3, 0.5])
    expected = to_int8(rounding(x * scale[:, None] + offset[:, None]))
    agree(lambda *xs: ge.AscendQuantV2(*xs, axis=-2, round_mode=mode.lower()), [x, scale, offset], expected)


def packed(scale, offset=0):
    return (scale.view(np.uint32) & 0xFFFFE000).astype(np.uint64) | np.uint64((offset & 0x1FF) << 37 | 1 << 46)


def truncated(scale):
    return (scale.view(np.uint32) & 0xFFFFE000).view("f")


def test_dequantising():
    x, scale = RNG.integers(-999, 999, (3, 8), np.int32), normal(8)
    agree(ge.AscendDequant, [x, scale.astype("e")], x * np.float32(scale.astype("e")))
    expected = np.maximum(x * truncated(scale), 0)
    agree(lambda x: ge.AscendDequant(x, x.graph.add_const(packed(scale)), relu_flag=True), [x], expected)


def test_quantising_by_row():
    smoothed = X * GAMMA
    scale = abs(smoothed).max(-1) / 127
    agree(ge.DynamicQuant, [X, GAMMA], to_int8(smoothed / scale[..., None]), scale)
    assert is_opaque(lambda x: ge.DynamicQuant(x, dst_type=29), X)


def test_a_norm_that_quantises():
    scales, zeros, total = abs(normal(8)) / 9, np.arange(8, dtype=np.int32), X + Y
    y = total * rstd(total) * GAMMA + BETA
    operands = [X, Y, GAMMA, scales, scales * 2, zeros, -zeros, BETA]
    agree(ge.AddRmsNormQuant, operands, to_int8(y / scales + zeros), to_int8(y / scales / 2 - zeros), total)
    agree(lambda *xs: ge.AddRmsNormQuant(*xs, div_mode=False)[0], operands, to_int8(y * scales + zeros))


def test_a_product_of_bytes():
    a, b, scale, tokens = int8(2, 3, 8), int8(5, 8), normal(5) / 99, normal(3)
    whole, bias = a.astype(int) @ b.T.astype(int), RNG.integers(-99, 99, 5, np.int32)

    def product(a, b, scale, bias, tokens):
        return ge.QuantBatchMatmulV3(a, b, scale, None, bias, tokens, dtype=0, transpose_x2=True)

    agree(product, [a, b, scale, bias, tokens], (whole + bias) * scale * tokens[:, None])
    agree(product, [a, b, scale, np.float32(bias), tokens], whole * scale * tokens[:, None] + bias, tolerance=1e-4)
    agree(
        lambda a, b: ge.QuantBatchMatmulV3(a, b, a.graph.add_const(packed(scale, -7)), dtype=2, transpose_x2=True),
        [a, b],
        to_int8(np.rint(whole * truncated(scale)) - 7),
    )


def test_a_product_with_quantised_weights():
    x, w, bias, scale, offset = normal(3, 10), int8(10, 5), normal(5), normal(3, 5) / 99, normal(3, 5)
    agree(ge.WeightQuantBatchMatmulV2, [x, w, scale[0], offset[0]], x @ ((w + offset[0]) * scale[0]))

    def grouped(x, w, scale, offset, bias):
        attrs = {"antiquant_group_size": 4, "transpose_weight": True}
        return ge.WeightQuantBatchMatmulV2(x, w, scale, offset, None, None, bias, **attrs)

    expected = x @ ((w + offset.repeat(4, 0)[:10]) * scale.repeat(4, 0)[:10]) + bias
    agree(grouped, [x, w.T, scale.T, offset.T, bias], expected)


def attention(q, k, v, scale, sees=lambda batch, query, key: True, shift=0):
    """The operands are [batch, heads, tokens, width]."""
    group = q.shape[1] // k.shape[1]
    scores = scale * np.float64(q) @ k.repeat(group, 1).swapaxes(2, 3) + shift
    for batch, query, key in np.ndindex(len(q), q.shape[2], k.shape[2]):
        if not sees(batch, query, key):
            scores[batch, :, query, key] = -np.inf
    powers = np.exp(scores)
    return powers / powers.sum(-1, keepdims=True) @ v.repeat(group, 1), np.log(powers.sum(-1, keepdims=True))


Q, K, V = normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 8)
HEADS = {"num_heads": 4, "num_key_value_heads": 2}
LAYOUTS = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.swapaxes(1, 2),
    "BSH": lambda x: x.swapaxes(1, 2).reshape(2, x.shape[2], -1),
}
CAUSAL = np.triu(np.ones((2048, 2048), bool), 1)


@pytest.mark.parametrize("layout", [*LAYOUTS, "BNSD_BSND"])
def test_attention_in_each_layout(layout):
    given, returned = (LAYOUTS[layout.split("_")[side]] for side in (0, -1))
    mask, shift = RNG.random((2, 3, 5)) < 0.4, normal(1, 4, 3, 5)
    mask[..., 0] = False
    y, log_sum = attention(Q, K, V, 0.3, lambda *at: not mask[at], shift)
    operands, attrs = [*map(given, (Q, K, V)), shift, mask], {"input_layout": layout, **HEADS}
    agree(lambda *xs: ge.PromptFlashAttention(*xs, scale_value=0.3, sparse_mode=1, **attrs), operands, returned(y))
    agree(
        lambda *xs: ge.FusedInferAttentionScore(*xs, scale=0.3, softmax_lse_flag=True, **attrs),
        operands,
        returned(y),
        log_sum,
    )


@pytest.mark.parametrize(
    ("mode", "mask", "sees"),
    [
        (0, None, lambda b, i, j: True),
        (0, np.zeros((4, 8), bool), lambda b, i, j: i - 1 <= j <= i),
        (2, CAUSAL, lambda b, i, j: j <= i),
        (3, CAUSAL, lambda b, i, j: j <= i + 2),
        (4, CAUSAL, lambda b, i, j: i + 1 <= j <= i + 2),
    ],
)
def test_the_sparse_modes(mode, mask, sees):
    def prompt(q, k, v, mask=None):
        return ge.PromptFlashAttention(
            q, k, v, None, mask, sparse_mode=mode, pre_tokens=1, input_layout="BNSD", **HEADS
        )

    agree(prompt, [Q, K, V] if mask is None else [Q, K, V, mask], attention(Q, K, V, 1, sees)[0])


def test_the_lengths_of_a_step_are_those_of_the_keys():
    q, mask, lengths = Q[:, :, :1], np.array([[0, 1, 0, 0, 0], [1, 0, 0, 0, 0]], bool), np.int64([5, 3])
    y, _ = attention(q, K, V, 1, lambda b, i, j: j < lengths[b] and not mask[b, j])

    def step(q, k, v, mask, lengths):
        return ge.IncreFlashAttention(q, k, v, None, mask, lengths, input_layout="BNSD", **HEADS)

    agree(step, [q, K, V, mask, lengths], y)


@pytest.mark.parametrize("attrs", [{"input_layout": "TND"}, {"block_size": 16}, {"sparse_mode": 3}])
def test_any_other_attention_is_opaque(attrs):
    attrs = {"input_layout": "BNSD", **HEADS, **attrs}
    assert is_opaque(lambda *xs: ge.FusedInferAttentionScore(*xs, **attrs)[0], Q, K, V)


def test_a_sum_across_devices_has_a_type_but_no_value():
    def total(x):
        return ge.HcomAllReduce(x, reduction="sum", group="all")

    assert model_on(total, X).graph.outputs[0].shape == X.shape
    assert is_opaque(total, X)


def test_the_operators_of_caffe():
    image, w = normal(2, 3, 5, 5), normal(4, 3, 5, 5)
    agree(lambda *xs: ge.Eltwise(*xs, coeff=[2.0, -1.0]), [X, Y], 2 * X - Y)
    agree(lambda *xs: ge.Eltwise(*xs, mode=0), [X, Y], X * Y)
    agree(lambda *xs: ge.Eltwise(*xs, mode=2), [X, Y], np.maximum(X, Y))
    padded = np.pad(image, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=-np.inf)
    agree(lambda x: ge.Pooling(x, window=[2, 2], stride=[2, 2]), [image], padded.reshape(2, 3, 3, 2, 3, 2).max((3, 5)))
    agree(lambda x: ge.Pooling(x, mode=1, global_pooling=True), [image], image.mean((2, 3), keepdims=True))
    expected = np.einsum("nchw,ochw->no", image, w) + GAMMA[:4]
    agree(lambda *xs: ge.FullyConnection(*xs, num_output=4), [image, w, GAMMA[:4]], expected)
    agree(ge.PlaceHolder, [X], X)


@pytest.mark.parametrize("is_right", [True, False])
def test_a_rewrite_into_a_fused_operator_is_checked(is_right):
    @rule(lambda gate, up: gate * op.Sigmoid(gate) * up)
    def fuse(gate, up):
        return ge.SwiGlu(op.Concat(*((gate, up) if is_right else (up, gate)), axis=-1))

    model = model_on(lambda gate, up: gate * op.Sigmoid(gate) * up, X, Y)
    if is_right:
        assert gerewrite.apply(model, fuse, require_verified=True).passes[0].verified == 1
    else:
        with pytest.raises(gerewrite.GerewriteError, match="values"):
            gerewrite.apply(model, fuse)

"""onnxruntime's fused operators go back to standard ones."""

import re

import ml_dtypes
import numpy as np
import pytest

import gerewrite
from gerewrite import op
from helpers import build, model_of, needs_recent_kernels, ops, run
from lowered import BY_NAME, assert_lowered, assert_same_results, microsoft, random_feeds, weights

pytestmark = pytest.mark.slow
X = "float32[B,S,8]"
PAST = "float32[B,2,P,4]"


def int32(numbers):
    return np.array(numbers, "int32")


def assert_unfused(name, function, types, *feeds, opset=11, **options):
    model = build("onnx", function, *types.split(), opset=opset)
    assert_lowered(model, f"unfuse_{name}", *feeds, **options)
    assert not any(node.domain for node in model.graph.get_all_nodes())
    return model


def attention(x, *others, **attrs):
    width = sum(attrs.get("qkv_hidden_sizes", [24]))
    return microsoft.Attention(x, weights(8, width, dtype=x.dtype), weights(width, dtype=x.dtype), *others, **attrs)


@needs_recent_kernels
@pytest.mark.parametrize(
    ("types", "attrs", "feeds"),
    [
        (f"{X} int32[B,L]", {"qkv_hidden_sizes": [8, 8, 4]}, [int32([[1, 1, 0], [0, 0, 0]]), int32([[0], [1]])]),
        (
            f"{X} int32[B,S,S]",
            {"unidirectional": 1, "scale": 0.3},
            [np.tri(3, k=-1, dtype="int32") * int32([[[1]], [[0]]])],
        ),
        (
            f"{X} int32[L]",
            {"mask_filter_value": -3.0},
            [int32([2, 0]), int32([3, 2, 1, 0]), int32([3, 1, 1, 1, 1, 1, 1, 1])],
        ),
        (f"{X} int32[B,T] float32[2,B,2,P,4]", {"unidirectional": 1, "outputs": 2}, [None]),
    ],
)
def test_attention(types, attrs, feeds):
    def function(*inputs):
        return attention(*inputs, num_heads=2, **{"outputs": 1, **attrs})

    assert_unfused(
        "attention", function, types, *({} if mask is None else {"x1": mask} for mask in feeds), tolerance=2e-3
    )


def multi_head(*inputs, outputs=1, **attrs):
    return microsoft.MultiHeadAttention(*inputs, num_heads=2, outputs=outputs, **attrs)


@needs_recent_kernels
@pytest.mark.parametrize(
    ("function", "types"),
    [
        (
            lambda q, k, v, mask: multi_head(q, k, v, weights(22), mask, unidirectional=1),
            "float32[B,L,8] float32[B,L,6] int32[B]",
        ),
        (lambda q, k, v, bias: multi_head(q, k, v, weights(24), None, bias), f"{PAST} {PAST} float32[B,1,S,P]"),
        (
            lambda q, k, v, *others: multi_head(q, k, v, None, *others, unidirectional=1, outputs=3),
            f"{X} {X} int32[B,T] float32[1,2,S,T] {PAST} {PAST}",
        ),
    ],
)
def test_multi_head_attention(function, types):
    assert_unfused("multi_head_attention", function, f"{X} {types}", tolerance=2e-3)


def test_attention_in_float16():
    types = "float16[B,S,8] float16[B,L,8] float16[B,L,8] int32[B,L]"
    hidden = {"x3": int32([[0, 0, 0, 0], [1, 0, 1, 0]])}
    assert_unfused(
        "multi_head_attention", lambda q, k, v, mask: multi_head(q, k, v, None, mask), types, hidden, tolerance=4e-3
    )


def step(model, batch, new, past, lengths, total):
    feeds = random_feeds(model, B=batch, S=new, P=past, T=total)
    return feeds | {"x3": int32(lengths) - 1, "x4": int32(total)}


def grouped(qkv, past_key, past_value, last_places, total, position_ids=None, bias=None, *, sink=None, **attrs):
    tables = (
        [weights(16, 8, dtype=qkv.dtype), weights(16, 8, dtype=qkv.dtype)[::-1].copy()]
        if attrs.get("do_rotary")
        else [None] * 2
    )
    operands = [qkv, None, None, past_key, past_value, last_places, total, *tables, position_ids, bias, sink]
    return microsoft.GroupQueryAttention(*operands, num_heads=4, kv_num_heads=2, outputs=3, **attrs)


GROUPED = "float32[B,S,128] float32[B,2,P,16] float32[B,2,P,16] int32[B] int32[]"


@needs_recent_kernels
@pytest.mark.parametrize(
    ("attrs", "more"),
    [
        ({"do_rotary": 1}, ""),
        ({"local_window_size": 2, "softcap": 2.0, "scale": 0.5}, ""),
        ({"do_rotary": 1, "rotary_interleaved": 1}, "int64[B,S] float32[B,1,S,T]"),
        ({"sink": weights(4), "local_window_size": 2}, ""),
        ({"local_window_size": 2}, ""),
        ({"causal": 0}, ""),
    ],
)
def test_group_query_attention(attrs, more):
    types, function = f"{GROUPED} {more}", lambda *inputs: grouped(*inputs, **attrs)
    model = build("onnx", function, *types.split())
    padded_prompt, decoding = step(model, 2, 4, 0, [4, 1], 4), step(model, 2, 1, 3, [4, 2], 4)
    further_prompt, in_a_buffer = step(model, 1, 3, 2, [5], 5), step(model, 2, 1, 6, [3, 2], 3)
    name = "capped_group_query_attention" if "softcap" in attrs else "group_query_attention"
    assert_unfused(name, function, types, padded_prompt, decoding, further_prompt, in_a_buffer)


@needs_recent_kernels
@pytest.mark.parametrize("wrong", ["padding", "rotation"])
def test_the_check_draws_lengths_that_show_a_wrong_cache(wrong):
    @gerewrite.node_rule(microsoft.GroupQueryAttention)
    def careless(node):
        qkv, _, _, past_key, past_value, last_places, total, *_ = node.inputs
        if wrong == "padding" and last_places.producer.is_input:
            return grouped(qkv, past_key, past_value, last_places * 0 + total - 1, total, do_rotary=1)
        if wrong == "rotation" and past_key.producer.is_input:
            return grouped(qkv, -past_key, past_value, last_places, total, do_rotary=1)[0], *node.outputs[1:]

    model = build("onnx", lambda *inputs: grouped(*inputs, do_rotary=1), *GROUPED.split())
    with pytest.raises(gerewrite.PassError, match="changed the values"):
        gerewrite.apply(model, careless)


@pytest.mark.parametrize(
    ("types", "attrs"),
    [
        (f"{X} int64[B,S]", {}),
        (f"{X} int64[1]", {"interleaved": 1}),
        ("float32[B,2,S,6] int64[B,S]", {"rotary_embedding_dim": 4, "num_heads": 2}),
    ],
)
def test_rotary_embedding(types, attrs):
    def function(x, places):
        return microsoft.RotaryEmbedding(x, places, weights(9, 2), weights(9, 2)[::-1].copy(), **attrs)

    assert_unfused("rotary_embedding", function, types)


def skipping(operator, *others):
    return lambda x, skip: operator(x, skip, *others, epsilon=1e-5, outputs=4)[::3]


def embedding(ids, segments, mask):
    tables = weights(5, 8), weights(7, 8), weights(2, 8)
    return microsoft.EmbedLayerNormalization(ids, segments, *tables, weights(8), weights(8), mask, outputs=3)


def conv(x, addend):
    attrs = {"activation": "Clip", "activation_params": [0.0, 1.0], "pads": [1, 1, 1, 1]}
    return microsoft.FusedConv(x, weights(2, 2, 3, 3), weights(2), addend, **attrs)


@needs_recent_kernels
@pytest.mark.parametrize(
    ("name", "function", "types"),
    [
        ("skip_layer_norm", skipping(microsoft.SkipLayerNormalization, weights(8), weights(8), weights(8)), f"{X} {X}"),
        ("skip_layer_norm", skipping(microsoft.SkipLayerNormalization, weights(8)), "float32[4,S,8] float32[2,S,8]"),
        (
            "skip_rms_norm",
            skipping(microsoft.SkipSimplifiedLayerNormalization, weights(8, dtype="e")),
            "float16[B,S,8] float16[S,8]",
        ),
        ("embed_layer_norm", embedding, "int32[B,S] int32[B,S] int32[B,S]"),
        ("gelu", lambda x: microsoft.BiasGelu(x, weights(8)), X),
        ("fast_gelu", lambda x: microsoft.FastGelu(x, weights(8)), X),
        ("quick_gelu", microsoft.QuickGelu, X),
        ("matmul", lambda a, b: microsoft.FusedMatMul(a, b, transBatchA=1, transB=1, alpha=0.5), f"float32[S,B,8] {X}"),
        (
            "gemm",
            lambda x: microsoft.FusedGemm(x, weights(3, 8), transB=1, activation="LeakyRelu", activation_alpha=0.1),
            "float32[B,8]",
        ),
        ("conv", conv, "float32[B,2,4,4] float32[B,2,4,4]"),
        (
            "dynamic_matmul",
            lambda x: microsoft.DynamicQuantizeMatMul(x, octets(8, 3), weights(3), octets(3), weights(3)),
            X,
        ),
        (
            "integer_matmul",
            lambda x: microsoft.MatMulIntegerToFloat(x, octets(8, 3), weights(1), weights(3)),
            "uint8[B,8]",
        ),
        ("dequantize", lambda x: microsoft.DequantizeLinear(x, weights(8), np.arange(8, dtype="int16")), "int16[B,8]"),
        ("dequantize", lambda x: microsoft.DequantizeLinear(x, weights(), octets()), "uint8[B,8]"),
        ("quantize", lambda x: microsoft.QuantizeLinear(x, np.array(0.01, "f"), np.array(900, "uint16")), X),
    ],
)
def test_layers(name, function, types):
    assert_unfused(name, function, types, tolerance=2e-3 if "float16" in types else 1e-4)


@pytest.mark.parametrize(
    ("name", "type"), [("simplified", "SimplifiedLayerNormalization"), ("early", "LayerNormalization")]
)
def test_the_norms_in_the_default_domain(name, type):
    text = f"g (float[B,S,4] x, float[4] gain) => (float[B,S,4] y) {{ y = {type}<epsilon=0.1>(x, gain) }}"
    model = model_of(text, opset=11)
    assert_lowered(model, f"unfuse_{name}_layer_norm")
    assert type not in ops(model)


def octets(*shape):
    return np.asarray(np.random.default_rng(0).integers(0, 256, shape, dtype="uint8"))


@needs_recent_kernels
@pytest.mark.parametrize(
    ("bits", "others", "level"),
    [
        (4, [], 0),
        (2, [octets(5, 1), None, weights(5)], 0),
        (8, [octets(5, 3)], 1),
        (4, [weights(5, 3) + 8], 0),
        (4, [weights(5, 3), np.arange(40, dtype="int32") % 3], 0),
    ],
)
def test_packed_matmul(bits, others, level):
    attrs = {"K": 40, "N": 5, "bits": bits, "block_size": 16, "accuracy_level": level}

    def function(x):
        return microsoft.MatMulNBits(x, octets(5, 3, 2 * bits), weights(5, 3) / 8, *others, **attrs)

    assert_unfused("packed_matmul", function, "float32[B,S,40]")


def test_a_product_that_may_round_to_int8_becomes_the_exact_one():
    def product(level):
        attrs = {"K": 32, "N": 5, "bits": 4, "block_size": 32, "accuracy_level": level}
        return build("onnx", lambda x: microsoft.MatMulNBits(x, octets(5, 1, 16), weights(5), **attrs), "float32[B,32]")

    model = product(4)
    report = gerewrite.apply(model, without="com.microsoft")
    assert report.passes[0].verified == 1
    assert "round the activations" in str(report)
    assert_same_results(product(1), model, random_feeds(model))


@needs_recent_kernels
@pytest.mark.parametrize(
    ("table", "zero_points"),
    [(octets(5, 24), []), (octets(5, 24), [octets(5, 2)]), ((octets(5, 48) % 8).astype(ml_dtypes.int4), [])],
)
def test_packed_gather(table, zero_points):
    def function(ids):
        return microsoft.GatherBlockQuantized(table, ids, weights(5, 3), *zero_points, block_size=16)

    assert_unfused("packed_gather", function, "int64[B,S]", {"x0": np.array([[0, 4, -5], [5, -6, 2]])}, opset=21)


def normalized_groups(x):
    groups = x.reshape(2, 9, 2, 4)
    normal = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-5)
    return normal.reshape(x.shape) * weights(8) + weights(8)


def attended(qkv):
    q, k, v = qkv.transpose(3, 0, 2, 1, 4)
    shares = np.exp(np.einsum("bhqw,bhkw->bhqk", q, k) / 2)
    return np.einsum("bhqk,bhkw->bqhw", shares / shares.sum(-1, keepdims=True), v).reshape(2, 3, 8)


IMAGE = "float32[B,S,S,8]"


@pytest.mark.parametrize(
    ("name", "function", "types", "expected"),
    [
        ("multi_head_attention", multi_head, "float32[B,S,2,3,4]", attended),
        (
            "bias_add",
            lambda x, skip: microsoft.BiasAdd(x, weights(8), skip),
            f"{X} {X}",
            lambda x, skip: x + skip + weights(8),
        ),
        (
            "bias_split_gelu",
            lambda x: microsoft.BiasSplitGelu(x, np.float32([0] * 4 + [20] * 4)),
            X,
            lambda x: x[..., :4] * (x[..., 4:] + 20),
        ),
        (
            "group_norm",
            lambda x: microsoft.GroupNorm(x, weights(8), weights(8), groups=2, activation=1),
            IMAGE,
            lambda x: normalized_groups(x) / (1 + np.exp(-normalized_groups(x))),
        ),
        (
            "skip_group_norm",
            lambda x, skip: microsoft.SkipGroupNorm(x, weights(8), weights(8), skip, groups=2, activation=0),
            f"{IMAGE} float32[B,8]",
            lambda x, skip: normalized_groups(x + skip[:, None, None]),
        ),
        (
            "channels_last_conv",
            lambda x: microsoft.NhwcConv(x, weights(5, 3, 3, 8)),
            IMAGE,
            lambda x: np.einsum("nhwc,mhwc->nm", x, weights(5, 3, 3, 8))[:, None, None],
        ),
    ],
)
def test_what_only_a_gpu_runs_is_lowered_but_not_called_verified(name, function, types, expected):
    model = build("onnx", function, *types.split(), opset=11)
    feeds = random_feeds(model)
    (report,) = gerewrite.apply(model, BY_NAME[f"unfuse_{name}"], require_verified=False).passes
    assert (report.applied, report.verified) == (1, 0)
    np.testing.assert_allclose(run(model, **feeds)[0], expected(*feeds.values()), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "function", "reason"),
    [
        ("quick_gelu", lambda x: microsoft.QuickGelu(x, beta=1.0), "not handled.*beta"),
        ("quick_gelu", lambda x: microsoft.QuickGelu(x, x), "inputs or attributes that are not handled"),
        ("skip_layer_norm", lambda x: microsoft.SkipLayerNormalization(x, x, weights(8), outputs=2), "output 1"),
        ("attention", lambda x: attention(x, num_heads=2, do_rotary=1, outputs=1), "only on a GPU"),
        ("gemm", lambda x: microsoft.FusedGemm(op.Flatten(x, axis=2), weights(8, 3), activation="Selu"), "Selu"),
    ],
)
def test_what_is_not_handled_is_declined(name, function, reason):
    assert re.search(reason, str(gerewrite.explain(build("onnx", function, X), BY_NAME[f"unfuse_{name}"])))

"""Ascend's fused operators in ONNX, and the chips and limits of their kernels.

The judge is onnxruntime. It runs each fused operator as a function that is written here, as atc's importer reads it.
"""

import numpy as np
import onnx
import pytest
from attention_graphs import LEAST, attention
from test_attention_fusions import SIZES, inputs_of

import gerewrite
from gerewrite import op
from gerewrite.errors import UsageError
from gerewrite.testing.graph_sources import model_of
from helpers import build, ops, run

pytestmark = pytest.mark.filterwarnings("error::gerewrite.GerewriteWarning")
A2, DUO = "Ascend910B3", "Ascend310P3"
NORM = """ square = Mul(x, x)  mean = ReduceMean(square, last)  epsilon = Constant<value_float=1e-6>()
    sum = Add(mean, epsilon)  root = Sqrt(sum)  r = Reciprocal(root)  unit = Mul(x, r)  y = Mul(unit, gain) """
LAST = "last = Constant<value_ints=[-1]>()"
FUNCTIONS = [
    f"NPURmsNorm<epsilon>(x, gain) => (y, r) {{ {LAST} {NORM} }}",
    f"NPUAddRmsNorm<epsilon>(a, b, gain) => (y, r, x) {{ {LAST} x = Add(a, b) {NORM} }}",
    """NPURotaryMul(x, cos, sin) => (y) { a, b = Split<axis=3, num_outputs=2>(x)  minus = Neg(b)
        turned = Concat<axis=3>(minus, a)  p = Mul(x, cos)  q = Mul(turned, sin)  y = Add(p, q) }""",
    """NPUGeluV2<approximate>(x) => (y) { root = Constant<value_float=1.4142135>()  a = Div(x, root)  e = Erf(a)
        p = Mul(x, e)  sum = Add(x, p)  two = Constant<value_float=2.0>()  y = Div(sum, two) }""",
    # For four heads that share two, and a mask that hides keys.
    """NPUPromptFlashAttention<scale_value, num_heads, num_key_value_heads, input_layout, pre_tokens, next_tokens>
        (q, k, v, shift, hidden) => (y) { heads = Constant<value_ints=[0, 0, 1, 1]>()
        keys = Gather<axis=1>(k, heads)  values = Gather<axis=1>(v, heads)  t = Transpose<perm=[0, 1, 3, 2]>(keys)
        product = MatMul(q, t)  scale = Constant<value_float: float = @scale_value>()  scores = Mul(product, scale)
        least = Constant<value_float=-1e30>()  masked = Where(hidden, least, scores)  weights = Softmax(masked)
        y = MatMul(weights, values) }""",
]


def as_imported(model):
    message = model.to_onnx()
    header = '<domain: "npu", opset_import: ["" : 18]>'
    message.functions.extend(onnx.parser.parse_function(f"{header} {text}") for text in FUNCTIONS)
    return message


def optimized(model, chip=None, **keywords):
    gerewrite.optimize(model, target="ascend", soc_version=chip, assume="usual", **keywords)
    return ops(model)


def norm(x, epsilon=1e-6):
    return x / op.Sqrt(op.ReduceMean(x * x, axes=[-1]) + epsilon) * np.linspace(1, 2, x.shape[-1], dtype=x.dtype)


def gelu(x):
    return x * (op.Erf(x / np.sqrt(2).item()) + 1) * 0.5


def test_norms_and_gelu_in_onnx():
    def layer(x):
        total = x + gelu(norm(x))
        return norm(total), total

    before, after = (build("onnx", layer, "float32[N,8]", opset=18) for _ in range(2))
    assert optimized(after) == ["NPURmsNorm", "NPUGeluV2", "NPUAddRmsNorm"]
    assert ("npu", 1) in [(entry.domain, entry.version) for entry in after.to_onnx().opset_import]
    x = np.random.default_rng(0).normal(0, 0.002, (3, 8)).astype("f")
    np.testing.assert_allclose(run(as_imported(after), x0=x), run(before, x0=x), atol=1e-5)


def test_the_domain_can_be_ruled_out():
    model = build("onnx", lambda x: gelu(norm(x)), "float32[N,8]", opset=18)
    assert {"Sqrt", "Erf"} <= set(optimized(model, without=["npu"]))
    assert [entry.domain for entry in model.to_onnx().opset_import] == [""]


def test_no_norm_is_fused_whose_epsilon_the_importer_would_replace():
    def layer(x):
        return norm(x + op.Tanh(x), epsilon=1e-5)

    assert "Sqrt" in optimized(build("onnx", layer, "float32[N,8]", opset=18))
    assert optimized(build("ge", layer, "float32[N,8]")) == ["Tanh", "AddRmsNorm"]


@pytest.mark.slow
def test_attention_and_rotary_embeddings_in_onnx(monkeypatch):
    monkeypatch.setattr("attention_graphs.WIDTH", 16)
    block = attention(shared=2, cache=True, fill=LEAST, rotary="halves")
    before, after = (model_of(block, "onnx", 18) for _ in range(2))
    assert optimized(after, A2).count("NPURotaryMul") == 2
    (node,) = after.graph.find("NPUPromptFlashAttention")
    # The importer's default for these is 0, with which a query would see only the key at its own place.
    assert min(node.attrs["pre_tokens"], node.attrs["next_tokens"]) == 2**31 - 1
    assert (node.attrs["num_heads"], node.attrs["num_key_value_heads"], node.inputs[3].shape) == (4, 2, (0,))
    for sizes in SIZES:
        feeds = inputs_of(before, sizes)
        for actual, expected in zip(run(as_imported(after), **feeds), run(before, **feeds), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_the_standards_fused_operators_come_to_ascends_through_a_lower_opset():
    def layer(q, kv, cos, sin, keep):
        q = op.RMSNormalization(q, np.linspace(1, 2, 16, dtype="f"), epsilon=1e-6)
        q = op.RotaryEmbedding(q, cos, sin, rotary_embedding_dim=8, num_heads=4)
        return op.Gelu(op.Attention(q, kv, op.Tanh(kv), keep))

    types = ["float32[2,4,3,16]", "float32[2,2,3,16]", "float32[2,3,4]", "float32[2,3,4]", "bool[2,1,3,3]"]
    before, after = (build("onnx", layer, *types, opset=23) for _ in range(2))
    fused = [type for type in optimized(after, A2, opset=18) if type.startswith("NPU")]
    assert fused == ["NPURmsNorm", "NPURotaryMul", "NPUPromptFlashAttention", "NPUGeluV2"]
    rng = np.random.default_rng(0)
    feeds = {each.name: rng.normal(size=each.shape).astype("f") for each in before.graph.inputs}
    feeds["x4"] = feeds["x4"] > 0
    feeds["x4"][0, 0, 0] = False
    np.testing.assert_allclose(run(as_imported(after), **feeds), run(before, **feeds), atol=1e-5)


def test_onnxs_own_function_for_the_gelu_by_tanh_is_fused():
    model = build("onnx", lambda x: op.Gelu(x, approximate="tanh"), "float32[4]", opset=20)
    assert optimized(model, opset=18) == ["NPUGeluV2"]
    assert model.graph.find("NPUGeluV2")[0].attrs["approximate"] == "tanh"


def attend(q, k, v, bias=None):
    scores = q @ op.Transpose(k, perm=[0, 1, 3, 2]) * 0.1
    return op.Softmax(scores if bias is None else scores + bias, axis=-1) @ v


@pytest.mark.parametrize(
    ("dialect", "chip", "queries", "width", "has_bias", "expected"),
    [
        ("ge", None, 8, 64, True, "FusedInferAttentionScore"),
        ("ge", None, 8, 40, False, None),
        ("ge", None, 1, 40, False, "FusedInferAttentionScore"),
        ("ge", A2, 8, 640, False, None),
        ("ge", DUO, 8, 64, False, "PromptFlashAttention"),
        ("ge", DUO, 8, 64, True, None),
        ("ge", "Ascend910A", 8, 64, False, None),
        ("onnx", "Ascend910_9391", 8, 64, True, "NPUPromptFlashAttention"),
        ("onnx", A2, 1, 40, False, None),
        ("onnx", "Ascend950PR_9599", 8, 64, False, None),
        ("onnx", None, 8, 64, False, None),
    ],
)
def test_attention_goes_by_the_chip_and_the_limits(dialect, chip, queries, width, has_bias, expected):
    types = [f"float32[1,2,{tokens},{width}]" for tokens in (queries, 8, 8)] + [f"float32[1,2,{queries},8]"] * has_bias
    left = optimized(build(dialect, attend, *types, opset=18 if dialect == "onnx" else None), chip, verify=False)
    assert [type for type in left if "Attention" in type] == ([expected] if expected else [])


@pytest.mark.slow
@pytest.mark.parametrize("opset", [11, 13])
def test_the_fusions_are_checked_at_an_old_opset_too(opset):
    def layer(x, cos, sin, bias):
        q = halves(norm(x), cos, sin)
        return gelu(attend(q, x, x, bias))

    types = ["float32[1,2,3,16]", "float32[3,16]", "float32[3,16]", "float32[3,3]"]
    fused = [type for type in optimized(build("onnx", layer, *types, opset=opset), A2) if type.startswith("NPU")]
    assert fused == ["NPURmsNorm", "NPURotaryMul", "NPUPromptFlashAttention", "NPUGeluV2"]


@pytest.mark.parametrize(("assume", "connected"), [((), [True, False]), ("finite", [False, True])])
def test_a_mask_hides_keys_only_where_no_score_is_nan(assume, connected):
    causal = np.triu(np.full((8, 8), LEAST, "f"), 1)
    model = build("ge", lambda *operands: attend(*operands, causal), *["float32[1,2,8,16]"] * 3)
    gerewrite.optimize(model, target="ascend", assume=assume)
    (node,) = model.graph.find("FusedInferAttentionScore")
    assert [each is not None for each in node.inputs[3:5]] == connected


def halves(x, cos, sin):
    first, second = op.Split(x, split=[x.shape[3] // 2] * 2, axis=3)
    return x * cos + op.Concat(-second, first, axis=-1) * sin


def pairs(x, cos, sin):
    even, odd = (op.Slice(x, [start], [x.shape[3]], [3], [2]) for start in (0, 1))
    turned = op.Concat(op.Unsqueeze(-odd, axes=[-1]), op.Unsqueeze(even, axes=[-1]), axis=-1)
    return x * cos + op.Reshape(turned, list(x.shape)) * sin


@pytest.mark.parametrize(
    ("rotate", "chip", "x", "table", "is_fused"),
    [
        (halves, None, "2,4,6,16", "2,1,6,16", True),
        (halves, None, "2,6,4,16", "6,1,16", True),
        (halves, None, "2,4,6,16", "1,4,6,16", False),
        (halves, None, "1,4,6,896", "6,896", False),
        (halves, "Ascend950PR_9599", "1,4,6,896", "6,896", True),
        (halves, DUO, "1,4,6,64", "6,64", False),
        (halves, DUO, "1,4,6,128", "6,128", True),
        (pairs, None, "2,4,6,16", "6,16", True),
        (pairs, None, "2,4,6,16", "2,1,6,16", False),
        (pairs, None, "40,25,6,16", "6,16", False),
        (pairs, DUO, "1,4,6,128", "6,128", False),
    ],
)
def test_a_rotary_embedding_goes_by_the_chip_and_the_limits(rotate, chip, x, table, is_fused):
    model = build("ge", rotate, *(f"float32[{sizes}]" for sizes in (x, table, table)))
    assert ("Neg" not in optimized(model, chip, verify=False)) == is_fused


@pytest.mark.parametrize(("chip", "expected"), [("Ascend310B4", []), ("Ascend910A", ["RmsNorm"])])
def test_a_chip_gets_only_the_kernels_that_it_has(chip, expected):
    model = build("ge", lambda x, y: norm(x + x * op.Sigmoid(x) * y), "float32[2,8]", "float32[2,8]")
    assert [type for type in optimized(model, chip, verify=False) if type.endswith(("Norm", "Glu"))] == expected


def test_an_unknown_chip_is_refused_with_the_known_ones():
    with pytest.raises(UsageError, match=r"Ascend310P.*not 'Ascend123'"):
        optimized(build("ge", op.Relu, "float32[2]"), "Ascend123")

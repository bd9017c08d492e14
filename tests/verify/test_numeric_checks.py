"""Wrong rewrites are refused and right ones are not, as rules and as graph passes, in either runtime."""

import math

import numpy as np
import pytest

import gerewrite
from gerewrite import PassError, graph_pass, op, rule
from gerewrite.verify.runtime import runtimes
from helpers import build, model_of, ops, snapshot

RNG = np.random.default_rng(0)
W, B = RNG.normal(size=(8, 8)).astype("f"), RNG.normal(size=8).astype("f")
X = "float32[N,8]"


def layer_norm(x, epsilon=1e-12):
    centred = x - op.ReduceMean(x, axes=[-1])
    return centred / op.Sqrt(op.ReduceMean(centred**2, axes=[-1]) + epsilon) * B.astype(x.dtype)


def fused_norm(epsilon):
    return lambda x: op.LayerNormalization(x, B.astype(x.dtype), epsilon=epsilon)


def gelu(x, root=math.sqrt(2)):  # noqa: B008
    return 0.5 * x * (1 + op.Erf(x / root))


def softmax(x):
    powers = op.Exp(x)
    return powers / op.ReduceSum(powers, axes=[-1])


# The type of the input, what there was, and what replaces it.
WRONG = {
    "relu as abs": (X, op.Relu, op.Abs),
    "relu6 as relu": (X, lambda x: op.Clip(x, 0, 6), op.Relu),
    "epsilon": (X, layer_norm, fused_norm(1e-5)),
    "slightly other epsilon": (X, layer_norm, fused_norm(1e-10)),
    "gelu constant": (X, lambda x: op.Gelu(x), lambda x: gelu(x, 1.414)),
    "tanh gelu": (X, gelu, lambda x: op.Gelu(x, approximate="tanh")),
    "tiny addend": (X, lambda x: x + 1e-12, op.Identity),
    "nan cancels": (X, lambda x: x - x, lambda x: op.ConstantOfShape(op.Shape(x))),
    "root of negatives": (X, lambda x: op.Sqrt(x) ** 2, op.Identity),
    "lossy casts": (X, lambda x: op.Cast(op.Cast(x, to=np.float16), to=np.float32), op.Identity),
    "narrowed integers": ("int64[N]", lambda x: op.Cast(op.Cast(x, to=np.int32), to=np.int64), op.Identity),
    "integer division": ("int32[N]", lambda x: x / 2 * 2, op.Identity),
    "ties": (X, lambda x: op.Greater(x, 1), lambda x: op.GreaterOrEqual(x, 1)),
    "rounding": (X, op.Round, lambda x: op.Floor(x + 0.5)),
    "overflow": (X, op.Softmax, softmax),
    "cancellation": (X, op.Neg, lambda x: 1e6 - (x + 1e6)),
    "square transposes": (
        "float32[3,3,3]",
        lambda x: op.Transpose(x, perm=[1, 2, 0]),
        lambda x: op.Transpose(x, perm=[2, 0, 1]),
    ),
    "slice bound": ("float32[N]", lambda x: op.Slice(x, [0], [512]), op.Identity),
    "axis": ("float32[N,N]", lambda x: op.Softmax(x, axis=0), op.Softmax),
    "half precision": ("float16[N,8]", lambda x: x * 1.05, op.Identity),
    "one element": ("float32[]", op.Relu, op.Abs),
}
RIGHT = {
    "layer norm": (X, layer_norm, fused_norm(1e-12)),
    "layer norm in half precision": ("float16[N,8]", lambda x: layer_norm(x, 1e-3), fused_norm(1e-3)),
    "gelu": (X, gelu, lambda x: op.Gelu(x)),
    "the original overflows": (X, softmax, op.Softmax),
    "softplus": (X, lambda x: op.Log(1 + op.Exp(x)), op.Softplus),
    "sigmoid": (X, lambda x: 1 / (1 + op.Exp(-x)), op.Sigmoid),
    "tanh": (X, op.Tanh, lambda x: 2 * op.Sigmoid(2 * x) - 1),
    "absorption": (X, lambda x: x + 100 - 100, op.Identity),
    "reciprocal": (X, lambda x: x / 3, lambda x: x * (1 / 3)),
    "folded weights": (X, lambda x: (x @ W + B) @ W, lambda x: x @ (W @ W) + B @ W),
    "folded scale": ("float64[N,8]", lambda x: (x - 0.3) * 7.1, lambda x: x * 7.1 - 0.3 * 7.1),
    "max as relu": (X, lambda x: op.Max(x, 0), op.Relu),
    "indices": ("int64[N]", lambda i: op.Gather(W, i) * 2, lambda i: op.Gather(W * 2, i)),
    "divisors": ("int32[N]", lambda x: op.Neg(100 / x), lambda x: -100 / x),
    "symbols that must agree": ("float32[N,K]", lambda x: x @ W * 2, lambda x: x @ (W * 2)),
    "a kernel needs room": (
        "float32[1,1,H,H]",
        lambda x: -op.Conv(x, W[None, None]),
        lambda x: op.Conv(x, -W[None, None]),
    ),
    "unknown rank": ("float32", lambda x: x + x, lambda x: x * 2),
}


@pytest.fixture(params=["onnx", "ge", "onnx without onnxruntime"])
def dialect(request, monkeypatch):
    if "without" in request.param:
        monkeypatch.setattr(runtimes, "onnxruntime", lambda: None)
    return request.param.split()[0]


def replace(dialect, type, old, new, **options):
    @graph_pass(**options)
    def swap(graph):
        graph.replace_uses(graph.outputs[0], new(graph.inputs[0]))
        graph.prune()

    return gerewrite.apply(build(dialect, old, type), swap).passes[0]


@pytest.mark.parametrize("name", WRONG)
def test_wrong(dialect, name):
    with pytest.raises(PassError, match=r"'swap'.* changed the values"):
        replace(dialect, *WRONG[name])


@pytest.mark.parametrize("name", RIGHT)
def test_right(dialect, name):
    entry = replace(dialect, *RIGHT[name])
    assert (entry.verified, entry.reasons) == (1, {})


def test_tolerance_admits_an_approximation(dialect):
    assert replace(dialect, *WRONG["tanh gelu"], tolerance=1e-3).verified == 1
    with pytest.raises(PassError):
        replace(dialect, *WRONG["tanh gelu"], tolerance=1e-6)


@rule(lambda x: op.Abs(x))
def drop_abs(x):
    return x


def test_the_region_is_widened_before_refusing(dialect):
    for function in (lambda x: op.Abs(op.Relu(x)), lambda x: op.Abs(op.Transpose(op.Exp(x)) * 2 + 1)):
        assert gerewrite.apply(build(dialect, function, X), drop_abs).passes[0].verified == 1
    with pytest.raises(PassError, match=r"'drop_abs'.*at Abs 'Abs'.*element \[\d,\d\] was [\d.]+, and is now -"):
        gerewrite.apply(build(dialect, lambda x: op.Abs(op.Tanh(x)), X), drop_abs)


def test_widening_does_not_hide_a_wrong_epsilon(dialect):
    pattern = rule(lambda x, e: x / op.Sqrt(op.ReduceMean(x**2, axes=[-1]) + e))
    wrong = pattern(lambda x: x / op.Sqrt(op.ReduceMean(x * x, axes=[-1]) + 1e-5))
    model = build(dialect, lambda x: (y := x @ W + B * 100) / op.Sqrt(op.ReduceMean(y**2, axes=[-1]) + 1e-12), X)
    with pytest.raises(PassError, match="small inputs"):
        gerewrite.apply(model, wrong)


def test_each_sites_own_weights_count():
    """The rule is right for the first two sites, whose weights are all ones."""
    weights = [np.ones(8, "f"), np.ones(8, "f"), B]
    model = build("onnx", lambda x: [-(x * each) for each in weights], X)
    with pytest.warns(gerewrite.GerewriteWarning):
        (entry,) = gerewrite.apply(model, rule(lambda x, w: -(x * w))(lambda x: -x), on_error="skip").passes
    assert (entry.verified, entry.undone) == (2, 1)


def test_a_replacement_that_does_not_load_has_failed():
    model = build("onnx", lambda a, b: a @ a + b, "int32[2,2]", "int32[2]")
    with pytest.raises(PassError, match="does not load where the original does"):
        gerewrite.apply(model, rule(lambda x, b: x @ x + b)(lambda x, b: op.onnx.Gemm(x, x, b)))


@pytest.mark.parametrize(
    ("dialect", "old", "reason"),
    [
        ("onnx", lambda x: op.onnx.Bernoulli(x), "Bernoulli is random"),
        ("onnx", lambda x: op.onnx.domain("acme").Mystery(x), "the meaning of Mystery is not known"),
        ("ge", lambda x: op.ge.Mystery(x), "the meaning of this Mystery is not known"),
    ],
)
def test_what_cannot_be_run_is_unverified(dialect, old, reason):
    model = build(dialect, lambda x: -old(x), X)
    (entry,) = gerewrite.apply(model, rule(old)(lambda x: op.Relu(x)), require_verified=False).passes
    assert (entry.applied, entry.verified, entry.unverified, entry.reasons) == (1, 0, 1, {reason: 1})


def test_without_verification_nothing_counts_as_verified():
    (entry,) = gerewrite.apply(build("onnx", lambda x: -op.Abs(x), X), drop_abs, verify=False).passes
    assert (entry.verified, entry.reasons) == (0, {"numeric checks are off": 1})


def swap_operands(graph):
    for node in (*graph.find(op.Add), *graph.find(op.Sub)):
        (a, b), (first, second) = node.inputs, node.in_ports
        graph.reconnect(first, b)
        graph.reconnect(second, a)


def equalise(graph, back=0.5):
    for node, factor in zip(graph.find(op.MatMul), (2, back), strict=True):
        node.inputs[1].const = node.inputs[1].const * factor


def change_slope(graph):
    (node,) = graph.find(op.LeakyRelu)
    node.attrs["alpha" if graph.dialect == "onnx" else "negative_slope"] = 0.2


def share_duplicates(graph):
    first, second = (node.outputs[0] for node in graph.find(op.MatMul))
    graph.replace_uses(second, first)


@pytest.mark.parametrize(
    ("function", "edit", "is_right"),
    [
        (lambda x: -(x + B), swap_operands, True),
        (lambda x: -(x - B), swap_operands, False),
        (lambda x: -(op.Relu(x @ W) @ W), equalise, True),
        (lambda x: -(op.Relu(x @ W) @ W), lambda graph: equalise(graph, 0.6), False),
        (lambda x: -op.LeakyRelu(x), change_slope, False),
        (lambda x: x @ W * (x @ W), share_duplicates, True),
        (lambda x: x @ W * (x @ W.T), share_duplicates, False),
        (lambda x: op.Softmax(x + 3), lambda graph: graph.bypass(graph.find(op.Add)[0]), True),
        (lambda x: op.Sigmoid(x + 3), lambda graph: graph.bypass(graph.find(op.Add)[0]), False),
        (lambda x: (op.Relu(x), op.Abs(x)), lambda graph: graph.set_outputs(graph.outputs[:1] * 2), None),
    ],
)
def test_graph_passes_that_edit_in_place(dialect, function, edit, is_right):
    model = build(dialect, function, X)
    if is_right:
        (entry,) = gerewrite.apply(model, graph_pass(edit)).passes
        assert entry.verified == entry.applied > 0
        return
    gerewrite.apply(model, "remove_abs")
    before = snapshot(model.graph)
    with pytest.raises(PassError, match="changed the values" if is_right is False else None):
        gerewrite.apply(model, graph_pass(edit))
    assert snapshot(model.graph) == before


def test_an_edit_in_a_subgraph_is_checked():
    model = model_of("""g (bool p, float[2] x) => (float[2] y) {
        y = If(p) <then_branch = t () => (float[2] a) { n = Neg(x) a = Relu(n) },
                   else_branch = e () => (float[2] b) { b = Abs(x) }> }""")
    with pytest.raises(PassError, match="changed the values"):
        gerewrite.apply(model, graph_pass(lambda graph: [graph.bypass(node) for node in graph.find(op.Neg)]))
    assert ops(model) == ["If", "Neg", "Relu", "Abs"]


def test_an_original_that_never_runs_is_not_blamed_on_the_pass():
    model = model_of(
        """g (bool[2] i, float[N,1,4] x) => (float[N,2,4] y, int64[2] k) <int64 one = {1}> {
        c = Cast <to = 7> (i)  k = Add(c, one)  y = Gather <axis = 1> (x, k) }"""
    )
    [entry] = gerewrite.apply(model, ["int64_to_int32"], require_verified=False).passes
    assert (entry.applied, entry.unverified) == (1, 1)


def test_no_elements_fill_only_a_size_that_may_be_zero():
    text = "g (float[{},0,2] x) => (float[?,2] y) <int64[2] s = {{0, 2}}> {{ y = Reshape(x, s) }}"
    assert not gerewrite.check(model_of(text.format("N")))
    (violation,) = gerewrite.check(model_of(text.format('"N+1"')))
    assert violation.message == "cannot reshape [N+1,0,2] to [0,2]"

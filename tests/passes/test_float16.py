"""What `float32_to_float16` leaves is judged in ONNX's reference evaluator, where NumPy really computes in float16."""

import re

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import gerewrite
from gerewrite import UsageError, graph_pass, op
from helpers import DIALECTS, build, ops, parse

PASS = "float32_to_float16"
ROW = np.float32([[1, 2, 3, 4]])
RMS_NORM = """g (float[1,4] x) => (float[1,4] y) <float gain = {{400}}, float two = {{2}}, float eps = {{0.00001}}> {{
    h = Mul(x, gain)  square = {}  mean = ReduceMean<axes=[-1]>(square)  shifted = Add(mean, eps)
    root = Sqrt(shifted)  unit = Div(h, root)  y = Tanh(unit) }}"""
PRODUCT = """g (float[1,4] x) => (float[1,1] y) <float[4,1] w = {100, 100, 100, 100}, float down = {0.001}> {
    h = MatMul(x, w)  z = Mul(h, down)  y = Neg(z) }"""


def converted(proto, *samples, **options):
    model = gerewrite.load(proto)
    report = gerewrite.apply(model, PASS, samples=samples, options=options)
    return model, report.passes[0]


def in_float32(model):
    """The results of the operators that still read float32, but for Casts."""
    nodes = (node for node in model.graph.get_all_nodes() if node.outputs and node.type != "Cast")
    singles = (node for node in nodes if any(port.value.dtype == np.float32 for port in node.in_ports))
    return {node.outputs[0].name.removesuffix("_inner") for node in singles}


def reference(proto, **feeds):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(proto).run(None, feeds)


def assert_close(model, proto, **feeds):
    for actual, expected in zip(reference(model.to_onnx(), **feeds), reference(proto, **feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0.01, atol=0.002, equal_nan=False, strict=True)


def kept(entry, because):
    return [name for remark in entry.remarks if because in remark.text for name in remark.nodes]


def stated_error(entry):
    return float(re.search(r"error on the samples is (\S+)", str(entry))[1])


@pytest.mark.parametrize("square", ["Pow(h, two)", "Mul(h, h)"])
def test_the_statistics_of_a_norm_stay(square):
    proto = parse(RMS_NORM.format(square))
    model, entry = converted(proto, {"x": ROW / 1000})
    assert kept(entry, "squares of a norm") == ["square", "mean", "shifted", "root", "unit"]
    assert in_float32(model) == {"square", "mean", "shifted", "root", "unit"}
    assert_close(model, proto, x=ROW)


@pytest.mark.parametrize(
    ("body", "stays", "scale"),
    [
        ("e = Exp(x)  s = ReduceSum(e)  p = Div(e, s)  y = Neg(p)", "e s p", 10),
        ("e = Exp(x)  s = Add(e, one)  l = Log(s)  y = Neg(l)", "e s l", 10),
        ("d = Add(x, x)  c = Pow(d, three)  t = Tanh(c)  y = Mul(x, t)", "c t", 100),
        ("n = ReduceL2(x)  u = Div(x, n)  y = Neg(u)", "n u", 15000),
        ("d = Sub(x, x)  g = Add(d, tiny)  r = Sqrt(g)  i = Div(one, r)  u = Mul(d, i)  y = Neg(u)", "d g r i u y", 1),
        ("s = Tanh(x)  y = Mul(s, s)", "", 1),
    ],
)
def test_what_is_known_to_be_risky_stays(body, stays, scale):
    constants = "<float one = {1}, float three = {3}, float tiny = {1e-12}>"
    proto = parse(f"g (float[1,4] x) => (float[1,4] y) {constants} {{ {body} }}")
    model, entry = converted(proto, {"x": ROW * [1, 1, 1, 2]})
    assert in_float32(model) == set(stays.split()) == set(kept(entry, "kept"))
    assert_close(model, proto, x=ROW * scale)


@pytest.mark.parametrize(
    "mask",
    [
        "m = Where(hidden, least, zero)",
        "f = Cast<to=1>(hidden)  m = Mul(f, least)",
        "n = Shape(x)  f = ConstantOfShape<value=float[1] {-3e38}>(n)  m = Where(hidden, f, zero)",
        "m = Where(hidden, edge, zero)",
        "m = If(yes) <then_branch = a () => (float[1,4] p) { p = Where(hidden, least, zero) },"
        "else_branch = b () => (float[1,4] q) { q = Neg(x) }>",
    ],
)
def test_a_mask_stays_although_the_sample_hides_nothing(mask):
    proto = parse(
        "g (float[1,4] x, bool[1,4] hidden) => (float[1,4] y)"
        "<float least = {-3e38}, float edge = {-65504}, float zero = {0}, bool yes = {1}>"
        f"{{ {mask}  s = Add(x, m)  p = Softmax(s)  y = Neg(p) }}"
    )
    model, entry = converted(proto, {"x": ROW, "hidden": ROW < 0})
    assert {"s", "p"} <= set(kept(entry, "mask"))
    assert "y" not in in_float32(model)
    assert_close(model, proto, x=-20 * ROW, hidden=ROW > 0)


def test_a_mask_that_a_product_adds_stays():
    proto = parse(
        "g (float[1,4] x, float[1,1] hidden) => (float[1,2] y)"
        "<float[4,2] w = {1, 2, 3, 4, 4, 3, 2, 1}, float low = {-1e9}>"
        "{ m = Mul(hidden, low)  s = Gemm(x, w, m)  y = Softmax(s) }"
    )
    model, _ = converted(proto, {"x": ROW, "hidden": [[1e-9]]})
    assert_close(model, proto, x=ROW, hidden=np.ones((1, 1), "f"))


@pytest.mark.parametrize(
    "body",
    [
        "g = Mul(f, two)  w = Floor(g)  n = Cast<to=7>(w)  s = Concat<axis=0>(lead, n)  y = Resize(a, , , s)",
        "r = Div(wanted, f)  s = Concat<axis=0>(ones, r)  y = Resize(a, , s)",
        "e = Squeeze(f)  p = Range(zero, e, one)  w = Mul(p, two)  c = Cos(w)  y = Mul(a, c)",
    ],
)
def test_size_arithmetic_stays(body):
    proto = parse(
        "g (float[1,1,T] x) => (float[1,1,?] y) <float[1] two = {2}, int64[2] lead = {1, 1}, float[2] ones = {1, 1},"
        "float[1] wanted = {4102}, float zero = {0}, float one = {1}>"
        f"{{ a = Tanh(x)  t = Shape<start=2>(a)  f = Cast<to=1>(t)  {body} }}"
    )
    model, _ = converted(proto, {"x": np.ones((1, 1, 8), "f")})
    assert not {"a", "y"} & in_float32(model) - ({"y"} if "wanted" in body else set())
    assert_close(model, proto, x=np.ones((1, 1, 2051), "f"))


def test_the_angles_of_a_rotary_embedding_stay():
    proto = parse(
        "g (int64[1,S] positions) => (float[2,S] y) <float[2] rates = {1, 0.3}, int64[1] last = {1}> {"
        "p = Cast<to=1>(positions)  r = Unsqueeze(rates, last)  a = MatMul(r, p)  c = Cos(a)  y = Neg(c) }"
    )
    model, _ = converted(proto, {"positions": [[0, 1]]})
    assert "y" not in in_float32(model)
    assert_close(model, proto, positions=np.int64([[2049, 70001]]))


@pytest.mark.parametrize(
    ("scale", "options", "stays", "why"),
    [
        (1, {}, set(), "3 of 3"),
        (100, {}, {"h", "z"}, "a value overflows on the samples"),
        (5000, {}, {"h", "z"}, "a value overflows on the samples"),
        (1e-5, {}, {"h", "z", "y"}, "a value underflows on the samples"),
        (50, {"headroom": "1"}, set(), "3 of 3"),
    ],
)
def test_the_samples_decide(scale, options, stays, why):
    proto = parse(PRODUCT)
    model, entry = converted(proto, {"x": ROW * scale / 2}, {"x": ROW * scale}, **options)
    assert (in_float32(model), why in str(entry)) == (stays, True)
    assert_close(model, proto, x=ROW * scale)


def test_a_product_that_only_just_fits_is_scaled_down():
    proto = parse(PRODUCT)
    model, entry = converted(proto, {"x": ROW * 50})
    assert model.graph.find("MatMul")[0].outputs[0].dtype == np.float16
    assert kept(entry, "scaled down") == ["h"]
    assert_close(model, proto, x=ROW * 200)


@pytest.mark.parametrize(("scale", "stays"), [(0.5, set()), (1, {"e", "y"})])
def test_the_headroom_of_an_exponential_is_that_of_its_operand(scale, stays):
    proto = parse("g (float[1,4] x) => (float[1,4] y) { e = Exp(x)  y = Neg(e) }")
    model, _ = converted(proto, {"x": ROW * scale})
    assert in_float32(model) == stays
    assert_close(model, proto, x=ROW * scale * 4)


def test_what_costs_more_than_the_stated_error_stays():
    proto = parse(
        "g (float[1,4] x) => (float[1,4] y) <float big = {1000}>"
        "{ a = Softsign(x)  b = Neg(a)  up = Add(b, big)  down = Sub(up, big)  c = Tanh(down)  y = Neg(c) }"
    )
    (expected,) = reference(proto, x=ROW)
    for limit, stays in (("0.002", {"up", "down"}), ("0.9", set())):
        model, entry = converted(proto, {"x": ROW}, max_error=limit)
        assert in_float32(model) == stays == set(kept(entry, f"max_error={limit}"))
        error = abs(reference(model.to_onnx(), x=ROW)[0] - expected).max() / abs(expected).max()
        assert error * 0.95 <= stated_error(entry) <= float(limit)


def test_ranges_are_measured_across_slices_and_sequences():
    steps = " ".join(f"v{step + 1} = Add(v{step}, v{step if step > 60 else 0})" for step in range(72))
    proto = parse(
        "g (float[1,4] x) => (float[1,4] y) <int64 first = {0}> { v0 = Abs(x)  all = SequenceConstruct(v0)"
        f" {steps}  again = SequenceAt(all, first)  y = Add(v72, again) }}"
    )
    model, _ = converted(proto, {"x": ROW})
    # v61 is 62 times x, and each later one twice the one before. A sequence takes v0.
    assert {name for name in in_float32(model) if name.startswith("v")} == {f"v{step}" for step in (0, *range(68, 73))}


def test_a_random_model_is_measured_on_one_draw_of_its_noise():
    proto = parse(
        "g (float[1,4] x) => (float[1,4] y) <float big = {1000}>"
        "{ r = RandomUniformLike(x)  s = Add(x, r)  up = Add(s, big)  down = Sub(up, big)  y = Neg(down) }"
    )
    model, entry = converted(proto, {"x": ROW})
    assert in_float32(model) == {"r", "up", "down"}
    assert 0 < stated_error(entry) < 0.01


@pytest.mark.parametrize(
    ("body", "samples", "why"),
    [
        ("y = Neg(x)", [], "needs a sample"),
        ("a = Neg(x)  y = acme.Mystery(a)", [ROW], "cannot measure its error on the samples: cannot evaluate"),
        ("a = Neg(x)  y = Gather(a, far)", [ROW], "cannot measure its error on the samples: cannot evaluate"),
        ("a = Neg(x)  y = Sqrt(a)", [ROW], "'y' has no finite number"),
        ("y = Neg(x)", [ROW[:0]], "no output has an element"),
        ("a = Neg(x)  y = Dropout(a, half, yes)", [ROW.repeat(16, 0)], "the model is random"),
    ],
)
def test_what_cannot_be_measured_is_an_error_even_where_passes_are_skipped(body, samples, why):
    constants = "<int64[1] far = {7}, float half = {0.5}, bool yes = {1}>"
    proto = parse(f"g (float[N,4] x) => (float[?,4] y) {constants} {{ {body} }}", imports=', "acme" : 1')
    with pytest.raises(UsageError, match=why):
        gerewrite.apply(gerewrite.load(proto), PASS, samples=[{"x": x} for x in samples], on_error="skip")


def spread(shape, scales):
    return (np.random.default_rng(0).normal(size=shape) * scales).astype("f")


@pytest.mark.parametrize(
    "large",
    [
        np.where(np.arange(16) == 3, -1e4, 0),
        np.where(np.arange(16) > 1, -1e9, 0),
        np.where(np.arange(16) > 7, -500, 0),
        spread((4, 16), [[300], [0], [300], [300]]),
        np.geomspace(0.1, 5000, 16),
    ],
    ids=["one mask", "nearly all masked", "large channels", "large rows", "all scales"],
)
@pytest.mark.parametrize("cancels", ["up = Add(x, big)  small = Sub(up, big)", "small = Sub(lifted, big)"])
def test_a_large_element_hides_no_error(cancels, large):
    proto = parse(
        "g (float[4,16] x, float[4,16] lifted, float[4,16] large) => (float[4,16] y) <float big = {1000}>"
        f"{{ {cancels}  y = Add(small, large) }}"
    )
    x = spread((4, 16), 1)
    feeds = {"x": x, "lifted": x + 1000, "large": np.broadcast_to(large, x.shape).astype("f")}
    model, entry = converted(proto, feeds)
    assert "small" in kept(entry, "max_error")
    np.testing.assert_allclose(reference(model.to_onnx(), **feeds), reference(proto, **feeds), rtol=0.01, atol=0.02)


@pytest.mark.parametrize("scales", [1, [[300], [1], [0.01], [1]]], ids=["alike", "rows apart"])
def test_products_are_halved_although_some_results_are_near_zero(scales):
    weights = spread((32, 500), 0.2)
    weights[0, :3] = 1e-9
    mask = np.where(np.arange(500) % 3, 0, -1e9).astype("f")
    model = build("onnx", lambda x: x @ weights + mask, "float32[4,32]")
    gerewrite.apply(model, PASS, samples={"x0": spread((4, 32), scales)})
    assert model.graph.find("MatMul")[0].outputs[0].dtype == np.float16


def test_a_bias_that_hides_a_column_by_a_number_that_fits_is_halved():
    bias = np.float32([0, -1e4, 0.25, 0])
    model = build("onnx", lambda x: op.Gemm(x, spread((4, 4), 1), bias), "float32[1,4]")
    gerewrite.apply(model, PASS, samples={"x0": ROW})
    assert model.graph.find("Gemm")[0].outputs[0].dtype == np.float16


def test_a_row_that_underflows_is_seen_beside_an_ordinary_one():
    proto = parse("g (float[2,4] x) => (float[2,4] y) { y = Neg(x) }")
    assert in_float32(converted(proto, {"x": ROW * np.float32([[1], [1e-8]])})[0]) == {"y"}


SMALL, FAR = ROW / 8, np.float32([[0, 981.3, -30, 30]])


@pytest.mark.parametrize(
    "body",
    [
        "a = Mul(x, rates)  z = Sin(a)",
        "t = Transpose(x)  o = MatMul(t, rates)  c = Cos(o)  z = ReduceSum<keepdims=1>(c, first)",
        "a = MatMul(x, square)  b = MatMul(a, square)  c = Div(b, gain)  z = Sin(c)",
        "z = Gemm<alpha=100000.0>(x, square)",
        "a = Mul(x, rates)  d = Cast<to=11>(a)  s = Sin(d)  z = Cast<to=1>(s)",
        "a = Mul(x, rates)  z = If(yes) <then_branch = t () => (float[1,4] p) { p = Sin(a) },"
        "else_branch = e () => (float[1,4] q) { q = Neg(a) }>",
        "a = Mul(x, rates)  z = Mod<fmod=1>(a, one)",
        "a = Mul(x, rates)  f = Floor(a)  z = Sub(a, f)",
        "s = Sigmoid(x)  p = Clip(s, low, high)  q = Sub(one, p)  odds = Div(p, q)  z = Log(odds)",
        "p = Clip(x, low, high)  q = Sub(one, p)  odds = Div(p, q)  z = Add(odds, odds)",
        "s = Tanh(x)  m = Mul(s, high)  z = Atanh(m)",
        "p = Softmax(x)  g = Max(p, guards)  z = Log(g)",
        "a = Abs(x)  g = Add(a, guards)  r = Div(one, g)  z = Add(r, r)",
        "r = Relu(x)  g = Add(r, guards)  z = Mul(g, gains)",
        "m = Sub(x, one)  r = Relu(m)  s = Mul(r, guards)  g = Mul(s, gain)  z = Mul(g, gain)",
        "z = LeakyRelu<alpha=100000.0>(x)",
        "n = Neg(x)  a = Add(n, one)  l = LeakyRelu<alpha=1e-8>(a)  z = Mul(l, gains)",
        "r = Max(x, one)  c = Min(r, one)  z = LayerNormalization<epsilon=1e-12>(c, rates)",
        "n = Shape(x)  f = ConstantOfShape<value=float[1] {1e-9}>(n)  a = Abs(x)  g = Add(a, f)  z = Log(g)",
    ],
)
def test_what_the_sample_does_not_reach_survives(body):
    proto = parse(
        "g (float[1,4] x) => (float[1,4] y) <float[1,4] rates = {1, 0.9, 0.3, 0.1}, int64[1] first = {0},"
        "float[4,4] square = {1, 2, 3, 4, 0.9, 0.7, 0.3, 0.1, 1, 1, 1, 1, 2, 2, 2, 2}, bool yes = {1},"
        "float one = {1}, float low = {0.0001}, float high = {0.99999}, float[4] guards = {1e-8, 1e-8, 0.5, 0.5},"
        "float[4] gains = {1e8, 1e8, 1, 1}, float gain = {100}>"
        f"{{ {body}  y = Neg(z) }}"
    )
    assert_close(converted(proto, {"x": SMALL})[0], proto, x=FAR)


def test_a_fill_that_is_an_attribute_stays():
    proto = parse(
        "g (float[1,4] x) => (float[1,4] y)"
        "{ p = Pad<pads=[0, 0, 0, 1], value=-1e9>(x)  y = Slice<starts=[0], ends=[4], axes=[1]>(p) }",
        opset=9,
    )
    assert in_float32(converted(proto, {"x": ROW})[0]) == {"p", "y"}


def test_an_input_that_is_zero_on_the_samples_may_be_a_mask():
    proto = parse("g (float[1,4] x, float[1,4] mask) => (float[1,4] y) { s = Add(x, mask)  y = Softmax(s) }")
    model, _ = converted(proto, {"x": ROW, "mask": 0 * ROW})
    assert_close(model, proto, x=ROW, mask=np.full_like(ROW, -1e5))


@pytest.mark.parametrize(("conditions", "scale", "stays"), [([1], 1, "e"), ([1, 0], 1, ""), ([1, 0], 100, "h z")])
def test_a_branch_goes_by_the_samples_that_take_it(conditions, scale, stays):
    proto = parse(
        "g (float[1,4] x, bool c) => (float[1,4] y) <float up = {400}> { y = If(c) <"
        "then_branch = a () => (float[1,4] t) { h = Mul(x, up)  z = Tanh(h)  t = Neg(z) },"
        "else_branch = b () => (float[1,4] e) { e = Neg(x) }> }"
    )
    model, _ = converted(proto, *({"x": ROW * scale, "c": bool(each)} for each in conditions))
    assert in_float32(model) == set(stays.split())


@pytest.mark.parametrize("dialect", DIALECTS)
def test_both_dialects_are_measured(dialect):
    model = build(dialect, lambda x: op.Tanh(op.Neg(x) * 1000 / 4000) * 2, "float32[1,4]")
    entry = gerewrite.apply(model, PASS, samples=[{"x0": ROW * 100}]).passes[0]
    assert len(kept(entry, "overflows on the samples")) == 2
    np.testing.assert_allclose(gerewrite.evaluate(model, {"x0": ROW * 100})[0], -2)


def test_inputs_and_outputs_are_cast_on_request_without_casts_back_to_back():
    proto = parse(
        "g (float[1,4] x, bool[1,4] b, int64[1] i) => (float[1,4] y, float[1] z, float[1,4] e) {"
        "f = Cast<to=1>(b)  same = Cast<to=1>(x)  y = Add(same, f)  g = Gather<axis=1>(y, i)"
        "z = ReduceMax<axes=[1], keepdims=0>(g)  e = Exp(x) }"
    )
    model = gerewrite.load(proto)
    sample = {"x": ROW, "b": ROW > 2, "i": [1]}
    gerewrite.optimize(model, PASS, samples=sample, dtypes="float16", output_types="float16")
    graph = model.graph
    assert [value.dtype for value in (*graph.inputs, *graph.outputs)] == ["e", bool, "int64", "e", "e", "e"]
    assert [value.name for value in graph.outputs] == ["y", "z", "e"]
    assert sorted(node.inputs[0].producer.type for node in graph.find("Cast")) == ["Data", "Data", "Exp"]
    assert "Identity" not in ops(model)


@pytest.mark.parametrize("option", [{"headroom": "0.5"}, {"max_error": "1%"}, {"max_error": "nan"}])
def test_a_bad_option_is_named(option):
    with pytest.raises(UsageError, match=f"the option {next(iter(option))} is a number of at least"):
        converted(parse(PRODUCT), **option)


def test_a_word_of_keep_that_names_nothing_is_reported():
    model, entry = converted(parse(PRODUCT), {"x": ROW}, keep="z, Matmul")
    assert in_float32(model) == {"z"}
    assert "keep has 'Matmul'" in str(entry)


def test_an_overflow_between_float16_operators_shows():
    text = (
        "g (float[1,4] x) => (float[1,4] y) {{ h = Cast<to={}>(x)  s = Mul(h, h)  r = Div(h, s)  y = Cast<to=1>(r) }}"
    )
    single, half = (gerewrite.load(parse(text.format(to))) for to in (1, 10))
    assert not gerewrite.evaluate(half, {"x": ROW * 400})[0].any()
    for scale, is_equal in ((1, True), (400, False)):
        found = gerewrite.diff(single, half, values=True, samples=[{"x": ROW * scale}], tolerance=1e-3)
        assert found.equal == is_equal


def test_a_pass_sees_the_samples_and_adds_to_its_report(recwarn):
    @graph_pass
    def measure(graph, context):
        (result,) = gerewrite.evaluate(graph, context.samples[0])
        context.remark(f"{result.dtype} {result.item():g}", graph.get_direct_nodes()[3:6])

    report = gerewrite.apply(gerewrite.load(parse(PRODUCT)), measure, samples=[{"x": [[1, 2, 3, 4]]}])
    assert str(report) == "measure: matched nothing\n  float32 -1: 'h', 'z' and 1 more"
    assert report.to_dict()["passes"][0]["remarks"] == [{"text": "float32 -1", "nodes": ["h", "z", "y"]}]
    assert not recwarn

"""What `float32_to_float16` leaves is judged in ONNX's reference evaluator, where NumPy really computes in float16."""

import re

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import gerewrite
from gerewrite import PassError, graph_pass, op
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


@pytest.mark.parametrize("samples", [[], [{"x": ROW / 1000}]], ids=["no sample", "a small sample"])
@pytest.mark.parametrize("square", ["Pow(h, two)", "Mul(h, h)"])
def test_the_statistics_of_a_norm_stay(square, samples):
    proto = parse(RMS_NORM.format(square))
    model, entry = converted(proto, *samples)
    assert kept(entry, "squares of a norm") == ["square", "mean", "shifted", "root", "unit"]
    assert in_float32(model) == {"square", "mean", "shifted", "root", "unit"}
    assert_close(model, proto, x=ROW)


@pytest.mark.parametrize(
    ("body", "stays", "scale"),
    [
        ("e = Exp(x)  s = ReduceSum(e)  p = Div(e, s)  y = Neg(p)", "e s p", 10),
        ("e = Exp(x)  s = Add(e, one)  l = Log(s)  y = Neg(l)", "e s l", 10),
        ("c = Pow(x, three)  t = Tanh(c)  y = Mul(x, t)", "c t", 100),
        ("n = ReduceL2(x)  u = Div(x, n)  y = Neg(u)", "n u", 15000),
        ("d = Sub(x, x)  g = Add(d, tiny)  r = Sqrt(g)  i = Div(one, r)  u = Mul(d, i)  y = Neg(u)", "g r i u", 1),
        ("s = Sin(x)  y = Mul(s, s)", "", 1),
    ],
)
def test_what_is_known_to_be_risky_stays(body, stays, scale):
    constants = "<float one = {1}, float three = {3}, float tiny = {1e-12}>"
    proto = parse(f"g (float[1,4] x) => (float[1,4] y) {constants} {{ {body} }}")
    model, entry = converted(proto)
    assert in_float32(model) == set(stays.split()) == set(kept(entry, "kept"))
    assert "nothing was measured" in str(entry)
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
    assert_close(converted(proto)[0], proto, x=ROW, hidden=np.ones((1, 1), "f"))


@pytest.mark.parametrize("samples", [[], [{"x": np.ones((1, 1, 8), "f")}]], ids=["no sample", "a short sample"])
@pytest.mark.parametrize(
    "body",
    [
        "g = Mul(f, two)  w = Floor(g)  n = Cast<to=7>(w)  s = Concat<axis=0>(lead, n)  y = Resize(a, , , s)",
        "r = Div(wanted, f)  s = Concat<axis=0>(ones, r)  y = Resize(a, , s)",
        "e = Squeeze(f)  p = Range(zero, e, one)  w = Mul(p, two)  c = Cos(w)  y = Mul(a, c)",
    ],
)
def test_size_arithmetic_stays(body, samples):
    proto = parse(
        "g (float[1,1,T] x) => (float[1,1,?] y) <float[1] two = {2}, int64[2] lead = {1, 1}, float[2] ones = {1, 1},"
        "float[1] wanted = {4102}, float zero = {0}, float one = {1}>"
        f"{{ a = Tanh(x)  t = Shape<start=2>(a)  f = Cast<to=1>(t)  {body} }}"
    )
    model, _ = converted(proto, *samples)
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
        "{ a = Sin(x)  b = Neg(a)  up = Add(b, big)  down = Sub(up, big)  c = Tanh(down)  y = Neg(c) }"
    )
    (expected,) = reference(proto, x=ROW)
    for limit, stays in (("0.002", {"up", "down"}), ("0.9", set())):
        model, entry = converted(proto, {"x": ROW}, max_error=limit)
        assert in_float32(model) == stays == set(kept(entry, f"max_error={limit}"))
        error = abs(reference(model.to_onnx(), x=ROW)[0] - expected).max() / abs(expected).max()
        assert error == pytest.approx(stated_error(entry), rel=0.05)
        assert error <= float(limit)


def test_ranges_are_measured_across_slices_and_sequences():
    steps = " ".join(f"v{step + 1} = Add(v{step}, v{step if step > 60 else 0})" for step in range(72))
    proto = parse(
        "g (float[1,4] x) => (float[1,4] y) <int64 first = {0}> { v0 = Abs(x)  all = SequenceConstruct(v0)"
        f" {steps}  again = SequenceAt(all, first)  y = Div(v72, again) }}"
    )
    model, _ = converted(proto, {"x": ROW})
    # v61 is 62 times x, and each later one twice the one before.
    assert {name for name in in_float32(model) if name.startswith("v")} == {f"v{step}" for step in range(68, 73)}


def test_a_random_model_has_ranges():
    proto = parse("g (float[1,4] x) => (float[1,4] y) { r = RandomUniformLike(x)  s = Add(x, r)  y = Neg(s) }")
    model, _ = converted(proto, {"x": ROW * 1e5})
    assert in_float32(model) == {"r", "s", "y"}


def test_a_model_that_cannot_be_run_is_said_to_be_unmeasured():
    proto = parse("g (float[1,4] x) => (float[1,4] y) { a = Neg(x)  y = acme.Mystery(a) }", imports=', "acme" : 1')
    assert "nothing was measured, so other values may overflow too: cannot" in str(converted(proto, {"x": ROW})[1])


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
    gerewrite.optimize(model, PASS, dtypes="float16", output_types="float16")
    graph = model.graph
    assert [value.dtype for value in (*graph.inputs, *graph.outputs)] == ["e", bool, "int64", "e", "e", "e"]
    assert [value.name for value in graph.outputs] == ["y", "z", "e"]
    assert sorted(node.inputs[0].producer.type for node in graph.find("Cast")) == ["Data", "Data", "Exp"]
    assert "Identity" not in ops(model)


@pytest.mark.parametrize("option", [{"headroom": "0.5"}, {"max_error": "1%"}, {"max_error": "nan"}])
def test_a_bad_option_is_named(option):
    with pytest.raises(PassError, match=f"the option {next(iter(option))} is a number of at least"):
        converted(parse(PRODUCT), **option)


def test_a_word_of_keep_that_names_nothing_is_reported():
    model, entry = converted(parse(PRODUCT), keep="z, Matmul")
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

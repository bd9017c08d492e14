"""`--dim`, `--batch`, functions, and `extract` inside a subgraph. onnxruntime is the judge."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import GerewriteWarning, InvariantError, UsageError, op, rule
from helpers import DIALECTS, build, model_of, ops, parse, run, snapshot, tokens

LOCAL = ', "local" : 1'
pytestmark = pytest.mark.filterwarnings("error::gerewrite.GerewriteWarning")


def drawn(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


def shapes(infos):
    return [[dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in infos]


DECODER = """g (float[batch,seq] x, float[batch,past] cache, float[batch,"past + seq"] mask, float[dynamic] extra)
    => (float[batch,"past + seq"] y, float[batch,seq] z) {
    all = Concat<axis = 1>(cache, x)  y = Mul(all, mask)  z = local.Op(x) }"""


@pytest.mark.parametrize(
    ("dims", "inputs", "outputs"),
    [
        ({"batch": 1}, [[1, "seq"], [1, "past"], [1, "past + seq"]], [[1, "past + seq"], [1, "seq"]]),
        ({"past": 0, "batch": "B"}, [["B", "seq"], ["B", 0], ["B", "seq"]], [["B", "seq"], ["B", "seq"]]),
        ({"past": "3", "seq": 2}, [["batch", 2], ["batch", 3], ["batch", 5]], [["batch", 5], ["batch", 2]]),
        ({"seq": "batch", "batch": "seq"}, [["seq", "batch"], ["seq", "past"], ["seq", "batch+past"]], None),
    ],
)
def test_dims(dims, inputs, outputs):
    model = model_of(DECODER, imports=LOCAL)
    gerewrite.apply(model, [], dims={**dims, "dynamic": 4})
    graph = model.to_onnx().graph
    assert shapes(graph.input) == [*inputs, [4]]
    assert shapes(graph.output) == (outputs or [["seq", "batch+past"], ["seq", "batch"]])


@pytest.mark.parametrize(
    ("option", "status", "cause"),
    [
        ("--dim bach=1", 2, "did you mean 'batch'"),
        ("--dim batch=-1", 2, "neither a size nor a name"),
        ("--dim batch=1.5", 2, "neither a size nor a name"),
        ("--dim width=3", 1, "cannot follow the size width=3: the MatMul"),
        ("--batch 0", 2, "at least one"),
        ("--batch width", 2, "names another size"),
    ],
)
def test_sizes_that_are_refused(cli, option, status, cause):
    onnx.save(parse("g (float[batch,width] x) => (float[batch] y) <float[2] w = {1,2}> { y = MatMul(x, w) }"), "m.onnx")
    outcome = cli("convert", "m.onnx", "o.onnx", *option.split())
    assert (outcome.status, Path("o.onnx").exists()) == (status, False)
    assert cause in outcome.err


# Each has the batch of its input, x [B,4,6], in constants.
FIXED = {
    "rest": "<int64[3] s = {B,-1,3}> { r = Reshape(x, s) y = Softmax<axis = 1>(r) }",
    "flatten": "<int64[2] s = {B,24}> { r = Reshape(x, s) y = Softmax(r) }",
    "heads": """<int64[3] a = {4,B2,3}, int64[2] b = {B4,6}, int64[3] c = {4,B,6}> {
        t = Transpose<perm = [1,0,2]>(x)  heads = Reshape(t, a)  soft = Softmax<axis = 0>(heads)
        rows = Reshape(soft, b)  bent = Softmax(rows)  back = Reshape(bent, c)
        y = Transpose<perm = [1,0,2]>(back) }""",
    "class token": """<float[1,1,6] token = {1,2,3,4,5,6}, int64[3] s = {B,1,6}> {
        tokens = Expand(token, s)  y = Concat<axis = 1>(tokens, x) }""",
    "expand": """<int64[3] s = {B,4,6}, int64[1] one = {1}> { m = ReduceSum(x, one)  y = Expand(m, s) }""",
    "zeros": "<int64[3] s = {B,2,6}> { z = ConstantOfShape(s)  y = Concat<axis = 1>(z, x) }",
    "resize": "<int64[3] s = {B,4,12}> { y = Resize(x, , , s) }",
    "computed": """<int64[1] b = {B}, int64[1] rest = {-1}> {
        n = Shape<start = 2>(x)  s = Concat<axis = 0>(b, n, rest)  r = Reshape(x, s)  y = Softmax<axis = 1>(r) }""",
    "branch": """<int64[2] s = {B,-1}, bool c = {1}> { y = If(c) <
        then_branch = yes () => (float[B,24] t) { r = Reshape(x, s) t = Softmax(r) },
        else_branch = no () => (float[B,24] e) { e = Reshape(x, s) }> }""",
}


def fixed(body, batch):
    for word, number in (("B2", 2 * batch), ("B4", 4 * batch), ("B", batch)):
        body = body.replace(word, str(number))
    proto = parse(f"g (float[{batch},4,6] x) => (float[] y) {body}")
    proto.graph.output[0].type.tensor_type.ClearField("shape")
    return gerewrite.load(onnx.shape_inference.infer_shapes(proto, data_prop=True))


@pytest.mark.parametrize("case", FIXED)
@pytest.mark.parametrize(("old", "new"), [(1, "N"), (1, 8), (2, "N"), (4, 8)])
def test_batch(case, old, new):
    original, x = fixed(FIXED[case], old), drawn(8, 4, 6)
    model = original.copy()
    gerewrite.apply(model, [], batch=new)
    expected = np.concatenate([run(original, x=part)[0] for part in np.split(x, 8 // old)])
    np.testing.assert_allclose(run(model, x=x)[0], expected, rtol=1e-5)
    assert model.graph.inputs[0].shape == (new, 4, 6)
    if new == 8:
        assert ops(model) == ops(original)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("batch", ["N", 5])
def test_batch_in_both_dialects(cli, dialect, batch):
    def head(x):
        token = x.graph.add_const(drawn(1, 1, 3))
        return op.Softmax(op.Concat(token, op.Reshape(x, [1, -1, 3]), axis=1), axis=1)

    name, original, x = (
        f"m.{'onnx' if dialect == 'onnx' else 'air'}",
        build(dialect, head, "float32[1,2,6]"),
        drawn(5, 2, 6),
    )
    original.save(name)
    assert cli("optimize", name, "--batch", batch, "-o", name)[::2] == (0, "")
    expected = np.concatenate([gerewrite.evaluate(original, {"x0": row[None]})[0] for row in x])
    np.testing.assert_allclose(gerewrite.evaluate(gerewrite.load(name), {"x0": x})[0], expected, rtol=1e-5)


def test_a_batch_that_was_only_named():
    model = model_of("g (float[b,6] x) => (float[b,2,3] y) <int64[3] s = {1,-1,3}> { y = Reshape(x, s) }")
    gerewrite.apply(model, [], batch=4)
    assert run(model, x=drawn(4, 6))[0].shape == (4, 2, 3)


@pytest.mark.parametrize(
    "body",
    [
        "{ y = Softmax<axis = 0>(x) }",
        "{ m = ReduceMean(x) y = Sub(x, m) }",
        "<int64[1] a = {0}, int64[1] b = {1}> { y = Slice(x, a, b) }",
        "<int64[1] a = {0}> { y = Squeeze(x, a) }",
    ],
)
def test_a_model_that_mixes_its_batch_is_refused(body):
    model = fixed(body, 1)
    before = snapshot(model.graph)
    with pytest.raises(InvariantError, match="cannot take another batch"):
        gerewrite.apply(model, [], batch="N")
    assert snapshot(model.graph) == before


def test_what_batch_says():
    text = "g (float[1,4] x, float[4] k) => (float[1,4] y) { y = local.Op(x, k) }"
    with pytest.warns(GerewriteWarning) as caught:
        gerewrite.apply(model_of(text, imports=LOCAL), [], batch=2, require_verified=False)
    unverified, stays = (str(each.message) for each in caught)
    assert "single runs of its elements is unverified" in unverified
    assert "the first dim of 'k' is not the batch" in stays
    with pytest.raises(InvariantError, match="unverified"):
        gerewrite.apply(model_of(text, imports=LOCAL), [], batch=2)


def with_function(main, body, opset=17):
    header = f'<domain: "local", opset_import: ["" : {opset}{LOCAL}]>'
    return model_of(main + "".join(header + each for each in body.split("|")), opset=opset, ir=10, imports=LOCAL)


def test_batch_inside_a_function():
    body = "F (a) => (b) { s = Constant<value_ints = [1,-1]>() r = Reshape(a, s) b = Softmax(r) }"
    model = with_function("g (float[1,2,3] x) => (float[1,6] y) { y = local.F(x) }", body)
    with pytest.warns(GerewriteWarning, match="have been inlined"):
        gerewrite.apply(model, [], batch="N")
    np.testing.assert_allclose(run(model, x=drawn(4, 2, 3))[0].sum(1), [1] * 4, rtol=1e-5)


@pytest.mark.parametrize("shape", ["N,4,6", "2,4,6"])
@pytest.mark.parametrize("case", ["rest", "flatten", "computed", "resize"])
def test_shape_over_a_target_that_holds_the_batch(case, shape):
    with pytest.raises(InvariantError, match=r"cannot follow.*the Res.*--batch"):
        gerewrite.apply(fixed(FIXED[case], 1), [], shapes={"x": shape})


def test_shape_over_an_expand_that_holds_the_batch():
    with pytest.raises(InvariantError, match="--batch"):
        gerewrite.apply(fixed(FIXED["class token"], 1), [], shapes={"x": "N,4,6"})
    text = """g (float[1,4] x) => (float[1,4] y, float[1,4] z) <float k = {2}, int64[2] s = {1,4}> {
        y = Neg(x)  z = Expand(k, s) }"""
    with pytest.warns(GerewriteWarning, match="the Expand that makes 'z' seems to have the old batch"):
        gerewrite.apply(model_of(text), [], shapes={"x": "N,4"})


def test_shape_over_targets_that_follow():
    model = fixed("<int64[2] s = {-1,24}, int64[3] t = {0,2,-1}> { r = Reshape(x, s) y = Reshape(r, t) }", 1)
    gerewrite.apply(model, [], shapes={"x": "N,4,6"})
    assert run(model, x=drawn(5, 4, 6))[0].shape == (5, 2, 12)


# Calls that differ in dtype, rank, attributes and ports; a call within a call, and one within a branch.
CALLS = """g (float[N,3] x, double[2,2,3] d, bool c) => (float[N,3] y, double[2,2,3] z, float[N,3] w) {
    a, unused = local.Outer<axis = 0>(x)
    y = If(c) <then_branch = yes () => (float[N,3] t) { t, idle = local.Outer(a) },
               else_branch = no () => (float[N,3] e) { e = Neg(a) }>
    z, spare = local.Outer<axis = 1>(d)
    low = Constant<value = float {0.25}>()
    b = local.Bound(x, low)
    w = local.Bound(b) }"""
BODIES = """Outer <axis: int = -1> (p) => (q, r) {
        same = Identity(p)  q = local.Inner<along: int = @axis>(same)  r = Neg(p) }
    | Inner <along> (p) => (q) {
        two = Constant<value_int = 2>()  like = CastLike(two, p)  same = Identity(p)  scaled = Mul(same, like)
        first = Softmax<axis: int = @along>(scaled)  second = Softmax<axis = 1>(scaled)  third = Softmax(scaled)
        q = Sum(first, second, third) }
    | Bound (p, low) => (q) { q = Clip(p, low) }"""


def assert_same(model, original):
    onnx.checker.check_model(model.to_onnx())
    feeds = {"x": drawn(2, 3), "d": drawn(2, 2, 3, dtype=np.float64), "c": np.array(True)}
    for got, wanted in zip(run(model, **feeds), run(original, **feeds), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)


def test_inline_functions():
    model = with_function(CALLS, BODIES)
    (entry,) = gerewrite.apply(model, ["inline_functions"]).passes
    assert_same(model, with_function(CALLS, BODIES))
    proto = model.to_onnx()
    assert (len(proto.functions), len(proto.opset_import), entry.applied, entry.verified) == (0, 1, 8, 8)


def test_optimize_simplifies_a_body_for_all_its_calls():
    model = with_function(CALLS, BODIES)
    report = gerewrite.optimize(model)
    assert_same(model, with_function(CALLS, BODIES))
    bodies = {each.name: [node.op_type for node in each.node] for each in model.to_onnx().functions}
    assert bodies["Outer"] == ["Inner", "Neg"]
    assert [bodies["Inner"].count(type) for type in ("Identity", "CastLike", "Softmax")] == [0, 1, 3]
    assert (report.model_check.verdict, [entry.reasons for entry in report.passes if entry.reasons]) == ("equal", [])


def test_a_wrong_rule_inside_a_function_is_undone():
    @rule(lambda x: op.Softmax(x, axis=1))
    def swap(x):
        return op.Softmax(x, axis=-1)

    # It is right for a matrix, and the calls share no rank.
    main = "g (float[3,3] x, float[3,3,3] d) => (float[3,3] y, float[3,3,3] z) { y = local.F(x) z = local.F(d) }"
    model = with_function(main, "F (a) => (b) { b = Softmax<axis = 1>(a) }")
    with pytest.warns(GerewriteWarning, match="in the function 'F'.* undone"):
        report = gerewrite.optimize(model, [swap])
    assert model.to_onnx().functions[0].node[0].attribute[0].i == 1
    assert [(entry.applied, entry.undone) for entry in report.totals() if entry.name == "swap"] == [(0, 1)]


def test_functions_are_inlined_before_the_opset_is_raised(cli):
    body = "F (a) => (b) { m = ReduceMean<axes = [-1]>(a) b = Sub(a, m) } | Spare (a) => (b) { b = Neg(a) }"
    with_function("g (float[N,3] x) => (float[N,3] y) { y = local.F(x) }", body).save("m.onnx")
    outcome = cli("apply", "m.onnx", "--pass", "inline_functions", "--require-match", "--opset", 18, "-o", "o.onnx")
    assert outcome.status == 0
    assert [function.name for function in onnx.load("o.onnx").functions] == ["Spare"]
    np.testing.assert_allclose(run("o.onnx", x=drawn(2, 3)), run("m.onnx", x=drawn(2, 3)), rtol=1e-5)


@pytest.mark.parametrize("passes", [[], ["inline_functions"]])
def test_a_function_with_a_loop_and_a_large_constant(tmp_path, passes):
    body = """F (a) => (b) { n = Constant<value_int = 2>()  w = Constant<value = float {0}>()  same = Identity(w)
        b = Loop(n, , a) <body = step (int64 i, bool go, float[8192] s) => (bool on, float[8192] next) {
            on = Identity(go)  next = Add(s, same) }> }"""
    proto = with_function("g (float[8192] x) => (float[8192] y) { y = local.F(x) }", body).to_onnx()
    proto.functions[0].node[1].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(drawn(8192)))
    onnx.save(proto, tmp_path / "m.onnx")
    model = gerewrite.load(tmp_path / "m.onnx")
    report = gerewrite.optimize(model, passes)
    model.save(tmp_path / "o.onnx")
    np.testing.assert_allclose(run(tmp_path / "o.onnx", x=drawn(8192))[0], 3 * drawn(8192), rtol=1e-5)
    assert {entry.unverified for entry in report.totals() if entry.applied} == {0}


def test_a_function_that_calls_itself_is_left_alone():
    model = with_function("g (float[3] x) => (float[3] y) { y = local.F(x) }", "F (a) => (b) { b = local.F(a) }")
    assert "calls itself" in gerewrite.explain(model, "inline_functions").text(None)


SQUARE = "Square (p) => (q) { q = local.Times(p, p) } | Times (a, b) => (c) { c = Mul(a, b) }"
NESTED = """g (float[N,2] x, bool c, int64 n) => (float[N,2] y) <float[2] k = {1,-2}> {
    a = Abs(x)
    b = If(c) <
        then_branch = yes () => (float[N,2] t) { [call] called = local.Square(a)  t = Neg(called) },
        else_branch = no () => (float[N,2] t) {
            shifted = Add(a, k)
            t = Loop(n, , shifted) <body = step (int64 i, bool go, float[N,2] state) => (bool on, float[N,2] next) {
                on = Identity(go)  [product] scaled = Mul(state, shifted)  next = Neg(scaled) }> }>
    y = Exp(b) }"""


@pytest.mark.parametrize(
    ("options", "inputs", "expected", "functions"),
    [
        ("--to called", ["x"], [9, 1], 2),
        ("--node call", ["a"], [9, 1], 2),
        ("--from a --to shifted", ["a"], [-2, -1], 0),
        ("--from called", ["called"], [3, -1], 0),
        ("--from state --to next", ["state", "x"], [12, 1], 0),
        ("--node product", ["shifted", "state"], [9, 1], 0),
    ],
)
def test_extract_inside_a_subgraph(cli, options, inputs, expected, functions):
    with_function(NESTED, SQUARE).save("m.onnx")
    outcome = cli("extract", "m.onnx", "-o", "o.onnx", *options.split(), "--json")
    assert sorted(outcome.json["inputs"]) == inputs
    onnx.checker.check_model("o.onnx", full_check=True)
    assert run("o.onnx", **dict.fromkeys(inputs, np.array([[-3, 1]], np.float32)))[0].tolist() == [expected]
    assert len(onnx.load("o.onnx").functions) == functions


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--to t", "'yes' and 'no' each have"),
        ("--from called --to shifted", "do not see each other"),
        ("--from called --to y", "follows it"),
        ("--node call product", "different subgraphs"),
        ("--to calle", "did you mean 'called'"),
    ],
)
def test_regions_that_cannot_be_extracted(cli, options, cause):
    with_function(NESTED, SQUARE).save("m.onnx")
    outcome = cli("extract", "m.onnx", "-o", "o.onnx", *options.split())
    assert outcome.status == 2
    assert cause in outcome.err


def test_extract_inside_a_branch_of_ge(cli):
    text = """g (float[2] x, bool c) => (float[2] y) { a = Abs(x)  y = If(c) <
        then_branch = yes () => (float[2] t) { [minus] m = Neg(a)  t = Exp(m) },
        else_branch = no () => (float[2] e) { e = Relu(a) }> }"""
    onnx.save(parse(text), "m.onnx")
    assert cli("convert", "m.onnx", "m.air", "--dialect", "ge").status == 0
    assert cli("extract", "m.air", "--to", "minus", "-o", "o.air").status == 0
    assert gerewrite.evaluate(gerewrite.load("o.air"), {"x": [-3, 1]})[0].tolist() == [-3, -1]


def test_ge_has_no_named_sizes():
    with pytest.raises(UsageError, match="they name none, so use --shape or --batch"):
        gerewrite.apply(build("ge", op.Relu, "float32[?,2]"), [], dims={"batch": 1})


def test_a_real_model_is_fixed_rebatched_halved_and_joined(cli, minilm):
    fixing = "--dim batch_size=1 --dim sequence_length=9 --no-verify"
    middle = "/encoder/layer.2/output/LayerNorm/Add_1_output_0"
    assert cli("optimize", minilm, "-o", "m.onnx", *fixing.split()).status == 0
    for command in (
        "convert m.onnx m.onnx --batch N",
        f"extract m.onnx --to {middle} -o a.onnx",
        f"extract m.onnx --from {middle} -o b.onnx",
        "join a.onnx b.onnx -o m.onnx",
    ):
        assert cli(*command.split())[::2] == (0, "")
    np.testing.assert_allclose(run("m.onnx", **tokens(4))[0], run(minilm, **tokens(4))[0], atol=1e-4)

"""Copying one model into another: `Model.copy`, `Graph.inline` and `join`. onnxruntime is the judge."""

import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import EditError, GerewriteWarning, Graph, InvariantError, Model, UsageError, op
from gerewrite.files import wire
from gerewrite.transforms import foreign_graphs
from helpers import DIALECTS, build, ge_message, model_of, ops, parse, run, snapshot

SIZE = 8192
ONES = np.ones(SIZE, np.float32)
X = np.random.default_rng(0).standard_normal((2, 3, 4)).astype(np.float32)
LOCAL = ', "local" : 1'
pytestmark = pytest.mark.filterwarnings("error::gerewrite.GerewriteWarning")


def valid(model):
    proto = model.to_onnx()
    onnx.checker.check_model(proto, full_check=True)
    return proto


def scaling(folder, factor, kind):
    """y = x * factor. Every such model has the same names, also for its files."""
    folder.mkdir()
    weight = onnx.numpy_helper.from_array(ONES * factor, "w")
    if kind.startswith("air"):
        with pytest.MonkeyPatch.context() as patch:
            if kind == "air outside":
                patch.setattr(wire, "MAX_MESSAGE", 10_000)
            model = build("ge", lambda x: x * x.graph.add_const(ONES * factor, "w"), f"float32[{SIZE}]")
            model.save(folder / "m.air")
        return gerewrite.load(folder / "m.air")
    head = f"g (float[{SIZE}] x0) => (float[{SIZE}] y)"
    proto = parse(head + " { y = Mul(x0, w) }")
    if kind == "function":
        function = """<domain: "local", opset_import: ["" : 17]>
            F (a) => (b) { w = Constant<value = float {0}>() b = Mul(a, w) }"""
        proto = parse(head + " { y = local.F(x0) }" + function, imports=LOCAL)
        proto.functions[0].node[0].attribute[0].t.CopyFrom(weight)
    elif kind == "sparse":
        indices = onnx.numpy_helper.from_array(np.arange(SIZE), "indices")
        proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(weight, indices, [SIZE]))
    elif kind == "attribute":
        proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["w"], value=weight))
    else:
        proto.graph.initializer.append(weight)
    onnx.save(proto, folder / "m.onnx", save_as_external_data=kind == "external", location="weights")
    return gerewrite.load(folder / "m.onnx")


@pytest.mark.parametrize("kind", ["inline", "external", "attribute", "function", "sparse", "air", "air outside"])
@pytest.mark.parametrize("how", ["inline", "join", "into a new graph"])
def test_a_weight_belongs_to_its_own_file(tmp_path, kind, how):
    model, second = scaling(tmp_path / "a", 2, kind), scaling(tmp_path / "b", 5, kind)
    out = model.path
    if how == "inline":
        model.graph.set_outputs(model.graph.inline(second.graph, model.graph.outputs))
    elif how == "join":
        model = gerewrite.join(model, second)
    else:
        graph = Graph("new", model.graph.dialect, opset=model.graph.opset)
        x = graph.add_input("x0", f"float32[{SIZE}]")
        model = Model(graph.set_outputs(graph.inline(second.graph, graph.inline(model.graph, [x]))))
        out = tmp_path / out.name
    assert not gerewrite.check(model)
    assert gerewrite.evaluate(model, {"x0": ONES})[0][0] == 10
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *_: None)
        model.save(out)
    for path in (tmp_path / "b").iterdir():
        path.unlink()
    saved = run(out, x0=ONES) if out.suffix == ".onnx" else gerewrite.evaluate(gerewrite.load(out), {"x0": ONES})
    assert saved[0][0] == 10


def test_file_constants_of_one_name_stay_apart(tmp_path):
    models = []
    for factor in (2, 5):
        (folder := tmp_path / str(factor)).mkdir()
        (folder / "w").write_bytes((ONES * factor).tobytes())
        graph = Graph("g", "ge")
        weight = graph.add_node("FileConstant", "w", location="w", shape=[SIZE], dtype=np.dtype("f")).outputs[0]
        weight.dtype, weight.shape = np.float32, [SIZE]
        Model(graph.set_outputs([graph.add_input("x", f"float32[{SIZE}]") * weight])).save(folder / "m.air")
        models.append(gerewrite.load(folder / "m.air"))
    gerewrite.join(*models).save(tmp_path / "m.air")
    assert gerewrite.evaluate(gerewrite.load(tmp_path / "m.air"), {"x": ONES})[0][0] == 10


@pytest.mark.parametrize(
    ("body", "theirs", "ours"),
    [
        ("y = Softmax<axis = 1>(x)", 11, 21),
        ("y = Softmax<axis = 1>(x)", 13, 11),
        ("k = Constant<value_ints = [1]>() m = ReduceMean(x, k) y = Sub(x, m)", 18, 13),
        ("m = ReduceMean<axes = [1]>(x) y = Sub(x, m)", 13, 18),
    ],
)
def test_inline_respells_for_the_opset(body, theirs, ours):
    source = model_of(f"g (float[2,3,4] x) => (float[2,3,4] y) {{ {body} }}", opset=theirs)
    before = snapshot(source.graph)
    model = build("onnx", lambda x: x.graph.inline(source.graph, [x]), "float32[2,3,4]", opset=ours)
    np.testing.assert_allclose(run(valid(model), x0=X)[0], run(source, x=X)[0], rtol=1e-5)
    assert (model.graph.opset, source.graph.opset, snapshot(source.graph)) == (ours, theirs, before)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (lambda: model_of("g (float[2] x) => (float[2] y) { y = BitCast<to=1>(x) }", opset=26), "opset 13"),
        (lambda: build("ge", op.Relu, "float32[2]"), "convert --dialect onnx"),
        (lambda: model_of("g (float[2] x) => (float[2] y) { y = Add(x, ghost) }", opset=13), "ghost"),
        (
            lambda: model_of("g (float[2] x) => (float[2] y) { y = local.Op(x) }", opset=13, imports=', "local" : 2'),
            "version",
        ),
    ],
)
def test_or_refuses_and_changes_nothing(source, cause):
    graph = model_of("g (float[2] x) => (float[2] y) { y = local.Op(x) }", opset=13, imports=LOCAL).graph
    before = snapshot(graph)
    with pytest.raises(EditError, match=cause):
        graph.inline(source().graph, graph.outputs)
    assert snapshot(graph) == before


@pytest.mark.parametrize("kind", ["external", "air"])
def test_a_copy_is_independent(tmp_path, kind):
    model = scaling(tmp_path / "a", 2, kind)
    before = snapshot(model.graph)
    copy = model.copy()
    copy.save(tmp_path / model.path.name)
    if kind == "air":
        assert ge_message(tmp_path / "m.air") == ge_message(model.path)
    copy.graph.value("w").const = ONES * 3
    gerewrite.apply(copy, ["insert_abs"])
    assert snapshot(model.graph) == before
    model.graph.set_outputs([-model.graph.outputs[0]])
    assert [gerewrite.evaluate(each, {"x0": ONES})[0][0] for each in (model, copy, copy.copy())] == [-2, 3, 3]


@pytest.mark.slow
def test_a_copy_reads_no_weights_and_is_not_recursive(tmp_path):
    def chain(x):
        x = x + x.graph.add_const(np.ones(8 << 20, np.float32))
        for _ in range(2000):
            x = -x
        return x

    build("onnx", chain, "float32[1]").save(tmp_path / "m.onnx")
    model = gerewrite.load(tmp_path / "m.onnx")
    tracemalloc.start()
    copy = model.copy()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 << 20
    assert copy.to_onnx() == model.to_onnx()


FIRST = """g (float[N,3,4] x) => (float[N,3,4] y, float[N] extra) <float w = {2}> {
    t = Mul(x, w)  y = Softmax<axis = 1>(t)  extra = ReduceMax<axes = [1, 2], keepdims = 0>(t) }"""
SECOND = """g (float[B,3,4] y, float[N] bias) => (float[B,3,4] t, float[N] w) <float extra = {3}> {
    x = Softmax<axis = 1>(y)  t = Mul(x, extra)  w = Neg(bias) }"""


@pytest.mark.parametrize("opsets", [(11, 18), (17, 11), (13, 13)])
def test_join_reconciles_opsets_and_names(opsets):
    a, b = model_of(FIRST, opset=opsets[0]), model_of(SECOND, opset=opsets[1])
    before = [snapshot(each.graph) for each in (a, b)]
    joined = valid(gerewrite.join(a, b))
    bias = np.ones(7, np.float32)
    y, extra = run(a, x=X)
    for got, wanted in zip(run(joined, x=X, bias=bias), [extra, *run(b, y=y, bias=bias)], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5)
    terminals = [
        (info.name, info.type.tensor_type.shape.dim[0].dim_param)
        for info in (*joined.graph.input, *joined.graph.output)
    ]
    assert terminals == [("x", "N"), ("bias", "N_1"), ("extra", "N"), ("t", "N"), ("w", "N_1")]
    assert joined.opset_import[0].version == max(opsets)
    assert [snapshot(each.graph) for each in (a, b)] == before


def calling(inner, opset=17):
    header = f'<domain: "local", opset_import: ["" : {opset}{LOCAL}]>'
    text = f"""g (float[2,3,4] x) => (float[2,3,4] y) {{ y = local.Outer(x) }}
        {header} Outer (a) => (b) {{ b = local.Inner(a) }}  {header} Inner (a) => (b) {{ {inner} }}"""
    return model_of(text, opset=opset, imports=LOCAL)


@pytest.mark.parametrize(
    ("second", "opset", "functions"),
    [("b = Exp(a)", 17, 2), ("b = Neg(a)", 17, 4), ("b = Neg(a)", 18, 4), ("b = Softmax<axis = 1>(a)", 11, 2)],
)
def test_join_reconciles_functions(second, opset, functions):
    a, b = calling("b = Exp(a)"), calling(second, opset)
    joined = valid(gerewrite.join(a, b))
    np.testing.assert_allclose(run(joined, x=X)[0], run(b, x=run(a, x=X)[0])[0], rtol=1e-5)
    assert len(joined.functions) == functions


@pytest.mark.parametrize("dialect", DIALECTS)
def test_join_by_position_only_where_that_is_the_only_reading(dialect):
    def second(*types):
        return build(dialect, lambda p, q: p - op.Cast(q, to=np.float32), *types)

    mixed = build(dialect, lambda x: (-x, op.Cast(x, to=np.int32)), "float32[2]")
    joined = gerewrite.join(mixed, second("float32[2]", "int32[2]"))
    assert gerewrite.evaluate(joined, {"x0": [1, 2]})[0].tolist() == [-2, -4]
    alike = build(dialect, lambda x: (-x, x + x), "float32[2]")
    with pytest.raises(UsageError, match="--connect"):
        gerewrite.join(alike, second("float32[2]", "float32[2]"))
    p, q = (value.name for value in alike.graph.outputs)
    for connect, expected in [({p: "x1", q: "x0"}, 3), ({p: ["x0", "x1"]}, 0), ({p: "x0", "x0": "x1"}, -2)]:
        joined = gerewrite.join(alike, second("float32[2]", "float32[2]"), connect)
        assert gerewrite.evaluate(joined, {"x0": [1, 1]})[-1][0] == expected


@pytest.mark.parametrize(
    ("second", "connect", "cause"),
    [
        ("int64[N,3,4] y", {}, r"'y' is float32\[N,3,4\], so it cannot feed"),
        ("float[N,12] y", {}, "cannot feed"),
        ("float[N,3,4] v", {"z": "v"}, "no output or input 'z'"),
        ("float[N,3,4] v", {"y": "u"}, "no input 'u'"),
        ("float[N,3,4] v", {"y": "v", "x": "v"}, "both 'y' and 'x'"),
    ],
)
def test_join_refuses(second, connect, cause):
    b = model_of(f"g ({second}) => (int64[?] z) {{ z = Shape({second.split()[1]}) }}")
    with pytest.raises(UsageError, match=cause):
        gerewrite.join(model_of(FIRST), b, connect)


def test_what_join_says_of_sizes_and_names():
    b = model_of("g (float[2,3,4] y, float[1] x) => (float[2,3,4] extra) { extra = Add(y, x) }")
    with pytest.warns(GerewriteWarning) as caught:
        joined = gerewrite.join(model_of(FIRST), b)
    assert [str(each.message).split(",")[0] for each in caught] == [
        "'N' is now 2",
        "the input 'x' of the second model is now 'x_1'",
        "the output 'extra' of the first model is now 'extra_1'",
    ]
    assert joined.graph.inputs[0].shape == (2, 3, 4)
    assert [each.shape for each in run(valid(joined), x=X, x_1=ONES[:1])] == [(2,), (2, 3, 4)]


def test_inputs_of_one_name_are_one_only_between_models_that_connect_by_name():
    a = model_of("g (float[2] x, float[2] mask) => (float[2] y) { y = Mul(x, mask) }")
    second = "g (float[2] y, float[2] mask) => (float[2] z) { z = Sub(y, mask) }"
    assert run(gerewrite.join(a, model_of(second)), x=ONES[:2] * 3, mask=ONES[:2] * 2)[0][0] == 4
    with pytest.warns(GerewriteWarning, match="--connect mask=mask feeds both from one"):
        joined = gerewrite.join(a, model_of(second.replace("y", "v")), {"y": "v"})
    assert run(joined, x=ONES[:2] * 3, mask=ONES[:2] * 2, mask_1=ONES[:2])[0][0] == 5


def test_join_keeps_subgraphs_defaults_and_metadata():
    proto = parse("""g (float[2,3,4] y, bool flag) => (float[2,3,4] z, float[2,3,4] y) <bool flag = {1}> {
        z = If(flag) <then_branch = yes () => (float[2,3,4] x) { t = Neg(y) x = Exp(t) },
                      else_branch = no () => (float[2,3,4] x) { x = Abs(y) }> }""")
    proto.graph.node[0].doc_string = "a remark"
    a = model_of("g (float[2,3,4] x) => (float[2,3,4] y) { t = Relu(x) y = Neg(t) }")
    joined = valid(gerewrite.join(a, gerewrite.load(proto)))
    np.testing.assert_allclose(run(joined, x=X), [np.exp(X.clip(0)), -X.clip(0)], rtol=1e-5)
    assert np.array_equal(run(joined, x=X, flag=np.array(False))[0], X.clip(0))
    assert joined.graph.node[-1].doc_string == "a remark"


def test_the_check_of_a_join_can_fail(monkeypatch):
    monkeypatch.setattr(foreign_graphs, "fitted", lambda source, target, checks: source)
    with pytest.raises(InvariantError, match="does not give what the two give in turn: output 't'"):
        gerewrite.join(model_of(FIRST, opset=13), model_of(SECOND, opset=11))


def test_the_join_command(cli):
    onnx.save(parse(FIRST), "甲 a.onnx")
    onnx.save(parse("g (float[B,3,4] v) => (float[B,3,4] z) { z = local.Op(v) }", imports=LOCAL), "b.onnx")
    outcome = cli("join", "甲 a.onnx", "b.onnx", "-o", "o.onnx", "--connect", "y=v", "--json")
    assert outcome.json["connections"] == [{"output": "y", "input": "v"}]
    assert (outcome.json["outputs"], outcome.json["model_check"]["verdict"]) == (["extra", "z"], "equal")
    assert "of the operators were compared, without Op" in outcome.json["model_check"]["detail"]
    onnx.checker.check_model("o.onnx")
    outcome = cli("join", "b.onnx", "甲 a.onnx", "-o", "no.onnx", "--connect", "z=y")
    assert (outcome.status, Path("no.onnx").exists()) == (2, False)
    assert "b.onnx then 甲 a.onnx: the second model has no input 'y'" in outcome.err


def test_join_in_ge_keeps_control_edges(tmp_path):
    def ordered(x):
        first, second = op.Relu(x), -x
        x.graph.add_control_edge(first.producer, second.producer)
        return first + second

    build("ge", ordered, "float32[2]").save(tmp_path / "m.air")
    model = gerewrite.load(tmp_path / "m.air")
    gerewrite.join(model, model).save(tmp_path / "o.air")
    joined = gerewrite.load(tmp_path / "o.air")
    assert ops(joined) == ["Relu", "Neg", "Add"] * 2
    assert [len(node.get_in_control_nodes()) for node in joined.graph.find("Neg")] == [1, 1]
    assert gerewrite.evaluate(joined, {"x0": [-1, 1]})[0].tolist() == [0, 0]

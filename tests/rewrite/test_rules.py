"""The driver, what survives a replacement, and custom operators."""

import numpy as np
import onnx
import onnxruntime
import pytest

import gerewrite
from gerewrite import GerewriteWarning, PassError, TensorDesc, custom_op, op, require, rule
from gerewrite_passes import fuse_matmul_add
from helpers import DIALECTS, build, ge_message, model_of, ops, run, snapshot

both = pytest.mark.parametrize("dialect", DIALECTS)
TARGETS = [("onnx", 11), ("onnx", 21), ("ge", None)]


@rule(lambda x, p, q: op.Transpose(op.Transpose(x, perm=p), perm=q))
def merge_transposes(x, p, q):
    return op.Transpose(x, perm=[p[i] for i in q])


@custom_op(domain="acme")
def Swish(x, *, beta=1.0):
    return x * op.Sigmoid(x * beta)


@rule(lambda x, c: x * op.Sigmoid(x * c))
def fuse_swish(x, c):
    require(c.is_const and c.rank == 0)
    return Swish(x, beta=c.const.item())


@rule(lambda x: op.Neg(op.Neg(x)))
def drop_negs(x):
    return x


def linear(dialect, opset=None, x="float32[N,3]"):
    dtype = x.partition("[")[0]
    return build(dialect, lambda a: np.ones(2, dtype) + a @ np.arange(6, dtype=dtype).reshape(3, 2), x, opset=opset)


@pytest.mark.parametrize(("dialect", "opset"), TARGETS)
def test_one_rule_for_every_target(dialect, opset):
    model, x = linear(dialect, opset), np.float32([[1, 2, 3]])
    (entry,) = gerewrite.apply(model, [fuse_matmul_add]).passes
    assert (entry.matched, entry.applied, entry.verified, entry.unverified) == (1, 1, 1, 0)
    assert ops(model) == ["Gemm" if opset else "MatMulV2"]
    assert gerewrite.evaluate(model, {"x0": x})[0].tolist() == [[17, 23]]


@pytest.mark.parametrize(("x", "because"), [("float32[N,M,3]", "not matrices"), ("int32[N,3]", "no Gemm for int32")])
def test_a_decline_is_counted_and_explained(x, because):
    model = linear("onnx", x=x)
    (entry,) = gerewrite.apply(model, [fuse_matmul_add]).passes
    assert (entry.matched, entry.applied) == (1, 0)
    assert because in str(gerewrite.explain(model, fuse_matmul_add))


def test_a_replacement_that_the_opset_cannot_spell_declines():
    to_gelu = rule(lambda x: op.Erf(x), preserves="signature")(lambda x: op.Gelu(x))
    model = build("onnx", op.Erf, "float32[2]", opset=17)
    assert "Gelu needs opset 20, and the model has 17" in str(gerewrite.explain(model, to_gelu))
    assert (gerewrite.apply(model, to_gelu).passes[0].applied, model.graph.opset) == (0, 17)


@pytest.mark.slow
@both
def test_the_driver_reaches_a_fixpoint_on_a_long_chain(dialect):
    def chain(value):
        for _ in range(1000):
            value = op.Transpose(value, perm=[1, 2, 0])
        return value

    model = build(dialect, chain, "float32[2,3,4]")
    assert gerewrite.apply(model, merge_transposes).passes[0].verified == 999
    assert (ops(model), model.graph.outputs[0].shape) == (["Transpose"], (3, 4, 2))


def test_a_rule_may_carry_a_node_down_a_long_chain():
    def chain(value):
        value = op.Transpose(value)
        for _ in range(500):
            value = op.Relu(value)
        return value

    model = build("onnx", chain, "float32[2,3]")
    gerewrite.apply(model, rule(lambda x: op.Relu(op.Transpose(x)))(lambda x: op.Transpose(op.Relu(x))))
    assert model.graph.outputs[0].producer.type == "Transpose"


def test_a_later_rule_makes_work_for_an_earlier_one():
    model = build("onnx", lambda a: op.Relu(-(0 - a)), "float32[2]")
    gerewrite.apply(model, [drop_negs, rule(lambda x: 0 - x)(lambda x: -x)])
    assert ops(model) == ["Relu"]


@rule(lambda x, y: x - y)
def lower_sub(x, y):
    return x + -y


@rule(lambda x, y: x + -y)
def raise_sub(x, y):
    return x - y


@rule(lambda x: op.Relu(x))
def double_relu(x):
    return op.Relu(op.Relu(x))


@pytest.mark.parametrize(
    ("rules", "message"),
    [([lower_sub, raise_sub], "rules 'lower_sub' and 'raise_sub' keep"), ([double_relu], "rule 'double_relu' keeps")],
)
def test_rules_that_never_settle_are_named_and_undone(rules, message):
    model = model_of("g (float[2] a, float[2] b) => (float[2] y) { c = Neg(a) d = Neg(c) e = Sub(d, b) y = Relu(e) }")
    before = snapshot(model.graph)
    with pytest.raises(PassError, match=message):
        gerewrite.apply(model, [drop_negs, *rules])
    assert snapshot(model.graph) == before
    with pytest.warns(GerewriteWarning, match=message):
        report = gerewrite.apply(model, [drop_negs, *rules], on_error="skip")
    assert ([entry.applied for entry in report.passes], ops(model)) == ([1] + [0] * len(rules), ["Sub", "Relu"])


def test_a_constraint_lets_one_rule_undo_another():
    model = build("onnx", lambda a: a - op.Relu(a), "float32[2]")
    later = rule(lambda x, y: x + -y, after=lower_sub)(lambda x, y: x - y)
    assert [entry.applied for entry in gerewrite.apply(model, [later, lower_sub]).passes] == [1, 1]


def test_names_and_origins(tmp_path):
    model = model_of("""
        g (float[N,3] x, float[3,2] w, float[2] b) => (float[N,2] y, float[N,2] z) <float[N,2] h> {
          [mm] p = MatMul(x, w)  [bias] h = Add(p, b)  y = Relu(h)  q = MatMul(x, w)  z = Add(b, q) }""")
    gerewrite.apply(model, [fuse_matmul_add])
    proto = model.to_onnx()
    onnx.checker.check_model(proto, full_check=True)
    assert [(node.name, *node.output) for node in proto.graph.node] == [("bias/Gemm", "h"), ("", "y"), ("z/Gemm", "z")]
    assert [info.name for info in proto.graph.value_info] == ["h"]
    origin = gerewrite.load(proto).graph.find_node_by_name("bias/Gemm").origin
    assert origin == (("fuse_matmul_add",), ("mm", "bias"), ("MatMul", "Add"))


def test_control_edges_scopes_and_output_names_survive_in_ge(tmp_path):
    model = linear("ge")
    graph, (matmul,), (add,) = model.graph, model.graph.find(op.MatMul), model.graph.find(op.Add)
    graph.add_control_edge(graph.add_node("NoOp", "first"), matmul)
    graph.add_control_edge(matmul, graph.add_node("NoOp", "last"))
    matmul.attrs["_user_stream_label"], add.attrs["_user_stream_label"] = "a", "b"
    assert "differ in _user_stream_label" in str(gerewrite.explain(model, fuse_matmul_add))

    del add.attrs["_user_stream_label"]
    gerewrite.apply(model, [fuse_matmul_add])
    model.save(tmp_path / "m.air")
    nodes = {node.name: node for node in ge_message(tmp_path / "m.air").graph[0].op}
    fused = nodes["Add"]
    assert (fused.type, fused.input[-1], nodes["last"].input) == ("MatMulV2", "first:-1", ["Add:-1"])
    assert fused.attr["_user_stream_label"].s == b"a"
    assert fused.attr["_datadump_original_op_types"].list.s == [b"MatMulV2", b"Add"]
    assert [list(desc.shape.dim) for desc in (*fused.input_desc[:3], *fused.output_desc)] == [
        [-1, 3],
        [3, 2],
        [2],
        [-1, 2],
    ]


def test_control_edges_survive_when_no_node_replaces_the_match():
    model = build("ge", lambda a: op.Relu(op.Neg(op.Neg(op.Abs(a), name="inner"))), "float32[2]")
    graph, inner = model.graph, model.graph.find_node_by_name("inner")
    first, last = graph.add_node("NoOp"), graph.add_node("NoOp")
    graph.add_control_edge(first, inner)
    graph.add_control_edge(inner, last)
    gerewrite.apply(model, drop_negs)
    assert graph.find(op.Relu)[0].get_in_control_nodes() == [first]
    assert set(last.get_in_control_nodes()) == {first, *graph.find(op.Abs)}


def test_a_match_that_control_edges_run_through_declines():
    model = linear("ge")
    graph, between = model.graph, model.graph.add_node("NoOp")
    graph.add_control_edge(graph.find(op.MatMul)[0], between)
    graph.add_control_edge(between, graph.find(op.Add)[0])
    assert "would make a cycle" in str(gerewrite.explain(model, fuse_matmul_add))


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: op.Cast(op.Relu(x), to=np.float16), r"was float32\[N,3\], and is now float16"),
        (lambda x: op.Transpose(x), r"is now float32\[3,N\]"),
        (lambda x: x @ np.ones((5, 5), "f"), "inner dims differ"),
        (lambda x: (x, x), "1 output, but the rule returned 2"),
        (lambda x: x.shape[7], "IndexError"),
        (lambda x: setattr(x, "name", "other") or x, "write a graph pass"),
    ],
)
def test_structural_faults_are_refused_with_or_without_verification(function, message, verify):
    model = model_of("g (float[N,3] x) => (float[N,3] y) { a = Relu(x) y = Neg(a) }")
    before = snapshot(model.graph)
    with pytest.raises(PassError, match=message):
        gerewrite.apply(model, rule(lambda x: op.Relu(x))(function), verify=verify)
    assert snapshot(model.graph) == before


def test_a_rule_that_makes_a_cycle_is_refused():
    loop = rule(lambda x: op.Relu(x), preserves="signature")(lambda x: x + x.graph.outputs[0])
    with pytest.raises(PassError, match="made a cycle"):
        gerewrite.apply(model_of("g (float[3] x) => (float[3] y) { a = Relu(x) y = Neg(a) }"), loop)


def test_a_signature_rule_is_blamed_for_what_changes_downstream():
    @rule(lambda x: op.Relu(x), preserves="signature")
    def halve(x):
        return op.Cast(x, to=np.float16)

    model = model_of("g (float[3] x) => (float[3] y) { a = Relu(x) b = Abs(a) y = Neg(b) }")
    with pytest.raises(PassError, match=r"'halve' claims to preserve signature.*float16"):
        gerewrite.apply(model, [drop_negs, halve])


@pytest.mark.parametrize(("dialect", "opset"), TARGETS)
def test_a_custom_operator_with_different_attributes_at_each_site(dialect, opset, tmp_path):
    def function(a):
        return [a * op.Sigmoid(a * beta) for beta in (1.5, 2.0, 1.5)]

    model, x = build(dialect, function, "float32[N]", opset=opset), np.float32([-1, 2])
    expected = gerewrite.evaluate(model, {"x0": x})
    with pytest.warns(GerewriteWarning, match="GE has a Swish") if dialect == "ge" else np.errstate():
        assert gerewrite.apply(model, fuse_swish).passes[0].verified == 3
    with pytest.warns(GerewriteWarning, match="onnxruntime before 1.28") if opset else np.errstate():
        model.save(path := tmp_path / ("m.onnx" if opset else "m.air"))
    again = gerewrite.load(path)
    assert [node.attrs["beta"] for node in again.graph.find(Swish)] == [1.5, 2, 1.5]
    assert again.graph.outputs[0].rank == 1
    if opset:
        onnx.checker.check_model(path, full_check=True)
        assert len(onnx.load(path).functions) == 2
    if opset and tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 28):
        np.testing.assert_array_equal(run(path, x0=x), expected)
    unfuse = rule(lambda x, beta: Swish(x, beta=beta))(lambda x, beta: x * op.Sigmoid(x * beta))
    assert gerewrite.apply(again, unfuse).passes[0].verified == 3


def test_a_custom_operator_in_a_model_older_than_functions():
    @custom_op(domain="acme")
    def Both(x, w):
        return op.onnx.Shrink(x * w, lambd=0.0) + 0.0, Swish(x)

    model = model_of("g (float[2] x, float[2] w = {2, 3}) => (float[2] y) { y = Mul(x, w) }", opset=9, ir=3)
    assert (
        gerewrite.apply(model, rule(lambda x, w: x * w, tolerance=1e-9)(lambda x, w: Both(x, w)[0])).passes[0].verified
        == 1
    )
    proto = model.to_onnx()
    onnx.checker.check_model(proto, full_check=True)
    assert [each.name for each in proto.graph.input] == ["x"]
    assert run(proto, x=np.float32([1, -1]))[0].tolist() == [2, -3]


@both
def test_custom_operators_without_a_body(dialect):
    @custom_op(domain="acme", numpy=lambda x, *, power: (x**power).sum(-1))
    def PowerSum(x, *, power): ...

    @custom_op(domain="acme", shapes=lambda x: TensorDesc(x.dtype, x.shape[:-1]))
    def Secret(x): ...

    def squares(x):
        return op.ReduceSum(x * x, axes=[-1], keepdims=0)

    def applied(replacement):
        model = build(dialect, squares, "float32[N,3]")
        (entry,) = gerewrite.apply(model, rule(squares)(replacement), require_verified=False).passes
        assert model.graph.outputs[0].shape == ("N",)
        return entry.verified, entry.reasons

    assert applied(lambda x: PowerSum(x, power=2)) == (1, {})
    assert applied(lambda x: Secret(x)) == (0, {"Secret has only a shape function": 1})
    with pytest.raises(PassError, match="changed the values"):
        applied(lambda x: PowerSum(x, power=4))


def test_a_plugin_can_extend_a_dialects_table():
    @gerewrite.reads(op.Elu, op.ge.AcmeElu)
    def read(node):
        return node.inputs, {"alpha": node.attrs["a"]}

    @gerewrite.writes(op.Elu, "ge")
    def write(x, *, alpha):
        return op.ge.AcmeElu(x, a=alpha)

    model = build("ge", lambda x: op.Relu(op.Elu(x, alpha=0.5)), "float32[N]")
    assert ops(model) == ["AcmeElu", "Relu"]
    drop = rule(lambda x, a: op.Relu(op.Elu(x, alpha=a)))(lambda x: op.Relu(x))
    assert gerewrite.apply(model, drop).passes[0].verified == 1


def test_a_rule_wakes_when_another_builds_what_it_needs():
    @rule(lambda x: op.Abs(op.Abs(x)))
    def once(x):
        return op.Abs(x)

    @rule(lambda x: op.Max(x, op.Neg(x)))
    def as_abs(x):
        return op.Abs(x)

    def twice(x):
        inner = op.Max(x, op.Neg(x))
        return op.Max(inner, op.Neg(inner))

    model = build("onnx", twice, "float32[3]")
    gerewrite.apply(model, [once, as_abs])
    assert ops(model) == ["Abs"]


@pytest.mark.parametrize("dialect", ["onnx", "ge"])
def test_nothing_is_built_for_a_shape_reader_that_goes_with_the_match(dialect):
    def reshaped_to_its_own_sizes(x):
        moved = op.Transpose(x, perm=[1, 0])
        return op.Reshape(moved, op.Shape(moved), allowzero=0)

    @rule(lambda x, shape: op.Reshape(op.Transpose(x, perm=[1, 0]), shape))
    def only_transpose(x):
        return op.Transpose(x, perm=[1, 0])

    model = build(dialect, reshaped_to_its_own_sizes, "float32[N,M]")
    assert gerewrite.apply(model, only_transpose).passes[0].applied == 1
    assert ops(model) == ["Transpose"]
    assert model.graph.prune() == 0


@pytest.mark.parametrize(
    ("dialect", "opset", "present", "absent"),
    [
        ("onnx", 19, [op.Relu, op.Linear, op.onnx.Celu, Swish], [op.Gelu, op.onnx.Gelu, op.Attention, op.ge.Relu]),
        ("onnx", 20, [op.Gelu, op.onnx.Gelu, op.onnx.domain("com.microsoft").Gelu], [op.onnx.Upsample]),
        ("ge", None, [op.Gelu, op.ge.Relu6, Swish], [op.Swish, op.Attention, op.ge.NoSuchType, op.onnx.Relu]),
    ],
)
def test_a_graph_says_which_operators_it_has(dialect, opset, present, absent):
    graph = gerewrite.Graph("g", dialect, opset=opset)
    assert [each for each in (*present, *absent) if graph.has(each)] == present


@pytest.mark.parametrize(
    ("dialect", "opset", "reason"), [("ge", None, "the ge dialect has no Swish"), ("onnx", 21, "the model has 21")]
)
@pytest.mark.parametrize("wrap", [lambda y: y, op.Identity])
def test_a_fusion_into_an_operator_that_the_model_lacks_declines(dialect, opset, reason, wrap):
    fuse = rule(lambda x: x * op.Sigmoid(x))(lambda x: wrap(op.Swish(x)))
    model = build(dialect, lambda x: x * op.Sigmoid(x), "float32[N]", opset=opset)
    before = model.graph.get_all_nodes()
    (miss,) = gerewrite.explain(model, fuse).misses
    assert f"{reason}, so it would be written as the very operators that the rule fuses" in miss.detail
    assert gerewrite.apply(model, fuse).passes[0].applied == 0
    assert model.graph.get_all_nodes() == before


@both
def test_a_rule_may_build_an_operator_that_is_written_as_its_body(dialect):
    # The body has a Mul too, which the pattern matches and the guard turns down.
    @rule(lambda x, gate: x * gate)
    def through_swish(x, gate):
        require(gate.producer.is_a(op.Reciprocal))
        return op.Swish(x)

    model = build(dialect, lambda x: x * op.Reciprocal(1 + op.Exp(-x)), "float32[N]")
    assert gerewrite.apply(model, through_swish).passes[0].verified == 1
    assert ops(model) == ["Sigmoid", "Mul"]


@pytest.mark.parametrize(("dialect", "opset"), [("onnx", 17), ("ge", None)])
def test_a_fusion_declines_if_its_operator_would_be_written_as_more_nodes(dialect, opset):
    def spelled_out(q, k, v):
        return op.Softmax(q @ op.Transpose(k, perm=[0, 1, 3, 2]) * 0.5, axis=-1) @ v

    graph = gerewrite.Graph("g", dialect, opset=opset)
    graph.set_outputs([spelled_out(*(graph.add_input(name, "float32[1,2,3,4]") for name in "qkv"))])
    fuse = rule(spelled_out)(lambda q, k, v: op.Attention(q, k, v, scale=0.5))
    assert "no fewer operators than the rule fuses" in str(gerewrite.explain(gerewrite.Model(graph), fuse))

"""The calls that read and edit a graph."""

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import EditError, Graph, InvariantError, Model, TensorDesc, WriteError, op
from helpers import DIALECTS, build, model_of, ops, run, snapshot


@pytest.fixture(params=DIALECTS)
def model(request):
    def function(x):
        return op.Neg(op.Relu(x + x.graph.add_const([1.0, -2.0], "c"), name="relu"), name="neg")

    return build(request.param, function, "float32[N,2]")


def nodes(model, *names):
    return [model.graph.find_node_by_name(name) for name in names]


def reloaded(model, folder):
    path = folder / ("m.onnx" if model.graph.dialect == "onnx" else "m.air")
    model.save(path)
    return gerewrite.load(path)


def test_values_know_their_types(model):
    (y,), c = model.graph.outputs, model.graph.value("c")
    assert (y.dtype, y.shape, y.rank, y.is_const, y.const) == (np.float32, ("N", 2), 2, False, None)
    assert (c.is_const, c.const.tolist(), [port.node.type for port in c.uses]) == (True, [1, -2], ["Add"])


def test_an_unknown_dim_equals_only_itself():
    a, b = model_of("g (float[?] a, float[?] b) => (float[?] y) { y = Relu(a) }").graph.inputs
    assert a.shape == op.Neg(a).shape
    assert a.shape != b.shape


def test_refused_calls_change_nothing(model):
    graph, (relu, neg), before = model.graph, nodes(model, "relu", "neg"), snapshot(model.graph)
    for call, message in [
        (lambda: graph.add_data_edge(relu, 0, neg, 0), "already reads"),
        (lambda: graph.add_data_edge(relu, 1, neg, 0), "no output 1"),
        (lambda: graph.add_data_edge(relu, 0, neg, 1), "no input 1"),
        (lambda: graph.remove_edge(neg, 0, relu, 0), "no edge"),
        (lambda: graph.remove_edge(relu, -1, neg, -1), "no control edge"),
        (lambda: graph.find_node_by_name("rellu"), "did you mean 'relu'"),
        (lambda: graph.remove_node(Graph("other").add_node(op.Abs)), "belongs to graph"),
        (lambda: graph.reconnect(relu.in_ports[0], neg.outputs[0]), "cycle"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()
    with pytest.raises(TypeError):
        graph.remove_node("relu")
    assert snapshot(graph) == before


def test_remove_node_relinks_nothing_and_save_refuses(model, tmp_path):
    relu, neg = nodes(model, "relu", "neg")
    model.graph.remove_node(relu)
    assert neg.inputs == (None,)
    with pytest.raises(InvariantError, match=r"input 0 \((x|X)\) of Neg 'neg'"):
        reloaded(model, tmp_path)
    assert not list(tmp_path.iterdir())
    with pytest.raises(EditError, match="removed"):
        model.graph.remove_node(relu)


def test_insert_after_an_output_keeps_the_outputs_name():
    model = model_of("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.insert(op.LeakyRelu, after=model.graph.value("y"), alpha=0.5)
    proto = model.to_onnx()
    assert [(node.op_type, node.output[0] == "y") for node in proto.graph.node] == [("Neg", False), ("LeakyRelu", True)]
    assert run(proto, x=np.float32([2, -2]))[0].tolist() == [-1, 2]


def test_bypass_from_an_input_to_an_output_keeps_both_names():
    model = model_of("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.bypass(model.graph.find(op.Neg)[0])
    proto = model.to_onnx()
    onnx.checker.check_model(proto, full_check=True)
    assert (proto.graph.input[0].name, proto.graph.output[0].name) == ("x", "y")


def test_replace_uses_spares_what_the_new_value_is_made_of(model):
    (relu,) = nodes(model, "relu")
    model.graph.replace_uses(relu.outputs[0], relu.outputs[0] * 2)
    assert model.graph.outputs[0].producer.inputs[0].producer.type == "Mul"
    assert gerewrite.check(model) == []


def test_prune_keeps_inputs_captures_and_stateful_nodes():
    model = model_of("""
        g (bool p, float[1] x, float[1] unused) => (float[1] y) {
          dead = Neg(x)  captured = Relu(x)  noise = RandomNormalLike(x)
          y = If(p) <then_branch = t () => (float[1] a) { a = Abs(captured) inner_dead = Exp(x) },
                     else_branch = e () => (float[1] b) { b = Abs(x) }>
        }""")
    assert model.graph.prune() == 2
    assert ops(model) == ["Relu", "RandomNormalLike", "If", "Abs", "Abs"]
    assert len(model.graph.inputs) == 3


def test_prune_leaves_a_graph_without_outputs(real):
    assert gerewrite.load(real / "unet_AfterInsertEventNodes.txt").graph.prune() == 0


def test_control_edges_are_stored_by_ge_and_refused_by_onnx(model, tmp_path):
    model.graph.add_control_edge(*nodes(model, "c", "neg"))
    if model.graph.dialect == "onnx":
        with pytest.raises(WriteError, match="control edge"):
            reloaded(model, tmp_path)
    else:
        c, neg = nodes(reloaded(model, tmp_path), "c", "neg")
        assert neg.get_in_control_nodes() == [c]


def test_bypass_hands_its_control_edges_on():
    model = build("ge", lambda x: op.Neg(op.Relu(x, name="relu"), name="neg"), "float32[2]")
    graph, (relu, neg) = model.graph, nodes(model, "relu", "neg")
    first, last = graph.add_node("NoOp"), graph.add_node("NoOp")
    graph.add_control_edge(first, relu)
    graph.add_control_edge(relu, last)
    graph.bypass(relu)
    assert first in neg.get_in_control_nodes()
    assert first in last.get_in_control_nodes()


def test_one_off_surgery(model, tmp_path):
    graph = model.graph
    graph.inputs[0].name = "图像"
    graph.inputs[0].shape = (5, 2)
    graph.value("c").const = np.float32([3, 4])
    again = reloaded(model, tmp_path).graph
    assert (again.inputs[0].name, again.outputs[0].shape) == ("图像", (5, 2))
    assert again.value("c").const.tolist() == [3, 4]
    assert again.outputs[0].uses[0].node.get_input_desc(0).shape == (5, 2)


@pytest.mark.parametrize("array", [np.float32([1, 2, 3]), np.int64([1, 2])])
def test_a_weight_that_does_not_fit_is_not_saved(model, tmp_path, array):
    model = reloaded(model, tmp_path)
    model.graph.value("c").const = array
    with pytest.raises(InvariantError, match="Add"):
        reloaded(model, tmp_path)


def test_a_new_input_shape_reaches_the_declared_types():
    model = model_of("g (float[1,2] x) => (float[1,2] y) <float[1,2] a> { a = Relu(x) y = Neg(a) }")
    model.graph.inputs[0].shape = ("batch", 2)
    graph = model.to_onnx().graph
    assert [info.type.tensor_type.shape.dim[0].dim_param for info in (*graph.value_info, *graph.output)] == [
        "batch"
    ] * 2


def test_stale_value_info_is_not_believed():
    graph = model_of("g (float[N,2] x) => (float[N,2] y) <float[1,2] a> { a = Relu(x) y = Neg(a) }").graph
    assert graph.value("a").shape == ("N", 2)


def test_descs_are_copies_and_a_consumers_is_its_own(tmp_path):
    model = build("ge", lambda x: op.Relu(x, name="relu"), TensorDesc(np.float32, (1, 2, 3, 4), "NCHW"))
    (relu,) = nodes(model, "relu")
    desc = relu.get_input_desc(0)
    desc.format = "ND"
    assert relu.get_input_desc(0).format == "NCHW"
    relu.update_input_desc(0, desc)
    (relu,) = nodes(reloaded(model, tmp_path), "relu")
    assert (relu.get_input_desc(0).format, relu.inputs[0].format) == ("ND", "NCHW")


def test_weights_that_a_dump_lacks_are_unknown(real):
    const = gerewrite.load(real / "ge_proto_00008_after_infershape.txt").graph.value("dynamic_const_0")
    assert (const.is_const, const.const, const.shape, const.format) == (True, None, (16, 3, 3, 3), "NCHW")


def test_shapes_are_inferred_where_ge_has_not_yet(real):
    before, after = (gerewrite.load(next(real.glob(f"ge_proto_0000{n}*"))).graph for n in (1, 8))
    convs = before.find(op.Conv)
    assert len(convs) == 25
    assert all(node.outputs[0].shape == after.value(node.name).shape for node in convs)


def test_ge_attributes_of_every_kind_survive(tmp_path):
    attrs = {
        "s": "文字", "i": 3, "f": 0.5, "b": True, "bt": b"\xff", "dt": np.dtype(np.int8), "empty": [],
        "ss": ["a"], "fs": [1, 0.5], "bs": [True], "nested": [[1], [2, 3]], "nested_f": [[0.5]],
    }  # fmt: skip
    model = build("ge", lambda x: op.ge.Mystery(x, name="m", t=np.int32([[1, 2]]), **attrs), "float32[2]")
    model.save(tmp_path / "m.txt")
    (node,) = nodes(gerewrite.load(tmp_path / "m.txt"), "m")
    assert {key: node.attrs[key] for key in attrs} == attrs
    assert node.attrs["t"].tolist() == [[1, 2]]


def test_ge_subgraphs(tmp_path):
    graph = Graph("g", dialect="ge")
    condition, x = graph.add_input("p", "bool[]"), graph.add_input("x", "float32[2]")
    branches = {role: graph.new_subgraph(role) for role in ("else_branch", "then_branch")}
    for branch in branches.values():
        branch.set_outputs([branch.add_input("inner", "float32[2]") + 1])
    graph.set_outputs([op.ge.If(condition, x, **branches)])

    model = reloaded(Model(graph), tmp_path)
    assert gerewrite.apply(model, ["insert_abs"]).passes[0].applied == 2

    graph = reloaded(model, tmp_path).graph
    assert [each.name for each in graph.get_all_subgraphs()] == ["then_branch", "else_branch"]
    assert graph.get_subgraph("then_branch").inputs[0].producer.attrs["_parent_node_index"] == 1
    assert (graph.find(op.Abs), graph.outputs[0].shape) == ([], (2,))
    assert "attrs = {then_branch: %then_branch, else_branch: %else_branch}" in str(graph)


def test_the_readable_dump():
    graph = Graph("main", dialect="ge")
    x, k = graph.add_input("x", "float32[9]"), graph.add_const(np.arange(1, 10), "k")
    graph.set_outputs([op.LeakyRelu(op.ge.TopKV2(x, k, name="top")[0], name="act")])
    assert str(graph).splitlines() == [
        'graph("main"):',
        "  %x : [#users=1] = Node[type=Data] (attrs = {index: 0})",
        "  %k : [#users=1] = Node[type=Const] (attrs = {value: [1 2 3 ... 7 8 9]})",
        "  %top : [#users=2] = Node[type=TopKV2] "
        "(inputs = (x=%x, k=%k), attrs = {sorted: true, dim: -1, largest: true})",
        "  %ret : [#users=1] = get_element[node=%top](0)",
        "  %ret_1 : [#users=0] = get_element[node=%top](1)",
        "  %act : [#users=1] = Node[type=LeakyRelu] (inputs = (x=%ret), attrs = {negative_slope: 0.010000})",
        "",
        "  return (%act)",
    ]


@pytest.mark.parametrize(
    ("name", "hint"), [("Rellu", "did you mean 'Relu'"), ("onnx.Gemmm", "'Gemm'"), ("Cosh", "op.onnx.Cosh")]
)
def test_a_misspelt_operator_gets_a_suggestion(name, hint):
    with pytest.raises(gerewrite.GerewriteError, match=hint):
        eval(f"op.{name}")

"""A pass that raises or breaks the graph is undone, and the error says where."""

import inspect

import numpy as np
import pytest

import gerewrite
from gerewrite import GerewriteWarning, PassError, PluginError, TensorDesc, graph_pass, op
from gerewrite.ir.internals import desc_of
from helpers import DIALECTS, build, model_of, ops, snapshot


def small(dialect):
    return build(dialect, lambda x: op.Neg(op.Relu(x + [1.0, 2.0], name="relu"), name="neg"), "float32[N,2]")  # noqa: RUF005


def leaves_a_port_open(graph, relu, neg):
    graph.remove_edge(relu, 0, neg, 0)  # guilty
    graph.add_const([1.0])


def makes_a_cycle(graph, relu, neg):
    graph.add_control_edge(neg, relu)  # guilty
    graph.add_const([1.0])


def repeats_a_name(graph, relu, neg):
    relu.name = "neg"  # guilty
    graph.add_const([1.0])


def mixes_dtypes(graph, relu, neg):
    graph.insert(op.Cast, before=graph.find(op.Add)[0].in_ports[0], to=np.int32)  # guilty
    graph.add_const([1.0])


def breaks_a_shape(graph, relu, neg):
    graph.find(op.Add)[0].inputs[1].const = [1, 2, 3]  # guilty
    graph.add_const([1.0])


def states_a_wrong_desc(graph, relu, neg):
    relu.update_output_desc(0, TensorDesc(np.float32, (7, 7, 7)))  # guilty


def changes_the_output(graph, relu, neg):
    graph.insert(op.Cast, after=relu.outputs[0], to=np.float16)  # guilty


def transposes_the_output(graph, relu, neg):
    graph.insert(op.Transpose, after=neg.outputs[0])  # guilty


def renames_an_input(graph, relu, neg):
    graph.inputs[0].name = "other"  # guilty


def raises(graph, relu, neg):
    graph.bypass(relu)
    raise KeyError("oops")  # guilty


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (leaves_a_port_open, r"input 0 \(\w\) of Neg 'neg': it is required"),
        (makes_a_cycle, "Relu 'relu' -> Neg 'neg' -> Relu 'relu'"),
        (repeats_a_name, "another node has the name 'neg'"),
        (mixes_dtypes, "Add.*int32"),
        (breaks_a_shape, "Add.*do not broadcast"),
        (states_a_wrong_desc, r"Relu 'relu'.*set to float32\[7,7,7\]"),
        (changes_the_output, r"was float32\[N,2\], and is now float16\[N,2\]"),
        (transposes_the_output, r"is now float32\[2,N\]"),
        (renames_an_input, "inputs were"),
        (raises, "KeyError: 'oops'"),
    ],
)
def test_a_bad_pass_is_undone_and_its_line_named(dialect, edit, message):
    @graph_pass(preserves="signature")
    def bad(graph):
        edit(graph, graph.find_node_by_name("relu"), graph.find_node_by_name("neg"))

    model = small(dialect)
    gerewrite.apply(model, ["remove_abs"])  # fills in the descs of a new GE graph
    before = snapshot(model.graph)
    with pytest.raises(PassError, match=message) as failure:
        gerewrite.apply(model, [bad])

    lines, first = inspect.getsourcelines(edit)
    guilty = first + next(index for index, line in enumerate(lines) if "guilty" in line)
    assert f"test_passes.py:{guilty}" in str(failure.value)
    assert failure.value.pass_name == "bad"
    assert snapshot(model.graph) == before
    assert gerewrite.check(model) == []


@pytest.mark.parametrize(
    ("build_node", "message"),
    [
        (lambda x: op.Gelu(x), "needs opset 20"),
        (lambda x: op.onnx.Relu(x, alpha=1.0), "no attribute 'alpha'"),
        (lambda x: op.onnx.LeakyRelu(x, alpha="big"), "must be float"),
        (lambda x: op.onnx.Relu(x, x), "at most 1"),
        (lambda x: op.onnx.Not(x), "it takes bool"),
        (lambda x: op.ge.Relu(x), "dialect"),
    ],
)
def test_operators_must_exist_and_fit_at_the_models_opset(build_node, message):
    @graph_pass(preserves="structure")
    def bad(graph):
        graph.set_outputs([build_node(graph.inputs[0])])

    with pytest.raises(PassError, match=message):
        gerewrite.apply(model_of("g (float[2] x) => (float[2] y) { y = Neg(x) }"), [bad])


def test_a_structure_pass_may_change_the_signature():
    @graph_pass(preserves="structure")
    def halve(graph):
        graph.insert(op.Cast, after=graph.outputs[0], to=np.float16)

    model = model_of("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    gerewrite.apply(model, [halve])
    assert desc_of(gerewrite.load(model.to_onnx()).graph.outputs[0]).dtype == np.float16


def test_a_pass_is_blamed_only_for_new_violations():
    model = model_of("g (float x) => (float y, float z) <float c = {1}> { [n] y = Add(x, c) [n] z = Nope(ghost) }")
    found = [violation.code for violation in gerewrite.check(model)]
    assert sorted(found) == ["name", "name", "operator", "scope"]
    gerewrite.apply(model, ["insert_abs"])
    assert len(model.to_onnx().graph.node) == 3


@pytest.mark.parametrize("mend", [None, "restore", "remove first"])
def test_an_ordering_may_not_vanish_with_a_removed_node(mend):
    model = small("ge")
    graph, first = model.graph, model.graph.add_node("NoOp", "first")
    relu, neg = graph.find_node_by_name("relu"), graph.find_node_by_name("neg")
    graph.add_control_edge(first, relu)

    @graph_pass(preserves="signature")
    def drop_relu(graph):
        add = relu.inputs[0].producer
        if mend == "remove first":
            graph.remove_edge(first, -1, relu, -1)
        graph.remove_node(relu)
        graph.add_data_edge(add, 0, neg, 0)
        if mend == "restore":
            graph.add_control_edge(first, add)

    if mend:
        gerewrite.apply(model, [drop_relu])
    else:
        with pytest.raises(PassError, match="Neg 'neg': it no longer runs after NoOp 'first'"):
            gerewrite.apply(model, [drop_relu])


def test_skip_undoes_one_pass_and_goes_on():
    @graph_pass
    def bad(graph):
        graph.remove_node(graph.find(op.Relu)[0])

    model = small("onnx")
    with pytest.warns(GerewriteWarning, match="'bad' broke the graph"):
        report = gerewrite.apply(model, [bad, "insert_abs"], on_error="skip")
    assert {entry.name: (entry.applied, entry["undone"]) for entry in report.passes} == {
        "bad": (0, 1),
        "insert_abs": (1, 0),
    }
    assert ops(model) == ["Abs", "Add", "Relu", "Neg"]


def test_ctrl_c_in_a_pass_undoes_it():
    @graph_pass
    def interrupted(graph):
        graph.bypass(graph.find(op.Relu)[0])
        raise KeyboardInterrupt

    model = small("onnx")
    with pytest.raises(KeyboardInterrupt):
        gerewrite.apply(model, [interrupted])
    assert ops(model) == ["Add", "Relu", "Neg"]


@pytest.mark.parametrize(("subgraphs", "expected"), [(True, ["g", "t", "e"]), (False, ["g"])])
def test_the_root_comes_first_then_each_subgraph(subgraphs, expected):
    seen = []
    model = model_of("""g (bool p, float x) => (float y) {
        y = If(p) <then_branch = t () => (float a) { a = Neg(x) }, else_branch = e () => (float b) { b = Abs(x) }> }""")
    gerewrite.apply(model, [graph_pass(subgraphs=subgraphs)(lambda graph: seen.append(graph.name))])
    assert seen == expected


@pytest.mark.parametrize("dialect", DIALECTS)
def test_the_last_stage_sets_streams_and_nothing_else(dialect, tmp_path):
    @graph_pass
    def split(graph, context):
        context.set_stream_id(graph.find(op.Neg)[0], context.allocate_next_stream_id())

    @graph_pass
    def read(graph, context):
        streams.extend(context.get_stream_id(graph.find(each)[0]) for each in (op.Relu, op.Neg))

    model, streams, stage = small(dialect), [], "after_assign_logic_stream"
    gerewrite.apply(model, [split], stage=stage)
    model.save(path := tmp_path / ("m.onnx" if dialect == "onnx" else "m.air"))
    gerewrite.apply(gerewrite.load(path), [read], stage=stage)
    assert streams == [0, 1]
    with pytest.raises(PassError, match="read-only"):
        gerewrite.apply(model, [graph_pass(lambda graph: graph.add_const(1))], stage=stage)
    with pytest.raises(PassError, match="streams exist only"):
        gerewrite.apply(model, [split])


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: graph_pass(preserves="value")(lambda graph: None), "did you mean 'values'"),
        (lambda: graph_pass(subgraph=False)(lambda graph: None), "did you mean 'subgraphs'"),
        (lambda: graph_pass(lambda graph, other: None), r"takes \(graph\)"),
    ],
)
def test_a_wrong_definition_fails_at_once(define, message):
    with pytest.raises(PluginError, match=message):
        define()

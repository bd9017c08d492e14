"""Random graphs under random edits: use lists hold, whole edits keep the invariants, and undo is exact."""

import contextlib
import sys

import networkx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gerewrite
from gerewrite import EditError, Graph, Model, op
from gerewrite.ir import order
from gerewrite.ir.internals import definition_of, is_edited, journal_of, output_node_of, state_of
from helpers import DIALECTS, snapshot

UNARY, BINARY = [op.Abs, op.Neg, op.Relu], [op.Add, op.Mul]


class UndoError(Exception):
    pass


def random_graph(draw):
    graph = Graph("g", dialect=draw(st.sampled_from(DIALECTS)))
    values = [graph.add_input(f"x{index}", "float32[N,2]") for index in range(draw(st.integers(1, 2)))]
    for _ in range(draw(st.integers(1, 7))):
        a, b = draw(st.sampled_from(values)), draw(st.sampled_from(values))
        kind = draw(st.sampled_from(["unary", "binary", "const", "if"]))
        if kind == "if" and graph.dialect == "onnx":
            then, otherwise = (graph.new_subgraph(name) for name in "te")
            for branch, captured in ((then, a), (otherwise, b)):
                node = branch.add_node(op.Neg)
                branch.add_data_edge(captured.producer, 0, node, 0)
                branch.set_outputs([node])
            values.append(op.onnx.If(graph.add_const(np.array(True)), then_branch=then, else_branch=otherwise))
        elif kind == "unary":
            values.append(draw(st.sampled_from(UNARY))(a))
        else:
            values.append(draw(st.sampled_from(BINARY))(a, b if kind == "binary" else [1.0, -2.0]))
    for _ in range(draw(st.integers(0, 3)) if graph.dialect == "ge" else 0):
        first, second = sorted(draw(st.lists(st.integers(0, len(values) - 1), min_size=2, max_size=2, unique=True)))
        graph.add_control_edge(values[first].producer, values[second].producer)
    return graph.set_outputs(draw(st.lists(st.sampled_from(values), min_size=1, max_size=3)))


def whole_edit(draw, graph):
    """Make one edit and check what it has done. Only one that would make a cycle or leave a scope may be refused."""
    nodes = graph.get_all_nodes()
    values = [value for node in nodes for value in node.outputs if value.rank == 2]
    ports = [port for node in nodes for port in node.in_ports if port.value.rank == 2]
    inner = [node for node in nodes if node.type in ("Abs", "Neg", "Relu", "Add", "Mul")]
    if not values or not ports:
        return
    value, other, port = (draw(st.sampled_from(each)) for each in (values, values, ports))
    kind = draw(st.sampled_from(["before", "after", "bypass", "replace", "reconnect", "prune", "rename"]))
    if kind == "before":
        old = port.value
        node = graph.insert(draw(st.sampled_from(UNARY)), before=port)
        assert (node.inputs, port.value) == ((old,), node.outputs[0])
    elif kind == "after":
        uses = value.uses
        node = graph.insert(draw(st.sampled_from(UNARY)), after=value)
        assert value.uses == node.in_ports
        assert node.outputs[0].uses == uses
    elif kind == "bypass" and inner:
        node = draw(st.sampled_from(inner))
        source, uses = node.inputs[0], node.outputs[0].uses
        graph.bypass(node)
        assert node.is_removed
        assert all(use.value is source for use in uses)
    elif kind == "replace":
        uses = value.uses
        moving = [use for use in uses if not is_upstream(use.node, other)]
        with refused_if(value is not other and not all(use.node.graph.sees(other) for use in uses), graph):
            graph.replace_uses(value, other)
            assert [use.value for use in uses] == [other if use in moving else value for use in uses]
    elif kind == "reconnect":
        with refused_if(not port.node.graph.sees(other) or is_upstream(port.node, other), graph):
            graph.reconnect(port, other)
            assert port.value is other
    elif kind == "prune":
        graph.prune()
        needed = networkx.ancestors(dependencies(graph), output_node_of(graph))
        assert {node for node in graph.get_direct_nodes() if node.type not in ("Data", "NetOutput")} <= needed
    else:
        name = f"renamed{state_of(graph).tick()}"
        value.name = name
        assert value.graph.value(name) is value


def dependencies(graph):
    """The model as networkx sees it, built from public calls alone. A node comes after those of its subgraphs."""
    edges = networkx.DiGraph()
    for node in graph.get_all_nodes():
        edges.add_node(node)
        earlier = [port.value.producer for port in node.in_ports] + node.get_in_control_nodes()
        earlier += [member for subgraph in node.subgraphs for member in subgraph.get_direct_nodes()]
        edges.add_edges_from((before, node) for before in earlier)
    return edges


def is_upstream(node, value):
    return networkx.has_path(dependencies(node.graph.root()), node, value.producer)


@contextlib.contextmanager
def refused_if(is_wrong, graph):
    if not is_wrong:
        yield
        return
    before = snapshot(graph)
    with pytest.raises(EditError):
        yield
    assert snapshot(graph) == before


def any_edit(draw, graph):
    nodes = graph.get_all_nodes()
    if not nodes:
        return
    a, b, port = draw(st.sampled_from(nodes)), draw(st.sampled_from(nodes)), draw(st.integers(-1, 2))
    draw(
        st.sampled_from(
            [
                lambda: graph.add_node(op.Add),
                lambda: graph.remove_node(a),
                lambda: graph.add_data_edge(a, 0, b, port),
                lambda: graph.add_control_edge(a, b),
                lambda: graph.remove_edge(a, min(port, 0), b, port),
                lambda: [graph.remove_edge(p.value.producer, 0, a, p.index) for p in a.in_ports[:1]],
                lambda: graph.set_outputs([a, b]),
                lambda: a.attrs.update(_note=port),
                lambda: setattr(a, "name", b.name or "twin"),
                lambda: a.update_output_desc(0, gerewrite.TensorDesc(np.float16, (3,))),
                lambda: [graph.insert(op.Neg, before=p) for p in a.in_ports[:1]],
                lambda: [graph.reconnect(p, v) for p in a.in_ports[:1] for v in b.outputs],
                lambda: [graph.replace_uses(old, new) for old in a.outputs for new in b.outputs],
                lambda: [setattr(v, "name", f"renamed{port}") for v in a.outputs],
                lambda: graph.bypass(a),
                graph.prune,
            ]
        )
    )()


def assert_use_lists_agree(graph):
    nodes = graph.get_all_nodes()
    reads = {(port.value, node, port.index) for node in nodes for port in node.in_ports}
    uses = {(value, port.node, port.index) for node in nodes for value in node.outputs for port in value.uses}
    assert reads == uses
    assert {(a, b) for b in nodes for a in b.get_in_control_nodes()} == {
        (a, b) for a in nodes for b in a.get_out_control_nodes()
    }


@pytest.mark.slow
@given(st.data())
@settings(max_examples=200)
def test_whole_edits_keep_every_invariant(tmp_path_factory, data):
    graph = random_graph(data.draw)
    path = tmp_path_factory.getbasetemp() / ("whole.onnx" if graph.dialect == "onnx" else "whole.air")
    Model(graph).save(path)
    model = gerewrite.load(path)
    for _ in range(data.draw(st.integers(1, 8))):
        whole_edit(data.draw, model.graph)
        assert_use_lists_agree(model.graph)
        assert gerewrite.check(model) == []
    model.save(path)
    again = gerewrite.load(path)
    assert gerewrite.check(again) == []
    assert len(again.graph.outputs) == len(graph.outputs)


@pytest.mark.slow
@given(st.data())
@settings(max_examples=200)
def test_undo_restores_the_exact_graph(data):
    graph = random_graph(data.draw)

    def edit_then_undo(depth):
        before = snapshot(graph)
        with contextlib.suppress(UndoError), graph.transaction():
            for _ in range(data.draw(st.integers(1, 6))):
                with contextlib.suppress(EditError):
                    any_edit(data.draw, graph)
                assert_use_lists_agree(graph)
            graph.add_const(1.0)
            assert snapshot(graph) != before
            gerewrite.check(graph)
            if depth:
                edit_then_undo(depth - 1)
            raise UndoError
        assert snapshot(graph) == before

    edit_then_undo(1)
    assert gerewrite.check(graph) == []


@given(st.data())
def test_cycles_are_found_exactly_when_networkx_finds_one(data):
    graph = random_graph(data.draw)
    nodes = graph.get_direct_nodes()
    for _ in range(2):
        graph.add_control_edge(data.draw(st.sampled_from(nodes)), data.draw(st.sampled_from(nodes)))
    edges = networkx.DiGraph([(before, node) for node in nodes for before in order.predecessors(node)])
    assert any(each.code == "cycle" for each in gerewrite.check(graph)) != networkx.is_directed_acyclic_graph(edges)


def test_assigning_a_type_says_what_to_do_instead():
    with pytest.raises(EditError, match="replace_uses"):
        chain("onnx", 2).graph.find(op.Relu)[0].type = "Neg"


def properties_of(subject):
    names = [name for name, member in vars(type(subject)).items() if isinstance(member, property)]
    return {name: getattr(subject, name) for name in names}


@gerewrite.custom_op(domain="test.reads")
def Twice(x):
    return x + x


@given(st.data())
@settings(max_examples=40)
def test_reads_change_nothing(data):
    graph = random_graph(data.draw)
    namesake = graph.add_node(op.onnx.domain("test.reads").Twice if graph.dialect == "onnx" else "Twice")
    graph.add_data_edge(graph.inputs[0].producer, 0, namesake, 0)
    nodes = graph.get_all_nodes()

    def state():
        return (
            snapshot(graph),
            journal_of(graph).revision,
            [(n.is_stateful, is_edited(n), definition_of(n)) for n in nodes],
        )

    before = state()
    for operator in (Twice, op.Add, op.Relu, op.Const):
        graph.find(operator)
        for node in nodes:
            node.is_a(operator)
            node.portable(operator)
    for node in nodes:
        for subject in (node, node.graph, *node.outputs):
            properties_of(subject)
            repr(subject)
        node.portable()
        # What a read hands out is a copy.
        node.in_ports.clear()
        for value in node.outputs:
            value.uses.clear()
            node.get_output_desc(value.index).shape = (7,)
    graph.inputs.clear()
    graph.topological_order().clear()
    str(graph)
    gerewrite.check(graph)
    assert state() == before


def chain(dialect, length):
    graph = Graph("chain", dialect=dialect)
    value, const = graph.add_input("x", "float32[2]"), graph.add_const([1.0, -2.0])
    for index in range(length):
        value = op.Relu(value) if index % 10 else value + const
    return Model(graph.set_outputs([value]))


@pytest.mark.slow
def test_a_chain_of_20_000_nodes_needs_no_recursion(tmp_path):
    chain("onnx", 20_000).save(tmp_path / "chain.onnx")
    model = gerewrite.load(tmp_path / "chain.onnx")
    assert model.graph.outputs[0].shape == (2,)
    assert gerewrite.apply(model, ["insert_abs"]).passes[0].applied == 2_000
    assert model.graph.prune() == 0
    assert len(model.to_onnx().graph.node) == 22_000


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
def test_work_grows_in_proportion_to_the_chain(tmp_path, dialect):
    """Counts calls, which unlike time do not depend on the machine."""

    def calls(length):
        path, count = tmp_path / ("chain.onnx" if dialect == "onnx" else "chain.air"), [0]
        chain(dialect, length).save(path)
        sys.setprofile(lambda *_: count.__setitem__(0, count[0] + 1))
        try:
            model = gerewrite.load(path)
            gerewrite.apply(model, ["insert_abs", "remove_abs"])
            model.save(path)
        finally:
            sys.setprofile(None)
        return count[0]

    calls(10)
    assert calls(4000) < 4.2 * calls(1000)

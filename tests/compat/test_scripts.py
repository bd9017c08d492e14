"""`gerewrite run`, and the calls that GE's graph-building scripts make."""

import importlib
from pathlib import Path

import pytest
from ge.es import GraphBuilder
from ge.es import all as es
from ge.graph import DataType, Format, Tensor
from ge.utils import GeUtils

import gerewrite
from gerewrite import GerewriteWarning
from helpers import ops, write

BUILDS_A_GRAPH = """
    import sys
    from ge.es import GraphBuilder
    from ge.es.all import *
    from ge.graph import DataType, DumpFormat, Graph

    print(Graph("empty"))
    builder = GraphBuilder("built")
    x = builder.create_input(0, name="x", data_type=DataType.DT_FLOAT, shape=[2, 4])
    graph = builder.build_and_reset([SwiGlu(x=Relu(x))])
    for format in (DumpFormat.kTxt, DumpFormat.kOnnx, DumpFormat.kReadable):
        graph.dump_to_file(format=format, suffix="mine")
    graph.save_to_air(sys.argv[1])
"""


@pytest.fixture
def inputs():
    return GraphBuilder("g").create_inputs(4)


def test_a_script_builds_and_dumps_a_graph(cli):
    outcome = cli("run", write("build.py", BUILDS_A_GRAPH), "out.air")
    assert outcome.status == 0, outcome.err
    assert "empty" in outcome.out
    assert ops(gerewrite.load("out.air")) == ["Relu", "SwiGlu"]
    assert len(list(Path().rglob("*mine*"))) == 3


def test_a_script_gets_its_arguments_and_gives_its_status(cli):
    outcome = cli("run", write("s.py", "import sys; print(sys.argv[1:]); sys.exit(7)"), "--json", "-o", "x")
    assert (outcome.status, outcome.out) == (7, "['--json', '-o', 'x']\n")


def test_the_traceback_of_a_script_is_its_own(cli):
    outcome = cli("run", write("s.py", "1 / 0"))
    assert outcome.status == 1
    assert "ZeroDivisionError" in outcome.err
    assert "runpy" not in outcome.err
    assert cli("run", "absent.py").status == 2


def test_a_script_has_the_prototypes_that_are_given(cli):
    write("a.h", "REG_OP(Acme).INPUT(a, T).OUTPUT(low, T).OUTPUT(high, T).OP_END_FACTORY_REG(Acme)")
    script = "from ge.es import GraphBuilder, all\nprint(all.Acme(a=GraphBuilder('g').create_input(0)).high)"
    assert cli("run", "--prototypes", "a.h", write("s.py", script)).out.strip().endswith(":1)")


def test_outputs_come_in_order_and_by_name(inputs):
    query, key = es.ApplyRotaryPosEmb(*inputs)
    quantised = es.DynamicQuant(query)
    graph = query.get_owner_builder().build_and_reset([key, quantised.scale])
    output = next(node for node in graph.get_all_nodes() if node.type == "NetOutput")
    sources = [output.get_in_data_nodes_and_port_indexes(port) for port in (0, 1)]
    assert [(node.type, port) for node, port in sources] == [("ApplyRotaryPosEmb", 1), ("DynamicQuant", 1)]


def test_a_const_takes_the_builder():
    builder = GraphBuilder("g")
    value = es.Const(builder, value=Tensor([1.5], None, DataType.DT_FLOAT, Format.FORMAT_ND, [1]))
    assert builder.build_and_reset([value]).find_node_by_name(value.name).get_attr("value").data == [1.5]


def test_slips_are_refused_and_unknown_operators_are_warned_of(inputs):
    with pytest.raises(AttributeError, match="did you mean 'Relu'"):
        es.Rleu(inputs[0])
    with pytest.raises(TypeError, match="no input or attribute 'transpose_a'"):
        es.MatMul(*inputs[:2], transpose_a=True)
    with pytest.warns(GerewriteWarning, match="no prototype of AcmeUnheardOf"):
        es.AcmeUnheardOf(inputs[0])


def test_the_formats_have_their_numbers():
    named = (Format.FORMAT_FRACTAL_NZ, Format.FORMAT_FRACTAL_ZN_RNN, Format.FORMAT_END, Format.FORMAT_MAX)
    assert list(named) == [29, 44, 55, 255]


def test_the_submodules_of_passes():
    assert importlib.import_module("ge.passes.pattern").Pattern is importlib.import_module("ge.passes").Pattern


def test_shapes_are_inferred_from_those_of_the_inputs():
    builder = GraphBuilder("g")
    product = es.MatMul(*builder.create_inputs(2))
    name = product.name
    graph = builder.build_and_reset([product])
    GeUtils.infer_shape(graph, [[2, 3], [3, 5]])
    assert list(graph.find_node_by_name(name).get_output_desc(0).get_shape()) == [2, 5]


def test_a_star_import_leaves_out_the_operators_for_canns_own_use(cli):
    header = write("ops.h", "REG_OP(_Own).INPUT(x, DT_FLOAT).OUTPUT(y, DT_FLOAT).OP_END_FACTORY_REG(_Own)")
    script = write("names.py", "from ge.es.all import *\nprint('_Own' in dir(), 'Relu' in dir())")
    assert cli("run", "--prototypes", header, script).out == "False True\n"


def test_a_subgraph_is_removed_from_the_graph_that_is_asked():
    def branch(name):
        builder = GraphBuilder(name)
        return builder.build_and_reset([es.Relu(builder.create_input(0, shape=[2]))])

    builder = GraphBuilder("owner")
    condition, x = builder.create_inputs(2)
    owner, other = builder.build_and_reset(es.If(condition, [x], 1, branch("yes"), branch("no"))), branch("other")
    other.add_subgraph(owner.get_subgraph("yes"))
    other.remove_subgraph("yes")
    assert (len(other.get_all_subgraphs()), len(owner.get_all_subgraphs())) == (0, 2)
    owner.remove_subgraph("yes")
    assert [each.name for each in owner.get_all_subgraphs()] == ["no"]

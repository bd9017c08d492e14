"""Nodes of one form share their answers. Each answer must be the one that the node would have got alone."""

import re
from dataclasses import replace

import numpy as np
import pytest

import gerewrite
from gerewrite import Graph, Model, op
from gerewrite.analysis.invariants import check_graph
from gerewrite.dialects.namespace import table_of
from gerewrite.errors import GerewriteError
from gerewrite.ir import forms
from gerewrite.ir.internals import attrs_of, dialect_of, facts_of, state_of
from gerewrite.ir.memo import Memo
from gerewrite.ir.shared_attrs import text_of
from gerewrite.ops import algebra
from gerewrite.transforms.translation import translate
from helpers import DIALECTS, model_of, parse
from random_models.generate import generate

# A conversion warns of what GE's own importer would do.
pytestmark = pytest.mark.filterwarnings("ignore::gerewrite.GerewriteWarning")


def renumbered(text):
    """Unknown dims, numbered in the order in which they appear."""
    numbers = {}
    return re.sub(r"\?\d{9}", lambda found: f"?{numbers.setdefault(found[0], len(numbers))}", text)


def name_of(value):
    return value and (value.name or value.const.tolist())


def all_answers(graph):
    """Faults, demands on sizes, types, readings, spellings, and the shapes that the last two have looked at."""
    with algebra.recording() as demands:
        lines = [*map(str, check_graph(graph)), demands]
    context = state_of(graph).types.inference_context
    for node in graph.get_direct_nodes():
        lines.append([tuple(facts_of(value)) for value in node.outputs])
        context.collect_asked(asked := {})
        for operator in table_of(graph.dialect).readers.get(("", node.type), ()) if node.is_operator else ():
            if (call := node.portable(operator)) is not None:
                lines.append((operator, list(map(name_of, call.inputs)), call.attrs, spelling(graph, node, call)))
        context.collect_asked(None)
        lines.append({value.name: saw_sizes for value, saw_sizes in asked.items() if not value.is_const})
    return renumbered("\n".join(map(str, lines))).splitlines()


def spelling(graph, node, call):
    with state_of(graph).journal.trying():
        before = set(graph.get_direct_nodes())
        try:
            call.op(*call.inputs, **call.attrs, **call.op.asking_for(len(node.outputs)))
        except GerewriteError as error:
            return str(error)
        built = [each for each in graph.get_direct_nodes() if each not in before]
        return [(each.type, list(map(name_of, each.inputs)), dict(each.attrs), len(each.outputs)) for each in built]


def random_files(dialect, folder, seeds):
    for seed in seeds:
        model, path = gerewrite.load(generate(seed).model), folder / f"{seed}.{'air' if dialect == 'ge' else 'onnx'}"
        try:
            Model(translate(model.graph, dialect)).save(path)
        except GerewriteError:
            continue
        yield path


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
def test_shared_answers_are_those_of_each_node_alone(dialect, tmp_path, monkeypatch):
    # One table serves all models of an opset, so that a key which leaves something out meets many other nodes.
    tables, recalled, recall = {}, [], forms.recall
    monkeypatch.setattr(forms, "recall", lambda *arguments: recalled.append(None) or recall(*arguments))
    for path in random_files(dialect, tmp_path, range(80)):
        graph = gerewrite.load(path).graph
        dialect_of(graph).forms = tables.setdefault(graph.opset, Memo())
        shared = all_answers(graph)
        with monkeypatch.context() as alone:
            alone.setattr(forms, "operands_key", lambda operands: None)
            assert all_answers(gerewrite.load(path).graph) == shared, path.name
    assert len(recalled) > 100


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
def test_optimize_does_the_same_without_forms(dialect, tmp_path, monkeypatch):
    def optimized(path):
        model = gerewrite.load(path)
        report = gerewrite.optimize(model, verify=False, assume=["usual"])
        return renumbered(str(model.graph)), [replace(each, seconds=0) for each in report.passes]

    for path in random_files(dialect, tmp_path, range(200, 210)):
        shared = optimized(path)
        with monkeypatch.context() as alone:
            alone.setattr(forms, "operands_key", lambda operands: None)
            assert optimized(path) == shared, path.name


@pytest.fixture
def kept_forms(monkeypatch):
    """Each form that a node has kept is compared with the one that it would be given now."""
    form_of, kept = forms.form_of, []

    def checked(node):
        form = form_of(node)
        if form is not None and node._form is form:
            node._form = None
            # A form that the table has dropped is replaced by an empty one.
            assert form_of(node) is form or not node._form, node
            kept.append(node)
        return form

    monkeypatch.setattr(forms, "form_of", checked)
    return kept


@pytest.mark.slow
@pytest.mark.parametrize("dialect", DIALECTS)
def test_no_edit_leaves_a_node_with_a_stale_form(dialect, tmp_path, kept_forms):
    for path in random_files(dialect, tmp_path, range(300, 312)):
        model = gerewrite.load(path)
        gerewrite.optimize(model.copy(), verify=False, assume=["usual"])
        gerewrite.optimize(model, verify=False)
    assert len(kept_forms) > 1000


def test_a_form_tells_whether_two_ports_read_one_value():
    graph = model_of("g (float[3] x) => (float[3] z) { a = Relu(x) b = Abs(x) z = Sub(a, b) }").graph
    (node,) = graph.find("Sub")
    assert node.outputs[0].shape == (3,)
    of_two = forms.form_of(node)
    graph.reconnect(node.in_ports[1], node.inputs[0])
    assert forms.form_of(node) is not of_two


def test_a_copy_does_not_keep_the_forms_of_an_opset_that_it_leaves():
    model = model_of("g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis=1>(x) }", opset=11)
    (node,) = model.graph.find("Softmax")
    assert node.outputs[0].shape == (2, 3, 4)
    assert node.portable() is None
    copy = model.copy()
    dialect = dialect_of(copy.graph)
    dialect.adopt(parse("g () => () {}", opset=13))
    assert copy.graph.find("Softmax")[0].portable().attrs == {"axis": 1}


def test_a_call_that_was_valid_is_refused_once_its_operand_is_gone():
    graph = Graph("g")
    x = graph.add_input("x", "float32[3]")
    kept, gone = op.Relu(x), op.Relu(x)
    assert kept.shape == gone.shape == op.Abs(kept).shape
    graph.remove_node(gone.producer)
    with pytest.raises(GerewriteError, match="has been removed"):
        op.Abs(gone)


def test_nodes_that_are_alike_have_one_form_and_one_dict():
    text = "g (float[N,3] x) => (float[N,3] z) { r = Relu(x) y = Elu<alpha=2.0>(r) z = Elu<alpha=2.0>(y) }"
    graph = model_of(text).graph
    first, second = graph.find("Elu")
    assert second.outputs[0].shape == ("N", 3)
    assert forms.form_of(first) is forms.form_of(second) is not None
    assert attrs_of(first) is attrs_of(second)
    first.attrs["alpha"] = 3.0
    assert (first.portable().attrs, second.portable().attrs) == ({"alpha": 3.0}, {"alpha": 2.0})


def test_equal_numbers_of_other_kinds_are_other_attributes():
    assert len({text_of({"a": each}) for each in (1, 1.0, True, 0.0, -0.0, [1], "1", b"1")}) == 8
    assert text_of({"a": float("nan")}) is None


@pytest.mark.parametrize("dialect", DIALECTS)
def test_elements_that_facts_lack_are_read_at_each_node(dialect):
    x = Graph("g", dialect).add_input("x", "float32[1,1,2,2]")
    resized = [op.Resize(x, None, np.array([1, 1, k, k], "f"), mode="linear") for k in (2, 3)]
    assert [each.shape for each in resized] == [(1, 1, 4, 4), (1, 1, 6, 6)]


def test_lists_too_long_for_facts_are_read_at_each_node():
    x = Graph("g").add_input("x", "float32[101]")
    splits = [[2] + [1] * 99, [1] * 99 + [2]]
    assert [op.Split(x, split=each)[0].shape for each in splits] == [(2,), (1,)]


def test_each_node_has_unknown_sizes_of_its_own():
    x = Graph("g").add_input("x", "float32[5]")
    assert op.onnx.NonZero(x).shape != op.onnx.NonZero(x).shape


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_repeated_operand_is_not_taken_for_two(dialect):
    graph = Graph("g", dialect)
    x, y = (graph.add_input(name, "float32[5]") for name in "xy")
    assert x.shape == y.shape
    for operands in ([x, x], [x, y], [y, x]):
        node = op.Sub(*operands).producer
        assert list(node.inputs) == node.portable().inputs == operands


def test_a_reader_that_comes_later_is_asked():
    x = Graph("g").add_input("x", "float32[5]")
    node = op.Relu(x).producer
    assert node.is_a(op.Relu)
    with gerewrite.registrations.run(), gerewrite.registrations.loading_plugin():
        gerewrite.reads(op.Relu, op.onnx.Relu)(lambda node: None)
        assert not node.is_a(op.Relu)
    assert node.is_a(op.Relu)

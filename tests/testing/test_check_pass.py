"""check_pass finds the graph that breaks a wrong pass, and raises no false alarm."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings

import gerewrite
from effort import effort
from gerewrite import custom_op, graph_pass, op, require, rule
from gerewrite.testing import assert_sound, assert_valid, check_pass, models, models_for
from rule_pairs import PAIRS


def failure(item, **options):
    with pytest.raises(AssertionError) as raised:
        check_pass(item, **{"seed": 0, **options})
    return str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_a_wrong_rule_is_caught_and_its_regression_test_works(name):
    wrong, fixed = PAIRS[name]
    for seed in range(effort(1, long=3)):
        report, test = failure(wrong, seed=seed).split("A regression test:\n\n")
        assert report.count("\n  %") <= 5, report
    for item in (fixed, wrong):
        exec(test, scope := {name: item})
        with pytest.raises(AssertionError) if item is wrong else np.errstate():
            scope[f"test_{name}_regression"]()


@pytest.mark.parametrize(("seed", "name"), list(enumerate(PAIRS)))
def test_its_corrected_twin_passes(seed, name):
    check_pass(PAIRS[name][1], seed=seed, firings=effort(10, long=40))


def test_a_failure_shows_the_graph_the_inputs_and_both_results():
    report = failure(PAIRS["swapped_difference"][0])
    assert all(
        part in report for part in ("%sub = Sub(x, y)", "Inputs:\n  x = float32", "Result before", "Result after")
    )


def test_it_fails_if_the_pass_never_fires():
    report = failure(rule(lambda x: op.Relu(x))(lambda x: require(x.rank == 9, "not rank nine")), firings=20)
    assert all(part in report for part in ("never fired", "not rank nine", "examples="))


def test_it_fails_if_every_dialect_is_skipped():
    assert "every dialect was skipped" in failure(
        rule(lambda x: op.ge.Relu(x))(lambda x: x), dialects=["onnx"], firings=20
    )
    assert "needs opset 20" in failure(rule(lambda x: op.Gelu(x))(lambda x: x), dialects="onnx", opset=11, firings=20)


def test_it_fails_if_nothing_can_be_verified():
    @custom_op(domain="acme", shapes=lambda x: x)
    def Secret(x): ...

    assert "nothing could be verified" in failure(rule(lambda x: op.Relu(x))(lambda x: Secret(x)), firings=20)


def test_it_fails_if_the_pass_does_not_settle():
    @graph_pass
    def wrap(graph):
        for node in graph.find(op.Relu):
            graph.insert(op.Identity, after=node.outputs[0])

    assert "does not settle" in failure(wrap)
    assert "did not settle" in failure(rule(lambda x, y: x + y)(lambda x, y: y + x))


def test_it_fails_if_the_pass_is_not_deterministic():
    ways = itertools.cycle([lambda x: x * 2, lambda x: x - -x])
    assert "not deterministic" in failure(rule(lambda x: x + x)(lambda x: next(ways)(x)))


def drop_double_negations(graph, *, careful):
    for outer in graph.find(op.Neg):
        if not outer.is_removed and (inner := outer.inputs[0].producer).is_a(op.Neg) and inner.graph is graph:
            if careful:
                graph.replace_uses(outer.outputs[0], inner.inputs[0])
            else:
                graph.bypass(inner)
            graph.bypass(outer)


def test_a_graph_pass_gets_graphs_of_the_operators_that_it_names():
    careful = graph_pass(lambda graph: drop_double_negations(graph, careful=True))
    check_pass(careful, seed=0, firings=effort(30, long=100))
    assert "changed the values" in failure(graph_pass(lambda graph: drop_double_negations(graph, careful=False)))


def test_a_graph_pass_that_loses_an_ordering_is_caught():
    @graph_pass
    def drop_identities(graph):
        for node in graph.find("Identity"):
            source, readers = node.inputs[0], node.outputs[0].uses
            graph.remove_node(node)
            for port in readers:
                graph.add_data_edge(source.producer, source.index, port.node, port.index)

    assert "no longer runs after" in failure(drop_identities, ops=[op.Identity], dialects=["ge"])


def test_examples_are_varied():
    def intricate(fixed):
        @rule(lambda x, c: op.Reshape(x, [-1, 7, 11]) * c)
        def scale_first(x, c):
            require(c.shape == () if fixed else c.is_const and np.all(c.const == c.const.flat[0]))
            return op.Reshape(x * (c if fixed else c.const.flat[0]), [-1, 7, 11])

        return scale_first

    examples = [lambda b: op.Reshape(b.input("x", "float32[N,77]"), [-1, 7, 11]) * b.const(2.0)]
    check_pass(intricate(True), examples=examples, seed=0, firings=effort(20, long=60))
    assert_sound(intricate(False), examples[0])
    assert "changed a type" in failure(intricate(False), examples=examples)


@given(models([op.Conv, op.Softmax, op.Slice, op.Where, op.Split]))
@settings(max_examples=60)
def test_the_general_strategy_gives_valid_models(model):
    assert_valid(model)
    assert model.graph.outputs


@pytest.mark.slow
@given(models_for(PAIRS["dropped_slope"][1], dialects=["ge"]))
@settings(max_examples=30)
def test_the_strategy_for_a_rule_gives_its_pattern(model):
    assert any(graph.find(op.LeakyRelu) for graph in (model.graph, *model.graph.get_all_subgraphs()))
    gerewrite.apply(model, PAIRS["dropped_slope"][1])
    assert_valid(model)


def test_assert_valid_can_fail():
    graph = gerewrite.Graph()
    graph.add_node(op.Relu)
    with pytest.raises(AssertionError, match="no producer"):
        assert_valid(graph)


def test_without_the_extra_the_error_names_it():
    code = "import sys; sys.modules['hypothesis'] = None; from gerewrite.testing import check_pass"
    assert "gerewrite[testing]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr

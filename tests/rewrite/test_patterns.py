"""Each feature of patterns: a hit, and a near miss that says why."""

import math

import networkx
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from networkx.algorithms.isomorphism import DiGraphMatcher

import gerewrite
from gerewrite import Graph, Model, PluginError, named, one_of, op, require, rule
from gerewrite.rewrite.matcher import Matcher
from gerewrite.rewrite.terms import Pattern
from helpers import DIALECTS, build, model_of, ops

pytestmark = pytest.mark.filterwarnings("error")
both = pytest.mark.parametrize("dialect", DIALECTS)


def captures(pattern, model):
    """What each match captures, with values by name."""

    def shown(thing):
        return (
            list(map(shown, thing))
            if isinstance(thing, list)
            else thing.name
            if isinstance(thing, gerewrite.Value)
            else thing
        )

    matcher = Matcher(Pattern(pattern))
    found = (match for node in model.graph.get_all_nodes() for match in matcher.matches(node))
    return [{name: shown(thing) for name, thing in match.captures.items()} for match in found]


def why_not(pattern, model):
    explanation = gerewrite.explain(model, rule(pattern)(lambda: None))
    assert not explanation.fired
    assert not explanation.misses[0].matched
    return explanation.misses[0].detail


@both
def test_commutative_operators_match_either_way_round(dialect):
    model = build(dialect, lambda a, b: (a + op.Relu(b), a - op.Relu(b)), "float32[2]", "float32[2]")
    assert captures(lambda x, y: op.Relu(x) + y, model) == [{"x": "x1", "y": "x0"}]
    assert "comes from Data 'x0', not from Relu" in why_not(lambda x, y: op.Relu(x) - y, model)


@both
def test_a_guard_that_declines_tries_the_other_order(dialect):
    @rule(lambda x, c: x * c)
    def double(x, c):
        require(c.is_const and c.const == 2)
        return x + x

    model = build(dialect, lambda a: 2 * a, "float32[2]")
    gerewrite.apply(model, double)
    assert [node.type for node in model.graph.get_all_nodes()] == ["Data", "Add", "NetOutput"]


@both
def test_one_value_used_twice(dialect):
    types = ("float32[2]",) * 2
    assert captures(lambda x: x * op.Sigmoid(x), build(dialect, lambda a, b: op.Sigmoid(a) * a, *types)) == [
        {"x": "x0"}
    ]
    assert "x is already" in why_not(
        lambda x: x * op.Sigmoid(x), build(dialect, lambda a, b: a * op.Sigmoid(b), *types)
    )


@pytest.mark.parametrize(
    ("type", "constant", "number", "matches"),
    [
        ("float32[2]", np.float32(0.1), 0.1, True),
        ("float16[2]", np.float16(1.414), math.sqrt(2), True),
        ("float32[2]", np.float32(1.414), math.sqrt(2), False),
        ("float32[3,2]", np.zeros(2, "f"), 0, True),
        ("float32[2]", np.zeros((1, 1), "f"), 0, False),
        ("float32[N]", np.zeros(2, "f"), 0, False),
        ("float32", np.zeros(1, "f"), 0, False),
        ("float32[2]", np.float32([0, 1]), 0, False),
        ("float32[2]", np.float32(1e-12), 0, False),
        ("int64[2]", np.int64(0), 0.5, False),
        ("float32[2]", np.float32([1, 2]), [1, 2], True),
    ],
)
@both
def test_numbers_match_constants_that_do_not_broadcast(dialect, type, constant, number, matches):
    model = build(dialect, lambda a: np.asarray(constant) + a, type)
    assert bool(captures(lambda x: x + number, model)) is matches


@pytest.mark.parametrize(("dialect", "opset"), [("onnx", 11), ("onnx", 13), ("onnx", 21), ("ge", None)])
def test_attributes_wherever_the_file_keeps_them(dialect, opset):
    model = build(dialect, lambda a: op.ReduceSum(a, axes=[3, 1], keepdims=0), "float32[2,3,4,5]", opset=opset)
    assert captures(lambda x, a: op.ReduceSum(x, axes=a, keepdims=0), model) == [{"x": "x0", "a": [3, 1]}]
    assert captures(lambda x, k: op.ReduceSum(x, axes=[1, -1], keepdims=k), model) == [{"x": "x0", "k": 0}]
    assert "keepdims=0, and the pattern leaves it at its default" in why_not(
        lambda x, a: op.ReduceSum(x, axes=a), model
    )
    assert "axes=[3, 1], and the pattern has [2]" in why_not(lambda x: op.ReduceSum(x, axes=[2], keepdims=0), model)


@pytest.mark.parametrize("spelled", ["", "<alpha = 0.01>", "<__private = 1>"])
def test_defaults_count_whether_spelled_or_not(spelled):
    model = model_of(f"g (float[2] x) => (float[2] y) {{ y = LeakyRelu{spelled}(x) }}")
    for operator in (op.LeakyRelu, op.onnx.LeakyRelu):
        assert captures(lambda x, operator=operator: operator(x), model) == [{"x": "x"}]
        assert captures(lambda x, a, operator=operator: operator(x, alpha=a), model)[0]["a"] == pytest.approx(0.01)


def test_a_native_pattern_ignores_what_is_no_part_of_the_definition():
    model = build("ge", lambda a: op.ge.MatMulV2(a, a, tvm_magic=1), "float32[2,2]")
    assert captures(lambda x: op.ge.MatMulV2(x, x), model)
    assert not captures(lambda x: op.ge.MatMulV2(x, x, transpose_x1=True), model)
    assert not captures(lambda x: op.onnx.MatMul(x, x), model)


def test_an_old_softmax_is_portable_only_on_its_last_axis():
    text = "g (float[2,3,4] x) => (float[2,3,4] y) {{ y = Softmax<axis = {}>(x) }}"
    assert captures(lambda x: op.Softmax(x), model_of(text.format(2), opset=11))
    assert "another meaning" in why_not(lambda x, a: op.Softmax(x, axis=a), model_of(text.format(1), opset=11))


def test_a_transposed_matmul_of_ge_is_not_a_matmul():
    assert not captures(lambda x: x @ x, build("ge", lambda a: op.ge.MatMulV2(a, a, transpose_x2=True), "float32[2,2]"))


@both
def test_optional_inputs_and_forwarded_attributes(dialect):
    def convs(a, w, b):
        return op.Conv(a, w, strides=[2, 1]), op.Conv(a, w, b, pads=[0, 1, 2, 3])

    model = build(dialect, convs, "float32[1,2,8,8]", "float32[3,2,3,3]", "float32[3]")
    first, second = captures(lambda x, w, b=None, **attrs: op.Conv(x, w, b, **attrs), model)
    assert (first["b"], first["attrs"]["strides"], first["attrs"]["group"]) == (None, [2, 1], 1)
    assert (second["b"], second["attrs"]["pads"]) == ("x2", [0, 1, 2, 3])
    assert len(captures(lambda x, w, **attrs: op.Conv(x, w, **attrs), model)) == 1
    assert len(captures(lambda x, w, b, **attrs: op.Conv(x, w, b, **attrs), model)) == 1


@both
def test_variadic_inputs(dialect):
    @rule(lambda *xs, a: op.Relu(op.Concat(*xs, axis=a)))
    def split_up(xs, a):
        return op.Concat(*map(op.Relu, xs), axis=a)

    @rule(lambda a, *xs: op.Concat(*(op.Relu(x) for x in xs), axis=a))
    def join(a, *xs):
        return op.Relu(op.Concat(*xs, axis=a))

    model = build(dialect, lambda a, b: op.Relu(op.Concat(*[a, b] * 600, axis=1)), "float32[N,2]", "float32[N,1]")
    assert gerewrite.apply(model, split_up).passes[0].verified == 1
    assert ops(model).count("Relu") == 1200
    assert gerewrite.apply(model, join).passes[0].verified == 1
    assert ops(model).count("Relu") == 1


@both
def test_alternatives_and_inner_values(dialect):
    def pattern(x, b):
        return op.Neg(named("inner", one_of(op.Relu(x) + b, op.Relu(x), op.Tanh(x))))

    model = build(dialect, lambda a: (-op.Tanh(a, name="t"), -op.Sigmoid(a)), "float32[2]")
    assert captures(pattern, model) == [{"inner": model.graph.find(op.Tanh)[0].outputs[0].name, "x": "x0", "b": None}]


@both
def test_the_larger_alternative_wins(dialect):
    @rule(lambda x: one_of(op.Neg(op.Abs(x)), op.Abs(x)), preserves="signature")
    def collapse(x):
        return op.Relu(x)

    model = build(dialect, lambda a: -op.Abs(a), "float32[2]")
    gerewrite.apply(model, collapse)
    assert ops(model) == ["Relu"]


@both
def test_several_outputs(dialect):
    @rule(lambda x, a, b: (x @ a, x @ b))
    def merge(x, a, b):
        require(a.rank == b.rank == 2)
        return op.Split(x @ op.Concat(a, b, axis=1), split=[a.shape[1], b.shape[1]], axis=-1)

    model = build(dialect, lambda x, a, b: (x @ a, -(x @ b)), "float32[N,3]", "float32[3,2]", "float32[3,4]")
    assert gerewrite.apply(model, merge).passes[0].verified == 1
    assert [value.shape for value in model.graph.outputs] == [("N", 2), ("N", 4)]

    chained = build(dialect, lambda x, a: x @ op.Relu(x @ a), "float32[3,3]", "float32[3,3]")
    assert gerewrite.apply(chained, merge).passes[0].applied == 0
    assert any("cycle" in miss.detail for miss in gerewrite.explain(chained, merge).misses)


@both
def test_the_outputs_of_one_node(dialect):
    @rule(lambda x, a: op.Concat(*op.Split(x, num_outputs=2, axis=a), axis=a))
    def rejoin(x):
        return x

    def function(a):
        (p, q), (r, s) = (op.Split(a, num_outputs=2, axis=1) for _ in "12")
        return -op.Concat(p, q, axis=-1), -op.Concat(s, r, axis=1)

    assert gerewrite.apply(build(dialect, function, "float32[3,4]"), rejoin).passes[0].verified == 1


@both
def test_a_rule_that_inserts_without_removing(dialect):
    @rule(lambda x: named("y", op.Relu(x)))
    def tap(y):
        return op.Identity(y)

    model = build(dialect, lambda a: -op.Relu(a), "float32[2]")
    assert gerewrite.apply(model, tap).passes[0].verified == 1
    assert sorted(ops(model)) == ["Identity", "Neg", "Relu"]


@both
def test_an_inner_value_with_other_readers(dialect):
    def function(a):
        inner = op.Neg(a, name="inner")
        return op.Abs(-inner), op.Relu(inner, name="other")

    model = build(dialect, function, "float32[2]")
    (miss, _) = gerewrite.explain(model, rule(lambda x: -(-x))(lambda x: x)).misses  # noqa: B002
    assert "also read by Relu 'other'" in miss.detail
    assert gerewrite.apply(model, rule(lambda x: op.Neg(-x), shared=True)(lambda x: x)).passes[0].verified == 1
    assert ops(model) == ["Neg", "Abs", "Relu"]


@pytest.mark.parametrize("opset", [11, 21, None])
def test_a_reader_of_only_the_inner_shape_is_served_from_the_inputs(opset):
    def function(a):
        inner = op.Transpose(a)
        return op.Neg(op.Transpose(inner)), op.Shape(inner), op.Size(inner)

    model = build("onnx" if opset else "ge", function, "float32[N,3,M]", opset=opset)
    assert gerewrite.apply(model, rule(lambda x: op.Transpose(op.Transpose(x)))(lambda x: x)).passes[0].verified == 1
    assert "Transpose" not in ops(model)
    assert [each.tolist() for each in gerewrite.evaluate(model, {"x0": np.zeros((2, 3, 5))})[1:]] == [[5, 3, 2], 30]


def test_matches_in_subgraphs_but_not_across_them():
    model = model_of("""
        g (bool p, int64 n, float[2] x) => (float[2] y) {
          outer = Neg(x)
          y = Loop(n, p, x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) {
            d = Identity(c)
            t = If(c) <then_branch = t () => (float[2] u) { a = Neg(s) u = Neg(a) },
                       else_branch = e () => (float[2] v) { v = Neg(outer) }> }>
        }""")
    assert gerewrite.apply(model, rule(lambda x: op.Neg(-x))(lambda x: x)).passes[0].verified == 1
    onnx.checker.check_model(model.to_onnx(), full_check=True)
    assert ops(model).count("Neg") == 2


@pytest.mark.parametrize(
    ("pattern", "function", "message"),
    [
        (lambda x: op.Relu(x), lambda xx: xx, "captures no 'xx'; did you mean 'x'"),
        (lambda x: op.Softmax(x, axes=1), lambda x: x, "did you mean 'axis'"),
        (lambda x: op.onnx.Gemm(x, x, transa=1), lambda x: x, "did you mean 'transA'"),
        (lambda x: op.Rellu(x), lambda x: x, "did you mean 'Relu'"),
        (lambda x, y: op.Relu(x), lambda x: x, "does not use its parameter 'y'"),
        (lambda x: x, lambda x: x, "returns an operator"),
        (lambda x: op.Relu(x) if x.rank else x, lambda x: x, "put conditions in the rule"),
    ],
)
def test_a_mistake_is_an_error_where_the_rule_is_defined(pattern, function, message):
    with pytest.raises(PluginError, match=f"test_patterns.py:.*{message}"):
        rule(pattern)(function)


ARITIES = {"Relu": 1, "Neg": 1, "Add": 2, "Sub": 2}
trees = st.recursive(
    st.just(()),
    lambda inner: st.sampled_from(list(ARITIES)).flatmap(
        lambda name: st.tuples(st.just(name), *[inner] * ARITIES[name])
    ),
    max_leaves=3,
).filter(bool)


@pytest.mark.slow
@given(trees, st.data())
@settings(max_examples=300)
def test_the_matcher_agrees_with_networkx(tree, data):
    """Each edge goes through a vertex for its port, which in an Add is the same for both."""
    graph = Graph("g", dialect=data.draw(st.sampled_from(DIALECTS)))
    values, wanted, host = [graph.add_input("x", "float32[2]")], networkx.DiGraph(), networkx.DiGraph()

    def plant(tree):
        if not tree or not data.draw(st.integers(0, 7)):
            return data.draw(st.sampled_from(values))
        operands = [plant(each) for each in tree[1:]]
        values.append(getattr(op, tree[0])(*data.draw(st.permutations(operands))))
        return values[-1]

    for each in data.draw(st.lists(st.just(tree) | trees, min_size=1, max_size=4)):
        plant(each)

    def connect(digraph, source, target, name, port):
        digraph.add_node((target, port), label=0 if name == "Add" else port)
        digraph.add_edges_from([(source, (target, port)), ((target, port), target)])

    def trace(tree, leaves, place="root"):
        if not tree:
            return next(leaves)
        wanted.add_node(place, label=tree[0])
        for port, each in enumerate(tree[1:]):
            if each:
                connect(wanted, f"{place}.{port}", place, tree[0], port)
        return getattr(op, tree[0])(*(trace(each, leaves, f"{place}.{port}") for port, each in enumerate(tree[1:])))

    names = [f"v{index}" for index in range(str(tree).count("()"))]
    pattern = eval(
        f"lambda {', '.join(names)}: trace(tree, iter([{', '.join(names)}]))", {"trace": trace, "tree": tree}
    )
    matcher = Matcher(Pattern(pattern))
    for node in graph.get_all_nodes():
        host.add_node(node, label=node.type)
        for port in node.in_ports:
            connect(host, port.value.producer, node, node.type, port.index)
    search = DiGraphMatcher(host, wanted, node_match=lambda a, b: a["label"] == b["label"])
    expected = {
        (
            next(node for node, place in found.items() if place == "root"),
            frozenset(n for n in found if not isinstance(n, tuple)),
        )
        for found in search.subgraph_monomorphisms_iter()
    }
    # One node may stand for two equal parts of a pattern, which a monomorphism rules out.
    found = [match for node in graph.get_all_nodes() for match in matcher.matches(node)]
    assert {(m.nodes[0], frozenset(m.nodes)) for m in found if len(m.nodes) == matcher.pattern.size} == expected
    assert gerewrite.check(Model(graph)) == []


def test_a_repeated_part_that_fails_leaves_no_length_behind():
    pattern = Pattern(lambda y, *xs: op.Abs(one_of(op.Sum(y, *map(op.Neg, xs)), y)))
    (root,) = build("onnx", lambda x: op.Abs(op.Sum(x, op.Relu(x))), "float32[2]").graph.find(op.Abs)
    assert [match.captures["xs"] for match in Matcher(pattern).matches(root)] == [[]]

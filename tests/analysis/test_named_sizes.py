"""A name of a dim is only a claim. Sizes are equal where an operator enforces that, or where the user assumes it."""

import shlex

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import UsageError, decline, graph_pass, op, require, require_finite, require_positive, rule
from gerewrite.editing.preconditions import Preconditions
from helpers import build, model_of, ops, run


def ones(*shape):
    return np.ones(shape, "f")


def sizes_of(model, *assume):
    """The dynamic dims of the inputs, as passes see them."""
    return [str(dim) for dim in Preconditions(model.graph, assume).sizes.dims.values()]


def least_of(model, *assume):
    return [gerewrite.ir.dims.lower_bound(dim) for dim in Preconditions(model.graph, assume).sizes.dims.values()]


DIFFERENCE = "g (float[N,2] a, float[{},2] b) => (int64[2] y) {{ p = Shape(a)  q = Shape(b)  y = Sub(q, p) }}"


@pytest.mark.parametrize("assume", [(), "usual", "N>=1"])
@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("name", ["N", '"N + 1"', '"2*N"'])
def test_a_name_is_no_equation(name, verify, assume):
    model = model_of(DIFFERENCE.format(name))
    gerewrite.optimize(model, verify=verify, assume=assume)
    assert run(model, a=ones(2, 2), b=ones(7, 2))[0].tolist() == [5, 0]


@pytest.mark.parametrize(
    ("name", "assume", "difference"), [("N", "names", 0), ('"N + 1"', "names", 1), ("N", "b[0]==N+3", 3)]
)
def test_unless_the_user_says_so(name, assume, difference):
    model = model_of(DIFFERENCE.format(name))
    assert gerewrite.optimize(model, assume=assume).assumptions == [f"{assume}, as assumed"]
    assert model.graph.outputs[0].const.tolist() == [difference, 0]


def test_a_sample_may_break_a_name_but_no_assumption():
    sample = {"a": ones(1, 2), "b": ones(4, 2)}
    assert gerewrite.optimize(model_of(DIFFERENCE.format("N")), samples=[sample]).model_check.samples == 1
    with pytest.raises(UsageError, match=r"sample 1 has N=1, b\[0\]=4, which --assume 'names' rules out"):
        gerewrite.optimize(model_of(DIFFERENCE.format("N")), samples=[sample], assume="names")
    with pytest.raises(UsageError, match=r"N=1, x1\[0\]=4, which --assume 'matching' rules out"):
        gerewrite.optimize(
            build("onnx", op.Add, "float32[N]", "float32[N]"), samples=[{"x0": ones(1), "x1": ones(4)}], assume="usual"
        )


def test_what_is_said_of_a_name_holds_for_each_of_its_dims():
    model = build("onnx", lambda *xs: xs, "float32[N]", "float32[N]", "float32[M]", "float32[?]")
    assert sizes_of(model, "N>=2") == ["N", "x1[0]", "M", "x3[0]"]
    assert least_of(model, "N>=2", "x3[0]>4") == [2, 2, 0, 5]
    assert sizes_of(model, "M==N+1") == ["N", "N", "N+1", "x3[0]"]


def test_a_name_that_stands_only_in_an_expression_can_be_assumed_of():
    model = model_of('g (float["2*half"] x) => (float[?] y) { y = Relu(x) }')
    assert (least_of(model), least_of(model, "half>=3")) == ([0], [6])


@pytest.mark.parametrize(
    ("compute", "enforced", "matching"),
    [
        (lambda a, b: op.Transpose(a, perm=[1, 0]) @ b, "N", "N"),
        (lambda a, b: a + b, "M", "N"),
        # onnxruntime passes over an empty operand.
        (lambda a, b: op.Concat(a, b, axis=1), "M", "N"),
        (lambda a, b: op.Concat(a, b, axis=0), "M", "M"),
        (lambda a, b: op.Concat(a, a, axis=0) * b, "M", "2*N"),
        # Equal sizes would leave none but 0.
        (lambda a, b: op.Concat(a, b, axis=0) * b, "M", "M"),
        # One row of `a` is meant to be stretched.
        (lambda a, b: op.Slice(a, [0], [1], [0]) + b, "M", "M"),
        # A longer `b` is cut to fit.
        (lambda a, b: a + op.Slice(b, [0], op.Shape(a, end=1), [0]), "M", "M"),
    ],
)
def test_which_sizes_are_equal(compute, enforced, matching):
    model = build("onnx", compute, "float32[N,2]", "float32[M,2]")
    assert (sizes_of(model), sizes_of(model, "matching")) == (["N", enforced], ["N", matching])


def test_an_operator_that_need_not_run_enforces_nothing():
    model = model_of("""g (bool c, float[2,N] a, float[M,2] b) => (float[2,2] y) <float[2,2] k = {1, 2, 3, 4}> {
        unused = MatMul(a, b)
        y = If(c) <then_branch = t () => (float[2,2] p) { p = MatMul(a, b) },
                   else_branch = e () => (float[2,2] q) { q = Identity(k) }> }""")
    assert sizes_of(model) == sizes_of(model, "matching") == ["N", "M"]


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("operands", ["past, new", "new, past"])
def test_an_empty_operand_says_nothing_of_a_concat(operands, verify):
    model = model_of(f"""g (float[B,P,4] past, float[B,S,4] new) => (int64[1] y, int64[1] a, int64[1] b) {{
        a = Shape <end = 1> (past)  b = Shape <end = 1> (new)
        c = Concat <axis = 1> ({operands})  y = Shape <end = 1> (c) }}""")
    gerewrite.optimize(model, verify=verify)
    assert run(model, past=ones(1, 0, 4), new=ones(3, 2, 4))[0].tolist() == [3]
    assert run(model, past=ones(5, 2, 4), new=ones(3, 0, 4))[0].tolist() == [5]


def step(tokens, cache, mask):
    keys = op.Concat(cache, tokens, axis=1)
    return tokens + op.ReduceSum(keys * mask, axes=[1]), keys


@pytest.mark.parametrize("cached", ["past", "seq"])
def test_a_prompt_is_not_empty_and_a_cache_may_be(cached):
    model = build("onnx", step, "float32[batch,seq]", f"float32[batch,{cached}]", "float32[batch,total]")
    assert least_of(model) == [0] * 6
    assert least_of(model, "nonempty") == [1, 1, 1, 0, 1, 0]
    assert least_of(model, "usual") == [1, 1, 1, 0, 1, 1]
    assert least_of(model, "usual", "x1[1]==0")[:2] == [1, 1]


def test_a_convolution_enforces_the_length_of_its_kernel():
    def twice(x):
        return op.Conv(op.Conv(x, ones(1, 1, 10), strides=[5]), ones(1, 1, 3), strides=[2])

    model = build("onnx", twice, "float32[1,1,samples]")
    assert least_of(model) == [20]
    assert run(model, x0=ones(1, 1, 20))[0].shape == (1, 1, 1)
    with pytest.raises(Exception, match="Invalid input shape"):
        run(model, x0=ones(1, 1, 19))


def test_the_runtime_is_not_left_to_plan_by_a_false_name():
    model = model_of("""g (float[N,2] a, float[N,2] b) => (float[N,2] p, float[N,2] q) <int64[2] same = {0, 2}> {
        s = Tanh(a)  t = Neg(s)  p = Exp(t)  r = Reshape(b, same)  u = Tanh(r)  v = Neg(u)  q = Exp(v) }""")
    gerewrite.optimize(model)
    assert "Reshape" not in ops(model)
    assert [each.shape for each in run(model, a=ones(3, 2), b=ones(4, 2))] == [(3, 2), (4, 2)]
    graph = model.to_onnx().graph
    assert {info.type.tensor_type.shape.dim[0].dim_param for info in (*graph.input, *graph.output)} == {"N"}
    assert {info.type.tensor_type.shape.dim[0].dim_param for info in graph.value_info} == {"b[0]"}
    onnx.checker.check_model(model.to_onnx(), full_check=True)


def test_a_sample_must_be_finite_where_that_is_assumed():
    with pytest.raises(UsageError, match="sample 1 has a NaN or an infinity in 'x0'"):
        gerewrite.optimize(build("onnx", op.Tanh, "float32[N]"), samples=[{"x0": [np.nan]}], assume="usual")
    gerewrite.optimize(build("onnx", op.Tanh, "float32[N]"), samples=[{"x0": [0, -np.inf]}], assume="usual")


def test_a_prompt_is_not_empty_where_only_its_last_token_is_returned():
    model = build("onnx", lambda x: op.Slice(x, [-1], [2**62], [1]), "float32[batch,seq]")
    assert least_of(model, "nonempty") == [1, 1]


def test_a_name_behind_an_unknown_operator_is_not_believed():
    text = """g (float[N] x) => (int64[1] y) <float[N] t> {
        t = acme.Filter(x)  p = Shape(x)  q = Shape(t)  y = Sub(p, q) }"""
    for assume, is_folded in (((), False), ("names", True)):
        model = model_of(text, imports=', "acme" : 1')
        gerewrite.optimize(model, assume=assume)
        assert ("Sub" not in ops(model)) == is_folded


def test_an_assumption_outlives_the_input_that_it_is_about():
    @graph_pass(preserves="structure")
    def fix_the_batch(graph):
        graph.inputs[0].shape = (2,)

    model = build("onnx", lambda x: op.Relu(op.Identity(x)), "float32[N]")
    gerewrite.optimize(model, [fix_the_batch], assume="N>=1")
    assert ops(model) == ["Relu"]


@rule(lambda x: op.Relu(op.Relu(x)))
def picky(x):
    require_finite(x)
    require_positive(x.shape)
    return op.Relu(x)


@rule(lambda x: op.Relu(op.Relu(x)))
def never(x):
    require(x.rank == 7)


@rule(lambda x: op.Relu(op.Relu(x)))
def asks_in_vain(x):
    decline("it may be long", assume=["frames<=8"])


def frames(x):
    return op.ReduceSum(op.Relu(op.Relu(op.Slice(x, [399], [2**62], [1], [320]))), axes=[1])


@pytest.mark.parametrize(
    ("compute", "name", "flags"),
    [
        (lambda x: op.Relu(op.Relu(x)), "frames", "--assume usual"),
        (frames, "frames", "--assume usual --assume 'frames>=400'"),
        (frames, "?", "--assume usual --assume 'x0[1]>=400'"),
    ],
)
def test_what_waits_can_be_pasted(compute, name, flags):
    def make():
        return build("onnx", compute, f"float32[batch,{name}]")

    sentence = f"1 rewrite (1 of picky) waits for {flags}"
    assert str(gerewrite.explain(make(), picky)).endswith(sentence)
    model = make()
    assert (list(map(str, gerewrite.apply(model, picky).waiting)), ops(model).count("Relu")) == ([sentence], 2)
    report = gerewrite.apply(model, picky, assume=shlex.split(flags)[1::2])
    assert (report.waiting, ops(model).count("Relu")) == ([], 1)


@pytest.mark.parametrize("item", [never, asks_in_vain])
def test_nothing_waits_where_no_assumption_helps(item):
    assert gerewrite.apply(build("onnx", frames, "float32[batch,frames]"), item).waiting == []


def test_a_wrong_rule_does_not_wait():
    wrong = rule(lambda x: op.Relu(x))(lambda x: op.Abs(x))
    with pytest.warns(gerewrite.GerewriteWarning, match="was undone"):
        assert gerewrite.apply(build("onnx", op.Relu, "float32[N]"), wrong, on_error="skip").waiting == []


def test_no_assumption_is_offered_that_a_sample_breaks():
    model = build("onnx", lambda x: op.Relu(op.Relu(x)), "float32[N]")
    assert gerewrite.apply(model, picky, samples=[{"x0": ones(0)}]).waiting == []


@pytest.mark.parametrize("name", ["N", '"N + 1"'])
def test_some_drawn_inputs_break_the_names(name):
    before, trusting = (model_of(DIFFERENCE.format(name)) for _ in range(2))
    gerewrite.optimize(trusting, assume="names")
    assert not gerewrite.diff(before, trusting, values=True).equal
    assert gerewrite.diff(before, trusting, values=True, assume=["names"]).equal

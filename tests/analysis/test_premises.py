"""What inference may take for granted, and what a report says has been relied on."""

import warnings

import numpy as np
import pytest

import gerewrite
from gerewrite import GerewriteWarning, PassError, UsageError, op, rule
from gerewrite.testing import check_pass
from helpers import build, model_of, ops, run

CONTRIB = ', "com.microsoft" : 1'


def guarded_mean(x):
    count = op.Cast(op.Max(op.Shape(x, end=1), 1), to=np.float32)
    return op.ReduceSum(x, axes=[0], keepdims=0) / count


def test_a_guard_against_an_empty_input_stays_unless_assumed_away():
    model = build("onnx", guarded_mean, "float32[past,2]")
    assert (gerewrite.optimize(model).assumptions, "Max" in ops(model)) == ([], True)
    assert run(model, x0=np.zeros((0, 2), "f"))[0].tolist() == [0, 0]
    assert (gerewrite.optimize(model, assume=["past>=1"]).assumptions, "Max" in ops(model)) == (
        ["past>=1, as assumed"],
        False,
    )
    assert not model.graph.inputs[0].shape[0].is_positive


def test_a_size_at_which_the_model_fails_needs_no_assumption():
    model = build("onnx", lambda x: guarded_mean(op.Reshape(x, [0, -1])), "float32[past,2,2]")
    assert (gerewrite.optimize(model).assumptions, "Max" in ops(model)) == ([], False)


@pytest.mark.parametrize(
    ("assume", "compute", "expected"),
    [
        (["total==past+seq"], lambda total, past, seq: total - past - seq, 0),
        (["past + seq == total", "past==0"], lambda total, past, seq: total - seq, 0),
        (["1<=seq<=4096"], lambda total, past, seq: op.Min(seq, 4096) - op.Max(seq, 1), 0),
        (["seq>0", "past+seq<10"], lambda total, past, seq: op.Cast(op.Less(past, 9), to=np.int64), 1),
        (["seq!=0"], lambda total, past, seq: op.Min(seq, 1), 1),
        (["seq<=total"], lambda total, past, seq: op.Min(past, 1), None),
    ],
)
def test_what_an_assumption_lets_fold(assume, compute, expected):
    model = build("onnx", lambda *xs: compute(*map(op.Shape, xs)), "float32[total]", "float32[past]", "float32[seq]")
    report = gerewrite.optimize(model, assume=assume)
    constant = model.graph.outputs[0].const
    assert (None if constant is None else constant.item()) == expected
    assert report.assumptions == ([] if expected is None else sorted(f"{each}, as assumed" for each in assume))
    assert [str(value.shape[0]) for value in model.graph.inputs] == ["total", "past", "seq"]


@pytest.mark.parametrize(
    ("assume", "message"),
    [
        (["sep>=1"], "name no size 'sep'; did you mean 'seq'"),
        (["seq"], "not a comparison"),
        (["seq=1"], "not a comparison"),
        (["seq>=1.5"], "not a comparison"),
        (["open('f','w')>=1"], "not a comparison"),
        (["seq!=3"], "only bounds and equations"),
        (["seq>=5", "seq<5"], "no sizes satisfy"),
        (["seq==-1"], "no sizes satisfy"),
        (["seq==3"], "runs at no such sizes"),
        (["seq>=2"], "sample 1 has seq=1, which --assume 'seq>=2' rules out"),
    ],
)
def test_a_bad_assumption(assume, message):
    model = build("onnx", lambda x: x + np.ones(4, "f"), "float32[seq]")
    with pytest.raises(UsageError, match=message):
        gerewrite.optimize(model, assume=assume, samples=[{"x0": [1]}] if "sample" in message else [])


def test_an_odd_name_can_be_assumed_of():
    model = model_of("""g (float["batch-size"] x) => (int64[1] y) <int64[1] one = {1}> {
        n = Shape(x)  y = Min(n, one) }""")
    gerewrite.optimize(model, assume="batch-size>=1")
    assert ops(model) == []


def test_a_stated_shape_counts_only_behind_an_unknown_operator():
    text = "g (float[N,2] x) => (int64[?] y) <float[3,2] t> {{ t = {}(x)  y = Shape(t) }}"
    known = model_of(text.format("Relu"))
    assert (gerewrite.optimize(known).assumptions, "Shape" in ops(known)) == ([], True)
    unknown = model_of(text.format("acme.Mystery"), imports=', "acme" : 1')
    assert gerewrite.optimize(unknown).assumptions == [
        "the results of Mystery, such as 't', have the shapes that the file states"
    ]
    assert "Shape" not in ops(unknown)


def test_a_stated_shape_that_a_run_refutes_is_withdrawn():
    text = """g (float[N,2] x) => (int64[?] s, float[?,?] y) <float[3,2] t> {
        t = com.microsoft.Trilu(x)  s = Shape(t)  y = Relu(t) }"""
    model = model_of(text, imports=CONTRIB)
    with pytest.warns(GerewriteWarning, match="whole model"):
        report = gerewrite.optimize(model)
    assert (report.assumptions, run(model, x=np.ones((5, 2), "f"))[0].tolist()) == ([], [5, 2])


def test_a_stale_shape_is_corrected_in_the_result():
    model = model_of("g (float[N,2] x) => (float[?,2] y) <float[1,2] t> { t = Relu(x) u = Identity(t) y = Tanh(u) }")
    gerewrite.optimize(model)
    (info,) = model.to_onnx().graph.value_info
    assert info.type.tensor_type.shape.dim[0].dim_param == "N"


def test_a_wrong_output_shape_is_no_fault_of_a_pass():
    model = model_of(
        """g (float[N,3] x) => (float[N,N] y) {
        s = Shape <start = 1> (x)  t = Concat <axis = 0> (s, s)  y = ConstantOfShape(t) }"""
    )
    with warnings.catch_warnings(action="error"):
        gerewrite.optimize(model)
    assert (ops(model), run(model, x=np.ones((2, 3), "f"))[0].shape) == ([], (3, 3))


LOOP = """g (float[N,2] x, int64 n) => (float[?,?] y) <bool go = {{1}}> {{
    y = Loop(n, go, x) <body = b (int64 i, bool c, float[1,2] state) => (bool more, float[1,2] next) {{
        more = Identity(c)  next = {} }}> }}"""


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        ("Relu(state)", "float32[N,2]"),
        ("Concat <axis = 0> (state, x)", "float32[?,2]"),
        ("Transpose(state)", "float32[?,?]"),
        ("ReduceSum <keepdims = 0> (state)", "float32[...]"),
    ],
)
def test_a_loops_state_has_the_shape_of_every_iteration(step, shape):
    (body,) = model_of(LOOP.format(step)).graph.get_all_subgraphs()
    assert repr(body.inputs[2]) == f"<Value 'state': {shape}>"


def test_a_loops_state_follows_edits():
    model = model_of(LOOP.format("Relu(state)"))
    (body,) = model.graph.get_all_subgraphs()
    assert body.inputs[2].shape == ("N", 2)
    model.graph.inputs[0].shape = (5, 2)
    assert body.inputs[2].shape == (5, 2)
    body.insert(op.Transpose, before=body.find(op.Relu)[0].in_ports[0])
    assert str(model.graph.outputs[0].shape[0]).startswith("?")
    assert body.inputs[2].shape[0].is_unknown


def test_a_scans_inputs_are_steps_of_its_operands():
    (body,) = model_of("""g (float[N] s, float[N,T] x) => (float[?] y) {
        y = Scan(s, x) <num_scan_inputs = 1, scan_input_axes = [-1], body = b (float[1] a, float[1] e) => (float[1] r) {
            r = Add(a, e) }> }""").graph.get_all_subgraphs()
    assert [value.shape for value in body.inputs] == [("N",), ("N",)]


def heads(x):
    return op.Reshape(x, [0, 0, 4])


@rule(heads)
def infer_the_width(x):
    gerewrite.require(x.rank == 4 and x.shape[2:] == (2, 2))
    return op.Reshape(x, [0, 0, -1])


def two_batches():
    return build("onnx", lambda x, y: (heads(x), heads(y)), "float32[B,3,2,2]", "float32[C,3,2,2]")


def test_a_rule_that_only_fails_at_size_zero_is_undone():
    with pytest.raises(PassError, match=r"fails where the original runs.*say --assume 'C>=1'"):
        gerewrite.apply(two_batches(), infer_the_width, assume=["B>=1"])
    with warnings.catch_warnings(action="error"):
        report = gerewrite.apply(two_batches(), infer_the_width, assume=["B>=1", "C>=1"])
    assert report.assumptions == ["B>=1, as assumed", "C>=1, as assumed"]
    assert gerewrite.apply(two_batches(), infer_the_width, assume="nonempty").passes[0].verified == 2


def test_such_a_rule_waits_for_an_assumption():
    with pytest.warns(GerewriteWarning, match="was undone"):
        report = gerewrite.apply(two_batches(), infer_the_width, on_error="skip")
    assert list(map(str, report.waiting)) == ["2 rewrites (2 of infer_the_width) wait for --assume usual"]


def test_diff_calls_a_failure_at_size_zero_different():
    rewritten = two_batches()
    gerewrite.apply(rewritten, infer_the_width, assume="nonempty")
    assert not gerewrite.diff(two_batches(), rewritten, values=True).equal
    assert gerewrite.diff(two_batches(), rewritten, values=True, assume=["usual"]).equal


def test_check_pass_refuses_such_a_rule():
    item = rule(heads)(lambda x: infer_the_width(x) if 0 not in x.shape else None)
    keywords = {"examples": [lambda b: heads(b.input("x", "float32[B,3,2,2]"))], "dialects": "onnx", "seed": 0}
    with pytest.raises(AssertionError, match="fails where the original runs"):
        check_pass(item, firings=5, **keywords)
    check_pass(item, firings=5, assume="nonempty", **keywords)


def test_a_rule_that_gives_other_results_at_size_zero_is_refused():
    drop_guard = rule(lambda n: op.Max(n, 1))(lambda n: n)
    with pytest.raises(PassError, match="was 1, and is now 0"):
        gerewrite.apply(build("onnx", guarded_mean, "float32[past,2]"), drop_guard)
    assert (
        gerewrite.apply(build("onnx", guarded_mean, "float32[past,2]"), drop_guard, assume="past>0").passes[0].verified
    )


def test_the_closing_lines_say_what_was_relied_on(cli):
    build("onnx", guarded_mean, "float32[past,2]").save("m.onnx")
    out = cli("optimize", "m.onnx", "-o", "o.onnx", "--assume", "past>=1").out
    assert "\nrelies on: past>=1, as assumed\n" in out
    assert cli("diff", "m.onnx", "o.onnx", "--values").status == 1
    assert cli("diff", "m.onnx", "o.onnx", "--values", "--assume", "past>=1").status == 0

"""No doubt is waved through, no check hangs or kills the command, and no pass is blamed for the model's own fault."""

import os
import signal
import subprocess
import sys
import threading
import warnings

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import GerewriteWarning, PassError, graph_pass, op, rule
from gerewrite.verify import trial
from gerewrite.verify.process import WORKER
from gerewrite.verify.runtime import runtimes
from helpers import build, model_of, ops, parse, run

MICROSOFT = op.onnx.domain("com.microsoft")


def guarded(scores, mask, values):
    weights = op.Softmax(scores + mask)
    return op.Where(op.onnx.IsNaN(weights), 0.0, weights) @ values


@pytest.mark.parametrize("width", [2, 64])
def test_a_nan_elsewhere_excuses_no_other(width):
    unguarded = rule(guarded)(lambda scores, mask, values: op.Softmax(scores + mask) @ values)
    model = build("onnx", guarded, f"float32[B,S,{width}]", f"float32[B,S,{width}]", f"float32[B,{width},4]")
    with pytest.raises(PassError, match="and is now nan"):
        gerewrite.apply(model, unguarded)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda x: MICROSOFT.BiasGelu(x, np.zeros(3, "f")), "it fails where the original runs"),
        (lambda x: MICROSOFT.Gelu(x, bogus=1), "it does not load where the original does"),
    ],
)
def test_a_replacement_that_fails_is_wrong_in_any_domain(replacement, message):
    with pytest.raises(PassError, match=message):
        gerewrite.apply(build("onnx", op.Gelu, "float32[N,8]"), rule(lambda x: op.Gelu(x))(replacement))


def to_mystery(graph):
    graph.replace_uses(graph.outputs[0], op.onnx.domain("acme").Mystery(graph.inputs[0]))
    graph.prune()


@pytest.mark.parametrize(
    "item", [rule(lambda x: op.Gelu(x))(lambda x: op.onnx.domain("acme").Mystery(x)), graph_pass(to_mystery)]
)
def test_a_rewrite_that_cannot_be_checked_is_undone(item):
    model = build("onnx", op.Gelu, "float32[N,8]")
    with pytest.raises(PassError, match=r"could not be verified.*Mystery is not known.*--no-require-verified"):
        gerewrite.apply(model, item)
    with pytest.warns(GerewriteWarning, match="could not be verified"):
        report = gerewrite.optimize(model, [item])
    assert (sum(entry.undone for entry in report.passes), ops(model)) == (1, ["Gelu"])
    for keywords in ({"require_verified": False}, {"verify": False}):
        assert gerewrite.apply(build("onnx", op.Gelu, "float32[N,8]"), item, **keywords).passes[0].unverified == 1
    assert gerewrite.apply(model, item, preserves={item.name: "signature"}).passes[0].applied == 1


def test_verification_cannot_be_both_required_and_off(cli):
    build("onnx", op.Gelu, "float32[N,8]").save("m.onnx")
    assert cli("optimize", "m.onnx", "-o", "o.onnx", "--no-verify").status == 0
    assert (
        "needs the numeric checks" in cli("optimize", "m.onnx", "-o", "o.onnx", "--no-verify", "--require-verified").err
    )


def test_a_sample_that_cannot_be_run_is_an_error():
    for compute, cause in ((op.onnx.domain("acme").Mystery, "Mystery"), (lambda x: op.Reshape(x, [-1, 2]), "reshaped")):
        with pytest.raises(gerewrite.EvaluationError, match=f"sample 1 cannot be run.*{cause}"):
            gerewrite.optimize(build("onnx", compute, "float32[N]"), samples=[{"x0": [1, 2, 3]}])


@pytest.mark.slow
@pytest.mark.parametrize("has_runtime", [True, False])
@pytest.mark.parametrize(
    ("constants", "body", "is_certain"),
    [
        ("float[3] w = {2.7, -1.6, 0.9}", "c = Exp(w)", True),
        ("int64[3] w = {7, -7, 1}, int64 d = {2}", "q = Div(w, d)  c = Cast <to = 1> (q)", True),
        ("float[3] w = {2.7, -1.6, 0.9}, float s = {1}", "q = Cast <to = 22> (w)  c = DequantizeLinear(q, s)", False),
        ("float[3] w = {3e9, -1, 0.5}", "q = Cast <to = 12> (w)  c = Cast <to = 1> (q)", False),
        ("float[3] w = {nan, 1, 2}", "c = ReduceMax(w)", False),
        ("float[3] w = {nan, 1, -2}", "c = Sign(w)", False),
        ("int32[3] w = {2, 3, -2}, int32[3] e = {31, 20, 3}", "q = Pow(w, e)  c = Cast <to = 1> (q)", False),
    ],
)
def test_a_constant_is_folded_only_to_the_runtimes_result(constants, body, is_certain, has_runtime, monkeypatch):
    message = parse(f"g (float[3] x) => (float[3] y) <{constants}> {{ {body}  y = Add(x, c) }}", 21, 10)
    if not has_runtime:
        monkeypatch.setattr(runtimes, "onnxruntime", lambda: None)
    model = gerewrite.load(message)
    gerewrite.optimize(model, verify=False)
    np.testing.assert_allclose(run(model, x=np.zeros(3, "f"))[0], run(message, x=np.zeros(3, "f"))[0], rtol=1e-6)
    if is_certain:
        assert ops(model) == ["Add"]


HALVING = """g (float x) => (float y) <bool c = {1}, float one = {1}, float half = {0.5}> {
    y = If(c) <then_branch = t () => (float p) {
        go = Greater(x, one)
        p = Loop("", go, x) <body = b (int64 i, bool cond, float v) => (bool more, float w) {
            w = Mul(v, half)  more = Greater(w, one) }>
    }, else_branch = e () => (float q) { q = Identity(x) }> }"""


@pytest.mark.slow
def test_a_loop_that_never_ends_is_unverified(monkeypatch):
    monkeypatch.setattr(trial, "_SECONDS_WITH_LOOP", 1)
    model = model_of(HALVING)
    (entry,) = gerewrite.apply(model, "inline_constant_branches", require_verified=False).passes[:1]
    assert (entry.unverified, "does not end within" in next(iter(entry.reasons))) == (1, True)
    assert run(model, x=np.array(9, "f"))[0] == 0.5625


@pytest.mark.skipif(sys.platform == "win32", reason="it sends a POSIX signal")
def test_ctrl_c_ends_a_run_that_does_not(request):
    # A runner that was started in the background ignores SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    timer = threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):  # noqa: PT012
        timer.start()
        gerewrite.evaluate(model_of(HALVING), {"x": np.inf})
    assert gerewrite.evaluate(model_of(HALVING), {"x": 4}) == [1]


def test_a_crash_of_the_runtime_is_survived():
    model = build("onnx", lambda x: op.Neg(-op.Tanh(x)), "float32[2]")
    WORKER.start().kill()
    gerewrite.optimize(model)
    assert ops(model) == ["Tanh"]
    assert gerewrite.optimize(build("onnx", lambda x: op.Neg(-x), "float32[2]")).model_check.verdict == "equal"


@pytest.mark.slow
@pytest.mark.parametrize("operator", ["Div", "Mod"])
@pytest.mark.parametrize("condition", ["c", "never"])
def test_a_trap_in_a_dead_branch_does_not_kill_the_command(tmp_path, operator, condition):
    message = parse(f"""g (int64[1] x, bool c) => (int64[1] y)
        <int64[1] z = {{-1}}, int64[1] k = {{-9223372036854775808}}, bool never = {{0}}> {{
        y = If({condition}) <then_branch = a () => (int64[1] o) {{ m = {operator}(k, z)  n = Neg(m)  o = Neg(n) }},
                   else_branch = b () => (int64[1] p) {{ q = Identity(x)  p = Neg(q) }}> }}""")
    onnx.save(message, tmp_path / "m.onnx")
    command = [sys.executable, "-m", "gerewrite", "optimize", tmp_path / "m.onnx", "-o", tmp_path / "o.onnx"]
    subprocess.run(command, check=True, capture_output=True)
    assert run(tmp_path / "o.onnx", x=np.array([4]), c=np.array(False))[0] == -4


def test_a_fault_that_folding_brings_to_light_is_the_models(cli):
    text = (
        """g (float[6] x) => (float[?] y) <float[1] four = {4}> { s = Cast <to = 7> (four)  [bad] y = Reshape(x, s) }"""
    )
    onnx.save(parse(text), "m.onnx")
    outcome = cli("optimize", "m.onnx", "-o", "o.onnx", "--pass", "fold_constants")
    assert "a fault that the model had already: Reshape 'bad': cannot reshape [6] to [4]" in outcome.err
    assert ("broke" in outcome.err, "matched nothing" in outcome.out) == (False, False)
    outcome = cli(
        "apply", "m.onnx", "-o", "o.onnx", "--pass", "fold_constants", "--on-error", "skip", "--require-match"
    )
    assert (outcome.status, "every rewrite of fold_constants was undone" in outcome.err) == (1, True)


def test_a_rule_declines_a_site_that_is_faulty_already():
    model = model_of("""g (float[2] x, float[3] z) => (float[?] y) <bool c = {1}> {
        y = If(c) <then_branch = a () => (float[?] o) { o = Add(x, z) },
                   else_branch = b () => (float[?] p) { p = Neg(x) }> }""")
    with warnings.catch_warnings(action="error"):
        gerewrite.optimize(model)
    (miss,) = gerewrite.explain(model, "inline_constant_branches").misses
    assert miss.detail.startswith("the model has a fault here already: the Add")

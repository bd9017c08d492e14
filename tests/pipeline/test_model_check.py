"""The whole model is compared before and after, and a difference is traced to its rewrite."""

import contextlib
import subprocess
import sys

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import GerewriteWarning, PassError, ReadError, UsageError, graph_pass, op, rule
from gerewrite.ir.desc import Facts
from gerewrite.ops import OPERATORS
from gerewrite.verify.runtime import runtimes
from helpers import ROOT, build, model_of, ops, parse, run, snapshot
from rare_plugin import is_rare

RARE = {"x0": np.float32([[1, 12345, -2]])}


def rare_case(x):
    return op.Where(is_rare(x), 0.0, x)


@rule(rare_case)
def forget_the_rare_case(x):
    return op.Identity(x)


@rule(lambda x: op.Neg(op.Neg(x)))
def cancel_negations(x):
    return x


def mixed(x):
    """The wrong rule has two sites, of which the sample shows one, between right rewrites."""
    return op.Neg(-op.Tanh(rare_case(op.Neg(-x)))) + rare_case(op.Sigmoid(x))


@pytest.mark.parametrize("dialect", ["onnx", "ge"])
def test_only_the_rewrite_to_blame_is_undone(dialect):
    model = build(dialect, mixed, "float32[N,3]")
    (expected,) = gerewrite.evaluate(model, RARE)
    with pytest.warns(GerewriteWarning, match=r"'forget_the_rare_case'.*whole model at \w+ '\w+'.*on sample 1, output"):
        report = gerewrite.apply(model, [cancel_negations, forget_the_rare_case], samples=[RARE], on_error="skip")
    assert [(entry.applied, entry.undone) for entry in report.passes] == [(2, 0), (1, 1)]
    assert (report.model_check["verdict"], report.model_check.samples) == ("equal", 1)
    assert np.array_equal(gerewrite.evaluate(model, RARE)[0], expected)
    assert gerewrite.check(model) == []


def test_stopping_keeps_the_passes_before():
    model = build("onnx", mixed, "float32[N,3]")
    earlier = graph_pass(lambda graph: gerewrite.apply(gerewrite.Model(graph), cancel_negations) and None)
    with pytest.raises(PassError, match=r"element \[0,1\] was .*, and is now") as failure:
        gerewrite.apply(model, [earlier, forget_the_rare_case], samples=[RARE])
    assert failure.value.pass_name == "forget_the_rare_case"
    assert (ops(model).count("Neg"), ops(model).count("Where")) == (0, 2)


def test_a_graph_pass_is_undone_as_a_whole():
    @graph_pass
    def forget(graph):
        graph.replace_uses(graph.find(op.Where)[0].outputs[0], graph.inputs[0])
        graph.prune()

    model = build("onnx", lambda x: op.Tanh(rare_case(x)), "float32[N,3]")
    gerewrite.apply(model, "remove_abs")
    before = snapshot(model.graph)
    with pytest.warns(GerewriteWarning, match="'forget'.*whole model"):
        (entry,) = gerewrite.apply(model, forget, samples=[RARE], on_error="skip").passes
    assert (entry.applied, entry.undone, snapshot(model.graph)) == (0, 1, before)


@pytest.mark.slow
def test_a_rule_that_is_wrong_everywhere_is_dropped():
    model = build("onnx", lambda x: [rare_case(x) * (k + 2.0) for k in range(30)], "float32[N,3]")
    with pytest.warns(GerewriteWarning):
        report = gerewrite.apply(model, forget_the_rare_case, samples=RARE, on_error="skip")
    assert (report.passes[0].applied, report.model_check.verdict, ops(model).count("Where")) == (0, "equal", 30)


@pytest.fixture
def wrong_inference(monkeypatch):
    """Tile is taken to keep its input's shape."""
    monkeypatch.setattr(OPERATORS["Tile"], "infer", lambda x, repeats: Facts(x.dtype, x.shape))


TILED = """g (float[3] x) => (float[?] y, int64[1] s, int64 n) <int64[1] two = {2}> {
    t = Tile(x, two)  y = Relu(t)  s = Shape(y)  n = Size(y) }"""


def test_random_inputs_refute_a_wrong_inference(wrong_inference):
    model = model_of(TILED)
    with pytest.warns(GerewriteWarning, match="'fold_shapes'.*whole model at the Shape that makes 's'.*random inputs"):
        report = gerewrite.optimize(model)
    assert (sum(entry.undone for entry in report.passes), report.model_check.verdict) == (1, "equal")
    y, s, n = run(model, x=np.ones(3, "f"))
    assert (len(y), s, n) == (6, 6, 6)


def test_a_fact_that_one_region_refutes_misleads_no_later_pass(wrong_inference):
    model = model_of(TILED)
    with pytest.warns(GerewriteWarning, match="'remove_no_ops'.* changed the values of 't'"):
        gerewrite.apply(model, "remove_no_ops", on_error="skip")
    assert model.graph.value("y").shape is None
    assert gerewrite.apply(model, "fold_shapes").passes[0].applied == 0


@pytest.mark.parametrize(
    ("function", "keywords", "verdict", "detail"),
    [
        (op.Tanh, {}, "equal", "random inputs"),
        (op.Tanh, {"verify": False}, "not run", "checks are off"),
        (op.Tanh, {"verify": False, "samples": [RARE]}, "equal", "on 1 sample"),
        (op.Tanh, {"output_types": "float16", "outputs": ["Tanh"]}, "equal", "random inputs"),
        (
            op.Tanh,
            {"passes": ["float32_to_float16"], "samples": [{"x0": [[1, 2, 3]]}]},
            "not run",
            "float16 does not claim",
        ),
        (op.onnx.RandomNormalLike, {}, "equal", "random inputs"),
        (op.onnx.domain("acme").Mystery, {}, "equal", "66% of the operators were compared, without Mystery"),
        (lambda x: op.Expand(x, [1 << 14, 1 << 14, 1, 1]), {}, "unverified", "elements"),
    ],
)
def test_the_report_says_whether_it_ran(function, keywords, verdict, detail):
    report = gerewrite.optimize(build("onnx", lambda x: function(op.Neg(-x)), "float32[N,3]"), **keywords)
    assert (report.model_check.verdict, detail in report.model_check.detail) == (verdict, True), report.model_check
    assert report.to_dict()["model_check"]["verdict"] == verdict


def test_on_a_sample_no_nan_stands_for_an_infinity():
    def masked(x):
        return op.Where(is_rare(x), -np.inf, x)

    to_nan = rule(masked)(lambda x: op.Where(is_rare(x), np.nan, x))
    with pytest.raises(PassError, match="was -inf, and is now nan"):
        gerewrite.apply(build("onnx", masked, "float32[N,3]"), to_nan, samples=[RARE])


def test_results_that_noise_swamps_are_not_called_equal():
    def chaotic(x):
        return op.Sin((x * np.float32([1.1, 1.2, 1.3])) / 3.0 * 1e9)

    model = build("onnx", chaotic, "float32[N,3]")
    reciprocal = rule(lambda x: x / 3.0)(lambda x: x * (1 / 3))
    with pytest.warns(GerewriteWarning, match="far apart"):
        report = gerewrite.apply(model, reciprocal, samples=[{"x0": np.random.default_rng(0).normal(size=(50, 3))}])
    assert (report.passes[0].verified, report.model_check.verdict) == (1, "unverified")


def test_the_runtime_is_named(monkeypatch):
    import onnxruntime

    assert gerewrite.optimize(build("onnx", op.Tanh, "float32[2]")).runtime == f"onnxruntime {onnxruntime.__version__}"
    monkeypatch.setattr(runtimes, "onnxruntime", lambda: None)
    report = gerewrite.optimize(build("onnx", lambda x: op.Neg(-op.Tanh(x)), "float32[2]"))
    assert (report.runtime, report.model_check.verdict) == (f"onnx.reference {onnx.__version__}", "equal")


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"x": RARE["x0"]}, "sample 1: the model has no input 'x'; did you mean 'x0'"),
        ({}, "no array for the input 'x0'"),
        ({"x0": np.ones((1, 4))}, r"has the shape \[1,4\], and the model takes \[N,3\]"),
        ({"x0": [["a", "b", "c"]]}, "the model takes float32"),
    ],
)
def test_a_sample_must_fit(sample, message):
    with pytest.raises(UsageError, match=message):
        gerewrite.optimize(build("onnx", op.Tanh, "float32[N,3]"), samples=[sample])


@pytest.mark.parametrize("content", [None, b"", b"text", b"PK\x03\x04cut", "objects"])
def test_a_bad_sample_file_is_named(tmp_path, content):
    path = tmp_path / "样本 1.npz"
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif content is not None:
        with path.open("wb") as file:
            np.savez(file, x0=np.array([{}]))
    with pytest.raises(ReadError, match=r"样本 1\.npz: "):
        gerewrite.optimize(build("onnx", op.Tanh, "float32[N,3]"), samples=[path])


def test_on_the_command_line(cli, tmp_path):
    build("onnx", lambda x: op.Tanh(rare_case(x)), "float32[N,3]").save("m.onnx")
    np.savez("rare.npz", **RARE)
    command = ("m.onnx", "--plugin", ROOT / "tests/rare_plugin.py", "--pass", "forget")
    assert cli("apply", *command, "-o", "wrong.onnx").status == 0
    assert cli("diff", "m.onnx", "wrong.onnx", "--values").status == 0
    outcome = cli("diff", "m.onnx", "wrong.onnx", "--values", "--sample", "rare.npz")
    assert (outcome.status, outcome.out.startswith("different: on rare.npz, output")) == (1, True)
    outcome = cli("apply", *command, "--sample", "rare.npz", "-o", "out.onnx", "--json")
    assert (outcome.status, "'forget'" in outcome.err, (tmp_path / "out.onnx").exists()) == (1, True, False)
    assert outcome.json["model_check"]["verdict"] == "different"
    outcome = cli("optimize", *command, "--sample", "rare.npz", "-o", "out.onnx", "--dump-graph-path", "dumps")
    assert "whole model: equal (on 1 sample)" in outcome.out
    assert "matched nothing" not in outcome.out
    assert f"wrote {len(list(tmp_path.glob('dumps/*/*')))} dumps" in outcome.out
    assert cli("diff", "m.onnx", "out.onnx", "--values", "--sample", "rare.npz").status == 0


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read in Linux's units")
def test_weights_stay_in_their_file(tmp_path):
    """1 GB of weights, sparse on disk, of which a run reads one row."""
    rows = 1 << 18
    message = parse("""g (int64[N] i) => (float[N,?] y) {
        t = Gather(w, i)  u = Identity(t)  y = Tanh(u) }""")
    weight = message.graph.initializer.add(name="w", data_type=1, dims=[rows, 1024], data_location=1)
    weight.external_data.add(key="location", value="w.bin")
    with (tmp_path / "w.bin").open("wb") as file:
        file.truncate(rows * 4096)
    (tmp_path / "m.onnx").write_bytes(message.SerializeToString())
    program = """if True:
        import resource, sys, gerewrite
        from gerewrite.verify.process import WORKER
        check = gerewrite.optimize(gerewrite.load(sys.argv[1]), samples=[{"i": [7]}]).model_check
        WORKER.stop()
        peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
        print(check.verdict, (peak + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) >> 10)"""
    verdict, megabytes = subprocess.check_output([sys.executable, "-c", program, tmp_path / "m.onnx"]).split()
    assert (verdict, int(megabytes) < 500) == (b"equal", True)


def test_raising_the_opset_is_checked_on_the_whole_model():
    """onnxruntime has two kernels for this pooling, which differ on a window that is larger than the input."""
    text = """g (float[1,1,2] x) => (float[?,?,?] y) {
        y = AveragePool <kernel_shape = [3], strides = [2], count_include_pad = 1> (x) }"""
    model, x = model_of(text), np.ones((1, 1, 2), "f")
    with contextlib.suppress(gerewrite.InvariantError):
        gerewrite.apply(model, [], opset=19)
    assert run(model, x=x)[0].tolist() == run(parse(text), x=x)[0].tolist()


RESIZED = """g (float[1,6] x) => (float[?,?,?] y) <float[2] scales = {1, 1.6666666}, int64[2] lead = {2, 1}> {
    wide = Resize(x, , scales)  last = Shape<start=1>(wide)  target = Concat<axis=0>(lead, last)
    y = Expand(wide, target) }"""


def test_a_size_on_which_the_runtime_disagrees_with_itself_is_not_folded():
    model = model_of(RESIZED)
    gerewrite.optimize(model, verify=False)
    assert run(model, x=np.ones((1, 6), "f"))[0].shape == (2, 1, 10)


def test_a_model_that_does_not_load_for_its_shapes_is_not_equal():
    folded = RESIZED.replace("Concat<axis=0>(lead, last)", "Constant<value=int64[3] {2, 1, 10}>()")
    found = gerewrite.diff(model_of(RESIZED), model_of(folded), values=True)
    assert (found.equal, "does not load" in str(found)) == (False, True)

"""`check_model` on models that are large, random or partly unknown, and for each command that changes a model."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import EvaluationError, InvariantError, PassError, op
from gerewrite.transforms import extraction, translation
from gerewrite.verify import CheckSettings, check_model
from gerewrite.verify.runtime import slices
from helpers import build, model_of, parse, run
from rare_plugin import forget, is_rare

ACME = ', "acme" : 1, "com.microsoft" : 1'
RARE = {"x0": np.float32([[1, 12345, -2]])}


def compared(before, after, signature="(float[N,4] x) => (float[N,4] y)"):
    a, b = (model_of(f"g {signature} {{ {body} }}", imports=ACME).graph for body in (before, after))
    return check_model(a, b, CheckSettings())


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(slices, "MAX_NODES", 2)


IN_A_BRANCH = """a = Tanh(x)  b = Neg(a)  c = Abs(b)  total = ReduceSum<keepdims = 0>(a)  flag = IsNaN(total)
    y = If(flag) <then_branch = t () => (float[N,4] r) { r = Identity(c) },
                  else_branch = e () => (float[N,4] r) { r = %s(a, c) }>"""
IN_A_SEQUENCE = """a = Tanh(x)  s = SequenceConstruct(a, x)  b = Neg(a)  c = Abs(b)  first = Constant<value_int = 0>()
    d = SequenceAt(s, first)  y = %s(d, c)"""


@pytest.mark.parametrize("body", [IN_A_BRANCH, IN_A_SEQUENCE])
def test_values_reach_later_slices(small_slices, body):
    assert compared(body % "Add", body % "Sum").is_equal
    assert "output 'y'" in compared(body % "Add", body % "Sub").different


def test_a_slice_ends_at_its_share_of_the_weights(monkeypatch):
    monkeypatch.setattr(slices, "MAX_BYTES", 128)
    model = parse("""g (float[?,4] x, float[4,4] a, float[4,4] b, float[4,4] c) => (float[?,4] y) {
        p = MatMul(x, a)  q = MatMul(p, b)  r = MatMul(q, a)  y = MatMul(r, c) }""")
    assert list(slices.Slicer(model).ends()) == [3, 4]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read in Linux's units")
def test_memory_follows_the_largest_slice(tmp_path):
    """1 GB of weights, sparse on disk, all of which each run reads."""
    layers, width = 16, 4096
    body = " ".join(f"t{k + 1} = MatMul(t{k}, w{k})" for k in range(layers))
    message = parse(f"g (float[1,{width}] t0) => (float[1,{width}] y) {{ {body} u = Identity(t{layers}) y = Cos(u) }}")
    for k in range(layers):
        weight = message.graph.initializer.add(name=f"w{k}", data_type=1, dims=[width, width], data_location=1)
        for key, value in {"location": "w.bin", "offset": 4 * k * width**2, "length": 4 * width**2}.items():
            weight.external_data.add(key=key, value=str(value))
    with (tmp_path / "w.bin").open("wb") as file:
        file.truncate(4 * layers * width**2)
    (tmp_path / "m.onnx").write_bytes(message.SerializeToString())
    program = """if True:
        import resource, sys, gerewrite
        from gerewrite.verify.process import WORKER
        check = gerewrite.apply(gerewrite.load(sys.argv[1]), "remove_no_ops").model_check
        WORKER.stop()
        peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
        print(check.verdict, check.drawn, (peak + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) >> 10)"""
    verdict, drawn, megabytes = subprocess.check_output([sys.executable, "-c", program, tmp_path / "m.onnx"]).split()
    assert (verdict, int(drawn) > 0, int(megabytes) < 600) == (b"equal", True, True)


@pytest.mark.parametrize(
    "noise",
    [
        "RandomNormalLike<scale = 2.0>(x)",
        "RandomUniformLike(x)",
        "RandomNormal<shape = [1, 4]>()",
        "RandomUniform<shape = [4], high = 9.0>()",
        "Bernoulli(p)",
    ],
)
def test_both_sides_get_the_same_random_numbers(noise):
    start = f"p = Sigmoid(x)  m = {noise}  n = {noise}"
    assert compared(f"{start}  d = Sub(m, n)  y = Add(x, d)", f"{start}  d = Sub(n, m)  y = Sub(x, d)").is_equal
    assert compared(f"{start}  d = Sub(m, n)  y = Add(x, d)", f"{start}  d = Sub(n, m)  y = Add(x, d)").different


def test_noise_may_have_a_size_that_only_the_run_tells():
    start = "i = NonZero(x)  f = Cast<to = 1>(i)  n = RandomNormalLike<scale = %s>(f)  y = Add(f, n)"
    signature = "(float[N,4] x) => (float[2,?] y)"
    assert compared(start % 1.0, start % 1.0, signature).is_equal
    assert compared(start % 1.0, start % 2.0, signature).different


# The second is one that onnxruntime knows, and has no kernel for on the CPU.
@pytest.mark.parametrize("unknown", ["acme.Mystery<mode = 1>(a)", "com.microsoft.BiasSplitGelu(a, a)"])
def test_it_cuts_round_what_cannot_be_run(unknown):
    body = "a = %s(x)  m = " + unknown + "  b = Neg(m)  y = %s(b)"
    verdict = compared(body % ("Tanh", "Abs"), body % ("Tanh", "Abs"))
    assert (verdict.is_equal, verdict.share) == (True, 0.75)
    assert "input 0 of" in compared(body % ("Tanh", "Abs"), body % ("Sin", "Abs")).different
    assert "output 'y'" in compared(body % ("Tanh", "Abs"), body % ("Tanh", "Relu")).different


@pytest.mark.parametrize("other", ["acme.Mystery<mode = 2>(a)", "acme.Riddle<mode = 1>(a)", "Identity(a)"])
def test_an_unknown_node_that_has_changed_is_not_equal(other):
    body = "a = Tanh(x)  m = %s  y = Neg(m)"
    assert "not known" in compared(body % "acme.Mystery<mode = 1>(a)", body % other).unverified


def test_what_comes_before_an_unknown_type_is_still_compared():
    """The guess that the result is like the operand fails here, since rows of 4 do not make 7 elements."""
    body = "a = %s(x)  m = acme.Mystery(a)  to = Constant<value_ints = [1, 7]>()  y = Reshape(m, to)"
    signature = "(float[N,4] x) => (float[1,7] y)"
    verdict = compared(body % "Tanh", body % "Tanh", signature)
    assert not verdict.is_equal
    assert "33% of the operators were compared" in gerewrite.ModelCheck.of(verdict).detail
    assert compared(body % "Tanh", body % "Sin", signature).different


@pytest.mark.parametrize("dialect", ["onnx", "ge"])
def test_a_sample_finds_a_fault_beside_an_unknown_operator(dialect):
    unknown = op.onnx.domain("acme").Mystery if dialect == "onnx" else op.ge.Mystery
    model = build(dialect, lambda x: op.Tanh(unknown(op.Where(is_rare(x), 0.0, x))), "float32[N,3]")
    with pytest.raises(PassError, match=r"on sample 1, input 0 of .*Mystery"):
        gerewrite.apply(model, forget, samples=[RARE])


def test_a_result_that_is_no_tensor_is_compared_by_what_makes_it():
    body = "a = %s(x)  y = SequenceConstruct(a, x)"
    signature = "(float[N,4] x) => (seq(float[N,4]) y)"
    assert compared(body % "Tanh", body % "Tanh", signature).is_equal
    assert compared(body % "Tanh", body % "Sin", signature).different


def test_random_inputs_use_the_constants_of_the_graph():
    signature = "(int64[N,4] ids, float[N,4] x) => (float[N,4] y) <int64 k = {31337}, float zero = {0}>"
    body = "e = %s  y = Where(e, zero, x)"
    assert compared(body % "Equal(ids, k)", body % "Less(ids, ids)", signature).different


def test_an_input_of_unknown_rank_is_tried_at_each():
    signature = "(float[] x) => (float[] y)"
    assert compared("y = Softmax<axis = -1>(x)", "y = Softmax(x)", signature).is_equal
    assert compared("y = Softmax<axis = -1>(x)", "y = Softmax<axis = 1>(x)", signature).different


def test_no_other_runtime_is_asked_where_onnxruntime_fails():
    """ONNX's reference evaluator would broadcast the initial state."""
    model = model_of("""g (float[3,2,1] x) => (float[1,2,1] h) <float[1,4,1] w = {1, 2, 3, 4}, float[1,1,1] h0 = {0}>
        { all, h = LSTM<hidden_size = 1>(x, w, w, , , h0, h0) }""")
    with pytest.raises(EvaluationError, match="initial_h"):
        gerewrite.evaluate(model, {"x": np.ones((3, 2, 1), "f")})


MIXES = """g (float[1,4] x, int64[1,4] ids) => (float[1,4] y) <int64 k = {103}> {
    %s  e = Equal(key, k)  m = ReduceMean<axes = [0]>(x)  y = Where(e, m, x) }"""


@pytest.mark.parametrize("batch", [3, 40, "N"])
def test_a_batch_may_not_mix_its_elements_at_a_rare_value(batch):
    with pytest.raises(InvariantError, match="single runs"):
        gerewrite.convert(model_of(MIXES % "key = Identity(ids)"), batch=batch)


def test_a_batch_is_checked_on_a_sample():
    """No random input can be aimed through the square."""
    hidden = (MIXES % "square = Mul(ids, ids)  key = Add(square, ids)").replace("103", "1001000")
    sample = {"x": np.arange(80, dtype="f").reshape(20, 4), "ids": np.full((20, 4), 1000)}
    gerewrite.convert(model_of(hidden), batch=20)
    with pytest.raises(InvariantError, match="on sample 1"):
        gerewrite.convert(model_of(hidden), batch=20, samples=[sample])


@pytest.mark.parametrize("batch", [1, 2, 8])
def test_a_batch_is_held_to_the_original(batch):
    text = """g (float[4,6] x) => (float[8,3] y) <int64[2] to = {8, 3}> {
        r = Reshape(x, to)  n = RandomNormalLike(r)  z = Sub(n, n)  y = Add(r, z) }"""
    model = model_of(text)
    assert gerewrite.apply(model, [], batch=batch).model_check.verdict == "equal"
    x = np.arange(6 * batch, dtype="f")
    assert run(model, x=x.reshape(batch, 6))[0].tolist() == x.reshape(-1, 3).tolist()


HALF = "g (float[N,4] x) => (float[N,4] y) { y = Tanh(x) }"


def test_a_join_that_cannot_be_checked_is_refused():
    never_runs = """g (float[N,4] y) => (float[N] z) <int64 far = {99}> {
        i = Cast<to = 7>(y)  m = ReduceMax<keepdims = 0>(i)  n = Add(m, far)  z = Gather<axis = 1>(y, n) }"""
    with pytest.raises(InvariantError, match=r"unverified.*--no-require-verified"):
        gerewrite.join(model_of(HALF), model_of(never_runs))
    with pytest.warns(gerewrite.GerewriteWarning, match="unverified"):
        gerewrite.join(model_of(HALF), model_of(never_runs), require_verified=False)


@pytest.mark.parametrize(
    "command", [("convert", "m.onnx", "o.air", "--dialect", "ge"), ("convert", "m.onnx", "o.onnx", "--opset", 21),
                ("extract", "m.onnx", "--from", "t", "-o", "o.onnx"), ("join", "m.onnx", "m.onnx", "-o", "o.onnx")],
)  # fmt: skip
def test_each_command_takes_samples_and_assumptions(cli, command):
    onnx.save(parse("g (float[N,4] x) => (float[N,4] y) { t = Tanh(x)  y = Neg(t) }"), "m.onnx")
    np.savez("s.npz", x=np.ones((2, 4), "f"))
    np.savez("wide.npz", x=np.ones((2, 5), "f"))
    check = cli(*command, "--sample", "s.npz", "--assume", "N>=1", "--json").json["model_check"]
    assert (check["verdict"], check["samples"], check["drawn"] > 0, check["share"]) == ("equal", 1, True, 1)
    assert cli(*command, "--sample", "wide.npz").status == 2
    assert cli(*command, "--assume", "M>=1").status == 2


def test_a_wrong_translation_is_refused(monkeypatch):
    monkeypatch.setattr(translation, "emit_portable", lambda builder, node, values: [op.Abs(values[node.inputs[0]])])
    with pytest.raises(InvariantError, match="in the onnx dialect it would give other results"):
        gerewrite.convert(build("ge", op.Relu, "float32[N,3]"), "onnx")


def test_a_wrong_constant_in_a_region_is_refused(monkeypatch):
    text = """g (float[2,6] x) => (float[2,6] y) { t = Tanh(x)  s = Shape(x)  f = Cast<to = 1>(s)
        m = ReduceSum(f)  y = Mul(t, m) }"""
    gerewrite.extract(model_of(text), sources="t")
    stand_in = extraction._stand_in

    def wrong_shape(graph, value, *, is_input):
        return stand_in(graph, value, is_input=True) if is_input else graph.add_const(np.int64([2, 7]))

    monkeypatch.setattr(extraction, "_stand_in", wrong_shape)
    with pytest.raises(InvariantError, match="the region does not give"):
        gerewrite.extract(model_of(text), sources="t")


@pytest.mark.parametrize("name", ["llama", "mlp"])
def test_graphs_from_torchair_give_what_pytorch_does(shared, name):
    model = gerewrite.load(shared / f"corpus/torchair/{name}.air")
    arrays = np.load(shared / f"corpus/torchair/{name}.npz")
    assert gerewrite.optimize(model).model_check.verdict == "equal"
    inputs = {value.name: arrays[f"arr_{position}"] for position, value in enumerate(model.graph.inputs)}
    np.testing.assert_allclose(gerewrite.evaluate(model, inputs)[0], arrays["y"], atol=1e-4)


@pytest.mark.parametrize("width", ["total", "past + 1"])
def test_a_mask_is_as_wide_as_cache_and_tokens_whatever_its_name(width):
    """Only the look-up needs that, so no shape says it."""
    signature = f'(float[B,seq] x, float[B,past] k, float[B,past] v, float[B,"{width}"] mask) => (float[B,?] y)'
    body = """keys = Concat<axis = 1>(k, x)  values = Concat<axis = 1>(v, x)  s = Shape<start = 1>(keys)  n = Squeeze(s)
        zero = Constant<value_int = 0>()  one = Constant<value_int = 1>()  places = Range(zero, n, one)
        seen = Gather<axis = 1>(mask, places)  y = %s(seen, values)"""
    verdict = compared(body % "Mul", body % "Add", signature)
    assert verdict.named_inputs["x"].shape[1] > 1


ROWS = "g (float[1,4] x%s) => (float[1,4] y) %s"
BRANCHES = """{ y = If(c) <then_branch = t () => (float[1,4] a) { a = Softmax<axis = 0>(x) },
    else_branch = e () => (float[1,4] b) { b = Neg(x) }> }"""


@pytest.mark.parametrize(
    ("text", "batch", "cause"),
    [
        (ROWS % (", bool c", BRANCHES), 8, "single runs"),
        (ROWS % ("", "<int64[1] s = {0}, int64[1] e = {20}> { y = Slice(x, s, e, s) }"), 32, "single runs"),
        (ROWS % ("", "<int64[1] s = {0}, int64[1] e = {20}> { y = Slice(x, s, e, s) }"), 1 << 22, r"shape \[20,4\]"),
        (ROWS % ("", "<int64 k = {-5}> { y = Trilu(x, k) }"), "N", "single runs"),
        (ROWS % ("", "{ n = RandomNormal<shape = [1, 4]>()  y = Add(x, n) }"), 8, "the same numbers"),
    ],
)
def test_a_batch_that_is_wrong_only_at_times_is_refused(text, batch, cause):
    with pytest.raises(InvariantError, match=cause):
        gerewrite.convert(model_of(text), batch=batch)


@pytest.mark.parametrize(("old", "new"), [(4, "N"), (3, "N"), (3, 1), (3, 32)])
def test_the_old_batch_may_be_among_the_sizes_that_are_tried(old, new):
    model = model_of(f"g (float[{old},8] x) => (float[{old},8] y) {{ y = Relu(x) }}")
    assert gerewrite.apply(model, [], batch=new).model_check.verdict == "equal"


SQUEEZES = """g (float[N,1,4] x) => (float[?,4] y) <int64[1] zero = {0}, int64[1] one = {1}, int64[2] to = {-1, 4}> {
    n = Shape<end = 1>(x)  c = Equal(n, one)
    t = If(c) <then_branch = t () => (float[?,?] a) { a = Squeeze(x, zero) },
               else_branch = e () => (float[?,?,?] b) { b = Identity(x) }>
    y = Reshape(t, to) }"""


@pytest.mark.parametrize("keywords", [{"batch": 2}, {"dims": {"N": 2}}, {"shapes": {"x": [2, 1, 4]}}])
def test_sizes_at_which_a_dead_branch_stops_the_runtime_are_refused(keywords):
    with pytest.raises(InvariantError, match="load"):
        gerewrite.convert(model_of(SQUEEZES), **keywords)


def test_optimize_removes_such_a_branch():
    model = model_of(SQUEEZES)
    gerewrite.optimize(model, dims={"N": 2})
    assert run(model, x=np.ones((2, 1, 4), "f"))[0].shape == (2, 4)


def test_a_join_keeps_the_default_of_each_model():
    first = model_of("a (float[N] q, float[1] d) => (float[N] x) <float[1] d = {9}> { x = Add(q, d) }")
    second = model_of("b (float[N] x, float[1] d) => (float[N] y) <float[1] d = {2}> { y = Mul(x, d) }")
    with pytest.warns(gerewrite.GerewriteWarning, match="the input 'd' of the second model is now"):
        joined = gerewrite.join(first, second)
    assert run(joined, q=np.float32([1]))[0].tolist() == [20]


@pytest.mark.parametrize(
    "body",
    [
        "s = Sigmoid(x)  y = Bernoulli(s)",
        "r = Relu(x)  y = acme.Mystery(r)",
        "r = Relu(x)  u = acme.Mystery(r)  v = acme.Riddle(u)  y = Neg(v)",
        "n = RandomNormalLike(x)  y = Sub(x, n)",
        "w = Constant<value = float[4] {1, 2, 3, 4}>()  y = Mul(x, w)",
        "y = Constant<value = float[1,4] {1, 2, 3, 4}>()",
    ],
)
def test_a_model_can_be_joined_to_itself(body):
    model = model_of(f"g (float[N,4] x) => (float[?,4] y) {{ {body} }}", imports=ACME)
    assert gerewrite.check(gerewrite.join(model, model)) == []


def test_a_wrong_dtype_behind_a_runtimes_own_operator_is_refused():
    def lie(graph):
        graph.value("u").dtype = np.float16

    text = "g (float[N,4,4] x) => (float[N,4,4] y) { u = com.microsoft.Inverse(x)  y = Cast<to = 1>(u) }"
    with pytest.raises(PassError, match="does not load"):
        gerewrite.apply(model_of(text, imports=ACME), gerewrite.graph_pass(lie))


def test_a_translation_says_that_an_optional_input_is_gone():
    model = model_of("g (float[N] x, float[1] d) => (float[N] y) <float[1] d = {2}> { y = Add(x, d) }")
    with pytest.warns(gerewrite.GerewriteWarning, match="the default of 'd' is now a constant"):
        gerewrite.convert(model, "ge")

"""Raising the opset gives a model that loads and is equal, or refuses."""

import itertools
import random
import re
import warnings

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite.analysis.samples import read_samples
from gerewrite.dialects.onnx import schemas, upgrades
from gerewrite.errors import GerewriteWarning, InvariantError
from gerewrite.transforms import respelling
from gerewrite.transforms.opsets import set_opset
from gerewrite.verify import CheckSettings
from gerewrite.verify.runtime import kernels
from helpers import ops, parse, run
from operator_cases import CASES, draw_case, in_a_branch, in_a_function
from runtime_process import FUZZ, Runtime

RANDOM = {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
# What has no counterpart at the later opset, in the specification or in the runtime.
REFUSALS = (
    "its mask is read|its causal mask|at this opset it takes|onnxruntime .* has no|not find an implementation"
    "|ReduceLogSumExp .* is now inf|gives no finite result"
)


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as runtime:
        yield runtime


@pytest.fixture(scope="module")
def newest(runtime):
    return runtime.newest_opset()


def upgraded(proto, opset, verify):
    model = gerewrite.load(proto)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", GerewriteWarning)
        set_opset(model.graph, opset, CheckSettings(verify=verify))
    assert model.graph.opset == opset
    return model


def changes_of(type, newest):
    """The opsets that define an existing operator anew."""
    known = [opset for opset in range(8, newest + 1) if definition(type, opset - 1)]
    return [opset for opset in known if definition(type, opset) != definition(type, opset - 1)]


def compare(type, seeds, runtime, newest):
    """Yields None for each case that runs and is raised rightly, and a description for each that is not."""
    changes = changes_of(type, newest)
    for seed in seeds:
        rng = random.Random(seed)
        change = rng.choice([opset for opset in changes if upgrades.differs(type, opset - 1, opset)] * 3 + changes)
        case = draw_case(type, seed, range(7, change))
        target = rng.choice([change, rng.randint(change, newest)])
        if type == "AveragePool" and overhangs(case):
            continue
        # With no terms to sum, the runtime leaves the result uninitialised.
        if type in ("MatMulInteger", "QLinearMatMul") and has_empty_operand(case):
            continue
        rng.choice([in_a_branch, in_a_function, *[lambda model: None] * 3])(case.model)
        expected = runtime.run(case.model, case.feeds)
        if expected is not None:
            fault = fault_of(case, target, seed % 8 == 0, expected, runtime)
            yield fault and f"seed {seed}, to opset {target}: {fault}\n{case}"


def has_empty_operand(case):
    shapes = [array.shape for array in case.feeds.values()] + [each.dims for each in case.model.graph.initializer]
    return any(0 in shape for shape in shapes)


def overhangs(case):
    """The specification gives no value to a window that is larger than its input, and the kernels differ on it."""
    graph = case.model.graph
    kernel = next(attribute.ints for attribute in graph.node[-1].attribute if attribute.name == "kernel_shape")
    shape = case.feeds["x0"].shape if case.feeds else graph.initializer[0].dims
    return any(size < reach for size, reach in zip(shape[2:], kernel, strict=True))


def definition(type, opset):
    schema = schemas.schema_of(type, "", opset)
    return schema and schema.native.since_version


def fault_of(case, target, verify, expected, runtime):
    try:
        actual = runtime.run(upgraded(case.model, target, verify).to_onnx(), case.feeds)
    except InvariantError as error:
        return None if re.search(REFUSALS, str(error)) else f"refused: {error}"
    if actual is None:
        return f"it does not run: {runtime.failure}"
    for right, result in zip(expected, actual, strict=True):
        if (right.dtype, right.shape) != (result.dtype, result.shape):
            return f"{result.dtype}{result.shape}, not {right.dtype}{right.shape}"
        if not np.allclose(result, right, rtol=1e-4, atol=1e-4, equal_nan=True):
            return "other values"
    return None


@pytest.mark.slow
@pytest.mark.parametrize(
    "type", [type for type in sorted(CASES.keys() - RANDOM) if changes_of(type, onnx.defs.onnx_opset_version())]
)
def test_each_operator_keeps_its_values(type, runtime, newest):
    if not changes_of(type, newest):
        pytest.skip(f"onnxruntime does not yet run the opset that changes {type}")
    is_respelled = any(upgrades.differs(type, opset - 1, opset) for opset in range(8, newest + 1))
    outcomes = list(compare(type, range(int(FUZZ * (20 if is_respelled else 3))), runtime, newest))
    outcomes = outcomes or list(itertools.islice(compare(type, range(40), runtime, newest), 1))
    assert outcomes, f"no case runs: {runtime.failure}"
    assert not any(outcomes), next(filter(None, outcomes))


def test_every_operator_that_is_respelled_has_a_case(newest):
    types = schemas.first_opsets()
    respelled = {type for type in types for opset in range(8, newest + 1) if upgrades.differs(type, opset - 1, opset)}
    assert respelled - CASES.keys() == {"Scan"}


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("opset", "target", "body"),
    [
        (18, 21, "s = Constant<value=float[2] {1, 2}>() y = GroupNormalization<num_groups=2>(x, s, s)"),
        (10, 13, "s = Constant<value=float[4] {1, 1, 0.75, 0.75}>() y = Resize(x, s)"),
        (10, 13, "s = Constant<value=float[4] {1, 1, 0.6, 1.1}>() y = Resize(x, s)"),
        (10, 11, "n = Shape(x) f = Cast<to=1>(n) d = Add(f, f) s = Div(d, f) y = Resize(x, s)"),
        (12, 13, "y = Hardmax<axis=2>(x)"),
        (6, 18, "b = Constant<value=float[5] {1, 2, 3, 4, 5}>() y = Add<broadcast=1>(x, b)"),
    ],
)
def test_changes_of_meaning(opset, target, body, verify):
    text = f"g (float[N,4,H,5] x) => (float[?,?,?,?] y) {{ {body} }}"
    result = upgraded(parse(text, opset=opset), target, verify).to_onnx()
    onnx.checker.check_model(result, full_check=True)
    x = np.random.default_rng(0).normal(size=(2, 4, 4, 5)).astype("f")
    original = parse(text.replace("<broadcast=1>", ""), opset=max(opset, 7))
    np.testing.assert_allclose(run(result, x=x)[0], run(original, x=x)[0], atol=1e-5)


def test_only_the_functions_that_must_change_are_inlined():
    header = '<domain: "local", opset_import: ["" : 12, "local" : 1]>'
    proto = parse(
        "g (float[2,3] x) => (float[2,1] y) { y = local.Outer(x) }"
        f"{header} Outer (x) => (y) {{ t = local.Same(x) y = local.Total<over=[1]>(t) }}"
        f"{header} Same (x) => (y) {{ y = Neg(x) }}"
        f"{header} Total <over> (x) => (y) {{ y = ReduceSum<axes: ints = @over>(x) }}",
        opset=12,
        imports=', "local" : 1',
    )
    model = upgraded(proto, 18, True)
    assert ops(model) == ["Same", "ReduceSum"]
    assert [function.name for function in model.to_onnx().functions] == ["Same"]
    assert run(model, x=np.ones((2, 3), "f"))[0].tolist() == [[-3], [-3]]


def test_a_refusal_changes_nothing():
    proto = parse(
        "g (float[2] x) => (float[1] y, bool[2] m) { d, m = Dropout(x) y = ReduceSum<axes=[0]>(d) }", opset=11
    )
    model = gerewrite.load(proto)
    with pytest.raises(InvariantError, match="its mask is read"):
        set_opset(model.graph, 13, CheckSettings(verify=False))
    assert model.to_onnx() == proto


@pytest.mark.slow
@pytest.mark.parametrize(
    ("opset", "inputs", "body"),
    [
        (9, "float[] x", "y = Softmax<axis=2>(x)"),
        (9, "float[] x", "y = ReduceMax<axes=[0, 2]>(x)"),
        (11, "float[] x", "h = com.microsoft.SampleOp(x)  y = Squeeze<axes=[1]>(h)"),
        (9, "float[1,2,H,W] x, float[4] scales", "y = Upsample(x, scales)"),
        (10, "float[N,2,H,W] x, float[] boxes, int64[R] images", "y = RoiAlign(x, boxes, images)"),
        (7, "float[N,3] x", "h = com.microsoft.SampleOp(x)  y = Dropout<ratio=0.25>(h)"),
    ],
)
def test_a_node_is_verified_although_its_types_are_unknown(opset, inputs, body, monkeypatch):
    proto = parse(f"g ({inputs}) => (float[] y) {{ {body} }}", opset=opset, imports=', "com.microsoft" : 1')
    monkeypatch.setattr(respelling, "check_step", lambda *_: gerewrite.ModelCheck("unverified"))
    set_opset(gerewrite.load(proto).graph, 21, CheckSettings())
    monkeypatch.setattr(
        upgrades, "respell", lambda builder, node, old: builder.node("Neg", node.inputs[:1], {}).outputs
    )
    with pytest.raises(InvariantError, match="would give other values"):
        set_opset(gerewrite.load(proto).graph, 21, CheckSettings())


def test_a_node_that_runs_on_no_drawn_input_needs_a_sample():
    proto = parse(
        "g (float[N] x, float[M] updates) => (float[N] y) <int64[1] far = {100000}> { y = Scatter(x, far, updates) }",
        opset=10,
    )
    with pytest.raises(InvariantError, match=r"at opset 13 is unverified.*--sample"):
        set_opset(gerewrite.load(proto).graph, 13, CheckSettings())
    set_opset(
        gerewrite.load(proto).graph, 13, CheckSettings(samples=read_samples({"x": np.zeros(100001), "updates": [1]}))
    )


@pytest.mark.parametrize(
    ("opset", "body"), [(18, "Split<num_outputs=4>(flat)"), (11, "Split<split=[1, 1, 1, 1]>(flat)")]
)
def test_a_branch_that_does_not_fit_its_input_is_no_obstacle(opset, body, tmp_path):
    proto = parse(
        "g (float[5] x, bool c) => (float[?] y) { n = Shape(x)  m = Abs(n)  flat = Reshape(x, m)  y = If(c) <"
        f"then_branch = t () => (float[?] a) {{ a, b, d, e = {body} }},"
        "else_branch = f () => (float[?] z) { z = Neg(x) }> }",
        opset=opset,
    )
    upgraded(proto, 21, True).save(tmp_path / "raised.onnx")
    assert run(onnx.load(tmp_path / "raised.onnx"), x=np.ones(5, "f"), c=np.array(False))[0].tolist() == [-1] * 5


def test_an_opset_that_the_runtime_cannot_run_is_refused_unless_unchecked(monkeypatch):
    monkeypatch.setattr(kernels, "_runs_opset", lambda opset: opset <= 19)
    model = gerewrite.load(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"))
    with pytest.raises(InvariantError, match="cannot run opset 21; the newest that it runs is 19"):
        set_opset(model.graph, 21, CheckSettings())
    with pytest.warns(GerewriteWarning, match="cannot run opset 21"):
        set_opset(model.graph, 21, CheckSettings(verify=False))

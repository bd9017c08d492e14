"""Lowering the opset gives a model that is valid there and equal, or lists the nodes in the way."""

import itertools
import random

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import LoweringError, custom_op, op
from gerewrite.dialects.onnx import schema_functions, schemas
from gerewrite.dialects.onnx.downgrades import calls as downgrades
from gerewrite.ir.builder import GraphBuilder
from gerewrite.transforms.opsets import set_opset
from gerewrite.verify import CheckSettings
from helpers import needs_recent_kernels, ops, parse, run
from operator_cases import CASES, draw_case, in_a_branch, in_a_function
from runtime_process import FUZZ, Runtime

UNCHECKED = CheckSettings(verify=False)
RANDOM = {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
LOCAL = ', "local" : 1'


def lowered(proto, opset, checks=UNCHECKED):
    model = gerewrite.load(proto)
    set_opset(model.graph, opset, checks)
    assert model.graph.opset == opset
    return model


def difference(expected, actual):
    for right, result in zip(expected, actual, strict=True):
        if (right.dtype, right.shape) != (result.dtype, result.shape):
            return f"{result.dtype}{result.shape}, not {right.dtype}{right.shape}"
        tolerance = {"float16": 1e-2}.get(right.dtype.name, 1e-4 * (right.dtype.kind == "f"))
        if not (right == result).all() and not (tolerance and np.allclose(result, right, tolerance, tolerance, True)):
            return f"{result}, not {right}"
    return None


def assert_equal_when_lowered(proto, opset, *samples):
    result = lowered(proto, opset).to_onnx()
    onnx.checker.check_model(result, full_check=True)
    for feeds in samples:
        assert not difference(run(proto, **feeds), run(result, **feeds))
    return result


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as runtime:
        yield runtime


def changes_of(type, newest):
    known = [opset for opset in range(12, newest + 1) if schemas.schema_of(type, "", opset)]
    return [opset for opset in known if downgrades.is_redefined(type, opset, opset - 1)]


def compare(type, seeds, runtime, newest):
    """Yields None for each case that runs and is lowered rightly or refused, and a description for each other."""
    for seed in seeds:
        rng = random.Random(seed)
        change = rng.choice(changes_of(type, newest))
        case = draw_case(type, seed, range(change, newest + 1))
        target = rng.choice([11, change - 1, rng.randrange(11, change)])
        if type in UNSURE_AT_EDGES and is_at_an_edge(case):
            continue
        rng.choice([in_a_branch, in_a_function, *[lambda model: None] * 3])(case.model)
        if (expected := runtime.run(case.model, case.feeds)) is None:
            continue
        try:
            actual = runtime.run(lowered(case.model, target).to_onnx(), case.feeds)
        except LoweringError:
            yield None
            continue
        fault = f"it does not run: {runtime.failure}" if actual is None else difference(expected, actual)
        yield fault and f"seed {seed}, to opset {target}: {fault}\n{case}"


# The runtime leaves their results uninitialised, or only the check of the node refuses ONNX's function for them.
UNSURE_AT_EDGES = {"AveragePool", "LpPool", "GRU", "LSTM", "RNN", "QLinearMatMul", "RotaryEmbedding"}


def is_at_an_edge(case):
    """Whether an operand is empty, or smaller than a window."""
    graph = case.model.graph
    shapes = [array.shape for array in case.feeds.values()] + [each.dims for each in graph.initializer]
    attrs = {attribute.name: np.array(attribute.ints) for attribute in graph.node[-1].attribute}
    reach = (attrs.get("kernel_shape", 1) - 1) * attrs.get("dilations", 1) + 1
    return any(0 in shape for shape in shapes) or np.any(shapes[0][2:] < np.array(reach))


@pytest.mark.slow
def test_each_operator_keeps_its_values(runtime):
    newest = runtime.newest_opset()
    outcomes = []
    for type in sorted(CASES.keys() - RANDOM):
        if changes_of(type, newest):
            is_respelled = type in downgrades._STEPS or not schemas.schema_of(type, "", 11)
            outcomes += compare(type, range(int(FUZZ * (4 if is_respelled else 1))), runtime, newest)
    assert len(outcomes) > 200
    assert not any(outcomes), next(filter(None, outcomes))


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("f")


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


ALLOWZERO = "s = Shape(like)  t = Concat<axis=0>(s, rest)  y = Reshape<allowzero=1>(x, t)"
SCATTERED = {"x": floats(3, 2), "u": floats(5, 2)}
# The opset, the inputs, the type of the result, the nodes, and samples.
RESPELLED = {
    "allowzero": (
        18, "float[N,M,2] x, float[A,B] like", "float[?,?,?]", f"rest = Constant<value_ints=[2]>() {ALLOWZERO}",
        [{"x": floats(n, m, 2), "like": floats(a, b)} for n, m, a, b in [(2, 3, 3, 2), (0, 3, 5, 0), (4, 0, 0, 0)]],
    ),
    "allowzero beside -1": (
        18, "float[N,M,4] x, float[A] like", "float[?,?,?]", f"rest = Constant<value_ints=[-1, 2]>() {ALLOWZERO}",
        [{"x": floats(n, m, 4), "like": floats(a)} for n, m, a in [(2, 3, 3), (0, 3, 0), (0, 3, 5), (0, 0, 0)]],
    ),
    "computed axes": (
        18, "float[N,M,2] x, int64[K] axes", "float[?,?,?]", "y = ReduceSumSquare(x, axes)",
        [{"x": floats(n, 3, 2), "axes": np.int64(axes)} for n in (2, 0) for axes in ([1], [0, 2], [])],
    ),
    "computed split": (
        18, "float[N] x, int64[2] sizes", "float[?]", "a, b = Split(x, sizes)  y = Concat<axis=0>(b, a)",
        [{"x": floats(5), "sizes": np.int64(sizes)} for sizes in ([2, 3], [0, 5])],
    ),
    "uneven split": (
        18, "float[N] x", "float[?]", "a, b, c = Split<num_outputs=3>(x)  y = Concat<axis=0>(c, b, a)",
        [{"x": floats(n)} for n in (6, 7, 8)],
    ),
    "wrap": (
        19, "float[2,N] x, int64[2] pads, int64[1] axes", "float[?,?]", 'y = Pad<mode="wrap">(x, pads, "", axes)',
        [{"x": floats(2, 3), "pads": np.int64(pads), "axes": np.int64([-1])} for pads in ([1, 2], [4, 0], [0, 0])],
    ),
    "ScatterND": (
        18, "float[N,2] x, int64[K,1] i, float[K,2] u", "float[?,?]", 'y = ScatterND<reduction="add">(x, i, u)',
        [{**SCATTERED, "i": np.int64([[0], [-1], [0], [2], [0]])},
         {**SCATTERED, "i": np.zeros((0, 1), "q"), "u": floats(0, 2)}],
    ),
    "ScatterElements": (
        18, "float[N,2] x, int64[K,2] i, float[K,2] u", "float[?,?]", 'y = ScatterElements<reduction="max">(x, i, u)',
        [{**SCATTERED, "i": np.int64([[0, 1], [0, 1], [2, -2], [0, 0], [1, 1]])}],
    ),
    "a wider dtype": (
        14, "uint8[N] a, uint8[N] b", "uint8[?]", "c = Mul(a, b)  d = Sub(c, b)  y = Max(d, a)",
        [{"a": integers("uint8", 40), "b": integers("uint8", 41)[1:]}],
    ),
    "bits": (
        18, "int64[N] a, int64[N] b", "int64[?]", "c = BitwiseXor(a, b)  d = BitwiseNot(c)  y = BitwiseOr(d, a)",
        [{"a": integers("int64", 40), "b": integers("int64", 41)[1:]}],
    ),
    "a triangle of booleans": (
        14, "bool[N,M] x", "bool[?,?]", "y = Trilu<upper=0>(x)", [{"x": floats(n, 4) > 0} for n in (3, 0)],
    ),
    "a mean far from 0": (
        17, "float[N,4] x, float[4] gain", "float[?,?]",
        "n, mean, inverse = LayerNormalization(x, gain) y = Mul(n, inverse)",
        [{"x": np.float32([[4096, 4097, 4098, 4099]]), "gain": floats(4)}],
    ),
    "windows that overhang": (
        22, "float[1,1,4,5] x", "float[1,1,?,?]",
        "y = AveragePool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1, count_include_pad=1>(x)",
        [{"x": floats(1, 1, 4, 5)}],
    ),
    "a last window that overhangs": (
        19, "float[1,1,N] x", "float[1,1,?]",
        "y = AveragePool<kernel_shape=[3], strides=[2], pads=[1, 1], ceil_mode=1, count_include_pad=1>(x)",
        [{"x": floats(1, 1, n)} for n in (4, 5)],
    ),
    "blocks of 4 bits": (
        21, "float[2,2] scale", "float[2,4]",
        "w = Constant<value=int4[2,4] {33, 67, 239, 120}>()  y = DequantizeLinear<axis=1, block_size=2>(w, scale)",
        [{"scale": floats(2, 2)}],
    ),
}  # fmt: skip


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[needs_recent_kernels] * (name == "wrap")) for name in RESPELLED]
)
def test_respellings_are_right_at_every_size(name):
    opset, inputs, result, body, samples = RESPELLED[name]
    assert_equal_when_lowered(parse(f"g ({inputs}) => ({result} y) {{ {body} }}", opset=opset), 11, *samples)


def test_negative_indices_and_axes_go_below_opset_11():
    body = "k = Constant<value_ints=[-1]>()  e = Constant<value_ints=[9]>()  t = Gather(x, i)  y = Slice(t, k, e, k)"
    proto = parse(f"g (float[3,2] x, int64[N] i) => (float[N,1] y) {{ {body} }}", opset=13)
    result = assert_equal_when_lowered(proto, 9, {"x": floats(3, 2), "i": np.int64([-1, 1])})
    assert [node.op_type for node in result.graph.node][-3:] == ["Where", "Gather", "Slice"]


@pytest.mark.parametrize(("old", "new"), [(23, 11), (25, 11), (25, 23), (23, 25)])
@needs_recent_kernels
def test_a_query_that_sees_no_key_gets_what_it_got(old, new):
    proto = parse(
        "g (float[1,1,2,4] x, float[2,2] mask) => (float[1,1,2,4] y) { y = Attention(x, x, x, mask) }", opset=old
    )
    least = np.finfo("f").min
    assert_equal_when_lowered(proto, new, {"x": floats(1, 1, 2, 4), "mask": np.float32([[least, least], [0, least]])})


@pytest.mark.parametrize(("type", "reference"), [("Log1p", np.log1p), ("Expm1", np.expm1)])
def test_small_results_keep_their_digits(type, reference):
    if not onnx.defs.has(type):
        pytest.skip(f"this ONNX has no {type}")
    x = np.float32([1e-30, -1e-8, 1e-4, 0.3, -0.7, 50, 0, -1, np.inf, -np.inf, np.nan])
    model = lowered(parse(f"g (float[N] x) => (float[N] y) {{ y = {type}(x) }}", opset=29), 11)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(model, x=x)[0], reference(x), rtol=1e-6)


@pytest.mark.parametrize(
    ("assume", "expected"), [([], ["Expand", "Reshape"]), (["nonempty"], ["Concat", "Reshape"])], ids=["any", "assumed"]
)
def test_a_name_does_not_prove_that_a_size_is_copied(assume, expected):
    text = f"g (float[N,2] x, float[N] like) => (float[?,?] y) {{ rest = Constant<value_ints=[-1]>() {ALLOWZERO} }}"
    assert ops(lowered(parse(text, opset=18), 13, CheckSettings(assume=assume)))[-2:] == expected


def test_a_function_body_is_folded():
    model = lowered(parse("g (float[N] x) => (float[N] y) { y = Gelu(x) }", opset=20), 11)
    assert sorted(ops(model)) == ["Add", "Div", "Erf", "Mul", "Mul"]


def test_every_obstacle_is_listed_and_nothing_changes():
    proto = parse(
        "g (float[1,1,2,2] x, float[1,2,2,2] grid, bool c) => (float[1,1,2,2] y) {"
        "  [first] a = GridSample(x, grid)  [second] b = GridSample(a, grid)  d = Gelu(b)  [call] e = local.F(d, grid)"
        "  y = If(c) <then_branch = t () => (float[1,1,2,2] f) { [inner] f = BitCast<to=1>(e) },"
        "             else_branch = o () => (float[1,1,2,2] h) { h = Neg(e) }> }"
        '<domain: "local", opset_import: ["" : 26]> F (x, grid) => (y) { t = Mish(x)  y = GridSample(t, grid) }',
        opset=26,
        imports=LOCAL,
    )
    model = gerewrite.load(proto)
    with pytest.raises(LoweringError, match=r"(?s)4 nodes cannot be written at opset 13.*2 GridSample") as raised:
        set_opset(model.graph, 13, CheckSettings())
    reasons = {node.name: reason for node, reason in raised.value.obstacles.items() if not node.is_removed}
    assert reasons.keys() == {"first", "second", "call", "inner"}
    assert reasons["call"].startswith("GridSample in its body: it came with opset 16")
    assert model.to_onnx() == proto


@pytest.mark.slow
def test_a_wrong_respelling_is_an_obstacle(monkeypatch):
    monkeypatch.setitem(downgrades._STEPS, "HardSwish", [((14,), lambda call: [op.Relu(call.inputs[0])])])
    with pytest.raises(LoweringError, match="it would give other values"):
        lowered(parse("g (float[N] x) => (float[N] y) { y = HardSwish(x) }", opset=14), 13, CheckSettings())


def test_a_change_that_is_not_known_is_an_obstacle(monkeypatch):
    monkeypatch.setattr(downgrades, "NEWEST_OPSET", 21)
    with pytest.raises(LoweringError, match="has changed after opset 21"):
        lowered(parse("g (float[N] x) => (float[N] y) { y = Sin(x) }", opset=22), 13)


@pytest.mark.parametrize(("opset", "ir_version", "functions"), [(17, 8, 1), (13, 7, 0), (11, 6, 0), (9, 4, 0)])
def test_the_header_suits_an_old_runtime(opset, ir_version, functions):
    proto = parse(
        "g (float[2] x) => (float[2] y) { k = Constant<value_float=2.0>()  t = Mul(x, k)  y = local.F(t) }"
        '<domain: "local", opset_import: ["" : 21]> F (x) => (y) { y = Neg(x) }',
        opset=21,
        imports=LOCAL + ', "ai.onnx.ml" : 5',
    )
    proto.ir_version = 10
    result = assert_equal_when_lowered(proto, opset, {"x": floats(2)})
    assert (result.ir_version, len(result.functions), len(result.opset_import)) == (
        ir_version,
        functions,
        1 + functions,
    )
    assert [info.name for info in itertools.chain(result.graph.input, result.graph.output)] == ["x", "y"]


def test_the_body_of_a_custom_operator_is_saved_at_the_new_opset():
    @custom_op(domain="lowered.example")
    def Smooth(x):
        return op.Softmax(x, axis=0) * x

    graph = gerewrite.Graph("g", opset=21)
    graph.set_outputs([Smooth(graph.add_input("x", "float32[N,3]"))])
    model = gerewrite.Model(graph)
    before = run(model, x=floats(2, 3))
    set_opset(graph, 11, UNCHECKED)
    onnx.checker.check_model(model.to_onnx(), full_check=True)
    assert not difference(before, run(model, x=floats(2, 3)))


def test_a_sequence_is_passed_on_only_where_the_opset_can():
    text = "g (float[4] x) => (seq(float[1]) y) {{ {} }}"
    assert lowered(parse(text.format("y = SplitToSequence(x)"), opset=24), 11, CheckSettings())
    with pytest.raises(LoweringError, match="it may pass on a sequence"):
        lowered(parse(text.format("s = SplitToSequence(x)  y = Identity(s)"), opset=24), 13)


def test_a_schema_function_is_built_at_the_present_opset():
    proto = parse("g (float[N] x) => (uint8[N] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear(x) }", opset=21)
    model = gerewrite.load(proto)
    (node,) = model.graph.find("DynamicQuantizeLinear")
    for old, new in zip(node.outputs, schema_functions.expand(GraphBuilder(model.graph, node), node), strict=True):
        model.graph.replace_uses(old, new)
    model.graph.remove_node(node)
    assert not difference(run(proto, x=floats(9)), run(model, x=floats(9)))

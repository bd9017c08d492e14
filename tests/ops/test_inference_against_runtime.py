"""What inference states of each operator is what onnxruntime gives, at sizes that include 0 and 1."""

import numpy as np
import onnx
import onnxruntime
import pytest

import gerewrite
from gerewrite.dialects.onnx import standard_inference
from gerewrite.ir.dims import format_shape
from gerewrite.ir.internals import facts_of
from gerewrite.ops.declaration import NATIVES, ONNX
from helpers import parse
from operator_cases import CASES, draw_case, untruth
from runtime_process import FUZZ, Runtime

# These have the most configurations, and get more draws.
INTRICATE = "AveragePool Conv ConvTranspose MaxPool Pad Reshape Resize Slice Split".split()


@pytest.fixture(scope="module")
def runtime():
    with Runtime() as runtime:
        yield runtime


@pytest.fixture(scope="module")
def opsets(runtime):
    return range(7, runtime.newest_opset() + 1)


def without_shapes(model):
    """So that the kernel decides, and not the inference that the runtime does when it loads a model."""
    bare = onnx.ModelProto()
    bare.CopyFrom(model)
    for info in bare.graph.input:
        info.type.tensor_type.ClearField("shape")
    return bare


def is_known_to_be_wrong(type, case):
    """Before 1.32, onnxruntime ignores negative axes when it reduces an empty tensor."""
    is_old = tuple(map(int, onnxruntime.__version__.split(".")[:2])) < (1, 32)
    shapes = [*map(np.shape, case.feeds.values()), *(each.dims for each in case.model.graph.initializer)]
    return is_old and type.startswith("Reduce") and any(0 in shape for shape in shapes)


def compare(type, seeds, runtime, opsets):
    """Yields None for each case that runs and is inferred truly, and a description for each that is not."""
    for seed in seeds:
        case = draw_case(type, seed, opsets)
        # Inference must stand the nodes that do not run, too.
        values = gerewrite.load(case.model).graph.outputs
        for value in values:
            facts_of(value)
        results = runtime.run(without_shapes(case.model), case.feeds)
        if results is not None and not is_known_to_be_wrong(type, case):
            faults = (untruth(value, np.asarray(r), case.sizes) for value, r in zip(values, results, strict=True))
            fault = next(filter(None, faults), None)
            yield fault and f"seed {seed}: {fault}\n{case}"


def test_every_native_operator_whose_shape_is_stated_has_a_case():
    """A portable one needs none here, since test_one_declaration.py builds cases from its declaration."""
    with_shapes = {
        name for (home, name), each in NATIVES.items() if home == ONNX and each.infer and not each.attributes
    }
    assert standard_inference.TRUSTED | with_shapes <= CASES.keys()


@pytest.mark.slow
@pytest.mark.parametrize("type", sorted(CASES))
def test_inference_is_true(type, runtime, opsets):
    if draw_case(type, 0, opsets) is None:
        pytest.skip(f"the installed onnx and onnxruntime have no {type}")
    count = int(FUZZ * (120 if type in INTRICATE else 20))
    outcomes = list(compare(type, range(count), runtime, opsets))
    assert outcomes, f"no case runs: {runtime.failure}"
    assert not any(outcomes), next(filter(None, outcomes))


@pytest.mark.parametrize("type", sorted(CASES))
def test_a_wrong_node_makes_no_shape_function_raise(type, opsets):
    for seed in range(int(FUZZ * 8)):
        if (case := draw_case(type, seed, opsets, spoiled=True)) is not None:
            for value in gerewrite.load(case.model).graph.outputs:
                assert all(dim >= 0 for dim in value.shape or () if isinstance(dim, int)), str(case)


@pytest.mark.parametrize(
    ("opset", "types", "body", "expected"),
    [
        (17, "float[N,1,10,W] x", "s = Constant<value=float[4] {1, 1, 0.7, 3}>() y = Resize(x, , s)", "[N,1,?,3*W]"),
        (17, "float[N,1,H,W] x", "s = Constant<value=float[4] {1, 1, 0.7, 1}>() y = Resize(x, , s)", "[N,1,?,W]"),
        (17, "float[1,1,2,2] x, float[1,1,H,W] z", "s = Shape(z) y = Resize(x, , , s)", "[1,1,H,W]"),
        (23, "float[1,S,D] x", "y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)", "[1,S,D]"),
        (17, "float[1,1,5] x", "z, y = MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)", "[1,1,3]"),
        (17, "float[1,1,8] x", 'y = MaxPool<auto_pad="SAME_UPPER", dilations=[2], kernel_shape=[2]>(x)', "[1,1,?]"),
        (17, "float[1,1,H] x", "y = MaxPool<kernel_shape=[2], strides=[2]>(x)", "[1,1,?]"),
        (17, "float[1,1,H] x", "y = MaxPool<kernel_shape=[3], pads=[1,1]>(x)", "[1,1,H]"),
        (17, "float[1,1,4] x, float[1,1,3] w", 'y = Conv<auto_pad="", pads=[1,1]>(x, w)', "[?,?,?]"),
        (17, "float[1,3,1] x", "a = Constant<value=int64[0] {}>() y = Squeeze(x, a)", "[...]"),
        (17, "float[1,3] x, float[B,3] z", 'y = Einsum<equation="bi,bi->b">(x, z)', "[B]"),
        (17, "float[T,B,2] x, float[1,4,2] w, float[1,4,1] r", "y = LSTM<hidden_size=1>(x, w, r)", "[T,1,B,1]"),
    ],
)
def test_what_is_certain_is_stated_and_no_more(opset, types, body, expected):
    model = parse(f"g ({types}) => (float y) {{ {body} }}", opset=opset)
    model.graph.output[0].ClearField("type")
    assert format_shape(gerewrite.load(model).graph.outputs[0].shape) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Transpose<perm: ints = @order>(x)", "[10,N]"),
        ("s = Constant<value=float[2] {1, 0.75}>() y = Resize(x, , s)", "[N,7]"),
        ("y = local.F<order=[1,0]>(x, c)", "[...]"),
        (
            "y = If(c) <then_branch = a () => (float[s0,4] p) { p = Concat<axis=0>(x, x) },"
            "else_branch = b () => (float[s0,4] q) { q = Concat<axis=0>(x, x) }>",
            "[?,10]",
        ),
    ],
)
def test_a_call_is_inferred_from_the_body_and_not_from_what_it_states(body, expected):
    model = parse(
        "g (float[N,10] x, bool c) => (float y) { y = local.F<order=[1,0]>(x, c) }"
        f'<domain: "local", opset_import: ["" : 17, "local" : 1]> F <order> (x, c) => (y) {{ {body} }}',
        imports=', "local" : 1',
    )
    model.graph.output[0].ClearField("type")
    assert format_shape(gerewrite.load(model).graph.outputs[0].shape) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (
            "y = If(c) <then_branch = a () => (float[N,3] p) { p = Neg(x) },"
            "else_branch = b () => (float[N,3] q) { q = Concat<axis=0>(x, x) }>",
            "[?,3]",
        ),
        (
            "y = If(c) <then_branch = a () => (float[N,3] p) { p = Neg(x) },"
            "else_branch = b () => (float q) { q = ReduceSum<keepdims=0>(x) }>",
            "[...]",
        ),
        # The body may never run, and then the result is what went in.
        (
            "y = Loop(, c, x) <body = b (int64 i, bool d, float[N,3] v) => (bool e, float[1,3] w) {"
            "e = Not(d) w = ReduceMax<axes=[0]>(x) }>",
            "[?,3]",
        ),
        ("y = Scan(x) <num_scan_inputs=1, body = b (float[3] v) => (float[3] w) { w = Neg(v) }>", "[...]"),
    ],
)
def test_control_flow_states_what_holds_on_every_path(body, expected):
    model = parse(f"g (float[N,3] x, bool c) => (float y) {{ {body} }}")
    model.graph.output[0].ClearField("type")
    (result,) = gerewrite.load(model).graph.outputs
    assert (result.dtype, format_shape(result.shape)) == (np.float32, expected)

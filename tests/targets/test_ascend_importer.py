"""The target `ascend` for ONNX models: what it objects to, and that mending keeps onnxruntime's results."""

import csv
import shlex

import numpy as np
import onnx
import onnx.reference
import pytest

import gerewrite
from gerewrite import LoweringError, UsageError
from helpers import model_of, needs_recent_kernels, ops, parse, run

IMAGE, STRIP = "float[1,2,5,6] x", "float[N,2,T] x"
SEQUENCE = "float[3,2,4] x, float[2,6,4] w, float[2,6,2] r, float[2,12] b"
GRU = 'GRU<hidden_size=2, direction="bidirectional", linear_before_reset=1>'
ODD, TWICE = "float[4] s = {1,1,1.5,2.5}", "float[3] s = {1,1,2}"
# By name: the opset, the inputs, the constants, the nodes, and the kind of the objection.
MENDED = {
    "constant": (13, "int64[2] x", "", "c = Constant<value_ints=[1,2]>() y = Max(x, c)", "refused"),
    "conv": (13, f"{IMAGE}, float[1,2,1,1] w", "", "y = Conv(x, w)", "refused"),
    "conv transpose": (13, f"{IMAGE}, float[2,1,2,2] w", "", "y = ConvTranspose<strides=[2,2]>(x, w)", "refused"),
    "conv 3-D": (13, "float[1,1,3,4,T] x, float[1,1,2,2,3] w", "",
                 'y = Conv<auto_pad="SAME_LOWER", strides=[1,2,2]>(x, w)', "refused"),
    "transpose": (13, IMAGE, "", "y = Transpose(x)", "refused"),
    "shape": (18, STRIP, "", "y = Shape<start=-1>(x)", "misread"),
    "gemm": (13, "float[2,3] x, float[2,3] w", "", "y = Gemm<alpha=0.5, transB=1>(x, w)", "misread"),
    "clip": (13, STRIP, "", "y = Clip(x)", "refused"),
    "last index": (13, STRIP, "", "r = Round(x) y = ArgMin<axis=-1, select_last_index=1>(r)", "refused"),
    "gather": (13, "float[2,T,3] x", "int64[2,2,1] i = {0,2,1,-1}", "y = GatherND<batch_dims=1>(x, i)", "refused"),
    "log softmax": (11, STRIP, "", "y = LogSoftmax(x)", "misread"),
    "split": (18, "float[5] x", "", "y, z = Split<num_outputs=2>(x)", "refused"),
    "dynamic split": (18, STRIP, "", "z, y = Split<num_outputs=2, axis=2>(x)", "refused"),
    "pad": (18, STRIP, "int64[2] p = {1,2}, int64[1] a = {-1}", "y = Pad(x, p, , a)", "refused"),
    "mod": (13, "int32[7] x", "int32 d = {-3}", "y = Mod(x, d)", "misread"),
    "same lower": (13, IMAGE, "", 'y = AveragePool<kernel_shape=[2,2], auto_pad="SAME_LOWER">(x)', "misread"),
    "dynamic same lower": (13, STRIP, "",
                           'y = AveragePool<kernel_shape=[2], strides=[2], auto_pad="SAME_LOWER">(x)', "misread"),
    "dilated": (13, IMAGE, "", "y = MaxPool<kernel_shape=[2,2], dilations=[2,3], pads=[1,0,0,1]>(x)", "misread"),
    "indices": (13, IMAGE, "", "y, unread = MaxPool<kernel_shape=[2,2], storage_order=1>(x)", "refused"),
    "large pool": (13, "float[1,1,40,40] x", "",
                   "y = MaxPool<kernel_shape=[16,16], strides=[16,16], ceil_mode=1>(x)", "misread"),
    "volume": (13, "float[1,2,2,3,2] x", "", "y = GlobalMaxPool(x)", "misread"),
    "nearest": (13, IMAGE, ODD, "y = Resize(x, , s)", "misread"),
    "nearest 1-D": (13, STRIP, TWICE, "y = Resize(x, , s)", "misread"),
    "rounded down": (13, STRIP, "float[3] s = {1,1,1.5}",
                     'y = Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">(x, , s)',
                     "misread"),
    "axes": (18, IMAGE, "int64[1] s = {7}", 'y = Resize<mode="linear", axes=[3]>(x, , , s)', "misread"),
    "cubic": (13, IMAGE, ODD, 'y = Resize<mode="cubic", cubic_coeff_a=-0.5>(x, , s)', "misread"),
    "gru": (14, SEQUENCE, "", f"y, last = {GRU}(x, w, r, b)", "misread"),
    "quantized": (13, IMAGE, "float[2] s = {0.01,0.5}, int8[2] z = {9,-3}",
                  "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)", "refused"),
    "integer product": (13, "int8[2,3] x, int8[3,2] w", "int8 z = {2}", "y = MatMulInteger(x, w, z, z)", "refused"),
    "norm at 18": (18, STRIP, "int64[1] a = {1}", "y = ReduceL2(x, a)", "refused"),
    "new opset": (20, STRIP, "", "y = Softplus(x)", "refused"),
    "old opset": (7, STRIP, "", "y = Relu(x)", "refused"),
}  # fmt: skip
LEFT = {
    "lrn": (13, IMAGE, "", "y = LRN<size=2>(x)", "refused"),
    "gru": (14, SEQUENCE.replace("[3,", "[T,"), "", f"y = {GRU}(x, w, r, b)", "misread"),
    "unique": (13, "float[3,2] x", "", "y = Unique<axis=0>(x)", "misread"),
    "scatter": (16, "float[3] x, float[1] u", "int64[1,1] i = {0}",
                'y = ScatterND<reduction="mul">(x, i, u)', "refused"),
}  # fmt: skip
TAKEN = {
    "whole shape": (18, STRIP, "", "y = Shape<start=0>(x)", None),
    "even split": (18, STRIP, "", "y, z = Split<num_outputs=2, axis=1>(x)", None),
    "last axis": (11, STRIP, "", "y = LogSoftmax<axis=2>(x)", None),
    "opset 9": (9, STRIP, "", "y = Relu(x)", None),
    "large pool": (13, "float[1,1,40,40] x", "", "y = MaxPool<kernel_shape=[16,16]>(x)", "advice"),
    "float64": (13, "double[2] x", "", "y = Exp(x)", "advice"),
    "int64": (13, "int64[N] x", "", "y = Add(x, x)", "advice"),
    "all axes": (13, STRIP, "", "y = ReduceSum(x)", "advice"),
}


def network(opset, inputs, constants, nodes):
    text = f"g ({inputs}) => (y) {f'<{constants}>' if constants else ''} {{ {nodes} }}"
    return onnx.shape_inference.infer_shapes(parse(text, opset=opset))


def kinds(model):
    return {each.kind for each in gerewrite.check_target(model, target="ascend")}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "quantized")) for name in MENDED]
)
def test_is_mended(name):
    *case, kind = MENDED[name]
    original = network(*case)
    model = gerewrite.load(original)
    assert kind in kinds(model)
    model = gerewrite.convert(model, target="ascend", assume="finite" if name in ("cubic", "gru") else ())
    assert kinds(model) <= {"advice"}
    rng = np.random.default_rng(0)
    shapes = {value: [dim if isinstance(dim, int) else 7 for dim in value.shape] for value in model.graph.inputs}
    feeds = {value.name: (3 * rng.normal(size=shape)).astype(value.dtype) for value, shape in shapes.items()}
    np.testing.assert_allclose(run(model, **feeds)[0], run(original, **feeds)[0], rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", LEFT)
def test_is_refused_with_the_list(name):
    *case, kind = LEFT[name]
    with pytest.raises(LoweringError) as error:
        gerewrite.optimize(gerewrite.load(network(*case)), target="ascend")
    assert [each.kind for each in error.value.unsupported] == [kind]


@pytest.mark.parametrize("name", TAKEN)
def test_is_taken(name):
    *case, kind = TAKEN[name]
    assert kinds(gerewrite.load(network(*case))) == {kind} - {None}


@needs_recent_kernels
def test_a_layer_with_its_batch_first_gets_transposes():
    """onnxruntime has no such layer, so the judge is ONNX's own evaluator."""
    original = network(
        14, "float[2,3,4] x, float[1,8,4] w, float[1,8,2] r", "", "y = LSTM<hidden_size=2, layout=1>(x, w, r)"
    )
    model = gerewrite.convert(gerewrite.load(original), target="ascend")
    feeds = {value.name: np.random.default_rng(0).random(value.shape, np.float32) for value in model.graph.inputs}
    expected = onnx.reference.ReferenceEvaluator(original).run(None, feeds)
    np.testing.assert_allclose(run(model, **feeds)[0], expected[0], atol=1e-5)


def test_an_epsilon_that_the_importer_ignores_is_written_out():
    model = model_of("g (float[2,8] x, float[8] g) => (float[2,8] y) { y, unread = NPURmsNorm<epsilon=0.5>(x, g) }")
    assert kinds(model) == {"misread"}
    gerewrite.optimize(model, target="ascend")
    ones = np.ones((2, 8), np.float32)
    np.testing.assert_allclose(run(model, x=ones, g=ones[0])[0], 1.5**-0.5, rtol=1e-6)


def test_the_opset_suits_the_importers_own_operators():
    model = model_of("g (float[1,2,4,4] x) => (float[1,2,1,1] y) { r = Relu(x) y = AdaptiveAvgPool2d(r) }", opset=18)
    gerewrite.optimize(model, target="ascend")
    assert (model.graph.opset, ops(model)) == (16, ["Relu", "AdaptiveAvgPool2d"])


def test_a_later_opset_cannot_be_asked_for():
    with pytest.raises(UsageError, match="at most 18"):
        gerewrite.optimize(gerewrite.load(network(17, STRIP, "", "y = Relu(x)")), target="ascend", opset=20)


def test_optimize_ends_with_the_command(cli):
    onnx.save(network(17, f"{STRIP}, float gain", "", "y = Mul(x, gain)"), "in.onnx")
    outcome = cli("optimize", "in.onnx", "-o", "my model.onnx", "--target", "ascend", "--soc-version", "Ascend310P3")
    assert "Nothing has run on CANN" in outcome.out
    assert shlex.split(outcome.out.splitlines()[-1]) == [
        *("atc", "--framework=5", "--model=my model.onnx", "--output=my model", "--soc_version=Ascend310P3"),
        "--input_shape=x:-1,2,-1;gain:",
    ]
    assert "published source" in cli("check", "my model.onnx", "--target", "ascend").out


def test_the_table_has_the_plugins_that_are_published(shared):
    rows = csv.DictReader((shared / "reference/atc-importer.tsv").open(encoding="utf-8"), delimiter="\t")
    published = {row["op"]: row["opsets"] for row in rows if row["standard"] == "yes"}
    for type in {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} - {"Constant"}:
        for opset in (8, 13, 17, 18, 19):
            if not onnx.defs.has(type, opset) or onnx.defs.get_schema(type, opset).deprecated:
                continue
            spans = [[int(end) for end in span.split("-")] for span in published.get(type, "0").split(",")]
            model = model_of(f"g (float x) => (float y) {{ y = {type}(x) }}", opset=opset)
            reasons = [each.reason for each in gerewrite.importer_objections(model.graph.outputs[0].producer)]
            assert any("plugin" in each for each in reasons) != any(span[0] <= opset <= span[-1] for span in spans), (
                type
            )

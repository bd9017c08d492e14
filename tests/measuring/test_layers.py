"""`diff --values --layers`, on models that onnxruntime's quantisers have made."""

import functools
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

import gerewrite
from helpers import parse

SAMPLE = {"x": np.random.default_rng(1).standard_normal((4, 3, 8, 8), np.float32)}


def model(inputs, body, output="float[?,?] y", imports="", **weights):
    """Each node is named after its result. A weight that is given as a shape is drawn."""
    message = parse(f"g ({inputs}) => ({output}) {{ {body} }}", imports=imports)
    for name, weight in weights.items():
        if isinstance(weight, tuple):
            weight = np.random.default_rng(list(name.encode())).standard_normal(weight, np.float32) / 4
        message.graph.initializer.append(numpy_helper.from_array(np.asarray(weight), name))
    for node in message.graph.node:
        node.name = node.output[0]
    return message


def network():
    body = """
        conv1 = Conv(x, w1)
        relu1 = Relu(conv1)
        conv2 = Conv<pads=[1,1,1,1]>(relu1, w2)
        sum = Add(conv2, relu1)
        pool = MaxPool<kernel_shape=[2,2], strides=[2,2]>(sum)
        flat = Reshape(pool, rows)
        left = MatMul(flat, w3)
        right = MatMul(flat, w4)
        gate = Sigmoid(right)
        gated = Mul(left, gate)
        y = MatMul(gated, w5)
    """
    weights = {"w1": (8, 3, 3, 3), "w2": (8, 8, 3, 3), "w3": (72, 32), "w4": (72, 32), "w5": (32, 16)}
    return model("float[4,3,8,8] x", body, "float[4,16] y", rows=np.array([4, 72]), **weights)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self):
        self.samples = iter([SAMPLE])

    def get_next(self):
        return next(self.samples, None)


def quantise(message, form):
    unsigned = quantization.QuantType.QUInt8
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(message, source)
        if form == "dynamic":
            quantization.quantize_dynamic(source, path, weight_type=unsigned)
        else:
            format = quantization.QuantFormat[form]
            quantization.quantize_static(
                source, path, Calibration(), format, activation_type=unsigned, weight_type=unsigned
            )
        return onnx.load(path)


@functools.cache
def quantised(form):
    return quantise(network(), form).SerializeToString()


def anonymous(message):
    graph = message.graph
    names = {info.name: info.name for info in (*graph.input, *graph.output)} | {"": ""}
    for tensor in graph.initializer:
        tensor.name = names.setdefault(tensor.name, f"t{len(names)}")
    for node in graph.node:
        node.name = ""
        for ports in (node.input, node.output):
            ports[:] = [names.setdefault(name, f"t{len(names)}") for name in ports]
    del graph.value_info[:]
    return message


def layers(a, b, sample=SAMPLE):
    a, b = (gerewrite.load(each) if isinstance(each, onnx.ModelProto) else each for each in (a, b))
    return gerewrite.diff(a, b, values=True, layers=True, samples=sample)


@pytest.mark.parametrize(
    ("form", "scale", "culprit"),
    [
        *((form, "w2", "conv2") for form in ("QDQ", "QOperator", "dynamic")),
        *((form, "w4", "right") for form in ("QDQ", "QOperator", "dynamic")),
        ("QOperator", "w1", "conv1"),
        ("QDQ", "relu1", "relu1"),
        ("QDQ", "x", "x"),
        # The pool and the Reshape share this scale, and must not be blamed for it.
        ("QDQ", "sum", "sum"),
        ("QOperator", "sum", "sum"),
        ("QOperator", "left", "left"),
    ],
)
def test_a_scale_that_is_too_large_puts_its_layer_first(form, scale, culprit):
    broken = spoiled(onnx.ModelProto.FromString(quantised(form)), scale)
    worst, second, *_ = layers(network(), anonymous(broken)).layers
    assert worst.name == culprit
    assert worst.own_error > 3 * second.own_error


def spoiled(message, scale):
    (tensor,) = (each for each in message.graph.initializer if each.name == f"{scale}_scale")
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(numpy_helper.to_array(tensor) * np.float32(20)), tensor.name))
    return message


@pytest.mark.parametrize("scale", ["conv2", "left", "sum"])
def test_a_quantised_original_that_saturates_does_not_shift_the_blame(scale):
    a, b = (onnx.ModelProto.FromString(quantised("QDQ")) for _ in range(2))
    worst, *others = layers(a, anonymous(spoiled(b, scale)), {"x": SAMPLE["x"] * 3}).layers
    assert worst.name == scale
    # The pool and the Reshape share the scale of the sum.
    assert {each.name for each in others if each.own_error} <= ({"pool", "flat"} if scale == "sum" else set())


def test_a_relu_that_a_range_stands_for_is_recognised_behind_a_coarse_scale():
    body = "h = MatMul(x, u) s = Add(h, b) r = Relu(s) y = MatMul(r, v)"
    a = model("float[4,3,8,8] x", body, "float[4,3,8,8] y", u=(8, 8), b=(8,), v=(8, 8))
    found = layers(a, anonymous(spoiled(quantise(a, "QOperator"), "x")))
    assert found["unpaired"] == ["s"]
    assert found.layers[0].name == "x"


def test_a_bias_that_is_added_apart_belongs_to_its_convolution():
    a = model("float[4,3,8,8] x", "conv = Conv(x, w, b) y = Relu(conv)", "float[4,8,6,6] y", w=(8, 3, 3, 3), b=(8,))
    found = layers(a, anonymous(spoiled(quantise(a, "dynamic"), "w"))).layers
    assert {each.name: each.own_error for each in found} == {"conv": pytest.approx(19, abs=1), "y": 0}


@pytest.mark.parametrize(
    ("inputs", "body", "weights"),
    [
        # As PyTorch packs sequences: the lengths are sorted, and that gives indices.
        (
            "float[5,1,8] x, int64[1] lengths",
            """longest, order = TopK(lengths, one) sorted = Gather<axis=1>(x, order) steps = Cast<to=6>(longest)
            y = RNN<hidden_size=4>(sorted, w, r, , steps)""",
            {"one": np.array([1]), "r": (1, 4, 4)},
        ),
        (
            "float[1,9,4] x, int64[9] mask",
            """places = CumSum(mask, zero) rows = Gather<axis=1>(table, places) keep = Cast<to=1>(mask)
            kept = Mul(rows, x) h = MatMul(keep, kept) y = MatMul(h, w)""",
            {"zero": np.array(0), "table": (1, 16, 4)},
        ),
    ],
    ids=["lengths", "mask"],
)
def test_a_drawn_input_does_not_turn_a_layer_off(inputs, body, weights):
    w = np.random.default_rng(0).standard_normal((1, 4, 8), np.float32)
    a, b = (model(inputs, body, "y", w=w * factor, **weights) for factor in (1, 20))
    worst = layers(a, b, None).layers[0]
    assert (worst.name, worst.own_error > 0.1) == ("y", True)


def test_both_errors_are_as_numpy_has_them():
    rng = np.random.default_rng(0)
    x, u, v, du, dv = rng.standard_normal((5, 16, 16), np.float32)
    body = "h = MatMul(x, u) y = MatMul(h, v)"
    a, b = model("float[16,16] x", body, u=u, v=v), model("float[16,16] x", body, u=u + du / 10, v=v + dv / 50)

    def error(found, expected):
        return pytest.approx(np.linalg.norm(found - expected) / np.linalg.norm(expected), rel=1e-3)

    first, second = layers(a, b, {"x": x})["layers"]
    assert (first["name"], second["name"]) == ("h", "y")
    assert first["error"] == first["own_error"] == error(x @ (u + du / 10), x @ u)
    assert second["own_error"] == error(x @ u @ (v + dv / 50), x @ u @ v)
    assert second["error"] == error(x @ (u + du / 10) @ (v + dv / 50), x @ u @ v)


def test_an_overflow_in_float16_is_blamed_where_it_happens(cli):
    body = "big = Mul(x, k) square = Mul(big, big) y = Sqrt(square)"
    half = "h = Cast<to=10>(x) p = Mul(h, k) q = Mul(p, p) r = Sqrt(q) y = Cast<to=1>(r)"
    onnx.save(model("float[8,64] x", body, k=np.float32(200)), "a.onnx")
    onnx.save(model("float[8,64] x", half, k=np.float16(200)), "b.onnx")
    outcome = cli("diff", "a.onnx", "b.onnx", "--values", "--layers", "--json")
    worst, *others = outcome.json["layers"]
    assert (outcome.status, worst["name"]) == (1, "square")
    assert "Infinity" not in outcome.out
    assert max(each["own_error"] for each in others) < 1e-3
    assert "--layers is for --values" in cli("diff", "a.onnx", "b.onnx", "--layers").err


def test_another_number_for_masked_is_no_error():
    body = "bias = Where(keep, zero, hidden) scores = Add(x, bias) y = Softmax(scores)"
    inputs = "float[8,8] x, bool[8,8] keep"
    a, b = (model(inputs, body, zero=np.float32(0), hidden=np.float32(number)) for number in (-3e38, -1e4))
    found = layers(a, b, {"x": SAMPLE["x"][0, 0], "keep": np.tri(8, dtype=bool)}).layers
    assert {each.name: each.own_error for each in found} == {"bias": 0, "scores": 0, "y": 0}


def test_a_factor_that_has_moved_to_the_next_layer_is_no_error():
    u, v = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
    body = "h = MatMul(x, u) r = Relu(h) y = MatMul(r, v)"
    a = model("float[4,3,8,8] x", body, "float[4,3,8,8] y", u=u, v=v)
    b = model("float[4,3,8,8] x", body, "float[4,3,8,8] y", u=u * 3, v=v / 3)
    found = layers(a, b)
    assert [(each["name"], each["nodes"]) for each in found["layers"]] == [("y", ["h", "r", "y"])]
    assert found.layers[0].own_error < 1e-6
    assert found["unpaired"] == ["h", "r"]


@pytest.mark.parametrize("order", [1, -1])
def test_a_fusion_is_one_layer_whichever_model_has_it(order):
    parts = """
        mean = ReduceMean<axes=[-1]>(x) centred = Sub(x, mean) square = Mul(centred, centred)
        variance = ReduceMean<axes=[-1]>(square) deviation = Sqrt(variance) unit = Div(centred, deviation)
        normal = Mul(unit, gain) y = MatMul(normal, w)
    """
    fused = "normal = LayerNormalization<epsilon=0.0>(x, gain) y = MatMul(normal, w)"
    gain = np.linspace(0.9, 1.1, 8, dtype=np.float32)
    a, b = [model("float[4,3,8,8] x", body, "float[4,3,8,8] y", gain=gain, w=(8, 8)) for body in (parts, fused)][
        ::order
    ]
    found = layers(a, anonymous(b)).layers
    assert {each.name for each in found} == {"normal", "y"}
    assert max(each.own_error for each in found) < 1e-5


def test_one_result_of_a_node_is_fed_although_another_has_no_partner():
    body = """
        h = MatMul(x, w) top, places = TopK(h, k) scaled = Neg(top)
        picked = GatherElements<axis=-1>(x, places) y = Add(top, picked)
    """
    a = model("float[4,3,8,8] x", body, "float[4,3,8,3] y", w=(8, 8), k=np.array([3]))
    b = anonymous(
        model(
            "float[4,3,8,8] x",
            body,
            "float[4,3,8,3] y",
            w=numpy_helper.to_array(a.graph.initializer[0]) * 2,
            k=np.array([3]),
        )
    )
    assert [each.name for each in layers(a, b).layers if each.own_error] == ["h"]


def test_across_dialects():
    broken = network()
    (weight,) = (each for each in broken.graph.initializer if each.name == "w3")
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * np.float32(1.5), "w3"))
    worst, second, *_ = layers(network(), gerewrite.convert(gerewrite.load(broken), "ge")).layers
    assert (worst.name, worst.own_error) == ("left", pytest.approx(0.5))
    assert second.own_error < 1e-6


def test_what_cannot_be_run_is_named_and_what_follows_is_still_measured():
    body = "h = Relu(x) k = {}(h) y = Neg(k)"
    shapes = "float[4,3,8,8] x", "float[4,3,8,8] y"
    b = model(shapes[0], body.format("acme.Mystery"), shapes[1], imports=', "acme" : 1')
    found = layers(model(shapes[0], body.format("Exp"), shapes[1]), b)
    assert [(each["model"], each["name"]) for each in found["not_run"]] == [("B", "k")]
    errors = {each.name: (each.error, each.own_error) for each in found.layers}
    assert errors == {"h": (0, 0), "k": (None, None), "y": (None, 0)}
    assert "in B, Mystery 'k' could not be run" in str(found)


def test_random_numbers_are_shared():
    message = model("float[4,3,8,8] x", "n = RandomNormalLike(x) y = Add(x, n)", "float[4,3,8,8] y")
    assert [(each.name, each.error, each.own_error) for each in layers(message, message).layers] == [("y", 0, 0)]


def test_memory_does_not_follow_the_depth(monkeypatch):
    monkeypatch.setattr("gerewrite.measuring.tensors._STEP_BYTES", 1 << 20)
    sample = {"x": np.random.default_rng(0).standard_normal((256, 256), np.float32)}

    def peak(depth):
        steps = " ".join(f"t{k + 1} = Sin(t{k})" for k in range(depth))
        message = model("float[256,256] x", f"t0 = Sin(x) {steps} y = Sin(t{depth})")
        tracemalloc.start()
        try:
            assert len(layers(message, message, sample).layers) == depth + 2
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    shallow = peak(10)
    assert peak(50) - shallow < 20 * sample["x"].nbytes

"""Nodes that depart from their declaration are opaque or of unknown type, and a broken shape function is an error."""

import random

import numpy as np
import pytest

import gerewrite
from gerewrite import op
from gerewrite.dialects.caffe import declarations as caffe
from gerewrite.dialects.ge import meanings
from gerewrite.dialects.ge.prototypes.catalog import PROTOTYPES
from gerewrite.errors import EvaluationError, InferenceError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.dims import format_shape
from gerewrite.ops import OPERATORS
from helpers import build, model_of, ops, write
from runtime_process import FUZZ

pytestmark = pytest.mark.filterwarnings("ignore:.*there is no .caffemodel")


def producer(model):
    return model.graph.outputs[0].producer


def network(folder, *layers, shape=(2, 4, 6, 6)):
    inputs = f'layer {{ name: "x" type: "Input" top: "x" input_param {{ shape {{ dim: {list(shape)} }} }} }}'
    text = "\n".join([inputs, *(f'layer {{ name: "y" bottom: "x" top: "y" {layer} }}' for layer in layers)])
    return gerewrite.load(write(folder / "net.prototxt", text))


@pytest.mark.parametrize(
    ("attrs", "left"),
    [
        ({}, ["Add"]),
        ({"_private": 1, "tvm_magic": "x", "T": 0, "Round_kernelname": "k"}, ["Add"]),
        ({"decimals": 2}, ["Round", "Add"]),
    ],
)
def test_a_ge_node_with_an_unknown_attribute_is_not_folded(attrs, left):
    model = build("ge", lambda x: x + op.ge.Round(x.graph.add_const(np.float32([1.234])), **attrs), "float32[1]")
    gerewrite.optimize(model)
    assert ops(model) == left


@pytest.mark.parametrize(("is_closed", "shape"), [(False, (4,)), (True, None)])
def test_an_attribute_may_be_known_at_one_value_only(is_closed, shape):
    model = build("ge", lambda x: op.ge.Range(*map(x.graph.add_const, (0, 4, 1)), is_closed=is_closed), "float32[1]")
    assert model.graph.outputs[0].shape == shape


@pytest.mark.parametrize(
    "function",
    [
        lambda x: op.ge.Rsqrt(x, mode=1),
        lambda x: op.ge.MaxPoolV3(x, ksize=[1, 1, 2, 2], strides=[1, 2, 1, 1]),
        lambda x: op.ge.MaxPoolV3(x, ksize=[1, 1, 2, 2], strides=[1, 1, 1, 1], padding_mode="FULL"),
        lambda x: op.ge.Conv2D(x, x, strides=[2, 1, 1, 1], pads=[0] * 4, data_format="NCHW"),
        lambda x: op.ge.PadV3(x, np.ones(8, np.int64), mode="SYMMETRIC"),
        lambda x: op.ge.Gather(x, [0], is_preprocessed=True),
        lambda x: op.ge.Cast(x, dst_type=np.float16, truncate=True),
    ],
)
def test_a_ge_node_that_is_not_understood_has_no_meaning(function):
    model = build("ge", function, "float32[2,2,4,4]")
    assert producer(model).portable() is None
    with pytest.raises(EvaluationError):
        gerewrite.evaluate(model, {"x0": np.ones((2, 2, 4, 4), "f")})


def test_a_bias_goes_by_channel_in_every_channels_first_format():
    bias = np.float32([1, 2])
    model = build("ge", lambda x: op.ge.BiasAdd(x, bias, data_format="NCDHW"), "float32[1,2,1,1,2]")
    (result,) = gerewrite.evaluate(model, {"x0": np.zeros((1, 2, 1, 1, 2), "f")})
    assert result.ravel().tolist() == [1, 1, 2, 2]


@pytest.mark.parametrize(("attribute", "is_known"), [("", True), ("<decimals=2>", False)])
def test_an_onnx_node_with_an_unknown_attribute_is_no_portable_operator(attribute, is_known):
    model = model_of(f"g (float[2] x) => (float[2] y) {{ y = Round{attribute}(x) }}")
    assert producer(model).is_a(op.Round) == is_known


@pytest.mark.parametrize(("attribute", "is_known"), [("gain=2.0", True), ("gain=2.0, shift=1.0", False)])
def test_so_is_a_node_of_a_custom_operator(attribute, is_known):
    @gerewrite.custom_op(domain="acme")
    def Scale(x, *, gain=1.0):
        return x * gain

    model = model_of(f"g (float[2] x) => (float[2] y) {{ y = acme.Scale<{attribute}>(x) }}", imports=', "acme" : 1')
    assert producer(model).is_a(Scale) == is_known


@pytest.mark.parametrize(
    ("layer", "is_known"),
    [
        ('type: "ReLU" relu_param { engine: CAFFE } param { lr_mult: 1 }', True),
        ('type: "ReLU" relu_param { threshold: 6 }', False),
        ('type: "ReLU" quantization_param { bits: 8 }', False),
        ('type: "Dropout" phase: TRAIN', False),
        ('type: "BatchNorm" batch_norm_param { use_global_stats: false }', False),
    ],
)
def test_a_caffe_layer_with_an_unknown_parameter_has_no_meaning(tmp_path, layer, is_known):
    model = network(tmp_path, layer)
    assert (producer(model).portable() is not None) == is_known
    assert (model.graph.outputs[0].shape is not None) == is_known


def broken(*operands, **attrs):
    return [][0]


def test_a_shape_function_of_ours_that_raises_is_our_error(monkeypatch):
    monkeypatch.setattr(OPERATORS["Relu"], "infer", broken)
    model = model_of('g (float[2] x) => (float[2] y) { ["act"] y = Relu(x) }')
    with pytest.raises(InferenceError, match=r"of Relu raised IndexError at Relu 'act'.* a fault of gerewrite"):
        gerewrite.check(model)


def test_so_is_a_meaning_that_raises(monkeypatch):
    monkeypatch.setitem(meanings.MEANINGS, "Rsqrt", broken)
    with pytest.raises(InferenceError, match=r"of Rsqrt raised IndexError.* a fault of gerewrite"):
        gerewrite.check(build("ge", op.ge.Rsqrt, "float32[2]"))


def test_a_plugins_shape_function_that_raises_is_the_plugins_error():
    @gerewrite.custom_op(domain="acme", shapes=broken)
    def Mystery(x): ...

    with pytest.raises(InferenceError, match=r"of Mystery raised IndexError.* a fault of the plugin"):
        build("onnx", Mystery, "float32[2]")


@pytest.mark.parametrize(
    ("function", "expected"), [(lambda x: x.T, "[3,N]"), (lambda x: x[:4], "[?,3]"), (lambda x: x[x > 0], "[?]")]
)
def test_a_numpy_implementation_shows_only_the_dims_that_hold_at_every_size(function, expected):
    @gerewrite.custom_op(domain="acme", numpy=function)
    def Probed(x): ...

    assert format_shape(build("onnx", Probed, "float32[N,3]").graph.outputs[0].shape) == expected


@pytest.mark.parametrize(
    "node",
    ['Transpose<perm="a">(x)', "Conv<strides=2>(x, x)", "Concat(x, x)", "Add(x)", "Flatten<axis=[1]>(x)", "Resize(x)"],
)
def test_a_malformed_onnx_node_is_no_error_of_ours(node):
    model = model_of(f"g (float[1,1,2] x) => (float[?,?,?] y) {{ t = {node} y = Identity(t) }}")
    assert producer(model).inputs[0].rank in (None, 3)
    assert gerewrite.check(model) or node == "Resize(x)"


def any_attribute(rng, kind):
    by_kind = {
        "i": rng.randint(-2, 4),
        "f": rng.choice([0.0, 0.5]),
        "b": rng.random() < 0.5,
        "s": rng.choice(["NCHW", "NHWC", "SAME", "VALID", "ND", ""]),
        "[i]": [rng.choice([1, 1, 1, 2, 0, -1]) for _ in range(rng.choice([0, 1, 2, 4, 4, 4]))],
        "dt": np.dtype(rng.choice(["f", "i"])),
    }
    return by_kind[kind] if kind in by_kind and rng.random() < 0.93 else rng.choice(list(by_kind.values()))


def any_operand(rng, graph):
    shape = [rng.choice([0, 1, 2, 2, 3]) for _ in range(rng.choice([0, 1, 1, 2, 4, 4]))]
    if rng.random() < 0.4:
        return graph.add_const(np.resize([rng.randint(-2, 3) for _ in range(4)], shape[:1]))
    dims = [rng.choice([size, size, "N"]) for size in shape] if rng.random() < 0.85 else None
    desc = TensorDesc(rng.choice(["f", "f", "f", "i", "?", None]), dims, rng.choice([None, "NCHW", "NHWC", "NCL"]))
    return graph.add_input(f"x{len(graph.inputs)}", desc) if rng.random() < 0.97 else None


def is_sane(value):
    return all(dim >= 0 for dim in value.shape or () if isinstance(dim, int))


@pytest.mark.parametrize("type", sorted(name for name, each in PROTOTYPES.items() if each.inputs and each.outputs))
def test_no_ge_node_makes_a_shape_function_raise(type):
    prototype, rng = PROTOTYPES[type], random.Random(type)
    for _ in range(int(FUZZ * 15)):
        graph = gerewrite.Graph("g", dialect="ge")
        inputs = [any_operand(rng, graph) for port in prototype.inputs if not port.optional or rng.random() < 0.5]
        names = [name for name in prototype.kinds if rng.random() < (0.95 if name in prototype.required else 0.3)]
        attrs = {name: any_attribute(rng, prototype.kinds[name]) for name in names}
        node = GraphBuilder(graph).node(type, inputs, attrs, len(prototype.outputs))
        assert all(map(is_sane, node.outputs))


@pytest.mark.parametrize("type", sorted(caffe._PARAMETERS))
def test_no_caffe_layer_makes_a_shape_function_raise(tmp_path, type):
    rng = random.Random(type)
    for _ in range(int(FUZZ * 10)):
        fields = [f'type: "{type}"', 'bottom: "x"' if rng.random() < 0.3 else ""]
        for key in caffe._PARAMETERS[type]:
            block, name = key.split(".")
            if rng.random() < (0.9 if name in ("num_output", "kernel_size", "shape") else 0.25):
                value = rng.choice([1, 1, 1, 2, 2, 3, 0, -1, 9, 0.5, "MAX", [1, 2], [1, 1, 1]])
                field = f"shape {{ dim: {value} }}" if name == "shape" else f"{name}: {value}"
                fields.append(f"{block} {{ {field} }}")
        shape = [rng.choice([-1, 1, 2, 4]) for _ in range(rng.choice([0, 1, 2, 3, 4, 4, 4]))]
        assert is_sane(network(tmp_path, " ".join(fields), shape=shape).graph.outputs[0])

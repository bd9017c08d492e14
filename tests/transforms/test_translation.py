"""ONNX to GE and back, with onnxruntime as the judge; and where GE's own importer would differ."""

import warnings

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import GerewriteWarning
from gerewrite.ir.internals import facts_of
from helpers import model_of, ops, run

RNG = np.random.default_rng(0)
IMAGE = "float[2,4,3,5] x"
DOUBLED, ODD = "float[4] s = {1,1,2,2}", "float[4] s = {1,1,1.5,0.7}"
ASYMMETRIC = 'coordinate_transformation_mode="asymmetric"'
ROWS = "int64[2,1] i = {2,0}"


def network(inputs, constants, body):
    text = f"g ({inputs}) => (float y) {f'<{constants}>' if constants else ''} {{ {body} }}"
    proto = model_of(text, opset=18).to_onnx()
    proto.graph.output[0].ClearField("type")
    return gerewrite.load(onnx.shape_inference.infer_shapes(proto))


def feeds_for(model):
    return {value.name: (RNG.normal(size=value.shape) * 5).astype(value.dtype) for value in model.graph.inputs}


def converted(model, dialect):
    """The result, and the warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", GerewriteWarning)
        return gerewrite.convert(model, dialect), " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("inputs", "constants", "body", "last", "warning"),
    [
        (IMAGE, DOUBLED, "y = Resize(x, , s)", "ResizeNearestNeighborV2", ""),
        (IMAGE, DOUBLED, f'y = Resize<{ASYMMETRIC}, nearest_mode="floor">(x, , s)', "ResizeNearestNeighborV2", ""),
        (IMAGE, DOUBLED, f'y = Resize<{ASYMMETRIC}, nearest_mode="ceil">(x, , s)', "Resize", "nearest_mode"),
        (IMAGE, ODD, "y = Resize(x, , s)", "Resize", "nearest_mode"),
        (IMAGE, ODD, 'y = Resize<mode="linear">(x, , s)', "Resize", ""),
        (IMAGE, "int64[4] s = {2,4,7,2}", 'y = Resize<mode="cubic">(x, , , s)', "Resize", ""),
        (IMAGE, ODD, 'y = Resize<mode="cubic", cubic_coeff_a=-0.5>(x, , s)', "Resize", "cubic_coeff_a"),
        (IMAGE, "int64[1] s = {7}", 'y = Resize<mode="linear", axes=[3]>(x, , , s)', "Resize", "axes"),
        (f"{IMAGE}, float[4] a, float[4] b", "", "y = InstanceNormalization(x, a, b)", "InstanceNorm", ""),
        (IMAGE, "", 'y = DepthToSpace<blocksize=2, mode="CRD">(x)', "DepthToSpace", ""),
        (IMAGE, "", 'y = Einsum<equation="abcd,abed->ace">(x, x)', "Einsum", ""),
        (IMAGE, "", "y = Trilu(x)", "Trilu", ""),
        ("float[3,2] x, float[2,2] u", ROWS, "y = ScatterND(x, i, u)", "ScatterNdUpdate", ""),
        ("float[3,2] x, float[2,2] u", ROWS, 'y = ScatterND<reduction="add">(x, i, u)', "ScatterNdAdd", ""),
        ("float[3,3] x, float[2,1] u", ROWS, "y = ScatterElements<axis=1>(x, i, u)", "ScatterElements", ""),
        (IMAGE, "", "y = GlobalMaxPool(x)", "ReduceMax", ""),
        ("float[1,2,3,2,2] x", "", "y = GlobalMaxPool(x)", "ReduceMax", "only two"),
        ("int32[9] x", "int32 d = {-3}", "y = Mod(x, d)", "FloorMod", "fmod"),
        ("float[9] x", "float d = {-3}", "y = Mod<fmod=1>(x, d)", "Mod", ""),
        (IMAGE, "", "y = LRN<size=3, alpha=0.5>(x)", "LRN", ""),
        (IMAGE, "", "r = Sqrt(x) y = IsNaN(r)", "IsNan", ""),
        (IMAGE, "", "r = Relu(x) y = NonZero(r)", "NonZero", ""),
        ("float[1,2,9] x, float[3,2,2] w", "", "y = Conv<pads=[1,2], strides=[2]>(x, w)", "Squeeze", ""),
        ("float[1,2,4,4,4] x, float[3,2,2,1,3] w", "", "y = Conv<pads=[0,1,2,1,0,0]>(x, w)", "Conv3D", ""),
        ("float[2,3,3] x", "", "y = Det(x)", "MatrixDeterminant", ""),
        ("int32[9] x", "", "y = BitwiseNot(x)", "Invert", ""),
        (IMAGE, "", "y = Div(x, x)", "RealDiv", ""),
        (
            IMAGE,
            "float[4] s = {0.1,0.2,1,2}, int8[4] z = {1,-9,0,100}",
            "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)",
            "Cast",
            "plugin",
        ),
    ],
)
def test_there_and_back(tmp_path, inputs, constants, body, last, warning):
    model = network(inputs, constants, body)
    feeds = feeds_for(model)
    (expected,) = run(model, **feeds)
    in_ge, said = converted(model, "ge")
    assert warning in said
    assert bool(said) == bool(warning)
    in_ge.save(tmp_path / "m.air")
    in_ge = gerewrite.load(tmp_path / "m.air")
    assert ops(in_ge)[-1] == last
    assert gerewrite.check(in_ge) == []
    for (result,) in (gerewrite.evaluate(in_ge, feeds), run(gerewrite.convert(in_ge, "onnx"), **feeds)):
        assert result.dtype == expected.dtype
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("flag", ["bool", "bool[1]"])
def test_an_if_comes_back(tmp_path, flag):
    model = model_of(
        f"""g (float[2] x, float[2] z, {flag} flag) => (float[2] y, float[2] w) {{
            y, w = If(flag) <
                then_branch = yes () => (float[2] a, float[2] b) {{ a = Relu(x) b = Sub(z, x) }},
                else_branch = no () => (float[2] c, float[2] d) {{
                    c = Constant<value_floats = [1.0, 2.0]>()
                    d = If(flag) <
                        then_branch = never () => (float[2] e) {{ e = Neg(x) }},
                        else_branch = always () => (float[2] f) {{ f = Identity(z) }}
                    >
                }}
            >
        }}"""
    )
    gerewrite.convert(model, "ge").save(tmp_path / "m.air")
    back = gerewrite.convert(gerewrite.load(tmp_path / "m.air"), "onnx")
    onnx.checker.check_model(back.to_onnx(), full_check=True)
    for choice in (True, False):
        feeds = {**feeds_for(model), "flag": np.full(model.graph.inputs[2].shape, choice)}
        np.testing.assert_array_equal(run(back, **feeds), run(model, **feeds))


def test_an_operator_without_a_counterpart_is_named():
    with pytest.raises(gerewrite.GerewriteError, match=r"ScatterND \(1 node\).*mul"):
        gerewrite.convert(network("float[3,2] x, float[2,2] u", ROWS, 'y = ScatterND<reduction="mul">(x, i, u)'), "ge")


@pytest.mark.parametrize("name", ["m.air", "m.txt"])
def test_the_names_of_sizes_survive_a_ge_file(tmp_path, name):
    model = model_of("g (float[N,?,3] x, float[N,M,1] z) => (float[?,?,?] y) { y = Add(x, z) }")
    gerewrite.convert(model, "ge").save(tmp_path / name)
    loaded = gerewrite.load(tmp_path / name)
    assert [str(facts_of(value)) for value in loaded.graph.inputs] == ["float32[N,?,3]", "float32[N,M,1]"]
    gerewrite.convert(loaded, dims={"N": 2, "M": "K"}).save(tmp_path / name)
    assert str(facts_of(gerewrite.load(tmp_path / name).graph.inputs[1])) == "float32[2,K,1]"

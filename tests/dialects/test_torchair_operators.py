"""What TorchAir writes for PyTorch's operators, each against NumPy."""

import functools

import numpy as np
import pytest
from test_ge_meanings import agree, is_opaque, normal

import gerewrite
from gerewrite import TensorDesc, op
from helpers import build, ops

ge = op.ge
X, SCALE, SHIFT = normal(2, 4, 5, 6), normal(4), normal(4)
ROWS, COLUMNS = np.array([[0], [-1], [1]]), np.array([3, -2])


def by_channel(vector):
    return vector[:, None, None]


def packed(x, *sizes):
    """TorchAir packs a list from its items, even from constant ones."""
    items = [x.graph.add_const(np.array(size)) if isinstance(size, int) else size for size in sizes]
    return ge.Cast(ge.Pack(*items), dst_type="int64")


def size(x, axis):
    return ge.Gather(ge.Shape(x, dtype="int64"), np.array(axis))


def channels_first(results):
    results[0].producer.update_input_desc(0, TensorDesc(format="NCHW"))
    return results


CASES = {
    "masked_fill": (lambda x: ge.MaskedFill(x, X[0, 0] > 0, -9.0), np.where(X[0, 0] > 0, -9, X)),
    "hardtanh": (lambda x: ge.ClipByValueV2(x, 0.0, 0.5), X.clip(0, 0.5)),
    "add with alpha": (lambda x: ge.AxpyV2(x, x, 3.0), 4 * X),
    "ne": (lambda x: ge.NotEqual(x, X.clip(0)), X < 0),
    "ones_like": (ge.OnesLike, np.ones_like(X)),
    "triu": (lambda x: ge.Triu(x, diagonal=1), np.triu(X, 1)),
    "tril": (ge.Tril, np.tril(X)),
    "flip": (lambda x: ge.ReverseV2(x, [1, -1]), X[:, ::-1, :, ::-1]),
    "any": (lambda x: ge.ReduceAny(op.Greater(x, 1), [1, -1]), (X > 1).any((1, -1))),
    "all": (lambda x: ge.ReduceAll(op.Less(x, 1), [-1], keep_dims=True), (X < 1).all(-1, keepdims=True)),
    "prelu": (lambda x: ge.PRelu(x, SCALE), np.where(X < 0, X * by_channel(SCALE), X)),
    "full": (lambda x: ge.Fill(ge.Shape(x), ge.Cast(size(x, 0), dst_type="float32")), np.full_like(X, 2)),
    "full of int32 sizes": (lambda x: x + ge.Fill(x.graph.add_const(np.int32([6])), np.array(1, "f")), X + 1),
    "arange": (lambda x: ge.Range(np.array(0, "i"), size(x, 1), np.array(1, "i")), np.arange(4)),
    "expand": (lambda x: ge.BroadcastTo(x, [3, -1, -1, 5, -1]), np.stack([X] * 3)),
    "select": (lambda x: ge.GatherV2(x, np.array(-1), [2], negative_index_support=True), X[:, :, -1]),
    "slice": (lambda x: ge.StridedSliceV2(x, np.array(1), size(x, 1), np.array(3), np.array(2)), X[..., 1:4:2]),
    "index one axis": (lambda x: ge.IndexByTensor(x, ROWS, indices_mask=[0, 1]), X[:, ROWS]),
    "index neighbours": (lambda x: ge.IndexByTensor(x, ROWS, COLUMNS, indices_mask=[0, 1, 1]), X[:, ROWS, COLUMNS]),
    "index apart": (lambda x: ge.IndexByTensor(x, ROWS, COLUMNS, indices_mask=[0, 1, 0, 1]), X[:, ROWS, :, COLUMNS]),
    "batch_norm": (
        lambda x: ge.BNInfer(x, SCALE, SHIFT, -SHIFT, abs(SCALE), epsilon=0.5),
        (X + by_channel(SHIFT)) / np.sqrt(by_channel(abs(SCALE)) + 0.5) * by_channel(SCALE) + by_channel(SHIFT),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_computes_what_pytorch_does(name):
    function, expected = CASES[name]
    agree(function, [X], expected)


def test_max_pool_has_its_window_in_the_middle_of_its_attributes():
    def pool(x):
        return ge.MaxPoolWithArgmaxV1(x, ksize=[1, 3, 2, 1], strides=[1, 2, 1, 1], pads=[1, 1, 0, 1])

    padded = np.pad(X, [(0, 0), (0, 0), (1, 1), (0, 0)], constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2), (2, 3))
    agree(lambda x: pool(x)[0], [X], windows[:, :, ::2].max((-1, -2)))
    assert is_opaque(pool, X)


def test_adaptive_windows_overlap():
    rows = [X[:, :, start:end].mean(2) for start, end in ((0, 2), (1, 4), (3, 5))]
    expected = np.stack(rows, 2).reshape(2, 4, 3, 2, 3).mean(-1)
    agree(lambda x: ge.AdaptiveAvgPool2d(x, output_size=[3, 2]), [X], expected)


def test_group_norm():
    groups = X.reshape(2, 2, -1)
    mean, variance = groups.mean(-1), groups.var(-1)
    rstd = (variance + 0.5) ** -0.5
    y = ((groups - mean[..., None]) * rstd[..., None]).reshape(X.shape) * by_channel(SCALE) + by_channel(SHIFT)
    for operator, spread in ((ge.GroupNorm, variance), (ge.GroupNormV2, rstd)):
        operands = [X, SCALE, SHIFT]
        agree(lambda *xs, norm=operator: channels_first(norm(*xs, num_groups=2, eps=0.5)), operands, y, mean, spread)
    assert is_opaque(lambda *xs: ge.GroupNorm(*xs, num_groups=2), X, SCALE, SHIFT)


@pytest.mark.parametrize("type", ["float32[2,4,5,6]", "float32[N,4,5,W]"])
def test_a_size_of_minus_one(type):
    def function(x):
        parts = ge.SplitV(x, packed(x, 1, -1, 2), np.int32(3).reshape(()), num_split=3)
        return *parts, ge.BroadcastTo(x, packed(x, size(x, 0), -1, -1, -1, -1))

    model = build("ge", function, type)
    assert model.graph.outputs[-1].shape[1:] == model.graph.inputs[0].shape
    expected = [*np.split(X, [1, 4], 3), np.stack([X] * 2)]
    for actual, right in zip(gerewrite.evaluate(model, {"x0": X}), expected, strict=True):
        np.testing.assert_array_equal(actual, right)


def test_a_transposed_convolution_may_state_the_size_that_it_has_anyway():
    filters = normal(4, 3, 1, 1)

    def transposed(x, height):
        window = {"strides": [1, 1, 1, 1], "pads": [0] * 4, "data_format": "NCHW"}
        return ge.Conv2DTranspose(packed(x, size(x, 0), 3, height, 6), x, filters, **window)

    agree(lambda x: transposed(x, 5), [X], np.einsum("nchw,cd->ndhw", X, filters[..., 0, 0]))
    assert is_opaque(lambda x: transposed(x, 4), X)


@pytest.mark.parametrize(
    ("stamped", "is_known"),
    [({"fixed_shift_value": 42, "enable_uncache": 0, "name": "/MatMul"}, True), ({"fixed_shift_value": 35}, False)],
)
def test_what_the_onnx_importer_puts_on_a_product(stamped, is_known):
    model = build("ge", lambda x: ge.MatMulV2(x, normal(4, 4), **stamped) + SHIFT, "float32[2,4]")
    gerewrite.optimize(model)
    assert ops(model) == (["MatMulV2"] if is_known else ["MatMulV2", "Add"])


def saved_attributes(function, path):
    build("ge", function, "float16[1,32,64]").save(path / "m.air")
    return gerewrite.load(path / "m.air").graph.outputs[0].producer.attrs


def test_a_saved_node_declares_no_more_of_its_prototype_than_it_uses(tmp_path):
    """An older release refuses a node that declares an attribute which it lacks."""
    attend = functools.partial(ge.FusedInferAttentionScore, num_heads=4, scale=0.5)
    attrs = saved_attributes(lambda x: attend(x, x, x, np.zeros((1, 4, 32, 32), "e"))[0], tmp_path)
    assert attrs["_ir_attr_names"] == ["num_heads", "scale"]
    assert attrs["_ir_inputs_key"] == ["query", "key", "value", "pse_shift"]
    # Releases differ in this default, so it is still stated.
    assert attrs["inner_precise"] == 1
    assert saved_attributes(lambda x: op.ReduceSum(x, axes=[1]), tmp_path)["_ir_attr_names"] == ["keep_dims"]
    assert saved_attributes(lambda x: x.graph.add_node("Variable").outputs[0], tmp_path)["_ir_inputs_value"] == [0]

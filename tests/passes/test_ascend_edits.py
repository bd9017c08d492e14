"""The edits that Ascend's ModelZoo makes by hand, judged by onnxruntime."""

import math

import numpy as np
import pytest
from pass_graphs import batch_norm, t, w

import gerewrite
from gerewrite import UsageError, op
from helpers import build, needs_recent_kernels, ops, run


def applied(name, function, shape, opset=17, type=None, **options):
    """The model after the pass, which must give what it gave before."""
    model = build("onnx", function, type or f"float32{list(shape)}", opset=opset)
    original, x = model.to_onnx(), np.random.default_rng(0).normal(size=shape).astype("f")
    (entry,) = gerewrite.apply(model, name, **options).passes
    assert entry.applied
    for actual, expected in zip(run(model, x0=x), run(original, x0=x), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)
    return model


def conv(x, channels=4, **attrs):
    return op.Conv(x, w(4, channels, 3) / 9, w(4), pads=[1, 1], **attrs)


def gated(x):
    a, b = op.Split(conv(x), num_outputs=2, axis=1)
    return conv(op.Tanh(a) * op.Sigmoid(b), 2)


BETWEEN_CONVOLUTIONS = {
    "residual": lambda x: (y := x + conv(op.LeakyRelu(x))) + conv(op.LeakyRelu(y)),
    "gate": gated,
    "norms": lambda x: conv(t(op.LayerNormalization(t(batch_norm(conv(x), 4), 0, 2, 1), w(4), w(4)), 0, 2, 1)),
    "excitation": lambda x: conv((y := conv(x)) * op.Sigmoid(op.ReduceMean(y, axes=[-1])) + w(4, 1)),
    "windows": lambda x: op.ConvTranspose(op.AveragePool(conv(x), kernel_shape=[2]), w(4, 2, 2), strides=[2]),
    "movement": lambda x: conv(op.Concat(op.Slice(op.Pad(conv(x), [0, 0, 1, 0, 0, 2]), [3], [99], [-1]), x, axis=2)),
    "shape": lambda x: (conv(y := conv(x)), op.Shape(y)),
}


@pytest.mark.parametrize("name", BETWEEN_CONVOLUTIONS)
@needs_recent_kernels
def test_a_region_of_convolutions_stays_four_dimensional(name):
    model = applied("conv1d_to_conv2d", BETWEEN_CONVOLUTIONS[name], (2, 4, 9), type="float32[N,4,T]")
    assert [type for type in ops(model) if "queeze" in type] == ["Unsqueeze", "Squeeze"]


def test_a_region_ends_where_that_takes_the_fewest_reshapes():
    model = applied("conv1d_to_conv2d", lambda x: op.Split(conv(x), num_outputs=4, axis=1), (1, 4, 9), opset=11)
    assert sorted(ops(model)) == ["Conv", "Split", "Squeeze", "Unsqueeze"]


@pytest.mark.parametrize(
    ("pool", "shape", "attrs"),
    [
        (op.AveragePool, (64, 33), {"kernel_shape": [32, 32], "strides": [32, 32]}),
        (op.AveragePool, (20, 40), {"kernel_shape": [17, 19], "strides": [2, 3], "pads": [3, 0, 1, 2]}),
        (op.AveragePool, (700,), {"kernel_shape": [512], "strides": [128]}),
        (op.MaxPool, (40, 40), {"kernel_shape": [16, 16], "strides": [16, 16], "ceil_mode": 1}),
        (op.MaxPool, (20, 21), {"kernel_shape": [16, 16], "strides": [3, 3], "auto_pad": "SAME_UPPER"}),
        (op.MaxPool, (620, 2), {"kernel_shape": [601, 1], "strides": [7, 1]}),
    ],
)
def test_a_large_pooling_becomes_small_ones(pool, shape, attrs):
    model = applied("split_large_pools", lambda x: pool(x, **attrs), (1, 2, *shape))
    assert all(math.prod(node.attrs["kernel_shape"]) <= 255 for node in model.graph.find(pool))
    assert all(max(node.attrs["strides"]) <= 63 for node in model.graph.find(pool))


def test_a_long_kernel_becomes_short_ones():
    attrs = {"strides": [1, 3], "dilations": [1, 2], "pads": [0, 5, 1, 2], "group": 2}
    model = applied("split_large_kernels", lambda x: op.Conv(x, w(2, 1, 2, 401) / 20, w(2), **attrs), (1, 2, 2, 820))
    assert [node.attrs["kernel_shape"] for node in model.graph.find(op.Conv)] == [[2, 134], [2, 134], [2, 133]]


def test_slices_become_a_split_beside_one_that_overlaps_them():
    bounds = [(0, 2), (1, 4), (5, 2**63 - 1), (2, -1)]
    slices = lambda x: [op.Slice(x, [0, start], [9, end], [0, 1]) for start, end in bounds]  # noqa: E731
    assert sorted(ops(applied("slices_to_split", slices, (2, 6)))) == ["Slice", "Split"]


def masked_softmax(x):
    least = np.finfo(np.float32).min
    is_hidden = np.array([False, True, False])
    mask = op.Where(is_hidden, op.ConstantOfShape(op.Shape(x), value=np.float32([least])), np.float32(0))
    return op.Softmax(x + mask + np.float32([0, 0, -1e9])), x * 1e9


@pytest.mark.parametrize(("options", "least"), [({}, -65504), ({"mask_value": "-1e4"}, -10000)])
def test_only_masks_are_clamped(options, least):
    model = applied("clamp_masks_to_float16", masked_softmax, (2, 3), options=options)
    (fill,) = model.graph.find(op.ConstantOfShape)
    numbers = {each for node in model.graph.get_all_nodes() if node.is_const for each in node.outputs[0].const.ravel()}
    assert (fill.attrs["value"].item(), min(numbers), max(numbers)) == (least, least, 1e9)


@pytest.mark.parametrize("text", ["-1e9", "5", "low"])
def test_a_mask_value_must_fit_float16(text):
    with pytest.raises(UsageError, match="mask_value"):
        applied("clamp_masks_to_float16", masked_softmax, (2, 3), options={"mask_value": text})

"""TransData and nodes in device formats, against the place of each element; and how much of real graphs can be run."""

from collections import Counter

import numpy as np
import pytest

import gerewrite
from gerewrite import TensorDesc, op, rule
from gerewrite.dialects.ge.declarations import is_fused_kernel
from gerewrite.errors import EvaluationError
from gerewrite.ir.internals import facts_of
from helpers import ROOT, build

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype("f")


def blocks(size, block):
    return -(-size // block)


def nc1hwc0(x, c0=16):
    y = np.zeros((len(x), blocks(x.shape[1], c0), *x.shape[2:], c0), x.dtype)
    for n, c, h, w in np.ndindex(x.shape):
        y[n, c // c0, h, w, c % c0] = x[n, c, h, w]
    return y


def fractal_nz(x, c0=16):
    x = np.atleast_2d(x)
    y = np.zeros((*x.shape[:-2], blocks(x.shape[-1], c0), blocks(x.shape[-2], 16), 16, c0), x.dtype)
    for *batch, m, k in np.ndindex(x.shape):
        y[(*batch, k // c0, m // 16, m % 16, k % c0)] = x[(*batch, m, k)]
    return y


def fractal_z(x, c0=16):
    count, channels, height, width = x.shape
    y = np.zeros((blocks(channels, c0) * height * width, blocks(count, 16), 16, c0), x.dtype)
    for n, c, h, w in np.ndindex(x.shape):
        y[(c // c0 * height + h) * width + w, n // 16, n % 16, c % c0] = x[n, c, h, w]
    return y


def trans(x, source, target):
    return op.ge.TransData(x, src_format=source, dst_format=target)


IMAGE, BYTES = normal(18, 20, 2, 3), RNG.integers(-9, 9, (2, 33, 1, 2), np.int8)
MATRICES = normal(2, 17, 35)


@pytest.mark.parametrize(
    ("x", "plain", "device", "expected"),
    [
        (IMAGE, "NCHW", "NC1HWC0", nc1hwc0(IMAGE)),
        (IMAGE.transpose(0, 2, 3, 1), "NHWC", "NC1HWC0", nc1hwc0(IMAGE)),
        (BYTES, "NCHW", "NC1HWC0", nc1hwc0(BYTES, 32)),
        (IMAGE, "NCHW", "FRACTAL_Z", fractal_z(IMAGE)),
        (IMAGE.transpose(2, 3, 1, 0), "HWCN", "FRACTAL_Z", fractal_z(IMAGE)),
        (MATRICES, "ND", "FRACTAL_NZ", fractal_nz(MATRICES)),
        (MATRICES[0, 0], "ND", "FRACTAL_NZ", fractal_nz(MATRICES[0, 0])),
        (IMAGE, "NCHW", "NHWC", IMAGE.transpose(0, 2, 3, 1)),
    ],
)
def test_there_and_back(x, plain, device, expected):
    def both(x):
        tiled = trans(x, plain, device)
        return tiled, trans(tiled, device, plain)

    model = build("ge", both, TensorDesc(x.dtype, x.shape, plain))
    assert [(each.shape, each.format) for each in model.graph.outputs] == [(expected.shape, device), (x.shape, plain)]
    there, back = gerewrite.evaluate(model, {"x0": x})
    np.testing.assert_array_equal(there, expected)
    np.testing.assert_array_equal(back, x)


def tiled(array, format, c0=16):
    """The desc of a plain array in a device format, and what is stored."""
    stored = {"NC1HWC0": nc1hwc0, "FRACTAL_NZ": fractal_nz, "FRACTAL_Z": fractal_z}[format](array, c0)
    return TensorDesc("f", stored.shape, format, array.shape, "ND" if format == "FRACTAL_NZ" else "NCHW"), stored


def compiled(function, operands, result):
    """A model of one node with the descs that the compiler gives it."""
    model = build("ge", function, *(desc for desc, _ in operands))
    node = model.graph.outputs[0].producer
    for port, (desc, _) in enumerate(operands):
        node.update_input_desc(port, desc)
    node.update_output_desc(0, result)
    return model


def agree(function, operands, expected):
    model = compiled(function, operands, expected[0])
    (result,) = gerewrite.evaluate(model, {f"x{port}": array for port, (_, array) in enumerate(operands)})
    np.testing.assert_allclose(result, expected[1], rtol=1e-4, atol=1e-4)


def conv(x, w, **more):
    return op.ge.Conv2D(x, w, strides=[1] * 4, pads=[0] * 4, data_format="NCHW", **more)


X, W = normal(2, 20, 3, 3), normal(5, 20, 3, 3)
CONVOLVED = np.einsum("nchw,ochw->no", X, W)[:, :, None, None]


@pytest.mark.parametrize("c0", [16, 8])
def test_nodes_compute_what_they_would_of_plain_tensors(c0):
    agree(conv, [tiled(X, "NC1HWC0", c0), tiled(W, "FRACTAL_Z", c0)], tiled(CONVOLVED, "NC1HWC0", c0))
    a, b = normal(3, 20), normal(20, 18)
    agree(op.ge.MatMulV2, [tiled(a, "FRACTAL_NZ", c0), tiled(b, "FRACTAL_NZ", c0)], tiled(a @ b, "FRACTAL_NZ", c0))
    weights = np.exp(X) / np.exp(X).sum(1, keepdims=True)
    agree(lambda x: op.ge.SoftmaxV2(x, axes=[1]), [tiled(X, "NC1HWC0", c0)], tiled(weights, "NC1HWC0", c0))


def test_operands_broadcast_as_their_plain_tensors_do():
    a, row = normal(3, 16), normal(1, 16)
    for operand in (tiled(row, "FRACTAL_NZ"), (TensorDesc("f", (16,), "ND"), row[0])):
        agree(op.ge.Add, [tiled(a, "FRACTAL_NZ"), operand], tiled(a + row, "FRACTAL_NZ"))


@pytest.mark.parametrize(
    ("attrs", "change"),
    [
        ({"fusion_scope": 3}, {}),
        ({}, {"origin_shape": (2, 6, 1, 1)}),
        ({}, {"dtype": "int8"}),
        ({}, {"format": "NC1HWC0_C04"}),
    ],
)
def test_a_node_that_may_do_more_or_otherwise_is_not_run(attrs, change):
    operands = [tiled(X, "NC1HWC0"), tiled(W, "FRACTAL_Z")]
    model = compiled(lambda x, w: conv(x, w, **attrs), operands, tiled(CONVOLVED, "NC1HWC0")[0].replace(**change))
    with pytest.raises(EvaluationError):
        gerewrite.evaluate(model, {"x0": operands[0][1], "x1": operands[1][1]})


@pytest.mark.parametrize(("axis", "is_right"), [(1, True), (2, False)])
def test_a_rewrite_across_formats_is_checked(axis, is_right):
    def on_the_device(x):
        return trans(op.ge.SoftmaxV2(trans(x, "NCHW", "NC1HWC0"), axes=[1]), "NC1HWC0", "NCHW")

    @rule(on_the_device)
    def stay_plain(x):
        return op.Softmax(x, axis=axis)

    model = build("ge", on_the_device, TensorDesc("f", X.shape, "NCHW"))
    if is_right:
        assert gerewrite.apply(model, stay_plain, require_verified=True).passes[0].verified == 1
    else:
        with pytest.raises(gerewrite.GerewriteError, match="values"):
            gerewrite.apply(model, stay_plain)


# Nodes that hold state, draw random numbers, order the streams, or compute nothing.
NO_STATELESS_COMPUTATION = set(
    "Data Const Constant NetOutput NoOp Variable Assign AtomicAddrClean Send Recv StreamActive RandomUniform "
    "FrameworkOp".split()
)


def runs(node):
    """Whether the node gives a result of its stated type."""
    operands = [value for value in node.inputs if value is not None]
    feeds = {value.name: np.ones(value.shape, value.dtype) for value in operands if value.const is None}
    try:
        (result,) = gerewrite.evaluate(node.outputs[:1], feeds)
    except EvaluationError:
        return False
    assert (result.dtype, result.shape) == (node.outputs[0].dtype, node.outputs[0].shape), node
    return True


@pytest.mark.slow
def test_how_much_of_the_real_graphs_can_be_run(real):
    counts, known = Counter(), {}
    rows = [line.split("\t") for line in (real / "SOURCES.tsv").read_text().splitlines()[1:]]
    for name in (row[0] for row in rows if row[1] not in ("caffe", "weights")):
        for node in gerewrite.load(real / name).graph.get_all_nodes():
            if node.type in NO_STATELESS_COMPUTATION:
                continue
            key = name, node.type, str([each and facts_of(each) for each in (*node.inputs, *node.outputs)])
            if key not in known:
                known[key] = runs(node)
            counts["run" if known[key] else "fused" if is_fused_kernel(node) else node.type] += 1
    assert counts == {"run": 247, "fused": 115}
    assert "247 of the 362" in (ROOT / "docs/ascend.md").read_text(encoding="utf-8")

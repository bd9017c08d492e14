"""A limit on rank, and no int64, are met by region."""

import numpy as np
import onnx
import pytest

import gerewrite
from gerewrite import Target, op
from helpers import build
from lowered import assert_same_results, random_feeds, weights
from runtime_process import FUZZ

pytestmark = pytest.mark.slow


def lowered(function, types, target, *, opset=23, **options):
    """The model's tensors as ONNX infers them, once its results have been compared at two sizes."""
    model = build("onnx", function, *types.split(), opset=opset)
    before, feeds = model.to_onnx(), [random_feeds(model), random_feeds(model, B=1, S=1)]
    gerewrite.optimize(model, target=target, verify=FUZZ > 1, on_error="stop", **options)
    for each in feeds:
        assert_same_results(before, model, each)
    return model


def high(x):
    """[B,S,24] as [B,S,2,3,2,2]."""
    return op.Reshape(x, [0, 0, 2, 3, 2, 2])


def flat(x):
    return op.Flatten(x, axis=1)


def repeated_heads(x):
    shape = op.Shape(x)
    batch, tokens = op.Gather(shape, [0]), op.Gather(shape, [1])
    spread = op.Expand(op.Reshape(x, [0, 0, 3, 1, 8]), op.Concat(batch, tokens, [3, 2, 8], axis=0))
    return op.Reshape(spread, op.Concat(op.Slice(op.Shape(spread), [0], [2]), [-1, 8], axis=0))


def split_and_joined(x):
    first, second = op.Split(high(x), axis=3, split=[1, 2])
    return flat(op.Concat(second, op.Softmax(first, axis=2), axis=3))


CHAINS = {
    "windows": lambda x: flat(op.Transpose(high(x), perm=[0, 2, 4, 1, 3, 5])),
    "reversed": lambda x: flat(op.Transpose(high(x))),
    "repeated_heads": repeated_heads,
    "broadcast": lambda x: flat(op.Clip(high(x) * weights(2, 1, 2, 1), 0, 1) + op.ReduceMax(high(x), axes=[1, 3])),
    "product": lambda x: flat(high(x) @ weights(3, 2, 5)),
    "reductions": lambda x: op.ReduceMean(op.CumSum(high(x), 3), axes=[1, 2, -1], keepdims=0),
    "cut": lambda x: flat(op.Gather(op.Slice(high(x), [1, -1], [9, 0], [3, 5], [1, -1]), [[1, 0]], axis=2)),
    "split_and_joined": split_and_joined,
    "padded": lambda x: flat(op.Tile(op.Pad(high(x), [0, 1, 0, 0, 0, 0, 0, 0, 0, 2, 0, 1]), [1, 1, 2, 1, 1, 3])),
    "normalized": lambda x: flat(op.ArgMax(op.RMSNormalization(high(x), weights(2)), axis=3, keepdims=0)),
    "pixel_shuffle": lambda x: op.DepthToSpace(
        op.Transpose(op.Reshape(x, [0, 0, 3, 8]), perm=[0, 3, 1, 2]), blocksize=2
    ),
}


@pytest.mark.parametrize(
    ("name", "limit", "opset"),
    [*((name, 4, 23) for name in CHAINS), ("reversed", 3, 17), ("windows", 4, 11), ("repeated_heads", 4, 11)],
)
def test_no_tensor_has_more_axes_than_the_target_takes(name, limit, opset):
    target = Target("npu", max_rank=limit, without=["DepthToSpace"])
    model = lowered(CHAINS[name], "float32[B,S,24]", target, opset=opset)
    assert max(value.rank for node in model.graph.get_all_nodes() for value in node.outputs) <= limit


def test_a_branch_is_lowered_too():
    def branching(x):
        branches = {role: x.graph.new_subgraph(role) for role in ("then_branch", "else_branch")}
        for branch, chain in zip(branches.values(), ("windows", "reversed"), strict=True):
            branch.set_outputs([CHAINS[chain](branch.add_const(np.float32(2)) * x)])
        return op.onnx.If(op.Greater(op.ReduceSum(x, keepdims=0), 0), **branches)

    model = lowered(branching, "float32[B,S,24]", Target("npu", max_rank=4))
    assert max(value.rank for node in model.graph.get_all_nodes() for value in node.outputs) <= 4


def test_an_output_of_too_many_axes_is_listed():
    with pytest.raises(gerewrite.GerewriteError, match=r"Reshape \(1 node\): it has rank 6"):
        lowered(high, "float32[B,S,24]", Target("npu", max_rank=4))


def embedded(ids, mask):
    places = op.Range(0, op.Gather(op.Shape(ids), 1), 1)
    rows = op.Gather(weights(9, 4), ids) + op.Gather(weights(7, 4), places)
    return rows * op.Cast(op.Transpose(op.Unsqueeze(mask, axes=[0]), perm=[1, 2, 0]), to=np.float32)


def test_only_casts_and_shapes_keep_int64():
    model = lowered(embedded, "int64[B,S] int64[B,S]", Target("npu", without=["int64"]))
    graph = onnx.shape_inference.infer_shapes(model.to_onnx()).graph
    wide = {info.name for info in (*graph.input, *graph.value_info) if info.type.tensor_type.elem_type == 7}
    assert {node.op_type for node in graph.node if wide.intersection(node.input)} == {"Cast"}


def test_a_sum_that_may_not_fit_waits_for_bounds():
    arguments = lambda x: op.Cast(x + x, to=np.float32), "int64[N]", Target("npu", without=["int64"])
    with pytest.raises(gerewrite.GerewriteError, match="--assume takes bounds such as '0<=x0<N'"):
        lowered(*arguments)
    (add,) = lowered(*arguments, assume="0<=x0<1000").graph.find(op.Add)
    assert add.outputs[0].dtype == np.int32

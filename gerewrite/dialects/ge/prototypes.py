"""The ports and attributes of GE's operators. An operator that is not listed here is opaque.

`x?` is optional and `x*` dynamic. `a=1` is an attribute with a default, `a:[i]` a required one with
its kind, `a?t` one that may be absent, and `@body` a subgraph.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gerewrite.dialects.ge import attributes
from gerewrite.ir.attrs import freeze
from gerewrite.ir.node import Node
from gerewrite.ops.portable import Port

_CONV = "x filter bias? offset_w? -> y; strides:[i]"
_POOL = (
    "x -> y; ksize:[i] strides:[i] padding_mode='CALCULATED' pads=[0,0,0,0] data_format='NCHW' "
    "global_pooling=False ceil_mode=False"
)
_MATMUL = "x1 x2 bias? offset_w? -> y; transpose_x1=False transpose_x2=False offset_x=0"
_MASKS = "begin_mask=0 end_mask=0 ellipsis_mask=0 new_axis_mask=0 shrink_axis_mask=0"
_GATHER = "batch_dims=0 is_preprocessed=False negative_index_support=False"
_TOP_K = "x k -> values indices; sorted=True"

_TABLE = {
    "Data RefData AippData": "x? -> y; index=0",
    "Const Constant": "-> y; value?t",
    "FileConstant": "-> y; file_path='' file_id='' shape:[i] dtype:dt",
    "Variable": "x? -> y; index=0 value?t container='' shared_name=''",
    "NoOp": "->",
    "IdentityN": "x* -> y*",
    "Assign": "ref value -> ref; validate_shape=True use_locking=False",
    "AssignAdd": "ref value -> ref; use_locking=False",
    "ScatterUpdate": "var indices updates -> var; use_locking=False",
    "StopGradient": "x -> y",
    "Identity TensorMove Abs Neg Sqrt Reciprocal Erf Tanh Sigmoid Relu Square Rsqrt Relu6 Gelu FastGelu": "x -> y",
    "LogicalNot ZerosLike GlobalAveragePool": "x -> y",
    "Sin Cos Tan Atan Floor Ceil Round Sign Softplus Softsign HardSwish Mish": "x -> y",
    "Exp Log": "x -> y; base=-1.0 scale=1.0 shift=0.0",
    "Add Sub Mul Pow Div RealDiv FloorDiv Maximum Minimum": "x1 x2 -> y",
    "Equal Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr": "x1 x2 -> y",
    "AddN AccumulateNV2": "x* -> y; N:i",
    "Adds Muls": "x -> y; value:f",
    "Select": "condition x1 x2 -> y",
    "SelectV2": "condition then else -> result",
    "ClipByValue": "x clip_value_min clip_value_max -> y",
    "Cast": "x -> y; dst_type:i",
    "LeakyRelu": "x -> y; negative_slope=0.0",
    "PRelu": "x weight -> y",
    "GeluV2": "x -> y; approximate='none'",
    "Swish": "x -> y; scale=1.0",
    "MatMul": "x1 x2 bias? -> y; transpose_x1=False transpose_x2=False",
    "MatMulV2": _MATMUL,
    "MatMulV3": f"{_MATMUL} opImplMode=1",
    "BatchMatMul": "x1 x2 -> y; adj_x1=False adj_x2=False",
    "BatchMatMulV2": "x1 x2 bias? offset_w? -> y; adj_x1=False adj_x2=False offset_x=0",
    "GEMM": "a b c alpha beta -> y; transpose_a=False transpose_b=False",
    "MatrixInverse": "x -> y; adjoint=False",
    "Conv2D": f"{_CONV} pads:[i] dilations=[1,1,1,1] groups=1 data_format='NHWC' offset_x=0",
    "Conv2DV2": f"{_CONV} pads=[0,0,0,0] dilations=[1,1,1,1] groups=1 data_format='NCHW' offset_x=0 "
    "pad_mode='SPECIFIC' enable_hf32=False",
    "DepthwiseConv2D": f"{_CONV} dilations=[1,1,1,1] pads:[i] data_format='NHWC' offset_x=0",
    "Conv2DTranspose": f"input_size {_CONV} pads:[i] dilations=[1,1,1,1] groups=1 data_format='NHWC' "
    "output_padding=[0,0,0,0] offset_x=0",
    "BiasAdd": "x bias -> y; data_format='NHWC'",
    "MaxPool AvgPool": "x -> y; ksize:[i] strides:[i] padding:s data_format='NHWC'",
    "MaxPoolV3": _POOL,
    "AvgPoolV2": f"{_POOL} exclusive=True divisor_override=0",
    "BatchNorm": "x scale offset mean? variance? -> y batch_mean batch_variance reserve_space_1 "
    "reserve_space_2 reserve_space_3; epsilon=1e-4 data_format='NHWC' is_training=True",
    "BNInference": "x mean variance momentum scale? offset? -> y; epsilon=1e-5 use_global_stats=True mode=1",
    "LayerNorm": "x gamma beta -> y mean variance; begin_norm_axis=0 begin_params_axis=0 epsilon=1e-7",
    "LayerNormV3": "x gamma beta -> y mean rstd; begin_norm_axis=0 begin_params_axis=0 epsilon=1e-5",
    "LayerNormV4": "x normalized_shape gamma? beta? -> y mean rstd; epsilon=1e-5",
    "RmsNorm": "x gamma -> y rstd; epsilon=1e-6",
    "AddRmsNorm": "x1 x2 gamma -> y rstd x; epsilon=1e-6",
    "SoftmaxV2": "x -> y; axes=[-1] half_to_float=False",
    "LogSoftmaxV2": "logits -> logsoftmax; axes=[-1]",
    "Reshape": "x shape -> y; axis=0 num_axes=-1",
    "Flatten": "x -> y; axis=1",
    "FlattenV2": "x -> y; axis=1 end_axis=-1",
    "Squeeze": "x -> y; axis=[]",
    "Unsqueeze": "x -> y; axes=[]",
    "SqueezeV3": "x axes? -> y",
    "UnsqueezeV3": "x axes -> y",
    "ExpandDims": "x axis -> y",
    "Shape Size": "x -> y; dtype=3",
    "Transpose": "x perm -> y",
    "TransposeD": "x -> y; perm:[i]",
    "TransData": "src -> dst; src_format:s dst_format:s src_subformat=0 dst_subformat=0 groups=1",
    "Concat": "concat_dim x* -> y; N=1",
    "ConcatV2": "x* concat_dim -> y; N=1",
    "ConcatD ConcatV2D": "x* -> y; concat_dim:i N=1",
    "Split": "split_dim x -> y*; num_split:i",
    "SplitD": "x -> y*; split_dim:i num_split:i",
    "SplitV": "x size_splits split_dim -> y*; num_split:i",
    "SplitVD": "x -> y*; size_splits:[i] split_dim:i num_split:i",
    "Pack": "x* -> y; axis=0 N=1",
    "Unpack": "x -> y*; num:i axis=0",
    "Gather": f"x indices -> y; validate_indices=True {_GATHER}",
    "GatherV2": f"x indices axis -> y; {_GATHER}",
    "GatherV2D": "x indices -> y; axis:i",
    "GatherElements": "x index -> y; dim=0",
    "GatherNd": "x indices -> y; negative_index_support=False",
    "Slice": "x offsets size -> y",
    "SliceD": "x -> y; offsets:[i] size:[i]",
    "StridedSlice": f"x begin end strides -> y; {_MASKS}",
    "StridedSliceD": f"x -> y; begin:[i] end:[i] strides:[i] {_MASKS}",
    "StridedSliceV2": f"x begin end axes? strides? -> y; {_MASKS}",
    "Tile": "x multiples -> y",
    "TileD": "x -> y; multiples:[i]",
    "BroadcastTo Expand": "x shape -> y",
    "Fill": "dims value -> y",
    "Range": "start limit delta -> y",
    "Pad": "x paddings -> y",
    "PadV3": "x paddings constant_values? -> y; mode='constant' paddings_contiguous=True",
    "OneHot": "x depth on_value off_value -> y; axis=-1",
    "ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd": "x axes -> y; keep_dims=False noop_with_empty_axes=True",
    "ReduceSumD": "x -> y; axes:[i] keep_dims=False",
    "ReduceMeanD": "x -> y; axes:[i] keep_dims=False noop_with_empty_axes=False",
    "ArgMaxV2": "x dimension -> y; dtype?dt",
    "TopKV2": f"{_TOP_K} dim=-1 largest=True",
    "TopK": f"{_TOP_K} largest=True dim=-1",
    "Cumsum": "x axis -> y; exclusive=False reverse=False",
    "If": "cond input* -> output*; @then_branch @else_branch",
    "Case": "branch_index input* -> output*; @branches*",
    "While": "input* -> output*; @cond @body parallel_iterations=10",
    "For": "start limit delta input* -> output*; @body",
    "PartitionedCall": "args* -> output*; @f config='' config_proto='' executor_type=''",
    "Switch": "data pred -> output_false output_true",
    "Merge": "x* -> y value_index",
}
STATEFUL = frozenset({"RefData", "Variable", "Assign", "AssignAdd", "ScatterUpdate"})


@dataclass(frozen=True)
class Prototype:
    """One operator. `kinds` has every attribute, in declared order."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    subgraphs: tuple[Port, ...]
    kinds: dict[str, str]
    defaults: dict[str, Any]
    required: tuple[str, ...]

    @classmethod
    def parse(cls, text: str) -> Prototype:
        """Read a row of the table."""
        ports, _, rest = text.partition(";")
        inputs, outputs = (tuple(map(Port.parse, side.split())) for side in ports.split("->"))
        subgraphs = tuple(Port.parse(word[1:]) for word in rest.split() if word.startswith("@"))
        kinds, defaults, required = {}, {}, []
        for name, mark, detail in re.findall(r"(\w+)([=:?])(\S+)", rest):
            if mark == "=":
                defaults[name] = freeze(ast.literal_eval(detail))
            kinds[name] = str(attributes.kind_of(defaults[name])) if mark == "=" else detail
            required += [name] * (mark == ":")
        return cls(inputs, outputs, subgraphs, kinds, defaults, tuple(required))

    @property
    def is_variadic(self) -> bool:
        """Whether it takes any number of inputs."""
        return any(port.variadic for port in self.inputs)


def expand(ports: Sequence[Port], count: int, separator: str = "", first: int = 0) -> list[Port]:
    """The ports of a node that has `count` of them: a dynamic `x` becomes `x0`, `x1`, and so on."""
    repeats = range(first, first + max(count - len(ports) + 1, 0))
    return [
        each
        for port in ports
        for each in ([Port(f"{port.name}{separator}{k}") for k in repeats] if port.variadic else [port])
    ]


PROTOTYPES = {
    name: prototype for names, row in _TABLE.items() for prototype in [Prototype.parse(row)] for name in names.split()
}


def prototype_of(node: Node) -> Prototype | None:
    """A node's prototype. A custom operator has none, even if GE has an operator of its name."""
    return None if node.domain else PROTOTYPES.get(node.type)

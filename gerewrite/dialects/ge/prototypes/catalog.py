"""The ports and attributes of GE's operators: those that gerewrite knows, and those that the user has loaded.

In the table `x?` is optional and `x*` dynamic. `a=1` is an attribute with a default, `a:[i]` a required one with
its kind, `a?t` one that may be absent, and `@body` a subgraph.
"""

from __future__ import annotations

import ast
import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gerewrite import registrations
from gerewrite.dialects.ge import attributes
from gerewrite.ir.attrs import freeze
from gerewrite.ir.desc import DType
from gerewrite.ir.node import Node
from gerewrite.ops.portable import Port

Default: TypeAlias = "bool | int | float | str | DType | list[Default]"

_CONV = "x filter bias? offset_w? -> y; strides:[i]"
_POOL = (
    "x -> y; ksize:[i] strides:[i] padding_mode='CALCULATED' pads=[0,0,0,0] data_format='NCHW' "
    "global_pooling=False ceil_mode=False"
)
_MATMUL = "x1 x2 bias? offset_w? -> y; transpose_x1=False transpose_x2=False offset_x=0"
_MASKS = "begin_mask=0 end_mask=0 ellipsis_mask=0 new_axis_mask=0 shrink_axis_mask=0"
_GATHER = "batch_dims=0 is_preprocessed=False negative_index_support=False"
_TOP_K = "x k -> values indices; sorted=True"
_MASKED = "pse_shift? atten_mask? actual_seq_lengths?"
_QUANTISED_CACHE = (
    "dequant_scale1? quant_scale1? dequant_scale2? quant_scale2? quant_offset2? antiquant_scale? antiquant_offset? "
    "block_table?"
)
_GROUPS = "num_groups:i data_format='NHWC'"
_HEADS = "input_layout='BSH' num_key_value_heads=0"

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
    "LogicalNot ZerosLike OnesLike GlobalAveragePool": "x -> y",
    "Sin Cos Tan Atan Floor Ceil Round Sign Softplus Softsign HardSwish Mish": "x -> y",
    "Exp Log": "x -> y; base=-1.0 scale=1.0 shift=0.0",
    "Add Sub Mul Pow Div RealDiv FloorDiv Maximum Minimum": "x1 x2 -> y",
    "Equal NotEqual Less LessEqual Greater GreaterEqual LogicalAnd LogicalOr": "x1 x2 -> y",
    "AddN AccumulateNV2": "x* -> y; N:i",
    "Adds Muls": "x -> y; value:f",
    "Select": "condition x1 x2 -> y",
    "SelectV2": "condition then else -> result",
    "ClipByValue ClipByValueV2": "x clip_value_min clip_value_max -> y",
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
    "IsNan Invert MatrixDeterminant": "x -> y",
    "Mod FloorMod": "x1 x2 -> y",
    "Elu": "x -> y; alpha=1.0 scale=1.0 input_scale=1.0",
    "HardSigmoid": "input_x -> output_y; alpha=0.16666666 beta=0.5",
    "NonZero": "x -> y; transpose=False dtype?dt",
    "Einsum": "x* -> y; equation:s N:i",
    "Trilu": "x k? -> y; upper=0",
    "TensorScatterUpdate": "x indices updates -> y",
    "ScatterElements": "data indices updates -> y; axis=0 reduction='none'",
    "DepthToSpace": "x -> y; block_size:i mode='DCR' data_format='NHWC'",
    "InstanceNorm": "x gamma beta -> y mean variance; data_format='NDHWC' epsilon=1e-6",
    "LRN": "x -> y; depth_radius=5 bias=1.0 alpha=1.0 beta=0.5 norm_region='ACROSS_CHANNELS'",
    "Conv3D": f"{_CONV} pads:[i] dilations=[1,1,1,1,1] groups=1 data_format='NDHWC' offset_x=0",
    "Conv2DBackpropInputD": "filter out_backprop -> y; input_size:[i] strides:[i] pads:[i] dilations=[1,1,1,1] "
    "groups=1 data_format='NHWC'",
    "Resize": "x roi? scales? sizes? -> y; coordinate_transformation_mode='half_pixel' cubic_coeff_a=-0.75 "
    "exclude_outside=0 extrapolation_value=0.0 mode='nearest' nearest_mode='round_prefer_floor'",
    "ResizeNearestNeighborV2": "x size -> y; align_corners=False half_pixel_centers=False scales=[0.0,0.0]",
    "ArgMaxD": "x -> y; dimension:i dtype?dt",
    "Eltwise": "x* -> y; N:i mode=1 coeff?[f]",
    "Pooling": "x -> y; mode=0 global_pooling=False window=[1,1] stride=[1,1] pad=[0,0,0,0] dilation=[1,1,1,1] "
    "ceil_mode=0 data_format='NCHW'",
    "FullyConnection": "x w b? offset_w? -> y; num_output:i transpose=False axis=1 offset_x=0",
    "PlaceHolder": "x? -> y; peerIndex=0 parentId='' parentOpType='' anchorIndex=0",
    "End": "x -> y; peerIndex=0 parentOpType=''",
    "If": "cond input* -> output*; @then_branch @else_branch",
    "Case": "branch_index input* -> output*; @branches*",
    "While": "input* -> output*; @cond @body parallel_iterations=10",
    "For": "start limit delta input* -> output*; @body",
    "PartitionedCall": "args* -> output*; @f config='' config_proto='' executor_type=''",
    "Switch": "data pred -> output_false output_true",
    "Merge": "x* -> y value_index",
    "BNInfer": "x scale offset mean variance -> y; epsilon:f",
    "GroupNorm": f"x gamma beta -> y mean variance; {_GROUPS} eps=1e-4 is_training=True",
    "GroupNormV2": f"x gamma beta -> y mean rstd; {_GROUPS} eps=1e-5 is_training=True",
    "MaxPoolWithArgmaxV1": "x -> y argmax; ksize:[i] strides:[i] pads:[i] dtype=3 dilation=[1,1,1,1] ceil_mode=False",
    "AdaptiveAvgPool2d": "x -> y; output_size:[i]",
    "MaskedFill": "x mask value -> y",
    "AxpyV2": "x1 x2 alpha -> y",
    "Triu Tril": "x -> y; diagonal=0",
    "ReduceAll ReduceAny": "x axes -> y; keep_dims=False",
    "ReverseV2": "x axis -> y",
    "IndexByTensor": "x indices* -> y; indices_mask=[]",
    "GemmaRmsNorm": "x gamma -> y rstd; epsilon=1e-6",
    "InplaceAddRmsNorm": "x1 x2 gamma -> x1 rstd x2; epsilon=1e-6",
    "AddRmsNormCast": "x1 x2 gamma -> y1 y2 rstd x; epsilon=1e-6",
    "AddRmsNormQuant": "x1 x2 gamma scales1 scales2? zero_points1? zero_points2? beta? -> y1 y2 x; axis=-1 "
    "epsilon=1e-6 div_mode=True dst_type=2",
    "AddLayerNorm": "x1 x2 gamma beta bias? -> y mean rstd x; epsilon=1e-5 additional_output=False",
    "SwiGlu": "x -> y; dim=-1",
    "GeGluV2": "x -> y gelu; dim=-1 approximate=1 activate_left=False",
    "RotaryMul": "x r1 r2 -> y",
    "RotaryPositionEmbedding": "x cos sin -> y; mode=0",
    "ApplyRotaryPosEmb": "query key cos sin -> query key; layout=1 rotary_mode='half'",
    "Scatter": "var indices updates -> var; reduce:s axis=-1",
    "ScatterNdUpdate ScatterNdAdd ScatterNdMax ScatterNdMin": "var indices updates -> var; use_locking=False",
    "AscendQuant": "x -> y; scale:f offset:f sqrt_mode=False round_mode='Round' dst_type=2",
    "AscendQuantV2": "x scale offset? -> y; sqrt_mode=False round_mode='round' dst_type=2 axis=-1",
    "AscendDequant": "x deq_scale -> y; sqrt_mode=False relu_flag=False dtype=0",
    "DynamicQuant": "x smooth_scales? group_index? -> y scale; dst_type=2",
    "QuantBatchMatmulV3": "x1 x2 scale offset? bias? pertoken_scale? -> y; dtype:i transpose_x1=False "
    "transpose_x2=False group_size=0",
    "WeightQuantBatchMatmulV2": "x weight antiquant_scale antiquant_offset? quant_scale? quant_offset? bias? -> y; "
    "transpose_x=False transpose_weight=False antiquant_group_size=0 dtype=-1 inner_precise=0",
    "HcomAllReduce": "x -> y; reduction:s group:s fusion=1 fusion_id=-1",
    "PromptFlashAttention": f"query key value {_MASKED} actual_seq_lengths_kv? deq_scale1? quant_scale1? deq_scale2? "
    "quant_scale2? quant_offset2? -> attention_out; num_heads:i scale_value=1.0 pre_tokens=214748647 next_tokens=0 "
    f"{_HEADS} sparse_mode=0 inner_precise=1",
    "IncreFlashAttention": f"query key* value* {_MASKED} {_QUANTISED_CACHE} kv_padding_size? -> attention_out; "
    f"num_heads:i scale_value=1.0 {_HEADS} block_size=0 inner_precise=1",
    "FusedInferAttentionScore": f"query key* value* {_MASKED} actual_seq_lengths_kv? {_QUANTISED_CACHE} "
    "query_padding_size? kv_padding_size? key_antiquant_scale? key_antiquant_offset? value_antiquant_scale? "
    "value_antiquant_offset? key_shared_prefix? value_shared_prefix? actual_shared_prefix_len? query_rope? key_rope? "
    "key_rope_antiquant_scale? dequant_scale_query? learnable_sink? q_start_idx? kv_start_idx? "
    "-> attention_out softmax_lse; num_heads:i scale=1.0 pre_tokens=2147483647 next_tokens=2147483647 "
    f"{_HEADS} sparse_mode=0 inner_precise=1 block_size=0 antiquant_mode=0 softmax_lse_flag=False "
    "key_antiquant_mode=0 value_antiquant_mode=0 query_quant_mode=0 pse_type=0 out_dtype=0",
}
# The operators of the table that hold state, write to an input, or talk to other devices or to other parts of a graph.
STATEFUL = frozenset(
    "RefData Variable Assign AssignAdd ScatterUpdate InplaceAddRmsNorm ApplyRotaryPosEmb Scatter ScatterNdUpdate "
    "ScatterNdAdd ScatterNdMax ScatterNdMin HcomAllReduce PlaceHolder End".split()
)


@dataclass(frozen=True)
class Prototype:
    """The ports and attributes of one GE operator. `kinds` has every attribute, in declared order."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    subgraphs: tuple[Port, ...]
    kinds: dict[str, str]
    defaults: dict[str, Default]
    required: tuple[str, ...]

    def __post_init__(self) -> None:
        # Nodes share the defaults, so their lists must not change.
        self.defaults.update({name: freeze(value) for name, value in self.defaults.items()})

    @property
    def is_variadic(self) -> bool:
        """Whether it takes any number of inputs."""
        return any(port.variadic for port in self.inputs)


def _parse_row(row: str) -> Prototype:
    ports, _, rest = row.partition(";")
    inputs, outputs = (tuple(map(Port.parse, side.split())) for side in ports.split("->"))
    subgraphs = tuple(Port.parse(word[1:]) for word in rest.split() if word.startswith("@"))
    kinds, defaults, required = {}, {}, []
    for name, mark, detail in re.findall(r"(\w+)([=:?])(\S+)", rest):
        if mark == "=":
            defaults[name] = ast.literal_eval(detail)
            kinds[name] = str(attributes.kind_of(defaults[name]))
        else:
            kinds[name] = detail
        if mark == ":":
            required.append(name)
    return Prototype(inputs, outputs, subgraphs, kinds, defaults, tuple(required))


def expand(ports: Sequence[Port], count: int) -> list[Port]:
    """The ports of a node that has `count` of them: a dynamic `x` becomes `x0`, `x1`, and so on.

    Several dynamic ports get equal shares. Where they cannot, the ports are unknown, and none are returned.
    """
    dynamic = sum(port.variadic for port in ports)
    if not dynamic:
        return list(ports)
    fixed = len(ports) - dynamic
    share, left_over = divmod(max(count - fixed, 0), dynamic)
    if left_over:
        return []
    expanded: list[Port] = []
    for port in ports:
        if port.variadic:
            expanded += [Port(f"{port.name}{number}") for number in range(share)]
        else:
            expanded.append(port)
    return expanded


# The operators that gerewrite knows. Spellings and meanings are written against these prototypes.
PROTOTYPES = {name: _parse_row(row) for names, row in _TABLE.items() for name in names.split()}
# Those of `load_prototypes`, and those of the CANN install. They say nothing of what an operator computes.
LOADED: dict[str, Prototype] = {}
_installed: Mapping[str, Prototype] = {}


def use_installed(prototypes: Mapping[str, Prototype]) -> None:
    """Take these for the prototypes of the install."""
    global _installed
    if prototypes is not _installed:
        _installed = prototypes
        registrations.note_change()


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Forget, after the block, the prototypes that were loaded in it."""
    before = dict(LOADED)
    try:
        yield
    finally:
        LOADED.clear()
        LOADED.update(before)
        registrations.note_change()


def declared(type: str) -> Prototype | None:
    """An operator's prototype: the user's if there is one, and else ours."""
    return LOADED.get(type) or _installed.get(type) or PROTOTYPES.get(type)


def declared_types() -> list[str]:
    """The operators that have a prototype."""
    return sorted({*PROTOTYPES, *_installed, *LOADED})


def prototype_of(node: Node) -> Prototype | None:
    """A node's prototype. A custom operator has none, even if GE has an operator of its name."""
    return None if node.domain else declared(node.type)


def known_prototype_of(node: Node) -> Prototype | None:
    """Our own prototype of a node, if gerewrite knows its operator."""
    return None if node.domain else PROTOTYPES.get(node.type)

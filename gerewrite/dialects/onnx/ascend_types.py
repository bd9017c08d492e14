"""The operators that GE's importer accepts in an ONNX model, although the standard has none of them.

Each is a GE operator under another name, so an equal GE node gives its types and its meaning.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gerewrite.dialects.onnx.ascend_opsets import OPSETS, why_refused
from gerewrite.dialects.twins import Twin
from gerewrite.errors import SpellingError, plural
from gerewrite.ir import edits
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import Facts, TensorDesc
from gerewrite.ir.internals import attrs_of, inputs_of, state_of, type_fault_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Operator
from gerewrite.ir.value import Value
from gerewrite.ops.portable import Inapplicable, Mismatch


class Row(NamedTuple):
    """What is known of one type. Without `ge_type`, only that the importer accepts it."""

    ge_type: str | None = None
    # How many inputs it may have, and how many outputs it has.
    inputs: Sequence[int] = range(0)
    outputs: int = 1
    # The attributes that mean what GE's of the same name do, each with the importer's default.
    attrs: Mapping[str, Any] = {}
    # Those of them that the importer does not read, and those without which it fails.
    ignored: tuple[str, ...] = ()
    required: tuple[str, ...] = ()


_WEIGHT_QUANT = {"transpose_x": False, "transpose_weight": False, "antiquant_group_size": 0, "dtype": -1}
_QUANT = {"scale": 0.0, "offset": 0.0, "sqrt_mode": False, "round_mode": "Round", "dst_type": "INT8"}
_GEGLU = {"dim": -1, "approximate": 1, "activate_left": False}
_ATTENTION = {
    "num_heads": 0, "input_layout": "", "scale_value": 1.0, "pre_tokens": 0, "next_tokens": 0,
    "num_key_value_heads": 0, "sparse_mode": 0, "inner_precise": 1,
}  # fmt: skip
ROWS = {
    **{type: Row() for _, type in OPSETS},
    "AscendQuant": Row("AscendQuant", [1], 1, _QUANT),
    "AscendDequant": Row("AscendDequant", [2], 1, {"sqrt_mode": False, "relu_flag": False, "dtype": 0}),
    "BatchMatMul": Row("BatchMatMul", [2]),
    "QuantBatchMatMul": Row(
        "QuantBatchMatmulV3", range(3, 7), 1, {"dtype": 1, "transpose_x1": False, "transpose_x2": False}
    ),
    "WeightQuantBatchMatmulV2": Row("WeightQuantBatchMatmulV2", range(3, 8), 1, _WEIGHT_QUANT),
    "NPUWeightQuantBatchMatmulV2": Row("WeightQuantBatchMatmulV2", range(3, 8), 1, _WEIGHT_QUANT),
    "NPUFastGelu": Row("FastGelu", [1]),
    "NPUGeluV2": Row("GeluV2", [1], 1, {"approximate": "none"}),
    "NPUMish": Row("Mish", [1]),
    "NPUGeglu": Row("GeGluV2", [1], 2, _GEGLU, ignored=tuple(_GEGLU)),
    "NPURmsNorm": Row("RmsNorm", [2], 2, {"epsilon": 1e-6}, ignored=("epsilon",)),
    "NPUAddRmsNorm": Row("AddRmsNorm", [3], 3, {"epsilon": 1e-6}, ignored=("epsilon",)),
    "NPURotaryMul": Row("RotaryMul", [3]),
    # The importer connects its optional inputs in groups.
    "NPUPromptFlashAttention": Row(
        "PromptFlashAttention", [3, 5, 7, 9, 12], 1, _ATTENTION, required=("num_heads", "input_layout")
    ),
    "NPUAscendQuantV2": Row("AscendQuantV2", [2, 3], 1, {"axis": -1}),
    "NPUDynamicQuant": Row("DynamicQuant", range(1, 4), 2),
}
# These take every tensor to be NCHW.
_CHANNELS_FIRST = ("AscendQuant", "AscendDequant")


def row_of(type: str, domain: str) -> Row | None:
    """What is known of a type in a domain, if it is one of these."""
    return ROWS[type] if (domain, type) in OPSETS else None


def check(node: Node, inputs: Sequence[Facts | None]) -> Iterator[tuple[str, int | None, str]]:
    """A node's faults of arity, and of the kinds of its attributes."""
    row = ROWS[node.type]
    if row.ge_type is None:
        return
    if len(inputs) > row.inputs[-1]:
        yield "arity", None, f"it has {plural(len(inputs), 'input')}, but takes at most {row.inputs[-1]}"
    elif len(inputs) > row.inputs[0] and len(inputs) not in row.inputs:
        yield "arity", None, f"it has {len(inputs)} inputs, but takes {' or '.join(map(str, row.inputs))}"
    if len(node.outputs) > row.outputs:
        yield "arity", None, f"it cannot have {plural(len(node.outputs), 'output')}"
    for port in range(row.inputs[0]):
        if port >= len(inputs) or inputs[port] is None:
            yield "unconnected", port, "it is required, but has no producer"
    for name, value in attrs_of(node).items():
        # ONNX holds a flag as an integer.
        kind = int if isinstance(row.attrs.get(name), int) else type(row.attrs.get(name, value))
        if not isinstance(value, kind):
            yield f"attribute {name}", None, f"the attribute {name!r} must be {kind.__name__}, not {value!r:.60}"


def missing_attributes(node: Node) -> list[str]:
    """Those that the published plugin needs. That source is of unknown date, so to lack one is no violation."""
    return [name for name in ROWS[node.type].required if name not in attrs_of(node)]


def ignored_attributes(node: Node) -> str | None:
    """Which of a node's attributes the importer would replace with its default, in words."""
    row, stored = ROWS[node.type], attrs_of(node)
    given = [name for name in row.ignored if isinstance(stored.get(name), int | float)]
    lost = [name for name in given if np.float32(stored[name]) != np.float32(row.attrs[name])]
    if not lost:
        return None
    return "ignores " + " and ".join(f"{name}={stored[name]:g}, and takes {row.attrs[name]:g}" for name in lost)


def add(
    builder: GraphBuilder, operator: Operator, opset: int, inputs: Sequence[Value | None], attrs: Mapping[str, Any]
) -> Node:
    """Add a node of one of these types to an ONNX graph."""
    if refusal := why_refused(operator.name, operator.domain, opset):
        raise SpellingError(refusal)
    row = ROWS[operator.name]
    stored = dict(attrs)
    for name, value in attrs.items():
        if isinstance(value, np.dtype):
            raise SpellingError(
                f"the {name} of {operator.name} is given as GE's importer reads it, not as a NumPy dtype"
            )
        if isinstance(value, int) and isinstance(row.attrs.get(name), float):
            stored[name] = float(value)
    node = builder.node(operator.name, inputs, stored, builder.outputs or row.outputs, operator.domain)
    if ignored := ignored_attributes(node):
        state_of(builder.graph).note(f"of {node.type}, GE's own importer, as in atc, {ignored}")
    return node


def add_in_ge(node: Node, builder: GraphBuilder, operands: Sequence[Value | None]) -> Node:
    """Add the GE node that this one stands for. Raises `Inapplicable` if that is not known."""
    row, stored = ROWS[node.type], attrs_of(node)
    if row.ge_type is None or not stored.keys() <= row.attrs.keys() or missing_attributes(node):
        raise Inapplicable("it is not known what GE's importer makes of its attributes")
    if any(check(node, [None if value is None else Facts() for value in inputs_of(node)])):
        raise Inapplicable("it is malformed")
    attrs = {name: type(default)(stored.get(name, default)) for name, default in row.attrs.items()}
    if attrs.pop("dst_type", "INT8").strip() != "INT8":
        raise Inapplicable("it is not for int8")
    # torch_npu leaves an optional input out by making it empty.
    required = row.inputs[0]
    optional = [None if value is None or value.shape == (0,) else value for value in operands[required:]]
    added, _ = builder.build(Operator(row.ge_type, "ge"), [*operands[:required], *optional], attrs)
    if node.type in _CHANNELS_FIRST:
        edits.set_input_descs(added, {0: TensorDesc(format="NCHW")})
    return added


def twin_of(node: Node) -> Twin | None:
    """None if the node's meaning is not known."""
    types = [None if value is None else Facts(value.dtype, value.shape) for value in inputs_of(node)]
    try:
        return Twin.of(node, types, functools.partial(add_in_ge, node))
    except Inapplicable:
        return None


def infer(node: Node) -> Sequence[Facts]:
    """The facts of a node's outputs."""
    twin = twin_of(node)
    if twin is None:
        return ()
    results = [facts._replace(format=None) for facts in twin.results()]
    if (fault := type_fault_of(twin.node)) is not None:
        raise Mismatch(fault)
    return results

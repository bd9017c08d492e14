"""The Caffe dialect. Its layers can be matched and evaluated, but none can be built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from gerewrite.dialects.caffe.declarations import CaffeDeclarations
from gerewrite.dialects.caffe.layers import MEANINGS, Layer
from gerewrite.dialects.table import Table, TableDialect
from gerewrite.errors import SpellingError
from gerewrite.ir.builder import ROLES, GraphBuilder
from gerewrite.ir.desc import DType, Facts, stated_facts
from gerewrite.ir.internals import attrs_of, desc_of, file_attrs_of, inputs_of
from gerewrite.ir.node import Node, Origin
from gerewrite.ir.operator import Call, Operator
from gerewrite.ir.tensor import ComputedTensor, Tensor
from gerewrite.ir.value import Value, detached_const

TABLE = Table(CaffeDeclarations())
# Layers of unknown meaning whose result has the type of their input.
_SAME_TYPE = frozenset({"Clip", "Exp", "Log", "MVN", "Normalize", "ShuffleChannel", "Swish", "Threshold"})


for _name, _type in {"Sigmoid": "Sigmoid", "Tanh": "TanH", "Abs": "AbsVal", "Identity": "Dropout"}.items():
    TABLE.reads(_name, _type)(lambda node: Call(inputs_of(node), {}))
TABLE.reads("Relu", "ReLU")(lambda node: None if Layer(node).get("negative_slope") else Call(inputs_of(node), {}))
TABLE.reads("LeakyRelu", "ReLU")(
    lambda node: Call(inputs_of(node), {"alpha": slope}) if (slope := Layer(node).get("negative_slope")) else None
)
TABLE.reads("Softmax", "Softmax")(lambda node: Call(inputs_of(node), {"axis": Layer(node).get("axis", 1)}))
TABLE.reads("Concat", "Concat")(
    lambda node: Call(inputs_of(node), {"axis": Layer(node).get("axis", Layer(node).get("concat_dim", 1))})
)
TABLE.reads("Data", "Data Input")(lambda node: Call((), {}) if node.is_input else None)
TABLE.writes("Const")(lambda b, *, value: b.const(value))


@TABLE.reads("Add", "Eltwise")
def _read_eltwise(node: Node) -> Call | None:
    is_sum = Layer(node).get("operation", "SUM") == "SUM" and "eltwise_param.coeff" not in attrs_of(node)
    return Call(inputs_of(node), {}) if is_sum else None


@TABLE.reads("Conv", "Convolution")
def _read_convolution(node: Node) -> Call | None:
    """The blobs are seen as constant inputs."""
    layer = Layer(node)
    filters, *bias = attrs_of(node)["blobs"]
    if layer.get("axis", 1) != 1 or bool(bias) != bool(layer.get("bias_term", True)):
        return None
    count = len(filters.shape) - 2
    attrs = {
        f"{key}s": layer.per_axis(key, key, count, default)
        for key, default in (("stride", 1), ("pad", 0), ("dilation", 1))
    }
    vectors = [ComputedTensor(each.dtype, filters.shape[:1], lambda each=each: each.array().ravel()) for each in bias]  # type: ignore[misc]
    weights = [detached_const(node.graph, each) for each in (filters, *vectors)]
    return Call([*inputs_of(node), *weights], {**attrs, "pads": attrs["pads"] * 2, "group": layer.get("group", 1)})


class CaffeDialect(TableDialect):
    """Implements `Dialect`."""

    name = "caffe"
    names_values = True
    table = TABLE
    # Caffe has no opsets.
    opset = None
    ir_version = None

    def scratch(self) -> CaffeDialect:
        return CaffeDialect()

    def stored_origin(self, node: Node) -> Origin | None:
        return None

    def decode_attrs(self, node: Node) -> dict[str, Any]:
        return dict(file_attrs_of(node))

    def tensor(self, node: Node) -> Tensor | None:
        return attrs_of(node).get("value")

    def stream_id(self, node: Node) -> int:
        return 0 if node.is_operator else -1

    def input_name(self, node: Node, index: int) -> str | None:
        return ""

    def is_stateful(self, node: Node) -> bool:
        return node.is_operator and self.meaning(node) is None

    def meaning(self, node: Node) -> Callable[..., Any] | None:
        return None if self.is_opaque(node) else MEANINGS.get(node.type)

    def infer(self, node: Node, inputs: Sequence[Facts | None]) -> Sequence[Facts]:
        if node.type == "Input":
            return [stated_facts(desc_of(value)) for value in node.outputs]
        if not inputs or inputs[0] is None:
            return ()
        return [inputs[0]] if node.type in _SAME_TYPE else self.infer_by_meaning(node, inputs)

    def definition(self, node: Node) -> Mapping[str, Any] | None:
        return None

    def required(self, node: Node) -> Sequence[str]:
        return ()

    def dtype_code(self, dtype: DType) -> int:
        return dtype.num

    def printed(self, node: Node) -> tuple[list[str], dict[str, Any]]:
        return [], {
            key: value for key, value in attrs_of(node).items() if "filler" not in key and not key.startswith("param.")
        }

    def weight_fault(self, node: Node) -> str | None:
        return None

    def reads_constants(self, node: Node) -> bool:
        return False

    def check(self, node: Node, inputs: Sequence[Facts | None]) -> Iterable[tuple[str, int | None, str]]:
        if node.is_output:
            return
        if not inputs and node.type in MEANINGS:
            # Every layer that has a meaning takes an input.
            inputs = [None]
        for index, facts in enumerate(inputs):
            if facts is None:
                yield "unconnected", index, "it is required, but has no producer"

    def _native(self, builder: GraphBuilder, op: Operator, inputs: list[Value | None], attrs: dict[str, Any]) -> Node:
        if op.name not in ROLES:
            raise SpellingError("no layer can be added to a Caffe network; convert it to ONNX first")
        return builder.node(op.name, inputs, attrs, int(op.name != "NetOutput"))

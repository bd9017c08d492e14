"""The target `ascend`. For an ONNX model, it is what atc's importer takes."""

from __future__ import annotations

import shlex

import numpy as np

from gerewrite import Context, Graph, Node, Objection, Target, Value, importer_objections, importer_opsets
from gerewrite_passes._ascend_kernels import SOC_VERSIONS
from gerewrite_passes.ascend import importer_rules, recurrent, resizes, windows
from gerewrite_passes.precision.intervals import holds_sizes

# The importer has plugins from opset 8 on, and atc's manual promises these.
_OLDEST, _DOCUMENTED = 8, range(11, 19)
# These only say how memory is read, or have a published kernel for float64.
_FLOAT64_IS_FINE = frozenset(
    "Cast Concat Constant Equal Flatten Gather GatherND Identity Less Mul Range Reshape ReverseSequence Shape Size "
    "Squeeze Trilu Unsqueeze".split()
)
# These have no published kernel for int64, or are the ones that Ascend's ModelZoo casts around.
_INT64_IS_SLOW = frozenset(
    "Div Pow PRelu ReduceL1 ReduceL2 ReduceLogSumExp ReduceMean ReduceSumSquare Shrink "
    "Add Equal Expand Less ScatterND Slice TopK".split()
)


def importer(node: Node) -> list[Objection]:
    """What the importer would refuse or misread. A GE graph does not pass through it."""
    return importer_objections(node) if node.graph.dialect == "onnx" else []


def ai_cpu(node: Node) -> Objection | None:
    """Advice on the dtypes in which a node leaves the AI Core."""
    x = node.inputs[0] if node.inputs and node.graph.dialect == "onnx" and not node.domain else None
    if x is None or x.dtype is None:
        return None
    if x.dtype == np.float64 and node.type not in _FLOAT64_IS_FINE:
        return Objection("in float64 it may fall to the AI CPU", "advice")
    if x.dtype == np.int64 and node.type in _INT64_IS_SLOW and not holds_sizes(node.outputs[0]):
        return Objection("in int64 it may fall to the AI CPU; see --pass int64_to_int32", "advice")
    return None


def choose_opset(graph: Graph) -> int | None:
    """The nearest opset at which the importer has the model's non-standard operators, which no rule could replace."""
    current = graph.opset or 0
    types = {node.type for node in graph.get_all_nodes() if not node.domain}
    registered = [opsets for type in types if (opsets := importer_opsets(type))]
    candidates = {*_DOCUMENTED, current} if _OLDEST <= current <= _DOCUMENTED[-1] else _DOCUMENTED
    return min(candidates, key=lambda opset: (sum(opset not in each for each in registered), abs(opset - current)))


def atc_command(graph: Graph, context: Context) -> list[str]:
    """How to compile the result."""
    if graph.dialect != "onnx":
        return []
    # An input with a default is a weight to atc.
    inputs = [value for value in graph.inputs if value.producer and "value" not in value.producer.attrs]
    shapes = shlex.quote(";".join(f"{value.name}:{','.join(map(str, _sizes(value)))}" for value in inputs))
    chip = shlex.quote(context.soc_version) if context.soc_version else '"$SOC_VERSION"'
    command = f"atc --framework=5 --model=MODEL.onnx --output=MODEL --soc_version={chip}"
    notes = ["The published source of atc's importer shows nothing against this model. Nothing has run on CANN."]
    if not context.soc_version:
        notes.append("Set SOC_VERSION to your chip, as `npu-smi info` names it, or say --soc-version.")
    if any(size < 0 for value in inputs for size in _sizes(value)):
        notes.append("Each -1 is a dynamic size. To compile for fixed ones, say --dim NAME=SIZE to gerewrite.")
    return [*notes, f"{command} --input_shape={shapes}" if inputs else command]


def _sizes(value: Value) -> list[int]:
    """GE writes -1 for an unknown size, and -2 for an unknown rank."""
    return [-2] if value.shape is None else [dim if isinstance(dim, int) else -1 for dim in value.shape]


TARGET = Target(
    "ascend",
    "Writes Ascend's fused operators, and only ONNX that atc's importer reads rightly",
    opset=_DOCUMENTED[-1],
    choose_opset=choose_opset,
    limits=[importer, ai_cpu],
    rules=[*importer_rules.RULES, *resizes.RULES, *recurrent.RULES, windows.split_large_pools],
    notes=atc_command,
    soc_versions=SOC_VERSIONS,
    caveat="This goes by the published source of atc's importer and kernels. Nothing here has run on CANN.",
)

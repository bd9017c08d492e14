"""The work of the stages that see to a model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from gerewrite.analysis.signature import output_names
from gerewrite.editing.checked_edit import checked_edit
from gerewrite.errors import ArgumentError, EditError, UsageError, suggest
from gerewrite.ir.desc import DType, TensorDesc, is_float, other_dtype
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import facts_of, input_nodes_of, live_producer, output_node_of
from gerewrite.ir.node import InPort
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS

# As atc spells them.
_ALIASES = {"fp16": "float16", "fp32": "float32", "bf16": "bfloat16"}


def dtype_named(name: Any) -> DType:
    """Read a NumPy dtype, or one of atc's names such as `FP16`."""
    if isinstance(name, str):
        name = name.lower().removeprefix("dt_")
    try:
        desc = TensorDesc.parse(_ALIASES.get(name, name)) if isinstance(name, str) else TensorDesc(name)
    except ArgumentError as error:
        raise UsageError(str(error)) from None
    if desc.dtype is None or desc.shape is not None:
        raise UsageError(f"{name!r} is not a dtype")
    return desc.dtype


def dtypes_by_name(given: object) -> dict[str, DType]:
    """Read a mapping from names to dtypes. One dtype for all gets the empty name."""
    if given is None:
        return {}
    named = given if isinstance(given, Mapping) else {"": given}
    return {name: dtype_named(dtype) for name, dtype in named.items()}


def number_inputs(graph: Graph) -> None:
    """Old GE files leave `index` out, and go by the order of the nodes."""
    nodes = input_nodes_of(graph)
    if len(nodes) > 1 and not any("index" in node.attrs for node in nodes):
        for index, node in enumerate(nodes):
            node.attrs["index"] = index


def choose_outputs(graph: Graph, names: Sequence[str]) -> bool:
    """Make these tensors, or the outputs of these nodes, the model's outputs. `node:1` is one output of a node."""
    if not names:
        return False
    values = list(dict.fromkeys(value for name in names for value in _named(graph, name)))
    for value in values:
        if graph.dialect == "onnx" and (value.dtype is None or value.shape is None):
            raise UsageError(
                f"an output of an ONNX model needs a dtype and a rank, and {value.name!r} is {facts_of(value)}"
            )
    graph.set_outputs(values)
    graph.prune()
    return True


def _named(graph: Graph, name: str) -> Sequence[Value]:
    stem, _, port = name.rpartition(":")
    try:
        return [graph.value(name)]
    except EditError as error:
        for node in graph.get_direct_nodes():
            if node.outputs and node.name == name:
                return node.outputs
            if node.name == stem and port.isdecimal() and int(port) < len(node.outputs):
                return [node.outputs[int(port)]]
        raise UsageError(f"cannot choose the output: {error}") from None


def set_dtypes(graph: Graph, inputs: Mapping[str, DType], outputs: Mapping[str, DType]) -> bool:
    """Put Casts at the boundary, so that the model takes and gives these dtypes.

    The name "" is every output, or every floating-point input.
    """
    if not inputs and not outputs:
        return False
    sources = {value.name: value for value in graph.inputs}
    if "" in inputs:
        every = {name: inputs[""] for name, value in sources.items() if is_float(value.dtype)}
        inputs = every | {name: dtype for name, dtype in inputs.items() if name}
    output = output_node_of(graph)
    names = output_names(graph)
    for side, wanted, known in (("input", inputs, list(sources)), ("output", outputs.keys() - {""}, names)):
        for name in wanted:
            if name not in known:
                raise UsageError(f"the model has no {side} {name!r}{suggest(name, known) or f'; it has {known}'}")
    try:
        with checked_edit(graph) as edit:
            for name, dtype in inputs.items():
                _retype_input(graph, sources[name], dtype)
            for port, (name, value) in enumerate(zip(names, graph.outputs, strict=False)):
                target = outputs.get(name, outputs.get(""))
                if output is not None and target is not None and other_dtype(value.dtype, target):
                    graph.insert(OPERATORS["Cast"], before=InPort(output, port), to=target)
            edit.require_valid("the model cannot take these dtypes")
    except EditError as error:
        raise UsageError(f"the model cannot take these dtypes: {error}") from None
    return True


def _retype_input(graph: Graph, value: Value, dtype: DType) -> None:
    node = live_producer(value)
    old = value.dtype
    if old is not None and old != dtype and value.is_read:
        graph.insert(OPERATORS["Cast"], after=value, to=old)
    value.dtype = dtype
    if (default := node.attrs.get("value")) is not None:
        node.attrs["value"] = default.astype(dtype)

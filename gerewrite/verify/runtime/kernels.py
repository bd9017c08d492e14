"""Whether the installed onnxruntime can still run a model whose opset has been raised."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import cast

import onnx

from gerewrite.dialects.onnx import attributes, function_bodies
from gerewrite.dialects.onnx.dialect import OnnxDialect
from gerewrite.dialects.onnx.tensors import write_type
from gerewrite.errors import GerewriteWarning, InvariantError, ReadError, SpellingError
from gerewrite.files.wire import Blobs
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, dialect_of, facts_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.verify.process import RunError
from gerewrite.verify.runtime import runtimes

# By an operator and the dtype of its first input, a model of one such node alone.
Probes = dict[tuple[str, str], onnx.ModelProto]


def probes_of(graph: Graph) -> Probes:
    """A probe for each kernel that the model needs at its present opset, as far as the dtypes are known."""
    probes: Probes = {}
    for node in _standard_nodes(graph):
        dtypes = [value.dtype for value in inputs_of(node) if value is not None]
        if dtypes and not node.subgraphs and all(dtype is not None for dtype in dtypes):
            key = node.type, str(dtypes[0])
            if key not in probes:
                with suppress(SpellingError):
                    probes[key] = _probe(node, graph.opset or 0)
    return probes


def require_support(graph: Graph, before: Probes, *, must_run: bool) -> None:
    """Refuse an opset at which the runtime lacks a kernel that it had `before`.

    One that it does not know at all is refused if the model `must_run`, and is else warned of.
    """
    opset = graph.opset or 0
    if runtimes.onnxruntime() is None:
        return
    if not _runs_opset(opset):
        newest = next((each for each in range(opset - 1, 6, -1) if _runs_opset(each)), None)
        advice = f"; the newest that it runs is {newest}" if newest else ""
        message = f"{runtimes.description()} cannot run opset {opset}{advice}"
        if must_run:
            raise InvariantError(f"{message}; --no-require-verified takes it unchecked")
        warnings.warn(message, GerewriteWarning, 3)
        return
    for (type, dtype), probe in probes_of(graph).items():
        if (type, dtype) in before and not _loads(probe) and _loads(before[type, dtype]):
            raise InvariantError(f"{runtimes.description()} has no {type} for {dtype} at opset {opset}")


def _standard_nodes(graph: Graph) -> Iterator[Node]:
    """The nodes of ONNX's own operators: in the model, and in each function with the types of its first call."""
    dialect = cast("OnnxDialect", dialect_of(graph))
    graphs, entered = [graph], set()
    while graphs:
        for node in graphs.pop().get_all_nodes():
            function = dialect.function(node)
            if function is None and node.is_operator and not node.domain:
                yield node
            elif function is not None and id(function) not in entered:
                entered.add(id(function))
                given = [None if value is None else facts_of(value) for value in inputs_of(node)]
                with suppress(ReadError, SpellingError):
                    graphs.append(function_bodies.of_call(dialect, node, function, given))


def _probe(node: Node, opset: int) -> onnx.ModelProto:
    model = _model(opset)
    proto = model.graph.node.add(op_type=node.type)
    for index, value in enumerate(inputs_of(node)):
        proto.input.append("" if value is None else f"x{index}")
        if value is not None:
            write_type(model.graph.input.add(name=f"x{index}").type, value.dtype, None)
    proto.output.extend(f"y{value.index}" for value in node.outputs)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in proto.output)
    schema = cast("OnnxDialect", dialect_of(node.graph)).schema(node)
    for name, held in attrs_of(node).items():
        kind = schema.kinds.get(name) if schema else None
        if kind is not None and attributes.kind_of(held, kind) == kind:
            attributes.encode(proto.attribute.add(), name, held, kind, Blobs(), lambda *graphs: None)
    return model


def _model(opset: int) -> onnx.ModelProto:
    imports = [onnx.helper.make_opsetid("", opset)]
    version = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    return onnx.ModelProto(ir_version=version, opset_import=imports, graph=onnx.GraphProto(name="probe"))


@functools.cache
def _runs_opset(opset: int) -> bool:
    model = _model(opset)
    model.graph.CopyFrom(onnx.parser.parse_graph("probe (float x) => (float y) { y = Identity(x) }"))
    return _loads(model)


def _loads(model: onnx.ModelProto) -> bool:
    try:
        runtimes.in_onnxruntime(model)
    except RunError:
        return False
    return True

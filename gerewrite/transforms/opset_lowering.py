"""What `set_opset` does on the way down."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import onnx

from gerewrite.dialects.onnx import ascend_opsets, calls, downgrades, schemas
from gerewrite.dialects.onnx.dialect import FUNCTIONS_IR, OVERLOADS_IR
from gerewrite.dialects.onnx.downgrades.calls import is_redefined
from gerewrite.dialects.onnx.function_graphs import onnx_dialect_of
from gerewrite.errors import SpellingError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, definition_of, desc_of, is_implicit, message_of, tensor_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.transforms.respelling import Respell, needed_outputs
from gerewrite.transforms.tidying import tidy

# The IR versions from which an initializer need not be an input, and a function may have defaults.
_INITIALIZERS_IR, _DEFAULTS_IR = 4, 9
# The opset that brought optionals, and those from which these operators pass on what is no tensor.
_OPTIONALS_SINCE = 15
_PASS_SINCE = {"sequence": {"If": 13, "Loop": 13, "Identity": 14}, "optional": {"If": 16, "Loop": 16, "Identity": 16}}
_MAKERS = {"sequence": ("SequenceConstruct", "SequenceEmpty", "SplitToSequence"), "optional": ("Optional",)}


def must_inline(function: onnx.FunctionProto, old: int, new: int) -> bool:
    """Whether a function cannot stay as it is."""
    needed = OVERLOADS_IR if function.overload else _DEFAULTS_IR if function.attribute_proto else FUNCTIONS_IR
    return _ir_version_of(new) < needed or any(is_redefined(type, old, new) for type in calls.standard_types(function))


def plans(graph: Graph, old: int, new: int) -> dict[Node, Respell]:
    """How to build each node that may have to change."""
    containers = _containers_in(graph)
    found: dict[Node, Respell] = {}
    for node in (node for each in (graph, *graph.get_all_subgraphs()) for node in each.topological_order()):
        if definition_of(node) is not None and definition_of(node).has_body:
            found[node] = functools.partial(_as_it_is, node)
        elif node.domain or is_implicit(node) or not is_redefined(node.type, old, new):
            continue
        elif onnx_dialect_of(graph).is_ascend_type(node):
            if refusal := ascend_opsets.why_refused(node.type, node.domain, new):
                found[node] = functools.partial(_refuse, refusal)
        elif node.is_const:
            found[node] = functools.partial(_as_initializer, node)
        elif refusal := _refusal(node, containers, old, new):
            found[node] = functools.partial(_refuse, refusal)
        else:
            found[node] = functools.partial(_lowered, node, old)
    return found


def set_ir_version(header: onnx.ModelProto, graph: Graph) -> None:
    """Lower it as far as the model allows. An import that nothing uses goes, since an old runtime may refuse it."""
    nodes = graph.get_all_nodes()
    calls.drop_unused_imports(header, (node.domain for node in nodes))

    # An operator of another domain may take a dtype that is newer than the opset.
    dtypes = {value.dtype for node in nodes for value in node.outputs if value.dtype and value.dtype.kind != "c"}
    opsets = range(max(graph.opset or 0, 9), onnx.defs.onnx_opset_version() + 1)
    opset = next((each for each in opsets if dtypes <= schemas.require("Cast", each).input_types[0][1]), opsets[-1])
    if "optional" in _containers_in(graph):
        opset = max(opset, _OPTIONALS_SINCE)
    needed = onnx.helper.find_min_ir_version_for(header.opset_import, ignore_unknown=True)
    header.ir_version = min(header.ir_version, max(needed, _ir_version_of(opset), _INITIALIZERS_IR))


def _ir_version_of(opset: int) -> int:
    return onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)], ignore_unknown=True)


def _containers_in(graph: Graph) -> list[str]:
    """Whether the model has sequences, and optionals. Inference knows nothing of such a value, not even that."""
    stated = (message_of(desc) for value in graph.inputs if (desc := desc_of(value)) is not None)
    kinds = {each.WhichOneof("value") for each in stated if isinstance(each, onnx.TypeProto)}
    types = {node.type for node in graph.get_all_nodes()}
    return [each for each in _PASS_SINCE if f"{each}_type" in kinds or types.intersection(_MAKERS[each])]


def _refusal(node: Node, containers: Sequence[str], old: int, new: int) -> str | None:
    """What stands in a node's way, of what has to be asked while the model has its old opset."""
    dialect = onnx_dialect_of(node.graph)
    if dialect.schema(node) is None or dialect.table.declarations.is_malformed(node):
        return f"it is not valid at opset {old}"
    for container in containers:
        if new < _PASS_SINCE[container].get(node.type, 0) and any(value.dtype is None for value in node.outputs):
            return f"it may pass on a {container}, which it cannot before opset {_PASS_SINCE[container][node.type]}"
    return None


def _refuse(reason: str, builder: GraphBuilder) -> Sequence[Value]:
    raise SpellingError(reason)


def _as_it_is(node: Node, builder: GraphBuilder) -> Sequence[Value]:
    """A plugin has built its own operator on purpose, so that stays. Its body must have a spelling, to be saved."""
    onnx_dialect_of(node.graph).body_of(node)
    return node.outputs


def _as_initializer(node: Node, builder: GraphBuilder) -> Sequence[Value]:
    """An older Constant lacks some attributes and dtypes. An initializer has them all."""
    schema = schemas.require("Constant", builder.graph.opset)
    (value,) = node.outputs
    if attrs_of(node).keys() <= schema.kinds.keys() and value.dtype in schema.output_types[0][1]:
        return node.outputs
    return [builder.const(tensor_of(value))]


def _lowered(node: Node, old: int, builder: GraphBuilder) -> Sequence[Value]:
    ports = schemas.require(node.type, old).native.outputs
    optional = onnx.defs.OpSchema.FormalParameterOption.Optional
    needed = needed_outputs(node)
    wanted = [value in needed or ports[min(value.index, len(ports) - 1)].option != optional for value in node.outputs]
    results = downgrades.respell(builder, node, wanted, old)
    if results is None:
        return node.outputs
    tidied = dict(zip(needed, tidy(builder, [results[value.index] for value in needed]), strict=True))
    for value, result in tidied.items():
        if value.dtype is not None and result.dtype is not None and value.dtype != result.dtype:
            raise SpellingError(f"at opset {builder.graph.opset}, it cannot give {value.dtype}")
    return [tidied.get(value, value) for value in node.outputs]

"""Copies the graph of another model into a graph, with what it needs: its opsets, its functions and its weights."""

from __future__ import annotations

import itertools
from collections.abc import Container, Sequence
from typing import Any

import onnx

from gerewrite.dialects.onnx import calls, schemas
from gerewrite.dialects.onnx.dialect import FUNCTIONS_IR, OVERLOADS_IR, OnnxDialect, domain_of
from gerewrite.dialects.onnx.function_graphs import body_at, function_of, onnx_dialect_of
from gerewrite.dialects.onnx.tensors import all_tensors
from gerewrite.errors import EditError, InvariantError, SpellingError
from gerewrite.ir import copies, edits, order
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.clone import clone
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, definition_of, desc_of, dialect_of, graphs_in
from gerewrite.ir.node import Node
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value
from gerewrite.transforms import opsets
from gerewrite.transforms.headers import edited_header
from gerewrite.verify import CheckSettings


def inline_foreign(builder: GraphBuilder, source: Graph, inputs: Sequence[Value]) -> list[Value]:
    """`Graph.inline` for the graph of another model, which stays as it is."""
    source = fitted(source, builder.graph, CheckSettings())
    return copy_fitted(builder, source, dict(zip(source.inputs, inputs, strict=True)))


def inline_call(builder: GraphBuilder, call: Node) -> list[Value] | None:
    """Copy the body of the function that a node calls. Returns what stands for the node's outputs."""
    function = function_of(call)
    if function is None:
        return None
    operands = [value for value in call.inputs if value is not None]
    return inline_foreign(builder, body_at(call, function), operands)[: len(call.outputs)]


def fitted(source: Graph, target: Graph, checks: CheckSettings) -> Graph:
    """`source` or a twin of it, whose nodes mean in `target` what they do now. `target` gains what they need."""
    _require_copyable(source, target)
    if not isinstance(dialect_of(target), OnnxDialect):
        return source
    if source.opset != target.opset:
        source = clone(source)
        try:
            opsets.set_opset(source.root(), onnx_dialect_of(target).opset, checks)
        except (InvariantError, SpellingError) as error:
            raise SpellingError(f"graph {source.name!r} cannot be brought to opset {target.opset}: {error}") from None
    _import_domains(source, target)
    return _import_functions(source, target)


def copy_fitted(builder: GraphBuilder, source: Graph, values: dict[Value, Value]) -> list[Value]:
    """Copy what `fitted` gave. `values` has what to read for each input, and gains the copy of each value."""
    outputs = copies.inline(builder, source, [values[value] for value in source.inputs], values)
    given = set(source.inputs)
    for value, copy in values.items():
        node = value.producer
        twin = copy.producer
        if value.index or node is None or twin is None or value in given:
            continue
        if builder.graph.dialect == "ge":
            _move_ge_weights(node, twin)
        elif node.domain and function_of(node) is None:
            # Nothing but the file tells the types behind an operator of unknown meaning.
            for old, new in zip(node.outputs, twin.outputs, strict=True):
                if desc_of(old) is not None:
                    edits.set_desc(new, desc_of(old))
    return outputs


def _require_copyable(source: Graph, target: Graph) -> None:
    if source.dialect != target.dialect or source.dialect == "caffe":
        wanted = "onnx" if target.dialect == "caffe" else target.dialect
        raise SpellingError(
            f"a graph of the {source.dialect} dialect cannot be copied into one of the {target.dialect} dialect; "
            f"first translate it with `gerewrite convert --dialect {wanted}`"
        )
    if getattr(dialect_of(source), "unstated", None):
        raise SpellingError(f"the file of graph {source.name!r} leaves out attributes, so its meaning is not known")
    own = set(graphs_in(source))
    for node in source.get_all_nodes():
        for value in filter(None, node.inputs):
            if value.producer is None or value.graph not in own:
                raise EditError(f"{node.label} reads {value.name!r}, which graph {source.name!r} does not compute")
    for graph in own:
        if cycles := order.sort(graph)[1]:
            raise EditError(f"graph {graph.name!r} has a cycle through {cycles[0][0].label}")


def _import_domains(source: Graph, target: Graph) -> None:
    """Have the target import each domain that the nodes need. A model has one version of each."""
    theirs = onnx_dialect_of(source)
    ours = onnx_dialect_of(target)
    operators = {(node.domain, node.type) for node in source.get_all_nodes() if function_of(node) is None}
    called = _called(source)
    inner = (calls.key_of(node) for function in called.values() for node in calls.nodes_within(function))
    operators.update(key[:2] for key in inner if key not in called)
    for domain, type in sorted(operators):
        version = theirs.version_of(domain)
        present = ours.version_of(domain)
        if not domain or version is None or version == present:
            continue
        if present is None or not _uses_domain(target, domain):
            ours.added_opsets[domain] = version
            continue
        first, second = (schemas.schema_of(type, domain, each) for each in (version, present))
        if first is None or second is None or first.native.since_version != second.native.since_version:
            raise SpellingError(
                f"{type} is of version {version} of the domain {domain!r}, and this model imports version {present}"
            )


def _uses_domain(graph: Graph, domain: str) -> bool:
    return domain in onnx_dialect_of(graph).opsets or any(
        node.domain == domain for node in graph.root().get_all_nodes()
    )


def _called(graph: Graph) -> dict[calls.Key, onnx.FunctionProto]:
    """The functions that a graph needs."""
    found = filter(None, map(function_of, graph.get_all_nodes()))
    direct = {calls.key_of(function): function for function in found}
    return direct | calls.called_from(direct.values(), onnx_dialect_of(graph).functions)


def _import_functions(source: Graph, target: Graph) -> Graph:
    """Give the target the functions that the source calls. One whose name means something else there gets another."""
    theirs = onnx_dialect_of(source)
    ours = onnx_dialect_of(target)
    called = _called(source)
    same = {key for key, function in called.items() if ours.functions.get(key) == function}
    if theirs.weights is not ours.weights:
        same = {key for key in same if not _has_outside_tensors(called[key], theirs)}
    # Equal text is the same function only if what it calls is the same.
    same = {key for key in same if same.issuperset(calls.called_from([called[key]], called))}
    new = {key: function for key, function in called.items() if key not in same}
    _require_no_capture(source, ours)
    if not new:
        return source
    taken = {key[:2] for key in ours.functions} | {(node.domain, node.type) for node in target.root().get_all_nodes()}
    names: dict[calls.Key, str] = {}
    chosen: dict[tuple[str, str], str] = {}
    for key in new:
        if key[:2] not in chosen:
            clashes = key[:2] in taken
            chosen[key[:2]] = _free_name(key, {*taken, *(each[:2] for each in called)}) if clashes else key[1]
            taken.add((key[0], chosen[key[:2]]))
        names[key] = chosen[key[:2]]
    with edited_header(target) as header:
        for key, function in new.items():
            header.functions.append(_renamed(function, names, theirs, ours))
            header.ir_version = max(header.ir_version, OVERLOADS_IR if key[2] else FUNCTIONS_IR)
            _import_opsets(header, header.functions[-1], theirs, ours)
    if all(key[1] == name for key, name in names.items()):
        return source
    source = clone(source)
    for node in source.get_all_nodes():
        if (called_here := function_of(node)) is not None:
            edits.rename_operator(node, names.get(calls.key_of(called_here), node.type))
    return source


def _require_no_capture(source: Graph, ours: OnnxDialect) -> None:
    """An operator that the source takes from a runtime must not come to call a function of the target."""
    if not ours.functions:
        return
    for node in source.get_all_nodes():
        is_named = (node.domain, node.type, node.overload) in ours.functions
        if is_named and function_of(node) is None and definition_of(node) is None and node.domain:
            raise SpellingError(f"{node.label} would call this model's function of that name, and now does not")


def _free_name(key: calls.Key, taken: Container[tuple[str, str]]) -> str:
    names = (f"{key[1]}_{number}" for number in itertools.count(1))
    return next(name for name in names if (key[0], name) not in taken)


def _has_outside_tensors(function: onnx.FunctionProto, dialect: OnnxDialect) -> bool:
    return any(map(dialect.weights.payload, all_tensors(onnx.ModelProto(functions=[function]))))


def _renamed(
    function: onnx.FunctionProto, names: dict[calls.Key, str], theirs: OnnxDialect, ours: OnnxDialect
) -> onnx.FunctionProto:
    holder = onnx.ModelProto(functions=[function])
    for tensor in all_tensors(holder):
        theirs.weights.hand_over(tensor, ours.weights.blobs)
    copy = holder.functions[0]
    copy.name = names[calls.key_of(function)]
    for node in calls.nodes_within(copy):
        node.op_type = names.get(calls.key_of(node), node.op_type)
    return copy


def _import_opsets(
    header: onnx.ModelProto, function: onnx.FunctionProto, theirs: OnnxDialect, ours: OnnxDialect
) -> None:
    """A model imports the domain of each of its functions, and those that they import, at the same versions."""
    versions = {domain_of(entry.domain): entry.version for entry in header.opset_import}
    own = domain_of(function.domain)
    wanted = {own: theirs.version_of(own) or 1} | {
        domain_of(each.domain): each.version for each in function.opset_import
    }
    for domain, version in wanted.items():
        if domain not in versions:
            versions[domain] = ours.version_of(domain) or version
            header.opset_import.add(domain=domain, version=versions[domain])
    for entry in function.opset_import:
        if domain := domain_of(entry.domain):
            entry.version = versions[domain]


def _move_ge_weights(node: Node, copy: Node) -> None:
    """Have the copy of a GE node find its weights where the node does."""
    theirs: Any = dialect_of(node.graph)
    ours: Any = dialect_of(copy.graph)
    attrs = dict(attrs_of(copy))
    if isinstance(tensor := attrs.get("value"), Tensor) and tensor.place() is not None:
        attrs["value"] = tensor.detached()
    elif node.type == "FileConstant" and node in theirs.outside:
        span = theirs.outside[node]
        ours.outside[copy] = span
        key = "location" if attrs.get("location") else "file_path"
        whole = span._replace(offset=0, length=span.source.size)
        # Two models may have different files of one name. The writer names the copy that it makes.
        locations = (f"{attrs[key]}{'_' * count}" for count in itertools.count())
        attrs[key] = next(each for each in locations if ours.side_files.setdefault(each, whole) == whole)
    else:
        return
    edits.set_attrs(copy, attrs)

"""`ge.passes` and `ge.utils`: replacing a region from within a whole-graph pass, and the helpers around that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gerewrite.compat.graphs import Graph, Node, node_of, output_of
from gerewrite.compat.handles import Handle, expect, unwrap
from gerewrite.compat.passes import PassContext
from gerewrite.compat.patterns import MatchResult
from gerewrite.compat.tensors import dims_of
from gerewrite.errors import EditError, plural
from gerewrite.ir import edits, graph, order, type_state
from gerewrite.ir import node as ir
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.copies import copy_control_edges
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.internals import (
    attrs_of,
    desc_of,
    facts_of,
    input_descs_of,
    inputs_of,
    live_producer,
    message_of,
    readers_of,
    state_of,
    type_fault_of,
)
from gerewrite.ir.replay import replay
from gerewrite.ir.value import Value
from gerewrite.rewrite import splice
from gerewrite.rewrite.rules import Declined

SUCCESS, FAILED, NOT_CHANGED = 0, 0xFFFFFFFF, 1343242304


class SubgraphInput(Handle[list[ir.InPort]]):
    """The ports inside a region that read one tensor from outside."""

    def __init__(self, node_inputs: Iterable[tuple[Node, int]] = ()) -> None:
        self._target = []
        for node, index in node_inputs:
            if self.add_input(node, index) != SUCCESS:
                raise RuntimeError("the ports of a SubgraphInput must be connected, and to one tensor")

    def add_input(self, node: Node, out_index: int) -> int:
        """Despite its name in GE, `out_index` is an input port of the node."""
        port = ir.InPort(node_of(node), expect(out_index, int, "a port"))
        if not port.is_connected or any(each.value is not port.value for each in self._target):
            return FAILED
        self._target.append(port)
        return SUCCESS


class SubgraphOutput(Handle[Value | None]):
    """A tensor that leaves a region."""

    def __init__(self, node: Node | None = None, out_index: int = 0) -> None:
        self._target = None if node is None else output_of(node, out_index)

    def set_output(self, node: Node, out_index: int) -> int:
        if self._target is not None:
            return FAILED
        self._target = output_of(node, out_index)
        return SUCCESS


@dataclass
class Boundary:
    """What a `SubgraphBoundary` holds, by index."""

    inputs: dict[int, SubgraphInput] = field(default_factory=dict)
    outputs: dict[int, SubgraphOutput] = field(default_factory=dict)

    def input_values(self) -> list[Value | None]:
        """What each input reads; None for one that has no port."""
        groups = [unwrap(self.inputs[index]) for index in sorted(self.inputs)]
        return [ports[0].value if ports else None for ports in groups]

    def output_values(self) -> list[Value]:
        """The outputs that are set."""
        values = [unwrap(self.outputs[index]) for index in sorted(self.outputs)]
        return [value for value in values if value is not None]

    def nodes(self) -> list[ir.Node]:
        """The nodes of the region, from its outputs back. Raises `EditError` if the boundary does not enclose it."""
        outputs = self.output_values()
        if not outputs or len(outputs) < len(self.outputs):
            raise EditError("the boundary has no output, or one that is not set")
        entries = {port for each in self.inputs.values() for port in unwrap(each)}
        nodes = list(dict.fromkeys(live_producer(value) for value in outputs))
        inside = set(nodes)
        # The list grows while it is walked.
        for node in nodes:
            if node.is_input:
                raise EditError(f"the boundary is not closed: the region reaches {node.label}")
            for port in node.in_ports:
                producer = live_producer(port.value)
                if port not in entries and producer not in inside:
                    inside.add(producer)
                    nodes.append(producer)
        inner = [value for node in nodes if node.is_operator for value in node.outputs if value not in outputs]
        for value in inner:
            for reader, _ in readers_of(value):
                if reader not in inside:
                    message = f"{value.name!r} is read by {reader.label} outside the region, and is no output of it"
                    raise EditError(message)
        return nodes


class SubgraphBoundary(Handle[Boundary]):
    """A region, given by its inputs and outputs."""

    def __init__(self) -> None:
        self._target = Boundary()

    def add_input(self, index: int, input: SubgraphInput) -> int:
        if index in self._target.inputs:
            return FAILED
        self._target.inputs[index] = expect(input, SubgraphInput, "input")
        return SUCCESS

    def add_output(self, index: int, output: SubgraphOutput) -> int:
        if index in self._target.outputs:
            return FAILED
        self._target.outputs[index] = expect(output, SubgraphOutput, "output")
        return SUCCESS


class SubgraphRewriter:
    """Puts a graph in the place of a region."""

    @staticmethod
    def replace(boundary: SubgraphBoundary, replacement: Graph, *, context: PassContext | None = None) -> int | None:
        """Without a context it returns a status. With one it returns None, and raises on failure."""
        region = unwrap(expect(boundary, SubgraphBoundary, "boundary"))
        new = unwrap(expect(replacement, Graph, "replacement"))
        try:
            _replace(region, new, context)
        except (EditError, Declined) as error:
            if context is not None:
                raise EditError(str(error)) from None
            # GE logs the cause, and returns only the status.
            for value in region.output_values():
                state_of(value.graph).note(f"SubgraphRewriter.replace failed: {error}")
            return FAILED
        return SUCCESS if context is None else None


def _replace(boundary: Boundary, replacement: graph.Graph, context: PassContext | None) -> None:
    nodes, outputs = boundary.nodes(), boundary.output_values()
    if context is not None and (reason := _why_not_fusable(nodes)):
        raise EditError(reason)
    name = (context and context.get_pass_name()) or "SubgraphRewriter"
    operators = [node for node in nodes if node.is_operator] or nodes
    root = nodes[0]
    with root.graph.transaction():
        builder = GraphBuilder(root.graph, root, root.name)
        scope = splice.scope_of(operators)
        results = instantiate(builder, replacement, boundary.input_values(), len(outputs))
        origin = splice.origin_of(name, reversed(operators))
        for node in builder.created:
            edits.label_new_node(node, origin, scope if node.is_operator else None)
        pairs = list(zip(outputs, results, strict=True))
        created = dict.fromkeys(builder.created)
        splice.inherit_types([(old, new) for old, new in pairs if new.shape is None], created)
        splice.splice(pairs, operators, created)


def instantiate(
    builder: GraphBuilder, replacement: graph.Graph, inputs: Sequence[Value | None], outputs: int
) -> list[Value]:
    """Copy a replacement in. Of its descs the formats count, and the types only where none can be inferred."""
    _require_count("input", len(replacement.inputs), len(inputs))
    _require_count("output", len(replacement.outputs), outputs)
    # An input that nothing feeds has no counterpart, and leaves the ports that read it open.
    values = {own: given for own, given in zip(replacement.inputs, inputs, strict=True) if given is not None}

    def emit(node: ir.Node) -> Sequence[Value]:
        if node.is_input:
            return []
        operands = [None if value is None else values.get(value) for value in inputs_of(node)]
        copy = builder.node(node.type, operands, dict(attrs_of(node)), len(node.outputs))
        _copy_formats(node, copy)
        copy_control_edges(builder, node, copy)
        return copy.outputs

    results = replay(replacement, values, emit)
    if any(value not in values for value in replacement.outputs):
        raise EditError("the replacement returns an input that nothing feeds")
    return results


def _require_count(side: str, has: int, needs: int) -> None:
    if has != needs:
        raise EditError(f"the replacement has {plural(has, side)}, and what it replaces has {needs}")


def _copy_formats(node: ir.Node, copy: ir.Node) -> None:
    formats = {
        port: TensorDesc(format=desc.format)
        for port, desc in input_descs_of(node).items()
        if desc.format not in (None, "ND")
    }
    if formats:
        edits.set_input_descs(copy, formats)
    for old, new in zip(node.outputs, copy.outputs, strict=True):
        desc = desc_of(old)
        if desc is None:
            continue
        if not desc.shape or new.shape is not None:
            desc = TensorDesc(format=desc.format, origin_format=desc.origin_format, _source=message_of(desc))
        edits.set_desc(new, desc.replace(format=None if desc.format == "ND" else desc.format))


def connected_inputs(node: ir.Node) -> list[Value | None]:
    """What a decomposed node gives its replacement: its distinct tensors."""
    return list(dict.fromkeys(port.value for port in node.in_ports))


def infer_shape(replacement: Graph, source: MatchResult | Node | SubgraphBoundary) -> None:
    """Give a replacement's inputs the types that they will have. Its other descs follow."""
    if isinstance(source, MatchResult):
        values = unwrap(source).inputs
    elif isinstance(source, Node):
        values = connected_inputs(unwrap(source))
    else:
        values = unwrap(expect(source, SubgraphBoundary, "source")).input_values()
    inputs = unwrap(expect(replacement, Graph, "replacement")).inputs
    _require_count("input", len(inputs), len(values))
    pairs = [(input, value) for input, value in zip(inputs, values, strict=True) if value is not None]
    for input, value in pairs:
        edits.set_desc(input, TensorDesc(value.dtype, value.shape, value.format))
    # Setting a desc drops facts, so the elements of constants are handed over only after all descs are set.
    for input, value in pairs:
        type_state.assume(input, facts_of(value))


class FuseCheckResult(NamedTuple):
    """Whether some nodes can become one."""

    ok: bool
    reason: str = ""


def can_fuse(nodes: Iterable[Node]) -> FuseCheckResult:
    """They must be of one graph and one scope, and merging them must make no cycle."""
    reason = _why_not_fusable([node_of(node) for node in nodes])
    return FuseCheckResult(reason is None, reason or "")


def _why_not_fusable(members: Sequence[ir.Node]) -> str | None:
    if len({node.graph for node in members}) != 1:
        return "the nodes are none, or of several graphs"
    try:
        splice.scope_of(members)
    except Declined as error:
        return str(error)
    between = way_around(members)
    return None if between is None else f"merging them would make a cycle through {between.label}"


def way_around(members: Sequence[ir.Node]) -> ir.Node | None:
    """A node outside that runs after one of them and before another."""
    outside = dict.fromkeys(after for node in members for after in order.successors(node) if after not in members)
    return next((after for after in outside if any(order.reaches(after, node) for node in members)), None)


def report_fuse(nodes_before: Iterable[Node], nodes_after: Iterable[Node], context: PassContext) -> None:
    """Record in the new nodes which ones they replace."""
    origin = splice.origin_of(expect(context, PassContext, "context").get_pass_name(), map(node_of, nodes_before))
    for node in map(node_of, nodes_after):
        edits.set_origin(node, origin)


class GeUtils:
    """Helpers for passes."""

    @staticmethod
    def infer_shape(graph: Graph, input_shapes: list[list[int]]) -> None:
        """Give the graph's inputs these shapes. Its other descs follow, and nothing is folded."""
        target = unwrap(expect(graph, Graph, "graph"))
        listed = expect(input_shapes, list, "input_shapes")
        shapes = [dims_of(expect(shape, list, "a shape")) for shape in listed]
        if len(shapes) != len(target.inputs):
            has = plural(len(target.inputs), "input")
            raise RuntimeError(f"graph {target.name!r} has {has}, and is given {plural(len(shapes), 'shape')}")
        with target.transaction():
            for value, shape in zip(target.inputs, shapes, strict=True):
                value.shape = shape
            for node in target.get_all_nodes():
                for value in node.outputs:
                    facts_of(value)
                if type_fault_of(node) is not None:
                    raise RuntimeError(f"the shapes of {node.label} cannot be inferred: {type_fault_of(node)}")

    @staticmethod
    def check_node_support_on_aicore(node: Node) -> tuple[bool, str]:
        """Only the vendor's kernels can tell, and an unknown answer must not read as yes."""
        return False, f"without CANN it is not known whether an AI Core runs {node_of(node).label}"

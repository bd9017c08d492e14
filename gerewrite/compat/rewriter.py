"""`ge.passes`: replacing a region from within a whole-graph pass, and the helpers around that."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gerewrite.compat.graphs import Graph, Node, inner
from gerewrite.compat.passes import MatchResult, PassContext
from gerewrite.compat.tensors import expect
from gerewrite.errors import EditError, plural
from gerewrite.ir import edits, graph, order, type_state
from gerewrite.ir import node as ir
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.copies import copy_control_edges
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.replay import replay
from gerewrite.ir.value import Value
from gerewrite.rewrite import splice
from gerewrite.rewrite.rules import Declined

SUCCESS, FAILED, NOT_CHANGED = 0, 0xFFFFFFFF, 1343242304


class SubgraphInput:
    """The ports inside a region that read one tensor from outside."""

    def __init__(self, node_inputs: Iterable[tuple[Node, int]] = ()) -> None:
        self._ports: list[ir.InPort] = []
        if any(self.add_input(*pair) != SUCCESS for pair in node_inputs):
            raise RuntimeError("the ports of a SubgraphInput must be connected, and to one tensor")

    def add_input(self, node: Node, out_index: int) -> int:
        port = ir.InPort(inner(node), expect(out_index, int, "a port"))
        if not port.is_connected or any(each.value is not port.value for each in self._ports):
            return FAILED
        self._ports.append(port)
        return SUCCESS


class SubgraphOutput:
    """A tensor that leaves a region."""

    def __init__(self, node: Node | None = None, out_index: int = 0) -> None:
        self._value = None if node is None else expect(node, Node, "a node")._output(out_index)

    def set_output(self, node: Node, out_index: int) -> int:
        if self._value is not None:
            return FAILED
        self._value = expect(node, Node, "a node")._output(out_index)
        return SUCCESS


class SubgraphBoundary:
    """A region, given by its inputs and outputs."""

    def __init__(self) -> None:
        self._inputs: dict[int, SubgraphInput] = {}
        self._outputs: dict[int, SubgraphOutput] = {}

    def add_input(self, index: int, input: SubgraphInput) -> int:
        if index in self._inputs:
            return FAILED
        self._inputs[index] = expect(input, SubgraphInput, "input")
        return SUCCESS

    def add_output(self, index: int, output: SubgraphOutput) -> int:
        if index in self._outputs:
            return FAILED
        self._outputs[index] = expect(output, SubgraphOutput, "output")
        return SUCCESS

    def _sources(self) -> list[Value | None]:
        return [next((port.value for port in each._ports), None) for _, each in sorted(self._inputs.items())]

    def _region(self) -> tuple[list[Value], list[ir.Node]]:
        outputs = [each._value for _, each in sorted(self._outputs.items()) if each._value is not None]
        if not outputs or len(outputs) < len(self._outputs):
            raise EditError("the boundary has no output, or one that is not set")
        ends = {port for each in self._inputs.values() for port in each._ports}
        nodes = list(dict.fromkeys(value.live_producer() for value in outputs))
        for node in nodes:
            if node.role is ir.Role.INPUT:
                raise EditError(f"the boundary is not closed: the region reaches {node.label}")
            nodes += [
                each
                for each in dict.fromkeys(port.value.live_producer() for port in node.in_ports if port not in ends)
                if each not in nodes
            ]
        for value in (
            value for node in nodes if node.role is ir.Role.OP for value in node.outputs if value not in outputs
        ):
            if outside := [user for user, _ in value.readers if user not in nodes]:
                raise EditError(
                    f"{value.name!r} is read by {outside[0].label} outside the region, and is no output of it"
                )
        return outputs, nodes


class SubgraphRewriter:
    """Puts a graph in the place of a region."""

    @staticmethod
    def replace(boundary: SubgraphBoundary, replacement: Graph, *, context: PassContext | None = None) -> int | None:
        expect(boundary, SubgraphBoundary, "boundary")
        expect(replacement, Graph, "replacement")
        try:
            outputs, nodes = boundary._region()
            if context is not None and not (check := can_fuse(map(Node._of, nodes))).ok:
                raise EditError(check.reason)
            with outputs[0].graph.transaction():
                _replace(
                    outputs, nodes, boundary._sources(), replacement._graph, context.get_pass_name() if context else ""
                )
        except (EditError, Declined) as error:
            if context is not None:
                raise EditError(str(error)) from None
            # GE logs the cause, and returns only the status.
            for each in boundary._outputs.values():
                if each._value is not None:
                    each._value.graph.state.note(f"SubgraphRewriter.replace failed: {error}")
            return FAILED
        return SUCCESS if context is None else None


def _replace(
    outputs: list[Value], nodes: list[ir.Node], inputs: Sequence[Value | None], replacement: graph.Graph, name: str
) -> None:
    operators = [node for node in nodes if node.role is ir.Role.OP] or nodes
    builder, scope = GraphBuilder(nodes[0].graph, nodes[0], nodes[0].name), splice.scope_of(operators)
    results = instantiate(builder, replacement, inputs, len(outputs))
    origin = splice.origin_of(name or "SubgraphRewriter", reversed(operators))
    for node in builder.created:
        edits.label_new_node(node, origin, scope if node.role is ir.Role.OP else None)
    pairs, created = list(zip(outputs, results, strict=True)), dict.fromkeys(builder.created)
    splice.inherit_types([(old, new) for old, new in pairs if new.shape is None], created)
    splice.splice(pairs, operators, created)


def instantiate(
    builder: GraphBuilder, replacement: graph.Graph, inputs: Sequence[Value | None], outputs: int
) -> list[Value]:
    """Copy a replacement in. Of its descs the formats count, and the types only where none can be inferred."""
    for side, has, needs in (
        ("input", len(replacement.inputs), len(inputs)),
        ("output", len(replacement.outputs), outputs),
    ):
        if has != needs:
            raise EditError(f"the replacement has {plural(has, side)}, and what it replaces has {needs}")
    # An input that nothing feeds has no counterpart, and leaves the ports that read it open.
    values = {own: given for own, given in zip(replacement.inputs, inputs, strict=True) if given is not None}

    def emit(node: ir.Node) -> Sequence[Value]:
        if node.role is ir.Role.INPUT:
            return []
        operands = [None if value is None else values.get(value) for value in node.operands]
        copy = builder.node(node.type, operands, dict(node.frozen_attrs()), len(node.outputs))
        _copy_formats(node, copy)
        copy_control_edges(builder, node, copy)
        return copy.outputs

    results = replay(replacement, values, emit)
    if any(value not in values for value in replacement.outputs):
        raise EditError("the replacement returns an input that nothing feeds")
    return results


def _copy_formats(node: ir.Node, copy: ir.Node) -> None:
    formats = {
        port: TensorDesc(format=desc.format)
        for port, desc in node.input_descs.items()
        if desc.format not in (None, "ND")
    }
    if formats:
        edits.set_input_descs(copy, formats)
    for old, new in zip(node.outputs, copy.outputs, strict=True):
        desc = old.desc
        if desc is None:
            continue
        if not desc.shape or new.shape is not None:
            desc = TensorDesc(format=desc.format, origin_format=desc.origin_format, source=desc.source)
        edits.set_desc(new, desc.replace(format=None if desc.format == "ND" else desc.format))


def inputs_of(node: ir.Node) -> list[Value | None]:
    """What a decomposed node gives its replacement: its distinct tensors."""
    return list(dict.fromkeys(port.value for port in node.in_ports))


def infer_shape(replacement: Graph, source: MatchResult | Node | SubgraphBoundary) -> None:
    """Give a replacement's inputs the types that they will have. Its other descs follow."""
    expect(source, MatchResult | Node | SubgraphBoundary, "source")
    values = (
        source._inputs
        if isinstance(source, MatchResult)
        else inputs_of(source._node)
        if isinstance(source, Node)
        else source._sources()
    )
    own = expect(replacement, Graph, "replacement")._graph.inputs
    if len(own) != len(values):
        raise EditError(f"the replacement has {plural(len(own), 'input')}, and what it replaces has {len(values)}")
    for input, value in zip(own, values, strict=True):
        if value is not None:
            edits.set_desc(input, TensorDesc(value.dtype, value.shape, value.format))
    for input, value in zip(own, values, strict=True):
        if value is not None:
            type_state.assume(input, value.facts())


class FuseCheckResult(NamedTuple):
    """Whether some nodes can become one."""

    ok: bool
    reason: str = ""


def can_fuse(nodes: Iterable[Node]) -> FuseCheckResult:
    """They must be of one graph and one scope, and merging them must make no cycle."""
    members = list(map(inner, nodes))
    if len({node.graph for node in members}) != 1:
        return FuseCheckResult(False, "the nodes are none, or of several graphs")
    try:
        splice.scope_of(members)
    except Declined as error:
        return FuseCheckResult(False, str(error))
    between = way_around(members)
    return FuseCheckResult(
        between is None, "" if between is None else f"merging them would make a cycle through {between.label}"
    )


def way_around(members: Sequence[ir.Node]) -> ir.Node | None:
    """A node outside that runs after one of them and before another."""
    outside = dict.fromkeys(after for node in members for after in order.successors(node) if after not in members)
    return next((after for after in outside if any(order.reaches(after, node) for node in members)), None)


def report_fuse(nodes_before: Iterable[Node], nodes_after: Iterable[Node], context: PassContext) -> None:
    """Record in the new nodes which ones they replace."""
    origin = splice.origin_of(expect(context, PassContext, "context").get_pass_name(), map(inner, nodes_before))
    for node in map(inner, nodes_after):
        edits.set_origin(node, origin)

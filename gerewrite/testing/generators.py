"""Whole graphs to try a pass on: from its pattern, from some operators, or from an example."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gerewrite.analysis import invariants
from gerewrite.dialects.ge.prototypes.catalog import PROTOTYPES
from gerewrite.errors import GerewriteError, SpellingError
from gerewrite.ir import edits
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.copies import copy_node, copy_subgraph
from gerewrite.ir.desc import TensorDesc, is_float
from gerewrite.ir.dims import Dim, is_unknown
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    attrs_of,
    desc_of,
    dialect_of,
    facts_of,
    input_descs_of,
    inputs_of,
    live_producer,
    members_of,
    readers_of,
)
from gerewrite.ir.model import Model
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Operator, building
from gerewrite.ir.replay import replay
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS
from gerewrite.ops.calls import MALFORMED
from gerewrite.ops.portable import Mismatch, Portable
from gerewrite.ops.sites import BOOL, F16, F32, F64, Type, Unbuildable, static
from gerewrite.rewrite.terms import Apply, Capture, Term
from gerewrite.testing import graph_sources as subjects
from gerewrite.testing.choices import Choices
from gerewrite.testing.pattern_graphs import Grower
from gerewrite.testing.sketch import DTYPES, OPSETS, Sketch

# Gives a valid model for some decisions, or raises `Unbuildable`.
Generator = Callable[[Choices], Model]
_RANKS = {2: 6, 1: 2, 3: 4, 4: 1.5, 0: 0.5}
COMMON = tuple(
    OPERATORS[name]
    for name in "Add Mul Sub Relu Neg Abs Sigmoid Identity Transpose Reshape MatMul Concat Cast ReduceSum".split()
)


def from_pattern(roots: Sequence[Term], dialects: Sequence[str], opset: int | None) -> Generator:
    """Graphs that hold an instance of a pattern."""
    return lambda choices: _grown(Sketch(choices, dialects, opset), roots)


def from_operators(named: Sequence[Operator], dialects: Sequence[str], opset: int | None) -> Generator:
    """General graphs, in which the named operators are frequent."""
    operators = [each for each in dict.fromkeys(named) if each.name not in ("Const", "Constant", "Data", "NetOutput")]

    def generate(choices: Choices) -> Model:
        terms: list[Apply] = []
        for k in range(choices.pick("operators", (1, 2, 3, 4, 6), (2, 4, 4, 2, 1))):
            if terms and choices.maybe(f"op{k}.duplicate", 0.15):
                terms.append(Apply(terms[-1].op, terms[-1].inputs, {}, terms[-1].rest, None))
                continue
            op = choices.pick(f"op{k}", operators if operators and not choices.maybe(f"op{k}.common", 0.2) else COMMON)
            twin = op if isinstance(op, Portable) else OPERATORS.get(op.name)
            ports = _optional_ports(op, twin)
            inputs: list[Term | None] = [
                Capture(f"{'xwcde'[min(j, 4)]}{k}", optional=optional) for j, optional in enumerate(ports)
            ]
            for j in range(min(len(ports), 2 if twin and (twin.elementwise or twin.variadic) else 1)):
                if terms and choices.maybe(f"op{k}.{j}.joined", 0.25 if j else 0.8):
                    inputs[j] = choices.pick(f"op{k}.{j}.from", terms[::-1], [4, *[1] * (len(terms) - 1)])
            terms.append(Apply(op, inputs, {}, Capture("attrs"), None))
        ends = [term for term in terms if not any(term is part for other in terms for part in other.inputs)]
        return _grown(Sketch(choices, dialects, opset), ends[::-1], may_leave_dead=True)

    return generate


def _optional_ports(op: Operator, twin: Portable | None) -> list[bool]:
    """For each input to give an operator, whether it may be left out. Any number of inputs becomes two."""
    if op.dialect == "ge" and (prototype := PROTOTYPES.get(op.name)):
        ports = [port.optional for port in prototype.inputs if port.name != "offset_w"]
        return [*ports, False] if prototype.is_variadic else ports
    if twin is None or twin.variadic:
        return [False, False]
    return [port.optional for port in twin.ports]


def from_example(example: subjects.Subject, dialects: Sequence[str], opset: int | None) -> Generator:
    """Variations of one graph: other sizes, dtypes, constants, attributes and surroundings."""
    bases: dict[tuple[str, int | None], Model] = {}

    def generate(choices: Choices) -> Model:
        dialect = choices.pick("dialect", dialects)
        version = opset or (choices.weighted("opset", OPSETS) if dialect == "onnx" else None)
        target = (dialect, version) if subjects.is_builder(example) else ("", opset)
        if target not in bases:
            try:
                bases[target] = subjects.model_of(example, *target)
            except SpellingError as error:
                raise Unbuildable(str(error)) from None
        base = bases[target].graph
        if base.dialect not in dialects:
            raise Unbuildable(f"the example is of the {base.dialect} dialect")
        with _unless_invalid():
            sketch = Sketch(choices, [base.dialect], base.opset)
            return _finished(sketch, _Variation(sketch, base).build())

    return generate


@contextlib.contextmanager
def _unless_invalid() -> Iterator[None]:
    try:
        yield
    except (GerewriteError, Mismatch, StopIteration, *MALFORMED) as error:
        raise Unbuildable(str(error)) from None


def _grown(sketch: Sketch, roots: Sequence[Term], *, may_leave_dead: bool = False) -> Model:
    choices, grower = sketch.choices, Grower(sketch)
    if choices.maybe("in a subgraph", 0.06):
        sketch.graph = sketch.root.new_subgraph("then")
    want = Type(choices.weighted("dtype", DTYPES), sketch.shape("result", choices.weighted("rank", _RANKS)))
    with _unless_invalid(), building(GraphBuilder(sketch.graph)):
        outputs = [grower.grow(root, want) for root in roots]
        if any(map(_hides_a_size, sketch.graph.get_direct_nodes())):
            raise Unbuildable("operands cannot be fitted to a size that only a run would tell")
        if may_leave_dead and len(outputs) > 1 and choices.maybe("dead code", 0.3):
            outputs.pop()
        return _finished(sketch, outputs)


def _hides_a_size(node: Node) -> bool:
    """Whether a node of constants, such as a Range of floats, has a size that inference lacks and a reader must fit."""
    if not node.is_operator or not all(value is None or value.is_const for value in inputs_of(node)):
        return False
    unsized = (value for value in node.outputs if value.shape is None or any(map(is_unknown, value.shape)))
    return any(len(inputs_of(reader)) > 1 for value in unsized for reader, _ in readers_of(value))


def _finished(sketch: Sketch, outputs: list[Value]) -> Model:
    """Surround the operators with other readers, outputs, control edges and an If."""
    choices, graph, op = sketch.choices, sketch.graph, OPERATORS
    nodes = [node for node in graph.get_direct_nodes() if node.is_operator]
    inner = [value for node in nodes for value in node.outputs if value not in outputs]
    constants = [leaf for leaf in sketch.leaves if leaf.is_const]

    def read(value: Value) -> Value:
        return op["Not" if value.dtype == BOOL else "Abs"](value)  # type: ignore[no-any-return]

    with building(GraphBuilder(graph)):
        if choices.maybe("read result", 0.25):
            kept = outputs if choices.maybe("result is also output", 0.3) else outputs[1:]
            outputs = [read(outputs[0]), *kept]
        if inner and choices.maybe("shared inner value", 0.1):
            value = choices.pick("which inner value", inner)
            readers: tuple[Callable[[Value], Value], ...] = (lambda each: each, read, op["Shape"])
            outputs.append(choices.pick("inner reader", readers)(value))
        if constants and choices.maybe("shared constant", 0.15):
            outputs.append(read(choices.pick("which constant", constants)))
        if nodes and graph.dialect == "ge" and choices.maybe("control edges", 0.2):
            other, node = read(graph.add_const(np.float32(-1))), choices.pick("controlled", nodes)
            ends = [live_producer(other), node]
            graph.add_control_edge(*ends[:: choices.pick("direction", (1, -1))])
            outputs.append(other)
    graph.set_outputs(outputs)
    if graph is not sketch.root:
        condition = sketch.root.add_input("condition", "bool[]")
        branches = {"then_branch": graph, "else_branch": copy_subgraph(sketch.root, graph, {}, name="else")}
        with building(GraphBuilder(sketch.root)):
            results = Operator("If", graph.dialect)(condition, *sketch.passed, **branches)
        sketch.root.set_outputs(results if isinstance(results, tuple) else [results])
    if found := invariants.check_graph(sketch.root):
        raise Unbuildable(found[0].message)
    return Model(sketch.root)


def _operand_types(node: Node) -> list[str]:
    return ["" if value is None else str(facts_of(value)) for value in inputs_of(node)]


def _drop_stated_types(node: Node) -> None:
    """The descs that a GE node was copied with describe the example, not this variation. Only their formats hold."""
    if node.subgraphs and not dialect_of(node.graph).names_values:
        raise Unbuildable("the descs in a subgraph would be out of date")
    if input_descs_of(node):
        edits.set_input_descs(
            node, {port: TensorDesc(format=desc.format) for port, desc in input_descs_of(node).items()}
        )
    for value in node.outputs:
        if (desc := desc_of(value)) is not None:
            edits.set_desc(value, TensorDesc(format=desc.format))


class _Variation:
    """A copy of a graph, with each thing that could differ put to a decision. The simplest is no change."""

    def __init__(self, sketch: Sketch, base: Graph) -> None:
        self.sketch, self.choices, self.base = sketch, sketch.choices, base
        # So that a large example still gets only a few changes at once.
        self.chance = min(0.2, 1.5 / max(len(members_of(base)), 1))
        self.floats = self.choices.weighted("floats", {None: 10, F64: 1, F16: 1})

    def build(self) -> list[Value]:
        graph, values = self.sketch.graph, dict[Value, Value]()
        builder, dialect = GraphBuilder(graph), dialect_of(self.base)
        if dialect.names_values:
            for field in ("functions", "weights"):
                setattr(dialect_of(graph), field, getattr(dialect, field))
            dialect_of(graph).added_opsets |= dialect.added_opsets | dialect.opsets  # type: ignore[attr-defined]
        positions = {node: k for k, node in enumerate(self.base.topological_order())}

        def emit(node: Node) -> Sequence[Value]:
            if not node.is_operator and (leaf := self._leaf(node.outputs[0], f"leaf{positions[node]}")):
                return [leaf]
            copy = copy_node(builder, node, values)
            if node.is_operator:
                is_changed = self._vary_attributes(copy, f"node{positions[node]}")
                if _operand_types(copy) != _operand_types(node) or is_changed:
                    _drop_stated_types(copy)
            return copy.outputs

        return replay(self.base, values, emit) or [value for value in values.values() if not value.is_read]

    def _leaf(self, leaf: Value, key: str) -> Value | None:
        choices, sketch = self.choices, self.sketch
        if leaf.dtype is None or leaf.shape is None or (leaf.is_const and not is_float(leaf.dtype)):
            return None
        dtype = self.floats if self.floats is not None and leaf.dtype == F32 else leaf.dtype
        shape = tuple(map(self._dim, leaf.shape))
        if choices.maybe(f"{key}.reshaped", self.chance):
            shape = sketch.broadcastable(key, shape)
        type, array = Type(dtype, shape), leaf.const
        is_const = (array is not None) != (is_float(dtype) and choices.maybe(f"{key}.flipped", self.chance / 2))
        if not is_const or not all(isinstance(dim, int) for dim in shape):
            if array is None and leaf.is_const:
                # The file does not hold this weight.
                return sketch.graph.add_const(sketch.array(key, Type(dtype, leaf.shape)))
            return sketch.input(key if leaf.is_const else leaf.name, type)
        if array is None or choices.maybe(f"{key}.refilled", self.chance):
            array = sketch.array(key, type)
        sketch.leaves.append(sketch.graph.add_const(np.resize(array, list(map(static, shape))).astype(dtype)))
        return sketch.leaves[-1]

    def _dim(self, dim: Dim) -> Dim:
        """All dims of one size change together, which keeps most graphs valid."""
        return self.sketch.dim(f"size {dim}") if dim != 1 and self.choices.maybe(f"size {dim}.changed", 0.12) else dim

    def _vary_attributes(self, node: Node, key: str) -> bool:
        """Returns whether any was changed."""
        is_changed = False
        defaults = dialect_of(node.graph).definition(node) or {}
        for name, value in {**defaults, **attrs_of(node)}.items():
            options: Sequence[object] = ()
            if name in ("axis", "concat_dim") and isinstance(value, int):
                options = (0, 1, -1, -2)
            elif isinstance(value, bool) or name in ("transA", "transB", "keepdims"):
                options = (type(value)(not value),)
            elif isinstance(value, float):
                options = (value * 2 + 0.25, value / 64)
            elif isinstance(value, list) and value and name in ("perm", "axes", "strides", "pads", "dilations"):
                options = (value[::-1], [*value[1:], value[0]], [*value[:-1], value[-1] + 1])
            if options and self.choices.maybe(f"{key}.{name}.changed", self.chance):
                node.attrs[name] = self.choices.pick(f"{key}.{name}", options)
                is_changed = True
        return is_changed

"""Brings the descs that a file stores up to date with the edits made since the last time."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from gerewrite.analysis import inference, invariants
from gerewrite.analysis.facts import conflicts, fill
from gerewrite.ir import edits
from gerewrite.ir.beliefs import NamedSizes
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.desc import UNKNOWN, Facts, TensorDesc, facts_of, other_dtype
from gerewrite.ir.dims import Shape, is_unknown, unknown_dim
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node, Role
from gerewrite.ir.state import Book, Pending
from gerewrite.ir.value import Value


def take_baseline(graph: Graph) -> None:
    """Record the types and the violations of a graph as it was loaded."""
    book = graph._book
    with bulk_work():
        book.baseline = invariants.check_graph(graph)
        _store(book, None, (book.pending, book.baseline, {v: v._facts for v in _values(graph.get_all_nodes())}))


def settle(graph: Graph, *, keep_signature: bool = False) -> None:
    """Restate the descs that edits have outdated. With `keep_signature`, not those of the model's outputs."""
    book = graph._book
    book.journal.start()
    pending = book.pending
    if book.settled is not None and not (
        pending.added or pending.inputs or pending.attrs or pending.descs or pending.input_descs
    ):
        book.settled = invariants.check_graph(graph)
        return
    found, nodes = invariants.check_graph(graph), graph._root().get_all_nodes()
    values = [value for value in _values(nodes) if value._facts is not value._settled]
    facts = {value: value._facts for value in values}
    resized = any(inference.is_pinned(value) for value in graph._root().inputs)
    # Setting a desc drops facts, so all the new ones are worked out before the first is set.
    ports: dict[Node, dict[int, TensorDesc]] = {}
    if book.dialect.names_values:
        descs = {
            value: _restated(value._desc, value) for value in values if value._desc and not inference.is_pinned(value)
        }
        for output in (node for node in nodes if node.is_output and not (keep_signature and node.graph._outer is None)):
            ports[output] = _output_types(output, resized)
    else:
        descs = {value: _ge_output_desc(value) for value in values}
        ports = {
            node: _ge_input_descs(node, descs)
            for node in nodes
            if (node._inputs and inference.is_disturbed(node)) or node._role is Role.INPUT
        }
    for value, desc in descs.items():
        if desc != value._desc:
            edits.restate(value, desc)
    for node, port_descs in ports.items():
        if port_descs != node._input_descs:
            edits.restate_inputs(node, port_descs)
    before = (book.pending, book.settled, {value: value._settled for value in facts})
    book.journal.write(_store, book, None, before, (Pending(), found, facts))
    book.checked = (book.journal.revision, found)


def believe(graph: Graph, sizes: NamedSizes) -> None:
    """Read the names of sizes in this way from now on, and infer all types again. No desc is restated."""
    book = graph._book
    settle(graph)
    values = _values(graph.get_all_nodes())
    before = (book.beliefs.sizes, book.settled, {value: value._settled for value in values})
    book.journal.write(_store_sizes, book, None, before, (sizes, None, dict.fromkeys(values)))
    found = invariants.check_graph(graph)
    unsettled = (book.pending, None, dict.fromkeys(values))
    book.journal.write(_store, book, None, unsettled, (Pending(), found, {value: value._facts for value in values}))
    book.checked = (book.journal.revision, found)


def _store_sizes(book: Book, _: None, state: tuple[NamedSizes, Any, dict[Value, Facts | None]]) -> None:
    sizes, violations, facts = state
    book.beliefs.sizes = sizes
    book.dialect.forget_types()
    _store(book, None, (Pending(), violations, facts))
    for value in facts:
        value._facts = None


def withdraw(values: Iterable[Value]) -> None:
    """Stop believing the shape and the elements of these values, and all that followed from them. No undo ends that."""
    for value in values:
        book = value.graph._book
        book.beliefs.withdrawn.add(value)
        book.pending.inherited.clear()
        book.checked = None
        if value.producer is not None:
            edits.forget_facts(value.producer)


def state_types(graph: Graph) -> None:
    """Write what inference adds to a GE graph's descs, where GE's own inference had not reached them."""
    settle(graph)
    if graph._book.dialect.names_values:
        return
    nodes = [node for node in graph.get_all_nodes() if not node.has_device_format and not node.is_stateful]
    for node in nodes:
        for value in node._outputs:
            if value._desc is not None and _adds_to(facts := value._infer(), value._desc):
                edits.restate(value, _with_facts(value._desc, facts))
        ports = {
            index: _with_facts(desc, taken)
            for index, taken in enumerate(inference.port_facts(node))
            if taken and (desc := node._input_descs.get(index)) and _adds_to(taken, desc)
        }
        if ports:
            edits.restate_inputs(node, {**node._input_descs, **ports})


def _adds_to(facts: Facts, desc: TensorDesc) -> bool:
    return not _alike(fill(facts, facts_of(desc))._replace(format=None), facts_of(desc)._replace(format=None))


def _values(nodes: list[Node]) -> list[Value]:
    values = [value for node in nodes for value in node._outputs]
    return values + [value for node in nodes for value in node._inputs if value is not None and value.producer is None]


def _store(book: Book, _: None, state: tuple[Pending, Any, dict[Value, Facts | None]]) -> None:
    book.pending, book.settled, facts = state
    book.faults = {violation.node: violation.message for violation in book.settled or () if violation.code == "shape"}
    for value, settled in facts.items():
        value._settled = settled


def _restated(desc: TensorDesc, value: Value) -> TensorDesc:
    facts, old = value._facts or UNKNOWN, value._settled or UNKNOWN
    if facts.shape == old.shape and not other_dtype(facts.dtype, old.dtype):
        return desc
    return desc.replace(
        dtype=desc.dtype if facts.dtype is None else facts.dtype, shape=_keep_names(facts.shape, desc.shape)
    )


def _keep_names(shape: Shape | None, stated: Shape | None) -> Shape | None:
    """`shape`, but where it is unknown, with the name that the file has for the dim."""
    if shape is None or stated is None or len(shape) != len(stated):
        return shape
    return tuple(
        old if is_unknown(new) and not isinstance(old, int) else new for new, old in zip(shape, stated, strict=True)
    )


def _output_types(output: Node, resized: bool) -> dict[int, TensorDesc]:
    """The declared types of an ONNX graph's outputs. Each needs a rank, so an unknown one stays as declared."""
    descs = dict(output._input_descs)
    for port, value in enumerate(output._inputs):
        desc = descs.get(port)
        if value is None or desc is None or not inference.is_port_stale(output, port, facts := value._facts or UNKNOWN):
            continue
        shape = _keep_names(facts.shape, desc.shape)
        if shape is None and desc.shape is not None:
            shape = tuple(unknown_dim() if resized and isinstance(dim, int) else dim for dim in desc.shape)
        descs[port] = desc.replace(dtype=desc.dtype if facts.dtype is None else facts.dtype, shape=shape)
    return descs


def _ge_output_desc(value: Value) -> TensorDesc:
    """What inference cannot tell is left as it was: GE infers every graph again."""
    facts, desc, node = value._facts or UNKNOWN, value._desc, value.producer
    if desc is None:
        # An operand of the same shape and format also has the right origin shape and format.
        twins = (
            v._desc
            for v in (node._inputs if node else ())
            if v and v._desc and (v.shape, v.format) == (facts.shape, facts.format)
        )
        desc = next(twins, TensorDesc())
    elif not inference.is_pinned(value) and value._settled is not None and _alike(facts, value._settled):
        return desc
    return _with_facts(desc, facts)


def _ge_input_descs(node: Node, outputs: dict[Value, TensorDesc]) -> dict[int, TensorDesc]:
    descs = dict(node._input_descs)
    if node._role is Role.INPUT:
        data = node._outputs[0]
        if inference.is_pinned(data) and 0 in descs and node not in node.graph._book.pending.input_descs:
            descs[0] = _with_facts(descs[0], data._facts or UNKNOWN)
        return descs
    for index, (value, facts) in enumerate(zip(node._inputs, inference.port_facts(node), strict=True)):
        stored = descs.get(index)
        if value is None or facts is None:
            if stored is not None and stored.format is not None and inference.is_port_stale(node, index, UNKNOWN):
                del descs[index]
        elif stored is None or stored.format is None:
            descs[index] = _with_facts(outputs.get(value) or value._desc or TensorDesc(), facts)
        elif stored._source is None or (
            inference.is_port_stale(node, index, value._facts or UNKNOWN) and not _alike(facts, facts_of(stored))
        ):
            descs[index] = _with_facts(stored, facts)
    return descs


def _alike(a: Facts, b: Facts) -> bool:
    """Whether a GE desc would be the same for both."""

    def dims(facts: Facts) -> object:
        return facts.shape and [dim if isinstance(dim, int) else -1 for dim in facts.shape]

    return dims(a) == dims(b) and not other_dtype(a.dtype, b.dtype) and a.format == b.format


def _with_facts(desc: TensorDesc, facts: Facts) -> TensorDesc:
    stated = facts_of(desc)
    facts = fill(
        facts,
        Facts(
            stated.dtype,
            stated.shape if facts.shape is None and not conflicts(facts, stated) else None,
            None,
            stated.format,
        ),
    )
    origin = desc.origin_format if desc.origin_format != desc.format else facts.format
    return desc.replace(dtype=facts.dtype, shape=facts.shape, format=facts.format, origin_format=origin)

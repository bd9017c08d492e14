"""All that is stored about types. `analysis/inference.py` works them out; only this module writes them.

A value has up to three accounts of its type:

- its *desc*, which the file or a pass states, and which may be stale;
- its *cached facts*, which inference has computed for the graph as it is now;
- its *recorded facts*, which held when types were last recorded. That happens before and after each pass.

Cached facts are computed on demand. An edit calls `invalidate`, which drops the facts of the edited
node and of everything downstream. That walk can stop at a value without cached facts, because
inference computes a node's inputs before the node: nothing that depends on such a value has any.
So a run of edits costs one walk in all, not one each.

Recorded facts make inferring again cheap. `Pending` remembers what each edited thing was at the
last recording. A node that is not edited, and whose inputs come out as they were recorded, takes its
recorded facts back without running its shape function or its checks. Equal facts are kept as one
object, so that this comparison is nearly always by identity.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from gerewrite.ir.desc import says_no_more
from gerewrite.ir.inference_context import InferenceContext, NamedSizes
from gerewrite.ir.internals import Role, live_producer
from gerewrite.ir.journal import Edit

if TYPE_CHECKING:
    from gerewrite.ir.desc import Facts, TensorDesc
    from gerewrite.ir.node import Node
    from gerewrite.ir.state import ModelState
    from gerewrite.ir.value import Value


class TypeFault(Protocol):
    """What this module needs to know of a violation."""

    @property
    def code(self) -> str: ...
    @property
    def node(self) -> Node: ...
    @property
    def message(self) -> str: ...


@dataclass(slots=True)
class Pending:
    """What edited things were at the last recording.

    An undone edit leaves its record here, where it then equals the present and so means nothing.
    """

    added: dict[Node, None] = field(default_factory=dict)
    inputs: dict[Node, tuple[Value | None, ...]] = field(default_factory=dict)
    attrs: dict[Node, dict[str, Any]] = field(default_factory=dict)
    input_descs: dict[Node, dict[int, TensorDesc]] = field(default_factory=dict)
    descs: dict[Value, TensorDesc | None] = field(default_factory=dict)
    # What is known of a new value because it stands for an old one.
    inherited: dict[Value, Facts] = field(default_factory=dict)

    def has_edits(self) -> bool:
        """Whether anything that types follow from has been edited."""
        return bool(self.added or self.inputs or self.attrs or self.descs or self.input_descs)

    def nodes(self) -> dict[Node, None]:
        """The nodes in the graph that have a record."""
        producers = (value._producer for value in self.descs if value._producer)
        touched = (*self.added, *self.inputs, *self.attrs, *self.input_descs, *producers)
        return {node: None for node in touched if node._present}


class TypeState:
    """The part of a model's type state that is not stored on its nodes and values."""

    def __init__(self) -> None:
        self.pending = Pending()
        self.inference_context = InferenceContext()
        # Violations that the model arrived with, and so are nobody's fault.
        self.baseline: Sequence[Any] = ()
        # The violations at the last recording; None before the first.
        self.violations: Sequence[Any] | None = None
        # The nodes where inference failed then, with the cause.
        self.faults: dict[Node, str] = {}
        # The last result of a whole-graph check, with the journal's revision at that time.
        self.checked: tuple[int, Sequence[Any]] | None = None


# Cached facts


def record(value: Value, facts: Facts) -> Facts:
    """Cache what inference has found. Returns the object that is kept."""
    recorded = value._recorded
    if recorded is not None and recorded.same(facts):
        facts = recorded
    if value._facts is not None:
        _forget_forms_of_readers(value)
    value._facts = facts
    return facts


def is_typed(values: Iterable[Value | None]) -> bool:
    """Whether all have cached facts."""
    for value in values:  # noqa: SIM110  (a generator would take twice as long, at every node)
        if value is not None and value._facts is None:
            return False
    return True


def has_no_other_account(node: Node) -> bool:
    """Whether its operator alone says what its one result is: nothing is stated, recorded or inherited of that."""
    if len(node._outputs) != 1 or node._role is not Role.OP or node._subgraphs:
        return False
    (value,) = node._outputs
    types = node._graph._state.types
    if value._desc is not None or value._recorded is not None:
        return False
    return value not in types.pending.inherited and value not in types.inference_context.marked_unknown


def ports_add_nothing(node: Node) -> bool:
    """Whether the descs of a node's ports say no more than the cached facts of what they read."""
    for port, desc in node._input_descs.items():
        value = node._inputs[port] if port < len(node._inputs) else None
        if value is not None and (value._facts is None or not says_no_more(desc, value._facts)):
            return False
    return True


def maybe_outdated(nodes: Iterable[Node], others: Container[Node]) -> Iterator[Node]:
    """Those that lack facts, or whose operands may not be as recorded; and the `others`. Each is asked in its turn."""
    for node in nodes:
        if node in others or node._subgraphs or (node._outputs and node._outputs[0]._facts is None):
            yield node
            continue
        for value in node._inputs:
            if value is not None and (value._facts is not value._recorded or value._facts is None):
                yield node
                break


def record_fault(node: Node, cause: str | None) -> None:
    """Note why inference fails at a node, or that it does not."""
    node._fault = cause


def restore(node: Node) -> None:
    """Give a node that no edit has affected its recorded facts back."""
    node._fault = node._graph._state.types.faults.get(node)
    for value in node._outputs:
        value._facts = value._recorded


def assume(value: Value, facts: Facts) -> None:
    """Take `facts` for an input, which may be more than a desc can say. They last until it is next invalidated."""
    invalidate(live_producer(value))
    record(value, facts)


def inherit(new: Value, old: Facts, combined: Facts) -> None:
    """Note that a new value equals one with the facts `old`, and so has the `combined` facts of both."""
    new._graph._state.types.pending.inherited[new] = old
    if new._facts is not combined:
        new._facts = combined
        _forget_forms_of_readers(new)


def _forget_forms_of_readers(value: Value) -> None:
    for reader, _ in value._uses:
        reader._form = None


def invalidate(start: Node) -> None:
    """Drop the cached facts of a node and of all that depends on it."""
    stack = [start]
    while stack:
        node = stack.pop()
        node._form = None
        if not node._outputs or node._role is Role.OUTPUT:
            # What a subgraph returns decides the types of the node that runs it.
            owner = node._graph._parent
            if owner is None:
                continue
            node = owner
        else:
            # The inputs of a body follow from those of the node that runs it.
            for subgraph in node._subgraphs:
                stack += subgraph._by_type.get("Data", ())
        for value in node._outputs:
            if value._facts is not None:
                value._facts = None
                for reader, _ in value._uses:
                    stack.append(reader)


def mark_unknown(values: Iterable[Value]) -> None:
    """Treat these values' shapes and elements as unknown, and drop what followed from them. No undo ends that."""
    for value in values:
        types = value._graph._state.types
        types.inference_context.marked_unknown.add(value)
        types.pending.inherited.clear()
        types.checked = None
        if value._producer is not None:
            invalidate(value._producer)


# Recorded facts


class TypeRecord(NamedTuple):
    """The type state at one recording. `facts` has the values that differ from the one before or after."""

    pending: Pending
    violations: Sequence[TypeFault] | None
    facts: Mapping[Value, Facts | None]


class RecordTypes(Edit["ModelState", TypeRecord]):
    """A recording, as an edit, so that undoing a pass brings back the one before it."""

    __slots__ = ()

    def store(self, value: TypeRecord) -> None:
        _adopt(self.subject.types, value)


class ReadSizes(Edit["ModelState", tuple[NamedSizes, TypeRecord]]):
    """A new reading of the names of sizes, after which no type is known."""

    __slots__ = ()

    def store(self, value: tuple[NamedSizes, TypeRecord]) -> None:
        sizes, types_record = value
        self.subject.types.inference_context.sizes = sizes
        self.subject.dialect.use_forms_for(sizes.key)
        _adopt(self.subject.types, types_record._replace(pending=Pending()))
        for each in types_record.facts:
            each._facts = None
            if each._producer is not None:
                each._producer._form = None


def record_baseline(state: ModelState, violations: Sequence[TypeFault], values: Iterable[Value]) -> None:
    """The first recording, of a graph as it was loaded. It is no edit."""
    state.types.baseline = violations
    _adopt(state.types, TypeRecord(state.types.pending, violations, {}))
    for value in values:
        value._recorded = value._facts


def values_of(nodes: Sequence[Node]) -> list[Value]:
    """The nodes' results, and then their operands that nothing produces."""
    results = [value for node in nodes for value in node._outputs]
    return results + [value for node in nodes for value in node._inputs if value and value._producer is None]


def unrecorded(values: Iterable[Value]) -> dict[Value, Facts | None]:
    """The cached facts that are not the recorded ones."""
    return {value: value._facts for value in values if value._facts is not value._recorded}


def record_all(state: ModelState, violations: Sequence[TypeFault], facts: Mapping[Value, Facts | None]) -> None:
    """Take these facts and violations as those that later edits are compared with."""
    state.journal.write(RecordTypes(state, _last_record(state, facts), TypeRecord(Pending(), violations, facts)))
    remember_check(state, violations)


def record_violations(state: ModelState, violations: Sequence[TypeFault]) -> None:
    """A recording where no type can have changed. Renaming, for one, can still make or mend a violation."""
    state.types.violations = violations


def read_sizes(state: ModelState, sizes: NamedSizes, values: Sequence[Value]) -> None:
    """Read the names of sizes in this way from now on. `values` are all the model's, whose facts are dropped."""
    before = (state.types.inference_context.sizes, _last_record(state, values))
    after = (sizes, TypeRecord(Pending(), None, dict.fromkeys(values)))
    state.journal.write(ReadSizes(state, before, after))


def remember_check(state: ModelState, violations: Sequence[TypeFault]) -> None:
    """Keep the result of a whole-graph check until the next edit."""
    state.types.checked = (state.journal.revision, violations)


def _last_record(state: ModelState, values: Iterable[Value]) -> TypeRecord:
    return TypeRecord(state.types.pending, state.types.violations, {value: value._recorded for value in values})


def _adopt(types: TypeState, types_record: TypeRecord) -> None:
    types.pending = types_record.pending
    types.violations = types_record.violations
    types.faults = {each.node: each.message for each in types_record.violations or () if each.code == "shape"}
    for value, facts in types_record.facts.items():
        value._recorded = facts

"""What nodes of one operator, with equal attributes and equal types of operands, have in common: their *form*.

Types, validity and the reading as a portable operator follow from the form, so each is worked out at the first node
that has it. A node keeps its form until it is edited, or the facts of an operand are dropped.

Some answers depend on more, as the shape of a Resize does on the elements of its scales. `observe` notices that while
the answer is worked out, and such an answer is not kept.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from gerewrite import registrations
from gerewrite.ir.internals import Role, attrs_of
from gerewrite.ir.memo import last_read
from gerewrite.ir.shared_attrs import SharedAttrs, text_of
from gerewrite.ir.type_state import is_typed
from gerewrite.ir.value import Value

if TYPE_CHECKING:
    from gerewrite.ir.graph import Graph
    from gerewrite.ir.node import Node
    from gerewrite.ir.operator import Operator

T = TypeVar("T")
# The key of a wider node would take too long to make.
_MAX_PORTS = 16
_UNSEEN: Any = object()
_OPERAND_TYPES = frozenset({Value, type(None)})
_FACTS_AND_ROLE = attrgetter("_facts", "_producer._role")
_WHEREABOUTS = attrgetter("_graph", "_producer._present")
# The operands whose shape was asked for, by port, with True where that was more than the rank.
Looks: TypeAlias = Sequence[tuple[int, bool]]


class Answer(NamedTuple):
    """Something that holds for every node of a form, and what it took to find that out."""

    value: Any
    looks: Looks


class Form(dict[Hashable, Answer]):
    """The answers that are known so far, each under its question."""

    __slots__ = ("revision",)

    def __init__(self) -> None:
        self.revision = registrations.revision


def form_of(node: Node) -> Form | None:
    """None for a node that shares nothing, and while the type of an operand is not known. This infers nothing."""
    form = node._form
    if form is not None and form.revision == registrations.revision:
        return form
    if node._role is not Role.OP or node._domain:
        return None
    attrs = attrs_of(node) if node._attrs is None else node._attrs
    outputs = node._outputs
    if type(attrs) is not SharedAttrs or len(outputs) > _MAX_PORTS or (operands := operands_key(node._inputs)) is None:
        return None
    dialect = node._graph._state.dialect
    are_read = len(outputs) == 1 or tuple([bool(value._uses) for value in outputs])
    key = node._type, attrs.text, are_read, operands, dialect.form_details(node)
    form = dialect.forms.get(key, _UNSEEN)
    if form is _UNSEEN:
        form = dialect.forms.keep(key, Form() if is_typed(node._inputs) and dialect.has_form(node) else None)
    # Nothing tells a node when an output gains a reader, nor one that is in no graph when its operands change.
    if are_read is True and node._present:
        node._form = form
    return form


def operands_key(operands: Sequence[Value | None]) -> Hashable | None:
    """The operands' cached facts and their producers' roles, and which ports are open or read one value."""
    if len(operands) > _MAX_PORTS:
        return None
    try:
        types = tuple(map(_FACTS_AND_ROLE, filter(None, operands)))
    except AttributeError:
        # A broken file reads a name that nothing produces.
        return None
    # Plugins and prototypes change what operators mean.
    return registrations.revision, types, *map([None, *operands].index, operands)


def key_of_call(graph: Graph, op: Operator, args: Sequence[Any], attrs: Mapping[str, Any]) -> Hashable | None:
    """Calls with one key are written alike, and are valid or not alike. None for a call with a literal operand."""
    if not args or not _OPERAND_TYPES.issuperset(map(type, args)):
        return None
    operands, text = operands_key(args), text_of(attrs)
    if operands is None or text is None:
        return None
    return op, text, operands, graph, *map(_WHEREABOUTS, filter(None, args))


def observe(graph: Graph, operands: Sequence[Value | None], work: Callable[[], T]) -> tuple[T, Looks | None]:
    """Do the work. Also returns its looks, or None if it has read something that `operands_key` does not have."""
    context = graph._state.types.inference_context
    outer, elements, surroundings = context.asked, last_read.elements, last_read.surroundings
    asked: dict[Value, bool] = {}
    context.asked = asked
    try:
        result = work()
    finally:
        context.asked = outer
        for value, saw_sizes in asked.items() if outer is not None else ():
            _note_look(outer, value, saw_sizes)
    if last_read.surroundings is not surroundings or not all(value in operands or value.is_const for value in asked):
        return result, None
    if last_read.elements is not elements and any(map(_has_untracked_elements, operands)):
        return result, None
    return result, [(operands.index(value), saw_sizes) for value, saw_sizes in asked.items() if value in operands]


def recall(answer: Answer, graph: Graph, operands: Sequence[Value | None]) -> Any:
    """The value of an answer. A rule that gets it relies on these operands' shapes, as it would have at the first."""
    value, looks = answer
    if looks and (asked := graph._state.types.inference_context.asked) is not None:
        for port, saw_sizes in looks:
            _note_look(asked, operands[port], saw_sizes)
    return value


def shared(node: Node, question: Hashable, work: Callable[[Node], T]) -> T:
    """What `work` finds of a node, or has found of an earlier one of its form."""
    form = form_of(node)
    if form is None:
        return work(node)
    if (answer := form.get(question)) is not None:
        known: T = recall(answer, node._graph, node._inputs)
        return known
    result, looks = observe(node._graph, node._inputs, functools.partial(work, node))
    if looks is not None:
        form[question] = Answer(result, looks)
    return result


def _note_look(asked: Any, value: Value | None, saw_sizes: bool) -> None:
    asked[value] = saw_sizes or asked.get(value, False)


def _has_untracked_elements(value: Value | None) -> bool:
    return value is not None and value.is_const and (value._facts is None or value._facts.data is None)


def ports_of(values: Sequence[Value | None], operands: Sequence[Value | None]) -> list[int | None] | None:
    """Where each value is among the operands. None if one is not among them."""
    if not all(value is None or value in operands for value in values):
        return None
    return [None if value is None else operands.index(value) for value in values]


def picked(operands: Sequence[Value | None], ports: Sequence[int | None]) -> list[Value | None]:
    """The operands at those ports."""
    return [None if port is None else operands[port] for port in ports]

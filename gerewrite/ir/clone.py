"""An independent twin of a whole graph, with its type state and indexes. What never changes is shared."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, TypeVar

from gerewrite.ir.attrs import FrozenList
from gerewrite.ir.desc import Facts, TensorDesc
from gerewrite.ir.forms import Form
from gerewrite.ir.graph import Graph
from gerewrite.ir.journal import Journal
from gerewrite.ir.memo import Memo
from gerewrite.ir.node import Node
from gerewrite.ir.state import ModelState, Names
from gerewrite.ir.type_state import TypeState
from gerewrite.ir.value import Value

T = TypeVar("T")


def clone(graph: Graph) -> Graph:
    """The twin of a root graph, or that of a subgraph within the twin of its root."""
    # The twin then needs no record of how the model was before its first edit.
    graph._state.journal.start()
    return _Cloner(type(graph._state.dialect)).clone(graph)


class _Cloner:
    """Like `copy.deepcopy`, but it is iterative, and it leaves messages, tensors and open files alone."""

    def __init__(self, dialect: type) -> None:
        self._mutable = (Graph, Node, Value, ModelState, TypeState, Names, dialect)
        # The types whose instances are shared. It grows as they are met.
        self._plain: set[type] = {Facts, TensorDesc}
        self._twins: dict[int, Any] = {}
        self._unfilled: list[Any] = []

    def clone(self, subject: T) -> T:
        twin: T = self._twin(subject)
        plain = self._plain
        while self._unfilled:
            original = self._unfilled.pop()
            kind: type = type(original)
            blank = self._twins[id(original)]
            for name in (*_slots(kind), *getattr(original, "__dict__", ())):
                field = getattr(original, name)
                # Most fields are plain, and a call for each would double the time.
                setattr(blank, name, field if type(field) in plain else self._twin(field))
        return twin

    def _twin(self, original: Any) -> Any:
        if type(original) in self._plain:
            return original
        if (twin := self._twins.get(id(original))) is None:
            twin = self._twins[id(original)] = self._new_twin(original)
        return twin

    def _new_twin(self, original: Any) -> Any:
        kind = type(original)
        if isinstance(original, self._mutable):
            self._unfilled.append(original)
            return object.__new__(kind)
        if kind is dict:
            return {self._twin(key): self._twin(value) for key, value in original.items()}
        if kind in (list, tuple, set, frozenset, FrozenList):
            return kind(map(self._twin, original))
        if kind is Memo:
            return Memo()
        if kind is Form:
            return None
        if kind is Journal:
            journal = Journal()
            journal.revision = original.revision
            return journal
        if dataclasses.is_dataclass(kind) and kind.__module__.startswith(("gerewrite.ir.", "gerewrite.analysis.")):
            fields = {field.name: self._twin(getattr(original, field.name)) for field in dataclasses.fields(kind)}
            return kind(**fields)
        self._plain.add(kind)
        return original


@functools.cache
def _slots(kind: type) -> tuple[str, ...]:
    names = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
    return tuple(name for name in names if not name.startswith("__"))

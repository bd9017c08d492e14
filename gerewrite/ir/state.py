"""The state that a root graph shares with its subgraphs."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from gerewrite.ir.journal import Journal
from gerewrite.ir.type_state import TypeState

if TYPE_CHECKING:
    from gerewrite.ir.graph import Graph
    from gerewrite.ir.node import Node
    from gerewrite.ir.protocols import Dialect
    from gerewrite.ir.value import Value


T = TypeVar("T")


class Names(Generic[T]):
    """An index from names to their holders. Duplicates are allowed here; the invariants report them.

    Adding, removing and looking up take constant time. The empty name is never listed.
    """

    def __init__(self) -> None:
        self._single: dict[str, T] = {}
        self.shared: dict[str, dict[T, None]] = {}
        # Per stem, a suffix below which every name is taken.
        self._floor: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._single or name in self.shared

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(self._single, self.shared)

    def holders(self, name: str) -> list[T]:
        """Everything that has this name."""
        return [self._single[name]] if name in self._single else list(self.shared.get(name, ()))

    def add(self, name: str, holder: T) -> None:
        """List `holder` under `name`."""
        if self.shared and name in self.shared:
            self.shared[name][holder] = None
        elif name and self._single.setdefault(name, holder) is not holder:
            self.shared[name] = {self._single.pop(name): None, holder: None}

    def add_all(self, holders: Sequence[T], name_of: Callable[[T], str]) -> None:
        """List each under its name, which is not empty."""
        by_name = dict(zip(map(name_of, holders), holders, strict=True))
        if self._single or self.shared or len(by_name) < len(holders):
            for holder in holders:
                self.add(name_of(holder), holder)
        else:
            self._single = by_name

    def discard(self, name: str, holder: T) -> None:
        """Stop listing `holder` under `name`."""
        if self._single.get(name) is holder:
            del self._single[name]
            if self._floor:
                stem, _, suffix = name.rpartition("_")
                if stem in self._floor and suffix.isdecimal():
                    self._floor[stem] = min(self._floor[stem], max(int(suffix), 1))
        elif name in self.shared:
            holders = self.shared[name]
            holders.pop(holder, None)
            if len(holders) == 1:
                (self._single[name],) = self.shared.pop(name)

    def fresh(self, stem: str, reserved: Container[str] = ()) -> str:
        """`stem`, or else the first free one of `stem_1`, `stem_2`, ..."""
        if stem not in self._single and stem not in self.shared and stem not in reserved:
            return stem
        suffix = self._floor.get(stem, 1)
        while (name := f"{stem}_{suffix}") in self or name in reserved:
            suffix += 1
        self._floor[stem] = suffix
        return name


class ModelState:
    """The dialect, the journal, the type state and the model-wide indexes."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.journal = Journal()
        self.types = TypeState()
        self.node_names: Names[Node] = Names()
        self.value_names: Names[Value] = Names()
        self.control_edges = 0
        # Whether any node has ever had one. Most models have none, which spares looking for them.
        self.has_subgraphs = False
        # Whether each node that has inputs is known to be stored before all that need it.
        self.is_sorted = False
        # The nodes that may write into an operand, and those that are new or changed since that was worked out.
        # There are no such lists until `possible_writers` is first called.
        self._writers: dict[Node, None] = {}
        self._unexamined: dict[Node, None] | None = None
        # Remarks for the report of the running pass.
        self.notes: dict[str, None] = {}
        # The files that it was read from, which `save` leaves alone.
        self.readings: tuple[Any, ...] = ()
        self._clock = 0

    def tick(self) -> int:
        """A number larger than any given before."""
        self._clock += 1
        return self._clock

    def note(self, remark: str) -> None:
        """Add a remark to the report of the running pass, once."""
        self.notes[remark] = None

    def add_readings(self, readings: Iterable[Any]) -> None:
        """Note further files that the model comes from."""
        self.readings += tuple(readings)

    def possible_writers(self, graph: Graph, may_write: Callable[[Node], bool]) -> Collection[Node]:
        """All the model's nodes that may write into an operand. Only those that are new or changed are asked."""
        for node in graph.root().get_all_nodes() if self._unexamined is None else self._unexamined:
            # What a subgraph holds can change without a word to the node that runs it.
            if node.subgraphs or may_write(node):
                self._writers[node] = None
        self._unexamined = {}
        return self._writers

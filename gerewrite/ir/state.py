"""The state that a root graph shares with its subgraphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gerewrite.ir.beliefs import Beliefs
from gerewrite.ir.journal import Journal
from gerewrite.ir.names import Names

if TYPE_CHECKING:
    from gerewrite.ir.desc import Facts, TensorDesc
    from gerewrite.ir.node import Node
    from gerewrite.ir.protocols import Dialect
    from gerewrite.ir.value import Value


@dataclass(slots=True)
class Pending:
    """What edited things were when descs were last brought up to date.

    An undone edit leaves its record here, where it then equals the present and so means nothing.
    """

    added: dict[Node, None] = field(default_factory=dict)
    inputs: dict[Node, tuple[Value | None, ...]] = field(default_factory=dict)
    attrs: dict[Node, dict[str, Any]] = field(default_factory=dict)
    input_descs: dict[Node, dict[int, TensorDesc]] = field(default_factory=dict)
    descs: dict[Value, TensorDesc | None] = field(default_factory=dict)
    # What is known of a new value because it stands for an old one.
    inherited: dict[Value, Facts] = field(default_factory=dict)

    def nodes(self) -> dict[Node, None]:
        """The nodes in the graph that have a record."""
        producers = (value.producer for value in self.descs if value.producer)
        touched = (*self.added, *self.inputs, *self.attrs, *self.input_descs, *producers)
        return {node: None for node in touched if node._present}


class Book:
    """The dialect, the journal and the model-wide indexes."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.journal = Journal()
        self.node_names: Names[Node] = Names()
        self.value_names: Names[Value] = Names()
        self.pending = Pending()
        self.beliefs = Beliefs()
        self.control_edges = 0
        # Whether each node that has inputs is known to be stored before all that need it.
        self.is_sorted = False
        # Violations that the model arrived with, and so are nobody's fault.
        self.baseline: Sequence[Any] = ()
        # The violations at the last settling; None before the first.
        self.settled: Sequence[Any] | None = None
        # The nodes where inference failed then, with the cause.
        self.faults: dict[Node, str] = {}
        # The last result of a whole-graph check, with the journal's revision at that time.
        self.checked: tuple[int, Any] | None = None
        # Remarks for the report of the running pass.
        self.notes: dict[str, None] = {}
        self._clock = 0

    def tick(self) -> int:
        """A number larger than any given before."""
        self._clock += 1
        return self._clock

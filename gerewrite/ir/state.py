"""The state that a root graph shares with its subgraphs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gerewrite.ir.journal import Journal
from gerewrite.ir.names import Names
from gerewrite.ir.type_state import TypeState

if TYPE_CHECKING:
    from gerewrite.ir.node import Node
    from gerewrite.ir.protocols import Dialect
    from gerewrite.ir.value import Value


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
        # There are no such lists until `rewrite/guards.py` first needs them.
        self.writers: dict[Node, None] = {}
        self.unexamined: dict[Node, None] | None = None
        # Remarks for the report of the running pass.
        self.notes: dict[str, None] = {}
        self._clock = 0

    def tick(self) -> int:
        """A number larger than any given before."""
        self._clock += 1
        return self._clock

    def note(self, remark: str) -> None:
        """Add a remark to the report of the running pass, once."""
        self.notes[remark] = None

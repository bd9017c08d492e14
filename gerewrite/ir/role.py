"""The roles of nodes."""

from __future__ import annotations

from typing import ClassVar


class Role:
    """What a node is to its graph, whatever the dialect calls it. Not an `Enum`, whose members are slow to look up."""

    OP: ClassVar[Role]
    INPUT: ClassVar[Role]
    CONST: ClassVar[Role]
    OUTPUT: ClassVar[Role]

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> str:
        """A copy is the member itself."""
        return f"Role.{self._name}"


Role.OP, Role.INPUT, Role.CONST, Role.OUTPUT = map(Role, ("OP", "INPUT", "CONST", "OUTPUT"))

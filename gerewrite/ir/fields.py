"""The read-only fields of nodes, values and graphs."""

from __future__ import annotations

from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, Never, NoReturn, TypeVar

from gerewrite.errors import EditError

T = TypeVar("T")

if TYPE_CHECKING:

    class Field(Generic[T]):
        """What a type checker sees of a read-only field."""

        def __get__(self, subject: object, owner: type | None = None) -> T: ...
        def __set__(self, subject: object, value: Never) -> None: ...


def public_field(slot: str, doc: str, advice: str = "") -> Any:
    """A read-only view of a slot that holds nothing mutable. `advice` tells whoever assigns to it what to do."""

    def refuse(subject: object, value: object) -> NoReturn:
        message = f"this field of {subject!r} cannot be assigned"
        raise EditError(f"{message}; {advice}" if advice else message)

    # `attrgetter` runs in C, which makes this about twice as fast as a property written in Python.
    return property(attrgetter(slot), refuse, doc=doc)

"""How the IR shows its fields: to be read by anyone, and written only inside this package."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, Never, NoReturn, TypeVar

from gerewrite.errors import EditError

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

if TYPE_CHECKING:

    class Field(Generic[T]):
        """What a type checker sees of a read-only field."""

        def __get__(self, subject: object, owner: type | None = None) -> T: ...
        def __set__(self, subject: object, value: Never) -> None: ...


class InsideField(property):
    """A field for gerewrite's own packages. It gives the live object, not a copy, and may change between releases."""


def public_field(slot: str, doc: str, advice: str = "") -> Any:
    """A public, read-only view of a slot. `advice` tells whoever assigns to it what to do instead."""
    # `attrgetter` runs in C, which makes this about twice as fast as a property written in Python.
    return property(attrgetter(slot), _refusal(advice), doc=doc)


def inside_field(slot: str, doc: str) -> Any:
    """The same, for gerewrite's own packages."""
    field = InsideField(attrgetter(slot), _refusal(""))
    field.__doc__ = doc
    return field


def inside(method: F) -> F:
    """Marks a method as one for gerewrite's own packages, which the API reference lists apart."""
    vars(method)["is_inside"] = True
    return method


def _refusal(advice: str) -> Callable[[object, object], NoReturn]:
    def refuse(subject: object, value: object) -> NoReturn:
        message = f"this field of {subject!r} cannot be assigned"
        raise EditError(f"{message}; {advice}" if advice else message)

    return refuse

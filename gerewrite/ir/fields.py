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


class _InsideField:
    """Stands in a class's body for a second name of a slot, which it is replaced by."""

    def __init__(self, slot: str, doc: str) -> None:
        self._slot = slot
        self._doc = doc

    def __set_name__(self, owner: type, name: str) -> None:
        # A subclass of `str` has no slots.
        is_slot = self._slot in getattr(owner, "__slots__", ())
        setattr(owner, name, vars(owner)[self._slot] if is_slot else public_field(self._slot, self._doc))
        INSIDE_FIELDS[owner, name] = self._doc


# What each field for gerewrite's own packages holds, by its class and its name.
INSIDE_FIELDS: dict[tuple[type, str], str] = {}


def public_field(slot: str, doc: str, advice: str = "") -> Any:
    """A public, read-only view of a slot. `advice` tells whoever assigns to it what to do instead."""
    # `attrgetter` runs in C, which makes this about twice as fast as a property written in Python.
    return property(attrgetter(slot), _refusal(advice), doc=doc)


def inside_field(slot: str, doc: str) -> Any:
    """A view of a slot for gerewrite's own packages. It gives the live object, and may change between releases.

    Only the type checker keeps it from being written. A rewrite reads hundreds of these, and a property would take
    ten times as long as the slot itself.
    """
    return _InsideField(slot, doc)


def inside(method: F) -> F:
    """Marks a method as one for gerewrite's own packages, which the API reference lists apart."""
    vars(method)["is_inside"] = True
    return method


def _refusal(advice: str) -> Callable[[object, object], NoReturn]:
    def refuse(subject: object, value: object) -> NoReturn:
        message = f"this field of {subject!r} cannot be assigned"
        raise EditError(f"{message}; {advice}" if advice else message)

    return refuse

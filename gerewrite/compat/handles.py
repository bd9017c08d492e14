"""What GE's classes share. Each is a handle of one of our objects, and shows only the names that GE's API has."""

from __future__ import annotations

from types import UnionType
from typing import Generic, NoReturn, TypeVar

T = TypeVar("T")
H = TypeVar("H")


class Handle(Generic[T]):
    """The base of a class of GE's API. `wrap` makes a handle, and `unwrap` gives the object behind one."""

    _target: T


def wrap(cls: type[H], target: object) -> H:
    """A handle of `target`. The class's constructor is GE's, and is not called."""
    handle = cls.__new__(cls)
    vars(handle)["_target"] = target
    return handle


def unwrap(handle: Handle[T]) -> T:
    """The object behind a handle."""
    target: T = vars(handle)["_target"]
    return target


def expect(argument: T, kind: type | UnionType, name: str) -> T:
    """Return the argument, or raise `TypeError` as GE does if it is of another type."""
    if not isinstance(argument, kind):
        raise TypeError(f"{name} cannot be {argument!r:.60}")
    return argument


class Uncopyable:
    """GE's handles refuse to be copied."""

    def __copy__(self) -> NoReturn:
        raise RuntimeError(f"a {type(self).__name__} cannot be copied")

    def __deepcopy__(self, memo: object) -> NoReturn:
        self.__copy__()

"""An index from names to their holders. Duplicates are allowed here; the invariants report them."""

from __future__ import annotations

from collections.abc import Container, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class Names(Generic[T]):
    """Adding, removing and looking up take constant time. The empty name is never listed."""

    def __init__(self) -> None:
        self._single: dict[str, T] = {}
        self.shared: dict[str, dict[T, None]] = {}
        # Per stem, a suffix below which every name is taken.
        self._floor: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._single or name in self.shared

    def __iter__(self) -> Iterator[str]:
        yield from self._single
        yield from self.shared

    def holders(self, name: str) -> list[T]:
        """Everything that has this name."""
        return [self._single[name]] if name in self._single else list(self.shared.get(name, ()))

    def add(self, name: str, holder: T) -> None:
        """List `holder` under `name`."""
        if self.shared and name in self.shared:
            self.shared[name][holder] = None
        elif name and self._single.setdefault(name, holder) is not holder:
            self.shared[name] = {self._single.pop(name): None, holder: None}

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

"""Attributes that many nodes can hold at once, and that can be part of a key."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

SCALARS = frozenset({bool, int, float, str, bytes})
_MAX_ITEMS = 64


class SharedAttrs(dict[str, Any]):
    """Attributes that are all plain data, and that many nodes may hold. Equal `text` means equal attributes.

    It cannot change. A `MappingProxyType` would be slower to read, and `copy.deepcopy` refuses it.
    """

    __slots__ = ("text",)

    def __init__(self, attrs: Mapping[str, Any], text: str) -> None:
        super().__init__(attrs)
        self.text = text

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("many nodes share this dict; replace it with a new one")

    __setitem__ = __delitem__ = __ior__ = setdefault = update = pop = popitem = clear = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return shareable, (dict(self),)


# Shared by all nodes that have nothing to put in a field.
EMPTY: dict[Any, Any] = SharedAttrs({}, "{}")


def shareable(attrs: dict[str, Any]) -> dict[str, Any]:
    """Frozen attributes as `SharedAttrs`, if they can be."""
    if type(attrs) is SharedAttrs:
        return attrs
    if not attrs:
        return EMPTY
    text = text_of(attrs)
    return attrs if text is None else SharedAttrs(attrs, text)


def text_of(attrs: Mapping[str, Any]) -> str | None:
    """A key that tells 1 from 1.0 and True, and 0.0 from -0.0. None unless all the attributes are plain data."""
    return repr(attrs) if not attrs or all(map(is_plain_data, attrs.values())) else None


def is_plain_data(value: object) -> bool:
    """Whether its `repr` is short, and says all about it. That of a NaN leaves its sign and payload out."""
    if isinstance(value, list | tuple):
        return len(value) <= _MAX_ITEMS and all(map(is_plain_data, value))
    return value == value if type(value) in SCALARS else value is None or isinstance(value, np.dtype)

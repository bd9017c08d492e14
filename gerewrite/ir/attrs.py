"""A node's attributes, as a mapping whose changes go through the journal."""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from gerewrite.errors import ArgumentError, EditError
from gerewrite.ir import edits
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.internals import attrs_of
from gerewrite.ir.shared_attrs import SCALARS
from gerewrite.ir.tensor import Tensor

if TYPE_CHECKING:
    from gerewrite.ir.node import Node

_MAX_COMPARED_ELEMENTS = 64


class FrozenList(list[Any]):
    """A list that refuses changes in place, since the journal would not see them."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise EditError("an attribute's list cannot change in place; copy it with list(...) and assign that")

    __setitem__ = __delitem__ = append = extend = insert = pop = remove = clear = sort = reverse = _refuse

    def __iadd__(self, other: Any) -> list[Any]:  # type: ignore[override,misc]
        return [*self, *other]

    def __imul__(self, count: Any) -> list[Any]:  # type: ignore[override,misc]
        return [*self * count]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def freeze(value: Any) -> Any:
    """The form in which a node keeps an attribute, which shares nothing mutable with `value`."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, np.ndarray):
        return Tensor.of(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list | tuple | range):
        return FrozenList(map(freeze, value))
    if isinstance(value, type) and issubclass(value, np.generic):
        return np.dtype(value)
    if value is None:
        raise ArgumentError("an attribute cannot be None; leave it out or delete it")
    return _copy_if_mutable(value)


def thaw(value: Any) -> Any:
    """An attribute as users see it: tensors are arrays, and descs and messages are copies."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, Tensor):
        return value.array()
    if isinstance(value, list):
        is_safe = isinstance(value, FrozenList) and SCALARS.issuperset(map(type, value))
        return value if is_safe else FrozenList(map(thaw, value))
    return _copy_if_mutable(value)


def _copy_if_mutable(value: Any) -> Any:
    is_message = hasattr(value, "DESCRIPTOR")
    return copy.copy(value) if is_message or isinstance(value, TensorDesc | dict | set | bytearray) else value


def plain(attribute: Any) -> Any:
    """A copy of an attribute, or of a mapping of them, that a user's function may change."""
    if isinstance(attribute, Mapping):
        return {key: plain(value) for key, value in attribute.items()}
    return [plain(item) for item in attribute] if isinstance(attribute, list) else thaw(attribute)


def hashable(attribute: Any) -> Hashable:
    """A key that is equal for equal attributes. Graphs and large tensors go by identity."""
    if isinstance(attribute, list):
        return tuple(map(hashable, attribute))
    if isinstance(attribute, Tensor) and math.prod(attribute.shape) <= _MAX_COMPARED_ELEMENTS:
        array = attribute.array()
        if array is not None and array.dtype != object:
            return array.dtype, array.shape, array.tobytes()
    return (type(attribute), attribute) if isinstance(attribute, Hashable) else object()


class Attrs(MutableMapping[str, Any]):
    """The attributes that the file has, under the dialect's own names."""

    __slots__ = ("_node",)

    def __init__(self, node: Node) -> None:
        self._node = node

    def __getitem__(self, key: str) -> Any:
        return thaw(attrs_of(self._node)[key])

    def __setitem__(self, key: str, value: Any) -> None:
        if not isinstance(key, str):
            raise ArgumentError(f"an attribute's name is a str, not {key!r}")
        edits.set_attrs(self._node, {**attrs_of(self._node), key: freeze(value)})

    def __delitem__(self, key: str) -> None:
        attrs = dict(attrs_of(self._node))
        del attrs[key]
        edits.set_attrs(self._node, attrs)

    def __contains__(self, key: object) -> bool:
        return key in attrs_of(self._node)

    def __iter__(self) -> Iterator[str]:
        return iter(attrs_of(self._node))

    def __len__(self) -> int:
        return len(attrs_of(self._node))

    def __repr__(self) -> str:
        return repr(dict(self))

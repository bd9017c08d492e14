"""Attributes and tensors, between GE's messages and Python values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.ge import descs
from gerewrite.dialects.ge.schema import AttrDef, Attribute, GraphDef
from gerewrite.errors import SpellingError
from gerewrite.files.reading import Span
from gerewrite.files.wire import LARGE, Blobs, Piece, bytes_of, size_of
from gerewrite.ir.attrs import FrozenList
from gerewrite.ir.desc import Array, TensorDesc
from gerewrite.ir.tensor import Place, Tensor

PAYLOADS = frozenset({"ge.proto.TensorDef.data"})
# A kind is the field that holds a single value, or `[field]` for a list. These go by `val_type`.
_LIST_FIELDS = ("", "s", "i", "f", "b", "bt", "td", "t", "g", "na", "dt")
_NESTED = {"list_list_int": ("list_list_i", "list_i"), "list_list_float": ("list_list_f", "list_f")}
_ROW_KINDS = {"list_list_int": "[i]", "list_list_float": "[f]"}
_MESSAGE_FIELDS = ("t", "td", "g")
# A bool is an int to Python, so it comes first.
_ITEM_KINDS = (
    (bool, "b"), (int, "i"), (float, "f"), (str, "s"), (bytes, "bt"),
    (np.dtype, "dt"), (Tensor, "t"), (TensorDesc, "td"), (GraphDef, "g"),
)  # fmt: skip
# What else a value of each kind may be written as, where the attribute expects that.
_ALSO = {"i": ("f", "b", "dt"), "b": ("i",), "dt": ("i",), "bt": ("s",), "s": ("bt",)}


def stored_kind(proto: Any) -> str | None:
    """The kind of an attribute in a file. A list without `val_type` goes by the member that it fills."""
    field: str | None = proto.WhichOneof("value")
    if field != "list":
        return field
    listed = proto.list
    if 0 < listed.val_type < len(_LIST_FIELDS):
        return f"[{_LIST_FIELDS[listed.val_type]}]"
    return next((f"[{name}]" for name in _LIST_FIELDS[1:] if getattr(listed, name)), "[i]")


def decode(proto: Any, blobs: Blobs) -> Any:
    """An attribute's value; the message itself if Python has no type for it."""
    kind = stored_kind(proto)
    if kind in _NESTED:
        outer, inner = _NESTED[kind]
        rows = getattr(getattr(proto, kind), outer)
        return FrozenList(FrozenList(getattr(row, inner)) for row in rows)
    if kind is None or kind in ("func", "expression", "g", "[g]", "[na]"):
        return proto
    if kind == "[s]" and proto.list.i:
        # TorchAir keeps ports and their formats in one list.
        return proto
    if kind.startswith("["):
        field = kind.strip("[]")
        return FrozenList(_decode_item(item, field, blobs) for item in getattr(proto.list, field))
    return _decode_item(getattr(proto, kind), kind, blobs)


def _decode_item(item: Any, field: str, blobs: Blobs) -> Any:
    if field == "s":
        try:
            return item.decode()
        except UnicodeDecodeError:
            return item
    if field == "t":
        return read_tensor(item, blobs.resolve(item.data))
    if field == "td":
        return descs.read_desc(item.SerializeToString())
    return descs.API_DTYPES.get(item, item) if field == "dt" else item


def read_tensor(proto: Any, data: Piece) -> Tensor:
    """A tensor that reads `data` when asked. Bytes that are missing make its value unknown."""
    desc = proto.desc
    return _StoredTensor(descs.DTYPES.get(desc.dtype), tuple(desc.shape.dim[:]), proto, data)


class _StoredTensor(Tensor):
    __slots__ = ()
    home: Piece

    def place(self) -> Place | None:
        return self.home.place() if isinstance(self.home, Span) and self._is_plain() else None

    def _read(self) -> Array | None:
        return np.frombuffer(bytes_of(self.home), self.dtype).reshape(self.shape) if self._is_plain() else None

    def _is_plain(self) -> bool:
        if self.dtype is None or self.dtype.name in ("object", "int4") or min(self.shape, default=0) < 0:
            return False
        return size_of(self.home) == math.prod(self.shape) * self.dtype.itemsize


def kind_of(value: object, expected: str | None = None) -> str | None:
    """The kind that `value` is written as: `expected` if it can be, and None if GE has none for it."""
    if isinstance(value, AttrDef):
        return stored_kind(value) or "empty"
    if isinstance(value, list):
        return _kind_of_list(value, expected)
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        return None
    kind = next((kind for type, kind in _ITEM_KINDS if isinstance(value, type)), None)
    return expected if expected in _ALSO.get(kind or "", ()) else kind


def _kind_of_list(items: list[object], expected: str | None) -> str | None:
    expected_item = item_kind(expected)
    if not items:
        return "[i]" if expected_item is None else expected
    kinds = {kind_of(item, expected_item) for item in items}
    # Integers among floats are floats too.
    if kinds == {"i", "f"}:
        return "[f]"
    if kinds == {"[i]", "[f]"}:
        return "list_list_float"
    if len(kinds) > 1:
        return None
    (kind,) = kinds
    if kind in _LIST_FIELDS:
        return f"[{kind}]"
    return next((nested for nested, row in _ROW_KINDS.items() if row == kind), None)


def item_kind(kind: str | None) -> str | None:
    """The kind of the items of a list; None for a kind that is no list."""
    if kind is None:
        return None
    return kind.strip("[]") if kind.startswith("[") else _ROW_KINDS.get(kind)


def encode(proto: Any, value: Any, expected: str | None, blobs: Blobs) -> None:
    """Put a value that `kind_of` accepts into `proto`."""
    if isinstance(value, AttrDef):
        proto.CopyFrom(value)
        return
    kind = kind_of(value, expected) or ""
    field = kind.strip("[]")
    proto.Clear()
    if kind in _NESTED:
        outer, inner = _NESTED[kind]
        getattr(proto, kind).SetInParent()
        rows = getattr(getattr(proto, kind), outer)
        for row in value:
            getattr(rows.add(), inner).extend(row)
    elif kind.startswith("["):
        proto.list.val_type = _LIST_FIELDS.index(field)
        listed = getattr(proto.list, field)
        for item in value:
            if field in _MESSAGE_FIELDS:
                _write_message(listed.add(), item, blobs)
            else:
                listed.append(_scalar(item, field))
    elif field in _MESSAGE_FIELDS:
        _write_message(getattr(proto, field), value, blobs)
    else:
        setattr(proto, field, _scalar(value, field))


def entry_of_strings(name: str, strings: Sequence[str | bytes]) -> bytes:
    """An attribute that is a list of strings, as a packed node holds it."""
    entry = Attribute(key=name)
    listed = entry.value.list
    listed.val_type = _LIST_FIELDS.index("s")
    listed.s.extend([each if isinstance(each, bytes) else str(each).encode() for each in strings])
    encoded: bytes = entry.SerializeToString()
    return encoded


def _scalar(item: object, field: str) -> object:
    """A value in the type that protobuf takes for the field."""
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, np.dtype):
        return descs.api_code(item)
    if field == "b":
        return bool(item)
    return int(item) if isinstance(item, bool) else item


def _write_message(proto: Any, item: object, blobs: Blobs) -> None:
    if isinstance(item, Tensor):
        _write_tensor(proto, item, blobs)
    elif isinstance(item, TensorDesc):
        descs.write_desc(proto, item)
    else:
        proto.CopyFrom(item)


def _write_tensor(proto: Any, tensor: Tensor, blobs: Blobs) -> None:
    if isinstance(tensor.home, Span) and tensor.place() is not None:
        descs.write_desc(proto.desc, TensorDesc(tensor.dtype, tensor.shape))
        proto.data = blobs.token(tensor.home)
        return
    array = tensor.array()
    if array is None and tensor.source is not None and tensor.source.DESCRIPTOR is proto.DESCRIPTOR:
        proto.CopyFrom(tensor.source)
        # The token that the message has may be another model's.
        proto.data = blobs.token(tensor.home) if isinstance(tensor.home, Span) else tensor.home
        return
    if array is None or array.dtype.name in ("object", "int4"):
        raise SpellingError("a constant is unknown, or of a dtype whose layout in GE is not known")
    descs.write_desc(proto.desc, TensorDesc(array.dtype, array.shape))
    large = array.nbytes > LARGE
    proto.data = blobs.token(array.reshape(-1).view(np.uint8).data) if large else array.tobytes()

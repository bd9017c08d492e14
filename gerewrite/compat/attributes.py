"""The values of attributes, between GE's Python API and the IR."""

from __future__ import annotations

import enum

import numpy as np

from gerewrite.compat.enums import DataType, data_type_of, dtype_of
from gerewrite.compat.handles import unwrap
from gerewrite.compat.tensors import Tensor, tensor_of
from gerewrite.dialects.ge.attributes import item_kind
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.tensor import Tensor as StoredTensor


def to_ge(held: object) -> object:
    """One of our attributes, as GE's calls return it."""
    if isinstance(held, list):
        return [to_ge(item) for item in held]
    if isinstance(held, StoredTensor):
        return tensor_of(held.array(), TensorDesc(held.dtype, held.shape))
    if isinstance(held, bytes):
        return held.decode(errors="replace")
    return data_type_of(held) if isinstance(held, np.dtype) else held


def from_ge(given: object, kind: str | None = None) -> object:
    """An attribute that a pass gives, as we keep it. `kind` is what the operator's prototype expects."""
    if isinstance(given, Tensor) and unwrap(given).array is not None:
        return unwrap(given).array
    if not isinstance(given, list | tuple):
        return _item_from_ge(given, kind)
    # Lists nest only where the prototype says so.
    inner = item_kind(kind)
    convert = _item_from_ge if item_kind(inner) is None else from_ge
    return [convert(item, inner) for item in given]


def _item_from_ge(given: object, kind: str | None) -> object:
    if isinstance(given, DataType):
        dtype = dtype_of(given)
        return int(given) if kind == "i" or dtype is None else dtype
    if isinstance(given, float) or (kind == "f" and isinstance(given, int)):
        return float(np.float32(given))
    if not isinstance(given, str | int):
        raise ValueError(f"an attribute cannot be {given!r:.60}")
    return given.value if isinstance(given, enum.Enum) else given

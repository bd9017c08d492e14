"""Types, attributes and constants as the page shows them. Each is short, so that a page holds no full weights."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from gerewrite.errors import GerewriteError
from gerewrite.ir.desc import DType, TensorDesc
from gerewrite.ir.dims import format_shape
from gerewrite.ir.graph import Graph
from gerewrite.ir.protocols import Dialect
from gerewrite.ir.tensor import Tensor

_ELEMENTS, _ITEMS, _CHARACTERS = 16, 64, 600
# A larger tensor is not read for the sake of its first elements.
_MAX_PREVIEWED = 1 << 26


def dtype_text(dtype: DType | None, dialect: Dialect) -> str:
    """A dtype in the dialect's words."""
    with contextlib.suppress(GerewriteError):
        return "?" if dtype is None else dialect.dtype_name(dtype)
    return str(dtype)


def preview(tensor: Tensor | None) -> str:
    """The first elements of a constant."""
    count = 0 if tensor is None else math.prod(tensor.shape)
    if count > _MAX_PREVIEWED:
        return f"{count:,} elements"
    array = None if tensor is None else tensor.array()
    if array is None:
        return "not in the file"
    head = array.reshape(-1)[:_ELEMENTS]
    shown = ", ".join(f"{float(each):.5g}" if head.dtype.kind == "f" else str(each)[:40] for each in head)
    return shown if not tensor or not tensor.shape else f"[{shown}{', …' * (count > _ELEMENTS)}]"


def attribute_text(value: Any, dialect: Dialect) -> str:
    """An attribute, cut short if it is long."""
    if isinstance(value, list):
        text = f"[{', '.join(attribute_text(each, dialect) for each in value[:_ITEMS])}{', …' * (len(value) > _ITEMS)}]"
    elif isinstance(value, Tensor):
        text = f"{dtype_text(value.dtype, dialect)}{format_shape(value.shape)} {preview(value)}"
    elif isinstance(value, bool):
        text = str(value).lower()
    elif isinstance(value, float):
        with np.errstate(over="ignore"):
            text = str(np.float32(value))
    elif isinstance(value, np.dtype):
        text = dtype_text(value, dialect)
    elif isinstance(value, bytes):
        text = f"{len(value):,} bytes"
    else:
        text = (
            value.name if isinstance(value, Graph) else str(value) if isinstance(value, str | int | TensorDesc) else "…"
        )
    return text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}…"

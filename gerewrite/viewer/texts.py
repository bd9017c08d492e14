"""Types, attributes and constants as the page shows them. A page holds no full weights."""

from __future__ import annotations

import math

import numpy as np
from onnx import AttributeProto

from gerewrite.errors import GerewriteError
from gerewrite.ir.desc import DType, TensorDesc
from gerewrite.ir.dims import format_shape
from gerewrite.ir.graph import Graph
from gerewrite.ir.protocols import Dialect
from gerewrite.ir.tensor import Tensor

_MAX_ELEMENTS = 16
# The details can be searched, so an attribute is there in full, unless it is as large as a weight.
_MAX_ITEMS = 100_000
_MAX_ATTRIBUTE_CHARACTERS = 2_000_000
_MAX_CHARACTERS = 600
_MAX_ELEMENT_CHARACTERS = 40
# A larger tensor is not read for the sake of its first elements.
_MAX_PREVIEWED = 1 << 26


def dtype_text(dtype: DType | None, dialect: Dialect) -> str:
    """A dtype in the dialect's words."""
    if dtype is None:
        return "?"
    try:
        return dialect.dtype_name(dtype)
    except GerewriteError:
        return str(dtype)


def preview(tensor: Tensor | None) -> str:
    """The first elements of a constant."""
    if tensor is None:
        return "not in the file"
    count = math.prod(tensor.shape)
    if count > _MAX_PREVIEWED:
        return f"{count:,} elements"
    array = tensor.array()
    if array is None:
        return "not in the file"
    head = array.reshape(-1)[:_MAX_ELEMENTS]
    if head.dtype.kind == "f":
        elements = [f"{float(each):.5g}" for each in head]
    else:
        elements = [shortened(str(each), _MAX_ELEMENT_CHARACTERS) for each in head]
    return _listed(elements, count) if tensor.shape else "".join(elements)


def attribute_text(value: object, dialect: Dialect) -> str:
    """An attribute, cut short if it is very long."""
    return shortened(_full_text(value, dialect), _MAX_ATTRIBUTE_CHARACTERS)


def shortened(text: str, length: int = _MAX_CHARACTERS) -> str:
    """A text that says so if it is cut short."""
    return text if len(text) <= length else f"{text[:length]}…"


def _full_text(value: object, dialect: Dialect) -> str:
    match value:
        case list():
            return _listed([attribute_text(each, dialect) for each in value[:_MAX_ITEMS]], len(value))
        case Tensor():
            return f"{dtype_text(value.dtype, dialect)}{format_shape(value.shape)} {preview(value)}"
        case bool():
            return str(value).lower()
        case float():
            # Files hold 32 bits, and more digits would be noise.
            with np.errstate(over="ignore"):
                return str(np.float32(value))
        case np.dtype():
            return dtype_text(value, dialect)
        case bytes():
            return f"{len(value):,} bytes"
        case Graph():
            return value.name
        case AttributeProto() if value.ref_attr_name:
            return f"the call's {value.ref_attr_name}"
        case str() | int() | TensorDesc():
            return str(value)
    return "…"


def _listed(first: list[str], count: int) -> str:
    """The first of `count` items."""
    items = [*first, "…"] if count > len(first) else first
    return f"[{', '.join(items)}]"

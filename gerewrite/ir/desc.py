"""What is known of a tensor: the desc that a file stores, and the facts that follow from the graph."""

from __future__ import annotations

import dataclasses
import re
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes  # noqa: F401  (teaches NumPy the names of bfloat16 and the like)
import numpy as np

from gerewrite.errors import ArgumentError
from gerewrite.ir.dims import Bounds, Dim, Shape, as_shape, format_shape, is_unknown, parse_shape, product

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, DType]

# Formats that only name a tensor's axes. The others tile and pad it for the device.
PLAIN_FORMATS = frozenset(
    {None, "ND", "NCHW", "NHWC", "CHWN", "HWCN", "NDHWC", "NCDHW", "DHWCN", "DHWNC", "CN", "NC", "NCL"}
)


def as_dtype(dtype: Any) -> DType:
    """Take anything that names a NumPy dtype. Strings are `object`, as in ONNX's arrays."""
    if isinstance(dtype, np.dtype) and dtype.isnative and dtype.kind not in "US":
        return dtype
    try:
        result: DType = np.dtype(dtype)
    except TypeError:
        raise ArgumentError(f"{dtype!r} is not a NumPy dtype") from None
    return np.dtype(object) if result.kind in "US" else result.newbyteorder("=")


def is_float(dtype: DType | None) -> bool:
    """Whether `dtype` is a floating-point type, bfloat16 and the 8-bit ones included."""
    return dtype is not None and (dtype.kind == "f" or (dtype.kind == "V" and "float" in dtype.name))


def other_dtype(a: DType | None, b: DType | None) -> bool:
    """Compare dtypes that may be unknown. NumPy's own `==` takes None for float64."""
    return a is not b and (a is None or b is None or a != b)


@dataclasses.dataclass(slots=True, eq=False)
class TensorDesc:
    """A port's dtype, shape and format, each None if unknown.

    In GE, `shape` and `format` describe storage, and the `origin_` pair is the framework's view.
    A node hands out and keeps copies, so a change counts only once it is passed to `update_*_desc`.
    """

    dtype: DType | None = None
    shape: Shape | None = None
    format: str | None = None
    origin_shape: Shape | None = None
    origin_format: str | None = None
    # The message this was read from. Writers start from it, so that its other fields survive.
    _source: Any = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.dtype = None if self.dtype is None else as_dtype(self.dtype)
        self.shape = None if self.shape is None else as_shape(self.shape)
        self.origin_shape = None if self.origin_shape is None else as_shape(self.origin_shape)

    @classmethod
    def parse(cls, text: str) -> TensorDesc:
        """Read `float32[N,2]`. `float32[]` is a scalar, and `float32` has an unknown rank."""
        match = re.fullmatch(r"\s*(\w+)\s*(?:\[(.*)\])?\s*", text)
        if match is None:
            raise ArgumentError(f"{text!r} is not a type such as 'float32[N,2]'")
        dtype = {"float": "float32", "string": "object"}.get(match[1], match[1])
        return cls(as_dtype(dtype), None if match[2] is None else parse_shape(match[2]))

    def replace(self, **changes: Any) -> TensorDesc:
        """A copy with some fields changed."""
        fields = {"dtype": self.dtype, "shape": self.shape, "format": self.format, "_source": self._source}
        return TensorDesc(
            **{**fields, "origin_shape": self.origin_shape, "origin_format": self.origin_format, **changes}
        )

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, TensorDesc) and not other_dtype(self.dtype, other.dtype) and self._key() == other._key()
        )

    def _key(self) -> tuple[object, ...]:
        return self.shape, self.format, self.origin_shape, self.origin_format

    def __str__(self) -> str:
        return str(Facts(self.dtype, self.shape)) + (f" {self.format}" if self.format else "")


def desc_as_given(
    dtype: DType | None,
    shape: Shape | None,
    format: str | None,
    origin_shape: Shape | None,
    origin_format: str | None,
    source: Any,
) -> TensorDesc:
    """A desc of fields that are in their stored form already. To check that takes most of the time of making one."""
    desc = object.__new__(TensorDesc)
    desc.dtype, desc.shape, desc.format = dtype, shape, format
    desc.origin_shape, desc.origin_format, desc._source = origin_shape, origin_format, source
    return desc


class Facts(NamedTuple):
    """The dtype and shape of a value, and the flat elements of a small integer or bool tensor.

    An element is None where it is unknown.
    """

    dtype: DType | None = None
    shape: Shape | None = None
    data: tuple[Dim | None, ...] | None = None
    format: str | None = None
    # What is assumed of the elements of an input that the checks draw. Inference neither sets nor reads it.
    bounds: Bounds | None = None

    def same(self, other: Facts) -> bool:
        """Equality that does not take an unknown dtype for float64."""
        return self is other or (self == other and (self.dtype is None) == (other.dtype is None))

    def __str__(self) -> str:
        return ("?" if self.dtype is None else self.dtype.name) + format_shape(self.shape)


UNKNOWN = Facts()


def stated_facts(desc: TensorDesc | None) -> Facts:
    """What `desc` states."""
    return UNKNOWN if desc is None else Facts(desc.dtype, desc.shape, None, desc.format)


def says_no_more(stated: TensorDesc | Facts, facts: Facts) -> bool:
    """Whether a stated type neither adds to the facts nor contradicts them. Nearly all of GE's descs are so."""
    if stated.format not in (None, facts.format):
        return False
    if stated.dtype is not facts.dtype and stated.dtype is not None and other_dtype(stated.dtype, facts.dtype):
        return False
    if stated.shape is None or stated.shape == facts.shape:
        return True
    if facts.shape is None or len(stated.shape) != len(facts.shape):
        return False
    for dim, known in zip(stated.shape, facts.shape, strict=True):  # noqa: SIM110  (a generator takes twice as long)
        if dim != known and not is_unknown(dim):
            return False
    return True


# Longer tensors are not shapes, axes or pads, so their elements are not tracked.
MAX_DATA = 64


def tracks_data(dtype: DType | None, shape: Shape | None) -> bool:
    """Whether a tensor of this type is one whose elements `Facts` carries."""
    if dtype is None or dtype.kind not in "iub" or shape is None:
        return False
    return all(isinstance(dim, int) and dim <= MAX_DATA for dim in shape) and product(shape) <= MAX_DATA

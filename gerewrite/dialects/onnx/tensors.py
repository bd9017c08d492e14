"""Tensors and types, between ONNX's messages and the IR."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import SparseTensorProto, TensorProto, TypeProto, numpy_helper

from gerewrite.errors import ReadError, SpellingError
from gerewrite.files import raw_names
from gerewrite.files.reading import Span, WeightFiles
from gerewrite.files.wire import LARGE, Blobs, Piece, bytes_of, size_of
from gerewrite.ir.desc import Array, DType, TensorDesc
from gerewrite.ir.dims import Dim, Shape, Symbol, as_dim, unknown_dim
from gerewrite.ir.tensor import Place, Tensor

# Packed floats lie in the file exactly as raw data does, so they can stay there too.
PAYLOADS = frozenset({"onnx.TensorProto.raw_data", "onnx.TensorProto.float_data", "onnx.TensorProto.double_data"})
# A sparse constant that would be larger than this when dense has an unknown value.
MAX_DENSE_BYTES = 1 << 30

DTYPES: dict[int, DType] = {
    code: np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code)) for code in onnx.helper.get_all_tensor_dtypes()
}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def code_of(dtype: DType) -> int:
    """ONNX's number for a dtype."""
    if dtype not in _CODES:
        raise SpellingError(f"ONNX has no dtype {dtype.name}")
    return _CODES[dtype]


def read_type(proto: TypeProto) -> TensorDesc:
    """A type as a desc, which is blank for a sequence, a map or an optional."""
    desc = TensorDesc(_source=proto)
    if proto.HasField("tensor_type"):
        tensor = proto.tensor_type
        desc.dtype = DTYPES.get(tensor.elem_type)
        if tensor.HasField("shape"):
            desc.shape = tuple(map(_read_dim, tensor.shape.dim))
    return desc


def _read_dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return as_dim(dim.dim_value)
    return as_dim(dim.dim_param) if isinstance(dim.dim_param, str) else unknown_dim()


def write_type(proto: TypeProto, dtype: DType | None, shape: Shape | None) -> None:
    """Make `proto` state this dtype and shape, changing only what differs."""
    if dtype is None and (shape is None or not proto.HasField("tensor_type")):
        return
    tensor = proto.tensor_type
    if dtype is not None:
        tensor.elem_type = code_of(dtype)
    if shape is None or len(shape) != len(tensor.shape.dim):
        tensor.ClearField("shape")
    if shape is None:
        return
    tensor.shape.SetInParent()
    for axis, size in enumerate(shape):
        dim = tensor.shape.dim[axis] if axis < len(tensor.shape.dim) else tensor.shape.dim.add()
        if not isinstance(size, Symbol):
            dim.dim_value = size
        elif not size.is_unknown:
            # The file may have its own way to write the same sum.
            if _read_dim(dim) != size:
                dim.dim_param = str(size)
        elif not (isinstance(old := _read_dim(dim), Symbol) and old.is_unknown):
            dim.ClearField("value")


class Weights:
    """Finds the bytes of one model's tensors: inline, left in the model's file, or external."""

    def __init__(self, blobs: Blobs | None = None, files: WeightFiles | None = None) -> None:
        self.blobs = Blobs() if blobs is None else blobs
        self.files = files
        self.has_external = False

    def external(self, proto: TensorProto) -> Span | None:
        """Where an external tensor lies; None if the model came without a path."""
        if self.files is None:
            return None
        entries = {entry.key: entry.value for entry in proto.external_data}
        try:
            offset = int(entries.get("offset") or 0)
            # Runtimes take a length of 0 for none.
            length = int(entries.get("length") or 0) or _byte_size(proto)
        except ValueError:
            raise ReadError(f"{self.files.model}: the offset or length of {proto.name!r} is not a number") from None
        return self.files.span(proto.name, location_of(proto), offset, length)

    def payload(self, proto: TensorProto) -> tuple[str, Piece] | None:
        """The field and the bytes of a tensor whose message does not hold them."""
        if proto.data_location == TensorProto.EXTERNAL:
            span = self.external(proto)
            return None if span is None else ("raw_data", span)
        if self.blobs:
            for field, dtype in (("raw_data", ""), ("float_data", "<f4"), ("double_data", "<f8")):
                held = getattr(proto, field)
                if 0 < len(held) <= 32:
                    token = np.array(held, dtype).tobytes() if dtype else held
                    if (piece := self.blobs.resolve(token)) is not token:
                        return field, piece
        return None

    def fill(self, proto: TensorProto) -> None:
        """Put a tensor's bytes into its message."""
        if (payload := self.payload(proto)) is None:
            return
        field, piece = payload
        if proto.data_location == TensorProto.EXTERNAL:
            proto.data_location = TensorProto.DEFAULT
            proto.ClearField("external_data")
        if field == "raw_data":
            proto.raw_data = bytes_of(piece)
        else:
            proto.ClearField(field)
            getattr(proto, field).extend(
                np.frombuffer(bytes_of(piece), "<f4" if field == "float_data" else "<f8").tolist()
            )

    def hand_over(self, proto: TensorProto, blobs: Blobs) -> None:
        """Make the copy of one of these tensors' messages hold in the model that has `blobs`.

        A token or a location means something only in the model that it was read with.
        """
        if blobs.origin is self.blobs.origin:
            return
        payload = self.payload(proto)
        if payload is None and proto.data_location == TensorProto.EXTERNAL:
            raise SpellingError(f"the weights of {proto.name!r} cannot be found; load their model from its path")
        if payload is None or size_of(payload[1]) <= LARGE:
            self.fill(proto)
            return
        for field in (payload[0], "data_location", "external_data"):
            proto.ClearField(field)
        proto.raw_data = blobs.token(payload[1])

    def tensor(self, proto: TensorProto | SparseTensorProto) -> Tensor:
        """A tensor that reads its elements when asked."""
        if isinstance(proto, SparseTensorProto):
            return _SparseTensor(DTYPES.get(proto.values.data_type), tuple(proto.dims), proto, self)
        return _DenseTensor(DTYPES.get(proto.data_type), tuple(proto.dims[:]), proto, self)

    def place(self, proto: TensorProto) -> Place | None:
        """See `Tensor.place`."""
        dtype = DTYPES.get(proto.data_type)
        payload = self.payload(proto)
        if dtype is None or payload is None or not isinstance(span := payload[1], Span):
            return None
        return span.place() if span.length == _byte_size(proto) and bits_of(dtype) >= 8 else None

    def array(self, proto: TensorProto) -> Array | None:
        """A tensor's elements; None if they are missing or damaged."""
        dtype = DTYPES.get(proto.data_type)
        payload = self.payload(proto)
        if dtype is None or (payload is None and proto.data_location == TensorProto.EXTERNAL):
            return None
        try:
            stored = proto.raw_data if payload is None else payload[1]
            if size_of(stored) == _byte_size(proto) and bits_of(dtype) >= 8:
                return np.frombuffer(bytes_of(stored), dtype).reshape(proto.dims[:])
            if payload is None:
                return to_array(proto)
            whole = TensorProto()
            whole.CopyFrom(proto)
            self.fill(whole)
            return numpy_helper.to_array(whole)
        except (ValueError, TypeError, MemoryError):
            return None

    def dense(self, proto: SparseTensorProto) -> Array | None:
        """The same for a sparse tensor."""
        values = self.array(proto.values)
        indices = self.array(proto.indices)
        if values is None or indices is None or math.prod(proto.dims) * values.itemsize > MAX_DENSE_BYTES:
            return None
        try:
            dense = np.zeros(tuple(proto.dims), values.dtype)
            if indices.ndim == 1:
                dense.ravel()[indices] = values
            else:
                dense[tuple(indices.T)] = values
        except (ValueError, IndexError):
            return None
        return dense

    def fault(self, tensor: Tensor) -> str | None:
        """Why a tensor's bytes cannot be what its type says, if that shows without reading them."""
        proto = tensor.source
        if not isinstance(proto, TensorProto):
            return None
        if min(tensor.shape, default=0) < 0:
            return f"its shape {list(tensor.shape)} has a negative size"
        payload = tensor.home.payload(proto)
        expected = _byte_size(proto)
        if payload is None and not proto.HasField("raw_data"):
            return None
        size = len(proto.raw_data) if payload is None else size_of(payload[1])
        return None if expected in (None, size) else f"it has {size:,} bytes, but its type needs {expected:,}"


class _DenseTensor(Tensor):
    __slots__ = ()
    home: Weights

    def place(self) -> Place | None:
        return self.home.place(self.source)

    def _read(self) -> Array | None:
        return self.home.array(self.source)


class _SparseTensor(Tensor):
    __slots__ = ()
    home: Weights

    def _read(self) -> Array | None:
        return self.home.dense(self.source)


def write_tensor(proto: TensorProto, tensor: Tensor, blobs: Blobs) -> None:
    """Fill an empty message. A large array is only pointed to, by a token."""
    if isinstance(tensor.source, TensorProto):
        proto.CopyFrom(tensor.source)
        tensor.home.hand_over(proto, blobs)
        return
    array = tensor.array()
    if array is None:
        raise SpellingError("a constant's value is unknown")
    if array.dtype.kind in "biufc":
        proto.data_type = code_of(array.dtype)
        proto.dims.extend(array.shape)
        large = array.nbytes > LARGE
        proto.raw_data = blobs.token(array.reshape(-1).view(np.uint8).data) if large else array.tobytes()
    else:
        proto.CopyFrom(numpy_helper.from_array(array))


def write_sparse_tensor(proto: SparseTensorProto, tensor: Tensor, blobs: Blobs) -> None:
    """Fill an empty message with a sparse tensor that has been read."""
    proto.CopyFrom(tensor.source)
    tensor.home.hand_over(proto.values, blobs)
    tensor.home.hand_over(proto.indices, blobs)


def to_array(proto: TensorProto) -> Array:
    """The elements that a message holds."""
    if proto.data_type != TensorProto.STRING:
        return numpy_helper.to_array(proto)
    # ONNX's own function goes through NumPy's string type, which drops trailing NULs.
    return np.array([each.decode() for each in proto.string_data], object).reshape(proto.dims)


def location_of(proto: TensorProto) -> str:
    """The name of an external tensor's weights file."""
    location = next((entry.value for entry in proto.external_data if entry.key == "location"), "")
    return raw_names.decode(location) if isinstance(location, bytes) else location


def all_tensors(model: onnx.ModelProto) -> Iterator[TensorProto]:
    """Every tensor message in a model, in a fixed order."""
    stack: list[Any] = [*model.functions, model.graph]
    for info in model.training_info:
        stack += [info.initialization, info.algorithm]
    while stack:
        body = stack.pop()
        sparse = list(getattr(body, "sparse_initializer", ()))
        yield from getattr(body, "initializer", ())
        for attribute in (*getattr(body, "attribute_proto", ()), *(a for n in body.node for a in n.attribute)):
            yield from (attribute.t,) if attribute.HasField("t") else attribute.tensors
            sparse += (attribute.sparse_tensor,) if attribute.HasField("sparse_tensor") else attribute.sparse_tensors
            stack += (attribute.g,) if attribute.HasField("g") else attribute.graphs
        for tensor in sparse:
            yield from (tensor.values, tensor.indices)


def _byte_size(proto: TensorProto) -> int | None:
    """The size of a tensor's raw data, in which elements of less than a byte are packed."""
    dtype = DTYPES.get(proto.data_type)
    if dtype is None or dtype.kind == "O":
        return None
    return -(-math.prod(proto.dims[:]) * bits_of(dtype) // 8)


@functools.cache
def bits_of(dtype: DType) -> int:
    """How many bits an element takes in a file. NumPy gives a whole byte to one of 4."""
    if dtype.name.startswith(("int", "uint")):
        return int(ml_dtypes.iinfo(dtype).bits)  # type: ignore[no-untyped-call]
    if dtype.name.startswith("float"):
        return int(ml_dtypes.finfo(dtype).bits)  # type: ignore[no-untyped-call]
    return 8 * dtype.itemsize

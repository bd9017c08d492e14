"""Runs an onnxruntime session on the types that NumPy lacks, such as bfloat16, the float8 types and int4.

Its own `run` refuses them, or returns their bytes as uint8. So they go in and out as raw data.
"""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_NUMPY_TYPES = "bool string float16 float double int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
_PLAIN = {f"tensor({name})" for name in _NUMPY_TYPES}
# NumPy's `isbuiltin` of a type that a library has added.
_USER_DEFINED = 2


class NarrowSession:
    """An `InferenceSession` as a function of its inputs."""

    def __init__(self, session: Any, outputs: Sequence[str]) -> None:
        self.session = session
        self._outputs = outputs
        types = [each.type for each in session.get_outputs() if each.name in outputs]
        self._has_narrow_output = any(type.startswith("tensor") and type not in _PLAIN for type in types)

    def __call__(self, arrays: Mapping[str, Any]) -> list[Any]:
        if self._has_narrow_output:
            values = {name: _to_value(array) for name, array in arrays.items()}
            return [_to_array(value) for value in self.session.run_with_ort_values(self._outputs, values)]
        feeds = {name: _to_value(array) if _is_narrow(array) else array for name, array in arrays.items()}
        return list(self.session.run(self._outputs, feeds))


def _is_narrow(array: Any) -> bool:
    return bool(array.dtype.isbuiltin == _USER_DEFINED)


def _to_value(array: Any) -> Any:
    from onnx import numpy_helper
    from onnxruntime import OrtValue

    if not _is_narrow(array):
        return OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))
    tensor = numpy_helper.from_array(array)
    value = OrtValue.ortvalue_from_shape_and_type(list(array.shape), tensor.data_type)
    if array.size:
        ctypes.memmove(value.data_ptr(), tensor.raw_data, value.tensor_size_in_bytes())
    return value


def _to_array(value: Any) -> Any:
    from onnx import TensorProto, numpy_helper

    if not value.is_tensor():
        return value
    if value.data_type() in _PLAIN:
        return value.numpy().copy()
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return numpy_helper.to_array(TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data))

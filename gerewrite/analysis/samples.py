"""A user's own inputs for a model: reading them, and fitting them to the model's inputs."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gerewrite.analysis.facts import conflicts
from gerewrite.errors import ArgumentError, ReadError, UsageError, suggest
from gerewrite.ir.desc import Array, DType, Facts, is_float
from gerewrite.ir.dims import format_shape
from gerewrite.ir.graph import Graph
from gerewrite.ir.value import Value

OneSample: TypeAlias = Mapping[str, Any] | str | PathLike[str]
Samples: TypeAlias = OneSample | Iterable[OneSample]


class Sample(NamedTuple):
    """An array for each input, by name. `label` is how messages name the sample."""

    label: str
    arrays: Mapping[str, Array]


def read_samples(samples: Samples | None) -> list[Sample]:
    """Take mappings from names to arrays, and `.npz` files."""
    listed = [samples] if isinstance(samples, Mapping | str | PathLike) else list(samples or ())
    found = []
    for number, each in enumerate(listed, 1):
        if isinstance(each, str | PathLike):
            found.append(Sample(fspath(each), _read_file(fspath(each))))
        elif isinstance(each, Mapping):
            found.append(Sample(f"sample {number}", {name: np.asarray(array) for name, array in each.items()}))
        else:
            raise ArgumentError(f"a sample maps input names to arrays, or is an .npz file; not {each!r:.60}")
    return found


def _read_file(path: str) -> dict[str, Array]:
    hint = "write one with numpy.savez(path, NAME=array, ...)"
    try:
        with open(path, "rb") as file:  # noqa: PTH123  (the path is kept as the user wrote it)
            archive = np.load(file, allow_pickle=False)
            if isinstance(archive, np.ndarray):
                raise ReadError(f"{path}: it holds one array without a name, and a sample is an .npz file; {hint}")
            return {name: np.asarray(archive[name]) for name in archive.files}
    except OSError as error:
        raise ReadError(f"{path}: cannot read it: {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise ReadError(f"{path}: it is not an .npz file of numbers, or it is cut off; {hint}") from None


def fitted(sample: Sample, graph: Graph) -> Sample:
    """The sample in the dtypes of the graph's inputs. Raises `UsageError` if it is no input for this graph."""
    inputs = {value.name: value for value in graph.inputs}
    for name in sample.arrays:
        if name not in inputs:
            hint = suggest(str(name), inputs) or f"; it has {_some(list(inputs))}"
            raise UsageError(f"{sample.label}: the model has no input {name!r}{hint}")
    missing = [name for name, value in inputs.items() if name not in sample.arrays and _is_required(value)]
    if missing:
        raise UsageError(f"{sample.label}: it has no array for the input {_some(missing)}")
    arrays = {}
    for name, array in sample.arrays.items():
        dtype = inputs[name].dtype
        shape = inputs[name].facts().shape
        if conflicts(Facts(None, array.shape), Facts(None, shape)):
            raise UsageError(
                f"{sample.label}: {name!r} has the shape {format_shape(array.shape)}, "
                f"and the model takes {format_shape(shape)}"
            )
        if dtype is not None and not _can_convert(array, dtype):
            raise UsageError(f"{sample.label}: {name!r} is {array.dtype.name}, and the model takes {dtype.name}")
        arrays[name] = np.asarray(array, dtype, order="C")
    return Sample(sample.label, arrays)


def _is_required(value: Value) -> bool:
    """An ONNX input may have a default."""
    return value.producer is not None and "value" not in value.producer.attrs


def _can_convert(array: Array, dtype: DType) -> bool:
    """Floats are rounded, since NumPy makes float64 unasked. Nothing else may change."""
    if array.dtype.kind in "OSU" or dtype.kind == "O":
        return array.dtype.kind in "OSU" and dtype.kind == "O"
    if array.dtype.kind == "c":
        return dtype.kind == "c"
    if is_float(dtype):
        return array.dtype.kind != "V" or is_float(array.dtype)
    with np.errstate(all="ignore"):
        return array.dtype.kind != "V" and bool((array.astype(dtype) == array).all())


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(map(repr, names[:4])) + more

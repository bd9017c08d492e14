"""A user's own inputs for a model: reading them, and fitting them to the model's inputs."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike, fspath
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from gerewrite.analysis import sample_files
from gerewrite.analysis.facts import conflicts
from gerewrite.analysis.sample_files import Numbered, Unreadable
from gerewrite.errors import ArgumentError, GerewriteWarning, UsageError, plural, suggest
from gerewrite.ir.desc import Array, DType, Facts, is_float
from gerewrite.ir.dims import Shape, format_shape
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import facts_of
from gerewrite.ir.value import Value

OneSample: TypeAlias = Mapping[str, Any] | Array | str | PathLike[str]
Samples: TypeAlias = OneSample | Iterable[OneSample | Sequence[Array]]


class Sample(NamedTuple):
    """An array for each input, by name, once it is `fitted`. `label` is how messages name the sample."""

    label: str
    arrays: Mapping[str, Array]


def read_samples(samples: Samples | None) -> list[Sample]:
    """Take paths, mappings from names to arrays, and arrays in the order of the inputs."""
    if samples is None:
        return []
    found: list[Sample] = []
    for number, each in enumerate([samples] if isinstance(samples, Mapping | str | PathLike | np.ndarray) else samples):
        label = f"sample {number + 1}"
        arrays: Any = [each] if isinstance(each, np.ndarray) else each
        if isinstance(each, str | PathLike):
            found += map(Sample._make, sample_files.read(fspath(each)).items())
        elif isinstance(each, Mapping):
            found.append(Sample(label, sample_files.keyed({str(name): np.asarray(each[name]) for name in each})))
        elif isinstance(arrays, tuple | list) and all(isinstance(array, np.ndarray) for array in arrays):
            found.append(Sample(label, {Numbered.at(position): array for position, array in enumerate(arrays)}))
        else:
            raise ArgumentError(f"a sample is a path, or arrays by name or in order; not {each!r:.60}")
    return found


def fitted(sample: Sample, graph: Graph, shapes: Mapping[str, Shape] | None = None) -> Sample:
    """The sample under the names and in the dtypes of the graph's inputs, without its other arrays.

    `shapes` stand in for those of some inputs. Raises `UsageError` if it is no input for this graph.
    """
    types = {
        value.name: Facts(value.dtype, (shapes or {}).get(value.name, facts_of(value).shape)) for value in graph.inputs
    }
    try:
        arrays = {name: sample.arrays[key] for name, key in _keys(sample, graph.inputs).items()}
        for array in arrays.values():
            if isinstance(array, Unreadable):
                raise array.error
        arrays = sample_files.shaped(arrays, types)
        return Sample(sample.label, {name: _converted(name, array, types[name]) for name, array in arrays.items()})
    except UsageError as error:
        raise UsageError(f"{sample.label}: {error}") from None


def _keys(sample: Sample, inputs: Sequence[Value]) -> dict[str, str]:
    """Which of the sample's arrays each input gets: by name, and else by position."""
    names = [value.name for value in inputs]
    keys = _by_name(list(sample.arrays), names)
    spare = [key for key in sample.arrays if key not in keys.values()]
    required = [value.name for value in inputs if _is_required(value)]
    missing = [name for name in required if name not in keys]
    unfed = [name for name in names if name not in keys]
    numbered = sorted((key for key in spare if isinstance(key, Numbered)), key=lambda key: key.position)
    if numbered and (missing or not keys):
        return _by_position(numbered, unfed if len(numbered) == len(unfed) else missing, keys, names)
    misspelt = next((f"the model has no input {key!r}{hint}" for key in spare if (hint := suggest(key, unfed))), None)
    if missing or (spare and not keys):
        others = f", and the model has no input {_some(spare)}" if spare else ""
        advice = "one sample has an array for each input, under the input's name"
        raise UsageError(misspelt or f"it has no array for the input {_some(missing or names)}{others}; {advice}")
    if misspelt:
        warnings.warn(f"{sample.label}: {misspelt}", GerewriteWarning, 2)
    return keys


def _by_name(keys: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    """A file's name cannot hold the slashes and colons of an input's, so other punctuation may stand for them."""
    found = {name: keys[keys.index(name)] for name in names if name in keys}
    spare = [key for key in keys if key not in found]
    unfed = [name for name in names if name not in found]
    for name in unfed:
        near = [key for key in spare if _words(key) == _words(name)]
        if near and (near[1:] or sum(_words(other) == _words(name) for other in unfed) > 1):
            raise UsageError(f"it is not clear whether {near[0]!r} is the input {name!r}; give its exact name")
        if near:
            found[name] = near[0]
    return found


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name) or [name]


def _by_position(
    numbered: Sequence[Numbered], names: Sequence[str], named: Mapping[str, str], inputs: Sequence[str]
) -> dict[str, str]:
    if len(numbered) != len(names):
        raise UsageError(
            f"it has {plural(len(numbered), 'array')} without an input's name ({_some(numbered)}), and the model needs "
            f"{len(names)} ({_some(names)}); name the arrays, or list their files in order, with commas between"
        )
    if len({key.position for key in numbered}) < len(numbered):
        raise UsageError(f"the order of {_some(numbered)} is not clear; name them after the inputs {_some(names)}")
    # With the inputs input_1 and input_2, the file input_1.bin may be the first or the second.
    keys = {**named, **dict(zip(names, numbered, strict=True))}
    order = [key for name in inputs if isinstance(key := keys.get(name), Numbered)]
    for key, following in itertools.pairwise(order):
        if key.position > following.position:
            raise UsageError(
                f"by their names, {key!r} comes before {following!r}, but by their numbers after it; "
                "name each array after its input"
            )
    return keys


def _converted(name: str, array: Array, facts: Facts) -> Array:
    dtype = facts.dtype
    if conflicts(Facts(None, array.shape), Facts(None, facts.shape)):
        raise UsageError(
            f"{name!r} has the shape {format_shape(array.shape)}, and the model takes {format_shape(facts.shape)}"
        )
    is_narrow = dtype is not None and dtype.type.__module__ == ml_dtypes.__name__ and dtype.itemsize == array.itemsize
    # An .npy file keeps only the size of a type that NumPy lacks. Of two bytes, there is just one.
    if array.dtype.type is np.void and not array.dtype.names and (is_narrow or array.itemsize == 2):
        array = array.view(dtype if is_narrow else ml_dtypes.bfloat16)
    elif dtype is not None and is_narrow and is_float(dtype) and array.dtype.kind in "iu":
        raise UsageError(
            f"{name!r} is {array.dtype.name}, which may be numbers or the bits of {dtype.name}; "
            "save it as float32, or its bits as a .bin file"
        )
    if dtype is not None and not _can_convert(array, dtype):
        held = "text" if array.dtype.kind in "SU" else array.dtype.name
        raise UsageError(f"{name!r} is {held}, and the model takes {dtype.name}")
    return np.asarray(array, dtype, order="C")


def _is_required(value: Value) -> bool:
    """An ONNX input may have a default."""
    return value.producer is not None and "value" not in value.producer.attrs


def _can_convert(array: Array, dtype: DType) -> bool:
    """Floats are rounded, since NumPy makes float64 by default. Nothing else may change."""
    if array.dtype == dtype:
        return True
    if array.dtype.kind in "mM":
        return False
    if array.dtype.kind in "OSU" or dtype.kind == "O":
        return array.dtype.kind in "OSU" and dtype.kind == "O"
    if array.dtype.kind == "c":
        return dtype.kind == "c"
    if is_float(dtype):
        return array.dtype.kind != "V" or is_float(array.dtype)
    with np.errstate(all="ignore"):
        return array.dtype.kind != "V" and bool((array.astype(dtype) == array).all())


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return ", ".join(map(repr, names[:4])) + more

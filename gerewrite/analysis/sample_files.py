"""Reads the files in which people keep a model's inputs. Nothing is ever unpickled."""

from __future__ import annotations

import base64
import io
import json
import math
import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TypeAlias

import numpy as np

from gerewrite.errors import ReadError, UsageError
from gerewrite.files import read_log
from gerewrite.files.reading import is_lfs_pointer
from gerewrite.ir.desc import Array, DType, Facts
from gerewrite.ir.dims import Dim, Shape, Symbol, format_shape

Arrays: TypeAlias = dict[str, Array]

_NPY, _ZIP = b"\x93NUMPY", b"PK\x03\x04"
_RAW_SUFFIXES = (".bin", ".raw")
_ARRAY_SUFFIXES = (".npy", ".pb", *_RAW_SUFFIXES)
_FORMS = "a sample is an .npz, .npy, .pb or .bin file, a folder of those, or Polygraphy's .json"
# The names of files that say only where their array goes, such as input_0.pb and 1.bin.
_NUMBERED_FILE = re.compile(r"(?:input|in|arr)?[_-]?([0-9]{1,9})|input", re.IGNORECASE)
# What `numpy.savez` calls an array that has no name.
_UNNAMED = re.compile(r"arr_([0-9]{1,9})")


class Numbered(str):
    """The name of an array that goes by its position if no input has that name."""

    position: int

    @classmethod
    def at(cls, position: int, name: str = "") -> Self:
        """Without a name, it is called as `numpy.savez` would call it."""
        key = cls(name or f"arr_{position}")
        key.position = position
        return key


class Raw(np.ndarray[Any, np.dtype[np.uint8]]):
    """The bytes of a file that states neither dtype nor shape."""

    # That of the input which it was first given to. A pass may change the input's, but not what the file means.
    element_type: DType | None = None


class Unreadable(np.ndarray[Any, np.dtype[Any]]):
    """Stands for an array that cannot be read, which is an error only if it is an input."""

    error: ReadError


def keyed(arrays: Mapping[str, Array]) -> Arrays:
    """The arrays, with a position for those that `numpy.savez` has named."""
    keys = (Numbered.at(int(match[1])) if (match := _UNNAMED.fullmatch(name)) else name for name in arrays)
    return dict(zip(keys, arrays.values(), strict=True))


def read(path: str) -> dict[str, Arrays]:
    """The samples at a path, each under a label. As for Ascend's tools, it may list the inputs' files with commas."""
    try:
        if "," in path and not os.path.lexists(path):
            samples = {path: _read_listed([Path(part.strip()) for part in path.split(",") if part.strip()])}
        elif path and Path(path).is_dir():
            samples = _read_folder(path)
        else:
            samples = _read_file(path)
    except OSError as error:
        raise ReadError(f"{error.filename or path}: cannot read it: {error.strerror or error}") from None
    for arrays in samples.values():
        errors = [array.error for array in arrays.values() if isinstance(array, Unreadable)]
        if errors and len(errors) == len(arrays):
            raise errors[0]
    return samples


def _read_folder(folder: str) -> dict[str, Arrays]:
    """One sample, with a file for each input; or else all the samples that are in it."""
    entries = sorted((each for each in Path(folder).iterdir() if not each.name.startswith(".")), key=_natural_order)
    if data_sets := [each for each in entries if each.name.startswith("test_data_set_") and each.is_dir()]:
        return {label: arrays for each in data_sets for label, arrays in _read_folder(str(each)).items()}
    entries = [each for each in entries if each.is_file() and not re.fullmatch(r"output_\d+\.pb", each.name)]
    if files := [each for each in entries if each.suffix.lower() in _ARRAY_SUFFIXES]:
        return {folder: _read_arrays(files, [0] if len(files) == 1 else map(_position, files))}
    if archives := [each for each in entries if each.suffix.lower() == ".npz"]:
        return {label: arrays for each in archives for label, arrays in _read_file(str(each)).items()}
    raise ReadError(f"{folder}: this folder has no arrays; {_FORMS}")


def _natural_order(path: Path) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", path.name)]


def _position(file: Path) -> int | None:
    match = _NUMBERED_FILE.fullmatch(file.stem)
    return None if match is None else int(match[1] or 0)


def _read_listed(files: Sequence[Path]) -> Arrays:
    """The order of the list decides, and not the files' names."""
    return {Numbered.at(position): _one_array(file, _content(file))[1] for position, file in enumerate(files)}


def _read_arrays(files: Sequence[Path], positions: Iterable[int | None]) -> Arrays:
    arrays: Arrays = {}
    sources: dict[str, Path] = {}
    for file, position in zip(files, positions, strict=True):
        name, array = _one_array(file, _content(file))
        key = name if position is None else Numbered.at(position, name)
        if sources.setdefault(key, file) != file:
            raise ReadError(f"{file}: it is the array {key!r}, and so is {sources[key].name}; keep one of them")
        arrays[key] = array
    return arrays


def _read_file(path: str) -> dict[str, Arrays]:
    file, suffix = Path(path), Path(path).suffix.lower()
    content = _content(file)
    if content.startswith(_ZIP) and suffix not in _RAW_SUFFIXES:
        return {path: _read_archive(content, path)}
    if content.startswith(_NPY) or suffix in _ARRAY_SUFFIXES:
        name, array = _one_array(file, content)
        return {path: {Numbered.at(0, name): array}}
    if suffix == ".json":
        return _read_json(content, path)
    if content.startswith(b"\x80"):
        raise ReadError(f"{path}: it is a pickle, which is never loaded since it can run code; {_FORMS}")
    raise ReadError(f"{path}: {'its format is not known' if content else 'the file is empty'}; {_FORMS}")


def _content(file: Path) -> bytes:
    content = file.read_bytes()
    read_log.note(file)
    if is_lfs_pointer(content[:64]):
        raise ReadError(f"{file}: it is a Git LFS pointer; run `git lfs pull`")
    return content


def _one_array(file: Path, content: bytes) -> tuple[str, Array]:
    """The array in a file, and its name."""
    suffix = file.suffix.lower()
    if content.startswith(_NPY) or suffix not in (".pb", *_RAW_SUFFIXES):
        return file.stem, _read_npy(content, str(file))
    if suffix == ".pb":
        name, array = _read_tensor(content, file)
        # In ONNX's test data, input_1.pb is the second input, even if the first is called input_1.
        return name or (file.stem if _position(file) is None else ""), array
    return file.stem, np.frombuffer(content, np.uint8).view(Raw)


def _read_npy(content: bytes, where: str) -> Array:
    try:
        array: Array = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except Exception as error:
        # NumPy raises errors of many types for a damaged header.
        if "allow_pickle" in str(error):
            return _unreadable(f"{where}: it holds pickled objects, which are never loaded since they can run code")
        return _unreadable(f"{where}: it is not an .npy array, or it is cut off: {error}")
    return array


def _read_archive(content: bytes, where: str) -> Arrays:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = {name: archive.read(name) for name in archive.namelist() if name.endswith(".npy")}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, MemoryError) as error:
        raise ReadError(f"{where}: it is not an .npz file, or it is cut off: {error}") from None
    if not members:
        raise ReadError(f"{where}: this archive has no .npy arrays; {_FORMS}")
    return keyed({name.removesuffix(".npy"): _read_npy(data, f"{where}: {name!r}") for name, data in members.items()})


def _read_tensor(content: bytes, file: Path) -> tuple[str, Array]:
    from google.protobuf.message import DecodeError
    from onnx import TensorProto

    from gerewrite.dialects.onnx import tensors

    try:
        proto = TensorProto.FromString(content)
        if proto.data_location == TensorProto.EXTERNAL:
            return proto.name, _unreadable(f"{file}: its data is in another file; save the tensor with its data")
        return proto.name, tensors.to_array(proto)
    except (DecodeError, ValueError, TypeError, KeyError, MemoryError):
        return "", _unreadable(f"{file}: it is not an ONNX TensorProto, or it is cut off")


def _read_json(content: bytes, path: str) -> dict[str, Arrays]:
    """Polygraphy's `--save-inputs` writes a list of samples, each a mapping from names to arrays."""
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ReadError(f"{path}: it is not JSON: {error}") from None
    if isinstance(document, dict) and document.get("polygraphy_class") == "RunResults":
        raise ReadError(f"{path}: it has Polygraphy's results; give the file of --save-inputs, not of --save-outputs")
    listed = document if isinstance(document, list) else [document]
    if not listed or not all(isinstance(each, dict) for each in listed):
        raise ReadError(f"{path}: a sample in JSON maps input names to arrays, and a file has one or a list of them")
    labels = [path] if len(listed) == 1 else [f"{path}[{index}]" for index in range(len(listed))]
    return {
        label: {name: _from_json(value, f"{label}: {name!r}") for name, value in each.items()}
        for label, each in zip(labels, listed, strict=True)
    }


def _from_json(value: object, where: str) -> Array:
    """An array as Polygraphy encodes it, or as nested lists."""
    try:
        if not isinstance(value, dict):
            array = np.array(value)
            return array if array.dtype != object else _unreadable(f"{where}: it is not an array of numbers")
        if not isinstance(text := value.get("array"), str):
            return _unreadable(f"{where}: it is not a NumPy array; a PyTorch tensor is a pickle, and is never loaded")
        # Early releases wrote the bytes as Latin-1, of an .npz with one array.
        is_early = text.startswith((_NPY.decode("latin-1"), _ZIP.decode(), "\x80"))
        content = text.encode("latin-1") if is_early else base64.b64decode(text, validate=True)
    except ValueError as error:
        return _unreadable(f"{where}: it is not an array: {error}")
    if content.startswith(b"\x80"):
        return _unreadable(f"{where}: it is a pickle, which is never loaded since it can run code")
    if content.startswith(_ZIP):
        return next(iter(_read_archive(content, where).values()))
    return _read_npy(content, where)


def _unreadable(message: str) -> Unreadable:
    stand_in = np.empty(0).view(Unreadable)
    stand_in.error = ReadError(message)
    return stand_in


def shaped(arrays: Mapping[str, Array], types: Mapping[str, Facts]) -> dict[str, Array]:
    """The arrays, with each raw one decoded as Ascend's tools take it: in the dtype and the shape of its input.

    Where a length leaves a shape open, the other inputs settle it.
    """
    waiting = {
        name: _raw_elements(name, array, types[name]) for name, array in arrays.items() if isinstance(array, Raw)
    }
    done = {name: array for name, array in arrays.items() if name not in waiting}
    while waiting:
        sizes = {
            dim: size
            for name, array in done.items()
            for dim, size in zip(types[name].shape or (), array.shape, strict=False)
            if isinstance(dim, Symbol) and not dim.is_unknown
        }
        shapes = {name: _raw_shape(name, array.size, types[name], sizes) for name, array in waiting.items()}
        if all(shape is None for shape in shapes.values()):
            name, array = next(iter(waiting.items()))
            raise UsageError(
                f"the {array.size:,} raw elements for {name!r} fit its shape {format_shape(types[name].shape)} in more "
                "than one way; fix the sizes with --shape, or save the array as .npy"
            )
        done |= {name: waiting.pop(name).reshape(shape) for name, shape in shapes.items() if shape is not None}
    return {name: done[name] for name in arrays}


def _raw_elements(name: str, raw: Raw, facts: Facts) -> Array:
    if raw.element_type is None:
        raw.element_type = facts.dtype
    dtype = raw.element_type
    # Strings have no fixed size, and types of less than a byte may be packed or not.
    if dtype is None or dtype.kind == "O" or re.match(r"(u?int|float)[1-7](?!\d)", dtype.name):
        raise UsageError(f"{name!r} is {facts}, which cannot be read from raw bytes; save the array as .npy")
    if raw.size % dtype.itemsize or (dtype.kind == "b" and (raw > 1).any()):
        raise UsageError(f"the {raw.size:,} raw bytes for {name!r} are not elements of {dtype.name}")
    return np.asarray(raw).view(dtype)


def _raw_shape(name: str, count: int, facts: Facts, sizes: Mapping[Symbol, int]) -> tuple[int, ...] | None:
    """The one shape of that many elements, or None if there may be several."""
    if facts.shape is None:
        return None
    shape: Shape = facts.shape
    # A name is only a claim, so the other inputs are asked only if the length is not enough.
    if len(_open(shape)) > 1:
        shape = tuple(sizes.get(dim, dim) if isinstance(dim, Symbol) else dim for dim in shape)
    fixed = math.prod(dim for dim in shape if isinstance(dim, int))
    rest = count // fixed if fixed else 1
    axes = _open(shape)
    if fixed * rest != count or (not axes and rest != 1):
        raise UsageError(f"the {count:,} raw elements for {name!r} do not fit {facts._replace(shape=shape)}")
    if axes and not fixed:
        return None
    size = round(rest ** (1 / len(axes))) if axes else 1
    is_one_size = len(set(axes)) == 1 and (len(axes) == 1 or not axes[0].is_unknown)
    if rest != 1 and not (is_one_size and size ** len(axes) == rest):
        return None
    return tuple(dim if isinstance(dim, int) else size for dim in shape)


def _open(shape: tuple[Dim, ...]) -> list[Symbol]:
    return [dim for dim in shape if isinstance(dim, Symbol)]

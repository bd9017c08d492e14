"""Opens a command's input, and applies the options that prepare it."""

from __future__ import annotations

import contextlib
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gerewrite.commands.convert import convert
from gerewrite.commands.loading import load
from gerewrite.errors import WriteError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.dims import Shape
from gerewrite.ir.model import Model
from gerewrite.transforms.input_shapes import parse_shapes
from gerewrite.transforms.preparation import prepare
from gerewrite.verify.checks import CheckSettings


def shapes_of(arguments: Namespace) -> dict[str, Shape]:
    """The `--shape` options."""
    return parse_shapes(dict(arguments.shape))


def pass_keywords(arguments: Namespace) -> dict[str, Any]:
    """The keywords for the options of every command that runs passes."""
    return {
        "plugins": arguments.plugin,
        "options": dict(arguments.option),
        "preserves": dict(arguments.preserves),
        "target": arguments.target,
    }


def preparation_keywords(arguments: Namespace) -> dict[str, Any]:
    """The keywords for `--opset`, `--dim`, `--batch`, `--shape` and `--no-verify`."""
    return {
        "opset": arguments.opset,
        "dims": dict(arguments.dim),
        "batch": arguments.batch,
        "shapes": shapes_of(arguments),
        "verify": getattr(arguments, "verify", True),
    }


def load_input(arguments: Namespace) -> Model:
    """Load `IN`."""
    return load(arguments.input, member=arguments.member)


def open_model(arguments: Namespace) -> Model:
    """Load `IN`, with the opset and the sizes that were asked for."""
    options: Any = preparation_keywords(arguments)
    model = load_input(arguments)
    with bulk_work():
        prepare(model.graph, options, CheckSettings())
    return model


def in_output_dialect(model: Model, arguments: Namespace) -> Model:
    """Caffe has no format of its own, so for an ONNX file it is translated unasked."""
    if not needs_translation(model, arguments):
        return model
    with translating(model):
        return convert(model, "onnx")


@contextlib.contextmanager
def translating(model: Model) -> Iterator[None]:
    """Name the file, if its model cannot be translated in the block."""
    try:
        yield
    except WriteError as error:
        raise WriteError(f"{model.path}: nothing was written, because {error}") from None


def needs_translation(model: Model, arguments: Namespace) -> bool:
    """Whether the model is a Caffe network, and the output an ONNX file."""
    format = arguments.format or Path(arguments.output).suffix.lower().removeprefix(".")
    return model.graph.dialect == "caffe" and format.startswith("onnx")

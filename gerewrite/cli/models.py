"""Opens a command's input, and applies the options that prepare it."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path
from typing import Any

from gerewrite._wiring import load
from gerewrite.errors import WriteError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.dims import Shape
from gerewrite.ir.model import Model
from gerewrite.transforms.input_shapes import parse_shapes
from gerewrite.transforms.preparation import Preparation


def shapes_of(arguments: Namespace) -> dict[str, Shape]:
    """The `--shape` options."""
    return parse_shapes(dict(arguments.shape))


def pass_keywords(arguments: Namespace) -> dict[str, Any]:
    """The keywords that `apply`, `explain` and `optimize` all take."""
    return {
        "plugins": arguments.plugin,
        "options": dict(arguments.option),
        "verify": arguments.verify,
        "preserves": dict(arguments.preserves),
    }


def size_keywords(arguments: Namespace) -> dict[str, Any]:
    """The keywords for `--dim` and `--batch`."""
    return {"dims": dict(arguments.dim), "batch": arguments.batch}


def open_model(arguments: Namespace, path: str | None = None) -> Model:
    """Load `path` or else `IN`, with the opset and the sizes that were asked for."""
    verify = getattr(arguments, "verify", True)
    prepare = Preparation(arguments.opset, **size_keywords(arguments), shapes=shapes_of(arguments), verify=verify)
    model = load(path or arguments.input, member=arguments.member)
    with bulk_work():
        prepare(model.graph)
    return model


def in_dialect(model: Model, dialect: str | None, arguments: Namespace) -> Model:
    """The model in the dialect to write. Caffe has no format of its own, so for ONNX it is translated unasked."""
    dialect = dialect or ("onnx" if needs_translation(model, arguments) else None)
    if dialect is None:
        return model
    from gerewrite.transforms.translation import translate

    try:
        return Model(translate(model.graph, dialect))
    except WriteError as error:
        raise WriteError(f"{model.path}: nothing was written, because {error}") from None


def needs_translation(model: Model, arguments: Namespace) -> bool:
    """Whether the model is a Caffe network, and the output an ONNX file."""
    format = arguments.format or Path(arguments.output).suffix.lower().removeprefix(".")
    return model.graph.dialect == "caffe" and format.startswith("onnx")

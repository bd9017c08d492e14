"""The commands that write a model, a part of one or two in a row, without running passes."""

from __future__ import annotations

import contextlib
import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import gerewrite
from gerewrite.cli.output import Result, joined
from gerewrite.commands.keywords import completed
from gerewrite.dialects import formats
from gerewrite.errors import InvariantError, UsageError, WriteError
from gerewrite.files import output_files, raw_names
from gerewrite.ir.model import Model
from gerewrite.options import Checks
from gerewrite.run.settings import check_settings


def convert(arguments: Namespace) -> Result:
    """`gerewrite convert`."""
    output_files.check_writable(Path(arguments.output), output_files.ANY_FORMAT)
    model = gerewrite.load(arguments.input, member=arguments.member)
    keywords = dict(arguments.keywords)
    if needs_translation(model, arguments):
        keywords.setdefault("dialect", "onnx")
    keywords["rename"] = {raw_names.decode(os.fsencode(old)): new for old, new in keywords.get("rename", {}).items()}
    with _naming_the_file(model):
        converted = gerewrite.convert(model, **keywords)
    try:
        converted.save(arguments.output, arguments.format)
    except InvariantError as error:
        if not keywords["rename"]:
            raise
        raise UsageError(f"--rename: {error}") from None
    return Result({"output": arguments.output}, f"wrote {arguments.output}")


def extract(arguments: Namespace) -> Result:
    """`gerewrite extract`."""
    output_files.check_writable(Path(arguments.output), output_files.ANY_FORMAT)
    region = gerewrite.extract(gerewrite.load(arguments.input, member=arguments.member), **arguments.keywords)
    in_output_dialect(region, arguments).save(arguments.output, arguments.format)
    inputs = [value.name for value in region.graph.inputs]
    outputs = [value.name for value in region.graph.outputs]
    lines = [
        f"inputs: {', '.join(inputs) or 'none'}",
        f"outputs: {', '.join(outputs) or 'none'}",
        f"wrote {arguments.output}",
    ]
    return Result({"output": arguments.output, "inputs": inputs, "outputs": outputs}, joined(lines))


def join(arguments: Namespace) -> Result:
    """`gerewrite join`."""
    # These import onnx, which `convert` and `extract` do not need for a GE graph.
    from gerewrite.transforms.expectations import output_names
    from gerewrite.transforms.join import checked_join

    output = Path(arguments.output)
    output_files.check_writable(output, output_files.ANY_FORMAT)
    first = in_output_dialect(gerewrite.load(arguments.first), arguments)
    second = in_output_dialect(gerewrite.load(arguments.second), arguments)
    formats.choose(first.graph, output, arguments.format)
    checks = check_settings(completed(Checks, arguments.keywords))
    try:
        model, feeders, finding = checked_join(first, second, arguments.keywords.get("connect", {}), checks)
    except (UsageError, InvariantError) as error:
        raise type(error)(f"{arguments.first} then {arguments.second}: {error}") from None
    model.save(output, arguments.format)
    if finding is None:
        check = {"verdict": "not run", "detail": "numeric checks are off"}
    elif finding.unverified:
        check = {"verdict": "unverified", "detail": finding.unverified}
    else:
        check = {"verdict": "equal", "detail": "to the two models in turn, on drawn inputs"}
    inputs = [value.name for value in model.graph.inputs]
    outputs = output_names(model.graph)
    lines = [
        *(f"{source} feeds {name}" for name, source in feeders.items()),
        f"inputs: {', '.join(inputs) or 'none'}",
        f"outputs: {', '.join(outputs)}",
        f"whole model: {check['verdict']} ({check['detail']})",
        f"wrote {arguments.output}",
    ]
    connections = [{"output": source, "input": name} for name, source in feeders.items()]
    data = {"output": arguments.output, "connections": connections, "inputs": inputs, "outputs": outputs}
    return Result({**data, "model_check": check}, joined(lines))


def in_output_dialect(model: Model, arguments: Namespace) -> Model:
    """Caffe has no format of its own, so for an ONNX file it is translated automatically."""
    if not needs_translation(model, arguments):
        return model
    # The samples and the assumptions are of the command's result, which this model is not yet.
    checks = {name: value for name, value in arguments.keywords.items() if name in ("verify", "require_verified")}
    with _naming_the_file(model):
        return gerewrite.convert(model, "onnx", **checks)


@contextlib.contextmanager
def _naming_the_file(model: Model) -> Iterator[None]:
    """Name the file, if its model cannot be translated in the block."""
    try:
        yield
    except WriteError as error:
        raise WriteError(f"{model.path}: nothing was written, because {error}") from None


def needs_translation(model: Model, arguments: Namespace) -> bool:
    """Whether the model is a Caffe network, and the output an ONNX file."""
    format = arguments.format or Path(arguments.output).suffix.lower().removeprefix(".")
    return model.graph.dialect == "caffe" and format.startswith("onnx")

"""The commands that write a model, or a part of one, without running passes."""

from __future__ import annotations

import os
from argparse import Namespace
from pathlib import Path

from gerewrite.cli.models import in_output_dialect, load_input, needs_translation, preparation_keywords, translating
from gerewrite.cli.output import Result, joined
from gerewrite.commands import convert as converting
from gerewrite.commands import extract as extracting
from gerewrite.errors import InvariantError, UsageError
from gerewrite.files import output_files, raw_names


def convert(arguments: Namespace) -> Result:
    """`gerewrite convert`."""
    output_files.check_writable(Path(arguments.output), output_files.ANY_FORMAT)
    model = load_input(arguments)
    dialect = arguments.dialect or ("onnx" if needs_translation(model, arguments) else None)
    rename = {raw_names.decode(os.fsencode(old)): new for old, new in arguments.rename}
    with translating(model):
        converted = converting.convert(model, dialect, rename=rename, **preparation_keywords(arguments))
    try:
        converted.save(arguments.output, arguments.format)
    except InvariantError as error:
        if not rename:
            raise
        raise UsageError(f"--rename: {error}") from None
    return Result({"output": arguments.output}, f"wrote {arguments.output}")


def extract(arguments: Namespace) -> Result:
    """`gerewrite extract`."""
    output_files.check_writable(Path(arguments.output), output_files.ANY_FORMAT)
    region = extracting.extract(
        load_input(arguments),
        arguments.nodes,
        sources=arguments.sources,
        targets=arguments.targets,
        **preparation_keywords(arguments),
    )
    in_output_dialect(region, arguments).save(arguments.output, arguments.format)
    inputs = [value.name for value in region.graph.inputs]
    outputs = [value.name for value in region.graph.outputs]
    lines = [
        f"inputs: {', '.join(inputs) or 'none'}",
        f"outputs: {', '.join(outputs) or 'none'}",
        f"wrote {arguments.output}",
    ]
    return Result({"output": arguments.output, "inputs": inputs, "outputs": outputs}, joined(lines))

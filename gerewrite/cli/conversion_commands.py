"""The commands that write a model, a part of one or two in a row, without running passes."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import gerewrite
from gerewrite.analysis.signature import Signature
from gerewrite.cli.output import Result, joined
from gerewrite.commands.convert import checked_convert
from gerewrite.commands.keywords import completed
from gerewrite.dialects import formats
from gerewrite.errors import InvariantError, UsageError, WriteError
from gerewrite.files import output_files, raw_names
from gerewrite.ir.model import Model
from gerewrite.options import Checks, ConvertOptions, ExtractOptions
from gerewrite.rewrite.report import ModelCheck, Report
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
        dialect = keywords.pop("dialect", None)
        converted, report = checked_convert(model, dialect, completed(ConvertOptions, keywords))
    try:
        converted.save(arguments.output, arguments.format)
    except InvariantError as error:
        if not keywords["rename"]:
            raise
        raise UsageError(f"--rename: {error}") from None
    # As after `apply`, a check that went as usual is not worth a line.
    check = report.model_check
    is_notable = check.verdict == "unverified" or check.samples or 0 < check.share < 1
    lines = [f"whole model: {check}"] if is_notable else []
    notes = notes_on(arguments.output, report)
    data = {"output": arguments.output, "model_check": asdict(check), "passes": report.to_dict()["passes"]}
    lines = [*str(report).splitlines(), *lines, *assumption_lines(report), f"wrote {arguments.output}", *notes]
    return Result({**data, "notes": notes}, joined(lines))


def assumption_lines(report: Report) -> list[str]:
    """What the rewrites relied on, and what a further assumption would allow."""
    return [*(f"relies on: {sentence}" for sentence in report.assumptions), *map(str, report.waiting)]


def notes_on(output: str, report: Report) -> list[str]:
    """The target's notes, with the file that has been written in them."""
    names = {"MODEL.onnx": output, "MODEL": str(Path(output).with_suffix(""))}
    # They come first in a command. An input that is named after them may have such a name too.
    placeholder = re.compile(r"\bMODEL(\.onnx)?\b")
    return [placeholder.sub(lambda found: shlex.quote(names[found[0]]), note, count=2) for note in report.notes]


def extract(arguments: Namespace) -> Result:
    """`gerewrite extract`."""
    from gerewrite.commands.extract import checked_extract

    output_files.check_writable(Path(arguments.output), output_files.ANY_FORMAT)
    model = gerewrite.load(arguments.input, member=arguments.member)
    keywords = dict(arguments.keywords)
    nodes = keywords.pop("nodes", ())
    region, check = checked_extract(model, nodes, completed(ExtractOptions, keywords))
    in_output_dialect(region, arguments).save(arguments.output, arguments.format)
    return _new_model(region, check, arguments.output)


def join(arguments: Namespace) -> Result:
    """`gerewrite join`."""
    # This imports onnx, which `convert` does not need for a GE graph.
    from gerewrite.transforms.join import checked_join

    output = Path(arguments.output)
    output_files.check_writable(output, output_files.ANY_FORMAT)
    first = in_output_dialect(gerewrite.load(arguments.first), arguments)
    second = in_output_dialect(gerewrite.load(arguments.second), arguments)
    formats.choose(first.graph, output, arguments.format)
    checks = check_settings(completed(Checks, arguments.keywords))
    try:
        model, feeders, check = checked_join(first, second, arguments.keywords.get("connect", {}), checks)
    except (UsageError, InvariantError) as error:
        raise type(error)(f"{arguments.first} then {arguments.second}: {error}") from None
    model.save(output, arguments.format)
    data, text, *_ = _new_model(model, check, arguments.output)
    connections = [{"output": source, "input": name} for name, source in feeders.items()]
    lines = joined([f"{source} feeds {name}" for name, source in feeders.items()])
    return Result({**data, "connections": connections}, f"{lines}\n{text}")


def _new_model(model: Model, check: ModelCheck, output: str) -> Result:
    inputs = [value.name for value in model.graph.inputs]
    outputs = [terminal.name for terminal in Signature.of(model.graph).outputs]
    lines = [
        f"inputs: {', '.join(inputs) or 'none'}",
        f"outputs: {', '.join(outputs)}",
        f"whole model: {check}",
        f"wrote {output}",
    ]
    return Result({"output": output, "inputs": inputs, "outputs": outputs, "model_check": asdict(check)}, joined(lines))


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

"""`gerewrite join`."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from gerewrite.cli.models import in_output_dialect
from gerewrite.cli.output import Result, joined
from gerewrite.commands.loading import load
from gerewrite.dialects import formats
from gerewrite.errors import InvariantError, UsageError
from gerewrite.files import output_files
from gerewrite.transforms.expectations import output_names
from gerewrite.transforms.join import checked_join
from gerewrite.verify.checks import CheckSettings


def join(arguments: Namespace) -> Result:
    """Join two models, and write the result."""
    output = Path(arguments.output)
    output_files.check_writable(output, output_files.ANY_FORMAT)
    first = in_output_dialect(load(arguments.first), arguments)
    second = in_output_dialect(load(arguments.second), arguments)
    formats.choose(first.graph, output, arguments.format)
    connect: dict[str, list[str]] = {}
    for source, name in arguments.connect:
        connect.setdefault(source, []).append(name)
    try:
        model, feeders, finding = checked_join(first, second, connect, CheckSettings(arguments.verify))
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

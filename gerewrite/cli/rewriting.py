"""The commands that run passes."""

from __future__ import annotations

from argparse import Namespace
from pathlib import Path

from gerewrite.cli.models import open_model
from gerewrite.cli.output import Result, say
from gerewrite.dialects import files, formats
from gerewrite.pipeline.apply import choose, make_settings, run


def apply(arguments: Namespace) -> Result:
    """`gerewrite apply`."""
    output = Path(arguments.output)
    files.check_writable(output)
    scheduled = choose(arguments.passes, arguments.plugin)
    model = open_model(arguments)
    formats.choose(model.graph, output, arguments.format)
    report = run(model.graph, scheduled, make_settings(dict(arguments.option), arguments.verify, arguments.on_error))
    idle = {entry.name for entry in report.passes} - {entry.name for entry in report.passes if entry.applied}
    if idle and arguments.require_match:
        say(f"gerewrite: error: {', '.join(sorted(idle))} matched nothing to rewrite, so {output} was not written")
        return Result(report.to_dict(), str(report), 1)
    model.save(output, arguments.format)
    return Result({**report.to_dict(), "output": str(output)}, f"{report}\nwrote {output}")

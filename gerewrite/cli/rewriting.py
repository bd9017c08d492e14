"""The commands that run passes."""

from __future__ import annotations

import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gerewrite._wiring import load
from gerewrite.cli.models import open_model, pass_keywords, shapes_of
from gerewrite.cli.output import Result, say, table
from gerewrite.dialects import files, formats
from gerewrite.errors import plural
from gerewrite.ir.model import Model
from gerewrite.pipeline import optimize as optimizing
from gerewrite.pipeline.apply import make_settings
from gerewrite.pipeline.choosing import choose, with_claims
from gerewrite.pipeline.dumping import Dumper, DumpOptions
from gerewrite.pipeline.running import Pipeline, Progress
from gerewrite.pipeline.switches import read_switches
from gerewrite.rewrite.report import Report


def apply(arguments: Namespace) -> Result:
    """`gerewrite apply`."""
    output = _writable(arguments)
    switches = read_switches(arguments.fusion_switch_file, arguments.optimization_switch)
    scheduled = with_claims(choose(arguments.passes, arguments.plugin, switches=switches), dict(arguments.preserves))
    model = open_model(arguments)
    formats.choose(model.graph, output, arguments.format)
    settings = make_settings(dict(arguments.option), arguments.verify, arguments.on_error)
    with progress_display() as progress:
        report = Pipeline(model.graph, scheduled, settings, Dumper(dump_options(arguments)), None, progress).run()
    if arguments.require_match and (idle := sorted(entry.name for entry in report.totals() if not entry.applied)):
        say(f"gerewrite: error: {', '.join(idle)} matched nothing to rewrite, so {output} was not written")
        return Result(report.to_dict(), str(report), 1)
    return _finish(model, report, str(report), arguments)


def optimize(arguments: Namespace) -> Result:
    """`gerewrite optimize`."""
    output = _writable(arguments)
    keywords, model = optimize_keywords(arguments), load(arguments.input, member=arguments.member)
    formats.choose(model.graph, output, arguments.format)
    with progress_display() as progress:
        report = optimizing.optimize(
            model, arguments.passes, **keywords, shapes=shapes_of(arguments), progress=progress
        )
    applied = {entry.name for entry in report.totals() if entry.applied}
    idle = [name for name in arguments.passes if name.rpartition(":")[2] not in applied]
    if idle and arguments.require_match:
        say(f"gerewrite: error: {', '.join(idle)} matched nothing to rewrite, so {output} was not written")
        return Result(report.to_dict(), "", 1)
    return _finish(
        model,
        report,
        "\n".join([_closing_table(report), *(f"{name}: matched nothing to rewrite" for name in idle)]),
        arguments,
    )


def optimize_keywords(arguments: Namespace) -> dict[str, Any]:
    """The keywords of `optimize` that options give, but for passes and shapes."""
    return {
        **pass_keywords(arguments),
        "skip": arguments.skip,
        "on_error": arguments.on_error,
        "opset": arguments.opset,
        "dtypes": dict(arguments.dtype),
        "outputs": [name for each in arguments.out_nodes for name in each.split(";") if name],
        "output_types": dict(arguments.output_type),
        "switch_file": arguments.fusion_switch_file,
        "switches": arguments.optimization_switch,
        "dump": dump_options(arguments),
    }


def dump_options(arguments: Namespace) -> DumpOptions | None:
    """The `--dump` options, if any was given."""
    given = arguments.dump_ge_graph, arguments.dump_graph_level, arguments.dump_graph_path, arguments.dump_graph_format
    return None if all(each is None for each in given) else DumpOptions(*given)


@contextlib.contextmanager
def progress_display() -> Iterator[Progress | None]:
    """A bar on standard error, if that is a terminal. It leaves no trace."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}"),
    )
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda done, stage: bar.update(task, completed=done, description=stage)


def _writable(arguments: Namespace) -> Path:
    for path in filter(None, (arguments.output, arguments.fusion_result)):
        files.check_writable(Path(path))
    return Path(arguments.output)


def _finish(model: Model, report: Report, text: str, arguments: Namespace) -> Result:
    model.save(arguments.output, arguments.format)
    lines = [text, f"wrote {arguments.output}"]
    if arguments.fusion_result:
        content = json.dumps(report.fusion_result(), indent=4).encode() + b"\n"
        files.write_files({Path(arguments.fusion_result): lambda out: out.write(content)})
        lines.append(f"wrote {arguments.fusion_result}")
    if report.dumps:
        lines.append(f"wrote {plural(len(report.dumps), 'dump')} to {Path(report.dumps[0]).parent}")
    return Result({**report.to_dict(), "output": arguments.output}, "\n".join(filter(None, lines)))


def _closing_table(report: Report) -> str:
    before, after = report.ops_before, report.ops_after
    changed = [
        (type, before.get(type, 0), after.get(type, 0))
        for type in {**before, **after}
        if before.get(type) != after.get(type)
    ]
    operators = table([("OPERATOR", "BEFORE", "AFTER"), *changed, ("all", sum(before.values()), sum(after.values()))])
    active = [entry for entry in report.totals() if entry.applied or entry.undone]
    fields = ("matched", "applied", "verified", "unverified", "undone")
    rows = [(entry.name, *(entry[field] for field in fields), f"{entry.seconds:7.2f}") for entry in active]
    passes = (
        table([("PASS", *map(str.upper, fields), "SECONDS"), *rows]) if rows else "no pass found anything to rewrite"
    )
    reasons: dict[str, int] = {}
    for reason, count in (item for entry in active for item in entry.reasons.items()):
        reasons[reason] = reasons.get(reason, 0) + count
    return (
        "\n\n".join(
            [operators, "\n".join([passes, *(f"{count:,} unverified: {reason}" for reason, count in reasons.items())])]
        )
        + "\n"
    )

"""The commands that run passes."""

from __future__ import annotations

import contextlib
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gerewrite.cli.check_options import check_keywords, closing_lines
from gerewrite.cli.models import (
    in_output_dialect,
    load_input,
    needs_translation,
    pass_keywords,
    preparation_keywords,
    shapes_of,
)
from gerewrite.cli.output import Result, say, table
from gerewrite.commands import apply as applying
from gerewrite.commands import optimize as optimizing
from gerewrite.dialects import formats
from gerewrite.errors import NoMatchError, plural
from gerewrite.files import output_files, read_log
from gerewrite.ir.model import Model
from gerewrite.options import DumpOptions
from gerewrite.plugins import selection
from gerewrite.rewrite.report import Report
from gerewrite.run import results
from gerewrite.run.stage_runner import Progress
from gerewrite.transforms.input_shapes import set_input_shapes


def apply(arguments: Namespace) -> Result:
    """`gerewrite apply`."""
    model = _open(arguments)
    keywords = {**run_keywords(arguments), **preparation_keywords(arguments), "require_match": arguments.require_match}
    try:
        with progress_display() as progress:
            report = applying.apply(model, arguments.passes, **keywords, progress=progress)
    except NoMatchError as error:
        return _unmatched(error, _brief_text(error.report), arguments)
    return _finish(model, report, _brief_text(report), arguments)


def optimize(arguments: Namespace) -> Result:
    """`gerewrite optimize`."""
    keywords = {**optimize_keywords(arguments), **preparation_keywords(arguments)}
    model = _open(arguments)
    try:
        with progress_display() as progress:
            report = optimizing.optimize(
                model, arguments.passes, **keywords, require_match=arguments.require_match, progress=progress
            )
    except NoMatchError as error:
        return _unmatched(error, "", arguments)
    idle = results.idle_passes(report, map(selection.name_of, arguments.passes))
    lines = [_operator_table(report), "", *_pass_lines(report), ""]
    lines += [f"{entry.name}: {remark}" for entry in report.totals() for remark in entry.remarks]
    lines += [f"{name}: matched nothing to rewrite" for name in idle]
    lines += closing_lines(report)
    return _finish(model, report, "\n".join(lines), arguments)


def _brief_text(report: Report) -> str:
    return "\n".join([str(report), *closing_lines(report, is_brief=True)])


def _unmatched(error: NoMatchError, text: str, arguments: Namespace) -> Result:
    """The end of a run that `--require-match` has refused. Its report is still printed."""
    for complaint in error.complaints:
        say(f"gerewrite: error: {complaint}, so {Path(arguments.output)} was not written")
    return Result(error.report.to_dict(), text, error.exit_status)


def run_keywords(arguments: Namespace) -> dict[str, Any]:
    """The keywords that say how `apply` and `optimize` run their passes."""
    return {
        **pass_keywords(arguments),
        **check_keywords(arguments),
        "on_error": arguments.on_error,
        "switch_file": arguments.fusion_switch_file,
        "switches": arguments.optimization_switch,
        "dump": dump_options(arguments),
    }


def optimize_keywords(arguments: Namespace) -> dict[str, Any]:
    """Those, and the ones that only `optimize` has."""
    return {
        **run_keywords(arguments),
        "skip": arguments.skip,
        "dtypes": dict(arguments.dtype),
        "outputs": [name for each in arguments.out_nodes for name in each.split(";") if name],
        "output_types": dict(arguments.output_type),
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


def _open(arguments: Namespace) -> Model:
    """Load `IN`, and refuse outputs that cannot be written before any work is spent on them."""
    for sample in arguments.samples:
        read_log.note(Path(sample))
    _check_outputs(arguments)
    model = load_input(arguments)
    _check_outputs(arguments)
    if needs_translation(model, arguments):
        # How a layer is spelled may depend on its sizes.
        set_input_shapes(model.graph, shapes_of(arguments))
        model = in_output_dialect(model, arguments)
    formats.choose(model.graph, Path(arguments.output), arguments.format)
    return model


def _check_outputs(arguments: Namespace) -> None:
    output_files.check_writable(Path(arguments.output), output_files.ANY_FORMAT)
    if arguments.fusion_result:
        output_files.check_apart(Path(arguments.fusion_result), Path(arguments.output))
        output_files.check_writable(Path(arguments.fusion_result))


def _finish(model: Model, report: Report, text: str, arguments: Namespace) -> Result:
    # By now the run has read its plugins too.
    _check_outputs(arguments)
    model.save(arguments.output, arguments.format)
    lines = [text, f"wrote {arguments.output}"]
    if arguments.fusion_result:
        # Not left to `apply`, so that a model which cannot be saved leaves no counts behind.
        results.write_fusion_result(report, arguments.fusion_result)
        lines.append(f"wrote {arguments.fusion_result}")
    if report.dumps:
        lines.append(f"wrote {plural(len(report.dumps), 'dump')} to {Path(report.dumps[0]).parent}")
    return Result({**report.to_dict(), "output": arguments.output}, "\n".join(filter(None, lines)))


def _operator_table(report: Report) -> str:
    before = report.ops_before
    after = report.ops_after
    changed = [
        (type, before.get(type, 0), after.get(type, 0))
        for type in {**before, **after}
        if before.get(type) != after.get(type)
    ]
    return table([("OPERATOR", "BEFORE", "AFTER"), *changed, ("all", sum(before.values()), sum(after.values()))])


def _pass_lines(report: Report) -> list[str]:
    """A table of the passes that did something, and why rewrites are unverified."""
    active = [entry for entry in report.totals() if entry.applied or entry.undone]
    if not active:
        return ["no pass found anything to rewrite"]
    fields = ("matched", "applied", "verified", "unverified", "undone")
    heading = ("PASS", *map(str.upper, fields), "SECONDS")
    rows = [(entry.name, *(entry[field] for field in fields), f"{entry.seconds:7.2f}") for entry in active]
    reasons: Counter[str] = Counter()
    for entry in active:
        reasons.update(entry.reasons)
    return [table([heading, *rows]), *(f"{count:,} unverified: {reason}" for reason, count in reasons.items())]

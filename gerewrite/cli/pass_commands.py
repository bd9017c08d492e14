"""The commands that run passes."""

from __future__ import annotations

import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from gerewrite._wiring import load
from gerewrite.cli.check_options import check_keywords, closing_lines
from gerewrite.cli.models import in_dialect, needs_translation, pass_keywords, shapes_of, size_keywords
from gerewrite.cli.output import Result, say, table
from gerewrite.dialects import formats, ledger, output_files
from gerewrite.errors import plural
from gerewrite.ir.model import Model
from gerewrite.pipeline import apply as applying
from gerewrite.pipeline import optimize as optimizing
from gerewrite.pipeline.dump_options import DumpOptions
from gerewrite.pipeline.stage_runner import Progress
from gerewrite.rewrite.report import Report
from gerewrite.transforms.input_shapes import set_input_shapes


def apply(arguments: Namespace) -> Result:
    """`gerewrite apply`."""
    output, model = Path(arguments.output), _open(arguments)
    with progress_display() as progress:
        report = applying.apply(
            model, arguments.passes, **_run_keywords(arguments), shapes=shapes_of(arguments), progress=progress
        )
    text = "\n".join([str(report), *closing_lines(report, is_brief=True)])
    if arguments.require_match and _refuse_idle(report, [entry.name for entry in report.totals()], output):
        return Result(report.to_dict(), text, 1)
    return _finish(model, report, text, arguments)


def optimize(arguments: Namespace) -> Result:
    """`gerewrite optimize`."""
    keywords = optimize_keywords(arguments)
    output, model = Path(arguments.output), _open(arguments)
    with progress_display() as progress:
        report = optimizing.optimize(
            model, arguments.passes, **keywords, shapes=shapes_of(arguments), progress=progress
        )
    named = [name.rpartition(":")[2] for name in arguments.passes]
    if arguments.require_match and _refuse_idle(report, named, output):
        return Result(report.to_dict(), "", 1)
    idle = [f"{name}: matched nothing to rewrite" for name in _idle(report, named)]
    return _finish(model, report, "\n".join([_closing_table(report), *idle, *closing_lines(report)]), arguments)


def _idle(report: Report, names: Iterable[str]) -> list[str]:
    """Those of the passes that found nothing to rewrite. One whose rewrites were undone did find something."""
    active = {entry.name for entry in report.totals() if entry.applied or entry.undone}
    return [name for name in names if name not in active]


def _refuse_idle(report: Report, names: Sequence[str], output: Path) -> bool:
    """For `--require-match`: say which of the passes have rewritten nothing, and return whether there are any."""
    idle = _idle(report, names)
    undone = [entry.name for entry in report.totals() if entry.name in names and entry.undone and not entry.applied]
    if idle:
        say(f"gerewrite: error: {', '.join(sorted(idle))} matched nothing to rewrite, so {output} was not written")
    if undone:
        say(f"gerewrite: error: every rewrite of {', '.join(undone)} was undone, so {output} was not written")
    return bool(idle or undone)


def _run_keywords(arguments: Namespace) -> dict[str, Any]:
    """The keywords of both `apply` and `optimize` that options give, but for passes and shapes."""
    return {
        **pass_keywords(arguments),
        **check_keywords(arguments),
        **size_keywords(arguments),
        "on_error": arguments.on_error,
        "opset": arguments.opset,
        "switch_file": arguments.fusion_switch_file,
        "switches": arguments.optimization_switch,
        "dump": dump_options(arguments),
    }


def optimize_keywords(arguments: Namespace) -> dict[str, Any]:
    """The keywords of `optimize` that options give, but for passes and shapes."""
    return {
        **_run_keywords(arguments),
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
        ledger.note(Path(sample))
    _check_outputs(arguments)
    model = load(arguments.input, member=arguments.member)
    _check_outputs(arguments)
    if needs_translation(model, arguments):
        # How a layer is spelled may depend on its sizes.
        set_input_shapes(model.graph, shapes_of(arguments))
        model = in_dialect(model, "onnx", arguments)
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
        content = json.dumps(report.fusion_result(), indent=4).encode() + b"\n"
        output_files.write_file(Path(arguments.fusion_result), lambda out: out.write(content))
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

"""The commands that run passes."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import gerewrite
from gerewrite.cli.conversion_commands import assumption_lines, in_output_dialect, needs_translation, notes_on
from gerewrite.cli.output import Result, joined, progress_display, say, table
from gerewrite.dialects import formats
from gerewrite.errors import NoMatchError, UsageError, plural
from gerewrite.files import output_files
from gerewrite.ir.model import Model
from gerewrite.plugins.selection import name_of
from gerewrite.rewrite.report import Report
from gerewrite.run import results
from gerewrite.targets.choice import asks_for_lowering
from gerewrite.transforms.input_shapes import parse_shapes, set_input_shapes

# Without `--all`, `explain` lists this many sites under each heading.
_SITES = 40


def apply(arguments: Namespace) -> Result:
    """`gerewrite apply`."""
    if not asks_for_lowering(arguments.keywords):
        _require_passes(arguments)
    return _rewrite(gerewrite.apply, arguments, brief_text)


def optimize(arguments: Namespace) -> Result:
    """`gerewrite optimize`."""
    named = arguments.keywords.get("passes", ())
    return _rewrite(gerewrite.optimize, arguments, lambda report: full_text(report, named))


def explain(arguments: Namespace) -> Result:
    """`gerewrite explain`."""
    _require_passes(arguments)
    keywords = dict(arguments.keywords)
    passes = keywords.pop("passes")
    claims = keywords.get("preserves")
    model = gerewrite.load(arguments.input, member=arguments.member)
    found = []
    for name in passes:
        if isinstance(claims, dict):
            # Each pass is tried alone, and a claim for a pass that does not run is an error.
            others = set(map(name_of, passes)) - {name_of(name)}
            keywords["preserves"] = {key: claim for key, claim in claims.items() if key not in others}
        found.append(gerewrite.explain(model, name, **keywords))
    text = "\n\n".join(each.text(None if arguments.all else _SITES) for each in found)
    return Result({"passes": [each.to_dict() for each in found]}, text)


def _require_passes(arguments: Namespace) -> None:
    if "passes" not in arguments.keywords:
        raise UsageError(f"{arguments.command} needs --pass, or a --recipe that has passes")


def _rewrite(command: Callable[..., Report], arguments: Namespace, describe: Callable[[Report], str]) -> Result:
    """Run `apply` or `optimize` on `IN`, and write the result."""
    model = _open(arguments)
    keywords = dict(arguments.keywords)
    # Written last, so that a model which cannot be saved leaves no counts behind.
    counts_file = keywords.pop("fusion_result", None)
    try:
        with progress_display() as progress:
            report = command(model, **keywords, progress=progress)
    except NoMatchError as error:
        for complaint in error.complaints:
            say(f"gerewrite: error: {complaint}, so {Path(arguments.output)} was not written")
        return Result(error.report.to_dict(), describe(error.report), error.exit_status)
    # By now the run has read its plugins too.
    _check_outputs(arguments)
    model.save(arguments.output, arguments.format)
    lines = [describe(report), f"wrote {arguments.output}"]
    if counts_file:
        results.write_fusion_result(report, counts_file)
        lines.append(f"wrote {counts_file}")
    if report.dumps:
        lines.append(f"wrote {plural(len(report.dumps), 'dump')} to {Path(report.dumps[0]).parent}")
    report.notes = notes_on(arguments.output, report)
    text = "\n".join(filter(None, [*lines, joined(report.notes)]))
    return Result({**report.to_dict(), "output": arguments.output}, text)


def _open(arguments: Namespace) -> Model:
    """Load `IN`, and refuse outputs that cannot be written before any work is spent on them."""
    _check_outputs(arguments)
    model = gerewrite.load(arguments.input, member=arguments.member)
    _check_outputs(arguments)
    if needs_translation(model, arguments):
        # How a layer is written in ONNX may depend on its sizes.
        set_input_shapes(model.graph, parse_shapes(arguments.keywords.get("shapes", {})))
        model = in_output_dialect(model, arguments)
    formats.choose(model.graph, Path(arguments.output), arguments.format)
    return model


def _check_outputs(arguments: Namespace) -> None:
    output_files.check_writable(Path(arguments.output), output_files.ANY_FORMAT)
    if counts_file := arguments.keywords.get("fusion_result"):
        output_files.check_apart(Path(counts_file), Path(arguments.output))
        output_files.check_writable(Path(counts_file))


def brief_text(report: Report) -> str:
    """A line for each pass. The whole-model check is mentioned only where it adds to those."""
    check = [f"whole model: {report.model_check}"] if _is_notable(report) else []
    return "\n".join([str(report), *check, *assumption_lines(report)])


def _is_notable(report: Report) -> bool:
    """Whether the user has asked for the check, or it is missing where values are claimed to be kept."""
    check = report.model_check
    if check.verdict == "equal":
        return check.samples > 0
    return any(entry.verified for entry in report.passes)


def full_text(report: Report, named: Sequence[str]) -> str:
    """What `optimize` says. `named` are the passes that the user has asked for."""
    lines = [_operator_table(report), "", *_pass_lines(report), ""]
    lines += [f"{entry.name}: {remark}" for entry in report.totals() for remark in entry.remarks]
    lines += [f"{name}: matched nothing to rewrite" for name in results.idle_passes(report, map(name_of, named))]
    if verified := sum(entry.verified for entry in report.passes):
        proved = sum(entry.proved for entry in report.passes)
        over_reals = sum(entry.proved_over_reals for entry in report.passes)
        answers = f"{proved:,} proved, {over_reals:,} proved in exact arithmetic"
        lines.append(
            f"{plural(verified, 'verified rewrite')}: {answers}, {verified - proved - over_reals:,} tested on samples"
        )
    lines += [f"runtime: {report.runtime}", f"whole model: {report.model_check}", *assumption_lines(report)]
    return "\n".join(lines)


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
        is_respelled = report.ops_before != report.ops_after
        return [f"no pass found anything {'further ' * is_respelled}to rewrite"]
    fields = ("matched", "applied", "verified", "unverified", "undone")
    heading = ("PASS", *map(str.upper, fields), "SECONDS")
    rows = [(entry.name, *(entry[field] for field in fields), f"{entry.seconds:7.2f}") for entry in active]
    reasons: Counter[str] = Counter()
    for entry in active:
        reasons.update(entry.reasons)
    return [table([heading, *rows]), *(f"{count:,} unverified: {reason}" for reason, count in reasons.items())]

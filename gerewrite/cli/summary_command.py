"""`gerewrite summary`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from gerewrite._wiring import load
from gerewrite.cli.models import size_keywords
from gerewrite.cli.output import Result, table
from gerewrite.cli.pass_commands import optimize_keywords
from gerewrite.errors import UsageError
from gerewrite.pipeline.summarize import summarize
from gerewrite.planning.planner import recorded_figures
from gerewrite.planning.tensors import is_compiled
from gerewrite.transforms.preparation import Preparation

_ROWS = {
    "static": "is_static",
    "const memory": "const_memory_size",
    "feature memory": "feature_memory_size",
    "  fixed": "fixed_feature_memory_size",
    "  refreshable": "refreshable_feature_memory_size",
    "streams": "stream_num",
    "events": "event_num",
}
_LISTS = {
    "output shapes": "output_shapes",
    "output dtypes": "output_dtypes",
    "inputs and outputs at one address": "io_indexes_with_same_addr",
    "input shards": "input_shard_method",
}
_PEAK_ROWS = 10
_ESTIMATE = (
    "Memory (in bytes), streams and events are estimates under GE's rules: good for comparing, not for sizing a buffer."
)


def summary(arguments: Namespace) -> Result:
    """Summarise one model, or two side by side."""
    if arguments.compare and (arguments.other or not arguments.passes):
        raise UsageError("--compare shows one model without and with the passes that --pass names")
    data = _summarize(arguments, arguments.input, arguments.passes, [])
    columns = {arguments.input: data}
    if arguments.compare:
        baseline = _summarize(arguments, arguments.input, [], arguments.passes)
        columns, data = {"without": baseline, "with": data}, {**data, "baseline": baseline}
    elif arguments.other:
        other = _summarize(arguments, arguments.other, arguments.passes, [])
        columns, data = {arguments.input: data, arguments.other + " ": other}, {**data, "other": other}
    elif data["recorded"] and data["estimate"]:
        columns = {
            "recorded by GE": data,
            "estimate": {
                **data,
                **data["estimate"],
                "recorded": None,
                "refreshable_feature_memory_size": max(
                    data["estimate"]["feature_memory_size"] - data["fixed_feature_memory_size"], 512
                ),
            },
        }
    return Result(data, _text(columns, arguments.all))


def _summarize(arguments: Namespace, path: str, passes: list[str], skipped: list[str]) -> dict[str, Any]:
    model, keywords = load(path, member=arguments.member), optimize_keywords(arguments)
    keywords["skip"] = [*keywords["skip"], *skipped]
    # GE has optimised a compiled graph already.
    optimize = arguments.optimize and not (is_compiled(model.graph) or recorded_figures(model.graph))
    if not optimize:
        Preparation(**size_keywords(arguments), verify=arguments.verify)(model.graph)
        keywords = {
            key: keywords[key]
            for key in ("plugins", "options", *(("verify", "on_error", "preserves") if passes else ()))
        }
    return summarize(
        model, passes, shapes=_profiles(arguments.shape), subgraph=arguments.subgraph, optimize=optimize, **keywords
    ).to_dict()


def _profiles(assignments: list[tuple[str, str]]) -> list[dict[str, str]]:
    """An input that is given once has that shape in every profile."""
    shapes: dict[str, list[str]] = {}
    for name, text in assignments:
        shapes.setdefault(name, []).append(text)
    count = max(map(len, shapes.values()), default=1)
    if uneven := [name for name, texts in shapes.items() if len(texts) not in (1, count)]:
        raise UsageError(f"--shape: {uneven[0]!r} needs one shape, or one for each of the {count} profiles")
    return [{name: texts[k % len(texts)] for name, texts in shapes.items()} for k in range(count)]


def _text(columns: dict[str, dict[str, Any]], show_all: bool) -> str:
    def cell(value: Any) -> Any:
        return "-" if value is None else ("no", "yes")[value] if isinstance(value, bool) else value

    rows: list[list[Any]] = [["", *columns, *["change"] * (len(columns) > 1)]]
    for title, key in _ROWS.items():
        values = [data[key] for data in columns.values()]
        change = (
            f"{values[1] / values[0] - 1:+.1%}"
            if len(values) > 1 and all(type(each) is int for each in values) and 0 != values[0] != values[1]
            else ""
        )
        rows.append([title, *map(cell, values), *[change] * (len(columns) > 1)])
    lines = [table(rows)]
    for title, data in columns.items():
        if title == "estimate":
            continue
        lines += ["", *[f"{title.strip()}:"] * (len(columns) > 1)]
        lines += [f"{name}: {data[key]}".replace("'", "") for name, key in _LISTS.items() if data[key]]
        if data["dynamic_because"]:
            lines.append(f"The graph is dynamic, because {data['dynamic_because']}. --shape fixes an input.")
        elif blocks := data["peak"]["blocks"]:
            shown = blocks if show_all else blocks[:_PEAK_ROWS]
            lines.append(
                f"At the estimated peak, while {data['peak']['node']} runs, {data['peak']['size']:,} bytes are alive:"
            )
            lines.append(
                table(
                    [("SIZE", "OFFSET", "TENSOR"), *((each["size"], each["offset"], each["name"]) for each in shown)],
                    "  ",
                )
            )
            lines += [f"  and {len(blocks) - len(shown):,} more (--all lists them)"] * (len(blocks) > len(shown))
    recorded = [title.strip() for title, data in columns.items() if data["recorded"] and title != "recorded by GE"]
    return "\n".join(
        [*lines, "", *(f"The figures of {title} are those that GE recorded in it." for title in recorded), _ESTIMATE]
    )

"""`gerewrite summary`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from gerewrite.cli.output import Result, table
from gerewrite.commands.loading import load
from gerewrite.commands.summarize import summarize
from gerewrite.errors import UsageError
from gerewrite.planning.planner import recorded_figures
from gerewrite.planning.summary import LEAST
from gerewrite.planning.tensors import is_compiled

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
# The titles of the two columns of a file in which GE has recorded its own figures.
_RECORDED = "recorded by GE"
_ESTIMATED = "estimate"
# A summary, as `--json` prints it.
Column = dict[str, Any]
_ESTIMATE = (
    "Memory (in bytes), streams and events are estimates under GE's rules: good for comparing, not for sizing a buffer."
)


def summary(arguments: Namespace) -> Result:
    """Summarise one model, or two side by side."""
    passes = arguments.keywords.get("passes", [])
    if arguments.compare and (arguments.other or not passes):
        raise UsageError("--compare shows one model without and with the passes that --pass names")
    data = _summarize(arguments, arguments.input, passes)
    columns = {arguments.input: data}
    if arguments.compare:
        baseline = _summarize(arguments, arguments.input, [], skipped=passes)
        columns = {"without": baseline, "with": data}
        data = {**data, "baseline": baseline}
    elif arguments.other:
        other = _summarize(arguments, arguments.other, passes)
        # The space keeps the columns apart if one file is given twice.
        columns[f"{arguments.other} "] = other
        data = {**data, "other": other}
    elif data["recorded"] and data["estimate"]:
        columns = {_RECORDED: data, _ESTIMATED: _estimated(data)}
    return Result(data, _text(columns, arguments.all))


def _estimated(data: Column) -> Column:
    """The figures with our estimates in the place of those that GE recorded."""
    refreshable = max(data["estimate"]["feature_memory_size"] - data["fixed_feature_memory_size"], LEAST)
    return {**data, **data["estimate"], "recorded": None, "refreshable_feature_memory_size": refreshable}


def _summarize(arguments: Namespace, path: str, passes: Sequence[str], skipped: Sequence[str] = ()) -> Column:
    model = load(path, member=arguments.member)
    keywords = {"on_error": "skip", "optimize": True, **arguments.keywords, "passes": passes}
    keywords["skip"] = [*keywords.get("skip", ()), *skipped]
    # GE has optimised a compiled graph already.
    if is_compiled(model.graph) or recorded_figures(model.graph):
        keywords["optimize"] = False
    return summarize(model, **keywords).to_dict()


def _text(columns: dict[str, Column], show_all: bool) -> str:
    lines = [_table_of_figures(columns)]
    for title, data in columns.items():
        if title == _ESTIMATED:
            continue
        lines.append("")
        if len(columns) > 1:
            lines.append(f"{title.strip()}:")
        lines += [f"{name}: {data[key]}".replace("'", "") for name, key in _LISTS.items() if data[key]]
        if data["dynamic_because"]:
            lines.append(f"The graph is dynamic, because {data['dynamic_because']}. --shape fixes an input.")
        elif data["peak"]["blocks"]:
            lines += _peak_lines(data["peak"], show_all)
    lines.append("")
    for title, data in columns.items():
        if data["recorded"] and title != _RECORDED:
            lines.append(f"The figures of {title.strip()} are those that GE recorded in it.")
    return "\n".join([*lines, _ESTIMATE])


def _table_of_figures(columns: dict[str, Column]) -> str:
    rows: list[list[object]] = [["", *columns, "change"]]
    for title, key in _ROWS.items():
        values = [data[key] for data in columns.values()]
        rows.append([title, *map(_cell, values), _change(values[0], values[-1])])
    return table(rows if len(columns) > 1 else [row[:-1] for row in rows])


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "-" if value is None else value


def _change(old: object, new: object) -> str:
    """In percent, if both are counts."""
    if type(old) is not int or type(new) is not int or old in (0, new):
        return ""
    return f"{new / old - 1:+.1%}"


def _peak_lines(peak: Column, show_all: bool) -> list[str]:
    blocks = peak["blocks"]
    shown = blocks if show_all else blocks[:_PEAK_ROWS]
    rows = [(block["size"], block["offset"], block["name"]) for block in shown]
    lines = [
        f"At the estimated peak, while {peak['node']} runs, {peak['size']:,} bytes are alive:",
        table([("SIZE", "OFFSET", "TENSOR"), *rows], "  "),
    ]
    if len(blocks) > len(shown):
        lines.append(f"  and {len(blocks) - len(shown):,} more (--all lists them)")
    return lines

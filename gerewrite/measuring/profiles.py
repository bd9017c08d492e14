"""What `profile` returns, as data and as text."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gerewrite.errors import plural, printable
from gerewrite.ir.node import Node
from gerewrite.measuring.inputs import described

# A brief text has this many rows in each table.
_BRIEF_ROWS = 10


class NodeCost(NamedTuple):
    """What one node costs in a run. None is unknown, or not timed. An If or a Loop has only its own overhead."""

    node: Node
    block: str
    macs: int | None
    # What it reads and writes, weights included.
    bytes: int | None
    seconds: float | None
    # Why `macs` is None.
    uncounted: str | None = None

    @property
    def name(self) -> str:
        """The node's name, or else that of its result."""
        return name_of(self.node)

    @property
    def type(self) -> str:
        """The node's operator."""
        return self.node.type


def name_of(node: Node) -> str:
    """An ONNX node need not have a name."""
    return node.name or next((value.name for value in node.outputs if value.name), node.type)


@dataclass
class Profile:
    """What `profile` returns. With two models it is the second's, and `before` is the first's.

    The keys of `--json` can be read as items.
    """

    # Slowest first; or where nothing was timed, by multiply-adds.
    nodes: list[NodeCost]
    # Where the input came from, and its shapes.
    input: str
    shapes: Mapping[str, tuple[int, ...]]
    # The seconds of each whole run, with onnxruntime's optimisation on.
    runs: Sequence[float] = ()
    # How it was timed, or why it was not.
    notes: list[str] = field(default_factory=list)
    before: Profile | None = None

    @property
    def macs(self) -> int | None:
        """The multiply-adds of the nodes that could be counted. None if the others may well have them all."""
        total: int | None = _sums(self.nodes)["macs"]
        return total

    @property
    def seconds(self) -> float | None:
        """The median of `runs`."""
        return statistics.median(self.runs) if self.runs else None

    @property
    def spread(self) -> tuple[float, float] | None:
        """The times between which `runs` lie, but for the fastest tenth and the slowest."""
        if len(self.runs) < 2:
            return None
        deciles = statistics.quantiles(self.runs, n=10, method="inclusive")
        return deciles[0], deciles[-1]

    def to_dict(self) -> dict[str, Any]:
        """The profile as `--json` prints it."""
        keys = ("name", "type", "block", "macs", "bytes", "seconds")
        data = {
            "macs": self.macs,
            "bytes": _sums(self.nodes)["bytes"],
            "seconds": self.seconds,
            "spread": self.spread and list(self.spread),
            "input": self.input,
            "shapes": {name: list(shape) for name, shape in self.shapes.items()},
            "notes": self.notes,
            "uncounted": [
                {"name": each.name, "type": each.type, "reason": each.uncounted}
                for each in self.nodes
                if each.macs is None
            ],
            "operators": [{"type": name, **sums} for name, sums in _by_operator(self).items()],
            "blocks": [{"name": name, **sums} for name, sums in _by_block(self).items()],
            "nodes": [{key: getattr(each, key) for key in keys} for each in self.nodes],
        }
        return (
            data if self.before is None else {"gain": self._gain(self.before), **data, "before": self.before.to_dict()}
        )

    def text(self, *, everything: bool = False) -> str:
        """For reading. Long tables are cut short, unless `everything` is asked for."""
        limit = None if everything else _BRIEF_ROWS
        lines = [f"on {described(self.input, self.shapes)}"]
        if self.before is None:
            nodes = [(f"{each.name} ({each.type})", _sums([each])) for each in self.nodes]
            lines += _totals(self)
            lines += _table("operator", _by_operator(self).items(), limit)
            lines += _table("block", _by_block(self).items(), limit)
            lines += _table("node", nodes, limit)
        else:
            lines += [f"A: {line}" for line in _totals(self.before)]
            lines += [f"B: {line}" for line in _totals(self)]
            lines += _verdict(self._gain(self.before))
            lines += _changes("operator", _by_operator(self.before), _by_operator(self), limit)
            lines += _changes("block", _by_block(self.before), _by_block(self), limit)
        notes = dict.fromkeys([*(self.before.notes if self.before else ()), *self.notes])
        return "\n".join(map(printable, [*lines, "", *notes]))

    def __getitem__(self, key: str) -> Any:
        return self.to_dict()[key]

    def __str__(self) -> str:
        return self.text()

    def _gain(self, before: Profile) -> dict[str, Any]:
        """What has been saved. A difference in time counts only if the spreads do not overlap."""
        is_counted = all(each.macs is not None for each in (*before.nodes, *self.nodes))
        gain: dict[str, Any] = dict.fromkeys(("macs", "seconds", "speedup", "within_spread"))
        if is_counted:
            gain["macs"] = (before.macs or 0) - (self.macs or 0)
        if before.seconds and self.seconds:
            gain |= {"seconds": before.seconds - self.seconds, "speedup": before.seconds / self.seconds}
        if before.spread and self.spread:
            gain["within_spread"] = before.spread[0] <= self.spread[1] and self.spread[0] <= before.spread[1]
        return gain


_Sums = dict[str, Any]


def rank(macs: int | None, size: int | None, seconds: float | None) -> tuple[float, ...]:
    """The key that sorts the costliest first."""
    return (1 if seconds is None else -seconds), -(macs or 0), -(size or 0)


def _sums(costs: Sequence[NodeCost]) -> _Sums:
    """A sum leaves out what is unknown, and `partial` names it then. If it would be 0, it is unknown itself."""
    sums: _Sums = {"nodes": len(costs), "partial": []}
    for key in ("macs", "bytes"):
        figures = [getattr(each, key) for each in costs]
        sums[key] = sum(filter(None, figures))
        if None in figures:
            sums[key] = sums[key] or None
            sums["partial"].append(key)
    times = [each.seconds for each in costs if each.seconds is not None]
    return {**sums, "seconds": sum(times) if times else None}


def _grouped(costs: Sequence[NodeCost], key: Callable[[NodeCost], str]) -> dict[str, _Sums]:
    groups = defaultdict(list)
    for each in costs:
        groups[key(each)].append(each)
    sums = [(name, _sums(members)) for name, members in groups.items()]
    return dict(sorted(sums, key=lambda item: rank(item[1]["macs"], item[1]["bytes"], item[1]["seconds"])))


def _by_operator(profile: Profile) -> dict[str, _Sums]:
    return _grouped(profile.nodes, lambda each: each.type)


def _by_block(profile: Profile) -> dict[str, _Sums]:
    return _grouped(profile.nodes, lambda each: each.block or "(no block)")


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.3f}"


def _figure(sums: _Sums, key: str) -> str:
    if sums[key] is None:
        return "unknown"
    return f"{'≥' if key in sums['partial'] else ''}{sums[key]:,}"


def _cut(rows: list[str], limit: int | None) -> list[str]:
    if limit is None or len(rows) <= limit:
        return rows
    return [*rows[:limit], f"and {len(rows) - limit:,} more (--all lists them)"]


def _table(title: str, groups: Iterable[tuple[str, _Sums]], limit: int | None) -> list[str]:
    row = "{:>10} {:>6} {:>16} {:>14} {:>6}  {}".format
    listed = list(groups)
    total = sum(sums["seconds"] or 0 for _, sums in listed)
    rows = []
    for name, sums in listed:
        share = f"{sums['seconds'] / total:.1%}" if total and sums["seconds"] is not None else "-"
        figures = _figure(sums, "macs"), _figure(sums, "bytes"), f"{sums['nodes']:,}"
        rows.append(row(_milliseconds(sums["seconds"]), share, *figures, name))
    return ["", row("ms", "share", "multiply-adds", "bytes", "nodes", title), *_cut(rows, limit)]


def _changes(title: str, before: dict[str, _Sums], after: dict[str, _Sums], limit: int | None) -> list[str]:
    """Both models side by side, the largest change first."""
    row = "{:>10} {:>10} {:>16} {:>16} {:>7} {:>7}  {}".format
    pairs = {name: (before.get(name, _sums([])), after.get(name, _sums([]))) for name in {**before, **after}}

    def change(name: str) -> list[float]:
        old, new = pairs[name]
        return [abs((old[key] or 0) - (new[key] or 0)) for key in ("seconds", "macs", "bytes")]

    rows = []
    for name in sorted(pairs, key=change, reverse=True):
        times = [_milliseconds(sums["seconds"]) for sums in pairs[name]]
        macs = [_figure(sums, "macs") for sums in pairs[name]]
        rows.append(row(*times, *macs, *(f"{sums['nodes']:,}" for sums in pairs[name]), name))
    heading = row("ms A", "ms B", "multiply-adds A", "multiply-adds B", "nodes A", "nodes B", title)
    return ["", heading, *_cut(rows, limit)]


def _verdict(gain: Mapping[str, Any]) -> list[str]:
    if gain["speedup"] is None:
        return []
    doubts = {
        True: "which is within the spread of the measurement: no difference is shown",
        False: "which is beyond the spread of the measurement",
        None: "but one run says nothing of the spread",
    }
    return [f"B runs {gain['speedup']:.2f} times as fast as A, {doubts[gain['within_spread']]}"]


def _totals(profile: Profile) -> list[str]:
    sums = _sums(profile.nodes)
    line = f"{plural(len(profile.nodes), 'node')}, {_figure(sums, 'macs')} multiply-adds, "
    line += f"{_figure(sums, 'bytes')} bytes read and written"
    lines = [line]
    if profile.seconds is not None:
        spread = " (most take {} to {})".format(*map(_milliseconds, profile.spread)) if profile.spread else ""
        lines.append(f"a run takes {_milliseconds(profile.seconds)} ms{spread}")
    uncounted = defaultdict(list)
    for each in profile.nodes:
        if each.uncounted:
            uncounted[each.uncounted].append(each.type)
    for reason, types in uncounted.items():
        lines.append(f"not counted: {plural(len(types), 'node')} ({', '.join(sorted(set(types)))}): {reason}")
    return lines

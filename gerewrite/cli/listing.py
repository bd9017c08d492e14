"""The commands that list what is installed."""

from __future__ import annotations

from argparse import Namespace

from gerewrite.cli.output import Result, table
from gerewrite.pipeline import ordering
from gerewrite.pipeline.plugins import Registry


def passes(arguments: Namespace) -> Result:
    """`gerewrite passes`."""
    registry = Registry(arguments.plugin)
    visible, entries, rows = registry.visible(), [], [("PASS", "STAGE", "PLUGIN", "PRESERVES", "")]
    for each in ordering.schedule(registry.hooked):
        item, shadowed = each.item, each not in visible
        ambiguous = any(other.item.name == item.name and other.item is not item for other in visible)
        remarks = "(shadowed) " * shadowed + "(opt-in) " * item.opt_in
        rows.append(
            (
                each.full_name if ambiguous else item.name,
                each.stage,
                each.plugin,
                item.preserves,
                remarks + item.summary,
            )
        )
        entries.append(
            {
                "name": item.name,
                "stage": each.stage,
                "plugin": each.plugin,
                "preserves": item.preserves,
                "opt_in": item.opt_in,
                "shadowed": shadowed,
                "summary": item.summary,
            }
        )
    return Result({"passes": entries, "broken_plugins": registry.broken}, table(rows))

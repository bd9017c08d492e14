"""The commands that list what is installed."""

from __future__ import annotations

import textwrap
from argparse import Namespace

from gerewrite.cli.output import Result, table
from gerewrite.plugins import pass_order
from gerewrite.plugins.registry import Registry
from gerewrite.plugins.stages import TABLE
from gerewrite.rewrite.passes import STAGES


def passes(arguments: Namespace) -> Result:
    """`gerewrite passes`."""
    registry = Registry(arguments.keywords.get("plugins", ()))
    visible = registry.visible()
    entries = []
    rows = [("PASS", "STAGE", "PLUGIN", "PRESERVES", "")]
    scheduled = pass_order.schedule(registry.hooked)
    for each in scheduled:
        stages = [other.stage for other in scheduled if (other.item, other.plugin) == (each.item, each.plugin)]
        # A pass that runs at several portable stages is listed once.
        if each.stage != stages[0] and each.stage not in STAGES:
            continue
        item = each.item
        shadowed = each not in visible
        ambiguous = any(other.item.name == item.name and other.item is not item for other in visible)
        name = each.full_name if ambiguous else item.name
        marks = [mark for mark, applies in {"(shadowed)": shadowed, "(opt-in)": item.opt_in}.items() if applies]
        rows.append((name, each.stage, each.plugin, item.preserves, " ".join([*marks, item.summary])))
        entries.append(
            {
                "name": item.name,
                "stage": each.stage,
                "stages": stages,
                "plugin": each.plugin,
                "preserves": item.preserves,
                "opt_in": item.opt_in,
                "shadowed": shadowed,
                "summary": item.summary,
            }
        )
    return Result({"passes": entries, "broken_plugins": registry.broken}, table(rows))


def targets(arguments: Namespace) -> Result:
    """`gerewrite targets`."""
    registry = Registry(arguments.keywords.get("plugins", ()))
    listed = [{"name": each.name, "base": each.base, "summary": each.summary} for each in registry.targets.values()]
    rules = [
        {"name": item.name, "plugin": plugin, "exact": item.preserves == "values", "summary": item.summary}
        for item, _, plugin, _ in registry.lowering_rules
    ]
    target_rows = [(each["name"], each["summary"]) for each in listed]
    rule_rows = [(each["name"], each["plugin"], "yes" if each["exact"] else "no", each["summary"]) for each in rules]
    tables = table([("TARGET", ""), *target_rows]), table([("LOWERING RULE", "PLUGIN", "EXACT", ""), *rule_rows])
    return Result({"targets": listed, "lowering_rules": rules}, "\n\n".join(tables))


def stages(arguments: Namespace) -> Result:
    """`gerewrite stages`."""
    hooked = pass_order.schedule(Registry(arguments.keywords.get("plugins", ())).visible())
    entries = []
    lines = []
    for stage in TABLE:
        here = [each.item for each in hooked if each.stage == stage.key and "BeforeAssign" not in stage.name]
        work = f"The hook run_custom_pass_{stage.work}" if stage.kind == "hook" else stage.work
        entries.append({**stage._asdict(), "work": work, "runs": stage.runs, "passes": [each.name for each in here]})
        title = f"{stage.name}*" if stage.trustlisted else stage.name
        lines.append(f"{stage.number:3} {'runs' if stage.runs else '-':4} {title:50} {stage.kind:9} {work}")
        names = (f"[{each.name}]" if each.opt_in or each.preserves != "values" else each.name for each in here)
        lines += textwrap.wrap(" ".join(names), 118, initial_indent=" " * 11, subsequent_indent=" " * 11)
    lines += ["", "* on GE's trustlist, so dumped by default; [name] runs only if named"]
    return Result({"stages": entries}, "\n".join(lines))

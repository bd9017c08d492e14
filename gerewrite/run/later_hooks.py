"""Tells the author of a rule that matched nothing early in `optimize` whether it would match at a later hook.

The first two hooks see the graph before no-ops are removed and operators are merged. A pattern that was written
from an optimised model may then be hidden behind an Identity, or a Cast that does nothing.
"""

from __future__ import annotations

from gerewrite.errors import plural
from gerewrite.ir.graph import Graph
from gerewrite.plugins import hooks
from gerewrite.plugins.registry import BUILT_IN, Hooked
from gerewrite.rewrite.explanation import explain_pass
from gerewrite.rewrite.pass_frame import Settings
from gerewrite.rewrite.passes import Context, target_of
from gerewrite.rewrite.rules import Rule
from gerewrite.verify.checks import CheckSettings

EARLY_HOOKS = ("before_infer_shape", "after_infer_shape")
LATER_HOOKS = ("after_builtin_fusion", "after_origin_graph_optimize")


def is_early_rule(hooked: Hooked) -> bool:
    """Whether it is a user's rule at an early hook. A class for GE's API is left out, since it may keep state."""
    is_own_rule = isinstance(hooked.item, Rule) and hooked.item.dialect is None
    return is_own_rule and hooked.stage in EARLY_HOOKS and hooked.plugin != BUILT_IN


def advice(graph: Graph, hooked: Hooked, context: Context) -> str | None:
    """Try the rule at the hook of `context`, and undo that. Returns what to tell its author, if it fires."""
    # Settings of its own keep the attempt out of the run's trace.
    settings = Settings(CheckSettings(verify=False), options=context.options, target=target_of(context))
    sites = explain_pass(graph, hooked.item, context, settings).fired
    if not sites:
        return None
    return (
        f"pass {hooked.item.name!r} matched nothing at {hooks.PREFIX}{hooked.stage}, which comes before the clean-up; "
        f"returned from {hooks.PREFIX}{context.stage}, it would rewrite {plural(len(sites), 'site')}"
    )

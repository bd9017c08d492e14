"""Runs one graph pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from gerewrite.analysis.changes import Changes
from gerewrite.analysis.invariants import Violation
from gerewrite.errors import PassError, ReadError, RuntimeUnavailableError, UsageError
from gerewrite.ir import edits
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import journal_of, new_origin_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.rewrite.pass_frame import Settings, caveats_of, framed, not_verified, raised, values_changed
from gerewrite.rewrite.passes import STREAM_STAGE, Context, GraphPass
from gerewrite.rewrite.records import Applied, Step, Trace, Undone, list_for_review
from gerewrite.rewrite.report import UNCHECKED, Caveats, PassReport
from gerewrite.rewrite.splice import inherit_attributes, origin_of

if TYPE_CHECKING:
    from gerewrite.verify.rewrites.edited_regions import EditCheck

_READ_ONLY = f"at run_custom_pass_{STREAM_STAGE} the graph is read-only; only stream ids can be set"


def run_graph_pass(
    graph: Graph, graph_pass: GraphPass, context: Context, settings: Settings, report: PassReport
) -> list[list[Any]]:
    """Call the pass on each graph, check the result, and count it in `report`. Returns its rewrites."""
    trace = settings.trace
    if trace.bars(graph_pass):
        return []
    journal = journal_of(graph)
    start = len(journal.entries)
    try:
        with framed(graph, graph_pass.preserves) as frame:
            asked = _call(graph, graph_pass, context, trace)
            changes = frame.edit.changes()
            pieces = changes.pieces()
            report.matched = len(pieces)
            frame.require_valid(graph_pass.preserves, lambda violation: graph_pass, changes)
            if not pieces:
                return []
            nodes = [node for piece in pieces for node in piece if isinstance(node, Node)]
            check = _check_values(graph_pass, changes, settings)
            caveats = caveats_of(check.passed if check else (), asked, settings)
            report.note(caveats)
            trace.record(graph, Step(graph_pass, context.stage, None, nodes))
    except PassError as error:
        if not settings.skip_errors:
            raise
        report.undone = max(report.matched, 1)
        report.errors.append(str(error))
        list_for_review(graph, Undone.of_pass(error))
        return []
    for piece in pieces:
        if added := [node for node in piece if node in changes.added and new_origin_of(node) is None]:
            replaced = [node for node in piece if node in changes.removed and node.is_operator and node.outputs]
            origin = origin_of(graph_pass.name, replaced)
            inherit_attributes(replaced, added)
            for node in added:
                edits.label_new_node(node, origin)
        if check is None:
            doubt = UNCHECKED if graph_pass.preserves == "values" else None
        else:
            doubt = next((check.unverified[node] for node in piece if node in check.unverified), None)
        is_proved = check is not None and check.sampled.isdisjoint(piece)
        is_proved_over_reals = check is not None and not is_proved and check.unproved.isdisjoint(piece)
        own_caveats = Caveats(caveats.assumptions, is_proved, is_proved_over_reals)
        report.count(doubt, **own_caveats.proofs)
        if journal.lists_rewrites:
            journal.label(Applied(graph_pass, start, *changes.sides_of(piece), doubt, own_caveats))
    return pieces


def _check_values(graph_pass: GraphPass, changes: Changes, settings: Settings) -> EditCheck | None:
    """Raise if the pass changed values that it claims to keep. None if there is nothing to check."""
    if graph_pass.preserves != "values" or not settings.checks.verify:
        return None
    from gerewrite.verify.rewrites.edited_regions import EditCheck

    check = EditCheck(changes, settings.checker, graph_pass.tolerance)
    if (difference := check.run()) is not None:
        value, nodes, verdict = difference
        site = changes.site_of(Violation("values", nodes[-1], None, "", frozenset(nodes)))
        raise values_changed(graph_pass, nodes, value, verdict, settings, site)
    if check.unverified and settings.checks.required:
        raise not_verified(graph_pass, list(check.unverified), next(iter(check.unverified.values())))
    return check


def _call(root: Graph, graph_pass: GraphPass, context: Context, trace: Trace) -> dict[Value, bool]:
    """Returns the values whose types the pass has asked about."""
    journal = journal_of(root)
    asked = trace.watch(root)
    with journal.read_only(_READ_ONLY if context.stage == STREAM_STAGE else None):
        try:
            for graph in _graphs_of(root) if graph_pass.subgraphs else [root]:
                graph_pass.run(graph, context)
        except (ReadError, RuntimeUnavailableError, UsageError):
            # Skipping the pass would hide that the request cannot be met.
            raise
        except (Exception, SystemExit) as error:
            raise raised(graph_pass, error) from error
        finally:
            trace.unwatch(root)
    return asked


def _graphs_of(root: Graph) -> Iterator[Graph]:
    """The root, then the subgraphs that it has once the caller is done with it, while they remain."""
    yield root
    for graph in root.get_all_subgraphs():
        if graph.parent is not None and not graph.parent.is_removed:
            yield graph

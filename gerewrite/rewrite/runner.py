"""Runs one graph pass."""

from __future__ import annotations

from collections.abc import Iterator

from gerewrite.errors import PassError, ReadError
from gerewrite.ir.graph import Graph
from gerewrite.rewrite.checks import Settings, framed, raised
from gerewrite.rewrite.passes import STREAM_STAGE, Context, GraphPass
from gerewrite.rewrite.report import PassReport

_READ_ONLY = f"at run_custom_pass_{STREAM_STAGE} the graph is read-only; only stream ids can be set"


def run_graph_pass(
    graph: Graph, graph_pass: GraphPass, context: Context, settings: Settings, report: PassReport
) -> None:
    """Call the pass on each graph, check the result, and count it in `report`."""
    try:
        with framed(graph, graph_pass.preserves) as frame:
            _call(graph, graph_pass, context)
            changes = frame.changes()
            pieces = changes.pieces()
            report.matched = len(pieces)
            frame.require_valid(graph_pass.preserves, lambda violation: graph_pass, changes)
            reasons = ["values are not compared" if graph_pass.preserves == "values" else None for _ in pieces]
    except PassError as error:
        if not settings.skip_errors:
            raise
        report.undone = max(report.matched, 1)
        report.errors.append(str(error))
        return
    for reason in reasons:
        report.count(reason)


def _call(root: Graph, graph_pass: GraphPass, context: Context) -> None:
    journal = root._book.journal
    journal.locked = _READ_ONLY if context.stage == STREAM_STAGE else None
    try:
        for graph in graphs_of(root) if graph_pass.subgraphs else [root]:
            graph_pass.run(graph, context)
    except ReadError:
        raise
    except (Exception, SystemExit) as error:
        raise raised(graph_pass, error) from error
    finally:
        journal.locked = None


def graphs_of(root: Graph) -> Iterator[Graph]:
    """The root, then the subgraphs that it has once the caller is done with it, while they remain."""
    yield root
    for graph in root.get_all_subgraphs():
        if graph.parent is not None and graph.parent._present:
            yield graph

"""Runs `optimize`'s passes inside the bodies of an ONNX model's functions.

A body serves all its calls. So the passes know of its operands only the dtypes and ranks that those share, and
leave alone the nodes that take attributes from the call. The result is then compared with the old body at each call.
"""

from __future__ import annotations

import dataclasses
import graphlib
import warnings
from collections.abc import Hashable, Sequence

import onnx

from gerewrite.analysis.attribute_text import text_of
from gerewrite.dialects.onnx import calls
from gerewrite.dialects.onnx.dialect import domain_of
from gerewrite.dialects.onnx.function_graphs import (
    body_at,
    close_body,
    function_of,
    onnx_dialect_of,
    open_body,
    small_constant,
)
from gerewrite.errors import GerewriteWarning, InvariantError, PassError, SpellingError
from gerewrite.ir.clone import clone
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.dims import unknown_dim
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, facts_of
from gerewrite.ir.node import Node
from gerewrite.plugins.registry import Hooked
from gerewrite.rewrite.pass_frame import Settings
from gerewrite.rewrite.passes import STREAM_STAGE
from gerewrite.rewrite.records import running_in_function
from gerewrite.rewrite.report import ModelCheck, PassReport, Report
from gerewrite.run.stage_runner import Pipeline
from gerewrite.transforms.headers import edited_header
from gerewrite.transforms.step import check_step
from gerewrite.verify import CheckSettings, Method, check_model

# A function that is called in more ways than this stays as it is.
_MAX_SITES = 64


def simplify_functions(graph: Graph, scheduled: Sequence[Hooked], settings: Settings, report: Report) -> None:
    """Rewrite the bodies, check the whole model, and enter both in the report of the run."""
    simplifier = _Simplifier(graph, scheduled, settings)
    simpler = simplifier.simplify_all()
    report.passes += simplifier.reports
    if not simpler:
        return
    before = clone(graph)
    try:
        with graph.transaction():
            _store(graph, simpler)
            check = check_step(before, graph, settings.checks, "they change the model's results")
    except InvariantError as error:
        simplifier.undo("the functions", simplifier.reports, str(error))
    else:
        report.model_check = ModelCheck.least_sure([report.model_check, check])


class _Simplifier:
    """`reports` has what the passes have done inside the functions."""

    def __init__(self, graph: Graph, scheduled: Sequence[Hooked], settings: Settings) -> None:
        self._graph = graph
        # A plugin's pass that keeps out of subgraphs expects the root graph.
        self._scheduled = [
            each
            for each in scheduled
            if each.item.preserves == "values"
            and each.stage != STREAM_STAGE
            and (each.item.subgraphs or each.installed)
        ]
        self._settings = settings
        self.reports: list[PassReport] = []

    def simplify_all(self) -> dict[calls.Key, onnx.FunctionProto]:
        """The functions that have become simpler. Each is done after all that call it."""
        dialect = onnx_dialect_of(self._graph)
        known = dialect.functions
        callees = {key: calls.called_from([function], known) for key, function in known.items()}
        if dialect.header.training_info or any(key in callees[key] for key in known):
            return {}
        # The functions that have calls of which nothing is known.
        unseen = {callee for key in dialect.spare_functions for callee in callees.get(key, ())}
        sites: dict[calls.Key, dict[Hashable, Node]] = {key: {} for key in known}
        _collect(self._graph, sites)
        simpler = {}
        for key in reversed(list(graphlib.TopologicalSorter(callees).static_order())):
            found = list(sites[key].values())
            if key in unseen or len(found) > _MAX_SITES:
                unseen.update(callees[key])
                continue
            try:
                if found and (function := self._simplified(known[key], found)):
                    simpler[key] = function
                if not callees[key]:
                    continue
                for call in found:
                    _collect(body_at(call, simpler.get(key, known[key]), with_constants=True), sites)
            except SpellingError:
                unseen.update(callees[key])
        return simpler

    def _simplified(self, function: onnx.FunctionProto, sites: Sequence[Node]) -> onnx.FunctionProto | None:
        # A pass would count on an operand that some call leaves out.
        if any(len(call.inputs) != len(function.input) or None in call.inputs for call in sites):
            return None
        operands = [_shared_type(sites, port) for port in range(len(function.input))]
        body = open_body(function, operands, onnx_dialect_of(sites[0].graph))
        settings = dataclasses.replace(
            self._settings.checking(required=False, samples=(), assume=()), checks_whole_model=False
        )
        with running_in_function(self._graph, body) as record:
            with warnings.catch_warnings(action="ignore", category=GerewriteWarning):
                report = Pipeline(body, self._scheduled, settings).run()
            entries = record.reports = [entry for entry in report.passes if entry.matched]
            simpler = close_body(body, function) if any(entry.applied for entry in entries) else None
        for message in (error for entry in entries for error in entry.errors):
            warnings.warn(f"in the function {function.name!r}, {message}", GerewriteWarning, 2)
        if simpler and (fault := self._fault(function, simpler, sites, entries, report.assumptions)):
            self.undo(f"the function {function.name!r}", entries, fault)
            simpler = None
        self.reports += entries
        return simpler

    def _fault(
        self,
        old: onnx.FunctionProto,
        new: onnx.FunctionProto,
        sites: Sequence[Node],
        entries: Sequence[PassReport],
        assumptions: Sequence[str],
    ) -> str | None:
        """Why the new body must not be used. If it equals the old one at every call, its rewrites are verified."""
        if assumptions:
            return f"the calls need not meet what they rely on: {assumptions[0]}"
        if not self._settings.checks.verify:
            return None
        doubt = None
        for call in sites:
            before, after = (body_at(call, each, with_constants=True) for each in (old, new))
            verdict = check_model(before, after, CheckSettings(), Method(thorough=True))
            if verdict.different:
                return f"they change the values at {call.label}: {verdict.different}"
            if verdict.unverified:
                doubt = doubt or f"they are unverified at {call.label}: {verdict.unverified}"
        # The checks of single rewrites may have had to guess types, so it is the calls that decide.
        for entry in entries:
            entry.unverified = entry.applied if doubt else 0
            entry.verified = entry.applied - entry.unverified
            entry.reasons = {f"in the function {old.name!r}, {doubt}": entry.applied} if entry.unverified else {}
        return doubt if self._settings.checks.required else None

    def undo(self, place: str, entries: Sequence[PassReport], fault: str) -> None:
        """Report that these rewrites have not been kept."""
        applied = [entry for entry in entries if entry.applied]
        names = ", ".join(dict.fromkeys(entry.name for entry in applied))
        message = f"the rewrites of {names} in {place} were undone: {fault}"
        if not self._settings.skip_errors:
            raise PassError(message, applied[0].name)
        warnings.warn(message, GerewriteWarning, 2)
        for entry in applied:
            matched = entry.matched
            undone = entry.undone + entry.applied
            entry.clear()
            entry.matched = matched
            entry.undone = undone
            entry.errors = [message]


def _collect(graph: Graph, sites: dict[calls.Key, dict[Hashable, Node]]) -> None:
    """Add the graph's calls, one of each kind."""
    for node in graph.get_all_nodes():
        if (function := function_of(node)) is None:
            continue
        operands = [value and (str(facts_of(value)), str(small_constant(value))) for value in node.inputs]
        attrs = [(name, text_of(value)) for name, value in attrs_of(node).items()]
        sites[calls.key_of(function)].setdefault((*operands, *attrs), node)


def _shared_type(sites: Sequence[Node], port: int) -> TensorDesc:
    values = [call.in_ports[port].value for call in sites]
    dtypes = {value.dtype for value in values}
    ranks = {value.rank for value in values}
    dtype = dtypes.pop() if len(dtypes) == 1 else None
    rank = ranks.pop() if len(ranks) == 1 else None
    return TensorDesc(dtype, None if rank is None else tuple(unknown_dim() for _ in range(rank)))


def _store(graph: Graph, simpler: dict[calls.Key, onnx.FunctionProto]) -> None:
    with edited_header(graph) as header:
        imported = {domain_of(entry.domain) for entry in header.opset_import}
        for function in header.functions:
            if (key := calls.key_of(function)) not in simpler:
                continue
            function.CopyFrom(simpler[key])
            for entry in function.opset_import:
                if domain_of(entry.domain) not in imported:
                    imported.add(domain_of(entry.domain))
                    header.opset_import.append(entry)

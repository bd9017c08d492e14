"""The check that ends each change of a whole model: another opset, a batch, a join, a cut or a translation."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings

from gerewrite import verify
from gerewrite.analysis import assumptions
from gerewrite.analysis.samples import fitted
from gerewrite.editing.preconditions import Preconditions
from gerewrite.errors import GerewriteWarning, InvariantError, UsageError
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import journal_of, type_fault_of
from gerewrite.rewrite.report import UNCHECKED, ModelCheck
from gerewrite.verify.checks import CheckSettings


def check_step(
    before: Graph | verify.Relation, after: Graph | verify.Relation, checks: CheckSettings, failure: str
) -> ModelCheck:
    """Compare the whole model. If it differs, raise `InvariantError` with a message that starts with `failure`."""
    subject = next(side for side in (before, after) if isinstance(side, Graph))
    checks = applicable_checks(checks, subject)
    if not checks.verify and not checks.samples:
        return ModelCheck("not run", UNCHECKED)
    verdict = verify.check_model(before, after, checks)
    if verdict.different:
        raise InvariantError(f"{failure}: {verdict.different}")
    return ModelCheck.of(verdict)


def refuse_unverified(what: str, reason: str, checks: CheckSettings) -> None:
    """Refuse a change that could not be checked, or warn of it if the user has allowed that."""
    message = f"{what} is unverified: {reason}"
    if checks.required:
        raise InvariantError(f"{message}; a --sample may verify it, and --no-require-verified takes it unchecked")
    warnings.warn(message, GerewriteWarning, 3)


def fitted_checks(checks: CheckSettings, graph: Graph) -> CheckSettings:
    """The checks for a model that no later step changes. Raises `UsageError` for what is not about it."""
    samples = [fitted(sample, graph) for sample in checks.samples]
    if checks.assume:
        with journal_of(graph).trying():
            Preconditions(graph, checks.assume, samples)
    return dataclasses.replace(checks, samples=samples)


def applicable_checks(checks: CheckSettings, graph: Graph) -> CheckSettings:
    """The samples and the assumptions that are about this model. The others are for its shapes after a later step."""
    samples = []
    for sample in checks.samples:
        with contextlib.suppress(UsageError):
            samples.append(fitted(sample, graph))
    return dataclasses.replace(checks, samples=samples, assume=assumptions.still_about(graph, checks.assume))


def require_loadable(graph: Graph, checks: CheckSettings) -> None:
    """After a change of sizes. A runtime may refuse a branch that does not fit them, although it is never taken."""
    dead = (node for subgraph in graph.get_all_subgraphs() for node in subgraph.get_direct_nodes())
    node = next((node for node in dead if type_fault_of(node)), None)
    if checks.verify and node is not None and graph.dialect == "onnx" and (cause := verify.why_unloadable(graph)):
        advice = "`optimize` removes such a branch"
        raise InvariantError(f"at these sizes {node.label} keeps the model from loading ({advice}): {cause}")

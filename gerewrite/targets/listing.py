"""The nodes that a target does not take: as data, and as a list by operator."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from gerewrite.errors import LoweringError, plural, printable
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import shown_name_of
from gerewrite.ir.node import Node
from gerewrite.rewrite.report import Remark, assume_flags
from gerewrite.rewrite.target import ChosenTarget
from gerewrite.targets.lowering import Failure

# Of the rules that were tried on one operator, this many say why they have failed.
_SHOWN = 4
_HOW_TO_ADD = (
    "To lower an operator yourself, write a rule for it, as in `@node_rule(op.onnx.{type})`, return that from a "
    "plugin's hook `add_lowering_rules`, and name the plugin with --plugin. See docs/targets.md."
)


@dataclass
class Unsupported:
    """One objection to one node. For the model as a whole, `node` is empty and `type` is `opset`."""

    node: str
    type: str
    reason: str
    kind: str = "refused"
    # Whether `optimize` gets rid of it; None if that has not been tried.
    mended: bool | None = None
    # If not: why, and which options would help.
    details: list[str] = field(default_factory=list)

    def __getitem__(self, key: str) -> object:
        return vars(self)[key]


def unsupported_in(graph: Graph, target: ChosenTarget, failures: Mapping[Node, Failure]) -> list[Unsupported]:
    """An entry for each node that the target objects to. It has the gravest objection's kind, and all the reasons."""
    found = []
    for node in graph.get_all_nodes():
        objections = list(dict.fromkeys(target.objections(node)))
        grave = [each for each in objections if each.kind != "advice"]
        if not objections:
            continue
        reason = "; ".join(each.reason for each in grave or objections)
        kinds = {each.kind for each in objections}
        kind = next(kind for kind in ("misread", "refused", "advice") if kind in kinds)
        details = _details(failures.get(node, Failure())) if grave and failures else []
        found.append(Unsupported(shown_name_of(node), node.type, reason, kind, details=details))
    return found


def too_new(graph: Graph, opset: int) -> dict[Node, str]:
    """The nodes whose operators came after an opset, each with that as the reason."""
    if graph.opset is None or graph.opset <= opset:
        return {}
    from gerewrite.dialects.onnx import schemas

    first = schemas.first_opsets()
    standard = (node for node in graph.get_all_nodes() if node.is_operator and not node.domain)
    return {node: f"it came with opset {first[node.type]}" for node in standard if first.get(node.type, 0) > opset}


def _details(failure: Failure) -> list[str]:
    lines = list(failure.reasons)[:_SHOWN] or ["no rule lowers it"]
    if failure.assume:
        lines.append(f"{assume_flags(list(failure.assume))}, or fixed sizes (--dim), may allow a rule")
    lines += [f"--approximate {type} allows an approximation, and reports its error" for type in failure.approximable]
    return lines


def by_operator(entries: Iterable[Unsupported]) -> list[str]:
    """A line for each operator and reason, with its details below it."""
    groups = collections.defaultdict(list)
    for entry in entries:
        groups[entry.type, entry.reason, entry.kind, entry.mended].append(entry)
    lines = []
    for (type, reason, kind, mended), group in sorted(groups.items(), key=lambda item: item[0][:3]):
        names = [entry.node for entry in group if entry.node]
        subject = f"{type} ({plural(len(names), 'node')})" if names else type
        verdict = {"refused": "", "misread": "MISREAD: ", "advice": "advice: "}[kind]
        lines.append(f"  {subject}: {verdict}{reason}")
        below = [str(Remark("at", names)).replace(":", "", 1)] if names else []
        if mended is not None:
            below.append("optimize mends this" if mended else "optimize cannot mend this")
        below += list(dict.fromkeys(line for entry in group for line in entry.details))[: 2 * _SHOWN]
        lines += [f"      {line}" for line in below]
    return [printable(line) for line in lines]


def refusal(entries: Sequence[Unsupported]) -> LoweringError:
    """The error for nodes that are left when all has been tried."""
    entries = [each for each in entries if each.kind != "advice"]
    heading = f"{plural(sum(bool(each.node) for each in entries), 'node')} cannot be lowered:"
    advice = _HOW_TO_ADD.format(type=printable(entries[0].type))
    return LoweringError("\n".join([heading, *by_operator(entries), advice]), unsupported=entries)

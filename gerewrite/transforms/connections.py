"""Which output of one model feeds which input of the next."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from gerewrite.analysis.attribute_text import text_of
from gerewrite.analysis.facts import conflicts
from gerewrite.analysis.signature import Signature
from gerewrite.errors import UsageError, suggest
from gerewrite.ir.desc import Facts
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import facts_of
from gerewrite.ir.value import Value
from gerewrite.verify.models.leaves import default_of, required_inputs

# For an output, or an input, of the first model: the input of the second that it feeds, or several.
Connect: TypeAlias = Mapping[str, str | Iterable[str]]
_LISTED = 6


def connections(first: Graph, second: Graph, connect: Connect) -> dict[str, str]:
    """For each input of `second` that is fed, the name of what feeds it. Raises `UsageError` rather than guess."""
    signature = Signature.of(first)
    outputs = {terminal.name: terminal.facts for terminal in signature.outputs}
    sources = {terminal.name: terminal.facts for terminal in signature.inputs} | outputs
    inputs = {terminal.name: terminal.facts for terminal in Signature.of(second).inputs}
    feeders = _named(connect, sources, inputs)
    namesakes = [name for name in inputs if name in sources and name not in feeders and name not in connect]
    # Models that connect by name use the same names, as two halves of one do. Between others it is a coincidence.
    if any(name in outputs for name in namesakes):
        feeders |= {
            name: name for name in namesakes if name in outputs or _can_share(first.value(name), second.value(name))
        }
    if outputs.keys().isdisjoint(feeders.values()):
        waiting = {value.name: inputs[value.name] for value in required_inputs(second) if value.name not in feeders}
        feeders |= _by_position(outputs, waiting)
    for name, source in feeders.items():
        if not _fits(sources[source], inputs[name]):
            raise UsageError(f"{source!r} is {sources[source]}, so it cannot feed {name!r}, which is {inputs[name]}")
    return feeders


def _can_share(a: Value, b: Value) -> bool:
    """Whether one input can stand for both. With its default, it must not replace another."""
    ours, theirs = default_of(a), default_of(b)
    keeps_default = ours is None or theirs is None or text_of(ours) == text_of(theirs)
    return keeps_default and _fits(facts_of(a), facts_of(b))


def _named(connect: Connect, sources: Mapping[str, Facts], inputs: Mapping[str, Facts]) -> dict[str, str]:
    feeders: dict[str, str] = {}
    for source, targets in connect.items():
        if source not in sources:
            hint = suggest(str(source), sources) or f"; it has {_listed(sources)}"
            raise UsageError(f"the first model has no output or input {source!r}{hint}")
        names = [targets] if isinstance(targets, str) else targets
        for name in names:
            if name not in inputs:
                hint = suggest(str(name), inputs) or f"; it has {_listed(inputs)}"
                raise UsageError(f"the second model has no input {name!r}{hint}")
            if feeders.setdefault(name, source) != source:
                raise UsageError(f"both {feeders[name]!r} and {source!r} are to feed the input {name!r}")
    return feeders


def _by_position(outputs: Mapping[str, Facts], inputs: Mapping[str, Facts]) -> dict[str, str]:
    """The first output feeds the first input, and so on, if the types allow no other way to pair them."""
    if not outputs or not inputs:
        raise UsageError("the first model has no output" if inputs else "the second model has no input to feed")
    feeders = dict(zip(inputs, outputs, strict=False))
    if len(outputs) == len(inputs) == 1:
        return feeders
    import networkx

    # An edge says that an output could feed another position. There is another pairing if the edges have a cycle,
    # or one has an end that is left over.
    others: networkx.DiGraph[int] = networkx.DiGraph()
    for position, given in enumerate(outputs.values()):
        others.add_edges_from(
            (position, other)
            for other, taken in enumerate(inputs.values())
            if other != position and _fits(given, taken)
        )
    is_only_reading = networkx.is_directed_acyclic_graph(others) and all(end < len(feeders) for end in others)
    if not is_only_reading or not all(_fits(outputs[source], inputs[name]) for name, source in feeders.items()):
        raise UsageError(
            f"no name says which of the outputs {_listed(outputs)} feeds which of the inputs {_listed(inputs)}; "
            "say it with --connect OUTPUT=INPUT"
        )
    return feeders


def _fits(given: Facts, taken: Facts) -> bool:
    return not conflicts(Facts(given.dtype, given.shape), Facts(taken.dtype, taken.shape))


def _listed(terminals: Mapping[str, Facts]) -> str:
    shown = [f"{name!r} ({facts})" for name, facts in terminals.items()]
    more = f" and {len(shown) - _LISTED} more" if len(shown) > _LISTED else ""
    return ", ".join(shown[:_LISTED]) + more

"""A target is data: it says which nodes a backend takes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

from gerewrite.errors import PluginError
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node
from gerewrite.rewrite import legality

if TYPE_CHECKING:
    from gerewrite.rewrite.passes import Context, Pass


class Objection(NamedTuple):
    """What a target has against a node. `advice` is only shown; a node that is `refused` or `misread` is lowered."""

    reason: str
    kind: Literal["refused", "misread", "advice"] = "refused"


Limit = Callable[[Node], Objection | str | list[Objection] | None]


@dataclass(frozen=True, eq=False)
class Target:
    """What a backend takes. The hook `add_targets` returns these, and `target=` takes one.

    `base` names another target, whose limits, rules and fused operators this one has too. `opset` is the highest, and
    `choose_opset` may pick one for a graph. `operators` lists all that it has, and `without` some that it lacks: types,
    domains or `domain::Type`, and in `without` dtypes too. Each of `limits` gives a reason, an `Objection` or a list of
    those for a node that the backend does not take, and else None. `rules` lower nodes, and are tried before the
    general ones. `notes` gives the last lines of the report, in which `MODEL.onnx` stands for the result.
    `soc_versions` are the chips that `--soc-version` may name, with `*` for any text. `caveat` is what `check` says of
    how far all this is known. `custom_operators` are taken whatever its base says, as are those of a compiler's plugin.
    """

    name: str
    summary: str = ""
    base: str | None = None
    opset: int | None = None
    operators: Collection[str] | None = None
    without: Collection[str] = ()
    max_rank: int | None = None
    limits: Sequence[Limit] = ()
    rules: Sequence[Pass] = ()
    notes: Callable[[Graph, Context], Iterable[str]] | None = None
    soc_versions: Collection[str] = ()
    choose_opset: Callable[[Graph], int | None] | None = None
    caveat: str = ""
    custom_operators: Collection[str] = ()

    def __post_init__(self) -> None:
        for name in ("operators", "without", "soc_versions", "custom_operators"):
            # A string is a collection too, in which "Conv" would be found as a part of "ConvTranspose".
            if isinstance(getattr(self, name), str):
                raise PluginError(f"target {self.name!r}: {name}= is a list of names, not one string")


STANDARD = Target("onnx", "Writes the standard's operators, at the model's opset")


@dataclass(frozen=True)
class ChosenTarget:
    """The target of one run, with what the user has added to it."""

    # The target, then its base, and so on.
    lineage: Sequence[Target] = (STANDARD,)
    without: Collection[str] = ()
    soc_version: str | None = None
    # The operators that may be approximated, or the rules that may do so.
    approximate: Collection[str] = ()
    # The lowering rules of the target and of the user's plugins, and the built-in ones that are tried after them.
    own_rules: Sequence[Pass] = ()
    general_rules: Sequence[Pass] = ()
    # While the opset is being lowered: the nodes that stand in the way, with the reason.
    obstacles: Mapping[Node, str] = field(default_factory=dict)
    # Whether only those are to be lowered, and only where one of the own rules begins it.
    prefers_own_rules: bool = False

    @functools.cached_property
    def is_strict(self) -> bool:
        """Whether it may object to any node."""
        limited = (each.operators is not None or each.without or each.max_rank or each.limits for each in self.lineage)
        return bool(self.without or self.obstacles or any(limited))

    @property
    def name(self) -> str:
        """The target's own."""
        return self.lineage[0].name

    @property
    def max_rank(self) -> int | None:
        """The highest rank that a tensor may have."""
        return min((each.max_rank for each in self.lineage if each.max_rank), default=None)

    def opset_for(self, graph: Graph) -> int | None:
        """The opset that the target needs, if the graph has another."""
        if graph.opset is None:
            return None
        chosen = (each.choose_opset(graph) for each in self.lineage if each.choose_opset)
        wanted = next((opset for opset in chosen if opset is not None), graph.opset)
        wanted = min([wanted, *(each.opset for each in self.lineage if each.opset)])
        return None if wanted == graph.opset else wanted

    def objections(self, node: Node) -> Iterator[Objection]:
        """All that it has against a node, and against the nodes of a function that it calls."""
        if node in self.obstacles:
            yield Objection(self.obstacles[node])
        if not legality.is_in_file(node):
            return
        name = legality.name_of(node)
        yield from map(Objection, self._lacking(name))
        judges = self._judges_of(name)
        for each in judges:
            for limit in each.limits:
                yield from _asked(each, limit, node)
        # A backend that lists an operator has a kernel for it, and does not look into its function.
        has_kernel = any(name.is_among([*(each.operators or ()), *each.custom_operators]) for each in judges)
        for inner in () if has_kernel else legality.called_by(node):
            yield from self.objections(inner)
        yield from map(Objection, self.unfit_tensors(node))

    def refusals(self, node: Node) -> list[Objection]:
        """The objections that are more than advice."""
        if not self.is_strict:
            return []
        return [each for each in self.objections(node) if each.kind != "advice"]

    def refusals_within(self, nodes: Collection[Node]) -> list[Objection]:
        """Those of some nodes, and of their subgraphs."""
        inner = (each for node in nodes for graph in node.subgraphs for each in graph.get_all_nodes())
        return [refusal for node in (*nodes, *inner) for refusal in self.refusals(node)]

    def unfit_tensors(self, node: Node) -> Iterator[str]:
        """What it has against the dtypes and the ranks of a node's operands and results."""
        for dtype in legality.chosen_dtypes(node):
            if dtype in self.without:
                yield f"--without {dtype} leaves no such tensor"
            yield from (f"{each.name} has no {dtype}" for each in self.lineage if dtype in each.without)
        if (highest := self.max_rank) is not None and node.is_operator:
            ranks = legality.ranks_of(node)
            if rank := max((each for each in ranks if each is not None and each > highest), default=None):
                yield f"it has rank {rank}, and {self.name} takes at most {highest}"
            elif None in ranks:
                yield f"its rank is not known, and {self.name} takes at most {highest}"

    def lacks(self, type: str) -> bool:
        """Whether it has no standard operator of this type."""
        return any(self._lacking(legality.OperatorName("", type, is_standard=True)))

    def _judges_of(self, name: legality.OperatorName) -> Sequence[Target]:
        """The bases of a target have no say on its custom operators."""
        for index, each in enumerate(self.lineage):
            if name.is_among(each.custom_operators):
                return self.lineage[: index + 1]
        return self.lineage

    def _lacking(self, name: legality.OperatorName) -> Iterator[str]:
        if (word := name.excluded_by(self.without)) is not None:
            yield f"--without {word} leaves no {name}"
        for each in self._judges_of(name):
            is_unlisted = each.operators is not None and not name.is_among([*each.operators, *each.custom_operators])
            if is_unlisted or name.excluded_by(each.without) is not None:
                yield f"{each.name} has no {name}"


def _asked(target: Target, limit: Limit, node: Node) -> list[Objection]:
    subject = f"target {target.name!r}: its limit {getattr(limit, '__name__', limit)!r}"
    try:
        found = limit(node)
    except Exception as error:
        raise PluginError(f"{subject} failed at {node.label}: {type(error).__name__}: {error}") from error
    listed = [each for each in (found if isinstance(found, list) else [found]) if each]
    if not all(isinstance(each, Objection | str) for each in listed):
        raise PluginError(f"{subject} returns a reason or None, not {found!r:.60}")
    return [Objection(each) if isinstance(each, str) else each for each in listed]

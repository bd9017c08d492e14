"""Finds misspelled operators. `--without erf` would otherwise rule out nothing, and succeed."""

from __future__ import annotations

import warnings

from gerewrite.errors import GerewriteWarning, UsageError, suggest
from gerewrite.ir.graph import Graph
from gerewrite.ops.declaration import NATIVES
from gerewrite.rewrite.legality import DEFAULT_DOMAIN
from gerewrite.rewrite.target import ChosenTarget

# A name that is this near to a known one is taken for a slip. Others may be operators of which nothing is known here.
_NEAR = 0.8


def check_names(target: ChosenTarget, graph: Graph) -> None:
    """Raise `UsageError` for a slip in what is ruled out, and warn of other names that are not known."""
    lists = [("--without", target.without), *((f"target {each.name!r}", each.without) for each in target.lineage)]
    named = [(where, word) for where, words in lists for word in words]
    if not named and not target.approximate:
        return
    known = _known_names(graph)
    for where, word in named:
        _check_name(where, word, known)
    inexact = [each.name for each in (*target.own_rules, *target.general_rules) if each.preserves != "values"]
    for word in target.approximate:
        _check_name("--approximate", word, known.union(inexact))


def _check_name(where: str, word: str, known: set[str]) -> None:
    if word in known:
        return
    # Whoever names an operator with a domain that is not known here is taken to mean it.
    domain, is_qualified, type = word.rpartition("::")
    if is_qualified and domain and domain != DEFAULT_DOMAIN:
        return
    if hint := suggest(word, known, _NEAR) or suggest(type, known, _NEAR):
        raise UsageError(f"{where}: {word!r} is no operator, domain or dtype{hint}")
    warnings.warn(f"{where}: {word!r} is no operator, domain or dtype of this model", GerewriteWarning, 3)


def _known_names(graph: Graph) -> set[str]:
    from gerewrite.dialects.onnx import contrib_types, schemas  # noqa: F401 (it declares onnxruntime's operators)
    from gerewrite.dialects.onnx.ascend_opsets import OPSETS
    from gerewrite.dialects.onnx.tensors import DTYPES

    operators = {(node.domain, node.type) for node in graph.get_all_nodes()}
    operators.update(NATIVES, OPSETS)
    operators.update((each, type) for each in schemas.STANDARD_DOMAINS for type in schemas.first_opsets(each))
    if graph.dialect == "ge":
        from gerewrite.dialects.ge.prototypes.catalog import PROTOTYPES

        operators.update(("", type) for type in PROTOTYPES)
    names = {dtype.name for dtype in DTYPES.values()}
    for domain, type in operators:
        names |= {type, domain or DEFAULT_DOMAIN, *(f"{domain or DEFAULT_DOMAIN}{mark}{type}" for mark in (".", "::"))}
    return names

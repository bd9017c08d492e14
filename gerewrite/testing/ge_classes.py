"""The graphs that `check_pass` tries on a pass that is written against GE's API."""

from __future__ import annotations

from collections.abc import Sequence

from gerewrite.compat.adapters import GeRule
from gerewrite.compat.matcher import Matcher
from gerewrite.dialects.ge.prototypes.catalog import PROTOTYPES, prototype_of
from gerewrite.ir.internals import attrs_of, inputs_of
from gerewrite.ir.operator import Operator
from gerewrite.ir.value import Value
from gerewrite.rewrite.passes import Pass
from gerewrite.rewrite.terms import Apply, Capture, Literal, Term
from gerewrite.testing import generators
from gerewrite.testing.generators import Generator

_GE = ("ge",)


def generators_for_class(item: Pass, ops: Sequence[Operator], words: set[str]) -> list[Generator]:
    """One for each pattern; or without those, one for the operators that the class names among its `words`."""
    search = item.search(explaining=False) if isinstance(item, GeRule) else None
    found = [generators.from_pattern(_terms(matcher), _GE, None) for matcher in (search.matchers if search else ())]
    types = getattr(item.function, "op_types", None) or sorted(words & PROTOTYPES.keys())
    general = generators.from_operators(ops or [Operator(type, "ge") for type in types], _GE, None)
    return [*found, general] if ops or not found else found


def _terms(matcher: Matcher) -> list[Term]:
    """The pattern as one of ours. What GE's matcher does not compare is left open, to be varied."""
    terms: dict[Value | None, Term | None] = {None: None}
    for node in matcher.pattern.graph.topological_order():
        term: Term
        if node.is_input:
            term = Capture(node.name)
        elif node.is_const:
            array = node.outputs[0].const
            term = (
                Literal(array) if matcher.options.const_values else Apply(Operator("Const", "ge"), [], {}, None, None)
            )
        else:
            prototype, stored = prototype_of(node), attrs_of(node)
            fixed = prototype.kinds if prototype and matcher.options.attributes else ()
            attrs: dict[str, Term] = {key: Literal(stored[key]) for key in fixed if key in stored}
            rest = None if matcher.options.attributes else Capture("attrs")
            term = Apply(Operator(node.type, "ge"), [terms[value] for value in inputs_of(node)], attrs, rest, None)
        terms.update(
            {value: term[value.index] if value.index and isinstance(term, Apply) else term for value in node.outputs}
        )
    return [root for value in matcher.outputs if (root := terms[value]) is not None]

"""Einsum: sums of products, in Einstein's notation."""

from __future__ import annotations

import re
from collections import Counter

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Shape
from gerewrite.ir.traits import Trait
from gerewrite.ops.algebra import broadcast, common_dtype
from gerewrite.ops.declaration import declare
from gerewrite.ops.portable import Mismatch
from gerewrite.ops.sites import OperandSource, Type, Unbuildable

_TERM = re.compile(r"[a-zA-Z]*\.?[a-zA-Z]*")
_EQUATIONS = {1: ("ij->ji", "ij->i"), 2: ("ij,jk->ik", "bij,bkj->bik", "i,j->ij"), 3: ("ij,jk,kl->il",)}


def _operands(site: OperandSource, want: Type) -> None:
    ports = [port for port in site.ports if site.has(port)]
    equation = site.attr("equation", _EQUATIONS.get(len(ports), ("",)), "")
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    if len(terms) != len(ports) or not all(map(str.isalpha, terms)):
        raise Unbuildable
    sizes = {label: site.dim(label, least=1) for label in dict.fromkeys("".join(terms))}
    for port, term in zip(ports, terms, strict=True):
        site.operand(port, want.dtype, [sizes[label] for label in term])


@declare("Einsum", Trait.MIXES, operands=_operands)
def _einsum(*xs: Facts, equation: str) -> Facts:
    return Facts(common_dtype(*xs), _shape(equation, xs))


def _shape(equation: str, operands: tuple[Facts, ...]) -> Shape | None:
    """The dims of one label broadcast. An ellipsis is treated as a label that stands for several axes."""
    left, arrow, result = str(equation).replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    if len(terms) != len(operands) or not all(map(_TERM.fullmatch, (*terms, result))):
        return None
    spans: dict[str, list[Shape]] = {".": [()]}
    for term, facts in zip(terms, operands, strict=True):
        if facts.shape is None:
            return None
        extra, position = len(facts.shape) - len(term.replace(".", "")), 0
        if extra < 0 or (extra and "." not in term):
            raise Mismatch(f"the term {term.replace('.', '...')!r} does not fit rank {len(facts.shape)}")
        for label in term:
            width = extra if label == "." else 1
            spans.setdefault(label, []).append(facts.shape[position : position + width])
            position += width
    if not arrow:
        counts = Counter(left.replace(",", "").replace(".", ""))
        result = "." + "".join(sorted(label for label, count in counts.items() if count == 1))
    if not set(result) <= spans.keys():
        return None
    return tuple(dim for label in result for dim in broadcast(spans[label]) or ())

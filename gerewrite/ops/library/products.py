"""Matrix products, and Einsum: sums of products in Einstein's notation."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Shape, format_shape
from gerewrite.ir.traits import Trait
from gerewrite.ops import costs
from gerewrite.ops.algebra import agree, broadcast, common_dtype, require_fits, unknown_shape
from gerewrite.ops.declaration import declare
from gerewrite.ops.portable import Mismatch
from gerewrite.ops.sites import OperandSource, Type, Unbuildable

_TERM = re.compile(r"[a-zA-Z]*\.?[a-zA-Z]*")
_EQUATIONS = {1: ("ij->ji", "ij->i"), 2: ("ij,jk->ik", "bij,bkj->bik", "i,j->ij"), 3: ("ij,jk,kl->il",)}


def grow_factors(
    site: OperandSource, want: Type, swaps: Sequence[bool], other_ranks: Mapping[int, float] | None = None
) -> Type:
    """Grow the two factors of a product, each stored transposed if `swaps` says so. Returns its matrix's type.

    They are matrices, or with these weights of `other_ranks`.
    """
    ranks = [site.weighted(f"rank{port}", {2: 8 + 6 * port, **other_ranks}) if other_ranks else 2 for port in (0, 1)]
    full = site.with_rank(want.shape, 4)
    dtype, batch, inner = want.dtype, full[:-2], site.dim("inner")
    # The rows of the first factor, and the columns of the second.
    outer = list(full[-2:])
    for port in site.rigid_first([0, 1]):
        order = -1 if swaps[port] else 1
        matrix: Shape = (outer[0], inner) if port == 0 else (inner, outer[1])
        asked = (*batch[len(batch) - ranks[port] + 2 :], *matrix[::order]) if ranks[port] > 1 else (inner,)
        dtype, shape = site.operand(port, dtype, asked)
        if not shape:
            raise Unbuildable
        # The other factor is fitted to what this one really is. A vector's one dim serves for both.
        matrix = shape[-2:][::order] if len(shape) > 1 else shape * 2
        inner, outer[port] = matrix[1 - port], matrix[port]
        batch = (*batch, *shape[:-2])[-2:]
    return Type(dtype, tuple(outer))


def grow_addend(site: OperandSource, result: Type) -> None:
    """Grow what is added to a product: one number for each column, or anything else that broadcasts to it."""
    shape = result.shape[1:]
    if site.has(2) and site.maybe("c", 0.4):
        shape = site.broadcastable("c", result.shape, may_widen=False)
    site.operand(2, result.dtype, shape)


def _matmul_operands(site: OperandSource, want: Type) -> None:
    grow_factors(site, want, (False, False), {3: 4, 1: 1, 4: 1})


@declare("MatMul", Trait.MIXES | Trait.ROUNDS_ALIKE, operands=_matmul_operands, macs=costs.matmul)
def _matmul(x: Facts, y: Facts) -> Facts:
    dtype, a, b = common_dtype(x, y), x.shape, y.shape
    if a is None or b is None:
        return Facts(dtype)
    if not a or not b:
        raise Mismatch("an operand is a scalar")
    agree(a[-1], b[-2:][0], "the inner dims")
    batch = broadcast([a[:-2], b[:-2]]) or ()
    return Facts(dtype, (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ())))


def _gemm_operands(site: OperandSource, want: Type) -> None:
    swaps = [bool(site.attr(flag, (0, 1))) for flag in ("transA", "transB")]
    grow_addend(site, grow_factors(site, want, swaps))


@declare("Gemm", Trait.MIXES, operands=_gemm_operands, bias_port=2, macs=costs.gemm)
def _gemm(
    a: Facts,
    b: Facts,
    c: Facts | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Facts:
    left, right = (unknown_shape(2) or () if facts.shape is None else facts.shape for facts in (a, b))
    if len(left) != 2 or len(right) != 2:
        raise Mismatch(f"operands {format_shape(a.shape)} and {format_shape(b.shape)} are not both matrices")
    rows, inner = reversed(left) if transA else left
    other, columns = reversed(right) if transB else right
    agree(inner, other, "the inner dims")
    require_fits(c and c.shape, (rows, columns), "the bias")
    return Facts(common_dtype(a, b, c), (rows, columns))


def _linear_operands(site: OperandSource, want: Type) -> None:
    grow_addend(site, grow_factors(site, want, (False, False)))


@declare("Linear", Trait.MIXES, in_onnx=False, operands=_linear_operands, bias_port=2, macs=costs.gemm)
def _linear(x: Facts, w: Facts, b: Facts) -> Facts:
    return _gemm(x, w, b)


@declare(
    "Det", operands=lambda site, want: site.operand(0, want.dtype, (*want.shape[:2], 2, 2)), macs=costs.by_algorithm
)
def _det(x: Facts) -> Facts:
    if x.shape is not None and len(x.shape) < 2:
        raise Mismatch(f"{format_shape(x.shape)} holds no matrix")
    return Facts(x.dtype, x.shape and x.shape[:-2])


def _einsum_operands(site: OperandSource, want: Type) -> None:
    ports = [port for port in site.ports if site.has(port)]
    equation = site.attr("equation", _EQUATIONS.get(len(ports), ("",)), "")
    terms = equation.replace(" ", "").partition("->")[0].split(",")
    if len(terms) != len(ports) or not all(map(str.isalpha, terms)):
        raise Unbuildable
    sizes = {label: site.dim(label, least=1) for label in dict.fromkeys("".join(terms))}
    for port, term in zip(ports, terms, strict=True):
        site.operand(port, want.dtype, [sizes[label] for label in term])


def _einsum_macs(call: costs.SizedCall) -> int:
    """The operands are multiplied from left to right, and a label is summed as soon as no later term has it."""
    left, arrow, result = str(call.attrs["equation"]).replace(" ", "").replace("...", ".").partition("->")
    terms = left.split(",")
    operands = tuple(Facts(None, call.input(port)) for port in range(len(terms)))
    if not arrow:
        result = "." + "".join(label for label in left if left.count(label) == 1)
    total = 0
    labels = set(terms[0])
    for position in range(1, len(terms)):
        labels |= set(terms[position])
        every_term = _einsum_shape(f"{left}->{''.join(labels)}", operands)
        total += math.prod(call._replace(outputs=[every_term]).output())
        labels &= set(result).union(*terms[position + 1 :])
    return total


@declare("Einsum", Trait.MIXES, operands=_einsum_operands, macs=_einsum_macs)
def _einsum(*xs: Facts, equation: str) -> Facts:
    return Facts(common_dtype(*xs), _einsum_shape(equation, xs))


def _einsum_shape(equation: str, operands: tuple[Facts, ...]) -> Shape | None:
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

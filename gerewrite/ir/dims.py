"""Dims: an `int`, or a `Symbol` that stands for a size known only at run time."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, NoReturn, TypeAlias

from gerewrite.errors import ArgumentError, SymbolicDimError, printable
from gerewrite.ir import dim_syntax

_Terms: TypeAlias = "dict[tuple[Symbol, ...], int]"

_serial = itertools.count()
_ANONYMOUS = re.compile(r"\?\d+")
# Exporters write these for "any size"; two dims that share one need not be equal.
_NOT_A_NAME = re.compile(
    r"[\W\d_]*|.*\?.*|[\W_]*(any|dyn|dynamic([ _-]?(ax[ei]s|dim|dimension|shape|size))?|n/a|nan|none|null|undefined"
    r"|unk|unknown([ _-]?(dim|size))?|unspecified|variable)[\W_]*",
    re.IGNORECASE | re.DOTALL,
)
# `seq-len` is a name, where `seq - len` and `seq-1` are differences.
_HYPHENATED = re.compile(r"[^\W\d]\w*(-[^\W\d]\w*)+")
# Longer polynomials become unknown dims, which bounds the cost of a deep shape computation.
_MAX_TEXT = 400
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": operator.floordiv,
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
    "nonzero": lambda a, b: a or b,
}
# The limits that inference takes for granted: on one size, and on the elements of one tensor.
MAX_SIZE = 2**31 - 1
MAX_ELEMENTS = 2**48


class Bounds(NamedTuple):
    """The least and the most that a dim can be."""

    least: int
    most: int


ANY_SIZE = Bounds(0, MAX_SIZE)


class Symbol(str):
    """A named size such as `batch`, an expression over such sizes, or an unknown one.

    It compares as its text, which is canonical, so `==` holds only for sizes that are provably
    equal. `+`, `-`, `*` and `//` give dims, and `Symbol("past + seq")` is that sum. An ordering raises
    `SymbolicDimError`.
    """

    _terms: _Terms | None = None
    _call: tuple[str, Dim, Dim] | None = None

    # Of a plain symbol, what is known or assumed of it. Of an expression, a cache.
    _bounds: Bounds | None = None
    # Further assumptions that involve a plain symbol: expressions that are never negative.
    _conditions: tuple[Symbol, ...] = ()
    # Of an expression, a cache.
    _atoms: tuple[Symbol, ...] | None = None

    def __new__(cls, text: object = "") -> Symbol:
        dim = _read(str(text))
        return dim if isinstance(dim, Symbol) else atom(str(text))

    @property
    def is_positive(self) -> bool:
        """Whether it is certainly at least 1. A size may be 0, unless `assume=` or the model itself rules that out."""
        return lower_bound(self) >= 1

    @property
    def is_plain(self) -> bool:
        """Whether it is one size, and not an expression."""
        return self._terms is None and self._call is None

    @property
    def is_unknown(self) -> bool:
        """Whether it involves a size that has no name."""
        return "?" in self

    def atoms(self) -> set[Symbol]:
        """The plain symbols that this one is computed from."""
        if self.is_plain:
            return {self}
        if self._atoms is None:
            parts = itertools.chain.from_iterable(terms_of(self)) if self._call is None else self._call[1:]
            self._atoms = tuple({atom for part in parts if isinstance(part, Symbol) for atom in part.atoms()})
        return set(self._atoms)

    def __add__(self, other: Dim) -> Dim:  # type: ignore[override]
        return self._plus(other, 1) if _is_dim(other) else NotImplemented

    def _plus(self, other: Dim, sign: int) -> Dim:
        return self if type(other) is int and other == 0 else _from_terms(_terms_of_sum(self, other, sign))

    def __mul__(self, other: Dim) -> Dim:  # type: ignore[override]
        if not _is_dim(other):
            self._refuse(other)
        if type(other) is int and other == 1:
            return self
        terms: _Terms = {}
        for (left, a), (right, b) in itertools.product(terms_of(self).items(), terms_of(other).items()):
            factors = tuple(sorted(left + right, key=str))
            terms[factors] = terms.get(factors, 0) + a * b
        return _from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__  # type: ignore[assignment]

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self._plus(other, -1) if _is_dim(other) else NotImplemented

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:  # type: ignore[override]
        return self - floor_divide(self, other) * other

    def _refuse(self, other: object = None) -> NoReturn:
        raise SymbolicDimError(f"dim {format_dim(self)} is not a fixed number")

    __lt__ = __le__ = __gt__ = __ge__ = __truediv__ = __rtruediv__ = __pow__ = _refuse
    __int__ = __float__ = _refuse


Dim: TypeAlias = int | Symbol
Shape: TypeAlias = tuple[Dim, ...]


def _is_dim(thing: object) -> bool:
    return isinstance(thing, Symbol) or hasattr(thing, "__index__")


def atom(name: str, bounds: Bounds | None = None, conditions: Iterable[Symbol] = ()) -> Symbol:
    """The plain symbol of that name, whatever characters it has."""
    symbol = str.__new__(Symbol, name)
    if bounds is not None:
        symbol._bounds = bounds
        symbol._conditions = tuple(conditions)
    return symbol


def conditions_on(symbol: Symbol) -> tuple[Symbol, ...]:
    """The expressions in a plain symbol that are assumed never to be negative."""
    return symbol._conditions


def conditions_among(sizes: Collection[Symbol]) -> list[Symbol]:
    """Those conditions on some plain symbols that have no other sizes. A batch may have some for each layer."""
    has_all = set(sizes).issuperset
    return [each for size in sizes for each in size._conditions if has_all(each._atoms or each.atoms())]


def unknown_dim() -> Symbol:
    """A dim that equals only itself."""
    # With a fixed width, the order and the length of names do not depend on how many the process has made before.
    return atom(f"?{next(_serial):09}")


def _read(text: str) -> Dim:
    """A name, or the arithmetic that the text describes."""
    is_name = text.isidentifier() or _HYPHENATED.fullmatch(text) or len(text) > _MAX_TEXT
    try:
        return atom(text) if is_name else dim_syntax.compute(dim_syntax.parse(text), atom, SYMBOLIC_FUNCTIONS)
    except dim_syntax.NotArithmeticError:
        return atom(text)


def _named(text: str) -> Dim:
    """The dim that a file means by a text. A number in a text is no promise, since runtimes do not enforce it."""
    dim = None if _NOT_A_NAME.fullmatch(text) else _read(text)
    if not isinstance(dim, Symbol) or any(_NOT_A_NAME.fullmatch(each) for each in dim.atoms()):
        return unknown_dim()
    return dim


def is_unknown(dim: Dim | None) -> bool:
    """Whether `dim` is missing or involves a size that has no name."""
    return dim is None or (isinstance(dim, Symbol) and dim.is_unknown)


def as_dim(dim: Any) -> Dim:
    """Take a number, a name, or None or a negative number for an unknown size."""
    if isinstance(dim, Symbol):
        return dim
    if isinstance(dim, str):
        return _named(dim)
    if dim is None:
        return unknown_dim()
    try:
        size = operator.index(dim)
    except TypeError:
        raise ArgumentError(f"a dim is an int, a name or None, not {dim!r}") from None
    if size >= 2**63:
        raise ArgumentError(f"dim {size} does not fit in 64 bits")
    return size if size >= 0 else unknown_dim()


def as_shape(dims: Iterable[Any] | None) -> Shape | None:
    """Take a sequence of dims, or None for an unknown rank."""
    if dims is None:
        return None
    if type(dims) is not tuple and (isinstance(dims, str) or not isinstance(dims, Iterable)):
        raise ArgumentError(f"a shape is a sequence of dims, not {dims!r}")
    return tuple(map(as_dim, dims))


def parse_shape(text: str) -> Shape:
    """Read `N,128`."""
    words = [word.strip() for word in text.split(",")] if text.strip() else []
    if bad := [word for word in words if not re.fullmatch(r"-1|\d+|\?|[^\W\d][\w.]*", word)]:
        raise ArgumentError(f"{bad[0]!r} in shape {text!r} is not a size, a name or ?")
    return tuple(as_dim(int(word) if word.isdecimal() else word) for word in words)


def format_dim(dim: Dim | None) -> str:
    """Write a dim, with `?` for each unknown."""
    return "?" if dim is None else printable(_ANONYMOUS.sub("?", str(dim)))


def format_shape(shape: Iterable[Dim | None] | None) -> str:
    """Write `[N,128]`, or `[...]` for an unknown rank."""
    return "[...]" if shape is None else f"[{','.join(map(format_dim, shape))}]"


def product(dims: Iterable[Dim]) -> Dim:
    """The number of elements of a shape."""
    return math.prod(dims)


def as_polynomial(symbol: Symbol) -> Mapping[tuple[Symbol, ...], int] | None:
    """If it is a polynomial, the coefficient of each product."""
    return symbol._terms


def as_call(symbol: Symbol) -> tuple[str, Dim, Dim] | None:
    """If it is a function of other dims, the function's name and its operands."""
    return symbol._call


def terms_of(dim: Dim) -> _Terms:
    """`dim` as a polynomial: factors, and the integer that scales them."""
    if not isinstance(dim, Symbol):
        return {(): operator.index(dim)}
    return dim._terms or {(dim,): 1}


def _terms_of_sum(left: Dim, right: Dim, sign: int) -> _Terms:
    terms = dict(terms_of(left))
    for factors, scale in terms_of(right).items():
        terms[factors] = terms.get(factors, 0) + sign * scale
    return terms


def least_difference(left: Symbol, right: Dim) -> int:
    """The `lower_bound` of `left - right`. Writing that expression down would take most of the time."""
    return _polynomial_bounds(_terms_of_sum(left, right, -1)).least


def lower_bound(dim: Dim) -> int:
    """A number that `dim` is never below."""
    return bounds_of(dim).least if isinstance(dim, Symbol) else dim


def bounds_of(dim: Dim) -> Bounds:
    """Numbers between which `dim` always lies, by interval arithmetic."""
    if not isinstance(dim, Symbol):
        return Bounds(dim, dim)
    if dim._bounds is None:
        if dim._call is not None:
            function, left, right = dim._call
            dim._bounds = _call_bounds(function, bounds_of(left), bounds_of(right))
        elif dim._terms is not None:
            dim._bounds = _polynomial_bounds(dim._terms)
        else:
            return ANY_SIZE
    return dim._bounds


def fits(dim: Dim, limits: Bounds) -> bool:
    """Whether an integer type with these limits holds `dim`, so that computing it does not wrap round.

    Only for this is a product of sizes taken to count the elements of some tensor, if it has no size more than twice.
    That is no bound on the product: `bounds_of` knows none.
    """
    if not isinstance(dim, Symbol):
        return limits.least <= dim <= limits.most
    estimates = (estimate(dim) for estimate in (bounds_of, _bounds_as_elements))
    return any(limits.least <= least and most <= limits.most for least, most in estimates)


def _bounds_as_elements(dim: Dim) -> Bounds:
    if not isinstance(dim, Symbol) or dim.is_plain:
        return bounds_of(dim)
    if dim._call is not None:
        function, left, right = dim._call
        return _call_bounds(function, _bounds_as_elements(left), _bounds_as_elements(right))
    terms = []
    for factors, scale in terms_of(dim).items():
        each = [_bounds_as_elements(factor) for factor in factors]
        least, most = _product_bounds(each)
        if all(factors.count(factor) <= 2 for factor in factors):
            limit = max([MAX_ELEMENTS, *(abs(end) for bounds in each for end in bounds)])
            least, most = max(least, -limit), min(most, limit)
        terms.append((Bounds(least, most), scale))
    return _sum_bounds(terms)


def _polynomial_bounds(terms: _Terms) -> Bounds:
    return _sum_bounds([(_product_bounds(map(bounds_of, factors)), scale) for factors, scale in terms.items()])


def _product_bounds(factors: Iterable[Bounds]) -> tuple[int, int]:
    least = most = 1
    for low, high in factors:
        corners = least * low, least * high, most * low, most * high
        least, most = min(corners), max(corners)
    return least, most


def _sum_bounds(terms: Iterable[tuple[tuple[int, int], int]]) -> Bounds:
    """Of some numbers, each with its coefficient."""
    least = most = 0
    for (low, high), scale in terms:
        least += scale * (low if scale > 0 else high)
        most += scale * (high if scale > 0 else low)
    return Bounds(least, most)


def _call_bounds(function: str, a: Bounds, b: Bounds) -> Bounds:
    if function == "floordiv":
        if b.least < 0:
            reach = max(map(abs, a))
            return Bounds(-reach, reach)
        # A model that runs does not divide by 0.
        corners = [dividend // max(divisor, 1) for dividend in a for divisor in b]
        return Bounds(min(corners), max(corners))
    if function == "min":
        return Bounds(min(a.least, b.least), min(a.most, b.most))
    if function == "max":
        return Bounds(max(a.least, b.least), max(a.most, b.most))
    # The other two choose one of two sizes, and a size is not negative.
    least = min(a.least, b.least) if function == "broadcast" else min(max(a.least, 1), b.least)
    return Bounds(max(least, 0), max(a.most, b.most))


def floor_divide(dim: Dim, divisor: Dim) -> Dim:
    """Divide, cancelling what can be cancelled."""
    if not isinstance(dim, Symbol) and not isinstance(divisor, Symbol):
        return dim // divisor
    if dim == divisor:
        return 1
    quotient = _cancelled(terms_of(dim), terms_of(divisor))
    if quotient is not None:
        return _from_terms(quotient)
    merged = _merged_divisions(dim, divisor)
    return opaque("floordiv", dim, divisor) if merged is None else merged


def _merged_divisions(dim: Dim, divisor: Dim) -> Dim | None:
    """(a // b + c) // d as one division, so that a stack of strided windows gives the size that an exporter states."""
    offset = terms_of(dim).get((), 0)
    inner = dim - offset
    if not isinstance(divisor, int) or not isinstance(inner, Symbol) or inner._call is None:
        return None
    function, dividend, first = inner._call
    if function != "floordiv" or not isinstance(first, int) or min(first, divisor) < 1:
        return None
    dividend += offset * first
    whole = terms_of(dividend).get((), 0) // (first * divisor)
    return floor_divide(dividend - whole * first * divisor, first * divisor) + whole


def _cancelled(dividend: _Terms, divisor: _Terms) -> _Terms | None:
    """The floor of the quotient, if the divisor is one product that divides each term."""
    if len(divisor) != 1:
        return None
    ((factors, scale),) = divisor.items()
    quotient: _Terms = {}
    for own, own_scale in dividend.items():
        # A number need not divide the constant term: (4*n + 3) // 2 is 2*n + 1.
        is_number_by_number = not own and not factors
        if own_scale % scale and not is_number_by_number:
            return None
        rest = list(own)
        for factor in factors:
            if factor not in rest:
                return None
            rest.remove(factor)
        quotient[tuple(rest)] = own_scale // scale
    return quotient


def opaque(function: str, left: Dim, right: Dim) -> Symbol:
    """One of `_FUNCTIONS` of two dims, as a symbol that equals the same call only."""
    symbol = atom(f"{function}({_operand(left)},{_operand(right)})")
    symbol._call = (function, left, right)
    return _shortened(symbol)


def apply_function(function: str, left: Dim, right: Dim) -> Dim:
    """One of `_FUNCTIONS` of two dims, worked out if both are numbers."""
    if function == "floordiv":
        return floor_divide(left, right)
    if isinstance(left, Symbol) or isinstance(right, Symbol):
        return opaque(function, left, right)
    return _FUNCTIONS[function](left, right)


SYMBOLIC_FUNCTIONS = {name: functools.partial(apply_function, name) for name in _FUNCTIONS}


def replace_atoms(dim: Dim, replacements: Mapping[Symbol, Dim]) -> Dim:
    """`dim`, with other dims in the place of some of its plain symbols."""
    if not isinstance(dim, Symbol):
        return dim
    if dim._call is not None:
        function, left, right = dim._call
        return apply_function(function, replace_atoms(left, replacements), replace_atoms(right, replacements))
    if dim._terms is None:
        return replacements.get(dim, dim)
    total: Dim = 0
    for factors, scale in dim._terms.items():
        total = total + product(replace_atoms(factor, replacements) for factor in factors) * scale
    return total


def substitute(dim: Dim, sizes: Mapping[Symbol, int]) -> int:
    """Compute `dim` from the sizes of its atoms."""
    if not isinstance(dim, Symbol):
        return dim
    if dim._call is not None:
        function, left, right = dim._call
        return _FUNCTIONS[function](substitute(left, sizes), substitute(right, sizes))
    if dim._terms is None:
        return sizes[dim]
    total = 0
    for factors, term in dim._terms.items():
        for factor in factors:
            term *= substitute(factor, sizes)
        total += term
    return total


def _from_terms(terms: _Terms) -> Dim:
    terms = {factors: scale for factors, scale in terms.items() if scale}
    has_symbols = any(factors for factors in terms)
    if not has_symbols:
        return terms.get((), 0)
    if len(terms) == 1:
        ((factors, scale),) = terms.items()
        if scale == 1 and len(factors) == 1:
            return factors[0]
    # The order makes the text canonical: products by their factors' names, and the constant last.
    ordered = sorted(terms, key=lambda factors: (not factors, list(map(str, factors))))
    words = [_term_text(factors, terms[factors]) for factors in ordered]
    symbol = atom(words[0] + "".join(word if word.startswith("-") else f"+{word}" for word in words[1:]))
    symbol._terms = terms
    return _shortened(symbol)


def _term_text(factors: tuple[Symbol, ...], scale: int) -> str:
    parts = [_operand(factor) for factor in factors]
    if scale != 1 or not parts:
        parts.insert(0, str(scale))
    return "*".join(parts)


def _operand(dim: Dim) -> str:
    """A dim's text within an expression. An odd name is quoted, or two expressions could come to have one text."""
    is_odd = (
        isinstance(dim, Symbol)
        and dim.is_plain
        and not (dim_syntax.PLAIN_NAME.fullmatch(dim) or _ANONYMOUS.fullmatch(dim))
    )
    return repr(str(dim)) if is_odd else str(dim)


def _shortened(expression: Symbol) -> Symbol:
    """An expression that is too long becomes an unknown dim. It keeps its bounds, since it may be negative."""
    if len(expression) <= _MAX_TEXT:
        return expression
    return atom(unknown_dim(), bounds_of(expression))

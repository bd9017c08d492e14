"""Dims: an `int`, or a `Symbol` that stands for a size known only at run time."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, SupportsIndex, TypeAlias

from gerewrite.errors import ArgumentError, SymbolicDimError

_Terms: TypeAlias = "dict[tuple[Symbol, ...], int]"

_serial = itertools.count()
_ANONYMOUS = re.compile(r"\?\d+")
# Exporters write these for "any size"; two dims that share one need not be equal.
_NOT_NAMES = frozenset({"", "?", "*", "-1", "None"})
# Longer polynomials become unknown dims, which bounds the cost of a deep shape computation.
_MAX_TEXT = 400
_FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "floordiv": operator.floordiv,
    "min": min,
    "max": max,
    "broadcast": lambda a, b: b if a == 1 else a,
}


class Symbol(str):
    """A named size such as `batch`, an expression over such sizes, or an unknown one.

    It compares as its text, which is canonical, so `==` holds only for sizes that are provably
    equal. `+`, `-`, `*` and `//` give dims. An ordering raises `SymbolicDimError`.
    """

    _terms: _Terms | None = None
    _call: tuple[str, Dim, Dim] | None = None

    # Set on a name that a file gives to an inner size, such as that of a NonZero.
    _may_be_zero = False

    @property
    def is_positive(self) -> bool:
        """Whether it is certainly at least 1, given that the sizes which the model's inputs name are."""
        return lower_bound(self) >= 1

    @property
    def is_unknown(self) -> bool:
        """Whether it involves a size that has no name."""
        return "?" in self

    def atoms(self) -> set[Symbol]:
        """The plain symbols that this one is computed from."""
        if self._terms is not None:
            parts: Iterable[Dim] = itertools.chain.from_iterable(self._terms)
        elif self._call is not None:
            parts = self._call[1:]
        else:
            return {self}
        return {atom for part in parts if isinstance(part, Symbol) for atom in part.atoms()}

    def __add__(self, other: Dim) -> Dim:  # type: ignore[override]
        if not isinstance(other, Symbol | SupportsIndex):
            return NotImplemented
        terms = dict(terms_of(self))
        for factors, scale in terms_of(other).items():
            terms[factors] = terms.get(factors, 0) + scale
        return _from_terms(terms)

    def __mul__(self, other: Dim) -> Dim:  # type: ignore[override]
        if not isinstance(other, Symbol | SupportsIndex):
            self._refuse(other)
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
        return self + other * -1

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


def unknown_dim() -> Symbol:
    """A dim that equals only itself."""
    return Symbol(f"?{next(_serial)}")


def is_unknown(dim: Dim | None) -> bool:
    """Whether `dim` is missing or involves a size that has no name."""
    return dim is None or (isinstance(dim, Symbol) and dim.is_unknown)


def as_dim(dim: Any) -> Dim:
    """Take a number, a name, or None or a negative number for an unknown size."""
    if isinstance(dim, Symbol):
        return dim
    if isinstance(dim, str):
        return unknown_dim() if dim in _NOT_NAMES else Symbol(dim)
    if dim is None:
        return unknown_dim()
    if not isinstance(dim, SupportsIndex):
        raise ArgumentError(f"a dim is an int, a name or None, not {dim!r}")
    size = operator.index(dim)
    if size >= 2**63:
        raise ArgumentError(f"dim {size} does not fit in 64 bits")
    return size if size >= 0 else unknown_dim()


def as_shape(dims: Iterable[Any] | None) -> Shape | None:
    """Take a sequence of dims, or None for an unknown rank."""
    if dims is None:
        return None
    if isinstance(dims, str) or not isinstance(dims, Iterable):
        raise ArgumentError(f"a shape is a sequence of dims, not {dims!r}")
    return tuple(as_dim(dim) for dim in dims)


def parse_shape(text: str) -> Shape:
    """Read `N,128`."""
    words = [word.strip() for word in text.split(",")] if text.strip() else []
    if bad := [word for word in words if not re.fullmatch(r"-1|\d+|\?|[^\W\d][\w.]*", word)]:
        raise ArgumentError(f"{bad[0]!r} in shape {text!r} is not a size, a name or ?")
    return tuple(as_dim(int(word) if word.isdecimal() else word) for word in words)


def format_dim(dim: Dim | None) -> str:
    """Write a dim, with `?` for each unknown."""
    return "?" if dim is None else _ANONYMOUS.sub("?", str(dim))


def format_shape(shape: Iterable[Dim | None] | None) -> str:
    """Write `[N,128]`, or `[...]` for an unknown rank."""
    return "[...]" if shape is None else f"[{','.join(map(format_dim, shape))}]"


def product(dims: Iterable[Dim]) -> Dim:
    """The number of elements of a shape."""
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def terms_of(dim: Dim) -> _Terms:
    """`dim` as a polynomial: factors, and the integer that scales them."""
    if not isinstance(dim, Symbol):
        return {(): operator.index(dim)}
    return dim._terms or {(dim,): 1}


def lower_bound(dim: Dim) -> float:
    """A number that `dim` is never below. A size that an input names is taken to be at least 1."""
    if not isinstance(dim, Symbol):
        return dim
    if dim._call is not None:
        function, left, right = dim._call
        a, b = lower_bound(left), lower_bound(right)
        if function == "floordiv":
            return -math.inf if a < 0 or b < 0 else a // right if isinstance(right, int) and right else 0
        return max(a, b) if function == "max" else min(a, b)
    if dim._terms is None:
        return 0 if dim.is_unknown or dim._may_be_zero else 1
    total = 0.0
    for factors, scale in terms_of(dim).items():
        bounds = [lower_bound(factor) for factor in factors]
        if bounds and (scale < 0 or min(bounds) < 0):
            return -math.inf
        total += scale * math.prod(bounds)
    return total


def floor_divide(dim: Dim, divisor: Dim) -> Dim:
    """Divide, cancelling what can be cancelled."""
    if not isinstance(dim, Symbol) and not isinstance(divisor, Symbol):
        return dim // divisor
    if dim == divisor:
        return 1
    if len(terms_of(divisor)) == 1:
        ((factors, scale),) = terms_of(divisor).items()
        quotient: _Terms = {}
        for own, own_scale in terms_of(dim).items():
            rest = list(own)
            if not own and not factors:
                quotient[()] = own_scale // scale
                continue
            if own_scale % scale or any(own.count(f) < factors.count(f) for f in factors):
                break
            for factor in factors:
                rest.remove(factor)
            quotient[tuple(rest)] = own_scale // scale
        else:
            return _from_terms(quotient)
    return opaque("floordiv", dim, divisor)


def opaque(function: str, left: Dim, right: Dim) -> Symbol:
    """One of `_FUNCTIONS` of two dims, as a symbol that equals the same call only."""
    symbol = Symbol(f"{function}({left},{right})")
    symbol._call = (function, left, right)
    return symbol if len(symbol) <= _MAX_TEXT else unknown_dim()


def substitute(dim: Dim, sizes: Mapping[Symbol, int]) -> int:
    """Compute `dim` from the sizes of its atoms."""
    if not isinstance(dim, Symbol):
        return dim
    if dim._call is not None:
        function, left, right = dim._call
        return _FUNCTIONS[function](substitute(left, sizes), substitute(right, sizes))
    if dim._terms is None:
        return sizes[dim]
    return sum(k * math.prod(substitute(f, sizes) for f in factors) for factors, k in dim._terms.items())


def _from_terms(terms: _Terms) -> Dim:
    terms = {factors: scale for factors, scale in terms.items() if scale}
    if not any(terms):
        return terms.get((), 0)
    if len(terms) == 1:
        ((factors, scale),) = terms.items()
        if scale == 1 and len(factors) == 1:
            return factors[0]
    words = [
        "*".join([str(scale)] * (scale != 1 or not factors) + [str(factor) for factor in factors])
        for factors, scale in sorted(terms.items(), key=lambda term: (not term[0], list(map(str, term[0]))))
    ]
    symbol = Symbol("+".join(words).replace("+-", "-"))
    symbol._terms = terms
    return symbol if len(symbol) <= _MAX_TEXT else unknown_dim()

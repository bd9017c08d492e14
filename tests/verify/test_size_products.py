"""Arithmetic on sizes is not bound by the number of elements that a tensor can have."""

import pytest
from hard_rewrites import Case, const

from gerewrite import PassError
from gerewrite.ir.dims import Bounds, Symbol, bounds_of, fits

INT64 = Bounds(-(2**63), 2**63 - 1)


def test_a_product_of_sizes_has_no_bound_of_its_own():
    assert bounds_of(Symbol("a * b * c")).most > 2**90
    assert fits(Symbol("384 * a * b * c"), INT64)
    assert not fits(Symbol("a * a * a"), INT64)


@pytest.mark.parametrize("factors", ["n, n", "m, k"])
def test_a_limit_on_a_product_is_reached(factors):
    first, second = factors.split(", ")
    product = f"n = Shape(a) m = Shape(b) k = Shape(c) p = Mul(n, {first}) q = Mul(p, {second}) "
    signature = "(bool[A] a, bool[B] b, bool[C] c) => (int64[1] y)"
    with pytest.raises(PassError, match=r"changed the values|too large to run"):
        Case(signature, product + const(limit=[2**49]) + "y = Min(q, limit)", product + "y = Identity(q)").apply()

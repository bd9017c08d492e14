from abs_plugin import abs_before_add
from gerewrite import op
from gerewrite.testing import check_pass


def test_inserts_abs(rewrites):  # runs once per dialect
    rewrites(
        abs_before_add,
        before=lambda b: b.input("x", "float32[N,2]") + b.const([-1.0, 2.0]),
        after=lambda b: b.input("x", "float32[N,2]") + op.Abs(b.const([-1.0, 2.0])),
    )


def test_leaves_other_operators_alone(declines):
    declines(abs_before_add, lambda b: b.input("x", "float32[N,2]") * b.const([-1.0, 2.0]))


def test_keeps_the_signature():
    check_pass(abs_before_add, seed=0)

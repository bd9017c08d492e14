"""IEEE floats. Comparing them is cheap for the solver; adding and multiplying them is not."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import z3

from gerewrite.ir.desc import DType
from gerewrite.verify.solver.logic import Logic, Term, Truth, all_of, implies, negation

_ARITHMETIC = {"Add": z3.fpAdd, "Mul": z3.fpMul, "Div": z3.fpDiv}
_ROUNDINGS = {"Floor": z3.RTN, "Ceil": z3.RTP, "Round": z3.RNE}


class Floats:
    """Unless `is_exact`, a sum or a product is only some function of its operands.

    What holds for every function holds for the true one, so a proof stands either way. An example may be spurious.
    """

    def __init__(self, logic: Logic, *, is_exact: bool) -> None:
        self._logic = logic
        self._is_exact = is_exact
        self._nearest = z3.RNE(logic.context)
        self._constants: dict[tuple[DType, bytes], Term] = {}
        self._ranks: dict[int, tuple[int, Term]] = {}
        # For each operand of an operator whose result for a NaN is unspecified, that it is one.
        self.unspecified: list[Truth] = []
        # Whether any arithmetic has been met that `is_exact` makes a difference to.
        self.has_arithmetic = False

    def sort(self, dtype: DType) -> Term:
        """z3's type for NumPy's."""
        info = np.finfo(dtype)
        return z3.FPSort(info.nexp, info.nmant + 1, self._logic.context)

    def constant(self, number: float | np.generic, dtype: DType) -> Term:
        """The nearest float of the type."""
        with np.errstate(over="ignore"):
            array = np.array(number).astype(dtype)
        key = (dtype, array.tobytes())
        if key not in self._constants:
            bits = z3.BitVecVal(int(array.view(f"u{dtype.itemsize}")), 8 * dtype.itemsize, self._logic.context)
            self._constants[key] = z3.simplify(z3.fpBVToFP(bits, self.sort(dtype), self._logic.context))
        return self._constants[key]

    def number(self, term: Term) -> float | None:
        """What a term is, if it is a constant."""
        if not z3.is_fp_value(term):
            return None
        if term.isNaN():
            return float("nan")
        bits = z3.simplify(z3.fpToIEEEBV(term, self._logic.context))
        width = bits.size() // 8
        return float(np.array(bits.as_long(), f"u{width}").view(f"f{width}"))

    def arithmetic(self, name: str, operands: Sequence[Term]) -> Term:
        """Add, Mul or Div."""
        numbers = [self.number(each) for each in operands]
        if None not in numbers:
            return z3.simplify(_ARITHMETIC[name](self._nearest, *operands, ctx=self._logic.context))
        if name in ("Add", "Mul"):
            # They commute, so both orders become one term. A constant goes last.
            order = sorted(range(2), key=lambda k: (numbers[k] is not None, self._rank(operands[k])))
            operands, numbers = [operands[k] for k in order], [numbers[k] for k in order]
        first, last = operands[0], numbers[-1]
        if name in ("Mul", "Div") and last in (1, -1):
            return first if last == 1 else self.negate(first)
        if name == "Add" and last == 0:
            # Only the sign of a zero can change: -0 + 0 is 0.
            return first if np.signbit(last) else z3.If(self.is_zero(first), operands[1], first)
        self.has_arithmetic = True
        if self._is_exact:
            return _ARITHMETIC[name](self._nearest, *operands, ctx=self._logic.context)
        result = self._logic.function(name, operands, first.sort())
        self._logic.assume(implies(self._keeps_sign(name, *operands), negation(self.is_negative(result))))
        return result

    def _keeps_sign(self, name: str, a: Term, b: Term) -> Truth:
        """A condition under which the result is not negative, however it rounds."""
        if name == "Mul" and a.eq(b):
            return True
        # Division by -0 gives -inf.
        second = self._truth(z3.fpIsNegative(b, self._logic.context), b) if name == "Div" else self.is_negative(b)
        return all_of([negation(self.is_negative(a)), negation(second)])

    def _rank(self, term: Term) -> int:
        """Its place among the operands met so far. z3's own numbers depend on what the process did before."""
        return self._ranks.setdefault(term.get_id(), (len(self._ranks), term))[0]

    def is_negative(self, x: Term) -> Truth:
        """x < 0."""
        return self.less(x, z3.fpPlusZero(x.sort()))

    def negate(self, x: Term) -> Term:
        """-x."""
        return self._folded(z3.fpNeg(x, self._logic.context), x)

    def absolute(self, x: Term) -> Term:
        """|x|."""
        return self._folded(z3.fpAbs(x, self._logic.context), x)

    def to_whole(self, name: str, x: Term) -> Term:
        """Floor, Ceil or Round."""
        context = self._logic.context
        return self._folded(z3.fpRoundToIntegral(_ROUNDINGS[name](context), x, context), x)

    def convert(self, x: Term, dtype: DType) -> Term:
        """The nearest float of another type."""
        return self._folded(z3.fpFPToFP(self._nearest, x, self.sort(dtype), self._logic.context), x)

    def less(self, a: Term, b: Term) -> Truth:
        """a < b, which is false for a NaN."""
        return self._truth(z3.fpLT(a, b, self._logic.context), a, b)

    def at_most(self, a: Term, b: Term) -> Truth:
        """a <= b."""
        return self._truth(z3.fpLEQ(a, b, self._logic.context), a, b)

    def equal(self, a: Term, b: Term) -> Truth:
        """a == b, as a model's Equal has it: the zeros are equal, and a NaN equals nothing."""
        return self._truth(z3.fpEQ(a, b, self._logic.context), a, b)

    def is_nan(self, x: Term) -> Truth:
        """Whether it is a NaN."""
        return self._truth(z3.fpIsNaN(x, self._logic.context), x)

    def is_infinite(self, x: Term) -> Truth:
        """Whether it is either infinity."""
        return self._truth(z3.fpIsInf(x, self._logic.context), x)

    def is_zero(self, x: Term) -> Truth:
        """Whether it is either zero."""
        return self._truth(z3.fpIsZero(x, self._logic.context), x)

    def extreme(self, name: str, a: Term, b: Term, *, is_largest: bool) -> Term:
        """The larger or the smaller.

        Of 0 and -0, or where one is a NaN, kernels differ in which they take. So it is only known to
        be one of the two, and the same one whenever the operator of this `name` meets the same pair.
        """
        self.unspecified += [self.is_nan(a), self.is_nan(b)]
        low, high = (b, a) if is_largest else (a, b)
        toss = self._logic.function(f"{name} takes the first", (a, b), z3.BoolSort(self._logic.context))
        return choose(self.less(low, high), a, choose(self.less(high, low), b, choose(toss, a, b)))

    def _truth(self, term: Term, *operands: Term) -> Truth:
        is_constant = all(z3.is_fp_value(each) for each in operands)
        return bool(z3.is_true(z3.simplify(term))) if is_constant else term

    def _folded(self, term: Term, operand: Term) -> Term:
        return z3.simplify(term) if z3.is_fp_value(operand) else term


def choose(condition: Truth, then: Term, otherwise: Term) -> Term:
    """`then` where the condition holds, and `otherwise` elsewhere."""
    if condition is True or then.eq(otherwise):
        return then
    return otherwise if condition is False else z3.If(condition, then, otherwise)

"""One conversation with z3: what is assumed, and questions that each get a fixed amount of work."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import z3

# An expression of z3's, which has no type annotations.
Term: TypeAlias = Any
# What is plain without the solver stays a Python bool, since each call of z3 takes tens of microseconds.
Truth: TypeAlias = bool | Term

# Work is counted in z3's `rlimit`, which unlike time is the same on every run and machine. Each question gets a
# little, which is enough for nearly all. A hard one may draw on a reserve that has to last for the whole run.
_SIDE_QUESTION_WORK, _QUESTION_WORK = 20_000, 100_000
_RESERVE, _MOST_FROM_RESERVE = 2_000_000, 1_000_000
# A unit of work on exact float arithmetic takes about this many times as long as another.
_COST_OF_EXACT_FLOATS = 3
# After this many side questions have gone unanswered, no more are asked.
_MAX_UNANSWERED = 4
# Only for a part of z3 that fails to count its work.
_MILLISECONDS = 20_000


class UndecidedError(Exception):
    """The question is beyond the solver's operators, or beyond its budget."""


class Prover:
    """An instance of z3. It is costly to make, so the questions of one run share one; no two threads may."""

    def __init__(self) -> None:
        self.context = z3.Context()
        # The garbage collector may free its terms in any thread, and while this one is inside z3.
        z3.Z3_enable_concurrent_dec_ref(self.context.ref())
        self._assumptions: list[Term] = []
        self._reserve = _RESERVE
        self._renew()

    def _renew(self) -> None:
        self._solver = z3.SimpleSolver(ctx=self.context)
        # z3 would otherwise swallow Ctrl-C.
        self._solver.set(ctrl_c=False, timeout=_MILLISECONDS)
        self._work = 0
        self._solver.push()
        self._solver.add(self._assumptions)

    def forget(self) -> None:
        """Drop all assumptions."""
        self._assumptions.clear()
        self._solver.pop()
        self._solver.push()

    def assume(self, term: Term) -> None:
        """Take something for granted until `forget`."""
        self._assumptions.append(term)
        self._solver.add(term)

    def check(self, terms: Iterable[Term], work: int) -> Any:
        """z3's answer to whether these can hold together with the assumptions."""
        if work != self._work:
            self._solver.set(rlimit=work)
            self._work = work
        answer = self._solver.check(*terms)
        if answer == z3.unknown:
            # A solver that ran out of work stopped wherever it was. It may crash if it is used again.
            self._renew()
        return answer

    def check_harder(self, terms: Sequence[Term], cost: int) -> Any:
        """Ask again what the question's own work has not answered. Each unit takes `cost` from the reserve."""
        work = min(self._reserve, _MOST_FROM_RESERVE) // cost
        if work <= 0:
            return z3.unknown
        before = self._work_done()
        answer = self.check(terms, work)
        self._reserve -= cost * (work if answer == z3.unknown else self._work_done() - before)
        return answer

    def _work_done(self) -> int:
        """All that has been done in the context."""
        return int(self._solver.statistics().get_key_value("rlimit count"))

    def model(self) -> Term:
        """The example that the last check has found."""
        return self._solver.model()


class Logic:
    """The conversation about one pair of regions. It ends the prover's previous one."""

    def __init__(self, prover: Prover, *, exact_floats: bool) -> None:
        prover.forget()
        self._cost = _COST_OF_EXACT_FLOATS if exact_floats else 1
        self.context = prover.context
        self._prover = prover
        self._unanswered = 0

    def term(self, truth: Truth) -> Term:
        """A truth as an expression."""
        return z3.BoolVal(truth, self.context) if isinstance(truth, bool) else truth

    def function(self, name: str, arguments: Iterable[Term], result: Term) -> Term:
        """Apply a function of which only this is known: equal arguments give equal results. `result` is a sort."""
        arguments = list(arguments)
        if not arguments:
            return z3.Const(name, result)
        return z3.Function(name, *(each.sort() for each in arguments), result)(*arguments)

    def assume(self, truth: Truth) -> None:
        """Take something for granted from now on."""
        if truth is not True:
            self._prover.assume(self.term(truth))

    def example(self, *truths: Truth) -> Term | None:
        """A model in which all these hold beside the assumptions, or None if there can be none."""
        if any(truth is False for truth in truths):
            return None
        terms = [truth for truth in truths if truth is not True]
        answer = self._prover.check(terms, _QUESTION_WORK)
        if answer == z3.unknown:
            answer = self._prover.check_harder(terms, self._cost)
        if answer == z3.unknown:
            raise UndecidedError("the solver's budget is spent")
        return self._prover.model() if answer == z3.sat else None

    def resolve(self, truth: Truth) -> Truth:
        """True or False where the assumptions readily settle it, and else `truth` itself."""
        if isinstance(truth, bool) or self._unanswered >= _MAX_UNANSWERED:
            return truth
        for outcome, opposite in ((False, truth), (True, z3.Not(truth))):
            answer = self._prover.check([opposite], _SIDE_QUESTION_WORK)
            if answer == z3.unsat:
                return outcome
            if answer == z3.unknown:
                self._unanswered += 1
        return truth


def negation(truth: Truth) -> Truth:
    """Not."""
    return not truth if isinstance(truth, bool) else z3.Not(truth)


def all_of(truths: Iterable[Truth]) -> Truth:
    """And."""
    open_ones = []
    for truth in truths:
        if truth is False:
            return False
        if truth is not True:
            open_ones.append(truth)
    if len(open_ones) > 1:
        return z3.And(open_ones)
    return open_ones[0] if open_ones else True


def any_of(truths: Iterable[Truth]) -> Truth:
    """Or."""
    open_ones = []
    for truth in truths:
        if truth is True:
            return True
        if truth is not False:
            open_ones.append(truth)
    if len(open_ones) > 1:
        return z3.Or(open_ones)
    return open_ones[0] if open_ones else False


def implies(premise: Truth, conclusion: Truth) -> Truth:
    """If, then."""
    return True if conclusion is True else any_of([negation(premise), conclusion])


def either(condition: Truth, then: Truth, otherwise: Truth) -> Truth:
    """`then` where the condition holds, and `otherwise` elsewhere."""
    if isinstance(condition, bool):
        return then if condition else otherwise
    return any_of([all_of([condition, then]), all_of([negation(condition), otherwise])])


def same_truth(a: Truth, b: Truth) -> Truth:
    """If and only if."""
    if isinstance(a, bool) or isinstance(b, bool):
        return either(a, b, negation(b)) if isinstance(a, bool) else either(b, a, negation(a))
    return True if a.eq(b) else a == b

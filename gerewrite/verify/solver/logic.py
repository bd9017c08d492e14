"""One conversation with z3: what is assumed, and questions that each get a fixed amount of work."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import z3

# An expression of z3's, which has no type annotations.
Term: TypeAlias = Any
# What is plain without the solver stays a Python bool, since each call of z3 takes tens of microseconds.
Truth: TypeAlias = bool | Term

# Work is counted in z3's `rlimit`, which unlike time is the same on every run and machine. Each question gets a
# little, which is enough for nearly all. Hard ones share a reserve, of which each conversation has its own.
_SIDE_QUESTION_WORK, _QUESTION_WORK, _RESERVE = 20_000, 100_000, 1_000_000
# After this many side questions have gone unanswered, no more are asked.
_MAX_UNANSWERED = 4
# Only for a part of z3 that fails to count its work.
_CPU_SECONDS = 20


class UndecidedError(Exception):
    """The question is beyond the solver's operators, or beyond its budget."""


class Workspace:
    """Where formulas are written. It is costly to make, so the conversations of a run share one; no two threads may."""

    def __init__(self) -> None:
        self.context = _new_context()


class _Prover:
    """An instance of z3 for one conversation.

    z3's search follows the numbers that it has given to terms, which in a shared context depend on what was made and
    freed before. So each formula is copied to a context that has seen nothing else, and kept there.
    """

    def __init__(self) -> None:
        self._context = _new_context()
        self._assumptions: list[Term] = []
        self._kept: list[Any] = []
        self._renew()

    def _renew(self) -> None:
        self._solver = z3.SimpleSolver(ctx=self._context)
        self._kept.append(self._solver)
        # z3 would otherwise swallow Ctrl-C.
        self._solver.set(ctrl_c=False)
        self._solver.push()
        self._solver.add(self._assumptions)

    def check(self, assumptions: Sequence[Term], terms: Iterable[Term], work: int) -> Any:
        """z3's answer to whether all these can hold. The assumptions begin with those of the last check."""
        fresh = [term.translate(self._context) for term in assumptions[len(self._assumptions) :]]
        self._assumptions += fresh
        self._solver.add(fresh)
        copies = [term.translate(self._context) for term in terms]
        self._kept += copies
        self._solver.set(rlimit=work)
        with _interrupting(self._context):
            answer = self._solver.check(*copies)
        if answer == z3.unknown:
            # A solver that ran out of work stopped wherever it was. It may crash if it is used again.
            self._renew()
        return answer

    def work_done(self) -> int:
        """All that has been done in the context."""
        return int(self._solver.statistics().get_key_value("rlimit count"))

    def model(self) -> Term:
        """The example that the last check has found."""
        self._kept.append(model := self._solver.model())
        return model


def _new_context() -> Any:
    context = z3.Context()
    # The garbage collector may free its terms in any thread, and while this one is inside z3.
    z3.Z3_enable_concurrent_dec_ref(context.ref())
    return context


@contextmanager
def _interrupting(context: Any) -> Iterator[None]:
    """Stop z3 once the block has had its CPU time. z3's own timeout goes by the clock, and so by the machine's load."""
    done, deadline = threading.Event(), time.process_time() + _CPU_SECONDS

    def watch() -> None:
        while not done.wait(1):
            if time.process_time() > deadline:
                context.interrupt()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


class Logic:
    """The conversation about one pair of regions. Nothing of an earlier one has a part in its answers."""

    def __init__(self, workspace: Workspace, *, exact_floats: bool) -> None:
        self.context = workspace.context
        self._assumptions: list[Term] = []
        self._has_only_ranges = True
        # Exact float arithmetic takes far longer, and what it does not settle at once it seldom settles at all.
        self._reserve = 0 if exact_floats else _RESERVE
        self._unanswered = 0
        self.has_given_up = False

    @functools.cached_property
    def _prover(self) -> _Prover:
        """Most conversations need none."""
        return _Prover()

    def end(self) -> None:
        """Free its instance of z3 now. That takes 20 MB, and the cycle collector seldom runs during passes."""
        vars(self).pop("_prover", None)

    def term(self, truth: Truth) -> Term:
        """A truth as an expression."""
        return z3.BoolVal(truth, self.context) if isinstance(truth, bool) else truth

    def function(self, name: str, arguments: Iterable[Term], result: Term) -> Term:
        """Apply a function of which only this is known: equal arguments give equal results. `result` is a sort."""
        arguments = list(arguments)
        if not arguments:
            return z3.Const(name, result)
        return z3.Function(name, *(each.sort() for each in arguments), result)(*arguments)

    def assume(self, truth: Truth, *, is_range: bool = False) -> None:
        """Take something for granted from now on. A range is that of a new variable, and cannot fail to hold."""
        if truth is not True:
            self._assumptions.append(self.term(truth))
            self._has_only_ranges &= is_range

    def is_consistent(self) -> bool:
        """Whether the assumptions can all hold."""
        return self._has_only_ranges or self.is_possible()

    def is_possible(self, *truths: Truth) -> bool:
        """Whether all these can hold beside the assumptions."""
        if any(truth is False for truth in truths):
            return False
        terms = [truth for truth in truths if truth is not True]
        answer = self._prover.check(self._assumptions, terms, _QUESTION_WORK)
        if answer == z3.unknown and (work := self._reserve) > _QUESTION_WORK:
            before = self._prover.work_done()
            answer = self._prover.check(self._assumptions, terms, work)
            self._reserve -= work if answer == z3.unknown else self._prover.work_done() - before
        if answer == z3.unknown:
            self.has_given_up = True
            raise UndecidedError("the solver's budget is spent")
        return bool(answer == z3.sat)

    def may_hold(self, truth: Truth) -> bool:
        """False only if it is proved impossible."""
        try:
            return self.is_possible(truth)
        except UndecidedError:
            return True

    def example(self, *truths: Truth) -> Term | None:
        """A model in which all these hold beside the assumptions, or None if there can be none."""
        return self._prover.model().translate(self.context) if self.is_possible(*truths) else None

    def resolve(self, truth: Truth) -> Truth:
        """True or False where the assumptions readily settle it, and else `truth` itself."""
        if isinstance(truth, bool) or self._unanswered >= _MAX_UNANSWERED:
            return truth
        for outcome, opposite in ((False, truth), (True, z3.Not(truth))):
            answer = self._prover.check(self._assumptions, [opposite], _SIDE_QUESTION_WORK)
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


def implies(precondition: Truth, conclusion: Truth) -> Truth:
    """If, then."""
    return True if conclusion is True else any_of([negation(precondition), conclusion])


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

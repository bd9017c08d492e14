"""The question itself: is there an input on which the original runs, and the replacement fails or differs?

One generic element of each result is written down over symbolic sizes and indices. If no such input
exists, the rewrite is proved. If z3 finds one, that is only a sample, for the runtime to confirm: the
formulas leave open what they do not know, and they see no difference between a fault and an ulp.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gerewrite.ir.desc import Array, DType, Facts
from gerewrite.ir.dims import bounds_of
from gerewrite.ir.graph import Graph
from gerewrite.verify.inputs.plans import Draw
from gerewrite.verify.solver.examples import Chosen, sample_of, smallest_example
from gerewrite.verify.solver.interpreter import Interpreter
from gerewrite.verify.solver.logic import Term, Truth, UndecidedError, Workspace, all_of, any_of, negation
from gerewrite.verify.solver.tensors import Element, SymbolicTensor, Theory

# What all sizes are set to in turn, where a product of them is too hard for the solver.
_TRIED_SIZES = tuple(8**power for power in range(1, 10))
# Elements of ordinary size. Beyond them, and beyond the region's own constants, right rewrites overflow too.
_LEAST_FLOAT, _LARGEST_FLOAT, _LARGEST_INTEGER = 1e-6, 1e4, 2**15
_LARGEST_FLOAT16 = 12.0
# The share of two results by which they must differ to be worth a run. A power of 2 is cheap to multiply by.
_SIGNIFICANT = 2.0**-10


class Answer(NamedTuple):
    """Proved, or else perhaps some samples to try."""

    is_proved: bool = False
    samples: Sequence[Draw] = ()
    # Whether asking again with exact floats might give another answer.
    has_float_arithmetic: bool = False
    # Whether both sides could be written down.
    is_complete: bool = False
    # Whether the proof takes 0 and -0 for one result.
    may_flip_zeros: bool = False
    # Whether it is proved except where a NaN reaches an operator such as Relu, whose result is then unspecified.
    holds_for_numbers: bool = False


class Question(NamedTuple):
    """Two exported regions. `constants` has the inputs to take at their values, and `reach` the largest such value."""

    old: Graph
    new: Graph
    facts: Sequence[Facts]
    constants: Mapping[int, Array]
    reach: float
    # Whether 0 and -0 are different results.
    signed_zeros: bool = False


def ask(workspace: Workspace, question: Question, *, exact_floats: bool) -> Answer:
    """Never takes more than a fixed amount of work."""
    attempt = _Attempt(workspace, question, exact_floats)
    try:
        is_proved = attempt.prove()
    except (UndecidedError, RecursionError):
        is_proved = False
    if not is_proved:
        for suspicion in attempt.suspicions():
            with contextlib.suppress(UndecidedError):
                attempt.find_sample(suspicion)
        if not attempt.samples and not exact_floats:
            with contextlib.suppress(UndecidedError):
                attempt.find_sample_at_fixed_sizes()
    attempt.theory.logic.end()
    has_arithmetic = attempt.theory.floats.has_arithmetic and attempt.is_complete
    return Answer(
        is_proved,
        attempt.samples,
        has_arithmetic,
        attempt.is_complete,
        attempt.may_flip_zeros,
        attempt.holds_for_numbers,
    )


class _Attempt:
    def __init__(self, workspace: Workspace, question: Question, exact_floats: bool) -> None:
        self.theory = Theory(workspace, exact_floats=exact_floats)
        self.samples: list[Draw] = []
        self.is_complete = False
        self.may_flip_zeros = False
        self.holds_for_numbers = False
        self._question = question
        self._exact_floats = exact_floats
        self._interpreter = Interpreter(self.theory, question.facts, question.constants)
        self._suspicions: list[Truth] = []
        self._is_wrong: Truth = False

    def prove(self) -> bool:
        interpreter, logic = self._interpreter, self.theory.logic
        before = interpreter.run(self._question.old, is_original=True)
        after = interpreter.run(self._question.new, is_original=False)
        pairs = list(zip(before, after, strict=True))
        any_zero = not self._question.signed_zeros
        differs = any_of(interpreter.difference(a, b, any_zero=any_zero) for a, b in pairs)
        fails = negation(all_of(interpreter.obligations))
        self.is_complete = True
        self._is_wrong = any_of([fails, differs])
        if not logic.is_possible(self._is_wrong):
            if any_zero:
                floats = [(a, b) for a, b in pairs if a.dtype.kind == "f"]
                self.may_flip_zeros = logic.may_hold(
                    any_of(interpreter.difference(a, b, any_zero=False) for a, b in floats)
                )
            # Of an original that never runs, anything could be proved.
            return logic.is_consistent()
        if (is_unspecified := any_of(self.theory.floats.unspecified)) is not False:
            is_wrong = all_of([self._is_wrong, negation(is_unspecified)])
            self.holds_for_numbers = not logic.may_hold(is_wrong)
        if self._exact_floats:
            differs = any_of(self._differs_significantly(a, b) for a, b in pairs)
        self._suspicions = [all_of([negation(fails), differs]), fails]
        return False

    def suspicions(self) -> list[Truth]:
        return [*self._suspicions, *self._interpreter.suspicions[:2]]

    def find_sample(self, suspicion: Truth) -> None:
        """Add a sample on which the suspicion holds, with sizes as small as can be.

        Its floats are ordinary and the original's integers do not overflow, since right rewrites differ beyond that.
        """
        if suspicion is False:
            return
        integers = self.theory.integers
        needed = [suspicion, *integers.no_overflow, *self._ordinary_elements("f")]
        preferred = [*integers.usually_fit, *self._ordinary_elements("iu")]
        sample = self._smallest_sample([*needed, *preferred])
        if sample is None and preferred and (sample := self._smallest_sample(needed)) is not None:
            # Any cast of a size to int32, and many a product, wraps at some size that no machine can run.
            sample = sample._replace(is_optional=True)
        if sample is not None:
            self.samples.append(sample)

    def find_sample_at_fixed_sizes(self) -> None:
        """Whether z3 solves a product of unknowns is luck, and differs by release. Fixed sizes leave no product."""
        logic, integers = self.theory.logic, self.theory.integers
        if not (logic.has_given_up and integers.has_product_of_sizes) or self._is_wrong is False:
            return
        sizes = {size: bounds_of(size) for size in integers.sizes.values()}
        wanted = [self._is_wrong, *integers.no_overflow, *self._ordinary_elements("f")]
        for tried in _TRIED_SIZES:
            fixed = [integers.equal(size, min(max(tried, least), most)) for size, (least, most) in sizes.items()]
            if (model := logic.example(*wanted, *fixed)) is not None:
                # It need not be the smallest, so being too large to run says nothing against the rewrite.
                self.samples.append(self._sample(model)._replace(is_optional=True))
                return

    def _smallest_sample(self, wanted: list[Truth]) -> Draw | None:
        model = smallest_example(self.theory, self._question.facts, wanted)
        return None if model is None else self._sample(model)

    def _ordinary_elements(self, kinds: str) -> list[Truth]:
        """That each element of the inputs of these NumPy kinds is of ordinary size."""
        conditions = []
        for _, dtype, elements in self._chosen_elements():
            if dtype.kind in kinds:
                conditions += [self._is_ordinary(element, dtype) for element in elements.values()]
        return conditions

    def _chosen_elements(self) -> Iterator[Chosen]:
        """The inputs whose elements the solver chooses. Where nothing jumps, random floats do as well, for less."""
        for number, elements in self._interpreter.free_elements.items():
            dtype = np.dtype(self._question.facts[number].dtype)
            if dtype.kind != "f" or self._interpreter.has_float_steps or self._exact_floats:
                yield number, dtype, elements

    def _is_ordinary(self, element: Element, dtype: DType) -> Truth:
        theory, reach = self.theory, 4 * self._question.reach
        if dtype.kind != "f":
            limit = max(_LARGEST_INTEGER, int(reach))
            return theory.integers.within(element, -limit, limit + 1)
        floats, info = theory.floats, np.finfo(dtype)
        if floats.has_arithmetic:
            least = max(_LEAST_FLOAT, float(info.tiny))
            most = min(max(_LARGEST_FLOAT16 if dtype == np.float16 else _LARGEST_FLOAT, reach), float(info.max))
        else:
            # Without arithmetic nothing overflows. Subnormal numbers may be flushed to 0.
            least, most = float(info.tiny), float(info.max)
        size = floats.absolute(element)
        in_range = [
            floats.at_most(floats.constant(least, dtype), size),
            floats.at_most(size, floats.constant(most, dtype)),
        ]
        return any_of([floats.is_zero(element), all_of(in_range)])

    def _differs_significantly(self, a: SymbolicTensor, b: SymbolicTensor) -> Truth:
        """Of all the inputs on which two sums differ, nearly all show only rounding."""
        if a.dtype.kind != "f" or a.dtype != b.dtype or a.rank != b.rank:
            return self._interpreter.difference(a, b, any_zero=True)
        floats = self.theory.floats
        share = floats.constant(_SIGNIFICANT if a.dtype.itemsize > 2 else 64 * _SIGNIFICANT, a.dtype)
        ways = []
        for index, is_inside in self.theory.positions(a.shape):
            old, new = a.at(index), b.at(index)
            gap = floats.absolute(floats.arithmetic("Add", [old, floats.negate(new)]))
            allowed = floats.arithmetic("Mul", [floats.absolute(old), share])
            is_close = any_of([floats.at_most(gap, allowed), floats.at_most(gap, share)])
            is_finite = negation(any_of([floats.is_nan(old), floats.is_infinite(old)]))
            ways.append(all_of([is_inside, is_finite, negation(is_close)]))
        return any_of(ways)

    def _sample(self, model: Term) -> Draw:
        return sample_of(self.theory, model, self._question.facts, self._chosen_elements())

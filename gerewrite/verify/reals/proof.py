"""The question itself: are two regions one function of real numbers, at all sizes?"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gerewrite.ir.desc import Array, Facts
from gerewrite.ir.graph import Graph
from gerewrite.verify.inputs.plans import Draw, Pinned
from gerewrite.verify.reals.coefficients import Equation
from gerewrite.verify.reals.forms import Factor
from gerewrite.verify.reals.interpreter import RealInterpreter
from gerewrite.verify.reals.theory import RealTheory, arrays_of
from gerewrite.verify.runtime.mapped import Feed, as_views
from gerewrite.verify.solver import logic
from gerewrite.verify.solver.examples import integer_in, sample_of, smallest_example
from gerewrite.verify.solver.interpreter import can_write_down
from gerewrite.verify.solver.logic import Truth, UndecidedError, Workspace, all_of, negation
from gerewrite.verify.solver.proof import Question

# An element whose coefficients differ is made this large, so that it stands out of its sum.
_CONSPICUOUS = 10.0


class RealAnswer(NamedTuple):
    """Proved, or else perhaps some samples on which the two sides may part."""

    is_proved: bool = False
    # They are only looked for when asked, since the first ordinary sample shows most faults.
    samples: Callable[[], Sequence[Draw]] = tuple
    # Whether the proof leaves something to samples that may only show at some sizes, such as a wholly masked row.
    has_premises: bool = False
    # Of a proof: what it needs of the weights; the names of all its arrays; and those that are no site's own.
    equations: Sequence[Equation] = ()
    names: frozenset[str] = frozenset()
    built_in: Mapping[str, Array] = {}
    # Whether there would be no proof for any other weights either.
    is_final: bool = False

    def holds_for(self, weights: Mapping[int, Array]) -> bool:
        """Whether it is also the answer for a site of the same structure that has these weights."""
        if not self.is_proved:
            return self.is_final
        with contextlib.suppress(UndecidedError):
            arrays = dict(self.built_in)
            for number, array in weights.items():
                arrays |= arrays_of(f"leaf{number}", array)
            return arrays.keys() == self.names and all(each.failure(arrays) is None for each in self.equations)
        return False


class RealProver:
    """For the exported graphs of two regions, and so for all the sites of one structure."""

    def __init__(self, workspace: Workspace, old: Graph, new: Graph, facts: Sequence[Facts]) -> None:
        self._workspace = workspace
        self._question = Question(old, new, facts, {}, 0)
        self._answers: dict[Hashable, RealAnswer] = {}

    def answer(self, given: Mapping[int, Feed], weights: Collection[int]) -> RealAnswer:
        """On the constants of one site, by number. Those that are no `weights` are the same at every site."""
        views = as_views({str(number): feed for number, feed in given.items()})
        constants, tables = dict[int, Array](), dict[int, Array]()
        for number, array in zip(given, views.values(), strict=True):
            # Of a short list of integers, z3 needs the values.
            is_table = not can_write_down(array) if array.dtype.kind != "f" else number in weights
            (tables if is_table else constants)[number] = array
        key = tuple(array.tobytes() for array in constants.values()), tuple(constants), tuple(tables)
        earlier = self._answers.get(key)
        if earlier is not None and earlier.holds_for(tables):
            return earlier
        answer = self._prove(self._question._replace(constants=constants), tables)
        if answer.is_proved or (earlier is None and answer.is_final):
            self._answers[key] = answer
        return answer

    def _prove(self, question: Question, weights: Mapping[int, Array]) -> RealAnswer:
        first = _Attempt(RealTheory(self._workspace, expands=False), question, weights)
        answer = first.answer()
        if not answer.is_proved and first.theory.reals.has_brackets:
            second = _Attempt(RealTheory(self._workspace, expands=True), question, weights).answer()
            return second if second.is_proved else answer
        return answer


class _Attempt:
    def __init__(self, theory: RealTheory, question: Question, weights: Mapping[int, Array]) -> None:
        self.theory = theory
        self._question = question
        self._weights = weights
        self._interpreter = RealInterpreter(theory, question.facts, question.constants, weights)
        self._suspicions: list[Truth] = []

    def answer(self) -> RealAnswer:
        try:
            with contextlib.suppress(UndecidedError, RecursionError, ArithmeticError):
                if self._is_proved():
                    return self._proof()
            return RealAnswer(
                samples=functools.cache(self._samples), is_final=not self._interpreter.equality.has_read_weights
            )
        finally:
            self.theory.logic.end()

    def _is_proved(self) -> bool:
        interpreter, conversation = self._interpreter, self.theory.logic
        interpreter.round_as(self._question.old.outputs)
        before = interpreter.run(self._question.old, is_original=True)
        self.theory.is_in_original = False
        after = interpreter.run(self._question.new, is_original=False)
        pairs = list(zip(before, after, strict=True))
        are_alike = (all_of(map(self.theory.integers.equal, a.shape, b.shape)) for a, b in pairs)
        goes_wrong = negation(all_of([*interpreter.obligations, *are_alike]))
        if conversation.is_possible(goes_wrong):
            self._suspicions.append(goes_wrong)
            return False
        is_exact = self.theory.reals.expands
        # Of an original that never runs, anything could be proved.
        return all(interpreter.are_equal(a, b, is_exact=is_exact) for a, b in pairs) and conversation.is_consistent()

    def _proof(self) -> RealAnswer:
        """It keeps no weight of this site alive."""
        arrays = self.theory.arrays
        built_in = {name: array for name, array in arrays.items() if not name.startswith("leaf")}
        has_premises = self.theory.has_premises or self.theory.reals.has_infinities
        return RealAnswer(True, tuple, has_premises, self._interpreter.equality.equations, frozenset(arrays), built_in)

    def _samples(self) -> list[Draw]:
        """The first parting lies deepest within the forms, and the last is that of the results."""
        indices, partings = self.theory.indices, self._interpreter.equality.partings
        suspicions = [(truth, list[Factor]()) for truth in self._suspicions]
        for guards, point, factors in (*partings[:1], *partings[1:][-1:]):
            is_there = all_of([indices.truth(guards), *map(indices.equal, point, point.values())])
            suspicions.append((is_there, list(factors)))
        samples = []
        for truth, factors in suspicions:
            with contextlib.suppress(UndecidedError):
                if (model := smallest_example(self.theory, self._question.facts, [truth])) is not None:
                    samples.append(self._sample(model, factors))
        self.theory.logic.end()
        return samples

    def _sample(self, model: logic.Term, factors: Sequence[Factor]) -> Draw:
        theory, facts = self.theory, self._question.facts
        chosen = self._interpreter.free_elements.items()
        draw = sample_of(theory, model, facts, [(leaf, np.dtype(facts[leaf].dtype), each) for leaf, each in chosen])
        pinned = list(draw.pinned)
        for atom, _ in factors:
            if atom.name.startswith("leaf"):
                place = tuple(integer_in(theory, model, each) for each in atom.index)
                pinned.append(Pinned(int(atom.name.removeprefix("leaf")), place, _CONSPICUOUS))
        # That no proof was found is no doubt about the rewrite, even where the sample is too large to run.
        return draw._replace(pinned=pinned, is_optional=True)

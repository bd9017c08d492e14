"""Holds one whole model against others, or against itself at a later time. Inference has no say in the result."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gerewrite.ir.desc import Array, Facts, facts_of
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value
from gerewrite.verify import refutation, regions
from gerewrite.verify.exporting import UnverifiableError, export
from gerewrite.verify.inputs.sizes import Claim
from gerewrite.verify.regions import Region
from gerewrite.verify.runtime.mapped import Feed, feed_of, in_memory
from gerewrite.verify.sides import Side
from gerewrite.verify.trial import Trial
from gerewrite.verify.verdict import Verdict


@dataclass
class Leaves:
    """The inputs and the constants of the models under comparison, by number.

    An input is one leaf for all of them, and so is a weight that none of their files holds.
    """

    numbers: dict[Value, int] = field(default_factory=dict)
    facts: list[Facts] = field(default_factory=list)
    # The constants' values, and the defaults of inputs.
    stored: dict[int, Feed] = field(default_factory=dict)
    slots: dict[str | Tensor, int] = field(default_factory=dict)

    def copy(self) -> Leaves:
        """One to add another model's leaves to."""
        return Leaves(dict(self.numbers), list(self.facts), dict(self.stored), dict(self.slots))

    def add(self, region: Region, inputs: Mapping[str, Facts]) -> None:
        """Number a model's leaves. `inputs` has the types to draw its inputs at."""
        for leaf in region.leaves:
            tensor = leaf.tensor() or default_of(leaf)
            if not leaf.is_const and leaf.name not in inputs and tensor is None:
                raise UnverifiableError(f"nothing produces {leaf.name!r}")
            if tensor not in self.slots:
                feed = feed_of(tensor)
                slot = tensor if tensor is not None and feed is not None else leaf.name
                if slot not in self.slots:
                    self.slots[slot] = len(self.facts)
                    self.facts.append(leaf.facts() if leaf.is_const else inputs.get(leaf.name, leaf.facts()))
                    if feed is not None:
                        self.stored[self.slots[slot]] = feed
            self.numbers[leaf] = self.slots[tensor] if tensor in self.slots else self.slots[leaf.name]

    def with_arrays(self, arrays: Mapping[str, Feed]) -> dict[int, Feed]:
        """The stored values, and these for the inputs that they name."""
        return self.stored | {number: arrays[name] for name, number in self._inputs() if name in arrays}

    def named(self, feeds: Mapping[int, Feed]) -> dict[str, Array]:
        """The feeds that are inputs, or weights that were drawn."""
        return {name: in_memory(feeds[number]) for name, number in self._inputs() if number in feeds}

    def _inputs(self) -> list[tuple[str, int]]:
        defaulted = [(leaf.name, number) for leaf, number in self.numbers.items() if not leaf.is_const]
        return [*((slot, number) for slot, number in self.slots.items() if isinstance(slot, str)), *defaulted]


def default_of(value: Value) -> Tensor | None:
    """What an ONNX input is if the caller gives nothing."""
    default = None if value.producer is None or value.is_const else value.producer.frozen_attrs().get("value")
    return default if isinstance(default, Tensor) else None


@dataclass(frozen=True)
class Finding:
    """A verdict on whole models. For a difference, `inputs` are those that showed it, and `sample` their label."""

    verdict: Verdict
    inputs: Mapping[str, Array] = field(default_factory=dict)
    sample: str | None = None


class Original:
    """A model as it is now. Raises `UnverifiableError` if it cannot be run. Edits to its graph do not change it.

    `inputs` has the type of each input by name. `is_light` is `Trial`'s `is_whole`.
    """

    def __init__(self, outputs: Sequence[Value], inputs: Mapping[str, Facts], *, is_light: bool) -> None:
        self._inputs = inputs
        self._is_light = is_light
        self._leaves = Leaves()
        self._side = self._exported(outputs, self._leaves)

    def against(self, outputs: Sequence[Value], decisive: int | None = None, *, finite: bool = False) -> Rival:
        """Load the model that computes these values beside it. With `finite`, only masks are drawn with infinities."""
        leaves = self._leaves.copy()
        side = self._exported(outputs, leaves)
        lacking = [
            {
                leaf.name
                for leaf, number in each.exported.leaves.items()
                if leaf.is_const and number not in leaves.stored
            }
            for each in (self._side, side)
        ]
        if not self._is_light and lacking[0] != lacking[1]:
            raise UnverifiableError(f"the value of {min(lacking[0] ^ lacking[1])!r} is not in the file")
        if self._is_light and any(lacking):
            raise UnverifiableError("the file does not hold the weights")
        trial = Trial(
            self._side, side, leaves.numbers, leaves.facts, decisive=decisive, is_whole=self._is_light, finite=finite
        )
        return Rival(trial, leaves)

    def refuted(self, inputs: Mapping[str, Array]) -> list[Value]:
        """The values that inference has wrong on these inputs. The graph must be as it was."""
        return refutation.refuted(self._side.exported, self._leaves.with_arrays(inputs))

    def _exported(self, outputs: Sequence[Value], leaves: Leaves) -> Side:
        region = regions.collect(outputs, lambda node: True)
        leaves.add(region, self._inputs)
        for leaf in region.leaves:
            if leaves.facts[leaves.numbers[leaf]].dtype is None:
                raise UnverifiableError(f"{leaf.name!r} is not a tensor of known dtype")
        exported = export(region, leaves.numbers, leaves.facts)
        exported.demands[:0] = _claims_of_names(region, leaves)
        return Side(exported)


def _claims_of_names(region: Region, leaves: Leaves) -> list[Claim]:
    """What the names of the inputs' dims say. Most of it is true, so it helps to find sizes at which the model runs."""
    claims = []
    for leaf in region.leaves:
        pairs = zip(facts_of(leaf.desc).shape or (), leaves.facts[leaves.numbers[leaf]].shape or (), strict=False)
        claims += [Claim(stated, own) for stated, own in pairs if stated != own]
    return claims


class Rival:
    """A second model, loaded beside the original."""

    def __init__(self, trial: Trial, leaves: Leaves) -> None:
        self._trial = trial
        self._leaves = leaves

    def on_drawn(self, given: Mapping[str, Array], tolerance: float, seed: int = 0) -> Finding:
        """Compare on drawn values of the inputs that are not given."""
        feeds = self._leaves.with_arrays(given)
        for leaf, number in self._leaves.numbers.items():
            if number not in feeds and (facts := self._leaves.facts[number]).shape is None:
                return Finding(Verdict(unverified=f"the type of {leaf.name!r} is {facts}; give its shape or its value"))
        return self.finding(self._trial.run(feeds, tolerance, seed=seed), None)

    def on(self, inputs: Mapping[str, Array], tolerance: float, sample: str | None) -> Finding:
        """Compare on values of all the inputs: a user's `sample`, or with None, some that were drawn."""
        feeds = self._leaves.with_arrays(inputs)
        if lacking := [leaf.name for leaf, number in self._leaves.numbers.items() if number not in feeds]:
            return Finding(Verdict(unverified=f"the value of {lacking[0]!r} is not known"), sample=sample)
        return self.finding(self._trial.run_on(feeds, tolerance, are_drawn=sample is None), sample)

    def finding(self, verdict: Verdict, sample: str | None = None) -> Finding:
        """A verdict of its trial, with the inputs by name."""
        return Finding(verdict, self._leaves.named(verdict.inputs), sample)

"""What a comparison of two computations has found."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gerewrite.ir.desc import Array
from gerewrite.ir.dims import Symbol
from gerewrite.ir.value import Value
from gerewrite.verify.exporting import Exported
from gerewrite.verify.inputs.plans import Draw
from gerewrite.verify.runtime.mapped import Feed
from gerewrite.verify.tolerance import Gap


class Fault(enum.Enum):
    """How a replacement differs from the original. Each value is how a message begins."""

    VALUES = "it gives other results"
    FAILS = "it fails where the original runs"
    UNLOADABLE = "it does not load where the original does"


@dataclass(frozen=True)
class Verdict:
    """Equal on the samples, unless `different` or `unverified` says why not."""

    different: str | None = None
    unverified: str | None = None
    fault: Fault | None = None
    # Whether it is unverified because the original fails on every sample.
    never_runs: bool = False
    # For a difference: each output that differs, the inputs by leaf number, and both results.
    gaps: Sequence[Gap] = ()
    inputs: Mapping[int, Feed] = field(default_factory=dict)
    results: tuple[Sequence[Array], Sequence[Array]] = ((), ())
    # The leaves that those numbers stand for. None are drawn for two sides that are equal by construction.
    leaves: Sequence[Value] = ()
    # On how many inputs both sides ran.
    runs: int = 0
    # Whether they are equal on every input, and not only on samples; and whether they were so to the last bit.
    is_proved: bool = False
    is_exact: bool = False
    # Whether they are proved to be one function of real numbers. Then only rounding and the like rest on samples.
    is_proved_over_reals: bool = False
    # Whether they are proved equal but for a NaN at an operator whose result is then unspecified.
    holds_for_numbers: bool = False
    # Whether they are equal only if 0 and -0 count as one result.
    may_flip_zeros: bool = False
    # For a difference: whether the solver knows all that the two sides compute, and so could prove them equal.
    is_provable: bool = False
    # For a difference: `different` without the input; how that input was drawn, and at which sizes; and the two sides.
    reason: str | None = None
    draw: Draw | None = None
    sizes: Mapping[Symbol, int] = field(default_factory=dict)
    sides: tuple[Exported, Exported] | None = None
    # For whole models: the share of the operators that were compared, and the types of those that were left out.
    share: float = 0.0
    left_out: Sequence[str] = ()
    # Whether some weights were random, since the file does not hold them.
    lacks_weights: bool = False
    # On how many of the user's samples they agree. `runs` then counts only the random inputs.
    samples: int = 0
    # Where they do not: the label of that sample, the inputs by name, and the name of a tensor that differs.
    sample: str | None = None
    named_inputs: Mapping[str, Array] = field(default_factory=dict)
    tensor: str | None = None
    # Whether the difference shows only with onnxruntime's optimisations on.
    is_of_default_session: bool = False

    def but(self, **changes: Any) -> Verdict:
        """A copy with some fields changed. `dataclasses.replace` takes ten times as long, at each site."""
        changed = object.__new__(Verdict)
        vars(changed).update(vars(self), **changes)
        return changed

    @property
    def is_equal(self) -> bool:
        """Whether the two were run, and agreed."""
        return self.different is None and self.unverified is None

    @property
    def has_a_proof(self) -> bool:
        """In either sense."""
        return self.is_proved or self.is_proved_over_reals


PROVED = Verdict(is_proved=True, is_exact=True)

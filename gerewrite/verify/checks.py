"""What the user has asked of the checks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gerewrite.analysis.samples import Sample


@dataclass(frozen=True)
class CheckSettings:
    """How a change to a model is checked."""

    # Whether results are compared on random inputs.
    verify: bool = True
    # Whether a change that claims to keep values, and cannot be checked, has failed.
    required: bool = True
    # The user's own inputs for the whole model, and facts about all its inputs.
    samples: Sequence[Sample] = ()
    assume: Sequence[str] = ()
    seed: int = 0


class DeferredFailure(Exception):
    """A rewrite has failed a check that was put off. The run has to be undone, and made again without putting off."""

    def __init__(self, rewrites: int) -> None:
        # How many came before it.
        self.rewrites = rewrites

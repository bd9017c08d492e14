"""What the checks and the passes know of an operator. Each field is a keyword of its declaration."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gerewrite.ir.traits import Trait
from gerewrite.ops.costs import SizedCall


class CachePorts(NamedTuple):
    """The ports of an attention that is told how much of its cache is in use. Its queries are at port 0."""

    # The cached keys, as [batch, heads, tokens, width].
    past: int
    # For each sequence, the place of its last token; and the length of the longest.
    last_places: int
    total: int
    # What is added to the scores. It has `total` columns.
    bias: int


class Behavior(NamedTuple):
    """What is declared of an operator besides its types. Ports are counted from 0."""

    traits: Trait = Trait.NONE

    # Counts its multiply-adds. Without this it has those of its body, or none.
    macs: Callable[[SizedCall], int] | None = None

    # The values of an operand at which it jumps or bends. The checks aim inputs at them.
    steps_at: tuple[float, ...] = ()
    # The operand at which it gives some result. With that, the checks can aim through it at a later step.
    inverse: Callable[[float], float] | None = None
    # The same for each of two operands, as a function of the result and the other operand.
    inverses: tuple[Callable[[float, float], float], ...] = ()
    # The least and the most that it gives, apart from NaN.
    result_range: tuple[float, float] | None = None
    # What it gives for no elements, if that is negative although it `KEEPS_SIGN`.
    empty_result: float = 0

    # The ports whose elements are sizes, bounds or axes. A portable operator says so with `Sizes` or `Scales`.
    size_ports: tuple[int, ...] = ()
    # The port that has a size or a factor for each axis of the result.
    shape_port: int | None = None
    # The port whose elements divide a size, as the steps of a Slice do.
    period_port: int | None = None
    # The port whose dims from the third on are those of a window.
    kernel_port: int | None = None
    # The port that is added to a product.
    bias_port: int | None = None
    # The port that has the scale of a quantised result. The next one has the zero point.
    scale_port: int | None = None
    # The port at which -inf hides something from a Softmax.
    mask_port: int | None = None
    # The ports at which 0 and -0 give results that differ in more than the sign of a zero.
    signed_zero_ports: tuple[int, ...] = ()
    # The ports that take int32 as well as int64, with the same result, if all of them do.
    int32_ports: tuple[int, ...] = ()
    # The ports at which a float is a size, a bound or an index, and so must not become a float16.
    float32_ports: tuple[int, ...] = ()
    # For the ports that must all have the same batch, the axis at which each has it. The data is at port 0.
    batch_axes: Mapping[int, int] = {}
    # The ports that say how much of a cache is in use. The checks draw lengths for them that fit the cache.
    cache_ports: CachePorts | None = None

    @property
    def has_steps(self) -> bool:
        """Whether it jumps or bends anywhere."""
        return bool(self.steps_at) or Trait.THRESHOLD in self.traits


NOTHING_KNOWN = Behavior()

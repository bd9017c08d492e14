"""The general lowering rules: other ways to write a node that a target refuses.

Each is tried only at such a node, and what it builds is lowered in turn. So a rule need not ask what the target has,
and two rules may undo each other.
"""

from __future__ import annotations

from gerewrite import Pass
from gerewrite_passes.lower import (
    approximations,
    arithmetic,
    einsum,
    fused_attention,
    fused_layers,
    integers,
    layers,
    logic,
    movement,
    quantized,
    ranks,
)

_MODULES = (fused_attention, fused_layers, quantized, arithmetic, logic, movement, layers, einsum, approximations)
# The rules for one operator are tried in the order in which they stand in their file.
_NODE_BY_NODE = [each for module in _MODULES for each in vars(module).values() if isinstance(each, Pass)]
# Merging axes computes sizes, in int64.
RULES: list[Pass] = [*_NODE_BY_NODE, integers.lower_int64_within_bounds, ranks.lower_ranks, integers.lower_int64]

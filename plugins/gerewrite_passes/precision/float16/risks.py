"""Which nodes must stay in float32, and why.

A value that float16 cannot hold is *wide*. The node that makes it and all that read it stay in float32. Some values
are wide by a measurement. Others are so by what they are, whatever the samples show: a sample without padding has
no large number in its mask, and a short one has no large position.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from gerewrite import Graph, Node, Trait, Value, as_scalar, behavior_of, has_trait, is_movable, op
from gerewrite_passes._values import Array, made_by
from gerewrite_passes.precision.float16 import conditioning, constants
from gerewrite_passes.precision.float16.constants import LARGEST, LEAST_NORMAL
from gerewrite_passes.precision.float16.operators import (
    data_ports,
    float_ports,
    is_arithmetic,
    is_bounded,
    is_copy,
    is_named,
    is_neutral,
    is_opaque,
    is_outer_product,
    name_of,
    running_order,
)


class _Kind(enum.Enum):
    """Why float16 cannot hold a value."""

    LARGE = enum.auto()
    # It may be tiny, as a divisor is that an epsilon guards; or it is the reciprocal of such a number.
    DIVISOR = enum.auto()
    # It is a size or a position, or a multiple of one. float16 has every whole number only up to 2,048.
    COUNT = enum.auto()


class _Wide(NamedTuple):
    kind: _Kind
    reason: str


_LARGE_CONSTANT = _Wide(_Kind.LARGE, "a constant, such as a mask's, is too large for float16")
_SMALL_CONSTANT = _Wide(_Kind.DIVISOR, "float16 would round away a constant, such as an epsilon")
_SQUARES = _Wide(_Kind.LARGE, "the squares of a norm may overflow")
_SUM = _Wide(_Kind.LARGE, "a sum or a product of many numbers may overflow")
_GROWTH = _Wide(_Kind.LARGE, "a power or an exponential may overflow")
_COUNT = _Wide(_Kind.COUNT, "sizes, positions and other integers must stay exact")
_ZERO_INPUT = _Wide(_Kind.LARGE, "an input that is 0 on all the samples may be a mask")
_FOREIGN = _Wide(_Kind.LARGE, "an operator that is not portable may give a mask")


def assess(
    graph: Graph, ranges: Mapping[Value, float], headroom: float, keep: Collection[str]
) -> dict[Node, str | None]:
    """Each node that computes in float32, in running order, with the reason why it stays so, or None.

    `ranges` has the largest magnitude of each value that was measured.
    """
    nodes = list(running_order(graph))
    counting = conditioning.before_sizes(nodes)
    before_waves_and_steps = conditioning.before_waves_and_steps(nodes)
    before_poles = conditioning.before_poles(nodes)
    assessor = _Assessor(ranges, headroom, before_poles)
    reasons: dict[Node, str | None] = {}
    for node in nodes:
        reason = assessor.visit(node)
        if is_neutral(node) or node.subgraphs or not float_ports(node):
            continue
        if is_named(node, keep):
            reason = "the option keep asks"
        elif node in counting:
            reason = _COUNT.reason
        reason = reason or _why_unconvertible(node) or _why_unmeasured(node, ranges)
        if reason is None and node in before_waves_and_steps:
            reason = "a sine, a comparison or an operator that is not portable may need every digit"
        if reason is None and node in before_poles:
            reason = "a logarithm, a division or a large factor would magnify the rounding"
        reasons[node] = reason
    # To round a constant on its way to a node that stays would gain nothing, and lose its digits.
    for node in reversed(reasons):
        if reasons[node] is None and node.outputs[0] in assessor.fixed:
            reasons[node] = next(filter(None, (reasons.get(use.node) for use in node.outputs[0].uses)), None)
    return reasons


def _why_unconvertible(node: Node) -> str | None:
    call = node.portable() if is_movable(node) else None
    if call is None or call.op.domain:
        return "it is not known to take float16"
    attributes = constants.float_attributes(node)
    if constants.is_large(attributes) or constants.has_tiny(attributes):
        return "float16 cannot hold an attribute, such as an epsilon"
    if call.attrs.get("reduction", "none") != "none":
        return "runtimes have no scatter that reduces in float16"
    if call.op in (op.Det, op.NonZero):
        return "a determinant may overflow, and a small number may become zero"
    # An operand of unknown dtype may be a float32 that would stay one, and a result one that nothing casts back.
    operands = [port.value for port in node.in_ports]
    if any(value.dtype is None for value in (*operands, *(each for each in node.outputs if each.uses))):
        return "the dtype of an operand or a result is not known"
    # Where a float32 operand is only an exponent or a statistic of other data, runtimes have no kernel for a mix.
    if call.op is not op.Where and node.graph.dialect == "onnx" and operands[0].dtype != np.float32:
        return "it is not known to take float16"
    return None


def _why_unmeasured(node: Node, ranges: Mapping[Value, float]) -> str | None:
    results = [value for value in node.outputs if value.dtype == np.float32 and value.uses]
    computed = results or [port.value for port in float_ports(node) if not port.value.is_const]
    if computed and all(ranges.get(value) for value in computed):
        return None
    return "its values were not measured: it is in a loop, or the samples give it nothing but zeros"


class _Assessor:
    """Follows the wide values through a graph, node by node in running order."""

    def __init__(self, ranges: Mapping[Value, float], headroom: float, before_poles: Collection[Node]) -> None:
        self._ranges = ranges
        self._before_poles = before_poles
        self._headroom = headroom
        self._wide: dict[Value, _Wide] = {}
        # Constants, and copies of them in other shapes.
        self.fixed: set[Value] = set()

    def visit(self, node: Node) -> str | None:
        """Note which of its results are wide. Returns why it must stay in float32, if it must."""
        operands = [port.value for port in data_ports(node)]
        results = [value for value in node.outputs if value.dtype == np.float32]
        copies_constant = is_copy(node) and operands and self.fixed.issuperset(operands)
        if copies_constant or any(value.is_const for value in results):
            self.fixed.update(results)
        wide = (self._passed_on(node, operands) or self._begun(node)) if results else None
        if wide:
            self._wide.update(dict.fromkeys(results, wide))
        causes = [self._wide[value].reason for value in (*results, *operands) if value in self._wide]
        return next(filter(None, (*causes, *map(self._why_out_of_range, (*results, *operands)))), None)

    def _why_out_of_range(self, value: Value) -> str | None:
        largest = self._ranges.get(value, 0)
        if largest > LARGEST:
            return "a value overflows on the samples"
        if largest * self._headroom > LARGEST:
            return f"a value would overflow at {self._headroom:g} times its size on the samples"
        return "a value underflows on the samples" if 0 < largest < LEAST_NORMAL else None

    def _begun(self, node: Node) -> _Wide | None:
        """What a node's result is by the node's own nature."""
        name, result = name_of(node), node.outputs[0]
        call = node.portable()
        if result.is_const:
            return self._of_constant(result, result.const)
        if name == "Data":
            return _ZERO_INPUT if self._ranges.get(result) == 0 else None
        if is_opaque(node) and node.domain:
            return _FOREIGN
        # An attribute may be a fill, a bound or a factor, and then does what a constant would.
        if (name == "ConstantOfShape" or is_arithmetic(node)) and (wide := self._of_attributes(node)):
            return wide
        if constants.is_large(constants.float_attributes(node)):
            return _LARGE_CONSTANT
        if call is not None and name == "Cast":
            source = call.inputs[0].dtype
            return _COUNT if source is not None and source.kind in "iu" and source.itemsize > 1 else None
        if (Trait.REDUCES | Trait.ACCUMULATES) in behavior_of(node).traits:
            return _SUM
        if has_trait(node, Trait.COUNTS):
            return _COUNT
        if name == "ReduceL2":
            return _SQUARES._replace(kind=_Kind.DIVISOR)
        return self._of_growth(node)

    def _of_constant(self, value: Value, array: Array | None) -> _Wide | None:
        if array is None:
            return None
        if constants.is_large(array) and not constants.is_harmless_bias(value, array):
            return _LARGE_CONSTANT
        return _SMALL_CONSTANT if constants.loses_digits(value, array, self._before_poles) else None

    def _of_attributes(self, node: Node) -> _Wide | None:
        call = node.portable(op.ConstantOfShape)
        numbers = constants.float_attributes(node) if call is None else np.asarray(call.attrs["value"])
        return self._of_constant(node.outputs[0], numbers) if numbers.size else None

    def _of_growth(self, node: Node) -> _Wide | None:
        """A power or an exponential is narrow if it would fit with an operand `headroom` times as large."""
        degree, result = _degree(node), node.outputs[0]
        if degree is None:
            return None
        if degree == 2 and any(has_trait(use.node, Trait.REDUCES) for use in result.uses):
            # A few tokens of a language model have activations a hundred times as large as the others'.
            return _SQUARES
        base = node.in_ports[0].value.producer
        if math.isfinite(degree) and degree > 0 and base is not None and is_bounded(base):
            return None
        if result not in self._ranges:
            return _GROWTH
        exponent = math.log(max(self._ranges[result], LEAST_NORMAL))
        if math.isfinite(degree):
            exponent += abs(degree) * math.log(self._headroom)
        else:
            exponent *= self._headroom
        return _GROWTH if exponent > math.log(LARGEST) else None

    def _passed_on(self, node: Node, operands: list[Value]) -> _Wide | None:
        """What a node's result is because an operand is wide."""
        returned = [value for subgraph in node.subgraphs for value in subgraph.outputs]
        if node.graph.parent is not None and any(value in node.outputs for value in node.graph.inputs):
            returned = [port.value for port in float_ports(node.graph.parent)]
        if returned:
            return next((self._wide[value] for value in returned if value in self._wide), None)
        by_kind = {self._wide[value].kind: self._wide[value] for value in operands if value in self._wide}
        if not by_kind or is_bounded(node):
            return None
        steps = {_Kind.LARGE: self._after_large, _Kind.DIVISOR: self._after_divisor, _Kind.COUNT: self._after_count}
        for kind, follow in steps.items():
            if kind in by_kind and (result := follow(node, operands)):
                return by_kind[kind]._replace(kind=result)
        return None

    def _after_large(self, node: Node, operands: list[Value]) -> _Kind | None:
        name = name_of(node)
        is_clamped = name == "Clip" and len(operands) == 3 and not any(each in self._wide for each in operands[1:])
        # A mask may have been fused into a product, as its addend.
        port = behavior_of(node).bias_port
        is_added = port is not None and any(each in self._wide for each in operands[port:])
        if name == "Log" or is_clamped or not (is_added or is_arithmetic(node)):
            return None
        if name in ("Sqrt", "Reciprocal") or (name == "Pow" and abs(as_scalar(operands[-1]) or 1) < 1):
            return _Kind.DIVISOR
        if name == "Div" and (divisor := self._wide.get(operands[-1])) and divisor.kind is _Kind.LARGE:
            # What is divided by its own sum is a share of it.
            return _Kind.DIVISOR if operands[0] in self.fixed else None
        return _Kind.LARGE

    def _after_divisor(self, node: Node, operands: list[Value]) -> _Kind | None:
        """It ends where it meets the data that it scales."""
        has_data = any(value not in self._wide and value not in self.fixed for value in operands)
        has_epsilon = any(value in self.fixed and value in self._wide for value in operands)
        is_guard = has_epsilon and name_of(node) in ("Add", "Clip", "Max")
        if name_of(node) == "Log" or not is_arithmetic(node):
            return None
        return _Kind.DIVISOR if is_guard or not has_data else None

    def _after_count(self, node: Node, operands: list[Value]) -> _Kind | None:
        """It ends where it meets data. The angles of a rotary embedding are an outer product of positions."""
        name = name_of(node)
        if name in ("Log", "Sqrt") or any(value not in self._wide and value not in self.fixed for value in operands):
            return None
        return _Kind.COUNT if name == "Einsum" or is_outer_product(node) or is_arithmetic(node) else None


def _degree(node: Node) -> float | None:
    """The power to which a node raises its operand: infinity for an exponential, and None if it does not grow."""
    if has_trait(node, Trait.EXPONENTIAL):
        return math.inf
    if (product := made_by(node.outputs[0], op.Mul)) and product.inputs[0] is product.inputs[1]:
        return 2
    if power := made_by(node.outputs[0], op.Pow):
        exponent = as_scalar(power.inputs[1])
        if exponent is None:
            return math.inf
        return None if 0 <= exponent <= 1 else exponent
    return None

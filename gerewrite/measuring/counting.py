"""The multiply-adds and the bytes of one execution of a node."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gerewrite.dialects.ge.costs import macs_by_descs
from gerewrite.dialects.namespace import behavior_of, has_trait
from gerewrite.dialects.onnx.tensors import bits_of
from gerewrite.ir.dims import Shape
from gerewrite.ir.internals import attrs_of, dialect_of, facts_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops.behavior import Behavior
from gerewrite.ops.calls import MALFORMED
from gerewrite.ops.costs import SizedCall, UncountableError
from gerewrite.ops.custom import CustomOp
from gerewrite.ops.declaration import NATIVES, ONNX
from gerewrite.verify import regions
from gerewrite.verify.exporting import UnverifiableError, draft

ShapeOf = Callable[[Value], Shape | None]


def inferred_shape(value: Value) -> Shape | None:
    """The `ShapeOf` that needs no run."""
    return value.shape


def macs_of(node: Node, shape_of: ShapeOf = inferred_shape) -> int:
    """Without those of its subgraphs. Raises `UncountableError`."""
    dialect = dialect_of(node.graph)
    recognized = dialect.recognize(node)
    if node.subgraphs and not node.domain:
        return 0
    if recognized is not None and not isinstance(recognized[0], CustomOp):
        operator, call = recognized
        return _count(operator.behavior, node, call.inputs, call.attrs, shape_of)
    if (custom := dialect.custom_operator(node)) is not None and not custom.has_body:
        raise UncountableError("its operator has no body")
    if custom is not None or dialect.meaning(node) is not None:
        with contextlib.suppress(UnverifiableError):
            return _macs_of_body(node, shape_of)
    if dialect.name == "onnx":
        return _count(_declared(node), node, inputs_of(node), attrs_of(node), shape_of)
    with contextlib.suppress(*MALFORMED):
        if (macs := macs_by_descs(node)) is not None:
            return macs
    # Without operands there is nothing to multiply, as in an event. Nor has any form of an Add or a Cast products.
    behavior = behavior_of(node)
    if not any(inputs_of(node)) or (behavior.traits and not behavior.macs):
        return 0
    raise UncountableError("its operator is not known")


def _declared(node: Node) -> Behavior:
    """Unlike `behavior_of`, this does not take one of onnxruntime's operators for its namesake in the standard."""
    if not node.domain and dialect_of(node.graph).definition(node) is not None:
        return behavior_of(node)
    if (native := NATIVES.get((node.domain or ONNX, node.type))) is None:
        raise UncountableError("its operator is not known")
    return native.behavior


def _count(
    behavior: Behavior, node: Node, operands: Sequence[Value | None], attrs: Mapping[str, Any], shape_of: ShapeOf
) -> int:
    if behavior.macs is None:
        return 0
    inputs = {port: shape_of(value) for port, value in enumerate(operands) if value is not None}
    try:
        return behavior.macs(SizedCall(attrs, inputs, [shape_of(value) for value in node.outputs]))
    except MALFORMED:
        raise UncountableError("its operands do not fit its operator") from None


def _macs_of_body(node: Node, shape_of: ShapeOf) -> int:
    """Those of the ONNX nodes that the checks would run for it."""
    region = regions.collect(node.outputs[:1], lambda each: each is node)
    facts = [facts_of(leaf)._replace(shape=shape_of(leaf)) for leaf in region.leaves]
    body = draft(region, {leaf: number for number, leaf in enumerate(region.leaves)}, facts).graph
    return sum(macs_of(inner) for inner in body.get_all_nodes() if inner.is_operator)


def bytes_of(node: Node, shape_of: ShapeOf) -> int | None:
    """What it reads and writes, weights included; None if a size is not known. Subgraphs are left out here too."""
    if node.subgraphs:
        return 0
    operands = [value for value in inputs_of(node) if value is not None]
    results = [value for value in node.outputs if value.is_read or not value.index]
    tensors = [(value.dtype, shape_of(value)) for value in (*operands, *results)]
    if has_trait(node, Trait.READS_SHAPE):
        del tensors[: len(operands)]
    elif operands and (has_trait(node, Trait.LOOKS_UP) or node.type == "GatherBlockQuantized"):
        # Of a table, only what is taken is read.
        tensors[0] = operands[0].dtype, shape_of(results[0])
    total = 0
    for dtype, shape in tensors:
        sizes = [dim for dim in shape or () if isinstance(dim, int)]
        if dtype is None or shape is None or len(sizes) < len(shape):
            return None
        total += -(-math.prod(sizes) * bits_of(dtype) // 8)
    return total

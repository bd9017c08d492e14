"""Whether anything can tell 0 from -0 in a value. They compare equal, but 1 / 0 and 1 / -0 are far apart."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gerewrite.dialects.namespace import behavior_of, has_trait
from gerewrite.ir.desc import Array, is_float
from gerewrite.ir.internals import definition_of, dialect_of, inputs_of, readers_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value

# A sign that is handed on through more values than this is taken to matter.
_MAX_FOLLOWED = 4096


def sign_of_zero_matters(value: Value) -> bool:
    """Whether a 0 in place of a -0 may change more than the sign of a zero in the model's results, as in a divisor."""
    seen, stack = {value}, [value]
    while stack:
        current = stack.pop()
        if current.dtype is not None and not is_float(current.dtype):
            continue
        for reader, _ in readers_of(current):
            results = _bearing_the_sign(reader, current)
            if results is None or len(seen) > _MAX_FOLLOWED:
                return True
            stack += [result for result in results if result not in seen]
            seen.update(results)
    return False


def _bearing_the_sign(node: Node, operand: Value) -> Sequence[Value] | None:
    """The values in whose zeros the sign of the operand's may show. None if it may show in other ways."""
    owner = node.graph.parent if node.is_output else node
    if owner is None:
        return ()
    if owner.subgraphs:
        return [*owner.outputs, *(value for subgraph in owner.subgraphs for value in subgraph.inputs)]
    call = None if node.graph.dialect == "onnx" else node.portable()
    if call is None and not _is_known(node):
        return None
    name, inputs = (node.type, inputs_of(node)) if call is None else (call.op.name, call.inputs)
    ports = [port for port, value in enumerate(inputs) if value is operand]
    is_text = any(value.dtype == object for value in node.outputs)
    if is_text or any(port in behavior_of(node).signed_zero_ports for port in ports):
        return None
    others = [value for value in inputs if value is not operand]
    if name == "Pow" and 0 in ports:
        return _of_power(node, others[0].const if others and others[0] else None)
    return () if has_trait(node, Trait.IGNORES_ZERO_SIGN) or _is_absorbed(name, others) else node.outputs


def _is_known(node: Node) -> bool:
    dialect = dialect_of(node.graph)
    if dialect.name == "onnx":
        return node.domain in ("", "com.microsoft") and definition_of(node) is None
    return dialect.meaning(node) is not None


def _of_power(node: Node, exponent: Array | None) -> Sequence[Value] | None:
    if exponent is None:
        return None
    if (exponent % 2 == 0).all():
        return ()
    return node.outputs if (exponent > 0).all() else None


def _is_absorbed(name: str, others: Sequence[Value | None]) -> bool:
    """Whether the other operands leave no trace of the sign, as in x * x, x + 1 and max(x, 1e-9)."""
    if name == "Mul":
        return not others
    if name not in ("Add", "Sub", "Max", "Clip") or not others or others[0] is None:
        return False
    constant = others[0].const
    if constant is None:
        return False
    if name == "Add":
        return not (np.signbit(constant) & (constant == 0)).any()
    return bool((constant != 0).all() if name == "Sub" else (constant > 0).all())

"""A plugin of 200 rules that the chain does not match."""

from itertools import islice, product
from typing import Any

from gerewrite import Pass, Value, hookimpl, op, rule

UNARY = (op.Relu, op.Sigmoid, op.Tanh, op.Exp, op.Log, op.Sqrt, op.Abs, op.Neg, op.Erf, op.Floor)
BINARY = (op.Add, op.Mul)


def idle(name: str, binary: Any, outer: Any, inner: Any) -> Pass:
    """Half of them end in Add, as the chain's own rule does."""

    def swap(x: Value, y: Value) -> Any:
        return binary(y, outer(inner(x)))

    swap.__name__ = name
    return rule(lambda x, y: binary(outer(inner(x)), y))(swap)


@hookimpl
def run_stage_passes() -> dict[str, list[Pass]]:
    """At the stage of the chain's rule, so that they run together."""
    rules = [idle(f"idle_{number}", *each) for number, each in enumerate(islice(product(BINARY, UNARY, UNARY), 200))]
    return {"PrepareAfterPrepareOptimize": rules}

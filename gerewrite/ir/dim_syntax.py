"""Reads arithmetic on sizes, such as `past + seq`, as files and users write it."""

from __future__ import annotations

import ast
import keyword
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# A name that can stand in an expression without quotes.
PLAIN_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*")
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
Functions = Mapping[str, Callable[[Any, Any], Any]]


class NotArithmeticError(Exception):
    """The text is something else than arithmetic on names and whole numbers."""


def parse(text: str) -> ast.expr:
    """The syntax tree of an expression. Nothing in it is run."""
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise NotArithmeticError from None


def with_odd_names_quoted(text: str, names: Sequence[str]) -> str:
    """Let `batch size>=1` be written for a dim that is called `batch size`."""
    odd = sorted(
        (name for name in names if keyword.iskeyword(name) or not PLAIN_NAME.fullmatch(name)), key=len, reverse=True
    )
    if not odd:
        return text
    return re.sub(rf"(?<![\w'\"])({'|'.join(map(re.escape, odd))})(?![\w'\"])", lambda found: repr(found[0]), text)


def compute(tree: ast.expr, size_named: Callable[[str], Any], functions: Functions) -> Any:
    """Work the expression out, with `size_named` for each name, bare or in quotes."""

    def of(part: ast.expr) -> Any:
        return compute(part, size_named, functions)

    match tree:
        case ast.Constant(value=int(number)) if not isinstance(number, bool):
            return number
        case ast.Constant(value=str(name)):
            return size_named(name)
        case ast.Name() | ast.Attribute() if PLAIN_NAME.fullmatch(name := ast.unparse(tree)):
            return size_named(name)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -of(operand)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            try:
                return _OPERATORS[type(sign)](of(left), of(right))
            except ZeroDivisionError:
                raise NotArithmeticError from None
        case ast.Call(func=ast.Name(id=function), args=[left, right], keywords=[]) if function.lower() in functions:
            return functions[function.lower()](of(left), of(right))
    raise NotArithmeticError

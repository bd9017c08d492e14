"""The kinds and the defaults of attributes, as headers and msopgen's JSON write them."""

from __future__ import annotations

import ast
import re
import warnings
from collections.abc import Mapping

from gerewrite.dialects.ge import attributes, descs
from gerewrite.dialects.ge.prototypes.catalog import Default


class UnreadableError(ValueError):
    """A part of one declaration cannot be understood. The message says which."""


# By the name in lower case and without underscores: headers have `ListInt`, and JSON has `list_int` or `listInt`.
_ITEM_KINDS = {
    "int": "i", "float": "f", "bool": "b", "string": "s", "str": "s", "ascendstring": "s",
    "type": "dt", "tensor": "t", "bytes": "bt",
}  # fmt: skip
_KINDS = {
    **_ITEM_KINDS,
    **{f"list{name}": f"[{kind}]" for name, kind in _ITEM_KINDS.items()},
    "listlistint": "list_list_int",
    "listlistfloat": "list_list_float",
    "namedattrs": "func",
    "listnamedattrs": "[na]",
}
_DTYPE_ALIASES = {
    "FLOAT32": "FLOAT", "FP32": "FLOAT", "FP16": "FLOAT16", "HALF": "FLOAT16", "BFLOAT16": "BF16", "FLOAT64": "DOUBLE",
}  # fmt: skip
_CONSTANTS: dict[str, object] = {
    "true": True, "false": False, "UNKNOWN_DIM": -1, "UNKNOWN_SHAPE": [-1], "UNKNOWN_RANK": [-2],
    "INT_MAX": 2**31 - 1, "INT32_MAX": 2**31 - 1, "INT32_MIN": -(2**31), "INT64_MAX": 2**63 - 1, "INT64_MIN": -(2**63),
}  # fmt: skip
_CPP_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\]|\\.)*")
      | (?P<scope>(?:\w+\s*)?::)
      | (?P<name>[A-Za-z_]\w*)
      | (?P<number>0[xX][0-9a-fA-F]+|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)[fFuUlL]*
      | [{}\n]""",
    re.VERBOSE,
)
_PUNCTUATION = {"{": "[", "}": "]", "\n": " "}


def kind_named(name: str) -> str:
    """The kind of attribute that a declaration calls `name`."""
    kind = _KINDS.get(name.replace("_", "").lower())
    if kind is None:
        raise UnreadableError(f"{name!r} is no kind of attribute")
    return kind


def parse_default(text: str, kind: str, constants: Mapping[str, str]) -> Default:
    """The value of a C++ initialiser. `constants` has the text of each name that the file defines."""
    try:
        return as_kind(_evaluate_text(text, constants), kind)
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError):
        raise UnreadableError(f"{text.strip()[:40]!r} is no value of its kind") from None


def as_kind(value: object, kind: str) -> Default:
    """Convert a value as C++ would: 0 is a Bool, 1 a Float, and a dtype's number a Type."""
    item_kind = attributes.item_kind(kind)
    if item_kind is not None:
        if not isinstance(value, list):
            raise UnreadableError(f"{value!r:.40} is no list")
        return [as_kind(item, item_kind) for item in value]
    match kind, value:
        case "s" | "bt", str(text):
            return text
        case "dt", str(name):
            return as_kind(_dtype_number(name), kind)
        case "dt", int(number):
            return descs.API_DTYPES.get(number, number)
        case "i", int() | float() if abs(value) <= 2**63:
            return int(value)
        case "f", int() | float():
            return float(value)
        case "b", int():
            return bool(value)
    raise UnreadableError(f"{value!r:.40} is no value of its kind")


def _evaluate_text(text: str, constants: Mapping[str, str]) -> object:
    """Initialisers are nearly Python already, so they are adjusted and given to its parser. Nothing is executed."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(_CPP_TOKEN.sub(_python_token, text).strip(), mode="eval")
    return _evaluate(tree.body, constants)


def _python_token(token: re.Match[str]) -> str:
    if token["scope"]:
        return ""
    return token["number"] or _PUNCTUATION.get(token[0], token[0])


def _evaluate(expression: ast.expr, constants: Mapping[str, str]) -> object:
    match expression:
        case ast.Constant(value):
            return value
        case ast.List(items):
            return [_evaluate(item, constants) for item in items]
        case ast.Name(name) if name in constants:
            others = {key: text for key, text in constants.items() if key != name}
            return _evaluate_text(constants[name], others)
        case ast.Name(name):
            return _CONSTANTS[name] if name in _CONSTANTS else _dtype_number(name)
        case ast.UnaryOp(ast.UAdd(), operand):
            return _number(operand, constants)
        case ast.UnaryOp(ast.USub(), operand):
            return -_number(operand, constants)
        case ast.BinOp(left, operator, right):
            return _arithmetic(_number(left, constants), operator, _number(right, constants))
    raise UnreadableError("it is no constant")


def _number(expression: ast.expr, constants: Mapping[str, str]) -> int | float:
    value = _evaluate(expression, constants)
    if not isinstance(value, int | float):
        raise UnreadableError("it is no number")
    return value


def _arithmetic(left: int | float, operator: ast.operator, right: int | float) -> int | float:
    match operator:
        case ast.Add():
            return left + right
        case ast.Sub():
            return left - right
        case ast.Mult():
            return left * right
        case ast.Div() if isinstance(left, int) and isinstance(right, int):
            return int(left / right)
        case ast.Div():
            return left / right
    raise UnreadableError("it is no constant")


def _dtype_number(name: str) -> int:
    bare = name.upper().removeprefix("DT_")
    number = descs.API_NUMBERS.get(f"DT_{_DTYPE_ALIASES.get(bare, bare)}")
    if number is None:
        raise UnreadableError(f"{name!r:.40} is no dtype")
    return number

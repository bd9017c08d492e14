"""Reads the `REG_OP` declarations of a C++ header.

The compiler never sees the types of a port, so real headers have every kind of typo there, unmatched braces among
them. Only parentheses are balanced here, and of a port only the name is read.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from gerewrite.dialects.ge.prototypes.catalog import Default, Prototype
from gerewrite.dialects.ge.prototypes.prototype_attributes import UnreadableError, kind_named, parse_default
from gerewrite.errors import GerewriteWarning
from gerewrite.ops.portable import Port

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_CONTINUED_LINES = re.compile(r"^(?:.*\\\n)+.*", re.MULTILINE)
_STRING_OR_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)")
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)[ \t]*(.*)", re.MULTILINE)
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"', re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)[ \t]+(\S.*)", re.MULTILINE)
_CONSTANT = re.compile(r"\bconst(?:expr)?[ \t][^;=\n]*?\b(\w+)[ \t]*=([^;\n]+);")
_START = re.compile(r"\bREG_OP\s*\(")
_OPERATOR = re.compile(r"\s*(\w+)\s*\)")
_MACRO = re.compile(r"\s*\.\s*(\w+)\s*\(")
_PARENTHESIS = re.compile(rf"{_STRING}|[()]")
_PORT = re.compile(r"\s*(\w+)")
_ATTRIBUTE = re.compile(r"\s*(\w+)\s*,\s*(\w+)\s*(?:,(.*))?", re.DOTALL)


def read(text: str, path: Path) -> Iterator[tuple[str, Prototype | None]]:
    """Each declaration's operator and prototype. For one that cannot be read there is a warning, and None."""
    code = _without_comments(text)
    constants = dict([*_DEFINE.findall(code), *_CONSTANT.findall(code)])
    preamble, *declarations = _START.split(_without_directives(code))
    line = 1 + preamble.count("\n")
    for declaration in declarations:
        opening = _OPERATOR.match(declaration)
        name = opening[1] if opening else "a REG_OP"
        where = f"{path}: line {line}: {name}"
        line += declaration.count("\n")
        try:
            if opening is None:
                raise UnreadableError("it has no name")
            prototype = _prototype(declaration[opening.end() :], constants, where)
        except UnreadableError as error:
            warnings.warn(f"{where} is skipped: {error}", GerewriteWarning, 2)
            prototype = None
        yield name, prototype


def included_names(text: str) -> list[str]:
    """The files that a header includes by a name in quotes."""
    return _INCLUDE.findall(_without_comments(text))


def _without_comments(text: str) -> str:
    """Join continued lines and drop comments. The rest stays on its lines, so that warnings can name them."""

    def joined(lines: re.Match[str]) -> str:
        return lines[0].replace("\\\n", "") + _line_ends(lines[0])

    def string_or_gap(found: re.Match[str]) -> str:
        return found[1] or " " + _line_ends(found[0])

    return _STRING_OR_COMMENT.sub(string_or_gap, _CONTINUED_LINES.sub(joined, text))


def _line_ends(text: str) -> str:
    return "\n" * text.count("\n")


def _without_directives(code: str) -> str:
    """Drop the preprocessor's lines, and what `#if 0` disables. Every other condition is taken to hold."""
    kept, position = [], 0
    # How many conditionals are open since the `#if 0`, itself included.
    disabled_depth = 0
    for directive in _DIRECTIVE.finditer(code):
        before = code[position : directive.start()]
        kept.append(_line_ends(before) if disabled_depth else before)
        position = directive.end()
        word, condition = directive[1], directive[2].strip()
        if not disabled_depth:
            disabled_depth = int((word, condition) == ("if", "0"))
        elif word.startswith("if"):
            disabled_depth += 1
        elif word == "endif" or (word in ("else", "elif") and disabled_depth == 1):
            disabled_depth -= 1
    return "".join(kept) + code[position:]


def _prototype(chain: str, constants: Mapping[str, str], where: str) -> Prototype:
    inputs: list[Port] = []
    outputs: list[Port] = []
    subgraphs: list[Port] = []
    kinds: dict[str, str] = {}
    defaults: dict[str, Default] = {}
    required: list[str] = []
    for macro, arguments in _macros(chain):
        match macro:
            case "INPUT" | "OPTIONAL_INPUT" | "DYNAMIC_INPUT":
                inputs.append(_port(macro, arguments))
            case "OUTPUT" | "DYNAMIC_OUTPUT":
                outputs.append(_port(macro, arguments))
            case "GRAPH" | "DYNAMIC_GRAPH":
                subgraphs.append(_port(macro, arguments))
            case "REQUIRED_ATTR":
                name, kind, _ = _attribute(arguments)
                kinds[name] = kind
                required.append(name)
            case "ATTR":
                name, kind, initialiser = _attribute(arguments)
                kinds[name] = kind
                # The default of a tensor is an empty one, which stands for none.
                if kind not in ("t", "func"):
                    try:
                        defaults[name] = parse_default(initialiser, kind, constants)
                    except UnreadableError as error:
                        warnings.warn(f"{where}: the default of {name} is unknown: {error}", GerewriteWarning, 2)
            case "DATATYPE":
                pass
            case _:
                raise UnreadableError(f"{macro} is no macro of a prototype")
    return Prototype(tuple(inputs), tuple(outputs), tuple(subgraphs), kinds, defaults, tuple(required))


def _macros(chain: str) -> Iterator[tuple[str, str]]:
    """The name and the text of the arguments of each `.MACRO(...)` before the closing one."""
    position = 0
    while opening := _MACRO.match(chain, position):
        if opening[1] == "OP_END_FACTORY_REG":
            return
        position = _after_parentheses(chain, opening)
        yield opening[1], chain[opening.end() : position - 1]
    found = chain[position:].strip().partition("\n")[0]
    raise UnreadableError(f"expected a macro or OP_END_FACTORY_REG, not {found[:40]!r}")


def _after_parentheses(chain: str, opening: re.Match[str]) -> int:
    depth = 1
    for mark in _PARENTHESIS.finditer(chain, opening.end()):
        if mark[0] == "(":
            depth += 1
        elif mark[0] == ")":
            depth -= 1
        if not depth:
            return mark.end()
    raise UnreadableError(f"the parenthesis of an {opening[1]} is never closed")


def _port(macro: str, arguments: str) -> Port:
    name = _PORT.match(arguments)
    if name is None:
        raise UnreadableError(f"an {macro} has no name")
    return Port(name[1], optional=macro.startswith("OPTIONAL_"), variadic=macro.startswith("DYNAMIC_"))


def _attribute(arguments: str) -> tuple[str, str, str]:
    """The name, the kind and the text of the default."""
    parts = _ATTRIBUTE.fullmatch(arguments)
    if parts is None:
        raise UnreadableError(f"{arguments.strip()[:40]!r} is not an attribute's name and kind")
    return parts[1], kind_named(parts[2]), parts[3] or ""

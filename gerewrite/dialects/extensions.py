"""Lets a plugin add readers and writers to a dialect's table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from gerewrite import registrations
from gerewrite.dialects.namespace import table_of
from gerewrite.dialects.table import PluginWriter, Speller, Table
from gerewrite.errors import PluginError
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Call, Operator
from gerewrite.ir.value import Value
from gerewrite.ops.portable import Portable

Reader = TypeVar("Reader", bound=Callable[[Node], "tuple[Sequence[Value | None], Mapping[str, Any]] | None"])
Writer = TypeVar("Writer", bound=Callable[..., Any])


def reads(op: Operator, native: Operator) -> Callable[[Reader], Reader]:
    """Teach gerewrite that nodes of `native` can be instances of the portable or custom `op`.

    The decorated function takes such a node, and returns `op`'s inputs and attributes, or None.
    """
    table, portable = _table(native.dialect), _portable(op)

    def register(function: Reader) -> Reader:
        def read(node: Node) -> Call | None:
            found = function(node)
            return None if found is None else Call(list(found[0]), found[1])

        registrations.add(function, lambda: table.add_plugin_reader(portable, native, read))
        return function

    return register


def writes(op: Operator, dialect: str) -> Callable[[Writer], Writer]:
    """Teach gerewrite how to write `op` in a dialect.

    The decorated function takes `op`'s inputs and all its attributes, and builds native operators.
    """
    table, portable = _table(dialect), _portable(op)

    def register(function: Writer) -> Writer:
        writer: Speller = PluginWriter(function)
        registrations.add(function, lambda: registrations.assign(table.writers, portable, writer))
        return function

    return register


def _table(dialect: str | None) -> Table:
    if dialect not in ("onnx", "ge"):
        raise PluginError("a reader or a writer is for op.onnx.X or op.ge.X, in the dialect 'onnx' or 'ge'")
    return table_of(dialect)


def _portable(op: Operator) -> Portable:
    if not isinstance(op, Portable):
        raise PluginError(f"{op!r} is native already; only a portable or custom operator has readers and writers")
    return op

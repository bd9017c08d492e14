"""A dialect's table of spellings, and the part of a dialect that only consults it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gerewrite.dialects import blame, bodies
from gerewrite.dialects.declarations import Declarations
from gerewrite.errors import SpellingError
from gerewrite.ir import edits
from gerewrite.ir.attrs import freeze
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import DType, Facts
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Call, Operator, building
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS, abstract
from gerewrite.ops.calls import MALFORMED, infer_call, literals, plain_attrs
from gerewrite.ops.custom import CustomOp
from gerewrite.ops.portable import Portable

# Gives a node's portable inputs and attributes (defaults may be left out), or None if it has none.
Reader = Callable[[Node], "Call | None"]
# Takes a builder, then the inputs, then every attribute by keyword; gives the output or outputs.
Speller = Callable[..., "Value | Sequence[Value]"]


@dataclass
class Table:
    """How each portable operator is recognised and written in one dialect."""

    declarations: Declarations
    readers: dict[str, dict[Portable, Reader]] = field(default_factory=dict)
    types: dict[Portable, dict[str, None]] = field(default_factory=dict)
    writers: dict[Portable, Speller] = field(default_factory=dict)
    # Readings that only rules and inference use, as `graph.find(op.Mul)` should not return a Square.
    indirect: set[tuple[str, Portable]] = field(default_factory=set)

    # Native operators outside the default domain that a plugin has added readers for.
    foreign: set[tuple[str, str]] = field(default_factory=set)

    def reads(self, op: str | Portable, types: str, *, indirect: bool = False) -> Callable[[Reader], Reader]:
        """Register the decorated function as the reader of `op` for each native type in `types`."""
        operator = OPERATORS[op] if isinstance(op, str) else op

        def register(reader: Reader) -> Reader:
            for type in types.split():
                self.readers.setdefault(type, {})[operator] = reader
                self.types.setdefault(operator, {})[type] = None
                if indirect:
                    self.indirect.add((type, operator))
            return reader

        return register

    def writes(self, op: str | Portable) -> Callable[[Speller], Speller]:
        """Register the decorated function as the writer of `op`."""

        def register(writer: Speller) -> Speller:
            self.writers[OPERATORS[op] if isinstance(op, str) else op] = writer
            return writer

        return register


def constant_ints(value: Value | None) -> list[int] | None:
    """The elements of a constant integer input, flat."""
    array = None if value is None else value.const
    return None if array is None or array.dtype.kind not in "iu" else array.ravel().tolist()


_NO_READERS: Mapping[Portable, Reader] = {}


class TableDialect:
    """What both dialects do alike."""

    name: str
    table: Table
    # Whether this is the dialect of a throwaway graph.
    is_scratch = False

    def native_types(self, op: Operator, *, indirect: bool = False) -> Iterable[str]:
        """The node types that can be instances of `op`."""
        if not isinstance(op, Portable):
            return (op.name,) if op.dialect == self.name else ()
        types = [type for type in self.table.types.get(op, ()) if indirect or (type, op) not in self.table.indirect]
        return [op.name, *types] if op.domain and op.name not in types else types

    def view(self, node: Node, op: Operator) -> Call | None:
        """The node as a call of `op`, with one input per port and every attribute, if it is one."""
        if not isinstance(op, Portable):
            is_instance = op.dialect == self.name and node.type == op.name and self._in_domain(node, op.domain)
            return Call(node.operands, node.frozen_attrs()) if is_instance else None
        if op.domain and (node.domain, node.type) == (op.domain, op.name):
            reader: Reader | None = _read_custom
            if not all(op.knows(name) or self.table.declarations.is_note(node, name) for name in node.frozen_attrs()):
                return None
            # A GE file holds no body, so the plugin that asks for the operator supplies its meaning.
            if node.definition is None and self.name == "ge":
                edits.define_new_node(node, op)
        elif (
            (reader := self.table.readers.get(node.type, _NO_READERS).get(op)) is None
            or not (self._is_readable(node, op) or (node.domain and (node.domain, node.type) in self.table.foreign))
            or (not op.domain and self.is_opaque(node))
        ):
            return None
        try:
            call = None if reader is None else reader(node)
            if call is None:
                return None
            inputs = call.inputs
            if len(inputs) != len(op.ports) and not op.variadic:
                if any(value is not None for value in inputs[len(op.ports) :]):
                    return None
                inputs = [*inputs, *[None] * len(op.ports)][: len(op.ports)]
            return Call(inputs, op.complete(inputs, call.attrs) if op.defaults or op.domain else call.attrs)
        except MALFORMED:
            return None

    def is_opaque(self, node: Node) -> bool:
        """Whether the node has an attribute that its declaration does not know, so that its meaning is unknown."""
        return self.table.declarations.has_unknown_attribute(node)

    def forget_types(self) -> None:
        """Drop whatever inference has cached."""

    def annotation(self, node: Node, key: str) -> Any:
        """A note for the compiler, or None."""
        if node.held_attrs is None and key not in node.source.attr:
            return None
        return node.frozen_attrs().get(key)

    def meaning(self, node: Node) -> Callable[..., Any] | None:
        """A function of the node and its operands that computes it in portable operators."""
        return None

    def lift(self, node: Node) -> tuple[Portable, Call] | None:
        """The node as a call of some portable operator, with all required inputs connected."""
        for op in (node.definition,) if node.definition else self.table.readers.get(node.type, ()):
            if (call := self.view(node, op)) is not None and is_wired(op, call):
                return op, call
        return None

    def spell(
        self, builder: GraphBuilder, op: Operator, args: Sequence[Any], attrs: Mapping[str, Any]
    ) -> Sequence[Value]:
        """Add the nodes that compute `op`, and return its outputs."""
        if not isinstance(op, Portable):
            if op.dialect != self.name:
                raise SpellingError(f"{op!r} cannot go into a graph of the {self.name} dialect")
            inputs = literals(args, lambda index: self._literal_dtype(op, index), builder.const)
            return self._native(builder, op, inputs, {key: freeze(value) for key, value in attrs.items()}).outputs
        writer = self.table.writers.get(op)
        if isinstance(op, CustomOp) and (writer is None or self.is_scratch):
            writer = functools.partial(self._custom, op)
        if writer is None:
            raise SpellingError(f"{op!r} has no spelling in the {self.name} dialect")
        operands, given = op.bind(args, attrs)
        if args:
            op.require_operands(operands)
        inputs = literals(operands, lambda index: op.port(index).dtype, builder.const)
        result = writer(builder, *inputs, **op.complete(inputs, plain_attrs(op, given)))
        return (result,) if isinstance(result, Value) else result

    def infer_lifted(self, node: Node, inputs: Sequence[Facts | None]) -> Sequence[Facts] | None:
        """Infer through the portable operator that the node is, if it is one."""
        lifted = self.lift(node)
        if lifted is None:
            return None
        op, call = lifted
        if call.inputs is not node.operands:
            known = dict(zip(node.operands, inputs, strict=True))
            inputs = [None if value is None else known.get(value) or value.facts() for value in call.inputs]
        if isinstance(op, CustomOp):
            return bodies.infer(node.graph.state.dialect, op, inputs, call.attrs, node.label)
        try:
            return infer_call(op, inputs, call.attrs)
        except Exception as error:
            return blame.unknown_or_raise(error, node, self.table.declarations)

    def infer_by_meaning(self, node: Node, inputs: Sequence[Facts | None]) -> Sequence[Facts]:
        """Infer by running the node's meaning on types alone. Nothing, if it has no meaning that applies."""
        meaning = self.meaning(node)
        if meaning is None or not inputs:
            return ()
        try:
            return abstract.run(functools.partial(meaning, node), inputs)
        except Exception as error:
            return blame.unknown_or_raise(error, node, self.table.declarations)

    def _custom(self, op: CustomOp, builder: GraphBuilder, /, *inputs: Value | None, **attrs: Any) -> Sequence[Value]:
        if self.is_scratch and op.has_body:
            with building(builder):
                return op.body(inputs, attrs)
        node = bodies.add(builder, op, list(inputs), attrs)
        self._added_custom(node)
        return node.outputs

    def _added_custom(self, node: Node) -> None:
        raise NotImplementedError

    def _in_domain(self, node: Node, domain: str) -> bool:
        return True

    def _is_readable(self, node: Node, op: Portable) -> bool:
        raise NotImplementedError

    def _literal_dtype(self, op: Operator, index: int) -> DType | None:
        raise NotImplementedError

    def _native(self, builder: GraphBuilder, op: Operator, inputs: list[Value | None], attrs: dict[str, Any]) -> Node:
        raise NotImplementedError


def _read_custom(node: Node) -> Call:
    return Call(node.operands, node.frozen_attrs())


def is_wired(op: Portable, call: Call) -> bool:
    """Whether every required input of the call is connected."""
    if None not in call.inputs:
        return bool(call.inputs) or not op.ports
    return all(value is not None or op.port(index).optional for index, value in enumerate(call.inputs))

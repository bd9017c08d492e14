"""A dialect's table of readers and writers, and the part of a dialect that only consults it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from gerewrite import registrations
from gerewrite.dialects import blame, bodies
from gerewrite.dialects.declarations import Declarations
from gerewrite.errors import SpellingError
from gerewrite.ir import forms
from gerewrite.ir.attrs import freeze, plain
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import DType, Facts
from gerewrite.ir.inference_context import NamedSizes
from gerewrite.ir.internals import attrs_of, definition_of, dialect_of, facts_of, inputs_of
from gerewrite.ir.memo import Memo, note_surroundings_read
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Call, Operator, building
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS, abstract
from gerewrite.ops.calls import MALFORMED, infer_call, literals, plain_attrs, with_scales
from gerewrite.ops.custom import DECLARED, CustomOp
from gerewrite.ops.portable import Inapplicable, Portable

# Gives a node's portable inputs and attributes (defaults may be left out), or None if it has none.
Reader = Callable[[Node], "Call | None"]
# Takes a builder, then the inputs, then every attribute by keyword; gives the output or outputs.
Speller = Callable[..., "Value | Sequence[Value]"]


@dataclass(frozen=True)
class PluginWriter:
    """A plugin's function that writes an operator. It builds with `op.X(...)`, so it is not given the builder."""

    function: Callable[..., Any]

    def __call__(self, builder: GraphBuilder, /, *inputs: Value | None, **attrs: Any) -> Any:
        with building(builder):
            return self.function(*inputs, **plain(attrs))


@dataclass
class Table:
    """How each portable operator is recognised and written in one dialect."""

    declarations: Declarations
    # By the domain and the type of a node.
    readers: dict[tuple[str, str], dict[Portable, Reader]] = field(default_factory=dict)
    types: dict[Portable, dict[str, None]] = field(default_factory=dict)
    writers: dict[Portable, Speller] = field(default_factory=dict)
    # Readings that only rules and inference use, as `graph.find(op.Mul)` should not return a Square.
    indirect: set[tuple[str, Portable]] = field(default_factory=set)
    # Native types that take the operands of a portable operator under another name, as GE's Maximum does.
    aliases: dict[str, Portable] = field(default_factory=dict)
    # The traits of native types that are no portable operator.
    native_traits: Callable[[str], Trait] = lambda type: Trait.NONE
    # The domain and the type of each native operator that a plugin has added a reader for.
    foreign: set[tuple[str, str]] = field(default_factory=set)

    def reads(self, op: str | Portable, types: str, *, indirect: bool = False) -> Callable[[Reader], Reader]:
        """Register the decorated function as the reader of `op` for each native type in `types`."""
        operator = OPERATORS[op] if isinstance(op, str) else op

        def register(reader: Reader) -> Reader:
            for type in types.split():
                self.readers.setdefault(("", type), {})[operator] = reader
                self.types.setdefault(operator, {})[type] = None
                if indirect:
                    self.indirect.add((type, operator))
            return reader

        return register

    def add_plugin_reader(self, op: Portable, native: Operator, reader: Reader) -> registrations.Undo:
        """Add a plugin's reader. Returns what takes it out again."""
        key = native.domain, native.name
        was_foreign = key in self.foreign
        undo_reader = registrations.assign(self.readers.setdefault(key, {}), op, reader)
        undo_type = registrations.assign(self.types.setdefault(op, {}), native.name, None)
        self.foreign.add(key)

        def undo() -> None:
            undo_reader()
            undo_type()
            if not was_foreign:
                self.foreign.discard(key)

        return undo

    def counterpart(self, type: str) -> Portable | None:
        """The portable operator that a native type is named after, or is an alias of."""
        return self.aliases.get(type) or OPERATORS.get(type)

    def writes(self, op: str | Portable) -> Callable[[Speller], Speller]:
        """Register the decorated function as the writer of `op`."""

        def register(writer: Speller) -> Speller:
            self.writers[OPERATORS[op] if isinstance(op, str) else op] = writer
            return writer

        return register


def split_parts(
    builder: GraphBuilder, x: Value | None, split: Sequence[int] | None, axis: int, num_outputs: int | None
) -> tuple[int, Sequence[int] | None]:
    """The number of parts of a Split, and their sizes if they are given or are known to be uneven."""
    count = len(split) if split is not None else num_outputs or builder.outputs
    if not count:
        raise SpellingError("op.Split needs split= or num_outputs=")
    size = x.shape[axis] if x is not None and x.shape and -len(x.shape) <= axis < len(x.shape) else None
    if split is None and isinstance(size, int) and size % count:
        part = size // count + 1
        split = [part] * (count - 1) + [size - part * (count - 1)]
    return count, split


def constant_ints(value: Value | None) -> list[int] | None:
    """The elements of a constant integer input, flat."""
    array = None if value is None else value.const
    return None if array is None or array.dtype.kind not in "iu" else array.ravel().tolist()


_EARLIER_READINGS = 3
_NO_READERS: Mapping[Portable, Reader] = {}
# A node that only has the name of a portable operator, as an Add before opset 7 may, lacks these of its traits.
_GUARANTEES = Trait.ELEMENTWISE | Trait.COMMUTATIVE
# One with an unknown attribute keeps only these, which make the checks more careful.
_KEPT_IF_OPAQUE = Trait.RANDOM | Trait.NAN_UNSPECIFIED | Trait.CONFINES | Trait.FLOAT32_CONSTANTS


class TableDialect:
    """What both dialects do alike."""

    name: str
    table: Table
    # Whether this is the dialect of a throwaway graph.
    is_scratch = False
    # Whether a file holds the bodies of its custom operators. If not, their declarations give the meaning.
    stores_bodies = False

    def __init__(self) -> None:
        # The forms of nodes, and the spellings of calls.
        self.forms = Memo()
        self._sizes = NamedSizes().key
        self._earlier_forms = Memo()
        # Attributes by their bytes in the file.
        self.decoded = Memo()

    def has(self, op: Operator) -> bool:
        """Whether `op` can be written at this opset, other than as its body."""
        if not isinstance(op, Portable):
            return op.dialect == self.name and self._has_native(op)
        writer = self.table.writers.get(op)
        if isinstance(op, CustomOp) or isinstance(writer, PluginWriter):
            return True
        return writer is not None and self._has_at_opset(op)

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
            return Call(inputs_of(node), attrs_of(node)) if is_instance else None
        if not op.domain and op not in self.table.readers.get((node.domain, node.type), _NO_READERS):
            return None
        form, operands = forms.form_of(node), inputs_of(node)
        if form is None:
            return self._read(node, op)
        if (answer := form.get(op)) is not None:
            if (known := forms.recall(answer, node.graph, operands)) is None:
                return None
            ports, attrs = known
            return Call(operands if ports is None else forms.picked(operands, ports), attrs)
        return self._read_for(form, node, op)

    def _read_for(self, form: forms.Form, node: Node, op: Portable) -> Call | None:
        """Read the first node of a form."""
        operands = inputs_of(node)
        call, looks = forms.observe(node.graph, operands, lambda: self._read(node, op))
        if looks is not None and call is None:
            form[op] = forms.Answer(None, looks)
        elif looks is not None and call is not None and (ports := forms.ports_of(call.inputs, operands)) is not None:
            form[op] = forms.Answer((None if call.inputs is operands else ports, call.attrs), looks)
        return call

    def _read(self, node: Node, op: Portable) -> Call | None:
        reader = self._reader(node, op)
        if reader is None:
            return None
        try:
            call = reader(node)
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

    def _reader(self, node: Node, op: Portable) -> Reader | None:
        native = node.domain, node.type
        if op.domain and native == (op.domain, op.name):
            is_note = self.table.declarations.is_note
            return _read_custom if all(op.knows(name) or is_note(node, name) for name in attrs_of(node)) else None
        reader = self.table.readers.get(native, _NO_READERS).get(op)
        if reader is None or (not op.domain and self.is_opaque(node)):
            return None
        is_from_plugin = bool(node.domain) and native in self.table.foreign
        return reader if is_from_plugin or self._is_readable(node, op) else None

    def traits(self, node: Node) -> Trait:
        """The traits of the operator that the node is."""
        return forms.shared(node, "traits", self._traits)

    def _traits(self, node: Node) -> Trait:
        if (recognized := self.recognize(node)) is not None:
            op, call = recognized
            # The operands that commute are the operator's, and the node's may be others.
            return op.traits if tuple(call.inputs) == tuple(inputs_of(node)) else op.traits & ~Trait.COMMUTATIVE
        if node.domain:
            return Trait.NONE
        counterpart = self.table.counterpart(node.type)
        traits = self.table.native_traits(node.type) if counterpart is None else counterpart.traits & ~_GUARANTEES
        return traits & _KEPT_IF_OPAQUE if self.is_opaque(node) else traits

    def custom_operator(self, node: Node) -> CustomOp | None:
        """The custom operator that gives a node its meaning, if one does."""
        if definition_of(node) is None and node.domain and not self.stores_bodies:
            return DECLARED.get((node.domain, node.type))
        definition: CustomOp | None = definition_of(node)
        return definition

    def is_opaque(self, node: Node) -> bool:
        """Whether the node has an attribute that its declaration does not know, so that its meaning is unknown."""
        return self.table.declarations.has_unknown_attribute(node)

    def defaults_to_state(self, node: Node, replaced: Collection[Node]) -> Mapping[str, Any]:
        """The attributes that a node which takes the place of others should state although they are defaults."""
        return {}

    def use_forms_for(self, sizes: Hashable) -> None:
        """A run goes back and forth between a few readings of the sizes. Each has forms of its own."""
        self._earlier_forms[self._sizes] = self.forms
        self._sizes = sizes
        self.forms = self._earlier_forms.pop(sizes, None) or Memo()
        if len(self._earlier_forms) > _EARLIER_READINGS:
            del self._earlier_forms[next(iter(self._earlier_forms))]

    def form_details(self, node: Node) -> Hashable:
        """What else nodes of one form must have in common, beside their operator, attributes and operands."""
        return None

    def has_form(self, node: Node) -> bool:
        """Whether all nodes that have those in common with this one are alike to `view`, `infer` and `check`."""
        return False

    def dtype_name(self, dtype: DType) -> str:
        """A dtype as the readable dump writes it."""
        return dtype.name

    def annotation(self, node: Node, key: str) -> Any:
        """A note for the compiler, or None."""
        return attrs_of(node).get(key)

    def meaning(self, node: Node) -> Callable[..., Any] | None:
        """A function of the node and its operands that computes it in portable operators."""
        return None

    def recognize(self, node: Node) -> tuple[Portable, Call] | None:
        """The node as a call of some portable operator, with all required inputs connected."""
        candidates: Iterable[Portable] = self.table.readers.get((node.domain, node.type), _NO_READERS)
        if node.domain and (custom := self.custom_operator(node)) is not None:
            candidates = (custom,) if definition_of(node) else (*candidates, custom)
        for op in candidates:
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
            # A dialect may have remarks on a native operator, or import its domain.
            note_surroundings_read()
            inputs = literals(args, lambda index: self._literal_dtype(op, index), builder.const)
            return self._native(builder, op, inputs, {key: freeze(value) for key, value in attrs.items()}).outputs
        writer = self.table.writers.get(op)
        if isinstance(op, CustomOp) and (writer is None or self.is_scratch):
            writer = functools.partial(self._custom, op)
        if writer is None and not op.has_body:
            raise SpellingError(f"{op!r} cannot be written in the {self.name} dialect")
        if op.domain or isinstance(writer, PluginWriter):
            # A plugin's code may look anywhere.
            note_surroundings_read()
        operands, given = op.bind(args, attrs)
        builder.given = given
        if args:
            op.require_operands(operands)
        inputs = literals(operands, lambda index: op.port(index).dtype, builder.const)
        complete = op.complete(inputs, plain_attrs(op, given))
        if writer is None or (op.has_body and not op.domain):
            return self._write_or_expand(builder, op, writer, inputs, complete)
        return _as_outputs(writer(builder, *inputs, **complete))

    def _write_or_expand(
        self,
        builder: GraphBuilder,
        op: Portable,
        writer: Speller | None,
        inputs: Sequence[Value | None],
        attrs: dict[str, Any],
    ) -> Sequence[Value]:
        """Write an operator that has a body: as the dialect does, or where it cannot, as that body."""
        count, first = op.output_count(attrs, builder.outputs), len(builder.created)
        refusal = f"{op!r} cannot be written in the {self.name} dialect"
        if writer is not None:
            try:
                with builder.graph.transaction():
                    return _as_outputs(writer(builder, *inputs, **attrs))
            except SpellingError as error:
                refusal = str(error)
                del builder.created[first:]
        if not is_wired(op, Call(inputs, attrs)):
            raise SpellingError(refusal)
        # Each builder must hear of a body, even one of a single node, so that is not kept as a spelling.
        note_surroundings_read()
        if isinstance(builder, bodies.NotingBuilder):
            builder.expanded[op] = refusal if writer else f"the {self.name} dialect has no {op.name}"
        try:
            return bodies.expand(builder, op, inputs, attrs, count)
        except (Inapplicable, SpellingError) as error:
            raise SpellingError(f"{refusal}, and its body cannot stand in: {error}") from None

    def infer_recognized(self, node: Node, inputs: Sequence[Facts | None]) -> Sequence[Facts] | None:
        """Infer through the portable operator that the node is, if it is one."""
        recognized = self.recognize(node)
        if recognized is None:
            return None
        op, call = recognized
        if call.inputs is not inputs_of(node):
            known = dict(zip(inputs_of(node), inputs, strict=True))
            inputs = [None if value is None else known.get(value) or facts_of(value) for value in call.inputs]
        if op.reads_scales:
            inputs = with_scales(op, call.inputs, inputs)
        if isinstance(op, CustomOp):
            return bodies.infer(dialect_of(node.graph), op, inputs, call.attrs, node.label)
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
            return bodies.expand(builder, op, inputs, attrs, op.output_count(attrs, builder.outputs))
        node = bodies.add(builder, op, list(inputs), attrs)
        self._added_custom(node)
        return node.outputs

    def _added_custom(self, node: Node) -> None:
        pass

    def _has_native(self, op: Operator) -> bool:
        return True

    def _has_at_opset(self, op: Portable) -> bool:
        return True

    def _in_domain(self, node: Node, domain: str) -> bool:
        return True

    def _is_readable(self, node: Node, op: Portable) -> bool:
        return True

    def _literal_dtype(self, op: Operator, index: int) -> DType | None:
        return None

    def _native(self, builder: GraphBuilder, op: Operator, inputs: list[Value | None], attrs: dict[str, Any]) -> Node:
        raise NotImplementedError


def _as_outputs(result: Value | Sequence[Value]) -> Sequence[Value]:
    return (result,) if isinstance(result, Value) else result


def _read_custom(node: Node) -> Call:
    return Call(inputs_of(node), attrs_of(node))


def is_wired(op: Portable, call: Call) -> bool:
    """Whether every required input of the call is connected."""
    if None not in call.inputs:
        return bool(call.inputs) or not op.ports
    return all(value is not None or op.port(index).optional for index, value in enumerate(call.inputs))


def reads_undeclared_output(op: Portable, node: Node) -> bool:
    """Whether something reads an output of the node that the operator does not have."""
    return not op.has_variadic_output and any(value.is_read for value in node.outputs[len(op.outputs) :])

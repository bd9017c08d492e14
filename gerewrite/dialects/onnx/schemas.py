"""ONNX's operator definitions, read once each, and the check of a node against its own."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, cast

import onnx
from onnx import AttributeProto, TensorProto
from onnx.defs import OpSchema

from gerewrite.dialects.declarations import Declarations
from gerewrite.dialects.onnx import attributes
from gerewrite.dialects.onnx.tensors import DTYPES, Weights
from gerewrite.errors import SpellingError, plural, suggest
from gerewrite.ir.desc import DType, Facts
from gerewrite.ir.internals import attrs_of, dialect_of, facts_of, inputs_of
from gerewrite.ir.node import Node
from gerewrite.ops.portable import Port

STANDARD_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.preview.training")
_TYPE_NAMES = {f"tensor({TensorProto.DataType.Name(code).lower()})": dtype for code, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Schema:
    """One operator at one opset."""

    native: OpSchema
    ports: tuple[Port, ...]
    # Per port, then per output: the type variable it shares with others ("" if none), and its dtypes.
    input_types: tuple[tuple[str, frozenset[DType]], ...]
    output_types: tuple[tuple[str, frozenset[DType]], ...]
    min_inputs: int
    max_inputs: int
    min_outputs: int
    max_outputs: int
    kinds: dict[str, int]
    required: tuple[str, ...]
    defaults: dict[str, Any]

    def port(self, index: int) -> Port | None:
        """The port at `index`, if there can be one."""
        return self.ports[min(index, len(self.ports) - 1)] if index < self.max_inputs else None


@functools.cache
def schema_of(type: str, domain: str, opset: int) -> Schema | None:
    """The definition in force at `opset`; None if there is none, or it has been withdrawn."""
    try:
        native = onnx.defs.get_schema(type, min(opset, 2**31 - 1), domain)
    except (onnx.defs.SchemaError, TypeError):
        return None
    # GroupNormalization was withdrawn from opsets 18 to 20 after the fact. Files have it, and runtimes run it.
    if native.deprecated and type != "GroupNormalization":
        return None
    option = OpSchema.FormalParameterOption

    def types(formals: Sequence[Any]) -> tuple[tuple[str, frozenset[DType]], ...]:
        return tuple(
            (f.type_str if f.is_homogeneous else "", frozenset(_TYPE_NAMES[t] for t in f.types if t in _TYPE_NAMES))
            for f in formals
        )

    specs = native.attributes
    return Schema(
        native,
        tuple(Port(f.name, f.option == option.Optional, f.option == option.Variadic) for f in native.inputs),
        types(native.inputs),
        types(native.outputs),
        native.min_input,
        native.max_input,
        native.min_output,
        native.max_output,
        {name: int(cast("Any", spec.type)) for name, spec in specs.items()},
        tuple(sorted(name for name, spec in specs.items() if spec.required)),
        {n: attributes.decode(s.default_value, Weights()) for n, s in sorted(specs.items()) if s.default_value.type},
    )


@functools.cache
def first_opsets(domain: str = "") -> dict[str, int]:
    """Every operator of a domain, with the opset that brought it."""
    first: dict[str, int] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        if schema.domain == domain:
            first[schema.name] = min(schema.since_version, first.get(schema.name, schema.since_version))
    return first


def needs_schema(type: str, domain: str) -> bool:
    """Whether an operator is a mistake unless ONNX defines it. onnxruntime keeps its RMSNorm in the default domain."""
    return domain in STANDARD_DOMAINS and (domain, type) != ("", "SimplifiedLayerNormalization")


def why_missing(type: str, domain: str, opset: int) -> str:
    """Say why `schema_of` found nothing."""
    first = first_opsets(domain)
    if type not in first:
        return f"ONNX has no operator {type!r}{suggest(str(type), first)}"
    if opset < first[type]:
        return f"{type} needs opset {first[type]}, and the model has {opset}"
    return f"{type} is withdrawn at opset {opset}"


def require(type: str, opset: int | None) -> Schema:
    """The definition of an operator of the default domain. Raises `SpellingError` if the opset lacks it."""
    schema = schema_of(type, "", opset or 0)
    if schema is None:
        raise SpellingError(why_missing(type, "", opset or 0))
    return schema


def check(node: Node, schema: Schema, inputs: Sequence[Facts | None]) -> Iterator[tuple[str, int | None, str]]:
    """A node's faults of arity, attributes and dtypes."""
    if len(inputs) > schema.max_inputs:
        yield "arity", None, f"it has {plural(len(inputs), 'input')}, but takes at most {schema.max_inputs}"
    if not schema.min_outputs <= len(node.outputs) <= schema.max_outputs:
        yield "arity", None, f"it cannot have {plural(len(node.outputs), 'output')}"
    bound: dict[str, DType] = {}
    last = len(schema.ports) - 1
    for index in range(min(max(len(inputs), schema.min_inputs), schema.max_inputs)):
        facts = inputs[index] if index < len(inputs) else None
        if facts is None:
            if not schema.ports[min(index, last)].optional:
                yield "unconnected", index, "it is required, but has no producer"
        elif facts.dtype is not None:
            variable, allowed = schema.input_types[min(index, last)]
            if facts.dtype not in allowed:
                names = ", ".join(sorted(dtype.name for dtype in allowed)) or "no tensor"
                yield "dtype", index, f"it is {facts.dtype.name}, but at this opset it takes {names}"
            elif variable and bound.setdefault(variable, facts.dtype) != facts.dtype:
                yield ("dtype", index, f"it is {facts.dtype.name}, but must be {bound[variable].name} like its sibling")
    attrs = attrs_of(node)
    for name in schema.required:
        if name not in attrs:
            yield f"attribute {name}", None, f"the attribute {name!r} is required"
    for name, value in attrs.items():
        expected = schema.kinds.get(name)
        if expected is None:
            if not str(name).startswith("__"):
                yield (f"attribute {name}", None, f"it has no attribute {name!r}{suggest(str(name), schema.kinds)}")
        elif attributes.kind_of(value, expected) != expected:
            kind = AttributeProto.AttributeType.Name(expected).lower()
            yield f"attribute {name}", None, f"the attribute {name!r} must be {kind}, not {value!r:.60}"


@functools.cache
def attribute_names(type: str) -> frozenset[str]:
    """The attributes that a standard operator has at any opset."""
    versions = (schema_of(type, "", opset) for opset in range(1, onnx.defs.onnx_opset_version() + 1))
    return frozenset(name for schema in versions if schema for name in schema.kinds)


class OnnxDeclarations(Declarations):
    """The standard's schemas."""

    def is_note(self, node: Node, name: str) -> bool:
        return str(name).startswith("__")

    def has_unknown_attribute(self, node: Node) -> bool:
        if not node.is_operator or not (attrs := attrs_of(node)):
            return False
        schema = _schema_at(node)
        if schema is None or attrs.keys() <= schema.kinds.keys():
            return False
        return not all(name in schema.kinds or self.is_note(node, name) for name in attrs)

    def is_malformed(self, node: Node) -> bool:
        schema = _schema_at(node)
        if schema is None:
            return False
        # An attribute that could not be decoded is held as its message.
        if any(isinstance(value, AttributeProto) for value in attrs_of(node).values()):
            return True
        return any(check(node, schema, [None if value is None else facts_of(value) for value in inputs_of(node)]))


def _schema_at(node: Node) -> Schema | None:
    dialect: Any = dialect_of(node.graph)
    return cast("Schema | None", dialect.schema(node))

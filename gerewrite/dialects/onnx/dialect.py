"""The ONNX dialect of one model: its opsets, its functions and its weights."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from gerewrite import registrations
from gerewrite.dialects import bodies
from gerewrite.dialects.onnx import (
    ascend_opsets,
    ascend_types,
    attributes,
    calls,
    inference,
    natives,
    schemas,
    stated_defaults,
)
from gerewrite.dialects.onnx.calls import domain_of as domain_of
from gerewrite.dialects.onnx.spellings import TABLE
from gerewrite.dialects.onnx.tensors import Weights, all_tensors, code_of
from gerewrite.dialects.table import TableDialect
from gerewrite.errors import SpellingError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import DType, Facts
from gerewrite.ir.fingerprint import attributes_key
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    attrs_of,
    definition_of,
    desc_of,
    facts_of,
    inputs_of,
    is_implicit,
    message_of,
    outer_of,
)
from gerewrite.ir.node import Node, Origin
from gerewrite.ir.operator import Operator
from gerewrite.ir.shared_attrs import SharedAttrs, shareable
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops.portable import Portable

DEFAULT_OPSET = 21
STREAM_KEY = "gerewrite.stream_id"
ORIGIN_KEY = "gerewrite.origin"
# The IR versions that brought functions, and overloads of them.
FUNCTIONS_IR, OVERLOADS_IR = 8, 10
_LITERALS: dict[str, Any] = {"float": np.float32, "int": np.int64, "string": object}
# `reader.read_function`, by which a call is inferred. It is handed in, since the reader imports this module.
ReadFunction = Callable[[onnx.ModelProto, Weights, str], Graph]


class OnnxDialect(TableDialect):
    """Implements `Dialect`. `header` is the model's message, of which the graph is not consulted."""

    name = "onnx"
    names_values = True
    stores_bodies = True
    table = TABLE

    def __init__(self, header: onnx.ModelProto, weights: Weights, read_function: ReadFunction) -> None:
        super().__init__()
        self.weights = weights
        self.read_function = read_function
        # Domains of operators that passes have added. The writer imports those still in use.
        self.added_opsets: dict[str, int] = {"": DEFAULT_OPSET}
        # The functions that the model came with although nothing calls them. They are written back.
        self.spare_functions = calls.spare_functions(header)
        self.adopt(header)

    def adopt(self, header: onnx.ModelProto) -> None:
        """Take on a model's opsets and functions, and forget what followed from any before."""
        self.header = header
        self.opsets = {domain_of(entry.domain): entry.version for entry in header.opset_import}
        if header.ir_version < 3:
            self.opsets.setdefault("", 1)
        self.functions = {calls.key_of(function): function for function in header.functions}
        self._whole_functions: dict[calls.Key, onnx.FunctionProto] | None = None
        self.inferred: dict[object, Any] = {}
        self.bodies: dict[object, Graph] = {}
        if self.forms or self._earlier_forms:
            # Nodes hold on to their forms.
            registrations.note_change()

    @property
    def opset(self) -> int:
        """The version of the default domain."""
        return self.opsets.get("", DEFAULT_OPSET)

    @property
    def ir_version(self) -> int:
        """The version of the file format."""
        return int(self.header.ir_version)

    def scratch(self) -> OnnxDialect:
        header = onnx.ModelProto(ir_version=max(self.header.ir_version, FUNCTIONS_IR))
        header.opset_import.add(domain="", version=self.opset)
        dialect = OnnxDialect(header, self.weights, self.read_function)
        dialect.is_scratch, dialect.functions, dialect.inferred = True, self._with_weights(), self.inferred
        dialect.added_opsets = {**self.added_opsets, **self.opsets}
        return dialect

    def _with_weights(self) -> dict[calls.Key, onnx.FunctionProto]:
        """The functions as a runtime needs them: with their large constants in them."""
        if self._whole_functions is None:
            self._whole_functions = dict(self.functions)
            for key, function in self.functions.items():
                holder = onnx.ModelProto(functions=[function])
                if outside := list(filter(self.weights.payload, all_tensors(holder))):
                    for tensor in outside:
                        self.weights.fill(tensor)
                    self._whole_functions[key] = holder.functions[0]
        return self._whole_functions

    def stored_origin(self, node: Node) -> Origin | None:
        if (stored := self.annotation(node, ORIGIN_KEY)) is None:
            return None
        try:
            return Origin(*map(tuple, json.loads(stored)))
        except (ValueError, TypeError):
            return None

    def version_of(self, domain: str) -> int | None:
        """The version at which the model imports a domain."""
        return self.opsets.get(domain, self.added_opsets.get(domain))

    def schema(self, node: Node) -> schemas.Schema | None:
        """The definition of a node's operator, if it is a standard one."""
        version = self.version_of(node.domain)
        return None if is_implicit(node) or version is None else schemas.schema_of(node.type, node.domain, version)

    def function(self, node: Node) -> onnx.FunctionProto | None:
        """The function that a node calls, if it calls one."""
        if not self.functions or is_implicit(node) or definition_of(node):
            return None
        return self.functions.get((node.domain, node.type, node.overload))

    def is_ascend_type(self, node: Node) -> bool:
        """Whether a node is one of the operators that only GE's importer knows, and nothing else defines it."""
        if ascend_types.row_of(node.type, node.domain) is None or not node.is_operator:
            return False
        is_from_plugin = definition_of(node) is not None or (node.domain, node.type) in self.table.foreign
        return not is_from_plugin and self.function(node) is None and self.schema(node) is None

    def meaning(self, node: Node) -> Callable[..., Any] | None:
        twin = ascend_types.twin_of(node) if self.is_ascend_type(node) else None
        return None if twin is None else lambda node, *operands: twin.emit(operands)

    def decode_attrs(self, node: Node) -> dict[str, Any]:
        stored = message_of(node).attribute[:]
        key = None if node.is_const else tuple([proto.SerializeToString() for proto in stored])
        attrs: dict[str, Any] | None = self.decoded.get(key)
        if attrs is None:
            attrs = shareable({proto.name: attributes.decode(proto, self.weights) for proto in stored})
            if key is not None and isinstance(attrs, SharedAttrs):
                self.decoded.keep(key, attrs)
        return attrs

    def tensor(self, node: Node) -> Tensor | None:
        for key, value in attrs_of(node).items():
            if isinstance(value, Tensor):
                return value
            if dtype := _LITERALS.get(str(key).removeprefix("value_").removesuffix("s")):
                return None if isinstance(value, onnx.AttributeProto) else Tensor.of(value, np.dtype(dtype))
        return None

    def stream_id(self, node: Node) -> int:
        stored = str(self.annotation(node, STREAM_KEY))
        if stored.isdecimal() or stored == "-1":
            return int(stored)
        return 0 if node.is_operator else -1

    def annotation(self, node: Node, key: str) -> Any:
        entries = None if is_implicit(node) or message_of(node) is None else message_of(node).metadata_props
        return next((entry.value for entry in entries if entry.key == key), None) if entries else None

    def input_name(self, node: Node, index: int) -> str | None:
        if is_implicit(node):
            return "" if node.is_output else None
        if (schema := self.schema(node)) is None:
            return ""
        return None if (port := schema.port(index)) is None else port.name

    def is_stateful(self, node: Node) -> bool:
        if not node.is_operator:
            return False
        if definition_of(node):
            return Trait.RANDOM in definition_of(node).traits
        if (function := self.function(node)) is not None:
            return self._is_random(function)
        if node.type == "Dropout" and len(inputs_of(node)) > 2 and (training := inputs_of(node)[2]) is not None:
            return training.const is None or bool(training.const.any())
        is_unknown = self.schema(node) is None or self.is_opaque(node)
        return natives.is_always_random(node.type) or (
            is_unknown and not self.recognize(node) and not self.meaning(node)
        )

    def _is_random(self, function: onnx.FunctionProto) -> bool:
        """Whether a function, or one that it calls, has an operator that draws random numbers."""
        seen, stack = {id(function)}, list[Any]([function])
        while stack:
            for node in stack.pop().node:
                if natives.is_always_random(node.op_type) or (node.op_type == "Dropout" and len(node.input) > 2):
                    return True
                stack += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
                called = self.functions.get(calls.key_of(node))
                if called is not None and id(called) not in seen:
                    seen.add(id(called))
                    stack.append(called)
        return False

    def infer(self, node: Node, inputs: Sequence[Facts | None]) -> Sequence[Facts]:
        if node.type in ascend_types.ROWS and self.is_ascend_type(node):
            return ascend_types.infer(node)
        return self.infer_recognized(node, inputs) or inference.infer(self, node, inputs)

    def has_form(self, node: Node) -> bool:
        is_standard = "" in self.opsets and self.schema(node) is not None and self.function(node) is None
        return is_standard and ("", node.type) not in self.table.foreign

    def use_forms_for(self, sizes: Hashable) -> None:
        super().use_forms_for(sizes)
        self.inferred.clear()

    def definition(self, node: Node) -> Mapping[str, Any] | None:
        if (schema := self.schema(node)) is not None:
            return {name: schema.defaults.get(name) for name in schema.kinds}
        if (function := self.function(node)) is None:
            return None
        defaults = {proto.name: attributes.decode(proto, self.weights) for proto in function.attribute_proto}
        return {**dict.fromkeys(function.attribute), **defaults}

    def defaults_to_state(self, node: Node, replaced: Collection[Node]) -> Mapping[str, Any]:
        is_settled = node.domain or (not replaced and stated_defaults.states_the_usual(node))
        schema = None if is_settled else self.schema(node)
        return {} if schema is None else stated_defaults.defaults_to_state(node, schema, replaced)

    def required(self, node: Node) -> Sequence[str]:
        return schema.required if (schema := self.schema(node)) else ()

    def dtype_code(self, dtype: DType) -> int:
        return code_of(dtype)

    def printed(self, node: Node) -> tuple[list[str], dict[str, Any]]:
        schema, ports = self.schema(node), []
        for index in range(len(inputs_of(node)) if schema else 0):
            if schema and (port := schema.port(index)):
                ports.append(f"{port.name}_{index - len(schema.ports) + 1}" if port.variadic else port.name)
        return ports, {"value": self.tensor(node)} if node.is_const else attrs_of(node)

    def reads_constants(self, node: Node) -> bool:
        return node.type in inference.READ_FLOATS

    def weight_fault(self, node: Node) -> str | None:
        tensor = self.tensor(node) if not node.is_operator else None
        return None if tensor is None else self.weights.fault(tensor)

    def check(self, node: Node, inputs: Sequence[Facts | None]) -> Iterable[tuple[str, int | None, str]]:
        if node.is_const:
            if self.tensor(node) is None:
                yield "constant", None, "it has no value"
            return
        if is_implicit(node):
            if node.is_input and outer_of(node.graph) is None:
                desc = desc_of(node.outputs[0])
                if desc is None or (desc.dtype is None and message_of(desc) is None):
                    yield "dtype", None, "an input of an ONNX model needs a dtype"
            return
        version = self.version_of(node.domain)
        if (schema := self.schema(node)) is not None:
            yield from schemas.check(node, schema, inputs)
            return
        if version is None:
            yield "operator", None, f"the model does not import its domain {node.domain!r}"
        elif self.is_ascend_type(node):
            if refusal := ascend_opsets.why_refused(node.type, node.domain, version):
                yield "operator", None, refusal
            yield from ascend_types.check(node, inputs)
        elif schemas.needs_schema(node.type, node.domain) and self.function(node) is None:
            yield "operator", None, schemas.why_missing(node.type, node.domain, version)
        for name, value in attrs_of(node).items():
            if attributes.kind_of(value) is None:
                yield f"attribute {name}", None, f"ONNX cannot store {value!r:.60} as the attribute {name!r}"

    def _added_custom(self, node: Node) -> None:
        op = definition_of(node)
        self.added_opsets.setdefault(op.domain, op.version)
        # A body that cannot be written at this opset must fail now, not when the model is saved.
        if op.has_body and any(inputs_of(node)):
            self.body_of(node)

    def body_of(self, node: Node) -> Graph:
        """The body of a custom operator, as traced for this node."""
        op, inputs = definition_of(node), [None if value is None else facts_of(value) for value in inputs_of(node)]
        key = (op, len(node.outputs), *(f and (str(f.dtype), f.shape) for f in inputs), attributes_key(node))
        if key not in self.bodies:
            attrs = op.complete(inputs_of(node), attrs_of(node))
            count = len(node.outputs) if op.has_optional_output else None
            self.bodies[key] = bodies.trace(self, op, inputs, attrs, count)
        return self.bodies[key]

    def _has_native(self, op: Operator) -> bool:
        if op.domain not in schemas.STANDARD_DOMAINS or (op.domain, op.name, "") in self.functions:
            return True
        version = self.version_of(op.domain) or op.version
        if ascend_types.row_of(op.name, op.domain) and not ascend_opsets.why_refused(op.name, op.domain, version):
            return True
        return schemas.schema_of(op.name, op.domain, version) is not None

    def _has_at_opset(self, op: Portable) -> bool:
        return not op.in_onnx or self._has_native(op)

    def _in_domain(self, node: Node, domain: str) -> bool:
        return node.domain == domain

    def _is_readable(self, node: Node, op: Portable) -> bool:
        if self.functions and self.function(node):
            return False
        # Before opset 7, broadcasting was by attribute and differed from NumPy's.
        return self.opset >= 7 or not node.is_operator or "axis" not in attrs_of(node) or not op.elementwise

    def _literal_dtype(self, op: Operator, index: int) -> DType | None:
        schema = schemas.schema_of(op.name, op.domain, self.version_of(op.domain) or op.version)
        if schema is None or schema.port(index) is None:
            return None
        allowed = schema.input_types[min(index, len(schema.ports) - 1)][1]
        if len(allowed) == 1:
            return next(iter(allowed))
        is_index = allowed and all(dtype.kind == "i" and dtype.itemsize >= 4 for dtype in allowed)
        return np.dtype(np.int64) if is_index else None

    def _native(self, builder: GraphBuilder, op: Operator, inputs: list[Value | None], attrs: dict[str, Any]) -> Node:
        if op.name in ("Data", "Const", "NetOutput") and not op.domain:
            return builder.node(op.name, inputs, attrs, int(op.name != "NetOutput"))
        version = self.version_of(op.domain) or self.added_opsets.setdefault(op.domain, op.version)
        schema = schemas.schema_of(op.name, op.domain, version)
        if schema is None and (op.domain, op.name, "") not in self.functions:
            if ascend_types.row_of(op.name, op.domain) and (op.domain, op.name) not in self.table.foreign:
                return ascend_types.add(builder, op, version, inputs, attrs)
            if schemas.needs_schema(op.name, op.domain):
                raise SpellingError(schemas.why_missing(op.name, op.domain, version))
        attrs = {key: code_of(value) if isinstance(value, np.dtype) else value for key, value in attrs.items()}
        outputs = builder.outputs or attrs.get("num_outputs") or (max(schema.min_outputs, 1) if schema else 1)
        if op.name == "If" and "then_branch" in attrs:
            outputs = len(attrs["then_branch"].outputs)
        ports = inputs + [None] * ((schema.min_inputs if schema else 0) - len(inputs))
        return builder.node(op.name, ports, attrs, outputs, op.domain)

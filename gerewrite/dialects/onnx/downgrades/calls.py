"""One call of an operator on its way to an earlier opset.

It first goes through the steps that are registered for the changes in between. If the opset has the operator, the call
is then fitted to that schema. If not, the portable operator's body stands in, or else the function in ONNX's schema.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gerewrite.dialects import bodies
from gerewrite.dialects.onnx import ambiguities, schema_functions, schemas
from gerewrite.dialects.onnx.function_graphs import small_constant
from gerewrite.dialects.onnx.schemas import Schema
from gerewrite.errors import SpellingError
from gerewrite.ir import edits
from gerewrite.ir.attrs import freeze, plain
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import DType, TensorDesc
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import attrs_of, facts_of, inputs_of, stored_name_of, tensor_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Call, building
from gerewrite.ir.replay import replay
from gerewrite.ir.value import Value
from gerewrite.ops.abstract import dtype_of, rank_of
from gerewrite.ops.portable import OPERATORS, Inapplicable, Mismatch, Portable, op

# The changes of every operator up to this opset have been gone through. A later one may mean anything.
NEWEST_OPSET = 29
# Steps write their nodes as this opset does, or as the new one if that is later.
_STEP_OPSET = 14
# Before this opset, the portable operators know how they are written.
_SPELLED_BEFORE = 11
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
_WIDE = tuple(map(np.dtype, ("int32", "float32", "int64", "float64")))
# These give the same integers when they compute in a wider dtype and the result is cast back.
_SAME_WHEN_WIDER = frozenset("Add Sub Mul Div Equal Greater Less Flatten MaxPool Pad GatherND ScatterND".split())

# One for each output. One that is not wanted may be None, or left off the end.
Results = Sequence[Any]


class Downgrade:
    """A call as the `old` opset writes it. Steps edit its `inputs` and `attrs`, or build its results themselves."""

    def __init__(
        self,
        builder: GraphBuilder,
        type: str,
        inputs: Sequence[Value | None],
        attrs: Mapping[str, Any],
        wanted: Sequence[bool],
        old: int,
    ) -> None:
        self.builder = builder
        self.type = type
        self.inputs: list[Any] = list(inputs)
        self.attrs = {name: value for name, value in attrs.items() if not name.startswith("__")}
        # Whether each output is needed.
        self.wanted = list(wanted)
        while len(self.wanted) > 1 and not self.wanted[-1]:
            self.wanted.pop()
        self.old = old
        self.new = builder.graph.opset or 0
        self._defaults = schemas.require(type, old).defaults
        self._came_as = list(self.inputs), dict(self.attrs)

    def is_as_it_came(self) -> bool:
        """Whether nothing has edited the call."""
        return self._came_as == (self.inputs, self.attrs)

    def operands(self, count: int) -> list[Any]:
        """The first inputs, with None for those that are left out."""
        return [*self.inputs, *[None] * count][:count]

    def get(self, name: str) -> Any:
        """An attribute, or its default."""
        return plain(self.attrs.get(name, self._defaults.get(name)))

    def take(self, name: str) -> Any:
        """The same, and the call no longer has it."""
        value = self.get(name)
        self.attrs.pop(name, None)
        return value

    def add(self, type: str, *inputs: Value | None, **attrs: Any) -> Value:
        """A node with one output, for what a portable operator does not write at every opset."""
        result: Value = Downgrade(self.builder, type, inputs, attrs, [True], max(self.new, _STEP_OPSET)).write()[0]
        return result

    def write(self) -> Results:
        """Build the call at the new opset."""
        with building(self.builder):
            return self.respelled() or self.built()

    def respelled(self) -> Results | None:
        """Build other nodes for the call; or return None, and leave it such that the new opset takes it as one node."""
        if schemas.require(self.type, self.old).native.since_version > NEWEST_OPSET:
            raise SpellingError(f"it has changed after opset {NEWEST_OPSET}, in a way that gerewrite does not know")
        for opsets, step in _STEPS.get(self.type, ()):
            if any(self.new < opset <= self.old for opset in opsets) and (results := step(self)):
                return results
        if schemas.schema_of(self.type, "", self.new) is None:
            return self.by_definition()
        try:
            return self._fitted()
        except SpellingError:
            # The older operator cannot do all that this call asks. A function knows only the call as it came.
            if not self.is_as_it_came() or not schema_functions.has_function(self.type, self.old):
                raise
            return self.by_definition()

    def finished(self) -> Results:
        """Build the call as it is now, with no further step."""
        return self._fitted() or self.built()

    def built(self) -> Results:
        """Add the call's node."""
        attrs = {name: freeze(value) for name, value in self.attrs.items()}
        outputs = self.builder.node(self.type, self.inputs, attrs, len(self.wanted)).outputs
        for value, is_wanted in zip(outputs, self.wanted, strict=True):
            if not is_wanted:
                edits.set_value_name(value, "")
        return outputs

    def by_definition(self, *, may_use_body: bool = True) -> Results:
        """Build the call from simpler operators. Few of the old ones take bfloat16, so that is computed in float32."""
        schema = schemas.require(self.type, self.old)
        typed = self._typed_inputs(schema)
        wide = {variable: FLOAT32 for port, variable, _ in typed if self.inputs[port].dtype.name == "bfloat16"}
        return self._widened(schema, wide, lambda: (may_use_body and self._as_body()) or self._as_function())

    def _as_body(self) -> Results | None:
        portable = OPERATORS.get(self.type)
        if portable is None or not portable.has_body or (call := self._as_call_of(portable)) is None:
            return None
        try:
            return bodies.expand(self.builder, portable, call.inputs, call.attrs, len(self.wanted))
        except (Inapplicable, SpellingError):
            if schema_functions.has_function(self.type, self.old):
                return None
            raise

    def _as_function(self) -> Results:
        has_subgraph = any(isinstance(value, Graph) for value in self.attrs.values())
        if has_subgraph or not schema_functions.has_function(self.type, self.old):
            first = schemas.first_opsets()[self.type]
            raise SpellingError(f"it came with opset {first}, and no way is known to write it with older operators")
        schema_functions.require_exact(self.type, self.old)
        body = schema_functions.body_of(self.builder.graph, self.type, self.old, self.inputs, self.attrs, self.wanted)
        connected = [value for value in self.inputs if value is not None]
        results = iter(_written(self.builder, body, {}, connected))
        return [next(results) if is_wanted else None for is_wanted in self.wanted]

    def _as_call_of(self, portable: Portable) -> Call | None:
        attrs = {name: self.get(name) for name in self.attrs if self.get(name) != self._defaults.get(name)}
        inputs = self.inputs if portable.variadic else self.operands(len(portable.ports))
        has_outputs = portable.has_variadic_output or len(self.wanted) <= len(portable.outputs)
        if not has_outputs or any(self.inputs[len(inputs) :]) or not all(map(portable.knows, attrs)):
            return None
        call = Call(inputs, portable.complete(inputs, attrs))
        return None if ambiguities.is_ambiguous(portable, call) else call

    def _fitted(self) -> Results | None:
        schema = schemas.require(self.type, self.new)
        if self.new < _SPELLED_BEFORE and is_redefined(self.type, min(self.old, _SPELLED_BEFORE), self.new):
            if results := self._as_portable():
                return results
            if np.min(self.attrs.get("axes", self.attrs.get("axis", 0)), initial=0) < 0:
                raise SpellingError(f"negative axes came with opset {_SPELLED_BEFORE}")
        if any(self.inputs[schema.max_inputs :]) or len(self.wanted) > schema.max_outputs:
            raise SpellingError(f"at opset {self.new}, {self.type} has fewer inputs or outputs")
        del self.inputs[schema.max_inputs :]
        wide = self._wide_dtypes(schema)
        self._fit_attributes(schema)
        return self._widened(schema, wide, self.built) if wide else None

    def _as_portable(self) -> Results | None:
        portable = OPERATORS.get(self.type)
        if portable is None or not portable.in_onnx or self._as_call_of(portable) is None:
            return None
        attrs = {name: self.get(name) for name in self.attrs if portable.knows(name)}
        return self.builder.build(portable, self.inputs, attrs | portable.asking_for(len(self.wanted)))[1]

    def _fit_attributes(self, schema: Schema) -> None:
        """An attribute that the schema lacks must have its default. A default that has changed is spelled out."""
        for name in self.attrs:
            if name not in schema.kinds and self.get(name) != self._defaults.get(name):
                raise SpellingError(f"at opset {self.new}, {self.type} has no {name}={self.get(name)!r}")
        changed = {name: value for name, value in self._defaults.items() if schema.defaults.get(name, value) != value}
        self.attrs = {name: value for name, value in (changed | self.attrs).items() if name in schema.kinds}

    def _typed_inputs(self, schema: Schema) -> list[tuple[int, str, frozenset[DType]]]:
        """Each input whose dtype is known: its port, its type variable, and the dtypes that this allows."""
        known = (port for port, value in enumerate(self.inputs) if value is not None and value.dtype is not None)
        return [(port, *schema.input_types[min(port, len(schema.ports) - 1)]) for port in known]

    def _wide_dtypes(self, schema: Schema) -> dict[str, DType]:
        """For each type variable whose operands do not fit it, a dtype that does and that holds them all."""
        typed = self._typed_inputs(schema)
        wide = {}
        for port, variable, allowed in typed:
            siblings = [other for other, its, _ in typed if other == port or (variable and its == variable)]
            dtypes = {self.inputs[sibling].dtype for sibling in siblings}
            if len(dtypes) == 1 and dtypes <= allowed:
                continue
            fitting = [each for each in _WIDE if each in allowed and all(self._holds(each, own) for own in dtypes)]
            if not fitting or not variable:
                raise SpellingError(f"at opset {self.new}, {self.type} does not take {self.inputs[port].dtype.name}")
            wide[variable] = fitting[0]
        return wide

    def _holds(self, wide: DType, dtype: DType) -> bool:
        if dtype.name in ("float16", "bfloat16", "float32", "float64"):
            return bool(np.can_cast(dtype, wide))
        is_integer = dtype.kind in "biu" and dtype.isbuiltin == 1
        return is_integer and self.type in _SAME_WHEN_WIDER and dtype.itemsize < wide.itemsize

    def _widened(self, schema: Schema, wide: Mapping[str, DType], build: Callable[[], Results]) -> Results:
        """Compute in wider dtypes. A result of such a type variable gets the dtype that its first operand had."""
        narrow: dict[str, DType] = {}
        inputs = list(self.inputs)
        for port, variable, _ in self._typed_inputs(schema):
            if variable in wide:
                narrow.setdefault(variable, self.inputs[port].dtype)
                self.inputs[port] = cast(self.inputs[port], wide[variable])
        results = list(build())
        self.inputs = inputs
        for index, value in enumerate(results):
            variable, _ = schema.output_types[min(index, len(schema.output_types) - 1)]
            if variable in narrow and self.wanted[index]:
                results[index] = cast(value, narrow[variable])
        return results


# It returns the results, or None to let the call go on.
Step = Callable[[Downgrade], "Results | None"]
_STEPS: dict[str, list[tuple[tuple[int, ...], Step]]] = {}


def changed(types: str, *opsets: int) -> Callable[[Step], Step]:
    """Register a step that undoes what these opsets did to these operators. An operator's later changes go first."""

    def register(step: Step) -> Step:
        for type in types.split():
            _STEPS.setdefault(type, []).append((opsets, step))
            _STEPS[type].sort(key=lambda each: -max(each[0]))
        return step

    return register


def is_redefined(type: str, old: int, new: int) -> bool:
    """Whether the two opsets have different versions of an operator."""
    before = schemas.schema_of(type, "", old)
    after = schemas.schema_of(type, "", new)
    return before is None or after is None or before.native.since_version != after.native.since_version


def respell(builder: GraphBuilder, node: Node, wanted: Sequence[bool], old: int) -> Results | None:
    """Build at the graph's opset what `node` computed at the `old` one. Returns None if it can stay as it is.

    Raises `SpellingError` if there is no way. Some of what has been built may be needed by no result.
    """
    call = Downgrade(builder, node.type, inputs_of(node), attrs_of(node), wanted, old)
    try:
        with building(builder):
            results = call.respelled()
            stays = results is None and call.is_as_it_came()
            if stays and len(node.outputs) <= schemas.require(node.type, call.new).max_outputs:
                _require_valid(node)
                return None
            results = results or call.built()
    except (Inapplicable, Mismatch) as error:
        raise SpellingError(str(error)) from None
    for each in builder.created:
        if each.is_operator:
            _require_valid(each)
    return results


def _require_valid(node: Node) -> None:
    opset = node.graph.opset
    schema = schemas.require(node.type, opset)
    for _, _, fault in schemas.check(
        node, schema, [None if each is None else facts_of(each) for each in inputs_of(node)]
    ):
        raise SpellingError(f"{node.type} is not valid at opset {opset}: {fault}")
    for value in node.outputs:
        _, allowed = schema.output_types[min(value.index, len(schema.output_types) - 1)]
        if value.dtype is not None and value.dtype not in allowed:
            raise SpellingError(f"at opset {opset}, {node.type} cannot give {value.dtype.name}")


def _written(
    builder: GraphBuilder, body: Graph, values: dict[Value, Value], inputs: Sequence[Value] | None
) -> list[Value]:
    """Write a schema's function, or a subgraph of one, at the builder's opset."""

    def subgraph(original: Graph) -> Graph:
        graph = builder.graph.new_subgraph(original.name)
        inner = GraphBuilder(graph, stem=builder.stem)
        own = [inner.node("Data", (), {}).outputs[0] for _ in original.inputs]
        for value, copy in zip(original.inputs, own, strict=True):
            edits.set_desc(copy, TensorDesc(value.dtype, value.shape))
        results = _written(inner, original, values, own)
        with building(inner):
            return graph.set_outputs([op.Identity(value) for value in results])

    def emit(node: Node) -> Results:
        if node.is_const:
            return [builder.const(tensor_of(node.outputs[0]))]
        operands: list[Any] = [None if value is None else values[value] for value in inputs_of(node)]
        attrs = attrs_of(node)
        if node.type == "Identity":
            return operands
        if node.type == "If" and (condition := known(operands[0])):
            return _written(builder, attrs["then_branch" if condition[0] else "else_branch"], values, [])
        # Runtimes look for an Add when they fuse, and some have no Sum.
        type = "Add" if node.type == "Sum" and len(operands) == 2 else node.type
        attrs = {name: subgraph(value) if isinstance(value, Graph) else value for name, value in attrs.items()}
        wanted = [bool(stored_name_of(value)) for value in node.outputs]
        return Downgrade(builder, type, operands, attrs, wanted, body.opset or 0).write()

    return replay(body, values, emit, inputs)


def known(value: Value | None) -> list[Any] | None:
    """The elements of a small operand, flat, if they are known."""
    array = None if value is None else small_constant(value)
    return None if array is None else array.ravel().tolist()


def cast(value: Value, dtype: DType) -> Value:
    """The value in that dtype."""
    return value if value.dtype is not None and value.dtype == dtype else op.Cast(value, to=dtype)


def at_least_float32(x: Value) -> Value:
    """A float in a dtype that has digits to spare."""
    return cast(x, np.promote_types(dtype_of(x), FLOAT32))


def size_along(x: Value, axis: int) -> Value:
    """The size of one axis, as a scalar."""
    size: Value = op.Gather(op.Shape(x), axis if x.rank is None else axis % max(x.rank, 1))
    return size


def positions_along(x: Value, axis: int) -> Value:
    """0, 1, 2 and so on for each element along an axis, shaped to broadcast against `x` there."""
    after = range(1, rank_of(x) - axis % rank_of(x))
    positions: Value = op.Range(0, size_along(x, axis), 1)
    return op.Unsqueeze(positions, axes=list(after)) if after else positions

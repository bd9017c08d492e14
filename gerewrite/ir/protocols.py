"""What the IR needs from the layers above it. Importing this module loads nothing heavy."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from os import PathLike
    from pathlib import Path

    from onnx import ModelProto

    from gerewrite.ir.builder import GraphBuilder
    from gerewrite.ir.desc import DType, Facts
    from gerewrite.ir.graph import DumpFormat, Graph
    from gerewrite.ir.memo import Memo
    from gerewrite.ir.model import Model
    from gerewrite.ir.node import Node, Origin
    from gerewrite.ir.operator import Call, Operator
    from gerewrite.ir.tensor import Tensor
    from gerewrite.ir.traits import Trait
    from gerewrite.ir.value import Value


class Dialect(Protocol):
    """The operators of one file format. Each model has an instance of its own."""

    name: str
    # ONNX names values, and its subgraphs capture them. GE names nodes, and stores a desc per port.
    names_values: bool
    # See `forms.py`.
    forms: Memo

    @property
    def opset(self) -> int | None:
        """The version of the default operator set, where the dialect has one."""

    @property
    def ir_version(self) -> int | None:
        """The version of the file format, where the dialect has one."""

    def scratch(self) -> Dialect:
        """A dialect with the same operators, for a throwaway graph. There, custom operators are their bodies."""

    def stored_origin(self, node: Node) -> Origin | None:
        """The origin that the file records for a node."""

    def decode_attrs(self, node: Node) -> dict[str, Any]:
        """The attributes of a node that was read from a file."""

    def tensor(self, node: Node) -> Tensor | None:
        """What a Const node holds."""

    def stream_id(self, node: Node) -> int:
        """The stream that the file gives a node."""

    def annotation(self, node: Node, key: str) -> Any:
        """A note for the compiler, such as a stream label: an attribute in GE, and node metadata in ONNX."""

    def input_name(self, node: Node, index: int) -> str | None:
        """The name of an input port; "" if it has none, and None if there can be no such port."""

    def is_stateful(self, node: Node) -> bool:
        """Whether running the node may matter even when nothing reads its outputs."""

    def custom_operator(self, node: Node) -> Any:
        """The custom operator that gives a node its meaning, or None."""

    def traits(self, node: Node) -> Trait:
        """The traits of the operator that a node is."""

    def has(self, op: Operator) -> bool:
        """Whether `op` can be written at this opset, other than as its body."""

    def native_types(self, op: Operator, *, indirect: bool = False) -> Iterable[str]:
        """The node types that can be instances of `op`; with `indirect`, also such as Square for Mul."""

    def recognize(self, node: Node) -> tuple[Any, Call] | None:
        """The node as a call of some portable operator, with all required inputs connected."""

    def meaning(self, node: Node) -> Callable[..., Any] | None:
        """A function of the node and its operands that computes it in portable operators, where it is not just one."""

    def infer_recognized(self, node: Node, inputs: Sequence[Facts | None]) -> Sequence[Facts] | None:
        """Infer through the portable operator that the node is, if it is one."""

    def view(self, node: Node, op: Operator) -> Call | None:
        """The node as a call of `op`, if it is one."""

    def spell(
        self, builder: GraphBuilder, op: Operator, args: Sequence[Any], attrs: Mapping[str, Any]
    ) -> Sequence[Value]:
        """Add the nodes that compute `op`, and return its outputs."""

    def infer(self, node: Node, inputs: Sequence[Facts | None]) -> Sequence[Facts]:
        """The facts of a node's outputs, as far as they can be told. May raise `Mismatch`."""

    def form_details(self, node: Node) -> Hashable:
        """What else nodes of one form must have in common, beside their operator, attributes and operands."""

    def has_form(self, node: Node) -> bool:
        """Whether all nodes that have those in common with this one are alike to `view`, `infer` and `check`."""

    def use_forms_for(self, sizes: Hashable) -> None:
        """Symbols of one text have other bounds from now on. `sizes` is the key of the reading that gives those."""

    def definition(self, node: Node) -> Mapping[str, Any] | None:
        """The attributes of a node's operator, each with its default or None; None if it is opaque."""

    def defaults_to_state(self, node: Node, replaced: Collection[Node]) -> Mapping[str, Any]:
        """The attributes that a node which takes the place of others should state although they are defaults."""

    def required(self, node: Node) -> Sequence[str]:
        """The attributes that a node's operator must be given."""

    def dtype_code(self, dtype: DType) -> int:
        """The number that stands for a dtype in an attribute."""

    def dtype_name(self, dtype: DType) -> str:
        """A dtype as the readable dump writes it."""

    def printed(self, node: Node) -> tuple[list[str], dict[str, Any]]:
        """The port names and the attributes that the readable dump shows."""

    def weight_fault(self, node: Node) -> str | None:
        """Why the bytes of a node's tensor cannot be what its type says, if that shows without reading them."""

    def reads_constants(self, node: Node) -> bool:
        """Whether `infer` looks at constant inputs beyond what their facts say."""

    def check(self, node: Node, inputs: Sequence[Facts | None]) -> Iterable[tuple[str, int | None, str]]:
        """Faults against the operator's definition, as (code, input port, message)."""


class Builder(Protocol):
    """What `op.X(...)` and `+` call: a graph, or a tracer."""

    def call(self, op: Operator, args: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        """Apply `op`. The result is one value, or a tuple if it has several outputs."""


class Services(Protocol):
    """The entry points of the upper layers."""

    def new_dialect(self, name: str, opset: int | None) -> Dialect: ...
    def operator(self, name: str) -> Operator: ...
    def infer(self, value: Value) -> Facts: ...
    def inline_foreign(self, builder: GraphBuilder, source: Graph, inputs: Sequence[Value], /) -> list[Value]: ...
    def inline_call(self, builder: GraphBuilder, call: Node, /) -> list[Value] | None: ...
    def render(self, graph: Graph) -> str: ...
    def html(self, graph: Graph) -> str: ...

    def dump(self, graph: Graph, format: DumpFormat, suffix: str) -> Path: ...
    def to_onnx(self, model: Model) -> ModelProto: ...
    def save(self, model: Model, path: str | PathLike[str], format: str | None) -> None: ...


# `gerewrite/__init__.py` sets this.
services: Callable[[], Services]

"""What a target looks at in a node: the name of its operator, its tensors, and the function that it calls."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from gerewrite.errors import SpellingError
from gerewrite.ir.internals import definition_of, inputs_of, is_implicit, stored_name_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.ops.declaration import MICROSOFT

if TYPE_CHECKING:
    from gerewrite.dialects.onnx.dialect import OnnxDialect

# The default domain's name, where one is needed.
DEFAULT_DOMAIN = "ai.onnx"
# onnxruntime keeps these in the default domain, also at opsets where the standard has no such operator.
_OF_ONNXRUNTIME = ("LayerNormalization", "SimplifiedLayerNormalization")


class OperatorName(NamedTuple):
    """How a target's lists name an operator."""

    domain: str
    type: str
    # Whether the standard has an operator of this type, in whatever domain this one is.
    is_standard: bool

    def __str__(self) -> str:
        return f"{self.domain}::{self.type}" if self.domain else self.type

    def excluded_by(self, words: Collection[str]) -> str | None:
        """The word that rules it out. A type does so in every domain."""
        return next((word for word in (self.type, *self._exact_words()) if word in words), None)

    def is_among(self, words: Collection[str]) -> bool:
        """Whether a list has it. `Attention` there is the standard's, and not onnxruntime's of that name."""
        if self.type in words and not (self.domain and self.is_standard):
            return True
        return any(word in words for word in self._exact_words())

    def _exact_words(self) -> tuple[str, ...]:
        domain = self.domain or DEFAULT_DOMAIN
        return domain, f"{domain}::{self.type}", f"{domain}.{self.type}"


def is_in_file(node: Node) -> bool:
    """Whether a backend meets it as an operator. ONNX's Constant is one, and an initializer is not."""
    return node.is_operator or (node.is_const and node.graph.dialect == "onnx" and not is_implicit(node))


def name_of(node: Node) -> OperatorName:
    """The name of a node's operator."""
    dialect = _onnx_dialect(node)
    if dialect is None:
        return OperatorName(node.domain, node.type, is_standard=False)
    from gerewrite.dialects.onnx import schemas

    is_onnxruntimes = not node.domain and node.type in _OF_ONNXRUNTIME and dialect.schema(node) is None
    return OperatorName(MICROSOFT if is_onnxruntimes else node.domain, node.type, node.type in schemas.first_opsets())


def called_by(node: Node) -> list[Node]:
    """The nodes of the ONNX function that a node calls, or that its custom operator is saved as."""
    dialect = _onnx_dialect(node)
    if dialect is None or not (node.domain or dialect.functions):
        return []
    from gerewrite.dialects.onnx.function_graphs import body_at

    try:
        if (function := dialect.function(node)) is not None:
            return body_at(node, function).get_all_nodes()
        if definition_of(node) is not None and definition_of(node).has_body:
            return dialect.body_of(node).get_all_nodes()
    except SpellingError as error:
        raise SpellingError(f"cannot tell whether the target takes {node.label}: {error}") from None
    return []


def ranks_of(node: Node) -> list[int | None]:
    """Those of its operands and results. A sequence, which has no dtype, is left out."""
    return [value.rank for value in _tensors(node) if value.dtype is not None or node.domain]


def chosen_dtypes(node: Node) -> list[str]:
    """The dtypes of its tensors, but for those that could be no other, such as a Reshape's shape.

    A Cast is the way between those tensors, or the model's inputs, and all the others. So its own count only where
    they lie between two Casts.
    """
    if not node.is_operator:
        return []
    if _is_cast(node):
        return [x.dtype.name for x in inputs_of(node) if x and x.dtype is not None and _is_cast(x.producer)]
    fixed = set(_of_one_dtype(node))
    return list({value.dtype.name: None for value in _tensors(node) if value.dtype is not None and value not in fixed})


def _is_cast(node: Node | None) -> bool:
    return node is not None and node.type == "Cast" and not node.domain


def _of_one_dtype(node: Node) -> Iterator[Value]:
    dialect = _onnx_dialect(node)
    schema = None if dialect is None else dialect.schema(node)
    if schema is None:
        return
    for values, types in ((inputs_of(node), schema.input_types), (node.outputs, schema.output_types)):
        yield from (value for value, (_, dtypes) in zip(values, types, strict=False) if value and len(dtypes) == 1)


def _tensors(node: Node) -> list[Value]:
    results = (value for value in node.outputs if value.is_read or stored_name_of(value))
    return [*filter(None, inputs_of(node)), *results]


def _onnx_dialect(node: Node) -> OnnxDialect | None:
    """Imported on first use, since a run on a GE graph does without the package onnx."""
    if node.graph.dialect != "onnx":
        return None
    from gerewrite.dialects.onnx.function_graphs import onnx_dialect_of

    return onnx_dialect_of(node.graph)

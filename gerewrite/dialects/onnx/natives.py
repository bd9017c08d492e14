"""The traits and the special ports of ONNX nodes: from a portable operator's declaration, or else from a row here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gerewrite.ir.dims import Dim
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS
from gerewrite.ops.portable import Content, Indexing, OnnxName


class Native(NamedTuple):
    """A standard operator that is not portable. Its indices, if it has any, are at port 1."""

    traits: Trait = Trait.NONE
    size_ports: tuple[int, ...] = ()
    indexing: Indexing | None = None


_ROWS = {
    "ArgMin Hardmax QuantizeLinear": Native(Trait.NAN_UNSPECIFIED),
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike": Native(Trait.RANDOM),
    "Dropout": Native(Trait.RANDOM),
    "Loop": Native(size_ports=(0,)),
    "ReduceL1 ReduceLogSum ReduceSumSquare": Native(size_ports=(1,)),
    "ReduceLogSumExp": Native(Trait.NAN_UNSPECIFIED, size_ports=(1,)),
    "STFT": Native(size_ports=(1, 3)),
    "Upsample": Native(size_ports=(1,)),
}
_NATIVES = {type: row for types, row in _ROWS.items() for type in types.split()}
_DECLARED = {op.onnx: op for op in OPERATORS.values() if op.onnx is not None}
_RANDOM = {type for type, row in _NATIVES.items() if Trait.RANDOM in row.traits}
_RANDOM |= {name for name, op in OPERATORS.items() if Trait.RANDOM in op.traits}


def traits_of(type: str) -> Trait:
    """The traits of a standard operator that is not portable."""
    return _NATIVES.get(type, Native()).traits


def is_always_random(type: str) -> bool:
    """Whether every node of a standard operator draws random numbers. A Dropout does only while it trains."""
    return type in _RANDOM and type != "Dropout"


def size_operands(node: Node) -> Iterator[Value]:
    """The operands whose elements are sizes, bounds or axes."""
    op = _DECLARED.get(OnnxName(node.domain, node.type))
    for index, value in enumerate(node.operands):
        if op is None:
            is_size = index in _row(node).size_ports
        elif index >= len(op.ports) and not op.variadic:
            # What the standard has beyond the declared ports is `axes` or `split`, as an input.
            is_size = not node.domain
        else:
            is_size = op.port(index).content in (Content.SIZES, Content.SCALES)
        if is_size and value is not None:
            yield value


def index_operands(node: Node) -> Iterator[tuple[Value, Sequence[Dim]]]:
    """The operands whose elements are indices, each with the sizes that those must stay below, as far as known."""
    op = _DECLARED.get(OnnxName(node.domain, node.type))
    indexings = [None, _row(node).indexing] if op is None else [port.indexing for port in op.ports]
    for indexing, value in zip(indexings, node.operands, strict=False):
        if indexing is not None and value is not None and (indexed := node.operands[indexing.port]) is not None:
            yield value, indexing.limits(indexed.shape or (), node.frozen_attrs())


def _row(node: Node) -> Native:
    return Native() if node.domain else _NATIVES.get(node.type, Native())

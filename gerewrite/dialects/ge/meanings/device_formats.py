"""TransData, and any operator whose tensors are in a device format: it does to them what it does to the plain ones.

The padding of an operand is ignored, and that of a result is zeros.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gerewrite.dialects.ge.declarations import has_lost_an_input
from gerewrite.dialects.ge.meanings.registry import means
from gerewrite.dialects.ge.nodes import attr, port_format
from gerewrite.dialects.ge.prototypes.catalog import PROTOTYPES
from gerewrite.dialects.ge.tiling import Tiling, default_block, may_be_equal, reorder
from gerewrite.dialects.twins import Twin
from gerewrite.ir import edits
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import PLAIN_FORMATS, Facts, TensorDesc, other_dtype
from gerewrite.ir.dims import Shape, product
from gerewrite.ir.internals import attrs_of, desc_of, dialect_of, input_descs_of, inputs_of, message_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.ops import op
from gerewrite.ops.abstract import Input, shape_of
from gerewrite.ops.portable import Inapplicable

# How many nodes back to look for the plain shape of a tensor whose desc does not state it.
_MAX_BEHIND = 16


def has_tiled_port(node: Node) -> bool:
    """Whether a node has a device format, or is new and will get one from what it reads."""
    if input_descs_of(node) or message_of(node) is not None:
        return node.has_device_format
    return any(value is not None and value.format not in PLAIN_FORMATS for value in inputs_of(node))


def is_laid_out_alike(node: Node) -> bool:
    """Whether equal places in its operands hold corresponding elements, so that an elementwise node can ignore them."""
    stated = input_descs_of(node)
    descs = [stated[port] for port, value in enumerate(inputs_of(node)) if value and port in stated]
    tensors = [desc for desc in descs if desc.shape is None or any(size != 1 for size in desc.shape)]
    tensors += [desc for desc in map(desc_of, node.outputs) if desc and desc.shape is not None]
    if not tensors:
        return True
    first, origins = tensors[0], [desc.origin_shape for desc in tensors if desc.origin_shape is not None]
    is_stored_alike = all(desc.format == first.format and may_be_equal(desc.shape, first.shape) for desc in tensors[1:])
    return is_stored_alike and all(may_be_equal(origin, origins[0]) for origin in origins)


def _stated(desc: TensorDesc | None) -> tuple[str, Shape] | None:
    """The order and the shape of the plain tensor, as a desc in a device format has them."""
    if desc is None or desc.origin_shape is None or desc.format in PLAIN_FORMATS:
        return None
    return desc.origin_format or "ND", desc.origin_shape


def _plain_operand(node: Node, port: int, depth: int = _MAX_BEHIND) -> tuple[str, Shape] | None:
    """The same of what a port reads. The descs of new nodes lack it, so it may have to come from further back."""
    value = inputs_of(node)[port]
    if value is None:
        return None
    if stated := _stated(input_descs_of(node).get(port)) or _stated(desc_of(value)):
        return stated
    source = value.producer
    if source is None or not depth or not inputs_of(source) or (first := inputs_of(source)[0]) is None:
        return None
    if source.type == "TransData":
        order, _ = formats_of(source)
        return (order, first.shape) if order in PLAIN_FORMATS and first.shape is not None else None
    recognized = dialect_of(source.graph).recognize(source)
    if recognized is not None and recognized[0].elementwise:
        return _plain_operand(source, 0, depth - 1) if first.shape == value.shape else None
    tiling = ThroughPlain(source).outputs[value.index]
    return tiling and (tiling.order, tiling.shape)


def _tiling(format: str, plain: tuple[str, Shape] | None, shape: Shape | None) -> Tiling:
    """The tiling of a tensor that has the device shape `shape`, whose last size is that of a block."""
    if plain is None or not shape or not isinstance(shape[-1], int) or shape[-1] < 1:
        raise Inapplicable("its plain shape is not known")
    tiling = Tiling(format, *plain, shape[-1])
    if not tiling.fits(shape):
        raise Inapplicable("its origin shape does not fit its shape")
    return tiling


def _taken_shape(node: Node, port: int, value: Value) -> Shape | None:
    """The shape in which a port takes its value. The compiler drops a Reshape, and lets the two descs differ."""
    desc, source = input_descs_of(node).get(port), value.producer
    if desc is None or desc.shape is None or value.shape is None or may_be_equal(desc.shape, value.shape):
        return value.shape
    if message_of(node) is None or source is None or message_of(source) is None:
        return value.shape
    is_as_in_file = message_of(node).input[port : port + 1] == [f"{message_of(source).name}:{value.index}"]
    return desc.shape if is_as_in_file and product(desc.shape) == product(value.shape) else value.shape


def _as_taken(node: Node, port: int, x: Any) -> Any:
    value = inputs_of(node)[port]
    shape = value and _taken_shape(node, port, value)
    return x if value is None or shape is None or shape == value.shape else op.Reshape(x, np.array(shape, np.int64))


def formats_of(node: Node) -> tuple[str, str]:
    """From which format to which a TransData converts. Some dumps have that in the descs alone."""
    desc, stored = desc_of(node.outputs[0]), attrs_of(node)
    formats = []
    for name, stated in (("src_format", port_format(node, 0)), ("dst_format", desc and desc.format)):
        own = stored.get(name, stated if message_of(node) is not None else None)
        if not isinstance(own, str) or (stated not in PLAIN_FORMATS and stated != own):
            raise Inapplicable(f"its {name} is not known, or is not that of its desc")
        formats.append(own)
    return formats[0], formats[1]


@means("TransData")
def _trans_data(node: Node, x: Input) -> object:
    (source, target), desc = formats_of(node), desc_of(node.outputs[0])
    if attr(node, "groups") != 1 or attr(node, "src_subformat") > 1 or attr(node, "dst_subformat") > 1:
        raise Inapplicable("it has groups")
    stated_shape = desc.shape if desc is not None else None
    x, order = _as_taken(node, 0, x), source
    if source not in PLAIN_FORMATS:
        plain = (target, stated_shape) if target in PLAIN_FORMATS and stated_shape else _plain_operand(node, 0)
        tiling = _tiling(source, plain, x.shape)
        x, order = tiling.untile(x), tiling.order
    if target in PLAIN_FORMATS:
        # The blocks of FRACTAL_NZ lie in the last two axes, whatever those are called.
        return op.Identity(x if source == "FRACTAL_NZ" else reorder(x, order, target))
    if stated_shape is not None:
        return _tiling(target, (order, shape_of(x)), stated_shape).tile(x)
    return Tiling(target, order, shape_of(x), default_block(x.dtype)).tile(x)


class ThroughPlain:
    """The meaning of a node in device formats. Making one raises `Inapplicable` if that is not known."""

    def __init__(self, node: Node) -> None:
        if node.type not in PROTOTYPES or node.subgraphs or has_lost_an_input(node):
            raise Inapplicable("it is not an operator on tensors that is known")
        for name in PROTOTYPES[node.type].defaults:
            # The twin would take a default for an attribute that the file's format leaves out.
            attr(node, name)
        self.inputs = [_input_tiling(node, port) for port in range(len(inputs_of(node)))]
        if attrs_of(node).get("groups", 1) != 1 and any(each and each.format == "FRACTAL_Z" for each in self.inputs):
            raise Inapplicable("its filters are laid out in groups")
        types = [_plain_type(node, port, tiling) for port, tiling in enumerate(self.inputs)]

        def add(builder: GraphBuilder, operands: list[Value | None]) -> Node:
            twin = builder.node(node.type, operands, dict(attrs_of(node)), len(node.outputs))
            edits.set_input_descs(twin, {k: TensorDesc(format=each.format) for k, each in enumerate(types) if each})
            return twin

        self._twin = Twin.of(node, types, add)
        self._results = self._twin.results()
        pairs = zip(node.outputs, self._results, strict=True)
        self.outputs = [self._output_tiling(old, new) if old.is_read or not old.index else None for old, new in pairs]

    def __call__(self, node: Node, *operands: Any) -> object:
        """Build what the node computes."""
        taken = [_as_taken(node, port, x) for port, x in enumerate(operands)]
        plain = [tiling.untile(x) if tiling else x for tiling, x in zip(self.inputs, taken, strict=True)]
        results = zip(self.outputs, self._twin.emit(plain), strict=False)
        return [tiling.tile(y) if tiling and y else y for tiling, y in results]

    def types(self) -> Sequence[Facts]:
        """The type of the first output, as it is stored."""
        tiling, plain = self.outputs[0], self._results[0]
        return [Facts(plain.dtype, tiling.device_shape(), format=tiling.format) if tiling else plain]

    def _output_tiling(self, value: Value, plain: Facts) -> Tiling | None:
        """Declines unless the twin gives what the desc states: a kernel may do more than its node says."""
        desc = desc_of(value)
        if plain.shape is None:
            raise Inapplicable("the plain shape of a result is not known")
        if desc is None or desc.shape is None:
            like = next((each for each in self.inputs if each and len(each.shape) == len(plain.shape)), None)
            return like and like._replace(shape=plain.shape)
        if other_dtype(desc.dtype, plain.dtype):
            raise Inapplicable("its result has another dtype than the operator's")
        is_plain = desc.format in PLAIN_FORMATS
        order, shape = _stated(desc) or (plain.format or "ND", desc.shape if is_plain else plain.shape)
        orders = {desc.format if is_plain else order, plain.format} - {None, "ND"}
        if not may_be_equal(shape, plain.shape) or (len(orders) > 1 and len(shape) == 4):
            raise Inapplicable("its result has another shape than the operator's")
        return None if is_plain else _tiling(str(desc.format), (order, plain.shape), desc.shape)


def _input_tiling(node: Node, port: int) -> Tiling | None:
    value, format = inputs_of(node)[port], port_format(node, port)
    if value is None or format in PLAIN_FORMATS:
        return None
    return _tiling(str(format), _plain_operand(node, port), _taken_shape(node, port, value))


def _plain_type(node: Node, port: int, tiling: Tiling | None) -> Facts | None:
    value = inputs_of(node)[port]
    if value is None:
        return None
    if tiling is None:
        return Facts(value.dtype, _taken_shape(node, port, value), format=port_format(node, port))
    return Facts(value.dtype, tiling.shape, format=tiling.order)

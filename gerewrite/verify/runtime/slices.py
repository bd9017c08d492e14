"""Cuts an ONNX model into slices that run one after the other, so that memory follows the largest slice.

A slice is a run of consecutive nodes. Its weights are inputs, which are mapped from their file only while it runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import onnx

# A slice ends once it has this many bytes of weights, or this many nodes.
MAX_BYTES = 128 << 20
MAX_NODES = 4000
# Or this many weights. The time that onnxruntime takes to load and to start a run grows with their square.
_MAX_WEIGHTS = 400


class Slicer:
    """Makes the slices of one model. Its nodes are in running order."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._nodes = model.graph.node[:]
        self._reads = [_reads(node) for node in self._nodes]
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        self._stated = {info.name: info for info in model.graph.value_info}
        # For each value, the position of the last node that needs it. The outputs are needed after all of them.
        self._last_reader = {name: position for position, names in enumerate(self._reads) for name in names}
        self._last_reader |= {info.name: len(self._nodes) for info in model.graph.output}

    def ends(self) -> Iterator[int]:
        """The position after each slice's last node."""
        sizes = {info.name: size for info in self._model.graph.input[:] if (size := _byte_size(info.type))}
        start = 0
        weights: set[str] = set()
        total = 0
        for position, names in enumerate(self._reads):
            own = [name for name in names if name in sizes]
            added = sum([sizes[name] for name in own if name not in weights])
            is_full = added and total and (total + added > MAX_BYTES or len(weights) >= _MAX_WEIGHTS)
            if is_full or position - start == MAX_NODES:
                yield position
                start, weights, total = position, set(), 0
                added = sum(sizes[name] for name in own)
            weights.update(own)
            total += added
        yield len(self._nodes)

    def slice(self, start: int, end: int, types: Mapping[str, onnx.TypeProto]) -> onnx.ModelProto:
        """Those nodes as a model. `types` has the model's inputs, and the results of the slices before."""
        whole = self._model
        model = onnx.ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import, functions=whole.functions)
        graph = model.graph
        graph.name = whole.graph.name
        graph.node.extend(self._nodes[start:end])
        made = dict.fromkeys(name for node in self._nodes[start:end] for name in node.output[:])
        for name in dict.fromkeys(name for names in self._reads[start:end] for name in names if name not in made):
            if name in self._constants:
                graph.initializer.append(self._constants[name])
            elif name in types:
                graph.input.add(name=name).type.CopyFrom(types[name])
        graph.value_info.extend(self._stated[name] for name in made if name in self._stated)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in made if self.is_needed(name, end))
        return model

    def is_needed(self, name: str, position: int) -> bool:
        """Whether a value is an output, or is read by a node from that position on."""
        return self._last_reader.get(name, -1) >= position

    @staticmethod
    def tensor_type(text: str, shape: list[int | str | None]) -> onnx.TypeProto | None:
        """A type as onnxruntime states it, such as `tensor(float)`. None if it is not that of a tensor."""
        if not text.startswith("tensor("):
            return None
        code = onnx.TensorProto.DataType.Value(text.removeprefix("tensor(").removesuffix(")").upper())
        # onnxruntime gives no dims for an unknown rank either.
        return onnx.helper.make_tensor_type_proto(code, shape or None)


def _reads(node: onnx.NodeProto) -> list[str]:
    """The names that a node reads, itself or in its subgraphs."""
    names = [name for name in node.input[:] if name]
    for attribute in node.attribute:
        if attribute.HasField("g"):
            names += [name for inner in attribute.g.node for name in _reads(inner)]
            names += [info.name for info in attribute.g.output]
    return list(dict.fromkeys(names))


def _byte_size(type: onnx.TypeProto) -> int:
    """0 unless the shape is fixed, as that of a weight is."""
    tensor = type.tensor_type
    elements = math.prod([dim.dim_value for dim in tensor.shape.dim[:]])
    return elements * onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).itemsize if tensor.elem_type else 0

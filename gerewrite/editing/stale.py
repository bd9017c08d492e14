"""Corrects the shapes that an ONNX file states, where inference does not bear them out.

Inference ignores them, but a runtime plans its memory by them. A model may run in spite of a stale
`value_info`, and stop running once a rewrite lets the runtime carry that shape further.
"""

from __future__ import annotations

from gerewrite.analysis import inference
from gerewrite.analysis.assumptions import atoms_in
from gerewrite.analysis.facts import conflicts
from gerewrite.editing import type_records
from gerewrite.editing.type_records import written_shape
from gerewrite.ir import edits, order
from gerewrite.ir.desc import Facts, TensorDesc, stated_facts
from gerewrite.ir.dims import Dim, Shape, Symbol
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import desc_of, dialect_of, facts_of, input_descs_of, inputs_of, live_producer, state_of
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops.algebra import unknown_shape


def correct_stated_shapes(root: Graph) -> None:
    """The model's own outputs are its signature, so they change only where a number or the rank is wrong."""
    if not dialect_of(root).names_values:
        return
    type_records.record_types(root)
    free: set[Dim] = {*atoms_in(dim for value in root.inputs for dim in stated_facts(desc_of(value)).shape or ())}
    nodes = root.get_all_nodes()
    doubtful = [
        (value, desc)
        for node in nodes
        for value in node.outputs
        if (desc := desc_of(value)) is not None and _is_doubtful(desc, written_shape(value), free)
    ]
    ports = {node: _corrected_outputs(node, free, are_signature=node.graph is root) for node in nodes if node.is_output}
    if not doubtful and not any(ports.values()):
        return
    # Behind these, the file knows more than inference does.
    trusted = order.descendants(filter(inference.is_opaque, nodes))
    for value, desc in doubtful:
        node = live_producer(value)
        if node not in trusted and not (node.is_input and node.graph is root):
            edits.update_desc(value, desc.replace(shape=written_shape(value)))
    for node, corrected in ports.items():
        if corrected and node not in trusted:
            edits.update_input_descs(node, {**input_descs_of(node), **corrected})


def tell_sizes_apart(root: Graph) -> None:
    """State the true size of each value that would otherwise get a name which it shares with another size.

    onnxruntime reuses a tensor's memory for one whose dims have the same names, and fails if their sizes differ.
    """
    misnamed = state_of(root).types.inference_context.sizes.misnamed()
    if not misnamed or not dialect_of(root).names_values:
        return
    computed = (value for node in root.get_all_nodes() if node.is_operator for value in node.outputs)
    descs = {}
    for value in (each for each in computed if desc_of(each) is not None or not _inherits_true_names(each)):
        dtype, shape, *_ = facts_of(value)
        is_telling = [
            isinstance(dim, Symbol) and any(size in misnamed for size in (dim, *dim.atoms())) for dim in shape or ()
        ]
        if shape is None or dtype is None or not any(is_telling) or value.is_output or not value.is_read:
            continue
        desc = desc_of(value) or TensorDesc(dtype)
        stated = desc.shape if desc.shape is not None and len(desc.shape) == len(shape) else unknown_shape(len(shape))
        dims = zip(shape, stated or (), is_telling, strict=True)
        descs[value] = desc.replace(shape=tuple(own if tells else old for own, old, tells in dims))
    for value, desc in descs.items():
        edits.update_desc(value, desc)


def _inherits_true_names(value: Value) -> bool:
    """Whether a runtime's own inference takes its names from inner values, in a way that cannot mix them up."""
    node = live_producer(value)
    sources = [each for each in order.reads(node) if not each.is_const]
    if any(each.is_output or live_producer(each).is_input for each in sources):
        return False
    return len(sources) == 1 or Trait.ELEMENTWISE in node.traits


def _corrected_outputs(output: Node, free: set[Dim], *, are_signature: bool) -> dict[int, TensorDesc]:
    corrected = {}
    for port, value in enumerate(inputs_of(output)):
        if value is None or (desc := input_descs_of(output).get(port)) is None:
            continue
        shape = written_shape(value)
        is_wrong = conflicts(Facts(None, desc.shape), Facts(None, shape))
        if is_wrong or (not are_signature and not _is_scan_output(output, port) and _is_doubtful(desc, shape, free)):
            corrected[port] = desc.replace(shape=shape)
    return corrected


def _is_scan_output(output: Node, port: int) -> bool:
    """A Loop that makes no trip gives it the stated shape."""
    loop = output.graph.parent
    return loop is not None and loop.type == "Loop" and port >= len(inputs_of(loop)) - 1


def _is_doubtful(desc: TensorDesc, shape: Shape | None, free: set[Dim]) -> bool:
    """Whether it states another rank, or a number or an input's size that is not the inferred one.

    Any other name is only a label for a size that the run will tell.
    """
    if desc.shape is None or shape is None or desc.shape == shape:
        return False
    if len(desc.shape) != len(shape):
        return True
    pairs = zip(desc.shape, shape, strict=True)
    return any(stated != inferred and (isinstance(stated, int) or stated in free) for stated, inferred in pairs)

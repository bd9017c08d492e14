"""Gives a model's inputs other shapes, and finds the node that cannot follow."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, SupportsIndex

from gerewrite.analysis import inference, invariants
from gerewrite.analysis.invariants import Violation
from gerewrite.editing.checked_edit import checked_edit
from gerewrite.errors import ArgumentError, GerewriteWarning, InvariantError, UsageError, suggest
from gerewrite.ir import edits
from gerewrite.ir.desc import TensorDesc
from gerewrite.ir.dims import (
    Dim,
    Shape,
    Symbol,
    as_call,
    as_dim,
    as_shape,
    format_dim,
    format_shape,
    is_unknown,
    parse_shape,
    replace_atoms,
)
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import desc_of, dialect_of, input_descs_of, inputs_of, message_of
from gerewrite.ir.value import Value
from gerewrite.ops import algebra
from gerewrite.ops.portable import Mismatch
from gerewrite.transforms import batch_sizes


def parse_shapes(shapes: Mapping[str, Any]) -> dict[str, Shape]:
    """Take each shape as a sequence of dims, or as text such as `N,128`."""
    try:
        return {
            name: parse_shape(each) if isinstance(each, str) else as_shape(each) or () for name, each in shapes.items()
        }
    except ArgumentError as error:
        raise UsageError(f"--shape: {error}") from None


def parse_size(size: object, option: str) -> Dim:
    """Take a number, or a name for a size, or either as text."""
    if isinstance(size, SupportsIndex) and not isinstance(size, bool):
        size = str(operator.index(size))
    try:
        shape = parse_shape(size) if isinstance(size, str) else ()
    except ArgumentError:
        shape = ()
    if len(shape) != 1 or is_unknown(shape[0]):
        raise UsageError(f"{option}: {size!r:.60} is neither a size nor a name that can be given to one")
    return shape[0]


def named_sizes(graph: Graph) -> set[Symbol]:
    """The plain symbols in the shapes of the model's inputs."""
    dims = (dim for value in graph.inputs for dim in value.shape or ())
    return {name for dim in dims if isinstance(dim, Symbol) for name in dim.atoms()}


def set_dims(graph: Graph, dims: Mapping[str, object]) -> None:
    """Fix or rename named sizes on every input, or raise and change nothing."""
    if not dims:
        return
    spelled = _spelled_sizes(graph)
    sizes: dict[Symbol, Dim] = {}
    for name, size in dims.items():
        if name not in spelled:
            hint = suggest(str(name), spelled) or f"; they name {', '.join(map(repr, sorted(spelled))) or 'none'}"
            advice = "" if spelled else ", so use --shape or --batch"
            raise UsageError(f"--dim: the model's inputs name no size {name!r}{hint}{advice}")
        sizes |= dict.fromkeys(spelled[name], parse_size(size, f"--dim {name}"))
    replace_sizes(graph, sizes, ", ".join(f"{name}={size}" for name, size in dims.items()))


def _spelled_sizes(graph: Graph) -> dict[str, list[Symbol]]:
    """What each word in the inputs' shapes stands for. One such as `dynamic` is another unknown size at each place."""
    spelled = {str(name): [name] for name in named_sizes(graph) if not name.is_unknown}
    if graph.dialect != "onnx":
        return spelled
    for value in graph.inputs:
        desc = desc_of(value)
        message = desc and message_of(desc)
        stored = message.tensor_type.shape.dim if message else ()
        for dim, source in zip(value.shape or (), stored, strict=False):
            word = str(source.dim_param)
            if not word or not isinstance(dim, Symbol) or dim in spelled.get(word, ()):
                continue
            if dim.is_unknown or dim == as_dim(word):
                spelled.setdefault(word, []).append(dim)
    return spelled


def replace_sizes(graph: Graph, sizes: Mapping[Symbol, Dim], asked: str = "") -> None:
    """Put other dims in the place of these, wherever the model states them. Raises if it cannot follow."""
    if not sizes:
        return
    shapes = {}
    for value in graph.inputs:
        shape = _replaced(value.shape, sizes)
        if shape is not None and shape != value.shape:
            if any(isinstance(dim, int) and dim < 0 for dim in shape):
                raise UsageError(f"with {asked}, the input {value.name!r} would have the shape {format_shape(shape)}")
            shapes[value] = shape
    asked = asked or ", ".join(f"{format_dim(name)}={size}" for name, size in sizes.items())
    if shapes:
        resize(graph, shapes, f"the size {asked}", names=sizes)


def _replaced(shape: Shape | None, sizes: Mapping[Symbol, Dim]) -> Shape | None:
    if shape is None:
        return None
    try:
        return tuple(
            sizes[dim] if isinstance(dim, Symbol) and dim in sizes else replace_atoms(dim, sizes) for dim in shape
        )
    except ZeroDivisionError:
        raise UsageError(f"with these sizes, the shape {format_shape(shape)} divides by 0") from None


def set_input_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    """Set the shapes and infer the rest again, or raise and change nothing."""
    inputs = {value.name: value for value in graph.inputs}
    for name in shapes:
        if name not in inputs:
            raise UsageError(f"the model has no input {name!r}{suggest(name, inputs) or f'; it has {list(inputs)}'}")
    if not shapes:
        return
    wanted = {inputs[name]: shape for name, shape in shapes.items()}
    asked = "the shape " + ", ".join(f"{name}={format_shape(shape)}" for name, shape in shapes.items())
    sites = list(_holding_the_batch(graph, wanted))
    advice = "; --batch changes such targets too" if sites else ""
    with graph.transaction():
        resize(graph, wanted, asked, advice=advice)
        for site, old in sites:
            if _is_certain(site):
                cause = f"{site.node.label} has the old batch of {old} in its target"
                raise InvariantError(f"the model cannot follow {asked}: {cause}{advice}")
    for site, old in sites:
        # What is only broadcast against the batch does no harm, unless an output has kept the old one.
        if site.kind == "Reshape" or any(value.shape and value.shape[0] == old for value in graph.outputs):
            message = f"{site.node.label} seems to have the old batch of {old} in its target{advice}"
            warnings.warn(message, GerewriteWarning, 2)
            return


def _is_certain(site: batch_sizes.BatchConstant) -> bool:
    """Whether it would mix the batch's elements. A multiple may be a coincidence, and a vector need have no batch."""
    return site.kind in ("Reshape", "Resize") and site.factor == 1 and (site.node.in_ports[0].value.rank or 0) > 1


def _holding_the_batch(graph: Graph, shapes: Mapping[Value, Shape]) -> Iterator[tuple[batch_sizes.BatchConstant, int]]:
    """The targets that hold a first dim which these shapes change, each with that dim."""
    changed: dict[int, list[Value]] = {}
    for value, shape in shapes.items():
        old = value.shape[0] if value.shape else None
        if isinstance(old, int) and old and value.rank == len(shape) and shape[0] != old:
            changed.setdefault(old, []).append(value)
    for old, inputs in changed.items():
        for site in batch_sizes.find_sites(graph, inputs, old, with_guesses=True):
            yield site, old


def resize(
    graph: Graph,
    shapes: Mapping[Value, Shape],
    asked: str,
    *,
    names: Mapping[Symbol, Dim] | None = None,
    adjust: Callable[[], None] = lambda: None,
    advice: str = "",
) -> None:
    """Give inputs other shapes, let `adjust` edit the graph to match, and require that every node follows.

    `names` has what becomes of the sizes that the file names elsewhere, as on its outputs.
    """
    with checked_edit(graph) as edit:
        old_sizes = inference.free_sizes(graph)
        if names:
            _update_names(graph, names)
        for value, shape in shapes.items():
            value.shape = shape
        adjust()
        found = edit.new_violations() or list(_fixed_sizes(graph, inference.free_sizes(graph) - old_sizes))
        if found:
            raise InvariantError(f"the model cannot follow {asked}: {invariants.describe(found)}{advice}")


def _update_names(graph: Graph, names: Mapping[Symbol, Dim]) -> None:
    """Where inference cannot tell a size, the file's name for it stays, and so must be the new one."""

    def renamed(desc: TensorDesc) -> TensorDesc:
        shape = _replaced(desc.shape, names)
        return desc if shape == desc.shape else desc.replace(shape=shape)

    inputs = set(graph.inputs)
    for node in graph.get_all_nodes():
        descs = {port: renamed(desc) for port, desc in input_descs_of(node).items()}
        if descs != input_descs_of(node):
            edits.update_input_descs(node, descs)
        for value in node.outputs:
            stated = desc_of(value)
            if value not in inputs and stated is not None and (desc := renamed(stated)) is not stated:
                edits.update_desc(value, desc)


def _fixed_sizes(graph: Graph, new: set[Dim]) -> Iterator[Violation]:
    """Nodes that work for only one value of a size that has just been made symbolic."""
    if not new:
        return
    for node in graph.get_direct_nodes():
        with algebra.recording() as demands, contextlib.suppress(Mismatch):
            if inputs_of(node) and inference.is_outdated(node):
                dialect_of(graph).infer(node, inference.port_facts(node))
        for left, right, *_ in demands:
            for size, number in ((left, right), (right, left)):
                if isinstance(size, Symbol) and isinstance(number, int) and not as_call(size) and size.atoms() <= new:
                    yield Violation("shape", node, None, f"it works only if {format_dim(size)} is {number}")

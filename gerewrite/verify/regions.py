"""A region: the nodes that compute some values, back to a boundary of leaves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gerewrite.analysis.input_bounds import bounded_facts
from gerewrite.dialects.namespace import has_trait
from gerewrite.ir import order
from gerewrite.ir.desc import Array, DType, Facts, tracks_data
from gerewrite.ir.dims import Dim, Symbol, atom, bounds_of, conditions_among, replace_atoms
from gerewrite.ir.fingerprint import fingerprint
from gerewrite.ir.internals import dialect_of, inputs_of, readers_of, role_of
from gerewrite.ir.memo import Memo
from gerewrite.ir.node import Node
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.verify.inputs.sizes import atoms_of


class Region(NamedTuple):
    """`nodes` are in an order in which they can run. Constants and inputs are always leaves."""

    nodes: list[Node]
    leaves: list[Value]
    outputs: list[Value]


def collect(outputs: Sequence[Value], inside: Callable[[Node], bool]) -> Region:
    """Walk back from `outputs` for as long as the producers are `inside`."""
    nodes: dict[Node, None] = {}
    leaves: dict[Value, None] = {}
    opened: set[Node] = set()
    stack = list(outputs)[::-1]
    while stack:
        value = stack[-1]
        node = value.producer
        if node is None or not node.is_operator or not inside(node):
            leaves[stack.pop()] = None
        elif node in opened:
            nodes[node] = None
            stack.pop()
        else:
            opened.add(node)
            stack += [each for each in reversed(order.reads(node)) if each.producer not in opened]
    return Region(list(nodes), list(leaves), list(outputs))


def are_twins(old: Value, new: Value, inside: Callable[[Node], bool]) -> bool:
    """Whether two values are equal by construction: equal constants, or one operator applied to such twins."""
    seen, stack = set(), [(old, new)]
    while stack:
        a, b = pair = tuple(_before_identities(value, inside) for value in stack.pop())
        x, y = a.producer, b.producer
        if a is b or pair in seen:
            continue
        seen.add(pair)
        if x is None or y is None or role_of(x) is not role_of(y) or not (inside(x) or inside(y)):
            return False
        if x.is_const:
            if a.dtype != b.dtype or a.shape != b.shape or a.format != b.format or not _same_bytes(a.const, b.const):
                return False
        elif x.is_operator and a.index == b.index and fingerprint(x) == fingerprint(y) and not x.is_stateful:
            stack += [(p, q) for p, q in zip(inputs_of(x), inputs_of(y), strict=True) if p and q]
        else:
            return False
    return True


def _before_identities(value: Value, inside: Callable[[Node], bool]) -> Value:
    while (node := value.producer) is not None and node.type == "Identity" and node.graph.dialect == "onnx":
        if node.domain or not inside(node) or len(inputs_of(node)) != 1 or (source := inputs_of(node)[0]) is None:
            break
        value = source
    return value


def _same_bytes(a: Array | None, b: Array | None) -> bool:
    if a is None or b is None:
        return False
    return a.tolist() == b.tolist() if a.dtype == object else a.tobytes() == b.tobytes()


def is_plain(dtype: DType | None) -> bool:
    """Whether onnxruntime takes arrays of this type."""
    return dtype is not None and dtype.isbuiltin != 2


def is_scales(leaf: Value) -> bool:
    """Whether a constant holds the scales of a Resize. Like a shape, they say how large a result is."""
    reader, port = next(iter(readers_of(leaf)), (None, 0))
    return reader is not None and port > 0 and has_trait(reader, Trait.RESIZES) and leaf.const is not None


def is_weight(leaf: Value) -> bool:
    """Whether a leaf is a constant of which only the type matters to a region's structure."""
    if not leaf.is_const or is_scales(leaf):
        return False
    dtype, shape = leaf.dtype, leaf.shape
    return is_plain(dtype) and not tracks_data(dtype, shape) and shape is not None and shape.count(1) < len(shape)


def structure(regions: Iterable[Region], leaves: Sequence[Value]) -> Hashable:
    """A key that is equal for regions which differ only in their names and weights."""
    numbers: dict[Value | None, Hashable] = {leaf: index for index, leaf in enumerate(leaves)}
    facts = [bounded_facts(leaf) for leaf in leaves]
    known = dialect_of(leaves[0].graph).forms if leaves else Memo()
    question = "anonymous", *facts
    key: list[Hashable] = [known.get(question) or known.keep(question, _anonymous_types(facts))]
    for leaf, each in zip(leaves, facts, strict=True):
        scalar = leaf.const if each.data is None and not is_weight(leaf) else None
        key += leaf.is_const, None if scalar is None else scalar.tobytes()
    for region in regions:
        for node in region.nodes:
            inputs = tuple(map(numbers.get, inputs_of(node)))
            used = tuple([value.is_read for value in node.outputs[1:]])
            key.append((fingerprint(node), inputs, used))
            if node.subgraphs:
                key.append(object())
            for value in node.outputs:
                numbers[value] = (len(key), value.index)
        key.append(tuple([numbers[value] for value in region.outputs]))
    return tuple(key)


def _anonymous_types(facts: Sequence[Facts]) -> tuple[object, ...]:
    """Symbols are told apart by number, so that layers share a key although each has sizes of its own."""
    atoms = atoms_of(facts)
    alias = {size: atom(f"size{number}") for number, size in enumerate(atoms)}
    types = [
        (dtype, dtype is None, _renamed(shape, alias), _renamed(data, alias), format, bounds)
        for dtype, shape, data, format, bounds in facts
    ]
    # No check can make use of a condition that has a size from outside the region.
    conditions = frozenset(replace_atoms(each, alias) for each in conditions_among(atoms))
    return tuple(map(bounds_of, atoms)), conditions, *types


def _renamed(dims: Sequence[Dim | None] | None, alias: Mapping[Symbol, Dim]) -> Any:
    return dims and tuple([dim and replace_atoms(dim, alias) for dim in dims])

"""What takes the place of the nodes that cannot be run, or that give other numbers each time.

If both models have such a node, it is left out. What it reads is compared as if it were an output, and what it gives
is a further input, which both models get alike.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from gerewrite.analysis.attribute_text import attributes_of, text_of
from gerewrite.ir import order
from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import unknown_dim
from gerewrite.ir.internals import definition_of, facts_of, inputs_of, tensor_of
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.verify import regions
from gerewrite.verify.exporting import UnverifiableError, export
from gerewrite.verify.process import RunError
from gerewrite.verify.runtime import runtimes
from gerewrite.verify.runtime.mapped import is_large
from gerewrite.verify.sides import Side

_FLOAT32 = np.dtype(np.float32)


class StandIns:
    """For the nodes that are left out of two models. Those of `ours` are in running order, and give the types.

    Where a node's results have no known type, that of its first operand is tried, if `guesses` allows it.
    """

    def __init__(
        self, ours: Sequence[Node], theirs: Sequence[Node], copies: Mapping[Node, Node], *, guesses: bool
    ) -> None:
        self.nodes = dict.fromkeys([*ours, *theirs])
        # The name of the input that stands for each of their results, and its type by that name.
        self.names: dict[Value, str] = {}
        self.types: dict[str, Facts] = {}
        # What they read, in pairs, each under a description.
        self.operands: dict[str, tuple[Value, Value]] = {}
        self.has_guessed = False
        self._latest = Facts(_FLOAT32, (unknown_dim(),))
        replaced: set[Node] = set()
        for node, other in paired(ours, theirs, copies).items():
            if not _are_alike(node, other):
                continue
            self._compare_operands(node, other)
            if guesses or all(map(_has_known_type, _used(node))):
                self._replace_results(node, other)
                replaced.update((node, other))
        # Nothing stands for these, so whatever comes after them cannot be compared.
        self.obstacles = [node for node in self.nodes if node not in replaced]
        self.unreachable = order.descendants(self.obstacles)

    def _compare_operands(self, node: Node, other: Node) -> None:
        for port, (ours, theirs) in enumerate(zip(inputs_of(node), inputs_of(other), strict=True)):
            if ours is not None and theirs is not None and not _is_one_weight(ours, theirs):
                self.operands[_unused(f"input {port} of {node.label}", self.operands)] = ours, theirs

    def _replace_results(self, node: Node, other: Node) -> None:
        operand = next(iter(order.reads(node)), None)
        if operand is not None and _has_known_type(operand):
            self._latest = facts_of(operand)
        for value in _used(node):
            dtype, shape, *_ = facts_of(value)
            self.has_guessed |= not _has_known_type(value)
            name = _unused(f"the result {value.name!r}", self.types)
            self.names[value] = self.names[other.outputs[value.index]] = name
            self.types[name] = Facts(dtype or self._latest.dtype, self._latest.shape if shape is None else shape)


def paired(ours: Sequence[Node], theirs: Sequence[Node], copies: Mapping[Node, Node]) -> dict[Node, Node]:
    """For nodes of one model, the same in another: as `copies` says, or by their results' names, or else in order."""
    others = set(theirs)
    pairs = {node: copies[node] for node in ours if copies.get(node) in others}
    keys: list[Callable[[Node], Hashable]] = [lambda node: node.outputs[0].name, lambda node: node.type]
    for key in keys:
        taken = set(pairs.values())
        waiting = defaultdict[Hashable, deque[Node]](deque)
        for node in theirs:
            if node not in taken:
                waiting[key(node)].append(node)
        for node in ours:
            if node not in pairs and waiting[key(node)]:
                pairs[node] = waiting[key(node)].popleft()
    return {node: pairs[node] for node in ours if node in pairs}


def without_kernel(nodes: Sequence[Node]) -> set[Node]:
    """Those that the runtime cannot run. One node of each kind is loaded alone to find that out."""
    answers: dict[Hashable, bool] = {}
    found = set()
    for node in nodes:
        dtypes = [value.dtype for value in order.reads(node)]
        kind = (node.domain, node.type, definition_of(node), node.has_device_format, node.subgraphs, *map(str, dtypes))
        if kind not in answers:
            answers[kind] = _loads(node)
        if not answers[kind] or _returns_no_tensor(node):
            found.add(node)
    return found


def _returns_no_tensor(node: Node) -> bool:
    """A sequence or a map can be computed, but not compared. It has no dtype, although the operands have."""
    is_untyped = any(value.is_output and value.dtype is None for value in node.outputs)
    return is_untyped and node.graph.dialect == "onnx" and all(value.dtype is not None for value in order.reads(node))


def _loads(node: Node) -> bool:
    region = regions.collect(node.outputs[:1], lambda each: each is node)
    facts = [facts_of(leaf) for leaf in region.leaves]
    typed = [each._replace(dtype=each.dtype or _FLOAT32) for each in facts]
    try:
        side = Side(export(region, {leaf: number for number, leaf in enumerate(region.leaves)}, typed))
    except UnverifiableError:
        return typed != facts and node.graph.dialect == "onnx" and definition_of(node) is None
    exported = side.exported
    in_onnxruntime = bool(runtimes.onnxruntime()) and exported.suits_onnxruntime
    if exported.opaque and not (in_onnxruntime and runtimes.known_operators().issuperset(exported.opaque)):
        return False
    try:
        side.load(in_onnxruntime=in_onnxruntime)
    except RunError:
        # If a dtype had to be guessed, the guess may be all that is wrong.
        return typed != facts
    return True


def _are_alike(a: Node, b: Node) -> bool:
    """Whether they do the same with equal operands. A rewrite may have changed what is in a subgraph."""
    return not a.subgraphs and _description(a) == _description(b)


def _description(node: Node) -> object:
    attributes = {name: text_of(value) for name, value in attributes_of(node).items()}
    ports = [value is None for value in inputs_of(node)], len(node.outputs)
    return node.graph.dialect, node.domain, node.type, node.overload, attributes, ports


def _is_one_weight(a: Value, b: Value) -> bool:
    tensor = tensor_of(a)
    return tensor is not None and tensor is tensor_of(b) and is_large(tensor)


def _used(node: Node) -> list[Value]:
    return [value for value in node.outputs if value.is_read]


def _has_known_type(value: Value) -> bool:
    return value.dtype is not None and facts_of(value).shape is not None


def _unused(name: str, taken: Mapping[str, object]) -> str:
    return f"{name} ({len(taken)})" if name in taken else name

"""Makes profiles: counts the work of each node, and has onnxruntime time an ONNX model."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from gerewrite.dialects.onnx.dialect import OnnxDialect
from gerewrite.errors import GerewriteError
from gerewrite.ir import edits, order
from gerewrite.ir.clone import clone
from gerewrite.ir.desc import Array
from gerewrite.ir.dims import Shape
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of, graphs_in
from gerewrite.ir.model import Model
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.measuring.blocks import blocks_of
from gerewrite.measuring.counting import bytes_of, macs_of
from gerewrite.measuring.inputs import fix_shapes
from gerewrite.measuring.profiles import NodeCost
from gerewrite.ops.costs import UncountableError
from gerewrite.transforms import function_calls
from gerewrite.verify import regions
from gerewrite.verify.process import RunError
from gerewrite.verify.runtime import runtimes
from gerewrite.verify.worker import KernelCall

# The profiler's record is large, so it gets no more runs than this.
_MAX_TRACED_RUNS = 5


class Profiler:
    """Works on a copy of a graph, in which the model's functions are inlined and no two nodes have one name."""

    def __init__(self, graph: Graph, arrays: Mapping[str, Array]) -> None:
        self.arrays = arrays
        self._graph = graph
        self._copy = clone(graph)
        # For each node of the copy, the node of the file that it is, or is a part of.
        self._originals = dict(zip(self._copy.get_all_nodes(), graph.get_all_nodes(), strict=True))
        self._inline_functions()
        # What one run has executed, and the least time of each node in a run. They are empty until `trace` is called.
        self._calls: dict[Node, list[KernelCall]] = {}
        self._seconds: dict[Node, float] = {}

    def _inline_functions(self) -> None:
        dialect = dialect_of(self._copy)
        if not isinstance(dialect, OnnxDialect):
            return
        for key in function_calls.with_callers(dialect, lambda function: True):
            for node, call in function_calls.inline_calls(self._copy, dialect, key).items():
                self._originals[node] = self._originals[call]

    def trace(self, path: Path, threads: int, runs: int) -> None:
        """Save the model there, and run it under onnxruntime's profiler. Raises `RunError`."""
        if self._graph.dialect != "onnx":
            raise RunError("only ONNX models run in onnxruntime")
        if not runs:
            raise RunError("no runs were asked for")
        if not runtimes.onnxruntime():
            raise RunError("onnxruntime is not installed")
        nodes = {f"node<{number}>": node for number, node in enumerate(_operators(self._copy))}
        for name, node in nodes.items():
            edits.set_node_name(node, name)
        try:
            Model(self._copy).save(path)
        except GerewriteError as error:
            raise RunError(str(error)) from None
        traces = runtimes.measured("trace_kernels", str(path), self.arrays, threads, min(runs, _MAX_TRACED_RUNS))
        if not traces:
            raise RunError("one run has more steps than onnxruntime's profiler records")
        for call in traces[0]:
            if call.name in nodes:
                self._calls.setdefault(nodes[call.name], []).append(call)
        times = [self._seconds_in(trace, nodes) for trace in traces]
        # Whatever else the machine does can only add to a kernel's time.
        self._seconds = {node: min(each[node] for each in times if node in each) for node in times[0]}

    def _seconds_in(self, trace: list[KernelCall], nodes: Mapping[str, Node]) -> dict[Node, float]:
        """The time of each node in one run.

        For an operator that it has no kernel for, onnxruntime runs the nodes of ONNX's definition, under other names.
        They run just before what reads their result, and that tells whose they are.
        """
        totals: dict[Node, float] = defaultdict(float)
        unnamed = 0.0
        for call in trace:
            if (node := nodes.get(call.name)) is None:
                unnamed += call.seconds
                continue
            totals[node] += call.seconds
            if unnamed:
                # Or else they are the Casts that onnxruntime adds for a kernel that takes no float16.
                owners = self._unrecorded_behind(order.reads(node)) or [node]
                for owner in owners:
                    totals[owner] += unnamed / len(owners)
                unnamed = 0.0
        last = self._unrecorded_behind(self._copy.outputs)
        for owner in last if unnamed else ():
            totals[owner] += unnamed / len(last)
        # The profiler gives an If or a Loop the time of all that is in it.
        own = dict(totals)
        for node, seconds in totals.items():
            if (parent := node.graph.parent) in own:
                own[parent] = max(own[parent] - seconds, 0)
        return own

    def _unrecorded_behind(self, values: Sequence[Value]) -> list[Node]:
        """A Cast that is not in the record has been dropped, since it changes nothing."""
        region = regions.collect(values, lambda node: node not in self._calls)
        return [node for node in region.nodes if node.type != "Cast"]

    def constant_work(self) -> list[Node]:
        """The timed nodes that depend on no input. With its optimisation on, a runtime folds them or fuses them."""
        found: dict[Node, None] = {}
        for node in _operators(self._copy):
            if not node.is_stateful and all(each.is_const or each.producer in found for each in order.reads(node)):
                found[node] = None
        return [node for node in found if node in self._seconds]

    def constant_share(self) -> float:
        """The part of the nodes' time that `constant_work` takes."""
        return sum(self._seconds[node] for node in self.constant_work()) / (sum(self._seconds.values()) or 1)

    def costs(self) -> list[NodeCost]:
        """The cost of each operator of the file, in running order."""
        fix_shapes(self._copy, self.arrays)
        parts = defaultdict(list)
        for node in _operators(self._copy):
            parts[self._originals[node]].append(node)
        blocks = blocks_of(_operators(self._graph))
        return [self._cost(node, block, parts[node]) for node, block in blocks.items()]

    def _cost(self, original: Node, block: str, parts: list[Node]) -> NodeCost:
        macs: int | None
        reason = None
        try:
            macs = sum(map(self._macs, parts))
        except UncountableError as error:
            macs, reason = None, str(error)
        sizes = [self._bytes(node) for node in parts]
        times = [self._seconds[node] for node in parts if node in self._seconds]
        size = None if None in sizes else sum(filter(None, sizes))
        return NodeCost(original, block, macs, size, sum(times) if times else None, reason)

    def _macs(self, node: Node) -> int:
        count = self._executions(node)
        if count is None:
            if macs_of(node):
                raise UncountableError("only a run tells how often it is executed")
            return 0
        return sum(macs_of(node, functools.partial(self._shape, turn, count)) for turn in range(count))

    def _bytes(self, node: Node) -> int | None:
        count = self._executions(node)
        if count is None:
            return None
        sizes = [bytes_of(node, functools.partial(self._shape, turn, count)) for turn in range(count)]
        return None if None in sizes else sum(filter(None, sizes))

    def _executions(self, node: Node) -> int | None:
        """How often a node is executed in one run, if that is known."""
        owner = node.graph.parent
        if owner is None:
            return 1
        if owner.type == "PartitionedCall":
            return self._executions(owner)
        if not self._calls:
            return None
        # A node that onnxruntime has replaced by its definition is not in the record, but its neighbours are.
        recorded = [node] if node in self._calls else node.graph.get_direct_nodes()
        return max(len(self._calls.get(each, ())) for each in recorded)

    def _shape(self, turn: int, count: int, value: Value) -> Shape | None:
        """The shape in one of `count` executions of a node: as inferred, or else as the profiler has seen it."""
        producer = value.producer
        is_fixed = value.shape is not None and all(isinstance(dim, int) for dim in value.shape)
        if is_fixed or producer is None or producer not in self._calls:
            return value.shape
        # The record leaves out the results that are not computed, and those that are no tensors.
        computed = [each for each in producer.outputs if each.name]
        calls = self._calls[producer]
        if len(calls) == count:
            calls = [calls[turn]]
        if value not in computed or any(len(call.shapes) != len(computed) for call in calls):
            return value.shape
        seen = {call.shapes[computed.index(value)] for call in calls}
        return seen.pop() if len(seen) == 1 else value.shape


def _operators(root: Graph) -> list[Node]:
    return [node for graph in graphs_in(root) for node in graph.topological_order() if node.is_operator]

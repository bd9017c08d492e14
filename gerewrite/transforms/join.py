"""`join`: one model that runs two, one after the other."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gerewrite.analysis.signature import Signature, output_names
from gerewrite.dialects.onnx.function_graphs import onnx_dialect_of
from gerewrite.editing.checked_edit import checked_edit
from gerewrite.errors import ArgumentError, EditError, GerewriteWarning, UsageError
from gerewrite.ir import copies, edits
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.clone import clone
from gerewrite.ir.desc import Array, TensorDesc
from gerewrite.ir.dims import Dim, Shape, Symbol, atom, is_unknown, replace_atoms
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import desc_of, input_descs_of, live_producer, output_node_of, position_of, state_of
from gerewrite.ir.model import Model
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.rewrite.report import ModelCheck
from gerewrite.transforms import foreign_graphs, input_shapes, opsets
from gerewrite.transforms.connections import Connect, connections
from gerewrite.transforms.headers import edited_header
from gerewrite.transforms.step import check_step, fitted_checks, refuse_unverified
from gerewrite.verify import Relation
from gerewrite.verify.checks import CheckSettings
from gerewrite.verify.models.relations import Arrays, RunGraph


class Joined(NamedTuple):
    """The new model; what feeds each connected input of the second one; and how the check went."""

    model: Model
    feeders: dict[str, str]
    check: ModelCheck


def checked_join(a: Model, b: Model, connect: Connect, checks: CheckSettings) -> Joined:
    """`join`, with an account of it."""
    if not isinstance(a, Model) or not isinstance(b, Model) or not isinstance(connect, Mapping):
        raise ArgumentError("join takes two models, from load(...) or Model(graph), and a mapping of names")
    if not b.graph.outputs:
        raise UsageError("the second model has no output")
    with bulk_work():
        feeders = connections(a.graph, b.graph, connect)
        model = a.copy()
        model.path = None
        state_of(model.graph).add_readings((*state_of(a.graph).readings, *state_of(b.graph).readings))
        joiner = _Joiner(model.graph, feeders)
        try:
            # The samples and the assumptions are of the joined model, not of its halves.
            joiner.add(b.graph, CheckSettings(checks.verify, checks.required))
        except EditError as error:
            raise UsageError(f"the models cannot be joined: {error}") from None
        # Copies, since a model may be joined to itself.
        in_turn = _in_turn(clone(a.graph), clone(b.graph), joiner)
        checks = fitted_checks(checks, model.graph)
        check = check_step(in_turn, model.graph, checks, "the joined model does not give what the two give in turn")
    if check.verdict == "unverified":
        refuse_unverified("the joined model", check.detail, checks)
    return Joined(model, feeders, check)


class _Output(NamedTuple):
    name: str
    value: Value
    desc: TensorDesc | None


class _Joiner:
    """Adds the second model to `graph`, which is a copy of the first."""

    def __init__(self, graph: Graph, feeders: dict[str, str]) -> None:
        self.graph = graph
        self.feeders = feeders
        # The inputs that the result has for the second model, by their names in that.
        self.new_inputs: dict[str, Value] = {}
        # For each node that has been copied, its position in the second model.
        self.copied: dict[Node, int] = {}

    def add(self, second: Graph, checks: CheckSettings) -> None:
        with checked_edit(self.graph, keep_signature=self.graph.dialect == "onnx") as edit:
            self._append(second, checks)
            edit.require_valid("the joined model is not valid")

    def _append(self, second: Graph, checks: CheckSettings) -> None:
        graph = self.graph
        if graph.dialect == second.dialect == "onnx":
            _merge_headers(graph, second, checks)
        second = foreign_graphs.fitted(second, graph, checks)
        self._fix_sizes(second)
        sources = {value.name: value for value in graph.inputs} | dict(
            zip(output_names(graph), graph.outputs, strict=True)
        )
        fed = {value: sources[self.feeders[value.name]] for value in second.inputs if value.name in self.feeders}
        sizes = _second_sizes(graph, second, fed)
        kept = [output for output in _outputs(graph) if output.name not in self.feeders.values()]
        inputs = graph.inputs
        graph.set_outputs([])
        values = self._copy(second, fed, sizes)
        graph.set_inputs([*inputs, *self.new_inputs.values()])
        added = [_copied_output(output, values, sizes) for output in _outputs(second)]
        self._set_boundary(inputs, kept, added)
        _keep_last_orderings(second, graph, values)

    def _fix_sizes(self, second: Graph) -> None:
        """Where the second model takes one size only, the result must not take others."""
        signature = Signature.of(self.graph)
        given = {terminal.name: terminal.facts.shape for terminal in (*signature.inputs, *signature.outputs)}
        free = input_shapes.named_sizes(self.graph)
        numbers: dict[Symbol, Dim] = {}
        for value in second.inputs:
            pairs = zip(given.get(self.feeders.get(value.name, "")) or (), value.shape or (), strict=False)
            for axis, (dim, size) in enumerate(pairs):
                if not isinstance(dim, Symbol) or isinstance(size, Symbol):
                    continue
                if dim not in free:
                    _warn(f"the second model takes {value.name!r} only with {size} at axis {axis}; nothing checks that")
                elif numbers.setdefault(dim, size) != size:
                    raise UsageError(f"the second model needs {str(dim)!r} to be both {numbers[dim]} and {size}")
        for dim, size in numbers.items():
            name = "a size of the first model's inputs" if dim.is_unknown else repr(str(dim))
            _warn(f"{name} is now {size}, which is all that the second model takes")
        input_shapes.replace_sizes(self.graph, numbers)

    def _copy(self, second: Graph, fed: dict[Value, Value], sizes: dict[Symbol, Dim]) -> dict[Value, Value]:
        builder = GraphBuilder(self.graph)
        values = dict(fed)
        for value in second.inputs:
            data = live_producer(value)
            if value in fed:
                # What ran after the input runs after what feeds it.
                builder.copies[data] = live_producer(fed[value])
            else:
                self.new_inputs[value.name] = copies.copy_node(builder, data, values).outputs[0]
        foreign_graphs.copy_fitted(builder, second, values)
        copied = {value: copy for value, copy in values.items() if value not in fed}
        for copy in copied.values():
            stated = desc_of(copy)
            if stated is not None and (desc := _with_sizes(stated, sizes)) != stated:
                edits.set_desc(copy, desc)
        copies.keep_names(copied)
        self.copied = {live_producer(copy): position_of(live_producer(value)) for value, copy in copied.items()}
        return values

    def _set_boundary(self, inputs: Sequence[Value], kept: list[_Output], added: list[_Output]) -> None:
        """Name the inputs and outputs as they were. Where two clash, the one that comes first here keeps its name."""
        graph = self.graph
        named = {value: value.name for value in inputs}
        added = [self._named_output(output, named, "second") for output in added]
        for name, value in self.new_inputs.items():
            if name in named.values():
                hint = (
                    f"; --connect {name}={name} feeds both from one" if name in (each.name for each in inputs) else ""
                )
                _warn(f"the input {name!r} of the second model is now {value.name!r}, since its name is taken{hint}")
                name = value.name
            _rename(value, name)
            named[value] = name
        kept = [self._named_output(output, named, "first") for output in kept]
        outputs = [*kept, *added]
        graph.set_outputs([output.value for output in outputs])
        if graph.dialect == "onnx":
            descs = {port: output.desc for port, output in enumerate(outputs) if output.desc is not None}
            edits.set_input_descs(_output_node(graph), descs)

    def _named_output(self, output: _Output, named: dict[Value, str], which: str) -> _Output:
        name, value, _ = output
        if named.get(value) == name:
            return output
        if self.graph.dialect != "onnx":
            # GE's outputs go by position, and their names are those of nodes.
            if value not in named and name not in named.values() and not value.index and ":" not in name:
                _rename(value, name)
            named.setdefault(value, value.name)
            return output
        if name in named.values():
            name = state_of(self.graph).value_names.fresh(name)
            _warn(f"the output {output.name!r} of the {which} model is now {name!r}, since its name is taken")
        if value in named or value in self.graph.inputs:
            value = GraphBuilder(self.graph).node("Identity", [value], {}).outputs[0]
        _rename(value, name)
        named[value] = name
        return _Output(name, value, output.desc)


def _merge_headers(graph: Graph, second: Graph, checks: CheckSettings) -> None:
    """The result has the later of the two opsets and IR versions, and the metadata of both models."""
    theirs = onnx_dialect_of(second)
    opsets.set_opset(graph, max(onnx_dialect_of(graph).opset, theirs.opset), checks)
    with edited_header(graph) as header:
        header.ir_version = max(header.ir_version, theirs.header.ir_version)
        keys = {entry.key for entry in header.metadata_props}
        header.metadata_props.extend(entry for entry in theirs.header.metadata_props if entry.key not in keys)


def _outputs(graph: Graph) -> list[_Output]:
    descs = input_descs_of(_output_node(graph))
    pairs = zip(output_names(graph), graph.outputs, strict=True)
    return [_Output(name, value, descs.get(port)) for port, (name, value) in enumerate(pairs)]


def _output_node(graph: Graph) -> Node:
    node = output_node_of(graph)
    assert node is not None
    return node


def _copied_output(output: _Output, values: Mapping[Value, Value], sizes: Mapping[Symbol, Dim]) -> _Output:
    """An output of the second model. Its type is what inference tells, and else what that model states."""
    value = values[output.value]
    if output.desc is None:
        return _Output(output.name, value, None)
    desc = _with_sizes(output.desc, sizes)
    shape = desc.shape if value.shape is None else value.shape
    if shape is not None and desc.shape is not None and len(shape) == len(desc.shape):
        pairs = zip(shape, desc.shape, strict=True)
        shape = tuple(stated if is_unknown(inferred) else inferred for inferred, stated in pairs)
    return _Output(output.name, value, desc.replace(shape=shape))


def _second_sizes(graph: Graph, second: Graph, fed: Mapping[Value, Value]) -> dict[Symbol, Dim]:
    """What the second model's names of sizes become: the sizes that it is fed, or else names that the first lacks."""
    candidates: dict[Symbol, set[Dim]] = {}
    for value, source in fed.items():
        for name, size in zip(value.shape or (), source.shape or (), strict=False):
            if isinstance(name, Symbol) and name.is_plain and not is_unknown(size):
                candidates.setdefault(name, set()).add(size)
    sizes = {name: found.pop() for name, found in candidates.items() if len(found) == 1}
    ours = _stated_names(graph)
    theirs = _stated_names(second)
    taken = ours | theirs
    for name in sorted((ours & theirs) - sizes.keys(), key=str):
        numbered = (atom(f"{name}_{number}") for number in itertools.count(1))
        new = next(each for each in numbered if each not in taken)
        sizes[name] = new
        taken.add(new)
    return sizes


def _stated_names(graph: Graph) -> set[Symbol]:
    descs = [desc_of(value) for node in graph.get_all_nodes() for value in node.outputs]
    descs += input_descs_of(_output_node(graph)).values()
    dims: Iterable[Dim] = (dim for desc in descs if desc is not None for dim in desc.shape or ())
    return {name for dim in dims if isinstance(dim, Symbol) for name in dim.atoms() if not name.is_unknown}


def _with_sizes(desc: TensorDesc, sizes: Mapping[Symbol, Dim]) -> TensorDesc:
    if desc.shape is None:
        return desc
    shape: Shape = tuple(replace_atoms(dim, sizes) for dim in desc.shape)
    return desc if shape == desc.shape else desc.replace(shape=shape)


def _rename(value: Value, name: str) -> None:
    """Give a value a name, and another to whatever inner value has it."""
    state = state_of(value.graph)
    names = state.value_names if state.dialect.names_values else state.node_names
    holders: list[Value | Node] = [*names.holders(name)]
    for holder in holders:
        if holder is not value and holder is not value.producer:
            holder.name = names.fresh(name)
    value.name = name


def _keep_last_orderings(second: Graph, graph: Graph, values: Mapping[Value, Value]) -> None:
    """A control edge into GE's NetOutput is what makes a node without results run."""
    for node in _output_node(second).get_in_control_nodes():
        if not node.outputs:
            raise EditError(f"{node.label} has no output, and only a control edge makes it run")
        graph.add_control_edge(live_producer(values[node.outputs[0]]), _output_node(graph))


def _in_turn(first: Graph, second: Graph, joiner: _Joiner) -> Relation:
    names = output_names(first)
    defaults = {
        value.name: attrs["value"] for value in first.inputs if "value" in (attrs := live_producer(value).attrs)
    }

    def compute(run: RunGraph, inputs: Arrays) -> list[Array]:
        results = run(first, inputs)
        known = defaults | dict(inputs) | dict(zip(names, results, strict=True))
        given = {name: known[source] for name, source in joiner.feeders.items()}
        given |= {name: inputs[value.name] for name, value in joiner.new_inputs.items() if value.name in inputs}
        kept = [array for name, array in zip(names, results, strict=True) if name not in joiner.feeders.values()]
        return [*kept, *run(second, given)]

    in_first, in_second = ({position_of(node): node for node in graph.get_all_nodes()} for graph in (first, second))
    originals = {
        node: in_second.get(joiner.copied[node]) if node in joiner.copied else in_first.get(position_of(node))
        for node in joiner.graph.get_all_nodes()
    }
    return Relation([first, second], compute, copies={node: old for node, old in originals.items() if old})


def _warn(message: str) -> None:
    warnings.warn(message, GerewriteWarning, 3)

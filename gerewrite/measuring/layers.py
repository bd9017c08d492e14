"""Ranks the layers of a model B by the error that each adds to what the model A computes."""

from __future__ import annotations

import math
import sys
import tempfile
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gerewrite.analysis.samples import Sample
from gerewrite.errors import EvaluationError, plural, printable
from gerewrite.ir.desc import Array
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import inputs_of, live_producer
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.measuring.inputs import described, inputs_of_other
from gerewrite.measuring.pairing import Pairing
from gerewrite.measuring.profiles import name_of
from gerewrite.measuring.tensors import Tensors, is_conversion, relative_error
from gerewrite.verify.models import noise
from gerewrite.verify.models.check import output_pairs
from gerewrite.verify.models.stand_ins import paired
from gerewrite.verify.runtime.mapped import Feed

# A brief text lists this many layers, and this many names of other things.
_BRIEF_LAYERS, _BRIEF_NAMES = 15, 5
# An own error is checked for a false pair before it if it is this large, and at most so many pairs back.
_SUSPECT, _MAX_BACK = 0.05, 5
# It was due to a false pair if it falls to this share without that pair.
_CURED = 0.25
_ROUNDING = 1e-5


class LayerError(NamedTuple):
    """A layer: the nodes that compute one paired tensor from earlier ones. None is an error that was not measured."""

    # The node of A that has the layer's products, or else the one that gives its result.
    node: Node
    # That result, in A.
    tensor: Value
    # As the models run, and when the layer is fed A's values.
    error: float | None
    own_error: float | None
    # All the layer's nodes, in A and in B.
    nodes: list[Node]
    other_nodes: list[Node]

    @property
    def name(self) -> str:
        """That of `node`; or for an input that B converts, the input's."""
        return name_of(self.node) if self.node.is_operator else self.tensor.name


class Layers(NamedTuple):
    """The layers, worst first, and what they leave out."""

    ranked: list[LayerError]
    # A's tensors that have no partner, and the nodes of each model that could not be run, with the reason.
    unpaired: list[Value]
    failures: Mapping[str, Mapping[Node, str]]
    inputs: str

    def to_dict(self) -> dict[str, Any]:
        """The keys that `--layers` adds to `--json`."""
        layers = [
            {
                "name": each.name,
                "type": each.node.type,
                "tensor": each.tensor.name,
                "error": _for_json(each.error),
                "own_error": _for_json(each.own_error),
                "nodes": list(map(name_of, each.nodes)),
                "other_nodes": list(map(name_of, each.other_nodes)),
            }
            for each in self.ranked
        ]
        not_run = [
            {"model": model, "name": name_of(node), "type": node.type, "reason": reason}
            for model, failures in self.failures.items()
            for node, reason in failures.items()
        ]
        unpaired = [value.name for value in self.unpaired]
        return {"layers": layers, "unpaired": unpaired, "not_run": not_run, "input": self.inputs}

    def text(self, *, everything: bool) -> str:
        """For reading."""
        row = "{:>10} {:>10}  {}".format
        shown = self.ranked if everything else self.ranked[:_BRIEF_LAYERS]
        lines = [f"relative error of {plural(len(self.ranked), 'layer')}, on {self.inputs}:"]
        lines.append(row("own", "as run", "layer"))
        for each in shown:
            errors = ("-" if error is None else f"{error:.3g}" for error in (each.own_error, each.error))
            lines.append(row(*errors, f"{each.name} ({each.node.type})"))
        if len(shown) < len(self.ranked):
            lines.append(f"and {len(self.ranked) - len(shown):,} more (--all lists them)")
        if self.unpaired:
            names = [value.name for value in self.unpaired]
            listed = names if everything or len(names) <= _BRIEF_NAMES else [*names[:_BRIEF_NAMES], "..."]
            lines.append(f"no partner in B for {plural(len(names), 'tensor')} of A: {', '.join(listed)}")
        for model, failures in self.failures.items():
            for node, reason in list(failures.items())[: None if everything else _BRIEF_NAMES]:
                lines.append(f"in {model}, {node.label} could not be run, nor what needs it: {reason}")
        return "\n".join(map(printable, lines))


def _for_json(error: float | None) -> float | None:
    """JSON has no infinity."""
    return error and min(error, sys.float_info.max)


def compare_layers(a: Graph, b: Graph, samples: Sequence[Sample]) -> Layers:
    """Tensors are paired on the first sample. Each error is the largest on any sample."""
    first, second = Tensors(a), Tensors(b)
    given = _given(first, second)
    outputs = {theirs: ours for ours, theirs in output_pairs(a, b).values()} if len(a.outputs) == len(b.outputs) else {}
    partners: dict[Value, Value] | None = None
    worst: dict[Value, LayerError] = {}
    with tempfile.TemporaryDirectory(prefix="gerewrite-") as folder:
        for sample in samples:
            arrays = {value: sample.arrays[value.name] for value in a.inputs if value.name in sample.arrays}
            recorded = first.record(arrays, Path(folder, "a"))
            fed = {value: partner for value, partner in given.items() if partner in recorded}
            if partners is None:
                partners = Pairing(first, second, recorded, fed, outputs).run()
            comparison = _Comparison(first, second, recorded, partners, fed)
            for layer in comparison.layers(Path(folder, "b")):
                earlier = worst.get(layer.tensor, layer)
                error, own_error = _larger(layer.error, earlier.error), _larger(layer.own_error, earlier.own_error)
                worst[layer.tensor] = layer._replace(error=error, own_error=own_error)
    found = set((partners or {}).values())
    layers = _with_conversions([layer for layer in worst.values() if layer.tensor in found], first)
    shapes = {name: array.shape for name, array in samples[0].arrays.items()}
    return Layers(
        ranked=sorted(layers, key=lambda layer: math.inf if layer.own_error is None else -layer.own_error),
        unpaired=[value for value in first.positions if value not in found and value.dtype is not None],
        failures={"A": first.failures, "B": second.failures},
        inputs=described(samples[0].label, shapes) if len(samples) == 1 else plural(len(samples), "sample"),
    )


def _with_conversions(layers: Sequence[LayerError], first: Tensors) -> list[LayerError]:
    """Where A too quantises or casts a tensor, that step counts for the layer that makes the tensor."""
    joined: dict[Value, LayerError] = {}
    # For each tensor, the one under which its layer is kept.
    homes: dict[Value | None, Value] = {}
    for layer in sorted(layers, key=lambda each: first.positions.get(each.tensor, -1)):
        only_converts = layer.nodes and all(map(is_conversion, layer.nodes))
        home = homes.get(inputs_of(layer.nodes[0])[0]) if only_converts else None
        if home is None or layer.own_error is None or joined[home].own_error is None:
            homes[layer.tensor] = layer.tensor
            joined[layer.tensor] = layer
            continue
        homes[layer.tensor] = home
        maker = joined[home]
        joined[home] = maker._replace(
            error=_larger(maker.error, layer.error),
            own_error=_larger(maker.own_error, layer.own_error),
            nodes=maker.nodes + layer.nodes,
            other_nodes=maker.other_nodes + layer.other_nodes,
        )
    return list(joined.values())


def _larger(*errors: float | None) -> float | None:
    return max((error for error in errors if error is not None), default=None)


def _given(first: Tensors, second: Tensors) -> dict[Value, Value]:
    """The values that B takes from A in any case: the inputs, and random numbers."""
    ours, theirs = ({value.name: value for value in side.graph.inputs} for side in (first, second))
    given = {theirs[name]: ours[source] for name, source in inputs_of_other(first.graph, second.graph).items()}
    our_noise, their_noise = (list(filter(noise.is_noise, side.nodes)) for side in (first, second))
    return given | {other.outputs[0]: node.outputs[0] for node, other in paired(our_noise, their_noise, {}).items()}


class _Comparison:
    """The errors on one input, on which A has been `recorded`. Pairs that prove false are taken out of `partners`."""

    def __init__(
        self,
        first: Tensors,
        second: Tensors,
        recorded: Mapping[Value, Feed],
        partners: dict[Value, Value],
        given: Collection[Value],
    ) -> None:
        self._first = first
        self._second = second
        self._recorded = recorded
        self._partners = partners
        self._given = given
        # For each paired tensor of A: B's values for it, its layer, and the tensors that this layer is fed.
        self._forms: dict[Value, list[Value]] = defaultdict(list)
        self._layers: dict[Value, LayerError] = {}
        self._sources: dict[Value, set[Value]] = {}
        for value, partner in partners.items():
            if value not in given and partner in recorded:
                self._forms[partner].append(value)

    def layers(self, path: Path) -> list[LayerError]:
        """In running order. B's run is recorded in that file."""
        as_run = self._second.record({value: self._fed(value) for value in self._given}, path)
        errors = {}
        for tensor, forms in self._forms.items():
            results = {value: as_run[value] for value in forms if value in as_run}
            errors[tensor] = self._error(tensor, self._original(tensor), results)
        waiting = list(self._forms)
        for tensor in waiting:
            if tensor not in self._forms:
                continue
            self._layers[tensor], self._sources[tensor] = self._measure(tensor, errors[tensor], without=())
            if false := self._false_pairs_before(self._layers[tensor]):
                for each in false:
                    for value in self._forms.pop(each):
                        del self._partners[value]
                    del self._layers[each]
                waiting += [each for each in self._layers if not false.isdisjoint(self._sources[each])]
        return list(self._layers.values())

    def _original(self, tensor: Value) -> Array:
        return self._first.real(tensor, self._recorded[tensor])

    def _fed(self, value: Value) -> Array:
        return self._second.stored(value, self._original(self._partners[value]))

    def _error(self, tensor: Value, expected: Array, results: Mapping[Value, Feed]) -> float | None:
        """The largest among B's forms of a tensor, such as before and after its quantisation."""
        original = self._original(tensor)
        comparable = (value for value in results if results[value].shape == expected.shape == original.shape)
        found = (self._second.real(value, results[value]) for value in comparable)
        return max((relative_error(expected, each, original) for each in found), default=None)

    def _measure(self, tensor: Value, error: float | None, without: Collection[Value]) -> tuple[LayerError, set[Value]]:
        """The layer that ends at a tensor, as if some others had no partner; and the tensors that it is fed."""
        forms = self._forms[tensor]

        def is_fed(value: Value) -> bool:
            partner = self._partners.get(value)
            return value in self._given or (
                partner in self._recorded and partner is not tensor and partner not in without
            )

        region = self._second.region(forms, is_fed)
        fed = {leaf: self._fed(leaf) for leaf in region.leaves if is_fed(leaf)}
        sources = {self._partners[leaf] for leaf in fed}
        own_error = None
        try:
            results = self._second.compute(region, fed.get)
            own_error = self._error(tensor, self._expected(tensor, fed), dict(zip(forms, results, strict=True)))
        except EvaluationError as failure:
            self._second.failures.setdefault(live_producer(forms[0]), str(failure))
        own = self._first.region(
            [tensor], lambda value: value in self._forms and value is not tensor and value not in without
        )
        nodes = self._first.on_data_path(own)
        main = next((node for node in reversed(nodes) if node in self._first.products), live_producer(tensor))
        return LayerError(main, tensor, error, own_error, nodes, self._second.on_data_path(region)), sources

    def _expected(self, tensor: Value, fed: Mapping[Value, Array]) -> Array:
        """What A's layer gives for the very numbers that B's is fed. Their rounding is the error of earlier layers."""
        rounded = {}
        for value, array in fed.items():
            source = self._partners[value]
            if source is not tensor and (value in self._second.quantisations or value.dtype != source.dtype):
                rounded[source] = self._first.stored(source, self._second.real(value, array), exactly=True)
        if not rounded:
            return self._original(tensor)
        # Only what lies between those sources and the tensor has to be computed again.
        first = self._first
        sources = {self._partners[value] for value in fed} - {tensor}
        start = min(first.positions.get(source, -1) for source in rounded)
        between = first.region([tensor], lambda value: value in sources or first.positions.get(value, start) < start)
        changed = {tensor}
        for node in between.nodes:
            if any(operand in rounded or operand in changed for operand in first.data_operands(node)):
                changed.update(set(node.outputs) - sources)
        region = first.region([tensor], lambda value: value in self._recorded and value not in changed)
        (result,) = self._first.compute(region, lambda value: rounded.get(value, self._recorded.get(value)))
        return self._first.real(tensor, result)

    def _false_pairs_before(self, layer: LayerError) -> set[Value]:
        """Tensors that look alike may differ on purpose, as where a factor has moved from one layer to the next.

        Both layers then seem to be wrong, although they are right together.
        """
        own_error = layer.own_error
        as_run = math.inf if layer.error is None else layer.error
        if own_error is None or own_error <= min(_SUSPECT, 2 * as_run + _ROUNDING):
            return set()

        def suspects(tensor: Value, depth: int) -> set[Value]:
            found: set[Value] = set()
            for source in self._sources[tensor] & self._layers.keys() if depth else ():
                if (self._layers[source].own_error or 0) > min(own_error, 1) * _CURED:
                    found.add(source)
                elif earlier := suspects(source, depth - 1):
                    found |= {source, *earlier}
            return found

        without = suspects(layer.tensor, _MAX_BACK) - {layer.tensor}
        if not without:
            return set()
        together = self._measure(layer.tensor, layer.error, without)[0].own_error
        apart = min(own_error, max(self._layers[each].own_error or 0 for each in without))
        return without if together is not None and together < apart * _CURED else set()

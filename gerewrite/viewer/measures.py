"""The figures by which a page colours nodes. They are those of `profile`, and of `diff` with `layers`."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gerewrite.commands.diff import diff
from gerewrite.commands.profile import profile
from gerewrite.errors import UsageError, suggest
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.ir.node import Node
from gerewrite.measuring.inputs import described, input_types
from gerewrite.measuring.layers import LayerError
from gerewrite.measuring.profiles import Profile
from gerewrite.options import Shapes, ViewOptions, as_names
from gerewrite.transforms.input_shapes import parse_shapes
from gerewrite.viewer.data import Measure
from gerewrite.viewer.titles import main_node

# What `--color` takes, and the measure that the page then opens with.
COLORS: dict[str, Measure] = {"time": "seconds", "cost": "macs", "error": "own_error"}


@dataclass
class Measured:
    """What is known of one model. None is a figure that could not be had."""

    figures: dict[Node, dict[Measure, float | None]] = field(default_factory=lambda: defaultdict(dict))
    # For each measure, how it was taken.
    notes: dict[Measure, str] = field(default_factory=dict)
    # All nodes of a layer have its error, and one of them stands for it in a ranking.
    leads: set[Node] = field(default_factory=set)


def colors_in(options: ViewOptions, models: int) -> list[str]:
    """What is asked for, of a page with this many models. A folder of dumps counts as none."""
    colors = as_names(options["color"])
    if unknown := [each for each in colors if each not in COLORS]:
        raise UsageError(f"color is one of {', '.join(COLORS)}, not {unknown[0]!r}{suggest(str(unknown[0]), COLORS)}")
    if colors and models not in (1, 2):
        raise UsageError("--color is for one model or two")
    if "error" in colors and models != 2:
        raise UsageError("--color error needs two models to compare, or one with --pass or --optimize")
    return colors


def measure(graphs: Sequence[Graph], options: ViewOptions) -> list[Measured]:
    """Measure one model or two as `color` asks. Both get the same input."""
    colors = options["color"]
    measured = [Measured() for _ in graphs]
    models = [Model(graph) for graph in graphs]
    samples, shapes = options["samples"], _shapes(graphs[0], options)
    if "time" in colors or "cost" in colors:
        # One run shows the shapes that inference does not know, but is too few for a time.
        runs = options["runs"] if "time" in colors else min(options["runs"], 1)
        last = profile(*models, samples=samples, shapes=shapes, runs=runs, threads=options["threads"])
        for each, result in zip(measured, filter(None, (last.before, last)), strict=True):
            _enter_costs(each, result, with_time="time" in colors)
        if "time" in colors and not any("seconds" in each.notes for each in measured):
            raise UsageError(f"there is no time to colour by, but try --color cost: {'; '.join(last.notes)}")
    if "error" in colors:
        found = diff(*models, values=True, layers=True, samples=samples, shapes=shapes, assume=options["assume"])
        for layer in found.layers:
            _enter_error(measured[0], layer, layer.nodes)
            _enter_error(measured[1], layer, layer.other_nodes)
        for each in measured:
            each.notes["own_error"] = f"What a layer adds by itself, when it is fed A's values. On {found['input']}."
            each.notes["error"] = f"That of a layer's result, as both models run. On {found['input']}."
    return measured


def _shapes(graph: Graph, options: ViewOptions) -> Shapes:
    """`diff` takes no named sizes, so those are put into the shapes."""
    if not options["dims"]:
        return options["shapes"] or {}
    types = input_types(graph, parse_shapes(options["shapes"] or {}), options["dims"])
    return {name: facts.shape for name, facts in types.items() if facts.shape}


def _enter_costs(measured: Measured, result: Profile, *, with_time: bool) -> None:
    source = f"On {described(result.input, result.shapes)}."
    if with_time and any(each.seconds is not None for each in result.nodes):
        measured.notes["seconds"] = " ".join([source, *(f"{note[:1].upper()}{note[1:]}." for note in result.notes[:2])])
    measured.notes |= {"macs": source, "bytes": f"Read and written, weights included. {source}"}
    for each in result.nodes:
        measured.figures[each.node] |= {"seconds": each.seconds, "macs": each.macs, "bytes": each.bytes}


def _enter_error(measured: Measured, layer: LayerError, nodes: Sequence[Node]) -> None:
    """The layers come worst first, so a node that is in several keeps the worst."""
    # JSON has no infinity.
    own_error, error = (each and min(each, sys.float_info.max) for each in (layer.own_error, layer.error))
    for node in nodes:
        measured.figures[node].setdefault("own_error", own_error)
        measured.figures[node].setdefault("error", error)
    # A quantised MatMul is a MatMulInteger, a QLinearMatMul or a MatMulNBits.
    alike = [node for node in nodes if layer.node.type in node.type]
    if nodes:
        measured.leads.add(next((node for node in alike if node.name == layer.node.name), main_node(alike or nodes)))

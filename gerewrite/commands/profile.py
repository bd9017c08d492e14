"""`profile`: where a model's work and time go, or what a second model has gained. The models stay as they are."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Unpack

from gerewrite.analysis.samples import Sample, fitted, read_samples
from gerewrite.commands.keywords import takes
from gerewrite.commands.loading import load, root_of
from gerewrite.errors import UsageError, plural
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.measuring import inputs
from gerewrite.measuring.profiler import Profiler
from gerewrite.measuring.profiles import Profile, rank
from gerewrite.options import FileName, ProfileOptions
from gerewrite.transforms.input_shapes import parse_shapes
from gerewrite.verify.process import RunError
from gerewrite.verify.runtime import runtimes


@takes(ProfileOptions)
def profile(
    model: Model | FileName, other: Model | FileName | None = None, **options: Unpack[ProfileOptions]
) -> Profile:
    """Count the multiply-adds and the bytes of each node, and time an ONNX model in onnxruntime.

    The input is the first of the `samples`, or is drawn with the `shapes` and `dims` that are given.
    With `other`, both get that input and take turns, and the result is the other's, with what it has gained.
    """
    if options["runs"] < 0 or options["threads"] < 0:
        raise UsageError("--runs and --threads cannot be negative")
    given = [model] if other is None else [model, other]
    graphs = [root_of(load(each) if isinstance(each, str | PathLike) else each) for each in given]
    with bulk_work(), tempfile.TemporaryDirectory(prefix="gerewrite-") as folder:
        sample = _input(graphs, options)
        profilers = [Profiler(graphs[0], sample.arrays)]
        for graph in graphs[1:]:
            names = inputs.inputs_of_other(graphs[0], graph)
            arrays = {name: sample.arrays[source] for name, source in names.items() if source in sample.arrays}
            profilers.append(Profiler(graph, fitted(Sample(f"the input of B, {sample.label}", arrays), graph).arrays))
        shapes = {name: array.shape for name, array in sample.arrays.items()}
        profiles = [Profile([], sample.label, shapes) for _ in graphs]
        _time(profilers, profiles, Path(folder), options)
        for profiler, result in zip(profilers, profiles, strict=True):
            result.nodes = sorted(profiler.costs(), key=lambda each: rank(each.macs, each.bytes, each.seconds))
    if other is not None:
        profiles[1].before = profiles[0]
    return profiles[-1]


def _input(graphs: Sequence[Graph], options: ProfileOptions) -> Sample:
    graph, *others = graphs
    types = inputs.input_types(graph, parse_shapes(options["shapes"] or {}), options["dims"] or {}, others)
    if samples := read_samples(options["samples"]):
        return fitted(samples[0], graph, {name: facts.shape for name, facts in types.items() if facts.shape})
    return Sample("a random input", inputs.draw_inputs(graph, types, {}))


def _time(profilers: Sequence[Profiler], profiles: Sequence[Profile], folder: Path, options: ProfileOptions) -> None:
    """Time the models that can be timed, and note in each profile what was done."""
    runs, threads = options["runs"], options["threads"]
    timed: dict[str, tuple[Profiler, Profile]] = {}
    for label, profiler, result in zip("AB", profilers, profiles, strict=False):
        path = folder / f"{label}.onnx"
        subject = label if len(profiles) > 1 else "the model"
        try:
            profiler.trace(path, threads, runs)
        except RunError as error:
            result.notes.append(f"{subject} is not timed: {error}")
        else:
            timed[str(path)] = profiler, result
            if nodes := profiler.constant_work():
                types = ", ".join(sorted({node.type for node in nodes}))
                result.notes.append(
                    f"{profiler.constant_share():.0%} of the nodes' time in {subject} is work on constants, which a "
                    f"deployed run mostly folds or fuses: {plural(len(nodes), 'node')} ({types})"
                )
    if not timed:
        return
    cores = plural(threads, "thread") if threads else "all the cores"
    notes = [
        f"timed in {runtimes.description()}, on the CPU with {cores}",
        "a node's time is the least that the profiler saw, with optimisation off, so that no nodes are fused",
    ]
    try:
        times = runtimes.measured("time_runs", list(timed), [each.arrays for each, _ in timed.values()], threads, runs)
        notes.append(f"a whole run is timed as deployed, with optimisation on: the median of {runs}")
    except RunError as error:
        times = [[] for _ in timed]
        notes.append(f"a whole run is not timed, since onnxruntime fails with its optimisation on: {error}")
    for (_, result), seconds in zip(timed.values(), times, strict=True):
        result.runs = seconds
        result.notes += notes

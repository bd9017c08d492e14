"""`diff`: how two models differ, in structure or in results; or what each stage of a run has changed."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from gerewrite import verify
from gerewrite.analysis.alignment import Alignment, align
from gerewrite.analysis.samples import Sample, fitted, read_samples
from gerewrite.commands.keywords import takes
from gerewrite.commands.loading import load, result_names, root_of, stages_of
from gerewrite.errors import ReadError, UsageError, suggest
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.desc import Array
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.ir.node import Node
from gerewrite.options import DiffOptions, FileName, as_names
from gerewrite.rewrite.report import ModelCheck
from gerewrite.transforms.input_shapes import parse_shapes
from gerewrite.verify.checks import CheckSettings

if TYPE_CHECKING:
    from gerewrite.measuring.layers import LayerError, Layers

# A brief text lists this many differences of one comparison.
_BRIEF_LINES = 200


class _Texts(NamedTuple):
    brief: str
    full: str


class Difference:
    """What `diff` returns. `equal` is false also where values could not be compared.

    The keys of `--json` can be read as items.
    """

    equal: bool
    # With `layers`, the layers of the first model, worst first.
    layers: Sequence[LayerError]

    def __init__(self, data: dict[str, Any], texts: _Texts, layers: Sequence[LayerError] = ()) -> None:
        self.layers = layers
        self.equal = data["equal"]
        self._data = data
        self._texts = texts

    def to_dict(self) -> dict[str, Any]:
        """The difference as `--json` prints it."""
        return dict(self._data)

    def text(self, *, everything: bool = False) -> str:
        """For reading. Long lists are cut short, unless `everything` is asked for."""
        return self._texts.full if everything else self._texts.brief

    def __getitem__(self, key: str) -> Any:
        return self._data[key]

    def __str__(self) -> str:
        return self.text()


@takes(DiffOptions)
def diff(a: Model | FileName, b: Model | FileName | None = None, **options: Unpack[DiffOptions]) -> Difference:
    """Compare the structure of two models or files, or with `values`, their results.

    Results are compared on `samples`; or else on `inputs` and random arrays, of the `shapes` that are given.
    `layers` also ranks the layers by the error that each adds.
    If `a` alone is given, it is a folder of dumps, and each stage is compared with the one before it. `node` then
    keeps only what concerns that node or tensor.
    """
    if options["layers"] and not options["values"] and options["recipe"] is None:
        raise UsageError("--layers is for --values")
    if b is None:
        if isinstance(a, Model) or not Path(a).is_dir() or options["values"]:
            raise UsageError("diff takes two models; or, without --values, one folder of dumps")
        with bulk_work():
            return _diff_stages(Path(a), options["node"])
    if options["node"]:
        raise UsageError("--node is for a folder of dumps")
    first = _graph_of(a)
    second = _graph_of(b)
    checks = CheckSettings(samples=read_samples(options["samples"]), assume=as_names(options["assume"]))
    has_inputs = options["inputs"] or options["shapes"] or checks.samples or checks.assume
    with bulk_work():
        if options["values"]:
            return _diff_values(first, second, options, checks)
        # A recipe may well have samples or shapes for other commands.
        if (has_inputs or options["tolerance"]) and options["recipe"] is None:
            raise UsageError("--input, --sample, --assume, --shape and --tolerance are for --values")
        return _diff_structure(first, second)


def _graph_of(model: Model | FileName) -> Graph:
    return root_of(load(model) if isinstance(model, str | PathLike) else model)


def _diff_structure(a: Graph, b: Graph) -> Difference:
    aligned = align(a, b)
    if aligned.is_same:
        return Difference(_data(aligned), _Texts("the same structure", "the same structure"))
    lines = aligned.lines()
    counts = _counts(aligned)
    return Difference(_data(aligned), _Texts("\n".join([*_cut_short(lines), counts]), "\n".join([*lines, counts])))


def _diff_values(a: Graph, b: Graph, options: DiffOptions, checks: CheckSettings) -> Difference:
    from gerewrite.verify.runtime import runtimes

    samples, method = _inputs(a, options, checks)
    verdict = verify.check_model(a, b, CheckSettings(verify=not samples, samples=samples, assume=checks.assume), method)
    check = ModelCheck.of(verdict)
    data = {
        "verdict": check.verdict,
        "equal": verdict.is_equal,
        "tensor": verdict.tensor,
        "detail": check.detail,
        "share": check.share,
        "runtime": runtimes.description(),
    }
    text = f"{check.verdict}: {check.detail}"
    if verdict.is_equal:
        text = "equal on the samples" if check.share == 1 else f"equal {check.detail}"
    if not options["layers"]:
        return Difference(data, _Texts(text, text))
    layers = _layers(a, b, samples, method)
    texts = _Texts(*(f"{text}\n\n{layers.text(everything=everything)}" for everything in (False, True)))
    return Difference(data | layers.to_dict(), texts, layers.ranked)


def _layers(a: Graph, b: Graph, samples: Sequence[Sample], method: verify.Method) -> Layers:
    from gerewrite.measuring.inputs import draw_inputs, input_types
    from gerewrite.measuring.layers import compare_layers

    if not samples:
        shapes = {**method.shapes, **{name: array.shape for name, array in method.arrays.items()}}
        types = input_types(a, shapes, {}, [b])
        label = "the given input" if types.keys() <= method.arrays.keys() else "a random input"
        samples = [Sample(label, draw_inputs(a, types, method.arrays))]
    return compare_layers(a, b, samples)


def _inputs(a: Graph, options: DiffOptions, checks: CheckSettings) -> tuple[list[Sample], verify.Method]:
    """The samples; and for use without any, what is fixed of the random inputs."""
    inputs = {name: _array(given) for name, given in (options["inputs"] or {}).items()}
    shapes = parse_shapes(options["shapes"] or {})
    dtypes = {value.name: value.dtype for value in a.inputs}
    for name in (*inputs, *shapes):
        if name not in dtypes:
            raise UsageError(f"the model has no input {name!r}{suggest(name, dtypes)}")
    samples = [fitted(Sample(each.label, {**inputs, **each.arrays}), a, shapes) for each in checks.samples]
    arrays = {name: array.astype(dtypes[name], copy=False) for name, array in inputs.items()}
    locates = not options["layers"]
    return samples, verify.Method(options["tolerance"], thorough=True, locates=locates, arrays=arrays, shapes=shapes)


def _array(given: Array | FileName) -> Array:
    if not isinstance(given, str | PathLike):
        return given
    try:
        array = np.load(given, allow_pickle=False)
    except OSError as error:
        raise ReadError(f"{given}: cannot read it: {error.strerror}") from None
    except (ValueError, EOFError, MemoryError):
        array = None
    if not isinstance(array, np.ndarray):
        raise ReadError(f"{given}: it is not an .npy file of numbers, or it is cut off")
    return array


def _diff_stages(folder: Path, name: str | None) -> Difference:
    """The stages of a folder of dumps that changed something, or that changed the node of this name."""
    stages = []
    brief: list[str] = []
    full: list[str] = []
    seen_names: set[str] = set()
    earlier = None
    for title, graph in stages_of(folder):
        seen_names.update(each for node in graph.get_all_nodes() for each in _names(node))
        aligned = Alignment() if earlier is None else align(earlier, graph, by_origin=True)
        earlier = graph
        if name:
            aligned = _about(name, aligned)
        if aligned.is_same:
            continue
        stages.append({"stage": title, **_data(aligned)})
        heading = f"{title}: {_counts(aligned)}"
        full += [heading, *(f"  {line}" for line in aligned.lines())]
        brief.append(heading)
        if name:
            brief += [f"  {line}" for line in _cut_short(aligned.lines())]
    if name and name not in seen_names:
        raise UsageError(f"{folder}: no dump has a node or tensor {name!r}{suggest(name, sorted(seen_names))}")
    nothing = f"no stage changed {name!r}" if name else "no stage changed the structure"
    texts = _Texts("\n".join(brief) or nothing, "\n".join(full) or nothing)
    return Difference({"equal": not stages, "stages": stages}, texts)


def _cut_short(lines: list[str]) -> list[str]:
    more = len(lines) - _BRIEF_LINES
    return [*lines[:_BRIEF_LINES], f"and {more:,} more (--all lists them)"] if more > 0 else lines


def _counts(aligned: Alignment) -> str:
    return f"{len(aligned.removed):,} removed, {len(aligned.added):,} added, {len(aligned.changed):,} changed"


def _names(node: Node) -> list[str]:
    owner = node.graph.parent
    # In the dump of an ONNX model, this only stands for a tensor of the graph around it.
    if node.is_input and owner is not None and owner.domain and "_parent_node_index" in node.attrs:
        return []
    return [node.name, *result_names(node), *(value.name for value in node.outputs)]


def _about(name: str, aligned: Alignment) -> Alignment:
    """What concerns one node or tensor, with the nodes that say they replaced it."""
    removed = [node for node in aligned.removed if name in _names(node)]
    replaced = {name, *(node.name for node in removed)}
    changed = {}
    for old, new in aligned.pairs.items():
        had_it, has_it = name in _names(old), name in _names(new)
        changes = list(aligned.changed.get(old, ())) if had_it or has_it else []
        if had_it != has_it:
            changes.append(f"it was {_naming(old)}, and is {_naming(new)}")
        if changes:
            changed[old] = changes
    added = [node for node in aligned.added if name in _names(node) or _has_replaced(node, replaced)]
    return Alignment(removed=removed, added=added, changed=changed)


def _naming(node: Node) -> str:
    results = [each for each in result_names(node) if each != node.name]
    return f"named {node.name!r}" + (f" with the result {', '.join(map(repr, results))}" if results else "")


def _has_replaced(node: Node, names: set[str]) -> bool:
    return node.origin is not None and not names.isdisjoint(node.origin.names)


def _data(aligned: Alignment) -> dict[str, Any]:
    return {
        "equal": aligned.is_same,
        "general": aligned.general,
        "removed": [{"name": node.name, "type": node.type} for node in aligned.removed],
        "added": [{"name": node.name, "type": node.type} for node in aligned.added],
        "changed": [{"name": node.name, "type": node.type, "changes": what} for node, what in aligned.changed.items()],
    }

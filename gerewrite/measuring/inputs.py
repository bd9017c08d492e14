"""The input on which a model is measured, where the user gives no sample."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gerewrite.errors import EvaluationError, InvariantError, UsageError, suggest
from gerewrite.ir.desc import Array, Facts
from gerewrite.ir.dims import Shape, format_shape
from gerewrite.ir.graph import Graph
from gerewrite.ir.inference_context import NamedSizes
from gerewrite.ir.internals import inputs_of, journal_of
from gerewrite.transforms.input_shapes import set_dims, set_input_shapes
from gerewrite.verify import regions
from gerewrite.verify.exporting import UnverifiableError, export
from gerewrite.verify.inputs import sampler
from gerewrite.verify.inputs.needs import Needs, leaves_behind
from gerewrite.verify.inputs.plans import TOO_BIG, Plan
from gerewrite.verify.inputs.sizes import SizeChooser, Sizes, atoms_of
from gerewrite.verify.models import leaves
from gerewrite.verify.process import StallError
from gerewrite.verify.runtime.evaluation import evaluate_region
from gerewrite.verify.worker import Limits

# What a size is that nobody has fixed, unless it is a batch.
_TYPICAL_SIZE = 64
_MAX_ATTEMPTS = 36
# On random numbers, a Loop may never end.
_LIMITS = Limits(seconds=60)
# A description shows the shapes of this many inputs.
_SHOWN = 4
# These take the length of each sequence at this port.
_RECURRENT, _LENGTHS_PORT = ("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM"), 4


def input_types(
    graph: Graph, shapes: Mapping[str, Shape], dims: Mapping[str, object], others: Sequence[Graph] = ()
) -> dict[str, Facts]:
    """The type of each input that must be fed, with the sizes that the user or another model fixes."""
    with journal_of(graph).trying():
        set_dims(graph, dims)
        types = leaves.stated_types(graph, NamedSizes())
    for name in shapes:
        if name not in types:
            raise UsageError(f"the model has no input {name!r}{suggest(name, types)}")
    types = leaves.with_shapes(types, shapes)
    for other in others:
        types = leaves.with_sizes_of(other, types)
    return {value.name: types[value.name] for value in leaves.required_inputs(graph)}


def draw_inputs(graph: Graph, types: leaves.Types, given: Mapping[str, Array]) -> dict[str, Array]:
    """The given arrays, and seeded ones for the other inputs. They are such as the model runs on, if it can be run."""
    for name, facts in types.items():
        if name not in given and (facts.dtype is None or facts.shape is None):
            raise UsageError(f"the type of the input {name!r} is not known; give it a --shape, or give a --sample")
    region = regions.collect(graph.outputs, lambda node: True)
    attempts = _attempts(graph, region, types, given)
    first = next(attempts, None)
    if first is None:
        raise UsageError("no input of a size that can be run was found; give a --shape, or a --sample")
    has_choice = atoms_of(list(types.values())) or any(array.dtype.kind in "iu" for array in first.values())
    if not has_choice and not any(node.subgraphs for node in region.nodes):
        return first
    failed = []
    for arrays in itertools.islice(itertools.chain([first], attempts), _MAX_ATTEMPTS):
        feeds = {value: arrays[value.name] for value in graph.inputs if value.name in arrays}
        try:
            evaluate_region(region, feeds, limits=_LIMITS)
        except EvaluationError as error:
            if isinstance(error.__context__, StallError):
                raise UsageError(f"on a random input, {error.__context__}; give a --sample") from None
            failed.append(arrays)
        else:
            return arrays
    return next((arrays for arrays in failed if _can_follow(graph, arrays)), first)


def _can_follow(graph: Graph, arrays: Mapping[str, Array]) -> bool:
    """Whether inference finds no fault at these sizes."""
    with journal_of(graph).trying(), contextlib.suppress(InvariantError):
        fix_shapes(graph, arrays)
        return True
    return False


def fix_shapes(graph: Graph, arrays: Mapping[str, Array]) -> None:
    """Give the inputs the shapes of these arrays."""
    stated = {value.name: value.shape for value in graph.inputs}
    set_input_shapes(graph, {name: array.shape for name, array in arrays.items() if array.shape != stated[name]})


def _attempts(
    graph: Graph, region: regions.Region, types: leaves.Types, given: Mapping[str, Array]
) -> Iterator[dict[str, Array]]:
    """Floats are standard normal, and indices lie within their tables. Other integers are 1, as in a full mask."""
    numbered = leaves.Leaves({**leaves.stated_types(graph, NamedSizes()), **types}, {})
    try:
        numbered.add(region._replace(leaves=[*region.leaves, *(each for each in graph.inputs if each.name in types)]))
        exported = export(region, numbered.numbers, numbered.facts)
    except (UnverifiableError, IndexError):
        # What cannot be run still needs sizes.
        needs = Needs(Graph("empty"), Graph("empty"))
        candidates: Iterator[Sizes] = SizeChooser(list(types.values()), ()).typical(_TYPICAL_SIZE)
    else:
        exported.demands[:0] = numbered.claims(region)
        plan = Plan(exported, exported, numbered.facts, set(), finite=True)
        needs = plan.needs
        typical = plan.chooser.typical(_TYPICAL_SIZE)
        candidates = (sizes for sizes in typical if not sizes or plan.largest(sizes) <= TOO_BIG)
    leaf_names = {name: f"leaf{number}" for number, name in numbered.inputs.items()}
    has_integers = any(np.dtype(facts.dtype).kind in "iu" for facts in types.values())

    def draw(sizes: Sizes, *, are_small: bool) -> dict[str, Array]:
        rng = np.random.default_rng(0)
        drawn = {
            name: sampler.draw(
                leaf_names.get(name, ""), facts, sizes, sampler.ALL_TRUE, needs, rng, small_integers=are_small
            )
            for name, facts in types.items()
            if name not in given
        }
        return {**drawn, **given}

    for sizes in candidates:
        arrays = draw(sizes, are_small=False)
        arrays = arrays | _full_lengths(graph, region, arrays) | dict(given)
        yield arrays
        # An input from which indices are computed need not hold indices: positions are counted in a mask.
        for name, array in arrays.items():
            if name not in given and array.dtype.kind in "iu" and leaf_names.get(name) in needs.computed:
                yield {**arrays, name: np.ones_like(array)}
        if has_integers:
            yield draw(sizes, are_small=True)


def _full_lengths(graph: Graph, region: regions.Region, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """For the inputs that tell a recurrent layer how long each sequence is: arrays that make it take every step."""
    operands = [inputs_of(node) for node in region.nodes if node.type in _RECURRENT]
    limited = [(each[0], lengths) for each in operands for lengths in each[_LENGTHS_PORT:][:1] if lengths]
    found: dict[str, Array] = {}
    if not limited:
        return found
    with journal_of(graph).trying(), contextlib.suppress(InvariantError):
        fix_shapes(graph, arrays)
        for sequences, lengths in limited:
            steps = sequences.shape[0] if sequences and sequences.shape else None
            for name in leaves_behind([lengths]) & arrays.keys():
                if isinstance(steps, int) and arrays[name].ndim == 1 and arrays[name].dtype.kind in "iu":
                    found.setdefault(name, np.full_like(arrays[name], steps))
    return found


def inputs_of_other(first: Graph, second: Graph) -> dict[str, str]:
    """For each input of the second model, the first's name for it. They go by name, or else by position."""
    ours, theirs = ([value.name for value in leaves.required_inputs(graph)] for graph in (first, second))
    if set(theirs) <= set(ours):
        shared = {value.name for value in first.inputs}
        return {value.name: value.name for value in second.inputs if value.name in shared}
    if len(ours) != len(theirs):
        raise UsageError(f"the models cannot be given the same input: one takes {ours}, and the other {theirs}")
    return dict(zip(theirs, ours, strict=True))


def described(label: str, shapes: Mapping[str, Shape]) -> str:
    """An input in words."""
    listed = [f"{name}={format_shape(shape)}" for name, shape in shapes.items()]
    more = f" and {len(listed) - _SHOWN} more" if len(listed) > _SHOWN else ""
    return f"{label} ({', '.join(listed[:_SHOWN])}{more})"

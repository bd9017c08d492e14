"""What a model's operators say of the sizes of its inputs.

Some of it they enforce, by failing on other sizes. A rewrite has to be right only where the original runs, so it needs
no assumption to rely on that. The rest is what `--assume matching` and `--assume nonempty` mean for this model.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Sequence

from gerewrite.analysis.assumptions import Assumption, atoms_in, solved_for_one
from gerewrite.analysis.inference import free_sizes
from gerewrite.ir import order
from gerewrite.ir.dims import Bounds, Dim, Symbol, as_call, atom, bounds_of, replace_atoms
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import facts_of, state_of
from gerewrite.ir.node import Node
from gerewrite.ops import OPERATORS, algebra
from gerewrite.ops.algebra import Demand, substituted


def equations(graph: Graph, *, matching: bool) -> Assumption:
    """The equations between the inputs' sizes that the model enforces, or with `matching`, those that it suggests.

    Ask while no facts are cached, since the operators say what they need as they are inferred.
    """
    sizes = state_of(graph).types.inference_context.sizes
    ranks = {size: rank for rank, size in enumerate(sizes.own.values())}
    names = {size: place.stated for place, size in sizes.own.items()}
    demands: dict[Node, list[Demand]] = {}
    with algebra.recording(matching=matching) as recorded:
        for node in graph.topological_order():
            if node.outputs:
                facts_of(node.outputs[0])
            if recorded:
                demands[node] = recorded.copy()
                recorded.clear()
    solved: dict[Symbol, Dim] = {}
    zero: list[Dim] = []
    not_negative: list[Dim] = []
    for node in filter(_certain_to_run(graph).__contains__, demands):
        # A branch may not be taken. GE's kernels may take more than their meanings here do.
        enforces = graph.dialect == "onnx" and not node.subgraphs and not node.domain
        for demand in demands[node]:
            left, right = substituted(demand.left, solved), substituted(demand.right, solved)
            if not matching and not (enforces and demand.is_enforced and not demand.broadcast):
                continue
            if not isinstance(left, Symbol) or not isinstance(right, Symbol) or atoms_in([left, right]) - ranks.keys():
                continue
            is_stretched = demand.broadcast and any(map(algebra.may_be_a_fixed_one, (left, right)))
            solution = None if is_stretched else solved_for_one(left - right, ranks)
            # Two branches may need different things. What one needs counts where the file's names say the same.
            if node.subgraphs and not (solution and names[solution[0]] == names.get(solution[1])):  # type: ignore[arg-type]
                continue
            if solution is not None and isinstance(solution[1], Symbol):
                name, meaning = solution
                solved = {earlier: _with_solution(dim, name, meaning) for earlier, dim in solved.items()}
                solved[name] = meaning
                zero.append(left - right)
            else:
                not_negative += _left_over_by_slice(left, right) + _left_over_by_slice(right, left)
    return Assumption("matching" if matching else "", zero, list(dict.fromkeys(not_negative)))


def _with_solution(dim: Dim, name: Symbol, meaning: Dim) -> Dim:
    """Most sizes that have been solved for are another plain one, and a decoder has some for each layer."""
    return dim if isinstance(dim, Symbol) and dim.is_plain and dim != name else substituted(dim, {name: meaning})


def _left_over_by_slice(sliced: Symbol, length: Symbol) -> list[Dim]:
    """If the first is a dynamic size cut to the second, how much was cut off. That they are equal says only this."""
    call = as_call(sliced)
    if call is None or call[0] != "min" or length not in call[1:]:
        return []
    wholes = (each for each in call[1:] if isinstance(each, Symbol) and each.is_plain and each != length)
    return [whole - length for whole in wholes]


def least_sizes(graph: Graph) -> Assumption:
    """The bounds on the inputs' sizes below which some node fails, whatever the other sizes are."""
    free = free_sizes(graph)
    least: dict[Symbol, int] = {}
    for dim in dict.fromkeys(_dims_never_zero(graph) if free else ()):
        if isinstance(dim, Symbol) and not dim.is_positive:
            for size in sorted(dim.atoms() & free, key=str):
                least[size] = max(least.get(size, 0), _first_not_vanishing(dim, size))
    return Assumption("", (), [size - bound for size, bound in least.items() if bounds_of(size).least < bound])


def sizes_that_empty_an_output(graph: Graph) -> set[Symbol]:
    """The inputs' sizes at whose 0 some output has no elements."""
    dims = {dim for value in graph.outputs for dim in facts_of(value).shape or () if isinstance(dim, Symbol)}
    free = free_sizes(graph)
    return {size for dim in dims for size in dim.atoms() & free if _vanishes(dim, size, 0)}


def bounds_for_positive(dims: Iterable[Dim]) -> list[str]:
    """Bounds on the inputs' sizes, as `--assume` takes them, that keep these dims from 0. There may be none."""
    least: dict[Symbol, int] = {}
    for dim in dims:
        sizes = sorted((size for size in atoms_in([dim]) if not size.is_unknown), key=str)
        # One bound is less to ask than several.
        for raised in (*([size] for size in sizes), sizes):
            if (bound := _least_for_positive(dim, raised)) is not None:
                least |= {size: max(least.get(size, 0), bound) for size in raised}
                break
        else:
            return []
    return [f"{size}>={bound}" for size, bound in least.items() if bounds_of(size).least < bound]


def _least_for_positive(dim: Dim, sizes: Sequence[Symbol]) -> int | None:
    """The least number that all of `sizes` must reach for the dim to be certainly above 0."""

    def suffices(number: int) -> bool:
        raised = {size: atom(size, Bounds(max(number, bounds_of(size).least), bounds_of(size).most)) for size in sizes}
        return bounds_of(replace_atoms(dim, raised)).least >= 1

    most = min((bounds_of(size).most for size in sizes), default=0)
    return bisect.bisect_left(range(most), True, key=suffices) if suffices(most) else None


def _first_not_vanishing(dim: Symbol, size: Symbol) -> int:
    """The least value of `size` at which the dim may be above 0; or 0, if there is none."""
    least, most = bounds_of(size)
    if not _vanishes(dim, size, least) or _vanishes(dim, size, most):
        return 0
    return bisect.bisect_left(range(most), True, least, key=lambda number: not _vanishes(dim, size, number))


def _vanishes(dim: Symbol, size: Symbol, most: int) -> bool:
    """Whether the dim is certainly not above 0 while `size` is at most this."""
    return bounds_of(replace_atoms(dim, {size: atom(size, Bounds(0, most))})).most <= 0


def _certain_to_run(graph: Graph) -> set[Node]:
    """The root graph's live nodes, since a runtime may skip dead code; but none whose shapes are taken on trust."""
    trusted = state_of(graph).types.inference_context.on_trust
    producers = [value.producer for value in graph.outputs if value.producer]
    return order.ancestors(producers) - order.descendants(value.producer for value in trusted if value.producer)


def _dims_never_zero(graph: Graph) -> Iterator[Dim]:
    reshape, gather, conv = (OPERATORS[name] for name in ("Reshape", "Gather", "Conv"))
    nodes = [(node, operator) for operator in (reshape, gather, conv) for node in graph.find(operator)]
    live = _certain_to_run(graph) if nodes else set()
    for node, operator in nodes:
        call = node.portable(operator) if node in live else None
        if call is None or None in call.inputs[:2]:
            continue
        x, second = call.inputs[:2]
        result = node.outputs[0].shape or ()
        if operator is conv:
            # A kernel must fit its padded image at least once.
            yield from result[2:]
        elif operator is gather:
            axis = call.attrs["axis"]
            # No index lies within an empty axis.
            if second.elements and x.shape and isinstance(axis, int) and -len(x.shape) <= axis < len(x.shape):
                yield x.shape[axis]
        elif not call.attrs["allowzero"] and -1 in (target := second.elements or ()):
            # The number of elements cannot say what a -1 is beside a 0.
            yield from (dim for size, dim in zip(target, result, strict=False) if size != -1)

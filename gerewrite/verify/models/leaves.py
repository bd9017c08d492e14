"""The inputs and the constants of the models that are compared, and the types at which those inputs are tried."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from gerewrite.analysis.facts import conflicts
from gerewrite.errors import UsageError
from gerewrite.ir.desc import Array, Facts, stated_facts
from gerewrite.ir.dims import Dim, Shape, Symbol, replace_atoms, unknown_dim
from gerewrite.ir.graph import Graph
from gerewrite.ir.inference_context import NamedSizes
from gerewrite.ir.internals import attrs_of, desc_of, facts_of, tensor_of
from gerewrite.ir.tensor import Tensor
from gerewrite.ir.value import Value
from gerewrite.verify.exporting import UnverifiableError
from gerewrite.verify.inputs.sizes import Claim
from gerewrite.verify.regions import Region
from gerewrite.verify.runtime.mapped import Feed, feed_of, in_memory

Types = Mapping[str, Facts]
_HIGHEST_RANK = 5


class Leaves:
    """Numbers them. Models share a number for inputs of one name, and for constants of one tensor.

    `types` has the type of each input by name. `names` has a name in it for each further value that is fed.
    """

    def __init__(self, types: Types, names: Mapping[Value, str]) -> None:
        self._types = types
        self._names = names
        self.numbers: dict[Value, int] = {}
        self.facts: list[Facts] = []
        # The constants' values, and the defaults of inputs.
        self.stored: dict[int, Feed] = {}
        # What each number stands for. A weight that its file does not hold goes by name, as an input does.
        self.keys: dict[str | Tensor, int] = {}
        # The numbers that can be fed, each with its name.
        self.inputs: dict[int, str] = {}

    def add(self, region: Region) -> None:
        """Number the leaves of one model."""
        for leaf in region.leaves:
            name = self._names.get(leaf, leaf.name)
            tensor = None if leaf in self._names else tensor_of(leaf) or default_of(leaf)
            if not leaf.is_const and name not in self._types and tensor is None:
                raise UnverifiableError(f"nothing produces {name!r}")
            number = self.keys[tensor] if tensor in self.keys else self._number(leaf, name, tensor)
            if self.facts[number].dtype is None:
                raise UnverifiableError(f"{name!r} is not a tensor of known dtype")
            self.numbers[leaf] = number
            if not leaf.is_const or number not in self.stored:
                self.inputs[number] = name

    def _number(self, leaf: Value, name: str, tensor: Tensor | None) -> int:
        feed = feed_of(tensor)
        key = name if tensor is None or feed is None else tensor
        if key not in self.keys:
            self.keys[key] = len(self.facts)
            self.facts.append(facts_of(leaf) if leaf.is_const else self._types.get(name, facts_of(leaf)))
        if feed is not None:
            self.stored[self.keys[key]] = feed
        return self.keys[key]

    def missing_weights(self, region: Region) -> set[str]:
        """The names of a model's constants whose values are not in its file."""
        return {leaf.name for leaf in region.leaves if leaf.is_const and self.numbers[leaf] not in self.stored}

    def constants(self) -> dict[str, Feed]:
        """The stored values that no caller can override, by their names in an exported model."""
        return {f"leaf{number}": feed for number, feed in self.stored.items() if number not in self.inputs}

    def with_arrays(self, arrays: Mapping[str, Feed]) -> dict[int, Feed]:
        """The stored values, and these for the inputs that they name."""
        return self.stored | {number: arrays[name] for number, name in self.inputs.items() if name in arrays}

    def named(self, feeds: Mapping[int, Feed]) -> dict[str, Array]:
        """The feeds that are not constants, by name."""
        return {name: in_memory(feeds[number]) for number, name in self.inputs.items() if number in feeds}

    def claims(self, region: Region) -> list[Claim]:
        """What the names of the inputs' dims say. Most of it is true, so it helps to find sizes at which they run."""
        claims = []
        for leaf in region.leaves:
            pairs = zip(
                stated_facts(desc_of(leaf)).shape or (), self.facts[self.numbers[leaf]].shape or (), strict=False
            )
            claims += [Claim(stated, own) for stated, own in pairs if stated != own]
        return claims


def default_of(value: Value) -> Tensor | None:
    """What an ONNX input is if the caller gives nothing."""
    default = None if value.producer is None or value.is_const else attrs_of(value.producer).get("value")
    return default if isinstance(default, Tensor) else None


def required_inputs(graph: Graph) -> list[Value]:
    """The inputs that have no default."""
    return [value for value in graph.inputs if default_of(value) is None]


def stated_types(graph: Graph, assumed: NamedSizes) -> dict[str, Facts]:
    """The types of the inputs by the model's and the user's word, without what inference has added."""
    types = {
        value.name: assumed.of_input(value.name, stated_facts(desc_of(value))) if desc_of(value) else facts_of(value)
        for value in graph.inputs
    }
    return {name: facts._replace(bounds=assumed.input_bounds.get(name)) for name, facts in types.items()}


def with_shapes(types: Types, shapes: Mapping[str, Shape]) -> dict[str, Facts]:
    """The types once some inputs have these shapes. A size that is set for one holds for all with its symbol."""
    sizes: dict[Symbol, Dim] = {}
    for name, shape in shapes.items():
        if conflicts(Facts(None, shape), types[name]):
            raise UsageError(f"input {name!r} is {types[name]}, so it cannot have the shape {list(shape)}")
        sizes |= sizes_for(types[name].shape, shape)
    return {
        name: facts._replace(shape=shapes[name]) if name in shapes else with_sizes(facts, sizes)
        for name, facts in types.items()
    }


def with_sizes_of(other: Graph, types: dict[str, Facts]) -> dict[str, Facts]:
    """The types with the sizes that another model fixes for its inputs of those names."""
    for value in other.inputs:
        sizes = sizes_for(types.get(value.name, Facts()).shape, stated_facts(desc_of(value)).shape)
        if fixed := {dim: size for dim, size in sizes.items() if isinstance(size, int)}:
            types = {name: with_sizes(facts, fixed) for name, facts in types.items()}
    return types


def sizes_for(old: Shape | None, new: Shape | None) -> dict[Symbol, Dim]:
    """What each symbol of one shape is in another."""
    return {dim: size for dim, size in zip(old or (), new or (), strict=False) if isinstance(dim, Symbol)}


def with_sizes(facts: Facts, sizes: Mapping[Symbol, Dim]) -> Facts:
    """A type with other sizes in the place of some symbols."""
    if facts.shape is None:
        return facts
    return facts._replace(shape=tuple(_resized(dim, sizes) for dim in facts.shape))


def _resized(dim: Dim, sizes: Mapping[Symbol, Dim]) -> Dim:
    return sizes[dim] if isinstance(dim, Symbol) and dim in sizes else replace_atoms(dim, sizes)


def at_each_rank(types: Types) -> Iterator[Types]:
    """The types themselves; or where some ranks are unknown, the types with each rank in their place."""
    unranked = [name for name, facts in types.items() if facts.shape is None]
    for rank in range(_HIGHEST_RANK + 1 if unranked else 1):
        shapes = {name: tuple(unknown_dim() for _ in range(rank)) for name in unranked}
        yield with_shapes(types, shapes)

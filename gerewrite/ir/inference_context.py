"""What inference takes as given about one model, beyond its graph."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Bounds, Dim, Shape, Symbol, bounds_of, conditions_on, replace_atoms, unknown_dim

if TYPE_CHECKING:
    from gerewrite.ir.value import Value


class InputDim(NamedTuple):
    """One dynamic dim of one of a model's inputs, with what the file calls it."""

    input: str
    axis: int
    stated: Symbol

    def __str__(self) -> str:
        return f"{self.input}[{self.axis}]"


@dataclass(frozen=True)
class NamedSizes:
    """How the dims of a file are read while passes run. The empty reading takes them as they are written."""

    # What each dim is: a symbol with bounds, a number, or an expression in other sizes.
    dims: Mapping[InputDim, Dim] = field(default_factory=dict)
    # The symbol that each has before anything is known of it. `analysis/assumptions.py` explains those.
    own: Mapping[InputDim, Symbol] = field(default_factory=dict)
    # Whether the names in the shapes of other values than the inputs are trusted.
    trusts_names: bool = True
    # By an input's name, what is assumed of its elements. Only the checks of whole models read it here.
    input_bounds: Mapping[str, Bounds] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.dims) or not self.trusts_names

    @cached_property
    def key(self) -> Hashable:
        """Equal for readings in which each symbol has the same bounds and conditions."""
        atoms = {size: None for dim in self.dims.values() if isinstance(dim, Symbol) for size in dim.atoms()}
        return frozenset([(size, bounds_of(size), conditions_on(size)) for size in atoms])

    def of_input(self, name: str, stated: Facts) -> Facts:
        """The type of one of the model's inputs."""
        if not self or stated.shape is None:
            return stated
        dims = (self.dims.get(InputDim(name, axis, dim), dim) for axis, dim in enumerate(stated.shape))  # type: ignore[arg-type]
        return stated._replace(shape=tuple(dims))

    def read(self, stated: Facts) -> Facts:
        """The stated type of any other value."""
        if stated.shape is None or Symbol not in map(type, stated.shape) or not self:
            return stated
        return stated._replace(shape=tuple(map(self._read_dim, stated.shape)))

    def written(self, shape: Shape | None) -> Shape | None:
        """An inferred shape, in the file's own names."""
        return shape if shape is None or not self._renamed else tuple(map(self._written_dim, shape))

    def misnamed(self) -> set[Symbol]:
        """The sizes whose dims have the name of an earlier one in the file, and are not known to equal it."""
        first: dict[Symbol, Dim] = {}
        others = {dim for place, dim in self.dims.items() if first.setdefault(place.stated, dim) != dim}
        return {dim for dim in others if isinstance(dim, Symbol)}

    def _read_dim(self, dim: Dim) -> Dim:
        if self.trusts_names:
            return replace_atoms(dim, self._meanings)
        # An unknown dim stands for one value's size alone, and so claims nothing.
        return dim if isinstance(dim, int) or dim.is_unknown else unknown_dim()

    def _written_dim(self, dim: Dim) -> Dim:
        if isinstance(dim, int) or self._renamed.keys().isdisjoint(dim.atoms()):
            return dim
        # Arithmetic on the file's names might give a size that is not true.
        return self._renamed[dim] if dim.is_plain else unknown_dim()

    @cached_property
    def _meanings(self) -> dict[Symbol, Dim]:
        return {self.own[place]: dim for place, dim in self.dims.items()}

    @cached_property
    def _renamed(self) -> dict[Symbol, Symbol]:
        return {size: place.stated for place, size in self.own.items() if size != place.stated}


@dataclass
class InferenceContext:
    """One for each model."""

    sizes: NamedSizes = field(default_factory=NamedSizes)
    # The assumptions of one word that are in force, such as `finite`.
    words: frozenset[str] = frozenset()
    # By an input's name, the bounds that are assumed of its elements.
    input_bounds: Mapping[str, Bounds] = field(default_factory=dict)
    # Values whose inferred shape or elements a run has contradicted. Only their dtype is known.
    marked_unknown: set[Value] = field(default_factory=set)
    # Values whose shape is not inferred, but taken from the file on trust.
    on_trust: set[Value] = field(default_factory=set)
    # The unknown dim that stands for an axis of a loop's state, kept so that inferring again gives the same facts.
    varying: dict[tuple[Value, int], Symbol] = field(default_factory=dict)
    # While it is not None: the values that a pass has asked about, with True where it saw more than the rank.
    asked: dict[Value, bool] | None = None

    def collect_asked(self, asked: dict[Value, bool] | None) -> None:
        """From now on, note in `asked` each value whose shape a pass reads. None ends that."""
        self.asked = asked

"""What inference takes as given about one model, beyond its graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gerewrite.ir.desc import Facts
from gerewrite.ir.dims import Dim, Shape, Symbol, replace_atoms, unknown_dim

if TYPE_CHECKING:
    from gerewrite.ir.value import Value


@dataclass(frozen=True)
class NamedSizes:
    """How the names in a file's shapes are read. By default each is a size of its own, from 0 up."""

    # What stands for a name: a symbol with bounds, or an expression in other names.
    meanings: Mapping[Symbol, Dim] = field(default_factory=dict)
    # Names and expressions that a real input has contradicted, and which therefore mean nothing.
    refuted: frozenset[Symbol] = frozenset()

    def __bool__(self) -> bool:
        return bool(self.meanings or self.refuted)

    def read(self, stated: Facts) -> Facts:
        """A stated type, with each name for what it means."""
        if not self or stated.shape is None:
            return stated
        shape: Shape = tuple(self._read_dim(dim) for dim in stated.shape)
        return stated._replace(shape=shape)

    def _read_dim(self, dim: Dim) -> Dim:
        if isinstance(dim, Symbol) and (dim in self.refuted or not self.refuted.isdisjoint(dim.atoms())):
            return unknown_dim()
        return replace_atoms(dim, self.meanings)


@dataclass
class Beliefs:
    """One for each model."""

    sizes: NamedSizes = field(default_factory=NamedSizes)
    # Values whose inferred shape or elements a run has contradicted. Only their dtype is known.
    withdrawn: set[Value] = field(default_factory=set)
    # Values whose shape is not inferred, but taken from the file on trust.
    on_trust: set[Value] = field(default_factory=set)
    # The unknown dim that stands for an axis of a loop's state, kept so that inferring again gives the same facts.
    varying: dict[tuple[Value, int], Symbol] = field(default_factory=dict)
    # While it is not None: the values that a pass has asked about, with True where it saw more than the rank.
    asked: dict[Value, bool] | None = None

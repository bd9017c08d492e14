"""GE's `CompiledGraphSummary`, with its calls named as in Python."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from gerewrite.errors import DynamicGraphError
from gerewrite.ir.desc import DType

T = TypeVar("T")
Shards = dict[str, dict[int, list[tuple[int, int]]]]
# GE reports no feature memory as this much.
LEAST = 512


class MemoryType(enum.Enum):
    """The kinds of device memory."""

    MEMORY_TYPE_DEFAULT = 0
    MEMORY_TYPE_P2P = 1


@dataclass(frozen=True)
class FeatureMemory:
    """One region of feature memory."""

    type: MemoryType
    size: int
    fixed: bool

    def get_type(self) -> MemoryType:
        """Its kind."""
        return self.type

    def get_size(self) -> int:
        """Its bytes."""
        return self.size

    def is_fixed(self) -> bool:
        """Whether its address must stay the same from run to run."""
        return self.fixed


@dataclass(frozen=True)
class Placement:
    """Where a block lies in feature memory. `tensors` share it; a workspace has none."""

    name: str
    offset: int
    size: int
    tensors: tuple[str, ...]


@dataclass
class Figures:
    """What the calls report, before GE's conventions are applied."""

    const: int
    feature: int
    fixed: int
    streams: int
    events: int


@dataclass
class CompiledGraphSummary:
    """What a graph would take on a device. A call that GE fails on a dynamic graph raises `DynamicGraphError`.

    The figures are estimates, unless the file has those that GE `recorded` when it compiled it.
    """

    # The node that makes the graph dynamic, and how; None for a static graph.
    dynamic_because: str | None
    estimate: Figures
    recorded: Mapping[str, int] = field(default_factory=dict)
    # Every block; those alive at the peak, the largest first; their total; and the node that runs then.
    blocks: list[Placement] = field(default_factory=list, repr=False)
    peak_blocks: list[Placement] = field(default_factory=list, repr=False)
    lower_bound: int = 0
    peak_node: str | None = None
    _outputs: list[tuple[DType | None, Any]] = field(default_factory=list, repr=False)
    _same_address: list[tuple[int, int]] = field(default_factory=list, repr=False)
    _shards: Shards = field(default_factory=dict, repr=False)
    _refreshable: bool = field(default=False, repr=False)

    def is_static(self) -> bool:
        """Whether every shape is fixed."""
        return self.dynamic_because is None

    def get_const_memory_size(self) -> int:
        """The bytes of the weight area."""
        return self._static(self.recorded.get("weight_size", self.estimate.const))

    def get_feature_memory_size(self) -> int:
        """The bytes for intermediate results and workspaces, the fixed ones included."""
        return self._static(self._feature() or LEAST)

    def get_fixed_feature_memory_size(self) -> int:
        """The bytes of feature memory whose address must not change."""
        return self.estimate.fixed

    def get_refreshable_feature_memory_size(self) -> int:
        """The rest of feature memory."""
        return self._static(max(self._feature() - self.estimate.fixed, 0) or LEAST)

    def get_all_feature_memory_type_size(self) -> list[FeatureMemory]:
        """The regions of fixed memory."""
        if not self.estimate.fixed:
            return []
        return [FeatureMemory(MemoryType.MEMORY_TYPE_DEFAULT, self.estimate.fixed, fixed=True)]

    def get_feature_memory_base_refreshable(self) -> bool:
        """Whether the option `ge.featureBaseRefreshable` is 1."""
        return self._static(self._refreshable)

    def get_io_indexes_with_same_addr(self) -> list[tuple[int, int]]:
        """Each input and output, by position, that are one buffer."""
        return self._static(list(self._same_address))

    def get_stream_num(self) -> int:
        """The number of streams."""
        return self.recorded.get("stream_num", self.estimate.streams)

    def get_event_num(self) -> int:
        """The number of events between streams."""
        return self._static(self.recorded.get("event_num", self.estimate.events))

    def get_output_shapes(self) -> list[list[int]]:
        """The shape of each output."""
        return self._static([list(shape or ()) for _, shape in self._outputs])

    def get_output_dtypes(self) -> list[DType | None]:
        """NumPy's dtype of each output; None for one that NumPy lacks."""
        return self._static([dtype for dtype, _ in self._outputs])

    def get_input_shard_method(self) -> Shards:
        """For each sharded input and each device, the start and the end of its part along each axis."""
        return self._static(self._shards)

    def to_dict(self) -> dict[str, Any]:
        """The summary as `--json` prints it: None where a call would fail."""
        calls: dict[str, Callable[[], Any]] = {
            "is_static": self.is_static,
            "const_memory_size": self.get_const_memory_size,
            "feature_memory_size": self.get_feature_memory_size,
            "fixed_feature_memory_size": self.get_fixed_feature_memory_size,
            "refreshable_feature_memory_size": self.get_refreshable_feature_memory_size,
            "feature_memory_base_refreshable": self.get_feature_memory_base_refreshable,
            "feature_memories": lambda: [
                {"type": each.type.name, "size": each.size, "is_fixed": each.fixed}
                for each in self.get_all_feature_memory_type_size()
            ],
            "io_indexes_with_same_addr": lambda: list(map(list, self.get_io_indexes_with_same_addr())),
            "stream_num": self.get_stream_num,
            "event_num": self.get_event_num,
            "output_shapes": self.get_output_shapes,
            "output_dtypes": lambda: [None if dtype is None else dtype.name for dtype in self.get_output_dtypes()],
            "input_shard_method": self.get_input_shard_method,
            "estimate": lambda: self._static(
                {
                    "const_memory_size": self.estimate.const,
                    "feature_memory_size": self.estimate.feature or LEAST,
                    "stream_num": self.estimate.streams,
                    "event_num": self.estimate.events,
                }
            ),
            "peak": lambda: self._static(
                {
                    "node": self.peak_node,
                    "size": self.lower_bound,
                    "blocks": [{**vars(each), "tensors": list(each.tensors)} for each in self.peak_blocks],
                }
            ),
        }
        data: dict[str, Any] = {}
        for key, call in calls.items():
            try:
                data[key] = call()
            except DynamicGraphError:
                data[key] = None
        return {
            **data,
            "source": "recorded" if self.recorded else "estimate",
            "recorded": dict(self.recorded) or None,
            "dynamic_because": self.dynamic_because,
        }

    def _feature(self) -> int:
        if "memory_size" not in self.recorded:
            return self.estimate.feature
        return self.recorded["memory_size"] - self.recorded.get("zero_copy_memory_size", 0)

    def _static(self, answer: T) -> T:
        if self.dynamic_because is not None:
            raise DynamicGraphError(f"the graph is dynamic, because {self.dynamic_because}")
        return answer

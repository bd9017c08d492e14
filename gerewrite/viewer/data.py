"""The page's data. `web/src/data.ts` declares the same for the script, and says what each field means."""

from __future__ import annotations

from typing import Literal, NamedTuple, NotRequired, TypedDict

Status = Literal["added", "removed", "changed"]
Kind = Literal["op", "input", "const", "output"]
VerdictWord = Literal["proved", "overReals", "verified", "unverified", "checked", "refused", "undone"]
GraphKind = Literal["model", "subgraph", "function", "step"]
Measure = Literal["seconds", "macs", "bytes", "own_error", "error"]
Attributes = tuple[tuple[str, str], ...]


class Place(NamedTuple):
    graph: int
    node: int


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[str, ...] | None
    format: str | None
    inferred: str | None


class InputData(NamedTuple):
    node: int
    port: int
    name: str
    type: int


class NodeData(TypedDict):
    name: str
    type: str
    kind: Kind
    ins: list[InputData]
    outs: list[tuple[str, int]]
    after: NotRequired[list[int]]
    gone: NotRequired[list[int]]
    waits: NotRequired[list[int]]
    outer: NotRequired[Place]
    attrs: NotRequired[int]
    documentation: NotRequired[int]
    preview: NotRequired[str]
    stream: NotRequired[int]
    subgraphs: NotRequired[list[int]]
    origin: NotRequired[tuple[list[str], list[str]]]
    status: NotRequired[Status]
    changes: NotRequired[list[str]]
    rewrites: NotRequired[list[int]]
    whole: NotRequired[Place]
    figures: NotRequired[dict[Measure, float | None]]
    leads: NotRequired[bool]


class GraphData(TypedDict):
    kind: GraphKind
    name: str
    owner: Place | None
    role: str
    nodes: list[NodeData]


class Excerpt(TypedDict):
    name: str
    type: str
    size: int
    start: int
    elements: list[str]
    marked: int | None


class Worst(TypedDict):
    element: str
    before: str
    after: str
    allowed: str


class Refusal(TypedDict):
    message: str
    sizes: str
    inputs: list[Excerpt]
    results: list[Excerpt]
    worst: Worst | None


class RewriteEntry(TypedDict):
    title: str
    rule: str
    at: Place | None
    nodes: list[int]
    verdict: NotRequired[VerdictWord]
    why: NotRequired[str]
    caveats: NotRequired[list[str]]
    then: NotRequired[int]
    refusal: NotRequired[Refusal]


class Documentation(NamedTuple):
    title: str
    text: str
    terms: tuple[tuple[str, str], ...]


class FrameData(TypedDict):
    dialect: str
    opset: int | None
    graphs: list[GraphData]
    types: list[TensorType]
    formulas: dict[str, str]
    attrs: list[Attributes]
    documentation: list[Documentation]
    rewrites: list[RewriteEntry]
    general: list[str]
    measures: dict[Measure, str]
    report: NotRequired[list[str]]
    check: NotRequired[str]


class StageEntry(TypedDict):
    title: str
    frame: int
    rewrites: int


class NodeEvent(NamedTuple):
    stage: int
    status: Status
    type: str


class Index(TypedDict):
    title: str
    stages: list[StageEntry]
    start: int
    measure: Measure | None
    history: dict[str, list[NodeEvent]]

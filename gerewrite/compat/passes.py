"""`ge.passes`: the classes that a pass derives from, their registration, and what their hooks are given."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Self, TypeVar

from gerewrite.compat.es import GraphBuilder, TensorHolder
from gerewrite.compat.graphs import Graph, Node, inner
from gerewrite.compat.tensors import expect
from gerewrite.ir import node as ir
from gerewrite.ir.value import Value

T = TypeVar("T", bound=type)


class PassStage(enum.StrEnum):
    """The stages at which a Python pass can run."""

    BEFORE_INFER_SHAPE = "BeforeInferShape"
    AFTER_INFER_SHAPE = "AfterInferShape"
    AFTER_BUILTIN_FUSION_PASS = "AfterBuiltinFusionPass"
    AFTER_ORIGIN_GRAPH_OPTIMIZE = "AfterOriginGraphOptimize"


class PassContext:
    """What a hook may take as `context`."""

    def __init__(self, name: str = "", options: Mapping[str, str] | None = None) -> None:
        self._name, self._message, self._options = name, "", options or {}

    def get_pass_name(self) -> str:
        return self._name

    def set_pass_name(self, name: str) -> None:
        self._name = expect(name, str, "a name")

    def get_error_message(self) -> str:
        return self._message

    def set_error_message(self, message: str) -> None:
        self._message = expect(message, str, "a message")

    def get_option_value(self, key: str) -> str:
        if key not in self._options:
            raise RuntimeError(f"the option {key!r} is not set; --option sets one")
        return str(self._options[key])


@dataclass(frozen=True)
class NodeIo:
    """One output of a node."""

    node: Node
    index: int = 0


class Pattern:
    """A graph to look for, and the tensors of it that a match reports."""

    def __init__(self, graph: Graph) -> None:
        self._graph = expect(graph, Graph, "a pattern's graph")._graph
        self._captured: list[Value] = []

    def capture_tensor(self, source: TensorHolder | Node | NodeIo, index: int | None = None) -> Self:
        if isinstance(source, TensorHolder):
            source = NodeIo(source._get_node_snapshot(), source._value.index)
        elif not isinstance(source, NodeIo):
            source = NodeIo(expect(source, Node, "what is captured"))
        if inner(source.node).graph is not self._graph:
            raise RuntimeError(f"{source.node.name!r} is not in the pattern")
        self._captured.append(source.node._output(source.index if index is None else index))
        return self

    def get_captured_tensors(self) -> list[NodeIo]:
        return [NodeIo(Node._of(value.live_producer()), value.index) for value in self._captured]


def create_replacement(graph: Graph) -> Graph:
    """Check that it is a graph."""
    checked: Graph = expect(graph, Graph, "a replacement")
    return checked


class MatchResult:
    """One match. It is valid during the hook only."""

    def __init__(
        self, name: str, nodes: list[ir.Node], inputs: list[Value | None], captured: list[Value | None]
    ) -> None:
        self._name, self._nodes, self._inputs, self._captured = name, nodes, inputs, captured
        self._is_valid = True

    def get_matched_nodes(self) -> list[Node]:
        self._require_valid()
        return [Node._of(node) for node in sorted(self._nodes, key=lambda node: node.position)]

    def get_captured_tensor(self, index: int) -> NodeIo:
        self._require_valid()
        if not 0 <= expect(index, int, "an index") < len(self._captured) or (value := self._captured[index]) is None:
            raise RuntimeError(f"the pattern captures no tensor {index}")
        return NodeIo(Node._of(value.live_producer()), value.index)

    def get_pattern_graph_name(self) -> str:
        self._require_valid()
        return self._name

    def _require_valid(self) -> None:
        if not self._is_valid:
            raise RuntimeError("a MatchResult is valid only during the hook that was given it")


@dataclass(frozen=True)
class PatternMatcherConfig:
    """What the matcher compares besides types and edges."""

    _const_values: bool = False
    _attributes: bool = False

    def is_enable_const_value_match(self) -> bool:
        return self._const_values

    def is_enable_ir_attr_match(self) -> bool:
        return self._attributes


class PatternMatcherConfigBuilder:
    """Makes a `PatternMatcherConfig`."""

    _const_values = _attributes = False

    def enable_const_value_match(self) -> Self:
        self._const_values = True
        return self

    def enable_ir_attr_match(self) -> Self:
        self._attributes = True
        return self

    def build(self) -> PatternMatcherConfig:
        return PatternMatcherConfig(self._const_values, self._attributes)


class PatternInputs:
    """The `inputs` of a pattern or a replacement. Asking for one creates it, and all before it."""

    def __init__(self, builder: GraphBuilder) -> None:
        self._builder = builder
        self._created: list[TensorHolder] = []

    def __getitem__(self, index: int | slice) -> Any:
        start, stop = (
            (index.start or 0, index.stop) if isinstance(index, slice) else (expect(index, int, "an index"), index + 1)
        )
        if stop is None or start < 0 or stop < 0 or (isinstance(index, slice) and index.step not in (None, 1)):
            raise ValueError("inputs take an index from 0, or a slice with an end and no step")
        self._created += [self._builder.create_input(k) for k in range(len(self._created), stop)]
        return self._created[index]

    def __iter__(self) -> Iterator[TensorHolder]:
        raise TypeError("inputs have no end to iterate to; take inputs[:n]")


def graph_of(result: Any, builder: GraphBuilder) -> Graph:
    """What an expression gives, as a graph."""
    if isinstance(result, Graph):
        return result
    outputs = list(result) if isinstance(result, list | tuple) else [result]
    if not outputs or not all(isinstance(each, TensorHolder) for each in outputs):
        raise TypeError(f"expected a TensorHolder, a list of them or a Graph, not {result!r:.60}")
    return builder.build_and_reset(outputs)


def pattern(method: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `method(self, inputs)` as a pattern. It captures every input, and then its outputs."""
    method._is_ge_pattern = True  # type: ignore[attr-defined]
    return method


class FusionBasePass:
    """A pass on a whole graph."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        own, is_rule = (
            vars(cls),
            any(
                base.__name__ in ("PatternFusionPass", "DecomposePass") and base.__module__ == __name__
                for base in cls.__mro__[1:]
            ),
        )
        if is_rule and "run" in own:
            raise TypeError(f"{cls.__name__} cannot define run; GE runs it by its other hooks")
        marked = {name: (2, 2) for name, each in own.items() if hasattr(each, "_is_ge_pattern")}
        if marked and "patterns" in own:
            raise TypeError(f"{cls.__name__} has both @pattern methods and patterns")
        for name, (least, most) in {
            "run": (3, 3),
            "patterns": (1, 1),
            "meet_requirements": (2, 3),
            "replacement": (2, 4),
            **marked,
        }.items():
            names = list(inspect.signature(own[name]).parameters) if inspect.isfunction(own.get(name)) else None
            most -= name == "replacement" and (names or [])[1:2] != ["inputs"]
            if names is not None and not least <= len(names) <= most:
                raise TypeError(f"{cls.__name__}.{name} has the wrong number of parameters")

    def run(self, graph: Graph, context: PassContext) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define run")


class PatternFusionPass(FusionBasePass):
    """A pass that replaces the matches of patterns."""

    _matcher_config: PatternMatcherConfig | None = None

    def __init__(self, matcher_config: PatternMatcherConfig | None = None) -> None:
        self._matcher_config = expect(matcher_config, PatternMatcherConfig | None, "matcher_config")

    def patterns(self) -> Iterable[Pattern | Graph]:
        found = []
        for name, method in vars(type(self)).items():
            if hasattr(method, "_is_ge_pattern"):
                builder = GraphBuilder(f"{type(self).__name__}_{name}_pattern")
                inputs = PatternInputs(builder)
                result = method(self, inputs)
                found.append(made := result if isinstance(result, Pattern) else Pattern(graph_of(result, builder)))
                made._captured += [] if made is result else [*made._graph.inputs, *made._graph.outputs]
        return found

    def meet_requirements(self, match_result: MatchResult) -> bool:
        return True

    def replacement(self, match_result: MatchResult) -> Graph:
        raise NotImplementedError(f"{type(self).__name__} must define replacement")


class DecomposePass(FusionBasePass):
    """A pass that replaces each node of some types."""

    op_types: Iterable[str] = ()

    def meet_requirements(self, node: Node) -> bool:
        return True

    def replacement(self, node: Node) -> Graph:
        raise NotImplementedError(f"{type(self).__name__} must define replacement")


@dataclass(frozen=True)
class PassDescriptor:
    """A registered pass."""

    descriptor_key: str
    pass_name: str
    module_name: str
    class_name: str
    stage: PassStage
    kind: str
    cls: type
    op_types: list[str] = field(default_factory=list)


# By name. Loading a plugin puts one of its own in this place.
registry: dict[str, PassDescriptor] = {}


def register_fusion_pass(*, name: str, stage: PassStage, kind: str | None = None) -> Callable[[T], T]:
    """Register the decorated class."""

    def register(cls: T) -> T:
        if not isinstance(cls, type) or not issubclass(cls, FusionBasePass):
            raise TypeError(f"{cls!r} is no subclass of FusionBasePass")
        if not expect(name, str, "name"):
            raise ValueError("a pass needs a name")
        own = (
            "pattern_fusion"
            if issubclass(cls, PatternFusionPass)
            else "decompose"
            if issubclass(cls, DecomposePass)
            else "fusion_base"
        )
        key = f"{cls.__module__}:{cls.__name__}:{name}"
        if name in registry:
            raise ValueError(f"a pass {name!r} is registered already")
        registry[name] = PassDescriptor(
            key,
            name,
            cls.__module__,
            cls.__name__,
            PassStage(stage),
            kind or own,
            cls,
            list(getattr(cls, "op_types", ())),
        )
        cls._ge_descriptor = registry[name]  # type: ignore[attr-defined]
        return cls

    return register


def register_decompose_pass(*, name: str, stage: PassStage, op_types: Iterable[str]) -> Callable[[T], T]:
    """Register the decorated class for the nodes of these types."""
    if isinstance(op_types, str):
        raise TypeError("op_types is a list of types, not one string")
    if not (listed := list(op_types)):
        raise ValueError("op_types cannot be empty")

    def register(cls: T) -> T:
        if not isinstance(cls, type) or not issubclass(cls, DecomposePass):
            raise TypeError(f"{cls!r} is no subclass of DecomposePass")
        cls.op_types = listed
        return register_fusion_pass(name=name, stage=stage)(cls)

    return register


def get_registered_passes() -> list[PassDescriptor]:
    """In the order of their registration."""
    return list(registry.values())


def get_registered_pass_dicts() -> list[dict[str, Any]]:
    """The same, without their classes."""
    return [{key: value for key, value in asdict(each).items() if key != "cls"} for each in registry.values()]


def get_registered_pass_by_descriptor_key(key: str) -> PassDescriptor | None:
    """The pass of that key, or None."""
    return next((each for each in registry.values() if each.descriptor_key == key), None)


def clear_registered_passes() -> None:
    """Forget them all."""
    registry.clear()


create_pattern = Pattern

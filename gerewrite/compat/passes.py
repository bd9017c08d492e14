"""`ge.passes`: the classes that a pass derives from, its stages, its context and its registration."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import TypeVar

from gerewrite.compat.es import GraphBuilder
from gerewrite.compat.graphs import Graph, Node
from gerewrite.compat.handles import expect, unwrap
from gerewrite.compat.patterns import (
    MatcherOptions,
    MatchResult,
    Pattern,
    PatternInputs,
    PatternMatcherConfig,
    graph_of,
    pattern_methods,
)

T = TypeVar("T", bound=type)
_DESCRIPTOR = "_ge_descriptor"
# How many parameters each hook may have, `self` included.
_PARAMETER_COUNTS = {"run": (3,), "patterns": (1,), "meet_requirements": (2, 3), "replacement": (2, 3)}


class PassStage(enum.StrEnum):
    """The stages at which a Python pass can run."""

    BEFORE_INFER_SHAPE = "BeforeInferShape"
    AFTER_INFER_SHAPE = "AfterInferShape"
    AFTER_BUILTIN_FUSION_PASS = "AfterBuiltinFusionPass"
    AFTER_ORIGIN_GRAPH_OPTIMIZE = "AfterOriginGraphOptimize"


class PassContext:
    """What a hook may take as `context`."""

    def __init__(self, name: str = "", options: Mapping[str, str] | None = None) -> None:
        self._name = name
        self._message = ""
        self._options = options or {}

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


class FusionBasePass:
    """A pass on a whole graph."""

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        if cls.__module__ != __name__:
            _check_hooks(cls)

    def run(self, graph: Graph, context: PassContext) -> object:
        raise NotImplementedError(f"{type(self).__name__} must define run")


def _check_hooks(cls: type) -> None:
    """Refuse what GE refuses when a class is defined."""
    own, marked = vars(cls), pattern_methods(cls)
    if "run" in own and issubclass(cls, PatternFusionPass | DecomposePass):
        raise TypeError(f"{cls.__name__} cannot define run; GE runs it by its other hooks")
    if marked and "patterns" in own:
        raise TypeError(f"{cls.__name__} has both @pattern methods and patterns")
    for name, counts in {**_PARAMETER_COUNTS, **dict.fromkeys(marked, (2,))}.items():
        if not inspect.isfunction(own.get(name)):
            continue
        parameters = list(inspect.signature(own[name]).parameters)
        # A replacement in the form of an expression may take the match as well as the context.
        is_expression = name == "replacement" and parameters[1:2] == ["inputs"]
        if len(parameters) not in ((*counts, 4) if is_expression else counts):
            raise TypeError(f"{cls.__name__}.{name} has the wrong number of parameters")


class PatternFusionPass(FusionBasePass):
    """A pass that replaces the matches of patterns."""

    def __init__(self, matcher_config: PatternMatcherConfig | None = None) -> None:
        self._matcher_config = expect(matcher_config, PatternMatcherConfig | None, "matcher_config")

    def patterns(self) -> Iterable[Pattern | Graph]:
        found = []
        for name, method in pattern_methods(type(self)).items():
            builder = GraphBuilder(f"{type(self).__name__}_{name}_pattern")
            result = method(self, PatternInputs(builder))
            if not isinstance(result, Pattern):
                result = Pattern(graph_of(result, builder))
                content = unwrap(result)
                content.captured += [*content.graph.inputs, *content.graph.outputs]
            found.append(result)
        return found

    def meet_requirements(self, match_result: MatchResult) -> bool:
        return True

    def replacement(self, match_result: MatchResult) -> Graph:
        raise NotImplementedError(f"{type(self).__name__} must define replacement")


def matcher_options(instance: PatternFusionPass) -> MatcherOptions:
    """What a pass has asked of the matcher. Its constructor need not have called ours."""
    config: PatternMatcherConfig | None = vars(instance).get("_matcher_config")
    return MatcherOptions() if config is None else unwrap(config)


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


# The registered passes by name. While a plugin loads, this is the dict of the run that loads it.
registry: dict[str, PassDescriptor] = {}


def register_fusion_pass(*, name: str, stage: PassStage, kind: str | None = None) -> Callable[[T], T]:
    """Register the decorated class."""

    def register(cls: T) -> T:
        if not isinstance(cls, type) or not issubclass(cls, FusionBasePass):
            raise TypeError(f"{cls!r} is no subclass of FusionBasePass")
        if not expect(name, str, "name"):
            raise ValueError("a pass needs a name")
        if name in registry:
            raise ValueError(f"a pass {name!r} is registered already")
        registry[name] = PassDescriptor(
            descriptor_key=f"{cls.__module__}:{cls.__name__}:{name}",
            pass_name=name,
            module_name=cls.__module__,
            class_name=cls.__name__,
            stage=PassStage(stage),
            kind=kind or _kind_of(cls),
            cls=cls,
            op_types=list(getattr(cls, "op_types", ())),
        )
        setattr(cls, _DESCRIPTOR, registry[name])
        return cls

    return register


def _kind_of(cls: type) -> str:
    if issubclass(cls, PatternFusionPass):
        return "pattern_fusion"
    return "decompose" if issubclass(cls, DecomposePass) else "fusion_base"


def descriptor_of(cls: type) -> PassDescriptor | None:
    """How the class itself has been registered, if it has."""
    descriptor: PassDescriptor | None = vars(cls).get(_DESCRIPTOR)
    return descriptor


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
    """The registered passes, in the order of their registration."""
    return list(registry.values())


def get_registered_pass_dicts() -> list[dict[str, object]]:
    """The descriptors of the registered passes as dicts, without their classes."""
    return [{key: value for key, value in asdict(each).items() if key != "cls"} for each in registry.values()]


def get_registered_pass_by_descriptor_key(key: str) -> PassDescriptor | None:
    """The pass of that key, or None."""
    return next((each for each in registry.values() if each.descriptor_key == key), None)


def clear_registered_passes() -> None:
    """Forget all registered passes."""
    registry.clear()

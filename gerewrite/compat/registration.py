"""`ge.passes`: the registration of passes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from typing import TypeVar

from gerewrite.compat.handles import expect
from gerewrite.compat.passes import DecomposePass, FusionBasePass, PassStage, PatternFusionPass

T = TypeVar("T", bound=type)
_DESCRIPTOR = "_ge_descriptor"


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

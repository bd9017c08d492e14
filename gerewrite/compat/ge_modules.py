"""Makes these modules importable as `ge`, for a while. No package of that name is installed."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any

_OPERATOR_MODULES = ("math", "nn", "all", "custom")
# The submodules in which GE keeps the same names.
_ALIASES = {
    "ge.graph": "graph node tensor tensor_desc types",
    "ge.es": "graph_builder tensor_holder",
    "ge.passes": "base registry",
}


@functools.cache
def modules() -> dict[str, types.ModuleType]:
    """Each module by its full name."""
    from gerewrite.compat import es, graphs, passes, rewriter, tensors
    from gerewrite.dialects.ge.prototypes import PROTOTYPES

    def named(*sources: tuple[Any, str]) -> dict[str, Any]:
        return {name: getattr(source, name) for source, names in sources for name in names.split()}

    def operator(name: str) -> Any:
        if not name[:1].isupper():
            raise AttributeError(f"ge.es has no {name!r}")
        return es.operator(name)

    contents = {
        "ge": {},
        "ge.graph": named(
            (graphs, "DumpFormat Graph Node"), (tensors, "DataType Format Placement Shape Tensor TensorDesc")
        ),
        "ge.es": named((es, "GraphBuilder InputType TensorHolder attr_scope control_dependency_scope")),
        "ge.passes": named(
            (passes, "DecomposePass FusionBasePass MatchResult NodeIo PassContext PassStage Pattern PatternFusionPass"),
            (passes, "PatternMatcherConfig PatternMatcherConfigBuilder create_pattern create_replacement pattern"),
            (passes, "register_decompose_pass register_fusion_pass clear_registered_passes get_registered_passes"),
            (passes, "get_registered_pass_by_descriptor_key get_registered_pass_dicts"),
            (rewriter, "FuseCheckResult SubgraphBoundary SubgraphInput SubgraphOutput SubgraphRewriter"),
            (rewriter, "can_fuse infer_shape report_fuse"),
        ),
    }
    contents |= {
        f"{parent}.{child}": contents[parent] for parent, children in _ALIASES.items() for child in children.split()
    }
    contents |= {f"ge.es.{name}": {"__getattr__": operator, "__all__": list(PROTOTYPES)} for name in _OPERATOR_MODULES}
    made: dict[str, types.ModuleType] = {}
    for name, content in contents.items():
        module = made[name] = types.ModuleType(name, "gerewrite's stand-in for GE's module of this name.")
        vars(module).update(
            {"__all__": list(content), **content}, __path__=[], __spec__=ModuleSpec(name, None, is_package=True)
        )
        if "." in name:
            parent, _, child = name.rpartition(".")
            setattr(made[parent], child, module)
    return made


@contextlib.contextmanager
def as_ge() -> Iterator[None]:
    """In the block `ge` is ours. After it, whatever was there before is back."""
    ours = modules()
    if sys.modules.get("ge") is ours["ge"]:
        yield
        return
    names = {*ours, *(name for name in sys.modules if name.startswith("ge."))} if "ge" in sys.modules else ours
    saved = {name: sys.modules.pop(name) for name in names if name in sys.modules}
    sys.modules.update(ours)
    try:
        yield
    finally:
        for name in ours:
            sys.modules.pop(name, None)
        sys.modules.update(saved)


class Fallback:
    """An import finder for the end of `sys.meta_path`, so that it answers only where no real `ge` is installed."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Only for `ge` itself."""
        return ModuleSpec(name, self, is_package=True) if name == "ge" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        """The one that exists already."""
        return modules()["ge"]

    def exec_module(self, module: types.ModuleType) -> None:
        """Bring its submodules along."""
        sys.modules.update(modules())

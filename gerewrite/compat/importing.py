"""Makes these modules importable as `ge`, for a while. No package of that name is installed."""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from collections.abc import Iterator
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec

# The modules that have a function for each operator. GE splits them by package; here each has all.
_OPERATOR_MODULES = ("all", "math", "nn", "cv", "transformer", "custom")
# The submodules in which GE defines the names of a package. Here each has all of them.
_SUBMODULES = {
    "ge.graph": "graph node operator tensor tensor_desc types",
    "ge.es": "graph_builder tensor_holder tensor_like",
    "ge.passes": "base fuse_inspector pattern registry replacement",
    "ge.utils": "ge_utils",
    "ge.ge_global": "geapi",
    "ge.session": "session",
}


@functools.cache
def modules() -> dict[str, types.ModuleType]:
    """Each module by its full name."""
    made: dict[str, types.ModuleType] = {}
    for name, content in _contents().items():
        module = made[name] = types.ModuleType(name, "gerewrite's stand-in for GE's module of this name.")
        vars(module).update(content, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
        if "__getattr__" not in content:
            vars(module)["__all__"] = list(content)
        parent, _, child = name.rpartition(".")
        if parent:
            # `ge.passes.pattern` stays the decorator, as in GE, though a submodule has that name too.
            vars(made[parent]).setdefault(child, module)
    return made


def _contents() -> dict[str, dict[str, object]]:
    # Imported here, since the pytest plugin installs `Fallback` in every test run, whether it needs `ge` or not.
    from gerewrite.compat import es, es_operators, graphs, passes, patterns, rewriter, session, tensors

    contents: dict[str, dict[str, object]] = {
        "ge": {},
        "ge.graph": {
            **_members(graphs, "DumpFormat Graph Node Operator"),
            **_members(tensors, "DataType Format Placement Shape Tensor TensorDesc"),
        },
        "ge.es": _members(es, "GraphBuilder InputType TensorHolder TensorLike attr_scope control_dependency_scope"),
        "ge.passes": {
            **_members(passes, "DecomposePass FusionBasePass PassContext PassStage PatternFusionPass"),
            **_members(patterns, "MatchResult NodeIo Pattern PatternMatcherConfig PatternMatcherConfigBuilder"),
            **_members(patterns, "create_pattern create_replacement pattern"),
            **_members(passes, "PassDescriptor register_decompose_pass register_fusion_pass"),
            **_members(passes, "clear_registered_passes get_registered_passes get_registered_pass_dicts"),
            **_members(passes, "get_registered_pass_by_descriptor_key"),
            **_members(rewriter, "SubgraphBoundary SubgraphInput SubgraphOutput SubgraphRewriter"),
            **_members(rewriter, "FuseCheckResult can_fuse infer_shape report_fuse"),
        },
        "ge.utils": _members(rewriter, "GeUtils"),
        "ge.ge_global": _members(session, "GeApi"),
        "ge.session": _members(session, "Session"),
    }
    for parent, children in _SUBMODULES.items():
        contents |= {f"{parent}.{child}": contents[parent] for child in children.split()}
    for child in _OPERATOR_MODULES:
        lookup = functools.partial(es_operators.lookup, is_custom=child == "custom")
        contents[f"ge.es.{child}"] = {"__getattr__": lookup}
    return contents


def _members(module: types.ModuleType, names: str) -> dict[str, object]:
    return {name: getattr(module, name) for name in names.split()}


@contextlib.contextmanager
def as_ge() -> Iterator[None]:
    """In the block `ge` is ours. After it, whatever was there before is back."""
    ours = modules()
    if sys.modules.get("ge") is ours["ge"]:
        yield
        return
    theirs = [name for name in sys.modules if name.partition(".")[0] == "ge"] if "ge" in sys.modules else []
    saved = {name: sys.modules.pop(name) for name in theirs}
    sys.modules.update(ours)
    try:
        yield
    finally:
        for name in ours:
            sys.modules.pop(name, None)
        sys.modules.update(saved)


class Fallback(MetaPathFinder, Loader):
    """An import finder for the end of `sys.meta_path`, so that it answers only where no real `ge` is installed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name == "ge" else None

    def create_module(self, spec: ModuleSpec) -> types.ModuleType:
        return modules()["ge"]

    def exec_module(self, module: types.ModuleType) -> None:
        # Its submodules have no files in which the import system could find them.
        sys.modules.update(modules())

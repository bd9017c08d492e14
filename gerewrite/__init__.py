"""Write, test and apply graph passes for ONNX models and Ascend GE graphs.

Names are imported on first use, so that importing the package costs nothing.
"""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any

from gerewrite.ir import protocols as _protocols

if TYPE_CHECKING:
    from gerewrite.analysis.invariants import Violation as Violation
    from gerewrite.analysis.invariants import check as check
    from gerewrite.commands.apply import apply as apply
    from gerewrite.commands.convert import convert as convert
    from gerewrite.commands.diff import Difference as Difference
    from gerewrite.commands.diff import diff as diff
    from gerewrite.commands.explain import explain as explain
    from gerewrite.commands.extract import extract as extract
    from gerewrite.commands.loading import load as load
    from gerewrite.commands.optimize import optimize as optimize
    from gerewrite.commands.summarize import summarize as summarize
    from gerewrite.dialects.extensions import reads as reads
    from gerewrite.dialects.extensions import writes as writes
    from gerewrite.dialects.ge.prototypes.catalog import Prototype as Prototype
    from gerewrite.dialects.ge.prototypes.prototype_files import load_prototypes as load_prototypes
    from gerewrite.dialects.namespace import op as op
    from gerewrite.errors import ArgumentError as ArgumentError
    from gerewrite.errors import DynamicGraphError as DynamicGraphError
    from gerewrite.errors import EditError as EditError
    from gerewrite.errors import EvaluationError as EvaluationError
    from gerewrite.errors import GerewriteError as GerewriteError
    from gerewrite.errors import GerewriteWarning as GerewriteWarning
    from gerewrite.errors import InferenceError as InferenceError
    from gerewrite.errors import InvariantError as InvariantError
    from gerewrite.errors import ModelCheckError as ModelCheckError
    from gerewrite.errors import NoMatchError as NoMatchError
    from gerewrite.errors import PassError as PassError
    from gerewrite.errors import PluginError as PluginError
    from gerewrite.errors import ReadError as ReadError
    from gerewrite.errors import RuntimeUnavailableError as RuntimeUnavailableError
    from gerewrite.errors import SpellingError as SpellingError
    from gerewrite.errors import SymbolicDimError as SymbolicDimError
    from gerewrite.errors import UncoveredFaultError as UncoveredFaultError
    from gerewrite.errors import UnknownOperatorError as UnknownOperatorError
    from gerewrite.errors import UsageError as UsageError
    from gerewrite.errors import WriteError as WriteError
    from gerewrite.ir.attrs import Attrs as Attrs
    from gerewrite.ir.desc import TensorDesc as TensorDesc
    from gerewrite.ir.dims import Symbol as Symbol
    from gerewrite.ir.graph import DumpFormat as DumpFormat
    from gerewrite.ir.graph import Graph as Graph
    from gerewrite.ir.model import Model as Model
    from gerewrite.ir.node import Application as Application
    from gerewrite.ir.node import InPort as InPort
    from gerewrite.ir.node import Node as Node
    from gerewrite.ir.node import Origin as Origin
    from gerewrite.ir.operator import Operator as Operator
    from gerewrite.ir.traits import Trait as Trait
    from gerewrite.ir.value import Value as Value
    from gerewrite.ops.custom import custom_op as custom_op
    from gerewrite.ops.portable import Content as Content
    from gerewrite.ops.portable import Indexing as Indexing
    from gerewrite.ops.portable import Port as Port
    from gerewrite.planning.summary import CompiledGraphSummary as CompiledGraphSummary
    from gerewrite.planning.summary import FeatureMemory as FeatureMemory
    from gerewrite.planning.summary import Figures as Figures
    from gerewrite.planning.summary import MemoryType as MemoryType
    from gerewrite.planning.summary import Placement as Placement
    from gerewrite.plugins.hooks import hookimpl as hookimpl
    from gerewrite.rewrite.explanation import Explanation as Explanation
    from gerewrite.rewrite.explanation import Site as Site
    from gerewrite.rewrite.guards import can_stand_for as can_stand_for
    from gerewrite.rewrite.guards import has_one_reader as has_one_reader
    from gerewrite.rewrite.guards import is_movable as is_movable
    from gerewrite.rewrite.guards import is_replaceable as is_replaceable
    from gerewrite.rewrite.guards import may_be_overwritten as may_be_overwritten
    from gerewrite.rewrite.node_rules import node_rule as node_rule
    from gerewrite.rewrite.passes import Context as Context
    from gerewrite.rewrite.passes import Pass as Pass
    from gerewrite.rewrite.passes import graph_pass as graph_pass
    from gerewrite.rewrite.report import ModelCheck as ModelCheck
    from gerewrite.rewrite.report import PassReport as PassReport
    from gerewrite.rewrite.report import Remark as Remark
    from gerewrite.rewrite.report import Report as Report
    from gerewrite.rewrite.report import Waiting as Waiting
    from gerewrite.rewrite.rules import decline as decline
    from gerewrite.rewrite.rules import require as require
    from gerewrite.rewrite.rules import require_finite as require_finite
    from gerewrite.rewrite.rules import require_positive as require_positive
    from gerewrite.rewrite.rules import rule as rule
    from gerewrite.rewrite.terms import named as named
    from gerewrite.rewrite.terms import one_of as one_of
    from gerewrite.run.dump_options import DumpOptions as DumpOptions
    from gerewrite.transforms.join import join as join
    from gerewrite.verify.rewrites.signed_zeros import sign_of_zero_matters as sign_of_zero_matters
    from gerewrite.verify.runtime.evaluation import evaluate as evaluate
    from gerewrite.viewer.page import Page as Page
    from gerewrite.viewer.viewing import view as view

__version__ = "0.2.0"

_EXPORTS = {
    "analysis.invariants": "Violation check",
    "dialects.extensions": "reads writes",
    "dialects.ge.prototypes.prototype_files": "load_prototypes",
    "dialects.ge.prototypes.catalog": "Prototype",
    "dialects.namespace": "op",
    "errors": "ArgumentError DynamicGraphError EditError EvaluationError GerewriteError GerewriteWarning "
    "InferenceError InvariantError ModelCheckError NoMatchError PassError PluginError ReadError "
    "RuntimeUnavailableError SpellingError SymbolicDimError UncoveredFaultError UnknownOperatorError UsageError "
    "WriteError",
    "ir.attrs": "Attrs",
    "ir.desc": "TensorDesc",
    "ir.dims": "Symbol",
    "ir.graph": "DumpFormat Graph",
    "ir.model": "Model",
    "ir.node": "Application InPort Node Origin",
    "ir.operator": "Operator",
    "ir.traits": "Trait",
    "ir.value": "Value",
    "ops.custom": "custom_op",
    "ops.portable": "Content Indexing Port",
    "commands.apply": "apply",
    "commands.convert": "convert",
    "commands.diff": "Difference diff",
    "run.dump_options": "DumpOptions",
    "commands.explain": "explain",
    "commands.extract": "extract",
    "plugins.hooks": "hookimpl",
    "commands.loading": "load",
    "commands.optimize": "optimize",
    "commands.summarize": "summarize",
    "planning.summary": "CompiledGraphSummary FeatureMemory Figures MemoryType Placement",
    "rewrite.explanation": "Explanation Site",
    "rewrite.guards": "can_stand_for has_one_reader is_movable is_replaceable may_be_overwritten",
    "rewrite.node_rules": "node_rule",
    "rewrite.passes": "Context Pass graph_pass",
    "rewrite.report": "ModelCheck PassReport Remark Report Waiting",
    "rewrite.rules": "decline require require_finite require_positive rule",
    "rewrite.terms": "named one_of",
    "transforms.join": "join",
    "verify.runtime.evaluation": "evaluate",
    "viewer.page": "Page",
    "viewer.viewing": "view",
    "verify.rewrites.signed_zeros": "sign_of_zero_matters",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'gerewrite' has no attribute {name!r}")
        globals()[name] = getattr(importlib.import_module(f"gerewrite.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


@functools.cache
def _services() -> Any:
    return importlib.import_module("gerewrite._wiring")


_protocols.services = _services

"""`op`: every operator that a pass can name."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING

from gerewrite.errors import UnknownOperatorError, suggest
from gerewrite.ir.internals import dialect_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Operator, Returning
from gerewrite.ir.traits import Trait
from gerewrite.ir.value import Value
from gerewrite.ops import OPERATORS
from gerewrite.ops.behavior import NOTHING_KNOWN, Behavior
from gerewrite.ops.declaration import GE, MICROSOFT, NATIVES, ONNX, declared_behavior
from gerewrite.ops.portable import Portable

if TYPE_CHECKING:
    from gerewrite.dialects.table import Table


class Natives:
    """One dialect's own operators. `known` lists them where the set is closed."""

    def __init__(
        self, dialect: str, known: Callable[[], Collection[str]] | None = None, domain: str = "", version: int = 1
    ) -> None:
        self._dialect = dialect
        self._known = known
        self._domain = domain
        self._version = version

    def __getattr__(self, name: str) -> Operator:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._known is not None and name not in (known := self._known()):
            raise UnknownOperatorError(f"op.{self._dialect}.{name} is not an operator{suggest(name, known)}")
        operator = Operator(name, self._dialect, self._domain, self._version)
        setattr(self, name, operator)
        return operator

    def __dir__(self) -> Collection[str]:
        return self._known() if self._known else ()


class OnnxNatives(Natives):
    """The operators of ONNX's default domain, and the way to those of other domains."""

    def domain(self, name: str, version: int = 1) -> Natives:
        """The operators of a domain such as `com.microsoft`, which a model then imports at `version`."""
        return Natives("onnx", None, name, version)


def _onnx_operators() -> Collection[str]:
    from gerewrite.dialects.onnx import ascend_opsets, schemas

    return [*schemas.first_opsets(), *(type for domain, type in ascend_opsets.OPSETS if not domain)]


class Operators:
    """`op.Relu` is portable. `op.onnx.Gemm` and `op.ge.MatMulV2` are native."""

    onnx = OnnxNatives("onnx", _onnx_operators)
    ge = Natives("ge")
    # These have several outputs.
    Split: Operator
    TopK: Operator

    def __init__(self) -> None:
        vars(self).update(OPERATORS)

    def __getattr__(self, name: str) -> Returning[Value]:
        if name.startswith("_"):
            raise AttributeError(name)
        from gerewrite.dialects.ge.prototypes.catalog import PROTOTYPES

        homes = [
            f"op.{home}.{name}" for home, known in (("onnx", _onnx_operators()), ("ge", PROTOTYPES)) if name in known
        ]
        hint = suggest(name, OPERATORS, cutoff=0.85 if homes else 0.6)
        native = f"; the native one is {' or '.join(homes)}" if homes else ""
        raise UnknownOperatorError(f"op.{name} is not a portable operator{native}{hint}")


op = Operators()


def table_of(dialect: str) -> Table:
    """The table of ONNX or of GE. Each is loaded on first use."""
    if dialect == "onnx":
        from gerewrite.dialects.onnx.spellings import TABLE
    else:
        from gerewrite.dialects.ge.spellings.general import TABLE
    return TABLE


def counterpart(operator: Operator) -> Portable | None:
    """The portable operator that `operator` is, is named after, or is an alias of."""
    if isinstance(operator, Portable):
        return operator
    if operator.domain:
        return None
    if operator.dialect == "ge":
        return table_of("ge").counterpart(operator.name)
    return OPERATORS.get(operator.name)


def behavior_of(node: Node) -> Behavior:
    """What is declared of a node's operator.

    Unlike `node.traits`, this also goes by the name of a node that departs from its declaration. So it says what to
    beware of, and is no ground for a rewrite.
    """
    dialect = dialect_of(node.graph)
    if dialect.name == "onnx" and not node.domain:
        return declared_behavior(ONNX, node.type)
    if node.domain == MICROSOFT:
        # Those of onnxruntime's operators that have a name of the standard's are its forerunners.
        standard = declared_behavior(ONNX, node.type)
        if standard != NOTHING_KNOWN:
            return standard
    if (native := NATIVES.get((node.domain or GE, node.type))) is not None:
        return native.behavior
    # A custom operator that runs in NumPy has been renamed for the runtime, and is not recognised.
    recognized = dialect.recognize(node)
    if (operator := recognized[0] if recognized else dialect.custom_operator(node)) is not None:
        behavior: Behavior = operator.behavior
        return behavior
    return NOTHING_KNOWN if node.domain else declared_behavior(GE, node.type)


def has_trait(node: Node, trait: Trait) -> bool:
    """Whether `behavior_of` a node has a trait, or any of several."""
    # `&` on the flags themselves takes ten times as long, and guards ask at every site.
    return bool(behavior_of(node).traits._value_ & trait._value_)


def having(trait: Trait, nodes: Iterable[Node]) -> list[Node]:
    """Those of which `has_trait` holds. Of ONNX's own operators, one node of each type is asked."""
    answers: dict[str, bool] = {}
    found = []
    for node in nodes:
        if node.domain or (answer := answers.get(node.type)) is None:
            answer = has_trait(node, trait)
            if not node.domain and node.graph.dialect == "onnx":
                answers[node.type] = answer
        if answer:
            found.append(node)
    return found

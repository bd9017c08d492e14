"""Rules without a pattern: a function that looks at one node, and says what replaces its outputs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

from gerewrite.errors import EditError, plural
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import dialect_of
from gerewrite.ir.node import Node
from gerewrite.ir.operator import Operator
from gerewrite.rewrite.matcher import Match
from gerewrite.rewrite.passes import Context, Pass, RuleOptions
from gerewrite.rewrite.rules import Declined, Rule, Search


class NodeRule(Rule):
    """Is tried on each instance of `ops`, or without those on every operator. It is its own search."""

    miss: tuple[int, str] | None = None
    # It may look a few nodes back, so that a rewrite can make work for it that far on.
    depth = 3

    def __init__(
        self,
        ops: Sequence[Operator],
        function: Callable[..., Any],
        options: Mapping[str, Any],
        *,
        backwards: bool = False,
    ) -> None:
        super().__init__(function, options)
        self.ops = ops
        self.backwards = backwards
        if len(self.parameters.keys() - {"context"}) != 1:
            raise self._error("a node rule takes (node) or (node, context)")

    def search(self, *, explaining: bool) -> Search:
        return self

    def root_types(self, graph: Graph) -> list[str] | None:
        native = dialect_of(graph).native_types
        return list({type: None for op in self.ops for type in native(op, indirect=True)}) if self.ops else None

    def may_match(self, node: Node) -> bool:
        if not node.is_operator or not node.outputs:
            return False
        # An operator of another domain may have the type of one of ours.
        return not self.ops or not node.domain or any(map(node.is_a, self.ops))

    def matches(self, node: Node) -> Iterable[Match]:
        if not self.may_match(node):
            return ()
        outputs = node.outputs
        roots = [outputs[0]]
        if len(outputs) > 1:
            roots += [value for value in outputs[1:] if value.is_read]
        return (Match(roots, [node], {}),)

    def build(self, match: Match, context: Context) -> object:
        node = match.nodes[0]
        result = self.function(node, context=context) if "context" in self.parameters else self.function(node)
        if result is None:
            return None
        if not isinstance(result, tuple):
            if len(match.roots) > 1:
                raise Declined(f"output {match.roots[1].index} of {node.label} is used too")
            return result
        if len(result) != len(node.outputs):
            raise EditError(f"the node has {plural(len(node.outputs), 'output')}, but the rule returned {len(result)}")
        return tuple(result[value.index] for value in match.roots)


def node_rule(
    *ops: Operator, backwards: bool = False, **options: Unpack[RuleOptions]
) -> Callable[[Callable[..., Any]], Pass]:
    """Make a pass of `function(node)`, which is tried on each node of the types that can be one of `ops`, or on all.

    It returns what replaces the node's output, or a tuple if there are several. It declines with `require`, or
    without a reason by returning None. With `backwards`, the nodes nearest to the outputs are tried first.
    """
    if not all(isinstance(op, Operator) for op in ops):
        raise TypeError("node_rule takes operators, as in @node_rule(op.Relu); for all nodes, write @node_rule()")
    return lambda function: NodeRule(ops, function, options, backwards=backwards)

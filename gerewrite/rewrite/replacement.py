"""One rewrite: build a rule's replacement for one match, check it, and splice it in."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gerewrite.analysis import inference, invariants
from gerewrite.analysis.facts import conflicts
from gerewrite.dialects.bodies import NotingBuilder
from gerewrite.errors import (
    EditError,
    PassError,
    ReadError,
    RuntimeUnavailableError,
    SpellingError,
    SymbolicDimError,
    plural,
)
from gerewrite.ir import edits, events, order, surgery
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.dims import Dim, Symbol
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import (
    check_visible,
    dialect_of,
    facts_of,
    inputs_of,
    journal_of,
    readers_of,
    scopes_of,
    state_of,
    tensor_of,
)
from gerewrite.ir.node import Node
from gerewrite.ir.operator import active_builder, building
from gerewrite.ir.value import Value, is_detached
from gerewrite.ops.calls import literal
from gerewrite.rewrite import splice
from gerewrite.rewrite.matcher import Match
from gerewrite.rewrite.node_rules import NodeRule
from gerewrite.rewrite.pass_frame import Settings, caveats_of, listed, not_verified, raised, values_changed
from gerewrite.rewrite.passes import Context
from gerewrite.rewrite.records import Applied, attempt_of
from gerewrite.rewrite.report import UNCHECKED, Caveats
from gerewrite.rewrite.rules import Declined, Rule
from gerewrite.rewrite.sharing import Sharing, SizeBuilder, require_kept
from gerewrite.rewrite.splice import Pairs


class Rewrite(NamedTuple):
    """What one rewrite did. `unverified` says why its numbers were not compared, if they should have been."""

    added: list[Node]
    removed: list[Node]
    readers: list[Node]
    unverified: str | None
    # The added nodes that are only a part of how a portable operator is written.
    parts: list[Node]
    caveats: Caveats

    def as_applied(self, rule: Rule, start: int) -> Applied:
        """Its record for a review. `start` is where in the journal it began."""
        return Applied(rule, start, self.added, self.removed, self.readers, self.unverified, self.caveats)


class Replacer:
    """Makes the rewrites of one run. The caller holds a savepoint, and rolls back if `replace` raises."""

    def __init__(self, root: Graph, context: Context, settings: Settings, *, is_lowering: bool = False) -> None:
        # A lowering rule may build a body, or nodes that the target refuses: its caller lowers those in turn.
        self._is_lowering = is_lowering
        self._root = root
        self._context = context
        self._settings = settings

    @functools.cached_property
    def _free_sizes(self) -> set[Dim]:
        return inference.free_sizes(self._root)

    def replace(self, rule: Rule, match: Match, shared: Sharing, stem: str) -> Rewrite | None:
        """Raises `Declined` if the rule does not apply here, and `PassError` if it is wrong.

        None is from a node rule that has nothing to say of the node.
        """
        root = match.roots[0].producer
        assert root is not None
        graph, journal = root.graph, journal_of(self._root)
        mark, builder = len(journal.entries), NotingBuilder(graph, root, stem)
        trace = self._settings.trace
        asked = trace.watch(graph)
        try:
            pairs = self._build(rule, match, builder)
        except Declined as declined:
            if declined.matched and _has_seen_dynamic_sizes(asked):
                declined.assume = [*declined.assume, "usual"]
            raise
        finally:
            trace.unwatch(graph)
        if not pairs:
            return None
        if builder.expanded and not self._is_lowering:
            self._decline_if_rebuilt(rule, builder)
            _decline_if_nothing_is_fused(match, builder)
        operators = [node for node in match.nodes if node.is_operator or node is root]
        if shared.obstacles:
            require_kept(shared, match, [new for _, new in pairs], self._created(rule, match, mark))
        if shared.sizes is not None:
            sizes = SizeBuilder(shared.sizes)
            with building(builder):
                rebuilt = [(node.outputs[0], sizes.rebuild(node)) for node in shared.shape_readers]
            pairs += rebuilt
            operators += shared.shape_readers
            # The rewrite now relies on what inference says of these.
            asked |= dict.fromkeys([*sizes.shapes, *(old for old, _ in rebuilt)], True)
        new_nodes = self._created(rule, match, mark)
        _drop_unused(new_nodes, pairs)
        matched = len(operators)
        if isinstance(rule, NodeRule):
            operators += splice.needed_only_by(pairs, root)
        if rule.only is not None and (barred := next(itertools.filterfalse(rule.only, operators), None)):
            raise Declined(f"it leaves nodes such as {barred.label} alone")
        if not root.outputs[0].is_read and pairs[0][1].producer not in new_nodes and not graph.outputs:
            raise Declined("in a graph without outputs its result counts as one, and would be lost")
        scope = {} if dialect_of(graph).names_values else splice.scope_of(operators)
        try:
            self._check_structure(rule, match, pairs, new_nodes)
            if self._settings.target.is_strict:
                self._require_legal(operators, pairs, new_nodes)
            if rule.preserves == "values" and self._settings.checks.verify:
                inside = _compared_nodes(operators[:matched], operators[matched:], new_nodes)
                unverified, caveats = self._check_values(rule, match, pairs, inside, asked)
            else:
                unverified = UNCHECKED if rule.preserves == "values" else None
                caveats = caveats_of((), asked, self._settings)
        except PassError as error:
            attempt_of(error).splice = functools.partial(splice.splice, pairs, operators, new_nodes)
            raise
        origin = splice.origin_of(rule.name, reversed(operators))
        for node in new_nodes:
            edits.label_new_node(node, origin, scope)
        if rule.preserves == "values":
            splice.inherit_types(pairs, new_nodes)
            trace.hand_on(pairs, new_nodes)
        removed, readers = splice.splice(pairs, operators, new_nodes)
        # In a sorted graph, each edge still leads from an earlier node to a later one.
        if not state_of(graph).is_sorted:
            self._check_acyclic(rule, match, pairs, new_nodes)
        if rule.preserves != "values":
            self._check_readers(rule, match, readers)
        return Rewrite(list(new_nodes), removed, readers, unverified, builder.parts, caveats)

    def _build(self, rule: Rule, match: Match, builder: GraphBuilder) -> list[tuple[Value, Value]]:
        token = active_builder.set(builder)
        try:
            result = rule.build(match, self._context)
            if result is None:
                if isinstance(rule, NodeRule):
                    return []
                raise Declined("the rule returned None")
            pairs = []
            for old, each in zip(match.roots, _results(result, match.roots), strict=True):
                if (new := _as_value(each, old, builder)) is not old:
                    pairs.append((old, new))
        except (SpellingError, SymbolicDimError) as error:
            raise Declined(str(error)) from None
        except (Declined, ReadError, RuntimeUnavailableError):
            raise
        except (Exception, SystemExit) as error:
            raise raised(rule, error, f" on {listed(match.nodes)}") from error
        finally:
            active_builder.reset(token)
        if not pairs:
            raise Declined("the rule returned what it matched")
        return pairs

    def _decline_if_rebuilt(self, rule: Rule, builder: NotingBuilder) -> None:
        """Decline a fusion whose operator has come out as a body that the rule would fuse again, without end.

        A rule may build such an operator on purpose, so the only way to tell is to try it on its own result.
        """
        search, built = rule.search(explaining=False), set(builder.created)
        types = search.root_types(builder.graph)
        # The driver does not try a rule on the inner nodes of what it has built.
        roots = (node for node in builder.created if not node.is_removed and node not in builder.parts)
        for root in (node for node in roots if types is None or node.type in types):
            for match in search.matches(root):
                if not built.issuperset(node for node in match.nodes if node.is_operator):
                    continue
                again = NotingBuilder(builder.graph, root, builder.stem)
                with journal_of(self._root).trying(), contextlib.suppress(Declined):
                    self._build(rule, match, again)
                for op, reason in builder.expanded.items():
                    if op in again.expanded:
                        raise Declined(f"{reason}, so it would be written as the very operators that the rule fuses")

    def _created(self, rule: Rule, match: Match, mark: int) -> dict[Node, None]:
        """The nodes that the rule has built since `mark`. It is an error if it has edited any other."""
        created: dict[Node, None] = {}
        for edit in journal_of(self._root).entries[mark:]:
            if type(edit) is events.SetPresent and edit.new:
                created[edit.subject] = None
                continue
            owner = edit.subject.producer if isinstance(edit.subject, Value) else edit.subject
            if isinstance(owner, Node) and owner not in created:
                advice = "a rule only builds its replacement; to edit nodes in place, write a graph pass"
                raise _failure(rule, match, f"edited {owner.label}", advice)
        graph = match.roots[0].graph
        for node in list(created):
            if node.is_removed or (node.graph is not graph and node.graph not in scopes_of(graph)):
                del created[node]
        return created

    def _check_structure(self, rule: Rule, match: Match, pairs: Pairs, new_nodes: dict[Node, None]) -> None:
        for node in new_nodes:
            if found := invariants.check_node(node):
                _decline_if_faulty(match)
                raise _failure(rule, match, "built an invalid node", invariants.describe(found))
        for old, new in pairs:
            before, after = facts_of(old), facts_of(new)
            if before[:2] == after[:2]:
                continue
            must_keep = rule.preserves == "values" or (rule.preserves == "signature" and old.is_output)
            if must_keep and conflicts(before, after, self._free_sizes):
                _decline_if_faulty(match)
                raise _failure(rule, match, "changed a type", f"{old.name!r} was {before}, and is now {after}")

    def _require_legal(self, old_nodes: Sequence[Node], pairs: Pairs, new_nodes: dict[Node, None]) -> None:
        """Decline a rewrite that gives the target something new to refuse."""
        target = self._settings.target
        if target.lacks("Identity") and any(_is_saved_with_identity(*pair, new_nodes) for pair in pairs):
            raise Declined("to return its result, the model would need an Identity")
        refusals = [] if self._is_lowering else target.refusals_within(new_nodes)
        known = target.refusals_within(old_nodes) if refusals else []
        if new := [each for each in refusals if each not in known]:
            raise Declined(f"the target would refuse its result: {new[0].reason}")

    def _check_values(
        self, rule: Rule, match: Match, pairs: Pairs, inside: set[Node], asked: dict[Value, bool]
    ) -> tuple[str | None, Caveats]:
        """Why the rewrite is unverified, if it is; and what it relies on."""
        settings = self._settings
        verdict = settings.checker.compare(pairs, inside.__contains__, rule.tolerance)
        if verdict.different:
            changed, _ = pairs[verdict.gaps[0].output if verdict.gaps else 0]
            raise values_changed(rule, match.nodes, changed, verdict, settings)
        if verdict.unverified and settings.checks.required:
            raise not_verified(rule, match.nodes, verdict.unverified)
        return verdict.unverified, caveats_of([verdict], asked, settings)

    def _check_acyclic(self, rule: Rule, match: Match, pairs: Pairs, new_nodes: dict[Node, None]) -> None:
        """With one root, all that the match read lies before it. Only other values can close a cycle."""
        read = [value for node in new_nodes for value in order.reads(node)]
        read += [new for _, new in pairs if new.producer is None or not new.producer.is_removed]
        own = {value for node in match.nodes for value in (*inputs_of(node), *node.outputs)} | set(match.roots)
        for value in dict.fromkeys(read):
            producer = value.producer
            if producer is None or producer in new_nodes or not producer.is_operator:
                continue
            if value in own and len(match.roots) == 1:
                continue
            if any(not after.is_removed and order.reaches(after, producer) for after in order.successors(producer)):
                if value in own:
                    raise Declined(f"{value.name!r} depends on an output of the match, so fusing would make a cycle")
                cause = f"its replacement reads {value.name!r}, which depends on what it replaces"
                raise _failure(rule, match, "made a cycle", cause)

    def _check_readers(self, rule: Rule, match: Match, readers: list[Node]) -> None:
        """A rule that may change types is checked on its readers now, and on the rest when all have run."""
        known = state_of(self._root).types.violations or ()
        for reader in readers:
            if not reader.is_removed and (found := invariants.beyond(invariants.check_node(reader), known)):
                raise _failure(rule, match, "broke the graph", invariants.describe(found))


def _is_saved_with_identity(old: Value, new: Value, new_nodes: dict[Node, None]) -> bool:
    """An ONNX graph can return only values of its own, each under one name."""
    if not old.is_output or new.producer is None or new.producer in new_nodes or old.graph.dialect != "onnx":
        return False
    return new.is_output or new.graph is not old.graph or not new.producer.is_operator


def _has_seen_dynamic_sizes(asked: Mapping[Value, bool]) -> bool:
    """Whether a rule has looked at sizes of which an assumption might tell it more."""
    seen = (facts_of(value) for value, saw_sizes in asked.items() if saw_sizes)
    return any(isinstance(dim, Symbol) for facts in seen for dim in (*(facts.shape or ()), *(facts.data or ())))


def _failure(rule: Rule, match: Match, what: str, detail: str) -> PassError:
    where = f" ({rule.site})" if rule.site else ""
    return PassError(f"rule {rule.name!r}{where} {what} at {listed(match.nodes)}, and was undone: {detail}", rule.name)


def _decline_if_nothing_is_fused(match: Match, builder: NotingBuilder) -> None:
    """Decline a fusion of several nodes into one operator that has come out as a body of no fewer."""
    fused = sum(node.is_operator for node in match.nodes)
    built = [node for node in builder.created if node.is_operator and not node.is_removed]
    is_only_a_body = len(builder.expanded) == 1 and builder.in_bodies.issuperset(built)
    if is_only_a_body and 1 < fused <= len(built):
        (reason,) = builder.expanded.values()
        raise Declined(f"{reason}, so it would be written as no fewer operators than the rule fuses")


def _decline_if_faulty(match: Match) -> None:
    """A rule is not to blame for what it has copied from a node that was wrong before."""
    for node in match.nodes:
        inner = (each for subgraph in node.subgraphs for each in subgraph.get_all_nodes())
        for each in (node, *inner):
            if found := invariants.check_node(each):
                raise Declined(f"the model has a fault here already: {invariants.describe(found)}")


def _results(result: object, roots: Sequence[Value]) -> Sequence[object]:
    """What a rule has returned, as one item for each root. A list of numbers for one root is one constant."""
    if isinstance(result, Value) and len(roots) == 1:
        return (result,)
    results: Sequence[object] = [result]
    if isinstance(result, tuple):
        results = result
    elif isinstance(result, list) and (len(roots) > 1 or any(isinstance(each, Value) for each in result)):
        results = list(result)
    if len(roots) == 1 < len(results) and isinstance(first := results[0], Value):
        # Of a native operator's outputs, the first may be all that is wanted.
        are_all_outputs = first.producer is not None and tuple(results) == first.producer.outputs
        if are_all_outputs:
            return [first]
    if len(results) != len(roots):
        raise EditError(f"the pattern has {plural(len(roots), 'output')}, but the rule returned {len(results)}")
    return results


def _as_value(new: object, old: Value, builder: GraphBuilder) -> Value:
    if not isinstance(new, Value):
        return builder.const(new if isinstance(new, np.ndarray) else literal(new, old.dtype, ()))
    if is_detached(new):
        return builder.const(tensor_of(new))
    check_visible(builder.graph, new)
    return new


def _drop_unused(created: dict[Node, None], pairs: Pairs) -> None:
    """Drop what the rule built and did not return."""
    unreturned = dict(created)
    for _, new in pairs:
        unreturned.pop(new.producer, None)  # type: ignore[arg-type]
    for node in reversed(unreturned):
        if not any(map(readers_of, node.outputs)):
            surgery.drop(node)
            del created[node]


def _compared_nodes(matched: Sequence[Node], behind: Sequence[Node], new_nodes: dict[Node, None]) -> set[Node]:
    """Those whose numbers are checked. `behind` are the nodes that only the match of a node rule has needed."""
    # The elements of a shape are inferred, and stand for all that computed them.
    return {*matched, *new_nodes, *(node for node in behind if not any(value.elements for value in node.outputs))}

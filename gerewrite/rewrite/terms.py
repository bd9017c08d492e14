"""Patterns. A pattern function runs once, on terms, and what it returns is the tree to match."""

from __future__ import annotations

import functools
import inspect
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias, cast

import numpy as np

from gerewrite.dialects.namespace import counterpart
from gerewrite.errors import ArgumentError, suggest
from gerewrite.ir import protocols
from gerewrite.ir.operator import Operand, Operator, building
from gerewrite.ir.value import Value
from gerewrite.ops.portable import Portable

# The name of a capture; for an element of a `*xs`, that with the element's number.
Key: TypeAlias = "str | tuple[Key, int]"
# More operands than this are matched in their stored order only.
_MAX_PERMUTED = 4


class Term(Operand):
    """A part of a pattern. It is `repeated` if it stands for each element of a `*xs`."""

    parts: Sequence[Term] = ()
    repeated = False

    def walk(self) -> Iterator[Term]:
        """This term and all within it, each once."""
        seen, stack = {self}, [self]
        while stack:
            term = stack.pop()
            yield term
            fresh = [part for part in dict.fromkeys(term.parts) if part not in seen]
            seen.update(fresh)
            stack += reversed(fresh)

    def instance(self, index: int) -> Term:
        """A repeated term as it stands for one element."""
        if not self.repeated:
            return self
        if index not in self._instances:
            self._instances[index] = self._instantiate(index)
        return self._instances[index]

    @functools.cached_property
    def _instances(self) -> dict[int, Term]:
        return {}

    def _instantiate(self, index: int) -> Term:
        raise NotImplementedError

    def _builder(self, proposed: protocols.Builder | None) -> protocols.Builder:
        return TRACER

    def _refuse(self, *args: object) -> NoReturn:
        raise ArgumentError(
            "a pattern runs once, before there is any graph; put conditions in the rule, with require()"
        )

    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __index__ = _refuse
    shape = rank = dtype = const = is_const = property(_refuse)


class Capture(Term):
    """A parameter of the pattern."""

    def __init__(self, key: Key, *, optional: bool = False, repeated: bool = False) -> None:
        self.key, self.optional, self.repeated = key, optional, repeated

    def _instantiate(self, index: int) -> Term:
        return Capture((self.key, index))

    def __str__(self) -> str:
        return f"*{self.key}" if self.repeated else str(self.key)


class Literal(Term):
    """A number, a list or an array."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __str__(self) -> str:
        return str(self.value.tolist() if isinstance(self.value, np.ndarray) else self.value)


class OneOf(Term):
    """The first alternative that matches."""

    def __init__(self, options: Sequence[Term]) -> None:
        self.parts, self.repeated = options, any(option.repeated for option in options)

    def _instantiate(self, index: int) -> Term:
        return OneOf([option.instance(index) for option in self.parts])

    def __str__(self) -> str:
        return " or ".join(map(str, self.parts))


class Named(Term):
    """A term whose value is captured too."""

    def __init__(self, key: Key, term: Term) -> None:
        self.key, self.parts, self.repeated = key, [term], term.repeated

    def _instantiate(self, index: int) -> Term:
        return Named((self.key, index), self.parts[0].instance(index))

    def __str__(self) -> str:
        return str(self.parts[0])


class Keyword(Term):
    """An input that the pattern passes by keyword, and so takes as an attribute: `op.Reshape(x, shape=s)`."""

    def __init__(self, capture: Capture) -> None:
        self.key = capture.key
        self.parts = [capture]

    def __str__(self) -> str:
        return "a constant"


class Apply(Term):
    """A node. As a term it stands for the first output; `[k]` gives another.

    `rest` captures the attributes that are not named, `count` is the number of outputs if that is fixed, and
    `variadic` is the position of a `*xs` among the inputs. The `positional` attributes were passed by position, and
    so are captured as values.
    """

    def __init__(
        self,
        op: Operator,
        inputs: Sequence[Term | None],
        attrs: Mapping[str, Term],
        rest: Capture | None,
        count: int | None,
        positional: Collection[str] = (),
    ) -> None:
        self.op, self.inputs, self.attrs, self.rest, self.count = op, inputs, attrs, rest, count
        self.positional = positional
        self.parts = [term for term in (*inputs, *attrs.values(), rest) if term is not None]
        self.variadic = next((index for index, term in enumerate(inputs) if term is not None and term.repeated), None)
        twin = counterpart(op)
        self.is_commutative = twin is not None and twin.commutative
        # With a `*xs`, an operator that takes a fixed number of inputs is applied to each element.
        self.repeated = self.variadic is not None and twin is not None and not twin.variadic
        if self.repeated:
            self.variadic = None

    def _instantiate(self, index: int) -> Term:
        inputs = [None if each is None else each.instance(index) for each in self.inputs]
        return Apply(self.op, inputs, self.attrs, self.rest, self.count, self.positional)

    def __getitem__(self, index: int) -> Term:
        if not isinstance(index, int) or index < 0:
            raise ArgumentError(f"an output of {self.op!r} is picked by a number from 0, not {index!r}")
        return Output(self, index)

    def __iter__(self) -> Iterator[Term]:
        if self.count is None:
            raise ArgumentError(f"to unpack {self.op!r} in a pattern, give it outputs=; or pick one output, as in [0]")
        return (Output(self, index) for index in range(self.count))

    def __str__(self) -> str:
        return self.op.name


class Output(Term):
    """One output of a node."""

    def __init__(self, apply: Apply, index: int) -> None:
        self.apply, self.index, self.parts, self.repeated = apply, index, [apply], apply.repeated

    def _instantiate(self, index: int) -> Term:
        return Output(cast("Apply", self.apply.instance(index)), self.index)

    def __str__(self) -> str:
        return f"output {self.index} of {self.apply}"


class _Tracer:
    """The builder while a pattern runs: each call of an operator gives a term."""

    def call(self, op: Operator, args: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        attrs = dict(attrs)
        # A pattern's `**attrs` holds one capture, under a key that no attribute can have.
        rest = next((attrs.pop(key) for key in list(attrs) if key.startswith("**")), None)
        count, keywords = attrs.pop("outputs", None), set(attrs)
        if isinstance(op, Portable):
            operands, attrs = op.bind(args, attrs)
            op.require_operands(operands)
            inputs = [_input_term(operand, op.port(k).name in keywords) for k, operand in enumerate(operands)]
            counted = op.output_count(attrs, count)
            # An operator with one output leaves it open whether the node has more, which nothing reads.
            count = count or (counted if len(op.outputs) > 1 or op.has_variadic_output else None)
        else:
            inputs = [_input_term(operand, is_keyword=False) for operand in args]
            _check_native(op, attrs)
        attr_terms = {key: as_term(value) for key, value in attrs.items()}
        term = Apply(op, inputs, attr_terms, rest, count if isinstance(count, int) else None, attrs.keys() - keywords)
        return tuple(term) if term.count not in (None, 1) else term


TRACER = _Tracer()


def _input_term(operand: object, is_keyword: bool) -> Term | None:
    if operand is None:
        return None
    if is_keyword and isinstance(operand, Capture):
        return Keyword(operand)
    return as_term(operand)


def _check_native(op: Operator, attrs: Mapping[str, Any]) -> None:
    """A misspelt attribute of a standard ONNX operator would never match."""
    if op.dialect == "onnx" and not op.domain and attrs:
        from gerewrite.dialects.onnx.schemas import attribute_names

        for key in attrs.keys() - attribute_names(op.name):
            raise ArgumentError(f"{op!r} has no attribute {key!r}{suggest(key, attribute_names(op.name))}")


def as_term(value: object) -> Term:
    """A term as it is, and anything else as a literal."""
    if isinstance(value, tuple | list) and any(isinstance(item, Term) for item in value):
        raise ArgumentError("a list cannot hold parts of a pattern; capture the whole list, and test it with require()")
    return value if isinstance(value, Term) else Literal(value)


def one_of(*alternatives: object) -> Value:
    """In a pattern: any of these, tried in order. Captures that only the others have are None."""
    if not alternatives:
        raise ArgumentError("one_of needs an alternative")
    # To a type checker a pattern is a function of values, as `op.X(...)` has it too.
    return cast("Value", OneOf([as_term(each) for each in alternatives]))


def named(name: str, value: object) -> Value:
    """In a pattern: capture an inner value under `name`. Returns `value`."""
    if not isinstance(name, str) or not name.isidentifier():
        raise ArgumentError(f"named takes a name and then a value, and {name!r} is not a name")
    return cast("Value", Named(name, as_term(value)))


class Ordering(NamedTuple):
    """One order in which a node's operands may stand. Each input of an `Apply` comes with the number of its operand."""

    # The inputs that can fail to match.
    tested: Sequence[tuple[int, Term | None]]
    # The captures that a match has nowhere else. Any value fits them, so they are bound without a search.
    free: Sequence[tuple[int, Key]]


# How the operands of one `Apply` are matched. It is worked out when the rule is defined.
Plan: TypeAlias = Sequence[Ordering]


def plan_of(term: Apply, single: Container[Key] = ()) -> Plan:
    """`single` has the names that no match binds twice."""
    ports = range(len(term.inputs))
    may_permute = term.is_commutative and len(ports) <= _MAX_PERMUTED
    plan = []
    for order in itertools.permutations(ports) if may_permute else [ports]:
        inputs = list(zip(order, term.inputs, strict=True))
        free = {port: each.key for port, each in inputs if isinstance(each, Capture) and each.key in single}
        plan.append(Ordering([(port, each) for port, each in inputs if port not in free], list(free.items())))
    return plan


class Pattern:
    """A traced pattern: one term for each of its outputs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        args, keywords = _arguments_for(function)
        with building(TRACER):
            result = function(*args, **keywords)
        self.roots = list(result) if isinstance(result, tuple | list) else [result]
        if not self.roots or not all(map(_is_root, self.roots)):
            raise ArgumentError("a pattern returns an operator applied to something, or a tuple of those")
        terms = list(dict.fromkeys(term for root in self.roots for term in root.walk()))
        # The name of its `**attrs`, if it has one.
        self.rest = next((key.removeprefix("**") for key in keywords if key.startswith("**")), None)
        # For each name, whether it captures a list.
        self.captures = {str(term.key): term.repeated for term in terms if isinstance(term, Capture | Named)}
        self.lists = [name for name, is_list in self.captures.items() if is_list]
        self.no_captures: dict[Any, Any] = dict.fromkeys(self.captures)
        self.inner = {term.key for term in terms if isinstance(term, Named)}
        self.size = _size(self.roots)
        self.depth = max(map(_depth, self.roots))
        single = {key for key, count in _bindings(self.roots).items() if count == 1}
        self.plans = {term: plan_of(term, single) for term in terms if isinstance(term, Apply)}
        for capture in (*args, *keywords.values()):
            if isinstance(capture, Capture) and capture.key not in self.captures:
                raise ArgumentError(f"the pattern does not use its parameter {capture.key!r}")


def _arguments_for(function: Callable[..., Any]) -> tuple[list[object], dict[str, Capture]]:
    """A capture for each parameter of a pattern."""
    args: list[object] = []
    keywords: dict[str, Capture] = {}
    for name, parameter in inspect.signature(function).parameters.items():
        kind, default = parameter.kind, parameter.default
        capture = Capture(name, optional=default is None, repeated=kind is parameter.VAR_POSITIONAL)
        # A default other than None binds a Python value, as in `lambda x, act=act: act(x)`.
        is_bound = default is not None and default is not parameter.empty
        if kind is parameter.VAR_KEYWORD:
            keywords[f"**{name}"] = capture
        elif kind is not parameter.KEYWORD_ONLY:
            args.append(default if is_bound else capture)
        elif not is_bound:
            keywords[name] = capture
    return args, keywords


def _bindings(roots: Sequence[Term]) -> Counter[Key]:
    """How often one match binds each name, at most."""

    @functools.cache
    def count(term: Term) -> Counter[Key]:
        combine = operator.or_ if isinstance(term, OneOf) else operator.add
        own = Counter([term.key] if isinstance(term, Capture | Named) else [])
        return functools.reduce(combine, map(count, term.parts), own)

    return sum(map(count, roots), Counter())


def _is_root(term: object) -> bool:
    return isinstance(term, Term) and not term.repeated and bool(heads(term))


def _size(roots: Sequence[Term]) -> int:
    """The number of operators in a match, where each `one_of` takes its largest alternative."""

    @functools.cache
    def operators(term: Term) -> frozenset[Term]:
        parts = [operators(part) for part in term.parts]
        if isinstance(term, OneOf):
            return max(parts, key=len)
        return frozenset([term] if isinstance(term, Apply) else []).union(*parts)

    return len(frozenset[Term]().union(*map(operators, roots)))


def heads(term: Term) -> list[Apply]:
    """The nodes of which `term` can be an output; none if it can be something else."""
    if isinstance(term, Apply):
        return [term]
    found = [heads(part) for part in term.parts]
    return [head for each in found for head in each] if all(found) else []


def needed(root: Term) -> frozenset[Operator]:
    """The operators of which every match has an instance."""

    @functools.cache
    def operators(term: Term) -> frozenset[Operator]:
        # A `*xs` may be empty.
        parts = [operators(part) for part in term.parts if not part.repeated]
        if isinstance(term, OneOf) and parts:
            return frozenset.intersection(*parts)
        return frozenset([term.op] if isinstance(term, Apply) else []).union(*parts)

    return operators(root)


def _depth(root: Term) -> int:
    """The number of operators on the longest path from a capture."""

    @functools.cache
    def depth(term: Term) -> int:
        below = max(map(depth, term.parts), default=0)
        return below + 1 if isinstance(term, Apply) else below

    return depth(root)

"""Patterns. A pattern function runs once, on terms, and what it returns is the tree to match."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, cast

import numpy as np

from gerewrite.dialects.namespace import counterpart
from gerewrite.errors import ArgumentError, suggest
from gerewrite.ir import protocols
from gerewrite.ir.operator import Operand, Operator, building
from gerewrite.ir.value import Value
from gerewrite.ops.portable import Portable


class Term(Operand):
    """A part of a pattern. It is `repeated` if it stands for each element of a `*xs`."""

    parts: Sequence[Term] = ()
    repeated = False

    def walk(self) -> Iterator[Term]:
        """This term and all within it, each once."""
        seen, stack = {self: None}, [self]
        while stack:
            yield (term := stack.pop())
            fresh = [part for part in dict.fromkeys(term.parts) if part not in seen]
            seen.update(dict.fromkeys(fresh))
            stack += reversed(fresh)

    def instance(self, index: int) -> Term:
        """A repeated term as it stands for one element."""
        if not self.repeated:
            return self
        instances: dict[int, Term] = vars(self).setdefault("_instances", {})
        if index not in instances:
            instances[index] = self._instantiate(index)
        return instances[index]

    def _instantiate(self, index: int) -> Term:
        raise NotImplementedError

    def _builder(self, proposed: protocols.Builder | None) -> protocols.Builder:
        return TRACER

    def _refuse(self, *args: Any) -> NoReturn:
        raise ArgumentError(
            "a pattern runs once, before there is any graph; put conditions in the rule, with require()"
        )

    __bool__ = __lt__ = __le__ = __gt__ = __ge__ = __index__ = _refuse
    shape = rank = dtype = const = is_const = property(_refuse)


class Capture(Term):
    """A parameter of the pattern. `key` is its name, with a number for an element of a `*xs`."""

    def __init__(self, key: Any, *, optional: bool = False, repeated: bool = False) -> None:
        self.key, self.optional, self.repeated = key, optional, repeated

    def _instantiate(self, index: int) -> Term:
        return Capture((self.key, index))

    def __str__(self) -> str:
        return "*" * self.repeated + str(self.key)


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

    def __init__(self, key: Any, term: Term) -> None:
        self.key, self.parts, self.repeated = key, [term], term.repeated

    def _instantiate(self, index: int) -> Term:
        return Named((self.key, index), self.parts[0].instance(index))

    def __str__(self) -> str:
        return str(self.parts[0])


class Keyword(Term):
    """An input that the pattern passes by keyword, and so takes as an attribute: `op.Reshape(x, shape=s)`."""

    def __init__(self, term: Term) -> None:
        self.parts = [term]

    def __str__(self) -> str:
        return "a constant"


class Apply(Term):
    """A node. As a term it stands for the first output; `[k]` gives another."""

    def __init__(
        self,
        op: Operator,
        inputs: Sequence[Term | None],
        attrs: Mapping[str, Term],
        rest: Capture | None,
        count: int | None,
    ) -> None:
        self.op, self.inputs, self.attrs, self.rest, self.count = op, inputs, attrs, rest, count
        # Attributes that were passed by position, and so are captured as values.
        self.positional: frozenset[str] = frozenset()
        self.parts = [term for term in (*inputs, *attrs.values(), rest) if term is not None]
        self.variadic = next((index for index, term in enumerate(inputs) if term is not None and term.repeated), None)
        twin = counterpart(op)
        self.is_commutative = twin is not None and twin.commutative
        # With a `*xs`, an operator that takes a fixed number of inputs is applied to each element.
        self.repeated = self.variadic is not None and twin is not None and not twin.variadic
        if self.repeated:
            self.variadic = None

    def _instantiate(self, index: int) -> Term:
        term = Apply(
            self.op,
            [None if each is None else each.instance(index) for each in self.inputs],
            self.attrs,
            self.rest,
            self.count,
        )
        term.positional = self.positional
        return term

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
        return self.apply.instance(index)[self.index]  # type: ignore[index,no-any-return]

    def __str__(self) -> str:
        return f"output {self.index} of {self.apply}"


class _Tracer:
    def call(self, op: Operator, args: Sequence[Any], attrs: Mapping[str, Any]) -> Any:
        attrs = dict(attrs)
        rest = next((attrs.pop(key) for key in list(attrs) if key.startswith("**")), None)
        count, keywords = attrs.pop("outputs", None), set(attrs)
        if isinstance(op, Portable):
            operands, attrs = op.bind(args, attrs)
            op.require_operands(operands)
            inputs = [
                None
                if operand is None
                else Keyword(as_term(operand))
                if op.port(k).name in keywords and isinstance(operand, Capture)
                else as_term(operand)
                for k, operand in enumerate(operands)
            ]
            counted = op.output_count(attrs, count)
            # An operator with one output leaves it open whether the node has more, which nothing reads.
            count = count or (counted if len(op.outputs) > 1 or op.has_variadic_output else None)
        else:
            inputs = [None if operand is None else as_term(operand) for operand in args]
            _check_native(op, attrs)
        term = Apply(
            op,
            inputs,
            {key: as_term(value) for key, value in attrs.items()},
            rest,
            count if isinstance(count, int) else None,
        )
        term.positional = frozenset(attrs.keys() - keywords)
        return tuple(term) if term.count not in (None, 1) else term


TRACER = _Tracer()


def _check_native(op: Operator, attrs: Mapping[str, Any]) -> None:
    """A misspelt attribute of a standard ONNX operator would never match."""
    if op.dialect == "onnx" and not op.domain and attrs:
        from gerewrite.dialects.onnx.schemas import attribute_names

        for key in attrs.keys() - attribute_names(op.name):
            raise ArgumentError(f"{op!r} has no attribute {key!r}{suggest(key, attribute_names(op.name))}")


def as_term(value: Any) -> Term:
    """A term as it is, and anything else as a literal."""
    if isinstance(value, tuple | list) and any(isinstance(item, Term) for item in value):
        raise ArgumentError("a list cannot hold parts of a pattern; capture the whole list, and test it with require()")
    return value if isinstance(value, Term) else Literal(value)


def one_of(*alternatives: object) -> Value:
    """In a pattern: any of these, tried in order. Captures that only the others have are None."""
    if not alternatives:
        raise ArgumentError("one_of needs an alternative")
    return _as_operand(OneOf([as_term(each) for each in alternatives]))


def named(name: str, value: object) -> Value:
    """In a pattern: capture an inner value under `name`. Returns `value`."""
    if not isinstance(name, str) or not name.isidentifier():
        raise ArgumentError(f"named takes a name and then a value, and {name!r} is not a name")
    return _as_operand(Named(name, as_term(value)))


def _as_operand(term: Term) -> Value:
    """To a type checker a pattern is a function of values, as `op.X(...)` has it too."""
    return cast("Value", term)


class Pattern:
    """A traced pattern: one term for each of its outputs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        args, keywords, parameters = [], {}, inspect.signature(function).parameters
        self.rest: str | None = None
        for name, parameter in parameters.items():
            capture = Capture(
                name, optional=parameter.default is None, repeated=parameter.kind is parameter.VAR_POSITIONAL
            )
            if parameter.kind is parameter.VAR_KEYWORD:
                keywords[f"**{name}"], self.rest = capture, name
            elif parameter.default is not None and parameter.default is not parameter.empty:
                # A default other than None binds a Python value, as in `lambda x, act=act: act(x)`.
                args += [parameter.default] * (parameter.kind is not parameter.KEYWORD_ONLY)
            elif parameter.kind is parameter.KEYWORD_ONLY:
                keywords[name] = capture
            else:
                args.append(capture)
        with building(TRACER):
            result = function(*args, **keywords)
        self.roots = list(result) if isinstance(result, tuple | list) else [result]
        if not self.roots or not all(
            isinstance(root, Term) and not root.repeated and heads(root) for root in self.roots
        ):
            raise ArgumentError("a pattern returns an operator applied to something, or a tuple of those")
        terms = list(dict.fromkeys(term for root in self.roots for term in root.walk()))
        self.captures = {term.key: term.repeated for term in terms if isinstance(term, Capture | Named)}
        self.inner = {term.key for term in terms if isinstance(term, Named)}
        self.size = sum(isinstance(term, Apply) for term in terms)
        self.depth = max(map(_depth, self.roots))
        for capture in (*args, *keywords.values()):
            if isinstance(capture, Capture) and capture.key not in self.captures:
                raise ArgumentError(f"the pattern does not use its parameter {capture.key!r}")


def heads(term: Term) -> list[Apply]:
    """The nodes of which `term` can be an output; none if it can be something else."""
    if isinstance(term, Apply):
        return [term]
    found = [heads(part) for part in term.parts]
    return [head for each in found for head in each] if all(found) else []


def needed(term: Term) -> set[Operator]:
    """The operators of which every match has an instance."""
    found: dict[Term, set[Operator]] = {}

    def of(term: Term) -> set[Operator]:
        if term not in found:
            parts = [of(part) for part in term.parts if not part.repeated]
            found[term] = set.intersection(*parts) if parts and isinstance(term, OneOf) else set().union(*parts)
            if isinstance(term, Apply):
                found[term].add(term.op)
        return found[term]

    return of(term)


def _depth(root: Term) -> int:
    depths: dict[Term, int] = {}

    def depth(term: Term) -> int:
        if term not in depths:
            depths[term] = isinstance(term, Apply) + max(map(depth, term.parts), default=0)
        return depths[term]

    return depth(root)

"""`ge.es.all` and its siblings: a function for each operator, whose signature follows from the prototype.

By position or by name it takes the inputs, then a count for each dynamic output, then the subgraphs. Attributes are
keywords. An operator that has no input to tell its graph by takes the builder first.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, TypeAlias

from gerewrite.compat import graphs
from gerewrite.compat.es import GraphBuilder, TensorHolder
from gerewrite.compat.handles import expect, unwrap
from gerewrite.compat.tensors import FORMAT_ND, Tensor, from_ge
from gerewrite.dialects.ge import ports
from gerewrite.dialects.ge.declarations import takes_attribute
from gerewrite.dialects.ge.prototypes import catalog, prototype_files
from gerewrite.dialects.ge.prototypes.catalog import Prototype
from gerewrite.errors import GerewriteWarning
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import input_nodes_of, state_of
from gerewrite.ops.portable import Port

# What a script passes. It is checked as it is used.
Argument: TypeAlias = Any
# One letter more or less makes another real operator of a short name: Sin and Sinh, Elu and Relu.
_MIN_LETTERS_FOR_A_SLIP = 6
_LOAD_IT = "if your release has it, give --prototypes"


class Outputs(SimpleNamespace):
    """The results of an operator that has several outputs, by name and in order."""

    def __iter__(self) -> Iterator[TensorHolder | list[TensorHolder]]:
        return iter(vars(self).values())

    def __getitem__(self, index: int) -> TensorHolder | list[TensorHolder]:
        return list(self)[index]

    def __len__(self) -> int:
        return len(vars(self))


Result: TypeAlias = TensorHolder | list[TensorHolder] | Outputs | None


def lookup(name: str, *, is_custom: bool) -> Callable[..., Result] | list[str]:
    """The `__getattr__` of a module of operators.

    Without the user's prototypes most of GE's operators are unknown here, so an unknown name is refused only if it is
    a known one misspelt. Custom operators have any names.
    """
    prototype_files.follow_install()
    if name == "__all__":
        # CANN also declares operators for its own use, such as `_If`, which are not exported.
        return [type for type in catalog.declared_types() if not type.startswith("_")]
    if not name[:1].isupper() and catalog.declared(name) is None:
        raise AttributeError(f"ge.es has no {name!r}")
    if catalog.declared(name) is None and not is_custom:
        meant = next((type for type in catalog.declared_types() if is_misspelling(name, type)), None)
        if meant is not None:
            raise AttributeError(f"ge.es has no operator {name!r}; did you mean {meant!r}? Or, {_LOAD_IT}")
        message = f"no prototype of {name} is known, so it takes any inputs and has one output; {_LOAD_IT}"
        warnings.warn(message, GerewriteWarning, 2)
    return _function(name)


def is_misspelling(name: str, type: str) -> bool:
    """Whether two names differ only in case, by two neighbours swapped, or by one small letter inside a long name."""
    if name.casefold() == type.casefold():
        return True
    if len(name) == len(type):
        swaps = (name[:k] + name[k + 1] + name[k] + name[k + 2 :] for k in range(1, len(name) - 1))
        return type in swaps
    shorter, longer = sorted((name, type), key=len)
    if len(longer) < _MIN_LETTERS_FOR_A_SLIP:
        return False
    return any(longer[k].islower() and longer[:k] + longer[k + 1 :] == shorter for k in range(1, len(longer) - 1))


@functools.cache
def _function(type: str) -> Callable[..., Result]:
    def build(*args: Argument, owner_builder: GraphBuilder | None = None, **keywords: Argument) -> Result:
        if args and isinstance(args[0], GraphBuilder):
            owner_builder, args = args[0], args[1:]
        prototype = catalog.declared(type)
        if prototype is None:
            return _build_unknown(type, args, keywords, owner_builder)
        return _build(type, prototype, args, keywords, owner_builder)

    build.__name__ = build.__qualname__ = type
    return build


def _build_unknown(
    type: str, args: Sequence[Argument], keywords: Mapping[str, Argument], builder: GraphBuilder | None
) -> TensorHolder:
    inputs = [item for given in args for item in (given if _has_holders(given) else [given])]
    if named := [key for key, given in keywords.items() if isinstance(given, TensorHolder) or _has_holders(given)]:
        raise TypeError(f"the ports of {type} are not known, so {named[0]} must go by position; or give --prototypes")
    owner = builder or _owner(type, inputs)
    unfinished = unwrap(owner)
    attrs = {key: from_ge(given) for key, given in keywords.items() if given is not None}
    node = unfinished.add(type, [unfinished.operand(given) for given in inputs], None, attrs)
    return TensorHolder(owner, node.outputs[0])


def _has_holders(given: object) -> bool:
    return isinstance(given, list | tuple) and any(isinstance(item, TensorHolder) for item in given)


def _build(
    type: str,
    prototype: Prototype,
    args: Sequence[Argument],
    keywords: Mapping[str, Argument],
    builder: GraphBuilder | None,
) -> Result:
    bound, given_attrs = _bind(type, prototype, args, keywords)
    groups = [_tensors(type, port, bound.get(port.name)) for port in prototype.inputs]
    inputs = [given for group in groups for given in group]
    counts = [_output_count(type, port, bound) for port in prototype.outputs]
    attrs = _attributes(type, prototype, given_attrs)
    owner = builder or _owner(type, inputs)
    unfinished = unwrap(owner)
    for port in prototype.subgraphs:
        attrs |= _subgraphs(type, port, bound.get(port.name), unfinished.graph)
    sizes = [len(group) for port, group in zip(prototype.inputs, groups, strict=True) if port.variadic]
    if sizes and (len(sizes) > 1 or prototype.inputs[-1].optional):
        # The number of inputs alone would not tell where each dynamic port ends.
        attrs |= ports.name_lists(ports.INPUT_NAMES, ports.repeat(prototype.inputs, sizes))
    output_sizes = [count for port, count in zip(prototype.outputs, counts, strict=True) if port.variadic]
    if len(output_sizes) > 1:
        attrs |= ports.name_lists(ports.OUTPUT_NAMES, ports.repeat(prototype.outputs, output_sizes))
    node = unfinished.add(type, [unfinished.operand(given) for given in inputs], sum(counts), attrs)
    holders = [TensorHolder(owner, value) for value in node.outputs]
    tensor = given_attrs.get("value")
    if type in ("Const", "Constant") and isinstance(tensor, Tensor) and tensor.get_format() is not FORMAT_ND:
        holders[0].set_format(tensor.get_format())
    return _result(prototype.outputs, counts, holders)


def _bind(
    type: str, prototype: Prototype, args: Sequence[Argument], keywords: Mapping[str, Argument]
) -> tuple[dict[str, Argument], dict[str, Argument]]:
    """The arguments that can go by position, by name; and the other keywords."""
    counts = [f"{port.name}_num" for port in prototype.outputs if port.variadic]
    names = [*(port.name for port in prototype.inputs), *counts, *(port.name for port in prototype.subgraphs)]
    if len(args) > len(names):
        raise TypeError(f"{type} takes ({', '.join(names)}) by position; attributes are keywords")
    bound = dict(zip(names, args, strict=False))
    others = {}
    for name, given in keywords.items():
        if name in names and name not in bound:
            bound[name] = given
        elif name in names and name not in prototype.kinds:
            raise TypeError(f"{type} is given {name} twice")
        elif given is not None:
            others[name] = given
    return bound, others


def _tensors(type: str, port: Port, given: Argument) -> Sequence[Argument]:
    """What goes into one port of the prototype."""
    if given is None and not port.optional:
        raise TypeError(f"{type} needs the input {port.name}")
    if not port.variadic:
        return [given]
    return list(expect(given, list | tuple, f"the dynamic input {port.name} of {type}"))


def _output_count(type: str, port: Port, bound: Mapping[str, Argument]) -> int:
    if not port.variadic:
        return 1
    count = bound.get(f"{port.name}_num")
    if not isinstance(count, int) or count < 0:
        raise TypeError(f"{type} needs {port.name}_num, the count of its dynamic output, after its inputs")
    return count


def _attributes(type: str, prototype: Prototype, given: Mapping[str, Argument]) -> dict[str, object]:
    for name in given:
        if not name.startswith("_") and not takes_attribute(type, prototype, name):
            known = ", ".join([*(port.name for port in prototype.inputs), *prototype.kinds])
            raise TypeError(f"{type} has no input or attribute {name!r}, only {known}; {_LOAD_IT}")
    for name in prototype.required:
        if name not in given:
            raise TypeError(f"{type} needs the attribute {name}")
    return {name: from_ge(value, prototype.kinds.get(name)) for name, value in given.items()}


def _owner(type: str, inputs: Iterable[object]) -> GraphBuilder:
    for given in inputs:
        if isinstance(given, TensorHolder):
            return given.get_owner_builder()
    raise ValueError(f"{type} needs a TensorHolder among its inputs, or the builder before them")


def _subgraphs(type: str, port: Port, given: Argument, outer: Graph) -> dict[str, Graph]:
    """The attributes that hold the subgraphs of one role."""
    what = f"the subgraph {port.name} of {type}"
    if not port.variadic:
        return {port.name: _copy_into(outer, expect(given, graphs.Graph, what))}
    listed = expect(given, list | tuple, what)
    return {f"{port.name}{k}": _copy_into(outer, expect(each, graphs.Graph, what)) for k, each in enumerate(listed)}


def _copy_into(outer: Graph, handle: graphs.Graph) -> Graph:
    """Another builder's graph is a model of its own, so a node gets a copy of it."""
    source = unwrap(handle)
    subgraph = outer.new_subgraph(source.name)
    inputs = [
        subgraph.add_input(state_of(outer).node_names.fresh(f"{source.name}_{node.name}"), node.get_output_desc(0))
        for node in input_nodes_of(source)
    ]
    return subgraph.set_outputs(subgraph.inline(source, inputs))


def _result(outputs: Sequence[Port], counts: Sequence[int], holders: Sequence[TensorHolder]) -> Result:
    remaining = iter(holders)
    by_name: dict[str, TensorHolder | list[TensorHolder]] = {}
    for port, count in zip(outputs, counts, strict=True):
        by_name[port.name] = [next(remaining) for _ in range(count)] if port.variadic else next(remaining)
    if len(by_name) > 1:
        return Outputs(**by_name)
    return next(iter(by_name.values()), None)

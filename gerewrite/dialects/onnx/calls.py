"""The calls of a model's own functions: which calls which, and which are no longer needed."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import onnx

# A function's domain, name and overload.
Key: TypeAlias = tuple[str, str, str]
Functions: TypeAlias = Mapping[Key, onnx.FunctionProto]


def domain_of(domain: str) -> str:
    """The default domain has two names."""
    return "" if domain == "ai.onnx" else domain


def key_of(message: onnx.FunctionProto | onnx.NodeProto) -> Key:
    """A function's key, or that of the function which a node would call."""
    name = message.name if isinstance(message, onnx.FunctionProto) else message.op_type
    return domain_of(message.domain), name, message.overload


def nodes_within(body: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    """The nodes at every depth. A node may be edited before its subgraphs are entered."""
    stack = [body]
    while stack:
        for node in stack.pop().node:
            yield node
            stack += subgraphs_of(node)


def standard_types(function: onnx.FunctionProto) -> list[str]:
    """The operators of the default domain that a function has."""
    return sorted({node.op_type for node in nodes_within(function) if not domain_of(node.domain)})


def subgraphs_of(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    """The graphs among a node's attributes."""
    single = [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return single + [graph for attribute in node.attribute for graph in attribute.graphs]


def called_from(bodies: Iterable[Any], functions: Functions) -> dict[Key, onnx.FunctionProto]:
    """The functions that these graphs or functions call, directly or not."""
    found: dict[Key, onnx.FunctionProto] = {}
    stack = list(bodies) if functions else []
    while stack:
        for key in map(key_of, nodes_within(stack.pop())):
            if key in functions and key not in found:
                found[key] = functions[key]
                stack.append(functions[key])
    return found


def spare_functions(model: onnx.ModelProto) -> list[Key]:
    """The functions that a model's root graph does not need."""
    functions = {key_of(function): function for function in model.functions}
    called = called_from([model.graph], functions)
    return [key for key in functions if key not in called]


def drop_uncalled(model: onnx.ModelProto, used: Collection[Key]) -> None:
    """Keep the functions that are among the `used` operators, and what they call. Drop the imports of the rest."""
    functions = {key_of(function): function for function in model.functions}
    roots = {key: functions[key] for key in used if key in functions}
    kept = roots | called_from(roots.values(), functions)
    if len(kept) == len(functions):
        return
    inner = (key_of(node) for function in kept.values() for node in nodes_within(function))
    in_use = {"", *(key[0] for key in (*used, *inner))}
    unused = {key[0] for key in functions} - in_use
    _keep_only(model.functions, lambda function: key_of(function) in kept)
    _keep_only(model.opset_import, lambda entry: domain_of(entry.domain) not in unused)


def drop_unused_imports(model: onnx.ModelProto, used: Iterable[str]) -> None:
    """Import only the default domain, the `used` ones, and those that the model's functions are in or need."""
    inner = (domain_of(node.domain) for function in model.functions for node in nodes_within(function))
    needed = {"", *used, *inner, *(domain_of(function.domain) for function in model.functions)}
    _keep_only(model.opset_import, lambda entry: domain_of(entry.domain) in needed)


def _keep_only(messages: Any, is_kept: Callable[[Any], bool]) -> None:
    """Filter a repeated field in place."""
    for index in reversed(range(len(messages))):
        if not is_kept(messages[index]):
            del messages[index]

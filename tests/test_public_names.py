"""What `gerewrite` exports is complete: it has the types that it returns and raises."""

import ast
import functools
import inspect
import sys
import typing

import gerewrite
import gerewrite.testing
from gerewrite import errors

PUBLIC = {name: getattr(module, name) for module in (gerewrite, gerewrite.testing) for name in module.__all__}


def annotations_of(subject):
    """Where a public function or class hands something to its caller: (place, annotation, module)."""
    if inspect.isfunction(subject):
        yield subject.__qualname__, subject.__annotations__.get("return", ""), subject.__module__
    if not inspect.isclass(subject):
        return
    for base in (base for base in subject.__mro__ if base.__module__.startswith("gerewrite")):
        fields = inspect.get_annotations(base)
        for name in {*fields, *vars(base)}:
            member = vars(base).get(name)
            if name.startswith("_"):
                continue
            if name in fields:
                yield f"{base.__name__}.{name}", fields[name], base.__module__
            getter = member.func if isinstance(member, functools.cached_property) else getattr(member, "fget", member)
            if inspect.isfunction(function := getattr(getter, "__func__", getter)):
                yield from annotations_of(function)


def own_classes(annotation, module):
    """The classes of gerewrite that an annotation names, also through aliases and imports for type checkers."""
    if isinstance(annotation, typing.ForwardRef):
        annotation = annotation.__forward_arg__
    if not isinstance(annotation, str):
        if inspect.isclass(annotation) and annotation.__module__.startswith("gerewrite"):
            yield annotation
        for argument in typing.get_args(annotation):
            yield from own_classes(argument, module)
        return
    others = [vars(each) for name, each in sorted(sys.modules.items()) if name.startswith("gerewrite.")]
    scopes = [vars(sys.modules[module]), PUBLIC, *others]
    for node in ast.walk(ast.parse(annotation)):
        if isinstance(node, ast.Name):
            found = next((scope[node.id] for scope in scopes if node.id in scope), None)
            if not isinstance(found, str):
                yield from own_classes(found, module)


def unexported(public):
    return sorted(
        f"{place} gives {kind.__module__}.{kind.__name__}"
        for subject in public
        for place, annotation, module in annotations_of(subject)
        for kind in own_classes(annotation, module)
        if not issubclass(kind, tuple(filter(inspect.isclass, public)))
    )


def test_every_type_that_a_public_call_returns_is_exported():
    assert unexported(list(PUBLIC.values())) == []
    without_node = [each for each in PUBLIC.values() if each is not gerewrite.Node]
    assert "Value.producer gives gerewrite.ir.node.Node" in unexported(without_node)


def test_every_error_is_exported():
    defined = [name for name, each in vars(errors).items() if inspect.isclass(each) and issubclass(each, Exception)]
    assert [name for name in defined if PUBLIC.get(name) is not getattr(errors, name)] == []

"""The graphs that tests give: a builder function, ONNX text, a file or a model."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gerewrite.commands.loading import load
from gerewrite.dialects.onnx import text
from gerewrite.editing import type_records
from gerewrite.errors import ArgumentError, UsageError
from gerewrite.ir.builder import GraphBuilder
from gerewrite.ir.desc import TensorDesc, as_dtype
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import desc_of, facts_of, journal_of, live_producer
from gerewrite.ir.model import Model
from gerewrite.ir.operator import building
from gerewrite.ir.value import Value

DIALECTS = ("onnx", "ge")
Subject: TypeAlias = "Callable[[Builder], Any] | str | PathLike[str] | Model | Any"


class Builder:
    """What a builder function is given. The function returns the graph's output, or a tuple of them."""

    def __init__(self, graph: Graph) -> None:
        # The graph being built: the root, or inside `subgraph`, that one.
        self.graph = graph
        self.dialect = graph.dialect

    def input(self, name: str, type: str | TensorDesc, default: Any = None) -> Value:
        """An input of a type such as `"float32[N,2]"`. Asking for a name again gives the same value."""
        desc = TensorDesc.parse(type) if isinstance(type, str) else type
        value = next((each for each in self.graph.inputs if each.name == name), None)
        if value is None:
            value = self.graph.add_input(name, desc)
        elif str(desc_of(value)) != str(desc) and str(facts_of(value)) != str(desc):
            raise ArgumentError(f"input {name!r} is {facts_of(value)} already, so it cannot be {desc}")
        if default is not None and self.dialect == "onnx":
            live_producer(value).attrs["value"] = np.asarray(default, desc.dtype)
        return value

    def const(self, value: Any, dtype: Any = None, name: str | None = None) -> Value:
        """A constant. Numbers and lists make float32 or int64, unless `dtype` says otherwise; arrays keep theirs."""
        return self.graph.add_const(value if dtype is None else np.asarray(value, as_dtype(dtype)), name)

    @contextmanager
    def subgraph(self, name: str) -> Iterator[Graph]:
        """Build in a new subgraph. Set its outputs, and then give it to a node as an attribute."""
        outer, self.graph = self.graph, self.graph.new_subgraph(name)
        try:
            with building(GraphBuilder(self.graph)):
                yield self.graph
        finally:
            self.graph = outer


def dialects_of(dialects: str | Iterable[str] | None) -> tuple[str, ...]:
    """Check the `dialects=` argument."""
    if dialects is None:
        return DIALECTS
    chosen = (dialects,) if isinstance(dialects, str) else tuple(dialects)
    if not chosen or not set(chosen) <= set(DIALECTS):
        raise UsageError(f"dialects= takes one or both of {DIALECTS}, not {dialects!r}")
    return chosen


def is_builder(subject: Subject) -> bool:
    """Whether a graph can be made in any dialect, unlike text, a file or a model, which has one."""
    return callable(subject)


def model_of(subject: Subject, dialect: str = "onnx", opset: int | None = None, folder: Path | None = None) -> Model:
    """A fresh model. A relative path is looked for in `folder` first."""
    if callable(subject):
        return _build(subject, dialect, opset)
    if isinstance(subject, Graph | Model):
        return _copy(subject if isinstance(subject, Model) else Model(subject))
    if isinstance(subject, str) and "=>" in subject:
        header = "" if re.match(r"(\s|#.*)*<", subject) else f'<ir_version: 10, opset_import: ["" : {opset or 21}]>'
        model = Model(text.read(header + subject, Path("the ONNX text")))
        journal_of(model.graph).defer(lambda: type_records.take_baseline(model.graph))
        return model
    if isinstance(subject, str | PathLike) and folder is not None and (folder / subject).exists():
        return load(folder / subject)
    return load(subject)


def _build(function: Callable[[Builder], Any], dialect: str, opset: int | None) -> Model:
    graph = Graph("test", dialect, opset=opset)
    with building(GraphBuilder(graph)):
        results = function(Builder(graph))
    results = list(results) if isinstance(results, tuple | list) else [results]
    if not all(isinstance(result, Value) for result in results):
        raise ArgumentError(f"a builder function returns a value or a tuple of values, not {results[0]!r:.60}")
    return Model(graph.set_outputs(results))


def _copy(model: Model) -> Model:
    if model.graph.dialect == "onnx":
        return load(model.to_onnx())
    import tempfile

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model.save(path := Path(folder, "copy.air"))
        return load(path)

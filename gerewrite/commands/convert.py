"""`convert`: a model with other names or sizes, at another opset, or in another dialect."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Unpack

from gerewrite.commands.keywords import takes
from gerewrite.commands.loading import root_of
from gerewrite.errors import EditError, UsageError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.options import ConvertOptions
from gerewrite.run.settings import check_settings
from gerewrite.transforms.preparation import is_asked, prepare


@takes(ConvertOptions)
def convert(model: Model, dialect: str | None = None, **options: Unpack[ConvertOptions]) -> Model:
    """A model in `dialect`, `"onnx"` or `"ge"`, with the tensors and nodes in `rename` renamed. No pass runs.

    `model` stays as it is, and is itself the result if there is nothing to change. The file format is for
    `Model.save` to choose.
    """
    root_of(model)
    if dialect not in (None, "onnx", "ge"):
        raise UsageError(f"the dialect is 'onnx' or 'ge', not {dialect!r}")
    checks = check_settings(options)
    with bulk_work():
        if options["rename"] or is_asked(options):
            model = model.copy()
            prepare(model.graph, options, checks)
            _rename(model.graph, options["rename"] or {})
        if dialect is None or dialect == model.graph.dialect:
            return model
        from gerewrite.transforms.translation import translate

        translated = Model(translate(model.graph, dialect))
    translated.readings = model.readings
    return translated


def _rename(graph: Graph, names: Mapping[str, str]) -> None:
    if not all(names.values()):
        raise UsageError("--rename: a new name cannot be empty")
    # All are looked up, and give up their names, before any takes a new one. So two names can be swapped.
    targets = [(_named(graph, old), new) for old, new in names.items()]
    try:
        for position, (target, _) in enumerate(targets):
            target.name = f"\0renaming {position}"
        for target, new in targets:
            target.name = new
    except EditError as error:
        raise UsageError(f"--rename: {error}") from None


def _named(graph: Graph, name: str) -> Value | Node:
    try:
        return graph.value(name)
    except EditError as error:
        try:
            return graph.find_node_by_name(name)
        except EditError:
            raise UsageError(f"--rename: {error}") from None

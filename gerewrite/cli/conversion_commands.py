"""The commands that write a model, or a part of one, without running passes."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from gerewrite.cli.models import in_dialect, open_model
from gerewrite.cli.output import Result
from gerewrite.dialects import output_files, raw_names
from gerewrite.errors import EditError, InvariantError, UsageError
from gerewrite.ir.graph import Graph
from gerewrite.ir.node import Node
from gerewrite.ir.value import Value
from gerewrite.transforms import extraction, subgraph_regions


def convert(arguments: Namespace) -> Result:
    """`gerewrite convert`."""
    output_files.check_writable(Path(arguments.output), output_files.ANY_FORMAT)
    model = open_model(arguments)
    # All are looked up before the first is renamed, so that two names can be swapped.
    targets = [(_named(model.graph, raw_names.decode(os.fsencode(old))), new) for old, new in arguments.rename]
    try:
        for position, (target, _) in enumerate(targets):
            target.name = f"\0renaming {position}"
        for target, new in targets:
            if not new:
                raise UsageError("--rename: a new name cannot be empty")
            target.name = new
        in_dialect(model, arguments.dialect, arguments).save(arguments.output, arguments.format)
    except (EditError, InvariantError) as error:
        raise UsageError(f"--rename: {error}") from None
    return Result({"output": arguments.output}, f"wrote {arguments.output}")


def extract(arguments: Namespace) -> Result:
    """`gerewrite extract`."""
    if bool(arguments.nodes) == bool(arguments.sources or arguments.targets):
        raise UsageError("extract takes either --node, or --from and --to")
    output_files.check_writable(Path(arguments.output), output_files.ANY_FORMAT)
    model = open_model(arguments)
    graph = model.graph
    try:
        if arguments.nodes:
            _keep_nodes(graph, arguments.nodes)
        else:
            _keep_between(graph, arguments.sources, arguments.targets)
    except EditError as error:
        raise UsageError(f"{arguments.input}: {error}") from None
    in_dialect(model, None, arguments).save(arguments.output, arguments.format)
    sides = {side: [value.name for value in getattr(graph, side)] for side in ("inputs", "outputs")}
    text = "".join(f"{side}: {', '.join(names) or 'none'}\n" for side, names in sides.items())
    return Result({"output": arguments.output, **sides}, f"{text}wrote {arguments.output}")


def _keep_nodes(graph: Graph, names: Sequence[str]) -> None:
    nodes = [graph.find_node_by_name(name) for name in names]
    innermost = max((node.graph for node in nodes), key=lambda each: len(list(each.scopes())))
    if innermost is not graph:
        nodes = list(map(subgraph_regions.Hoisted(innermost).node, nodes))
    extraction.keep_nodes(graph, nodes)


def _keep_between(graph: Graph, source_names: Sequence[str], target_names: Sequence[str]) -> None:
    """Without targets, the region ends at the outputs of the graph that has the sources."""
    scope = subgraph_regions.scope_of(graph, [*source_names, *target_names])
    sources, targets = ([scope.value(name) for name in names] for names in (source_names, target_names))
    if scope is not graph:
        hoisted = subgraph_regions.Hoisted(scope)
        sources, targets = (list(map(hoisted.value, values)) for values in (sources, targets))
    extraction.keep_between(graph, sources, targets or graph.outputs)


def _named(graph: Graph, name: str) -> Value | Node:
    try:
        return graph.value(name)
    except EditError as error:
        try:
            return graph.find_node_by_name(name)
        except EditError:
            raise UsageError(f"--rename: {error}") from None

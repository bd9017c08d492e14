"""The commands that read models and report on them."""

from __future__ import annotations

from argparse import Namespace
from collections import Counter
from dataclasses import asdict
from typing import Any

import gerewrite
from gerewrite.analysis import invariants
from gerewrite.analysis.facts import conflicts
from gerewrite.analysis.signature import Signature, Terminal
from gerewrite.cli.output import Result, joined, progress_display, table
from gerewrite.errors import LoweringError, plural
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.desc import Facts, stated_facts
from gerewrite.ir.dims import is_unknown
from gerewrite.ir.graph import Graph
from gerewrite.ir.internals import control_inputs_of, graphs_in, input_descs_of, inputs_of, is_implicit
from gerewrite.ir.model import Model
from gerewrite.options import Lower, Prepare
from gerewrite.plugins.registry import loader
from gerewrite.targets import listing
from gerewrite.targets.choice import asks_for_lowering, choose_target
from gerewrite.transforms.preparation import prepare
from gerewrite.verify.checks import CheckSettings


def _prepared(arguments: Namespace) -> Model:
    """`IN`, with the opset and the sizes that were asked for."""
    model = gerewrite.load(arguments.input, member=arguments.member)
    with bulk_work():
        prepare(model.graph, arguments.keywords, CheckSettings())
    return model


def counts(graph: Graph) -> dict[str, Any]:
    """What the file stores, subgraphs included. In ONNX, inputs, initializers and outputs are no nodes."""
    nodes = [node for node in graph.get_all_nodes() if not is_implicit(node)]
    ops = Counter(str(node.type) for node in nodes)
    return {
        "dialect": graph.dialect,
        "graphs": len(graphs_in(graph)),
        "nodes": len(nodes),
        "data_edges": sum(value is not None for node in nodes for value in inputs_of(node)),
        "control_edges": sum(len(control_inputs_of(node)) for node in nodes),
        "ops": dict(sorted(ops.items(), key=lambda item: (-item[1], item[0]))),
    }


def info(arguments: Namespace) -> Result:
    """`gerewrite info`."""
    graph = _prepared(arguments).graph
    with bulk_work():
        data = counts(graph)
        signature = Signature.of(graph)
    sides = {"inputs": signature.inputs, "outputs": signature.outputs}
    opset = "" if graph.opset is None else f", opset {graph.opset}"
    nouns = {"graphs": "graph", "nodes": "node", "data_edges": "data edge", "control_edges": "control edge"}
    sizes = ", ".join(plural(data[key], noun) for key, noun in nouns.items())
    text = [f"{arguments.input}: {graph.dialect} graph {graph.name!r}{opset}", sizes]
    for side, terminals in sides.items():
        text += [f"\n{side}:", table([(each.name, _declared(each)) for each in terminals], "  ") or "  none"]
    text += ["\noperators:", table(data["ops"].items(), "  ") or "  none"]
    described = {side: [_describe(each) for each in terminals] for side, terminals in sides.items()}
    data |= {"name": graph.name, "opset": graph.opset, **described}
    if arguments.graph:
        data["graph"] = str(graph)
    return Result(data, data.get("graph") or "\n".join(text))


def _declared(terminal: Terminal) -> Facts:
    """The type in the file's own words, where it has any."""
    stated = stated_facts(None if terminal.port is None else input_descs_of(terminal.node).get(terminal.port))
    if stated.shape is None or stated.dtype is None or conflicts(stated, terminal.facts):
        return terminal.facts
    return stated


def _describe(terminal: Terminal) -> dict[str, Any]:
    dtype, shape = _declared(terminal)[:2]
    dims = None
    if shape is not None:
        dims = [None if is_unknown(dim) else dim for dim in shape]
    return {"name": terminal.name, "dtype": None if dtype is None else dtype.name, "shape": dims}


def check(arguments: Namespace) -> Result:
    """`gerewrite check`."""
    blocked_opset = None
    try:
        model = _prepared(arguments)
    except LoweringError:
        # What stands in the way of that opset belongs on the list.
        blocked_opset = arguments.keywords.pop("opset")
        model = _prepared(arguments)
    with bulk_work():
        found = invariants.check(model.graph)
    listed = [
        {"code": each.code.split()[0], "node": each.node.name, "port": each.port, "message": str(each)}
        for each in found
    ]
    verdict = f"{arguments.input}: {plural(len(found), 'violation') if found else 'no violations'}"
    data = {"valid": not found, "violations": listed}
    result = Result(data, joined([*map(str, found), verdict]), int(bool(found)))
    has_target = "target" in arguments.keywords or asks_for_lowering(arguments.keywords)
    return _with_target(result, model, arguments, blocked_opset) if has_target or blocked_opset else result


def _with_target(result: Result, model: Model, arguments: Namespace, opset: int | None) -> Result:
    """Add what the target says of the model."""
    keywords = {name: value for name, value in arguments.keywords.items() if name not in Prepare.__annotations__}
    registry = loader(keywords.get("plugins", ()))
    entries = gerewrite.check_target(model, **{**keywords, "plugins": registry, "opset": opset})
    unsupported = [each for each in entries if each.kind != "advice"]
    advice = [each for each in entries if each.kind == "advice"]
    verdict = "the target takes every node"
    if unsupported:
        mended = sum(bool(each.mended) for each in unsupported)
        count = plural(len(unsupported), "objection")
        verdict = f"{count} of the target, of which optimize mends {'all' if mended == len(unsupported) else mended}"
    lowering: Any = {**dict.fromkeys(Lower.__annotations__), **keywords}
    lineage = choose_target(lowering, registry).lineage
    lines = [*listing.by_operator(unsupported), *listing.by_operator(advice)]
    lines += [*(each.caveat for each in lineage if each.caveat), f"{arguments.input}: {verdict}"]
    data = {**result.data, "unsupported": list(map(asdict, unsupported)), "advice": list(map(asdict, advice))}
    return Result(data, f"{result.text}\n{joined(lines)}", result.status or int(bool(unsupported)))


def diff(arguments: Namespace) -> Result:
    """`gerewrite diff`."""
    recipe = getattr(arguments, "recipe", None)
    with progress_display() as progress:
        if progress:
            progress(0, "running both models" if arguments.keywords.get("values") else "comparing")
        found = gerewrite.diff(arguments.first, arguments.second, recipe=recipe, **arguments.keywords)
    return Result(found.to_dict(), found.text(everything=arguments.all), 0 if found.equal else 1)

"""`explain`: say where a pass fires, and why not elsewhere."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from gerewrite import registrations
from gerewrite.commands.apply import root_of
from gerewrite.editing.preconditions import Preconditions
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.model import Model
from gerewrite.plugins.registry import Plugins
from gerewrite.plugins.selection import choose, with_claims
from gerewrite.rewrite.explanation import Explanation, explain_pass
from gerewrite.rewrite.passes import Context, Pass
from gerewrite.rewrite.records import Trace
from gerewrite.rewrite.report import PassReport
from gerewrite.run.settings import make_settings
from gerewrite.run.waiting import waiting_after
from gerewrite.transforms.preparation import Dims, Preparation, Shapes


@registrations.run()
def explain(
    model: Model,
    item: Pass | str | type,
    *,
    plugins: Plugins = (),
    options: Mapping[str, str] | None = None,
    verify: bool = True,
    preserves: str | Mapping[str, str] | None = None,
    assume: str | Iterable[str] = (),
    target: str = "onnx",
    opset: int | None = None,
    shapes: Shapes | None = None,
    dims: Dims | None = None,
    batch: int | str | None = None,
) -> Explanation:
    """Try one pass on a model, and leave the model as it was. The keywords are as for `apply`."""
    graph = root_of(model)
    settings = make_settings(options, verify, "skip", assume=assume, target=target)
    hooked = with_claims(choose([item], plugins), preserves)[0]
    report = PassReport(hooked.item.name, hooked.stage, preserves=hooked.item.preserves)
    with bulk_work(), graph.state.journal.trying():
        Preparation(opset, dims, batch, shapes, verify, require_verified=False)(graph)
        with Preconditions(graph, settings.assume).in_force() as reliance:
            settings.trace = Trace(reliance)
            context = Context(graph, hooked.stage, settings.options, target=target)
            explanation = explain_pass(graph, hooked.item, context, settings, report)
        explanation.waiting = waiting_after(graph, [hooked], [report], settings, has_run=False)
        return explanation

"""`explain`: say where a pass fires, and why not elsewhere."""

from __future__ import annotations

import types
from collections.abc import Iterable, Mapping
from os import PathLike

from gerewrite.analysis.premises import Premises
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.model import Model
from gerewrite.pipeline.apply import root_of
from gerewrite.pipeline.selection import choose, with_claims
from gerewrite.pipeline.settings import make_settings
from gerewrite.rewrite.explanation import Explanation, explain_pass
from gerewrite.rewrite.passes import Context, Pass


def explain(
    model: Model,
    item: Pass | str | type,
    *,
    plugins: Iterable[str | PathLike[str] | types.ModuleType] = (),
    options: Mapping[str, str] | None = None,
    verify: bool = True,
    preserves: str | Mapping[str, str] | None = None,
    assume: str | Iterable[str] = (),
) -> Explanation:
    """Try one pass on a model, and leave the model as it was."""
    graph, settings = root_of(model), make_settings(options, verify, "skip", assume=assume)
    hooked = with_claims(choose([item], plugins), preserves)[0]
    with bulk_work(), Premises(graph, settings.assume).in_force():
        return explain_pass(graph, hooked.item, Context(graph, hooked.stage, settings.options), settings)

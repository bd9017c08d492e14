"""The opt-in pass that makes a model compute in float16, where that is safe."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence

from gerewrite import Context, EvaluationError, Graph, Node, UsageError, Value, graph_pass
from gerewrite_passes.float16 import conversion, measuring, risks
from gerewrite_passes.float16.measuring import Baseline, Error

_PRODUCTS = frozenset({"Attention", "Conv", "ConvTranspose", "Gemm", "Linear", "MatMul"})
# Each trial converts the model and runs it on every sample.
_MAX_TRIALS = 48


@graph_pass(preserves="signature", opt_in=True, subgraphs=False)
def float32_to_float16(graph: Graph, context: Context) -> None:
    """Compute in float16, but for what is risky, what overflows on `--sample` and what `--option keep=A,B` names."""
    headroom = _number(context, "headroom", default=4, least=1)
    max_error = _number(context, "max_error", default=0.01, least=0)
    keep = {word.strip() for word in context.options.get("keep", "").split(",")} - {""}
    for word in sorted(keep):
        if not any(risks.is_named(node, {word}) for node in graph.get_all_nodes()):
            context.remark(f"the option keep has {word!r}, which is no operator, node or result of the model")
    conversion.remove_idle_casts(graph)
    baseline = _measure(graph, context)
    ranges: dict[Value, float] = baseline.ranges if baseline else {}
    scaled = conversion.scale_down_products(graph, ranges, headroom, keep)
    reasons = risks.assess(graph, ranges, headroom, keep)
    halved = [node for node, reason in reasons.items() if reason is None]
    error = None
    if baseline and baseline.is_repeatable:
        accepted, error = _within_error(baseline, halved, max_error)
        reasons |= dict.fromkeys(set(halved) - set(accepted), f"the error would be above max_error={max_error:g}")
        halved = accepted
    _report_choice(context, reasons)
    if scaled:
        context.remark("scaled down by a power of two, for headroom in float16", scaled)
    if error:
        context.remark(f"in true float16, {error}")
    elif baseline:
        context.remark("the error was not measured, since the model's results are random")
    conversion.halve(halved)


def _number(context: Context, key: str, *, default: float, least: float) -> float:
    text = context.options.get(key, default)
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not least <= number < math.inf:
        raise UsageError(f"the option {key} is a number of at least {least}, not {text!r}")
    return number


def _measure(graph: Graph, context: Context) -> Baseline | None:
    if not context.samples:
        context.remark("nothing was measured, so other values may overflow too; give real inputs with --sample")
        return None
    try:
        baseline = Baseline(graph, context.samples)
    except EvaluationError as error:
        context.remark(f"nothing was measured, so other values may overflow too: {error}")
        return None
    if graph.get_all_subgraphs():
        context.remark("ranges were not measured inside subgraphs")
    return baseline


def _within_error(baseline: Baseline, candidates: Sequence[Node], limit: float) -> tuple[list[Node], Error]:
    """As many of the candidates as can be halved, and the error that was measured with just those.

    A group that costs too much is tried again in two parts. The products go first, since they are what pays.
    """
    error = baseline.error_with(candidates)
    if error.share <= limit:
        return list(candidates), error
    products = [node for node in candidates if risks.name_of(node) in _PRODUCTS]
    others = [node for node in candidates if risks.name_of(node) not in _PRODUCTS]
    groups = deque([products, others] if products and others else _parts(candidates))
    accepted: list[Node] = []
    error = measuring.NO_ERROR
    for _ in range(_MAX_TRIALS):
        if not groups:
            break
        group = groups.popleft()
        trial = baseline.error_with([*accepted, *group])
        if trial.share <= limit:
            accepted += group
            error = trial
        else:
            groups += _parts(group)
    return accepted, error


def _parts(nodes: Sequence[Node]) -> list[list[Node]]:
    middle = len(nodes) // 2
    return [list(nodes[:middle]), list(nodes[middle:])] if middle else []


def _report_choice(context: Context, reasons: Mapping[Node, str | None]) -> None:
    counts = Counter(reasons.values())
    products = [reason for node, reason in reasons.items() if risks.name_of(node) in _PRODUCTS]
    summary = f"{counts.pop(None, 0):,} of {len(reasons):,} float32 operators now compute in float16"
    if products:
        summary += f", with {products.count(None):,} of {len(products):,} products and convolutions"
    context.remark(summary)
    for reason, count in counts.most_common():
        context.remark(f"{count:,} kept in float32, as {reason}", [node for node in reasons if reasons[node] == reason])

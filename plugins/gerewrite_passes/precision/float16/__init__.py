"""The opt-in pass that makes a model compute in float16, where that is safe."""

from __future__ import annotations

import math
from collections import Counter, deque
from collections.abc import Mapping, Sequence

from gerewrite import Context, EvaluationError, Graph, Node, UsageError, graph_pass
from gerewrite_passes.precision.float16 import conversion, measuring, risks
from gerewrite_passes.precision.float16.measuring import Baseline, Error
from gerewrite_passes.precision.float16.operators import is_named, is_product

# Each trial converts the model and runs it on every sample.
_MAX_TRIALS = 48


@graph_pass(preserves="signature", opt_in=True, subgraphs=False)
def float32_to_float16(graph: Graph, context: Context) -> None:
    """Compute in float16 where that is safe. It needs a `--sample`, and leaves what `--option keep=A,B` names."""
    headroom = _number(context, "headroom", default=4, least=1)
    max_error = _number(context, "max_error", default=0.01, least=0)
    keep = {word.strip() for word in context.options.get("keep", "").split(",")} - {""}
    for word in sorted(keep):
        if not any(is_named(node, {word}) for node in graph.get_all_nodes()):
            context.remark(f"the option keep has {word!r}, which is no operator, node or result of the model")
    conversion.remove_idle_casts(graph)
    baseline = _measure(graph, context)
    scaled = conversion.scale_down_products(graph, baseline.ranges, headroom, keep)
    reasons = risks.assess(graph, baseline.ranges, headroom, keep)
    candidates = [node for node, reason in reasons.items() if reason is None]
    halved, error = _within_error(baseline, candidates, max_error)
    reasons |= dict.fromkeys(set(candidates) - set(halved), f"the error would be above max_error={max_error:g}")
    _report_choice(context, reasons)
    if scaled:
        context.remark("scaled down by a power of two, for headroom in float16", scaled)
    context.remark(f"in true float16, {error}")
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


def _measure(graph: Graph, context: Context) -> Baseline:
    samples = context.samples
    if not samples:
        raise UsageError(
            "float32_to_float16 needs a sample, to measure what float16 does to the model: "
            "give real inputs with --sample FILE.npz, or with samples= in Python"
        )
    try:
        return Baseline(graph, samples)
    except EvaluationError as error:
        raise UsageError(f"float32_to_float16 cannot measure its error on the samples: {error}") from None


def _within_error(baseline: Baseline, candidates: Sequence[Node], limit: float) -> tuple[list[Node], Error]:
    """As many of the candidates as can be halved, and the error that was measured with just those.

    A group that costs too much is tried again in two parts. The products go first, since they are what pays.
    """
    if not candidates:
        return [], measuring.NO_ERROR
    baseline.find_scales(candidates)
    error = baseline.error_with(candidates)
    if error.share <= limit:
        return list(candidates), error
    products = [node for node in candidates if is_product(node)]
    others = [node for node in candidates if not is_product(node)]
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
    products = [reason for node, reason in reasons.items() if is_product(node)]
    summary = f"{counts.pop(None, 0):,} of {len(reasons):,} float32 operators now compute in float16"
    if products:
        summary += f", with {products.count(None):,} of {len(products):,} products and convolutions"
    context.remark(summary)
    for reason, count in counts.most_common():
        context.remark(f"{count:,} kept in float32, as {reason}", [node for node in reasons if reasons[node] == reason])

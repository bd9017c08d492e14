"""How many rewrites are proved: on real models, and of rules that users write. And what `onnxsim.certify` proves."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import math
import multiprocessing
import resource
import runpy
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import onnx

import gerewrite
from gerewrite import GerewriteError, Model, Report, Trait, has_trait
from gerewrite.ir.internals import journal_of
from gerewrite.rewrite.records import Applied
from gerewrite.viewer.review import reviewing
from timing import table
from user_rules import CASES
from workloads import CORPUS, MODELS, download

WAYS: dict[str, dict[str, Any]] = {"default": {}, "--opset 23 --assume usual": {"opset": 23, "assume": ["usual"]}}
ANSWERS = ("proved", "proved in exact arithmetic", "tested on samples")
# `certify` takes only fixed sizes, and proves far more of bounded inputs. It gets as long as onnxsim itself gives it.
SIZE, INPUT_RANGE, CERTIFY_SECONDS = 6, (-3, 3), 10


def models(folder: Path) -> Iterator[tuple[str, Path]]:
    """Each model, with the row that it counts towards."""
    yield from ((name, download(name)) for name in MODELS)
    fill = runpy.run_path(str(CORPUS / "fill.py"))["filled"]
    for packed in sorted(CORPUS.glob("*/*.onnx.xz")):
        onnx.save(fill(packed), path := folder / "model.onnx")
        yield "The corpus", path


def holds_a_sum(rewrite: Applied) -> bool:
    nodes = (*rewrite.added, *rewrite.removed)
    return any(has_trait(node, Trait.MIXES | Trait.SUMS) or is_a_norm_or_a_mean(node.type) for node in nodes)


def is_a_norm_or_a_mean(type: str) -> bool:
    return type.endswith(("Normalization", "Softmax", "AveragePool", "ReduceMean", "ReduceL2", "Einsum"))


def answer_of(rewrite: Applied) -> str:
    caveats = rewrite.caveats
    return ANSWERS[0 if caveats.is_proved else 1 if caveats.is_proved_over_reals else 2]


def rewrites_of(path: Path, keywords: dict[str, Any]) -> list[Applied]:
    with reviewing(gerewrite.load(path).graph, functools.partial(gerewrite.optimize, **keywords)) as review:
        if review.error is not None:
            raise review.error
        labels = [label for _, label in journal_of(review.after).labels(0)]
    return [label for label in labels if isinstance(label, Applied) and label.item.preserves == "values"]


def on_models(named: Iterable[tuple[str, Path]]) -> None:
    every: dict[tuple[str, str], Counter[str]] = {}
    with_sums: dict[tuple[str, str], Counter[str]] = {}
    sampled: Counter[str] = Counter()
    for name, path in named:
        for way, keywords in WAYS.items():
            try:
                rewrites = rewrites_of(path, keywords)
            except GerewriteError as error:
                print(f"{name} with {way} is left out: {error}", file=sys.stderr)
                continue
            every.setdefault((name, way), Counter()).update(map(answer_of, rewrites))
            with_sums.setdefault((name, way), Counter()).update(map(answer_of, filter(holds_a_sum, rewrites)))
            sampled.update(each.item.name for each in rewrites if answer_of(each) == ANSWERS[2])
    rows = []
    for key, counts in every.items():
        sums = with_sums[key]
        share = f"{sums.total() - sums[ANSWERS[2]]:,} of {sums.total():,}"
        rows.append([*key, *(f"{counts[answer]:,}" for answer in ANSWERS), share])
    table(["Model", "Options", *map(str.capitalize, ANSWERS), "With a sum, and a proof"], rows)
    print(f"\nTested on samples: {dict(sampled.most_common())}\n")


def with_fixed_sizes(model: Model) -> onnx.ModelProto:
    message = model.to_onnx()
    for info in message.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            dim.dim_value = dim.dim_value or SIZE
    for info in message.graph.output:
        info.type.tensor_type.ClearField("shape")
    del message.graph.value_info[:]
    return message


def _certify(before: onnx.ModelProto, after: onnx.ModelProto) -> None:
    """In a process of its own, since it does not keep to its own time limit. The exit status is its answer."""
    certify = importlib.import_module("onnxsim.certify").certify
    spent = math.ceil(time.process_time())
    resource.setrlimit(resource.RLIMIT_CPU, (spent + CERTIFY_SECONDS,) * 2)
    floats = (info.name for info in before.graph.input if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT)
    sys.exit(not certify(before, after, input_ranges=dict.fromkeys(floats, INPUT_RANGE)).ok)


def certified(before: Model, after: Model) -> bool:
    process = multiprocessing.get_context("spawn").Process(
        target=_certify, args=tuple(map(with_fixed_sizes, (before, after)))
    )
    process.start()
    process.join()
    return process.exitcode == 0


def certify_models(named: Iterable[tuple[str, Path]]) -> None:
    """`certify` takes no rewrites, only the model before and after them all."""
    for name, path in named:
        before = gerewrite.load(path)
        for way, keywords in WAYS.items():
            with contextlib.suppress(GerewriteError):
                gerewrite.optimize(after := before.copy(), verify=False, **keywords)
                print(f"onnxsim.certify on {name}, {way}: {'proved' if certified(before, after) else 'not proved'}")


def outcome_of(report: Report) -> str:
    (entry,) = report.passes
    if not entry.applied:
        return "refused" if entry.undone else "did not fire"
    return ANSWERS[0 if entry.proved == entry.applied else 1 if entry.proved_over_reals == entry.applied else 2]


def on_user_rules(*, with_certify: bool) -> None:
    rows = []
    for case in CASES:
        before = case.model()
        report = gerewrite.apply(after := before.copy(), case.rule(), assume=["usual"], on_error="skip")
        theirs = ("proved" if certified(before, after) else "not proved") if with_certify else ""
        rows.append([case.name, outcome_of(report), theirs])
    table(["Rule", "gerewrite", "onnxsim.certify"], rows)
    print(*(dict(Counter(row[column] for row in rows)) for column in (1, 2)), sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("models", "rules"))
    parser.add_argument("--no-certify", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.only != "rules":
        with tempfile.TemporaryDirectory() as folder:
            on_models(models(Path(folder)))
        certify_models(() if arguments.no_certify else ((name, download(name)) for name in MODELS))
    if arguments.only != "models":
        on_user_rules(with_certify=not arguments.no_certify)


if __name__ == "__main__":
    main()

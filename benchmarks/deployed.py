"""How fast each model of the corpus runs after `optimize`, in a default session of onnxruntime.

It exits with 1 if a result is more than 5% slower than its original on some input.
"""

import argparse
import hashlib
import runpy
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gerewrite
from optimizing import session
from timing import cpu_time_ratio, table
from workloads import CORPUS, export_feeds, filled

WAYS: dict[str, dict[str, Any]] = {
    "onnx": {},
    "--opset 23": {"opset": 23},
    "onnxruntime": {"target": "onnxruntime"},
    "onnxruntime-cpu": {"target": "onnxruntime-cpu"},
}
MOST = 1.05
# Of the many cases of an export, these are timed.
TIMED = ("decode", "prefill_64", "224", "batch_1")


def cases_of(name: str, original: Any) -> list[dict[str, Any]]:
    if (CORPUS / "families" / f"{name}.onnx.xz").exists():
        return list(runpy.run_path(str(CORPUS / "families" / "feeds.py"))["feeds"](name))
    return [inputs for case, inputs in export_feeds(original).items() if case in TIMED]


def worst_ratio(original: Any, result: Any, cases: list[dict[str, Any]]) -> float:
    """A case that looks slower is timed again for longer, since a busy spell of the machine is the likelier cause."""
    ratios = []
    for inputs in cases:
        ratio = cpu_time_ratio(original, result, inputs, seconds=0.1)
        ratios.append(ratio if ratio <= 1 else cpu_time_ratio(original, result, inputs, seconds=2))
    return max(ratios)


def ratios_of(name: str, assumptions: list[str]) -> Iterator[float]:
    with tempfile.TemporaryDirectory() as folder:
        source, result = filled(name, Path(folder)), Path(folder, "result.onnx")
        original = session(source)
        cases = cases_of(name, original)
        # Several ways often give one file.
        known: dict[bytes, float] = {}
        for keywords in WAYS.values():
            for assumption in assumptions:
                model = gerewrite.load(source)
                gerewrite.optimize(
                    model, verify=False, assume=[] if assumption == "nothing" else assumption, **keywords
                )
                model.save(result)
                digest = hashlib.sha1(result.read_bytes(), usedforsecurity=False).digest()
                if digest not in known:
                    known[digest] = worst_ratio(original, session(result), cases)
                yield known[digest]


def main() -> None:
    names = sorted(path.name.removesuffix(".onnx.xz") for path in CORPUS.glob("*/*.onnx.xz"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--assume", nargs="+", choices=("nothing", "usual"), default=["nothing", "usual"])
    arguments = parser.parse_args()
    slower = []

    def row(name: str) -> list[str]:
        ratios = list(ratios_of(name, arguments.assume))
        if max(ratios) > MOST:
            slower.append(name)
        return [name, *(f"{ratio:.2f}" for ratio in ratios)]

    head = [f"{way}, {assumption}" for way in WAYS for assumption in arguments.assume]
    table(["Model", *head], map(row, arguments.models))
    sys.exit(f"more than 5% slower: {', '.join(slower)}" if slower else 0)


if __name__ == "__main__":
    main()

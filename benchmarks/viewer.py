"""How long the viewer takes to open a page and to find a node, beside the page of a two-node graph."""

from __future__ import annotations

import random
import runpy
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

import gerewrite
from gerewrite import Graph, op
from workloads import download

FIND = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "chromium.py"))["find"]


def random_graph(count: int, reach: int) -> Graph:
    """Each node reads the results of two of the `reach` nodes before it."""
    graph, chance = Graph("g"), random.Random(0)
    values = [graph.add_input("x", "float32[2]")]
    for _ in range(count):
        values.append(op.Add(*(values[-chance.randint(1, min(reach, len(values)))] for _ in range(2))))
    return graph.set_outputs(values[-1:])


def measure(browser: Browser, graph: Graph, path: Path) -> tuple[float, float, float]:
    """Seconds to write the page, to open it, and to go to a node in the middle."""
    nodes = [node for node in graph.get_direct_nodes() if node.name and node.in_ports]
    page, times = browser.new_page(), [time.perf_counter()]
    gerewrite.view(graph).save(path)
    times.append(time.perf_counter())
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-ready]")
    times.append(time.perf_counter())
    page.fill("#find-text", nodes[len(nodes) // 2].name)
    page.keyboard.press("Enter")
    page.wait_for_selector(".selected")
    times.append(time.perf_counter())
    page.close()
    return times[1] - times[0], times[2] - times[1], times[3] - times[2]


def main() -> None:
    graphs: dict[str, Callable[[], Graph]] = {
        "two nodes": lambda: random_graph(2, 1),
        "MiniLM": lambda: gerewrite.load(download("MiniLM")).graph,
        "Piper": lambda: gerewrite.load(download("Piper")).graph,
        "50,000 nodes in a chain": lambda: random_graph(50_000, 1),
        "50,000 nodes, edges at random": lambda: random_graph(50_000, 50_000),
    }
    print("| Graph | Writing the page | Opening it | Beside two nodes | Finding a node |\n|---|---|---|---|---|")
    with sync_playwright() as running, tempfile.TemporaryDirectory() as folder:
        browser, floor = running.chromium.launch(executable_path=FIND(running)), 0.0
        for name, make in graphs.items():
            writing, opening, finding = measure(browser, make(), Path(folder, "page.html"))
            floor = floor or opening
            print(
                f"| {name} | {writing:.1f} s | {opening:.1f} s | {opening / floor:.1f} | {finding:.1f} s |", flush=True
            )


if __name__ == "__main__":
    main()

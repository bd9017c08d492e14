"""Puts frames, script and style into one HTML page."""

from __future__ import annotations

import html
import json
from collections.abc import Iterable
from importlib import resources
from os import PathLike
from pathlib import Path
from string import Template
from typing import NamedTuple

from gerewrite.files import output_files
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.rewrite.report import Report
from gerewrite.viewer.data import FrameData, Index, Measure, NodeEvent, StageEntry
from gerewrite.viewer.frames import frame_of
from gerewrite.viewer.measures import Measured
from gerewrite.viewer.review import Review
from gerewrite.viewer.tables import PageTable


class Stage(NamedTuple):
    """One model of a page."""

    title: str
    graph: Graph
    measured: Measured | None = None


class Page:
    """What `view` returns. A notebook shows it. `report` is that of the passes, if it ran any."""

    html: str
    report: Report | None

    def __init__(
        self,
        title: str,
        stages: Iterable[Stage],
        *,
        start: int = -1,
        review: Review | None = None,
        measure: Measure | None = None,
    ) -> None:
        """Each stage is shown with what has changed since the one before. `start` is the first to show.

        `review` is the run that has made the second of two stages. `measure` is what the nodes are coloured by.
        """
        self.report = review.report if review else None
        index = Index(title=title, stages=[], start=0, measure=measure, history={})
        frames = _frames(index, stages, review)
        index["start"] = start % len(index["stages"])
        blocks = {"index": _json(index)} | {f"frame-{number}": text for number, text in enumerate(frames)}
        scripts = [f'<script type="application/json" id="{name}">{text}</script>' for name, text in blocks.items()]
        self.html = Template(_static("page.html")).substitute(
            title=html.escape(title),
            style=_static("viewer.css"),
            script=_static("viewer.js"),
            licences=html.escape(_static("LICENSES.txt")),
            data="\n".join(scripts),
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page."""
        output_files.write_file(Path(path), lambda out: out.write(self.html.encode(errors="replace")))

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 640px; border: 1px solid #8884; border-radius: 6px"
        sandbox = "allow-scripts allow-downloads"
        return f'<iframe sandbox="{sandbox}" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def _frames(index: Index, stages: Iterable[Stage], review: Review | None) -> list[str]:
    """Each distinct frame as JSON, entered in the index. Most stages of a compilation change nothing, and share one."""
    frames = PageTable[str]()
    earlier = None
    with bulk_work():
        for stage, (name, graph, measured) in enumerate(stages):
            frame = frame_of(graph, earlier, review if stage else None, measured or Measured())
            number = frames.number(_json(frame))
            index["stages"].append(StageEntry(title=name, frame=number, rewrites=len(frame["rewrites"])))
            _record_history(index, stage, frame)
            earlier = graph
    return frames.rows()


def _record_history(index: Index, stage: int, frame: FrameData) -> None:
    for graph in frame["graphs"]:
        for node in graph["nodes"] if graph["kind"] != "step" else ():
            if "status" in node:
                event = NodeEvent(stage, node["status"], node["type"])
                index["history"].setdefault(node["name"], []).append(event)


def _json(data: Index | FrameData) -> str:
    """Without a `<`, no text from a model can end the element that holds it."""
    return json.dumps(data, separators=(",", ":"), default=str).replace("<", "\\u003c")


def _static(name: str) -> str:
    return resources.files(__package__).joinpath("static", name).read_text(encoding="utf-8")

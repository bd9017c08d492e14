"""Puts frames, script and style into one HTML page."""

from __future__ import annotations

import html
import json
from collections.abc import Iterable
from importlib import resources
from os import PathLike
from pathlib import Path
from string import Template

from gerewrite.dialects import output_files
from gerewrite.errors import ArgumentError
from gerewrite.ir.bulk import bulk_work
from gerewrite.ir.graph import Graph
from gerewrite.ir.model import Model
from gerewrite.viewer.frames import frame_of


class Page:
    """What `view` returns. A notebook shows it."""

    def __init__(self, title: str, stages: Iterable[tuple[str, Graph]], *, start: int = -1) -> None:
        """Each stage is shown with what has changed since the one before. `start` is the first to show."""
        listed, frames, earlier = list[dict[str, object]](), dict[str, int](), None
        history: dict[str, list[tuple[int, str]]] = {}
        with bulk_work():
            for name, graph in stages:
                frame = frame_of(graph, earlier)
                number = frames.setdefault(_json(frame), len(frames))
                for node in (node for each in frame["graphs"] for node in each["nodes"] if "status" in node):
                    history.setdefault(node["name"], []).append((len(listed), node["status"]))
                listed.append({"title": name, "frame": number, "rewrites": len(frame["rewrites"])})
                earlier = graph
        index = {"title": title, "stages": listed, "start": start % len(listed), "history": history}
        blocks = [("index", _json(index)), *((f"frame-{number}", text) for text, number in frames.items())]
        self.html = Template(_static("page.html")).substitute(
            title=html.escape(title),
            style=_static("viewer.css"),
            script=_static("viewer.js"),
            licences=html.escape(_static("LICENSES.txt")),
            data="\n".join(f'<script type="application/json" id="{name}">{text}</script>' for name, text in blocks),
        )

    def save(self, path: str | PathLike[str]) -> None:
        """Write the page."""
        output_files.write_file(Path(path), lambda out: out.write(self.html.encode(errors="replace")))

    def _repr_html_(self) -> str:
        style = "width: 100%; height: 640px; border: 1px solid #8884; border-radius: 6px"
        sandbox = "allow-scripts allow-downloads"
        return f'<iframe sandbox="{sandbox}" style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def view(*subjects: Model | Graph) -> Page:
    """A page that shows a model; or several, each with what has changed since the one before."""
    if not subjects or not all(isinstance(each, Model | Graph) for each in subjects):
        raise ArgumentError("view takes one or more models or graphs")
    graphs = [each.graph if isinstance(each, Model) else each for each in subjects]
    names = [
        each.path.name if isinstance(each, Model) and each.path else graph.name
        for each, graph in zip(subjects, graphs, strict=True)
    ]
    return Page(" → ".join(names), zip(names, graphs, strict=True))


def _json(data: object) -> str:
    """Without a `<`, no text from a model can end the element that holds it."""
    return json.dumps(data, separators=(",", ":"), default=str).replace("<", "\\u003c")


def _static(name: str) -> str:
    return resources.files(__package__).joinpath("static", name).read_text(encoding="utf-8")

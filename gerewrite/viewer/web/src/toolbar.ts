// The buttons along the top.

import { byId, element } from "./dom";
import { streamColour } from "./drawing";
import { savePng, saveSvg, saveView } from "./exporting";
import type { Options, Switch } from "./settings";
import type { Viewer } from "./viewer";

const SWITCHES: Record<string, Switch> = {
  "show-changes": "changes",
  "show-constants": "constants",
  "by-stream": "streams",
  horizontal: "horizontal",
  dark: "dark",
};

export function watchToolbar(viewer: Viewer): void {
  const on = (id: string, action: () => void) => byId(id).addEventListener("click", action);
  for (const [id, name] of Object.entries(SWITCHES)) on(id, () => viewer.setOption(name, !viewer.options[name]));
  on("fold-all", () => viewer.unfoldAll(false));
  on("unfold-all", () => viewer.unfoldAll(true));
  on("zoom-in", () => viewer.camera.zoomBy(1.25));
  on("zoom-out", () => viewer.camera.zoomBy(0.8));
  on("fit", () => viewer.camera.fit());
  on("export-svg", () => saveSvg(viewer));
  on("export-png", () => savePng(viewer));
  on("export-view", () => saveView(viewer));
  on("help", () => byId<HTMLDialogElement>("about").showModal());
  on("graph", () => viewer.select(null));

  showOptions(viewer.options);
  viewer.addEventListener("options", () => showOptions(viewer.options));
  viewer.addEventListener("select", () => showStreams(viewer));
}

function showOptions(options: Options): void {
  for (const [id, name] of Object.entries(SWITCHES)) byId(id).ariaPressed = String(options[name]);
  document.documentElement.dataset.theme = options.dark ? "dark" : "light";
}

function showStreams(viewer: Viewer): void {
  const legend = byId("streams");
  legend.hidden = !viewer.options.streams || viewer.measure !== null;
  if (legend.hidden) return;
  const streams = [...new Set(viewer.graph.nodes.map((node) => node.stream ?? 0))].sort((a, b) => a - b);
  const tags = streams.map((stream) => {
    const tag = element("span", "tag", stream < 0 ? "no stream" : `stream ${stream}`);
    tag.style.background = streamColour(stream);
    return tag;
  });
  legend.replaceChildren(...tags);
}

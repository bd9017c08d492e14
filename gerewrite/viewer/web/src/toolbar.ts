// The buttons along the top.

import { byId, element } from "./dom";
import { streamColour } from "./drawing";
import { exportImage } from "./exporting";
import type { Viewer } from "./viewer";

export function watchToolbar(viewer: Viewer): void {
  const on = (id: string, action: () => void) => byId(id).addEventListener("click", action);
  const toggle = (id: string, action: (pressed: boolean) => void) =>
    on(id, () => {
      const pressed = byId(id).ariaPressed !== "true";
      byId(id).ariaPressed = String(pressed);
      action(pressed);
    });
  toggle("show-changes", (pressed) => viewer.setOption("changes", pressed));
  toggle("show-constants", (pressed) => viewer.setOption("constants", pressed));
  toggle("by-stream", (pressed) => viewer.setOption("streams", pressed));
  toggle("dark", (pressed) => {
    document.documentElement.dataset.theme = pressed ? "dark" : "light";
  });
  on("fold-all", () => viewer.unfoldAll(false));
  on("unfold-all", () => viewer.unfoldAll(true));
  on("zoom-in", () => viewer.camera.zoomBy(1.25));
  on("zoom-out", () => viewer.camera.zoomBy(0.8));
  on("fit", () => viewer.camera.fit());
  on("export-svg", () => exportImage(viewer, "svg"));
  on("export-png", () => exportImage(viewer, "png"));
  on("help", () => byId<HTMLDialogElement>("about").showModal());
  on("graph", () => viewer.select(null));
  if (matchMedia("(prefers-color-scheme: dark)").matches) byId("dark").click();

  viewer.addEventListener("select", () => {
    const legend = byId("streams");
    legend.hidden = !viewer.options.streams;
    const streams = legend.hidden ? [] : [...new Set(viewer.graph.nodes.map((node) => node.stream ?? 0))];
    const tags = streams
      .sort((a, b) => a - b)
      .map((stream) => {
        const tag = element("span", "tag", stream < 0 ? "no stream" : `stream ${stream}`);
        tag.style.background = streamColour(stream);
        return tag;
      });
    legend.replaceChildren(...tags);
  });
}

// Saves the graph, as it is laid out, as an image.

import { byId, element } from "./dom";
import type { Viewer } from "./viewer";

/** Browsers refuse larger canvases. */
const MAX_SIDE = 16000;
const MAX_AREA = 1e8;

export async function exportImage(viewer: Viewer, format: "svg" | "png"): Promise<void> {
  const [width, height] = [Math.ceil(viewer.scene.width) || 1, Math.ceil(viewer.scene.height) || 1];
  const svg = byId("graph").cloneNode(true) as SVGSVGElement;
  const style = document.createElementNS(svg.namespaceURI, "style");
  style.textContent = byId("style").textContent;
  svg.prepend(style);
  svg.querySelector("#scene")?.removeAttribute("transform");
  svg.setAttribute("data-theme", document.documentElement.dataset.theme ?? "light");
  for (const [name, value] of Object.entries({ width, height, viewBox: `0 0 ${width} ${height}` })) {
    svg.setAttribute(name, String(value));
  }
  // XML has no place for control characters.
  const text = new XMLSerializer().serializeToString(svg).replace(/\p{Cc}/gu, " ");
  let blob: Blob | null = new Blob([text], { type: "image/svg+xml" });
  if (format === "png") {
    const image = new Image();
    image.src = `data:image/svg+xml,${encodeURIComponent(text)}`;
    await image.decode();
    const scale = Math.min(2, MAX_SIDE / Math.max(width, height), Math.sqrt(MAX_AREA / (width * height)));
    const canvas = Object.assign(element("canvas", ""), { width: width * scale, height: height * scale });
    canvas.getContext("2d")?.drawImage(image, 0, 0, canvas.width, canvas.height);
    blob = await new Promise((resolve) => canvas.toBlob(resolve));
  }
  if (blob) {
    const download = `${viewer.index.title.replace(/[^\p{L}\p{N}._-]+/gu, "_")}.${format}`;
    Object.assign(element("a", ""), { href: URL.createObjectURL(blob), download }).click();
  }
}

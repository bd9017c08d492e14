// Saves the graph, as it is laid out, as an image.

import type { Area } from "./camera";
import { element } from "./dom";
import { notify } from "./notice";
import { pictureOf } from "./picture";
import type { Viewer } from "./viewer";

/** Browsers refuse larger canvases. librsvg and other programs draw an SVG on one, at the size that it states. */
const MAX_SIDE = 16000;
const MAX_AREA = 1e8;
/** Pixels of a PNG to one of the screen. */
const DENSITY = 2;

export function saveSvg(viewer: Viewer): void {
  const area = viewer.sceneArea;
  const picture = pictureOf(area, { scale: Math.min(1, largestScale(area)), detail: "full", thinnest: 0 });
  download(viewer, new Blob([picture], { type: "image/svg+xml" }), "svg");
}

export async function savePng(viewer: Viewer): Promise<void> {
  const area = viewer.sceneArea;
  const scale = Math.min(DENSITY, largestScale(area));
  if (scale < 1) {
    const share = `${Math.max(Math.floor(scale * 100), 1)}%`;
    notify("warning", `The graph is too large for a PNG, so it is shrunk to ${share}. Save the view, or an SVG.`);
  }
  await rasterise(viewer, pictureOf(area, { scale, detail: "full", thinnest: 1 }));
}

export async function saveView(viewer: Viewer): Promise<void> {
  const { area, scale } = viewer.camera.view;
  await rasterise(viewer, pictureOf(area, { scale: scale * DENSITY, detail: "as seen", thinnest: DENSITY }));
}

function largestScale({ width, height }: Area): number {
  return Math.min(MAX_SIDE / Math.max(width, height), Math.sqrt(MAX_AREA / (width * height)));
}

async function rasterise(viewer: Viewer, picture: string): Promise<void> {
  const image = new Image();
  image.src = `data:image/svg+xml,${encodeURIComponent(picture)}`;
  await image.decode();
  const canvas = Object.assign(element("canvas", ""), { width: image.width, height: image.height });
  canvas.getContext("2d")?.drawImage(image, 0, 0);
  const blob = await new Promise<Blob | null>((resolve) => canvas.toBlob(resolve));
  if (blob) download(viewer, blob, "png");
  else notify("warning", "The browser could not make the PNG. Save the view, or an SVG.");
}

function download(viewer: Viewer, blob: Blob, suffix: string): void {
  const name = `${viewer.index.title.replace(/[^\p{L}\p{N}._-]+/gu, "_")}.${suffix}`;
  Object.assign(element("a", ""), { href: URL.createObjectURL(blob), download: name }).click();
}

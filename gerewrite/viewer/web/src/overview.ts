// The small picture of the whole graph, with an outline around what is in view.

import type { Area } from "./camera";
import { byId } from "./dom";
import { heatOf } from "./measures";
import type { Point, Scene } from "./scene";

const LARGEST_SCALE = 0.3;
/** A long, thin graph is drawn up to this many times thicker than it is. */
const STRETCH = 8;
const SMALLEST_OUTLINE = 6;

export class Overview {
  private readonly panel = byId("overview");
  /** From the scene to the panel. */
  private scale = { x: 1, y: 1 };
  private origin = { x: 0, y: 0 };

  constructor(onDrag: (point: Point) => void) {
    for (const type of ["pointerdown", "pointermove"] as const) {
      this.panel.addEventListener(type, (event) => {
        if (!event.buttons) return;
        const { left, top } = this.panel.getBoundingClientRect();
        const { scale, origin } = this;
        onDrag({ x: (event.clientX - left - origin.x) / scale.x, y: (event.clientY - top - origin.y) / scale.y });
      });
    }
  }

  /** The panel's top left corner, in the view. */
  get corner(): Point {
    return { x: this.panel.offsetLeft, y: this.panel.offsetTop };
  }

  draw(scene: Scene): void {
    this.panel.classList.toggle("wide", scene.width > scene.height);
    const { clientWidth, clientHeight } = this.panel;
    const fitting = {
      x: Math.min(clientWidth / scene.width, LARGEST_SCALE),
      y: Math.min(clientHeight / scene.height, LARGEST_SCALE),
    };
    const thickest = Math.max(STRETCH * Math.min(fitting.x, fitting.y), 0.03);
    const [x, y] = [Math.min(fitting.x, thickest), Math.min(fitting.y, thickest)];
    this.scale = { x, y };
    this.origin = { x: (clientWidth - x * scene.width) / 2, y: (clientHeight - y * scene.height) / 2 };

    const canvas = byId<HTMLCanvasElement>("overview canvas");
    Object.assign(canvas, { width: clientWidth * devicePixelRatio, height: clientHeight * devicePixelRatio });
    const context = canvas.getContext("2d");
    if (!context) return;
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(this.origin.x, this.origin.y);
    context.strokeStyle = "#8891a055";
    for (const { points } of scene.edges) {
      for (const [index, point] of points.entries()) context[index ? "lineTo" : "moveTo"](point.x * x, point.y * y);
    }
    context.stroke();
    const style = getComputedStyle(this.panel);
    for (const box of scene.boxes.values()) {
      const [width, height] = [Math.max(box.width * x, 1), Math.max(box.height * y, 1)];
      const colour = scene.thresholds ? heatOf(box.figure, scene.thresholds) : (box.status ?? "edge");
      context.fillStyle = style.getPropertyValue(`--${colour}`);
      context.fillRect(box.x * x - width / 2, box.y * y - height / 2, width, height);
    }
  }

  outline(area: Area): void {
    const { scale, origin, panel } = this;
    const [left, width] = clamped(origin.x + area.x * scale.x, area.width * scale.x, panel.clientWidth);
    const [top, height] = clamped(origin.y + area.y * scale.y, area.height * scale.y, panel.clientHeight);
    const style = { left: `${left}px`, top: `${top}px`, width: `${width}px`, height: `${height}px` };
    Object.assign(byId("viewport").style, style);
  }
}

/** The part of a span that is between 0 and `limit`. It never vanishes. */
function clamped(start: number, length: number, limit: number): [start: number, length: number] {
  const first = Math.min(Math.max(start, 0), limit - SMALLEST_OUTLINE);
  const last = Math.min(start + length, limit);
  return [first, Math.max(last - first, SMALLEST_OUTLINE)];
}

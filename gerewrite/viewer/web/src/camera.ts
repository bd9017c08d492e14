// Scrolling and zooming.

import { select } from "d3-selection";
import { type ZoomTransform, zoom, zoomIdentity } from "d3-zoom";
import { suitDistance } from "./distance";
import { byId } from "./dom";
import { Overview } from "./overview";
import type { Point, Scene } from "./scene";

/** A rectangle of the scene, from its top left corner. */
export type Area = Point & { width: number; height: number };

/** A graph opens whole if that takes no smaller a scale than the first, and else at the second. */
const LEGIBLE = 0.6;
export const COMFORTABLE = 0.9;
const SMALLEST = 0.02;
const PADDING = 16;

export class Camera {
  private readonly svg = byId<SVGSVGElement>("graph");
  private readonly overview = new Overview((point) => this.centre(point));
  private readonly behaviour = zoom<SVGSVGElement, unknown>();
  private transform = zoomIdentity;
  private size = { width: 1, height: 1 };

  constructor() {
    this.behaviour
      .scaleExtent([SMALLEST, 4])
      .clickDistance(4)
      .filter((event) => (event.type === "wheel" ? event.ctrlKey || event.metaKey : !event.button))
      .wheelDelta((event: WheelEvent) => -Math.sign(event.deltaY) * Math.min(Math.abs(event.deltaY) / 60, 0.3))
      .on("zoom", (event) => this.moved(event.transform));
    select(this.svg).call(this.behaviour).on("dblclick.zoom", null);
    this.svg.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    new ResizeObserver(() => this.moved(this.transform)).observe(this.svg);
  }

  get view(): { area: Area; scale: number } {
    const { x, y, k } = this.transform;
    const area = { x: -x / k, y: -y / k, width: this.svg.clientWidth / k, height: this.svg.clientHeight / k };
    return { area, scale: k };
  }

  show(scene: Scene): void {
    this.size = { width: scene.width, height: scene.height };
    this.overview.draw(scene);
    this.moved(this.transform);
  }

  /** Show all of the graph. */
  fit(): void {
    this.look({ x: this.size.width / 2, y: this.size.height / 2 }, this.fittingScale());
  }

  /** Show all of the graph if it stays legible, and else as much as fits around `first`. */
  fitLegibly(first: Point): void {
    if (this.fittingScale() >= LEGIBLE) {
      this.fit();
      return;
    }
    const x = middleOf(first.x, this.svg.clientWidth / COMFORTABLE, this.size.width);
    const y = middleOf(first.y, this.svg.clientHeight / COMFORTABLE, this.size.height);
    this.look({ x, y }, COMFORTABLE);
  }

  /** Show all of an area. */
  frame(area: Area): void {
    const room = this.roomFor(area);
    const k = Math.max(scaleIn(room, area), SMALLEST);
    this.set(room.x / 2 - (area.x + area.width / 2) * k, room.y / 2 - (area.y + area.height / 2) * k, k);
  }

  framingScale(area: Area): number {
    return scaleIn(this.roomFor(area), area);
  }

  centre(point: Point, least = 0): void {
    this.look(point, Math.max(this.transform.k, least));
  }

  /** Move only if the point is not well inside the view. */
  keepInView(point: Point): void {
    const [x, y] = this.transform.apply([point.x, point.y]);
    if (Math.min(x, y, this.svg.clientWidth - x, this.svg.clientHeight - y) < 80) this.centre(point);
  }

  zoomBy(factor: number): void {
    select(this.svg).call(this.behaviour.scaleBy, factor);
  }

  /** The far corner of the room beside the overview or of that above it, whichever suits an area better. */
  private roomFor(area: Area): Point {
    const { corner } = this.overview;
    const beside = { x: corner.x, y: this.svg.clientHeight };
    const above = { x: this.svg.clientWidth, y: corner.y };
    return scaleIn(above, area) > scaleIn(beside, area) ? above : beside;
  }

  private fittingScale(): number {
    return Math.min(this.svg.clientWidth / this.size.width, this.svg.clientHeight / this.size.height, 1.2);
  }

  private look(point: Point, k: number): void {
    this.set(this.svg.clientWidth / 2 - point.x * k, this.svg.clientHeight / 2 - point.y * k, k);
  }

  private set(x: number, y: number, k: number): void {
    select(this.svg).call(this.behaviour.transform, zoomIdentity.translate(x, y).scale(k));
  }

  private wheel(event: WheelEvent): void {
    event.preventDefault();
    if (event.ctrlKey || event.metaKey) return;
    const unit = event.deltaMode ? 30 : 1;
    const [right, down] = event.shiftKey && !event.deltaX ? [event.deltaY, 0] : [event.deltaX, event.deltaY];
    this.set(this.transform.x - right * unit, this.transform.y - down * unit, this.transform.k);
  }

  private moved(transform: ZoomTransform): void {
    this.transform = transform;
    byId("scene").setAttribute("transform", transform.toString());
    suitDistance(transform.k);
    this.overview.outline(this.view.area);
  }
}

function scaleIn(room: Point, { width, height }: Area): number {
  return Math.min((room.x - 2 * PADDING) / width, (room.y - 2 * PADDING) / height, 1);
}

/** The middle of a window that is as near to `wanted` as it can be without leaving the whole. */
function middleOf(wanted: number, window: number, whole: number): number {
  if (window >= whole) return whole / 2;
  return Math.min(Math.max(wanted, window / 2), whole - window / 2);
}

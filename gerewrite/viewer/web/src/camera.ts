// Scrolling and zooming, and the overview that shows where the view is.

import { select } from "d3-selection";
import { type ZoomTransform, zoom, zoomIdentity } from "d3-zoom";
import { byId } from "./dom";
import type { Point, Scene } from "./scene";

export class Camera {
  private readonly svg = byId<SVGSVGElement>("graph");
  private readonly overview = byId("overview");
  private readonly behaviour = zoom<SVGSVGElement, unknown>();
  private transform = zoomIdentity;
  private size = { width: 1, height: 1 };
  /** From the scene to the overview. A tall graph is drawn wider there than it is. */
  private scale = { x: 1, y: 1, left: 0, top: 0 };

  constructor() {
    this.behaviour
      .scaleExtent([0.02, 4])
      .clickDistance(4)
      .filter((event) => (event.type === "wheel" ? event.ctrlKey || event.metaKey : !event.button))
      .wheelDelta((event: WheelEvent) => -Math.sign(event.deltaY) * Math.min(Math.abs(event.deltaY) / 60, 0.3))
      .on("zoom", (event) => this.moved(event.transform));
    select(this.svg).call(this.behaviour).on("dblclick.zoom", null);
    this.svg.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    for (const type of ["pointerdown", "pointermove"] as const) {
      this.overview.addEventListener(type, (event) => {
        const { left, top } = this.overview.getBoundingClientRect();
        const { x, y, ...origin } = this.scale;
        if (event.buttons)
          this.centre({ x: (event.clientX - left - origin.left) / x, y: (event.clientY - top - origin.top) / y });
      });
    }
    new ResizeObserver(() => this.moved(this.transform)).observe(this.svg);
  }

  show(scene: Scene): void {
    this.size = { width: scene.width || 1, height: scene.height || 1 };
    const [canvas, { clientWidth, clientHeight }] = [this.overview.querySelector("canvas"), this.overview];
    const context = canvas?.getContext("2d");
    if (!canvas || !context) return;
    const y = Math.min(clientHeight / this.size.height, (8 * clientWidth) / this.size.width, 0.3);
    const x = Math.min(clientWidth / this.size.width, Math.max(8 * y, 0.03), 0.3);
    this.scale = {
      x,
      y,
      left: (clientWidth - x * this.size.width) / 2,
      top: (clientHeight - y * this.size.height) / 2,
    };
    Object.assign(canvas, { width: clientWidth * devicePixelRatio, height: clientHeight * devicePixelRatio });
    context.scale(devicePixelRatio, devicePixelRatio);
    context.translate(this.scale.left, this.scale.top);
    context.strokeStyle = "#8891a055";
    for (const { from, to } of scene.edges) {
      context.moveTo(from.x * x, from.y * y);
      context.lineTo(to.x * x, to.y * y);
    }
    context.stroke();
    const style = getComputedStyle(this.overview);
    for (const box of scene.boxes.values()) {
      context.fillStyle = style.getPropertyValue(`--${box.status ?? "faint"}`);
      context.fillRect(
        (box.x - box.width / 2) * x,
        (box.y - box.height / 2) * y,
        Math.max(box.width * x, 2),
        Math.max(box.height * y, 1),
      );
    }
    this.moved(this.transform);
  }

  /** Show all of the graph; or with `readable`, as much from `first` down as stays legible. */
  fit(readable = false, first?: Point): void {
    const { clientWidth, clientHeight } = this.svg;
    const whole = Math.min(clientWidth / this.size.width, clientHeight / this.size.height, 1.2);
    const k = readable && whole < 0.7 ? 0.9 : whole;
    const middle = first && this.size.width * k > clientWidth ? first.x : this.size.width / 2;
    this.set(clientWidth / 2 - middle * k, Math.max((clientHeight - this.size.height * k) / 2, 0), k);
  }

  centre(point: Point, least = 0): void {
    const k = Math.max(this.transform.k, least);
    this.set(this.svg.clientWidth / 2 - point.x * k, this.svg.clientHeight / 2 - point.y * k, k);
  }

  /** Move only if the point is not well inside the view. */
  keepInView(point: Point): void {
    const [x, y] = this.transform.apply([point.x, point.y]);
    if (Math.min(x, y, this.svg.clientWidth - x, this.svg.clientHeight - y) < 80) this.centre(point);
  }

  zoomBy(factor: number): void {
    select(this.svg).call(this.behaviour.scaleBy, factor);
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
    const { x, y, left, top } = this.scale;
    const { clientWidth, clientHeight } = this.overview;
    const within = (value: number, limit: number) => Math.min(Math.max(value, 0), limit);
    const [x0, y0] = transform.invert([0, 0]);
    const [x1, y1] = transform.invert([this.svg.clientWidth, this.svg.clientHeight]);
    const start = { x: within(left + x0 * x, clientWidth - 6), y: within(top + y0 * y, clientHeight - 6) };
    Object.assign(byId("viewport").style, {
      left: `${start.x}px`,
      top: `${start.y}px`,
      width: `${Math.max(within(left + x1 * x, clientWidth) - start.x, 6)}px`,
      height: `${Math.max(within(top + y1 * y, clientHeight) - start.y, 6)}px`,
    });
  }
}

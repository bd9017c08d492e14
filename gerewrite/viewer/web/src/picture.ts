// The graph as an SVG file that stands alone. Few programs but browsers know CSS variables, so it has no CSS at all.

import type { Area } from "./camera";
import { byId } from "./dom";

const PAINT = ["fill", "stroke", "stroke-width", "stroke-opacity", "stroke-dasharray", "fill-opacity", "opacity"];
const PROPERTIES: Record<string, string[]> = {
  rect: PAINT,
  path: [...PAINT, "marker-end"],
  text: ["fill", "font-size", "font-style", "font-weight", "text-anchor", "text-decoration-line"],
};
const UNSTATED = ["none", "1", "400", "normal", "start"];

export interface Look {
  /** Pixels to a unit of the scene. */
  scale: number;
  /** In full, or as it is seen at the present distance. */
  detail: "full" | "as seen";
  /** No edge is thinner than this many pixels, or it would vanish from a picture that is shrunk. */
  thinnest: number;
}

export function pictureOf(area: Area, { scale, detail, thinnest }: Look): string {
  const graph = byId<SVGSVGElement>("graph");
  const { classList } = byId("scene");
  const isDistant = classList.contains("distant");
  classList.toggle("distant", isDistant && detail === "as seen");
  const copy = graph.cloneNode(true) as SVGSVGElement;
  const originals = graph.querySelectorAll("*");
  for (const [index, each] of copy.querySelectorAll("*").entries()) {
    stateStyle(each, getComputedStyle(originals.item(index)));
  }
  classList.toggle("distant", isDistant);
  for (const line of copy.querySelectorAll(".edge, .opened rect, .selected .outline")) {
    const width = Number(line.getAttribute("stroke-width") ?? 1);
    line.setAttribute("stroke-width", String(Math.max(width, thinnest / scale)));
  }
  for (const outline of copy.querySelectorAll(".outline:not([stroke])")) outline.remove();
  if (detail === "full") copy.querySelector(".far")?.remove();
  copy.querySelector("#scene")?.removeAttribute("transform");

  const { x, y, width, height } = area;
  const { backgroundColor, fontFamily } = getComputedStyle(graph);
  const background = document.createElementNS(graph.namespaceURI, "rect");
  setAttributes(background, { x, y, width, height, fill: backgroundColor });
  copy.prepend(background);
  for (const name of ["tabindex", "role"]) copy.removeAttribute(name);
  setAttributes(copy, {
    width: Math.ceil(width * scale),
    height: Math.ceil(height * scale),
    viewBox: `${x} ${y} ${width} ${height}`,
    "font-family": fontFamily,
  });
  // XML has no place for control characters, or for half of a character that was clipped.
  return new XMLSerializer().serializeToString(copy).replace(/[\p{Cc}\p{Cs}\uFFFE\uFFFF]/gu, " ");
}

function stateStyle(element: Element, style: CSSStyleDeclaration): void {
  element.removeAttribute("style");
  if (style.visibility === "hidden") element.setAttribute("visibility", "hidden");
  for (const property of PROPERTIES[element.tagName] ?? []) {
    const value = style.getPropertyValue(property).replace(/px|"/g, "");
    // Only a fill is black where it is not stated.
    if (property === "fill" || !UNSTATED.includes(value)) element.setAttribute(property.replace(/-line$/, ""), value);
  }
}

function setAttributes(element: Element, attributes: Record<string, string | number>): void {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
}

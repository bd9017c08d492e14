// From afar the lines of a box cannot be read. Then each box is covered with its title alone, as large as fits.

import { select } from "d3-selection";
import { byId } from "./dom";
import type { Box } from "./scene";
import { textWidth } from "./text";

/** Below this scale, the titles take over. */
const NEAR = 0.55;
const LARGEST_FONT = { node: 28, fold: 52 };
const INSET = 8;

export function suitDistance(scale: number): void {
  const scene = byId<SVGGElement>("scene");
  const isFar = scale < NEAR;
  const covers = scene.querySelector(":scope > .far");
  scene.classList.toggle("distant", isFar);
  if (!isFar) covers?.remove();
  else if (!covers) cover(scene);
}

function cover(scene: SVGGElement): void {
  const layer = select(scene).append("g").attr("class", "far");
  const nodes = select(scene).selectAll<SVGGElement, Box>(".node");
  // All colours are read before anything is added, or the browser would work out the styles again for each.
  const paints = nodes.nodes().map((node) => ({ fill: fillOf(node, ".head"), ink: fillOf(node, ".type") }));
  const covers = layer.selectAll("g").data(nodes.data()).join("g");
  covers
    .append("rect")
    .attr("class", (box) => ["cover", box.node ? "" : "folded", box.status && `is-${box.status}`].join(" "))
    .attr("x", (box) => box.x - box.width / 2)
    .attr("y", (box) => box.y - box.height / 2)
    .attr("width", (box) => box.width)
    .attr("height", (box) => box.height)
    .attr("rx", 6)
    .attr("fill", (_, index) => paints[index]?.fill ?? null);
  covers
    .append("text")
    .attr("x", (box) => box.x)
    .attr("y", (box) => box.y + 0.35 * fontSize(box))
    .attr("font-size", fontSize)
    .attr("fill", (_, index) => paints[index]?.ink ?? null)
    .text(titleOf);
}

function fillOf(node: Element, part: string): string {
  return getComputedStyle(node.querySelector(part) ?? node).fill;
}

/** Of a scope's path, the last two parts tell it from its neighbours. */
function titleOf({ item, title }: Box): string {
  return typeof item === "number" ? title : item.name.split("/").slice(-2).join("/");
}

function fontSize(box: Box): number {
  const fitting = (12 * (box.width - 2 * INSET)) / textWidth(titleOf(box), "600 12px");
  return Math.min(fitting, 0.62 * box.height, box.node ? LARGEST_FONT.node : LARGEST_FONT.fold);
}

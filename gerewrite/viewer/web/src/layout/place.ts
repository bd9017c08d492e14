// Gives the boxes and edges of a scene their places.

import { groupBy } from "../collections";
import { at } from "../data";
import type { Edge, Point, Scene } from "../scene";
import { type Block, type Bundle, bottom, type Size, top } from "./geometry";
import { packsOf } from "./packs";
import { arrange } from "./ranks";

const MARGIN = 40;
/** The width of a screen, to its height. */
const SCREEN = 1.4;
/** How far apart the edges of a bundle leave and arrive. */
const STRAND = 10;

/** A horizontal layout is a vertical one of boxes on their sides, mirrored in the diagonal. */
export function place(scene: Scene, isHorizontal: boolean): void {
  const turned = ({ width, height }: Size) => (isHorizontal ? { width: height, height: width } : { width, height });
  const boxes = [...scene.boxes.values()];
  for (const box of boxes) Object.assign(box, turned(box));
  const bundles = bundlesOf(scene.edges, turned);

  const packs = packsOf(boxes, bundles, isHorizontal ? 1 / SCREEN : SCREEN);
  const packed = new Set<Block>(packs.flatMap((pack) => pack.blocks));
  const looseBoxes = boxes.filter((box) => !packed.has(box));
  const looseBundles = bundles.filter(({ from, to }) => !packed.has(from) && !packed.has(to));
  const size = arrange([...looseBoxes, ...packs], [...looseBundles, ...packs.flatMap((pack) => pack.trunks)]);
  for (const pack of packs) pack.unpack();
  for (const bundle of bundles) spread(bundle);

  const final = ({ x, y }: Point) =>
    isHorizontal ? { x: y + MARGIN, y: x + MARGIN } : { x: x + MARGIN, y: y + MARGIN };
  for (const box of boxes) Object.assign(box, final(box), turned(box));
  for (const edge of scene.edges) {
    edge.points = edge.points.map(final);
    edge.labelAt &&= final(edge.labelAt);
  }
  Object.assign(scene, turned({ width: size.width + 2 * MARGIN, height: size.height + 2 * MARGIN }));
}

function bundlesOf(edges: Edge[], turned: (size: Size) => Size): Bundle[] {
  const bySource = [...groupBy(edges, (edge) => edge.from).values()];
  const byEnds = bySource.flatMap((own) => [...groupBy(own, (edge) => edge.to).values()]);
  return byEnds.map((own) => {
    const { from, to } = at(own, 0);
    const width = Math.max(...own.map((edge) => edge.labelWidth));
    const label = width ? turned({ width: width + 4, height: 14 }) : { width: STRAND, height: 8 };
    return { from, to, edges: own, label, points: [] };
  });
}

/** Give each edge of a bundle a way of its own, side by side. */
function spread({ from, to, edges, label, points, labelAt }: Bundle): void {
  for (const [number, edge] of edges.entries()) {
    const offset = number - (edges.length - 1) / 2;
    if (!labelAt) {
      edge.points = points.map(({ x, y }) => ({ x, y: y + (offset * STRAND) / 2 }));
      continue;
    }
    const beside = ({ x, y }: Point) => ({ x: x + offset * label.width, y });
    edge.labelAt = beside(labelAt);
    edge.points = points.map(beside);
    if (edges.length > 1 && from.y < to.y) {
      edge.points[0] = { x: from.x + offset * STRAND, y: bottom(from) };
      edge.points[points.length - 1] = { x: to.x + offset * STRAND, y: top(to) };
    }
  }
}

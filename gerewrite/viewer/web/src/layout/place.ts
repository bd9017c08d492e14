// Gives the boxes and edges of a scene their places.

import { groupBy } from "../collections";
import { at } from "../data";
import type { Edge, Outline, Point, Scene } from "../scene";
import type { Block, Bundle, Size } from "./geometry";
import { type Pack, packsOf } from "./packs";
import { arrange, type Nesting } from "./ranks";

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
  const trunks = packs.flatMap((pack) => pack.trunks);
  scene.outlines = scene.outlines.filter((outline) => !packs.some((pack) => cuts(outline, pack)));
  const nesting = nestingOf(scene.outlines, [...looseBoxes, ...packs], packs);
  const size = arrange([...looseBoxes, ...packs], [...looseBundles, ...trunks], nesting);
  for (const pack of packs) pack.unpack();
  for (const bundle of bundles) spread(bundle);

  const final = ({ x, y }: Point) =>
    isHorizontal ? { x: y + MARGIN, y: x + MARGIN } : { x: x + MARGIN, y: y + MARGIN };
  for (const block of [...boxes, ...scene.outlines]) Object.assign(block, final(block), turned(block));
  for (const edge of scene.edges) {
    edge.points = edge.points.map(final);
    edge.labelAt &&= final(edge.labelAt);
  }
  Object.assign(scene, turned({ width: size.width + 2 * MARGIN, height: size.height + 2 * MARGIN }));
}

/** A pack is placed as one block, so no outline can go round a part of it. */
function cuts({ boxes }: Outline, pack: Pack): boolean {
  return new Set(pack.blocks.map((block) => boxes.has(block))).size > 1;
}

/** Of outlines that nest, the outer comes first, so the last that holds a block is directly around it. */
function nestingOf(outlines: Outline[], blocks: Block[], packs: Pack[]): Nesting {
  const samples = new Map<Block, Block | undefined>(packs.map((pack) => [pack, pack.blocks[0]]));
  const nesting: Nesting = new Map();
  for (const outline of outlines) {
    for (const block of blocks.filter((each) => outline.boxes.has(samples.get(each) ?? each))) {
      const outer = nesting.get(block);
      if (outer) nesting.set(outline, outer);
      nesting.set(block, outline);
    }
  }
  return nesting;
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
function spread({ edges, label, points, labelAt }: Bundle): void {
  for (const [number, edge] of edges.entries()) {
    const offset = number - (edges.length - 1) / 2;
    if (!labelAt) {
      edge.points = points.map(({ x, y }) => ({ x, y: y + (offset * STRAND) / 2 }));
      continue;
    }
    // Only beside the labels is there room to part by their width.
    edge.labelAt = { x: labelAt.x + offset * label.width, y: labelAt.y };
    edge.points = points.map(({ x, y }) => ({ x: x + offset * (y === labelAt.y ? label.width : STRAND / 2), y }));
  }
}

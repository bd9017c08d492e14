// Leads the edges that dagre has placed past the blocks. Dagre keeps a point free for an edge in each rank, but its
// line from one point to the next may cut through a neighbour. So an edge crosses each rank straight, and bends only
// between ranks.

import { groupBy } from "../collections";
import { at } from "../data";
import type { Point } from "../scene";
import { type Block, type Bundle, bottom, left, right, top } from "./geometry";

/** A spline lies between its nearest four points. Three in a row, this far apart, keep it from cutting a corner. */
const STEP = 4;
/** Edges meet a block no nearer than this to a corner, and if there is room, to each other. */
const INSET = 12;

type Span = [top: number, bottom: number];

export function routeThroughRanks(bundles: Bundle[], blocks: Block[]): void {
  const ranks = new Map<number, Span>();
  for (const [y, own] of groupBy(blocks, (block) => block.y)) {
    ranks.set(y, [Math.min(...own.map(top)), Math.max(...own.map(bottom))]);
  }
  // An edge that closes a cycle runs upwards, and stays as dagre has it.
  const downward = bundles.filter(({ from, to }) => from.y < to.y);
  const exits = meetings(downward, "from", ({ points }) => at(points, 1).x);
  const entries = meetings(downward, "to", ({ points }) => at(points, points.length - 2).x);
  for (const bundle of downward) {
    const { from, to, points } = bundle;
    const [exit, entry] = [exits.get(bundle) ?? from.x, entries.get(bundle) ?? to.x];
    const between = points.slice(1, -1).flatMap((point) => {
      const rank = ranks.get(point.y);
      return rank ? [...approach(point.x, rank[0]), ...departure(point.x, rank[1])] : [point];
    });
    bundle.points = [
      { x: exit, y: bottom(from) },
      ...departure(exit, ranks.get(from.y)?.[1] ?? from.y),
      ...between,
      // The arrow takes its direction from the last two points, so those must differ.
      ...approach(entry, ranks.get(to.y)?.[0] ?? to.y).filter(({ y }) => y < top(to) - 0.5),
      { x: entry, y: top(to) },
    ];
  }
}

/** Where each bundle meets the block at one of its ends: towards where it is heading, and apart from the others. */
function meetings(bundles: Bundle[], end: "from" | "to", headingOf: (bundle: Bundle) => number): Map<Bundle, number> {
  const found = new Map<Bundle, number>();
  for (const [block, own] of groupBy(bundles, (bundle) => bundle[end])) {
    const [first, last] = [left(block) + INSET, right(block) - INSET];
    const gap = Math.min(INSET, (last - first) / own.length);
    let least = first;
    for (const [number, bundle] of own.toSorted((a, b) => headingOf(a) - headingOf(b)).entries()) {
      const most = last - gap * (own.length - 1 - number);
      const x = Math.min(Math.max(headingOf(bundle), least), most);
      found.set(bundle, x);
      least = x + gap;
    }
  }
  return found;
}

function approach(x: number, y: number): Point[] {
  return departure(x, y - 2 * STEP);
}

function departure(x: number, y: number): Point[] {
  return [0, 1, 2].map((steps) => ({ x, y: y + steps * STEP }));
}

// Routes edges round the side of the graph, where they pass behind no box.

import { groupBy } from "../collections";
import type { Point } from "../scene";
import { type Block, type Bundle, bottom, right, rounded, top } from "./geometry";

const LANES = 12;
const LANE_WIDTH = 9;
const CLEARANCE = 30;
/** How far from a rank an edge runs along it, and how far from a block's corner it meets the block. */
const INSET = 12;

/** The bundles of one source share a lane. Returns how far right the lanes reach. */
export function routeAside(bundles: Bundle[], blocks: Block[]): number {
  const ranks = groupBy(blocks, (block) => block.y);
  const rankOf = (block: Block) => ranks.get(block.y) ?? [block];
  const bySource = [...groupBy(bundles, (bundle) => bundle.from)];
  let reach = 0;
  for (const [number, [from, own]] of bySource.entries()) {
    const levels = [from.y, ...own.map(({ to }) => to.y)];
    const [first, last] = [Math.min(...levels), Math.max(...levels)];
    const passed = blocks.filter(({ y }) => first <= y && y <= last);
    const lane = Math.max(...passed.map(right)) + CLEARANCE + (number % LANES) * LANE_WIDTH;
    const start = wayTo(lane, from, rankOf(from), "below");
    for (const bundle of own) {
      const end = wayTo(lane, bundle.to, rankOf(bundle.to), "above").reverse();
      bundle.points = rounded([...start, ...end]);
    }
    reach = Math.max(reach, lane);
  }
  return reach;
}

/** The corners from a block to a lane: straight across, or along its rank if others are in the way. */
function wayTo(lane: number, block: Block, rank: Block[], side: "above" | "below"): Point[] {
  if (rank.every((other) => other.x <= block.x)) {
    return [
      { x: right(block), y: block.y },
      { x: lane, y: block.y },
    ];
  }
  const x = right(block) - INSET;
  const y = side === "above" ? Math.min(...rank.map(top)) - INSET : Math.max(...rank.map(bottom)) + INSET;
  return [
    { x, y: side === "above" ? top(block) : bottom(block) },
    { x, y },
    { x: lane, y },
  ];
}

// What the steps of the layout share. They all work from top to bottom.

import type { Edge, Point } from "../scene";

export interface Size {
  width: number;
  height: number;
}

/** A box, or a pack of boxes. Its point is its centre. */
export type Block = Point & Size;

/** All edges from one block to another. They are routed as one. */
export interface Bundle {
  from: Block;
  to: Block;
  edges: Edge[];
  /** The room that the label of each edge takes. */
  label: Size;
  points: Point[];
  labelAt?: Point;
}

export const top = (block: Block) => block.y - block.height / 2;
export const bottom = (block: Block) => block.y + block.height / 2;
export const left = (block: Block) => block.x - block.width / 2;
export const right = (block: Block) => block.x + block.width / 2;

const RADIUS = 14;

/** Points for a spline that runs straight from corner to corner, and is round only there. */
export function rounded(corners: Point[]): Point[] {
  return corners.flatMap((corner, index) => {
    const [before, after] = [corners[index - 1], corners[index + 1]];
    if (!before || !after) return [corner];
    return [...towards(corner, before).reverse(), corner, ...towards(corner, after)];
  });
}

/** Two points near `from`, on the way to `to`. With only one, a spline would bend all the way. */
function towards(from: Point, to: Point): Point[] {
  const share = Math.min(RADIUS / Math.hypot(to.x - from.x, to.y - from.y), 0.5);
  return [share / 2, share].map((each) => ({ x: from.x + (to.x - from.x) * each, y: from.y + (to.y - from.y) * each }));
}

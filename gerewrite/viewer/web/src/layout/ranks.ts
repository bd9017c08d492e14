// Puts blocks into ranks, with dagre. Edges that would crowd the picture go round the side.

import { Graph, layout } from "@dagrejs/dagre";
import { groupBy } from "../collections";
import { Wiring } from "../folding/wiring";
import type { Block, Bundle, Size } from "./geometry";
import { routeAside } from "./lanes";
import { routeThroughRanks } from "./routes";

/** Dagre's time follows the ranks that edges cross. Beyond this many, the longest edges go round the side. */
const MAX_SPAN = 1500;
/**
 * A block that feeds many ranks, as a mask feeds each layer, does so from one line at the side. Where its readers
 * have neighbours its branches must run past those, so it takes more.
 */
const FEWEST_ON_A_LINE = { alone: 4, amongOthers: 12 };

/** For a block or an outline, the outline that is directly around it. */
export type Nesting = Map<Block, Block>;

/** Place the blocks and their outlines, and route the bundles, from the origin on. Returns the room that they take. */
export function arrange(blocks: Block[], bundles: Bundle[], nesting: Nesting = new Map()): Size {
  const [only] = blocks;
  if (!only) return { width: 0, height: 0 };
  if (blocks.length === 1 && !nesting.size) {
    Object.assign(only, { x: only.width / 2, y: only.height / 2 });
    return { width: only.width, height: only.height };
  }
  const ranked = routable(blocks, bundles);
  const size = runDagre(blocks, [...ranked], nesting);
  routeThroughRanks([...ranked], blocks);
  const others = bundles.filter((bundle) => !ranked.has(bundle));
  const reach = routeAside(others, blocks);
  return { width: Math.max(size.width, reach), height: size.height };
}

function runDagre(blocks: Block[], bundles: Bundle[], nesting: Nesting): Size {
  const outlines = new Set(nesting.values());
  const ids = new Map([...blocks, ...outlines].map((block, index) => [block, String(index)]));
  const ends = ({ from, to }: Bundle) => [ids.get(from) ?? "", ids.get(to) ?? ""] as const;
  const graph = new Graph({ compound: nesting.size > 0 });
  graph.setGraph({ nodesep: 26, edgesep: 14, ranksep: 22 });
  for (const [{ width, height }, id] of ids) graph.setNode(id, { width, height });
  for (const [inner, outline] of nesting) graph.setParent(ids.get(inner) ?? "", ids.get(outline));
  for (const bundle of bundles) {
    const { width, height } = bundle.label;
    const room = { width: width * Math.max(bundle.edges.length, 1), height };
    graph.setEdge(...ends(bundle), { ...room, labelpos: "c", weight: weightOf(bundle) });
  }
  layout(graph);
  for (const [block, id] of ids) {
    const { x = 0, y = 0, width, height } = graph.node(id);
    Object.assign(block, { x, y, width, height });
  }
  for (const bundle of bundles) {
    const { points, x, y } = graph.edge(...ends(bundle));
    Object.assign(bundle, { points, labelAt: { x, y } });
  }
  const { width = 0, height = 0 } = graph.graph();
  return { width, height };
}

/** A new node belongs beside the last of those that it replaces, so its readers pull harder than all of its sources. */
function weightOf({ edges: [edge] }: Bundle): number {
  return edge?.from.status === "added" ? 1 + (edge.from.node?.ins.length ?? 0) : 1;
}

/** The bundles for dagre. Every block keeps its shortest way in and out, so that it stays in its rank. */
function routable(blocks: Block[], bundles: Bundle[]): Set<Bundle> {
  const joins = bundles.map(({ from, to }) => [from, to] as const);
  const depths = new Wiring(blocks, joins).depths();
  const depthOf = (block: Block) => depths.get(block) ?? 0;
  const spanOf = ({ from, to }: Bundle) => Math.abs(depthOf(to) - depthOf(from));
  const lines = sourcesOfLines(blocks, bundles, depthOf);
  const chosen = new Set<Bundle>();
  const [read, fed] = [new Set<Block>(), new Set<Block>()];
  let total = 0;
  for (const bundle of bundles.toSorted((a, b) => spanOf(a) - spanOf(b))) {
    const { from, to } = bundle;
    // Dagre moves a source down to its first reader.
    const span = depthOf(from) === 0 && !read.has(from) ? 1 : spanOf(bundle);
    const isNeeded = !fed.has(to) || (!read.has(from) && (span === 1 || lines.has(from)));
    const isAffordable = total + span <= MAX_SPAN && (span === 1 || !lines.has(from));
    if (isNeeded || isAffordable) {
      chosen.add(bundle);
      total += span;
      read.add(from);
      fed.add(to);
    }
  }
  return chosen;
}

function sourcesOfLines(blocks: Block[], bundles: Bundle[], depthOf: (block: Block) => number): Set<Block> {
  const ranks = groupBy(blocks, depthOf);
  const sources = new Set<Block>();
  for (const [from, own] of groupBy(bundles, (bundle) => bundle.from)) {
    const fed = [...new Set(own.map(({ to }) => depthOf(to)))];
    const alone = fed.filter((depth) => ranks.get(depth)?.length === 1);
    if (alone.length >= FEWEST_ON_A_LINE.alone || fed.length >= FEWEST_ON_A_LINE.amongOthers) sources.add(from);
  }
  return sources;
}

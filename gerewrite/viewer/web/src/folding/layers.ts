// Finds a model's layers by its structure alone.
//
// The trunk is the longest path through the graph. Where the types along it repeat, there are layers. They are cut
// apart where the fewest edges pass by, and each gets all that is computed for it alone.

import { best } from "../collections";
import { at, type Node } from "../data";
import { repeatsIn, type Stretch } from "./repeats";
import type { Wiring } from "./wiring";

export const FEWEST_LAYERS = 4;
/** A run of one or two types is a chain, and no stack of layers. */
const SHORTEST_PERIOD = 3;
const UNEVEN = 2.5;

/** The operators of each layer, in running order. */
export type Stack = number[][];

export function findLayers(nodes: Node[], wiring: Wiring<number>): Stack[] {
  const trunk = trunkOf(wiring);
  const types = trunk.map((index) => at(nodes, index).type);
  const stretches = repeatsIn(types, FEWEST_LAYERS - 1).filter(({ period }) => period >= SHORTEST_PERIOD);
  const bypasses = bypassesOf(trunk, wiring);
  const taken = new Set<number>();
  const stacks: Stack[] = [];
  for (const stretch of stretches.sort((a, b) => a.start - b.start)) {
    const cuts = cutsIn(stretch, bypasses).map((position) => at(trunk, position));
    // The trunk may join the first layer midway, coming from the mask.
    const entry = cutBefore(nodes, cuts);
    const found = evenOnes(between(entry === undefined ? cuts : [entry, ...cuts], nodes, wiring, taken));
    if (found.length < FEWEST_LAYERS) continue;
    stacks.push(found);
    for (const index of found.flat()) taken.add(index);
  }
  return stacks;
}

/** A piece of quite another size is no layer: it is the end of something else, or a whole branch feeds it. */
function evenOnes(stack: Stack): Stack {
  const sizes = stack.map((layer) => layer.length).sort((a, b) => a - b);
  const median = sizes[Math.floor(sizes.length / 2)] ?? 0;
  return stack.filter(({ length }) => median / UNEVEN <= length && length <= median * UNEVEN);
}

function trunkOf(wiring: Wiring<number>): number[] {
  const depths = wiring.depths();
  const depthOf = (index: number) => depths.get(index) ?? 0;
  const trunk: number[] = [];
  let last = best(wiring.items, depthOf);
  while (last !== undefined) {
    trunk.push(last);
    const depth = depthOf(last);
    last = wiring.sources(last).find((source) => depthOf(source) === depth - 1);
  }
  return trunk.reverse();
}

/** For each position on the trunk, how many paths leave the trunk before it and come back after it. */
function bypassesOf(trunk: number[], wiring: Wiring<number>): number[] {
  const positions = new Map(trunk.map((index, position) => [index, position]));
  const leftAt = new Map(positions);
  const steps = trunk.map(() => 0);
  for (const index of wiring.items) {
    const starts = wiring.sources(index).flatMap((source) => leftAt.get(source) ?? []);
    const end = positions.get(index);
    if (end === undefined) {
      const latest = best(starts, (start) => start);
      if (latest !== undefined) leftAt.set(index, latest);
      continue;
    }
    for (const start of starts.filter((each) => each + 1 < end)) {
      steps[start + 1] = at(steps, start + 1) + 1;
      steps[end] = at(steps, end) - 1;
    }
  }
  let passing = 0;
  return steps.map((step) => (passing += step));
}

/** Positions a period apart. Each but the first ends a layer. */
function cutsIn({ start, end, period }: Stretch, bypasses: number[]): number[] {
  // What follows the last layer often begins like another, so of equal places the latest is the true end.
  const candidates = Array.from({ length: period }, (_, back) => end - 1 - back);
  // Nothing passes the very end of a graph, so each place is judged by its like in the period before.
  const last = best(candidates, (position) => -at(bypasses, position - period)) ?? end - 1;
  const cuts = [];
  for (let position = last; position >= Math.max(start - 1, 0); position -= period) cuts.push(position);
  return cuts.reverse();
}

/** The node that is to the first cut what the first cut is to the second, by the shortest way between those. */
function cutBefore(nodes: Node[], cuts: number[]): number | undefined {
  const [first, second] = cuts;
  if (first === undefined || second === undefined) return undefined;
  const twins = new Map([[second, first]]);
  for (const [index, twin] of twins) {
    if (index === first) return twin;
    const [own, other] = [at(nodes, index), at(nodes, twin)];
    if (own.type !== other.type) continue;
    for (const [port, [source]] of own.ins.entries()) {
      const counterpart = other.ins[port]?.[0] ?? -1;
      if (source >= first && counterpart >= 0 && !twins.has(source)) twins.set(source, counterpart);
    }
  }
  return undefined;
}

/** The operators between each two cuts. What the first layer shares with others, and does not compute, belongs to none. */
function between(cuts: number[], nodes: Node[], wiring: Wiring<number>, taken: Set<number>): Stack {
  const OUTSIDE = -1;
  const entry = at(cuts, 0);
  // A mask is built from the shape of the first layer's input, and is no part of that layer.
  const fed = wiring.descendants(wiring.readers(entry).filter((reader) => at(nodes, reader).type !== "Shape"));
  const homes = new Map(cuts.map((cut, number) => [cut, number - 1]));
  const operators = wiring.items.filter((index) => at(nodes, index).kind === "op" && !taken.has(index));
  for (const index of operators.toReversed()) {
    const readers = new Set(wiring.readers(index).flatMap((reader) => homes.get(reader) ?? []));
    if (homes.has(index) || !readers.size) continue;
    const first = Math.min(...readers);
    const isShared = first === 0 && readers.size > 1 && !fed.has(index);
    homes.set(index, isShared ? OUTSIDE : first);
  }
  // Side results, such as a cache, stay with the layer that they come from.
  const afterwards = wiring.descendants([at(cuts, cuts.length - 1)]);
  for (const index of operators.filter((each) => !homes.has(each) && !afterwards.has(each))) {
    const sources = wiring.sources(index).map((source) => homes.get(source) ?? OUTSIDE);
    homes.set(index, best(sources, (home) => home) ?? OUTSIDE);
  }
  const layers = cuts.slice(1).map((): number[] => []);
  for (const index of operators) layers[homes.get(index) ?? OUTSIDE]?.push(index);
  return layers;
}

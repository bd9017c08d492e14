// A close-up shows a rewrite with only its neighbours. In a busy graph its nodes may lie screens apart.

import { at, type Node } from "./data";

/** A value may have hundreds of readers. */
const MAX_READERS = 12;

/** Those of the nodes on show that are members, or that a member reads or is read by. */
export function closeUpOf(nodes: Node[], shown: Set<number>, members: Set<number>): number[] {
  const sourcesOf = (index: number) => {
    const { ins, gone = [], after = [] } = at(nodes, index);
    return [...ins.map(([source]) => source), ...gone, ...after];
  };
  const others = [...shown].filter((index) => !members.has(index));
  const readers = others.filter((index) => sourcesOf(index).some((source) => members.has(source)));
  const near = new Set([...members, ...[...members].flatMap(sourcesOf), ...readers.slice(0, MAX_READERS)]);
  return [...shown].filter((index) => near.has(index));
}

// Finds the parts of a graph that run side by side.

import { groupBy } from "../collections";
import type { Wiring } from "./wiring";

/** An item with this many sources, or this many readers, is a hub. */
const HUB = 8;
/** A larger part is a graph in its own right. */
const LARGEST_PART = 60;

/**
 * Without its hubs, a graph falls into parts. Those that hang between the same hubs are parallel, and form a group.
 * Parts, and the items of each, keep the order of the wiring.
 */
export function parallelGroups<T>(wiring: Wiring<T>): T[][][] {
  const hubs = new Map<T, number>();
  for (const item of wiring.items) {
    if (Math.max(wiring.sources(item).length, wiring.readers(item).length) >= HUB) hubs.set(item, hubs.size);
  }
  const hubsAmong = (items: T[]) => [...new Set(items.flatMap((item) => hubs.get(item) ?? []))].sort();
  const parts = partsWithout(wiring, hubs).map((items) => ({
    items,
    above: hubsAmong(items.flatMap((item) => wiring.sources(item))),
    below: hubsAmong(items.flatMap((item) => wiring.readers(item))),
  }));
  // Parts that leave a folded scope and come back to it may well run one after the other.
  const parallel = parts.filter(
    ({ items, above, below }) => items.length <= LARGEST_PART && !above.some((hub) => below.includes(hub)),
  );
  const groups = groupBy(parallel, ({ above, below }) => `${above} ${below}`);
  return [...groups.values()].map((group) => group.map(({ items }) => items));
}

function partsWithout<T>(wiring: Wiring<T>, hubs: Map<T, number>): T[][] {
  const items = wiring.items.filter((item) => !hubs.has(item));
  const leaders = new Map<T, T>();
  for (const leader of items) {
    if (leaders.has(leader)) continue;
    const part = new Set([leader]);
    for (const item of part) {
      leaders.set(item, leader);
      for (const other of [...wiring.sources(item), ...wiring.readers(item)]) {
        if (!hubs.has(other)) part.add(other);
      }
    }
  }
  return [...groupBy(items, (item) => leaders.get(item)).values()];
}

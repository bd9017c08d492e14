// Which of the nodes on show are joined, by any kind of edge.

import { at, type Node } from "../data";

export class Wiring<T> {
  private readonly before = new Map<T, Set<T>>();
  private readonly after = new Map<T, Set<T>>();

  /** Joins to anything but `items` are left out. */
  constructor(
    readonly items: T[],
    joins: Iterable<readonly [from: T, to: T]>,
  ) {
    for (const item of items) {
      this.before.set(item, new Set());
      this.after.set(item, new Set());
    }
    for (const [from, to] of joins) {
      if (!this.after.has(from) || !this.before.has(to)) continue;
      this.after.get(from)?.add(to);
      this.before.get(to)?.add(from);
    }
  }

  sources(item: T): T[] {
    return [...(this.before.get(item) ?? [])];
  }

  readers(item: T): T[] {
    return [...(this.after.get(item) ?? [])];
  }

  reversed(): Wiring<T> {
    const joins = this.items.flatMap((item) => this.readers(item).map((reader) => [reader, item] as const));
    return new Wiring(this.items, joins);
  }

  /** `starts`, and all that runs after them. */
  descendants(starts: Iterable<T>): Set<T> {
    const found = new Set(starts);
    // A set's iterator also visits what is added on the way.
    for (const item of found) {
      for (const reader of this.after.get(item) ?? []) found.add(reader);
    }
    return found;
  }

  /** The length of the longest path to each item. A cycle is entered at its first item. */
  depths(): Map<T, number> {
    const depths = new Map<T, number>();
    const waiting = new Map(this.items.map((item) => [item, this.before.get(item)?.size ?? 0]));
    const starts = this.items.filter((item) => waiting.get(item) === 0);
    for (const start of [...starts, ...this.items]) {
      const ready = [start];
      for (const item of ready) {
        if (depths.has(item)) continue;
        const deepest = this.sources(item).reduce((most, source) => Math.max(most, depths.get(source) ?? -1), -1);
        depths.set(item, deepest + 1);
        for (const reader of this.readers(item)) {
          const left = (waiting.get(reader) ?? 0) - 1;
          waiting.set(reader, left);
          if (left === 0) ready.push(reader);
        }
      }
    }
    return depths;
  }
}

export function wiringOf(nodes: Node[], shown: number[]): Wiring<number> {
  const joins = shown.flatMap((index) => {
    const { ins, after = [], waits = [] } = at(nodes, index);
    return [...ins.map(([source]) => source), ...after, ...waits].map((source) => [source, index] as const);
  });
  return new Wiring(shown, joins);
}

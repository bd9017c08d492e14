// Finds the branches of a tree that are alike, such as the two halves of a sum that is added up in pairs.
//
// An item's branch is the item, and all from which every path leads through it: what it post-dominates.

import { best, groupBy } from "../collections";
import type { Wiring } from "./wiring";

/** Branches that together have fewer items side by side fit on a screen. */
const NARROWEST = 12;

/** Groups of branches that are alike and meet in one item. A group comes before those that lie within it. */
export function alikeBranches<T>(wiring: Wiring<T>, describe: (item: T) => string): T[][][] {
  const depths = wiring.depths();
  const depthOf = (item: T) => depths.get(item) ?? 0;
  const isWide = (items: T[]) =>
    (best(groupBy(items, depthOf).values(), (rank) => rank.length) ?? []).length >= NARROWEST;
  if (!isWide(wiring.items)) return [];

  const lastFirst = wiring.items.toSorted((a, b) => depthOf(b) - depthOf(a));
  const parents = postDominators(lastFirst, wiring);
  const children = groupBy(lastFirst, (item) => parents.get(item));
  const forms = formsOf(lastFirst.toReversed(), children, describe);
  const branchOf = (root: T) => {
    const branch = [root];
    for (const item of branch) {
      for (const child of children.get(item) ?? []) branch.push(child);
    }
    return branch;
  };
  return lastFirst.flatMap((item) => {
    const roots = wiring
      .sources(item)
      .filter((each) => parents.get(each) === item && wiring.readers(each).length === 1);
    const alike = [...groupBy(roots, (root) => forms.get(root)).values()].filter((group) => group.length > 1);
    return alike.map((group) => group.map(branchOf)).filter((branches) => isWide(branches.flat()));
  });
}

/** For each item, the nearest through which all paths from it lead, if there is one. */
function postDominators<T>(lastFirst: T[], wiring: Wiring<T>): Map<T, T | undefined> {
  const parents = new Map<T, T | undefined>();
  const positions = new Map(lastFirst.map((item, position) => [item, position]));
  const positionOf = (item: T) => positions.get(item) ?? 0;
  const meeting = (a: T | undefined, b: T | undefined) => {
    while (a !== undefined && b !== undefined && a !== b) {
      if (positionOf(a) > positionOf(b)) a = parents.get(a);
      else b = parents.get(b);
    }
    return a === b ? a : undefined;
  };
  for (const item of lastFirst) {
    const readers = wiring.readers(item);
    // A reader that has not been seen yet closes a cycle.
    const isOpenEnded = !readers.length || readers.some((reader) => !parents.has(reader));
    parents.set(item, isOpenEnded ? undefined : readers.reduce(meeting, readers[0]));
  }
  return parents;
}

/** A number for each item's branch, which is the same for branches that are alike. */
function formsOf<T>(items: T[], children: Map<T | undefined, T[]>, describe: (item: T) => string): Map<T, number> {
  const numbers = new Map<string, number>();
  const forms = new Map<T, number>();
  for (const item of items) {
    const below = (children.get(item) ?? []).map((child) => forms.get(child));
    const text = JSON.stringify([describe(item), below.sort()]);
    const number = numbers.get(text) ?? numbers.size;
    numbers.set(text, number);
    forms.set(item, number);
  }
  return forms;
}

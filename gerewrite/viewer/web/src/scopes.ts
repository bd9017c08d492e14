// Nodes nest in scopes by the slashes in their names. Only what is unfolded is laid out.

import { at, type Node } from "./data";

export interface Scope {
  name: string;
  parent: Scope | null;
  /** Scopes and the numbers of nodes, in running order. */
  children: (Scope | number)[];
  size: number;
  changes: number;
  open: boolean;
}

/** No scope has more children than this: a longer row is cut into runs. */
const WIDEST = 150;
const RUN = 50;
/** A scope of fewer nodes is not worth folding. */
const SMALLEST = 3;

export class Scopes {
  readonly root = scope("", null);
  private readonly homes = new Map<number, Scope>();

  constructor(
    private readonly nodes: Node[],
    shown: number[],
  ) {
    const named = new Map<string, Scope>();
    for (const index of shown) {
      const node = at(nodes, index);
      const parts = node.kind === "input" || node.kind === "output" ? [] : node.name.split("/").slice(0, -1);
      let parent = this.root;
      for (const part of parts.filter(Boolean).slice(0, 20)) {
        const path = parent.name ? `${parent.name}/${part}` : part;
        let child = named.get(path);
        if (!child) {
          child = scope(path, parent);
          named.set(path, child);
          parent.children.push(child);
        }
        parent = child;
      }
      parent.children.push(index);
    }
    this.simplify(this.root);
    this.settle(this.root);
    this.root.open = true;
  }

  /** What is on show: nodes, and folded scopes. */
  visible(from = this.root): (Scope | number)[] {
    return from.children.flatMap((child) => (typeof child !== "number" && child.open ? this.visible(child) : [child]));
  }

  /** The node itself, or the outermost folded scope around it. */
  standIn(index: number): Scope | number {
    return this.around(index).find((each) => !each.open) ?? index;
  }

  /** The scopes around an item, the outermost first, without the root. */
  around(item: Scope | number): Scope[] {
    const found = [];
    let each = typeof item === "number" ? this.homes.get(item) : item.parent;
    for (; each?.parent; each = each.parent) found.unshift(each);
    return found;
  }

  /** Fold everything, then unfold a level at a time while no more than `limit` items are on show. */
  unfold(limit: number): void {
    const fold = (each: Scope) => {
      each.open = each === this.root;
      scopesIn(each).forEach(fold);
    };
    fold(this.root);
    let shown = this.root.children.length;
    for (let level = scopesIn(this.root); level.length; level = level.flatMap(scopesIn)) {
      shown += level.reduce((sum, each) => sum + each.children.length - 1, 0);
      if (shown > limit) break;
      for (const each of level) each.open = true;
    }
  }

  /** Unfold these scopes. If that puts more than `limit` items on show, all others are folded. */
  reveal(scopes: Scope[], limit: number): boolean {
    const closed = scopes.filter((each) => !each.open);
    const more = closed.reduce((sum, each) => sum + each.children.length - 1, 0);
    if (closed.length && this.visible().length + more > limit) this.unfold(0);
    for (const each of scopes) each.open = true;
    return closed.length > 0;
  }

  private simplify(each: Scope): number {
    let size = 0;
    each.children = each.children.flatMap((child): (Scope | number)[] => {
      const own = typeof child === "number" ? 1 : this.simplify(child);
      size += own;
      return typeof child !== "number" && (own < SMALLEST || child.children.length === 1) ? child.children : [child];
    });
    return size;
  }

  private settle(each: Scope): void {
    while (each.children.length > WIDEST && (each.parent || each.children.length > 3 * WIDEST)) {
      const runs: Scope[] = [];
      for (let start = 0; start < each.children.length; start += RUN) {
        runs.push({ ...scope("", each), children: each.children.slice(start, start + RUN) });
      }
      each.children = runs;
    }
    for (const child of each.children) {
      if (typeof child === "number") {
        this.homes.set(child, each);
        each.size += 1;
        each.changes += at(this.nodes, child).status ? 1 : 0;
      } else {
        child.parent = each;
        this.settle(child);
        each.size += child.size;
        each.changes += child.changes;
      }
    }
    each.name ||= `${this.end(each, 0)} … ${this.end(each, -1)}`;
  }

  private end(each: Scope, side: 0 | -1): string {
    const child = each.children.at(side);
    if (child === undefined) return "";
    return typeof child === "number" ? (at(this.nodes, child).name.split("/").at(-1) ?? "") : this.end(child, side);
  }
}

function scope(name: string, parent: Scope | null): Scope {
  return { name, parent, children: [], size: 0, changes: 0, open: false };
}

function scopesIn(each: Scope): Scope[] {
  return each.children.filter((child) => typeof child !== "number");
}

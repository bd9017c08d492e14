// The tree of folds, and which of them are open. Only what is unfolded is laid out.

import { sum } from "../collections";
import { at, type Node } from "../data";
import { type Fold, foldsOf } from "./folds";

export interface Scope extends Fold {
  parent: Scope | null;
  children: Item[];
  size: number;
  changes: number;
  open: boolean;
  /** Whether the user has asked for this very scope to be open. */
  isChosen: boolean;
}

/** A scope, or the number of a node. */
export type Item = Scope | number;

/** No scope has more children than this: a longer row is cut into runs. */
const WIDEST = 400;
const RUN = 50;
/** A name scope of fewer nodes is not worth folding. */
const SMALLEST = 3;
/** A graph of more nodes opens with what repeats folded. */
const SMALL_GRAPH = 80;
/** A graph that cannot open whole opens as an outline, of at most so many items. */
const OUTLINE = 150;

export class Scopes {
  readonly root = newScope({ name: "", kind: "scope" }, []);
  private readonly homes = new Map<number, Scope>();

  constructor(
    private readonly nodes: Node[],
    shown: number[],
  ) {
    const made = new Map<Scope, Map<Fold, Scope>>();
    for (const [index, path] of foldsOf(nodes, shown)) {
      let parent = this.root;
      for (const fold of path) {
        const siblings = made.get(parent) ?? new Map<Fold, Scope>();
        made.set(parent, siblings);
        let child = siblings.get(fold);
        if (!child) {
          child = newScope(fold, []);
          siblings.set(fold, child);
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
  visible(from = this.root): Item[] {
    return from.children.flatMap((child) => (typeof child !== "number" && child.open ? this.visible(child) : [child]));
  }

  /** The open scopes that get an outline, each before those inside it: layers, and those that the user has chosen. */
  outlined(from = this.root): Scope[] {
    return scopesIn(from)
      .filter((scope) => scope.open)
      .flatMap((scope) => [...(scope.isChosen || scope.kind === "layer" ? [scope] : []), ...this.outlined(scope)]);
  }

  /** The node itself, or the outermost folded scope around it. */
  standIn(index: number): Item {
    return this.around(index).find((each) => !each.open) ?? index;
  }

  /** The scopes around an item, the outermost first, without the root. */
  around(item: Item): Scope[] {
    const found = [];
    let each = typeof item === "number" ? this.homes.get(item) : item.parent;
    for (; each?.parent; each = each.parent) found.unshift(each);
    return found;
  }

  /** As `unfold`, but in a large graph what repeats stays folded. */
  unfoldAtFirst(limit: number): void {
    const isSmall = this.root.size <= SMALL_GRAPH;
    const budget = this.root.size <= limit ? limit : OUTLINE;
    this.unfold(budget, ({ kind }) => isSmall || kind === "scope" || kind === "run");
  }

  /** Fold everything, then unfold a level at a time while no more than `limit` items are on show. */
  unfold(limit: number, mayOpen = (_: Scope) => true): void {
    const fold = (each: Scope) => {
      each.open = each === this.root;
      each.isChosen = false;
      scopesIn(each).forEach(fold);
    };
    fold(this.root);
    let shown = this.root.children.length;
    let level = scopesIn(this.root).filter(mayOpen);
    while (level.length) {
      shown += growth(level);
      if (shown > limit) break;
      for (const each of level) each.open = true;
      level = level.flatMap(scopesIn).filter(mayOpen);
    }
  }

  /** Unfold further scopes, the outer ones first, as far as `limit` allows. Returns how many stay folded. */
  unfoldMore(limit: number): number {
    const visible = this.visible();
    const folded = visible.filter((item) => typeof item !== "number");
    let shown = visible.length;
    // The loop also visits what is added on the way.
    for (const scope of folded) {
      const inside = this.visible(scope);
      if (shown + inside.length - 1 > limit) continue;
      shown += inside.length - 1;
      scope.open = true;
      folded.push(...inside.filter((item) => typeof item !== "number"));
    }
    return folded.filter((scope) => !scope.open).length;
  }

  /** Unfold these scopes. If more than `limit` items would be on show, all others fold. Says whether they did. */
  reveal(scopes: Scope[], limit: number): boolean {
    const closed = scopes.filter((each) => !each.open);
    const hasOthers = this.outlined().some((each) => !scopes.includes(each));
    const isCrowded = closed.length > 0 && this.visible().length + growth(closed) > limit;
    if (isCrowded) this.unfold(0);
    for (const each of scopes) each.open = true;
    return isCrowded && hasOthers;
  }

  /** Dissolve the name scopes that are not worth a box. Returns the number of nodes in `scope`. */
  private simplify(scope: Scope): number {
    let size = 0;
    scope.children = scope.children.flatMap((child): Item[] => {
      const own = typeof child === "number" ? 1 : this.simplify(child);
      size += own;
      if (typeof child === "number" || child.kind !== "scope") return [child];
      return own < SMALLEST || child.children.length === 1 ? child.children : [child];
    });
    return size;
  }

  /** Cut long rows into runs, and fill in parents, sizes and the names of runs. */
  private settle(scope: Scope): void {
    while (scope.children.length > WIDEST) {
      const runs: Scope[] = [];
      for (let start = 0; start < scope.children.length; start += RUN) {
        runs.push(newScope({ name: "", kind: "run" }, scope.children.slice(start, start + RUN)));
      }
      scope.children = runs;
    }
    for (const child of scope.children) {
      if (typeof child === "number") {
        this.homes.set(child, scope);
        scope.size += 1;
        scope.changes += at(this.nodes, child).status ? 1 : 0;
      } else {
        child.parent = scope;
        this.settle(child);
        scope.size += child.size;
        scope.changes += child.changes;
      }
    }
    if (scope.kind === "run") {
      const members = membersOf(scope);
      const ends = [0, members.length - 1].map((end) => at(this.nodes, at(members, end)).name);
      scope.name = ends.map((name) => name.split("/").at(-1)).join(" … ");
    }
  }
}

/** The numbers of all nodes in an item. */
export function membersOf(item: Item): number[] {
  return typeof item === "number" ? [item] : item.children.flatMap(membersOf);
}

function newScope({ name, kind }: Fold, children: Item[]): Scope {
  return { name, kind, parent: null, children, size: 0, changes: 0, open: false, isChosen: false };
}

function scopesIn(scope: Scope): Scope[] {
  return scope.children.filter((child) => typeof child !== "number");
}

/** How many more items are on show once these scopes are open. */
function growth(scopes: Scope[]): number {
  return sum(scopes.map((each) => each.children.length - 1));
}

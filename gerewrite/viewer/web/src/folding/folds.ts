// Decides what can be folded: name scopes, layers, and parallel parts that are alike.

import { groupBy } from "../collections";
import { at, type Node } from "../data";
import { alikeBranches } from "./branches";
import { FEWEST_LAYERS, findLayers, type Stack } from "./layers";
import { parallelGroups } from "./parallel";
import { type Wiring, wiringOf } from "./wiring";

export interface Fold {
  name: string;
  /** A prelude is what runs before the layers. A run is a piece of a row that is too long. */
  kind: "scope" | "layer" | "prelude" | "alike" | "run";
}

/** For each node, the folds around it, the outermost first. */
export type Paths = Map<number, Fold[]>;

const DEEPEST = 20;
const SMALLEST_LAYER = 3;
const SMALLEST_PRELUDE = 12;
const FEWEST_ALIKE = 8;
/** Where numbered scopes hold this share of a stack of layers, they are its layers. */
const NAMED_SHARE = 0.85;

export function foldsOf(nodes: Node[], shown: number[]): Paths {
  // Constants are shared at random, and would hide what is alike.
  const variables = shown.filter((index) => at(nodes, index).kind !== "const");
  const operators = shown.filter((index) => at(nodes, index).kind === "op");
  const wiring = wiringOf(nodes, variables);
  const paths = nameScopes(nodes, shown);
  foldLayers(paths, findLayers(nodes, wiring));
  foldBranches(paths, nodes, wiring);
  foldAlike(paths, nodes, wiring);
  for (const fold of numberedScopes(paths)) fold.kind = "layer";
  foldPrelude(paths, operators, wiring);
  adoptCaches(paths, nodes, wiring);
  adoptConstants(paths, nodes, wiringOf(nodes, shown));
  return paths;
}

/** The slashes in a name make its path. */
function nameScopes(nodes: Node[], shown: number[]): Paths {
  const folds = new Map<string, Fold>();
  const pathOf = ({ name, kind }: Node) => {
    if (kind === "input" || kind === "output") return [];
    const parts = name.split("/").slice(0, -1).filter(Boolean).slice(0, DEEPEST);
    return parts.map((_, depth) => {
      const scope = parts.slice(0, depth + 1).join("/");
      const fold = folds.get(scope) ?? { name: scope, kind: "scope" };
      folds.set(scope, fold);
      return fold;
    });
  };
  return new Map(shown.map((index) => [index, pathOf(at(nodes, index))]));
}

/** Scopes such as `layers.0` and `layers.1`, whose names differ only in a number at their own level. */
function numberedScopes(paths: Paths): Fold[] {
  const scopes = [...paths.values()].flat().filter((fold) => fold.kind === "scope");
  const large = [...groupBy(scopes, (fold) => fold)].filter(([, uses]) => uses.length >= SMALLEST_LAYER);
  const families = groupBy(
    large.map(([fold]) => fold),
    (fold) => fold.name.replace(/\d+(?=[^/]*$)/g, "#"),
  );
  return [...families.values()].filter((family) => family.length >= FEWEST_LAYERS).flat();
}

function foldLayers(paths: Paths, stacks: Stack[]): void {
  const numbered = new Set(numberedScopes(paths));
  for (const stack of stacks) {
    const members = stack.flat();
    const named = members.filter((index) => paths.get(index)?.some((fold) => numbered.has(fold)));
    if (named.length >= NAMED_SHARE * members.length) continue;
    const around = commonPath(paths, members);
    for (const [number, layer] of stack.entries())
      wrap(paths, layer, around, { name: `layer ${number}`, kind: "layer" });
  }
}

/** Where a tree gathers or spreads, one of the branches that are alike stays on show. */
function foldBranches(paths: Paths, nodes: Node[], wiring: Wiring<number>): void {
  const describe = (index: number) => `${at(nodes, index).type} ${at(nodes, index).status}`;
  const gathering = alikeBranches(wiring, describe);
  // A tree that spreads and gathers again is found from both ends.
  const taken = new Set(gathering.flat(2));
  const isFree = (branches: number[][]) => !branches.flat().some((index) => taken.has(index));
  const spreading = alikeBranches(wiring.reversed(), describe).filter(isFree);
  for (const branches of [...gathering, ...spreading]) {
    // A stack of layers is folded by those.
    if (branches.flat().some((index) => layerPath(paths, index))) continue;
    wrap(paths, branches.slice(1).flat(), commonPath(paths, branches.flat()), moreAlike(branches));
  }
}

function moreAlike(parts: number[][]): Fold {
  return { name: `${(parts.length - 1).toLocaleString("en")} more alike`, kind: "alike" };
}

/** Of parallel parts that are alike, the first stays on show and the others fold into one box. */
function foldAlike(paths: Paths, nodes: Node[], wiring: Wiring<number>): void {
  const typeOf = (index: number) => at(nodes, index).type;
  const describe = (index: number) => [typeOf(index), at(nodes, index).status, wiring.sources(index).map(typeOf)];
  const likeness = (part: number[]) => JSON.stringify(part.map(describe).map(String).sort());
  for (const group of parallelGroups(wiring)) {
    for (const parts of groupBy(group, likeness).values()) {
      if (parts.length < FEWEST_ALIKE) continue;
      const around = commonPath(paths, parts.flat());
      const others = moreAlike(parts);
      for (const index of at(parts, 0)) paths.set(index, around);
      for (const index of parts.slice(1).flat()) paths.set(index, [...around, others]);
    }
  }
}

/** Masks and position tables take many small nodes, which would push the layers off the first screen. */
function foldPrelude(paths: Paths, operators: number[], wiring: Wiring<number>): void {
  const layered = operators.filter((index) => layerPath(paths, index));
  if (layered.length < operators.length / 2) return;
  const later = wiring.descendants(layered);
  const prelude = operators.filter((index) => !later.has(index));
  if (prelude.length < SMALLEST_PRELUDE) return;
  wrap(paths, prelude, commonPath(paths, layered), { name: "before the layers", kind: "prelude" });
}

/** Where the layers have inputs and outputs of their own, those fold with them. */
function adoptCaches(paths: Paths, nodes: Node[], wiring: Wiring<number>): void {
  const adopted: Paths = new Map();
  for (const index of wiring.items) {
    const { kind } = at(nodes, index);
    if (kind !== "input" && kind !== "output") continue;
    const homes = [...wiring.sources(index), ...wiring.readers(index)].map((each) => layerPath(paths, each));
    const [home] = homes;
    if (home && homes.every((each) => each?.at(-1) === home.at(-1))) adopted.set(index, home);
  }
  const owners = groupBy(adopted.values(), (path) => path.at(-1));
  if (owners.size < FEWEST_LAYERS) return;
  for (const [index, path] of adopted) paths.set(index, path);
}

/** A constant goes where its readers are. */
function adoptConstants(paths: Paths, nodes: Node[], wiring: Wiring<number>): void {
  for (const index of wiring.items) {
    const readers = wiring.readers(index);
    if (at(nodes, index).kind === "const" && readers.length) paths.set(index, commonPath(paths, readers));
  }
}

/** Put nodes into a new fold inside `around`. Their own scopes go on inside it. */
function wrap(paths: Paths, members: number[], around: Fold[], fold: Fold): void {
  for (const index of members) {
    const inner = (paths.get(index) ?? []).filter((each) => !around.includes(each));
    paths.set(index, [...around, fold, ...inner]);
  }
}

/** A node's path down to its layer, if it is in one. */
function layerPath(paths: Paths, index: number): Fold[] | undefined {
  const path = paths.get(index) ?? [];
  const depth = path.findIndex((fold) => fold.kind === "layer");
  return depth < 0 ? undefined : path.slice(0, depth + 1);
}

function commonPath(paths: Paths, members: number[]): Fold[] {
  const all = members.map((index) => paths.get(index) ?? []);
  const first = all[0] ?? [];
  const parting = first.findIndex((fold, depth) => all.some((path) => path[depth] !== fold));
  return parting < 0 ? first : first.slice(0, parting);
}

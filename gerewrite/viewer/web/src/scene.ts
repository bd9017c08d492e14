// The boxes and edges that are on show, before they have places.

import { boxesOf } from "./boxes";
import type { Area } from "./camera";
import { at, type Frame, type Graph, type Measure, type Node, type Status } from "./data";
import { edgesOf } from "./edges";
import type { Item, Scope, Scopes } from "./folding/scopes";
import { type Figure, thresholdsFor } from "./measures";

export interface Point {
  x: number;
  y: number;
}

export interface Line {
  text: string;
  kind: "name" | "plain" | "result" | "figure";
}

export interface Box extends Point {
  item: Item;
  node?: Node;
  title: string;
  lines: Line[];
  status?: Status;
  figure?: Figure;
  width: number;
  height: number;
}

export interface Edge {
  from: Box;
  to: Box;
  kind: "data" | "control" | "event" | "added" | "removed";
  label: string;
  labelWidth: number;
  /** Whether the label has sizes that the file declares, and inference does not know. */
  isDeclared?: boolean;
  /** What it carries, in full. */
  hint: string;
  points: Point[];
  /** An edge that goes round the side has no place for its label. */
  labelAt?: Point;
}

/** The line around the boxes of an open scope. Its point is its centre. */
export interface Outline extends Point {
  scope: Scope;
  boxes: Set<Point>;
  width: number;
  height: number;
}

export interface Scene {
  boxes: Map<Item, Box>;
  outlines: Outline[];
  edges: Edge[];
  /** If the boxes are coloured by their figures, where each colour begins. */
  thresholds?: number[];
  width: number;
  height: number;
}

/** What a scene is made from. */
export interface Subject {
  frame: Frame;
  graph: Graph;
  scopes: Scopes;
  /** The nodes that have a box, or are in a scope that has one. */
  shown: Set<number>;
  /** A constant that has a box although the others are folded into their readers. */
  pinned: number | null;
  showsChanges: boolean;
  measure: Measure | null;
}

/** The nodes to show. A constant that only feeds others is folded into them, unless it has changed. */
export function shownNodes({ kind, nodes }: Graph, options: { changes: boolean; constants: boolean }): number[] {
  const sourcesOf = (readers: Node[]) => readers.flatMap((node) => node.ins.map(([source]) => source));
  const read = new Set(sourcesOf(nodes.filter((node) => node.kind !== "output")));
  // What a step hands to its neighbours is its result.
  for (const source of kind === "step" ? sourcesOf(nodes.filter((node) => !node.status)) : []) read.delete(source);
  const ordered = new Set(nodes.flatMap((node, index) => (node.after ? [index, ...node.after] : [])));
  return [...nodes.keys()].filter((index) => {
    const { kind, status } = at(nodes, index);
    if (status === "removed" && !options.changes) return false;
    if (kind !== "const" || options.constants) return true;
    return !read.has(index) || ordered.has(index) || (status === "changed" && options.changes);
  });
}

/** The smallest rectangle around some boxes. */
export function areaOf(boxes: (Box | Outline)[]): Area {
  const edges = (side: -1 | 1, axis: "x" | "y", size: "width" | "height") =>
    boxes.map((box) => box[axis] + (side * box[size]) / 2);
  const x = Math.min(...edges(-1, "x", "width"));
  const y = Math.min(...edges(-1, "y", "height"));
  return { x, y, width: Math.max(...edges(1, "x", "width")) - x, height: Math.max(...edges(1, "y", "height")) - y };
}

export function buildScene(subject: Subject): Scene {
  const boxes = boxesOf(subject);
  const { scopes } = subject;
  const outlines = scopes.outlined().map((scope) => {
    const inside = scopes.visible(scope).flatMap((item) => boxes.get(item) ?? []);
    return { scope, boxes: new Set<Point>(inside), x: 0, y: 0, width: 0, height: 0 };
  });
  const values = [...boxes.values()].flatMap(({ figure }) => figure?.value ?? []);
  const thresholds = subject.measure ? thresholdsFor(values) : undefined;
  return { boxes, outlines, thresholds, edges: edgesOf(subject, boxes), width: 0, height: 0 };
}

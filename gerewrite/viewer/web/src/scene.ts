// The boxes and edges that are on show, before they have places.

import { at, type Frame, type Node, type Status, shapeText } from "./data";
import { count } from "./dom";
import type { Scope, Scopes } from "./scopes";

export type Item = Scope | number;
export interface Point {
  x: number;
  y: number;
}

export interface Box extends Point {
  item: Item;
  node?: Node;
  title: string;
  /** Under the title: the name, and each constant that is folded in. */
  lines: string[];
  status?: Status;
  /** The dtypes of those of its results that the graph returns. */
  returns: string[];
  width: number;
  height: number;
}

export interface Edge {
  from: Box;
  to: Box;
  label: string;
  kind: "data" | "control" | "added" | "removed";
  points: Point[];
  labelAt?: Point;
}

export interface Scene {
  boxes: Map<Item, Box>;
  edges: Edge[];
  width: number;
  height: number;
}

export const HEAD = 24;
export const LINE = 15;
const MAX_CONSTANTS = 5;

/** The nodes to show. A constant that only feeds others is folded into them, unless `constants` is set. */
export function shownNodes(nodes: Node[], changes: boolean, constants: boolean): number[] {
  const read = new Set(nodes.flatMap((node) => (node.kind === "output" ? [] : node.ins.map(([source]) => source))));
  const ordered = new Set(nodes.flatMap((node, index) => (node.after ? [index, ...node.after] : [])));
  return nodes.flatMap((node, index) => {
    const isFolded = node.kind === "const" && !constants && read.has(index) && !ordered.has(index);
    return isFolded || (node.status === "removed" && !changes) ? [] : [index];
  });
}

export function buildScene(frame: Frame, nodes: Node[], shown: number[], scopes: Scopes, changes: boolean): Scene {
  const isShown = new Set(shown);
  const returned = new Map<number, string[]>();
  for (const node of nodes.filter((each) => each.kind === "output" && each.status !== "removed")) {
    for (const [source, , , type] of node.ins) {
      returned.set(source, [...(returned.get(source) ?? []), at(frame.types, type)[0]]);
    }
  }
  const boxes = new Map<Item, Box>();
  for (const item of scopes.visible()) {
    const box = typeof item === "number" ? nodeBox(frame, nodes, item, isShown) : scopeBox(item);
    const returns = (typeof item === "number" && returned.get(item)) || [];
    boxes.set(item, sized({ ...box, item, returns, status: changes ? box.status : undefined }));
  }
  const homes = new Map(shown.map((index) => [index, boxes.get(scopes.standIn(index))]));
  const edges = new Map<Box, Map<Box, Edge>>();
  for (const index of shown) {
    const node = at(nodes, index);
    const link = (source: number, kind: Edge["kind"], label = "") => {
      const [from, to] = [homes.get(source), homes.get(index)];
      if (!from || !to || from === to) return;
      const own = edges.get(from) ?? new Map<Box, Edge>();
      const known = own.get(to);
      if (!known || (known.kind === "removed" && kind !== "removed"))
        own.set(to, { from, to, label, kind, points: [] });
      edges.set(from, own);
    };
    for (const [source, , , type] of node.ins) {
      const statuses = changes ? [node.status, nodes[source]?.status] : [];
      const kind = statuses.includes("removed") ? "removed" : statuses.includes("added") ? "added" : "data";
      link(source, kind, kind === "removed" ? "" : clipped(at(frame.types, type)[1] ?? "", 36));
    }
    for (const source of node.after ?? []) link(source, "control");
    for (const source of node.gone ?? []) link(source, "removed");
  }
  return { boxes, edges: [...edges.values()].flatMap((own) => [...own.values()]), width: 0, height: 0 };
}

type Content = Pick<Box, "title" | "lines" | "status" | "node">;

function nodeBox(frame: Frame, nodes: Node[], index: number, isShown: Set<number>): Content {
  const node = at(nodes, index);
  const lines = [clipped(node.name, 30)];
  const port = node.kind === "input" ? node.outs[0]?.[1] : node.ins[0]?.[3];
  if (node.kind === "input" || (node.kind === "output" && node.type === "output")) {
    const type = frame.types[port ?? -1];
    return { node, title: clipped(node.name, 30), lines: type ? [type[0]] : [], status: node.status };
  }
  const folded = node.ins.filter(([source]) => nodes[source]?.kind === "const" && !isShown.has(source));
  for (const [source, , name, type] of folded.slice(0, MAX_CONSTANTS)) {
    const preview = at(nodes, source).preview ?? "";
    const isShort = preview.length <= 18 && /^[[\d-]/.test(preview);
    lines.push(clipped(`${name || "const"} ${isShort ? `= ${preview}` : shapeText(at(frame.types, type))}`, 32));
  }
  if (folded.length > MAX_CONSTANTS) lines.push(`and ${count(folded.length - MAX_CONSTANTS, "constant")}`);
  if (node.preview) lines.push(clipped(node.preview, 30));
  if (node.subgraphs) lines.push(`▸ ${count(node.subgraphs.length, "subgraph")}`);
  return { node, title: clipped(node.type, 30), lines, status: node.status };
}

function scopeBox(scope: Scope): Content {
  const changes = scope.changes ? `, ${count(scope.changes, "change")}` : "";
  const status = scope.changes ? "changed" : undefined;
  return { title: `⊞ ${clipped(scope.name, 38)}`, lines: [count(scope.size, "node") + changes], status };
}

const ruler = document.createElement("canvas").getContext("2d");

export function textWidth(text: string, font: string): number {
  if (!ruler) return text.length * 7;
  ruler.font = `${font} system-ui, sans-serif`;
  return ruler.measureText(text).width;
}

function sized(box: Omit<Box, "x" | "y" | "width" | "height">): Box {
  const lines = box.returns.length ? [...box.lines, `output · ${box.returns.join(", ")}`] : box.lines;
  const widths = [textWidth(box.title, "600 12px"), ...lines.map((line) => textWidth(line, "10px")), 44];
  return { ...box, lines, x: 0, y: 0, width: Math.max(...widths) + 22, height: HEAD + lines.length * LINE + 6 };
}

/** The end of a name says the most. */
function clipped(text: string, length: number): string {
  if (text.length <= length) return text;
  return text.includes("/") ? `…${text.slice(1 - length)}` : `${text.slice(0, length - 1)}…`;
}

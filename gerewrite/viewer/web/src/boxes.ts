// What each box says, and how large it is.

import { groupBy, tally } from "./collections";
import { at, graphTitle, type Node, resultWord, shapeText } from "./data";
import { count } from "./dom";
import { type Item, membersOf, type Scope } from "./folding/scopes";
import { figureOf, figureText } from "./measures";
import type { Box, Line, Subject } from "./scene";
import { atMost, clipped, textWidth } from "./text";

export const HEAD = 24;
export const LINE = 15;
const MAX_CONSTANTS = 5;
const MAX_SUBGRAPHS = 4;
const MAX_ENDS = 2;
const TYPES_WIDTH = 44;

type Content = Pick<Box, "title" | "lines" | "status" | "node" | "figure">;

export function boxesOf(subject: Subject): Map<Item, Box> {
  const { frame, graph, scopes, pinned, measure } = subject;
  const outputs = graph.nodes.filter((node) => node.kind === "output" && node.status !== "removed");
  const returned = groupBy(
    outputs.flatMap((node) => node.ins),
    ([source]): Item => source,
  );
  const boxes = new Map<Item, Box>();
  for (const item of pinned === null ? scopes.visible() : [pinned, ...scopes.visible()]) {
    const content = typeof item === "number" ? nodeContent(subject, item) : scopeContent(subject, item);
    const dtypes = returned.get(item)?.map(([, , , type]) => at(frame.types, type)[0]);
    if (dtypes) content.lines.push({ text: `${resultWord(graph)} · ${dtypes.join(", ")}`, kind: "result" });
    if (!subject.showsChanges) content.status = undefined;
    if (measure) {
      const members = membersOf(item).map((index) => at(graph.nodes, index));
      content.figure = figureOf(frame, members, measure);
      if (content.figure) content.lines.push(line(figureText(frame, measure, content.figure), "figure"));
    }
    boxes.set(item, sized(item, content));
  }
  return boxes;
}

function nodeContent(subject: Subject, index: number): Content {
  const { frame, graph } = subject;
  const node = at(graph.nodes, index);
  const { status } = node;
  if (node.kind === "input" || (node.kind === "output" && node.type === "output")) {
    const type = node.kind === "input" ? node.outs[0]?.[1] : node.ins[0]?.[3];
    const lines = type === undefined ? [] : [line(at(frame.types, type)[0], "name")];
    if (node.outer) lines.push(line(`↖ from ${clipped(graphTitle(at(frame.graphs, node.outer[0])), 24)}`));
    return { node, status, title: clipped(node.name, 30), lines };
  }
  const subgraphs = (node.subgraphs ?? []).map((number) => `▸ ${clipped(graphTitle(at(frame.graphs, number)), 30)}`);
  const texts = [
    ...atMost(foldedConstants(subject, node), MAX_CONSTANTS, "constant"),
    ...(node.preview ? [clipped(node.preview, 30)] : []),
    ...atMost(subgraphs, MAX_SUBGRAPHS, "subgraph"),
  ];
  const lines = [line(clipped(node.name, 30), "name"), ...texts.map((text) => line(text))];
  return { node, status, title: clipped(node.type, 30), lines };
}

function foldedConstants({ frame, graph, shown }: Subject, node: Node): string[] {
  const folded = node.ins.filter(([source]) => graph.nodes[source]?.kind === "const" && !shown.has(source));
  return folded.map(([source, , name, type]) => {
    const preview = at(graph.nodes, source).preview ?? "";
    const isShort = preview.length <= 18 && /^[[\d-]/.test(preview);
    return clipped(`${name || "const"} ${isShort ? `= ${preview}` : shapeText(at(frame.types, type))}`, 32);
  });
}

function scopeContent({ graph, showsChanges }: Subject, scope: Scope): Content {
  const members = membersOf(scope).map((index) => at(graph.nodes, index));
  const changes = scope.changes && showsChanges ? `, ${count(scope.changes, "change")}` : "";
  const lines = [line(count(scope.size, "node") + changes, "name")];
  const types = commonTypes(members.filter((node) => node.kind === "op"));
  if (types) lines.push(line(types));
  const [inputs, outputs] = [namesOf(members, "input"), namesOf(members, "output")];
  if (inputs) lines.push(line(`input · ${inputs}`));
  if (outputs) lines.push(line(`${resultWord(graph)} · ${outputs}`, "result"));
  return { title: `⊞ ${clipped(scope.name, 38)}`, lines, status: scope.changes ? "changed" : undefined };
}

function commonTypes(operators: Node[]): string {
  const parts: string[] = [];
  for (const [type, times] of tally(operators.map((node) => node.type))) {
    if (parts.join(", ").length + type.length > TYPES_WIDTH) return [...parts, "…"].join(", ");
    parts.push(`${times} ${type}`);
  }
  return parts.join(", ");
}

function namesOf(members: Node[], kind: Node["kind"]): string {
  const names = members.filter((node) => node.kind === kind).map((node) => clipped(node.name, 26));
  return atMost(names, MAX_ENDS, "other").join(", ");
}

function line(text: string, kind: Line["kind"] = "plain"): Line {
  return { text, kind };
}

function sized(item: Item, content: Content): Box {
  const { title, lines } = content;
  const width = Math.max(
    textWidth(title, "600 12px"),
    ...lines.map(({ text, kind }) => textWidth(text, kind === "figure" ? "600 10px" : "10px")),
    44,
  );
  return { ...content, item, x: 0, y: 0, width: width + 22, height: HEAD + lines.length * LINE + 6 };
}

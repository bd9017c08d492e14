// The edges between the boxes on show. Each tensor has its own, or is counted in a label.

import { groupBy } from "./collections";
import { at, formulasOf, shapeText, type TensorType } from "./data";
import { count } from "./dom";
import type { Item } from "./folding/scopes";
import type { Box, Edge, Subject } from "./scene";
import { atMost, clipped, textWidth } from "./text";

/** More edges of a kind between two nodes are drawn as one. */
const MAX_SIDE_BY_SIDE = 4;
const MAX_HINTS = 20;
const LABEL_LENGTH = 36;
const SHORTEST_NAME = 6;

type Join = Pick<Edge, "from" | "to" | "kind" | "label" | "isDeclared" | "hint"> & {
  /** The same for all readers of a tensor. */
  tensor?: string;
};

export function edgesOf(subject: Subject, boxes: Map<Item, Box>): Edge[] {
  const bySource = [...groupBy(joinsOf(subject, boxes), (join) => join.from).values()];
  const byEnds = bySource.flatMap((joins) => [...groupBy(joins, (join) => join.to).values()]);
  return byEnds.flatMap(thinned).map((join) => {
    const labelWidth = join.label ? textWidth(join.label, "10px") + 4 : 0;
    return { ...join, labelWidth, points: [] };
  });
}

function joinsOf({ frame, graph, scopes, shown, showsChanges }: Subject, boxes: Map<Item, Box>): Join[] {
  const homes = new Map([...shown].map((index) => [index, boxes.get(scopes.standIn(index))]));
  const joins: Join[] = [];
  for (const [index, to] of homes) {
    const node = at(graph.nodes, index);
    const add = (source: number, describe: () => Omit<Join, "from" | "to">) => {
      const from = homes.get(source) ?? boxes.get(source);
      if (from && to && from !== to) joins.push({ from, to, ...describe() });
    };
    for (const [source, port, , number] of node.ins) {
      add(source, () => {
        const [producer, type] = [at(graph.nodes, source), at(frame.types, number)];
        const statuses = showsChanges ? [node.status, producer.status] : [];
        const kind = (["removed", "added"] as const).find((status) => statuses.includes(status)) ?? "data";
        const label = kind === "removed" ? "" : labelOf(type);
        const isDeclared = type[3] !== null;
        const tensor = `${producer.outs[port]?.[0] ?? producer.name}: ${type[0]}${shapeText(type)}`;
        const hint = [tensor + (isDeclared ? ", as the file declares" : ""), ...formulasOf(frame, type)].join("\n");
        return { kind, label, isDeclared, hint, tensor: `${source}:${port}` };
      });
    }
    for (const source of node.after ?? []) add(source, () => ({ kind: "control", label: "", hint: "control edge" }));
    for (const source of node.waits ?? []) add(source, () => ({ kind: "event", label: "event", hint: "event" }));
    for (const source of node.gone ?? []) add(source, () => ({ kind: "removed", label: "", hint: "no longer read" }));
  }
  return joins;
}

/** Where a shape is too long, its names give way, so that all numbers are seen. */
function labelOf([, shape]: TensorType): string {
  const label = (length: number) => (shape ?? []).map((dim) => (/^\d+$/.test(dim) ? dim : clipped(dim, length))).join();
  let length = LABEL_LENGTH;
  while (length > SHORTEST_NAME && label(length).length > LABEL_LENGTH) length--;
  return clipped(label(length), 2 * LABEL_LENGTH);
}

/** The edges to draw, of all between two boxes. */
function thinned(joins: Join[]): Join[] {
  const { from, to } = at(joins, 0);
  if (from.node && to.node && joins.length <= MAX_SIDE_BY_SIDE) return joins;
  const present = joins.filter((join) => join.kind !== "removed");
  if (!present.length) return joins.slice(0, 1);
  const byKind = groupBy(present, (join) => (join.tensor ? "tensor" : join.kind));
  return [...byKind.values()].map((own) => {
    const distinct = [...new Map(own.map((join) => [join.tensor, join])).values()];
    const first = at(distinct, 0);
    if (distinct.length === 1) return first;
    const hints = distinct.map((join) => join.hint);
    const hint = atMost(hints, MAX_HINTS, "other").join("\n");
    return { ...first, label: count(distinct.length, "tensor"), isDeclared: false, hint };
  });
}

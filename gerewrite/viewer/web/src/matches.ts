// What Find finds, the best match first.

import { at, type Node } from "./data";
import type { Viewer } from "./viewer";

export interface Match {
  name: string;
  type: string;
  /** The stage that shows the node: the current one, or else the one that removed it or will add it. */
  stage: number;
  /** Without a node, the match is a function. */
  graph?: number;
  node?: number;
  /** The function that the node is in. */
  within?: string;
  rewrites?: number[];
  fate?: "removed" | "added";
}

type Named = Pick<Node, "name" | "type" | "kind" | "outs">;

export function matchesOf(viewer: Viewer, query: string): Match[] {
  const text = query.toLowerCase();
  const found: [rank: number, match: Match][] = [];
  const here = new Set<string>();
  const { stage, frame } = viewer;
  for (const [graph, { kind, name: title, nodes }] of frame.graphs.entries()) {
    const within = kind === "function" ? title : undefined;
    const own = within && text ? rankOf({ name: title, type: "function", kind: "op", outs: [] }, text) : -1;
    if (own >= 0) found.push([own, { name: title, type: "function", stage, graph }]);
    for (const [index, node] of nodes.entries()) {
      const { name, type, status, rewrites = [] } = node;
      // Only a step has a node that was both made and removed during the run.
      if (kind === "step" && (node.whole || status !== "removed" || !text)) continue;
      here.add(name);
      const rank = rankOf(node, text);
      const fate = status === "removed" ? "removed" : undefined;
      if (rank >= 0) found.push([rank, { name, type, stage, graph, node: index, within, fate, rewrites }]);
    }
  }
  for (const [name, events] of text ? viewer.history : []) {
    if (here.has(name)) continue;
    const removal = events.findLast(([each, status]) => each <= stage && status === "removed");
    const [when, , type] = removal ?? events.find(([each]) => each > stage) ?? at(events, 0);
    const rank = rankOf({ name, type, kind: "op", outs: [] }, text);
    if (rank >= 0) found.push([rank, { name, type, stage: when, fate: removal ? "removed" : "added" }]);
  }
  return found.sort((a, b) => a[0] - b[0]).map(([, match]) => match);
}

/** Lower is better, and -1 is no match. */
function rankOf(node: Named, text: string): number {
  const [name, type] = [node.name.toLowerCase(), node.type.toLowerCase()];
  const results = node.outs.map(([result]) => result.toLowerCase());
  const isInName = name.includes(text);
  if (!isInName && !type.includes(text) && !results.some((result) => result.includes(text))) return -1;
  const isOperator = node.kind !== "const";
  const grades = [
    text !== "" && name === text,
    type === text,
    text !== "" && results.includes(text),
    isOperator && isInName,
    isOperator,
    true,
  ];
  return grades.indexOf(true);
}

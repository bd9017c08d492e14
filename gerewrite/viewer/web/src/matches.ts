// What Find finds, the best match first.

import { at, type Node, type Place } from "./data";
import type { Viewer } from "./viewer";

export interface Match {
  name: string;
  type: string;
  /** The stage that shows the node: the current one, or else the one that removed it or will add it. */
  stage: number;
  place?: Place;
  fate?: "removed" | "added";
}

type Named = Pick<Node, "name" | "type" | "kind" | "outs">;

export function matchesOf(viewer: Viewer, query: string): Match[] {
  const text = query.toLowerCase();
  const found: [rank: number, match: Match][] = [];
  const here = new Set<string>();
  for (const [graph, { nodes }] of viewer.frame.graphs.entries()) {
    for (const [index, node] of nodes.entries()) {
      const { name, type } = node;
      here.add(name);
      const rank = rankOf(node, text);
      const fate = node.status === "removed" ? "removed" : undefined;
      if (rank >= 0) found.push([rank, { name, type, stage: viewer.stage, place: [graph, index], fate }]);
    }
  }
  for (const [name, events] of text ? viewer.history : []) {
    if (here.has(name)) continue;
    const removal = events.findLast(([stage, status]) => stage <= viewer.stage && status === "removed");
    const [stage, , type] = removal ?? events.find(([each]) => each > viewer.stage) ?? at(events, 0);
    const rank = rankOf({ name, type, kind: "op", outs: [] }, text);
    if (rank >= 0) found.push([rank, { name, type, stage, fate: removal ? "removed" : "added" }]);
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

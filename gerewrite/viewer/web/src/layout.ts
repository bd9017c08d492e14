// Gives boxes and edges their places, with dagre.

import { Graph, layout } from "@dagrejs/dagre";
import { type Box, type Edge, type Point, type Scene, textWidth } from "./scene";

/** Dagre's time follows the ranks that edges cross. Beyond this many, the longest edges go round the side instead. */
const MAX_SPAN = 1500;
const MARGIN = 40;

export function place(scene: Scene): void {
  const ids = new Map([...scene.boxes.values()].map((box, index) => [box, String(index)]));
  const graph = new Graph();
  graph.setGraph({ nodesep: 26, edgesep: 14, ranksep: 22, marginx: MARGIN, marginy: MARGIN });
  for (const [box, id] of ids) graph.setNode(id, { width: box.width, height: box.height });
  const routed = routable(scene);
  const ends = (edge: Edge) => [ids.get(edge.from) ?? "", ids.get(edge.to) ?? ""] as const;
  for (const edge of routed) {
    const label = edge.label
      ? { width: textWidth(edge.label, "10px") + 6, height: 14, labelpos: "c" }
      : { width: 1, height: 8 };
    graph.setEdge(...ends(edge), label);
  }
  if (ids.size) layout(graph);
  for (const [box, id] of ids) {
    const { x = 0, y = 0 } = graph.node(id);
    Object.assign(box, { x, y });
  }
  scene.width = graph.graph().width ?? 0;
  scene.height = graph.graph().height ?? 0;
  for (const edge of scene.edges) {
    if (routed.has(edge)) {
      const { points, x, y } = graph.edge(...ends(edge));
      Object.assign(edge, { points, labelAt: { x, y } });
    } else {
      edge.points = aside(edge.from, edge.to);
    }
  }
}

function routable({ boxes, edges }: Scene): Set<Edge> {
  const before = new Map<Box, Edge[]>([...boxes.values()].map((box) => [box, []]));
  for (const edge of edges) before.get(edge.to)?.push(edge);
  // Boxes come in running order, but for the inputs of a subgraph; an edge against that order has no span.
  const ranks = new Map<Box, number>([...before].flatMap(([box, own]) => (own.length ? [] : [[box, 0] as const])));
  for (const [box, own] of before) {
    ranks.set(
      box,
      own.reduce((rank, edge) => Math.max(rank, (ranks.get(edge.from) ?? -1) + 1), 0),
    );
  }
  const tied = new Set<Box>();
  const spans = edges.map((edge) => {
    // Dagre moves a source down to its first reader.
    const isFirst = !before.get(edge.from)?.length && !tied.has(edge.from) && Boolean(tied.add(edge.from));
    return [edge, isFirst ? 1 : Math.abs((ranks.get(edge.to) ?? 0) - (ranks.get(edge.from) ?? 0)) || 1] as const;
  });
  let total = 0;
  const chosen = new Set<Edge>();
  const fed = new Set<Box>();
  for (const [edge, span] of spans.sort((a, b) => a[1] - b[1])) {
    total += span;
    if (total <= MAX_SPAN || !fed.has(edge.to)) chosen.add(edge);
    fed.add(edge.to);
  }
  return chosen;
}

function aside(from: Box, to: Box): Point[] {
  const [start, end] = [from, to].map((box) => ({ x: box.x + box.width / 2, y: box.y })) as [Point, Point];
  const x = Math.max(start.x, end.x) + Math.min(Math.abs(end.y - start.y) / 8 + 20, 240);
  return [start, { x, y: start.y }, { x, y: end.y }, end];
}

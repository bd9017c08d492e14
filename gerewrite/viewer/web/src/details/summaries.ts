// The details of a graph, and of a folded scope.

import { tally } from "../collections";
import { at, type Node } from "../data";
import { button, type Child, count, element } from "../dom";
import { membersOf, type Scope } from "../folding/scopes";
import type { Viewer } from "../viewer";
import { foldedAfter, nodeLink, paragraphs, row, scopesAround, section, subgraphs, tensor } from "./parts";

/** A decoder has two inputs and two outputs for each layer. */
const MAX_ENDS = 6;

const HEADINGS: Record<Scope["kind"], string> = {
  scope: "Scope",
  layer: "Layer",
  prelude: "Before the layers",
  alike: "Parallel parts",
  run: "Run of nodes",
};

export function scopeDetails(viewer: Viewer, scope: Scope): Child[] {
  const members = membersOf(scope);
  const unfold = button("", () => viewer.open(scope), "Unfold");
  return [
    element("h2", "", HEADINGS[scope.kind], unfold),
    row("name", scope.name),
    ...ends(viewer, members),
    section("Operators", typeCounts(operatorsAmong(viewer, members))),
    scopesAround(viewer, scope),
  ];
}

export function graphDetails(viewer: Viewer): Child[] {
  const { frame, graph } = viewer;
  const present = [...graph.nodes.keys()].filter((index) => at(graph.nodes, index).status !== "removed");
  const operators = operatorsAmong(viewer, present);
  const inner = graph.nodes.flatMap((node) => node.subgraphs ?? []);
  return [
    element("h2", "", graph.owner ? "Subgraph" : "Model"),
    row("name", graph.name),
    graph.role && row("role", graph.role),
    row("dialect", frame.dialect, frame.opset !== null && `, opset ${frame.opset}`),
    section("Report", paragraphs(frame.report ?? [])),
    section("Changes", paragraphs(frame.general)),
    ...ends(viewer, present),
    subgraphs(viewer, inner),
    section(count(operators.length, "operator"), typeCounts(operators)),
  ];
}

/** The graph's inputs and outputs that are among these nodes. */
function ends(viewer: Viewer, members: number[]): Child[] {
  const inputs: Element[] = [];
  const captured: Element[] = [];
  const outputs: Element[] = [];
  for (const index of members) {
    const node = at(viewer.graph.nodes, index);
    if (node.kind === "input") {
      const rows = node.outer ? captured : inputs;
      rows.push(...node.outs.map(([, type]) => row("", nodeLink(viewer, index), tensor(viewer, type))));
    } else if (node.kind === "output") {
      // GE has one node for all outputs, so there they go by their producers' names.
      const name = node.type === "output" ? node.name : undefined;
      for (const [source, , , type] of node.ins) {
        outputs.push(row("", nodeLink(viewer, source, name), tensor(viewer, type)));
      }
    }
  }
  return [
    section("Inputs", foldedAfter(MAX_ENDS, inputs)),
    section("Captured", foldedAfter(MAX_ENDS, captured)),
    section(viewer.graph.owner ? "Results" : "Outputs", foldedAfter(MAX_ENDS, outputs)),
  ];
}

function operatorsAmong(viewer: Viewer, members: number[]): Node[] {
  return members.map((index) => at(viewer.graph.nodes, index)).filter((node) => node.kind === "op");
}

function typeCounts(nodes: Node[]): Element[] {
  return tally(nodes.map((node) => node.type)).map(([type, times]) => row(type, times.toLocaleString("en")));
}

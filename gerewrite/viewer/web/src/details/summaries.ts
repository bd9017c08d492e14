// The details of a graph, and of a folded scope.

import { tally } from "../collections";
import { at, type Frame, type Node, type Place, resultWord } from "../data";
import { button, type Child, count, element } from "../dom";
import { membersOf, type Scope } from "../folding/scopes";
import type { Viewer } from "../viewer";
import { figures, ranking } from "./figures";
import { foldedAfter, innerGraphs, link, nodeLink, paragraphs, row, scopesAround, section, tensor } from "./parts";

/** A decoder has two inputs and two outputs for each layer. */
const MAX_ENDS = 6;

const HEADINGS: Record<Scope["kind"], string> = {
  scope: "Scope",
  layer: "Layer",
  prelude: "Before the layers",
  alike: "Parallel parts",
  run: "Run of nodes",
};

const GRAPHS = { model: "Model", subgraph: "Subgraph", function: "Function", step: "One rewrite" };

export function scopeDetails(viewer: Viewer, scope: Scope): Child[] {
  const members = membersOf(scope);
  const unfold = button("", () => viewer.open(scope), "Unfold");
  return [
    element("h2", "", HEADINGS[scope.kind], unfold),
    row("name", scope.name),
    figures(viewer, members),
    ranking(
      viewer,
      members.map((index): Place => [viewer.graphNumber, index]),
    ),
    ...ends(viewer, members),
    section("Operators", typeCounts(operatorsAmong(viewer, members))),
    scopesAround(viewer, scope),
  ];
}

export function graphDetails(viewer: Viewer): Child[] {
  const { frame, graph } = viewer;
  const present = [...graph.nodes.keys()].filter((index) => at(graph.nodes, index).status !== "removed");
  const operators = operatorsAmong(viewer, present);
  // The model also lists the functions that only other functions call, or nothing does.
  const functions = [...frame.graphs.keys()].filter((number) => at(frame.graphs, number).kind === "function");
  const inner = [...graph.nodes.flatMap((node) => node.subgraphs ?? []), ...(graph.kind === "model" ? functions : [])];
  return [
    element("h2", "", GRAPHS[graph.kind]),
    row("name", graph.name),
    graph.role && row("role", graph.role),
    row("dialect", frame.dialect, frame.opset !== null && `, opset ${frame.opset}`),
    graph.kind === "model" && ranking(viewer, allPlaces(frame)),
    figures(viewer, present),
    graph.kind === "model" && section("Report", paragraphs(frame.report ?? [])),
    graph.kind === "model" && section("Changes", paragraphs(frame.general)),
    ...ends(viewer, present),
    ...innerGraphs(viewer, [...new Set(inner)]),
    graph.kind === "function" && section("Calls", foldedAfter(MAX_ENDS, callsOf(viewer))),
    section(count(operators.length, "operator"), typeCounts(operators)),
  ];
}

function allPlaces({ graphs }: Frame): Place[] {
  return graphs.flatMap(({ nodes }, graph) => nodes.map((_, index): Place => [graph, index]));
}

function callsOf(viewer: Viewer): Element[] {
  return viewer.frame.graphs.flatMap(({ nodes }, graph) =>
    nodes.flatMap(({ name, subgraphs }, index) => {
      if (!subgraphs?.includes(viewer.graphNumber)) return [];
      const call = link(() => viewer.goTo([graph, index]), name);
      return row("", call);
    }),
  );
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
    section(resultWord(viewer.graph) === "result" ? "Results" : "Outputs", foldedAfter(MAX_ENDS, outputs)),
  ];
}

function operatorsAmong(viewer: Viewer, members: number[]): Node[] {
  return members.map((index) => at(viewer.graph.nodes, index)).filter((node) => node.kind === "op");
}

function typeCounts(nodes: Node[]): Element[] {
  return tally(nodes.map((node) => node.type)).map(([type, times]) => row(type, times.toLocaleString("en")));
}

// The way from the model down to the subgraph on show.

import { at, graphTitle, nodeAt } from "./data";
import { button, byId, element } from "./dom";
import type { Viewer } from "./viewer";

export function watchPath(viewer: Viewer): void {
  viewer.addEventListener("select", () => byId("path").replaceChildren(...stepsDown(viewer), ...siblings(viewer)));
}

function stepsDown(viewer: Viewer): Element[] {
  const { frame } = viewer;
  const steps: Element[] = [];
  for (let { owner } = viewer.graph; owner; owner = at(frame.graphs, owner[0]).owner) {
    const place = owner;
    const title = `${graphTitle(at(frame.graphs, place[0]))} › ${nodeAt(frame, place).name}`;
    steps.unshift(button("link", () => viewer.goTo(place), title));
  }
  const isUncalled = viewer.graph.kind === "function" && !steps.length;
  return isUncalled ? [button("link", () => viewer.showGraph(0), graphTitle(at(frame.graphs, 0)))] : steps;
}

/** A switch between the subgraphs of one node. */
function siblings(viewer: Viewer): Element[] {
  const { frame, graph } = viewer;
  if (graph.kind === "model" || graph.kind === "step") return [];
  const numbers = (graph.owner && nodeAt(frame, graph.owner).subgraphs) ?? [viewer.graphNumber];
  const buttons = numbers.map((number) => {
    const made = button("", () => viewer.showGraph(number), graphTitle(at(frame.graphs, number)));
    return Object.assign(made, { ariaPressed: String(number === viewer.graphNumber) });
  });
  return [element("span", "siblings", ...buttons)];
}

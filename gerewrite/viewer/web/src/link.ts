// The address names the stage and the selected node, so that it can be passed on.

import { at } from "./data";
import type { Viewer } from "./viewer";

export function linkTo(viewer: Viewer): string {
  const fields = new URLSearchParams();
  if (viewer.index.stages.length > 1) fields.set("stage", String(viewer.stage));
  if (viewer.graphNumber) fields.set("graph", String(viewer.graphNumber));
  if (typeof viewer.selected === "number") fields.set("node", at(viewer.graph.nodes, viewer.selected).name);
  return `${location.href.split("#")[0]}#${fields}`;
}

/** Show what the address names, and from then on keep the address current. */
export function followLink(viewer: Viewer): void {
  const follow = () => {
    const fields = new URLSearchParams(location.hash.slice(1));
    const [stage, graph, name] = [Number(fields.get("stage") ?? -1), Number(fields.get("graph")), fields.get("node")];
    viewer.showStage(viewer.index.stages[stage] ? stage : viewer.stage < 0 ? viewer.index.start : viewer.stage);
    if (name !== null) viewer.goToName(name, graph);
    else if (graph && viewer.frame.graphs[graph]) viewer.showGraph(graph);
    else if (!fields.size) viewer.goToRewrite(0);
  };
  follow();
  addEventListener("hashchange", follow);
  viewer.addEventListener("select", () => {
    // In a notebook the page is a frame without an address.
    if (location.protocol !== "about:") history.replaceState(null, "", linkTo(viewer));
  });
}

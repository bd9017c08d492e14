// The address names the stage, the rewrite and the selected node. So it can be passed on, reloaded and gone back to.

import { at } from "./data";
import { notify } from "./notice";
import type { Viewer } from "./viewer";

/** In a notebook the page is a frame without an address. */
export const hasAddress = location.protocol !== "about:";

/** Marks an entry of the browser's history that only has the selection cleared. The next entry takes its place. */
const PASSING = "passing";

export async function copyLink(viewer: Viewer): Promise<void> {
  try {
    await navigator.clipboard.writeText(linkTo(viewer));
    notify("done", "Link copied");
  } catch {
    notify("warning", "The browser does not let this page copy. The address bar has the link.");
  }
}

/** Show what the address names, and from then on keep the address current. */
export function followLink(viewer: Viewer): void {
  follow(viewer);
  if (!hasAddress) return;
  history.replaceState(null, "", linkTo(viewer));
  addEventListener("popstate", () => {
    follow(viewer);
    history.replaceState(history.state, "", linkTo(viewer));
  });
  // One action may select several times; only where it ends is remembered.
  viewer.addEventListener("select", () => queueMicrotask(() => remember(viewer)));
}

function remember(viewer: Viewer): void {
  const address = linkTo(viewer);
  if (address === location.href) return;
  const hasMoved = Number(fieldsOfAddress().get("graph")) !== viewer.graphNumber;
  const state = typeof viewer.selected === "number" || hasMoved ? null : PASSING;
  if (history.state === PASSING) history.replaceState(state, "", address);
  else history.pushState(state, "", address);
}

function linkTo(viewer: Viewer): string {
  const { selected, graph } = viewer;
  const fields = new URLSearchParams();
  if (viewer.index.stages.length > 1) fields.set("stage", String(viewer.stage));
  if (viewer.rewrite >= 0) fields.set("rewrite", String(viewer.rewrite + 1));
  if (viewer.graphNumber || (viewer.rewrite >= 0 && typeof selected !== "number"))
    fields.set("graph", String(viewer.graphNumber));
  if (typeof selected === "number") {
    const { name } = at(graph.nodes, selected);
    // Names need not be unique, and a new node may have that of the one it replaces.
    if (viewer.nodeNamed(name, viewer.graphNumber) !== selected) fields.set("at", String(selected));
    fields.set("node", name);
  }
  return `${location.href.split("#")[0]}#${fields}`;
}

function fieldsOfAddress(): URLSearchParams {
  return new URLSearchParams(location.hash.slice(1));
}

function follow(viewer: Viewer): void {
  const fields = fieldsOfAddress();
  const number = (name: string) => Number(fields.get(name) ?? Number.NaN);
  const stage = viewer.index.stages[number("stage")] ? number("stage") : viewer.stage;
  viewer.showStage(stage < 0 ? viewer.index.start : stage);

  const refused = viewer.frame.rewrites.findIndex(({ verdict }) => verdict === "refused");
  const rewrite = fields.size ? number("rewrite") - 1 : viewer.index.measure ? -1 : Math.max(refused, 0);
  if (viewer.frame.rewrites[rewrite]) viewer.goToRewrite(rewrite);
  else viewer.rewrite = -1;

  const graph = viewer.frame.graphs[number("graph")] ? number("graph") : 0;
  const name = fields.get("node");
  // The rewrite has been framed, and going to its main node again would undo that.
  if (viewer.rewrite >= 0 && linkTo(viewer) === location.href) return;
  if (name === null) {
    // An address may name a rewrite alone.
    if (viewer.rewrite >= 0 && !fields.has("graph")) return;
    if (graph === viewer.graphNumber) viewer.select(null);
    else viewer.showGraph(graph);
  } else if (at(viewer.frame.graphs, graph).nodes[number("at")]?.name === name) {
    viewer.goTo([graph, number("at")]);
  } else if (!viewer.goToName(name, graph)) {
    notify("warning", `There is no node named ${name} here.`);
  }
}

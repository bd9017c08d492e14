// The keyboard.

import { best } from "./collections";
import { byId } from "./dom";
import { focusOn } from "./panels";
import type { Box } from "./scene";
import type { Viewer } from "./viewer";

export function watchKeys(viewer: Viewer): void {
  // These work wherever no text is typed.
  const commands = actions({
    "/": () => focusOn("find-text"),
    "+": () => viewer.camera.zoomBy(1.25),
    "=": () => viewer.camera.zoomBy(1.25),
    "-": () => viewer.camera.zoomBy(0.8),
    "0": () => viewer.camera.fit(),
    "]": () => viewer.showStage(viewer.stage + 1),
    "[": () => viewer.showStage(viewer.stage - 1),
    n: () => byId("next-rewrite").click(),
    p: () => byId("previous-rewrite").click(),
    "?": () => byId("help").click(),
    d: () => focusOn("details"),
    h: () => byId("horizontal").click(),
  });
  // These mean something else in a list, in a text or on a button, so they need the graph to have the focus.
  const moves = actions({
    ArrowDown: () => move(viewer, "y", 1),
    ArrowUp: () => move(viewer, "y", -1),
    ArrowRight: () => move(viewer, "x", 1),
    ArrowLeft: () => move(viewer, "x", -1),
    Enter: () => viewer.selected !== null && viewer.open(viewer.selected),
    Backspace: () => leave(viewer),
    Escape: () => viewer.select(null),
  });
  addEventListener("keydown", (event) => {
    const target = event.target as Element;
    if (target.closest("dialog") || event.ctrlKey || event.metaKey || event.altKey) return;
    const isOnGraph = !target.closest("header, aside, #rewrites, button, select");
    if (event.key === "Escape" && !isOnGraph) {
      byId("graph").focus();
      return;
    }
    const action = commands.get(event.key) ?? (isOnGraph ? moves.get(event.key) : undefined);
    if (!action || target.closest("input, select")) return;
    event.preventDefault();
    action();
  });
  // Whoever points at a tool is still at work on the graph. A click by key has no `detail`, and leaves the focus.
  const keepFocusOnGraph = ({ detail, target }: MouseEvent) => {
    const isForGraph = (target as Element).closest("#graph, #overview, :is(header, main, #rewrites h2) button");
    if (detail && isForGraph) byId("graph").focus();
  };
  addEventListener("click", keepFocusOnGraph, { capture: true });
}

function actions(byKey: Record<string, () => void>): Map<string, () => void> {
  return new Map(Object.entries(byKey));
}

/** Select the nearest box in a direction; or with nothing selected, the first. */
function move(viewer: Viewer, axis: "x" | "y", side: 1 | -1): void {
  const from = viewer.selectedBox;
  const next = from
    ? best(neighbours(viewer, from, axis, side), (box) => -Math.hypot(box.x - from.x, box.y - from.y))
    : viewer.firstBox;
  if (next) {
    viewer.select(next.item);
    viewer.camera.keepInView(next);
  }
}

/** Along the flow, a box's readers or sources. Across it, the boxes on that side. */
function neighbours({ scene, options }: Viewer, box: Box, axis: "x" | "y", side: 1 | -1): Box[] {
  const flow = options.horizontal ? "x" : "y";
  if (axis !== flow) {
    const isBeside = (other: Box) => (other[axis] - box[axis]) * side > Math.abs(other[flow] - box[flow]);
    return [...scene.boxes.values()].filter(isBeside);
  }
  if (side > 0) return scene.edges.filter((edge) => edge.from === box).map((edge) => edge.to);
  return scene.edges.filter((edge) => edge.to === box).map((edge) => edge.from);
}

function leave(viewer: Viewer): void {
  const scope = viewer.selected === null ? undefined : viewer.scopes.around(viewer.selected).at(-1);
  if (viewer.graph.kind === "step") viewer.leaveCloseUp();
  else if (scope) viewer.fold(scope);
  else if (viewer.graph.owner) viewer.goTo(viewer.graph.owner);
  else if (viewer.graph.kind === "function") viewer.showGraph(0);
}

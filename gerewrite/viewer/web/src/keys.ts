// The keyboard.

import { best } from "./collections";
import { byId } from "./dom";
import type { Box } from "./scene";
import type { Viewer } from "./viewer";

export function watchKeys(viewer: Viewer): void {
  const actions: Record<string, () => void> = {
    "/": () => byId("find-text").focus(),
    "+": () => viewer.camera.zoomBy(1.25),
    "=": () => viewer.camera.zoomBy(1.25),
    "-": () => viewer.camera.zoomBy(0.8),
    "0": () => viewer.camera.fit(),
    "]": () => viewer.showStage(viewer.stage + 1),
    "[": () => viewer.showStage(viewer.stage - 1),
    n: () => byId("next-rewrite").click(),
    p: () => byId("previous-rewrite").click(),
    "?": () => byId("help").click(),
    d: () => byId("details").focus(),
    h: () => byId("horizontal").click(),
    ArrowDown: () => move(viewer, "y", 1),
    ArrowUp: () => move(viewer, "y", -1),
    ArrowRight: () => move(viewer, "x", 1),
    ArrowLeft: () => move(viewer, "x", -1),
    Enter: () => viewer.selected !== null && viewer.open(viewer.selected),
    Backspace: () => leave(viewer),
    Escape: () => viewer.select(null),
  };
  addEventListener("keydown", (event) => {
    const target = event.target as Element;
    const action = Object.hasOwn(actions, event.key) ? actions[event.key] : undefined;
    if (target.closest("dialog") || event.ctrlKey || event.metaKey || event.altKey) return;
    const isScrolling = target.id === "details" && event.key.startsWith("Arrow");
    if (event.key === "Escape" && target.closest("input, select, #details")) {
      byId("graph").focus();
    } else if (action && !isScrolling && !takesKey(target, event.key)) {
      event.preventDefault();
      action();
    }
  });
}

function takesKey(target: Element, key: string): boolean {
  return Boolean(target.closest("input, select") || (key === "Enter" && target.closest("button, summary")));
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
  if (scope) viewer.fold(scope);
  else if (viewer.graph.owner) viewer.goTo(viewer.graph.owner);
}

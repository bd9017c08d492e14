// The keyboard.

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
    ArrowDown: () => move(viewer, (box) => viewer.scene.edges.flatMap((edge) => (edge.from === box ? [edge.to] : []))),
    ArrowUp: () => move(viewer, (box) => viewer.scene.edges.flatMap((edge) => (edge.to === box ? [edge.from] : []))),
    ArrowLeft: () => move(viewer, (box) => beside(viewer, box, -1)),
    ArrowRight: () => move(viewer, (box) => beside(viewer, box, 1)),
    Enter: () => viewer.selected !== null && viewer.open(viewer.selected),
    Backspace: () => leave(viewer),
    Escape: () => viewer.select(null),
  };
  addEventListener("keydown", (event) => {
    const target = event.target as Element;
    const action = Object.hasOwn(actions, event.key) ? actions[event.key] : undefined;
    if (target.closest("dialog") || event.ctrlKey || event.metaKey || event.altKey) return;
    if (target.closest("input, select")) {
      if (event.key === "Escape") byId("graph").focus();
    } else if (action && !(event.key === "Enter" && target.closest("button"))) {
      event.preventDefault();
      action();
    }
  });
}

/** Select the nearest of some boxes; or with nothing selected, the topmost. */
function move(viewer: Viewer, candidates: (box: Box) => Box[]): void {
  const from = viewer.selectedBox;
  const distance = (box: Box) => (from ? Math.hypot(box.x - from.x, box.y - from.y) : box.y);
  const [next] = (from ? candidates(from) : [...viewer.scene.boxes.values()]).sort((a, b) => distance(a) - distance(b));
  if (next) {
    viewer.select(next.item);
    viewer.camera.keepInView(next);
  }
}

function beside(viewer: Viewer, box: Box, side: number): Box[] {
  return [...viewer.scene.boxes.values()].filter((other) => (other.x - box.x) * side > Math.abs(other.y - box.y));
}

function leave(viewer: Viewer): void {
  const scope = viewer.selected === null ? undefined : viewer.scopes.around(viewer.selected).at(-1);
  if (scope) viewer.fold(scope);
  else if (viewer.graph.owner) viewer.goTo(viewer.graph.owner);
}

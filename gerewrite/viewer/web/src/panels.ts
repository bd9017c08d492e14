// A narrow screen has room for one panel under the graph, and tabs choose it. The style sheet does the hiding.

import { byId } from "./dom";
import type { Viewer } from "./viewer";

export function watchPanels(viewer: Viewer): void {
  for (const tab of tabs()) tab.addEventListener("click", () => showPanel(tab.value));
  byId("graph").addEventListener("click", () => showPanel("inspector"), { capture: true });
  const { stages, measure } = viewer.index;
  showPanel(stages.length > 1 && !measure ? "rewrites" : "inspector");
}

/** What is hidden cannot have the focus. */
export function focusOn(id: string): void {
  const target = byId(id);
  showPanel(target.closest("aside > section")?.id ?? "rewrites");
  target.focus();
}

function showPanel(id: string): void {
  document.body.dataset.panel = id;
  for (const tab of tabs()) tab.ariaPressed = String(tab.value === id);
}

function tabs(): HTMLButtonElement[] {
  return [...byId("tabs").querySelectorAll("button")];
}

// Lists the nodes whose name, type or result has the typed text.

import type { Node, Place } from "./data";
import { button, byId, count, element } from "./dom";
import { highlight } from "./highlight";
import type { Viewer } from "./viewer";

const LISTED = 100;

export function watchFind(viewer: Viewer): void {
  const [input, list] = [byId<HTMLInputElement>("find-text"), byId("find-list")];
  const render = () => {
    const text = input.value.trim();
    const found = search(viewer, text.toLowerCase());
    const rows = found.slice(0, LISTED).map(([place, node]) => {
      const name = element("span", "name", node.name);
      highlight(name, text);
      return button(node.status ?? "", () => viewer.goTo(place), name, element("span", "faint", node.type));
    });
    const note = !found.length
      ? "No operator found"
      : found.length > LISTED
        ? `and ${count(found.length - LISTED, "other")}`
        : "";
    list.replaceChildren(...rows, ...(note ? [element("p", "faint", note)] : []));
  };
  input.addEventListener("input", render);
  viewer.addEventListener("stage", render);
  byId("find").addEventListener("keydown", (event) => {
    const stops: HTMLElement[] = [input, ...list.querySelectorAll("button")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) stops[stops.indexOf(event.target as HTMLElement) + step]?.focus();
    else if (event.key === "Enter" && event.target === input) stops[1]?.click();
    else return;
    event.preventDefault();
    event.stopPropagation();
  });
}

/** An exact name comes first, then operators, then constants. */
function search(viewer: Viewer, text: string): [Place, Node][] {
  const ranked: [Place, Node][][] = [[], [], [], []];
  viewer.frame.graphs.forEach((graph, number) => {
    graph.nodes.forEach((node, index) => {
      const name = node.name.toLowerCase();
      const isNamed = name.includes(text);
      const isRelated = () =>
        node.type.toLowerCase().includes(text) || node.outs.some(([each]) => each.toLowerCase().includes(text));
      if ((isNamed || isRelated()) && (node.status !== "removed" || viewer.options.changes)) {
        ranked[name === text ? 0 : node.kind === "const" ? 3 : isNamed ? 1 : 2]?.push([[number, index], node]);
      }
    });
  });
  return ranked.flat();
}

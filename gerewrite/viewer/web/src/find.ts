// The list of nodes whose name, type or result has the typed text.

import { at } from "./data";
import { button, byId, element } from "./dom";
import { highlight } from "./highlight";
import { type Match, matchesOf } from "./matches";
import { focusOn } from "./panels";
import type { Viewer } from "./viewer";

/** The list grows by this many rows whenever its end comes near. */
const BATCH = 100;

export function watchFind(viewer: Viewer): void {
  const [input, list] = [byId<HTMLInputElement>("find-text"), byId("find-list")];
  let matches: Match[] = [];

  const extend = () => {
    const listed = list.querySelectorAll("button").length;
    list.append(...matches.slice(listed, listed + BATCH).map((match) => rowOf(viewer, match, input.value.trim())));
  };
  const render = () => {
    const text = input.value.trim();
    matches = matchesOf(viewer, text);
    list.replaceChildren(matches.length ? "" : element("p", "faint", "No operator found"));
    list.scrollTop = 0;
    byId("find-found").textContent = text && matches.length ? `${matches.length.toLocaleString("en")} found` : "";
    extend();
  };
  const step = (from: EventTarget | null, by: number) => {
    if (by > 0 && from === list.lastElementChild) extend();
    const stops: HTMLElement[] = [input, ...list.querySelectorAll("button")];
    stops[stops.indexOf(from as HTMLElement) + by]?.focus();
  };

  input.addEventListener("input", render);
  viewer.addEventListener("stage", render);
  list.addEventListener("scroll", () => {
    if (list.scrollTop + 2 * list.clientHeight >= list.scrollHeight) extend();
  });
  byId("find").addEventListener("keydown", (event) => {
    if (event.key === "ArrowDown") step(event.target, 1);
    else if (event.key === "ArrowUp") step(event.target, -1);
    else if (event.key === "Enter" && event.target === input) list.querySelector("button")?.click();
    else if (event.key === "Tab" && !event.shiftKey) focusOn("details");
    else if (event.key === "Backspace" && event.target !== input) input.focus();
    else return;
    event.preventDefault();
    event.stopPropagation();
  });
}

function rowOf(viewer: Viewer, match: Match, text: string): Element {
  const name = element("span", "name", element("bdi", "", match.name));
  highlight(name, text);
  const fate = match.fate && element("span", "fate", `${match.fate} ${causeOf(viewer, match)}`);
  const type = element("span", "faint", match.type, match.within && ` in ${match.within}`);
  const row = button(match.fate ?? "", () => choose(viewer, match), name, type, fate);
  // The arrows move through the list, so that Tab can leave it.
  return Object.assign(row, { tabIndex: -1, title: match.name });
}

/** The rule, if the page is of a run; and else the stage. */
function causeOf(viewer: Viewer, { stage, rewrites = [] }: Match): string {
  const own = rewrites.map((number) => at(viewer.frame.rewrites, number));
  const rewrite = own.findLast(({ rule, verdict }) => rule && verdict !== "undone");
  return rewrite ? `by ${rewrite.rule}` : `at ${at(viewer.index.stages, stage).title}`;
}

function choose(viewer: Viewer, { name, stage, graph, node, fate }: Match): void {
  if (fate === "removed") viewer.setOption("changes", true);
  viewer.showStage(stage);
  if (graph === undefined) viewer.goToName(name);
  else if (node === undefined) viewer.showGraph(graph);
  else viewer.goTo([graph, node]);
}

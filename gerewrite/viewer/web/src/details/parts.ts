// The pieces that details are made of.

import { at, dtypeText, formulasOf, type Graph, type Place, shapeText } from "../data";
import { button, type Child, element } from "../dom";
import type { Item } from "../folding/scopes";
import type { Viewer } from "../viewer";

const MAX_ROWS = 200;

export function section(title: string, rows: Element[]): Child {
  return rows.length > 0 && element("section", "", element("h3", "", title), ...foldedAfter(MAX_ROWS, rows));
}

/** A long list ends in a line that counts the rest, and opens to show it. */
export function foldedAfter(limit: number, items: Element[]): Element[] {
  if (items.length <= limit + 1) return items;
  const rest = element("details", "", element("summary", "", `${(items.length - limit).toLocaleString("en")} more`));
  for (const item of items.slice(limit)) rest.append(item);
  return [...items.slice(0, limit), rest];
}

export function row(name: string, ...value: Child[]): Element {
  return element("div", "row", element("span", "key", name), element("span", "value", ...value));
}

export function paragraphs(texts: string[]): Element[] {
  return texts.map((text) => element("p", "", text));
}

export function tensor(viewer: Viewer, number: number): Element {
  const type = at(viewer.frame.types, number);
  const parts = [dtypeText(type), type[2], shapeText(type)].filter((part) => part !== null);
  const formulas = formulasOf(viewer.frame, type).map((formula) => element("code", "preview", formula));
  return element(
    "span",
    "tensor",
    ...parts.map((part) => element("code", "", part)),
    type[3] !== null && element("span", "preview", `as the file declares; inferred: ${type[3]}`),
    formulas.length > 0 && element("details", "", element("summary", "", "formula"), ...formulas),
  );
}

export function link(action: () => void, text: string): Element {
  return button("link", action, text);
}

/** A link to a node of the graph on show. A captured value leads on to its producer. */
export function nodeLink(viewer: Viewer, index: number, text?: string): Element {
  const node = at(viewer.graph.nodes, index);
  const place: Place = node.outer ?? [viewer.graphNumber, index];
  return link(() => viewer.goTo(place), text ?? node.name);
}

export function innerGraphs(viewer: Viewer, numbers: number[]): Child[] {
  const rows = (wanted: Graph["kind"]) =>
    numbers.flatMap((number) => {
      const { kind, role, name } = at(viewer.frame.graphs, number);
      const open = link(() => viewer.enter(number), name || "open");
      return kind === wanted ? row(role, open) : [];
    });
  return [section("Subgraphs", rows("subgraph")), section("Functions", rows("function"))];
}

export function scopesAround(viewer: Viewer, item: Item): Child {
  const links = viewer.scopes.around(item).map((scope) => link(() => viewer.fold(scope), scope.name));
  const rows = links.map((each) => row("fold", each));
  return section("Scopes", rows);
}

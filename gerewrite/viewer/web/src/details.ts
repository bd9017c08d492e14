// The details of what is selected, or else of the model.

import { at, dtypeText, type Node, shapeText } from "./data";
import { button, byId, type Child, count, element } from "./dom";
import { highlight } from "./highlight";
import { linkTo } from "./link";
import type { Scope } from "./scopes";
import type { Viewer } from "./viewer";

const MAX_ROWS = 200;

export function watchDetails(viewer: Viewer): void {
  const search = byId<HTMLInputElement>("details-text");
  const render = () => {
    const { selected } = viewer;
    const parts =
      selected === null
        ? model(viewer)
        : typeof selected === "number"
          ? node(viewer, selected)
          : scope(viewer, selected);
    const content = element("div", "", ...parts);
    byId("details").replaceChildren(content);
    const found = highlight(content, search.value.trim());
    byId("details-found").textContent = !search.value.trim() ? "" : found ? `${found} found` : "Value not found";
    content.querySelector("mark")?.scrollIntoView({ block: "nearest" });
  };
  viewer.addEventListener("select", render);
  search.addEventListener("input", render);
}

function section(title: string, rows: Element[]): Child {
  const rest = rows.length > MAX_ROWS && element("p", "faint", `and ${count(rows.length - MAX_ROWS, "other")}`);
  return rows.length > 0 && element("section", "", element("h3", "", title), ...rows.slice(0, MAX_ROWS), rest);
}

function row(name: string, ...value: Child[]): Element {
  return element("div", "row", element("span", "key", name), element("span", "value", ...value));
}

function tensor(viewer: Viewer, number: number): Element {
  const type = at(viewer.frame.types, number);
  const parts = [dtypeText(type), type[2], shapeText(type)].filter((part) => part !== null);
  return element("span", "tensor", ...parts.map((part) => element("code", "", part)));
}

function link(viewer: Viewer, index: number, text = at(viewer.graph.nodes, index).name): Element {
  return button("link", () => viewer.goTo([viewer.graphNumber, index]), text);
}

function folds(viewer: Viewer, item: Scope | number): Child {
  const rows = viewer.scopes.around(item).map((each) =>
    row(
      "fold",
      button("link", () => viewer.fold(each), each.name),
    ),
  );
  return section("Scopes", rows);
}

function node(viewer: Viewer, index: number): Child[] {
  const { frame, graph } = viewer;
  const own = at(graph.nodes, index);
  const attrs = (frame.attrs[own.attrs ?? -1] ?? []).map(
    ([name, value]) => [name, row(name, element("code", "", value))] as const,
  );
  const readers = graph.nodes.flatMap((each, reader) =>
    each.status === "removed"
      ? []
      : each.ins.flatMap(([source, port]) => (source === index ? [{ reader, port, each }] : [])),
  );
  const inputs = own.ins.map(([source, port, name, type], position) => {
    const from = at(graph.nodes, source);
    const values = from.preview !== undefined && element("code", "preview", from.preview);
    return row(name || String(position), link(viewer, source, from.outs[port]?.[0]), tensor(viewer, type), values);
  });
  const outputs = own.outs.map(([name, type], port) => {
    const mine = readers.filter((each) => each.port === port).slice(0, 12);
    const isReturned = mine.some(({ each }) => each.kind === "output") && element("span", "tag", "model output");
    const links = mine.map(({ reader, each }) => link(viewer, reader, `→ ${each.name}`));
    return row(String(port), element("span", "", name, isReturned), tensor(viewer, type), ...links);
  });
  const copy = button("", () => navigator.clipboard?.writeText(linkTo(viewer)).catch(() => {}), "Copy link");
  return [
    element("h2", "", own.type, own.status && element("span", `tag ${own.status}`, own.status), copy),
    row("name", own.name),
    row("type", own.type),
    Boolean(own.stream || viewer.options.streams) && row("stream", String(own.stream ?? 0)),
    own.preview !== undefined && row("values", element("code", "preview", own.preview)),
    section("Origin", origin(viewer, own)),
    section("History", history(viewer, own)),
    section(
      "Changes",
      (own.changes ?? []).map((change) => element("p", "", change)),
    ),
    section(
      "Subgraphs",
      (own.subgraphs ?? []).map((each) =>
        row(
          "open",
          button("link", () => viewer.showGraph(each), at(frame.graphs, each).name || "subgraph"),
        ),
      ),
    ),
    section(
      "Attributes",
      attrs.flatMap(([name, made]) => (name.startsWith("_") ? [] : [made])),
    ),
    section("Inputs", inputs),
    section("Outputs", outputs),
    section(
      "Runs after",
      (own.after ?? []).map((source) => row("control", link(viewer, source))),
    ),
    folds(viewer, index),
    section(
      "Private attributes",
      attrs.flatMap(([name, made]) => (name.startsWith("_") ? [made] : [])),
    ),
  ];
}

function origin(viewer: Viewer, own: Node): Element[] {
  const [passes, replaced] = own.origin ?? [[], []];
  const names = replaced.map((name) => {
    const index = viewer.graph.nodes.findIndex((each) => each.name === name && each.status === "removed");
    return index < 0 || !viewer.options.changes ? element("span", "", name) : link(viewer, index);
  });
  return [
    ...(passes.length ? [row("made by", passes.join(", "))] : []),
    ...(names.length ? [row("replaces", ...names)] : []),
  ];
}

function history(viewer: Viewer, own: Node): Element[] {
  const { stages, history: all } = viewer.index;
  const events = (stages.length > 2 && Object.hasOwn(all, own.name) && all[own.name]) || [];
  return events.map(([stage, status]) =>
    row(
      status,
      button("link", () => viewer.showStage(stage), at(stages, stage).title),
    ),
  );
}

function scope(viewer: Viewer, own: Scope): Child[] {
  const members = (each: Scope | number): Node[] =>
    typeof each === "number" ? [at(viewer.graph.nodes, each)] : each.children.flatMap(members);
  return [
    element(
      "h2",
      "",
      "Scope",
      button("", () => viewer.open(own), "Unfold"),
    ),
    row("name", own.name),
    section("Operators", tally(members(own))),
    folds(viewer, own),
  ];
}

function model(viewer: Viewer): Child[] {
  const { frame, graph } = viewer;
  const present = [...graph.nodes.entries()].filter(([, each]) => each.status !== "removed");
  const inputs = present.flatMap(([index, each]) =>
    each.kind === "input" ? each.outs.map(([, type]) => row("", link(viewer, index), tensor(viewer, type))) : [],
  );
  const outputs = present.flatMap(([, each]) =>
    each.kind === "output"
      ? each.ins.map(([source, , , type]) =>
          row("", link(viewer, source, each.type === "output" ? each.name : undefined), tensor(viewer, type)),
        )
      : [],
  );
  const operators = present.flatMap(([, each]) => (each.kind === "op" ? [each] : []));
  return [
    element("h2", "", graph.owner ? "Subgraph" : "Model"),
    row("name", graph.name),
    row("dialect", frame.dialect, frame.opset !== null && `, opset ${frame.opset}`),
    section(
      "Changes",
      frame.general.map((change) => element("p", "", change)),
    ),
    section("Inputs", inputs),
    section("Outputs", outputs),
    section(
      "Subgraphs",
      frame.graphs.flatMap((each, number) =>
        each.owner?.[0] === viewer.graphNumber
          ? [
              row(
                "open",
                button("link", () => viewer.showGraph(number), each.name || "subgraph"),
              ),
            ]
          : [],
      ),
    ),
    section(count(operators.length, "operator"), tally(operators)),
  ];
}

function tally(nodes: Node[]): Element[] {
  const counts = new Map<string, number>();
  for (const { type } of nodes) counts.set(type, (counts.get(type) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1]).map(([type, number]) => row(type, number.toLocaleString("en")));
}

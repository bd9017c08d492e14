// The details of a node. Its inputs and outputs come first: a compiled node has dozens of attributes.

import { at, type Node, nodeAt } from "../data";
import { button, type Child, element } from "../dom";
import { copyLink, hasAddress } from "../link";
import { clipped } from "../text";
import type { Viewer } from "../viewer";
import { documentation } from "./documentation";
import { figures } from "./figures";
import { foldedAfter, innerGraphs, link, nodeLink, paragraphs, row, scopesAround, section, tensor } from "./parts";
import { rewritesOf } from "./rewrite";

const MAX_LINKS = 24;
const MAX_REPLACED = 4;
const RESULTS = { model: "model output", subgraph: "subgraph result", function: "function result", step: "output" };

export function nodeDetails(viewer: Viewer, index: number): Child[] {
  const own = at(viewer.graph.nodes, index);
  const status = own.status && element("span", `tag ${own.status}`, own.status);
  const copy = hasAddress && button("", () => copyLink(viewer), "Copy link");
  const { stream = 0 } = own;
  const attrs = viewer.frame.attrs[own.attrs ?? -1] ?? [];
  const publicAttrs = attrs.filter(([name]) => !name.startsWith("_"));
  const privateAttrs = attrs.filter(([name]) => name.startsWith("_"));
  const attribute = ([name, value]: [string, string]) => row(name, element("code", "attribute", value));
  return [
    element("h2", "", own.type, status, copy),
    row("name", own.name),
    row("type", own.type),
    (stream > 0 || viewer.options.streams) && row("stream", stream < 0 ? "none" : String(stream)),
    own.preview !== undefined && row("values", element("code", "preview", own.preview)),
    own.outer && row("producer", nodeLink(viewer, index, nodeAt(viewer.frame, own.outer).name)),
    viewer.graph.kind === "step" && placeInWhole(viewer, own),
    figures(viewer, [index]),
    section("Changes", paragraphs(own.changes ?? [])),
    section("Origin", origin(viewer, own)),
    section("Rewrites", foldedAfter(MAX_REPLACED, rewritesOf(viewer, own))),
    section("History", history(viewer, own)),
    ...innerGraphs(viewer, own.subgraphs ?? []),
    section("Inputs", inputs(viewer, own)),
    section("Outputs", outputs(viewer, index)),
    section("Was read by", foldedAfter(MAX_LINKS, formerReaders(viewer, index))),
    ...ordering(viewer, index),
    section("Attributes", publicAttrs.map(attribute)),
    section("Documentation", documentation(viewer.frame.documentation[own.documentation ?? -1])),
    scopesAround(viewer, index),
    section("Private attributes", privateAttrs.map(attribute)),
  ];
}

/** A step shows only some of a node's edges. */
function placeInWhole(viewer: Viewer, { whole, status }: Node): Element {
  const remark = status ? "" : "A neighbour of the rewrite, with only its edges to that. ";
  const way = whole && link(() => viewer.goTo(whole), "Show it in the whole graph");
  return element("p", "faint", remark, way ?? "The model has it neither before the run nor after.");
}

function inputs(viewer: Viewer, own: Node): Element[] {
  return own.ins.map(([source, port, name, type], position) => {
    const key = name || String(position);
    const from = at(viewer.graph.nodes, source);
    const { preview } = from.outer ? nodeAt(viewer.frame, from.outer) : from;
    const values = preview !== undefined && element("code", "preview", preview);
    return row(key, nodeLink(viewer, source, from.outs[port]?.[0]), tensor(viewer, type), values);
  });
}

function outputs(viewer: Viewer, index: number): Element[] {
  const { nodes, kind } = viewer.graph;
  return at(nodes, index).outs.flatMap(([name, type], port) => {
    // An optional output that is left out has no name.
    if (!name) return [];
    const readers = others(viewer, index, ({ ins }) => ins.some((each) => each[0] === index && each[1] === port));
    const isReturned = readers.some((reader) => at(nodes, reader).kind === "output");
    const tag = isReturned && element("span", "tag", RESULTS[kind]);
    const links = readers.map((reader) => nodeLink(viewer, reader, `→ ${at(nodes, reader).name}`));
    return row(String(port), element("span", "", name, tag), tensor(viewer, type), ...foldedAfter(MAX_LINKS, links));
  });
}

/** The nodes that stay, and now read something else in a removed node's place. */
function formerReaders(viewer: Viewer, index: number): Element[] {
  const readers = others(viewer, index, ({ gone = [] }) => gone.includes(index));
  return readers.map((reader) => row("", nodeLink(viewer, reader)));
}

/** Control edges and events, in both directions. */
function ordering(viewer: Viewer, index: number): Child[] {
  const own = at(viewer.graph.nodes, index);
  const rows = (kind: string, nodes: number[] = []) => nodes.map((each) => row(kind, nodeLink(viewer, each)));
  const followers = others(viewer, index, ({ after = [] }) => after.includes(index));
  const receivers = others(viewer, index, ({ waits = [] }) => waits.includes(index));
  return [
    section("Runs after", foldedAfter(MAX_LINKS, [...rows("event", own.waits), ...rows("control", own.after)])),
    section("Runs before", foldedAfter(MAX_LINKS, [...rows("event", receivers), ...rows("control", followers)])),
  ];
}

/** The nodes that meet a condition. Removed ones count only for a node that is removed too. */
function others(viewer: Viewer, index: number, meets: (node: Node) => boolean): number[] {
  const { nodes } = viewer.graph;
  const isRemoved = (each: number) => at(nodes, each).status === "removed";
  return [...nodes.keys()].filter((each) => meets(at(nodes, each)) && (isRemoved(index) || !isRemoved(each)));
}

function origin(viewer: Viewer, own: Node): Element[] {
  const [passes, replaced] = own.origin ?? [[], []];
  const names = replaced.map((name) => {
    const index = viewer.graph.nodes.findIndex((each) => each.name === name && each.status === "removed");
    return index < 0 || !viewer.options.changes
      ? element("span", "", name)
      : nodeLink(viewer, index, clipped(name, 28));
  });
  return [
    ...(passes.length ? [row("made by", passes.join(", "))] : []),
    ...(names.length ? [row("replaces", ...foldedAfter(MAX_REPLACED, names))] : []),
  ];
}

function history(viewer: Viewer, own: Node): Element[] {
  const { stages } = viewer.index;
  const events = stages.length > 2 ? (viewer.history.get(own.name) ?? []) : [];
  return events.map(([stage, status]) => {
    const show = link(() => viewer.showStage(stage), at(stages, stage).title);
    return row(status, show);
  });
}

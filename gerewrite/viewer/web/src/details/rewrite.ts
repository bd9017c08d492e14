// The details of a rewrite: its rule and its verdict, and for a refused one the evidence.

import { at, type Excerpt, type Node, type Refusal, ruleOf, type Status } from "../data";
import { type Child, element } from "../dom";
import { clipped } from "../text";
import { verdictTag } from "../verdicts";
import type { Viewer } from "../viewer";
import { foldedAfter, link, nodeLink, paragraphs, row, section } from "./parts";

const NO_VERDICT = "This is a difference between two files, which hold no verdict.";
const MAX_LISTED = 12;

/** The current rewrite, for as long as its step is on show, or the selection stays within it. */
export function rewriteCard(viewer: Viewer): Child {
  const { selected } = viewer;
  const rewrite = viewer.frame.rewrites[viewer.rewrite];
  if (!rewrite) return null;
  const isWithin = typeof selected === "number" ? viewer.members.has(selected) : selected === null && !rewrite.at;
  if (!isWithin && viewer.graph.kind !== "step") return null;
  const { rule, title, why = NO_VERDICT, caveats = [], then, refusal } = rewrite;
  return element(
    "div",
    `card ${rewrite.verdict ?? ""}`,
    element("div", "heading", element("b", "", rule || title), verdictTag(rewrite)),
    why && element("p", "", why),
    ...foldedAfter(1, paragraphs(caveats)),
    then !== undefined && element("p", "", "Its result was replaced in turn, by ", rewriteLink(viewer, then)),
    ...(refusal ? evidence(refusal) : []),
    section("Replaced", members(viewer, "removed")),
    section("Made", members(viewer, "added")),
    section("Changed", members(viewer, "changed")),
  );
}

/** Operators come before constants. */
function members(viewer: Viewer, status: Status): Element[] {
  const nodeOf = (index: number) => at(viewer.graph.nodes, index);
  const isConstant = (index: number) => Number(nodeOf(index).kind === "const");
  const own = [...viewer.members].filter((index) => nodeOf(index).status === status);
  const rows = own
    .sort((a, b) => isConstant(a) - isConstant(b))
    .map((index) => row(nodeOf(index).type, nodeLink(viewer, index, clipped(nodeOf(index).name, 30))));
  return foldedAfter(MAX_LISTED, rows);
}

/** The rewrites that a node has a part in, but for the one on show. */
export function rewritesOf(viewer: Viewer, { rewrites = [] }: Node): Element[] {
  return rewrites
    .filter((number) => number !== viewer.rewrite || viewer.graph.kind !== "step")
    .map((number) => element("p", "", rewriteLink(viewer, number), verdictTag(at(viewer.frame.rewrites, number))));
}

function rewriteLink(viewer: Viewer, number: number): Element {
  return link(() => viewer.goToRewrite(number), `${ruleOf(at(viewer.frame.rewrites, number))} (rewrite ${number + 1})`);
}

function evidence({ message, sizes, inputs, results, worst }: Refusal): Child[] {
  if (!worst && !inputs.length) return paragraphs([message]);
  const code = (text: string) => element("code", "", text);
  const worstRows = worst && [
    row("at", code(worst.element)),
    row("before", code(worst.before)),
    row("after", code(worst.after)),
    ...(worst.allowed ? [row("allowed", code(`± ${worst.allowed}`), " for rounding")] : []),
  ];
  return [
    worstRows ? section("Worst element", worstRows) : element("p", "", message),
    section("Failing input", [...(sizes ? [row("sizes", code(sizes))] : []), ...inputs.map(excerpt)]),
    section("Result", results.map(excerpt)),
    worstRows && section("Message", paragraphs([message])),
  ];
}

function excerpt({ name, type, size, start, elements, marked }: Excerpt): Element {
  const cells = elements.map((text, offset) => element(start + offset === marked ? "b" : "span", "", text));
  const values = element("code", "elements", start > 0 && "…", ...cells, start + cells.length < size && "…");
  const tensor = element("span", "tensor", element("code", "", type));
  return element("div", "excerpt", element("p", "", name, " ", tensor), values);
}

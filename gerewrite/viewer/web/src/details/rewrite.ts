// The details of a rewrite: its rule and its verdict, and for a refused one the evidence.

import { at, type Excerpt, type Refusal } from "../data";
import { type Child, element } from "../dom";
import { verdictTag } from "../verdicts";
import type { Viewer } from "../viewer";
import { foldedAfter, link, paragraphs, row, section } from "./parts";

const NO_VERDICT = "This is a difference between two files, which hold no verdict.";
const NOWHERE = "It has no node that the model has before the passes or after them.";

/** The current rewrite, for as long as the selection stays within it. */
export function rewriteCard(viewer: Viewer): Child {
  const { selected } = viewer;
  const rewrite = viewer.frame.rewrites[viewer.rewrite];
  if (!rewrite) return null;
  const isWithin = typeof selected === "number" ? viewer.members.has(selected) : selected === null && !rewrite.at;
  if (!isWithin) return null;
  const { rule, title, why = NO_VERDICT, caveats = [], then, refusal } = rewrite;
  return element(
    "div",
    `card ${rewrite.verdict ?? ""}`,
    element("div", "heading", element("b", "", rule || title), verdictTag(rewrite)),
    why && element("p", "", why),
    ...foldedAfter(1, paragraphs(caveats)),
    !rewrite.at && !refusal && element("p", "faint", NOWHERE),
    then !== undefined && element("p", "", "Its result was replaced in turn, by ", rewriteLink(viewer, then)),
    ...(refusal ? evidence(refusal) : []),
  );
}

/** The other rewrites that a node has a part in. */
export function rewritesOf(viewer: Viewer, index: number): Element[] {
  return viewer.frame.rewrites.flatMap((rewrite, number) => {
    const hasPart = rewrite.at?.[0] === viewer.graphNumber && rewrite.nodes.includes(index);
    if (!hasPart || !rewrite.verdict || number === viewer.rewrite) return [];
    return element("p", "", rewriteLink(viewer, number), verdictTag(rewrite));
  });
}

function rewriteLink(viewer: Viewer, number: number): Element {
  return link(() => viewer.goToRewrite(number), `${at(viewer.frame.rewrites, number).rule} (rewrite ${number + 1})`);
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

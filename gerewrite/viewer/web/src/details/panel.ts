// The details of what is selected, or else of the graph, with a search of their own.

import { byId, type Child, element } from "../dom";
import { highlight } from "../highlight";
import type { Viewer } from "../viewer";
import { nodeDetails } from "./node";
import { rewriteCard } from "./rewrite";
import { graphDetails, scopeDetails } from "./summaries";

export function watchDetails(viewer: Viewer): void {
  const [search, panel] = [byId<HTMLInputElement>("details-text"), byId("details")];
  let marks: Element[] = [];
  let current = 0;

  const render = () => {
    const hadFocus = panel.contains(document.activeElement);
    const content = element("div", "", rewriteCard(viewer), ...detailsOf(viewer));
    panel.replaceChildren(content);
    panel.scrollTop = 0;
    if (hadFocus) panel.focus();

    const text = search.value.trim();
    marks = highlight(content, text);
    // Of a weight the page has only the first values, and says nothing of the others.
    const absence = content.textContent.includes(", …]") ? "Not in what is shown" : "Value not found";
    byId("details-found").textContent = text && absence;
    byId("next-match").hidden = byId("previous-match").hidden = marks.length < 2;
    for (const folded of content.querySelectorAll<HTMLDetailsElement>("details:has(mark)")) folded.open = true;
    goToMatch(0);
  };
  const goToMatch = (number: number) => {
    if (!marks.length) return;
    marks[current]?.classList.remove("current");
    current = (number + marks.length) % marks.length;
    marks[current]?.classList.add("current");
    marks[current]?.scrollIntoView({ block: "nearest" });
    byId("details-found").textContent = `${(current + 1).toLocaleString("en")} of ${marks.length.toLocaleString("en")}`;
  };

  viewer.addEventListener("select", render);
  search.addEventListener("input", render);
  search.addEventListener("keydown", ({ key, shiftKey }) => {
    if (key === "Enter") goToMatch(current + (shiftKey ? -1 : 1));
  });
  byId("next-match").addEventListener("click", () => goToMatch(current + 1));
  byId("previous-match").addEventListener("click", () => goToMatch(current - 1));
}

function detailsOf(viewer: Viewer): Child[] {
  const { selected } = viewer;
  if (selected === null) return graphDetails(viewer);
  return typeof selected === "number" ? nodeDetails(viewer, selected) : scopeDetails(viewer, selected);
}

// The details of what is selected, or else of the graph, with a search of their own.

import { byId, type Child, element } from "../dom";
import { highlight } from "../highlight";
import type { Viewer } from "../viewer";
import { nodeDetails } from "./node";
import { rewriteCard } from "./rewrite";
import { graphDetails, scopeDetails } from "./summaries";

export function watchDetails(viewer: Viewer): void {
  const [search, panel] = [byId<HTMLInputElement>("details-text"), byId("details")];
  const render = () => {
    const hadFocus = panel.contains(document.activeElement);
    const content = element("div", "", rewriteCard(viewer), ...detailsOf(viewer));
    panel.replaceChildren(content);
    panel.scrollTop = 0;
    if (hadFocus) panel.focus();

    const text = search.value.trim();
    const found = highlight(content, text);
    const outcome = found ? `${found} found` : "Value not found";
    byId("details-found").textContent = text ? outcome : "";
    for (const folded of content.querySelectorAll<HTMLDetailsElement>("details:has(mark)")) folded.open = true;
    content.querySelector("mark")?.scrollIntoView({ block: "nearest" });
  };
  viewer.addEventListener("select", render);
  search.addEventListener("input", render);
}

function detailsOf(viewer: Viewer): Child[] {
  const { selected } = viewer;
  if (selected === null) return graphDetails(viewer);
  return typeof selected === "number" ? nodeDetails(viewer, selected) : scopeDetails(viewer, selected);
}

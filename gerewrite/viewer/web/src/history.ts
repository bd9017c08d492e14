// The selector of stages, and the list of rewrites.

import { at, nodeAt } from "./data";
import { button, byId, count, element } from "./dom";
import { totals, verdictTag } from "./verdicts";
import type { Viewer } from "./viewer";

/** The list shows this many rewrites around the current one. */
const LISTED = 300;

export function watchHistory(viewer: Viewer): void {
  const [stages, list] = [byId<HTMLSelectElement>("stage"), byId("rewrite-list")];
  stages.hidden = byId("show-changes").hidden = viewer.index.stages.length < 2;
  for (const { title, rewrites } of viewer.index.stages) {
    stages.add(new Option(rewrites ? `${title} (${count(rewrites, "change")})` : title));
  }
  stages.addEventListener("change", () => viewer.showStage(stages.selectedIndex));
  byId("next-rewrite").addEventListener("click", () => viewer.goToRewrite(viewer.rewrite + 1));
  byId("previous-rewrite").addEventListener("click", () => viewer.goToRewrite(Math.max(viewer.rewrite, 0) - 1));
  byId("leave-close-up").addEventListener("click", () => viewer.leaveCloseUp());

  let listed = "";
  let rows: Element[] = [];
  viewer.addEventListener("select", () => {
    const { rewrites, check } = viewer.frame;
    const start = Math.floor(Math.max(viewer.rewrite, 0) / LISTED) * LISTED;
    byId("close-up").hidden = viewer.leftOut === null;
    byId("left-out").textContent = `A close-up, without ${count(viewer.leftOut ?? 0, "other node")}`;
    stages.selectedIndex = viewer.stage;
    byId("rewrite-count").textContent =
      `${viewer.rewrite < 0 ? "" : `${viewer.rewrite + 1} of `}${count(rewrites.length, "rewrite")}`;
    if (listed !== `${viewer.stage} ${start}`) {
      listed = `${viewer.stage} ${start}`;
      const numbers = [...rewrites.keys()].slice(start, start + LISTED);
      const turn = (text: string, number: number) => button("link", () => viewer.goToRewrite(number), text);
      const later = rewrites.length - start - LISTED;
      rows = numbers.map((number) => rowOf(viewer, number));
      list.replaceChildren(...rows);
      if (start) list.prepend(turn(`${start.toLocaleString("en")} before`, start - 1));
      if (later > 0) list.append(turn(`${later.toLocaleString("en")} more`, start + LISTED));
      byId("totals").replaceChildren(...totals(viewer));
      byId("whole-model").textContent = check ? `Whole model: ${check}` : "";
    }
    for (const [offset, row] of rows.entries()) {
      row.setAttribute("aria-current", String(start + offset === viewer.rewrite));
    }
    rows[viewer.rewrite - start]?.scrollIntoView({ block: "nearest" });
  });
}

function rowOf(viewer: Viewer, number: number): Element {
  const rewrite = at(viewer.frame.rewrites, number);
  const { rule, title, verdict, why } = rewrite;
  return button(
    "",
    () => viewer.goToRewrite(number),
    rule && element("span", "heading", element("b", "", rule), verdictTag(rewrite)),
    element("span", "title", title),
    verdict === "unverified" && element("span", "why", why),
    rewrite.at && element("span", "faint", nodeAt(viewer.frame, rewrite.at).name),
  );
}

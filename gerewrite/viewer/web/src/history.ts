// The selector of stages, and the list of rewrites.

import { at } from "./data";
import { button, byId, count, element } from "./dom";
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

  let listed = "";
  viewer.addEventListener("select", () => {
    const { rewrites, graphs } = viewer.frame;
    const start = Math.floor(Math.max(viewer.rewrite, 0) / LISTED) * LISTED;
    stages.selectedIndex = viewer.stage;
    byId("rewrite-count").textContent =
      `${viewer.rewrite < 0 ? "" : `${viewer.rewrite + 1} of `}${count(rewrites.length, "rewrite")}`;
    if (listed !== `${viewer.stage} ${start}`) {
      listed = `${viewer.stage} ${start}`;
      const rows = rewrites.slice(start, start + LISTED).map(({ title, rule, at: [graph, node] }, offset) => {
        const where = element("span", "faint", at(at(graphs, graph).nodes, node).name);
        return button(
          "",
          () => viewer.goToRewrite(start + offset),
          rule && element("b", "", rule),
          element("span", "", title),
          where,
        );
      });
      list.replaceChildren(...rows);
    }
    for (const [offset, row] of [...list.children].entries()) {
      row.setAttribute("aria-current", String(start + offset === viewer.rewrite));
    }
    list.children[viewer.rewrite - start]?.scrollIntoView({ block: "nearest" });
  });
}

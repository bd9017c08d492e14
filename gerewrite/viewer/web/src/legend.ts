// The choice among the measures that a page holds, and what their colours mean.

import type { Measure } from "./data";
import { byId, element } from "./dom";
import { MEASURES } from "./measures";
import type { Viewer } from "./viewer";

export function watchLegend(viewer: Viewer): void {
  const choice = byId<HTMLSelectElement>("measure");
  choice.addEventListener("change", () => viewer.setOption("measure", (choice.value || null) as Measure | null));
  viewer.addEventListener("stage", () => {
    const held = Object.keys(viewer.frame.measures) as Measure[];
    const options = held.map((measure) => new Option(`Colour: ${MEASURES[measure].title.toLowerCase()}`, measure));
    choice.replaceChildren(new Option("Colour: operators", ""), ...options);
    choice.hidden = !held.length;
    choice.value = viewer.measure ?? "";
  });
  viewer.addEventListener("select", () => showLegend(viewer));
}

function showLegend({ measure, scene }: Viewer): void {
  const legend = byId("legend");
  legend.hidden = !measure || !scene.thresholds;
  if (!measure || !scene.thresholds) return;
  const { title, adds, text } = MEASURES[measure];
  const labels = ["less", ...scene.thresholds.map((each) => `≥ ${text(each)}`)];
  const swatch = (heat: string, label: string) => element("div", heat, element("i", ""), label);
  legend.replaceChildren(
    element("b", "", title),
    ...labels.map((label, heat) => swatch(`heat-${heat}`, label)).reverse(),
    swatch("heat-none", "no figure"),
    element("div", "faint", adds ? "⊞ has the sum" : "⊞ has the worst"),
  );
}

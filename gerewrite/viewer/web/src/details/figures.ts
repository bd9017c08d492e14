// The time, the cost and the error of what is selected, and the nodes in it that have the most.

import { at, type Measure, nodeAt, type Place } from "../data";
import { type Child, element } from "../dom";
import { figureOf, figureText, MEASURES } from "../measures";
import { clipped } from "../text";
import type { Viewer } from "../viewer";
import { link, row, section } from "./parts";

const RANKED = 8;

/** Of some nodes of the graph on show, together. */
export function figures({ frame, graph }: Viewer, members: number[]): Child {
  const nodes = members.map((index) => at(graph.nodes, index));
  const rows = (Object.keys(frame.measures) as Measure[]).flatMap((measure) => {
    const figure = figureOf(frame, nodes, measure);
    return figure ? row(MEASURES[measure].title.toLowerCase(), figureText(frame, measure, figure)) : [];
  });
  return section("Measured", rows);
}

/** By the measure that gives the colours. */
export function ranking(viewer: Viewer, places: Place[]): Child {
  const { frame, measure } = viewer;
  if (!measure) return null;
  const { title, adds } = MEASURES[measure];
  const candidates = places.flatMap((place) => {
    const node = nodeAt(frame, place);
    const value = node.figures?.[measure];
    return value && (adds || node.leads) ? { place, node, value } : [];
  });
  const highest = candidates.sort((a, b) => b.value - a.value).slice(0, RANKED);
  const rows = highest.map(({ place, node, value }) => {
    const way = link(() => viewer.goTo(place), clipped(node.name, 32));
    return row(figureText(frame, measure, { value, isPartial: false }), way);
  });
  return section(`${title}: the highest`, [...rows, element("p", "faint", frame.measures[measure])]);
}

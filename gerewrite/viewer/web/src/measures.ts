// The time, the cost and the error of nodes and of folded blocks, and the colours that stand for them.

import { sum } from "./collections";
import { at, type Frame, type Measure, type Node } from "./data";

interface Kind {
  title: string;
  /** Costs add up over a block. Of errors it has the worst. */
  adds: boolean;
  text: (value: number) => string;
}

export const MEASURES: Record<Measure, Kind> = {
  seconds: { title: "Time", adds: true, text: (value) => scaled(value * 1e6, ["µs", "ms", "s"]) },
  macs: { title: "Multiply-adds", adds: true, text: (value) => scaled(value, ["", "k", "M", "G", "T"]) },
  bytes: { title: "Bytes", adds: true, text: (value) => scaled(value, ["B", "kB", "MB", "GB", "TB"]) },
  own_error: { title: "Own error", adds: false, text: errorText },
  error: { title: "Error as run", adds: false, text: errorText },
};
/** How many colours graph.css has. */
const CLASSES = 6;

export interface Figure {
  /** Null if nothing is known. */
  value: number | null;
  /** Whether some of the nodes have no figure, so that it is only a lower bound. */
  isPartial: boolean;
}

/** Of some nodes together, with all in their subgraphs. Inputs and constants have none. */
export function figureOf(frame: Frame, nodes: Node[], measure: Measure): Figure | undefined {
  const values = withInner(frame, nodes)
    .map(({ figures }) => figures?.[measure])
    .filter((value) => value !== undefined);
  if (!values.length) return undefined;
  const known = values.filter((value) => value !== null);
  const value = MEASURES[measure].adds ? sum(known) : known.reduce((a, b) => Math.max(a, b), 0);
  const isPartial = known.length < values.length;
  return { value: isPartial && !value ? null : value, isPartial };
}

function withInner(frame: Frame, nodes: Node[]): Node[] {
  const all = [...nodes];
  // The loop also visits what is added on the way.
  for (const { subgraphs = [] } of all) {
    const inner = subgraphs.map((number) => at(frame.graphs, number)).filter(({ kind }) => kind === "subgraph");
    for (const node of inner.flatMap((graph) => graph.nodes)) all.push(node);
  }
  return all;
}

const totals = new WeakMap<Frame, Map<Measure, number>>();

/** With its share of the whole model, if it adds up. */
export function figureText(frame: Frame, measure: Measure, { value, isPartial }: Figure): string {
  if (value === null) return "not measured";
  const { adds, text } = MEASURES[measure];
  const known = totals.get(frame) ?? new Map<Measure, number>();
  const total = known.get(measure) ?? figureOf(frame, at(frame.graphs, 0).nodes, measure)?.value ?? 0;
  totals.set(frame, known.set(measure, total));
  const share = adds && value ? ` · ${((100 * value) / total).toFixed(1)}%` : "";
  return `${isPartial ? "≥ " : ""}${text(value)}${share}`;
}

/** Where each colour but the palest begins: at 1, 3, 10 and so on, up to the largest of the values. */
export function thresholdsFor(values: number[]): number[] {
  const largest = values.filter((value) => value < Number.MAX_VALUE).reduce((a, b) => Math.max(a, b), 0) || 1;
  const exponent = Math.floor(Math.log10(largest));
  const round = [3, 2, 1, 0].flatMap((lower) => [1, 3].map((digit) => Number(`${digit}e${exponent - lower}`)));
  return round.filter((each) => each <= largest).slice(1 - CLASSES);
}

/** The class of graph.css that has a figure's colour. */
export function heatOf(figure: Figure | undefined, thresholds: number[]): string {
  const value = figure?.value ?? null;
  return value === null ? "heat-none" : `heat-${thresholds.filter((each) => each <= value).length}`;
}

function scaled(value: number, units: string[]): string {
  const power = Math.min(Math.max(Math.floor(Math.log10(value) / 3), 0), units.length - 1);
  return `${Number((value / 1000 ** power).toPrecision(3))} ${units[power]}`.trim();
}

function errorText(value: number): string {
  if (value === Number.MAX_VALUE) return "infinite";
  const rounded = Number(value.toPrecision(3));
  return rounded && (rounded < 1e-3 || rounded >= 1e4) ? rounded.toExponential() : String(rounded);
}

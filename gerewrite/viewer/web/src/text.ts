// Fits text into boxes.

import { count } from "./dom";

const ruler = document.createElement("canvas").getContext("2d");

/** `font` is a weight and a size, as in graph.css. */
export function textWidth(text: string, font: string): number {
  if (!ruler) return text.length * 7;
  ruler.font = `${font} system-ui, sans-serif`;
  return ruler.measureText(text).width;
}

/** Of a name with scopes, the end says the most. */
export function clipped(text: string, length: number): string {
  if (text.length <= length) return text;
  return text.includes("/") ? `…${text.slice(1 - length)}` : `${text.slice(0, length - 1)}…`;
}

/** The first of some texts, and a count of the rest. */
export function atMost(texts: string[], limit: number, noun: string): string[] {
  return texts.length > limit ? [...texts.slice(0, limit), `and ${count(texts.length - limit, noun)}`] : texts;
}

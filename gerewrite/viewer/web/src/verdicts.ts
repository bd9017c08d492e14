// Whether rewrites have held: one tag for each, and the totals.

import { tally } from "./collections";
import type { Rewrite, Verdict } from "./data";
import { button, element } from "./dom";
import type { Viewer } from "./viewer";

/** In the order of the totals, the worst first. */
const WORDS: Record<Verdict, string> = {
  refused: "refused",
  undone: "undone",
  unverified: "unverified",
  checked: "values not claimed",
  verified: "verified",
  proved: "proved",
  overReals: "proved in exact arithmetic",
};
const PROOFS: string[] = ["proved", "overReals"];

export function verdictTag({ verdict }: Rewrite): Element | undefined {
  return verdict && element("span", `tag ${verdict}`, verdict === "verified" ? "tested on samples" : WORDS[verdict]);
}

/** As on the terminal, proved rewrites count as verified too. A click goes to the next rewrite of that kind. */
export function totals(viewer: Viewer): Element[] {
  const { rewrites } = viewer.frame;
  const counted = rewrites.map(({ verdict = "" }) => (PROOFS.includes(verdict) ? [verdict, "verified"] : [verdict]));
  const counts = new Map(tally(counted.flat()));
  return Object.entries(WORDS).flatMap(([verdict, word]) => {
    const total = counts.get(verdict);
    if (!total) return [];
    const next = () => {
      const numbers = [...counted.keys()].filter((number) => counted[number]?.includes(verdict));
      viewer.goToRewrite(numbers.find((number) => number > viewer.rewrite) ?? numbers[0] ?? 0);
    };
    const text = `${total.toLocaleString("en")} ${PROOFS.includes(verdict) ? "of them " : ""}${word}`;
    return Object.assign(button(`tag ${verdict}`, next, text), { title: "Go to the next one" });
  });
}

// The selector of stages, and the list of rewrites with its filter.

import { tally } from "./collections";
import { at, nodeAt, type Rewrite, ruleOf } from "./data";
import { button, byId, count, element } from "./dom";
import { totals, verdictTag } from "./verdicts";
import type { Viewer } from "./viewer";

/** The list shows this many rewrites around the current one. */
const LISTED = 300;

export function watchHistory(viewer: Viewer): void {
  watchStages(viewer);
  new RewriteList(viewer).watch();
  byId("leave-close-up").addEventListener("click", () => viewer.leaveCloseUp());
  viewer.addEventListener("select", () => {
    const isStep = viewer.graph.kind === "step";
    byId("close-up").hidden = viewer.leftOut === null && !isStep;
    const closeUp = `A close-up, without ${count(viewer.leftOut ?? 0, "other node")}`;
    byId("left-out").textContent = isStep ? "Only this rewrite, as the model was then" : closeUp;
  });
}

function watchStages(viewer: Viewer): void {
  const stages = byId<HTMLSelectElement>("stage");
  stages.hidden = byId("show-changes").hidden = viewer.index.stages.length < 2;
  for (const { title, rewrites } of viewer.index.stages) {
    stages.add(new Option(rewrites ? `${title} (${count(rewrites, "change")})` : title));
  }
  // A page that is about its measures gives them the room, until the changes are asked for.
  const showPanel = () => {
    const { index, options } = viewer;
    byId("rewrites").hidden = byId("rewrites-tab").hidden =
      index.stages.length < 2 || (!!index.measure && !options.changes);
  };
  showPanel();
  viewer.addEventListener("options", showPanel);
  stages.addEventListener("change", () => viewer.showStage(stages.selectedIndex));
  viewer.addEventListener("stage", () => {
    stages.selectedIndex = viewer.stage;
    const { rewrites, check, general, report } = viewer.frame;
    const isSame = !rewrites.length && !general.length;
    const sameness =
      isSame && !report && viewer.stage > 0
        ? ["No difference: it has the same structure and weights as the one before."]
        : [];
    const lines = [...general.map((line) => `${line.replace(/^the/, "The")}.`), ...sameness];
    byId("differences").replaceChildren(...lines.map((line) => element("p", "", line)));
    byId("whole-model").textContent = check ? `Whole model: ${check}` : "";
    byId("totals").replaceChildren(...totals(viewer));
  });
}

class RewriteList {
  private readonly list = byId("rewrite-list");
  private readonly rule = byId<HTMLSelectElement>("rewrite-rule");
  private readonly text = byId<HTMLInputElement>("rewrite-text");
  /** The numbers of the rewrites that pass the filter. */
  private numbers: number[] = [];
  private rows = new Map<number, HTMLElement>();

  constructor(private readonly viewer: Viewer) {}

  watch(): void {
    const { viewer, rule, text, list } = this;
    viewer.addEventListener("stage", () => this.fillRules());
    viewer.addEventListener("select", () => this.showCurrent());
    text.addEventListener("input", () => this.filter());
    text.addEventListener("keydown", ({ key }) => key === "Enter" && this.step(1));
    rule.addEventListener("change", () => {
      this.filter();
      if (!this.numbers.includes(viewer.rewrite)) this.goTo(this.numbers[0]);
    });
    byId("next-rewrite").addEventListener("click", () => this.step(1));
    byId("previous-rewrite").addEventListener("click", () => this.step(-1));
    list.addEventListener("keydown", (event) => {
      if (event.key !== "ArrowDown" && event.key !== "ArrowUp") return;
      event.preventDefault();
      this.step(event.key === "ArrowDown" ? 1 : -1);
      this.rows.get(viewer.rewrite)?.focus();
    });
  }

  /** The totals by rule, each of which keeps the list to that rule. */
  private fillRules(): void {
    const { rewrites } = this.viewer.frame;
    const options = tally(rewrites.map(ruleOf)).map(([rule, times]) => {
      const undone = rewrites.filter((each) => ruleOf(each) === rule && each.verdict === "undone").length;
      return new Option(`${rule}: ${times.toLocaleString("en")}${undone ? `, ${undone} of them undone` : ""}`, rule);
    });
    this.rule.replaceChildren(new Option(`All ${count(options.length, "rule")}`, ""), ...options);
    this.rule.hidden = options.length < 2;
    this.text.hidden = rewrites.length < 2;
    this.filter();
  }

  private filter(): void {
    const { rewrites } = this.viewer.frame;
    const words = this.text.hidden ? [] : this.text.value.toLowerCase().split(/\s+/).filter(Boolean);
    const passes = (rewrite: Rewrite) => {
      if (this.rule.value && ruleOf(rewrite) !== this.rule.value) return false;
      const text = words.length ? this.textOf(rewrite) : "";
      return words.every((word) => text.includes(word));
    };
    this.numbers = [...rewrites.keys()].filter((number) => passes(at(rewrites, number)));
    this.fill(this.numbers.indexOf(this.viewer.rewrite));
    this.showCurrent();
  }

  /** What the filter searches: the rule, the verdict, and the names and types of the nodes. */
  private textOf(rewrite: Rewrite): string {
    const { rule, title, at: main, nodes } = rewrite;
    const verdict = verdictTag(rewrite)?.textContent;
    const members = main ? nodes.map((index) => nodeAt(this.viewer.frame, [main[0], index])) : [];
    return [rule, verdict, title, ...members.flatMap(({ name, type }) => [name, type])].join(" ").toLowerCase();
  }

  /** List the part that has this position. */
  private fill(position: number): void {
    const { numbers, list } = this;
    const start = Math.floor(Math.max(position, 0) / LISTED) * LISTED;
    const turn = (text: string, to: number) => button("link", () => this.goTo(numbers[to]), text);
    const later = numbers.length - start - LISTED;
    this.rows = new Map(numbers.slice(start, start + LISTED).map((number) => [number, rowOf(this.viewer, number)]));
    list.replaceChildren(...this.rows.values());
    if (start) list.prepend(turn(`${start.toLocaleString("en")} before`, start - 1));
    if (later > 0) list.append(turn(`${later.toLocaleString("en")} more`, start + LISTED));
    if (!numbers.length && this.viewer.frame.rewrites.length) list.append(element("p", "faint", "No rewrite matches"));
  }

  private showCurrent(): void {
    const { rewrite, frame } = this.viewer;
    const position = this.numbers.indexOf(rewrite);
    if (position >= 0 && !this.rows.has(rewrite)) this.fill(position);
    const isFiltered = this.numbers.length < frame.rewrites.length;
    const total = count(this.numbers.length, isFiltered ? "matching rewrite" : "rewrite");
    byId("rewrite-count").textContent = position < 0 ? total : `${(position + 1).toLocaleString("en")} of ${total}`;
    for (const [number, row] of this.rows) row.setAttribute("aria-current", String(number === rewrite));
    this.rows.get(rewrite)?.scrollIntoView({ block: "nearest" });
  }

  private step(by: 1 | -1): void {
    const { numbers, viewer } = this;
    if (by > 0) this.goTo(numbers.find((number) => number > viewer.rewrite) ?? numbers[0]);
    else this.goTo(numbers.findLast((number) => number < viewer.rewrite) ?? numbers.at(-1));
  }

  private goTo(number: number | undefined): void {
    if (number !== undefined) this.viewer.goToRewrite(number);
  }
}

function rowOf(viewer: Viewer, number: number): HTMLElement {
  const rewrite = at(viewer.frame.rewrites, number);
  const { rule, title, verdict, why, refusal } = rewrite;
  const needsReason = verdict === "unverified" || verdict === "undone";
  return button(
    "",
    () => viewer.goToRewrite(number),
    rule && element("span", "heading", element("b", "", rule), verdictTag(rewrite)),
    element("span", "title", title),
    needsReason && element("span", "why", refusal?.message ?? why),
    rewrite.at && element("span", "faint", nodeAt(viewer.frame, rewrite.at).name),
  );
}

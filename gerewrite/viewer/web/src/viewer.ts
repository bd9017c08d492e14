// What is on show, and what is selected. The panels listen to it.

import { Camera } from "./camera";
import { at, type Frame, type Graph, type Index, type Place, read } from "./data";
import { byId } from "./dom";
import { draw, mark } from "./drawing";
import { place } from "./layout";
import { type Box, buildScene, type Item, type Scene, shownNodes } from "./scene";
import { type Scope, Scopes } from "./scopes";

/** How many boxes are on show: at first, at most when a scope is opened, and when all are asked for. */
const AT_FIRST = 330;
const ON_DEMAND = 600;
const AT_MOST = 1500;

export class Viewer extends EventTarget {
  readonly index = read<Index>("index");
  readonly camera = new Camera();
  readonly options = { changes: true, constants: false, streams: false };
  stage = -1;
  graphNumber = 0;
  selected: Item | null = null;
  rewrite = -1;
  frame!: Frame;
  scopes!: Scopes;
  scene!: Scene;
  private shown: number[] = [];

  get graph(): Graph {
    return at(this.frame.graphs, this.graphNumber);
  }

  /** A constant that is folded into its reader is selected there. */
  get selectedBox(): Box | undefined {
    return this.selected === null ? undefined : this.scene.boxes.get(this.shownFor(this.selected));
  }

  /** Go to a stage. The selection follows its name. */
  showStage(stage: number): void {
    if (stage === this.stage || !this.index.stages[stage]) return;
    const name = typeof this.selected === "number" ? at(this.graph.nodes, this.selected).name : null;
    this.stage = stage;
    this.frame = read<Frame>(`frame-${at(this.index.stages, stage).frame}`);
    this.rewrite = -1;
    byId("rewrites").hidden = this.index.stages.length < 2;
    this.showGraph(0);
    this.dispatchEvent(new Event("stage"));
    if (name !== null) this.goToName(name);
  }

  showGraph(number: number): void {
    this.graphNumber = number;
    this.selected = null;
    this.shown = shownNodes(this.graph.nodes, this.options.changes, this.options.constants);
    this.scopes = new Scopes(this.graph.nodes, this.shown);
    this.scopes.unfold(AT_FIRST);
    this.layOut();
    const boxes = [...this.scene.boxes.values()];
    this.camera.fit(true, boxes.sort((a, b) => a.y - b.y)[0]);
    this.select(null);
  }

  setOption(name: keyof Viewer["options"], value: boolean): void {
    this.options[name] = value;
    const kept = this.selected;
    if (name === "streams") this.paint();
    else this.showGraph(this.graphNumber);
    if (typeof kept === "number" && this.shown.includes(this.shownFor(kept) as number))
      this.goTo([this.graphNumber, kept]);
    else this.select(null);
  }

  select(item: Item | null): void {
    this.selected = item;
    const rewrite = this.frame.rewrites[this.rewrite];
    mark(byId("scene"), this.selectedBox, new Set(rewrite?.at[0] === this.graphNumber ? rewrite.nodes : []));
    this.dispatchEvent(new Event("select"));
  }

  /** Select a node and bring it into view, unfolding what hides it or `others`. */
  goTo([graph, node]: Place, others: number[] = []): void {
    if (graph !== this.graphNumber) this.showGraph(graph);
    const scopes = [node, ...others.slice(0, 40)].flatMap((each) => this.scopes.around(this.shownFor(each)));
    if (this.scopes.reveal([...new Set(scopes)], ON_DEMAND)) this.layOut();
    this.select(node);
    if (this.selectedBox) this.camera.centre(this.selectedBox, 0.9);
  }

  goToName(name: string, preferred = this.graphNumber): void {
    for (const graph of [preferred, ...this.frame.graphs.keys()]) {
      const nodes = this.frame.graphs[graph]?.nodes ?? [];
      const present = nodes.findIndex((node) => node.name === name && node.status !== "removed");
      const node = present < 0 && this.options.changes ? nodes.findIndex((each) => each.name === name) : present;
      if (node >= 0) {
        this.goTo([graph, node]);
        return;
      }
    }
  }

  goToRewrite(number: number): void {
    const { rewrites } = this.frame;
    if (!rewrites.length) return;
    this.rewrite = (number + rewrites.length) % rewrites.length;
    if (!this.options.changes) byId("show-changes").click();
    const rewrite = at(rewrites, this.rewrite);
    this.goTo(rewrite.at, rewrite.nodes);
  }

  /** Unfold a scope, or enter a node's first subgraph. */
  open(item: Item): void {
    if (typeof item === "number") {
      const subgraph = at(this.graph.nodes, item).subgraphs?.[0];
      if (subgraph !== undefined) this.showGraph(subgraph);
      return;
    }
    this.scopes.reveal([...this.scopes.around(item), item], ON_DEMAND);
    this.layOut();
    this.focus(this.scopes.visible(item)[0] ?? null);
  }

  fold(scope: Scope): void {
    scope.open = false;
    this.layOut();
    this.focus(scope);
  }

  unfoldAll(unfold: boolean): void {
    this.scopes.unfold(unfold ? AT_MOST : 0);
    this.layOut();
    this.camera.fit(true);
    this.focus(typeof this.selected === "number" ? this.scopes.standIn(this.shownFor(this.selected) as number) : null);
  }

  private focus(item: Item | null): void {
    this.select(item);
    if (this.selectedBox) this.camera.centre(this.selectedBox);
  }

  private shownFor(item: Item): Item {
    if (typeof item !== "number" || at(this.graph.nodes, item).kind !== "const" || this.shown.includes(item))
      return item;
    return this.shown.find((each) => at(this.graph.nodes, each).ins.some(([source]) => source === item)) ?? item;
  }

  private layOut(): void {
    this.scene = buildScene(this.frame, this.graph.nodes, this.shown, this.scopes, this.options.changes);
    place(this.scene);
    this.paint();
  }

  private paint(): void {
    draw(byId("scene"), this.scene, this.options.streams, {
      select: (item) => this.select(item),
      open: (item) => this.open(item),
    });
    this.camera.show(this.scene);
  }
}

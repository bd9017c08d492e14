// What is on show, and what is selected. The panels listen to it.

import { type Area, Camera, COMFORTABLE } from "./camera";
import { closeUpOf } from "./closeup";
import { best } from "./collections";
import { at, type Frame, type Graph, type Index, type Measure, nodeAt, type Place, read } from "./data";
import { byId, count } from "./dom";
import { draw, mark } from "./drawing";
import { type Item, type Scope, Scopes } from "./folding/scopes";
import { place } from "./layout/place";
import { notify } from "./notice";
import { areaOf, type Box, buildScene, type Scene, shownNodes } from "./scene";
import { loadOptions, type Options, storeOptions } from "./settings";

/** How many boxes are on show: at first, at most when a scope is opened, and when all are asked for. */
const AT_FIRST = 330;
const ON_DEMAND = 600;
const AT_MOST = 1500;
/** A rewrite that fits only at a smaller scale than this gets a close-up, if that is so many times larger. */
const CLOSE_UP = { below: 0.45, gain: 1.4 };

export class Viewer extends EventTarget {
  readonly index = read<Index>("index");
  readonly camera = new Camera();
  readonly history = new Map(Object.entries(this.index.history));
  readonly options = loadOptions(this.index.measure);
  stage = -1;
  graphNumber = 0;
  selected: Item | null = null;
  rewrite = -1;
  frame!: Frame;
  scopes!: Scopes;
  scene!: Scene;
  private shown = new Set<number>();
  /** The constant that was last gone to. It has a box, although constants are folded into their readers. */
  private pinned: number | null = null;
  /** During a close-up, the whole graph as it was laid out. */
  private whole: { shown: Set<number>; scopes: Scopes; scene: Scene } | null = null;

  /** During a close-up, how many nodes it leaves out. */
  get leftOut(): number | null {
    return this.whole && this.whole.shown.size - this.shown.size;
  }

  get graph(): Graph {
    return at(this.frame.graphs, this.graphNumber);
  }

  /** What the boxes are coloured by. A step was not measured. */
  get measure(): Measure | null {
    const { measure } = this.options;
    return measure && measure in this.frame.measures && this.graph.kind !== "step" ? measure : null;
  }

  get selectedBox(): Box | undefined {
    return this.selected === null ? undefined : this.scene.boxes.get(this.selected);
  }

  /** The nodes of the current rewrite, if it is in this graph. */
  get members(): Set<number> {
    const rewrite = this.frame.rewrites[this.rewrite];
    return new Set(rewrite?.at?.[0] === this.graphNumber ? rewrite.nodes : []);
  }

  get sceneArea(): Area {
    return { x: 0, y: 0, width: Math.ceil(this.scene.width), height: Math.ceil(this.scene.height) };
  }

  /** Where the flow begins. */
  get firstBox(): Box | undefined {
    return this.firstOf(this.scene.boxes.values());
  }

  /** Go to a stage. The selection follows its name. */
  showStage(stage: number): void {
    if (stage === this.stage || !this.index.stages[stage]) return;
    const name = typeof this.selected === "number" ? at(this.graph.nodes, this.selected).name : null;
    this.stage = stage;
    this.frame = read<Frame>(`frame-${at(this.index.stages, stage).frame}`);
    this.rewrite = -1;
    this.showGraph(0);
    this.dispatchEvent(new Event("stage"));
    if (name !== null) this.goToName(name);
  }

  showGraph(number: number): void {
    this.graphNumber = number;
    const isStep = this.graph.kind === "step";
    if (isStep) this.rewrite = this.frame.rewrites.findIndex((each) => each.at?.[0] === number);
    this.selected = null;
    this.pinned = null;
    this.whole = null;
    const shown = shownNodes(this.graph, this.options);
    this.shown = new Set(shown);
    this.scopes = new Scopes(this.graph.nodes, shown);
    if (isStep && shown.length <= AT_FIRST) this.scopes.unfold(AT_FIRST);
    else this.scopes.unfoldAtFirst(AT_FIRST);
    this.layOut();
    this.showStart();
    this.select(null);
  }

  /** Go into a subgraph or a function. The way back from a function leads to the selected call. */
  enter(number: number): void {
    const { selected, graphNumber } = this;
    const inner = at(this.frame.graphs, number);
    const isCall = typeof selected === "number" && at(this.graph.nodes, selected).subgraphs?.includes(number);
    // Callers come first, unless functions call each other. Then the way back would never end.
    if (isCall && inner.kind === "function" && graphNumber < number) inner.owner = [graphNumber, selected];
    this.showGraph(number);
  }

  setOption<Name extends keyof Options>(name: Name, value: Options[Name]): void {
    if (this.options[name] === value) return;
    // A step is nothing but its changes.
    if (name === "changes" && !value && this.graph.kind === "step") this.leaveStep();
    this.options[name] = value;
    storeOptions(this.options);
    this.dispatchEvent(new Event("options"));
    const kept = this.selected;
    if (name === "streams" || name === "dark") {
      this.paint();
      this.select(kept);
    } else if (name === "horizontal" || name === "measure") {
      this.restoreWhole();
      this.layOut();
      if (name === "horizontal") this.showStart();
      this.focus(kept);
    } else {
      this.showGraph(this.graphNumber);
      if (typeof kept === "number" && !this.isHidden(kept)) this.goTo([this.graphNumber, kept]);
    }
  }

  select(item: Item | null): void {
    this.selected = item;
    mark(byId("scene"), this.selectedBox, this.members);
    this.dispatchEvent(new Event("select"));
  }

  /** Select a node and bring it into view, unfolding what hides it or the `others` of its rewrite. */
  goTo([graph, node]: Place, others?: number[]): void {
    if (graph !== this.graphNumber) this.showGraph(graph);
    if (!this.scene.boxes.has(node)) this.restoreWhole();
    if (this.isHidden(node)) this.setOption("changes", true);
    const isNewPin = !this.shown.has(node) && node !== this.pinned;
    if (isNewPin) this.pinned = node;
    const wanted = [node, ...(others ?? []).slice(0, ON_DEMAND)];
    const scopes = [...new Set(wanted.flatMap((each) => this.scopes.around(this.anchorOf(each))))];
    const isFolded = scopes.some((scope) => !scope.open);
    // What earlier rewrites have unfolded would pile up, and push the nodes of this one apart.
    if (isFolded && others) this.scopes.unfoldAtFirst(AT_FIRST);
    this.reveal(scopes);
    if (isFolded || isNewPin) this.layOut();
    this.select(node);
    if (this.selectedBox) this.camera.centre(this.selectedBox, COMFORTABLE);
  }

  /** Says whether any graph has a node of that name. */
  goToName(name: string, preferred = this.graphNumber): boolean {
    const wholes = [...this.frame.graphs.keys()].filter((graph) => at(this.frame.graphs, graph).kind !== "step");
    for (const graph of [preferred, ...wholes]) {
      const node = this.nodeNamed(name, graph);
      if (node >= 0) {
        this.goTo([graph, node]);
        return true;
      }
    }
    return false;
  }

  /** The first node of that name that is still there; or else a removed one, if those are on show; or -1. */
  nodeNamed(name: string, graph: number): number {
    const nodes = this.frame.graphs[graph]?.nodes ?? [];
    const present = nodes.findIndex((node) => node.name === name && node.status !== "removed");
    return present < 0 && this.options.changes ? nodes.findIndex((node) => node.name === name) : present;
  }

  goToRewrite(number: number): void {
    const { rewrites } = this.frame;
    if (!rewrites.length) return;
    this.rewrite = (number + rewrites.length) % rewrites.length;
    this.setOption("changes", true);
    const rewrite = at(rewrites, this.rewrite);
    if (!rewrite.at) {
      this.leaveCloseUp();
      this.select(null);
      return;
    }
    if (rewrite.at[0] !== this.graphNumber) this.showGraph(rewrite.at[0]);
    this.restoreWhole();
    const boxed = rewrite.nodes.filter((node) => this.shown.has(node));
    this.goTo(rewrite.at, boxed);
    if (this.graph.kind === "step") {
      this.camera.frame(this.sceneArea);
      return;
    }
    const members = new Set([rewrite.at[1], ...boxed]);
    const scale = this.camera.framingScale(this.areaOf(members));
    if (scale < CLOSE_UP.below && members.size <= ON_DEMAND) {
      this.enterCloseUp(members);
      if (this.camera.framingScale(this.areaOf(members)) < CLOSE_UP.gain * scale) this.restoreWhole();
      this.select(rewrite.at[1]);
    }
    const all = this.sceneArea;
    const fitsWhole = this.whole && this.camera.framingScale(all) >= CLOSE_UP.below;
    this.camera.frame(fitsWhole ? all : this.areaOf(members));
  }

  leaveCloseUp(): void {
    if (this.graph.kind === "step") this.leaveStep();
    if (!this.whole) return;
    const kept = this.selected;
    this.restoreWhole();
    this.showStart();
    if (typeof kept === "number") this.goTo([this.graphNumber, kept]);
    else this.select(null);
  }

  /** Unfold a scope, enter a node's first subgraph, or go to the producer of a captured value. */
  open(item: Item): void {
    if (typeof item === "number") {
      const { subgraphs = [], outer } = at(this.graph.nodes, item);
      if (subgraphs.length) this.enter(at(subgraphs, 0));
      else if (outer) this.goTo(outer);
      return;
    }
    this.reveal([...this.scopes.around(item), item]);
    item.isChosen = true;
    this.layOut();
    const inside = this.scopes.visible(item).flatMap((each) => this.scene.boxes.get(each) ?? []);
    this.select(this.firstOf(inside)?.item ?? null);
    this.camera.frame(areaOf([...inside, ...this.scene.outlines.filter(({ scope }) => scope === item)]));
  }

  fold(scope: Scope): void {
    scope.open = false;
    this.layOut();
    this.focus(scope);
  }

  unfoldAll(unfold: boolean): void {
    this.restoreWhole();
    if (!unfold) {
      this.scopes.unfold(0);
    } else {
      // If there is no room for all anyway, a part of it is not worth a long wait.
      const { size } = this.scopes.root;
      const limit = size <= AT_MOST ? size : Math.min(this.scene.boxes.size + ON_DEMAND, AT_MOST);
      const folded = this.scopes.unfoldMore(limit);
      const advice = limit < AT_MOST ? "Unfold again for more." : "No more can be laid out at once.";
      if (folded) notify("warning", `The graph is large, so ${count(folded, "part")} stayed folded. ${advice}`);
    }
    this.layOut();
    this.showStart();
    this.focus(typeof this.selected === "number" ? this.scopes.standIn(this.selected) : null);
  }

  /** Go to the selected node in the whole model; or else to what has become of the rewrite, or to a node nearby. */
  private leaveStep(): void {
    const { nodes } = this.graph;
    const { rewrites } = this.frame;
    let last = rewrites[this.rewrite];
    while (last?.then !== undefined) last = rewrites[last.then];
    const wanted = [
      typeof this.selected === "number" ? nodes[this.selected] : undefined,
      last?.at ? nodeAt(this.frame, last.at) : undefined,
      ...nodes,
    ];
    const place = wanted.find((node) => node?.whole)?.whole;
    if (place) this.goTo(place);
    else this.showGraph(0);
  }

  private reveal(scopes: Scope[]): void {
    if (this.scopes.reveal(scopes, ON_DEMAND)) notify("done", "The other open parts were folded, to make room.");
  }

  private enterCloseUp(members: Set<number>): void {
    const { shown, scopes, scene } = this;
    const near = closeUpOf(this.graph.nodes, shown, members);
    this.whole = { shown, scopes, scene };
    this.shown = new Set(near);
    this.scopes = new Scopes(this.graph.nodes, near);
    this.scopes.unfold(AT_MOST);
    this.layOut();
  }

  private restoreWhole(): void {
    if (!this.whole) return;
    Object.assign(this, this.whole);
    this.whole = null;
    this.paint();
  }

  /** The room that the boxes of these nodes take, or those of the folds that hold them. */
  private areaOf(nodes: Set<number>): Area {
    return areaOf([...nodes].flatMap((node) => this.scene.boxes.get(this.scopes.standIn(node)) ?? []));
  }

  private firstOf(boxes: Iterable<Box>): Box | undefined {
    return best(boxes, (box) => (this.options.horizontal ? -box.x : -box.y));
  }

  private showStart(): void {
    this.camera.fitLegibly(this.firstBox ?? { x: 0, y: 0 });
  }

  private focus(item: Item | null): void {
    this.select(item);
    if (this.selectedBox) this.camera.centre(this.selectedBox);
  }

  private isHidden(index: number): boolean {
    return at(this.graph.nodes, index).status === "removed" && !this.options.changes;
  }

  /** The node itself; or for a constant that is folded into its readers, one of those, the selected one if it is. */
  private anchorOf(index: number): number {
    if (this.shown.has(index)) return index;
    const candidates = typeof this.selected === "number" ? [this.selected, ...this.shown] : [...this.shown];
    return candidates.find((each) => at(this.graph.nodes, each).ins.some(([source]) => source === index)) ?? index;
  }

  private layOut(): void {
    const { frame, graph, scopes, shown, pinned, options, measure } = this;
    this.scene = buildScene({ frame, graph, scopes, shown, pinned, measure, showsChanges: options.changes });
    place(this.scene, options.horizontal);
    this.paint();
  }

  private paint(): void {
    draw(byId("scene"), this.scene, this.options.streams, {
      select: (item) => this.select(item),
      open: (item) => this.open(item),
      fold: (scope) => this.fold(scope),
    });
    this.camera.show(this.scene);
  }
}

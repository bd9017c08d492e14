// Draws a scene as SVG.

import { type Selection, select } from "d3-selection";
import { curveBasis, line } from "d3-shape";
import { HEAD, LINE } from "./boxes";
import type { Item, Scope } from "./folding/scopes";
import { heatOf } from "./measures";
import type { Box, Edge, Outline, Point, Scene } from "./scene";
import { clipped } from "./text";

const FAMILIES: [RegExp, string][] = [
  [/Conv|Gemm|GEMM|MatMul|InnerProduct|FullyConn|LSTM|GRU|Attention/, "layer"],
  [/Re[Ll][Uu]|Sigmoid|Tan[hH]|Gelu|Soft|Swish|Elu|Erf|Clip|Mish/, "activation"],
  [/Pool|Reduce|ArgM|TopK/, "pool"],
  [/Norm|LRN|^BN/, "norm"],
  [/Shape|shape|queeze|Flatten|Expand|Transpose|TransData|Cast|Permute/, "shape"],
  [/Concat|Split|Slice|Gather|Scatter|Pad|Tile|Pack/, "tensor"],
];

const curve = line<Point>(
  (point) => point.x,
  (point) => point.y,
).curve(curveBasis);

export function streamColour(stream: number): string {
  return stream < 0 ? "#7b8494" : `hsl(${(215 + stream * 137.5) % 360} 55% 42%)`;
}

export interface Handlers {
  select(item: Item): void;
  open(item: Item): void;
  fold(scope: Scope): void;
}

type Layer = Selection<SVGGElement, unknown, null, undefined>;

export function draw(root: SVGGElement, scene: Scene, byStream: boolean, handlers: Handlers): void {
  const top = select(root);
  top.selectAll("*").remove();
  drawOutlines(top.append("g"), scene.outlines, handlers);
  drawEdges(top.append("g"), scene.edges);
  drawLabels(top.append("g"), scene.edges);
  drawBoxes(top.append("g"), scene, byStream, handlers);
}

function drawOutlines(layer: Layer, outlines: Outline[], handlers: Handlers): void {
  const opened = layer
    .selectAll("g")
    .data(outlines)
    .join("g")
    .attr("class", "opened")
    .attr("data-name", ({ scope }) => scope.name)
    .attr("transform", ({ x, y, width, height }) => `translate(${x - width / 2},${y - height / 2})`);
  opened
    .append("rect")
    .attr("rx", 10)
    .attr("width", ({ width }) => width)
    .attr("height", ({ height }) => height);
  opened
    .append("text")
    .attr("x", 8)
    .attr("y", -5)
    .text(({ scope }) => `⊟ ${clipped(scope.name, 38)}`)
    .on("click", (event: Event, { scope }) => {
      event.stopPropagation();
      handlers.fold(scope);
    })
    .append("title")
    .text("Fold");
}

function drawEdges(layer: Layer, edges: Edge[]): void {
  layer
    .selectAll("path")
    .data(edges)
    .join("path")
    .attr("class", (edge) => `edge ${edge.kind}${edge.labelAt ? "" : " aside"}`)
    .attr("d", (edge) => curve(edge.points))
    .append("title")
    .text((edge) => edge.hint);
}

function drawLabels(layer: Layer, edges: Edge[]): void {
  const labels = layer
    .selectAll("g")
    .data(edges.filter((edge) => edge.label && edge.labelAt))
    .join("g")
    .attr("transform", ({ labelAt }) => `translate(${labelAt?.x},${labelAt?.y})`);
  labels
    .append("rect")
    .attr("class", "backing")
    .attr("x", (edge) => -edge.labelWidth / 2)
    .attr("y", -6)
    .attr("width", (edge) => edge.labelWidth)
    .attr("height", 12);
  labels
    .append("text")
    .attr("class", (edge) => (edge.isDeclared ? "shape declared" : "shape"))
    .attr("y", 3)
    .text((edge) => edge.label);
}

function drawBoxes(layer: Layer, scene: Scene, byStream: boolean, handlers: Handlers): void {
  const { thresholds } = scene;
  const boxes = layer
    .selectAll("g")
    .data([...scene.boxes.values()])
    .join("g")
    .attr("class", (box) =>
      ["node", family(box), box.status, thresholds && heatOf(box.figure, thresholds)].filter(Boolean).join(" "),
    )
    .attr("data-name", nameOf)
    .attr("transform", (box) => `translate(${box.x - box.width / 2},${box.y - box.height / 2})`)
    .style("--head", (box) => (byStream && !thresholds && box.node ? streamColour(box.node.stream ?? 0) : null))
    .on("click", (event: Event, box) => {
      event.stopPropagation();
      handlers.select(box.item);
    })
    .on("dblclick", (_, box) => handlers.open(box.item));
  const rect = (name: string, grow: number) =>
    boxes
      .append("rect")
      .attr("class", name)
      .attr("x", -grow)
      .attr("y", -grow)
      .attr("rx", 6 + grow)
      .attr("width", (box) => box.width + 2 * grow)
      .attr("height", (box) => box.height + 2 * grow);
  boxes.append("title").text(nameOf);
  // A second sheet behind a box says that it stands for many.
  boxes
    .filter(({ item }) => typeof item !== "number" && item.kind === "alike")
    .append("rect")
    .attr("class", "body")
    .attr("x", 5)
    .attr("y", 5)
    .attr("rx", 6)
    .attr("width", (box) => box.width)
    .attr("height", (box) => box.height);
  rect("body", 0);
  boxes
    .append("path")
    .attr("class", "head")
    .attr("d", (box) => `M0 ${HEAD}V6a6 6 0 0 1 6-6H${box.width - 6}a6 6 0 0 1 6 6V${HEAD}z`);
  rect("outline", 4);
  boxes
    .append("text")
    .attr("class", "type")
    .attr("x", 10)
    .attr("y", 16)
    .text((box) => box.title);
  boxes
    .selectAll("text.line")
    .data((box) => box.lines)
    .join("text")
    .attr("class", (each) => `line ${each.kind}`)
    .attr("x", 10)
    .attr("y", (_, index) => HEAD + (index + 1) * LINE - 1)
    .text((each) => each.text);
}

/** Outline the selected box, stress its edges, and tint the rest of the current rewrite. */
export function mark(root: SVGGElement, selected: Box | undefined, related: Set<Item>): void {
  select(root)
    .selectAll<SVGGElement, Box>(".node")
    .classed("selected", (box) => box === selected)
    .classed("related", (box) => related.has(box.item));
  select(root)
    .selectAll<SVGPathElement, Edge>(".edge")
    .classed("near", (edge) => edge.from === selected || edge.to === selected);
}

function nameOf(box: Box): string {
  return typeof box.item === "number" ? (box.node?.name ?? "") : box.item.name;
}

function family({ node }: Box): string {
  if (!node) return "scope";
  return node.kind === "op" ? (FAMILIES.find(([pattern]) => pattern.test(node.type))?.[1] ?? "other") : node.kind;
}

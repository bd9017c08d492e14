// Draws a scene as SVG.

import { select } from "d3-selection";
import { curveBasis, line } from "d3-shape";
import { type Box, HEAD, type Item, LINE, type Point, type Scene } from "./scene";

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
}

export function draw(root: SVGGElement, scene: Scene, byStream: boolean, handlers: Handlers): void {
  const top = select(root);
  top.selectAll("*").remove();
  top
    .append("g")
    .selectAll("path")
    .data(scene.edges)
    .join("path")
    .attr("class", (edge) => `edge ${edge.kind}${edge.labelAt ? "" : " aside"}`)
    .attr("d", (edge) => curve(edge.points));
  top
    .append("g")
    .selectAll("text")
    .data(scene.edges.filter((edge) => edge.label && edge.labelAt))
    .join("text")
    .attr("class", "shape")
    .attr("x", (edge) => edge.labelAt?.x ?? 0)
    .attr("y", (edge) => (edge.labelAt?.y ?? 0) + 3)
    .text((edge) => edge.label);
  const boxes = top
    .append("g")
    .selectAll("g")
    .data([...scene.boxes.values()])
    .join("g")
    .attr("class", (box) =>
      ["node", family(box), box.status, box.returns.length && "returned"].filter(Boolean).join(" "),
    )
    .attr("data-name", nameOf)
    .attr("transform", (box) => `translate(${box.x - box.width / 2},${box.y - box.height / 2})`)
    .style("--head", (box) => (byStream && box.node ? streamColour(box.node.stream ?? 0) : null))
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
    .attr("class", "line")
    .attr("x", 10)
    .attr("y", (_, index) => HEAD + (index + 1) * LINE - 1)
    .text((text) => text);
}

/** Outline the selected box, stress its edges, and tint the rest of the current rewrite. */
export function mark(root: SVGGElement, selected: Box | undefined, related: Set<Item>): void {
  select(root)
    .selectAll<SVGGElement, Box>(".node")
    .classed("selected", (box) => box === selected)
    .classed("related", (box) => related.has(box.item));
  select(root)
    .selectAll<SVGPathElement, Scene["edges"][number]>(".edge")
    .classed("near", (edge) => edge.from === selected || edge.to === selected);
}

function nameOf(box: Box): string {
  return typeof box.item === "number" ? (box.node?.name ?? "") : box.item.name;
}

function family({ node }: Box): string {
  if (!node) return "scope";
  return node.kind === "op" ? (FAMILIES.find(([pattern]) => pattern.test(node.type))?.[1] ?? "other") : node.kind;
}

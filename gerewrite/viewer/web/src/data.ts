// What the page is given. data.py declares the same for Python.

/** A graph of the frame, and a node of that graph. */
export type Place = [graph: number, node: number];
/** The shape is null where even the rank is unknown. */
export type TensorType = [dtype: string, shape: string | null, format: string | null];
export type Status = "added" | "removed" | "changed";

export interface Node {
  name: string;
  type: string;
  kind: "op" | "input" | "const" | "output";
  ins: [node: number, port: number, name: string, type: number][];
  outs: [name: string, type: number][];
  /** The nodes that control edges come from, and removed nodes that it used to read. */
  after?: number[];
  gone?: number[];
  /** For a Recv, the Sends of its event. */
  waits?: number[];
  /** For a value that a subgraph captures, its producer. */
  outer?: Place;
  attrs?: number;
  documentation?: number;
  preview?: string;
  stream?: number;
  subgraphs?: number[];
  origin?: [passes: string[], replaced: string[]];
  status?: Status;
  changes?: string[];
}

export interface Graph {
  name: string;
  owner: Place | null;
  /** What a subgraph is to its owner, such as `then_branch`. */
  role: string;
  nodes: Node[];
}

/** "checked" is for a pass that does not claim to keep values, and "undone" for what went with a refused rewrite. */
export type Verdict = "proved" | "verified" | "unverified" | "checked" | "refused" | "undone";

export interface Rewrite {
  title: string;
  rule: string;
  /** Its main node, if it has any; and all that are to be seen with it, in the same graph. */
  at: Place | null;
  nodes: number[];
  /** A difference between two files has no verdict. */
  verdict?: Verdict;
  why?: string;
  caveats?: string[];
  /** The later rewrite that has removed its main node. */
  then?: number;
  refusal?: Refusal;
}

export interface Refusal {
  message: string;
  sizes: string;
  inputs: Excerpt[];
  results: Excerpt[];
  worst: { element: string; before: string; after: string; allowed: string } | null;
}

/** Some elements of an array. `start` and `marked` count in the flattened array. */
export interface Excerpt {
  name: string;
  type: string;
  size: number;
  start: number;
  elements: string[];
  marked: number | null;
}

/** A model at one stage. Nodes refer to its types, its lists of attributes and its documentation by number. */
export interface Frame {
  dialect: string;
  opset: number | null;
  graphs: Graph[];
  types: TensorType[];
  attrs: [name: string, value: string][][];
  documentation: Documentation[];
  rewrites: Rewrite[];
  general: string[];
  /** What the terminal says of the passes that have made this frame. */
  report?: string[];
  /** How the whole model compares, before and after them. */
  check?: string;
}

/** The terms are an operator's inputs, outputs and attributes. */
export type Documentation = [title: string, text: string, terms: [name: string, meaning: string][]];

export type NodeEvent = [stage: number, status: Status, type: string];

export interface Index {
  title: string;
  stages: { title: string; frame: number; rewrites: number }[];
  start: number;
  /** For the name of a node, the stages that did something to it. */
  history: Record<string, NodeEvent[]>;
}

export function read<T>(id: string): T {
  return JSON.parse(document.getElementById(id)?.textContent ?? "null");
}

/** An item that is known to be there. */
export function at<T>(items: readonly T[], index: number): T {
  const item = items[index];
  if (item === undefined) throw new RangeError(`there is no item ${index}`);
  return item;
}

export function nodeAt(frame: Frame, [graph, node]: Place): Node {
  return at(at(frame.graphs, graph).nodes, node);
}

/** The branches of an If often have the same name, or none. */
export function graphTitle({ role, name }: Graph): string {
  return role || name || "graph";
}

/** Only the outermost graph has the model's outputs. */
export function resultWord(graph: Graph): string {
  return graph.owner ? "result" : "output";
}

export function shapeText([, shape]: TensorType): string {
  return shape === null ? "[…]" : `[${shape}]`;
}

/** The name under which the Model Converter offers a dtype, where it has one. */
export function dtypeText([dtype]: TensorType): string {
  const short = { DT_FLOAT: "FP32", DT_FLOAT16: "FP16", DT_UINT8: "UINT8" }[dtype];
  return short ? `${dtype} (${short})` : dtype;
}

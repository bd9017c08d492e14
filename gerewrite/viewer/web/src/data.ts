// What the page is given. data.py declares the same for Python.

/** A graph of the frame, and a node of that graph. */
export type Place = [graph: number, node: number];
/**
 * The shape is null where even the rank is unknown. If it has sizes that only the file declares, `inferred` is the
 * shape without those.
 */
export type TensorType = [dtype: string, shape: string[] | null, format: string | null, inferred: string | null];
export type Status = "added" | "removed" | "changed";

export type Measure = "seconds" | "macs" | "bytes" | "own_error" | "error";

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
  /** Its subgraphs, and the function that it calls. */
  subgraphs?: number[];
  origin?: [passes: string[], replaced: string[]];
  status?: Status;
  changes?: string[];
  /** The rewrites of a run that it has a part in. */
  rewrites?: number[];
  /** For a node of a step, its place in the whole model, unless it was both made and removed during the run. */
  whole?: Place;
  /** Null is a figure that could not be had. */
  figures?: Partial<Record<Measure, number | null>>;
  /** Whether it stands for its layer, all of whose nodes have the same error. */
  leads?: boolean;
}

export interface Graph {
  /** A step has the nodes of one rewrite and their neighbours, as they were then. */
  kind: "model" | "subgraph" | "function" | "step";
  name: string;
  /** For a function, one of its calls. */
  owner: Place | null;
  /** What a subgraph is to its owner, such as `then_branch`. */
  role: string;
  nodes: Node[];
}

/** "checked" is for a pass that does not claim to keep values, "refused" has stopped the run, and "undone" not. */
export type Verdict = "proved" | "overReals" | "verified" | "unverified" | "checked" | "refused" | "undone";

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
  /** What the short names of sizes stand for. */
  formulas: Record<string, string>;
  attrs: [name: string, value: string][][];
  documentation: Documentation[];
  rewrites: Rewrite[];
  general: string[];
  /** The measures that its nodes have figures for, and how each was taken. */
  measures: Partial<Record<Measure, string>>;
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
  /** What the nodes are coloured by at first. */
  measure: Measure | null;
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

export function ruleOf({ rule }: Rewrite): string {
  return rule || "no pass";
}

/** The branches of an If often have the same name, or none. */
export function graphTitle({ role, name }: Graph): string {
  return role || name || "graph";
}

/** Only the outermost graph has the model's outputs. */
export function resultWord(graph: Graph): string {
  return graph.kind === "subgraph" || graph.kind === "function" ? "result" : "output";
}

/** The formulas of a type's sizes that go by short names. */
export function formulasOf({ formulas }: Frame, [, shape]: TensorType): string[] {
  return [...new Set(shape)].filter((dim) => Object.hasOwn(formulas, dim)).map((dim) => `${dim} = ${formulas[dim]}`);
}

export function shapeText([, shape]: TensorType): string {
  return shape === null ? "[…]" : `[${shape}]`;
}

/** The name under which the Model Converter offers a dtype, where it has one. */
export function dtypeText([dtype]: TensorType): string {
  const short = { DT_FLOAT: "FP32", DT_FLOAT16: "FP16", DT_UINT8: "UINT8" }[dtype];
  return short ? `${dtype} (${short})` : dtype;
}

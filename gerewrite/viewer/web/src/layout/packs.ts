// Many parallel parts would make one endless row. A pack sets them in columns, and is ranked as one block.

import { groupBy, sum } from "../collections";
import { parallelGroups } from "../folding/parallel";
import { Wiring } from "../folding/wiring";
import type { Point } from "../scene";
import { type Block, type Bundle, bottom, left, rounded, type Size, top } from "./geometry";
import { arrange } from "./ranks";

const FEWEST_PARTS = 10;
/** The room beside a column, for the edges that come and go. */
const GUTTER = 18;
/** The room above and below the columns, where those edges gather. */
const RIM = 16;

interface Part extends Size {
  blocks: Block[];
  inner: Bundle[];
  /** From and to the hubs. */
  entering: Bundle[];
  leaving: Bundle[];
}

/** `shape` is the ratio of width to height that a pack aims at. */
export function packsOf(blocks: Block[], bundles: Bundle[], shape: number): Pack[] {
  const joins = bundles.map(({ from, to }) => [from, to] as const);
  const into = groupBy(bundles, (bundle) => bundle.to);
  const outOf = groupBy(bundles, (bundle) => bundle.from);
  const partOf = (own: Block[]): Part => {
    const arriving = own.flatMap((block) => into.get(block) ?? []);
    const inner = arriving.filter(({ from }) => own.includes(from));
    const entering = arriving.filter(({ from }) => !own.includes(from));
    const leaving = own.flatMap((block) => outOf.get(block) ?? []).filter(({ to }) => !own.includes(to));
    return { blocks: own, inner, entering, leaving, ...arrange(own, inner) };
  };
  const groups = parallelGroups(new Wiring(blocks, joins)).filter((group) => group.length >= FEWEST_PARTS);
  return groups.map((group) => new Pack(group.map(partOf), shape));
}

export class Pack implements Block {
  x = 0;
  y = 0;
  width = 0;
  height = 0;
  /** One bundle from or to each hub stands for all of that hub's. */
  readonly trunks: Bundle[];
  /** Where each part begins in the pack, and the width of its column. */
  private readonly cells = new Map<Part, Point & { width: number }>();

  constructor(
    private readonly parts: Part[],
    shape: number,
  ) {
    const area = sum(parts.map((part) => (part.width + 2 * GUTTER) * heightOf(part)));
    for (const column of columnsOf(parts, Math.sqrt(area / shape))) {
      const width = Math.max(...column.map(widthOf));
      let y = RIM;
      for (const part of column) {
        this.cells.set(part, { x: this.width + GUTTER, y: y + roomFor(part.entering), width });
        y += heightOf(part);
      }
      this.width += width + 2 * GUTTER;
      this.height = Math.max(this.height, y + RIM);
    }
    const above = new Set(parts.flatMap((part) => part.entering.map(({ from }) => from)));
    const below = new Set(parts.flatMap((part) => part.leaving.map(({ to }) => to)));
    const trunk = (from: Block, to: Block) => ({ from, to, edges: [], label: { width: 1, height: 8 }, points: [] });
    this.trunks = [...[...above].map((hub) => trunk(hub, this)), ...[...below].map((hub) => trunk(this, hub))];
  }

  get blocks(): Block[] {
    return this.parts.flatMap((part) => part.blocks);
  }

  /** Once the pack and its trunks have their places, move the parts there and join them to the trunks. */
  unpack(): void {
    for (const [part, cell] of this.cells) {
      const start = left(this) + cell.x;
      const shift = { x: start + (cell.width - part.width) / 2, y: top(this) + cell.y };
      const routes = part.inner.flatMap(({ points, labelAt }) => (labelAt ? [...points, labelAt] : points));
      for (const point of [...part.blocks, ...routes]) {
        point.x += shift.x;
        point.y += shift.y;
      }
      for (const bundle of part.entering) this.enter(bundle, start - GUTTER / 2);
      for (const bundle of part.leaving) this.leave(bundle, start + cell.width + GUTTER / 2);
    }
  }

  private enter(bundle: Bundle, gutter: number): void {
    const { to, label } = bundle;
    const trunk = this.trunks.find(({ from }) => from === bundle.from)?.points ?? [];
    const gate = trunk.at(-1) ?? this;
    const [rim, turn] = [top(this) + RIM / 2, top(to) - label.height - 16];
    const corners = [
      gate,
      { x: gate.x, y: rim },
      { x: gutter, y: rim },
      { x: gutter, y: turn },
      { x: to.x, y: turn },
      { x: to.x, y: top(to) },
    ];
    bundle.points = [...trunk, ...rounded(corners)];
    bundle.labelAt = { x: to.x, y: top(to) - label.height / 2 - 9 };
  }

  private leave(bundle: Bundle, gutter: number): void {
    const { from, label } = bundle;
    const trunk = this.trunks.find(({ to }) => to === bundle.to)?.points ?? [];
    const gate = trunk[0] ?? this;
    const [rim, turn] = [bottom(this) - RIM / 2, bottom(from) + label.height + 8];
    const corners = [
      { x: from.x, y: bottom(from) },
      { x: from.x, y: turn },
      { x: gutter, y: turn },
      { x: gutter, y: rim },
      { x: gate.x, y: rim },
      gate,
    ];
    bundle.points = [...rounded(corners), ...trunk];
    bundle.labelAt = { x: from.x, y: bottom(from) + label.height / 2 + 3 };
  }
}

function columnsOf(parts: Part[], height: number): Part[][] {
  const columns: Part[][] = [];
  let filled = Infinity;
  for (const part of parts) {
    if (filled + heightOf(part) / 2 > height) {
      columns.push([]);
      filled = 0;
    }
    columns.at(-1)?.push(part);
    filled += heightOf(part);
  }
  return columns;
}

function widthOf(part: Part): number {
  return Math.max(part.width, ...[...part.entering, ...part.leaving].map(({ label }) => label.width));
}

function heightOf(part: Part): number {
  return roomFor(part.entering) + part.height + roomFor(part.leaving);
}

/** The room above or below a part, for the turn and the label of these bundles. */
function roomFor(bundles: Bundle[]): number {
  return Math.max(10, ...bundles.map(({ label }) => label.height + 20));
}

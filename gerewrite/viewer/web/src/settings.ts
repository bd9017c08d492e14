// The switches of the toolbar, which last over a reload.

import { type Index, type Measure, read } from "./data";

export interface Options {
  changes: boolean;
  constants: boolean;
  streams: boolean;
  horizontal: boolean;
  dark: boolean;
  measure: Measure | null;
}

export type Switch = Exclude<keyof Options, "measure">;

// A page that is written again with other colours starts afresh.
const KEY = `gerewrite ${location.pathname} ${read<Index>("index").measure}`;

/** Changes have colours too, so they are off on a page that opens with a measure. */
export function loadOptions(measure: Measure | null): Options {
  const dark = matchMedia("(prefers-color-scheme: dark)").matches;
  const stored: Partial<Options> = JSON.parse(storage()?.getItem(KEY) ?? "{}");
  return { changes: !measure, constants: false, streams: false, horizontal: false, dark, measure, ...stored };
}

export function storeOptions(options: Options): void {
  storage()?.setItem(KEY, JSON.stringify(options));
}

/** A notebook's frame may not use the storage, and throws if it is so much as named. */
function storage(): Storage | undefined {
  try {
    return sessionStorage;
  } catch {
    return undefined;
  }
}

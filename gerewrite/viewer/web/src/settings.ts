// The switches of the toolbar, which last over a reload.

export interface Options {
  changes: boolean;
  constants: boolean;
  streams: boolean;
  horizontal: boolean;
  dark: boolean;
}

const KEY = `gerewrite ${location.pathname}`;

export function loadOptions(): Options {
  const dark = matchMedia("(prefers-color-scheme: dark)").matches;
  const stored: Partial<Options> = JSON.parse(storage()?.getItem(KEY) ?? "{}");
  return { changes: true, constants: false, streams: false, horizontal: false, dark, ...stored };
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

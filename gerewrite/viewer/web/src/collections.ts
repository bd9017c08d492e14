export function groupBy<T, K>(items: Iterable<T>, keyOf: (item: T) => K): Map<K, T[]> {
  const groups = new Map<K, T[]>();
  for (const item of items) {
    const key = keyOf(item);
    const group = groups.get(key);
    if (group) group.push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

/** How often each text occurs, the most frequent first. */
export function tally(texts: string[]): [text: string, times: number][] {
  const groups = [...groupBy(texts, (text) => text)];
  return groups.map(([text, all]): [string, number] => [text, all.length]).sort((a, b) => b[1] - a[1]);
}

/** The first item with the highest score. */
export function best<T>(items: Iterable<T>, scoreOf: (item: T) => number): T | undefined {
  let found: { item: T; score: number } | undefined;
  for (const item of items) {
    const score = scoreOf(item);
    if (!found || score > found.score) found = { item, score };
  }
  return found?.item;
}

export function sum(numbers: number[]): number {
  return numbers.reduce((total, each) => total + each, 0);
}

// Finds where a sequence repeats itself.

/** From `start` up to `end`, each item equals the one `period` before it, where the stretch has that one. */
export interface Stretch {
  start: number;
  end: number;
  period: number;
}

const LONGEST_PERIOD = 400;
const MOST_STRETCHES = 8;

/** Stretches of at least `times` periods that do not overlap, the longest first. */
export function repeatsIn(texts: string[], times: number): Stretch[] {
  const codes = new Map(texts.map((text, index) => [text, index]));
  const sequence = Int32Array.from(texts, (text) => codes.get(text) ?? 0);
  const found: Stretch[] = [];
  while (found.length < MOST_STRETCHES) {
    const stretch = longestStretch(sequence, times);
    if (!stretch) break;
    found.push(stretch);
    // Codes that equal no other keep the next search out of this stretch.
    for (let index = stretch.start; index < stretch.end; index++) sequence[index] = -1 - index;
  }
  return found;
}

/** Of equally long ones, that with the shortest period. */
function longestStretch(sequence: Int32Array, times: number): Stretch | undefined {
  let longest: Stretch | undefined;
  let length = 0;
  for (let period = 1; period <= Math.min(LONGEST_PERIOD, sequence.length / times); period++) {
    let start = 0;
    for (let end = period; end <= sequence.length; end++) {
      if (end < sequence.length && sequence[end] === sequence[end - period]) continue;
      if (end - start > length && end - start >= times * period) {
        longest = { start, end, period };
        length = end - start;
      }
      start = end - period + 1;
    }
  }
  return longest;
}

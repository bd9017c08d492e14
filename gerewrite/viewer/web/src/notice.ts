import { byId } from "./dom";

const SECONDS = { done: 3, warning: 12 };
let timer: number | undefined;

/** Say something over the graph, for a while. */
export function notify(kind: keyof typeof SECONDS, text: string): void {
  const notice = byId("notice");
  Object.assign(notice, { className: kind, textContent: text, hidden: false });
  clearTimeout(timer);
  timer = setTimeout(() => {
    notice.hidden = true;
  }, SECONDS[kind] * 1000);
}

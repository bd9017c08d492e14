import { element } from "./dom";

/** Put each occurrence of `text` under `root` into a mark, whatever its case. Returns how many there are. */
export function highlight(root: Element, text: string): number {
  if (!text) return 0;
  const pattern = new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const texts: Text[] = [];
  while (walker.nextNode()) texts.push(walker.currentNode as Text);
  let found = 0;
  for (const each of texts) {
    const parts = each.data.split(pattern);
    if (parts.length > 1) {
      each.replaceWith(
        element("span", "", ...parts.map((part, index) => (index % 2 ? element("mark", "", part) : part))),
      );
      found += (parts.length - 1) / 2;
    }
  }
  return found;
}

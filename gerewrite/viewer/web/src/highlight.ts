import { element } from "./dom";

/** Put each occurrence of `text` under `root` into a mark, whatever its case. Returns the marks. */
export function highlight(root: Element, text: string): Element[] {
  if (!text) return [];
  const pattern = new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")})`, "i");
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const texts: Text[] = [];
  while (walker.nextNode()) texts.push(walker.currentNode as Text);
  for (const each of texts) {
    const parts = each.data.split(pattern);
    if (parts.length === 1) continue;
    // A long list has more parts than a call can have arguments.
    const marked = element("span", "");
    for (const [index, part] of parts.entries()) marked.append(index % 2 ? element("mark", "", part) : part);
    each.replaceWith(marked);
  }
  return [...root.querySelectorAll("mark")];
}

// An operator's documentation. It is written in Markdown, of which paragraphs, lists and code are kept apart.

import type { Documentation } from "../data";
import { element } from "../dom";
import { row } from "./parts";

export function documentation(found: Documentation | undefined): Element[] {
  if (!found) return [];
  const [title, text, meanings] = found;
  const [first, ...rest] = blocks(text);
  const terms = meanings.map(([name, meaning]) => row(name, element("p", "", ...inline(meaning))));
  const more = element("details", "", element("summary", "", `More on ${title}`), ...rest, ...terms);
  return first ? [first, more] : [more];
}

function blocks(text: string): Element[] {
  return text.split(/```\w*/).flatMap((part, index): Element[] => {
    const isCode = index % 2 === 1;
    if (isCode) return [element("pre", "", part.replace(/^\n|\s+$/g, ""))];
    const paragraphs = part.split(/\n\s*\n|\n(?=\s*[*-] )/).filter((each) => each.trim());
    return paragraphs.map((each) => element("p", "", ...inline(each)));
  });
}

/** A link keeps only its text, since the page works offline. */
function inline(text: string): (Element | string)[] {
  const plain = text
    .replace(/\[([^\]]+)\]\((?:https?:[^)]*|[^)]*\.md[^)]*)\)/g, "$1")
    .replace(/\*\*(\w.*?)\*\*/g, "$1");
  return plain.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));
}

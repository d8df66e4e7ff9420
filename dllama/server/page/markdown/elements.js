// Builds elements from markdown-it's tokens. No HTML is ever parsed, and nothing is fetched.

import { element, iconButton } from "../dom.js";

const link = (href, ...children) =>
  element("a", { href, target: "_blank", rel: "noopener noreferrer" }, ...children);

function codeBlock({ info, content }) {
  return element("div", "code",
    element("div", "code-head",
      element("span", "", info.trim() || "text"),
      iconButton("copy", "Copy the code")),
    element("pre", { tabindex: 0 }, element("code", "", content.replace(/\n$/, ""))));
}

function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return codeBlock(token);
    case "code_inline":
      return element("code", "", token.content);
    case "image":
      return link(token.attrGet("src"), `Image: ${token.content || token.attrGet("src")}`);
    case "hr":
      return element("hr", "");
    default:
      return token.content;
  }
}

function container(token) {
  switch (token.type) {
    case "link_open":
      return link(token.attrGet("href") || null);
    case "heading_open": // below the page's own headings
      return element(`h${Math.min(Number(token.tag[1]) + 2, 6)}`, "");
    case "list_item_open": // the model's numbers, not the browser's
      return element("li", { value: token.info || null });
    case "table_open":
      return element("table", { tabindex: 0 });
    default:
      return element(token.tag, { style: token.attrGet("style") });
  }
}

function build(tokens, root) {
  const open = [root];
  for (const token of tokens) {
    if (token.type === "inline") build(token.children, open.at(-1));
    else if (token.nesting === 0) open.at(-1).append(leaf(token));
    else if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else open.pop();
  }
  return root;
}

// One for each top-level block.
export const elementsOf = (tokens) => [...build(tokens, new DocumentFragment()).children];

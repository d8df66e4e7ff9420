// Shows a text that grows. Blocks that can no longer change are neither parsed nor touched again.

import { patch } from "../dom.js";
import { elementsOf } from "./elements.js";
import { parser } from "./parser.js";

export class MarkdownView {
  #root;
  #shownLength = 0;
  #settledLength = 0;
  #settledBlocks = 0;

  constructor(root) {
    this.#root = root;
  }

  // `text` begins with that of the last call.
  show(text) {
    if (text.length === this.#shownLength) return;
    this.#shownLength = text.length;
    const tail = text.slice(this.#settledLength);
    const tokens = parser.parse(tail, {});
    patch(this.#root, elementsOf(tokens), this.#settledBlocks);

    // A line that is still being written may yet join the block before it, as "2" before "2. b".
    const lineEnds = [...tail.matchAll(/\r\n|\n|\r(?!$)/g)].map((end) => end.index + end[0].length);
    const starts = tokens
      .filter(({ level, nesting, map }) => level === 0 && nesting >= 0 && map[0] < lineEnds.length)
      .map(({ map }) => map[0]);
    if (starts.length > 1) {
      this.#settledBlocks += starts.length - 1;
      this.#settledLength += lineEnds[starts.at(-1) - 1];
    }
  }
}

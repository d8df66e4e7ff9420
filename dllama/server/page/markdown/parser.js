// markdown-it, held back wherever CommonMark would swallow characters of code or mathematics.

import MarkdownIt from "../vendor/markdown-it.js";

export const parser = new MarkdownIt({ html: false, linkify: true });

// These would decode `&amp;`, hide `[1]: source` lines and drop the indentation of a line.
parser.disable(["entity", "reference", "newline"]);
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // setup.py is no site
parser.validateLink = (url) => /^(https?:\/\/|mailto:)/i.test(url);
parser.normalizeLinkText = (url) => url;

// The stars of 2**3, a*b, src/*/x and COUNT(*) are no emphasis, and neither is __init__.
parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    const [before = " ", after = " "] = [this.src[start - 1], this.src[start + run.length]];
    const followsOperand = /[\w)\]/.^\p{Script=Greek}]/u.test(before);
    const isDunder = this.src[start] === "_" && run.length > 1;
    const isInside = before === "/" || (followsOperand && /[a-z\d]/i.test(after));
    const isEnclosed = /["'([=]/.test(before) && /["'),.\]]/.test(after);
    return {
      length: run.length,
      can_open: run.can_open && !followsOperand && !isEnclosed && !isDunder,
      can_close: run.can_close && !isInside && !isDunder,
    };
  }
};

// The backslashes of \(x\), \\host and \. stay.
parser.inline.ruler.before("escape", "backslash", (state, silent) => {
  const [here, next = ""] = [state.src[state.pos], state.src[state.pos + 1]];
  if (here !== "\\" || /[*_`|]/.test(next)) return false;
  if (!silent) state.pending += here;
  state.pos += 1;
  return true;
});

// Models quote Markdown in a fence no longer than the fences inside it.
function quotedMarkdown(state, start, end, silent) {
  const line = (n) => state.src.slice(state.bMarks[n] + state.tShift[n], state.eMarks[n]).trim();
  const language = /^```(markdown|md)$/i.exec(line(start))?.[1];
  if (!language) return false;
  if (silent) return true;
  let [last, depth] = [start + 1, 1];
  for (; last < end && (!line(last) || state.sCount[last] >= state.blkIndent); last++) {
    if (/^```\w[^`]*$/.test(line(last))) depth += 1;
    else if (/^```+$/.test(line(last)) && --depth === 0) break;
  }
  state.line = depth ? last : last + 1;
  const content = state.getLines(start + 1, last, state.sCount[start], true);
  const map = [start, state.line];
  Object.assign(state.push("fence", "code", 0), { info: language, content, map });
  return true;
}
parser.block.ruler.before("fence", "quoted_markdown", quotedMarkdown);

// A row with more cells than its header, as from a bar in code, keeps them in its last cell.
parser.core.ruler.after("block", "surplus_cells", ({ src, tokens }) => {
  let lines, row, cells;
  for (const token of tokens) {
    if (token.type === "tr_open") {
      [row, cells] = [(lines ??= src.split("\n"))[token.map[0]], []];
    } else if (token.type === "inline") {
      cells?.push(token);
    } else if (token.type === "tr_close") {
      const written = row.replace(/^[\s>]*\|?|\|\s*$/g, "").split(/(?<!\\)\|/);
      if (written.length > cells.length) {
        cells.at(-1).content = written.slice(cells.length - 1).join("|").trim();
      }
    }
  }
});

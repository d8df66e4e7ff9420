// What stands under a reply: its figures, or why it ended early and what to do about that.

import { element, textButton } from "../dom.js";
import { count, dotted, rate, sentence, shortName } from "../format.js";

const LONGER_CONTEXT = "A larger --max-seq-len gives the server a longer context, " +
  "if the model and the memory allow.";
const BUTTONS = {
  retry: "Try again",
  edit: "Edit the message",
  shorten: "Leave out older messages and retry",
  restart: "Ask in a new chat",
  settings: "Open the settings",
};

export function figuresOf({ model, ending }) {
  if (ending?.kind === "stopped") return "Stopped";
  if (!ending?.figures) return "";
  const { tokens, seconds, waited, prompt, cached } = ending.figures;
  return dotted(
    model && shortName(model),
    `${count(tokens)} token${tokens === 1 ? "" : "s"}`,
    tokens > 4 && seconds > 0 && `${rate((tokens - 1) / seconds)} tokens/s`,
    `first after ${waited.toFixed(1)} s`,
    cached > 0 && `${count(cached)} of ${count(prompt)} prompt tokens cached`);
}

function tooLong({ needed, context }, hasHistory) {
  const what = hasHistory ? "This chat no longer fits" : "This message is too long";
  const figures = needed ? `: with any system prompt it has ${count(needed)} tokens, ` +
    `and the context holds ${count(context)}` : " for the context";
  const cures = hasHistory ? ["shorten", "restart"] : ["edit"];
  return [`${what}${figures}. ${LONGER_CONTEXT}`, ...cures];
}

// The text, and then the buttons.
function trouble(ending, hasHistory) {
  switch (ending?.kind) {
    case undefined:
      return ["This reply is unfinished: its page was closed, or it runs in another tab.", "retry"];
    case "unreachable":
      return ["The server cannot be reached. Check that dllama serve is running.", "retry"];
    case "refused":
      return [sentence(`the reply failed: ${ending.message}`), "retry"];
    case "too-long":
      return tooLong(ending, hasHistory);
    case "filled": {
      const full = `The reply stops here: the context of ${count(ending.context)} tokens is full.`;
      return [`${full} ${LONGER_CONTEXT}`, ...(hasHistory ? ["shorten", "restart"] : [])];
    }
    case "own-limit":
      return ["The reply stops here, at the longest reply that your settings allow.", "settings"];
    case "server-limit":
      return ["The reply stops here, at the server's --max-tokens. " +
        "The settings can allow a longer one.", "settings"];
    case "cut-off":
      return ["The reply stops here, at a limit of the server.", "retry"];
    default:
      return [];
  }
}

const withFlags = (text) => text.split(/(--[a-z][a-z-]*)/)
  .map((part, index) => (index % 2 ? element("code", "", part) : part));

export function adviceFor(turn, isLast, hasHistory) {
  const [text, ...actions] = trouble(turn.ending, hasHistory);
  if (!isLast && !turn.answer) {
    return element("p", "quiet", "There was no answer, so the model does not see this message.");
  }
  if (!text) return null;
  const buttons = isLast ? actions.map((action) => textButton(action, BUTTONS[action])) : [];
  return element("div", { class: "advice", role: isLast && "alert" },
    element("p", "", ...withFlags(text)),
    buttons.length > 0 && element("div", "buttons", ...buttons));
}

// What the page tells the user in passing: what can be undone, and what could not be done.

import { byId, onAction } from "../dom.js";

// Offers wait until they are dismissed: a timer would be too quick for some.
let offers = [];

function showLatest() {
  const hadFocus = byId("undo").contains(document.activeElement);
  byId("undo").hidden = !offers.length;
  byId("undo-text").textContent = offers.at(-1)?.text ?? "";
  if (hadFocus && !offers.length) byId("message").focus();
}

// For screen readers.
export const announce = (text) => byId("announcement").replaceChildren(text);

export function warn(text) {
  byId("warning").hidden = !text;
  if (byId("warning").textContent !== (text ?? "")) byId("warning").textContent = text;
}

export function offerUndo(chatId, text, undo) {
  offers.push({ chatId, text, undo });
  showLatest();
  announce(`${text} This can be undone.`);
}

// Once a chat has gone on, undoing would lose what came since.
export function withdrawUndo(chatId) {
  offers = offers.filter((offer) => offer.chatId !== chatId);
  showLatest();
}

onAction(byId("undo"), {
  undo() {
    offers.pop().undo();
    showLatest();
  },
  dismiss() {
    offers = [];
    showLatest();
  },
});

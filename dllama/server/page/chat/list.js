// The list of chats, and the dialog that renames, exports or deletes one.

import { byId, element, iconButton, onAction, patch } from "../dom.js";
import { exportJson, exportMarkdown } from "./export.js";
import { offerUndo } from "./notices.js";
import { isReplying, stopReply } from "./replies.js";
import { allChats, findChat, hasNewerChats, removeChat, saveChat, titleFrom } from "./store.js";

const DAY_MS = 24 * 3600 * 1000;
const PERIODS = [["Today", 0], ["Yesterday", 1], ["This week", 6], ["Earlier", Infinity]];
const EMPTY = "Your chats will be kept here, in this browser only.";
const NEWER = "Some chats were saved by a newer dllama. They show again once you upgrade.";
const dialog = byId("chat-dialog");

function periodOf({ updated }) {
  const midnight = new Date().setHours(0, 0, 0, 0);
  return PERIODS.find(([, days]) => !(updated < midnight - days * DAY_MS))[0];
}

function row(chat, isOpen) {
  const marks = { "aria-current": isOpen && "page", class: isReplying(chat) && "replying" };
  return element("li", { "data-id": chat.id },
    element("a", { href: `#${chat.id}`, ...marks }, element("span", "", chat.title)),
    iconButton("more", `Rename, export or delete “${chat.title}”`));
}

export function showList(openId) {
  const chats = allChats();
  const groups = PERIODS.flatMap(([period]) => {
    const rows = chats.filter((c) => periodOf(c) === period).map((c) => row(c, c.id === openId));
    return rows.length ? [element("h2", "", period), element("ul", "", ...rows)] : [];
  });
  const hint = hasNewerChats() ? NEWER : !chats.length && EMPTY;
  patch(byId("chat-list"), [...groups, hint && element("p", "quiet", hint)]);
}

// Another tab may have deleted the chat while the dialog was open.
const withChat = (act) => () => {
  const chat = findChat(dialog.dataset.id);
  dialog.close();
  if (chat) act(chat);
};

function remove(chat) {
  stopReply(chat);
  removeChat(chat);
  offerUndo(chat.id, `Deleted “${chat.title}”.`, () => saveChat(chat));
  byId("undo").querySelector("button").focus();
}

function rename(chat) {
  chat.title = titleFrom(byId("title").value.trim()) || chat.title;
  saveChat(chat);
}

onAction(byId("chat-list"), {
  more(button) {
    dialog.dataset.id = button.closest("li").dataset.id;
    byId("title").value = findChat(dialog.dataset.id).title;
    dialog.showModal();
  },
});
onAction(dialog, {
  markdown: withChat(exportMarkdown),
  json: withChat(exportJson),
  delete: withChat(remove),
});
dialog.addEventListener("submit", withChat(rename));

// Shows and hides the list and the cluster: beside the chat, or on a phone in its place.

import { byId, onAction } from "./dom.js";
import { lasting } from "./storage.js";

const narrow = matchMedia("(max-width: 52rem)");
const roomForAll = matchMedia("(min-width: 72rem)");
const PANES = ["chats", "cluster"];
let shown;

function show(names) {
  shown = roomForAll.matches ? names : names.slice(-1);
  for (const name of PANES) {
    byId(name).hidden = !shown.includes(name);
    byId(`toggle-${name}`).setAttribute("aria-expanded", shown.includes(name));
  }
  byId("chat").hidden = narrow.matches && shown.length > 0;
}

function fitWindow() {
  const kept = lasting.read("panes");
  show(narrow.matches ? [] : Array.isArray(kept) ? kept : PANES);
}

export function showChat() {
  if (narrow.matches) show([]);
}

export function showCluster() {
  show([...shown.filter((name) => name !== "cluster"), "cluster"]);
  byId("cluster").focus();
}

for (const name of PANES) {
  byId(`toggle-${name}`).addEventListener("click", () => {
    show(shown.includes(name) ? shown.filter((other) => other !== name) : [...shown, name]);
    if (!narrow.matches) lasting.write("panes", shown);
  });
}
for (const query of [narrow, roomForAll]) query.addEventListener("change", fitWindow);
onAction(document.body, {
  cancel: (button) => button.closest("dialog")?.close(),
  skip() {
    showChat();
    byId("message").focus();
  },
});
fitWindow();

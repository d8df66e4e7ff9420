// Copies text, also on a page that came over plain HTTP and so has no navigator.clipboard.

import { element } from "../dom.js";
import { announce, warn } from "./notices.js";

const CONFIRMATION_MS = 1500;

function copyBySelecting(text) {
  const focused = document.activeElement;
  const field = document.body.appendChild(element("textarea", { class: "unseen", readonly: "" }));
  field.value = text;
  field.select();
  const isCopied = document.execCommand("copy");
  field.remove();
  focused?.focus({ preventScroll: true });
  return isCopied;
}

export async function copy(text, button) {
  const written = navigator.clipboard?.writeText(text).then(() => true, () => false);
  if (!(written && await written) && !copyBySelecting(text)) {
    return warn("The browser does not let this page copy. Select the text instead.");
  }
  const picture = button.querySelector("use");
  picture.setAttribute("href", "#icon-done");
  setTimeout(() => picture.setAttribute("href", "#icon-copy"), CONFIRMATION_MS);
  announce("Copied.");
}

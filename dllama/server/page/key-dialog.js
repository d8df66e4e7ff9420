// Asks for the server's API key, and stays until the server has taken one.

import { hasKey, Refusal, useKey } from "./api.js";
import { byId } from "./dom.js";

const WRONG = "The server refused this key. It is the one given as --api-key or DLLAMA_API_KEY.";
const dialog = byId("key-dialog");
const field = byId("key");

function showFault(text) {
  byId("key-fault").textContent = text;
  field.setAttribute("aria-invalid", Boolean(text));
}

export function askForKey() {
  if (dialog.open) return;
  showFault(hasKey() ? "The server no longer takes the key that you gave." : "");
  dialog.showModal();
}

async function faultOf(key) {
  if (!key) return "Enter the key.";
  if (/[^ -~]/.test(key)) return "A key has only ASCII letters, digits and signs.";
  try {
    await useKey(key);
    return "";
  } catch (error) {
    if (!(error instanceof Refusal)) return "The server cannot be reached.";
    return error.status === 401 ? WRONG : error.message;
  }
}

dialog.addEventListener("submit", async (event) => {
  event.preventDefault();
  const fault = await faultOf(field.value.trim());
  showFault(fault);
  if (fault) return field.select();
  field.value = "";
  dialog.close();
});

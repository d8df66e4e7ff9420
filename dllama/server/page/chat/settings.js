// The settings of the next reply. Only valid ones are ever kept, so none can block the chat.

import { byId } from "../dom.js";
import { lasting } from "../storage.js";

const dialog = byId("settings-dialog");
const NUMBERS = {
  temperature: {
    isValid: (number) => number >= 0 && number <= 2,
    rule: "Enter a number from 0 to 2, or leave it empty.",
  },
  limit: {
    isValid: (number) => Number.isSafeInteger(number) && number > 0,
    rule: "Enter a whole number above 0, or leave it empty.",
  },
};
let unsaved = null; // while the storage refuses them

export const settings = () =>
  ({ system: "", temperature: null, limit: null, ...(unsaved ?? lasting.read("settings")) });

function showFault(name, text) {
  byId(`${name}-fault`).textContent = text;
  byId(name).setAttribute("aria-invalid", Boolean(text));
}

export function openSettings() {
  for (const name of ["system", ...Object.keys(NUMBERS)]) byId(name).value = settings()[name] ?? "";
  for (const name of Object.keys(NUMBERS)) showFault(name, "");
  dialog.showModal();
}

dialog.addEventListener("submit", (event) => {
  const entered = { system: byId("system").value.trim() };
  for (const [name, { isValid, rule }] of Object.entries(NUMBERS)) {
    // Some phones offer only a comma. In a count it may mean thousands, and is refused.
    const text = byId(name).value.trim().replace(",", name === "temperature" ? "." : ",");
    entered[name] = text ? Number(text) : null;
    showFault(name, !text || isValid(entered[name]) ? "" : rule);
  }
  const faulty = dialog.querySelector("[aria-invalid=true]");
  if (faulty) {
    event.preventDefault();
    faulty.focus();
  } else {
    unsaved = lasting.write("settings", entered) ? null : entered;
  }
});

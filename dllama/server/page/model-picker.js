// Which of the server's chat models answers next.

import { byId, element } from "./dom.js";
import { shortName } from "./format.js";
import { lasting } from "./storage.js";

const picker = byId("models");
let wanted = lasting.read("model");
let offered = { names: [], loaded: [] };

export const chosenModel = () => picker.value;

function choose() {
  const { names, loaded } = offered;
  picker.value = [wanted, picker.value, ...loaded, ...names].find((n) => names.includes(n)) ?? "";
}

// As for a chat that was held with it. One that the server lacks is passed over.
export function preferModel(name) {
  wanted = name;
  choose();
}

function options({ names, loaded }) {
  if (!names.length) return [new Option("No chat model", "")];
  // On a phone the owner's name would fill the picker, so it shows only where it tells two apart.
  const isClear = (name) => names.filter((other) => shortName(other) === shortName(name)).length < 2;
  const option = (name) => new Option(isClear(name) ? shortName(name) : name, name);
  const waiting = names.filter((name) => !loaded.includes(name));
  if (!loaded.length || !waiting.length) return names.map(option);
  return [
    element("optgroup", { label: "Loaded" }, ...loaded.map(option)),
    element("optgroup", { label: "Loads when asked" }, ...waiting.map(option)),
  ];
}

// Returns whether the choice is now another model than the picture's.
export function offerModels({ models: names, loaded_models: inMemory, model }) {
  const news = { names, loaded: inMemory.filter((name) => names.includes(name)).sort() };
  // Rebuilding the list would close it under the user's hand.
  if (JSON.stringify(news) === JSON.stringify(offered) && !picker.disabled) return false;
  wanted = [wanted, picker.value, model].find((name) => names.includes(name)) ?? wanted;
  offered = news;
  picker.replaceChildren(...options(offered));
  picker.disabled = false;
  choose();
  return names.length > 0 && picker.value !== model;
}

picker.addEventListener("change", () => lasting.write("model", (wanted = picker.value)));

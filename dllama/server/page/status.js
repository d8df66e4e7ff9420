// Polls the server, and tells the rest of the page what is known of it.

import { call, fetchPicture, Refusal } from "./api.js";
import { byId } from "./dom.js";
import { askForKey } from "./key-dialog.js";
import { chosenModel, offerModels } from "./model-picker.js";

const POLL_MS = 1000;
const listeners = [];
// `picture` is the last that came, at `heardAt`. With a `fault` it is no longer true.
let status = { picture: null, heardAt: 0, fault: null };
let latestPoll = 0;
let timer;

export const onStatus = (listener) => listeners.push(listener);

function faultOf(error) {
  if (!(error instanceof Refusal) || error.status >= 500) return { kind: "offline" };
  return error.status === 401 ? { kind: "key" } : { kind: "refused", message: error.message };
}

async function poll() {
  const number = ++latestPoll;
  clearTimeout(timer);
  if (document.hidden) return;
  const news = await fetchPicture(chosenModel()).then(
    (picture) => ({ picture, heardAt: Date.now(), fault: null }),
    (error) => ({ ...status, fault: faultOf(error) }));
  if (number !== latestPoll) return;
  timer = setTimeout(poll, POLL_MS);
  if (news.fault?.kind === "key" && status.fault?.kind !== "key") askForKey();
  status = news;
  if (!status.fault && offerModels(status.picture)) return poll();
  for (const listener of listeners) listener(status);
}

// Listing the models makes the server look for those that were downloaded since it started.
const lookForModels = () => call("v1/models").then(poll, () => {});

document.addEventListener("visibilitychange", poll);
byId("key-dialog").addEventListener("close", poll);
byId("models").addEventListener("change", poll);
byId("models").addEventListener("focus", lookForModels);
poll();

// How the server fares, in a word for the header and in a sentence where something is wrong.

import { duration, sentence } from "../format.js";

const OVERDUE_SECONDS = 4;

// The engine samples each second, unless a step, a silent worker or a repair holds it up.
export const isOverdue = (picture) => picture.sampled_seconds > OVERDUE_SECONDS;

function ofFault({ fault, picture, heardAt }) {
  if (fault.kind === "key") {
    return { word: "Key needed", tone: "bad", text: "This server needs its API key.", cure: "key" };
  }
  if (fault.kind === "refused") {
    return { word: "Refused", tone: "bad", text: sentence(fault.message) };
  }
  const since = picture ? ` It was last heard ${duration((Date.now() - heardAt) / 1000)} ago.` : "";
  return { word: "Offline", tone: "bad", text: `The server does not answer.${since}` };
}

function ofUnloaded({ models, waiting }) {
  if (models.length) return { word: waiting ? "Loading" : "Not loaded", tone: "idle" };
  const text = "This server has no chat model. Get one with dllama pull, or name one with --model.";
  return { word: "No model", tone: "warn", text };
}

export function stateOf(status) {
  if (status.fault) return ofFault(status);
  const { picture } = status;
  if (!picture.loaded) return ofUnloaded(picture);
  if (!picture.ready) {
    const isCluster = picture.nodes.length > 1;
    const cause = picture.problem ?? (isCluster ? "the cluster is forming" : "the model is loading");
    const text = sentence(`replies wait: ${cause}`);
    return { word: isCluster ? "Repairing" : "Loading", tone: "bad", text, cure: "cluster" };
  }
  if (!picture.models.length) return ofUnloaded(picture);
  const missing = picture.nodes.filter((node) => node.state === "missing").map(({ name }) => name);
  if (missing.length) {
    const text = `Running without worker ${missing.join(", ")}.`;
    return { word: `${missing.length} missing`, tone: "warn", text, cure: "cluster" };
  }
  if (isOverdue(picture)) return { word: "Held up", tone: "warn" };
  return { word: "Ready", tone: "good" };
}

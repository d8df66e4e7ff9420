// Requests to the server, with the key, and the events of a streamed answer.

import { ofThisTab } from "./storage.js";

const DEADLINE_MS = 5000;
let key = ofThisTab.read("api-key");

export class Refusal extends Error {
  constructor(error, status) {
    super(error?.message ?? `the server answered ${status}`);
    Object.assign(this, { status, code: error?.code });
  }
}

export const hasKey = () => Boolean(key);

export async function call(path, options = {}, withKey = key) {
  const headers = { "Content-Type": "application/json" };
  if (withKey) headers.Authorization = `Bearer ${withKey}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(body?.error, response.status);
}

export async function fetchPicture(model, withKey = key) {
  const path = `page/cluster?${new URLSearchParams({ model })}`;
  return (await call(path, { signal: AbortSignal.timeout(DEADLINE_MS) }, withKey)).json();
}

// Throws unless the server takes it.
export async function useKey(candidate) {
  await fetchPicture("", candidate);
  ofThisTab.write("api-key", (key = candidate));
}

export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("the stream broke off");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((text) => text.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Refusal(event.error);
      yield event;
    }
  }
}

import { byId } from "./dom.js";

const KEY = "dllama-api-key";
const dialog = byId("key-dialog");
dialog.addEventListener("submit", () => sessionStorage.setItem(KEY, byId("key").value.trim()));

export class Refusal extends Error {}

export async function call(path, options = {}) {
  const key = sessionStorage.getItem(KEY);
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  if (response.ok) return response;
  if (response.status === 401 && !dialog.open && key === sessionStorage.getItem(KEY)) {
    dialog.showModal();
  }
  const body = await response.json().catch(() => ({}));
  throw new Refusal(body.error?.message ?? `the server answered ${response.status}`);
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
      if (event.error) throw new Refusal(event.error.message);
      yield event;
    }
  }
}

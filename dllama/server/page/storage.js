// The browser's storage, which may be full, switched off or written by another tab.

const PREFIX = "dllama-";
// Of what `lasting` holds. Raise it when an older page would misread a value, and read the old too.
const VERSION = 1;

function orElse(fallback, work) {
  try {
    return work();
  } catch {
    return fallback;
  }
}

const textsIn = (area) => ({
  read: (name) => orElse(null, () => window[area].getItem(PREFIX + name)),
  remove: (name) => orElse(null, () => window[area].removeItem(PREFIX + name)),
  // Returns whether it was kept.
  write: (name, text) => orElse(false, () => {
    window[area].setItem(PREFIX + name, text);
    return true;
  }),
});

export const ofThisTab = textsIn("sessionStorage");

const local = textsIn("localStorage");
const entry = (name) => orElse(null, () => JSON.parse(local.read(name)));

// JSON, each entry as {version, value}.
export const lasting = {
  read(name) {
    const found = entry(name);
    return found?.version === VERSION ? found.value : null;
  },
  write: (name, value) => local.write(name, JSON.stringify({ version: VERSION, value })),
  remove: local.remove,
  isNewer: (name) => entry(name)?.version > VERSION,
  names: () => orElse([], () => Object.keys(localStorage))
    .filter((key) => key.startsWith(PREFIX))
    .map((key) => key.slice(PREFIX.length)),
};

export function onChangeElsewhere(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(PREFIX)) listener(key.slice(PREFIX.length));
  });
}

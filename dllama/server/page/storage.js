// JSON in the browser's storage, which may be full, switched off or written by another tab.

const PREFIX = "dllama-";

function orElse(fallback, work) {
  try {
    return work();
  } catch {
    return fallback;
  }
}

const store = (area) => ({
  read: (name) => orElse(null, () => JSON.parse(window[area].getItem(PREFIX + name))),
  remove: (name) => orElse(null, () => window[area].removeItem(PREFIX + name)),
  // Returns whether it was kept.
  write: (name, value) => orElse(false, () => {
    window[area].setItem(PREFIX + name, JSON.stringify(value));
    return true;
  }),
  names: () => orElse([], () => Object.keys(window[area]))
    .filter((key) => key.startsWith(PREFIX))
    .map((key) => key.slice(PREFIX.length)),
});

export const lasting = store("localStorage");
export const ofThisTab = store("sessionStorage");

export function onChangeElsewhere(listener) {
  addEventListener("storage", ({ key }) => {
    if (key?.startsWith(PREFIX)) listener(key.slice(PREFIX.length));
  });
}

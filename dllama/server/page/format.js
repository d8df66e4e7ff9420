// Figures as people read them.

export const count = (number) => Math.round(number).toLocaleString("en");
export const percent = (share) => `${Math.round(100 * share)}%`;
export const rate = (number) => (number > 0 && number < 100 ? number.toFixed(1) : count(number));
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");
export const shortName = (model) => model.split("/").at(-1);
export const sentence = (text) => text[0].toUpperCase() + text.slice(1).replace(/[^.!?]$/, "$&.");

export function size(bytes) {
  const power = Math.min(Math.max(Math.floor(Math.log2(bytes) / 10), 1), 4);
  const amount = bytes / 1024 ** power;
  return `${amount.toFixed(bytes && amount < 10 ? 1 : 0)} ${" KMGT"[power]}iB`;
}

export function duration(seconds) {
  if (seconds < 90) return `${Math.round(seconds)} s`;
  if (seconds < 90 * 60) return `${Math.round(seconds / 60)} min`;
  return `${Math.round(seconds / 3600)} h`;
}

export const delay = (seconds) => `${(1000 * seconds).toFixed(seconds < 0.01 ? 1 : 0)} ms`;

export function bandwidth(bytesPerSecond) {
  const megabits = bytesPerSecond / 125e3;
  return megabits < 1000 ? `${count(megabits)} Mbit/s` : `${(megabits / 1000).toFixed(1)} Gbit/s`;
}

// The open chat's turns. It follows a growing reply, however fast that comes.

import { byId } from "../dom.js";
import { earlierTurns, isUnderWay } from "./replies.js";
import { TurnView } from "./turn-view.js";

const SHORTEST_PAUSE_MS = 40;
const PAUSE_PER_RENDER = 4; // so rendering takes a fifth of the time at most, on any device
const NEAR_END_PIXELS = 8;
const scroller = byId("transcript");
const list = byId("turns");
let chat;
let views = [];
let isFollowing = true;
let lastTop = 0;
let isRenderDue = false;
let restUntil = 0;

export const indexAt = (node) => views.findIndex((view) => view.root.contains(node));
export const viewAt = (node) => views[indexAt(node)];

export function scrollToEnd() {
  isFollowing = true;
  scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  byId("to-end").hidden = true;
}

export function showTranscript(shown) {
  if (shown.id !== chat?.id) isFollowing = true;
  chat = shown;
  const kept = views.filter((view, index) => view.turn === chat.turns[index]);
  for (const view of views) if (!kept.includes(view)) view.root.remove();
  views = [...kept, ...chat.turns.slice(kept.length).map((turn) => new TurnView(turn))];
  const hasHistory = earlierTurns(chat).length > 0;
  views.forEach((view, index) => view.show({
    isUnderWay: isUnderWay(chat, view.turn),
    isLast: index === views.length - 1,
    hasHistory,
    opensContext: index > 0 && index === chat.first,
  }));
  list.append(...views.slice(kept.length).map((view) => view.root));
  byId("welcome").hidden = views.length > 0;
  if (isFollowing) scrollToEnd();
}

function renderGrowth() {
  const [started, view] = [performance.now(), views.at(-1)];
  isRenderDue = false;
  if (!view || !isUnderWay(chat, view.turn)) return;
  view.showText(true);
  if (isFollowing) scrollToEnd();
  const now = performance.now();
  restUntil = now + Math.max(SHORTEST_PAUSE_MS, PAUSE_PER_RENDER * (now - started));
}

// Tokens only lengthen a string, and one render takes all that came since the last.
export function noteGrowth() {
  if (isRenderDue) return;
  isRenderDue = true;
  setTimeout(() => requestAnimationFrame(renderGrowth), restUntil - performance.now());
}

scroller.addEventListener("scroll", () => {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  if (scrollHeight - scrollTop - clientHeight < NEAR_END_PIXELS) isFollowing = true;
  else if (scrollTop < lastTop) isFollowing = false;
  lastTop = scrollTop;
  byId("to-end").hidden = isFollowing;
});
// As when a phone's keyboard opens, or the chat comes back from behind another pane.
new ResizeObserver(() => isFollowing && scrollToEnd()).observe(scroller);
byId("to-end").addEventListener("click", () => {
  scrollToEnd();
  scroller.focus();
});

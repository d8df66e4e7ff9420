// The links that a step crosses, as a table.

import { element } from "../dom.js";
import { bandwidth, delay } from "../format.js";

const MOST_ROWS = 10;

export const slowestFirst = (links) =>
  [...links].sort((a, b) => b.round_trip_seconds - a.round_trip_seconds);

export function linkTable(links) {
  const cells = (tag, ...texts) => element("tr", "", ...texts.map((t) => element(tag, "", t)));
  // Where all fit they keep their order, or the rows would jump about with the noise.
  const shown = links.length > MOST_ROWS ? slowestFirst(links).slice(0, MOST_ROWS) : links;
  const rows = shown.map(({ between, round_trip_seconds: trip, bytes_per_second: speed }) =>
    cells("td", between.join(" – "), trip ? delay(trip) : "–", speed ? bandwidth(speed) : "–"));
  return element("section", { class: "card", id: "links" },
    element("h2", "", "Links"),
    element("table", "",
      element("thead", "", cells("th", "Between", "Round trip", "Bandwidth")),
      element("tbody", "", ...rows)),
    shown.length < links.length &&
      element("p", "quiet", `These are the slowest ${shown.length} of ${links.length}.`),
    links.some((link) => !link.bytes_per_second) &&
      element("p", "quiet", "The rest is measured only when the planner chooses the split."));
}

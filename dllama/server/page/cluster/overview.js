// The cluster at a glance: its map, and what holds it back.

import { element } from "../dom.js";
import { delay, duration, percent } from "../format.js";
import { slowestFirst } from "./links.js";
import { clusterMap } from "./map.js";
import { timeOf } from "./nodes.js";
import { isOverdue } from "./state.js";

const IDLE_SECONDS = 5;

const servingCount = ({ nodes }) => nodes.filter(({ state }) => state === "serving").length;

function evidence({ bottleneck, nodes, links }) {
  const node = nodes.find(({ name }) => name === bottleneck);
  if (node) return `It computes ${percent(timeOf(node).compute)} of the time, the most of any node.`;
  const [{ between, round_trip_seconds: seconds }] = slowestFirst(links);
  const slowest = seconds ? ` The slowest link is ${between.join(" – ")}, at ${delay(seconds)}.` : "";
  return `Most of the time, no node computes.${slowest}`;
}

function verdict(picture) {
  const { bottleneck, idle_seconds: idle, sampled_seconds: age } = picture;
  if (picture.ready && isOverdue(picture)) {
    return [`No figures for ${duration(age)}: a step is long, or a worker has gone silent.`];
  }
  if (!bottleneck) return servingCount(picture) > 1 ? ["The bottleneck shows with the next reply."] : [];
  const when = idle > IDLE_SECONDS ? ` ${duration(idle)} ago` : "";
  return [`Bottleneck${when}: `, element("strong", { id: "bottleneck" }, bottleneck), ". ", evidence(picture)];
}

export function overview(picture) {
  const { nodes, split } = picture;
  const serving = servingCount(picture);
  const isKnown = nodes[0].state !== "unknown";
  const how = `${serving} of ${nodes.length} serving${serving > 1 ? `, ${split} split` : ""}`;
  const key = (name) => element("span", "key", element("i", name), name);
  const words = verdict(picture);
  return element("section", "card",
    element("div", "row",
      element("h2", "", "Cluster"),
      element("span", { class: "quiet", id: "split" }, isKnown ? how : "no news")),
    clusterMap(picture),
    serving > 0 && element("p", "legend quiet", key("compute"), key("wait"), "% of the weights"),
    words.length > 0 && element("p", "verdict", ...words));
}

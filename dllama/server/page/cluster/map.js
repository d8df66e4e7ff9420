// The nodes as rings of computing and waiting, joined by the links that a step crosses.

import { shape } from "../dom.js";
import { delay, percent } from "../format.js";
import { STATES, timeOf } from "./nodes.js";

const WIDTH = 340;
const MOST_NAMED = 8; // of more nodes, only the cards have room for the names
const MOST_LABELLED_LINKS = 4;
const LONGEST_NAME = 19;
const NAME_ROOM = 22;

const shortened = (name) =>
  (name.length > LONGEST_NAME ? `${name.slice(0, 9)}…${name.slice(-9)}` : name);

// Two side by side, three as a triangle, and more on an ellipse that begins at the top.
function arrange(count) {
  if (count === 2) return { height: 84, radius: 24, places: [[70, 32], [270, 32]] };
  if (count === 3) return { height: 156, radius: 24, places: [[170, 48], [54, 108], [286, 108]] };
  const height = count > 4 ? 260 : 210;
  const radius = count > MOST_NAMED ? Math.min(14, 240 / count) : 22;
  const places = Array.from({ length: count }, (_, index) => {
    const angle = (2 * Math.PI * index) / count;
    const reach = height / 2 - radius - NAME_ROOM;
    return [WIDTH / 2 + 112 * Math.sin(angle), height / 2 - reach * Math.cos(angle)];
  });
  return { height, radius, places };
}

function arc(name, radius, from, share) {
  return shape("circle", {
    class: `arc ${name}`,
    r: radius,
    pathLength: 1,
    "stroke-dasharray": `${share.toFixed(3)} 1`,
    transform: `rotate(${Math.round(360 * from - 90)})`,
  });
}

function ring(node, [x, y], radius, { isNamed, isNameAbove, isBottleneck }) {
  const time = node.state === "serving" && timeOf(node);
  const middle = { serving: percent(node.share), missing: "✕", unknown: "?" }[node.state] ?? "…";
  const nameAt = isNameAbove ? -radius - 11 : radius + 20;
  return shape("g", { class: `ring ${node.state}`, transform: `translate(${x} ${y})` },
    shape("title", "", `${node.name}: ${STATES[node.state].word}`),
    isBottleneck && shape("circle", { class: "halo", r: radius + 6 }),
    shape("circle", { class: "track", r: radius }),
    time && arc("compute", radius, 0, time.compute),
    time && arc("wait", radius, time.compute, time.wait),
    isNamed && shape("text", { class: "share", y: 4.5 }, middle),
    isNamed && shape("text", { y: nameAt }, shortened(node.name)));
}

export function clusterMap({ nodes, links, bottleneck }) {
  const { height, radius, places } = arrange(nodes.length);
  const placeOf = new Map(nodes.map(({ name }, index) => [name, places[index]]));
  const line = (between, kind) =>
    shape("path", { class: `link ${kind}`, d: `M${between.map((n) => placeOf.get(n)).join("L")}` });
  const label = ({ between, round_trip_seconds: seconds }) => {
    const [[x1, y1], [x2, y2]] = between.map((name) => placeOf.get(name));
    const middle = { class: "delay", transform: `translate(${(x1 + x2) / 2} ${(y1 + y2) / 2})` };
    return seconds && shape("g", middle,
      shape("rect", { x: -23, y: -8, width: 46, height: 16, rx: 8 }),
      shape("text", { y: 4 }, delay(seconds)));
  };
  const [root, ...workers] = nodes;
  const kind = bottleneck === "the network" ? "slow" : root.compute > 0 ? "busy" : "";
  const summary = nodes.map(({ name, state }) => `${name}: ${STATES[state].word}`).join(", ");
  return shape("svg",
    { class: "map", viewBox: `0 0 ${WIDTH} ${height}`, role: "img", "aria-label": summary },
    ...workers.filter(({ state }) => state !== "serving")
      .map(({ name, state }) => line([root.name, name], `unused ${state}`)),
    ...links.map(({ between }) => line(between, kind)),
    ...(links.length <= MOST_LABELLED_LINKS ? links.map(label) : []),
    ...nodes.map((node, index) => ring(node, places[index], radius, {
      isNamed: nodes.length <= MOST_NAMED,
      isNameAbove: nodes.length > 2 && places[index][1] < height / 2 - 1,
      isBottleneck: node.name === bottleneck,
    })));
}

// The tokens a second over the last two minutes, and the present load.

import { element, shape } from "../dom.js";
import { count, duration, percent, rate } from "../format.js";
import { isOverdue } from "./state.js";

const [WIDTH, HEIGHT] = [120, 60];
const SHORTEST_SECONDS = 20;
const GAP_SECONDS = 2;
const UNKNOWN = "–";

// A sample is the mean since the one before. A slope across a repair would show tokens never made.
const levelled = (speeds) => speeds.flatMap(([age, speed], index) => {
  const since = speeds[index - 1]?.[0] ?? age;
  return age - since > GAP_SECONDS ? [[since, speed], [age, speed]] : [[age, speed]];
});

function chart(speeds) {
  const peak = Math.max(10, ...speeds.map(([, speed]) => speed));
  const step = 10 ** Math.floor(Math.log10(peak)) / 2;
  const top = Math.ceil((peak * 1.05) / step) * step;
  const seconds = Math.max(SHORTEST_SECONDS, ...speeds.map(([age]) => -age));
  const points = levelled(speeds).map(([age, speed]) =>
    [WIDTH * (1 + age / seconds), HEIGHT * (1 - speed / top)]);
  const line = `M${points.join("L")}`;
  const attributes = {
    viewBox: `0 0 ${WIDTH} ${HEIGHT}`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": `Tokens a second in the last ${duration(seconds)}`,
  };
  return element("div", "chart",
    element("div", "row quiet",
      element("span", "", `last ${duration(seconds)}`), element("span", "", count(top))),
    shape("svg", attributes,
      shape("path", { class: "grid", d: `M0 0H${WIDTH}M0 ${HEIGHT}H${WIDTH}` }),
      points.length > 0 && shape("path", { class: "area", d: `${line}V${HEIGHT}H${points[0][0]}Z` }),
      points.length > 0 && shape("path", { class: "line", d: line })));
}

// Without a picture, no figure is known.
export function throughput(picture) {
  const isCurrent = picture?.ready && !isOverdue(picture);
  const speed = isCurrent ? rate(picture.speeds.at(-1)?.[1] ?? 0) : UNKNOWN;
  const figure = (id, name, format) => element("div", "",
    element("dt", "", name), element("dd", { id }, picture ? format(picture[id]) : UNKNOWN));
  return element("section", "card",
    element("div", "row",
      element("h2", "", "Throughput"),
      element("span", "quiet", element("strong", { id: "speed" }, speed), " tokens/s")),
    picture && chart(picture.speeds),
    element("dl", "figures",
      figure("running", "Running", count),
      figure("waiting", "Waiting", count),
      figure("kv_used", "KV cache", percent),
      figure("context", "Context", count)));
}

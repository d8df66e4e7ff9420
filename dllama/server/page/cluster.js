// Draws what is known of the server: in the header, above the chat and in the cluster's pane.

import { linkTable } from "./cluster/links.js";
import { nodeCard } from "./cluster/nodes.js";
import { overview } from "./cluster/overview.js";
import { stateOf } from "./cluster/state.js";
import { throughput } from "./cluster/throughput.js";
import { byId, element, onAction, patch, textButton } from "./dom.js";
import { duration, sentence } from "./format.js";
import { askForKey } from "./key-dialog.js";
import { showCluster } from "./panes.js";
import { onStatus } from "./status.js";

const CURES = { key: "Enter the key", cluster: "Details" };

// Of a server that does not answer, only the names and the past are still true.
function asLastHeard({ nodes, events }, seconds) {
  return {
    nodes: nodes.map(({ name }) => ({ name, state: "unknown" })),
    links: [],
    events: events.map(([age, text]) => [age - seconds, text]),
  };
}

function eventList(events) {
  const items = [...events].reverse().map(([age, text]) => element("li", "",
    element("span", "quiet", `${duration(-age)} ago`), element("span", "", sentence(text))));
  return element("section", { class: "card", id: "events" },
    element("h2", "", "Recent events"),
    items.length ? element("ul", "", ...items) : element("p", "quiet", "None since the model loaded."));
}

function cards({ picture: heard, fault, heardAt }) {
  if (!heard?.loaded) {
    const text = heard?.waiting ? "The model is loading." : "The model loads with the first message.";
    return [throughput(null), !fault && heard.models.length > 0 && element("p", "card", text)];
  }
  const picture = fault ? asLastHeard(heard, (Date.now() - heardAt) / 1000) : heard;
  return [
    picture.nodes.length > 1 && overview(picture),
    throughput(fault ? null : picture),
    ...picture.nodes.map((node) => nodeCard(node, picture.bottleneck)),
    picture.links.length > 0 && linkTable(picture.links),
    eventList(picture.events),
  ];
}

onStatus((status) => {
  const { word, tone, text, cure } = stateOf(status);
  byId("state").className = `state ${tone}`;
  patch(byId("state"), [word]);
  byId("problem").hidden = !text;
  byId("problem").className = tone;
  patch(byId("problem"), [element("p", "", text), cure && textButton(cure, CURES[cure])]);
  patch(byId("cluster"), cards(status));
});
onAction(byId("problem"), { key: askForKey, cluster: showCluster });

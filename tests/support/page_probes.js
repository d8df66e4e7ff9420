// What the tests run inside the page: a stream that they feed, and an audit of what is shown.

window.probes = {
  // Chat requests then get their answers from `feed`, one network chunk for each event.
  holdStreams() {
    const realFetch = window.fetch;
    window.fetch = async (path, options) => {
      if (!path.includes("chat/completions")) return realFetch(path, options);
      return new Response(new ReadableStream({
        start(stream) {
          probes.stream = stream;
          options.signal.onabort = () => stream.error(options.signal.reason);
        },
      }));
    };
  },

  send(data) {
    probes.stream.enqueue(new TextEncoder().encode(`data: ${data}\n\n`));
  },

  feed(texts, field = "content") {
    for (const text of texts) probes.send(JSON.stringify({ choices: [{ delta: { [field]: text } }] }));
  },

  finish(tokens) {
    const usage = { completion_tokens: tokens, prompt_tokens: 1, prompt_tokens_details: {} };
    probes.send(JSON.stringify({ choices: [{ delta: {}, finish_reason: "stop" }], usage }));
    probes.send("[DONE]");
  },

  // Feeds each batch once the one before it shows, and counts the work.
  async feedAndCount(batches) {
    const { parser } = await import("/page/markdown/parser.js");
    const [parse, work] = [parser.parse, { parses: 0, characters: 0, removedNodes: 0 }];
    let shown;
    parser.parse = (text, env) => {
      work.parses += 1;
      work.characters += text.length;
      shown();
      return parse.call(parser, text, env);
    };
    new MutationObserver((changes) => {
      for (const change of changes) work.removedNodes += change.removedNodes.length;
    }).observe(document.querySelector(".body"), { childList: true, subtree: true });
    for (const batch of batches) {
      await new Promise((resolve) => {
        shown = resolve;
        probes.feed(batch);
      });
    }
    return work;
  },

  // The HTML of a text that came in pieces of this length.
  async rendered(text, step) {
    const { MarkdownView } = await import("/page/markdown/view.js");
    const root = document.createElement("div");
    const view = new MarkdownView(root);
    for (let end = step; end < text.length; end += step) view.show(text.slice(0, end));
    view.show(text);
    return root.innerHTML;
  },

  audit() {
    const channels = (colour) => colour.match(/[\d.]+/g).map(Number);
    const luminance = (colour) => channels(colour).slice(0, 3)
      .map((value) => value / 255)
      .map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4))
      .reduce((sum, value, index) => sum + value * [0.2126, 0.7152, 0.0722][index], 0);
    const behind = (node) => {
      const colour = getComputedStyle(node).backgroundColor;
      return channels(colour)[3] === 0 ? behind(node.parentElement) : colour;
    };
    const [faults, checked] = [[], { texts: 0, targets: 0 }];
    const fault = (node, what) => faults.push(`${what}: ${node.outerHTML.slice(0, 90)}`);
    const requireContrast = (node, colour, ground, least) => {
      const [dark, light] = [colour, ground].map(luminance).sort((a, b) => a - b);
      const contrast = (light + 0.05) / (dark + 0.05);
      if (contrast < least) fault(node, `contrast ${contrast.toFixed(2)}`);
    };

    const scope = document.querySelector("dialog[open]") ?? document.body;
    for (const node of scope.querySelectorAll("*")) {
      const [style, box] = [getComputedStyle(node), node.getBoundingClientRect()];
      if (!box.width || node.closest(".unseen")) continue;
      const isField = node.matches("input, textarea, select");
      if (isField || [...node.childNodes].some((child) => child.data?.trim())) {
        checked.texts += 1;
        requireContrast(node, node instanceof SVGElement ? style.fill : style.color, behind(node), 4.5);
      }
      if (node.placeholder) {
        requireContrast(node, getComputedStyle(node, "::placeholder").color, behind(node), 4.5);
      }
      if (node.matches("input, textarea:not(#message), #composer")) {
        requireContrast(node, style.borderTopColor, behind(node.parentElement), 3);
      }
      if (node.matches(".icon, .arc, .link, .line")) requireContrast(node, style.stroke, behind(node), 3);
      if (node.matches(".bar span")) {
        requireContrast(node, style.backgroundColor, behind(node.parentElement), 3);
      }
      if (isField || node.matches("button, summary, nav a")) {
        checked.targets += 1;
        if (Math.min(box.width, box.height) < 44) fault(node, `${box.width} by ${box.height}`);
        const label = isField ? node.labels[0]?.textContent : node.textContent.trim();
        if (!label && !node.ariaLabel) fault(node, "no name");
      }
      const isScrolledApart = node.closest("pre, .body table");
      if (!isScrolledApart && (box.left < 0 || box.right > visualViewport.width)) fault(node, "overflows");
    }
    if (visualViewport.scale !== 1) fault(document.body, "too wide, and so shrunk");
    return [faults, checked];
  },
};

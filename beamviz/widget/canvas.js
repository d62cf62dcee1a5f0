const CONFIG = { displayModeBar: false, doubleClick: false, showTips: false };
const KEYS = { ArrowRight: "step", ArrowLeft: "back", " ": "play" };
const IDLE_MS = 700;

// plotly.js comes from the kernel's own plotly package, once for all widgets on the page.
const shared = (globalThis.beamvizShared ??= { asked: 0 });
shared.plotly ??= new Promise((resolve) => (shared.resolve = resolve));

function receive(model, message, buffers) {
  if (message.type === "plotly" && !shared.loaded) {
    const module = { exports: {} };
    new Function("module", "exports", "define", new TextDecoder().decode(buffers[0]))(module, module.exports);
    shared.loaded = true;
    shared.resolve(module.exports);
  } else if (message.type === "download") {
    download(model, message.name, buffers?.[0]);
  }
}

async function download(model, name, bytes) {
  const link = document.createElement("a");
  link.download = name;
  if (bytes) {
    link.href = URL.createObjectURL(new Blob([bytes]));
    setTimeout(() => URL.revokeObjectURL(link.href), 60000);
  } else {
    const { data, layout } = JSON.parse(model.get("frame"));
    const options = { format: "png", width: layout.width, height: layout.height, scale: 2 };
    link.href = await (await shared.plotly).toImage({ data, layout: { ...layout, paper_bgcolor: "white" } }, options);
  }
  link.click();
}

function askForPlotly(model) {
  if (shared.loaded || Date.now() - shared.asked < 2500) return;
  shared.asked = Date.now();
  model.send({ type: "plotly" });
}

function listenToKeys(model, root) {
  root.tabIndex = 0;
  const onKey = (event) => {
    const { target } = event;
    if (!root.contains(target)) return;
    // Plain keys would edit or delete the cell, so the notebook gets only chords such as Ctrl+S and Shift+Enter.
    const isEnter = event.key === "Enter" && !event.isComposing;
    const isChord = event.ctrlKey || event.metaKey || (isEnter && event.shiftKey && !target.matches("textarea"));
    root.toggleAttribute("data-lm-suppress-shortcuts", !isChord);
    if (isEnter && !isChord && !event.shiftKey && target.matches("input[type=text], textarea")) {
      event.preventDefault();
      target.dispatchEvent(new Event("change", { bubbles: true }));
      target.closest(".bv-row")?.querySelector("button")?.click();
    }
    const takesKeys = target.closest("input, textarea, select, audio, summary, [role=tab]");
    const slides = event.key !== " " && target.closest("[role=slider]");
    if (takesKeys || slides || !KEYS[event.key] || isChord || event.altKey || event.shiftKey) return;
    if (event.key === " " && target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
    // A held key repeats faster than a model steps, and the surplus would go on after its release.
    if (!event.repeat || root.dataset.waiting !== "true") model.send({ type: "key", action: KEYS[event.key] });
    root.dataset.waiting = "true";
  };
  // After a mouse click the keys belong to the widget, not to the button that was clicked.
  const onClick = (event) => {
    if (event.detail && event.target.closest?.("button, .bv-plot")) root.focus({ preventScroll: true });
  };
  // The second click of a double click would repeat an action, or hit whatever has taken the button's place.
  let pressed;
  const onPress = (event) => {
    if (event.detail === 1) pressed = event.target.closest?.("button:not(.bv-repeats)");
    else if (event.detail > 1 && pressed) event.stopPropagation();
  };
  const listeners = new AbortController();
  const { signal } = listeners;
  window.addEventListener("keydown", onKey, { capture: true, signal }); // before the notebook and the text fields
  root.addEventListener("click", onPress, { capture: true, signal });
  root.addEventListener("click", onClick, { signal });
  return () => listeners.abort();
}

// Plotly's own click event reports the last point hovered, which after a quick move is the wrong one.
function targetAt({ data, layout }, x, y) {
  const { width, height, margin } = layout;
  const share = (value, [low, high]) => (value - low) / (high - low);
  let best = { distance: layout.hoverdistance, target: "" };
  for (const trace of data.filter(({ customdata }) => customdata)) {
    const [xaxis, yaxis] = ["xaxis", "yaxis"].map((axis) => layout[axis + (trace[axis]?.slice(1) ?? "")]);
    const [bottom, top] = yaxis.domain.map((at) => height - margin.b - at * (height - margin.t - margin.b));
    if (y < top || y > bottom) continue;
    trace.customdata.forEach((target, i) => {
      const dx = margin.l + share(trace.x[i], xaxis.range) * (width - margin.l - margin.r) - x;
      const distance = Math.hypot(dx, bottom + share(trace.y[i], yaxis.range) * (top - bottom) - y);
      if (distance < best.distance) best = { distance, target };
    });
  }
  return best.target;
}

function listenToPlot(model, plot) {
  plot.addEventListener("pointerdown", (down) => {
    const onUp = (up) => {
      if (down.button || Math.hypot(up.clientX - down.clientX, up.clientY - down.clientY) > 5) return;
      const { left, top } = plot.getBoundingClientRect();
      model.send({ type: "click", target: targetAt(plot, up.clientX - left, up.clientY - top) });
    };
    document.addEventListener("pointerup", onUp, { once: true });
  });
  plot.on("plotly_relayout", () => {
    const { xaxis, yaxis } = plot.layout;
    model.send({ type: "pan", first: Math.round(xaxis.range[0] + 0.5), row: Math.round(yaxis.range[1] + 0.6) });
  });
}

function render({ model, el }) {
  const plot = el.appendChild(document.createElement("div"));
  plot.className = "bv-plot";
  let painting, listening, closed, root, stopKeys, timer, reportedWidth;

  // Frames that arrive during a paint are skipped, all but the latest.
  async function paint() {
    if (painting || !model.get("frame")) return;
    painting = true;
    try {
      const Plotly = await shared.plotly;
      for (let text; !closed && text !== model.get("frame"); ) {
        text = model.get("frame");
        const { number, dwell, data, layout } = JSON.parse(text);
        await Plotly.react(plot, data, layout, CONFIG);
        if (!listening) listenToPlot(model, plot);
        listening = true;
        await new Promise(requestAnimationFrame);
        plot.dataset.frame = number;
        if (root) root.dataset.waiting = "false";
        clearTimeout(timer);
        timer = setTimeout(() => {
          model.send({ type: "painted", number });
          timer = setTimeout(() => model.send({ type: "idle", number }), IDLE_MS);
        }, dwell);
      }
    } finally {
      painting = false;
    }
  }

  const observer = new ResizeObserver(() => {
    const width = Math.floor(el.clientWidth);
    if (!width) return;
    root ??= el.closest(".beamviz");
    if (root) stopKeys ??= listenToKeys(model, root);
    if (width !== reportedWidth) model.send({ type: "width", width });
    reportedWidth = width;
  });
  observer.observe(el);
  model.on("change:frame", paint);
  askForPlotly(model);
  const retry = setInterval(() => (shared.loaded ? clearInterval(retry) : askForPlotly(model)), 5000);
  paint();
  return () => {
    closed = true;
    clearTimeout(timer);
    clearInterval(retry);
    observer.disconnect();
    stopKeys?.();
    model.off("change:frame", paint);
    shared.plotly.then((Plotly) => Plotly.purge(plot));
  };
}

export default {
  initialize({ model }) {
    model.on("msg:custom", (message, buffers) => receive(model, message, buffers));
  },
  render,
};

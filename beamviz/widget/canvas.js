// The browser side of canvas.py. It paints the frames that Python sends, and sends back clicks and keys. After each
// frame it reports "painted", on which Python takes the next step if it is playing. If no frame follows, it reports
// "idle", on which Python sends the tooltips and updates the static preview.

const KEYS = { ArrowRight: "step", ArrowLeft: "back", " ": "play", Escape: "deselect" };
const IDLE_MS = 200;

// plotly.js comes from the kernel's own plotly package, once for all widgets on the page.
const shared = (globalThis.beamvizPlotly ??= { asked: 0, wait: 2500, listening: new WeakSet() });
shared.plotly ??= new Promise((resolve) => (shared.resolve = resolve));

function receive(model, message, buffers) {
  if (message.type === "plotly" && !shared.loaded) {
    const module = { exports: {} };
    new Function("module", "exports", "define", new TextDecoder().decode(buffers[0]))(module, module.exports);
    shared.loaded = true;
    shared.resolve(module.exports);
  } else if (message.type === "download") {
    const href = URL.createObjectURL(new Blob([buffers[0]]));
    setTimeout(() => URL.revokeObjectURL(href), 60000);
    Object.assign(document.createElement("a"), { download: message.name, href }).click();
  } else if (message.type === "preview") {
    rewritePreview(model, message.html);
  }
}

// After a reload, the page no longer knows which output a display id names, so Python cannot update the static
// preview. If the front end gives access to the notebook's cells, this edits the output directly.
function rewritePreview(model, html) {
  for (const { outputs } of model.widget_manager?.context?.model?.cells ?? []) {
    for (let i = 0; i < (outputs?.length ?? 0); i += 1) {
      const old = [outputs.get(i).data["text/html"] ?? ""].flat().join("");
      if (old !== html && old.includes(`beamviz-still ${model.get("preview_class")}`)) {
        const output = outputs.get(i).toJSON();
        outputs.set(i, { ...output, data: { ...output.data, "text/html": html } });
      }
    }
  }
}

// The wait doubles each time, so that a slow connection is not filled with copies of the library.
function askForPlotly(model) {
  if (shared.loaded || Date.now() < shared.asked + shared.wait) return;
  Object.assign(shared, { asked: Date.now(), wait: Math.min(60000, 2 * shared.wait) });
  model.send({ type: "plotly" });
}

function sendText(field) {
  if (field.matches("input[type=text], textarea")) field.dispatchEvent(new Event("change", { bubbles: true }));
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
    if (isEnter && !isChord && !event.shiftKey && target.matches("input, textarea")) {
      event.preventDefault();
      sendText(target);
      const row = target.closest(".bv-setting") ? root.querySelector(".bv-unapplied") : target.closest(".bv-row:has(button)");
      row?.querySelector("button")?.click();
    }
    // Leave the key to a control that has its own use for it.
    const takesKeys = target.closest("input, textarea, select, audio, summary");
    const slides = event.key !== " " && target.closest("[role=slider]");
    if (takesKeys || slides || !KEYS[event.key] || isChord || event.altKey || event.shiftKey) return;
    if (event.key === " " && target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
    // A held key repeats faster than a model steps. Drop repeats until a frame arrives, or steps would queue up.
    if (!event.repeat || root.dataset.waiting !== "true") model.send({ type: "key", action: KEYS[event.key] });
    root.dataset.waiting = "true";
  };
  // After a mouse click the keys belong to the widget, not to the button that was clicked.
  const onClick = (event) => {
    if (event.detail && event.target.closest?.("button, .bv-viewer")) root.focus({ preventScroll: true });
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
  // Python learns of an edit, and marks it, only when the field loses focus. Until then it is marked from here.
  const markTyping = ({ type, target }) => target.closest(".bv-setting")?.classList.toggle("bv-typing", type === "input");
  for (const type of ["input", "change", "focusout"]) root.addEventListener(type, markTyping, { capture: true, signal });
  // The browser reports no change if a field is left with the text that it had on entry, even if Enter sent another.
  root.addEventListener("focusout", ({ target }) => sendText(target), { capture: true, signal });
  return () => listeners.abort();
}

// Tells Python how much room the tree has, so that it draws as much detail as fits. Returns a function that stops this.
function reportPane(model, viewer) {
  let reported, timer;
  const report = () => {
    const pane = viewer.pane();
    if (JSON.stringify(pane) === reported || pane.width <= 0) return;
    reported = JSON.stringify(pane);
    model.send({ type: "pane", ...pane });
  };
  const observer = new ResizeObserver(() => {
    clearTimeout(timer);
    timer = setTimeout(report, reported ? IDLE_MS : 0);
  });
  observer.observe(viewer.root);
  return () => {
    clearTimeout(timer);
    observer.disconnect();
  };
}

async function render({ model: script, el }) {
  const model = await script.widget_manager.get_model(script.get("canvas").replace("IPY_MODEL_", ""));
  if (!shared.listening.has(model)) model.on("msg:custom", (message, buffers) => receive(model, message, buffers));
  shared.listening.add(model); // a widget that is displayed twice must not download a file twice
  el.classList.add("bv-canvas");
  // The static preview is for readers without a kernel, so it is hidden for as long as this view exists.
  element(el, "style", "", `.${model.get("preview_class")} { display: none; }`);
  const host = element(el, "div", "bv-plot");
  const cleanups = [showProgress(model, el)];
  let stopReports;
  let viewer, painting, closed, root, timer, scrollCount;
  const showTips = () => viewer?.setTips(JSON.parse(model.get("tips")));
  const showRows = () => viewer?.showRows(model.get("table"));

  // Of the frames that arrive while one is being painted, only the latest is painted next.
  async function paint() {
    if (painting || !model.get("frame") || !root) return;
    painting = true;
    try {
      const Plotly = await shared.plotly;
      if (!viewer) {
        viewer = new Viewer(host, Plotly, (target) => model.send({ type: "click", target }));
        showRows();
        stopReports = reportPane(model, viewer);
        showTips();
      }
      let text;
      while (!closed && text !== model.get("frame")) {
        text = model.get("frame");
        const { number, dwell, scrollTarget, ...frame } = JSON.parse(text);
        const hasMoved = scrollTarget.count !== scrollCount;
        frame.isNewStep &&= hasMoved && scrollCount !== undefined;
        await viewer.show(frame, hasMoved ? scrollTarget : undefined);
        scrollCount = scrollTarget.count;
        await new Promise(requestAnimationFrame);
        host.dataset.frame = number;
        root.dataset.waiting = "false";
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

  // The first paint waits until the element has a size, because it cannot scroll to the best text before that.
  const observer = new ResizeObserver(() => {
    if (root || !el.clientWidth) return;
    root = el.closest(".beamviz") ?? el;
    cleanups.push(listenToKeys(model, root), keepFocus(root), watchKernel(model, root));
    paint();
  });
  observer.observe(el);
  model.on("change:frame", paint);
  model.on("change:tips", showTips);
  model.on("change:table", showRows);
  askForPlotly(model);
  const retry = setInterval(() => (shared.loaded ? clearInterval(retry) : askForPlotly(model)), 1000);
  return () => {
    closed = true;
    clearTimeout(timer);
    clearInterval(retry);
    observer.disconnect();
    stopReports?.();
    for (const cleanup of cleanups) cleanup();
    model.off("change:frame", paint);
    model.off("change:tips", showTips);
    model.off("change:table", showRows);
    viewer?.close();
  };
}

export default { render };

// Joins the pieces that Python drew into traces, for the step on the slider and the columns in view.
const data = JSON.parse(document.getElementById("record").textContent);
const [figure, slider] = ["figure", "step"].map((id) => document.getElementById(id));
const lastStep = data.depths.length - 1;

function draw(pannedTo) {
  const step = Number(slider.value);
  const { margin, xaxis, yaxis2 } = data.layout;
  const columns = Math.max(2, Math.floor((figure.clientWidth - margin.l - margin.r) / data.columnPixels));
  const first = Math.max(0, pannedTo ?? data.depths[step] - columns + 1);
  const traces = Object.fromEntries(Object.entries(data.styles).map(([uid, style]) => [uid, { ...style }]));
  for (const piece of data.pieces) {
    if (step < piece.from || step >= piece.until || piece.column < first || piece.column >= first + columns) continue;
    for (const [uid, part] of Object.entries(piece.parts)) {
      for (const [name, values] of Object.entries(part)) traces[uid][name] = (traces[uid][name] ?? []).concat(values);
    }
  }
  const layout = {
    ...data.layout,
    width: figure.clientWidth,
    xaxis: { ...xaxis, range: [first - 0.5, first + columns - 0.44] },
    yaxis2: { ...yaxis2, range: undefined, tickvals: undefined, autorange: true },
  };
  document.getElementById("sentence").textContent = data.sentences[step];
  document.getElementById("position").textContent = `step ${step} of ${lastStep}`;
  const shown = Object.values(traces).filter((trace) => trace.x);
  return Plotly.react(figure, shown, layout, { displayModeBar: false, doubleClick: false, showTips: false });
}

function move(by) {
  slider.value = Number(slider.value) + by;
  draw();
}

slider.max = lastStep;
slider.value = data.position;
slider.oninput = () => draw();
window.onresize = () => draw();
document.getElementById("back").onclick = () => move(-1);
document.getElementById("next").onclick = () => move(1);
document.onkeydown = (event) => {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (by && event.target !== slider) move(by);
};
draw().then(() => figure.on("plotly_relayout", () => draw(Math.round(figure.layout.xaxis.range[0] + 0.5))));

"""From a click on Step to the painted frame, in real JupyterLab and with no model: python -m benchmarks.paint

The steps are on record beforehand. The peer is a plain FigureWidget that redraws the whole tree at each click, with
the same boxes, edges and labels, and no score chart or panels.
"""

import statistics
import tempfile

from tests.lab import chromium, jupyter_lab, settle, shut_down_kernel

CLICKS = 12
SEARCH = """
import beamviz, torch
table = torch.randn(500, 500, generator=torch.Generator().manual_seed(0))
search = beamviz.Search(lambda ids: table[ids[:, -1]], [0], num_beams={beams}, max_new_tokens={steps}).run()
search.seek({steps} - 1)
"""
PLAIN = """
import ipywidgets as w, plotly.graph_objects as go
from beamviz.figures import layout, scene, traces

def whole_tree():
    columns = layout.Layout(search._record, search.position)
    cells = ((d, columns.column(d), cell) for d in range(search.position + 1) for cell in columns.column(d).cells)
    return traces.tree_traces([scene.cell_box(search._record, column, d, cell, ()) for d, column, cell in cells], 10)

search.seek(search.position - 1)
figure = go.FigureWidget(whole_tree(), {"height": 450, "showlegend": False})
step, back = w.Button(description="Step"), w.Button(description="Back")

def move(by):
    search.seek(search.position + by)
    with figure.batch_update():
        for old, new in zip(figure.data, whole_tree()):
            old.update({name: new[name] for name in ("x", "y", "text", "hovertext") if name in new})

step.on_click(lambda _: move(1))
back.on_click(lambda _: move(-1))
w.VBox([w.HBox([back, step]), figure])
"""
TIME_A_CLICK = """async (label) => {
  const plot = document.querySelector(".js-plotly-plot");
  const drawn = new Promise((resolve) => plot.once("plotly_afterplot", resolve));
  const painted = drawn.then(() => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve))));
  const start = performance.now();
  [...document.querySelectorAll(".jp-OutputArea button")].find((button) => button.textContent === label).click();
  await painted;
  return performance.now() - start;
}"""


def measure(lab, browser, beams: int, steps: int, code: str) -> float:
    page = browser.new_page(viewport={"width": 1500, "height": 1100})
    lab.open(page, SEARCH.format(beams=beams, steps=steps) + code, widgets=int(code != PLAIN))
    page.wait_for_selector(".js-plotly-plot .scatterlayer .trace", timeout=120_000)
    settle(page)
    times = []
    for _ in range(CLICKS):
        for label in ("Step", "Back"):
            page.wait_for_timeout(300)
            took = page.evaluate(TIME_A_CLICK, label)
            times += [took] * (label == "Step")
    shut_down_kernel(page)
    page.close()
    return statistics.median(times[2:])


def main() -> None:
    explore = "beamviz.explore(search)"
    cases = [("beamviz", 4, 30, explore), ("plain FigureWidget", 4, 30, PLAIN)]
    cases += [("beamviz", 4, 2000, explore), ("beamviz", 32, 250, explore), ("beamviz", 256, 32, explore)]
    print("| Drawn by | Beams x steps | Nodes | Click to paint, ms | Against the first row |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder, jupyter_lab(folder) as lab, chromium() as browser:
        times = []
        for name, beams, steps, code in cases:
            times.append(took := measure(lab, browser, beams, steps, code))
            print(
                f"| {name} | {beams} x {steps} | {2 * beams * steps:,} | {took:.0f} | {took / times[0]:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""Builds the single HTML file that `to_html` writes, which works offline and without Python.

Each tree is laid out once, at its last step. Every mark carries the number of the step that adds it, so page.js can
show an earlier step by hiding the later marks.
"""

import html
import json
import string
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from plotly.offline import get_plotlyjs

from beamviz.answers.finding import Findings
from beamviz.record.record import Record
from beamviz.render.answers import all_findings, answer_html, every_answer, other_notices
from beamviz.render.hover import tooltips
from beamviz.render.layout import layout
from beamviz.render.listing import both_results, settings_table, text_list
from beamviz.render.node_index import node_index_of
from beamviz.render.prose import prose, writes_one_text
from beamviz.render.ranking import Ranking, alternatives, step_ranking
from beamviz.render.scene import Rival, Scene, View
from beamviz.render.sentences.branches import branch_names
from beamviz.render.sentences.steps import step_sentence
from beamviz.render.viewer import prose_payload, read_asset, scene_payload, viewer_files
from beamviz.render.visible_nodes import ranked_keys
from beamviz.text.html import text_html
from beamviz.text.words import visible

_ROWS, _OVERVIEW_ROWS = 40, 18
_WIDTH_PX = 720  # of the view in a page on a small laptop
_MOST_BLOCKS = 40  # that open as blocks; a click on any other shows its tokens


def render(branches: Sequence[Record], current: Record, rival: Rival | None = None, sentence: str = "") -> str:
    """Return the HTML of a page that has all `branches` and opens at `current`.

    With a `rival`, the page opens at the comparison of `current` with that search, which `sentence` describes.
    """
    views = [branch_payload(name, record) for name, record in zip(branch_names(branches), branches, strict=True)]
    if rival is not None:
        views.append(_comparison_payload(current, rival, sentence))
    opening = branches.index(current) if rival is None else len(branches)
    return fill_page(current.execution.model, {"views": views, "current": opening})


def fill_page(title: str, data: dict[str, Any], top: str = "", css: str = "", script: str = "") -> str:
    """Put data into the page's template. A report adds HTML at its `top`, and styles and a script of its own."""
    return string.Template(read_asset("page.html")).substitute(
        title=html.escape(visible(title)),
        top=top,
        css=viewer_files("css") + css,
        plotly=get_plotlyjs(),
        script=viewer_files("js") + read_asset("page.js") + script,
        data=to_json(data).replace("<", "\\u003c"),
    )


def to_json(data: object) -> str:
    """Write data compactly, as a browser can parse it."""
    return json.dumps(data, separators=(",", ":"), allow_nan=False, ensure_ascii=False)


def branch_payload(name: str, record: Record) -> dict[str, Any]:
    """The data for one branch: its tree, its best text, and a ranking and a sentence for every step."""
    node_index = node_index_of(record)
    last = len(record.steps)
    view = replace(View.of(record, last), rows=_ROWS, texts=None)
    leader = node_index.by_key[record.leader(last)]
    path = list(leader.path_to_root())[::-1]
    one_text = writes_one_text(record)
    rankings = []
    for number in range(1, last + 1):
        if number == view.focus:
            rankings.append(step_ranking(record, node_index, number, view.wanted))
        elif one_text and number <= len(path):
            rankings.append(_without_links(alternatives(record, path[number - 1])))
        else:
            rankings.append(step_ranking(record, node_index, number))
    findings, _ = all_findings(record)
    notices = other_notices(record, findings)
    panels = {"Results": text_list(record, last), "Answers": _answers([("", record)])}
    diagnoses = [answer.html() for answer in every_answer(record) if isinstance(answer, Findings)]
    panels["Findings"] = _boxes("bv-notice", [*diagnoses, *(text_html(notice, "bv-words") for notice in notices)])
    is_answered = view.wanted is not None or view.odds is not None
    results = map(node_index.by_key.__getitem__, ranked_keys(record, last)[0])
    return _view_payload(name, record, view) | {
        "prose": prose_payload(prose(record, leader), "its rivals" if one_text else "its step"),
        "isOneText": one_text,
        "rankings": rankings,
        "panels": {tab: content for tab, content in panels.items() if content} | {"Settings": settings_table(record)},
        "counts": {"Findings": len(findings) + len(notices)},
        "tab": "Answers" if is_answered else "Results",
        "focus": view.focus,
        "paths": {str(end.key): [str(each.key) for each in end.path_to_root()] for end in results},
        "sentences": [step_sentence(record, position) for position in range(last + 1)],
        "depths": [0, *(step.depth for step in record.steps)],
        "position": record.position or last,
        "opensAsTree": is_answered,
    }


def _answers(sides: Sequence[tuple[str, Record]]) -> str:
    """The answers of some records, each after its record's label. Alone, a record has its findings in their own tab."""
    answers = [
        label + answer_html(answer)
        for label, record in sides
        for answer in every_answer(record)
        if label or not isinstance(answer, Findings)
    ]
    return _boxes("bv-report", answers)


def _boxes(kind: str, contents: Sequence[str]) -> str:
    return "".join(f'<div class="{kind}">{content}</div>' for content in contents)


def _without_links(ranking: Ranking) -> Ranking:
    """Make the rows unclickable. A click would fork from that token, and the page has no model to do it with."""
    return ranking._replace(rows=[row._replace(target="") for row in ranking.rows])


def _comparison_payload(record: Record, rival: Rival, sentence: str) -> dict[str, Any]:
    page_view = _view_payload(f"A: {rival.labels[0]}, against B: {rival.labels[1]}", record, View(rival=rival))
    sides = [("A: ", record), ("B: ", rival.record)]
    panels = {
        "Results": both_results(record, rival.record),
        "Answers": _answers(sides),
        "Settings": "".join(f"<h2>{label[0]}</h2>{settings_table(side)}" for label, side in sides),
    }
    return page_view | {"panels": panels, "tab": "Step", "paths": {}, "sentences": [sentence]}


def _view_payload(name: str, record: Record, view: View) -> dict[str, Any]:
    """The data that branches and comparisons share: a scene for each level of detail, by its click target."""
    view = replace(view, width=_WIDTH_PX)
    tokens = unfolded = layout(record, replace(view, overview=False))
    scenes = {"tokens": scene_payload(tokens)}
    if any(node.fold for node in tokens.nodes.values()):
        unfolded = layout(record, replace(view, rows=None, texts=None, overview=False))
        scenes["unfolded"] = scene_payload(unfolded)
    view = replace(view, rows=_OVERVIEW_ROWS, texts=View.texts)
    opening = layout(record, view)
    overview = opening if opening.overview else layout(record, replace(view, overview=True))
    overviews = {"overview": overview} | _opened_blocks(record, view, overview)
    scenes |= {name: scene_payload(each) | {"tips": tooltips(record, view, each)} for name, each in overviews.items()}
    x, y = (0, 0) if opening.overview else (tokens.columns[tokens.focus or tokens.leader.depth], tokens.leader.y)
    return {
        "name": name,
        "prompt": visible(record.prompt.text),
        "scenes": scenes,
        "opening": "overview" if opening.overview else "tokens",
        "tips": tooltips(record, view, unfolded),
        "scrollTarget": {"x": x, "y": y, "centre": bool(tokens.focus)},
    }


def _opened_blocks(record: Record, view: View, first: Scene) -> dict[str, Scene]:
    """The scenes that clicks on blocks lead to, the nearest first."""
    scenes = {f"block:{record.root}:0": first} if first.overview and first.overview.kind == "blocks" else {}
    queue = list(scenes.values())
    for scene in queue:
        for target in tooltips(record, view, scene):
            kind, *numbers = target.split(":")
            if kind == "block" and target not in scenes and len(scenes) < _MOST_BLOCKS:
                scenes[target] = layout(record, replace(view, overview=True, block=(int(numbers[0]), int(numbers[1]))))
                queue.append(scenes[target])
    return scenes

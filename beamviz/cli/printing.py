"""Print a command's result, as text for a terminal or as JSON."""

import json
from typing import TYPE_CHECKING

from beamviz.text.words import visible_lines

if TYPE_CHECKING:
    from beamviz.api import Search


def print_answer(answer: object, data: object) -> None:
    """Print `data` as JSON or, if it is None, print `answer` with its control characters made visible."""
    print(visible_lines(str(answer)) if data is None else json.dumps(data))


def print_search(search: "Search", as_json: bool) -> None:
    """Print a search's tree and results as text, or its results and how it ran as JSON."""
    from beamviz.render.terminal import text_tree

    num_beams = search.settings.num_beams
    if not as_json:
        print(f"{text_tree(search._record)}\nThe search ran with num_beams={num_beams}.")
        return
    results = [{name: value for name, value in vars(result).items() if name != "key"} for result in search.results]
    data = {
        "results": results,
        "steps": search.position,
        "stop_reason": search.stop_reason,
        "notices": search.notices,
        "num_beams": num_beams,
        "execution": vars(search.execution),
    }
    print(json.dumps(data))

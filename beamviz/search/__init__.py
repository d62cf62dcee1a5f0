"""Step, seek and fork a search. This package joins a back end, a strategy and a record.

The names here are the interface through which analyses reach the model:

- `score` gives the probabilities along a known text.
- `rerun` runs a search again with some `Overrides`.
- ``branch.record.winner`` is what a search returned.

The first two are tasks. Await them from another task, join several with `gather`, and start the outermost with `run`.
The module `nodes` asks the model about single nodes, such as for their next tokens or their hidden states.
"""

from beamviz.search.branch import Branch
from beamviz.search.reruns import Overrides, RerunFailed, rerun, start_rerun
from beamviz.search.scheduler import Task, gather, run
from beamviz.search.scoring import ScoredText, endings, score

__all__ = [
    "Branch",
    "Overrides",
    "RerunFailed",
    "ScoredText",
    "Task",
    "endings",
    "gather",
    "rerun",
    "run",
    "score",
    "start_rerun",
]

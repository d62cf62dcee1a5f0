"""Run many searches and analyses at once, so that they share forward passes.

Work that needs the model is a *task*: an ``async def`` function that awaits `ask`. No event loop or thread is
involved. `run` resumes a task until it asks for logits, has the back ends compute them, and resumes it again. `gather`
joins several tasks into one, so that all their requests reach a back end as one batch.
"""

import types
from collections.abc import Coroutine, Generator, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from beamviz.backends.batching import answer
from beamviz.backends.protocol import LazyLogits, ModelCall
from beamviz.backends.requests import LogitsCache
from beamviz.search.progress import count_step
from beamviz.store.modes import no_gradients

Result = TypeVar("Result")
Task = Coroutine[list[ModelCall], list[LazyLogits] | None, Result]

_MOST_RUNNING_TASKS = 64
_LOGITS_CACHE_BYTES = 2**27


async def ask(*calls: ModelCall) -> list[Tensor]:
    """Wait for the logits of some calls to a model. If the model raises an error, it is raised here."""
    for call in calls:  # a session that has yet to make its runner would raise this outside the task
        call.session.fingerprint.confirm()
    return [read() for read in await _pause(list(calls))]


@no_gradients
def run(task: Task[Result], *, reuse_logits: bool = True) -> Result:
    """Do a task now, and return its result.

    With `reuse_logits`, the logits of a prefix are kept until the task ends, in case it asks for them again. A plain
    search never does, and so saves that memory.
    """
    cache = LogitsCache(_LOGITS_CACHE_BYTES) if reuse_logits else None
    logits = None
    try:
        while True:
            calls = task.send(logits)
            logits = answer(calls, cache)
            count_step()
    except StopIteration as finished:
        return finished.value
    finally:
        task.close()


async def gather(tasks: Iterable[Task[Result]]) -> list[Result]:
    """Do several tasks in the same forward passes, and return their results in order.

    A task starts when the running ones leave enough memory for it, so pass a generator if there are many. If one
    raises, the others are closed.
    """
    waiting = enumerate(tasks)
    running: list[_Running] = []
    results: dict[int, Result] = {}

    def resume(entry: _Running, logits: list[LazyLogits] | None) -> None:
        try:
            entry.calls = entry.task.send(logits)
        except StopIteration as finished:
            results[entry.index] = finished.value
            running.remove(entry)

    try:
        while True:
            while _has_room(running) and (upcoming := next(waiting, None)):
                running.append(entry := _Running(*upcoming))
                resume(entry, None)
                entry.memory_share = sum(session.memory_share(request) for session, request in entry.calls)
            if not running:
                return [results[index] for index in range(len(results))]
            ready = _shallowest(running)
            logits = iter(await _pause([call for entry in ready for call in entry.calls]))
            for entry in ready:
                resume(entry, [next(logits) for _ in entry.calls])
    finally:
        for entry in running:
            entry.task.close()


@dataclass(eq=False)
class _Running:
    """A task that has started, and the calls that it waits for."""

    index: int
    task: Task[Any]
    calls: list[ModelCall] = field(default_factory=list)
    memory_share: float = 0.0


@types.coroutine
def _pause(calls: list[ModelCall]) -> Generator[list[ModelCall], list[LazyLogits], list[LazyLogits]]:
    return (yield calls)


def _has_room(running: list[_Running]) -> bool:
    return len(running) < _MOST_RUNNING_TASKS and sum(entry.memory_share for entry in running) < 1


def _shallowest(running: list[_Running]) -> list[_Running]:
    """Choose the tasks to serve next.

    Among the searches of one prompt, the deeper ones wait for the others. They then ask for a prefix in the same
    round, and it is computed once.
    """
    positions = []
    least_depth: dict[Hashable, int] = {}
    for entry in running:
        session, request = entry.calls[0]
        scope = session.runner.prefix_scope() or id(session)
        depth = request.paths.shape[1] - request.count
        positions.append((scope, depth))
        least_depth[scope] = min(depth, least_depth.get(scope, depth))
    return [entry for entry, (scope, depth) in zip(running, positions, strict=True) if depth == least_depth[scope]]

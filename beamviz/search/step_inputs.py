"""Read from the record what a step starts with, whether it is the next step or a recorded one that is replayed."""

import numpy as np

from beamviz.backends.requests import Request
from beamviz.record.entries import Frontier, distinct, final_score, is_real, no_entries
from beamviz.record.record import Record
from beamviz.record.step import NO_STATE
from beamviz.search.stepper import PendingStep, Stepper

#: A fork that changes one of these has other rows than its parent, and so cannot take over its frontier as it is.
_ROW_SETTINGS = ("strategy", "num_beams", "num_beam_groups", "force_words", "force_words_ids", "candidates_per_beam")


def pending_step(record: Record, stepper: Stepper, taken: int, baseline: np.ndarray) -> PendingStep:
    """Describe the step that follows the first `taken` steps. `baseline` is for `Turn.baseline`.

    If a fork changed its settings after some step, the steps before that one had other rows and rules. They cannot be
    replayed as they were, so each row of the changed search is led along its own prefix instead.
    """
    changed_at = record.changed_at or 0
    if taken < changed_at:
        rows = starting_frontier(record, stepper, changed_at).rows
        paths, tokens = stepper.path_cache.paths_to(rows["key"])
        request = Request.of(stepper.plan.prompt, paths[:, : taken + 1], tokens[:, :taken], stepper.session.device)
        forced_ids = stepper.ids(tokens[:, : taken + 1])
        return PendingStep(request, taken, None, record.steps, NO_STATE, no_entries(), forced_ids)

    frontier = starting_frontier(record, stepper, taken)
    steps = record.steps if taken == len(record.steps) else record.steps[:taken]
    request = stepper.request(frontier.rows["key"], sums=frontier.rows["score"], finals=frontier.pool["final"])
    return PendingStep(request, taken, frontier, steps, _random_state(record, taken), baseline)


def starting_frontier(record: Record, stepper: Stepper, position: int) -> Frontier:
    """The frontier that the step after `position` extends, fitted to the settings if a fork changed them there."""
    frontier = record.frontier(position)
    if position and position != record.changed_at:
        return frontier
    before = record.branch_at(position)
    if position and before.settings.length_penalty != stepper.plan.length_penalty:
        pool = frontier.pool.copy()
        ended = is_real(pool) & (pool["end"] > 0)
        pool["final"][ended] = final_score(pool["score"][ended], pool["depth"][ended], stepper.plan.length_penalty)
        frontier = Frontier(frontier.rows, pool)
    if position and not _has_other_rows(record, before, position):
        return frontier

    live, finished = frontier.live, frontier.finished
    if before.shape.samples:
        live, finished = distinct(live), distinct(finished)
    if len(record.steering.force) > position:
        forced_so_far = record.key_of(record.steering.force[:position])
        live, finished = live[live["key"] == forced_so_far][:1], no_entries()
    return stepper.strategy.start(live, finished)


def _has_other_rows(record: Record, before: Record, position: int) -> bool:
    if any(record.settings.value(name) != before.settings.value(name) for name in _ROW_SETTINGS):
        return True
    if record.settings.samples != before.settings.samples:
        return True
    return record.steering.force != before.steering.force and len(record.steering.force) > position


def _random_state(record: Record, taken: int) -> np.ndarray:
    """The state of the random generator after `taken` steps, or `NO_STATE` if it is to start from the seed."""
    if taken == record.changed_at and record.settings.seed != record.settings_at(taken).seed:
        return NO_STATE
    if taken:
        return record.steps[taken - 1].random_state
    return record.drawing_as.random_state if record.drawing_as else NO_STATE

"""Run a search again with something changed. Every analysis that experiments does so through this module."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from beamviz.backends.protocol import Backend, ModelChanged
from beamviz.backends.user_call import PromptInput
from beamviz.record.record import Prompt, Record
from beamviz.record.settings import Settings
from beamviz.search.branch import Branch
from beamviz.text.words import without_folders


class RerunFailed(ValueError):
    """A change does not fit the search, or the search cannot be repeated."""


@dataclass(frozen=True, eq=False)
class Overrides:
    """What a rerun does differently. Everything else stays as it was.

    Attributes
    ----------
    settings
        Keywords of `generate`. None switches a setting off.
    force
        Tokens that the output must begin with.
    prompt
        Another prompt, in any form that `Search` takes, or a `Prompt` that has already been read. Messages keep the
        search's template keywords. To replace all of those, give a `PromptInput` that has others.
    backend
        Another model, such as a copy in float32.
    from_step
        How many recorded steps the rerun keeps.
    keeps_settings
        With False, only `settings` and the model's own defaults apply, and nothing is forced or banned.
    lifted_bans
        Those of a fork's bans that no longer apply.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    force: tuple[int, ...] | None = None
    prompt: Any = None
    backend: Backend | None = None
    from_step: int = 0
    keeps_settings: bool = True
    lifted_bans: tuple[tuple[int, ...], ...] = ()

    def __post_init__(self) -> None:
        starts_over = self.prompt is not None or self.backend is not None or not self.keeps_settings
        if starts_over and (self.force is not None or self.from_step):
            raise TypeError("force and from_step need the same prompt, model and settings to go on from.")


async def rerun(branch: Branch, change: Overrides, give_up: Callable[[Record], bool] | None = None) -> Branch:
    """Run a search to its end with a change, and return the new branch. Raise `RerunFailed` if that cannot be done.

    A rerun that meets NaN or +inf has failed too, unless the search itself met them. `give_up` is asked after each
    step, and stops a rerun whose outcome is already clear.

    The rerun takes the fastest path, which may round otherwise than `generate`; see `experiments.Call.rerun`.
    """
    if not change.from_step and not can_rerun_from_start(branch.record):
        raise RerunFailed(f"this fork changed its rules after step {branch.record.changed_at}.")
    try:
        changed = start_rerun(branch, change, fastest=True)
        await changed.finish(give_up)
    except ModelChanged:
        raise
    except (ValueError, RuntimeError, LookupError, MemoryError) as error:  # a user's trie may lack the rerun's prefixes
        raise RerunFailed(describe_failure(error)) from error
    if changed.record.invalid_at and not branch.record.invalid_at:
        raise RerunFailed(f"the scores at step {changed.record.invalid_at} hold NaN or +inf.")
    return changed


def describe_failure(error: BaseException) -> str:
    """Say why a model could not be run. An error about memory may have no message, or one that does not say so."""
    message = without_folders(str(error))
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return f"The device ran out of memory ({type(error).__name__}). {message:.200}".rstrip()
    return message


def start_rerun(branch: Branch, change: Overrides, *, fastest: bool = False) -> Branch:
    """Make the branch of a rerun, without taking a step.

    If anything is changed, it does not follow the output of a captured call. With `fastest`, it uses
    `Session.fastest`.
    """
    record = branch.record
    prompt = record.prompt if change.prompt is None else change.prompt
    given = replace(prompt, captured=None) if isinstance(prompt, Prompt | PromptInput) else PromptInput(prompt)
    if not change.keeps_settings:
        return branch.start_over(given, change.settings, change.backend, keeps_settings=False, fastest=fastest)
    settings = with_valid_return_count(record.settings, change.settings)
    bans = tuple(banned for banned in record.steering.bans if banned not in change.lifted_bans)
    steering = replace(
        record.steering, bans=bans, force=record.steering.force if change.force is None else change.force
    )
    if change.prompt is None and change.backend is None:
        return branch.fork(change.from_step, settings, steering, "rerun", fastest=fastest)
    return branch.start_over(given, settings, change.backend, fastest=fastest, steering=steering)


def with_valid_return_count(settings: Settings, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Add a lower `num_return_sequences` to some changes, if the changed search cannot return as many texts."""
    width = changes.get("num_beams", settings.num_beams) or 1
    is_sampling = width == 1 and changes.get("do_sample", settings.do_sample)
    is_exact = changes.get("strategy", settings.strategy) == "exact"
    if (settings.returns or 1) > width and not (is_sampling or is_exact) and "num_return_sequences" not in changes:
        return {**changes, "num_return_sequences": width}
    return dict(changes)


def can_rerun_from_start(record: Record) -> bool:
    """Whether a rerun from the start is the same search.

    It is not if a fork changed the rules at some step, unless a forced text fixes all the tokens before that step.
    """
    return len(record.steering.force) >= (record.changed_at or 0)

"""The one list of checks, which serves `diagnose`, `why_not`, the table of runs, the audit and the widget.

A check is a function from a `Case` to the suspects that it finds there. To add one, write it in the module for what it
looks at, and put it in `checks`. Users append their own to the same list, which they know as ``beamviz.checks``.
"""

from collections.abc import Callable, Iterable

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.checks import (
    chat,
    endings,
    fine_tuning,
    model,
    prompt,
    ranking,
    references,
    rules,
    speech,
)
from beamviz.analysis.diagnose.suspect import Stage, Suspect

Check = Callable[[Case], Iterable[Suspect] | None]

#: Deepest first, which is the order in which causes are reported.
checks: list[Check] = [
    model.overflow,
    references.own_base,
    references.own_files,
    model.unreadable_prompt,
    fine_tuning.idle_adapter,
    model.training_mode,
    references.plainest_way,
    speech.unscaled_audio,
    speech.no_speech_or_wrong_language,
    speech.full_window,
    prompt.padding,
    fine_tuning.untrained_tokens,
    fine_tuning.untrained_tokens_written,
    prompt.unknown_tokens,
    prompt.split_marks,
    prompt.cut_by_tokenizer,
    prompt.source_at_the_limit,
    prompt.cut_by_server,
    chat.no_template_on_server,
    chat.unfinished_prompt,
    fine_tuning.format_mismatch,
    chat.no_chat_template,
    chat.dropped_tools,
    prompt.special_tokens,
    prompt.trailing_space,
    references.own_tokenizer,
    endings.ignored_eos,
    fine_tuning.unlearned_example,
    fine_tuning.unlearned_eos,
    rules.stateful_processor,
    ranking.constraint,
    rules.idle_rule,
    references.own_generation_config,
    ranking.inherited_sampling,
    rules.each_setting,
    rules.server_sampler,
    endings.stopped_midway,
    endings.pipeline_output,
    chat.unclosed_thinking,
    rules.decoding_method,
    ranking.too_few_results,
    model.other_copies,
    endings.loop,
    endings.cut_off,
    rules.sampling_without_do_sample,
    rules.ignored_by_server,
]

#: These name only suspects of later stages than `Stage.SET_UP`, and some of them run the model to do so.
_AFTER_SET_UP = {
    rules.idle_rule,
    references.own_generation_config,
    ranking.inherited_sampling,
    rules.each_setting,
    rules.server_sampler,
    endings.stopped_midway,
    endings.pipeline_output,
    rules.decoding_method,
    ranking.too_few_results,
    model.other_copies,
    endings.loop,
    endings.cut_off,
}


def has_users_checks() -> bool:
    """Whether the list holds any check that is not built in."""
    return any(not getattr(check, "__module__", "").startswith(__name__) for check in checks)


def suspects_in(case: Case, first_stage: Stage = Stage.SET_UP, last_stage: Stage = Stage.WORKAROUND) -> list[Suspect]:
    """Run the checks on a case, and keep the suspects of some stages."""
    suspects = []
    for check in checks:
        is_wanted = last_stage > Stage.SET_UP if check in _AFTER_SET_UP else first_stage is Stage.SET_UP
        for suspect in (is_wanted and check(case)) or ():
            if not isinstance(suspect, Suspect):
                name = getattr(check, "__name__", type(check).__name__)
                raise TypeError(f"The check {name} must yield beamviz.Suspect objects, not {suspect!r:.60}.")
            if first_stage <= suspect.stage <= last_stage:
                suspects.append(suspect)
    return suspects

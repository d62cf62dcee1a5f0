"""The names of what a report can find, by which ``ignore`` is checked. The command line needs them before torch."""

import difflib
from collections.abc import Collection
from enum import StrEnum

NOT_CHECKED = "not_checked"
#: The kinds of the built-in checks.
KINDS = (
    *("overflow", "untrained_weights", "wrong_tokenizer", "training_mode", "rounding"),
    *("config", "adapter_config", "weights", "buffer", "attribute", "hooks", "adapters"),
    *("wrong_base", "template", "tokens"),
    *("cache", "attention", "batch", "stopped_midway", "pipeline_output"),
    *("idle_adapter", "untrained_tokens", "format_mismatch", "unlearned_eos", "unlearned_example", "shifted_labels"),
    *("unscaled_audio", "no_speech", "wrong_language", "unclear_audio"),
    *("right_padding", "unmasked_padding", "double_bos", "trailing_eos", "missing_special_tokens", "trailing_space"),
    *(
        "unknown_tokens",
        "split_tokens",
        "truncated_prompt",
        "no_generation_prompt",
        "no_chat_template",
        "dropped_tools",
    ),
    *("stateful_processor", "idle_rule", "rule_pressure", "setting", "constraint", "too_few_results"),
    *("ignored_eos", "unclosed_thinking", "loop", "cut_off"),
)


class Symptom(StrEnum):
    """What can be wrong with an output, worst first."""

    NAN = "nan"
    SPECIAL_TOKENS = "special_tokens"  # nothing but special or unknown tokens
    EMPTY = "empty"
    FILLER = "filler"  # a beam search has fewer results than it must return
    MASKED = "masked"  # a result got through a finite mask
    NOT_A_CHOICE = "not_a_choice"
    REPEATS = "repeats"  # a ranked list has one text several times
    GIBBERISH = "gibberish"
    PAST_THE_END = "past_the_end"  # it goes on after the model has ended its turn
    IDENTICAL_SAMPLES = "identical_samples"
    LOOP = "loop"
    ENDED_EARLY = "ended_early"  # a rule made the model end a text that it would have gone on with
    UNEXPECTED = "unexpected"
    CUT_OFF = "cut_off"


#: What a finding may name as its setting, apart from the keywords of `generate` and the user's processors.
OTHER_SETTINGS = ("adapter", "dtype", "tools", "add_generation_prompt", "continue_final_message")
OWN_NAMES = frozenset({NOT_CHECKED, *KINDS, *map(str, Symptom), *OTHER_SETTINGS})


def unknown_name(name: str, known: Collection[str] = OWN_NAMES) -> ValueError:
    """Make the error for a name that cannot be ignored."""
    close = difflib.get_close_matches(name, known, 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return ValueError(f"ignore has {name!r}, which is no kind of cause, symptom or setting, nor not_checked.{hint}")


def refuse_misspelled(name: str) -> None:
    """Refuse a name that is nearly one of beamviz's own. Whether any other is known depends on the captured calls."""
    if name not in OWN_NAMES and difflib.get_close_matches(name, OWN_NAMES, cutoff=0.9):
        raise unknown_name(name)

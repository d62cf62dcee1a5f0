"""Which changes of settings are worth a rerun. `why_not`, `diagnose` and the audit all take theirs from here."""

from dataclasses import dataclass
from typing import Any

from beamviz.answers.explanation import Explanation
from beamviz.backends.idle_settings import without_effect
from beamviz.processors.choices import Choices, choices_of
from beamviz.record.settings import CODE, MAX_BEAMS, OWN, Settings
from beamviz.search import Branch
from beamviz.text.code import describe_code

#: Keywords of `generate`, to be laid over those of a search.
Keywords = dict[str, Any]

#: The settings that act without a logits processor, and the value that switches each off.
_OFF = {"length_penalty": 1.0, "early_stopping": False, "stop_strings": None, "stopping_criteria": None}
_WIDTHS = (*range(1, 13), 16)
_LENGTH_PENALTIES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0)
_COOLER_SAMPLING = {"min_p": 0.1, "top_p": 0.9, "temperature": 0.5}
#: These decide the kind of search and its length, so `unusual_settings` does not reset them.
_SHAPE_THE_SEARCH = ("num_beams", "do_sample", "num_return_sequences", "max_new_tokens", "max_length", "pad_token_id")
#: With these values a setting does nothing, so there is nothing to put back.
_NEUTRAL = {
    **dict.fromkeys(("temperature", "top_p", "typical_p", "length_penalty"), (1,)),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), (1,)),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("early_stopping", "remove_invalid_values", "synced_gpus"), (False,)),
    "use_cache": (True,),
}


@dataclass(frozen=True)
class Remedy:
    """The values to try for one setting.

    `options` begins with the value nearest to the current one, so that the smallest change that works is found first.
    `generous` is a value that is likelier to work than the nearest, if there is one.
    """

    options: list[Keywords]
    generous: Keywords | None = None

    @property
    def best_single(self) -> Keywords:
        """The change to try if only one rerun can be afforded."""
        return self.generous or self.options[0]


def switches(branch: Branch, *, defaults: bool = False) -> dict[str, Keywords]:
    """Tell how to switch off each rule and setting that the caller or the model's config chose, by its name.

    With `defaults`, the rules that `generate` adds by itself, such as ``top_k=50``, are among them.
    """
    settings = branch.record.settings
    found: dict[str, Keywords] = {}
    for processor in branch.setup.processors.processors:
        name = processor.name
        if isinstance(settings.user_rules.get(name), Choices):
            continue  # they say what is wanted, and without them a text only has more rivals
        if name in settings.user_rules and name != "prefix_allowed_tokens_fn":
            others = [code for code in settings.logits_processor if describe_code(code) != name]
            found[name] = {"logits_processor": others or None}
        elif name in settings and (defaults or not settings[name].is_default):
            found[name] = {name: None}
    if (draws := branch.session.draws) is not None:
        found |= {name: {name: None} for name in draws.rules}
    idle = set(without_effect(settings))
    if (choices := choices_of(settings)) and choices.tree.shortest == choices.tree.longest:
        idle.add("length_penalty")  # it cannot change the order of texts that are equally long
    for name, off in _OFF.items():
        is_chosen = name in settings and not settings[name].is_default
        if is_chosen and name not in idle and settings.value(name) != off:
            found[name] = {name: off}
    return found


def remedies(branch: Branch, answer: Explanation) -> dict[str, Remedy]:
    """List, by setting, what might make a search return a wanted text. A setting known to be in the way is first."""
    settings, limit, length = branch.record.settings, branch.plan.max_steps, len(answer.tokens)
    off = switches(branch, defaults=True)
    found: dict[str, Remedy] = {}
    if answer.rule in off:
        found[answer.rule] = Remedy([off[answer.rule]])
    if length >= limit:
        # A power of two, so that the rows of an audit agree on few values.
        roomy = 1 << (length + length // 4).bit_length()
        found["max_new_tokens"] = _values("max_new_tokens", [length + 1, length - 1, length + limit], roomy)
    found |= {name: Remedy([keywords]) for name, keywords in off.items()}
    if settings.do_sample:
        found["do_sample"] = _values("do_sample", [False])

    if settings.is_plain_sampling:
        for name, value in _COOLER_SAMPLING.items():
            if settings.value(name) != value:
                switched_off = found[name].options if name in found else []
                found[name] = Remedy([{name: value}, *switched_off], off.get(name))
        return found

    width = settings.num_beams
    wider = (min(width * share // 2, MAX_BEAMS) for share in (3, 4, 8)) if settings.is_ranked_list else ()
    widths = _nearest_first({*_WIDTHS, *wider, min(2 * width, MAX_BEAMS)}, width)
    widths = [each for each in widths if each >= settings.result_count]
    found["num_beams"] = _values("num_beams", widths, min(MAX_BEAMS, max(4, 2 * width)))
    penalties = _nearest_first(set(_LENGTH_PENALTIES), settings.length_penalty)
    found["length_penalty"] = _values("length_penalty", penalties, _OFF["length_penalty"])
    if width > 1:
        modes = [mode for mode in (False, "never", True) if mode != settings.early_stopping]
        found["early_stopping"] = _values("early_stopping", modes)
    if "max_new_tokens" not in found and len(branch.record.steps) >= limit:
        found["max_new_tokens"] = _values("max_new_tokens", [2 * limit])
    return found


def suspected_setting(branch: Branch, answer: Explanation) -> str | None:
    """Name the setting that a verdict points to, or ``model`` if it points to none."""
    if answer.rule is not None:
        return answer.rule
    if answer.verdict == "unreachable":
        return "max_new_tokens" if len(answer.tokens) > branch.plan.max_steps else None
    return {"search_error": "num_beams", "unlucky_draw": "do_sample", "model_error": "model"}.get(answer.verdict)


def unusual_settings(branch: Branch) -> dict[str, Keywords]:
    """Give, for each changed setting that `switches` does not cover, the keywords that restore the model's value."""
    settings, own = branch.record.settings, branch.backend.resolve_settings({})
    skipped = {*_SHAPE_THE_SEARCH, *OWN, *CODE, *_OFF, *switches(branch), *without_effect(settings)}
    found: dict[str, Keywords] = {
        name: {name: own.value(name)}
        for name, value in settings.chosen().items()
        if name not in skipped and value != own.value(name) and value not in _NEUTRAL.get(name, ())
    }
    if own.value("eos_token_id") is None:
        found.pop("eos_token_id", None)  # the model has no EOS of its own to put back
    special_ids = branch.backend.special_ids
    if "eos_token_id" not in found and special_ids is not None and special_ids.eos is not None:
        # The model's own config may be what is wrong: it stops at an ordinary token, or at the start of a text.
        is_ordinary = not special_ids.added.issuperset(settings.eos)
        if is_ordinary or (special_ids.bos in settings.eos and special_ids.bos != special_ids.eos):
            found["eos_token_id"] = {"eos_token_id": special_ids.eos}
    return found


def milder(settings: Settings, name: str) -> list[Keywords]:
    """List weaker values for a setting that is too strong. Switching it off altogether may spoil the text too."""
    value = settings.value(name)
    if value is None:  # the caller has switched off a default of the model
        return []
    if name == "temperature" and value > 1:
        return [{name: 0.7}]
    if name == "repetition_penalty" and not 1 <= value <= 1.2:
        return [{name: 1.15}]
    if name == "no_repeat_ngram_size" and value < 4:
        return [{name: 4}]
    return []


def longer_limit(limit: int, room: int, should_end: bool) -> int:
    """Choose a higher `max_new_tokens` for a text that was cut off at `limit`. The result is at most `room`.

    `should_end` says that the model ends its answers by itself, so it is allowed a long one. A base model seldom ends,
    so fewer tokens are spent on it.
    """
    least, most = (300, 512) if should_end else (64, 256)
    return min(room, limit + min(max(least, 3 * limit), most))


def _values(name: str, values: list[Any], generous: Any = None) -> Remedy:
    return Remedy([{name: value} for value in values], None if generous is None else {name: generous})


def _nearest_first(values: set[Any], current: float) -> list[Any]:
    return sorted(values - {current}, key=lambda value: (abs(value - current), value))

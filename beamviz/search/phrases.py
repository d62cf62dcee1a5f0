"""Name a search's tokens, settings and rules, as its notices and the answers about it do."""

from collections.abc import Sequence

import numpy as np

from beamviz.processors.grammars import grammar_library
from beamviz.record.record import Record
from beamviz.record.settings import Settings
from beamviz.text.code import brief
from beamviz.text.numbers import bounded_probability
from beamviz.text.words import quote

ORIGINS = {
    "caller": "which you set",
    "generation_config": "from your generation_config",
    "pipeline": "the pipeline's default",
    "model": "inherited from the model's generation_config",
    "server": "the server's default",
    "default": "generate's default",
    "beamviz": "beamviz's default",
}
MORE_CONTEXT = "Raise the server's context length (in Ollama, num_ctx), or shorten the prompt."


def token_words(record: Record, tokens: Sequence[int]) -> str:
    """Quote the last of `tokens`. The earlier ones are needed if it completes a character that they began."""
    return f"“{record.vocabulary.label(tokens[-1], record.prompt.start + tuple(tokens[:-1]))}”"


def unlisted_words(record: Record, tokens: Sequence[int], bound: float) -> str:
    """Say that a server does not list the last of `tokens`, whose log-probability is therefore at most `bound`."""
    chance = bounded_probability(bound)
    return (
        f"The server does not list {token_words(record, tokens)} at step {len(tokens)}. Its probability is {chance}, "
        "and the figures that include it are upper bounds."
    )


def setting_words(record: Record, name: str) -> str:
    """Describe a setting with its value and its origin. A user's processor keeps its name, unless it is a grammar."""
    if grammar := _grammar_words(record.settings, name):
        return grammar
    setting = record.settings.get(name)
    return name if setting is None else f"{name}={brief(setting.value)} ({ORIGINS[setting.origin]})"


def rule_words(record: Record, rule: str, tokens: Sequence[int]) -> str:
    """Describe the rule that acted on the last of `tokens`.

    The description has the setting's value if that is a number, and its origin unless the user set it. For an n-gram
    rule it shows where the n-gram occurred before.
    """
    if rule in ("ban", "force"):
        return f"this fork's {rule}"
    settings = record.settings_at(len(tokens) if record.shape.by_depth else len(record.steps))
    if grammar := _grammar_words(settings, rule):
        return grammar
    setting = settings.get(rule)
    if setting is None:
        return rule
    words = f"{rule}={brief(setting.value)}" if isinstance(setting.value, int | float) else rule
    if setting.origin != "caller":
        words += f", {ORIGINS[setting.origin]}"
    if rule.endswith("ngram_size"):
        words += _earlier_ngram(record, rule, int(setting.value), tokens)
    return words


def _grammar_words(settings: Settings, rule: str) -> str | None:
    library = grammar_library(settings.user_rules.get(rule))
    return None if library is None else f"the grammar ({library})"


def _earlier_ngram(record: Record, rule: str, size: int, tokens: Sequence[int]) -> str:
    """Say where the n-gram at the end of `tokens` occurred before. The result is empty if it did not."""
    start = record.prompt.start
    written = (*start, *tokens)
    in_encoder_input = rule.startswith("encoder")
    earlier = written[:-1]
    if in_encoder_input:
        earlier = tuple(np.ravel(record.prompt.inputs.get("input_ids", [])).tolist())
    index = next((i for i in range(len(earlier) - size + 1) if earlier[i : i + size] == written[-size:]), None)
    if index is None:
        return ""
    end = index + size
    where = "the prompt" if in_encoder_input or end <= len(start) else f"the output, at step {end - len(start)}"
    before = record.vocabulary.spell(earlier[max(0, index - 3) : index], start=False)
    ngram = record.vocabulary.spell(earlier[index:end], start=False)
    after = record.vocabulary.spell(earlier[end : end + 2], start=False)
    context = f"{before}[{ngram}]{after}".lstrip()
    return f" ({quote(ngram)} is already in {where}: {quote(context)})"


def full_context_words(context: int | None) -> str:
    """Say that a server had no room for more text."""
    return f"The prompt and the text fill the server's context of {context:,} tokens, which cut the text off."


def ignored_field_words(name: str) -> str:
    """Say that a server takes a field of a request without an error, and does nothing with it."""
    return f"The request has {name}, which the server ignores at this endpoint."

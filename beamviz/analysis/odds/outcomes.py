"""Turn the outcome that the user asks about into a test of a text, and compute its `Odds`."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from beamviz.analysis.alignment import normalize
from beamviz.analysis.expected import as_bool, read_expected
from beamviz.analysis.odds.estimator import Estimate, estimate
from beamviz.analysis.odds.expansion import expanded, sampled
from beamviz.analysis.odds.turning_points import MOST_CANDIDATES, turning_points
from beamviz.answers.odds import Odds
from beamviz.record.settings import MAX_NODE_BUDGET, MAX_SAMPLES
from beamviz.record.vocabulary import Ids
from beamviz.search import Branch, run
from beamviz.search.progress import progress_bar
from beamviz.text.code import describe_code
from beamviz.text.words import quote


def odds(branch: Branch, outcome: object, budget: int, rollouts: int, progress: bool) -> Odds:
    """Finish a sampling search, and compute the odds of an outcome. The arguments are those of `Search.odds`."""
    name, judge, choices = _read_outcome(outcome)
    _check_request(branch, budget, rollouts)
    record = branch.run_to_end().record
    judged = functools.cache(lambda tokens: judge(record.output_text(tokens)))
    chances, counts = sampled(record)
    sampled_texts = list(chances)
    with progress_bar(budget, "prefixes", progress and budget > 0) as advance:
        exact = run(expanded(branch, budget, advance), reuse_logits=False) if budget else {}
    chances |= exact
    counts = Counter({tokens: count for tokens, count in counts.items() if tokens not in exact})

    def odds_of(name: str, passes: Callable[[Ids], bool]) -> Odds:
        found = estimate(chances, counts, set(filter(passes, chances)), record.settings.samples)
        keys = tuple(record.tree.keys_along(record.root, tokens)[-1] for tokens in sampled_texts if passes(tokens))
        setup = f"{quote(record.prompt.own_words)}, {record.name}"
        return Odds(found.value, found.interval, found.bounds, [], {}, name, setup, record.settings.samples, keys)

    def is_choice(choice: str | bool | None) -> Callable[[Ids], bool]:
        return lambda tokens: judged(tokens) == choice

    passes = is_choice(choices[0] if choices else True)
    by_choice = {}
    if choices:
        for choice in [*choices, None]:
            by_choice[choice] = odds_of(quote(choice) if choice else "none", is_choice(choice))
    failures = [result for result in record.results(len(record.steps)) if not passes(result.tokens)]
    # A text that has already made another choice would fail at any length, so it does not count as cut off.
    cut_off = sum(result.finish_reason == "length" and not judged(result.tokens) for result in failures)
    found = replace(odds_of(name, passes), choices=by_choice, failed=len(failures), cut_off=cut_off)
    if not rollouts or not branch.has_model:
        return found
    overall = Estimate(found.estimate, found.interval, found.bounds)
    with progress_bar(2 * MOST_CANDIDATES, "rollouts", progress) as advance:
        return replace(found, turning_points=turning_points(branch, passes, overall, rollouts, advance))


def _read_outcome(outcome: object) -> tuple[str, Callable[[str], bool | str | None], list[str]]:
    """Return an outcome's name, a function that judges a text, and the list of choices, which may be empty.

    If there are choices, the function returns the one that comes first in the text, or None. Otherwise it returns a
    bool. Words and patterns are matched whatever Unicode form they and the text are in. The user's own function gets
    the text as it was written.
    """
    if isinstance(outcome, re.Pattern):
        return f"Matches {quote(outcome.pattern)}", read_expected(outcome), []
    if callable(outcome):
        hint = "For labels, pass a list of choices."
        return f"Passes {describe_code(outcome)}", lambda text: as_bool(outcome(text), "The outcome", hint), []
    words: list[Any] = list(outcome) if isinstance(outcome, list | tuple) else [outcome]
    if not words or not all(isinstance(word, str) and word.strip() for word in words):
        raise ValueError("The outcome must be a text to look for, a list of them, a compiled pattern or a function.")
    words = list(dict.fromkeys(words))
    if len({normalize(word).strip().lower() for word in words}) < len(words):
        raise ValueError("Choices are looked for in any case, so no two may differ only in case or outer spaces.")
    patterns = {word: _whole_word(normalize(word).strip()) for word in words}
    if isinstance(outcome, str):
        return f"Has {quote(outcome)}", lambda text: bool(patterns[outcome].search(normalize(text))), []

    def first_choice(text: str) -> str | None:
        text = normalize(text)
        found = [(match.start(), -len(match[0]), word) for word in words if (match := patterns[word].search(text))]
        return min(found)[2] if found else None

    return f"Has {quote(words[0])} before any other choice", first_choice, words


def _whole_word(word: str) -> re.Pattern[str]:
    """Make a pattern for a whole word, so that "no" is not found in "know".

    Scripts that put no spaces between words have no word boundaries, so there the pattern asks for none.
    """
    left, right = (r"\b" if re.match(r"[^\W\u0e00-\U0010ffff]", edge) else "" for edge in (word[0], word[-1]))
    return re.compile(left + re.escape(word) + right, re.IGNORECASE)


def _check_request(branch: Branch, budget: int, rollouts: int) -> None:
    if not branch.record.settings.is_plain_sampling:
        raise ValueError("Odds need plain sampling: pass num_beams=1, do_sample=True and num_return_sequences=200.")
    if branch.record.changed_at:
        raise ValueError("This fork changed its rules midway, so its samples are not independent; fork from step 0.")
    for name, value, most in (("budget", budget, MAX_NODE_BUDGET), ("rollouts", rollouts, MAX_SAMPLES)):
        if type(value) is not int or not 0 <= value <= most:
            raise ValueError(f"{name} must be a whole number from 0 to {most:,}, not {value!r}.")

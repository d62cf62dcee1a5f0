"""Follow the text of a logged reply with a local model, which then scores it."""

from dataclasses import replace

import numpy as np

from beamviz.backends.protocol import Backend
from beamviz.backends.server.completion import LOST_BYTE, Completion
from beamviz.backends.server.endings import GUESSED_ENDING, likeliest_endings
from beamviz.capturing.openai_calls import ServedCall
from beamviz.capturing.openai_requests import (
    has_ignored_stop,
    read_limit,
    read_prompt,
    read_settings,
)
from beamviz.record.record import CapturedOutput
from beamviz.record.step import NO_STATE
from beamviz.record.vocabulary import Ids
from beamviz.search import Branch, run
from beamviz.search.phrases import ignored_field_words
from beamviz.search.scoring import logits_along
from beamviz.strategies.following import CUT_OFF_HERE

_LISTED = 100  # how many of a local model's likeliest tokens may have ended a logged text


def follow_locally(backend: Backend, call: ServedCall, completions: list[Completion]) -> Branch:
    """Start a search of a local model that follows the logged texts, as that of a captured call does."""
    given = read_prompt(call.request)
    keywords = read_settings(call.request, len(completions))
    if ignores_stop := has_ignored_stop(call.request, call.whole_reply()):
        del keywords["stop_strings"]
    for name in ("presence_penalty", "frequency_penalty"):
        if keywords.pop(name, None):
            raise ValueError(f"Its request has {name}, which transformers does not have.")
    if keywords["do_sample"]:
        keywords.setdefault("top_k", 0)  # a request without one does not ask for the 50 of transformers
    opened = Branch.create(backend, given, keywords | {"max_new_tokens": 1})
    setup = opened.setup
    endings = [_tokenize_with_end(opened, each) for each in (completions if keywords["do_sample"] else completions[:1])]
    texts = [likeliest for likeliest, *_ in endings]
    longest = max(map(len, texts))
    room = (setup.context or 2**31) - len(setup.prompt.start)
    limit = read_limit(call.request, completions).value
    is_cut_off = not all(completion.has_ended for completion in completions)
    keywords["max_new_tokens"] = longest if is_cut_off else max(longest, min(room, limit))
    rows = []
    for text, completion in zip(texts, completions, strict=False):
        padding = (setup.pad or 0) if completion.has_ended else CUT_OFF_HERE
        rows.append([*setup.prompt.start, *text, *[padding] * (longest - len(text))])
    captured = CapturedOutput(np.array(rows, np.int64), 0, 1, NO_STATE, is_logged=True)
    branch = Branch.create(backend, replace(given, captured=captured), keywords)
    branch.record.notice(f"The text is the logged one, and the prompt's template and all scores are {backend.name}'s.")
    if ignores_stop:
        branch.record.notice(ignored_field_words("stop"))
    if keywords["do_sample"] and any(len(each) > 1 for each in endings):
        branch.record.notice(GUESSED_ENDING)
    return branch


def _tokenize_with_end(branch: Branch, completion: Completion) -> list[Ids]:
    """Tokenize a logged text for a local model, once with each ending that it is likely to have had."""
    vocabulary, stops, eos = branch.backend.vocabulary, branch.record.settings.stops, branch.setup.eos
    # A text that was cut off inside a character has lost the bytes of its last tokens.
    text = tuple(vocabulary.encode(completion.text.rstrip(LOST_BYTE.decode()), start=False))

    def top_after(tokens: Ids) -> dict[int, float]:
        [log_probs] = run(logits_along(branch, tokens, 1)).float().log_softmax(-1)
        top = log_probs.topk(min(_LISTED, len(log_probs)))
        return dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))

    if text and (not completion.has_ended or text[-1] in eos):
        return [text]
    endings = likeliest_endings(text, 0, stops, eos, vocabulary, top_after) if stops else []
    return endings or [(*text, *eos[:1])]

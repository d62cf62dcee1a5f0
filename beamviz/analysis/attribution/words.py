"""Split a prompt into words, and build it again without some of them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from beamviz.backends.chat_template import MARK
from beamviz.record.vocabulary import Ids
from beamviz.search import Branch

_WORD = re.compile(r"\s*\n|\s*(?:[\u2e80-\u9fff]|[^\s\u2e80-\u9fff]+)|\s+")
_ROLES = ("system", "user", "assistant", "model")
#: A prompt in one of the forms that `Search` takes: a text, token ids or chat messages.
PromptForm = str | list[int] | list[dict]


@dataclass(frozen=True)
class Word:
    """A piece of the prompt, usually a word with the space before it.

    It is not `removable` if it is a special token, white space or part of a chat template. `message` is the index of
    the chat message that it is in. `ids` holds its tokens if the prompt was given as ids.
    """

    text: str
    removable: bool = True
    message: int = 0
    ids: Ids = ()


def split_prompt(branch: Branch, *, finely: bool) -> tuple[list[Word], Callable[[list[Word]], PromptForm]]:
    """Split the prompt into words. Also return a function that builds a prompt from some of those words.

    With `finely`, each piece is one character or, if the prompt was given as ids, one token.
    """
    words, rebuild = _split(branch, finely)
    template, prompt = branch.backend.chat_template, branch.record.prompt
    if template is not None and not prompt.messages and template.was_applied_to(prompt.text):
        words = _protect_template(words)
    if finely and prompt.kind != "ids":
        words = [replace(word, text=character) for word in words for character in word.text]
    return words, rebuild


def _split(branch: Branch, finely: bool) -> tuple[list[Word], Callable[[list[Word]], PromptForm]]:
    prompt, vocabulary = branch.record.prompt, branch.record.vocabulary
    if prompt.kind == "ids":
        return _token_words(branch, finely), lambda kept: [token for word in kept for token in word.ids]
    messages = prompt.messages or [{"content": prompt.text}]
    if not all(isinstance(message["content"], str) for message in messages):
        raise ValueError("attribute needs messages whose content is a plain text.")
    special = [vocabulary.name(token) for token in vocabulary.special]
    words = []
    for index, message in enumerate(messages):
        if prompt.messages:  # the role is only shown, so it belongs to no message
            line_break = "\n" if index else ""
            words.append(Word(f"{line_break}{message['role']}: ", removable=False, message=-1))
        words += _text_words(message["content"], index, special)

    def rebuild(kept: list[Word]) -> PromptForm:
        texts = ["".join(word.text for word in kept if word.message == index) for index in range(len(messages))]
        if not prompt.messages:
            return texts[0]
        return [message | {"content": text} for message, text in zip(messages, texts, strict=True)]

    return words, rebuild


def _text_words(text: str, message: int, special: list[str]) -> Iterator[Word]:
    """Split a text into words. Line breaks and special tokens become separate pieces, which are not removable."""
    typed = sorted((name for name in special if name and name in text), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, typed))})", text) if typed else [text]
    for index, part in enumerate(parts):
        if index % 2:  # re.split puts the special tokens at the odd indices
            yield Word(part, False, message)
        else:
            yield from (Word(word, bool(word.strip()), message) for word in _WORD.findall(part))


def _protect_template(words: list[Word]) -> list[Word]:
    """Keep a chat template that was typed into the prompt: its markers, and the name of a role after a marker."""
    protected: list[Word] = []
    for word in words:
        is_role = word.text in _ROLES and protected and not protected[-1].removable
        protected.append(replace(word, removable=False) if is_role or MARK.fullmatch(word.text.strip()) else word)
    return protected


def _token_words(branch: Branch, finely: bool) -> list[Word]:
    """Group a prompt's token ids into words, without its padding. Special tokens are not removable."""
    prompt, vocabulary = branch.record.prompt, branch.record.vocabulary
    ids = prompt.inputs["input_ids"][0]
    if "attention_mask" in prompt.inputs:
        ids = ids[prompt.inputs["attention_mask"][0] != 0]
    words: list[Word] = []
    for token in ids.tolist():
        text = vocabulary.spell([token], start=False)
        is_special = token in vocabulary.special
        continues_word = vocabulary.continues_character(token) or not (finely or text[:1].isspace())
        if words and words[-1].removable and not is_special and continues_word:
            joined = (*words[-1].ids, token)
            words[-1] = replace(words[-1], text=vocabulary.spell(joined, start=False), ids=joined)
        else:
            words.append(Word(text, not is_special and bool(text.strip()), ids=(token,)))
    return words


def words_without(words: list[Word], span: range) -> list[Word]:
    """Remove a span of words. If it began a line, the next word takes over its indentation and loses its space.

    If it was a whole paragraph or line, the line breaks after it go too.
    """
    before, after = words[: span.start], words[span.stop :]
    gap = next((index for index, word in enumerate(after) if word.text.strip()), None)
    starts_line = not before or before[-1].text.endswith("\n")
    if span and starts_line and gap and after[gap].removable and any("\n" in word.text for word in after[:gap]):
        is_one_word = len("".join(word.text for word in words[span.start : span.stop]).split()) == 1
        if not is_one_word:
            return before + after[gap:]
    if after and after[0].removable and not (before and before[-1].removable):
        removed = words[span.start].text
        indentation = removed.removesuffix(removed.lstrip())
        after[0] = replace(after[0], text=indentation + after[0].text.lstrip())
    return before + after

"""List what a typed text may mean. It may repeat the prompt, and it may lack a first space or have one too many."""

from dataclasses import dataclass, replace

from beamviz.analysis.alignment import chunks, decompose, echo_end, text_after
from beamviz.analysis.wanted.common import SHORTEST_ECHO, Adjustment, prompt_adjustment
from beamviz.record.vocabulary import Ids
from beamviz.search import Branch


@dataclass(frozen=True)
class Reading:
    """One thing that a typed text may mean.

    `is_doubtful` marks a guess that counts only if it agrees with an output. `continues_word` says that the text goes
    on with the last word of a prompt that it repeated, so that no space may be put before it.
    """

    text: str
    adjustments: tuple[Adjustment, ...] = ()
    is_doubtful: bool = False
    continues_word: bool = False

    def changed(self, text: str, adjustment: Adjustment) -> "Reading":
        return replace(self, text=text, adjustments=(*self.adjustments, adjustment))


def variants_of(branch: Branch, text: str) -> list[Reading]:
    """List what a text may mean: itself or what follows the prompt in it, and either with its first space changed."""
    record = branch.record
    vocabulary, start = record.vocabulary, record.prompt.start
    bases = [Reading(text)]
    if echoed := _without_echo(branch, text):
        bases = [replace(bases[0], is_doubtful=not echoed.is_doubtful), echoed]
    if vocabulary.trims:
        return bases

    needs_no_space = start[-1] in vocabulary.special or vocabulary.piece(start[-1])[-1:].isspace()
    variants = list(bases)
    for base in bases:
        if base.text and not base.continues_word:
            spaced = base.changed(" " + base.text, Adjustment.SPACE_ADDED)
            variants.append(replace(spaced, is_doubtful=base.is_doubtful or base.text[0].isspace()))
        if needs_no_space and base.text.startswith(" ") and base.text.strip():
            variants.append(base.changed(base.text[1:], Adjustment.SPACE_REMOVED))
    return variants


def encode(branch: Branch, variant: Reading) -> Ids | None:
    """Have the tokenizer spell a variant as the start of an output. The result is None if it cannot."""
    vocabulary = branch.record.vocabulary
    if vocabulary.unwritable(variant.text):
        return None
    tokens = tuple(vocabulary.encode(variant.text, start=not variant.continues_word))
    if variant.continues_word and tokens and vocabulary.piece(tokens[0]).startswith(b" "):
        return None
    return tokens


def _without_echo(branch: Branch, text: str) -> Reading | None:
    """Take off the prompt, or a decoder's first tokens, if the text begins with them."""
    prompt, vocabulary = branch.record.prompt, branch.record.vocabulary
    decomposed = decompose(text)
    padded = 0
    if branch.plan.pad in vocabulary.special and (pad := vocabulary.name(branch.plan.pad)):
        while decomposed.startswith(pad, padded):
            padded += len(pad)
    end = echo_end(decomposed[padded:], chunks(vocabulary, prompt.start))
    if end is not None:
        end += padded
    elif not prompt.encoder_decoder and decomposed.startswith(decompose(prompt.text)):
        end = len(decompose(prompt.text))  # the prompt as it was typed, which a tokenizer may have changed
    if not end:
        return None

    echo, rest = decomposed[:end], text_after(text, end)
    visible = [token for token in prompt.start if token not in vocabulary.special]
    specials = set(prompt.start) - set(visible)
    is_certain = prompt.encoder_decoder or any(vocabulary.name(token) in echo for token in specials)
    # A text that opens with a space which the prompt lacks was typed as a continuation, however much it repeats.
    if len(visible) >= SHORTEST_ECHO and (not echo[0].isspace() or prompt.text[:1].isspace()):
        is_certain = True
    ends_in_word = prompt.start[-1] not in vocabulary.special and not echo[-1].isspace()
    continues_word = ends_in_word and bool(rest[:1].strip())
    return Reading(rest, (prompt_adjustment(branch),), not (is_certain and rest), continues_word)

"""Read a text that the search did write, or token ids such as a row of what `generate` returned.

Such a text gets the output's own tokens, however the tokenizer would spell it.
"""

from dataclasses import replace

from beamviz.analysis.alignment import Alignment, align, decompose, normalize
from beamviz.analysis.wanted.common import (
    SHORTEST_ECHO,
    Adjustment,
    FinishedText,
    Wanted,
    padding_tokens,
    prompt_adjustment,
    unpadded_length,
)
from beamviz.analysis.wanted.variants import Reading, encode, variants_of
from beamviz.record.vocabulary import Ids
from beamviz.search import Branch
from beamviz.text.words import shared_length

_QUOTES = ('""', "''", "``", "“”", "‘’", "„“", "«»", "»«", "「」")


def as_written(branch: Branch, variants: list[Reading], outputs: list[FinishedText], whole: bool) -> Wanted | None:
    """Read the text in the tokens of an output that spells all of it. A `whole` text must also be all of the output."""
    vocabulary = branch.record.vocabulary
    for variant in variants:
        for output in outputs:
            alignment, rest = _aligned(branch, variant, output)
            if not rest and (alignment.is_exhausted or (alignment.length and not whole)):
                tokens = output.tokens if whole or not alignment.length else output.tokens[: alignment.length]
                return _with_tokens(branch, variant, tokens)
            if alignment.is_exhausted and _is_padding(branch, rest, output):
                unpadded = variant.changed(variant.text.removesuffix(rest), Adjustment.NO_PADDING)
                return _with_tokens(branch, unpadded, output.tokens)
            # In the text of a result, the bytes of an incomplete character are written in hexadecimal.
            if "‹" in rest and normalize(variant.text) == normalize(vocabulary.text(output.tokens)):
                return Wanted(output.tokens, variant.text, variant.adjustments)
    return None


def before_stop_string(branch: Branch, text: str, outputs: list[FinishedText]) -> Wanted | None:
    """Read a text that a server returned without its stop string, in the tokens that hold that string too."""
    record = branch.record
    for output in outputs:
        received = record.output_text(output.tokens)
        was_cut = received != record.vocabulary.text(output.tokens)
        if output.is_returned and was_cut and received.strip() == text.strip():
            return Wanted(output.tokens, received)
    return None


def without_quotes_or_trailing_space(
    branch: Branch, text: str, outputs: list[FinishedText], whole: bool
) -> Wanted | None:
    """Read a text that equals a whole output once the quotes around it, or the white space after it, are removed."""
    stripped = text.strip()
    texts: list[tuple[str, tuple[Adjustment, ...]]] = [(text, ())] if text[-1:].isspace() else []
    if len(stripped) > 1 and stripped[0] + stripped[-1] in _QUOTES:
        texts.append((stripped[1:-1], (Adjustment.NO_QUOTES,)))
    for inner, adjustments in texts:
        for variant in variants_of(branch, inner):
            for output in outputs:
                alignment, rest = _aligned(branch, variant, output)
                if not alignment.is_exhausted or not alignment.length or rest.strip():
                    continue
                read = replace(variant, adjustments=adjustments + variant.adjustments)
                if rest:
                    read = read.changed(read.text[: -len(rest)], Adjustment.NO_TRAILING_SPACE)
                return _with_tokens(branch, read, output.tokens if whole else output.tokens[: alignment.length])
    return None


def _aligned(branch: Branch, variant: Reading, output: FinishedText) -> tuple[Alignment, str]:
    """Align a variant with an output. Returns the alignment, and the decomposed characters that are left over."""
    text = decompose(variant.text)
    alignment = align(text, output.chunks, trims=branch.record.vocabulary.trims and not variant.continues_word)
    return alignment, text[alignment.position :]


def _is_padding(branch: Branch, text: str, output: FinishedText) -> bool:
    """Whether a text is what fills an output's row of a batch. An output that reached the limit has no room for any."""
    if len(output.tokens) >= branch.plan.max_steps or not text.strip():
        return False
    for token in padding_tokens(branch):
        text = text.replace(branch.record.vocabulary.name(token).strip(), "")
    return not text.strip(" ")


def _with_tokens(branch: Branch, variant: Reading, tokens: Ids) -> Wanted:
    """Pair a variant with tokens that the search chose, and note how they differ from the tokenizer's."""
    vocabulary, adjustments = branch.record.vocabulary, variant.adjustments
    written = [token for token in tokens if token not in vocabulary.special]
    usual = [token for token in encode(branch, variant) or () if token not in vocabulary.special]
    if usual and usual != written:
        spelled, typed = vocabulary.spell(written), vocabulary.spell(usual)
        is_other_form = spelled != typed and normalize(spelled) == normalize(typed)
        adjustments += (Adjustment.UNICODE_FORM if is_other_form else Adjustment.SEARCH_TOKENS,)
    return Wanted(tokens, variant.text, tuple(dict.fromkeys(adjustments)))


def read_ids(branch: Branch, tokens: Ids, outputs: list[FinishedText]) -> Wanted:
    """Take token ids as they are, except that a repeated prompt and any padding are removed."""
    adjustments = []
    if length := _prompt_length(branch, tokens, outputs):
        tokens = tokens[length:]
        adjustments.append(prompt_adjustment(branch))
    if (length := unpadded_length(branch, tokens, outputs)) < len(tokens):
        tokens = tokens[:length]
        adjustments.append(Adjustment.NO_PADDING)
    return Wanted(tokens, branch.record.vocabulary.text(tokens), tuple(adjustments))


def _prompt_length(branch: Branch, tokens: Ids, outputs: list[FinishedText]) -> int:
    """Count the first ids that repeat the prompt, with any padding on its left."""
    record, padding = branch.record, padding_tokens(branch)
    start, skipped = record.prompt.start, 0
    while tokens[skipped : skipped + len(start)] != start:
        if skipped == len(tokens) or tokens[skipped] not in padding:
            return 0
        skipped += 1
    length = skipped + len(start)
    if length == len(tokens) or any(output.tokens[: len(tokens)] == tokens for output in outputs):
        return 0
    if record.prompt.encoder_decoder:
        is_certain = start[0] in padding | record.vocabulary.special
    else:
        is_certain = len(start) >= SHORTEST_ECHO
    agreed_without = max((shared_length(output.tokens, tokens[length:]) for output in outputs), default=0)
    agreed_with = max((shared_length(output.tokens, tokens) for output in outputs), default=0)
    return length if is_certain or (agreed_without and length + agreed_without > agreed_with) else 0

"""Read a text that the search did not write: list the ways to spell it in tokens, and let the model choose one."""

from collections.abc import Iterator
from typing import NamedTuple

from beamviz.analysis.alignment import align, chunks, decompose, normalize, text_after
from beamviz.analysis.wanted.common import Adjustment, FinishedText, UnwritableText, Wanted, unpadded_length
from beamviz.analysis.wanted.variants import Reading, encode
from beamviz.record.vocabulary import Ids
from beamviz.search import Branch, ScoredText, gather, score
from beamviz.search.fork import opening_tokens, read_tokens
from beamviz.search.nodes import allowed_tokens
from beamviz.text.words import shared_length


class Spelling(NamedTuple):
    """One spelling of a text that the search did not write.

    `unaligned` counts the characters after the last that an output spells, and is None if no output spells any. A
    spelling `leaves_early` if its tokens leave that output at characters which still agree with it.
    """

    wanted: Wanted
    variant: Reading
    unaligned: int | None
    leaves_early: bool = False


def candidate_spellings(branch: Branch, variants: list[Reading], outputs: list[FinishedText]) -> list[Spelling]:
    """List the spellings that agree furthest with an output or, if none agrees with any, all that are plausible."""
    forms = list(variants)
    for variant in variants:
        if (composed := normalize(variant.text)) != variant.text:
            forms.append(variant.changed(composed, Adjustment.UNICODE_FORM))
    candidates = [candidate for form in forms for candidate in _spellings(branch, form, outputs)]
    plausible = [each for each in candidates if not each.variant.is_doubtful]
    if not plausible:
        meant = next(variant for variant in variants if not variant.is_doubtful)
        if missing := branch.record.vocabulary.unwritable(normalize(meant.text)):
            raise UnwritableText(missing)

    aligned = [each for each in candidates if each.unaligned is not None]
    fewest = min((each.unaligned or 0 for each in aligned), default=0)
    if plausible and fewest > max(len(decompose(each.variant.text)) for each in plausible):
        aligned = []  # an output repeats less of the prompt than the text does
    best = [each for each in aligned if each.unaligned == fewest] or plausible or candidates
    by_tokens: dict[Ids, Spelling] = {}
    for candidate in best:
        by_tokens.setdefault(candidate.wanted.tokens, candidate)
    return list(by_tokens.values())


async def likeliest_spelling(branch: Branch, candidates: list[Spelling]) -> Wanted:
    """Choose between spellings by the model's own probability, so that a text that a rule bans is seen to be banned.

    A grammar is the exception. It decides how texts are spelled, so under one the scores after the rules count.
    """
    if len(candidates) == 1:
        return candidates[0].wanted
    limit, first = branch.plan.max_steps, candidates[0].wanted.tokens
    before_choice = first[: min(shared_length(first, each.wanted.tokens) for each in candidates)]
    allowed = await allowed_tokens(branch, before_choice)
    is_under_grammar = allowed is not None and allowed.is_narrow
    if branch.record.settings.is_greedy and not is_under_grammar:
        # A greedy search has one path, and loses a text only where that path's characters differ from it.
        candidates = [each for each in candidates if not each.leaves_early] or candidates
        if len(candidates) == 1:
            return candidates[0].wanted
    if not is_under_grammar:
        limit += 1  # or a spelling that is one token too long would win by losing its last token
    scores = await gather(score(branch, each.wanted.tokens[:limit], with_rules=is_under_grammar) for each in candidates)

    def merit(candidate: Spelling, scored: ScoredText) -> tuple[int, bool, float]:
        tokens = candidate.wanted.tokens[:limit]
        if not is_under_grammar:
            return 0, True, scored.sums[-1]
        if len(scored.sums) == len(tokens):
            return 1, not candidate.leaves_early, scored.sums[-1]
        # Of the spellings that the grammar refuses, the best is the one that it follows furthest.
        followed = branch.record.vocabulary.spell(tokens[: len(scored.sums)], start=False)
        return 0, True, len(followed.strip())

    merits = list(map(merit, candidates, scores))
    return candidates[merits.index(max(merits))].wanted


def _spellings(branch: Branch, variant: Reading, outputs: list[FinishedText]) -> Iterator[Spelling]:
    """Spell a variant with an output's tokens up to the last boundary that the tokenizer's spelling shares with it.

    Where that would leave the output too early, or a grammar may forbid it, a second spelling follows. It keeps every
    token of the output that agrees with the text.
    """
    vocabulary = branch.record.vocabulary
    tokens = encode(branch, variant)
    if tokens is None or (variant.is_doubtful and not tokens):
        return
    if variant.text:
        read_tokens(branch, tokens, "The wanted text", start=True)  # a tokenizer may have ids that the model lacks
    if (length := unpadded_length(branch, tokens, [])) < len(tokens):
        tokens, variant = tokens[:length], variant.changed(variant.text, Adjustment.NO_PADDING)
    tokens = _in_form_of_output(branch, variant.text, tokens, outputs)

    # The tokenizer's spelling stands in for the typed text, whose white space and characters it may have changed.
    spelled = vocabulary.spell(tokens, start=False)
    text = decompose(spelled)
    alignments = [(align(text, output.chunks), output) for output in outputs]
    alignment, output = max(alignments, key=lambda pair: pair[0].position, default=(None, None))
    opening = len(vocabulary.spell(_opening(branch, outputs), start=False))
    if alignment is None or output is None or not text[opening : alignment.position].strip():
        yield Spelling(Wanted(tokens, variant.text, variant.adjustments), variant, None)
        return

    def candidate(joined: Ids, leaves_early: bool) -> Spelling:
        wanted = Wanted(tokens, variant.text, variant.adjustments)
        if joined != tokens:
            wanted = Wanted(joined, variant.text, (*variant.adjustments, Adjustment.SEARCH_TOKENS))
        return Spelling(wanted, variant, len(text) - alignment.position, leaves_early)

    usual = align(text, list(chunks(vocabulary, tokens))).boundaries
    shared = max(usual.keys() & alignment.boundaries.keys())
    at_shared = output.tokens[: alignment.boundaries[shared]] + tokens[usual[shared] :]
    longest = None
    if shared < alignment.position:
        longest = _continued(branch, output.tokens[: alignment.length], text_after(spelled, alignment.position))
    if longest is None:
        yield candidate(at_shared, False)
        return
    next_boundary = min((position for position in usual if position > shared), default=len(text))
    output_rest = "".join(chunk.text for chunk in output.chunks if chunk.end > alignment.length)
    agreed = alignment.position + shared_length(text[alignment.position :], output_rest)
    leaves_early = next_boundary <= agreed
    yield candidate(at_shared, leaves_early)
    if leaves_early or branch.record.settings.user_rules:
        yield candidate(longest, False)


def _continued(branch: Branch, tokens: Ids, text: str) -> Ids | None:
    """Add a text to some tokens, if the tokenizer can spell exactly that text in the middle of an output."""
    vocabulary = branch.record.vocabulary
    if vocabulary.unwritable(text):
        return None
    added = tuple(vocabulary.encode(text, start=False))
    return tokens + added if vocabulary.spell(added, start=False) == text else None


def _in_form_of_output(branch: Branch, text: str, tokens: Ids, outputs: list[FinishedText]) -> Ids:
    """Add what the model writes and nobody types, such as BART's opening token and Whisper's timestamps."""
    record = branch.record
    if record.prompt.encoder_decoder and (best := record.best_result()):
        tokens = branch.backend.align_wanted(text, tokens, best)
    opening = _opening(branch, outputs)
    return tokens if tokens[: len(opening)] == opening else opening + tokens


def _opening(branch: Branch, outputs: list[FinishedText]) -> Ids:
    """Find the special token with which an encoder-decoder model is made to begin, or begins by itself."""
    record, forced = branch.record, opening_tokens(branch)
    if forced or not outputs or not record.prompt.encoder_decoder:
        return forced
    first = outputs[0].tokens[0]
    return (first,) if first in record.vocabulary.special and first not in branch.plan.eos else ()

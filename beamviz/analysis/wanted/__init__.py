"""Read a wanted text into tokens as a person means it, and say how it was read.

A typed text may repeat the prompt, lack the space before its first word, or be in another Unicode form than the
output. The tokenizer may also spell it with other tokens than the model did. So a text is read in three stages:

1. `variants` lists what it may mean, such as the text without the prompt.
2. `written` looks for an output that spells one of those variants, and takes that output's tokens.
3. If there is none, `unwritten` has the tokenizer spell the part that the search did not write.

Token ids need none of that, and `written` reads them too.
"""

from beamviz.analysis.wanted.common import Adjustment, UnwritableText, Wanted, finished_outputs
from beamviz.analysis.wanted.unwritten import candidate_spellings, likeliest_spelling
from beamviz.analysis.wanted.variants import encode, variants_of
from beamviz.analysis.wanted.written import as_written, before_stop_string, read_ids, without_quotes_or_trailing_space
from beamviz.processors.choices import choices_of
from beamviz.search import Branch
from beamviz.search.fork import opening_tokens, read_tokens

__all__ = ["Adjustment", "UnwritableText", "Wanted", "read_wanted"]


async def read_wanted(branch: Branch, given: object, whole: bool) -> Wanted:
    """Read a text or token ids against the results of a finished search.

    `whole` says that they stand for a whole output, and not for its beginning. The model is run only if the results
    leave a choice between several spellings.
    """
    if as_choice := _as_choice(branch, given):
        return as_choice
    outputs = finished_outputs(branch)
    if not isinstance(given, str):
        return read_ids(branch, read_tokens(branch, given, "The wanted text", start=True), outputs)
    if received := before_stop_string(branch, given, outputs):
        return received
    if not given and not whole and not (outputs and outputs[0].is_blank):
        raise ValueError("The wanted text is empty.")
    try:
        given.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"The wanted text is not valid Unicode at character {error.start}.") from error

    if not branch.backend.capabilities.has_tokenizer:
        tokens = branch.session.split((), given, may_add_space=True) or branch.plan.eos[:1]
        return Wanted(tokens, branch.record.vocabulary.text(tokens), (Adjustment.LISTED_TOKENS,))

    variants = variants_of(branch, given)
    returned = [output for output in outputs if output.is_returned]
    wanted = (
        as_written(branch, variants, returned, whole)
        or without_quotes_or_trailing_space(branch, given, returned, whole)
        or as_written(branch, variants, outputs[len(returned) :], whole)
    )
    return wanted or await likeliest_spelling(branch, candidate_spellings(branch, variants, outputs))


def _as_choice(branch: Branch, given: object) -> Wanted | None:
    """Read a text or a list of ids that is one of the search's choices, in the tokens that it has there."""
    record, choices = branch.record, choices_of(branch.record.settings)
    if choices is None or not isinstance(given, str | list | tuple) or not given:
        return None
    if not isinstance(given, str):
        tokens = read_tokens(branch, given, "The wanted text", start=True)
        spellings = [Wanted(tokens, record.vocabulary.text(tokens))]
    else:
        variants = variants_of(branch, given)
        spellings = [Wanted(encode(branch, each) or (), each.text, each.adjustments) for each in variants]
    wanted = next((each for each in spellings if choices.includes(each.tokens, record.settings)), None)
    if wanted is None and isinstance(given, str) and spellings:  # a choice may have other white space around it
        for item in choices.nearest(spellings[0].tokens, record.vocabulary)[:1]:
            if (text := record.vocabulary.spell(item)).strip() == given.strip():
                wanted = Wanted(item, text)
    opening = opening_tokens(branch)
    if wanted is None or wanted.tokens[: len(opening)] == opening:
        return wanted
    return Wanted(opening + wanted.tokens, wanted.text, wanted.adjustments)

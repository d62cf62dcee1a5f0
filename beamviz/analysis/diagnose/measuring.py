"""Find the symptoms in all the outputs of a call, in view of its settings and of what the user wants."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.symptoms import (
    Output,
    adds_nothing,
    begins_with_nonsense,
    ended_early,
    is_gibberish,
    is_looping,
)
from beamviz.analysis.expected import Judge
from beamviz.backends.protocol import Backend
from beamviz.processors.choices import Choices
from beamviz.processors.grammars import is_grammar
from beamviz.record.entries import RULED_OUT, TOP_LOGPROB
from beamviz.record.record import Prompt, Record
from beamviz.record.settings import Settings
from beamviz.search.ranked_list import filler_count, filler_rows, masked_results

_CHANCE_OF_AGREEING = 0.01  # below this, samples that are all the same are no coincidence
_SURE_TO_END = math.log(0.9)


@dataclass(frozen=True, eq=False)
class Measurement:
    """The symptoms of a call's outputs. The attributes are those of its `Case`, and `record` is that of its search."""

    backend: Backend
    prompt: Prompt
    settings: Settings
    outputs: Sequence[Output]
    record: Record | None
    expected: Judge | None
    choices: Choices | None

    @cached_property
    def counts(self) -> Counter[Symptom]:
        """In how many of the outputs each symptom shows."""
        if self.record is not None and self.record.invalid_at is not None:
            return Counter({Symptom.NAN: max(1, len(self.outputs))})
        if not self.outputs:
            return Counter([Symptom.EMPTY, Symptom.UNEXPECTED] if self.expected else [Symptom.EMPTY])
        counts = Counter(symptom for found in self.by_output for symptom in found)
        if self.record is not None and self.settings.is_ranked_list:
            texts = [each.text for each in self.outputs] + [each.text for each in filler_rows(self.record)]
            counts += Counter({Symptom.FILLER: filler_count(self.record), Symptom.REPEATS: _repeats(texts)})
        if self._are_samples_identical():
            counts[Symptom.IDENTICAL_SAMPLES] = len(self.outputs)
        return counts

    @cached_property
    def by_output(self) -> list[set[Symptom]]:
        """The symptoms of each of the outputs."""
        found = list(map(self._symptoms_of, self.outputs))
        if self.settings.is_ranked_list and not all(Symptom.UNEXPECTED in each for each in found):
            return [each - {Symptom.UNEXPECTED} for each in found]  # it is enough that the list has the text
        return found

    def _symptoms_of(self, output: Output) -> set[Symptom]:
        found = set()
        if self.expected is not None and not self.expected(output.text):
            found.add(Symptom.UNEXPECTED)
        if output.tokens in self._masked:
            found.add(Symptom.MASKED)
        if self.choices is not None:  # a choice is what the user wants, however it looks
            if self._is_choice(output, self.choices):
                return found
            begins_a_choice = output.was_cut_off and self.choices.tree.after(output.tokens)[0]
            return found | {Symptom.NOT_A_CHOICE} | ({Symptom.CUT_OFF} if begins_a_choice else set())
        if Symptom.MASKED in found:
            return found
        if self.ignored_end(output) is not None:
            return found | {Symptom.PAST_THE_END}  # what follows an end is no text of the model's, and tells nothing
        if self._was_drawn_out(output):
            found.add(Symptom.PAST_THE_END)
        if output.was_cut_off:
            found.add(Symptom.CUT_OFF)
        if is_looping(output):
            found.add(Symptom.LOOP)

        content = [token for token in output.tokens if token not in self.settings.eos]
        special = [token for token in content if token in self.backend.vocabulary.special]
        unknown = self.backend.special_ids and self.backend.special_ids.unknown
        is_blank = not (output.text.strip() and self.backend.vocabulary.text(content).strip())
        if is_blank and (len(special) > 2 or unknown in special):
            return (found - {Symptom.LOOP}) | {Symptom.SPECIAL_TOKENS}
        if is_blank and not output.was_cut_off:
            return found | {Symptom.EMPTY}

        if self._is_gibberish(output):
            found.add(Symptom.GIBBERISH)
        if ended_early(output) and not self._is_constrained:
            found.add(Symptom.ENDED_EARLY)
        return found

    def ignored_end(self, output: Output) -> int | None:
        """Find the index at which the model ended its turn and the search went on."""
        template, special_ids = self.backend.chat_template, self.backend.special_ids
        closing = () if template is None else template.answer_closing
        enders = {*(template.end_ids if template else ()), special_ids and special_ids.eos} - set(self.settings.eos)
        # BART writes </s> or <s> first, and neither is an end.
        for index in range(self.prompt.encoder_decoder, len(output.tokens) - 1):
            token, rest = output.tokens[index], output.tokens[index:]
            # A template may close a turn with several marks, of which only the last stops the search.
            is_closing = token in closing and closing[closing.index(token) :][: len(rest)] == rest
            if token in enders and not is_closing:
                return index
        return None

    @cached_property
    def chosen_tokens(self) -> set[tuple[int, ...]]:
        """The tokens of those outputs that are `choices`, in the very tokens that those have."""
        texts = [output.tokens for output in self.outputs]
        return set(compress(texts, self.choices.includes_each(texts, self.settings) if self.choices else ()))

    def _is_choice(self, output: Output, choices: Choices) -> bool:
        """Whether an output is one of the choices, in their own tokens or in others that spell the same."""
        if output.tokens in self.chosen_tokens:
            return True
        texts = [space + output.text.strip() for space in ("", " ")]
        spellings = [
            self.backend.vocabulary.encode(text) for text in texts if not self.backend.vocabulary.unwritable(text)
        ]
        return any(choices.includes_each(spellings, self.settings))

    @cached_property
    def _masked(self) -> Collection[tuple[int, ...]]:
        return () if self.record is None else masked_results(self.record)

    def _was_drawn_out(self, output: Output) -> bool:
        """Whether a rule forbade an end of which the model was sure, and the text then only repeats itself."""
        if self.record is None or not self._forbidden_ends or self._is_constrained:
            return False
        keys = self.record.tree.keys_along(self.record.root, output.tokens)
        length = next((length for length, key in enumerate(keys, 1) if key in self._forbidden_ends), len(keys))
        return adds_nothing(output.tokens, length)

    @cached_property
    def _forbidden_ends(self) -> set[int]:
        """The keys of the texts after which the model was sure to end, and a rule did not let it."""
        assert self.record is not None
        tops = np.concatenate([np.zeros(0, TOP_LOGPROB), *(step.top_logprobs for step in self.record.steps)])
        is_forbidden = (tops["before"] > _SURE_TO_END) & (tops["after"] < RULED_OUT / 2)
        return set(tops["parent"][is_forbidden & np.isin(tops["token"], self.settings.eos)].tolist())

    def _is_gibberish(self, output: Output) -> bool:
        if is_gibberish(output, is_constrained=self._is_constrained):
            return True
        settings = self.settings
        is_meant = self.has_grammar or self._is_forced or settings.forced_bos_token_id is not None
        has_rule = bool(settings.logits_processor or settings.value("prefix_allowed_tokens_fn"))
        return has_rule and not is_meant and begins_with_nonsense(output)

    @cached_property
    def has_grammar(self) -> bool:
        code = [*self.settings.logits_processor, self.settings.value("prefix_allowed_tokens_fn")]
        return any(is_grammar(each) for each in code if each is not None)

    @property
    def _is_forced(self) -> bool:
        is_fork = self.record is not None and self.record.steering.force
        return bool(is_fork or self.settings.force_words or self.settings.force_words_ids)

    @property
    def _is_constrained(self) -> bool:
        return self.has_grammar or self._is_forced or bool(self.settings.value("prefix_allowed_tokens_fn"))

    def _are_samples_identical(self) -> bool:
        """Whether all samples are the same text, although the model itself is not sure of that text."""
        if len(self.outputs) < 2 or len({output.tokens for output in self.outputs}) > 1 or self._is_constrained:
            return False
        return (len(self.outputs) - 1) * sum(self.outputs[0].log_probs) < math.log(_CHANCE_OF_AGREEING)


def _repeats(texts: list[str]) -> int:
    """Count the texts that an earlier one has already. Those of special tokens alone all look empty."""
    visible = [text.strip() for text in texts if text.strip()]
    return len(visible) - len(set(visible))

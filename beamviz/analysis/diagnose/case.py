"""The call that is being diagnosed, as the checks see it."""

import math
from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from beamviz.analysis.diagnose import symptoms as measures
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.measuring import Measurement
from beamviz.analysis.diagnose.suspect import NOT_CUT_OFF
from beamviz.analysis.diagnose.symptoms import OF_THE_LIST, Output
from beamviz.analysis.expected import Judge
from beamviz.analysis.remedies import longer_limit
from beamviz.answers.difference import Difference
from beamviz.backends.chat_template import ChatTemplate
from beamviz.backends.idle_settings import IDLE
from beamviz.backends.inspector import Inspector
from beamviz.backends.protocol import Backend
from beamviz.experiments import Call, Change
from beamviz.processors.choices import Choices, choices_of
from beamviz.record.entries import SURVIVING
from beamviz.record.record import Prompt, Record, attention_mask
from beamviz.record.settings import MAX_STEPS, Settings
from beamviz.record.vocabulary import Vocabulary
from beamviz.search import Branch, Overrides, ScoredText, run, score, start_rerun
from beamviz.search.reruns import with_valid_return_count

_TELLING_SHARE = 0.1  # of the samples; a few in a hundred go wrong under any settings
_HOPELESS_LOOP = 48  # tokens of exact repetition, after which a rerun is given up


@dataclass(frozen=True, eq=False)
class Case:
    """A call and what it returned. A check is a function of one of these.

    Most checks need only `prompt_text`, `output_text`, `prompt_ids`, `output_ids`, `settings` and `symptoms`.

    Attributes
    ----------
    outputs
        The returned texts: the best first or, of independent samples, the commonest. It is empty if there are none.
    branch
        The finished search. It is None in the table of captured runs, which builds no search.
    call
        It makes the reruns of that search.
    may_run
        Whether checks may run the model.
    model_has_changed
        Whether the model is no longer the one that made the call. The checks then cannot look inside it.
    expected
        Tells whether an output is what the user wanted, if they said.
    example
        One text as the model was trained on it, if the user gave one.
    choices
        What the call is meant to be restricted to, if the user said so or the call has `Choices` of its own.
    longer
        The same call with a higher limit, if the limit cut it off and that rerun has been made.
    """

    backend: Backend
    prompt: Prompt
    settings: Settings
    outputs: Sequence[Output]
    branch: Branch | None = None
    call: Call | None = None
    may_run: bool = False
    model_has_changed: bool = False
    expected: Judge | None = None
    example: str | None = None
    choices: Choices | None = None
    longer: "Case | None" = None

    @classmethod
    def of(cls, branch: Branch, **options: Any) -> "Case":
        """Make the case of a search. The keywords are the attributes from `call` on."""
        record = branch.record
        options.setdefault(
            "call", Call(branch, lambda rerun: len(rerun.steps) > len(record.steps) and _is_stuck(rerun))
        )
        options["choices"] = options.get("choices") or choices_of(record.settings)
        outputs = _outputs_of(branch)
        # A local rerun of a logged call is judged without its stop string too, as the server would have returned it.
        if options["call"].branch.record.omits_stop_string:
            outputs = [replace(each, text=record.settings.before_stop(each.text)) for each in outputs]
        return cls(branch.backend, record.prompt, record.settings, outputs, branch, **options)

    @classmethod
    def to_diagnose(
        cls, branch: Branch, judge: Judge | None, example: str | None, choices: Any, *, may_run: bool
    ) -> "Case":
        """Make a finished search's case from a user's arguments. With `may_run`, the model must be unchanged."""
        if example is not None and (not isinstance(example, str) or not example.strip()):
            raise ValueError(f"example must be one training text, not {example!r:.60}.")
        fingerprint = branch.session.fingerprint
        if may_run:
            fingerprint.confirm()
        has_changed = not may_run and bool(fingerprint.change(thorough=False))
        choices = None if choices is None else branch.backend.read_choices(choices)
        wanted = {"expected": judge, "example": example, "choices": choices}
        return cls.of(branch, may_run=may_run, model_has_changed=has_changed, **wanted)

    def of_rerun(self, branch: Branch) -> "Case":
        """Make the case of a rerun, whose output is judged by the same standard."""
        wanted = {"expected": self.expected, "example": self.example, "choices": self.choices}
        return Case.of(branch, call=self.call, may_run=self.may_run, **wanted)

    # The prompt and the output.

    @property
    def vocabulary(self) -> Vocabulary:
        return self.backend.vocabulary

    @cached_property
    def attention_mask(self) -> list[bool]:
        """For each of the prompt's ids, whether the model attends to it."""
        return attention_mask(self.prompt, self.settings)

    @cached_property
    def prompt_positions(self) -> list[int]:
        """Where each of `prompt_ids` is among all the prompt's ids, which include those that the mask hides."""
        return [position for position, is_seen in enumerate(self.attention_mask) if is_seen]

    def positions_of(self, tokens: Collection[int]) -> list[int]:
        """Find where the model is given any of some tokens."""
        pairs = zip(self.prompt_positions, self.prompt_ids, strict=False)
        return [position for position, token in pairs if token in tokens]

    @cached_property
    def prompt_ids(self) -> list[int]:
        """The ids that the model attends to. They are empty for audio and embeddings."""
        ids = self.prompt.inputs["input_ids"][0].tolist() if self.attention_mask else []
        return [token for token, is_seen in zip(ids, self.attention_mask, strict=False) if is_seen]

    @cached_property
    def prompt_text(self) -> str:
        """The text of `prompt_ids`, with special tokens and any chat template."""
        return self.vocabulary.spell(self.prompt_ids, start=False)

    @cached_property
    def output(self) -> Output:
        """The best text. Of samples, it is the commonest of those that have the worst symptom."""
        worst = next((symptom for symptom in Symptom if symptom in self._common_symptoms), None)
        having_it = [] if worst is None else self.outputs_with(worst)
        return next(iter([*having_it, *self.outputs]), Output((), "", None))

    @property
    def output_ids(self) -> tuple[int, ...]:
        return self.output.tokens

    @property
    def output_text(self) -> str:
        return self.output.text

    @property
    def has_text_prompt(self) -> bool:
        """Whether the prompt is token ids alone, so that a rerun can be given other ids in their place."""
        return bool(self.prompt_ids) and self.prompt.is_all_text

    # The model.

    @property
    def inspector(self) -> Inspector | None:
        return None if self.model_has_changed else self.backend.inspector

    @cached_property
    def chat_template(self) -> ChatTemplate | None:
        """The tokenizer's template, if the prompt went through it."""
        template = self.backend.chat_template
        return template if template is not None and template.was_applied_to(self.prompt_text) else None

    @cached_property
    def should_end(self) -> bool:
        """Whether the model is meant to end its text by itself. A base model that continues a text is not."""
        if self.prompt.encoder_decoder or self.chat_template is not None or self.example is not None:
            return True
        if self.prompt.messages and self.backend.capabilities.top_logprobs is not None:  # a server's template
            return True
        return self.inspector is not None and self.inspector.has_adapter()

    def variant(self, *undone: Difference) -> Backend:
        """Get a changed copy of the model, which is made once, or raise `NoVariant`."""
        assert self.call is not None
        return self.call.variant(undone)

    @cached_property
    def differences(self) -> list[Difference]:
        """How the model differs from its own files. They are read only if `may_run`."""
        if not self.may_run or self.inspector is None or self.branch is None:
            return []
        found = self.inspector.differences_from_files(self.branch.session.fingerprint)
        return [each for each in found if each.part != "generation_config" or self._inherits(each)]

    def _inherits(self, default: Difference) -> bool:
        """Whether the call takes a value from the generation config. Limits have a check of their own."""
        passed_over = {*IDLE, "pad_token_id", "use_cache", "max_new_tokens", "max_length", *self.settings.chosen()}
        return default.name not in passed_over

    def advise(self, settings: Mapping[str, Any]) -> str:
        """Tell the user to pass some settings, in the keywords of the client that made the call."""
        return self.backend.advice(with_valid_return_count(self.settings, settings))

    def score(
        self, prompt: Any, tokens: Sequence[int], backend: Backend | None = None, *, exact: bool = False
    ) -> ScoredText:
        """Get the model's own probabilities for `tokens` after any prompt. Use it only if `may_run`.

        With `exact` the reference path is used, as it always is for another `backend`.
        """
        assert self.branch is not None
        fast = False if exact or backend is not None else self.settings.fast
        settings = {"num_beams": 1, "do_sample": False, "max_new_tokens": 1, "fast": fast}
        opened = start_rerun(self.branch, Overrides(settings, prompt=prompt, backend=backend, keeps_settings=False))
        return run(score(opened, tokens, with_rules=False))

    def end_chances(self, prompt: Any, tokens: Sequence[int], backend: Backend | None = None) -> list[float]:
        """Give the log-probability of any end token in the place of each of `tokens`. See `score`."""
        template = self.backend.chat_template
        enders = sorted({*self.settings.eos, *(template.end_ids if template else ())})
        logits = self.score(prompt, tokens, backend).logits
        enders = [token for token in enders if token < logits.shape[1]]
        return logits.float().log_softmax(-1)[:, enders].logsumexp(1).tolist()

    # What is wrong.

    @cached_property
    def measured(self) -> Measurement:
        record = None if self.branch is None else self.branch.record
        return Measurement(self.backend, self.prompt, self.settings, self.outputs, record, self.expected, self.choices)

    @property
    def problems(self) -> frozenset[Symptom]:
        """The symptoms that count against the output. A base model's continuation is expected to be cut off."""
        return self.symptoms if self.should_end else self.symptoms - {Symptom.CUT_OFF}

    @property
    def is_as_wanted(self) -> bool:
        """Whether the user said what the output should be, and it is that."""
        return self.expected is not None and self.symptoms <= {Symptom.CUT_OFF}

    @property
    def fails(self) -> bool:
        """Whether anything may be wrong with the output. One that is merely cut off is not known to be right."""
        return bool(self.symptoms) and not self.is_as_wanted

    @cached_property
    def symptoms(self) -> frozenset[Symptom]:
        """What is wrong with the output or with a tenth of the samples. One sample that is not as expected counts."""
        found = set(self._common_symptoms)
        if self.longer is not None and self.ends_when_longer:
            beginning = Output(self.longer.output_ids[: len(self.output_ids)], "", "length")
            if found - {Symptom.UNEXPECTED} == {Symptom.LOOP, Symptom.CUT_OFF} and measures.is_looping(beginning):
                found.remove(Symptom.LOOP)  # it was a refrain or a table, and the limit fell inside it
            if {each.text.strip() for each in self.longer.outputs} == {each.text.strip() for each in self.outputs}:
                found.discard(Symptom.CUT_OFF)  # the text was whole, and only its end token was missing
        return frozenset(found)

    def count_failures(self, symptoms: Set[Symptom]) -> int:
        """Count the samples that have any of some symptoms, or another one that half of all samples have."""
        if Symptom.NAN in self.symptoms:  # it ends all the samples of its search
            return self.settings.samples or 1
        if self.settings.is_ranked_list:  # its texts are one draw together
            return int(bool(self.symptoms & {*symptoms, *NOT_CUT_OFF}))
        widespread = {symptom for symptom, count in self.measured.counts.items() if 2 * count >= len(self.outputs)}
        counted = {*symptoms, *(widespread - {Symptom.CUT_OFF})}
        return sum(bool(found & counted) for found in self.measured.by_output)

    @cached_property
    def _common_symptoms(self) -> set[Symptom]:
        shares = dict.fromkeys(Symptom, _TELLING_SHARE)
        shares |= dict.fromkeys([Symptom.UNEXPECTED, *OF_THE_LIST - {Symptom.REPEATS}], 0.0)
        if self.settings.is_ranked_list and self.outputs:
            shares |= dict.fromkeys(self.measured.by_output[0], 0.0)
        elif self.expected is not None and not self.measured.counts[Symptom.UNEXPECTED]:
            shares[Symptom.CUT_OFF] = 0.5  # samples differ in length, and those that are cut off have what was wanted
        return {each for each, count in self.measured.counts.items() if count >= shares[each] * len(self.outputs)}

    def outputs_with(self, symptom: Symptom) -> list[Output]:
        """List the outputs that have a symptom."""
        return [output for output, found in zip(self.outputs, self.measured.by_output, strict=True) if symptom in found]

    @property
    def higher_limit(self) -> Change:
        """The change that gives a text which was cut off room to end."""
        return Change(self.settings.limit, {"max_new_tokens": self.longer_limit})

    @property
    def longer_limit(self) -> int:
        assert self.branch is not None
        context, start = self.branch.setup.context, len(self.branch.record.prompt.start)
        room = MAX_STEPS if context is None else min(MAX_STEPS, context - start)
        return longer_limit(self.branch.plan.max_steps, room, self.should_end)

    @property
    def ends_when_longer(self) -> bool:
        """Whether the text ends by itself under a higher limit, without having looped."""
        return self.longer is not None and not self.longer.symptoms & {Symptom.CUT_OFF, Symptom.LOOP, Symptom.NAN}


def _is_stuck(record: Record) -> bool:
    """Whether a running search has been looping for so long that a rerun need not go on."""
    if record.shape.samples or not record.shape.by_depth or len(record.steps) % 8:
        return False
    loop = measures.find_loop(record.winner)
    return loop is not None and loop.rounds >= 4 and loop.rounds * loop.period >= _HOPELESS_LOOP


def _outputs_of(branch: Branch) -> list[Output]:
    """Read the outputs from a record. Of a search that was given up, the best live beam stands in for the result."""
    record, position = branch.record, len(branch.record.steps)
    if not record.complete:
        return list(_read_outputs(record, {record.winner: "length"}).values())
    results = record.hypotheses(record.returned(position)[: record.settings.result_count])
    # forced_eos_token_id puts an EOS at the limit, where the model did not end.
    forced_end = branch.plan.max_steps if record.settings.value("forced_eos_token_id") is not None else math.inf
    ends = {each.tokens: "length" if len(each.tokens) >= forced_end else each.finish_reason for each in results}
    outputs = _read_outputs(record, ends)
    return [outputs[result.tokens] for result in sorted(results, key=lambda result: -result.count)]


def _read_outputs(record: Record, ends: Mapping[tuple[int, ...], str | None]) -> dict[tuple[int, ...], Output]:
    """Read some texts, each of which is given with its finish reason."""
    paths = {tokens: record.tree.keys_along(record.root, tokens) for tokens in ends}
    keys = [key for path in paths.values() for key in path]
    own = dict(zip(keys, record.tree[keys]["log_prob"].tolist() if keys else [], strict=True))
    after_rules = dict(own)
    for step in record.steps:
        after_rules.update(step.entries[np.isin(step.entries["fate"], SURVIVING)][["key", "gain"]].tolist())
    return {
        tokens: Output(
            tokens,
            record.vocabulary.text(tokens),
            ends[tokens],
            tuple(own[key] for key in path),
            tuple(after_rules[key] for key in path),
        )
        for tokens, path in paths.items()
    }

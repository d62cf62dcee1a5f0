"""Apply logits processors one at a time, so that a change of score can be laid at a setting's door."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from beamviz.record.entries import NO_RULE, RULED_OUT
from beamviz.record.record import Steering
from beamviz.record.settings import Settings, describe_code

_SETTING_OF = {
    "SequenceBiasLogitsProcessor": "sequence_bias",
    "EncoderRepetitionPenaltyLogitsProcessor": "encoder_repetition_penalty",
    "RepetitionPenaltyLogitsProcessor": "repetition_penalty",
    "NoRepeatNGramLogitsProcessor": "no_repeat_ngram_size",
    "EncoderNoRepeatNGramLogitsProcessor": "encoder_no_repeat_ngram_size",
    "NoBadWordsLogitsProcessor": "bad_words_ids",
    "MinLengthLogitsProcessor": "min_length",
    "MinNewTokensLengthLogitsProcessor": "min_new_tokens",
    "PrefixConstrainedLogitsProcessor": "prefix_allowed_tokens_fn",
    "ForcedBOSTokenLogitsProcessor": "forced_bos_token_id",
    "ForcedEOSTokenLogitsProcessor": "forced_eos_token_id",
    "InfNanRemoveLogitsProcessor": "remove_invalid_values",
    "ExponentialDecayLengthPenalty": "exponential_decay_length_penalty",
    "SuppressTokensLogitsProcessor": "suppress_tokens",
    "SuppressTokensAtBeginLogitsProcessor": "begin_suppress_tokens",
    "TemperatureLogitsWarper": "temperature",
    "TopHLogitsWarper": "top_h",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
    "TypicalLogitsWarper": "typical_p",
    "EpsilonLogitsWarper": "epsilon_cutoff",
    "EtaLogitsWarper": "eta_cutoff",
    "WatermarkLogitsProcessor": "watermarking_config",
    "LogitNormalization": "renormalize_logits",
    "WhisperTimeStampLogitsProcessor": "return_timestamps",
}
_STATEFUL = ("SynthIDTextWatermarkLogitsProcessor", "UnbatchedClassifierFreeGuidanceLogitsProcessor")

Rule = Callable[[Tensor, Tensor], Tensor]


def name_processors(processors: Sequence[Any], settings: Settings) -> list[tuple[str, Rule]]:
    """Each processor with the setting that made it or, if it is the user's own, its class."""
    own = settings.logits_processor
    named: list[tuple[str, Rule]] = []
    for processor in processors:
        kind = type(processor).__name__
        if kind in _STATEFUL:
            raise ValueError(f"{kind} is not supported: it keeps state between steps, so it cannot be rewound.")
        if any(processor is other for other in own):
            named.append((describe_code(processor), _on_a_copy(processor)))
        # From min_new_tokens, generate also derives a min_length that does the very same.
        elif kind != "MinLengthLogitsProcessor" or not settings.min_new_tokens:
            named.append((_SETTING_OF.get(kind, kind), processor))
    return named


def _on_a_copy(processor: Rule) -> Rule:
    def apply(ids: Tensor, scores: Tensor) -> Tensor:
        result = processor(ids, scores.clone())  # users' processors often write in place
        if not isinstance(result, Tensor) or result.shape != scores.shape:
            raise ValueError(f"{describe_code(processor)} must return scores of shape {list(scores.shape)}.")
        return result.float()

    return apply


def _log_softmax(logits: Tensor) -> Tensor:
    """Like torch's, but a row with no possible token stays at -inf instead of turning into NaN."""
    return logits.log_softmax(-1).masked_fill_(logits.isneginf(), -torch.inf)


@dataclass(frozen=True)
class Scored:
    """Log-probabilities ``[n, vocab]`` from the model and after the rules, and every stage in between."""

    raw: Tensor
    scores: Tensor
    stages: list[Tensor]

    def trace(self, rows: Tensor, tokens: Tensor) -> Tensor:
        """``[2 + stages, m]``: the raw and final score of each token, then its value at each stage."""
        return torch.stack([scores[rows, tokens] for scores in (self.raw, self.scores, *self.stages)])


class Rules:
    """A search's rules in order: a fork's bans, the processors, and a fork's forced text, which overrides the rest.

    Parameters
    ----------
    on_logits
        Give the processors logits and normalise afterwards, as `generate` does with one beam.
    may_be_empty
        The model may rule out every token, as a hand-made table can.
    """

    def __init__(
        self,
        processors: list[tuple[str, Rule]],
        steering: Steering,
        prompt_length: int,
        on_logits: bool,
        may_be_empty: bool,
    ) -> None:
        self._steering, self._prompt_length = steering, prompt_length
        self._may_be_empty = may_be_empty
        self._chain = [("ban", self._ban)] * bool(steering.bans) + processors
        self._normalises = on_logits and bool(self._chain)
        self.names = (*(name for name, _ in self._chain), *[""] * self._normalises, *["force"] * bool(steering.force))

    def apply(self, ids: Tensor, logits: Tensor) -> Scored:
        """Score the next token of each row of `ids`."""
        logits = logits.float()
        raw = _log_softmax(logits) if self._may_be_empty else logits.log_softmax(-1)
        if not self.names:
            return Scored(raw, raw, [])
        return self.apply_to(ids, logits if self._normalises else raw, raw)

    def apply_to(self, ids: Tensor, start: Tensor, raw: Tensor) -> Scored:
        """Run the rules from given scores."""
        stages = [start]
        for _, rule in self._chain:
            stages.append(rule(ids, stages[-1]))
        if self._normalises:
            stages.append(_log_softmax(stages[-1]))
        if self._steering.force:
            stages.append(self._force(ids, stages[-1], raw))
        return Scored(raw, stages[-1], stages)

    def blame(self, trace: np.ndarray) -> np.ndarray:
        """For each column of a `Scored.trace`, the rule that banned the token, else the one that moved it most."""
        if not self.names:
            return np.full(trace.shape[1], NO_RULE)
        stages = trace[2:]
        out = stages <= RULED_OUT / 2
        moves = np.abs(np.diff(np.where(out, 0, stages), axis=0)) * ~(out[1:] | out[:-1])
        moves[np.array(self.names) == ""] = 0
        last_ban = len(out) - 1 - (~out)[::-1].argmax(0)  # rule i turns stage i into stage i + 1
        moved = np.where(moves.max(0) > 0, moves.argmax(0), NO_RULE)
        return np.where(out[-1], np.where(out.all(0), NO_RULE, last_ban), moved)

    def culprits(self, scored: Scored, rows: np.ndarray) -> list[str]:
        """The rules that removed any token of the chosen rows."""
        alive = [(stage > RULED_OUT / 2).sum(1).cpu().numpy()[rows].sum() for stage in scored.stages]
        return list(dict.fromkeys(name for i, name in enumerate(self.names) if alive[i + 1] < alive[i]))

    def _ban(self, ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.clone()
        for *before, token in self._steering.bans:
            if len(before) <= ids.shape[1]:
                follows = (ids[:, ids.shape[1] - len(before) :] == ids.new_tensor(before)).all(1)
                scores[:, token].masked_fill_(follows, -torch.inf)
        return scores

    def _force(self, ids: Tensor, scores: Tensor, raw: Tensor) -> Tensor:
        written = ids[:, self._prompt_length :]
        if written.shape[1] >= len(self._steering.force):
            return scores
        *before, token = self._steering.force[: written.shape[1] + 1]
        value = torch.where(scores[:, token] > RULED_OUT / 2, scores[:, token], raw[:, token])
        forced = torch.full_like(scores, -torch.inf)
        forced[:, token] = value.masked_fill((written != ids.new_tensor(before)).any(1), -torch.inf)
        return forced

"""The `Session` of a search on a server."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from beamviz.backends.protocol import Backend, Fingerprint, LazyLogits, Runner, SearchSetup, ServedPrompt, Session
from beamviz.backends.requests import Request, TextRequest
from beamviz.backends.server.api import no_server
from beamviz.backends.server.draws import ServerDraws
from beamviz.backends.server.prefixes import PrefixCache
from beamviz.backends.server.splitting import split, with_likelier_start
from beamviz.processors.chain import ProcessorSetup
from beamviz.processors.criteria import Criterion
from beamviz.record.entries import RULED_OUT, End
from beamviz.record.record import Execution, Prompt
from beamviz.record.settings import PENALTIES, SAMPLER_OFF, Settings
from beamviz.record.step import Hypothesis
from beamviz.record.vocabulary import Ids

_ROUNDING = 0.3  # how far two requests can differ on a log-probability


class ServerSession(Session, Runner):
    """Turns the top log-probabilities that a server lists into rows of logits. It is its own `Runner`."""

    draws: ServerDraws | None

    def __init__(
        self, backend: Backend, cache: PrefixCache, prompt: Prompt, settings: Settings, fingerprint: Fingerprint
    ) -> None:
        self.backend = backend
        self.fingerprint = fingerprint
        self.device = torch.device("cpu")
        self.logits_cache = None
        self._cache = cache
        self._prompt = prompt
        self._settings = settings
        api, eos, max_steps = cache.api, cache.vocabulary.eos, settings.value("max_new_tokens")
        if settings.num_beams > 1 and cache.connection is None:
            raise no_server()
        # Like generate, a step takes enough candidates that num_beams go on even if every end token is among them.
        needed = settings.num_beams * max(2, 1 + len(eos))
        if settings.num_beams > 1 and needed > api.top_logprobs:
            raise ValueError(
                f"num_beams={settings.num_beams} needs the top {needed} tokens after each beam, and {api.kind} gives "
                f"{api.top_logprobs}. Use at most {api.top_logprobs * settings.num_beams // needed} beams."
            )
        self.draws = ServerDraws(cache, prompt, settings, max_steps) if settings.num_beams == 1 else None
        # One criterion for each reason, since the record tells why a text ended.
        criteria = [self._criterion(end) for end in (End.EOS, End.STOP_STRING, End.LENGTH)]
        processors = ProcessorSetup([], criteria, len(prompt.start), shows_scores=False, is_normalized=True)
        self.setup = SearchSetup(prompt, processors, max_steps, eos, eos[0], cache.vocabulary.size, None, True)
        reason = f"{api.kind} gives the log-probabilities of the top {api.top_logprobs} tokens"
        address = "a log" if cache.connection is None else cache.connection.address
        self.execution = Execution("server", reason, api.model, address, "unknown")

    @property
    def runner(self) -> Runner:
        return self

    def next_logits(self, request: Request) -> Tensor:
        prefixes = self._prefixes(request)
        self._cache.fetch(prefixes)
        rows = [tokens for _, tokens in prefixes] if isinstance(request, TextRequest) else request.tokens.tolist()
        table = torch.full((len(rows), self.setup.vocab_size), -torch.inf)
        for row, tokens in zip(table, rows, strict=True):
            top = self._cache.after(self._prompt, tuple(tokens)).top
            row[list(top)] = torch.tensor(list(top.values()))
        return table

    def run_batch(self, batch: Sequence[tuple["ServerSession", Request]]) -> Sequence[LazyLogits]:
        self._cache.fetch(prefix for session, request in batch for prefix in session._prefixes(request))
        return super().run_batch(batch)

    def _prefixes(self, request: Request) -> list[tuple[Prompt, Ids]]:
        """List the prefixes that a request needs. A filler row, such as a finished sample, needs none."""
        rows = [tuple(row) for row in request.tokens.tolist()]
        if isinstance(request, TextRequest):
            rows = [rows[0][: len(rows[0]) - unused] for unused in reversed(range(request.count))]
        elif (sums := request.device_batch.arrays.get("sums")) is not None:
            rows = [row for row, total in zip(rows, sums, strict=True) if total > RULED_OUT / 2]
        return [(self._prompt, row) for row in rows]

    def log_prob_beyond_top(self, before: Ids, token: int) -> float | None:
        return self._cache.log_prob(self._prompt, before, token)

    def split(self, before: Ids, text: str, *, may_add_space: bool = False) -> Ids:
        if may_add_space:
            text = with_likelier_start(self._cache, self._prompt, text)
        return split(self._cache, self._prompt, before, text)

    def batch_key(self, request: Request) -> Hashable:
        return self._cache

    def release(self) -> None:
        """The answers are small and cost requests, so they are kept."""

    def served_prompt(self) -> ServedPrompt:
        api, prompt = self._cache.api, self._prompt
        length = self._cache.prompt_length(prompt)
        is_shown = api.shows_template or not prompt.messages
        return ServedPrompt(
            text=prompt.text if is_shown else None,
            ids=prompt.start if api.vocab_size is not None else None,
            length=length,
            context=api.context(),
            dropped_messages=_count_dropped_turns(prompt) if is_shown else 0,
            applies_temperature_last=api.applies_temperature_last,
        )

    def notices(self) -> list[str]:
        api, settings = self._cache.api, self._settings
        if api.defaults is None and settings.do_sample:
            return ["The server does not tell its defaults, so settings lists only the values that were given."]
        left_out = {name: (api.defaults or {}).get(name, SAMPLER_OFF[name]) for name in PENALTIES}
        return [
            f"{api.kind} applies {name}={value} by default, even at temperature 0, and this search does not. To see "
            f"what the server would write, pass {name}={value} and num_beams=1."
            for name, value in left_out.items()
            if value != SAMPLER_OFF[name] and name not in settings
        ]

    def result_notice(self, best: Hypothesis) -> str | None:
        if step := self._step_against_the_scores(best.tokens):
            return (
                f"At step {step} the server did not take its likeliest token, although nothing is sampled. It may "
                "apply a penalty by default that it does not report."
            )
        if self._cache.api.vocab_size is not None:
            return None
        served = self.served_prompt()
        if served.is_cut:
            return f"The server cut the prompt to fit its context of {served.context:,} tokens. See diagnose()."
        for length in range(1, len(best.tokens)):
            if self._cache.after(self._prompt, best.tokens[:length]).was_split_otherwise:
                return (
                    f"{self._cache.api.kind} takes text, and at step {length + 1} it split that text into other "
                    "tokens than the search wrote. The probabilities from there on are for its own split."
                )
        return None

    def _step_against_the_scores(self, tokens: Ids) -> int | None:
        if self.draws is None or not self.draws.is_plain or self._settings.do_sample:
            return None
        for length, token in enumerate(tokens):
            top = self._cache.after(self._prompt, tokens[:length]).top
            if (
                token in top
                and max(top.values()) - top[token] > _ROUNDING
                and self.draws.has_drawn(tokens[: length + 1])
            ):
                return length + 1
        return None

    def _criterion(self, end: End) -> Criterion:
        def is_met(ids: Tensor, scores: None) -> Tensor:
            rows = ids[:, len(self._prompt.start) :].tolist()
            return torch.tensor([self._end_of(tuple(row)) == end for row in rows], dtype=torch.bool)

        return Criterion(end, is_met)

    def _end_of(self, tokens: Ids) -> End:
        if tokens[-1] in self.setup.eos:
            return End.EOS
        for stop in self._settings.stops:
            *before, last = map(self._cache.vocabulary.piece, tokens[-len(stop.encode()) :])
            if (b"".join(before) + last).count(stop.encode()) > b"".join(before).count(stop.encode()):
                return End.STOP_STRING
        if self.draws is not None and tokens in self.draws.ends:
            return self.draws.ends[tokens]
        return End.LENGTH if len(tokens) >= self.setup.max_steps else End.NONE


def _count_dropped_turns(prompt: Prompt) -> int:
    """A server drops whole turns from the start of a chat that does not fit, and never the system message.

    The turns are looked for from the last to the first, since a short one such as "Hi" may recur in a later one.
    """
    turns = [each["content"].strip()[:200] for each in prompt.messages or () if each["role"] in ("user", "assistant")]
    first_found, end = 0, len(prompt.text)
    for index, text in reversed(list(enumerate(turns))):
        if text and (position := prompt.text.rfind(text, 0, end)) >= 0:
            first_found, end = index, position
    return first_found if any(turns[:first_found]) else 0

"""Search the rows of an audit, and turn each into an entry for the journal.

A row is searched once for each *point*: a combination of a width and one setting of the grid.
"""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

import torch

from beamviz.analysis.why_not.explain import first_verdict, why_not
from beamviz.analysis.why_not.verdicts import score_with_beams
from beamviz.auditing.journal import all_results, output_fields, returned_texts
from beamviz.auditing.matching import CONTAINS, Match
from beamviz.auditing.readers.rows import AuditRow, Source
from beamviz.auditing.remedies import try_remedy
from beamviz.backends.hf.tree_attention.tuning import repeatable_kernels
from beamviz.backends.idle_settings import notices
from beamviz.backends.protocol import Backend, Fingerprint
from beamviz.backends.user_call import PromptInput, is_chat
from beamviz.processors.stateful.snapshots import ActiveSnapshots, take_snapshots
from beamviz.record.archive import encode_value
from beamviz.record.record import Record
from beamviz.record.settings import Settings
from beamviz.render.sentences.why_not import explanation
from beamviz.search import Branch, Task, gather, run
from beamviz.strategies import Plan
from beamviz.strategies.choice import choose
from beamviz.strategies.exact import NOT_PROVED

EXPLAINED = ("verdict", "step", "token", "rank", "margin", "rule", "score", "best_score", "probability", "outcome")
FIELDS = (
    "num_beams",
    *EXPLAINED,
    "output",
    "output_length",
    "output_score",
    "explanation",
    "error",
    "setting",
    "close_call",
    "cause",
    "tried_keywords",
    "gain",
    "samples",
    "special_tokens",
    "result_rank",
)
_CHATS_TRIED = 32  # if the chat template refuses so many rows at the start, it is taken to refuse them all
_NEAR_TIE = 1e-5  # between final scores


def shared_settings(backend: Backend, settings: dict[str, Any]) -> Settings:
    """Resolve the settings that all points share, leaving out the user's ``num_return_sequences``.

    Whether that value is allowed depends on the width and on ``do_sample``, which a point may change.
    """
    keywords = dict(settings)
    if keywords.get("num_return_sequences") is not None:
        del keywords["num_return_sequences"]
    return backend.resolve_settings(keywords)


@dataclass(frozen=True)
class Job:
    """The model and the settings with which every row of an audit is searched.

    `prefix`, `complete`, `settings`, `chat`, `match` and `exact` are as in `audit`. `grid` holds the keywords of each
    combination to try, and `template_keywords` are as in `Prompt`.
    """

    backend: Backend
    prefix: str
    widths: tuple[int, ...]
    complete: bool | None
    settings: dict[str, Any]
    grid: tuple[dict[str, Any], ...] = ({},)
    chat: bool = False
    template_keywords: dict[str, Any] = field(default_factory=dict)
    match: Match | None = None
    exact: bool = False

    @cached_property
    def points(self) -> list[dict[str, Any]]:
        """The keywords that differ between a row's searches, in the order of its results."""
        return [{"num_beams": width} | point for point in self.grid for width in self.widths]

    @cached_property
    def _active_snapshots(self) -> ActiveSnapshots:
        """Snapshots of the user's processors from before the first row, so that every row starts from one state."""
        snapshots: ActiveSnapshots = {}
        for point in self.points:
            snapshots = {**snapshots, **take_snapshots(self._resolve(point), snapshots, {}, 0)}
        return snapshots

    @cached_property
    def is_chat_model(self) -> bool:
        """Whether the model was tuned to chat, or is being used as if it was."""
        template = self.backend.chat_template
        eos = self._resolve(self.points[0]).eos
        return self.chat or (template is not None and template.is_for_chat(self.backend.name, eos))

    def _resolve(self, point: dict[str, Any]) -> Settings:
        return self.backend.resolve_settings(self._keywords(point))

    def _keywords(self, point: dict[str, Any]) -> dict[str, Any]:
        """Give all the keywords of a point. A width below the length of a ranked list returns a shorter list."""
        keywords = self.settings | point
        is_too_narrow = keywords["num_beams"] < (keywords.get("num_return_sequences") or 1) <= self.widths[-1]
        if is_too_narrow and not shared_settings(self.backend, keywords).is_plain_sampling:
            keywords["num_return_sequences"] = keywords["num_beams"]
        return keywords

    @cached_property
    def list_length(self) -> int | None:
        """The k of hit@k. It is None if the rows are not ranked: they have one text each, or independent samples."""
        settings = self._resolve(self.points[len(self.widths) - 1])
        return settings.result_count if settings.is_ranked_list or self.exact else None

    @property
    def _exact_point(self) -> dict[str, Any]:
        return self.points[len(self.widths) - 1] | {"strategy": "exact"}

    def check(self) -> list[str]:
        """Refuse settings that would fail for every row, and return the notices that hold for every search."""
        if self.backend.capabilities.is_audio and (self.chat or self.template_keywords):
            name = "chat" if self.chat else self._template_argument
            raise ValueError(f"{name} is for a chat model, and {self.backend.name} takes audio.")
        notices_by_point = []
        for point in [*self.points, *([self._exact_point] if self.exact else [])]:
            settings = self._resolve(point)
            # Choosing a strategy checks its settings. There is no prompt yet, so most of this plan is a placeholder.
            plan = Plan(
                width=settings.num_beams,
                max_steps=1,
                limit="",
                length_penalty=1.0,
                early_stopping=False,
                do_sample=settings.do_sample,
                eos=(),
                pad=None,
                prompt=(),
            )
            choose(settings, plan, self.backend.vocabulary)
            notices_by_point.append(notices(settings))
        return [notice for notice in notices_by_point[0] if all(notice in others for others in notices_by_point)]

    def check_chats(self, rows: Iterable[AuditRow]) -> list[str]:
        """Refuse a chat set-up that would fail for every row, and return the notices about the template's keywords."""
        chats = (row for row in rows if not row.problem and (self.chat or is_chat(row.source)))
        errors = []
        for row in islice(chats, _CHATS_TRIED):
            try:
                return self._template_notices(self._prompt(row.source))
            except ValueError as error:
                errors.append(f"Row {row.index}: {error}")
        if errors and (self.chat or not self.backend.chat_template):
            raise ValueError(errors[0])
        if self.template_keywords and not errors and not self.chat:
            raise ValueError(self._needs_messages)
        return []

    def _template_notices(self, given: PromptInput) -> list[str]:
        settings = self._resolve(self.points[0])
        prompt = self.backend.read_prompt(given, settings)
        ignored = [f"{name!r} in chat_template_kwargs" for name in prompt.ignored_keywords]
        if self.template_keywords.get("tools"):
            without_tools = PromptInput(given.prompt, template_keywords=self._other_template_keywords)
            if self.backend.read_prompt(without_tools, settings).text == prompt.text:
                ignored.append("tools")
        return [f"The chat template ignores {name}, so the prompts are the same without that." for name in ignored]

    @property
    def _other_template_keywords(self) -> dict[str, Any]:
        return {name: value for name, value in sorted(self.template_keywords.items()) if name != "tools"}

    @property
    def _template_argument(self) -> str:
        return "tools" if "tools" in self.template_keywords else "chat_template_kwargs"

    @property
    def _needs_messages(self) -> str:
        name = self._template_argument
        return f"{name} is for the chat template, so give messages as sources, or pass chat=True (--chat)."

    def describe(self) -> dict[str, Any]:
        """Describe the audit for the journal's header. An audit resumes only if all of this is the same."""
        shared = shared_settings(self.backend, self.settings | {"num_beams": self.widths[0]})
        effective = {name: shared.value(name) for name in shared if name != "num_beams"}
        if returns := self.settings.get("num_return_sequences"):
            effective["num_return_sequences"] = int(returns)
        grid = [{name: encode_value(value) for name, value in point.items()} for point in self.grid if point]
        return {
            "model": self.backend.name,
            **self.backend.identity(),
            "prefix": self.prefix,
            "chat": self.chat or None,
            "tools": encode_value(self.template_keywords.get("tools")),
            "chat_template_kwargs": encode_value(self._other_template_keywords or None),
            "num_beams": self.widths,
            "complete": self.complete,
            "match": self.match.identity if self.match else None,
            "grid": grid or None,
            "exact": self.exact or None,
            "settings": {name: encode_value(effective[name]) for name in sorted(effective)},
        }

    # With repeatable kernels, a row has the same result on any rank, in any run, and when it is opened again.
    @repeatable_kernels()
    def open(self, source: Source, point: dict[str, Any], fingerprint: Fingerprint | None = None) -> Branch:
        """Make the search for one source, with the keywords of `point`."""
        given = self._prompt(source)
        return Branch.create(self.backend, given, self._keywords(point), self._active_snapshots, fingerprint)

    def _prompt(self, source: Source) -> PromptInput:
        if self.backend.capabilities.is_audio:
            return PromptInput(audio=source)
        if isinstance(source, str):
            source = self._as_message(source) if self.chat else self.prefix + source
        elif self.prefix:
            raise ValueError(f"A prefix cannot be put before {'chat messages' if is_chat(source) else 'token ids'}.")
        elif self.chat and not is_chat(source):
            raise ValueError("chat=True sends a text as a user's message, and this source is token ids.")
        if is_chat(source):
            return PromptInput(source, template_keywords=self.template_keywords)
        if self.template_keywords:
            raise ValueError(self._needs_messages)
        return PromptInput(source)

    def _as_message(self, text: str) -> Source:
        template = self.backend.chat_template
        if template and template.was_applied_to(text) and text.rstrip().endswith(template.ending_with.rstrip()):
            raise ValueError("The source has been through the chat template already; drop chat=True (--chat).")
        return [{"role": "user", "content": self.prefix + text}]

    def run(self, rows: list[AuditRow], deliver: Callable[[dict[str, Any]], None]) -> None:
        """Search some rows as one batch, and pass their journal entries to `deliver`.

        The entries are delivered in order, each as soon as it and all before it are finished.
        """
        fingerprint = self.backend.take_fingerprint()
        waiting: deque[dict[str, Any]] = deque()  # the entries that have not been delivered

        async def task(row: AuditRow, result: dict[str, Any], judge: Callable[[], Task[dict[str, Any]]]) -> None:
            try:
                result |= {"verdict": "error", "error": row.problem} if row.problem else await judge()
            except (ValueError, TypeError, LookupError, torch.OutOfMemoryError) as error:
                result |= {"verdict": "error", "error": f"Row {row.index}: {error}"}
            while waiting and all(each["verdict"] for each in all_results(waiting[0])):
                deliver(waiting.popleft())

        def tasks() -> Iterator[Task[None]]:
            for row in rows:
                results = [
                    dict.fromkeys(FIELDS) | {"num_beams": point["num_beams"], "setting": index // len(self.widths)}
                    for index, point in enumerate(self.points)
                ]
                entry: dict[str, Any] = {
                    "row": row.index,
                    "source": row.source,
                    "reference": row.reference,
                    "results": results,
                }
                judges = [functools.partial(self._judge, row, point, fingerprint) for point in self.points]
                if self.exact:
                    entry["exact"] = dict.fromkeys(("verdict", "error", "result_rank", "is_proved"))
                    judges.append(functools.partial(self._judge_exactly, row, fingerprint))
                waiting.append(entry)
                yield from map(functools.partial(task, row), all_results(entry), judges)

        run(gather(tasks()))

    async def _judge(self, row: AuditRow, point: dict[str, Any], fingerprint: Fingerprint) -> dict[str, Any]:
        """Run one search of a row, ask why not the reference unless it matches, and return the fields of the result."""
        branch = await self._finished(row, point, fingerprint)
        record = branch.record
        if rank := self.matching_rank(record, row.reference):
            assert self.match is not None
            total = len(returned_texts(record))
            noun = "Sample" if record.settings.do_sample or record.settings.strategy == "stochastic" else "Result"
            subject = "The output" if total == 1 else f"{noun} {rank} of {total}"
            result: dict[str, Any] = {"verdict": "found", "explanation": f"{subject} {self.match.phrase}."}
            result["result_rank"] = rank
        else:
            result = await self._explain(branch, row.reference)
        result |= output_fields(record) | {"close_call": _is_close_call(record, result)}
        if record.settings.is_greedy and branch.chain.names and len(self.widths) > 1 and record.outputs():
            result["output_score"] = await score_with_beams(branch, record.winner)  # the widths are compared by it
        return result

    async def _judge_exactly(self, row: AuditRow, fingerprint: Fingerprint) -> dict[str, Any]:
        """Find where a row's reference stands among the true best texts."""
        branch = await self._finished(row, self._exact_point, fingerprint)
        rank = self.matching_rank(branch.record, row.reference)
        if rank is None and not self.has_own_test:
            rank = (await first_verdict(branch, row.reference, self.complete)).answer.result_rank
        is_proved = not str(branch.record.steps[-1].stop_reason).startswith(NOT_PROVED)
        return {"verdict": "found" if rank else "not found", "result_rank": rank, "is_proved": is_proved}

    async def _finished(self, row: AuditRow, point: dict[str, Any], fingerprint: Fingerprint) -> Branch:
        branch = self.open(row.source, point, fingerprint)
        await branch.finish()
        branch.require_valid_scores()
        return branch

    async def _explain(self, branch: Branch, reference: str | list[int]) -> dict[str, Any]:
        evidence = await why_not(branch, reference, self.complete)
        if self.has_own_test and evidence.answer.verdict == "found":
            # The output begins with the reference and still fails the test, so ask why it did not end there.
            evidence = await why_not(branch, reference, True)
            if evidence.answer.verdict == "found":
                raise ValueError("The output is the reference, but match rejects it, so there is no miss to explain.")
        answer = explanation(branch.record, branch.plan, evidence)
        result = {name: getattr(answer, name) for name in (*EXPLAINED, "result_rank")} | {"explanation": str(answer)}
        return result | await try_remedy(branch, evidence, self._test_for(reference))

    @property
    def has_own_test(self) -> bool:
        """Whether `match` is a pattern or a function, which may reject an output that begins with its reference."""
        return self.match is not None and self.match is not CONTAINS

    def matching_rank(self, record: Record, reference: str | list[int]) -> int | None:
        """Tell which output of a finished search is the first to pass `match`, if there is one and any does."""
        if (matches := self._test_for(reference)) is None:
            return None
        return next((rank for rank, output in enumerate(returned_texts(record), 1) if matches(output.text)), None)

    def _test_for(self, reference: str | list[int]) -> Callable[[str], bool] | None:
        if self.match is None:
            return None
        accepts = self.match.accepts
        text = reference if isinstance(reference, str) else self.backend.vocabulary.text(reference)
        return lambda output: accepts(output.strip(), text.strip())


def _is_close_call(record: Record, result: dict[str, Any]) -> bool:
    """Whether rounding could have decided a cut, the best output or the verdict."""
    scores = record.returned(len(record.steps))["final"][: record.settings.returns].tolist()
    gaps = [scores[0] - score for score in scores[1:2]]
    if result["verdict"] != "found" and result["score"] is not None and (last := record.score_to_beat()) is not None:
        gaps.append(result["score"] - last)
    return any(abs(gap) < _NEAR_TIE for gap in gaps) or any(step.close_call for step in record.steps)

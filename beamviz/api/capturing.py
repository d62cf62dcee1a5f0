"""`capture`, and the searches that are built from the calls that it records."""

import threading
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, cast

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.investigate import without_reruns
from beamviz.analysis.diagnose.symptoms import Output
from beamviz.answers.line import Line
from beamviz.api.diagnosis import findings_of
from beamviz.api.run_source import RunSource
from beamviz.api.runs import Runs
from beamviz.api.search import NoticeWarning, Search
from beamviz.api.served_runs import CapturedServers, case_of_reply, line_of, open_captured, open_without_server
from beamviz.backends.hf.backend import TransformersBackend
from beamviz.backends.hf.loaded_model import LoadedModel
from beamviz.backends.hf.loading import load_model, own_tokenizer
from beamviz.backends.protocol import Fingerprint
from beamviz.backends.server.server import Server, checked_limit
from beamviz.backends.user_call import PromptInput
from beamviz.capturing.call import CapturedCall
from beamviz.capturing.openai_calls import ServedCall
from beamviz.capturing.patch import CallLog, capturing_into
from beamviz.capturing.rows import CapturedRow, batch_size
from beamviz.capturing.stacks import dropped_by_program
from beamviz.experiments import Call
from beamviz.record.archive import encode_value
from beamviz.record.settings import Settings, check_values
from beamviz.search import Branch, RerunFailed, run
from beamviz.search.captured_steps import add_captured_steps


class CapturedRows(RunSource):
    """The rows of the calls in a log. `tokenizer` serves the calls that have none of their own.

    Of a row that has been released, only its `Line` is left.
    """

    def __init__(self, log: CallLog, tokenizer: Any, max_requests: int | None) -> None:
        self._log = log
        self._tokenizer = tokenizer
        self._rows: list[CapturedRow | ServedCall | Line] = []
        self._servers = CapturedServers(max_requests)
        self._loaded_models: dict[tuple[int, int], LoadedModel] = {}

    def __len__(self) -> int:
        return len(self._current_rows())

    def _current_rows(self) -> list[CapturedRow | ServedCall | Line]:
        """List the rows of all the calls so far. More calls may follow, if the ``with`` block is still open."""
        while self._log.calls:
            call = self._log.calls.popleft()
            if isinstance(call, ServedCall):
                self._rows.append(call)
            else:
                self._rows += [CapturedRow(call, index) for index in range(batch_size(call))]
        return self._rows

    def notices(self) -> tuple[str, ...]:
        sentences = []
        for reason, times in self._log.missed.items():
            how_often = f" ({times} times)" if times > 1 else ""
            sentences.append(f"A call was not captured{how_often}. {reason}")
        return tuple(sentences)

    def missed_calls(self) -> int:
        return self._log.missed.total()

    def is_served(self, index: int) -> bool:
        return isinstance(self._rows[index], ServedCall)

    def server(self, index: int) -> Server | None:
        row = self._rows[index]
        with suppress(TypeError):  # a subclass of the client cannot be copied, which taking the row reports
            return self._servers.of(row) if isinstance(row, ServedCall) else None
        return None

    def case(self, index: int) -> Case:
        row = self._rows[index]
        if isinstance(row, ServedCall):
            return case_of_reply(row)
        assert isinstance(row, CapturedRow)
        return _case_of_output(self._loaded_model(row.call), row, model_has_changed=True)

    def open_without_server(self, index: int) -> Search:
        return open_without_server(cast(ServedCall, self._rows[index]), "To ask its server, take the run first.")

    def rows_of_dropped_models(self) -> list[int]:
        """List the rows whose model the user's program no longer holds."""
        calls = {index: row.call for index, row in enumerate(self._current_rows()) if isinstance(row, CapturedRow)}
        dropped = dropped_by_program({call.model for call in calls.values()}) if calls else []
        return [index for index, call in calls.items() if call.model in dropped]

    def release(self, lines: Mapping[int, Line]) -> None:
        """Put lines in the place of some rows, and so let go of their models."""
        for index, line in lines.items():
            self._rows[index] = line
        in_use = {row.call.fingerprint for row in self._rows if isinstance(row, CapturedRow) and not row.call.problem}
        self._log.fingerprints = {key: each for key, each in self._log.fingerprints.items() if each in in_use}
        self._loaded_models.clear()

    def _loaded_model(self, call: CapturedCall) -> LoadedModel:
        if call.thread is not threading.current_thread():
            call.over.wait()  # a streamer ends just before its call returns
        tokenizer = self._tokenizer if call.tokenizer is None else call.tokenizer
        if (key := (id(call.model), id(tokenizer))) not in self._loaded_models:
            if tokenizer is None and call.name:
                tokenizer = own_tokenizer(call.name, call.model.config, {})
            self._loaded_models[key] = replace(load_model(call.model, tokenizer), presets={})
        return self._loaded_models[key]

    def open(self, index: int) -> Search:
        row = self._rows[index]
        if isinstance(row, ServedCall):
            return open_captured(row, self._servers.of(row))
        assert isinstance(row, CapturedRow)
        loaded = self._loaded_model(row.call)
        source, keywords = row.search_arguments(loaded)
        # A limit stays with the keywords, since a pipeline's gives way to one of those.
        defaults = row.call.pipeline_defaults - {"max_new_tokens" if "max_length" in keywords else ""}
        presets = check_values({name: keywords.pop(name) for name in list(keywords) if name in defaults})
        backend, fingerprint = TransformersBackend(replace(loaded, presets=presets)), row.call.fingerprint
        # The steps are made from the call's own scores where that can be done. Otherwise the model runs the row again.
        branch, scores = None, row.scores()
        if scores and source.captured and (not row.is_better_replayed() or fingerprint.change()):
            with_scores = replace(source, captured=replace(source.captured, scores=scores))
            branch = Branch.create(backend, with_scores, keywords, row.active_snapshots(keywords), fingerprint)
            if not add_captured_steps(branch, scores):
                branch = None
        if branch is None:
            if change := fingerprint.change():
                raise ValueError(f"The model has changed since the call: {change}. Change it back, and look again.")
            branch = _replayed(
                source,
                lambda given: Branch.create(backend, given, keywords, row.active_snapshots(keywords), fingerprint),
            )
        for notice in row.notices():
            branch.record.notice(notice)
        branch.seek(len(branch.record.steps))
        return Search._around(branch, [])

    def lines(self) -> list[Line]:
        rows = self._current_rows()
        fingerprints = {row.call.fingerprint for row in rows if isinstance(row, CapturedRow) and not row.call.problem}
        changed = {fingerprint for fingerprint in fingerprints if fingerprint.change(thorough=False)}
        return [self._line(row, changed) for row in rows]

    def _line(self, row: CapturedRow | ServedCall | Line, changed: Collection[Fingerprint]) -> Line:
        if not isinstance(row, CapturedRow):
            return row if isinstance(row, Line) else line_of(row)
        loaded, problem = self._loaded_model(row.call), None
        try:
            row.search_arguments(loaded)
        except ValueError as error:
            problem = str(error)
        outputs = [row.trimmed(output) for output in row.outputs()]
        texts = tuple(map(loaded.vocabulary.text, outputs))
        flags: tuple[str, ...] = ()
        if outputs and not problem:
            with suppress(ValueError):  # taking the row says why
                case = _case_of_output(loaded, row, model_has_changed=row.call.fingerprint in changed)
                flags = tuple(dict.fromkeys(finding.kind for finding in findings_of(without_reruns(case), None)))
        return Line(
            row.prompt(loaded),
            texts[0] if texts else None,
            len(outputs),
            problem,
            tuple(row.notices()),
            flags,
            spelled=loaded.vocabulary.spell(outputs[0]) if texts and not texts[0] else "",
            location=row.call.location,
            whole_prompt=row.whole_prompt(loaded),
            received=texts,
            settings={name: encode_value(value) for name, value in row.settings().items()},
        )


def _replayed(source: PromptInput, create: Callable[[PromptInput], Branch]) -> Branch:
    """Have the model follow a captured row, without any filler rows among its outputs.

    `generate` does not mark those, and no search can follow them. They are the rows that are left over if the search,
    run by itself, finds just the first ones.
    """
    branch = create(source).run_to_end()
    record, captured = branch.record, source.captured
    if captured is None or record.departs_at is None or not record.settings.is_ranked_list:
        return branch
    try:
        alone = run(Call(branch).rerun([], exact=True)).record.outputs()
    except RerunFailed:
        return branch
    rows = captured.sequences[: len(alone), len(record.prompt.start) :].tolist()
    are_the_first = all(any(tuple(row[: len(tokens)]) == tokens for row in rows) for tokens in alone)
    if not are_the_first or len(alone) in (0, len(captured.sequences)):
        return branch
    return create(replace(source, captured=replace(captured, filler=len(captured.sequences) - len(alone)))).run_to_end()


def _case_of_output(loaded: LoadedModel, row: CapturedRow, *, model_has_changed: bool) -> Case:
    """Make the case of a row's prompt and first output, for the checks that need no search."""
    source, keywords = row.search_arguments(loaded)
    if source.captured is None:
        raise ValueError("The call returned nothing.")
    try:
        backend = TransformersBackend(loaded)
        settings = backend.resolve_settings(keywords)
        prompt = backend.read_prompt(source, settings)
    except TypeError as error:
        raise ValueError(str(error)) from error
    padded = row.outputs()[0]
    output = row.trimmed(padded)
    prompt_length = source.captured.sequences.shape[1] - len(padded)
    written = Output(tuple(output), loaded.vocabulary.text(output), _finish_reason(output, prompt_length, settings))
    return Case(backend, prompt, settings, [written], model_has_changed=model_has_changed)


def _finish_reason(output: Sequence[int], prompt_length: int, settings: Settings) -> str:
    """Tell why an output ended, from its tokens and the settings alone."""
    limit = settings.max_new_tokens or (settings.max_length or 0) - prompt_length
    is_at_limit = len(output) >= limit
    is_forced_end = is_at_limit and settings.value("forced_eos_token_id") is not None
    if output and output[-1] in settings.eos and not is_forced_end:
        return "eos"
    if settings.stop_strings or settings.value("stopping_criteria"):
        return "stopping_criteria"  # only a search can tell whether the limit came first
    return "length" if is_at_limit else "stopping_criteria"


@contextmanager
def capture(tokenizer: Any = None, max_requests: int | None = None) -> Iterator[Runs]:
    """Record every `generate` or `pipeline` call in a ``with`` block, and give a `Search` for each of its prompts.

    Completion requests that the ``openai`` client sends are recorded too. beamviz contacts the server of such a request
    only when its run is taken from the list, or for a report.

    The calls return what they would have, and draw the same random numbers. Calls from threads that start inside the
    block are included. If a prompt is rendered with ``tools`` inside the block, its search knows them. Afterwards
    nothing stays patched.

    Parameters
    ----------
    tokenizer
        For calls that have none of their own. By default it is loaded by the model's name.
    max_requests
        The most requests that beamviz may add to each server that was called. Without it, beamviz has only a
        self-hosted server generate anything, in up to 2,000 requests.
    """
    log = CallLog()
    runs = Runs(CapturedRows(log, tokenizer, None if max_requests is None else checked_limit(max_requests)))
    with capturing_into(log):
        yield runs
    for notice in runs.notices:
        warnings.warn(notice, NoticeWarning, stacklevel=3)

"""The runs of calls to a server, whether they were captured or logged, and `read_log`."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.symptoms import Output
from beamviz.answers.line import Line
from beamviz.api.logged_text import follow_locally
from beamviz.api.run_source import NOT_FOLLOWED, NotAllowed, RunSource
from beamviz.api.runs import Runs
from beamviz.api.search import Path, Search
from beamviz.backends.loading import load_backend
from beamviz.backends.protocol import Backend
from beamviz.backends.server.api import ServerApi
from beamviz.backends.server.backend import ServerBackend
from beamviz.backends.server.completion import LOST_BYTE, Completion
from beamviz.backends.server.connection import RequestCount, address_of
from beamviz.backends.server.endings import GUESSED_ENDING
from beamviz.backends.server.prefixes import PrefixCache
from beamviz.backends.server.server import Server, captured_server
from beamviz.backends.server.session import ServerSession
from beamviz.backends.server.vocabulary import ServedVocabulary
from beamviz.capturing.openai_calls import ServedCall
from beamviz.capturing.openai_logs import read_calls
from beamviz.capturing.openai_requests import (
    has_ignored_stop,
    read_completions,
    read_limit,
    read_prompt,
    read_received,
    read_settings,
    split_request,
)
from beamviz.record.archive import encode_value
from beamviz.record.record import Prompt
from beamviz.search import Branch
from beamviz.search.phrases import ignored_field_words
from beamviz.text.words import quote

#: Where a reply has no tokens, pieces of about their length stand in: up to four letters, or one CJK character.
_PIECE = re.compile(r"\s*[^\W\u2e80-\ud7ff]{1,4}|\s*\S|\s+")
_NO_LOG_PROBS = "Its response has no log-probabilities."


def line_of(call: ServedCall) -> Line:
    """Describe a call for the table of runs. This makes no request."""
    prompt, received, output, problem = "", [], None, None
    try:
        with suppress(ValueError):
            received = read_received(call.whole_reply())
            output = received[0].answer
        given = read_prompt(call.request).prompt
        prompt = str(given[-1].get("content") or "") if "messages" in call.request else str(given)
        completions = read_completions(call.whole_reply())
        output = completions[0].text or output
        # Whether repeat_penalty can be repeated depends on the kind of server, which is not known yet.
        read_settings(call.request | {"repeat_penalty": None}, len(completions))
        read_limit(call.request, completions)
    except (ValueError, TypeError) as error:
        problem = str(error)
    whole_prompt, settings = split_request(call.request)
    return Line(
        prompt,
        output,
        len(received),
        problem,
        call.notices,
        flags=("cut_off",) if received and received[0].is_cut_off else (),
        location=call.location,
        whole_prompt=whole_prompt,
        received=tuple(choice.answer for choice in received),
        reasoning=tuple(choice.reasoning for choice in received),
        settings={name: encode_value(value) for name, value in settings.items()},
    )


def case_of_reply(call: ServedCall) -> Case:
    """Make the case of what the caller received, which needs no request. Raise `ValueError` if there is no reply."""
    backend = ServerBackend(_without_server(call))
    outputs = []
    for choice in read_received(call.whole_reply()):
        pieces = [piece.encode(errors="replace") for piece in _PIECE.findall(choice.answer)]
        tokens = tuple(backend.vocabulary.made_up_id(piece, piece) for piece in pieces)
        outputs.append(Output(tokens, choice.answer, "length" if choice.is_cut_off else "stopping_criteria"))
    prompt = Prompt("text", "", (), {}, False, call.request.get("messages"))
    return Case(backend, prompt, backend.resolve_settings({}), outputs)


class CapturedServers:
    """The `Server` of each captured client and model. `max_requests` is the user's limit for each address, if any."""

    def __init__(self, max_requests: int | None) -> None:
        self._max_requests = max_requests
        self._counts: dict[str, RequestCount] = {}
        self._servers: dict[str, Server] = {}

    def of(self, call: ServedCall) -> Server:
        client, model = call.client, call.request.get("model")
        # A script may make a new client for each call, so equal clients share a server.
        key = repr((client.base_url, client.api_key, client.default_headers, client.default_query, call.options, model))
        key = re.sub(r" at 0x\w+", "", key)  # a header that is left out is marked with a new object each time
        if key not in self._servers:
            count = self._counts.setdefault(address_of(client), RequestCount(self._max_requests))
            self._servers[key] = captured_server(client.with_options(**call.options), model, count)
        return self._servers[key]


def open_captured(call: ServedCall, server: Server) -> Search:
    """Build the search of a captured call on its server, or raise `NotAllowed` if that could cost money unasked."""
    completions = read_completions(call.whole_reply())
    if not server._may_generate():
        raise NotAllowed(
            f"{server._connection.address} does not show itself to be self-hosted, so requests to it may cost money, "
            "and beamviz sends none unasked. Allow some with capture(max_requests=...), with "
            "runs.servers[0].max_requests, or with --max-requests."
        )
    return _open_on(server._connect(), call, completions)


def open_without_server(call: ServedCall, advice: str = "") -> Search:
    """Build a search from the log-probabilities of a reply, or raise a `ValueError` that ends with `advice`."""
    completions = read_completions(call.whole_reply())
    if any(completion.tokens is None for completion in completions):
        raise ValueError(f"{_NO_LOG_PROBS} {advice}".rstrip())
    cache = _without_server(call)
    cache.api.top_logprobs = max(len(token.top) for completion in completions for token in completion.tokens or ())
    search = _open_on(cache, call, completions)
    if any((completion.length or 0) > len(completion.tokens or ()) + 1 for completion in completions):
        search.record.notice("The reply lacks the probabilities of some tokens, so the scores are upper bounds.")
    return search


class _LoggedRows(RunSource):
    """The calls of a log, and the `backend` that examines them, if there is one."""

    def __init__(self, calls: list[ServedCall], notices: list[str], backend: Backend | Server | None) -> None:
        self._calls = calls
        self._notices = tuple(notices)
        self._backend = backend

    def __len__(self) -> int:
        return len(self._calls)

    def lines(self) -> list[Line]:
        return list(map(line_of, self._calls))

    def notices(self) -> tuple[str, ...]:
        return self._notices

    def server(self, index: int) -> Server | None:
        return self._backend if isinstance(self._backend, Server) else None

    def is_served(self, index: int) -> bool:
        return True

    def case(self, index: int) -> Case:
        return case_of_reply(self._calls[index])

    def open(self, index: int) -> Search:
        call = self._calls[index]
        if self._backend is None:
            return open_without_server(call, "Pass model= to read_log: a local model or a Server.")
        completions = read_completions(call.whole_reply())
        if isinstance(self._backend, Server):
            return _open_on(self._backend._connect(), call, completions)
        return _finished(follow_locally(self._backend, call, completions))

    def open_without_server(self, index: int) -> Search:
        return open_without_server(self._calls[index])


def read_log(path: Path, model: Any = None, tokenizer: Any = None, **options: Any) -> Runs:
    """Open logged requests to an OpenAI-compatible server and their responses.

    No server is contacted, unless `model` is a `Server`.

    Parameters
    ----------
    path
        A JSON or JSON Lines file whose entries have a ``request`` and a ``response``.
    model, tokenizer
        As for `Search`. Each logged text is then scored by that model, and every question can be asked. Without one,
        a run has the log-probabilities of its response, and a response that has none cannot be stepped.
    **options
        ``device``, and the options for loading a model by name.
    """
    calls, notices = read_calls(path)
    if isinstance(model, Server | None):
        if tokenizer is not None or options:
            raise TypeError(f"{next(iter(options), 'tokenizer')} is for a local model, and none is given.")
        return Runs(_LoggedRows(calls, notices, model))
    return Runs(_LoggedRows(calls, notices, load_backend(model, tokenizer, **options)))


def _without_server(call: ServedCall) -> PrefixCache:
    api = ServerApi(str(call.request.get("model") or "the logged model"))
    return PrefixCache(api, ServedVocabulary(api), None)


def _open_on(cache: PrefixCache, call: ServedCall, completions: list[Completion]) -> Search:
    """Build a search whose rows write the texts of the reply, with the server's own probabilities."""
    request = cache.api.as_understood(call.request)
    limit = read_limit(request, completions)
    is_newer_field = limit.origin == "caller" and request.get("max_completion_tokens") == limit.value
    limit_field = "max_completion_tokens" if is_newer_field else "max_tokens"
    limits = {name for name in ("max_tokens", "max_completion_tokens") if 0 < (request.get(name) or 0) < limit.value}
    ignored = sorted(cache.api.ignored_fields & call.request.keys() | limits)
    if has_ignored_stop(request, call.whole_reply()):
        del request["stop"]
        ignored.append("stop")
    backend = ServerBackend(cache, has_server_defaults=True, limit=limit, limit_field=limit_field)
    backend.capabilities = replace(backend.capabilities, ignored_fields=tuple(ignored))
    keywords = read_settings(request, len(completions))
    if request.get("temperature") is None:
        del keywords["do_sample"]  # that is then the server's default
    branch = Branch.create(backend, read_prompt(request), keywords)
    draws = cast(ServerSession, branch.session).draws
    assert draws is not None
    draws.follow(completions[: branch.plan.width])
    if draws.has_guessed_an_ending:
        branch.record.notice(GUESSED_ENDING)
    for name in ignored:
        branch.record.notice(ignored_field_words(name))
    for notice in call.notices:
        branch.record.notice(notice)
    search, record = _finished(branch), branch.record
    written = [each.text for each in search.results]
    written += [record.vocabulary.spell(each.tokens, start=False) for each in search.results]
    for completion in completions[: branch.plan.width]:
        if not any(completion.text.rstrip(LOST_BYTE.decode()).strip() in text for text in written):
            record.notice(f"The reply's text {quote(completion.text)} {NOT_FOLLOWED}")
    return search


def _finished(branch: Branch) -> Search:
    branch.run_to_end().seek(len(branch.record.steps))
    return Search._around(branch, [])

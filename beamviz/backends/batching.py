"""Answer the requests of many searches with as little work for their models as the back ends allow.

First each request is looked up in a `LogitsCache`. What is still missing is then grouped into batches.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from beamviz.backends.protocol import LazyLogits, ModelCall
from beamviz.backends.requests import LogitsCache, TextRequest


def answer(calls: Sequence[ModelCall], cache: LogitsCache | None) -> list[LazyLogits]:
    """Return an answer for each call. Read each only once, since reading it may run the model.

    `cache` is used for the sessions that have no `logits_cache` of their own. If it is None, they compute every prefix.
    """
    lookups = [_Lookup(call, cache) for call in calls]
    computed = iter(_answer_in_batches([lookup.missing for lookup in lookups if lookup.missing is not None]))
    return [partial(lookup.read, None if lookup.missing is None else next(computed)) for lookup in lookups]


class _Lookup:
    """One call, split into the rows that a cache holds and the call that asks for the `missing` ones."""

    def __init__(self, call: ModelCall, cache: LogitsCache | None) -> None:
        self._call = call
        session, request = call
        self._scope = session.runner.prefix_scope()
        if self._scope is None and isinstance(request, TextRequest):
            # Scoring a text does not depend on the search's steps, so this session can always reuse those logits.
            self._scope = cast(Hashable, session)
        self._cache = None if self._scope is None else session.logits_cache or cache
        self._known = {} if self._cache is None else self._cache.find(self._scope, request.keys)
        self.missing: ModelCall | None = call
        if self._known:
            rest = request.without(self._known.keys())
            self.missing = None if rest is None else ModelCall(session, rest)

    def read(self, computed: LazyLogits | None) -> Tensor:
        """Join the cached rows and the `computed` ones, in the order that was asked for."""
        self._call.session.fingerprint.confirm()
        rows = self._known
        if computed is not None and self.missing is not None:
            logits = computed()
            if self._cache is not None:
                self._cache.store(self._scope, self.missing.request.keys, logits)
            if not rows:
                return logits
            rows = rows | dict(zip(self.missing.request.keys.tolist(), logits, strict=True))
        return torch.stack([rows[key] for key in self._call.request.keys.tolist()])


def _answer_in_batches(calls: Sequence[ModelCall]) -> list[LazyLogits]:
    """Group the calls by their batch keys, and hand each group to its runner.

    A call that is in no batch, or whose batch fails, is run alone when its answer is read.
    """
    answers: list[LazyLogits] = [call.alone for call in calls]
    if len(calls) == 1:
        return answers
    batches: dict[Hashable, list[int]] = {}
    for index, (session, request) in enumerate(calls):
        if (key := session.runner.batch_key(request)) is not None:
            batches.setdefault(key, []).append(index)

    for indices in batches.values():
        if len(indices) == 1:
            continue
        batch = [calls[index] for index in indices]
        try:
            for call in batch:
                call.session.fingerprint.confirm()
            batch_answers = batch[0].session.runner.run_batch([(session.runner, request) for session, request in batch])
        except Exception:
            # The error does not tell which request caused it, and raising it here would end every search in the batch.
            # Run alone, a bad request raises it again in its own task, and a batch that was too large for memory fits.
            continue
        for index, logits in zip(indices, batch_answers, strict=True):
            answers[index] = logits
    return answers

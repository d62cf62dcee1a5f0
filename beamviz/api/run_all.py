"""Run several searches as one batch, so that they share forward passes."""

from collections import Counter
from collections.abc import Hashable, Iterable
from contextlib import ExitStack

from beamviz.api.search import Search
from beamviz.backends.protocol import Fingerprint
from beamviz.search import Branch, gather, run


def run_all(searches: Iterable[Search]) -> list[Search]:
    """Step searches to their ends together, and return them.

    Searches of one model share forward passes, and a prefix that several of them need is computed once. The results are
    those of `Search.run`, except where two scores are so close that rounding decides between them. After an error or an
    interrupt, each search stands at the last step that it completed.
    """
    searches = list(searches)
    for search in searches:
        if not isinstance(search, Search):
            raise TypeError(f"run_all takes Search objects, not {type(search).__name__}.")
    distinct = list(dict.fromkeys(searches))
    with ExitStack() as stack:
        # Every thread takes the locks in the same order, so that two threads cannot deadlock.
        for search in sorted(distinct, key=lambda search: id(search.lock)):
            stack.enter_context(search._changing())
        branches = [search._branch for search in distinct if not search.record.complete]
        _confirm_all(branch.session.fingerprint for branch in branches)
        unfinished = Counter(_cache_identity(branch) for branch in branches)

        async def finish(branch: Branch) -> None:
            await branch.finish()
            cache = _cache_identity(branch)
            unfinished[cache] -= 1
            if not unfinished[cache] and len(unfinished) > 1:  # otherwise the caches of all prompts would add up
                branch.session.release()

        run(gather(map(finish, branches)), reuse_logits=False)
        for search in distinct:
            search._branch.seek(len(search.record.steps))
    return searches


def _cache_identity(branch: Branch) -> Hashable:
    """Identify the cache that a branch may share with others. It is kept until the last of them has finished."""
    session = branch.session
    return session.runner.prefix_scope() or id(session)


def _confirm_all(fingerprints: Iterable[Fingerprint]) -> None:
    """Check every model for changes. Searches of one model have equal fingerprints, and one check serves them all."""
    confirmed: list[Fingerprint] = []
    for fingerprint in dict.fromkeys(fingerprints):
        # A fingerprint needs no check if it has the same model, in the same state, as one that has passed.
        # Only the latest few are tried: fingerprints of functions never match, so the list can grow long.
        if not any(known.share_check_with(fingerprint) for known in confirmed[:4]):
            fingerprint.expire()
            fingerprint.confirm()
            confirmed.insert(0, fingerprint)

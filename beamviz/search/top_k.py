"""Take steps with a back end that lists only its top k tokens, and that may choose the tokens itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from beamviz.backends.protocol import Draws, Session
from beamviz.record.entries import is_real
from beamviz.record.record import Record
from beamviz.record.vocabulary import Ids
from beamviz.search.phrases import token_words, unlisted_words
from beamviz.search.stepper import PendingStep

_MOST_DRAWS = 20  # for one token, while the server goes on drawing a banned one


def log_prob_or_bound(session: Session, row: Tensor, before: Sequence[int], token: int) -> tuple[float, bool]:
    """Give a token's log-probability, and whether that is only an upper bound. `row` has the top k after `before`."""
    if row[token].isfinite():
        return float(row[token]), False
    if (exact := session.log_prob_beyond_top(tuple(before), token)) is not None:
        return exact, False
    listed = row[row.isfinite()]
    return float(listed.min()) if len(listed) else 0.0, True


def with_draws(record: Record, session: Session, pending: PendingStep) -> PendingStep:
    """Have a server choose the next token of each row, unless a fork forces it."""
    if session.draws is None or pending.frontier is None or pending.taken < len(record.steering.force):
        return pending
    live = np.flatnonzero(is_real(pending.frontier.rows)).tolist()
    prefixes = [(row, tuple(pending.request.tokens[row].tolist())) for row in live]
    drawn = [session.setup.eos[0]] * len(pending.frontier.rows)  # a finished sample only writes padding
    for (row, before), token in zip(prefixes, session.draws.next_tokens(prefixes), strict=True):
        if _is_banned(record, (*before, token)) and not record.settings.do_sample and session.draws.is_plain:
            return pending  # the strategy takes the best token that is left
        drawn[row] = _allowed_draw(record, session.draws, row, before, token)
    return replace(pending, drawn=tuple(drawn))


def with_chosen_tokens(record: Record, session: Session, pending: PendingStep, logits: Tensor) -> Tensor:
    """Add to a step's logits any forced or drawn token that is not in the top k. A notice tells of a bound."""
    rows, force = pending.request.tokens, record.steering.force
    chosen: list[Ids] = []
    if pending.taken < len(force):
        chosen = [force[: pending.taken + 1]]
    elif pending.drawn is not None and pending.frontier is not None:
        live = np.flatnonzero(is_real(pending.frontier.rows)).tolist()
        chosen = [(*rows[row].tolist(), pending.drawn[row]) for row in live]
    completed = logits.clone() if chosen else logits
    for *before, token in dict.fromkeys(chosen):
        same_prefix = np.flatnonzero((rows == np.array(before, np.int64)).all(1)).tolist()
        if not same_prefix:
            continue
        value, is_bound = log_prob_or_bound(session, logits[same_prefix[0]], before, token)
        completed[same_prefix, token] = value
        if is_bound:
            record.bounded |= {record.key_of((*before, token))}
            record.notice(unlisted_words(record, (*before, token), value))
    return completed


def _allowed_draw(record: Record, draws: Draws, row: int, before: Ids, token: int) -> int:
    """Draw again for as long as the token is banned, which gives the server's distribution without that token."""
    attempt = 0
    while _is_banned(record, (*before, token)):
        attempt += 1
        if attempt == _MOST_DRAWS or not record.settings.do_sample:
            banned = token_words(record, (*before, token))
            raise ValueError(
                f"At step {len(before) + 1} the server keeps choosing the banned {banned}. "
                "Ban it under do_sample=False and without penalties, where the next best token is known."
            )
        [token] = draws.next_tokens([(row, before)], attempt)
    return token


def _is_banned(record: Record, tokens: Ids) -> bool:
    written = record.prompt.start + tokens
    bans = [banned for banned in record.steering.bans if len(tokens) > record.steering.steps_before(banned)]
    return any(written[-len(banned) :] == banned for banned in bans)

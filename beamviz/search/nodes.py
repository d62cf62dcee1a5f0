"""Ask the model about single nodes of the tree, where the record does not hold the answer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from beamviz.backends.protocol import ModelCall
from beamviz.backends.requests import Request
from beamviz.processors.chain import ProcessedScores, ProcessorChain
from beamviz.record.entries import RULED_OUT
from beamviz.record.step import NextToken
from beamviz.search.branch import Branch
from beamviz.search.ranked_list import MASKED
from beamviz.search.scheduler import ask
from beamviz.search.scoring import check_repeatable, logits_along, score, teacher_force_rules
from beamviz.store.keys import path_keys
from beamviz.store.modes import no_gradients

_MOST_LISTED = 4  # of the tokens that a grammar allows


class Child(NamedTuple):
    """A token that may follow the prefix with index `parent`, its probability after the rules, and whether it ends."""

    parent: int
    token: int
    chance: float
    ends: bool


@dataclass(frozen=True, eq=False)
class AllowedTokens:
    """The `count` tokens that a user's `rule` leaves at one position.

    `is_narrow` says that they are fewer than half of those that it was given. `log_probs`, of shape ``[vocab]``, is
    renormalized over them.
    """

    rule: str
    count: int
    is_narrow: bool
    log_probs: Tensor

    def likeliest(self, also: Iterable[int | None]) -> dict[int, float]:
        """Give the log-probabilities of the likeliest few tokens, and of any in `also` that are allowed, best first."""
        tokens = self.log_probs.topk(min(_MOST_LISTED, self.count)).indices.tolist()
        tokens += [token for token in also if token is not None and self.log_probs[token] > RULED_OUT / 2]
        return dict(sorted(((token, float(self.log_probs[token])) for token in tokens), key=lambda pair: -pair[1]))


async def next_tokens(branch: Branch, key: int) -> list[NextToken]:
    """Find the likeliest tokens after a node that the search did not extend, before and after the rules."""
    tokens = branch.record.tree.tokens(key)
    stepper = branch.branch_at(len(tokens) + 1).stepper
    if len(tokens) >= stepper.plan.max_steps:
        return []
    chain, scores = await _scores_after(branch, tokens)
    return branch.record.read_top_logprobs(stepper.recorder.top_logprobs(scores), chain.names)


async def allowed_tokens(branch: Branch, tokens: Sequence[int]) -> AllowedTokens | None:
    """Find what the user's own rules, such as a grammar, leave after some generated tokens.

    Of several such rules, the last that removes any token is reported. The result is None if none removes any, and if
    an earlier token is ruled out already, since a grammar may raise an error when it is led past such a token.
    """
    owner = branch.branch_at(len(tokens) + 1)
    user_rules = owner.record.settings.user_rules
    if not user_rules or len(tokens) >= owner.plan.max_steps:
        return None
    if tokens and len((await score(branch, tokens)).sums) < len(tokens):
        return None
    chain, scores = await _scores_after(branch, tokens)
    counts = [int((stage[0] > RULED_OUT / 2).sum()) for stage in scores.stages]
    removing = [i for i, name in enumerate(chain.names) if name in user_rules and 0 < counts[i + 1] < counts[i]]
    if not removing:
        return None
    last = removing[-1]  # rule i turns stage i into stage i + 1
    is_narrow = counts[last + 1] < counts[removing[0]] / 2
    log_probs = scores.stages[last + 1][0].cpu().double().log_softmax(0)
    return AllowedTokens(chain.names[last], counts[last + 1], is_narrow, log_probs)


async def next_probabilities(branch: Branch, tokens: Sequence[int], with_rules: bool) -> np.ndarray:
    """``[vocab]``: the probability of each token after some generated ones. What the rules leave is renormalized."""
    if with_rules:
        scores = (await _scores_after(branch, tokens))[1].scores
    else:
        scores = await logits_along(branch, tokens, 1)
    return scores[0].cpu().double().softmax(0).nan_to_num().numpy()


def allowed_along(branch: Branch, texts: Sequence[tuple[int, ...]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Lead copies of the user's own rules along some texts of one length, at most one for each beam, without the model.

    For each step, yield the tokens that the texts have so far, and ``[texts, vocab]``: which tokens the rules allow.
    """
    chain, width = branch.chain.fresh(), branch.plan.width
    ids, start = branch.stepper.ids([texts[row % len(texts)] for row in range(width)]), len(branch.plan.prompt)
    for length in range(start, min(ids.shape[1] + 1, start + branch.plan.max_steps)):
        scores = torch.zeros(width, branch.setup.vocab_size, device=ids.device)
        scores = chain.apply_only(branch.record.settings.user_rules, ids[:, :length], scores)
        yield ids[: len(texts), start:length], scores[: len(texts)] > MASKED


async def _scores_after(branch: Branch, tokens: Sequence[int]) -> tuple[ProcessorChain, ProcessedScores]:
    """Put the token that follows some generated tokens under the rules."""
    stepper = branch.branch_at(len(tokens) + 1).stepper
    first = 0 if stepper.chain.snapshots else len(tokens)  # only code with state needs to see the earlier tokens
    await check_repeatable(branch)
    logits = await logits_along(branch, tokens, len(tokens) + 1 - first)
    any_token = 0
    *_, (chain, scores, _) = teacher_force_rules(branch, (*tokens, any_token), logits, first)
    return chain, scores


async def children(branch: Branch, prefixes: Sequence[tuple[int, ...]], most: int) -> list[Child]:
    """List the `most` likeliest tokens after each of some prefixes of equal length. No rule may keep state."""
    record, chain = branch.record, branch.chain.fresh()
    paths = np.array([path_keys(record.root, tokens) for tokens in prefixes])
    written = np.array(prefixes, np.int64).reshape(len(prefixes), paths.shape[1] - 1)
    request = Request.of(record.prompt.start, paths, written, branch.session.device)
    [logits] = await ask(ModelCall(branch.session.fastest(), request))

    if chain.are_rowwise:
        scores = chain.apply(request.ids, logits).scores
    else:
        # Such a rule may treat the first row differently from the rest, so each prefix is scored as the first.
        copies = branch.plan.width if "prefix_allowed_tokens_fn" in chain.names else 1  # it needs a row per sample
        rows = zip(request.ids, logits, strict=True)
        scores = torch.stack(
            [chain.apply(ids.repeat(copies, 1), row.repeat(copies, 1)).scores[0].clone() for ids, row in rows]
        )
    values, tokens = scores.topk(min(most, scores.shape[1]))
    parents, ranks = (values > RULED_OUT / 2).nonzero().T
    tokens = tokens[parents, ranks]
    ends = chain.criteria.ends(torch.cat([request.ids[parents], tokens[:, None]], 1))
    # The sums are taken on the host, since not every device has float64.
    totals = scores.cpu().double().logsumexp(1)
    chances = (values[parents, ranks].cpu().double() - totals[parents.cpu()]).exp()
    return list(map(Child, parents.tolist(), tokens.tolist(), chances.tolist(), (ends > 0).tolist()))


@no_gradients
def hidden_states(branch: Branch, keys: np.ndarray) -> Tensor:
    """``[n, hidden]`` on the host: what the output layer is given after each of some distinct nodes of one depth."""
    branch.session.fingerprint.confirm()
    return branch.session.runner.hidden_states(branch.stepper.request(keys)).float().cpu()

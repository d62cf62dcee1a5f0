"""Work out how a reply ended, if its request had stop strings.

A server reports ``stop`` for an end token and a stop string alike. It leaves either out of the text, even if the stop
string begins inside a token.
"""

import heapq
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from beamviz.record.vocabulary import Ids, Vocabulary

GUESSED_ENDING = (
    "The reply does not tell whether a stop string or an end token ended it, nor in which tokens, and the "
    "probabilities leave that open. The ending that is shown is a guess."
)
_LONGEST_FRAGMENT = 3  # how many tokens the first part of a token may be split into
_RIVAL = math.log(20)  # an ending that is 20 times less likely than the best is left out


def likeliest_endings(
    text: Ids,
    told: int,
    stops: Sequence[str],
    eos: Collection[int],
    vocabulary: Vocabulary,
    top_after: Callable[[Ids], Mapping[int, float]],
) -> list[Ids]:
    """List the texts that spell a reply's `text` and then an end token or a stop string, the likeliest first.

    The server has reported the first `told` tokens. The others come from splitting the reply's text, so the last of
    them may be only a part of the token that was written. `top_after` gives the log-probabilities of the likeliest
    tokens after a text. The list is empty if no ending is made of those.
    """

    def spelled(tokens: Ids) -> bytes:
        return b"".join(map(vocabulary.piece, tokens))

    received = spelled(text)
    targets = tuple(received + stop.encode() for stop in stops)
    first = max(told, len(text) - _LONGEST_FRAGMENT)
    queue = [(0.0, text[:first])]  # each text with the negative log-probability of its tokens from `first` on
    found: dict[Ids, float] = {}

    def can_follow(tokens: Ids, token: int) -> bool:
        if token in eos:
            return tokens == text
        longer = spelled((*tokens, token))
        goes_on = bool(vocabulary.piece(token)) and len(longer) > len(received)
        return goes_on and any(longer.startswith(target) or target.startswith(longer) for target in targets)

    while queue and queue[0][0] < min(found.values(), default=math.inf) + _RIVAL:
        surprise, tokens = heapq.heappop(queue)
        if any(token in eos for token in tokens[len(text) :]) or spelled(tokens).startswith(targets):
            found[tokens] = surprise
            continue
        top = top_after(tokens)
        following = {token: log_prob for token, log_prob in top.items() if can_follow(tokens, token)}
        if len(spelled(tokens)) < len(received):  # a token that is not listed is no likelier than the last one that is
            own = text[len(tokens)]
            following[own] = top.get(own, min(top.values(), default=0.0))
        for token, log_prob in following.items():
            heapq.heappush(queue, (surprise - log_prob, (*tokens, token)))
    return list(found)

"""The interface between beamviz and a strategy, and a few helpers that the built-in strategies share.

- `Plan` is the configuration of the search, from which a strategy is built.
- `Traits` is what the strategy tells beamviz about itself.
- `Turn` is the input of one step: the beams so far and their scores for the next token. It is not a turn of a chat.
- `Picks` are the candidates that the strategy chooses from those scores, on the device.
- `Decision` is what it then decides on the host: which candidates go on, which finish, and whether the search stops.

A "rule" is a logits processor, or a fork's ban or forced text. An "entry" is a NumPy record of the dtype `ENTRY`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from beamviz.record.entries import RULED_OUT, End, Fate, Frontier, no_entries
from beamviz.record.record import TreeShape
from beamviz.record.step import Step


@dataclass(frozen=True)
class Plan:
    """The settings of one search that a strategy needs, with all defaults filled in.

    Attributes
    ----------
    width
        The number of rows at each step: the number of beams, or of independent samples.
    max_steps
        The greatest number of tokens to generate.
    limit
        The setting that `max_steps` comes from, as text for messages, such as ``max_new_tokens=20``.
    length_penalty, early_stopping, do_sample
        As in `generate`.
    eos
        The ids of the tokens that end a text. There may be none.
    pad
        The id of the padding token, if there is one.
    prompt
        The ids that come before the generated ones. For a decoder-only model they are the prompt's ``input_ids``. For
        an encoder-decoder model they are the ``decoder_input_ids``, and not the encoder's input. This is
        `Prompt.start`.
    sorts_draws
        Whether beam sampling sorts the sampled candidates by score. This depends on the version of transformers.
    place_in_batch
        ``(batch index, batch size)`` of this prompt in the captured call that it came from, and otherwise ``(0, 1)``.
        Sampling needs both in order to use the same random numbers as that call.
    """

    width: int
    max_steps: int
    limit: str
    length_penalty: float
    early_stopping: bool | str
    do_sample: bool
    eos: tuple[int, ...]
    pad: int | None
    prompt: tuple[int, ...]
    sorts_draws: bool = True
    place_in_batch: tuple[int, int] = (0, 1)

    @property
    def per_beam(self) -> int:
        """The number of candidates to take per beam, so that enough go on even if every EOS token is among them."""
        return max(2, 1 + len(self.eos))

    @property
    def limit_reached(self) -> str:
        """The stop reason of a search that has reached the length limit."""
        return f"The search reached the length limit, {self.limit}, and cut off the beams that were still live."


@dataclass(frozen=True)
class Requirement:
    """A condition that a text must meet to be a result, such as containing the forced words.

    `setting` is the name of the setting that asks for it. `met_by` takes the generated ids and says if they meet it.
    """

    setting: str
    met_by: Callable[[Sequence[int]], bool]


@dataclass(frozen=True)
class Traits:
    """What the rest of beamviz needs to know about a strategy. The defaults describe beam search.

    Attributes
    ----------
    shape
        How the strategy grows the tree: whether each step adds one token, and whether rows are independent samples.
    rule
        The name that is recorded as the rule of the candidates that `Picks.penalised` marks.
    needs_baseline
        If true, beamviz first runs a plain beam search and passes its results as `Turn.baseline`.
    needs_falling_sums
        If true, a user's logits processor is refused as soon as it raises a score or depends on the order of its calls.
    requirement
        A condition that a text must meet to be a result, if there is one.
    judged
        How many candidates are passed to the user's stopping criteria, counted from the first. None means all of them.
        Greedy search has 1, for example: it also records a few alternatives, which `generate` would never show to the
        criteria.
    notices
        Sentences to show to the user before the first step.
    reads_places
        Whether the strategy can work with one row of scores for each distinct prefix, which saves work when many rows
        have the same prefix. See `Turn.places`.
    """

    shape: TreeShape = field(default_factory=TreeShape)
    rule: str = "strategy"
    needs_baseline: bool = False
    requirement: Requirement | None = None
    judged: int | None = None
    notices: tuple[str, ...] = ()
    reads_places: bool = False
    needs_falling_sums: bool = False


@dataclass(frozen=True)
class Picks:
    """The items that beamviz reads from the dictionary that `Strategy.select` returns, copied to the host.

    The first four are required, and `Turn.pick` builds them. The dictionary may hold other items too, which beamviz
    only passes on to `Strategy.settle`.

    Attributes
    ----------
    row
        ``[candidates]``: the row of the frontier that each candidate extends.
    token
        ``[candidates]``: the token that it adds.
    score
        ``[candidates]``: its running sum, with that token included.
    end
        ``[candidates]``: the `End` that says why it ends, or ``End.NONE``.
    gain
        ``[candidates]``: what the token added to the sum. It is needed only if that differs from `Turn.scores`.
    priority
        ``[candidates]``: any number that the strategy wants to have stored in the candidate's entry.
    penalised
        ``[candidates]``: greater than 0 where the strategy lowered the score. See `Traits.rule`.
    tied
        A single bool. If it is true, beamviz calls `Strategy.select` again, with `Turn.exact_ties` set.
    """

    row: np.ndarray
    token: np.ndarray
    score: np.ndarray
    end: np.ndarray
    gain: np.ndarray | None = None
    priority: np.ndarray | None = None
    penalised: np.ndarray | None = None
    tied: np.ndarray | None = None

    @classmethod
    def among(cls, selected: Mapping[str, np.ndarray]) -> "Picks":
        """Take the fields of this class from what `Strategy.select` returned, and ignore its other items."""
        return cls(**{item.name: selected[item.name] for item in fields(cls) if item.name in selected})


@dataclass(frozen=True)
class Turn:
    """The input of one step: everything that a strategy is given to choose the next tokens.

    Tensors are on the model's device. In the shapes below, `n` is the number of rows in the frontier, fillers included.

    Attributes
    ----------
    frontier
        The rows to extend and the finished texts, as the previous step left them.
    steps
        The steps that have been taken so far.
    depth
        The number of generated tokens in each of this step's candidates, the new token included.
    tokens
        ``[n, depth - 1]``, a NumPy array: the tokens that each row has generated.
    raw
        ``[n, vocab]``: the model's log-probabilities for the next token, before the rules.
    scores
        ``[n, vocab]``: the same after the rules.
    sums
        ``[n]``: the running sum of each row's scores.
    ends
        A function from ``[k]`` rows and ``[k]`` tokens to the ``[k]`` `End` values of those continuations. It runs the
        user's stopping criteria. `pick` calls it for you.
    rescore
        A function that applies the rules to other ``[n, vocab]`` log-probabilities, in place of `raw`.
    generator
        The random number generator of this search. Draw only from it, so that rewinding and forking are repeatable.
    exact_ties
        Whether ties must be broken exactly as in `generate`. It is set when `Strategy.select` is called a second time
        because of `Picks.tied`, and from the start when stopping criteria must be called only once.
    baseline
        The finished entries of a plain beam search, the best first. It is empty if that search found no text, or
        if `Traits.needs_baseline` is false.
    finals
        The final score of each entry in the frontier's pool.
    places
        ``[n]``: the inverse indices, as from `torch.unique`, if rows with equal prefixes were scored only once. `raw`
        and `scores` then have one row for each distinct prefix, and ``scores[places]`` has one for each of the `n`
        rows. It is always None unless the strategy sets `Traits.reads_places`.
    drawn
        The token that a server chose for each row, if the search has one beam and runs on a server.
    """

    frontier: Frontier
    steps: Sequence[Step]
    depth: int
    tokens: np.ndarray
    raw: Tensor
    scores: Tensor
    sums: Tensor
    ends: Callable[[Tensor, Tensor], Tensor]
    rescore: Callable[[Tensor], Tensor]
    generator: torch.Generator
    exact_ties: bool = False
    baseline: np.ndarray = field(default_factory=no_entries)
    finals: Tensor = field(default_factory=lambda: torch.zeros(0))
    places: Tensor | None = None
    drawn: Sequence[int] | None = None

    def pick(self, flat: Tensor, totals: Tensor) -> dict[str, Tensor]:
        """Build the items that `Strategy.select` must return.

        Parameters
        ----------
        flat
            ``[candidates]``: the chosen continuations, each as ``row * vocab + token``.
        totals
            ``[candidates]``: their running sums, with the new token included.

        Returns
        -------
        dict
            The ``row``, ``token``, ``score`` and ``end`` of `Picks`, as ``[candidates]`` tensors.
        """
        rows, tokens = flat // self.scores.shape[1], flat % self.scores.shape[1]
        return {"row": rows, "token": tokens, "score": totals, "end": self.ends(rows, tokens)}

    def tensor(self, values: np.ndarray | Sequence) -> Tensor:
        """Copy values from the host into a tensor on the model's device."""
        return torch.tensor(np.array(values), device=self.scores.device)


class DepartureKind(Enum):
    """How a prompt, when it is run alone, would differ from what a captured call did with it."""

    TOKEN = auto()  # another token, or other beams, would be chosen
    BANNED = auto()  # a rule removes the token that the call wrote
    ENDS_HERE = auto()  # the call ended the text where it would have gone on
    GOES_ON = auto()  # the call went on where it would have ended
    RANKING = auto()  # the finished texts would be ranked differently


@dataclass(frozen=True)
class Departure:
    """A decision in which the search followed the captured call, although the scores say otherwise.

    `token` is the token that the call wrote. `margin` is how far its score fell short, where that can be measured.
    """

    cause: DepartureKind
    token: int
    margin: float | None = None


@dataclass(frozen=True)
class Decision:
    """What a strategy decided in one step.

    Attributes
    ----------
    entries
        The step's candidates, each with its `fate` set.
    frontier
        The rows to extend in the next step, and the finished texts.
    stop_reason
        A sentence that says why the search ends here, or None if it goes on.
    by_score
        Whether the candidates were kept or pruned by score alone. Only then does the step record the margin between
        the last one kept and the first one pruned.
    departure
        Set only by the strategies that follow a captured call, at a step where the scores disagree with that call.
    """

    entries: np.ndarray
    frontier: Frontier
    stop_reason: str | None = None
    by_score: bool = True
    departure: Departure | None = None


class Strategy(Protocol):
    """The interface of a decoding strategy.

    beamviz builds a strategy from a `Plan` and calls `start` for the first frontier. At each step it runs the model and
    the rules, calls `select`, copies the result to the host, and calls `settle`.

    A strategy must be able to go on from any step, because searches are rewound, forked and loaded from files. So all
    of its state must be in the frontier, or follow from the earlier steps.

    Attributes
    ----------
    rules_on_logits
        If true, the rules are applied to logits, which are normalised afterwards, as in sampling. If false, they are
        applied to log-probabilities, as in beam search.
    traits
        What else beamviz needs to know. A user's strategy may leave this out, and then gets the default `Traits`.
    """

    rules_on_logits: bool
    traits: Traits

    def start(self, live: np.ndarray, finished: np.ndarray) -> Frontier:
        """Build the frontier for the first step that this strategy takes.

        Parameters
        ----------
        live
            The entries to extend, best first and without fillers. For a new search this is only the root, and for a
            fork it is the beams that the fork inherits.
        finished
            The entries of the finished texts that a fork inherits, best first.

        Returns
        -------
        Frontier
            It must have `Plan.width` rows, so pad it with fillers if necessary.
        """
        ...

    def select(self, turn: Turn) -> dict[str, Tensor]:
        """Choose the step's candidates. This runs on the device, and should not copy anything from it to the host.

        Returns
        -------
        dict
            The items of `Picks` as tensors, usually from `Turn.pick`, and any others that `settle` will need.
        """
        ...

    def settle(self, turn: Turn, entries: np.ndarray, picks: dict[str, np.ndarray]) -> Decision:
        """Decide, on the host, what becomes of each candidate and whether the search stops.

        Parameters
        ----------
        turn
            The same `Turn` that `select` was given.
        entries
            ``[candidates]``: an entry for each candidate, in the order of `select`. All of them have the fate
            ``PRUNED`` at first, and this method may change them in place.
        picks
            What `select` returned, as NumPy arrays.

        Returns
        -------
        Decision
            The entries with their fates, and the next frontier.
        """
        ...


def padded(entries: np.ndarray, width: int, filler: float = RULED_OUT) -> np.ndarray:
    """Cut or pad `entries` to exactly `width` rows. Padding rows copy the first entry, but have the score `filler`."""
    missing = max(0, width - len(entries))
    rows = np.concatenate([entries[:width], entries[:1].repeat(missing)])
    rows["score"][len(entries) :] = filler
    return rows


def mark_ended(entries: np.ndarray, eligible: np.ndarray, pooled: np.ndarray) -> None:
    """Set the fates of the candidates that end, in place.

    `eligible` is a mask of the candidates that were allowed to finish, and `pooled` of those that got into the pool.
    """
    cut_off = entries["end"] == End.LENGTH
    entries["fate"][(entries["end"] > 0) & ~cut_off] = Fate.EOS_RANKED_LOW
    entries["fate"][eligible] = Fate.EVICTED
    entries["fate"][pooled] = np.where(cut_off, Fate.CUT_OFF, Fate.FINISHED)[pooled]


def draw(totals: Tensor, count: int, generator: torch.Generator, place_in_batch: tuple[int, int] = (0, 1)) -> Tensor:
    """Sample `count` indices per row without replacement, using the same random numbers as `generate`.

    `totals` holds ``[n, options]`` unnormalised log-probabilities, and the result is ``[n, count]``.
    `place_in_batch` is the prompt's index in the batch of a captured call, and the size of that batch.
    """
    # A row in which everything is ruled out gives NaN. Any sample will do there, as it scores -inf and is discarded.
    probabilities = totals.softmax(-1).nan_to_num_(1.0)
    batch_index, batch_size = place_in_batch
    if batch_size == 1:
        return torch.multinomial(probabilities, count, generator=generator)
    # The random numbers that a prompt gets depend on its index in the batch, but not on what the other prompts are.
    # So copies of this prompt can stand in for the others.
    samples = torch.multinomial(probabilities.repeat(batch_size, 1), count, generator=generator)
    return samples.chunk(batch_size)[batch_index]

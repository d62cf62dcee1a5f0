"""The record of one search: its prompt, its settings, and every step that it took.

A record holds no model. Figures, tables and files are made from it alone.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from beamviz.answers.base import Answer
from beamviz.answers.explanation import Explanation
from beamviz.record.container import digest
from beamviz.record.description import ModelDescription
from beamviz.record.entries import BEST_FATES, ENTRY, NO_RULE, End, Frontier, best_first, distinct, is_real, no_entries
from beamviz.record.settings import Settings
from beamviz.record.step import Hypothesis, NextToken, Step
from beamviz.record.vocabulary import Vocabulary
from beamviz.store.keys import path_keys
from beamviz.store.tree import PrefixTree
from beamviz.text.words import without_folder


@dataclass(frozen=True, eq=False)
class CallScores:
    """The scores that a greedy or sampling call gave a few tokens at each step, for its `n` rows.

    Those are the token that it wrote, and the likeliest before and after its logits processors.

    Attributes
    ----------
    processors
        The class name of each logits processor.
    tokens
        ``[steps, n, kept]``: the tokens. The first is the one that was written.
    values
        ``[steps, n, kept, 3 + processors]``: each token's log-probability before and after the processors, then its
        logit, and then its score after each processor.
    better
        ``[steps, n]``: how many tokens of the whole vocabulary outscored the written one.
    """

    processors: tuple[str, ...]
    tokens: np.ndarray
    values: np.ndarray
    better: np.ndarray
    dtype: str

    def of_rows(self, rows: slice) -> "CallScores":
        """Select some of the rows."""
        return replace(self, tokens=self.tokens[:, rows], values=self.values[:, rows], better=self.better[:, rows])


@dataclass(frozen=True, eq=False)
class CapturedOutput:
    """What a captured call returned for one of its prompts.

    Attributes
    ----------
    sequences
        ``[n, length]``: its rows of `generate`'s output, with their start and padding.
    row, batch
        The prompt's index in the call's batch, and the size of that batch.
    random_state
        The global generator's state when the call began.
    training
        Whether the model was in training mode during the call, whichever mode it is in when the run is opened.
    scores
        The call's own scores, if the steps are made from those and not by running the model. They are not saved.
    is_logged
        Whether a server wrote the text, so that the model which follows it is not expected to agree.
    returned
        The text that a pipeline gave its caller for the first output, if the call came from one.
    filler
        How many of the last `sequences` are known to be filler rows, which the search does not follow.
    whole_prompts, has_cut_audio
        The ids of each text that the capture saw the tokenizer cut down to this prompt; and whether it saw a clip being
        cut off. They are not saved.
    """

    sequences: np.ndarray
    row: int
    batch: int
    random_state: np.ndarray
    training: bool = False
    scores: CallScores | None = None
    is_logged: bool = False
    returned: str | None = None
    filler: int = 0
    whole_prompts: tuple[tuple[int, ...], ...] = ()
    has_cut_audio: bool = False


@dataclass(frozen=True, eq=False)
class Prompt:
    """What the model was given.

    Attributes
    ----------
    kind
        ``text``, ``chat``, ``ids``, ``audio`` or ``image``.
    text
        The prompt as it is shown to the user.
    start
        The ids that the generated text follows: the prompt itself, or the first tokens of a decoder.
    inputs
        The arrays to pass to `generate`.
    messages
        A chat, as the user gave it.
    audio
        The clip, as a WAV file.
    captured
        What `generate` returned for this prompt, if the search comes from a captured call.
    template_keywords
        The keywords that the user gave for `apply_chat_template`, with any ``tools`` as JSON schemas. A captured prompt
        has only ids, so for it they hold no more than the ``tools`` that those ids were rendered with.
    ignored_keywords
        The names among `template_keywords` that the chat template never mentions, apart from ``tools``.
    """

    kind: str
    text: str
    start: tuple[int, ...]
    inputs: dict[str, np.ndarray]
    encoder_decoder: bool
    messages: list[dict] | None = None
    audio: bytes | None = None
    captured: CapturedOutput | None = None
    template_keywords: dict[str, Any] = field(default_factory=dict)
    ignored_keywords: tuple[str, ...] = ()

    @property
    def own_words(self) -> str:
        """The text of the prompt or, for a chat, its last message without the template."""
        if self.kind == "chat" and self.messages:
            return str(self.messages[-1]["content"] or "")  # a message that calls a tool may have no content
        return self.text

    @property
    def is_all_text(self) -> bool:
        """Whether the prompt is only text, so that the user could replace it by typing another and lose no input."""
        return self.kind != "image" and self.inputs.keys() <= {"input_ids", "attention_mask", "token_type_ids"}

    @property
    def identity(self) -> list[int]:
        """The numbers that the root's key is hashed from: the ids, then a digest of any other input that matters."""
        others = {name: array for name, array in self.inputs.items() if name not in ("input_ids", "decoder_input_ids")}
        if "attention_mask" in others and others["attention_mask"].all():
            del others["attention_mask"]
        numbers = list(self.start)
        if self.encoder_decoder and "input_ids" in self.inputs:
            numbers = self.inputs["input_ids"][0].tolist() + numbers
        if others:
            numbers.extend(bytes.fromhex(digest(others)))
        return numbers


@dataclass(frozen=True)
class Steering:
    """What a fork forces and bans: the tokens that the output must start with, and sequences that it may not write.

    If the fork went on from a text that the search had written, `chosen` has the start and the stop of each stretch of
    `force` that the user chose. It is None if the user gave all of `force` as the start of the output.

    A ban holds from the start, unless `ban_starts` pairs it with the step after which it begins.
    """

    force: tuple[int, ...] = ()
    bans: tuple[tuple[int, ...], ...] = ()
    chosen: tuple[tuple[int, int], ...] | None = field(default=None, compare=False)
    ban_starts: tuple[tuple[tuple[int, ...], int], ...] = ()

    def steps_before(self, banned: tuple[int, ...]) -> int:
        """How many steps are free of a ban."""
        return dict(self.ban_starts).get(banned, 0)

    def from_step(self, banned: tuple[int, ...]) -> str:
        """The words that follow a ban in a sentence, if it does not hold from the start."""
        return f" from step {free + 1}" if (free := self.steps_before(banned)) else ""

    @property
    def chosen_spans(self) -> tuple[tuple[int, int], ...]:
        """The stretches of `force` that the user chose or gave."""
        if not self.chosen:
            return ((0, len(self.force)),) if self.force else ()
        return self.chosen

    def is_chosen(self, index: int) -> bool:
        """Whether the user chose the forced token at an index."""
        return any(start <= index < stop for start, stop in self.chosen_spans)


@dataclass(frozen=True)
class TreeShape:
    """How a strategy grows its tree, and the words that figures use for such a tree.

    `by_depth` says that step n holds the candidates of length n. `samples` says that each row is an independent sample,
    so that several rows may be at the same node.
    """

    by_depth: bool = True
    samples: bool = False

    @property
    def column(self) -> str:
        """What a column of the tree stands for."""
        return "step" if self.by_depth else "token"

    @property
    def winner(self) -> str:
        """What the leading text of a finished search is called."""
        return "commonest sample" if self.samples else "winner"

    @property
    def row(self) -> str:
        """What a kept candidate is called."""
        if self.samples:
            return "distinct text"
        return "beam" if self.by_depth else "open node"


@dataclass(frozen=True)
class Execution:
    """How the model is run.

    Attributes
    ----------
    path
        ``shared_prefix``, ``reference`` or ``server``.
    reason
        Why that path was taken.
    model, device, dtype
        The model's name, and where and in what precision it ran. A server's dtype is ``unknown``.
    function
        Whether the model is a plain function.
    """

    path: str
    reason: str
    model: str
    device: str
    dtype: str
    function: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "model", without_folder(self.model))

    @property
    def is_served(self) -> bool:
        """Whether the model ran on a server."""
        return self.path == "server"

    @property
    def is_half_precision(self) -> bool:
        """Whether rounding alone is often enough to change a text."""
        return self.dtype not in ("float32", "float64")

    @property
    def tolerance(self) -> float:
        """How much a log-probability may differ between two runs of the same model."""
        return 0.3 if self.is_half_precision else 2e-3


@dataclass(eq=False)
class Record:
    """Everything that is known about one branch of a search.

    A fork shares the tree and the prompt of its `parent`, and its first `fork_at` steps are the same objects as the
    parent's. `position` is the cursor: the number of steps that are in effect.
    """

    tree: PrefixTree
    root: int
    prompt: Prompt
    vocabulary: Vocabulary
    settings: Settings
    execution: Execution
    shape: TreeShape = TreeShape()
    notices: tuple[str, ...] = ()
    steps: list[Step] = field(default_factory=list)
    position: int = 0
    name: str = "original"
    parent: "Record | None" = None
    fork_at: int = 0
    #: The step after which a fork last changed the settings or the steering. It is None if no fork did.
    changed_at: int | None = None
    #: The first step at which the search, left to itself, would not have done what the captured call did.
    departs_at: int | None = None
    #: The step whose scores held NaN or +inf. That step has no candidates, and it ends the search.
    invalid_at: int | None = None
    #: Whether this branch was made by a fork that gave a new prompt, which its name then quotes.
    changes_prompt: bool = False
    steering: Steering = field(default_factory=Steering)
    #: The results of `why_not`.
    explanations: list[Explanation] = field(default_factory=list)
    #: The results of `odds`, `attribute`, `diagnose` and `compare`.
    answers: list[Answer] = field(default_factory=list)
    #: For each beam marked as a look-alike, the better beam that it resembles.
    look_alikes: dict[int, int] = field(default_factory=dict)
    #: The nodes whose last token a server did not list, so that its log-probability is only an upper bound.
    bounded: frozenset[int] = frozenset()
    #: What the file that this record was read from says of its model. See `Branch.description`.
    saved_description: ModelDescription | None = None

    @property
    def complete(self) -> bool:
        """Whether the last step is on record, wherever the cursor is."""
        return bool(self.steps) and self.steps[-1].stop_reason is not None

    @property
    def following(self) -> CapturedOutput | None:
        """The captured call whose output this search reproduces. It is None for a fork that changed anything."""
        return self.prompt.captured if self.changed_at is None else None

    @property
    def drawing_as(self) -> CapturedOutput | None:
        """The captured call whose random numbers this search uses. A fork uses them too, unless it changes the seed."""
        seed = self.settings.seed
        return self.prompt.captured if seed is not None and seed == self.settings_at(0).seed else None

    def attach(self, parent: "Record", fork_at: int) -> None:
        """Make this record a fork of `parent`. Set its settings and steering first, since they are compared."""
        self.parent = parent
        self.fork_at = fork_at
        self.steps = parent.steps[:fork_at]
        self.changes_prompt = False
        self.invalid_at = parent.invalid_at if parent.invalid_at == fork_at else None
        if self.steering != parent.steering or not self.settings.same_as(parent.settings):
            self.changed_at = fork_at
            self.departs_at = None
        else:
            self.changed_at = None if parent.changed_at is None else min(parent.changed_at, fork_at)

    def latest_with_fix(self, explanation: Explanation) -> Explanation:
        """Return the latest explanation of the same text that found a fix or a width, or the given one if none did."""
        for other in reversed(self.explanations):
            is_same_text = (other.text, other.tokens) == (explanation.text, explanation.tokens)
            if is_same_text and (other.width is not None or other.fixes):
                return other
        return explanation

    def keep_answer(self, answer: Answer) -> None:
        """Add an answer as the latest, in place of any that says the same."""
        data = answer.to_dict()
        self.answers[:] = [*(each for each in self.answers if each.to_dict() != data), answer]

    def notice(self, sentence: str | None) -> None:
        """Add a notice, unless it is empty or is there already."""
        if sentence and sentence not in self.notices:
            self.notices += (sentence,)

    def branch_at(self, number: int) -> "Record":
        """The record of the branch that took step `number`: this one, or one of its ancestors."""
        record = self
        while record.parent and number <= record.fork_at:
            record = record.parent
        return record

    def settings_at(self, number: int) -> Settings:
        """The settings under which step `number` was taken."""
        return self.branch_at(number).settings

    def key_of(self, tokens: Sequence[int]) -> int:
        """The key of the node that generated `tokens` lead to, whether or not the tree holds it."""
        return path_keys(self.root, tokens)[-1]

    @property
    def winner(self) -> tuple[int, ...]:
        """The tokens of the best text or the commonest sample. If there is no result, those of the best live beam."""
        return self.tree.tokens(self.leader(len(self.steps)))

    @property
    def attention_mask(self) -> list[bool]:
        """For each of the prompt's ids, whether the model attends to it."""
        return attention_mask(self.prompt, self.settings)

    def best_result(self) -> Hypothesis | None:
        """The first text that the finished search returns, if it returns any."""
        first = self.hypotheses(self.returned(len(self.steps))[:1])
        return first[0] if first else None

    def outputs(self) -> list[tuple[int, ...]]:
        """The tokens of the texts that a user would use: each distinct sample, or the best `Settings.result_count`."""
        returned = self.returned(len(self.steps))
        return self.sequences(distinct(returned) if self.shape.samples else returned[: self.settings.result_count])

    def score_to_beat(self) -> float | None:
        """The score of the last text that the call returns, or of its best sample. It is None if there is room left."""
        scores = best_first(self.returned(len(self.steps)), "final")["final"]
        last = 0 if self.shape.samples else self.settings.result_count - 1
        return float(scores[last]) if last < len(scores) else None

    def frontier(self, position: int) -> Frontier:
        """The live rows and the finished texts after `position` steps."""
        if position:
            return self.steps[position - 1].frontier
        start = np.zeros(1, ENTRY)
        start["key"], start["rule"] = self.root, NO_RULE
        return Frontier(start, no_entries())

    def stop_reason(self, position: int) -> str | None:
        """Why the search ended, if it has by `position`."""
        return self.steps[position - 1].stop_reason if position else None

    def beams(self, position: int) -> list[Hypothesis]:
        """The live beams after `position` steps, best first. Samples with the same tokens count as one."""
        beams = self.hypotheses(self.frontier(position).live)
        return list(dict.fromkeys(beams)) if self.shape.samples else beams

    def returned(self, position: int) -> np.ndarray:
        """The entries of the finished texts, in the order in which `generate` returns them."""
        frontier = self.frontier(position)
        if self.shape.samples:
            return frontier.pool[is_real(frontier.pool) & (frontier.pool["end"] > 0)]
        # When a captured call is followed, a text's priority is its index in that call's output, counted from the end.
        return best_first(frontier.finished, "priority") if self.following else frontier.finished

    def results(self, position: int) -> list[Hypothesis]:
        """The finished texts after `position` steps."""
        return self.hypotheses(self.returned(position)[: self.settings.returns])

    def leader(self, position: int) -> int:
        """The key of the best live beam or, once the search has ended, of the winner or the commonest sample."""
        finished = self.returned(position)
        live = self.frontier(position).live
        if self.shape.samples and self.stop_reason(position) and len(finished):
            return Counter(finished["key"].tolist()).most_common(1)[0][0]
        ranked = (finished, live) if self.stop_reason(position) else (live, finished)
        return next((int(entries["key"][0]) for entries in ranked if len(entries)), self.root)

    def sequences(self, entries: np.ndarray) -> list[tuple[int, ...]]:
        """The generated tokens of each entry."""
        if not len(entries):
            return []
        rows = self.tree.lineage(entries["key"])[1].tolist()
        return [tuple(row[len(row) - depth :]) for row, depth in zip(rows, entries["depth"].tolist(), strict=True)]

    @property
    def omits_stop_string(self) -> bool:
        """Whether its caller gets a text without the stop string, as from a server. transformers returns it."""
        return self.execution.is_served or (self.prompt.captured is not None and self.prompt.captured.is_logged)

    def output_text(self, tokens: Sequence[int]) -> str:
        """The text of an output as its caller gets it."""
        text = self.vocabulary.text(tokens)
        return self.settings.before_stop(text) if self.omits_stop_string else text

    def hypotheses(self, entries: np.ndarray) -> list[Hypothesis]:
        """Convert entries into `Hypothesis` objects, which have their tokens and text."""
        counts = Counter(entries["key"].tolist()) if self.shape.samples else {}
        nodes = distinct(entries)
        tokens = dict(zip(nodes["key"].tolist(), self.sequences(nodes), strict=True))
        texts = {key: self.output_text(ids) for key, ids in tokens.items()}
        return [
            Hypothesis(
                key,
                tokens[key],
                texts[key],
                total,
                final,
                End(end).name.lower() if end else None,
                group,
                counts.get(key, 1),
            )
            for key, total, final, end, group in entries[["key", "score", "final", "end", "group"]].tolist()
        ]

    def steps_at(self, depth: int) -> list[Step]:
        """The steps whose candidates have a given length."""
        if self.shape.by_depth:
            return self.steps[depth - 1 : depth] if depth else []
        return [step for step in self.steps if step.depth == depth]

    def entry(self, key: int, depth: int) -> tuple[Step, np.void] | None:
        """Find the step in which a node was a candidate, and its entry in that step.

        In diverse search several groups may have an entry for it. The one with the best fate is returned.
        """
        found = [(step, entry) for step in self.steps_at(depth) for entry in step.entries[step.entries["key"] == key]]
        return min(found, key=lambda pair: BEST_FATES.index(pair[1]["fate"]), default=None)

    def next_tokens(self, key: int) -> list[NextToken] | None:
        """The recorded distribution after a node, or None if the search never extended it."""
        for step in self.steps_at(int(self.tree[key]["depth"]) + 1):
            if len(top_logprobs := step.top_logprobs[step.top_logprobs["parent"] == key]):
                return self.read_top_logprobs(top_logprobs, step.rules)
        return None

    def read_top_logprobs(self, top_logprobs: np.ndarray, rules: Sequence[str]) -> list[NextToken]:
        """Convert `TOP_LOGPROB` records into `NextToken` objects, likeliest first and with each token once."""
        tokens = {
            token: NextToken(token, self.vocabulary.name(token), before, after, None if rule < 0 else rules[rule])
            for _, token, before, after, rule in top_logprobs.tolist()
            if max(before, after) > -np.inf
        }
        return sorted(tokens.values(), key=lambda entry: -entry.before)


def attention_mask(prompt: Prompt, settings: Settings) -> list[bool]:
    """Tell, for each of a prompt's ids, whether the model attends to it."""
    if "input_ids" not in prompt.inputs:
        return []
    if "attention_mask" in prompt.inputs:
        return [bool(flag) for flag in prompt.inputs["attention_mask"][0].tolist()]
    # generate hides a decoder's padding by itself, where it can tell it from EOS.
    pad = settings.pad_token_id
    is_hidden = not prompt.encoder_decoder and pad not in settings.eos
    return [not (is_hidden and token == pad) for token in prompt.inputs["input_ids"][0].tolist()]

"""`Search`, the class that users work with.

Its methods take the lock, call into `search`, `analysis` or `render`, and tell any widgets that the search has changed.
"""

import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import EllipsisType
from typing import TYPE_CHECKING, Any

import torch
from tqdm.auto import tqdm

from beamviz.analysis import look_alikes, prompt_scores, verify
from beamviz.analysis.attribution.effects import attribute
from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.investigate import investigate, without_reruns
from beamviz.analysis.expected import Expected, read_expected
from beamviz.analysis.odds.outcomes import odds
from beamviz.analysis.why_not.evidence import Evidence
from beamviz.analysis.why_not.explain import why_not
from beamviz.analysis.why_not.fixes import with_fixes, with_smallest_width
from beamviz.answers.base import Answer
from beamviz.answers.explanation import Explanation
from beamviz.answers.finding import Findings
from beamviz.answers.odds import Odds
from beamviz.api.diagnosis import findings_of
from beamviz.backends.hf import generate_code
from beamviz.backends.hf.inputs import has_images, is_text
from beamviz.backends.hf.inputs.chat import Tools, read_template_keywords
from beamviz.backends.hf.loading import LOAD_OPTIONS
from beamviz.backends.loading import check_setting_names, load_backend
from beamviz.backends.user_call import PromptInput, is_chat
from beamviz.record import archive
from beamviz.record.atomic import replacing
from beamviz.record.record import Execution, Record
from beamviz.record.settings import Settings, check_values
from beamviz.record.step import Hypothesis, NextToken, Step
from beamviz.render import image, page, plot
from beamviz.render.scene import View
from beamviz.render.sentences.verify import verification
from beamviz.render.sentences.why_not import explanation
from beamviz.search import Branch, fork, nodes, resume, run
from beamviz.search.ranked_list import filler_rows
from beamviz.store.tree import PrefixTree

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

Path = str | os.PathLike[str]
Device = str | int | torch.device | None


class Search:
    """The search that ``model.generate`` would run, one token at a time, with every decision on record.

    Parameters
    ----------
    model
        A hub name, the folder of a model or of a PEFT adapter, a loaded ``transformers`` or PEFT model, a pipeline,
        a `Server`, or a function ``ids [n, t] -> logits [n, vocab]``.
    prompt
        Text, chat messages, which may hold images, token ids, or a tokenizer's or processor's output.
    tokenizer
        A tokenizer, its name, or a list of words, one per id. By default the model's own; without one, ids stand in.
    device
        Where a model given by name goes: by default CUDA, else MPS, else the CPU. A loaded model stays where it is.
    audio
        For Whisper, in place of a prompt: a path, or ``(samples, rate)``.
    audio_window
        ``(start, end)`` in seconds. Needed for audio over 30 s.
    tools
        For chat messages: the tools that the model may call, as JSON schemas or as functions with type hints and a
        docstring.
    chat_template_kwargs
        For chat messages: more keywords for ``apply_chat_template``, such as ``{"enable_thinking": False}``.
    **settings
        ``generate``'s keywords, with ``num_beams`` 4 by default; ``choices``, ``strategy``, ``seed``, ``fast`` and
        the strategies' own settings; and for a model given by name ``dtype``, ``device_map``, ``revision``,
        ``trust_remote_code``, ``token`` and ``quantization_config``. None switches an inherited setting off.
    """

    def __init__(
        self,
        model: Any,
        prompt: Any = None,
        tokenizer: Any = None,
        device: Device = None,
        *,
        audio: Any = None,
        audio_window: tuple[float, float] | None = None,
        tools: Tools | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        options = {name: settings.pop(name) for name in LOAD_OPTIONS if name in settings}
        check_setting_names(model, settings)
        check_values(settings)
        template_keywords = read_template_keywords(prompt, tools, chat_template_kwargs)
        source = PromptInput(prompt, audio, audio_window, template_keywords=template_keywords)
        needs_text = is_text(prompt) or any(name in settings for name in ("stop_strings", "force_words", "choices"))
        backend = load_backend(model, tokenizer, device, text=needs_text, images=has_images(prompt), **options)
        self._initialize(Branch.create(backend, source, settings), [])
        self._warn()

    def _initialize(self, branch: Branch, branches: list["Search"]) -> "Search":
        self._branch = branch
        self._record = branch.record
        self._branches = branches
        self._watchers: list[weakref.WeakMethod] = []
        # A loaded search keeps the probe from its file, so that it can be saved again without its model.
        self._model_probe: dict[str, Any] = {}
        branches.append(self)
        return self

    @classmethod
    def _around(cls, branch: Branch, branches: list["Search"]) -> "Search":
        """Wrap an existing branch in a `Search`, and add it to `branches`, the list that it shares with its forks."""
        return cls.__new__(cls)._initialize(branch, branches)

    def _warn(self, known: Iterable[str] = (), stacklevel: int = 3) -> None:
        """Issue a `NoticeWarning` for each notice that is not already `known`."""
        for notice in self.notices:
            if notice not in known:
                warnings.warn(notice, NoticeWarning, stacklevel=stacklevel)

    @contextmanager
    def _working(self, *, thorough: bool = True) -> Iterator[None]:
        """Hold the lock, and have the model checked for changes before it is next used."""
        with self._branch.lock:
            self._branch.expire_fingerprint(thorough=thorough)
            yield

    @contextmanager
    def _changing(self, *, thorough: bool = True) -> Iterator[None]:
        """Do what `_working` does. Afterwards, redraw widgets, even after an interrupt, and warn of new notices."""
        known = self.notices
        try:
            with self._working(thorough=thorough):
                yield
        finally:
            self._notify()
        self._warn(known, stacklevel=5)

    def _refuse_invalid_scores(self) -> None:
        """Record the search to its end, and raise `ValueError` if NaN or +inf ended it."""
        with suppress(Exception):  # the analysis that follows meets the same error, and reports it in its own terms
            self._branch.run_to_end()
        self._branch.require_valid_scores()

    def _notify(self) -> None:
        for reference in self._watchers:
            if watcher := reference():
                watcher(self)

    def __repr__(self) -> str:
        state = "done" if self.done else "running"
        width = self.settings.num_beams
        return f"Search({self.execution.model!r}, num_beams={width}, step {self.position}, {state})"

    def step(self) -> Step:
        """Move one step on. The model runs only if that step is not on record; past the end, raises `ValueError`."""
        with self._changing(thorough=False):
            return self._branch.step()

    def run(self) -> "Search":
        """Step to the end, and return this search."""
        with self._changing():
            while not self.done:
                self._branch.step()
        return self

    def seek(self, position: int) -> "Search":
        """Move the cursor to a recorded step, 0 being before the first token. No model runs."""
        with self._changing():
            self._branch.seek(position)
        return self

    @property
    def position(self) -> int:
        """The cursor: how many steps are in effect."""
        return self._record.position

    @property
    def done(self) -> bool:
        """Whether the search has ended at the cursor."""
        return self.stop_reason is not None

    @property
    def stop_reason(self) -> str | None:
        """A sentence on why the search ended, naming the setting responsible; None until then."""
        return self._record.stop_reason(self.position)

    @property
    def settings(self) -> Settings:
        """The effective settings: ``settings[name].value`` and ``.origin``."""
        return self._record.settings

    @property
    def notices(self) -> tuple[str, ...]:
        """Things to know about this search, such as settings that have no effect."""
        return self._record.notices

    @property
    def execution(self) -> Execution:
        """Which path runs the model and why, and on what device."""
        return self._record.execution

    @property
    def beams(self) -> list[Hypothesis]:
        """The live beams at the cursor, best first."""
        return self._record.beams(self.position)

    @property
    def results(self) -> list[Hypothesis]:
        """The finished texts at the cursor, best first; independent samples are in ``generate``'s order.

        Any filler rows that a captured call returned come last, with the ``finish_reason`` ``filler``.
        """
        return self._record.results(self.position) + (filler_rows(self._record) if self.done else [])

    @property
    def steps(self) -> list[Step]:
        """All recorded steps, those past the cursor included; ``steps[0]`` is step 1."""
        return list(self._record.steps)

    @property
    def nodes(self) -> PrefixTree:
        """The prefix tree, which forks share. ``nodes[key]`` has ``parent``, ``token``, ``depth`` and ``log_prob``."""
        return self._record.tree

    @property
    def name(self) -> str:
        """The name of this branch: ``original``, or a description of what the fork changed."""
        return self._record.name

    @property
    def branches(self) -> list["Search"]:
        """The original search and all its forks, oldest first."""
        return list(self._branches)

    @property
    def explanations(self) -> list[Explanation]:
        """What `why_not` has returned, oldest first. They are saved with the search."""
        return list(self._record.explanations)

    @property
    def answers(self) -> list[Answer]:
        """What `odds`, `attribute`, `diagnose` and `compare` have found, oldest first. These are saved too."""
        return list(self._record.answers)

    @property
    def record(self) -> Record:
        """The data from which figures, tables and files are made. Read it under `lock`, and do not change it."""
        return self._record

    @property
    def lock(self) -> threading.RLock:
        """Hold this to keep other threads from moving any of the branches."""
        return self._branch.lock

    @property
    def max_steps(self) -> int | None:
        """The length limit in new tokens, wherever it came from; None for a file that was opened without its model."""
        return self._branch.plan.max_steps if self._branch.has_model else None

    def watch(self, method: Callable[["Search"], None]) -> None:
        """Call a bound method with this search after each move or answer, for as long as its object lives."""
        if (reference := weakref.WeakMethod(method)) not in self._watchers:
            self._watchers.append(reference)

    def next_tokens(self, key: int) -> list[NextToken]:
        """The likeliest tokens after a node, before and after the rules. Runs the model if the search never did."""
        with self._working():
            if key not in self.nodes:
                raise ValueError(f"No node has the key {key}.")
            recorded = self._record.next_tokens(key)
            return run(nodes.next_tokens(self._branch, key)) if recorded is None else recorded

    def score_prompt(self) -> list[float | None]:
        """The model's log-probability of each of the prompt's ``input_ids``, given those before it.

        It is None for the first token, and for tokens that the attention mask hides. A prompt that the model does not
        predict, such as an encoder's input or one with an image, raises `ValueError`.
        """
        with self._working():
            return prompt_scores.score_prompt(self._branch)

    def verify(self) -> verify.Verification:
        """Run ``generate`` with your inputs and keywords, and compare its output with this search's.

        The result is truthy if they are equal. If not, its message says where they differ.
        """
        with self._changing():
            self._refuse_invalid_scores()
            return verification(self._record, verify.verify(self._branch))

    def generate_call(self) -> str:
        """Python code that reproduces this search with ``generate``, or a comment on why none does."""
        return generate_code.generate_call(self._record)

    def why_not(
        self,
        wanted: Any,
        *,
        instead_of: str | None = None,
        complete: bool | None = None,
        max_width: int | None = None,
        fix: bool = False,
        progress: bool | Callable[[range], Iterable[int]] = True,
    ) -> Explanation:
        """Follow a text through the whole search, and say why it was or was not returned. The cursor stays.

        Parameters
        ----------
        wanted
            Text or token ids, without the prompt.
        instead_of
            A part of the output, such as one JSON value, in whose place the text is put. The answer then has the
            probability of both at that place, each summed over its spellings.
        complete
            Whether the text is a whole output, to which EOS is added, or only the start of one. By default it is a
            whole output for an encoder-decoder model or if it is one of the ``choices``, and otherwise a start.
        max_width
            Also find the smallest ``num_beams`` that returns it, by rerunning at each width up to this one.
        fix
            Also look for the smallest changes of settings that return it, in at most 64 reruns; see ``fixes``.
        progress
            Whether to show a bar for the widths; or a function that wraps the widths, as ``tqdm`` does.
        """
        branch = self._branch

        def wrap_widths(widths: range) -> Iterable[int]:
            return progress(widths) if callable(progress) else tqdm(widths, "widths", leave=False, disable=not progress)

        async def gather_evidence() -> Evidence:
            evidence = await why_not(branch, wanted, complete, instead_of)
            if fix:
                evidence = await with_fixes(branch, evidence)
            if max_width is not None:
                evidence = await with_smallest_width(branch, evidence, max_width, wrap_widths)
            return evidence

        with self._changing():
            explained = explanation(self._record, branch.plan, run(gather_evidence()))
            self._record.explanations.append(explained)
        return explained

    def odds(self, outcome: Any, budget: int = 0, *, rollouts: int = 32, progress: bool = True) -> Odds:
        """How often this sampling search writes a text with an outcome, and at which tokens that is decided.

        Parameters
        ----------
        outcome
            A function from a finished text to true or false; words to look for, in any case; a compiled pattern; or a
            list of choices, of which the first is the outcome and each gets its own odds.
        budget
            How many of the likeliest prefixes to expand, which tightens the bounds and the interval.
        rollouts
            How many fresh samples confirm each side of a turning point. With 0, turning points are not sought.
        progress
            Whether to show bars.
        """
        with self._changing():
            if self.settings.is_plain_sampling:  # `odds` refuses any other search without running it
                self._refuse_invalid_scores()
            answer = odds(self._branch, outcome, budget, rollouts, progress)
            self._record.answers.append(answer)
        return answer

    def attribute(
        self, text: Any, instead_of: Any = None, *, spans: Sequence[str] | None = None, progress: bool = True
    ) -> "pd.DataFrame":
        """Find which parts of the prompt make the model start its output with `text`, or prefer that to `instead_of`.

        The table has a row for each part, with its ``text`` and its ``effect``, and it prints the largest effects as
        sentences. The effect is how far the model's log-probability of `text` falls when the part is left out. With
        `instead_of`, it is how far the difference between the two log-probabilities falls. Afterwards, ``answers[-1]``
        shows the prompt coloured by effect.

        The parts are words or, in a long prompt, sentences and paragraphs. To choose them yourself, give `spans`, a
        list of texts that are in the prompt, such as retrieved passages.
        """
        from beamviz.render.dataframe import effects_table  # pandas is slow to import

        with self._changing():
            self._refuse_invalid_scores()
            answer = attribute(self._branch, text, instead_of, spans, progress)
            self._record.answers.append(answer)
        return effects_table(answer)

    def diagnose(
        self, expected: Expected | None = None, example: str | None = None, *, choices: Any = None, rerun: bool = True
    ) -> Findings:
        """Find out what is wrong with this call, by rerunning it with changes until the fewest put it right.

        The result lists the causes, in the order of `beamviz.checks`, and then the notes, which are facts without
        advice. It is empty if nothing was noticed. The cursor does not move.

        Parameters
        ----------
        expected
            A text that the output should contain, a compiled pattern, or a function from the output to true or false.
        example
            One text as the model was trained on it. Its format and its ending are compared with the call's.
        choices
            What the call's own constraint is meant to allow: `Choices`, or a list of texts or of ids.
        rerun
            With False the model is not run. That is quick, but most causes then remain notes.
        """
        judge = None if expected is None else read_expected(expected)
        with self._changing():
            case = Case.to_diagnose(self._branch.run_to_end(), judge, example, choices, may_run=rerun)
            diagnosis = run(investigate(case)) if rerun else without_reruns(case)
            findings = findings_of(diagnosis, self._adopt_fixed)
            if findings or rerun:
                self._record.keep_answer(findings)
            return findings

    def _adopt_fixed(self, make: Callable[[], Branch]) -> "Search":
        """Turn the rerun of a finding into a search. It is one of the branches, unless it runs a copy of the model."""
        with self._changing():
            branch = make()
            branch.seek(len(branch.record.steps))
            if known := [search for search in self._branches if search._branch is branch]:
                return known[0]  # the same fixes were applied in another order
            return self._around(branch, self._branches if branch.backend is self._branch.backend else [])

    def fork(
        self,
        force: Any = None,
        ban: Any = None,
        *,
        node: int | None = None,
        prompt: Any = None,
        tools: Tools | EllipsisType | None = ...,
        chat_template_kwargs: Mapping[str, Any] | EllipsisType | None = ...,
        **settings: Any,
    ) -> "Search":
        """A new search from the cursor, which shares this one's nodes and earlier steps and leaves it as it is.

        Parameters
        ----------
        force
            Text or ids with which the best live beam must continue. The other beams and finished texts are dropped.
        ban
            A text, an id, or a list of them, which may not be written from here on.
        node
            A candidate's key: continue from that node, even if it was pruned or banned, instead of from the cursor.
        prompt
            Start over from this prompt, with the same settings and bans, and any text that is forced from the start.
        tools, chat_template_kwargs
            For a `prompt` of chat messages. Each replaces this search's if it is given, and None removes them.
        **settings
            Settings to change from here on, ``num_beams`` included.
        """
        if prompt is None and (tools is not ... or chat_template_kwargs is not ...):
            name = "chat_template_kwargs" if tools is ... else "tools"
            raise ValueError(f"{name} changes the prompt, so pass the chat messages again as prompt=.")
        with self._changing(thorough=prompt is not None):  # other forks check the model before using a cache
            if prompt is None:
                branch = fork.fork(self._branch, force, ban, node, settings, self.position)
            elif force is None and ban is None and node is None:
                inherited = dict(self._record.prompt.template_keywords) if is_chat(prompt) else {}
                inherited_tools = inherited.pop("tools", None)
                keywords = read_template_keywords(
                    prompt,
                    inherited_tools if tools is ... else tools,
                    inherited if chat_template_kwargs is ... else chat_template_kwargs,
                )
                branch = fork.start_over(self._branch, PromptInput(prompt, template_keywords=keywords), settings)
            else:
                raise ValueError("A fork with a new prompt takes no force, ban or node; fork its result for those.")
            forked = self._around(branch, self._branches)
        forked._warn(self.notices)
        return forked

    def fork_without(self, *, force: bool = False, ban: Any = None) -> "Search":
        """A new search from step 0, without this one's forced text if `force` is true, and without the bans `ban`."""
        with self._changing(thorough=False):
            return self._around(fork.fork_without(self._branch, force, ban), self._branches)

    def look_alikes(self, threshold: float = 0.9) -> look_alikes.LookAlikes:
        """Mark the recorded beams whose last hidden states are within a cosine `threshold` of a better beam's."""
        with self._changing():
            return look_alikes.find_look_alikes(self._branch, threshold)

    def figure(
        self,
        *,
        first_step: int | None = None,
        first_row: int | None = None,
        width: int = 1100,
        overview: bool | None = None,
    ) -> "go.Figure":
        """Draw the tree and scores at the cursor with Plotly. The figure is `width` pixels wide, and drags to pan.

        A large search is drawn as phrases or blocks, unless `overview` is false or the first step or row is given.
        """
        with self._branch.lock:
            view = replace(View.of(self._record), overview=overview)
            return plot.figure(self._record, view, first_step, first_row, width)

    def to_image(
        self,
        path: Path,
        *,
        steps: Sequence[int] | None = None,
        chart: bool = True,
        font_size: float = 11,
        wanted: bool = True,
        overview: bool | None = None,
    ) -> None:
        """Write all recorded steps, with the prompt and the answers so far, as ``.svg``, ``.pdf`` or ``.png``.

        Parameters
        ----------
        steps
            The first and the last step to draw. The tree is then as it stood after the last.
        chart
            Whether the scores are drawn under the tree.
        font_size
            The size of the tokens, in pixels. All else scales with it.
        wanted
            Whether the explanations of `why_not` are shown, and the text last asked about is drawn.
        overview
            Whether to draw phrases or blocks in place of tokens. By default, a large search gets them.
        """
        with self._branch.lock, replacing(path) as file:
            view = View.of(self._record, len(self._record.steps))
            if not wanted:
                view = View(view.position, odds=view.odds)
            view.overview = overview
            file.write(image.image(self._record, view, os.path.splitext(path)[1], steps, chart, font_size))

    def to_dataframe(self) -> "pd.DataFrame":
        """A row per recorded candidate."""
        from beamviz.render.dataframe import candidate_table  # pandas is slow to import

        with self._branch.lock:
            return candidate_table(self._record)

    def to_html(self, path: Path) -> None:
        """Write one page that shows every branch with no network, Python or model."""
        with self._branch.lock, replacing(path) as file:
            file.write(page.render([search.record for search in self._branches], self._record).encode())

    def save(self, path: Path) -> None:
        """Write the search with all its branches, explanations and answers to one file, atomically; see `load`."""
        with replacing(path) as file:
            file.write(archive.to_bytes(self._archives()))

    def _archives(self, *, runs_model: bool = True) -> list[archive.Archive]:
        """Collect the branches for saving, with one archive for those that have one prompt and so share a tree.

        Without `runs_model`, the model is identified by the scores on record, and not by a forward pass, and it is
        not described.
        """
        by_prompt: dict[int, list[Search]] = {}
        archives = []
        with self._working():
            for search in self._branches:
                by_prompt.setdefault(id(search.nodes), []).append(search)
            for branches in by_prompt.values():
                original = branches[0]
                original._branch.expire_fingerprint()
                model_probe = original._model_probe or resume.model_probe(original._branch, runs_model=runs_model)
                current = branches.index(self) if self in branches else None
                description = original._branch.description if runs_model else None
                records = [search._record for search in branches]
                numbers = tuple(map(self._branches.index, branches))
                archives.append(archive.Archive(records, current, model_probe, description, numbers))
        return archives


class NoticeWarning(UserWarning):
    """The category of the warnings that report `Search.notices`.

    To silence them, call ``warnings.filterwarnings("ignore", category=beamviz.NoticeWarning)``.
    """

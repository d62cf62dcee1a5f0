"""Measure how much a model prefers a text after each of many prompts that differ in a small part."""

from collections.abc import Sequence

from beamviz.analysis.attribution.words import PromptForm
from beamviz.backends.user_call import PromptInput
from beamviz.record.vocabulary import Ids
from beamviz.search import Branch, Overrides, gather, score, start_rerun
from beamviz.search.scoring import log_probs_of_endings


class Preferences:
    """Gives the log-probability of the first of `texts`, minus that of the second if there is one.

    On the shared-prefix path of a decoder, each prompt is scored as if the model had written all of it but its first
    token. The prompts then form one tree, and whatever beginning they share with the whole prompt is run only once.
    """

    def __init__(self, branch: Branch, texts: Sequence[Ids], whole_prompt: PromptForm) -> None:
        self._branch = branch
        self._texts = texts
        self._whole_prompt = whole_prompt
        chosen = branch.record.settings.chosen()
        self._settings = {"num_beams": 1, "do_sample": False, "max_new_tokens": max(map(len, texts))}
        self._settings |= {name: chosen[name] for name in ("fast", "decoder_start_token_id") if name in chosen}
        self._whole_ids: Ids = ()
        self._tree: Branch | None = None
        can_share = not branch.record.prompt.encoder_decoder and not branch.record.execution.is_served
        if can_share and (ids := self._ids(whole_prompt)):
            tree = self._open({"input_ids": ids[:1], "attention_mask": [1]})
            if tree.record.execution.path == "shared_prefix":
                self._whole_ids, self._tree = ids, tree

    async def after(self, prompts: Sequence[PromptForm]) -> list[float]:
        """Measure the preference after each prompt."""
        all_ids = {} if self._tree is None else dict(enumerate(map(self._ids, prompts)))
        in_tree = {index: ids for index, ids in all_ids.items() if ids[:1] == self._whole_ids[:1]}
        others = [index for index in range(len(prompts)) if index not in in_tree]
        tasks = [self._in_tree(list(in_tree.values())), *(self._alone(prompts[index]) for index in others)]
        values = [value for part in await gather(tasks) for value in part]
        found = dict(zip([*in_tree, *others], values, strict=True))
        return [found[index] for index in range(len(prompts))]

    async def _in_tree(self, prompts: list[Ids]) -> list[float]:
        if self._tree is None or not prompts:
            return []
        # The whole prompt is asked for every time, so that the cache keeps it.
        pairs = [(ids[1:], text) for ids in (*prompts, self._whole_ids) for text in self._texts]
        values = iter(await log_probs_of_endings(self._tree, pairs))
        return [_preference([next(values) for _ in self._texts]) for _ in prompts]

    async def _alone(self, prompt: PromptForm) -> list[float]:
        opened = self._open(prompt)
        scored = await gather(score(opened, text, with_rules=False) for text in self._texts)
        if any(each.bounded for each in scored):
            self._accept_bound(prompt)
        return [_preference([each.sums[-1] for each in scored])]

    def _accept_bound(self, prompt: PromptForm) -> None:
        """Raise a `ValueError` unless a server's upper bound on a text's probability still tells something.

        It does if a part of the prompt was left out and there is no rival text. Then it gives that part's least effect.
        """
        unlisted = f"The server lists only its top {self._branch.backend.capabilities.top_logprobs} tokens"
        if prompt == self._whole_prompt:
            raise ValueError(f"{unlisted}, and a token of the text is not among them, so no effect can be measured.")
        if len(self._texts) > 1:
            raise ValueError(f"{unlisted}, and without a part of the prompt it drops a text. Leave instead_of out.")
        self._branch.record.notice(
            f"{unlisted}. Where the text drops out of them, an effect is at least what is shown."
        )

    def _open(self, prompt: object) -> Branch:
        return start_rerun(self._branch, Overrides(self._settings, prompt=prompt, keeps_settings=False), fastest=True)

    def _ids(self, prompt: PromptForm) -> Ids:
        record = self._branch.record
        read = self._branch.backend.read_prompt(PromptInput(prompt).inheriting(record.prompt), record.settings)
        is_plain = "input_ids" in read.inputs and read.inputs.keys() <= {"input_ids", "attention_mask"}
        return tuple(read.inputs["input_ids"][0].tolist()) if is_plain else ()


def _preference(log_probs: list[float]) -> float:
    wanted, *rival = log_probs
    return wanted - sum(rival)

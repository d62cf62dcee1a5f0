"""The two calls that are being compared, and the differences that have been found between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from beamviz.analysis.compare.served.disagreement import Disagreement, LocalIds, measure
from beamviz.backends.protocol import ServedPrompt
from beamviz.experiments import Change, Goal
from beamviz.experiments.calls import output_of
from beamviz.search import Branch


@dataclass(frozen=True, eq=False)
class ServedDifference:
    """One way in which the two calls differ, and what removing it did.

    Attributes
    ----------
    kind
        ``prompt``, ``template``, ``tokens``, ``truncated_prompt``, ``cut_off``, ``setting``, ``weights``,
        ``rounding`` or ``unrepeatable``.
    local, served
        What each side has: a text, token ids, a number of tokens or a setting's value.
    rerun
        The search without the difference, and whether it `agrees` with the other side.
    effect
        When sampling: the chance that this alone changes a token of the text.
    numbers
        The disagreement that shows it.
    is_served_unknown
        Whether the request left a setting to a server that does not tell its defaults.
    """

    kind: str
    is_cause: bool
    setting: str | None = None
    local: Any = None
    served: Any = None
    rerun: Branch | None = None
    agrees: bool = False
    effect: float | None = None
    numbers: Disagreement | None = None
    is_served_unknown: bool = False


class ServedComparison:
    """A `local` and a `served` search, and their `differences`.

    The stages replace the two searches with reruns that are more alike. The other attributes describe the calls as
    the user made them.

    Attributes
    ----------
    local_prompt_ids, local_text
        The prompt that the local model attends to, as ids and as a text without BOS.
    prompt
        The prompt as the server read it.
    first_numbers
        How far the two models' numbers were apart before anything was changed.
    """

    def __init__(self, local: Branch, served: Branch) -> None:
        self.local = local
        self.served = served
        self.differences: list[ServedDifference] = []
        self.first_numbers: Disagreement | None = None
        self.local_ids = LocalIds(local, served)
        record = local.record
        is_seen = record.attention_mask
        self.local_prompt_ids = tuple(record.prompt.inputs["input_ids"][0][is_seen].tolist())
        self.local_text = self.without_bos(record.vocabulary.spell(self.local_prompt_ids, start=False))
        self.prompt = self.served_prompt()

    @property
    def is_sampled(self) -> bool:
        return self.local.record.settings.do_sample or self.served.record.settings.do_sample

    @property
    def agrees(self) -> bool:
        """Whether the outputs are the same. Two samples can only be so by chance, which shows nothing."""
        return not self.is_sampled and output_of(self.local) == output_of(self.served)

    def served_prompt(self) -> ServedPrompt:
        """Give the prompt as the server read it in the latest rerun."""
        prompt = self.served.session.served_prompt()
        assert prompt is not None
        return prompt

    def without_bos(self, text: str) -> str:
        """Drop what the tokenizer puts before every text, since a server adds that by itself."""
        special_ids = self.local.backend.special_ids
        added = () if special_ids is None else special_ids.added_before
        return text.removeprefix(self.local.record.vocabulary.spell(added, start=False))

    async def measure(self) -> Disagreement | None:
        """Measure how far the two models' numbers are apart now."""
        return await measure(self.local, self.served, self.local_ids)


async def _other_text(reruns: Sequence[Branch], changes: Sequence[Change]) -> set[str]:
    return set() if output_of(reruns[0]) == output_of(reruns[1]) else {"other text"}


#: The goal that the local call and the served one write the same text.
SAME_TEXT = Goal(_other_text)

"""What a search knows of the model that made it, and how two such models differ."""

from dataclasses import dataclass, field
from typing import Any

from beamviz.answers.difference import Difference

#: Entries by their names. The name of a nested one has dots, as in ``rope_parameters.rope_theta``.
Entries = dict[str, Any]


@dataclass(frozen=True)
class ModelDescription:
    """Enough about a ``transformers`` model to tell later how another differs from it. It holds no weights.

    Attributes
    ----------
    model
        Its ``dtype``, ``attention``, ``quantization``, and the ``adapters`` that act.
    tokenizer
        Its ``chat_template``, its special tokens, and a ``checksum`` of its vocabulary.
    version
        The version of each library.
    tied
        For each tensor that is the very same as an earlier one, the name of that one.
    checksums
        The checksum of each tensor. Names are those of the bare model, whatever adapter is wrapped around it.
    """

    model: Entries
    config: Entries
    adapter_config: Entries
    tied: dict[str, str]
    checksums: dict[str, str]
    generation_config: Entries = field(default_factory=dict)
    tokenizer: Entries = field(default_factory=dict)
    version: Entries = field(default_factory=dict)

    def entry_differences(self, reference: "ModelDescription", source: str) -> list[Difference]:
        """List the entries that differ. A part that only one side has, such as an adapter's config, is passed over."""
        found = []
        for part in ("config", "adapter_config", "model", "tokenizer", "version"):
            own, other = getattr(self, part), getattr(reference, part)
            for name in own | other if own and other else ():
                if own.get(name) != other.get(name):
                    found.append(Difference(part, name, own.get(name), other.get(name), source))
        other_kind = [each for each in found if each.name == "model_type"]
        return other_kind or found  # two kinds of model have no entry in common

    def checksum_differences(self, reference: "ModelDescription", source: str) -> list[Difference]:
        """List the tensors whose checksums differ. In another dtype all do, which tells nothing, so none is listed."""
        if not self.has_checksums_like(reference):
            return []
        return [
            Difference("tensor", name, self._checksum_words(name), reference._checksum_words(name), source)
            for name, checksum in self.checksums.items()
            if reference.checksums.get(name, checksum) != checksum
            and (name not in self.tied or self.tied[name] != reference.tied.get(name))
        ]

    def has_checksums_like(self, other: "ModelDescription") -> bool:
        """Whether equal weights would have equal checksums in both."""
        is_stored_alike = all(self.model.get(name) == other.model.get(name) for name in ("dtype", "quantization"))
        return is_stored_alike and self.config.get("model_type") == other.config.get("model_type")

    def _checksum_words(self, name: str) -> str:
        return f"the checksum {self.checksums[name][:8]}" + self.tie_words(name)

    def tie_words(self, name: str) -> str:
        """Say to which tensor another is tied, if to any."""
        return f" (tied to {self.tied[name]})" if name in self.tied else ""

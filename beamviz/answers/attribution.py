"""`Attribution`, which `Search.attribute` adds to the answers."""

from dataclasses import dataclass

import numpy as np

from beamviz.answers.base import Answer
from beamviz.text.html import literal, tinted
from beamviz.text.numbers import probability
from beamviz.text.words import quote, visible

#: An attribution's sentences name at most this many effects, and none that is smaller than `_SMALLEST_EFFECT`.
_LARGEST_EFFECTS = 3
_SMALLEST_EFFECT = 0.05


@dataclass(frozen=True, repr=False)
class Attribution(Answer):
    """How much each word of a prompt makes the model prefer `text`.

    `preference` is the log-probability of `text`, minus that of `instead_of` if it was given. `pieces` is the prompt
    split into parts, and `effects` is how far the preference falls without each of them. The effect is None for a piece
    that was never left out, such as a special token.
    """

    text: str
    instead_of: str | None
    preference: float
    pieces: list[str]
    effects: list[float | None]

    def __repr__(self) -> str:
        pairs = [(effect, piece) for piece, effect in zip(self.pieces, self.effects, strict=True) if effect is not None]
        pairs.sort(key=lambda pair: -abs(pair[0]))
        if self.instead_of:
            rival = quote(self.instead_of)
            sentences = [f"Given only {quote(self.text)} and {rival}, the model gives the first {self._chance(0)}."]
        else:
            sentences = [f"The model gives {quote(self.text)} {self._chance(0)}."]
        for effect, piece in pairs[:_LARGEST_EFFECTS]:
            if abs(effect) >= _SMALLEST_EFFECT:
                verb = "falls" if effect > 0 else "rises"
                sentences.append(f"Without {quote(piece.strip(), 60)}, that {verb} to {self._chance(effect)}.")
        if len(sentences) == 1:
            sentences.append("Leaving out any one part of the prompt hardly changes that.")
        return " ".join(sentences)

    def _chance(self, effect: float) -> str:
        """Give the text's probability once the preference has fallen by `effect`."""
        preference = self.preference - effect
        return probability(-float(np.logaddexp(0, -preference)) if self.instead_of else preference)

    def html(self) -> str:
        """Show the prompt, coloured by the effect of each word."""
        scale = max(0.5, *(abs(effect or 0) for effect in self.effects))
        pairs = zip(self.pieces, self.effects, strict=True)
        prose = "".join(tinted(piece, effect and effect / scale, f"{effect or 0:+.2f}") for piece, effect in pairs)
        key = f"The prompt, where it {tinted('speaks for', 0.6, '')} or {tinted('against', -0.6, '')} the text:"
        return f"<div><small>{key}</small></div><div>{prose}</div><div>{literal(visible(repr(self)))}</div>"

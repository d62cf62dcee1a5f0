"""What an audit does with one row."""

import unicodedata
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from beamviz.analysis.why_not import why_not
from beamviz.auditing.rows import Row
from beamviz.models.fast.kernels import repeatable_kernels
from beamviz.models.inputs import Source
from beamviz.models.options import notices, resolve
from beamviz.models.subject import Subject
from beamviz.models.usercode import Holdings, hold
from beamviz.record.archive import encode_value
from beamviz.search.engine import Engine
from beamviz.strategies import Plan
from beamviz.strategies.choice import choose

EXPLAINED = ("verdict", "step", "token", "rank", "margin", "rule", "score", "best_score", "probability", "outcome")
FIELDS = ("num_beams", *EXPLAINED, "output", "output_length", "output_score", "explanation", "error")


@dataclass(frozen=True)
class Job:
    """A model, and the terms on which every row is searched."""

    subject: Subject
    prefix: str
    widths: tuple[int, ...]
    complete: bool | None
    settings: dict[str, Any]

    @cached_property
    def _holdings(self) -> Holdings:
        """The user's code as it was before any row, which is how every row gets it."""
        return hold(resolve(self.subject, self.settings | {"num_beams": self.widths[0]}), {}, {}, 0)

    def check(self) -> list[str]:
        """Refuse settings that would fail for every row, and return the notices that hold at every width."""
        found = []
        for width in self.widths:
            settings = resolve(self.subject, self.settings | {"num_beams": width})
            plan = Plan(width, 1, "", 1.0, False, settings.do_sample, (), None, ())
            choose(settings, plan, self.subject.vocabulary)
            found.append(notices(settings))
        return [notice for notice in found[0] if all(notice in others for others in found)]

    def describe(self) -> dict[str, Any]:
        """What must be the same for an audit to resume."""
        effective = resolve(self.subject, self.settings | {"num_beams": self.widths[0]})
        return {
            "model": self.subject.name,
            "dtype": str(getattr(self.subject.model, "dtype", None)),
            "prefix": self.prefix,
            "num_beams": self.widths,
            "complete": self.complete,
            "settings": {
                name: encode_value(effective.value(name)) for name in sorted(effective) if name != "num_beams"
            },
        }

    @repeatable_kernels()  # so that any rank, in any run, gives the same row, and so does opening it again
    def open(self, source: Any, width: int) -> Engine:
        """The search for one source."""
        settings = self.settings | {"num_beams": width}
        if self.subject.kind.listens:
            return Engine.create(self.subject, Source(audio=source), settings, self._holdings)
        if self.prefix and not isinstance(source, str):
            raise ValueError("A prefix cannot be put before token ids.")
        return Engine.create(
            self.subject, Source(self.prefix + source if self.prefix else source), settings, self._holdings
        )

    def wanted(self, reference: Any) -> Any:
        """The reference as the model would write it: a continuation's first word follows a space."""
        first = reference[0]
        is_word = isinstance(first, str) and first.isalnum() and unicodedata.east_asian_width(first) not in "WF"
        return " " + reference if is_word and not self.subject.encoder_decoder else reference

    def run(self, row: Row) -> dict[str, Any]:
        """A row's journal entry."""
        results = [dict.fromkeys(FIELDS) | {"num_beams": width} | self._result(row, width) for width in self.widths]
        return {"row": row.index, "source": row.source, "reference": row.reference, "results": results}

    def _result(self, row: Row, width: int) -> dict[str, Any]:
        if row.problem:
            return {"verdict": "error", "error": row.problem}
        try:
            engine = self.open(row.source, width).complete()
            answer = why_not(engine, self.wanted(row.reference), self.complete)
        except (ValueError, TypeError, LookupError, torch.OutOfMemoryError) as error:
            return {"verdict": "error", "error": f"Row {row.index}: {error}"}
        result = {name: getattr(answer, name) for name in EXPLAINED} | {"explanation": str(answer)}
        for best in engine.record.results(len(engine.record.steps))[:1]:
            result |= {"output": best.text, "output_length": len(best.tokens), "output_score": best.score}
        return result

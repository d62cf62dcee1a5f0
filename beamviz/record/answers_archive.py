"""Convert the answers of a search to and from the form in which a file holds them."""

from dataclasses import replace
from typing import Any

from beamviz.answers.attribution import Attribution
from beamviz.answers.base import Answer
from beamviz.answers.comparison import ComparisonSummary, Rescoring
from beamviz.answers.difference import Difference
from beamviz.answers.explanation import Fix
from beamviz.answers.finding import Finding, Findings
from beamviz.answers.odds import Odds
from beamviz.record.container import typed


def answer_data(answer: Answer) -> dict[str, Any]:
    """Give an answer as a file holds it: its `to_dict`, with its kind and without what follows from its fields."""
    data = {"kind": type(answer).__name__} | answer.to_dict()
    del data["sentence"]
    if isinstance(answer, Odds):
        data["choices"] = [[name, answer_data(odds)] for name, odds in answer.choices.items()]
    return data


def read_answer(data: dict[str, Any]) -> Answer:
    """The inverse of `answer_data`."""
    if data["kind"] == "Findings":
        return Findings(
            typed(data["findings"], list[Finding]),
            typed(data["symptoms"], tuple[str, ...]),
            typed(data["summary"], str),
            data["fix"] and typed(data["fix"], Fix),
            typed(data["has_reruns"], bool),
            typed(data.get("differences", []), list[Difference]),
        )
    if data["kind"] == "Odds":
        choices: dict[str | None, Any] = {name: read_answer(odds) for name, odds in data["choices"]}
        return replace(typed(data | {"choices": {}}, Odds), choices=choices)
    kinds: dict[str, type[Answer]] = {kind.__name__: kind for kind in (Rescoring, Attribution, ComparisonSummary)}
    return typed(data, kinds[data["kind"]])

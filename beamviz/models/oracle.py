"""Run the real `generate` on a search's own inputs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from beamviz.models.prepare import call_keywords
from beamviz.models.session import Session
from beamviz.record.entries import RULED_OUT, final_score
from beamviz.record.settings import Settings


@dataclass(frozen=True)
class Generated:
    """What `generate` returned, without padding or filler rows, and the beams that it extended at each step."""

    sequences: list[tuple[int, ...]]
    scores: list[float | None]
    beams: list[set[tuple[int, ...]]]


def run_generate(session: Session, settings: Settings) -> Generated:
    """Call `generate`, seeded like the search, and leave the global random state as it was."""
    prepared, device = session.prepared, session.device
    outer = prepared.model if session.subject.is_function else session.subject.model
    start, width = len(prepared.prompt.start), settings.num_beams
    keywords = call_keywords(session.subject, outer, prepared.prompt, settings)
    beams: list[set[tuple[int, ...]]] = []

    def watch(ids: Tensor, scores: Tensor) -> Tensor:
        beams.append(set(map(tuple, ids[:, start:].tolist())))
        return scores

    keywords["logits_processor"].append(watch)
    keywords |= {"return_dict_in_generate": True, "output_scores": True}
    keywords |= session.subject.kind.check_keywords()
    if session.subject.kind.n_best:
        keywords["num_return_sequences"] = settings.chosen().get("num_return_sequences", width)
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type="cuda" if on_cpu else device.type):
        seeded = torch.Generator(device).manual_seed(settings.seed or 0).get_state()
        torch.set_rng_state(seeded) if on_cpu else torch.get_device_module(device).set_rng_state(seeded, device)
        with session.subject.kind.calling():
            output = outer.generate(**keywords)

    rows = output.sequences[:, start:].tolist()
    if width == 1:
        return Generated([tuple(rows[0])], [None], beams)
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    penalty = settings.length_penalty
    real = [
        (tuple(row[:length]), score)
        for row, length, score in zip(rows, lengths, output.sequences_scores.tolist(), strict=True)
        if length and min(score, final_score(score, length, -penalty)) > RULED_OUT / 2
    ]
    return Generated([row for row, _ in real], [score for _, score in real], beams)

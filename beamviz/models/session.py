"""A model made ready for one search: what the layers above need, with no ``transformers`` name showing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from beamviz.models.fast.admission import shared_prefix_runner
from beamviz.models.loading import Subject
from beamviz.models.prepare import Prepared, prepare
from beamviz.models.reference import ReferenceRunner
from beamviz.record.record import Execution, Prompt
from beamviz.record.settings import Settings


@dataclass(frozen=True, eq=False)
class Session:
    """A prepared search and the runner that serves it."""

    subject: Subject
    prepared: Prepared
    runner: Any
    execution: Execution

    @property
    def device(self) -> torch.device:
        """Where ids and scores live."""
        return self.subject.device

    def ids(self, tokens: np.ndarray | Sequence[Sequence[int]]) -> Tensor:
        """Rows of generated tokens with the prompt before them, on the device."""
        rows = np.asarray(tokens, np.int64)
        start = np.broadcast_to(np.array(self.prepared.prompt.start), (len(rows), len(self.prepared.prompt.start)))
        return torch.tensor(np.concatenate([start, rows], 1), device=self.device)

    def logits_along(self, tokens: Sequence[int], count: int) -> Tensor:
        """``[count, vocab]``: the logits after each of the `count` longest prefixes of `tokens`, in one pass."""
        scorer = self.runner if self.subject.is_function else ReferenceRunner(self.prepared)
        with torch.no_grad():
            return scorer.logits_along(self.ids([tokens]), count)

    def last_states(self, ids: Tensor, paths: np.ndarray) -> Tensor:
        """``[n, hidden]``: what the output layer sees for each of `ids`, whose rows must be distinct."""
        if self.subject.is_function:
            raise ValueError("A plain function has no hidden states; look-alike beams need a transformers model.")
        seen: list[Tensor] = []
        head = self.runner.model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])), torch.no_grad():
            self.runner.next_logits(ids, paths)
        shared = self.execution.path == "shared_prefix"
        return (seen[-1][0, -len(ids) :] if shared else seen[-1][:, -1]).float().cpu()


def open_session(subject: Subject, prompt: Prompt, settings: Settings, parent: Session | None = None) -> Session:
    """Prepare a search and choose its path. A fork that `parent`'s runner suits shares it, and so its cache."""
    prepared = prepare(subject, prompt, settings)
    if parent is not None and parent.prepared.prompt.start != prepared.prompt.start:
        raise ValueError("These settings change the decoder's first tokens, so they need a new Search, not a fork.")
    if subject.is_function:
        runner, reason = prepared.model, "the model is a plain function"
    else:
        runner = shared_prefix_runner(prepared, settings.fast)
        reason = runner if isinstance(runner, str) else ""
        if reason:
            runner = ReferenceRunner(prepared, replay=settings.strategy != "exact")
        elif parent is not None and parent.execution.path == "shared_prefix":
            runner = parent.runner
    execution = Execution(
        "reference" if reason else "shared_prefix",
        reason or f"the {prepared.model.config.model_type} architecture suits it, and its first-use check agreed",
        subject.name,
        str(subject.device),
        "float32" if subject.is_function else str(prepared.model.dtype).removeprefix("torch."),
    )
    return Session(subject, prepared, runner, execution)

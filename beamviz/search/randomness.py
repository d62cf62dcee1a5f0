"""The random numbers of one search. Their state stays on the host."""

import numpy as np
import torch

from beamviz.record.step import NO_STATE


class Randomness:
    """Draws the numbers that the global generator would after ``torch.manual_seed(seed)``, without touching it.

    Each step stores the generator's state after it, so that the search can be repeated or forked from any step.
    """

    def __init__(self, seed: int | None, device: torch.device) -> None:
        self._seed = seed
        self._generator = torch.Generator(device)

    def resume(self, state: np.ndarray, taken: int) -> torch.Generator:
        """Return the generator for the step that follows `taken` steps. `state` is what the last of them stored."""
        if self._seed is None:
            return self._generator
        if len(state) == len(self._generator.get_state()):
            return self._generator.set_state(torch.tensor(state, device="cpu"))
        # This is the first step, or the state was saved on another kind of device and does not fit this generator.
        return self._generator.manual_seed((self._seed + taken) % 2**63)

    def state(self) -> np.ndarray:
        """Return the state for a step to store. It is empty if the search has no seed."""
        return NO_STATE if self._seed is None else self._generator.get_state().numpy()

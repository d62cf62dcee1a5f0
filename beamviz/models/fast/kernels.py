"""Linear layers for a few rows at a time on the CPU, where the default product can take thrice the time of the best."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import psutil
import torch
from torch import Tensor

_SMALLEST_TUNED = 2**16  # weights; below this, calling a kernel costs more than running it
_SAMPLE_BYTES = 2**26  # more than a last-level cache holds, since in a real step the weights come from memory
_MANY_ROWS = 128
_LEAD_NEEDED = 0.9  # a rival must win clearly, so that noise seldom changes the choice, and with it the last digits


class TunedLinear(torch.nn.Module):
    """Stands in for a linear layer and shares its weight, ``[out, in]``."""

    def __init__(self, weight: Tensor, bias: Tensor | None, tuner: "Tuner") -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), None if bias is None else bias.detach()
        self.packed: Tensor | None = None
        self._tuner = tuner
        self._kernels: dict[int, Kernel] = {}

    def forward(self, x: Tensor) -> Tensor:
        """``x @ weight.T + bias``, by the kernel that was fastest for this shape and about this many rows."""
        rows = x.numel() // x.shape[-1]
        if rows not in self._kernels:
            self._kernels[rows] = self._tuner.choose(self, rows)
        return self._kernels[rows](self, x)


Kernel = Callable[[TunedLinear, Tensor], Tensor]


def _plain(layer: TunedLinear, x: Tensor) -> Tensor:
    return torch.nn.functional.linear(x, layer.weight, layer.bias)


def _transposed(layer: TunedLinear, x: Tensor) -> Tensor:
    product = (layer.weight @ x.reshape(-1, x.shape[-1]).T).T.contiguous().view(*x.shape[:-1], -1)
    return product if layer.bias is None else product.add_(layer.bias)


# oneDNN's float32 linear layer has no public name that takes dense inputs or packs weights.
def _onednn(layer: TunedLinear, x: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")


def _packed(layer: TunedLinear, x: Tensor) -> Tensor:
    if layer.packed is None:
        layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 8)
    return torch.ops.mkldnn._linear_pointwise(x, layer.packed, layer.bias, "none", [], "")


KERNELS: dict[str, Kernel] = {"packed": _packed, "onednn": _onednn, "transposed": _transposed, "plain": _plain}


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    for limit in map(Path, ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if os.access(limit, os.R_OK) and (text := limit.read_text().strip()).isdigit():  # a container's limit
            free = min(free, int(text) - psutil.Process().memory_info().rss)
    return free


_repeatable = ContextVar("repeatable", default=False)


@contextmanager
def repeatable_kernels() -> Iterator[None]:
    """Do not choose by timing, which would let the last digits of scores differ from one process to the next."""
    token = _repeatable.set(True)
    try:
        yield
    finally:
        _repeatable.reset(token)


def allowed_kernels() -> list[str]:
    """The kernels to choose from: all, or those that ``BEAMVIZ_KERNELS`` lists."""
    names = [name.strip() for name in os.environ.get("BEAMVIZ_KERNELS", "").split(",") if name.strip()]
    if strays := set(names) - KERNELS.keys():
        raise ValueError(f"BEAMVIZ_KERNELS names {sorted(strays)}; the kernels are {', '.join(KERNELS)}.")
    return names or (["packed"] if _repeatable.get() else list(KERNELS))


class Tuner:
    """Times the kernels on one model's own weights, once for each shape and class of row counts."""

    def __init__(self) -> None:
        self.layers: list[TunedLinear] = []
        self.choices: dict[tuple[int, int, int], str] = {}
        self._names = allowed_kernels()

    def adopt(self, weight: Tensor, bias: Tensor | None) -> TunedLinear | None:
        """A layer to use in place of the one with this weight, or None if there is nothing to gain."""
        if weight.device.type != "cpu" or weight.dtype != torch.float32 or weight.numel() < _SMALLEST_TUNED:
            return None
        self.layers.append(TunedLinear(weight, bias, self))
        return self.layers[-1]

    def choose(self, layer: TunedLinear, rows: int) -> Kernel:
        """The kernel for a layer and a number of rows."""
        if not self.choices and 2 * sum(layer.weight.nbytes for layer in self.layers) > _free_memory():
            self._names = [name for name in self._names if name != "packed"]
        rows = next((size for size in (1, 4, 8, 32) if rows <= size), _MANY_ROWS)
        case = (layer.weight.shape[0], layer.weight.shape[1], rows)
        if case not in self.choices:
            peers = [peer for peer in self.layers if peer.weight.shape == layer.weight.shape]
            self.choices[case] = self._race(peers, rows)
            if "packed" not in (name for other, name in self.choices.items() if other[:2] == case[:2]):
                for peer in peers:
                    peer.packed = None
        return KERNELS[self.choices[case]]

    def _race(self, peers: list[TunedLinear], rows: int) -> str:
        sample = peers[: 2 if rows == _MANY_ROWS else max(1, _SAMPLE_BYTES // peers[0].weight.nbytes)]
        x = torch.arange(rows * sample[0].weight.shape[1], device="cpu").float().sin().view(1, rows, -1)
        expected = _plain(sample[0], x)
        winner, best = "plain", float("inf")
        for name in self._names:
            try:
                if not torch.allclose(KERNELS[name](sample[0], x), expected, atol=1e-4 * float(expected.abs().max())):
                    continue
                seconds = _best_time(KERNELS[name], sample, x, best)
            except (RuntimeError, AttributeError, TypeError):  # this build of torch lacks the kernel
                continue
            if seconds < best * _LEAD_NEEDED:
                winner, best = name, seconds
        return winner


def _best_time(kernel: Kernel, layers: list[TunedLinear], x: Tensor, to_beat: float) -> float:
    times = []
    for _ in range(4):  # the first round may pack weights
        start = time.perf_counter()
        for layer in layers:
            kernel(layer, x)
        times.append(time.perf_counter() - start)
        if min(times) > 2 * to_beat and kernel is not _packed:
            break
    return min(times)

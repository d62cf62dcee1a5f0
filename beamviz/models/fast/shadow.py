"""A twin of the user's model that shares its weights, and takes a tree of tokens as one sequence.

Layers are swapped in the twin alone, so the user's model stays as it is.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from beamviz.models.compat import CACHE_KEYWORD
from beamviz.models.fast.kernels import Tuner

DECODER_ONLY = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma")
_RELATIVE = ("t5", "mt5")
_LEARNED = ("bart", "mbart")
FAMILIES = (*DECODER_ONLY, *_RELATIVE, *_LEARNED, "whisper")
_ATTENTION = "beamviz_tree"
_FEWEST_FUSED = 4  # queries; with fewer, the last digits of the fused CPU kernel depend on the number of threads


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scaling: float | None = None, **_: Any
) -> tuple[Tensor, None]:
    """Attention that never copies shared key heads. T5's position bias arrives inside `mask`."""
    heads, length, size = query.shape[1:]
    groups, scale = heads // key.shape[1], size**-0.5 if scaling is None else scaling
    causal = mask is None and getattr(module, "is_causal", False)  # a prompt; cross-attention has no mask either
    if causal and length >= _FEWEST_FUSED:
        out = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=groups > 1)
        return out.transpose(1, 2).contiguous(), None
    if causal:
        mask = query.new_full((1, 1, length, length), -torch.inf).triu(1)
    if groups > 1:
        query = query.reshape(1, key.shape[1], groups * length, size)
        mask = None if mask is None else mask.repeat(1, 1, groups, 1)
    if query.shape[2] < _FEWEST_FUSED and query.is_cpu and query.dtype == torch.float32:
        weights = query @ key.transpose(2, 3) * scale
        out = (weights if mask is None else weights + mask).softmax(-1) @ value
    else:
        out = scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return out.reshape(1, heads, length, -1).transpose(1, 2).contiguous(), None


class _NoPositions(torch.nn.Module):
    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self._zero = like.new_zeros(())

    def forward(self, *_: Any, **__: Any) -> Tensor:
        return self._zero


class Shadow:
    """The twin, and how each family of models is told where its tokens stand."""

    def __init__(self, model: Any) -> None:
        shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self.model = copy.deepcopy(model, shared)
        self.family = model.config.model_type
        self.tuner = Tuner()
        AttentionInterface.register(_ATTENTION, _attention)
        self.model.set_attn_implementation(_ATTENTION)
        decoder = self.model.get_decoder() if model.config.is_encoder_decoder else self.model
        if model.config.is_encoder_decoder:  # T5's decoder has a config of its own
            decoder.set_attn_implementation(_ATTENTION)
        self._swap_layers()
        if self.family in _RELATIVE:
            self._positions = decoder.block[0].layer[0].SelfAttention
            self._positions.has_relative_attention_bias = False
        elif self.family in _LEARNED:
            self._positions = decoder.embed_positions
            decoder.embed_positions = _NoPositions(self._positions.weight)

    def forward(self, tokens: Tensor, slots: Tensor, mask: Any, cache: Any, encoded: Any, keep: int) -> Tensor:
        """Logits ``[keep, vocab]`` for the last of `tokens` ``[1, m]``.

        `slots` holds the position of every cache slot, those of `tokens` last. `mask` is ``[1, 1, m, slots]``.
        """
        positions = slots[None, -tokens.shape[1] :]
        inputs = {CACHE_KEYWORD: cache, "use_cache": True}
        if self.family in DECODER_ONLY:
            inputs |= {"input_ids": tokens, "position_ids": positions, "attention_mask": mask, "logits_to_keep": keep}
            return self.model(**inputs, return_dict=True).logits[0]
        inputs |= {"encoder_outputs": encoded, "decoder_attention_mask": mask}
        if self.family in _RELATIVE:
            farthest = mask.shape[-1] - 1
            by_position = self._positions.compute_bias(1, farthest + 1, past_seen_tokens=farthest)[:, :, 0]
            distance = (positions[0, :, None] - slots).clamp_(min=0)  # [m, slots]
            inputs |= {
                "decoder_input_ids": tokens,
                "decoder_attention_mask": mask + by_position[..., farthest - distance],
            }
        elif self.family in _LEARNED:
            embedded = self.model.get_decoder().embed_tokens(tokens)
            inputs["decoder_inputs_embeds"] = embedded + self._positions.weight[positions + self._positions.offset]
        else:
            inputs |= {"decoder_input_ids": tokens, "decoder_position_ids": positions}
        return self.model(**inputs, return_dict=True).logits[0, -keep:]

    def _swap_layers(self) -> None:
        for name, module in list(self.model.named_modules()):
            swap: torch.nn.Module | None = None
            if "encoder" in name.split("."):  # the user's own model has already run it
                continue
            if type(module) is torch.nn.Linear:
                swap = self.tuner.adopt(module.weight, module.bias)
            elif type(module) is Conv1D:
                swap = self.tuner.adopt(module.weight.T, module.bias)
            elif type(module) is NewGELUActivation:  # the same formula in one call
                swap = torch.nn.GELU("tanh")
            if swap is not None:
                self.model.set_submodule(name, swap)

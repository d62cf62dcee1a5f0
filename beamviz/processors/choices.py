"""`Choices`, which restricts a search or a call to `generate` to the items of a list."""

import difflib
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor

from beamviz.processors.item_tree import ItemTree
from beamviz.processors.stateful.inspection import calling_list
from beamviz.record.entries import RULED_OUT
from beamviz.record.settings import Settings
from beamviz.record.vocabulary import Vocabulary, WordList
from beamviz.text.words import quote

_ITEMS_AT_ONCE = 10_000  # a tokenizer's output takes about a kilobyte for each
_MOST_COMPARED = 2000  # items whose text is compared with one that is no choice


class Choices(LogitsProcessor):
    """The texts that a model may write. Build it once, and pass it to any number of searches as ``choices=``.

    It is also a logits processor for ``generate``, as in ``logits_processor=[choices]``.

    Parameters
    ----------
    items
        Texts, or lists of token ids, of any lengths. A text is encoded as it stands, with any leading space.
    tokenizer
        A tokenizer, or a list with one word for each id. Lists of ids need none.
    eos_token_id
        The token that ends an item in ``generate``. By default it is the tokenizer's. A search uses its own.
    """

    def __init__(self, items: Iterable[Any], tokenizer: Any = None, *, eos_token_id: int | None = None) -> None:
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise TypeError(f"choices must be a list of texts or of lists of ids, not {items!r:.60}.")
        if isinstance(items, Mapping) or hasattr(items, "columns"):
            raise TypeError(f"choices is a {type(items).__name__}. Give the list or the column that holds the items.")
        self._tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        self._eos = getattr(self._tokenizer, "eos_token_id", None) if eos_token_id is None else eos_token_id
        remaining = iter(items.tolist() if hasattr(items, "tolist") else items)
        parts = list(map(self._encode, iter(lambda: list(itertools.islice(remaining, _ITEMS_AT_ONCE)), [])))
        if not parts:
            raise ValueError("choices is empty, so nothing could be written.")
        self.tree = ItemTree(*map(np.concatenate, zip(*parts, strict=True)))
        # Files and journals know code by its name, so this one tells catalogues apart.
        self.__name__ = f"Choices({len(self):,} items, {self.tree.checksum})"

    def __len__(self) -> int:
        return len(self.tree.lengths)

    def __repr__(self) -> str:
        return self.__name__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Choices) and (self.__name__, self._eos) == (other.__name__, other._eos)

    def __hash__(self) -> int:
        return hash(self.__name__)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        """Rule out the tokens that lead to no item. The ids of a generation's first step are taken as its prompt."""
        holder: Any = calling_list() or self
        prompt = getattr(holder, "prompt_of_choices", None)
        if prompt is None or not torch.equal(prompt, input_ids[:1, : prompt.shape[1]]):
            prompt = holder.prompt_of_choices = input_ids[:1].clone()
        return self.as_in_generate(prompt.shape[1])(input_ids, scores)

    def as_in_generate(self, start: int) -> Callable[[Tensor, Tensor], Tensor]:
        """Make the processor for a call whose prompt has `start` ids."""

        def apply(ids: Tensor, scores: Tensor) -> Tensor:
            self._check_ids(scores.shape[1])
            if self._eos is None and ids.shape[1] - start >= self.tree.shortest:
                raise ValueError("An item is whole, and Choices knows no token to end it with. Give it eos_token_id=.")
            masked = self.tree.mask(ids[:, start:], scores, self._eos)
            # Where other rules leave a row no token, `generate` would write token 0. It goes on as filler instead.
            is_dead_end = masked.amax(1).isneginf()
            if is_dead_end.any():
                filler = torch.full_like(scores[is_dead_end], RULED_OUT)
                masked[is_dead_end] = self.tree.mask(ids[is_dead_end, start:], filler, self._eos)
            return masked

        return apply

    def for_search(
        self, start: int, max_steps: int, limit: str, eos: Sequence[int], vocab_size: int
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Make the processor for a search whose items begin after `start` ids, or refuse one that cannot write them.

        The search may write `max_steps` tokens of an item, under the setting that `limit` describes.
        """
        tree = self.tree
        self._check_ids(vocab_size)
        if tree.longest > max_steps:
            raise ValueError(f"The longest of the choices has {tree.longest} tokens, which {limit} cuts off. Raise it.")
        if not eos and tree.shortest < max_steps:
            raise ValueError(
                f"A choice of {tree.shortest} tokens cannot end under {limit}, since there is no eos_token_id. "
                "Set one or, if all the choices are equally long, make that length the limit."
            )
        if (index := tree.first_going_on_after(tuple(eos))) is not None:
            raise ValueError(
                f"Choice {index} goes on after an EOS token, where every text ends. "
                "Use an eos_token_id that comes only at the end of a choice."
            )
        end = self.end_token(eos)
        return lambda ids, scores: tree.mask(ids[:, start:], scores, end) if ids.shape[1] >= start else scores

    def end_token(self, eos: Sequence[int]) -> int | None:
        """Choose one of a search's end tokens. With several ways to end, each item would be several results."""
        return self._eos if self._eos in eos else next(iter(eos), None)

    def includes(self, tokens: Sequence[int], settings: Settings) -> bool:
        """Whether some generated tokens are an item, apart from any that open and end it."""
        return self.includes_each([tokens], settings)[0]

    def includes_each(self, texts: Sequence[Sequence[int]], settings: Settings) -> list[bool]:
        """Do what `includes` does for many texts at once."""
        opening, eos = settings.forced_bos_token_id, settings.eos
        texts = [tokens[1:] if tokens and tokens[0] == opening else tokens for tokens in texts]
        without_end = [tokens[:-1] if tokens and tokens[-1] in eos else tokens for tokens in texts]
        return (self.tree.has_items(texts) | self.tree.has_items(without_end)).tolist()

    def nearest(self, tokens: Sequence[int], vocabulary: Vocabulary) -> list[tuple[int, ...]]:
        """Give the three items whose texts look most like that of some tokens."""
        by_text = {
            vocabulary.spell(item).strip().casefold(): item for item in self.tree.sharing_most(tokens, _MOST_COMPARED)
        }
        matches = difflib.get_close_matches(vocabulary.spell(tokens).strip().casefold(), by_text, cutoff=0)
        return [by_text[text] for text in matches]

    def check_tokenizer(self, tokenizer: Any) -> None:
        """Refuse a model's tokenizer if the ids of the items mean other tokens to it."""
        if tokenizer is self._tokenizer or tokenizer is None or not hasattr(self._tokenizer, "convert_ids_to_tokens"):
            return
        ids = [*self.tree.item(0), self.tree.highest_id]
        if max(ids) >= len(tokenizer) or tokenizer.convert_ids_to_tokens(ids) != self._tokenizer.convert_ids_to_tokens(
            ids
        ):
            raise ValueError("The choices were built with another tokenizer than the model's.")

    def _check_ids(self, vocab_size: int) -> None:
        if self.tree.highest_id >= vocab_size:
            raise ValueError(
                f"The choices hold the id {self.tree.highest_id}, and the model's ids run from 0 to {vocab_size - 1}."
            )

    def _encode(self, items: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Give the ids of some items end to end, and the number that each has."""
        are_texts = all(isinstance(item, str) for item in items)
        try:
            rows = self._encode_texts(items) if are_texts else items
            tokens = np.array(list(itertools.chain.from_iterable(rows)))
            lengths = np.array(list(map(len, rows)), np.int32)
        except TypeError as error:
            raise TypeError("choices must hold only texts, or only lists of ids.") from error
        if not lengths.all():
            raise ValueError(f"One of the choices has no token: {items[int(lengths.argmin())]!r}.")
        if tokens.ndim != 1 or tokens.dtype.kind not in "iu" or not 0 <= tokens.min() <= tokens.max() < 2**31:
            raise TypeError("choices must hold only texts, or only lists of ids, which are whole numbers from 0 up.")
        return tokens.astype(np.int32), lengths

    def _encode_texts(self, texts: list[str]) -> list[list[int]]:
        tokenizer = self._tokenizer
        if tokenizer is None:
            raise ValueError("There is no tokenizer to read the choices; give lists of ids, or pass a tokenizer.")
        if isinstance(tokenizer, list | tuple):
            return list(map(WordList(tokenizer).encode, texts))
        # A tokenizer's Rust back end is much faster by itself. It keeps the padding of the last call, so one is made.
        few = texts[:1] if hasattr(tokenizer, "backend_tokenizer") else texts
        rows = tokenizer(text_target=few, add_special_tokens=False)["input_ids"]
        if len(few) < len(texts):
            rows = [each.ids for each in tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        unknown = tokenizer.unk_token_id
        for text, row in zip(texts, rows, strict=True):
            if unknown in row and tokenizer.unk_token not in text:
                raise ValueError(f"The tokenizer cannot write the choice {quote(text)}: it has no token for a part.")
        return rows


def choices_of(settings: Settings) -> Choices | None:
    """Find the choices that restrict a search, whether they were given as ``choices`` or as a logits processor."""
    return next((rule for rule in settings.user_rules.values() if isinstance(rule, Choices)), None)

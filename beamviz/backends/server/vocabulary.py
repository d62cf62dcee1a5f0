"""The vocabulary of a served model, which is learned from its replies."""

import re
import threading
from collections.abc import Hashable, Sequence
from functools import cached_property

from beamviz.backends.server.api import ServerApi
from beamviz.backends.server.completion import LOST_BYTE, Token
from beamviz.record.vocabulary import Vocabulary
from beamviz.text.words import quote

#: Room for the ids that are made up for tokens whose real ids are unknown.
_MADE_UP_IDS = 2**16
#: The end tokens of the common model families, for a server that does not say which is its own.
_USUAL_END = re.compile(
    rb"|</s>|<eos>|<end_of_turn>|<\|(im_end|eot_id|eom_id|end|endoftext|end_of_text|return)\|>|<\S+end\S+of\S+sentence\S+>"
)


class ServedVocabulary(Vocabulary):
    """Has the server's own ids if it gives any, or else those of `tokenizer`. Any other token gets the next free id.

    Attributes
    ----------
    size
        A number above every id.
    eos
        The ids that end a text.
    """

    def __init__(self, api: ServerApi, tokenizer: Vocabulary | None = None, tokenizer_size: int = 0) -> None:
        super().__init__(special=tokenizer.special if tokenizer else (), trims=False)
        self._api = api
        self._tokenizer = tokenizer
        self._first_made_up = tokenizer_size
        self._made_up: dict[Hashable, int] = {}
        self._lock = threading.RLock()
        self.size = api.vocab_size or tokenizer_size + _MADE_UP_IDS
        self.eos = tuple(self.id_of(token) for token in api.end_tokens or [Token(b"</s>")])
        self.special |= set(self.eos)

    @property
    def has_tokenizer(self) -> bool:
        """Whether any text can be turned into ids, and not only one that the server has listed."""
        return self._api.vocab_size is not None or self._tokenizer is not None

    def id_of(self, token: Token, rank: int = 0) -> int:
        """Find a reported token's id, and learn its bytes. Tokens whose bytes were lost are told apart by `rank`."""
        with self._lock:
            if self._api.vocab_size is not None:
                return self._learn(token)
            if not token.piece and self._api.hides_partial_tokens:
                token = Token(LOST_BYTE)
            if not self._api.end_tokens and _USUAL_END.fullmatch(token.piece):
                return self.made_up_id(b"", b"<end>")
            if LOST_BYTE in token.piece:
                return self.made_up_id((token.piece, rank), token.piece)
            found = self._tokenizer_ids.get(token.piece)
            found = self.made_up_id(token.piece, token.piece) if found is None else found
            self.pieces[found] = token.piece
            if token.piece in self._api.special_pieces:
                self.special |= {found}
            return found

    def made_up_id(self, key: Hashable, piece: bytes) -> int:
        """Give an id to something that has no real one, such as a whole prompt whose tokens are unknown."""
        with self._lock:
            if key not in self._made_up and len(self._made_up) == _MADE_UP_IDS:
                raise ValueError(f"More than {_MADE_UP_IDS:,} distinct tokens were seen. Pass tokenizer= to Server.")
            token = self._made_up.setdefault(key, self._first_made_up + len(self._made_up))
            self.pieces[token] = piece
            return token

    def encode(self, text: str, *, start: bool = True) -> list[int]:
        if not self.has_tokenizer and text.encode() not in self._made_up:
            raise ValueError(
                f"{quote(text)} is not a token that {self._api.kind} has listed, and there is no tokenizer to split "
                "it. Pass tokenizer= to Server."
            )
        if not self.has_tokenizer:
            return [self._made_up[text.encode()]]
        ids = self._encode(text, is_prompt=False)
        if self.spell(ids) == f" {text}":  # SentencePiece puts a space before whatever it encodes
            return self._encode(f"\n{text}", is_prompt=False)[len(self._encode("\n", is_prompt=False)) :]
        return ids

    def encode_prompt(self, text: str) -> list[int]:
        """Tokenize a prompt. Without a tokenizer, all of it is one made-up token."""
        return self._encode(text, is_prompt=True) if self.has_tokenizer else [self.made_up_id(text, text.encode())]

    def learn_ids(self, ids: Sequence[int]) -> None:
        """Ask a server that takes ids for the bytes of those that no reply has shown yet."""
        if self._api.vocab_size is not None and not self.pieces.keys() >= set(ids):
            self._encode(self._api.detokenize(ids), is_prompt=False)
            for token in ids:
                self.id_of(Token(b"", id=token))

    def _encode(self, text: str, *, is_prompt: bool) -> list[int]:
        if (tokens := self._api.tokenize(text, is_prompt=is_prompt)) is not None:
            return [self.id_of(token) for token in tokens]
        assert self._tokenizer is not None
        ids = self._tokenizer.encode(text, start=False)
        self.pieces.update({token: self._tokenizer.piece(token) for token in ids})
        return ids

    def _learn(self, token: Token) -> int:
        """A server that gives ids lists a special token without its text."""
        if token.id is None or not 0 <= token.id < self.size:
            raise ValueError(f"{token.id} is not among the server's ids, which run from 0 to {self.size - 1}.")
        # Part of a character is lost in a text, and is known only once a reply lists that token.
        if token.id not in self.pieces or (token.piece and LOST_BYTE in self.pieces[token.id]):
            self.pieces[token.id] = token.piece or self._api.detokenize([token.id]).encode()
        is_listed_without_text = not token.piece and token.log_prob is not None
        if is_listed_without_text or token.piece in self._api.special_pieces:
            self.special |= {token.id}
        return token.id

    @cached_property
    def _tokenizer_ids(self) -> dict[bytes, int]:
        if self._tokenizer is None:
            return {}
        return {self._tokenizer.piece(token): token for token in range(self._first_made_up)}

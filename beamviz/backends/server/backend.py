"""The `Backend` of a served model."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from beamviz.backends.protocol import Backend, Capabilities, Fingerprint, Session
from beamviz.backends.server.prefixes import PrefixCache
from beamviz.backends.server.session import ServerSession
from beamviz.backends.server.settings import resolve
from beamviz.backends.server.vocabulary import ServedVocabulary
from beamviz.backends.user_call import PromptInput, is_chat
from beamviz.record.record import Prompt
from beamviz.record.settings import SAMPLER_OFF, Setting, Settings
from beamviz.text.code import is_plain
from beamviz.text.words import without_folder

#: The settings that the ``openai`` client takes under the same name.
_FIELDS_OF_CLIENT = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed")


class _ServedFingerprint(Fingerprint):
    """Asking a server for its model costs a request, so the cache does that only before it asks for something new."""

    def __init__(self, cache: PrefixCache) -> None:
        self._cache = self.source = cache

    def expire(self, *, thorough: bool = True) -> None:
        self._cache.may_have_changed = True

    def confirm(self, *, last: bool = False) -> None:
        pass

    def change(self, thorough: bool = True) -> None:
        return None

    def share_check_with(self, other: Fingerprint) -> bool:
        return False


class ServerBackend(Backend):
    """Asks a server for log-probabilities. See `Backend` for what each member means.

    With `has_server_defaults`, greedy decoding has the server's default penalties, as a user's own request does.
    `limit` is the `max_new_tokens` of such a request, which holds wherever no other is given, and `limit_field`
    is the field in which the user would give another.
    """

    vocabulary: ServedVocabulary

    def __init__(
        self,
        cache: PrefixCache,
        *,
        has_server_defaults: bool = False,
        limit: Setting | None = None,
        limit_field: str | None = None,
    ) -> None:
        self.cache = cache
        self.name = without_folder(cache.api.model)
        self.vocabulary = cache.vocabulary
        self.capabilities = Capabilities(
            cache.api.top_logprobs,
            has_tokenizer=cache.vocabulary.has_tokenizer,
            can_run=cache.connection is not None,
            shows_template=cache.api.shows_template,
        )
        self._has_server_defaults = has_server_defaults
        self._limit = limit
        self._limit_field = limit_field

    def resolve_settings(self, keywords: Mapping[str, Any]) -> Settings:
        return resolve(self.cache.api, keywords, self._limit, has_server_defaults=self._has_server_defaults)

    def change_settings(self, settings: Settings, changes: Mapping[str, Any], prompt: Prompt) -> Settings:
        carried = settings.carried()
        if changes.get("do_sample") and settings["num_beams"].origin == "beamviz":
            del carried["num_beams"]
        has_server_defaults = self._has_server_defaults or bool(settings.with_origin("server"))
        keywords = carried | dict(changes)
        changed = dict(resolve(self.cache.api, keywords, self._limit, has_server_defaults=has_server_defaults))
        # A setting that was not changed keeps its origin. Otherwise a seed that beamviz drew would count as the user's.
        return Settings(changed | {name: settings[name] for name in carried.keys() - changes.keys()})

    def read_prompt(self, given: PromptInput, settings: Settings) -> Prompt:
        api, vocabulary = self.cache.api, self.cache.vocabulary
        if given.audio is not None or given.window is not None:
            raise ValueError("audio is not supported on a server.")
        if is_chat(given.prompt):
            return self._read_chat(copy.deepcopy(list(given.prompt)), dict(given.template_keywords or {}))
        if isinstance(given.prompt, str) and given.prompt:
            return _prompt("text", given.prompt, vocabulary.encode_prompt(given.prompt))
        ids = given.prompt.tolist() if hasattr(given.prompt, "tolist") else given.prompt
        if not isinstance(ids, list | tuple) or not ids or any(type(token) is not int for token in ids):
            raise ValueError("On a server, the prompt must be a text, chat messages or a list of ids, and not empty.")
        if api.vocab_size is None:
            raise ValueError(f"The prompt is token ids, and {api.kind} takes only text.")
        if not 0 <= min(ids) <= max(ids) < api.vocab_size:
            raise ValueError(f"The prompt's ids must run from 0 to {api.vocab_size - 1}.")
        vocabulary.learn_ids(ids)
        return _prompt("ids", vocabulary.spell(ids), ids)

    def _read_chat(self, messages: list[dict], keywords: dict[str, Any]) -> Prompt:
        api, vocabulary = self.cache.api, self.cache.vocabulary
        for message in messages:
            if "role" not in message or not is_plain(message):
                raise ValueError('Each chat message must be a dict of plain data, with "role" and "content".')
            message["content"] = _text_of(message.get("content"))
        if messages[-1]["role"] == "assistant":
            raise ValueError("Servers differ in whether they continue a last assistant message. Use fork(force=...).")
        text = api.render(messages, keywords)
        if text is not None:
            return _prompt("chat", text, vocabulary.encode_prompt(text), messages, keywords)
        text = "\n".join(f"{message['role']}: {message['content']}" for message in messages)
        start = vocabulary.made_up_id(json.dumps([messages, keywords]), text.encode())
        return _prompt("chat", text, [start], messages, keywords)

    def take_fingerprint(self) -> Fingerprint:
        return _ServedFingerprint(self.cache)

    def open(self, prompt: Prompt, settings: Settings, fingerprint: Fingerprint, parent: Session | None) -> Session:
        return ServerSession(self, self.cache, prompt, settings, fingerprint)

    def advice(self, settings: Mapping[str, Any]) -> str:
        if self._limit_field is None:
            return super().advice(settings)
        sentences, in_request = [], {}
        for name, value in settings.items():
            if sentence := self.cache.api.how_to_set(name, SAMPLER_OFF.get(name) if value is None else value):
                sentences.append(sentence)
            else:
                in_request[name] = value
        if in_request:
            sentences.append(super().advice(in_request))
        return " ".join(sentences)

    def as_typed(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        if self._limit_field is None:
            return dict(settings)
        names = {"max_new_tokens": self._limit_field, "stop_strings": "stop", "num_return_sequences": "n"}
        typed: dict[str, Any] = {}
        for name, value in settings.items():
            # A field that a request leaves out gets the server's default, so a setting is switched off by its value.
            value = SAMPLER_OFF.get(name) if value is None else value
            if name == "do_sample":
                typed["temperature"] = 1.0 if value else 0.0
            elif name in names or name in _FIELDS_OF_CLIENT or self.cache.api.how_to_set(name, value):
                typed[names.get(name, name)] = value
            else:
                typed.setdefault("extra_body", {})[self.cache.api.field_names.get(name, name)] = value
        return typed

    def identity(self) -> dict[str, str]:
        hash_of_listing, _, _ = self.cache.api.version.partition(" ")  # a journal must not hold the model's path
        return {"dtype": "unknown", "weights": hash_of_listing}


def _text_of(content: Any) -> str:
    """Join the parts of a message's content, which must all be text."""
    if not isinstance(content, list | tuple):
        return str(content or "")
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text":
            raise ValueError("On a server, messages must hold only text: no image, audio or file.")
    return "\n".join(part["text"] for part in content)


def _prompt(
    kind: str, text: str, ids: Sequence[int], messages: list[dict] | None = None, keywords: dict[str, Any] | None = None
) -> Prompt:
    inputs = {"input_ids": np.array([ids], np.int64)}
    return Prompt(kind, text, tuple(ids), inputs, False, messages, template_keywords=keywords or {})

"""The endpoints of Ollama, which takes text and gives no token ids."""

import copy
import json
import re
from collections.abc import Mapping
from typing import Any

from beamviz.backends.server.api import Prefix, ServerApi
from beamviz.backends.server.completion import Completion, Token, read_token, tokens_of_text
from beamviz.backends.server.connection import Connection, ServerError
from beamviz.record.settings import SAMPLER_OFF

#: Ollama reports only the values that a Modelfile sets. These are its own.
_DEFAULTS = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.0}
#: Before this version, its default repetition_penalty was 1.1.
_FIRST_WITHOUT_PENALTY = (0, 32, 10)
_SAMPLERS = (*_DEFAULTS, "min_p", "typical_p", "presence_penalty", "frequency_penalty")
_NAMES = {name: name for name in _SAMPLERS} | {"repetition_penalty": "repeat_penalty"}
_IN_OPENAI = {"temperature", "top_p", "presence_penalty", "frequency_penalty"}
_CONTROL_TOKEN = 3  # in GGUF's list of token types


class OllamaApi(ServerApi):
    kind = "Ollama"
    samplers = _SAMPLERS
    shows_template = True
    ignored_fields = frozenset({*SAMPLER_OFF, "repeat_penalty", "options", "chat_template_kwargs", "n"}) - _IN_OPENAI

    def __init__(self, connection: Connection, model: str, version: str) -> None:
        super().__init__(model)
        numbers = tuple(map(int, re.findall(r"\d+", version)))
        self.defaults = _DEFAULTS | ({"repetition_penalty": 1.1} if numbers < _FIRST_WITHOUT_PENALTY else {})
        self._connection = connection
        self._context: int | None = None
        connection.ask("/api/show", {"model": model, "verbose": True}, self._read_model)

    def _read_model(self, shown: Mapping[str, Any]) -> None:
        info = shown["model_info"]
        names, types = (info.get(f"tokenizer.ggml.{field}") or [] for field in ("tokens", "token_type"))
        special = {name for name, kind in zip(names, types, strict=False) if kind == _CONTROL_TOKEN}
        ends = [names[info["tokenizer.ggml.eos_token_id"]]] if names else []
        defaults: dict[str, Any] = dict(self.defaults or {})
        own_names = {own: name for name, own in _NAMES.items()}
        for line in shown.get("parameters", "").splitlines():
            name, value = line.split(None, 1)
            if name in own_names:
                defaults[own_names[name]] = json.loads(value)
            elif name == "stop" and json.loads(value) in special:
                ends.append(json.loads(value))
            elif name == "stop":
                defaults.setdefault("stop_strings", []).append(json.loads(value))
        self.defaults = defaults
        self.special_pieces = frozenset(name.encode() for name in special)
        self.end_tokens = [Token(name.encode()) for name in dict.fromkeys(ends)]

    def render(self, messages: list[dict], keywords: Mapping[str, Any]) -> str:
        messages = list(map(_with_parsed_arguments, messages))
        body = {"model": self.model, "messages": messages, "stream": False, "options": {"num_predict": 1}}
        for name, value in keywords.items():
            if name not in ("tools", "enable_thinking"):
                raise ValueError(f"Ollama's templates take no {name!r}; they take only tools and enable_thinking.")
            body["think" if name == "enable_thinking" else name] = value
        # Ollama has no documented way to show a rendered prompt. A version without this field just answers.
        body["_debug_render_only"] = True
        shown = self._connection.ask("/api/chat", body, lambda reply: reply.get("_debug_info"))
        if not isinstance(shown, dict) or "rendered_template" not in shown:
            raise ValueError("This version of Ollama does not show the prompt that it renders. Give it as a text.")
        return str(shown["rendered_template"])

    def context(self) -> int | None:
        """Only a model that is loaded has a context, so ask this after a request."""

        def read(reply: Mapping[str, Any]) -> int | None:
            return next((each.get("context_length") for each in reply["models"] if each["name"] == self.model), None)

        if self._context is None:
            self._context = self._connection.ask("/api/ps", None, read)
        return self._context

    def next_token(self, prefix: Prefix, wanted: int | None = None) -> Completion:
        """Ollama leaves out the probabilities where it writes a token that stops it, or part of a character.

        So it is asked for a JSON string, which must begin with a quote. That changes no reported probability.
        """
        return self._generate(prefix, {"num_predict": 1, "temperature": 0, "stop": []}, format={"type": "string"})

    def complete(self, prefix: Prefix, sampler: Mapping[str, float], seed: int | None, limit: int) -> Completion:
        options: dict[str, Any] = {own: sampler.get(name, SAMPLER_OFF[name]) for name, own in _NAMES.items()}
        if options["typical_p"] == SAMPLER_OFF["typical_p"] and "typical_p" not in (self.defaults or ()):
            del options["typical_p"]  # newer versions refuse a request that has it
        # The search applies the stop strings itself, so that their tokens are on record.
        stop = [token.piece.decode() for token in self.end_tokens]
        return self._generate(prefix, options | {"num_predict": limit, "seed": seed or 0, "stop": stop})

    def as_understood(self, request: Mapping[str, Any]) -> dict[str, Any]:
        """Ollama's OpenAI endpoints have defaults of their own, and put even a plain text into the chat template."""
        understood = super().as_understood(request)
        if isinstance(understood.get("prompt"), str):
            understood["messages"] = [{"role": "user", "content": understood.pop("prompt")}]
        return {"temperature": 1.0, "top_p": 1.0} | understood

    def how_to_set(self, name: str, value: Any) -> str:
        if name in _NAMES and name in self.ignored_fields:
            return f"Put PARAMETER {_NAMES[name]} {value} in the model's Modelfile, since a request cannot set that."
        if name == "stop_strings" and not value and name in (self.defaults or ()):
            return "Take the stop strings out of the model's Modelfile, and leave stop out of the request."
        return ""

    def _generate(self, prefix: Prefix, options: dict[str, Any], **fields: Any) -> Completion:
        body = {"model": self.model, "prompt": prefix.prompt.text + self.text_of(prefix), "raw": True, "stream": False}
        body |= {"logprobs": True, "top_logprobs": self.top_logprobs, "options": options, **fields}
        return self._connection.ask("/api/generate", body, _read_completion)


def is_local_model(connection: Connection, model: str) -> bool:
    """Whether Ollama runs a model itself. It passes the requests for a cloud model on to a service that is paid for."""
    if model.endswith((":cloud", "-cloud")) or connection.address.endswith("ollama.com"):
        return False

    def read(shown: Mapping[str, Any]) -> bool:
        return bool(shown.get("model_info")) and not (shown.get("remote_host") or shown.get("remote_model"))

    try:
        return connection.ask("/api/show", {"model": model}, read)
    except ServerError as error:
        if not error.is_refusal:
            raise
        return False


def _with_parsed_arguments(message: dict) -> dict:
    """Ollama's own endpoint takes the arguments of a tool call as an object, where OpenAI's takes them as JSON text."""
    message = copy.deepcopy(message)
    for call in message.get("tool_calls") or ():
        function = call.get("function") or {}
        if isinstance(function.get("arguments"), str):
            function["arguments"] = json.loads(function["arguments"] or "{}")
    return message


def _read_completion(reply: Mapping[str, Any]) -> Completion:
    text = reply["response"]
    tokens = tokens_of_text(list(map(read_token, reply.get("logprobs") or ())), text)
    return Completion(text, tokens, reply["done_reason"] == "stop", reply.get("prompt_eval_count"))

"""Read the fields of an OpenAI request as the prompt and the settings of a search, or refuse a field by name."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from beamviz.backends.server.completion import Completion, read_choices
from beamviz.backends.user_call import PromptInput, is_chat
from beamviz.record.settings import MAX_STEPS, SAMPLER_OFF, Setting
from beamviz.text.words import without_folder

#: The limit of a search whose request had none.
_NO_LIMIT = 1024
#: These say how a reply is sent, stored or billed, and never what it says.
_IDLE = {"model", "stream", "stream_options", "logprobs", "top_logprobs", "user", "metadata", "store", "service_tier"}
_IDLE |= {"cache_prompt", "keep_alive", "parallel_tool_calls", "prompt_cache_key", "safety_identifier", "n_probs"}
_PROMPT = ("messages", "prompt", "tools", "chat_template_kwargs")
_READ = {*_PROMPT, "max_tokens", "max_completion_tokens", "stop", "seed", "n", *SAMPLER_OFF}
#: Fields that change the text. Any field that is not read is refused, so this list only tells them from a logger's.
_UNREPEATABLE = {
    *("response_format", "tool_choice", "functions", "function_call", "logit_bias", "best_of", "suffix", "echo"),
    *("reasoning_effort", "reasoning", "verbosity", "prediction", "modalities", "audio", "web_search_options"),
    *("grammar", "json_schema", "repeat_penalty", "repeat_last_n", "mirostat", "samplers", "options", "n_predict"),
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "chat_template"),
    *("min_tokens", "ignore_eos", "stop_token_ids", "bad_words", "allowed_token_ids", "use_beam_search"),
    *("length_penalty", "continue_final_message", "truncate_prompt_tokens", "documents", "lora", "think"),
}
#: With these values a field asks for nothing.
_NEUTRAL = {"tool_choice": "auto", "response_format": {"type": "text"}, "best_of": 1}


@dataclass(frozen=True)
class Received:
    """One choice as the caller got it. The `answer` is its text and its tool calls, without the model's `reasoning`."""

    answer: str
    reasoning: str
    is_cut_off: bool


def read_received(reply: Mapping[str, Any]) -> list[Received]:
    """Read all that a reply gives its caller, whether or not a search could follow it."""
    choices = []
    for completion, choice in zip(_read_choices(reply), reply["choices"], strict=True):
        message = choice.get("message") or {}
        parts = [completion.text, message.get("refusal"), (message.get("audio") or {}).get("transcript")]
        calls = [call.get("function") or call.get("custom") for call in message.get("tool_calls") or ()]
        for call in filter(None, [*calls, message.get("function_call")]):
            parts.append(f"{call.get('name')}({call.get('arguments') or call.get('input') or ''})")
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        choices.append(Received("\n".join(filter(None, parts)), str(reasoning), not completion.has_ended))
    return choices


def has_ignored_stop(request: Mapping[str, Any], reply: Mapping[str, Any]) -> bool:
    """Whether a reply goes on after a stop string of its request.

    llama-server's ``/v1/completions`` ignores a ``stop`` that is a string and not a list.
    """
    stops = [request["stop"]] if isinstance(request.get("stop"), str) else request.get("stop") or ()
    return any(choice.text.partition(stop)[2] for choice in _read_choices(reply) for stop in filter(None, stops))


def split_request(request: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Divide a request into its whole prompt, as JSON, and the settings that it gives to the model."""
    prompt = {name: request[name] for name in _PROMPT if request.get(name)}
    settings = {name: value for name, value in request.items() if name not in {*_PROMPT, *_IDLE}}
    model = without_folder(str(request.get("model") or ""))
    return json.dumps(prompt, ensure_ascii=False, sort_keys=True, default=str), {"model": model, **settings}


def is_known_field(name: str) -> bool:
    """Whether a name is that of a field which OpenAI, vLLM or llama-server take in a request."""
    return name in _IDLE | _READ | _UNREPEATABLE


def read_prompt(request: Mapping[str, Any]) -> PromptInput:
    """Take the messages or the text of a request."""
    if is_chat(request.get("messages")):
        keywords = dict(request.get("chat_template_kwargs") or {})
        if request.get("tools"):
            keywords["tools"] = request["tools"]
        return PromptInput(request["messages"], template_keywords=keywords)
    prompt = request.get("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise ValueError(f"It sends {len(prompt)} prompts at once. Send one in each request.")
        prompt = prompt[0]
    if not prompt:
        raise ValueError("Its request has neither messages nor a prompt.")
    return PromptInput(prompt)


def read_settings(request: Mapping[str, Any], choices: int) -> dict[str, Any]:
    """Translate a request that got so many `choices` to the keywords of a search. `read_limit` gives its limit."""
    for name, value in request.items():
        if name not in _IDLE | _READ and value and value != _NEUTRAL.get(name):
            raise ValueError(f"Its request has {name}, which changes the text in a way that beamviz cannot repeat.")
    do_sample = request.get("temperature") != 0
    keywords = {name: request[name] for name in SAMPLER_OFF if request.get(name) is not None}
    if keywords.get("top_k", 0) < 0:
        keywords["top_k"] = 0
    if do_sample:
        keywords["num_return_sequences"] = choices if choices > 1 else None
        keywords["seed"] = request["seed"] if (request.get("seed") or 0) >= 0 and "seed" in request else None
    else:
        keywords = {name: value for name, value in keywords.items() if name.endswith(("_penalty", "_multiplier"))}
    keywords |= {"num_beams": 1, "do_sample": do_sample, "stop_strings": request.get("stop") or None}
    return {name: value for name, value in keywords.items() if value is not None}


def read_limit(request: Mapping[str, Any], completions: Sequence[Completion]) -> Setting:
    """Work out `max_new_tokens`. If the request has no limit and a text is cut off, the server has one of its own.

    A limit that the reply exceeds is one that the server has ignored, as Ollama does with ``max_completion_tokens``.
    """
    written = max(each.length or len(each.tokens or each.text.split()) for each in completions)
    for name in ("max_completion_tokens", "max_tokens"):
        if (limit := request.get(name) or 0) >= max(written, 1):
            return Setting(min(limit, MAX_STEPS), "caller")
    if cut_off := [completion for completion in completions if not completion.has_ended]:
        limit = max(completion.length or len(completion.tokens or ()) for completion in cut_off)
        if not limit:
            raise ValueError("The server cut its text off, and does not tell at how many tokens. Pass max_tokens.")
        return Setting(min(limit, MAX_STEPS), "server")
    # No token is shorter than a byte, and the end token may be missing.
    longest = max(1 + (each.length or len(each.text.encode("utf-8", "replace"))) for each in completions)
    return Setting(min(max(longest, _NO_LIMIT), MAX_STEPS), "beamviz")


def read_completions(reply: Mapping[str, Any]) -> list[Completion]:
    """Read the choices of a reply, and refuse one that does not hold all that the model wrote."""
    return [_with_whole_text(*pair) for pair in zip(_read_choices(reply), reply["choices"], strict=True)]


def _read_choices(reply: Mapping[str, Any]) -> list[Completion]:
    try:
        return read_choices(reply)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ValueError("Its reply is malformed.") from None


def _with_whole_text(completion: Completion, choice: Mapping[str, Any]) -> Completion:
    """A server moves tool calls and reasoning out of a reply's text. Only its tokens then hold what the model wrote."""
    message = choice.get("message") or {}
    moved = {name: [str(message[name])] for name in ("reasoning_content", "reasoning") if message.get(name)}
    if message.get("tool_calls"):
        moved["tool_calls"] = [(call.get("function") or {}).get("name") or "" for call in message["tool_calls"]]
    if not moved:
        return completion
    text = b"".join(token.piece for token in completion.tokens or ()).decode("utf-8", "replace")
    for name, parts in moved.items():
        if not text:
            raise ValueError(f"The server took {name} out of the text. Ask for logprobs=True, which has its tokens.")
        if not all(part.strip() in text for part in parts):
            raise ValueError(f"The server took {name} out of the text, and out of its logprobs too.")
    return replace(completion, text=text)

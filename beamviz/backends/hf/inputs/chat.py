"""Render chat messages with the keywords that the user gave for `apply_chat_template`.

Reading a prompt, `Search.verify` and `Search.generate_call` all take their arguments from `template_arguments`, so the
three cannot disagree about how the messages are rendered.
"""

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.utils import get_json_schema

from beamviz.backends.user_call import is_chat
from beamviz.text.code import is_plain

if TYPE_CHECKING:
    from transformers import Pipeline, ProcessorMixin

#: An object that has a chat template.
Renderer: TypeAlias = "PreTrainedTokenizerBase | ProcessorMixin"
Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]

#: These would change the form of the result, or replace the messages.
_REFUSED = ("tokenize", "return_tensors", "return_dict", "return_assistant_tokens_mask", "conversation", "messages")
_ENDING_FLAGS = ("add_generation_prompt", "continue_final_message")
#: These say how the rendered text is tokenized. A processor takes them inside ``processor_kwargs``.
_TOKENIZER_OPTIONS = ("truncation", "max_length", "padding")
#: `apply_chat_template` acts on these itself, so they work even if the template never mentions them.
_NOT_FOR_THE_TEMPLATE = {
    *_TOKENIZER_OPTIONS,
    "chat_template",
    "continue_final_message",
    "processor_kwargs",
    "sanitize_control_tokens",
    "tokenizer_kwargs",
}


def read_template_keywords(
    prompt: object, tools: Tools | None, chat_template_kwargs: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Check the user's two arguments, and copy them into one dictionary for `Prompt.template_keywords`."""
    if chat_template_kwargs is not None and not isinstance(chat_template_kwargs, Mapping):
        raise TypeError(f"chat_template_kwargs must be a dict, not {chat_template_kwargs!r:.60}.")
    keywords = dict(chat_template_kwargs or {})
    if (tools is not None or keywords) and not is_chat(prompt):
        name = "chat_template_kwargs" if tools is None else "tools"
        raise ValueError(f"{name} is for the chat template, so the prompt must be a list of chat messages.")
    for name, value in keywords.items():
        if name == "tools":
            raise ValueError("chat_template_kwargs cannot hold 'tools'; pass them as tools=.")
        if name in _REFUSED:
            raise ValueError(f"chat_template_kwargs cannot hold {name!r}, which beamviz sets itself.")
        if not isinstance(name, str) or not is_plain(value):
            raise TypeError(f"chat_template_kwargs[{name!r}] must hold only texts, numbers, lists and dicts.")
    if tools is not None:
        keywords["tools"] = tool_schemas(tools)
    return copy.deepcopy(keywords)


def tool_schemas(tools: Tools) -> list[dict[str, Any]]:
    """Copy the JSON schemas of some tools. A function is converted to one as `apply_chat_template` would do it."""
    if not isinstance(tools, list | tuple):
        raise TypeError(f"tools must be a list of JSON schemas or functions, not {tools!r:.60}.")
    schemas = []
    for index, tool in enumerate(tools):
        try:
            schema = get_json_schema(tool) if callable(tool) else tool
        except Exception as error:  # transformers has exception types of its own for docstrings and type hints
            raise ValueError(f"tools[{index}] cannot be converted to a JSON schema: {error}") from error
        if not isinstance(schema, dict) or not is_plain(schema):
            raise TypeError(f"tools[{index}] must be a JSON schema or a function, not {tool!r:.60}.")
        schemas.append(copy.deepcopy(schema))
    return schemas


def has_template(renderer: "Renderer | None", keywords: Mapping[str, Any]) -> bool:
    """Whether there is a chat template, either on the tokenizer or processor or among the keywords."""
    return renderer is not None and bool(keywords.get("chat_template") or getattr(renderer, "chat_template", None))


def ignored_keywords(renderer: Renderer, keywords: Mapping[str, Any]) -> tuple[str, ...]:
    """Name the keywords that the template never mentions. Tools are left out, since `diagnose` reports those."""
    names = [name for name in keywords if name != "tools" and name not in _NOT_FOR_THE_TEMPLATE]
    if not names:
        return ()
    template = keywords.get("chat_template")
    if isinstance(renderer, PreTrainedTokenizerBase):
        template = renderer.get_chat_template(template, keywords.get("tools"))
    elif isinstance(renderer.chat_template, dict):
        template = renderer.chat_template.get(template or "default", template)
    else:
        template = template or renderer.chat_template
    return tuple(name for name in names if not re.search(rf"\b{re.escape(name)}\b", str(template)))


def template_arguments(messages: Messages, keywords: Mapping[str, Any], *, for_processor: bool) -> dict[str, Any]:
    """Complete the user's keywords with the flag that says how the prompt ends.

    By default a last message of the assistant's is continued, unless it calls a tool, and any other is answered.
    """
    arguments = dict(keywords)
    if "add_generation_prompt" not in keywords:
        last = messages[-1]
        is_begun_reply = last["role"] == "assistant" and not last.get("tool_calls")
        continues = keywords.get("continue_final_message", is_begun_reply)
        arguments = {"continue_final_message" if continues else "add_generation_prompt": True} | arguments
    if for_processor and (options := {name: arguments.pop(name) for name in _TOKENIZER_OPTIONS if name in arguments}):
        arguments["processor_kwargs"] = options | (arguments.get("processor_kwargs") or {})
    return arguments


def arguments_code(messages: Messages, keywords: Mapping[str, Any], *, for_processor: bool) -> str:
    """Write the keywords of `apply_chat_template` as Python code."""
    arguments = template_arguments(messages, keywords, for_processor=for_processor)
    return ", ".join(
        f"{name}={value!r}" if name.isidentifier() else f"**{{{name!r}: {value!r}}}"
        for name, value in arguments.items()
    )


def complete_messages(renderer: Renderer, messages: Messages, keywords: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Check and copy chat messages, and give a ``content`` to each that has only ``tool_calls``.

    That content is empty, since many templates fail without one. It is None only if the template accepts that and
    renders it differently, so that the prompt is the one that the user's own call would make.
    """
    for message in messages:
        if "role" not in message or not ("content" in message or message.get("tool_calls")):
            raise ValueError('Each chat message must be a dict with "role" and "content", or with "tool_calls".')
    with_none = [{**message, "content": message.get("content")} for message in messages]
    if all(message["content"] is not None for message in with_none):
        return with_none
    is_processor = not isinstance(renderer, PreTrainedTokenizerBase)
    empty: list | str = [] if is_processor else ""
    with_empty = [message | {"content": empty} if message["content"] is None else message for message in with_none]

    def rendered(chat: Messages) -> str | None:
        arguments = template_arguments(chat, keywords, for_processor=is_processor)
        arguments.pop("sanitize_control_tokens", None)  # it is refused unless the text is tokenized
        try:
            return renderer.apply_chat_template(chat, **arguments, tokenize=False)
        except Exception:  # a template may raise any type of exception
            return None

    return with_empty if rendered(with_none) in (None, rendered(with_empty)) else with_none


def apply_template(renderer: Renderer, messages: Messages, keywords: Mapping[str, Any]) -> Mapping[str, Tensor]:
    """Tokenize chat messages with a tokenizer or processor."""
    messages = complete_messages(renderer, messages, keywords)
    for_processor = not isinstance(renderer, PreTrainedTokenizerBase)
    arguments = template_arguments(messages, keywords, for_processor=for_processor)
    try:
        return renderer.apply_chat_template(messages, **arguments, tokenize=True, return_dict=True, return_tensors="pt")
    except Exception as error:  # a template may raise any type of exception
        raise ValueError(f"The chat template refused the messages: {error}") from error


def pipeline_renderer(pipeline: "Pipeline") -> Renderer:
    """Return the processor or tokenizer with which a pipeline renders messages."""
    return getattr(pipeline, _renderer_attribute(pipeline))


def with_template_keywords(pipeline: "Pipeline", keywords: Mapping[str, Any]) -> "Pipeline":
    """Copy a pipeline, so that it renders messages with `keywords` in addition to those that it was built with.

    A pipeline's own arguments cannot do this: they differ by task, and none can switch `add_generation_prompt` off.
    """
    original = pipeline_renderer(pipeline)

    def apply_chat_template(messages: Messages, **arguments: Any) -> Any:
        # The pipeline's choice of how the prompt ends stands, unless the user made another.
        ending = {name: arguments.pop(name) for name in _ENDING_FLAGS if name in arguments}
        chosen = dict(keywords)
        if not chosen.keys() & ending.keys() and not messages[-1].get("tool_calls"):
            chosen |= ending
        chosen = template_arguments(messages, chosen, for_processor=not isinstance(original, PreTrainedTokenizerBase))
        if "processor_kwargs" in chosen:
            chosen["processor_kwargs"] = (arguments.get("processor_kwargs") or {}) | chosen["processor_kwargs"]
        try:
            return original.apply_chat_template(messages, **arguments | chosen)
        except Exception as error:  # a template may raise any type of exception
            raise ValueError(f"The chat template refused the messages: {error}") from error

    renderer = copy.copy(original)
    renderer.apply_chat_template = apply_chat_template
    changed = copy.copy(pipeline)
    setattr(changed, _renderer_attribute(pipeline), renderer)
    return changed


def _renderer_attribute(pipeline: "Pipeline") -> str:
    return "tokenizer" if pipeline.processor is None or pipeline.task == "text-generation" else "processor"

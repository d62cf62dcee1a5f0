"""The checks of a chat, on templates of many shapes. The model is scripted, so nothing is downloaded."""

import copy

import pytest

from beamviz import Search
from tests.support.chat import SHAPES, scripted, tokenizer_for

QUESTION = [{"role": "user", "content": "What is the capital of Italy?"}]
LONG_CHAT = [*QUESTION, {"role": "assistant", "content": "Rome."}, {"role": "user", "content": "And of Peru?"}]
WEATHER = {"type": "function", "function": {"name": "get_weather", "description": "Look outside.", "parameters": {}}}
every_shape = pytest.mark.parametrize("shape", SHAPES)


def render(shape, messages, **options):
    return tokenizer_for(shape).apply_chat_template(messages, tokenize=False, **options)


def diagnose(shape, prompt, reply=None, tokenizer=None, **settings):
    """By default the model answers a prompt that opens its turn, and otherwise babbles without end."""
    tokenizer = tokenizer or tokenizer_for(shape)
    opening = render(shape, QUESTION, add_generation_prompt=True).split("?")[1]

    def answer(text):
        return "Rome." + SHAPES[shape][2] if text.endswith(opening) else "and so on " * 50

    settings = {"num_beams": 1, "max_new_tokens": 40, "eos_token_id": tokenizer.eos_token_id} | settings
    return Search(scripted(tokenizer, reply or answer), prompt, tokenizer, **settings).diagnose()


def causes(findings):
    return [finding.kind for finding in findings if finding.is_cause]


@every_shape
@pytest.mark.parametrize("messages", [QUESTION, LONG_CHAT, [{"role": "user", "content": "Explain <think> and <b>."}]])
def test_a_sound_chat_has_no_findings(shape, messages):
    assert diagnose(shape, messages) == []


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != "mistral"])
@pytest.mark.parametrize("messages", [QUESTION, LONG_CHAT])
def test_no_generation_prompt(shape, messages):
    findings = diagnose(shape, render(shape, messages))
    assert causes(findings) == ["no_generation_prompt"]
    assert findings[0].fixed.record.prompt.text == render(shape, messages, add_generation_prompt=True)
    assert findings[0].fixed.diagnose() == []


def test_a_template_that_always_opens_the_answer_needs_no_generation_prompt():
    assert diagnose("mistral", render("mistral", QUESTION)) == []


@pytest.mark.parametrize("shape", ["llama3", "qwen2.5", "gemma"])
def test_a_prefilled_answer_is_sound_until_it_is_closed(shape):
    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]

    def reply(text):
        return " Rome." * text.endswith("It is") + SHAPES[shape][2]

    assert diagnose(shape, begun, reply) == []
    closed = diagnose(shape, render(shape, begun), reply)
    assert (closed[0].kind, closed[0].setting) == ("no_generation_prompt", "continue_final_message")
    assert closed[0].fixed.results[0].text == "» Rome."


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != "glm"])  # its turns have no closing to lose
@pytest.mark.parametrize("messages", [QUESTION, LONG_CHAT])
def test_truncated_prompt(shape, messages):
    whole = render(shape, messages, add_generation_prompt=True)
    assert causes(diagnose(shape, whole[: whole.rindex(" of ")])) == ["truncated_prompt"]


@pytest.mark.parametrize("shape", ["llama3", "qwen3", "gemma"])
def test_a_prompt_that_was_truncated_on_the_left(shape):
    whole = render(shape, QUESTION, add_generation_prompt=True)
    assert causes(diagnose(shape, whole[whole.index("capital") :])) == ["truncated_prompt"]


@pytest.mark.parametrize("shape", ["llama3", "qwen2.5", "gemma"])
@pytest.mark.parametrize("length", [1, 2, 5])
def test_unmasked_padding_that_is_also_the_end_of_a_turn_is_no_truncation(shape, length):
    tokenizer = copy.deepcopy(tokenizer_for(shape))
    tokenizer.pad_token = tokenizer.eos_token
    whole = render(shape, QUESTION, add_generation_prompt=True)

    def reply(text):
        return ("Rome." if text == whole else "Milan.") + SHAPES[shape][2]

    findings = diagnose(shape, tokenizer.pad_token * length + whole, reply, tokenizer)
    assert causes(findings) == ["unmasked_padding"]
    assert findings[0].fixed.results[0].text == "»Rome."


@every_shape
@pytest.mark.parametrize("text", ["What is the capital of Italy?", "What does <think> mean?"])
def test_no_chat_template(shape, text):
    findings = diagnose(shape, text)
    assert causes(findings) == ["no_chat_template"]
    assert findings[0].fixed.results[0].text == "»Rome."


@pytest.mark.parametrize(("text", "is_cause"), [("What is the capital of Italy?", True), ("It was night.", False)])
def test_a_question_without_its_template_is_a_mistake_even_if_every_rerun_is_cut_off(text, is_cause):
    def reply(prompt):
        return " ".join(map(str, range(500) if "assistant" in prompt else range(500, 999)))

    assert ("no_chat_template" in causes(diagnose("qwen2.5", text, reply, max_new_tokens=5))) == is_cause


@every_shape
@pytest.mark.parametrize("text", ["hot -> cold\nup ->", "### Question:\nCapital of Italy?\n### Answer:"])
def test_a_prompt_with_a_format_of_its_own_is_not_sent_to_the_template(shape, text):
    assert "no_chat_template" not in [finding.kind for finding in diagnose(shape, text)]


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape != "glm"])
def test_ignored_eos(shape):
    def reply(_):
        return "Rome." + SHAPES[shape][2] + "And then some more"

    findings = diagnose(shape, QUESTION, reply, eos_token_id=tokenizer_for(shape).convert_tokens_to_ids("<eos>"))
    assert causes(findings) == ["ignored_eos"]
    assert findings[0].fixed.results[0].text == "»Rome."


def test_dropped_tools():
    asking = [{"role": "user", "content": "Call get_weather for Rome."}]
    assert causes(diagnose("qwen2.5", asking, tools=[WEATHER])) == ["dropped_tools"]
    listing = copy.deepcopy(tokenizer_for("qwen2.5"))
    listing.chat_template = "{{ tools | tojson if tools }}" + listing.chat_template
    assert diagnose("qwen2.5", asking, tokenizer=listing, tools=[WEATHER]) == []


@pytest.mark.parametrize("opened_by_template", [False, True])
def test_unclosed_thinking(opened_by_template):
    prompt = render("qwen3", QUESTION, add_generation_prompt=True) + "<think>\n" * opened_by_template

    def reply(_):
        return "<think>" * (not opened_by_template) + "Italy lies in Europe, and has many towns.</think>Rome.<|im_end|>"

    findings = diagnose("qwen3", prompt, reply, max_new_tokens=20)
    assert findings[0].kind == "unclosed_thinking"
    assert findings[0].is_cause
    assert findings[0].fixed.results[0].text.endswith("Rome.")
    assert diagnose("qwen3", prompt, reply, max_new_tokens=99) == []

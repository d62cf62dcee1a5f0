"""Checks of a chat: whether the prompt went through the template whole, and whether the model got to its answer."""

import re
from collections.abc import Iterator

from beamviz.analysis.diagnose.case import Case
from beamviz.analysis.diagnose.checks.prompt import visible_padding
from beamviz.analysis.diagnose.kinds import Symptom
from beamviz.analysis.diagnose.suspect import ANY_SYMPTOM, Proof, Stage, Suspect
from beamviz.backends.chat_template import MARK, ChatTemplate
from beamviz.experiments import Edit
from beamviz.text.words import quote

#: A question or an order ends like a sentence. A prompt in another model's template ends with one of its marks.
_REQUEST_END = re.compile(rf"([.?!。？！؟][\"'”’)]*|{MARK.pattern}|\nassistant)\s*$")
_QUESTION_MARKS = ("?", "？", "؟")
#: A prompt that ends in a label or an arrow has a format of its own, which the model is meant to fill in.
_CUE_END = re.compile(r"([:：=]|[-=]>|→)\s*$")
_OPENS_THINKING = re.compile(r"<(\w*:?think\w*)>|\[(THINK)\]|<\|channel\|>(analysis)", re.IGNORECASE)
_NO_ANSWER = frozenset({Symptom.EMPTY, Symptom.SPECIAL_TOKENS, Symptom.GIBBERISH, Symptom.UNEXPECTED})


def no_chat_template(case: Case) -> Iterator[Suspect]:
    """A chat model was given a bare text. That is no mistake if the text is one to complete."""
    template = case.backend.chat_template
    if template is None or case.chat_template is not None or not case.has_text_prompt or case.prompt.encoder_decoder:
        return
    eos = (*case.settings.eos, *case.backend.resolve_settings({}).eos)
    if not template.is_for_chat(case.backend.name, eos):
        return
    text = case.vocabulary.text(case.prompt_ids)
    has_cue = bool(_CUE_END.search(text))
    is_request = bool(_REQUEST_END.search(text)) or (not has_cue and case.output_text.startswith("\n\n"))
    if case.example is not None and not template.was_applied_to(case.example):
        return  # it was tuned on another format
    # An output without a word only finishes the prompt. A question that is cut off may be so with the template too.
    has_no_answer = not case.symptoms and not re.search(r"\w", case.output_text)
    is_open_question = case.symptoms == {Symptom.CUT_OFF} and text.rstrip().endswith(_QUESTION_MARKS)
    yield Suspect(
        "no_chat_template",
        f"{case.backend.name} is a chat model, and the prompt did not go through its chat template.",
        "Use tokenizer.apply_chat_template(messages, add_generation_prompt=True), or give a pipeline messages.",
        prompt=[{"role": "user", "content": text.strip()}],
        # Through the template a chat model ends any text, so it shows nothing that it ends a pattern too.
        explains=ANY_SYMPTOM if is_request else _NO_ANSWER,
        is_notable=not has_cue,
        proof=Proof.CHANGES_OUTPUT if has_no_answer or is_open_question else Proof.REMOVES_SYMPTOM,
    )


def no_template_on_server(case: Case) -> Iterator[Suspect]:
    """A server's template puts nothing after the last message, so the model goes on with it and does not answer."""
    prompt = case.prompt
    if not (prompt.messages and case.branch and case.branch.record.execution.is_served):
        return
    last_message = prompt.own_words.strip()
    if case.backend.capabilities.shows_template and last_message and prompt.text.rstrip().endswith(last_message):
        evidence = f"The server has no chat template that opens an answer: the whole prompt is {quote(prompt.text)}."
        advice = "Give the server the model's chat template, as TEMPLATE in a Modelfile or with --chat-template."
        yield Suspect("no_chat_template", evidence, advice, proof=Proof.MEASURED, explains=ANY_SYMPTOM)


def unfinished_prompt(case: Case) -> Iterator[Suspect]:
    """A templated prompt does not end where the assistant's turn begins, or has lost its start."""
    template = case.chat_template
    if template is None or not case.prompt_ids or case.prompt.encoder_decoder or not template.user_opening:
        return
    # White space is left out, since tokenizers add and drop some around their special tokens.
    padding, _ = visible_padding(case)
    text = _squeezed(case.vocabulary.spell(case.prompt_ids[padding:], start=False))
    user, closing, answer, with_prompt, without_prompt = map(
        _squeezed,
        (
            template.user_opening,
            template.turn_closing,
            template.answer_opening,
            template.ending_with,
            template.ending_without,
        ),
    )
    _, has_user_turn, last_turn = text.rpartition(user)
    if with_prompt and text.endswith(with_prompt):
        # A whole prompt opens its first turn before it closes any.
        first_mark = MARK.search(user)
        first_turn = text.removesuffix(with_prompt).partition(closing or with_prompt)[0]
        has_opening = first_mark is None or first_mark[0] in first_turn
        if not has_opening and not (has_user_turn and _opens_otherwise(case, first_turn)):
            yield _truncated(
                "The prompt begins in the middle of a turn, so its start was cut off.", case.prompt_positions[:1]
            )
        return

    needs_prompt = with_prompt != without_prompt  # some templates open the answer in any case
    ending = next((end for end in (without_prompt, closing) if end and text.endswith(end)), None)
    if answer and answer in last_turn:
        after_answer = last_turn.rpartition(answer)[2]
        if ending and needs_prompt and after_answer.count(closing) == 1:
            yield _closed_answer(case, ending)
        elif ending and needs_prompt:  # a tool's turn came last
            yield _no_generation_prompt(case, template, ending)
    elif ending and needs_prompt:
        yield _no_generation_prompt(case, template, ending)
    elif has_user_turn and closing and closing in last_turn:
        begun = last_turn.rpartition(closing)[2]
        if needs_prompt and answer.startswith(begun):
            yield _no_generation_prompt(case, template, closing + begun)
    elif has_user_turn and last_turn and not closing:
        yield _no_generation_prompt(case, template, "")
    elif (has_user_turn and last_turn) or (not has_user_turn and text.startswith(tuple(MARK.findall(user)))):
        end = quote(case.prompt_text[-40:])
        evidence = f"The prompt was cut off: it ends inside a turn, with {end}, and the model goes on with that."
        yield _truncated(evidence, case.prompt_positions[-1:])


def dropped_tools(case: Case) -> Iterator[Suspect]:
    """The chat template was given tools and left them out."""
    if not case.backend.capabilities.shows_template:
        return
    tools = case.prompt.template_keywords.get("tools") or ()
    names = [name for tool in tools if (name := tool.get("function", tool).get("name"))]
    # A message may mention a tool by name, so it takes the whole of the prompt apart from the messages to tell.
    template_text = case.prompt_text
    for message in case.prompt.messages or ():
        if isinstance(message.get("content"), str):
            template_text = template_text.replace(message["content"].strip(), "", 1)
    if names and not any(re.search(rf"\b{re.escape(name)}\b", template_text) for name in names):
        listed = " or ".join(map(quote, names[:3]))
        evidence = f"The chat template ignores tools=, so the model never sees them: the prompt does not list {listed}."
        advice = "Use a model whose template takes tools, or describe them in the system message."
        yield Suspect(
            "dropped_tools", evidence, advice, setting="tools", proof=Proof.MEASURED, explains={Symptom.UNEXPECTED}
        )


def unclosed_thinking(case: Case) -> Iterator[Suspect]:
    """The text ends while the model is still thinking, so it holds no answer."""
    if not case.output_ids or case.prompt.encoder_decoder:
        return
    # Some templates open the thinking themselves. A user's message that mentions the mark does not count.
    prompt_end = case.prompt_text.rstrip()
    opened_in_prompt = [match for match in _OPENS_THINKING.finditer(prompt_end) if match.end() == len(prompt_end)]
    text = "".join(match[0] for match in opened_in_prompt) + case.vocabulary.spell(case.output_ids, start=False)
    opening = _OPENS_THINKING.search(text)
    if opening is None or any(character.isalnum() for character in text[: opening.start()]):
        return
    closing = "<|end|>" if opening[3] else f"</{opening[1]}>" if opening[1] else f"[/{opening[2]}]"
    if closing in text:
        return
    evidence = f"The model was still thinking when the text ended: it opened {quote(opening[0])} and never closed it."
    if not case.output.was_cut_off:
        yield Suspect("unclosed_thinking", evidence, proof=Proof.NONE)
        return
    evidence += f" {case.settings.limit}={case.settings.value(case.settings.limit)} left no room for an answer."
    settings = {"max_new_tokens": case.longer_limit} if case.ends_when_longer else {}
    advice = f"{case.advise(settings).rstrip('.')} or more" if settings else "Allow far more tokens"
    advice += ", or switch thinking off with enable_thinking=False if the template takes that."
    is_stuck = Symptom.LOOP in case.symptoms
    yield Suspect(
        "unclosed_thinking",
        evidence,
        advice,
        settings,
        step=len(case.output_ids),
        setting=case.settings.limit,
        proof=Proof.NONE if is_stuck else Proof.MEASURED,
        stage=Stage.LIMIT,
        explains={Symptom.CUT_OFF, Symptom.UNEXPECTED},
    )


def _opens_otherwise(case: Case, first_turn: str) -> bool:
    """Whether a first turn may be a whole system turn. Some templates mark that otherwise, or not at all."""
    assert case.chat_template is not None
    special_ids = case.backend.special_ids
    added = map(case.vocabulary.name, special_ids.added_before if special_ids else ())
    marks = set(MARK.findall(case.chat_template.system_opening)) - set(added)
    return not marks or any(mark in first_turn for mark in marks)


def _truncated(evidence: str, positions: list[int]) -> Suspect:
    advice = "Raise max_length or drop truncation=True. If the prompt must be shorter, shorten the messages first."
    return Suspect(
        "truncated_prompt", evidence, advice, proof=Proof.MEASURED, explains=ANY_SYMPTOM, positions=positions
    )


def _no_generation_prompt(case: Case, template: ChatTemplate, ending: str) -> Suspect:
    opening = quote(template.ending_with.removeprefix(template.turn_closing))
    evidence = f"The prompt does not open the assistant's turn with {opening}, so the model is not asked to answer."
    edit = Edit(_ending_positions(case, ending), after=tuple(case.vocabulary.encode(template.ending_with, start=False)))
    return Suspect(
        "no_generation_prompt",
        evidence,
        "Pass add_generation_prompt=True to apply_chat_template.",
        edit=edit if case.has_text_prompt else None,
        setting="add_generation_prompt",
        positions=case.prompt_positions[-1:],
        proof=Proof.MEASURED,
        explains=ANY_SYMPTOM - {Symptom.IDENTICAL_SAMPLES},
    )


def _closed_answer(case: Case, ending: str) -> Suspect:
    return Suspect(
        "no_generation_prompt",
        "The prompt ends with an assistant's turn that is already closed, so the model has nothing to answer.",
        "To have the model go on with the last turn, pass continue_final_message=True to apply_chat_template.",
        edit=Edit(_ending_positions(case, ending)) if case.has_text_prompt else None,
        setting="continue_final_message",
        positions=_ending_positions(case, ending),
        proof=Proof.MEASURED,
        explains=ANY_SYMPTOM - {Symptom.IDENTICAL_SAMPLES},
    )


def _ending_positions(case: Case, ending: str) -> tuple[int, ...]:
    """Find the prompt's last tokens that spell `ending`, with any white space after them."""
    ids, left = list(case.prompt_ids), len(ending)
    while left > 0:
        left -= len(_squeezed(case.vocabulary.name(ids.pop())))
    return tuple(case.prompt_positions[len(ids) :])


def _squeezed(text: str) -> str:
    return "".join(text.split())

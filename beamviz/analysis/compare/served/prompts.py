"""Give the server the local prompt, first as text and then as tokens, and note what differed."""

from typing import Any

from beamviz.analysis.compare.served.calls import SAME_TEXT, ServedComparison, ServedDifference
from beamviz.backends.protocol import ServedPrompt
from beamviz.experiments import Call, Change, Experiment
from beamviz.search import Overrides, start_rerun

_ONE_TOKEN = {"num_beams": 1, "do_sample": False, "max_new_tokens": 1}


async def make_prompts_equal(calls: ServedComparison) -> bool:
    """Give the server the local prompt. Return whether it is then known to read the same tokens."""
    prompt = calls.prompt
    if prompt.ids == calls.local_prompt_ids:
        return True
    if prompt.is_cut or prompt.dropped_messages:
        calls.differences.append(
            ServedDifference("truncated_prompt", True, local=len(calls.local_prompt_ids), served=prompt)
        )
        return False
    return await _make_texts_equal(calls) and await _make_tokens_equal(calls)


async def _make_texts_equal(calls: ServedComparison) -> bool:
    prompt, length = calls.prompt, len(calls.local_prompt_ids)
    text = None if prompt.text is None else calls.without_bos(prompt.text)
    if text == calls.local_text:
        return True
    what: dict[str, Any] = {}
    if text is not None:
        what = {"local": calls.local_text, "served": text}
    elif prompt.length != length:
        what = {"local": length, "served": prompt.length}
    kind = "prompt" if _were_given_other_prompts(calls) else "template"
    return await _try_prompt(calls, kind, calls.local_text, what)


async def _make_tokens_equal(calls: ServedComparison) -> bool:
    prompt, ids = calls.served_prompt(), calls.local_prompt_ids
    if calls.agrees or prompt.ids == ids:
        return True
    if prompt.ids is not None:
        return await _try_prompt(calls, "tokens", list(ids), {"local": ids, "served": prompt.ids})

    # The server takes no ids, so only their number can be compared, and no rerun can show that they are the cause.
    if prompt.length is None:
        return False
    if prompt.length == len(ids):
        return True
    if prompt.length < len(ids) and _is_cut_silently(calls, prompt):
        calls.differences[:] = [ServedDifference("truncated_prompt", True, local=len(ids), served=prompt)]
    else:
        calls.differences.append(ServedDifference("tokens", False, local=len(ids), served=prompt.length))
    return False


async def _try_prompt(calls: ServedComparison, kind: str, prompt: str | list[int], what: dict[str, Any]) -> bool:
    """Rerun the served search on another prompt, and note `what` differed. Return False if that cannot be done."""
    numbers = await calls.measure() if calls.is_sampled else None  # only samples are judged by their numbers
    local, served = Call(calls.local), Call(calls.served)
    change = Change(kind, by_call={served: Change(kind, prompt=prompt)})
    experiment = Experiment([local, served], SAME_TEXT, 1)
    [trial] = await experiment.try_each([(change,)])
    if trial.problem is not None:
        if what:
            calls.differences.append(ServedDifference(kind, False, **what))
        return False
    calls.served = trial.reruns[1]
    if calls.is_sampled:
        after = await calls.measure()
        is_cause = numbers is not None and after is not None and after.mean < numbers.mean - max(0.05, after.mean / 4)
    else:
        _, causes = await experiment.try_without_mistakes((change,))
        is_cause = bool(causes)
    if what or is_cause:
        calls.differences.append(ServedDifference(kind, is_cause, rerun=calls.served, agrees=calls.agrees, **what))
    return True


def _is_cut_silently(calls: ServedComparison, prompt: ServedPrompt) -> bool:
    """Whether the server reads no more tokens of a prompt that is twice as long."""
    doubled = start_rerun(calls.served, Overrides(_ONE_TOKEN, prompt=calls.local_text * 2, keeps_settings=False))
    longer = doubled.session.served_prompt()
    return longer is not None and longer.length == prompt.length


def _were_given_other_prompts(calls: ServedComparison) -> bool:
    local, served = calls.local.record.prompt, calls.served.record.prompt
    if local.messages and served.messages:
        return local.messages != served.messages
    return local.kind == served.kind == "text"

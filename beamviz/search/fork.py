"""Turn the arguments of `Search.fork` into a new branch: where it starts, what it forces, and what it bans."""

import operator
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from beamviz.backends.user_call import PromptInput, is_chat
from beamviz.record.characters import character_start
from beamviz.record.record import Steering
from beamviz.search.branch import Branch
from beamviz.text.code import brief
from beamviz.text.words import count, quote


def read_tokens(branch: Branch, value: Any, what: str, *, start: bool) -> tuple[int, ...]:
    """Convert a text, an id or a list of ids into token ids, and check that the model has them.

    `what` names the argument in error messages. `start` says that the tokens begin an output.
    """
    vocabulary = branch.record.vocabulary
    size = branch.setup.vocab_size
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        if missing := vocabulary.unwritable(value):
            raise ValueError(f"The tokenizer has no token for {quote(missing[0])} in {what}.")
        value = vocabulary.encode(value, start=start)
    try:
        tokens = tuple(map(operator.index, value if isinstance(value, list | tuple) else [value]))
    except TypeError as error:
        raise TypeError(f"{what} must be a text or token ids, not {value!r:.60}.") from error
    if not tokens:
        raise ValueError(f"{what} is empty.")
    if out_of_range := [token for token in tokens if not 0 <= token < size]:
        raise ValueError(f"{what} holds the id {out_of_range[0]}, and the model's ids run from 0 to {size - 1}.")
    return tokens


def opening_tokens(branch: Branch) -> tuple[int, ...]:
    """Return the special tokens that are forced before any text of an encoder-decoder model, such as BART's ``<s>``."""
    forced = branch.record.settings.forced_bos_token_id
    is_opening = forced in branch.record.vocabulary.special and len(branch.record.prompt.start) == 1
    return (forced,) if forced is not None and is_opening else ()


def fork(branch: Branch, force: object, ban: object, node: int | None, changes: Mapping[str, Any], at: int) -> Branch:
    """Make a branch that starts after step `at` or, if `node` is given, just before that node.

    `force`, `ban` and `node` are as in `Search.fork`, and `changes` holds the settings to change.
    """
    record = branch.record
    new_bans = _read_bans(branch, ban)
    path: tuple[int, ...] = ()
    if node is not None:
        if node not in record.tree or (node != record.root and not record.entry(node, int(record.tree[node]["depth"]))):
            raise ValueError(f"No candidate of this search has the key {node}.")
        path = record.tree.tokens(node)
        at = max(0, len(path) - 1)
    first_chosen = at  # the index of the first token of `path` that the user chose
    unchanged = force is None and ban is None and node is None and not changes
    if record.stop_reason(at) and not unchanged:
        at = _position_before_end(branch, at, changes, force is None)
    if force is not None:
        if node is None:
            path = record.tree.tokens(record.leader(at))
        first_chosen = len(path)
        opening = opening_tokens(branch)
        if isinstance(force, str) and not branch.backend.capabilities.has_tokenizer:
            force = branch.session.split(path, force)
        added = read_tokens(branch, force, "force", start=len(path) <= len(opening))
        if not path and isinstance(force, str):
            path = opening
        path += added
    if not unchanged and (not record.shape.by_depth or changes.get("strategy") == "exact"):
        at = 0  # exact search proves nothing if its earlier steps had other settings or rules

    # The parent's forced text still applies, unless this fork forces another or bans a token in the rest of it.
    kept = steering = record.steering
    named_step = at
    requested = []
    if path:
        named_step = character_start(record.vocabulary, path, first_chosen)
        is_typed = node is None or isinstance(force, str)
        kept, steering = replace(kept, force=(), chosen=None), _forcing(steering, path, named_step, is_typed)
        requested.append(f"force {_quote_tokens(branch, path[named_step:])}")
    elif any(banned[-1] in kept.force[at:] for banned in new_bans):
        kept = steering = _forcing_less(kept, at)
    requested += [f"ban {_quote_tokens(branch, banned)}" for banned in new_bans]
    name = f"after step {named_step}: {_describe(branch, requested, changes, kept)}"
    forked = branch.fork(at, changes, _banning(steering, new_bans, at), name)
    plan = forked.plan
    needed = max(len(path), at + 1)
    if not unchanged and needed > plan.max_steps:
        raise ValueError(f"The fork needs {needed} tokens, which is past {plan.limit}. Raise it.")
    if set(path[:-1]) & set(plan.eos):
        raise ValueError("The forced text goes on after an EOS token, where every text ends.")
    return forked


def _banning(steering: Steering, new_bans: tuple[tuple[int, ...], ...], at: int) -> Steering:
    """Add bans that begin after step `at`. One that is there already begins at the earlier of its two steps."""
    starts = {banned: steering.steps_before(banned) for banned in steering.bans}
    for banned in new_bans:
        starts[banned] = min(at, starts.get(banned, at))
    return replace(steering, bans=tuple(starts), ban_starts=tuple(pair for pair in starts.items() if pair[1]))


def _forcing(steering: Steering, path: tuple[int, ...], first_chosen: int, is_typed: bool) -> Steering:
    """Force a `path`, of which the user has just chosen the tokens from the index `first_chosen` on."""
    earlier = _forcing_less(steering, first_chosen)
    follows_a_typed_start = not first_chosen or (earlier.chosen is None and earlier.force == path[:first_chosen])
    if is_typed and follows_a_typed_start:
        return replace(steering, force=path, chosen=None)
    earlier_spans = earlier.chosen_spans if earlier.force == path[: len(earlier.force)] else ()
    return replace(steering, force=path, chosen=(*earlier_spans, (first_chosen, len(path))))


def _forcing_less(steering: Steering, length: int) -> Steering:
    """Cut the forced text to a length."""
    spans = tuple((start, min(stop, length)) for start, stop in steering.chosen_spans if start < length)
    return replace(steering, force=steering.force[:length], chosen=None if steering.chosen is None else spans)


def fork_without(branch: Branch, force: bool, ban: object) -> Branch:
    """Make a branch that starts at step 0, without the forced text if `force` is set, and without the bans in `ban`."""
    steering, lifted = branch.record.steering, _read_bans(branch, ban)
    if force and not steering.force:
        raise ValueError("This search forces no text.")
    if missing := [banned for banned in lifted if banned not in steering.bans]:
        raise ValueError(f"This search does not ban {_quote_tokens(branch, missing[0])}.")
    bans = tuple(banned for banned in steering.bans if banned not in lifted)
    kept = replace(steering, force=(), chosen=None, bans=bans) if force else replace(steering, bans=bans)
    requested = ["nothing forced"] if force else []
    requested += [f"allow {_quote_tokens(branch, banned)}" for banned in lifted]
    return branch.fork(0, {}, kept, f"after step 0: {_describe(branch, requested, {}, kept)}")


def start_over(branch: Branch, given: PromptInput, changes: Mapping[str, Any]) -> Branch:
    """Make a branch for another prompt, with this branch's settings and the `changes` to them.

    A forced text that goes on from what the model wrote for the old prompt is dropped, and every ban holds from the
    start.
    """
    steering = branch.record.steering
    kept = Steering(steering.force if steering.chosen is None else (), steering.bans)
    forked = branch.start_over(given, changes, steering=kept)
    requested = [f"prompt {quote(forked.record.prompt.own_words, 30)}"]
    if is_chat(given.prompt):
        requested += _template_changes(branch.record.prompt.template_keywords, forked.record.prompt.template_keywords)
    forked.record.name = _describe(branch, requested, changes, kept)
    forked.record.changes_prompt = True
    return forked


def _template_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Describe each template keyword that a fork changed, for its name."""
    phrases = []
    for name in {**before, **after}:
        if name not in after:
            phrases.append(f"no {name}")
        elif name not in before or before[name] != after[name]:
            phrases.append(count(len(after[name]), "tool") if name == "tools" else f"{name}={brief(after[name])}")
    return phrases


def _read_bans(branch: Branch, ban: object) -> tuple[tuple[int, ...], ...]:
    ban = ban.tolist() if hasattr(ban, "tolist") else ban
    if ban is None:
        return ()
    items = ban if isinstance(ban, list | tuple | set) else [ban]
    return tuple(read_tokens(branch, item, "ban", start=False) for item in items)


def _position_before_end(branch: Branch, at: int, changes: Mapping[str, Any], unforced: bool) -> int:
    """Choose where a fork starts when the cursor is at the end of the search.

    It starts one step back if it changes the length limit that ended the search, or if the strategy does not add one
    token per step. Otherwise there is nothing to go on from, and this raises `ValueError`.
    """
    cut_off = at >= branch.branch_at(at).plan.max_steps
    changes_limit = "max_new_tokens" in changes or "max_length" in changes
    if not branch.record.shape.by_depth or (cut_off and unforced and changes_limit):
        return at - 1
    raise ValueError(
        f"The search ended at step {at}, so nothing follows the cursor. First seek to an earlier step, or to 0."
    )


def _quote_tokens(branch: Branch, tokens: tuple[int, ...]) -> str:
    return quote(branch.record.vocabulary.spell(tokens, start=False), 30)


def _describe(branch: Branch, requested: list[str], changes: Mapping[str, Any], kept: Steering) -> str:
    """Write a fork's name: what it was asked to do, and what it still forces and bans because its parent did."""
    parts = [*requested, *(f"{name}={brief(value)}" for name, value in changes.items())] or ["no change"]
    parts += [f"still forcing {_quote_tokens(branch, kept.force[start:stop])}" for start, stop in kept.chosen_spans]
    parts += [f"still banning {_quote_tokens(branch, banned)}{kept.from_step(banned)}" for banned in kept.bans]
    return ", ".join(parts)

"""The `generate` call that matches a search, as code and as a check."""

import math
from dataclasses import dataclass

from beamviz.models.inputs import kind_of_prompt
from beamviz.models.options import generate_keywords
from beamviz.models.oracle import Generated, run_generate
from beamviz.record.record import Record
from beamviz.record.settings import Setting, Settings, describe_code, is_plain
from beamviz.record.vocabulary import quote
from beamviz.search.engine import Engine
from beamviz.strategies.choice import variants

_TOLERANCE = 1e-4


@dataclass(frozen=True, repr=False)
class Verification:
    """The outcome of `Search.verify`; truthy if the search and `generate` agree.

    Attributes
    ----------
    step
        The first step after which they hold different beams, if there is one.
    """

    equal: bool
    message: str
    step: int | None = None

    def __bool__(self) -> bool:
        return self.equal

    def __repr__(self) -> str:
        return self.message


class NoEquivalent(Exception):
    """Says why no `generate` call runs a search."""


def equivalent_settings(record: Record) -> Settings:
    """The settings under which `generate` runs this very search, or `NoEquivalent`."""
    if beyond := variants(record.settings):
        raise NoEquivalent(f"generate has no built-in counterpart of {beyond[0]}")
    if record.steering.force:
        raise NoEquivalent("the fork forces a text; put that text in the prompt for a similar search")
    if record.changed_at:
        raise NoEquivalent(f"the fork changes the rules after step {record.changed_at}; fork from step 0 instead")
    if not record.steering.bans:
        return record.settings
    if any(len(banned) == 1 and banned[0] in record.settings.eos for banned in record.steering.bans):
        raise NoEquivalent("bad_words_ids cannot ban an EOS token; use min_new_tokens")
    words = [*record.settings.bad_words_ids, *map(list, record.steering.bans)]
    return Settings({**record.settings, "bad_words_ids": Setting(words, "caller")})


def generate_call(record: Record) -> str:
    """Python code that reproduces the search, or a comment that says why none does."""
    try:
        if record.execution.function:
            raise NoEquivalent("the model is a plain function, which has no generate method")
        settings = equivalent_settings(record)
    except NoEquivalent as cause:
        return f"# No generate call reproduces this search: {cause}."
    keywords, kind = generate_keywords(settings), kind_of_prompt(record.prompt)
    if kind.n_best and settings.num_beams > 1:
        keywords.setdefault("num_return_sequences", settings.num_beams)
    lines = [f"# {name}: {describe_code(value)!r}" for name, value in keywords.items() if not is_plain(value)]
    lines.append(kind.code(record.prompt))
    if settings.do_sample:
        lines.append(f"torch.manual_seed({settings.value('seed')})")
    arguments = [f"{name}={_literal(value) if is_plain(value) else name}" for name, value in keywords.items()]
    arguments += ["tokenizer=tokenizer"] * bool(settings.stop_strings)
    return "\n".join([*lines, f"output = model.generate(**inputs, {', '.join(arguments)})"])


def _literal(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return f'float("{value}")' if isinstance(value, float) and not math.isfinite(value) else repr(value)


def verify(engine: Engine) -> Verification:
    """Finish the search, run `generate`, and compare."""
    session, record = engine.stepper.session, engine.record
    try:
        settings = equivalent_settings(record)
    except NoEquivalent as cause:
        raise ValueError(f"There is nothing to verify against: {cause}.") from None
    engine.complete()
    theirs = run_generate(session, settings)
    ours = record.results(len(record.steps))[: None if session.subject.kind.n_best else 1]
    if not ours and theirs.scores == [None]:
        return Verification(
            False, f"The search has no result, and generate writes a banned token. {record.steps[-1].stop_reason}"
        )
    # In half precision the shared-prefix path rounds differently, by the user's own choice.
    rounded = record.execution.path == "shared_prefix" and record.execution.dtype != "float32"
    difference = None
    for place, (result, tokens, score) in enumerate(zip(ours, theirs.sequences, theirs.scores, strict=False), 1):
        if result.tokens != tokens:
            pairs = enumerate(zip(result.tokens, tokens, strict=False), 1)
            at = next((i for i, (a, b) in pairs if a != b), min(len(tokens), len(result.tokens)) + 1)
            spelled = (quote(record.vocabulary.spell(each)) for each in (result.tokens, tokens))
            difference = "Result {} differs at token {}: {} here, {} in generate.".format(place, at, *spelled)
        elif score is not None and not math.isclose(result.score, score, rel_tol=_TOLERANCE, abs_tol=_TOLERANCE):
            difference = f"Result {place} scores {result.score:.6f} here and {score:.6f} in generate."
        if difference:
            break
    if difference is None and len(ours) != len(theirs.sequences):
        difference = f"The search has {len(ours)} results and generate has {len(theirs.sequences)}."
    if difference is None:
        return Verification(True, f"Equal to generate: {len(ours)} of {len(ours)} results.")
    step = _first_parting(record, theirs)
    if step is not None:
        margin = record.steps[step - 1].margin
        difference += f" The beams first differ after step {step}" + (
            "." if margin is None else f", whose cut had a margin of {margin:.2g}."
        )
    return Verification(False, difference + " In half precision, fast=True rounds differently." * rounded, step)


def _first_parting(record: Record, theirs: Generated) -> int | None:
    for step, beams in zip(record.steps, theirs.beams[1:], strict=False):
        if not set(record.sequences(step.frontier.live)) <= beams:
            return step.number
    return None

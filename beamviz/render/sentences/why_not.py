"""Put the evidence of `why_not` into words. It is the last step, and nothing reads the sentences back.

The first sentence states the cause. The rest tell where the text was lost, how it was read, and what would return it.
They use the terms of the user's call, so a greedy call is told nothing about beams.
"""

import math
from dataclasses import replace

from beamviz.analysis.tracing import Trace
from beamviz.analysis.wanted import Adjustment
from beamviz.analysis.why_not.evidence import BrokenSetUp, Evidence, GrammarChoice, Obstacle, WorkingFix
from beamviz.analysis.why_not.replacing import Place
from beamviz.answers.explanation import Explanation, Fix
from beamviz.processors.choices import Choices
from beamviz.processors.grammars import is_grammar
from beamviz.record.record import Record
from beamviz.render.sentences.diagnosis import finding_sentence, fix_sentence
from beamviz.render.sentences.sampling import unlucky_draw
from beamviz.render.sentences.tokens import token_at
from beamviz.search.phrases import rule_words, setting_words, unlisted_words
from beamviz.strategies import Plan
from beamviz.text.code import as_keywords
from beamviz.text.numbers import bounded_probability, probability
from beamviz.text.words import count, quote

_SMALLEST_SHARE = 0.005  # a rule that changes a text's log-probability by less is not mentioned
_LARGEST_FACTOR = 1e9
_ADJUSTMENTS = {
    Adjustment.NO_PROMPT: "It was read without the prompt.",
    Adjustment.NO_DECODER_START: "It was read without the decoder's first tokens.",
    Adjustment.NO_PADDING: "The padding at its end was ignored.",
    Adjustment.SPACE_ADDED: "It was read with a leading space, as {text}, which is how the model would write it.",
    Adjustment.SPACE_REMOVED: "It was read without a leading space, as {text}, which is how the model would write it.",
    Adjustment.UNICODE_FORM: "It was read in the Unicode form that the model would write, which looks the same.",
    Adjustment.LISTED_TOKENS: "With no tokenizer, it was split into the longest tokens that the server listed.",
    Adjustment.SEARCH_TOKENS: (
        "It was read in the tokens that the model wrote it with, which are other tokens than the tokenizer's own."
    ),
}
#: What may set a text apart from an output that counts as the same.
_SURROUNDINGS = {
    Adjustment.NO_QUOTES: "the quotes around it",
    Adjustment.NO_TRAILING_SPACE: "the white space at its end",
}


def explanation(record: Record, plan: Plan, evidence: Evidence) -> Explanation:
    """Make the answer that the user gets: the fields of the evidence, its sentences, and its fixes."""
    answer = evidence.answer
    fixes = [] if evidence.fix_search is None else [_fix(record, fix) for fix in evidence.fix_search.fixes]
    sentences = [
        "" if evidence.place is None else _place(evidence.place),
        *_verdict(record, plan, evidence),
        _bounds(record, evidence),
        *(_choice(record, answer, choice) for choice in evidence.choices),
        *(_ADJUSTMENTS.get(adjustment, "").format(text=quote(answer.text)) for adjustment in evidence.adjustments),
        *(fix.sentence for fix in fixes),
        _no_fix(evidence),
        _width(record, evidence),
    ]
    return replace(answer, fixes=fixes, sentence=" ".join(filter(None, sentences)))


def _verdict(record: Record, plan: Plan, evidence: Evidence) -> list[str]:
    answer = evidence.answer
    if evidence.nearest:
        nearest = ", ".join(map(quote, evidence.nearest))
        return [f"{quote(answer.text)} is not one of the choices. The nearest of them are: {nearest}."]
    if evidence.obstacle is not None:
        return [_obstacle(record, plan, answer, evidence.obstacle)]
    if answer.verdict == "found":
        return [_found(record, evidence)]
    if len(answer.sums) < len(answer.tokens):
        return _ruled_out(record, evidence)
    if evidence.set_up is not None:
        return _broken_set_up(record, evidence, evidence.set_up)
    if answer.verdict == "unlucky_draw":
        return [unlucky_draw(record, answer)]

    assert evidence.trace is not None
    history = _history(record, evidence, evidence.trace)
    if evidence.dead_end:
        return [f"No output can begin with {quote(answer.text)}: going on from it comes to a dead end.", history]
    if evidence.without_rule is not None:
        sentences = [_setting_error(record, evidence, evidence.without_rule), history, _shares(record, answer)]
        if evidence.was_first_choice:
            sentences.append("It was the model's first choice.")
        return sentences

    sentences = [
        _undecided(record, evidence) if answer.verdict == "undecided" else _preference(record, evidence),
        history,
    ]
    if evidence.continuation and evidence.continuation != answer.text:
        sentences.append(f"Going on from it gives {quote(evidence.continuation, 120)}, which is what was scored.")
    later = evidence.continuation_trace
    if later and later.outcome == "pruned" and evidence.trace.outcome == "kept":
        sentences.append(f"The search pruned that text at step {later.step}.")
    if problem := evidence.continuation_problem:
        sentences.append(f"It was judged by its own tokens alone, since the search could not go on from it: {problem}")
    if answer.verdict == "model_error":
        sentences.append(_shares(record, answer))
    if evidence.cleared:
        sentences.append(f"Switching off {_either(record, evidence.cleared)} does not change that.")
    if evidence.not_rerun:
        sentences.append(f"No rerun without {_either(record, evidence.not_rerun)} was possible.")
    return sentences


def _place(place: Place) -> str:
    """Give the probabilities of both texts at the place where one was put instead of the other."""

    def both(chances: tuple[float, float]) -> tuple[str, ...]:
        words = (probability(math.log(chance)) if chance else "0%" for chance in chances)
        return tuple(f"at least {each}" if place.is_bound else each for each in words)

    (wanted, written), (text, part) = both(place.probabilities), map(quote, place.texts)
    where = f"the first {part} of {place.occurrences}" if place.occurrences > 1 else part
    sentence = f"In the place of {where}, {text} has {wanted} and {part} has {written}, over all their spellings."
    if both(place.own_probabilities) == (wanted, written):
        return sentence
    return f"{sentence} Without the rules, the model gives them {' and '.join(both(place.own_probabilities))}."


def _undecided(record: Record, evidence: Evidence) -> str:
    answer, text = evidence.answer, quote(evidence.answer.text)
    if evidence.is_unrepeatable:
        return f"Nothing can be blamed for losing {text}, since an unchanged rerun comes out otherwise."
    assert answer.log_prob is not None
    chance = f"{'at most ' if evidence.bounds else ''}{probability(answer.log_prob)}"
    if record.settings.do_sample:
        return (
            f"{text} was not drawn. The model itself gives it {chance}, and the server does not show what its sampler "
            "leaves of that."
        )
    return f"The server does not tell enough to say why {_subject(record)} lost {text}. The model gives it {chance}."


def _bounds(record: Record, evidence: Evidence) -> str:
    """Say that a text's figures are upper bounds, since a server did not list one of its tokens."""
    if not evidence.bounds:
        return ""
    step = min(evidence.bounds)
    return unlisted_words(record, evidence.answer.tokens[:step], evidence.bounds[step])


def _broken_set_up(record: Record, evidence: Evidence, set_up: BrokenSetUp) -> list[str]:
    """Name the mistake in the set-up. Unless a rerun without it returned the text, there may be other causes too."""
    assert evidence.trace is not None
    diagnosis, is_whole_fix = set_up.diagnosis, len(set_up.diagnosis.fix) < 2
    sentences = [finding_sentence(diagnosis.case, set_up.cause, is_whole_fix=is_whole_fix)]
    if not is_whole_fix:
        sentences.append(fix_sentence(diagnosis))
    if not set_up.returns_it:
        sentences.append("Put that right and ask again, since until then neither model nor search can be judged.")
    if set_up.verdict_by_score == "unlucky_draw":
        return [*sentences, unlucky_draw(record, evidence.answer)]
    return [*sentences, _history(record, evidence, evidence.trace)]


def _either(record: Record, settings: tuple[str, ...]) -> str:
    return " or ".join(setting_words(record, name) for name in settings)


def _subject(record: Record) -> str:
    return "greedy decoding" if record.settings.is_greedy else "the search"


def _output(record: Record) -> str:
    """Name the text that a wanted one must outscore."""
    settings = record.settings
    return f"the last of its {settings.result_count} results" if settings.is_ranked_list else "the output"


def _sequences_scores(record: Record, score: float | None, best_score: float | None = None) -> str:
    """Give scores in parentheses, under their name in `generate`. It has them only for a search with beams."""
    if record.settings.num_beams == 1 and record.settings.strategy == "beam":
        return ""
    against = "" if best_score is None else f" against {best_score:.4f}"
    return f" (sequences_scores {score:.4f}{against})"


def _found(record: Record, evidence: Evidence) -> str:
    answer, text, subject = evidence.answer, quote(evidence.answer.text), _subject(record).capitalize()
    rank = f" as result {answer.result_rank}" if record.settings.is_ranked_list else ""
    if surroundings := [words for adjustment, words in _SURROUNDINGS.items() if adjustment in evidence.adjustments]:
        return f"{subject} returns {text}{rank}, which is the same as your text but for {' and '.join(surroundings)}."
    if not evidence.whole:
        return f"{subject} returns a text that begins with {text}{rank and ','}{rank}."
    assert answer.log_prob is not None
    scores = _sequences_scores(record, answer.score)
    return f"{subject} returns {text}{rank}, to which the model gives {probability(answer.log_prob)}{scores}."


def _obstacle(record: Record, plan: Plan, answer: Explanation, obstacle: Obstacle) -> str:
    text = quote(answer.text)
    if obstacle.kind == "no_token":
        lacking = " or ".join(map(quote, obstacle.characters[:5]))
        return f"The model cannot write {text}: its tokenizer has no token for {lacking}."
    if obstacle.kind == "holds_stop":
        setting = setting_words(record, "stop_strings")
        return f"No call with {setting} can return {text}: a server leaves the stop string out of its reply."
    if obstacle.kind == "lacks_word":
        return f"{text} lacks a word that {answer.rule} requires."
    if obstacle.kind == "too_long":
        limit = setting_words(record, record.settings.limit)
        reason = f"it takes {count(len(answer.tokens), 'token')}, and {limit} allows {plan.max_steps}"
    elif obstacle.kind == "ends_early":
        last = token_at(record, answer.tokens, obstacle.step)
        reason = f"it would already end at step {obstacle.step}, with {last}"
    else:
        reason = "there is no EOS token to end it with"
    return f"No call with these settings can write {text}: {reason}."


def _ruled_out(record: Record, evidence: Evidence) -> list[str]:
    answer, trace = evidence.answer, evidence.trace
    text, written = quote(answer.text), answer.tokens[: answer.step]
    token = token_at(record, answer.tokens, answer.step)
    if answer.rule is None:
        return [f"The model cannot write {text}: it gives {token} no chance at step {answer.step}."]
    sentences = [
        f"{text} is banned at step {answer.step} by {rule_words(record, answer.rule, written)}.",
        f"That removes {token}, to which the model gives {probability(evidence.token_log_prob)}.",
    ]
    if trace is not None and trace.outcome == "pruned" and trace.step:
        if record.settings_at(trace.step).num_beams > 1:
            sentences.append(f"The search had already pruned it at step {trace.step}.")
        else:
            sentences.append(f"The output had already gone another way at step {trace.step}.")
    return sentences


def _history(record: Record, evidence: Evidence, trace: Trace) -> str:
    """Say what became of the text in the search."""
    answer, text = evidence.answer, quote(evidence.answer.text)
    if trace.outcome == "dropped":
        return f"{text} was dropped by the fork after step {trace.step}."
    if answer.step is None:
        if record.settings.is_greedy:
            return ""
        return {
            "finished": f"{text} was never pruned, and is among the finished texts.",
            "evicted": f"{text} finished, but was evicted from the pool of finished texts at step {trace.step}.",
            "stopped_first": f"{text} was still a live beam when the search stopped, at step {len(record.steps)}.",
            "kept": f"{text} was still a live beam at step {len(answer.tokens)}.",
        }.get(trace.outcome or "", "")

    token, chance = token_at(record, answer.tokens, answer.step), probability(evidence.token_log_prob)
    if answer.step in evidence.bounds:
        is_known = evidence.token_log_prob < 0  # a log without top_logprobs gives no bound at all
        chance = bounded_probability(evidence.token_log_prob) if is_known else "an unknown probability"
    if evidence.chosen is not None:
        chosen = token_at(record, (*answer.tokens[: answer.step - 1], evidence.chosen.token))
        chosen += f" ({probability(evidence.chosen.log_prob)})"
        if evidence.chosen.log_prob < evidence.token_log_prob:
            return f"At step {answer.step} the model gave {token} {chance}, but the call took {chosen}."
        return f"At step {answer.step} the model gave {token} {chance} and chose {chosen}."
    if trace.rank is None or (record.execution.is_served and record.settings.do_sample):
        return f"{text} fell at step {trace.step}, where the model gave {token} {chance}."
    ranked = f"{token} ranked {trace.rank:,}"
    if trace.outcome == "eos_ranked_low":
        fall = f"{text} fell at its end, in step {trace.step}: {ranked}, too low to finish."
    elif trace.margin is None or trace.margin < 0:
        fall = f"{text} fell at step {trace.step}: {ranked}, and this strategy does not choose by rank alone."
    else:
        fall = f"{text} was pruned at step {trace.step}: {ranked}, {trace.margin:.3f} below the last beam's score."
    return f"{fall} The model gave that token {chance}."


def _preference(record: Record, evidence: Evidence) -> str:
    """Say whether the model prefers the text or its rival, and by how much."""
    answer, text = evidence.answer, quote(evidence.answer.text)
    assert answer.score is not None
    lost = f"{_subject(record).capitalize()} lost {text}"
    if answer.best_score is None:
        outcome = "although it had room for more results" if record.outputs() else "and returned nothing"
        return f"{lost}, {outcome}{_sequences_scores(record, answer.score)}."

    has_rules = evidence.has_rules
    model = "under these settings the model" if has_rules else "the model"
    rival = _output(record)
    if not evidence.rival_is_winner:
        rival = "the output's start" if record.settings.is_greedy else "the best beam of its length"
    if answer.verdict == "search_error":
        figures = _figures(record, answer.score, answer.best_score, has_rules)
        return f"{lost}, although {model} prefers it to {rival}{figures}."
    figures = _figures(record, answer.best_score, answer.score, has_rules)
    if answer.score == answer.best_score:
        return f"{model.capitalize()} likes {text} just as much as {rival}{figures}."
    return f"{model.capitalize()} prefers {rival} to {text}{figures}."


def _figures(record: Record, higher: float, lower: float, has_rules: bool) -> str:
    """Compare two scores, as percentages where they are log-probabilities of a text or the mean of its tokens'.

    They are not under any other length penalty, nor where rules changed a beam's scores, which nothing renormalizes.
    """
    settings, scores = record.settings, _sequences_scores(record, higher, lower)
    is_changed = (has_rules and not settings.is_greedy) or settings.num_beam_groups > 1
    if is_changed or settings.length_penalty not in (0, 1):
        return scores
    unit = " per token" if settings.length_penalty else ""
    if probability(higher) == probability(lower):
        return f", at about the same probability{unit}{scores}"
    return f", at {probability(higher)}{unit} against {probability(lower)}{scores}"


def _setting_error(record: Record, evidence: Evidence, without_rule: Explanation) -> str:
    answer = evidence.answer
    assert answer.rule is not None
    text, subject = quote(answer.text), _subject(record)
    effect = f"{subject} returns {text}" if evidence.whole else f"the output begins with {text}"
    if without_rule.verdict != "found":
        scores = _sequences_scores(record, without_rule.score, without_rule.best_score)
        effect = f"{text} outscores {_output(record)}{scores}, though {subject} still loses it"
    rules = " and ".join(setting_words(record, rule) for rule in evidence.rules)
    if len(evidence.rules) > 1:
        return f"The causes are {rules}: without them, {effect}."
    change = "with the default of 1.0" if "length_penalty" in evidence.rules else "without it"
    return f"The cause is {rules}: {change}, {effect}."


def _shares(record: Record, answer: Explanation) -> str:
    """Say by what factor each rule changed the text's probability, if the shares account for the whole change.

    They may not for code that keeps state, whose effect is read from the record. The share of a grammar or of choices
    is left out, since all that they do to an allowed text is to renormalize it.
    """
    assert answer.log_prob is not None
    unexplained = answer.sums[-1] - answer.log_prob - sum(answer.shares.values())
    changes = []
    for rule, share in answer.shares.items():
        code = record.settings.user_rules.get(rule)
        if abs(share) >= _SMALLEST_SHARE and not (is_grammar(code) or isinstance(code, Choices)):
            changes.append(f"{rule} {'multiplies' if share > 0 else 'divides'} by {_factor(abs(share))}")
    if not changes or abs(unexplained) > record.execution.tolerance * len(answer.tokens):
        return ""
    return f"The model itself gives the text {probability(answer.log_prob)}, which {' and '.join(changes)}."


def _factor(log_factor: float) -> str:
    if log_factor > math.log(_LARGEST_FACTOR):
        return "over a billion"
    factor = float(f"{math.exp(log_factor):.3g}")
    return f"{factor:,.0f}" if factor >= 100 else f"{factor:g}"


def _choice(record: Record, answer: Explanation, choice: GrammarChoice) -> str:
    """Say what a grammar allows at one step and, if the text leaves the output there, what each has."""
    before = answer.tokens[: choice.step - 1]

    def name(token: int) -> str:
        return token_at(record, (*before, token))

    grammar = "the grammar" if is_grammar(record.settings.user_rules.get(choice.rule)) else choice.rule
    allows = f"{grammar} allows only {name(next(iter(choice.log_probs)))}."
    if choice.count > 1:
        listed = ", ".join(f"{name(token)} {probability(value)}" for token, value in choice.log_probs.items())
        if rest := choice.count - len(choice.log_probs):
            listed += f" and {rest:,} more"
        allows = f"{grammar} allows {choice.count:,} tokens, which share the probability as follows: {listed}."
    if choice.written is None:
        return f"At step {choice.step} {allows}"
    after = f", after {quote(record.vocabulary.spell(before), 40)}" if before else ""
    return (
        f"The texts first differ at step {choice.step}{after}, where yours has "
        f"{token_at(record, answer.tokens, choice.step)} and the output has {name(choice.written)}. There {allows}"
    )


def _fix(record: Record, fix: WorkingFix) -> Fix:
    luck = ""
    if fix.uses_captured_draws:
        luck = ", with the captured call's random numbers"
    elif fix.seed is not None:
        luck = f", with seed={fix.seed}"
    settings = {name: value for name, value in fix.settings.items() if name != "prompt"}
    changes = ["the corrected prompt"] if "prompt" in fix.settings else []
    changes += [f"fork_without(ban={record.vocabulary.spell(ban, start=False)!r})" for ban in fix.lifted_bans]
    changes += [as_keywords(settings)] if settings else []
    return Fix(fix.settings, f"A rerun with {' and '.join(changes)} returns it{luck}.", fix.lifted_bans)


def _no_fix(evidence: Evidence) -> str:
    if evidence.cannot_fix:
        return "No fix was tried, since this fork changed its rules midway; fork from step 0."
    search = evidence.fix_search
    if search is None or search.fixes:
        return ""
    if search.is_unrepeatable:
        return "No fix can be shown, since the search returns the text when it is run again unchanged."
    reruns = count(search.reruns, "rerun")
    return f"No fix was found in {reruns}, which changed {', '.join(search.tried)}, alone and together."


def _width(record: Record, evidence: Evidence) -> str:
    answer = evidence.answer
    if evidence.max_width is None:
        return ""
    if answer.verdict in ("banned", "unreachable"):
        return "No width can change that."
    since = f" after step {record.fork_at}" if record.fork_at else ""
    if answer.width is None:
        return f"No width up to {evidence.max_width}{since} returns it."
    return f"The smallest width{since} that returns it is {answer.width}."

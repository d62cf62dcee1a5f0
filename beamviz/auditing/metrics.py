"""Corpus metrics (chrF, BLEU, WER, hit, NDCG or a function) in a form that a bootstrap can resample cheaply.

Each row is reduced to a few counts once. The score of any selection of rows then follows from the sums of those counts.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from beamviz.auditing.ranking import GAINS
from beamviz.extras import import_extra

#: The language codes under which sacrebleu has a tokenizer that needs MeCab.
_MECAB_CODES = {"Japanese": "ja", "Korean": "ko"}

_HAN = "\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_KANA = "\u3040-\u30ff\uff66-\uff9f"
_HANGUL = "\u1100-\u11ff\uac00-\ud7a3"
_THAI, _LAO, _BURMESE, _KHMER = "\u0e00-\u0e7f", "\u0e80-\u0eff", "\u1000-\u109f", "\u1780-\u17ff"
#: Chinese comes last, because Japanese and Korean use its characters too.
_SCRIPTS = {
    "Japanese": _KANA,
    "Korean": _HANGUL,
    "Thai": _THAI,
    "Lao": _LAO,
    "Burmese": _BURMESE,
    "Khmer": _KHMER,
    "Chinese": _HAN,
}
_CHARACTERS = "".join(_SCRIPTS.values())
_CHARACTER = re.compile(f"[{_CHARACTERS}]")
_WORD = re.compile(rf"[{_CHARACTERS}]|[^\s{_CHARACTERS}]+")
_SMALLEST_SHARE = 0.1  # of the texts; so many would spoil a score if they were split at spaces


@dataclass(frozen=True)
class Metric:
    """A corpus metric, split into a part for each row and a part for the whole.

    Attributes
    ----------
    name
        Its name in reports.
    counts
        A function from one output and its reference to that row's counts or, with a `depth`, from its ``result_rank``.
    score
        A function from the counts, summed over the rows, to the score.
    sign
        1 if a higher score is better, and -1 if a lower one is.
    note
        What a reader of the score must know about how the texts were split into words.
    depth
        For a metric of a ranked list, how many of its results count.
    """

    name: str
    counts: Callable[..., Sequence[float]]
    score: Callable[[Sequence[float]], float]
    sign: int = 1
    note: str = ""
    depth: int | None = None


def read_metric(metric: str | Callable[[str, str], float], references: Iterable[str] = ()) -> Metric:
    """Build the metric that the user asked for.

    `metric` is ``chrf``, ``bleu``, ``wer``, ``hit@k``, ``ndcg@k``, or a function of an output and its reference. The
    results of a function are averaged over the rows, and higher is taken to be better. BLEU's tokenizer is chosen to
    suit the `references`.
    """
    if callable(metric):
        name = getattr(metric, "__name__", "metric")
        return Metric(name, lambda output, reference: (float(metric(output, reference)), 1), _ratio)
    name = str(metric).lower()
    if found := re.fullmatch(r"(hit|ndcg)@([1-9]\d*)", name):
        gain, depth = GAINS[found[1]], int(found[2])
        label = f"{'NDCG' if found[1] == 'ndcg' else 'hit'}@{depth}"
        return Metric(label, lambda rank: (100 * gain(rank) if rank and rank <= depth else 0, 1), _ratio, depth=depth)
    if name == "wer":
        return _word_error_rate(language_of(references))
    if name == "chrf":
        return _from_sacrebleu("chrF", import_extra("sacrebleu", "metrics", "chrF").CHRF())
    if name == "bleu":
        return _bleu(language_of(references))
    raise ValueError(
        f"metric must be 'chrf', 'bleu', 'wer', a name like 'hit@10' or 'ndcg@10', or a function, not {metric!r}."
    )


def _word_error_rate(language: str | None) -> Metric:
    jiwer = import_extra("jiwer", "metrics", "WER")

    def errors(output: str, reference: str) -> tuple[int, int]:
        # jiwer splits only at spaces, so it would take two words with a newline between them for one.
        alignment = jiwer.process_words(" ".join(reference.split()), " ".join(output.split()))
        missed = alignment.substitutions + alignment.deletions
        # The errors in percent, and the number of words in the reference.
        return 100 * (missed + alignment.insertions), missed + alignment.hits

    note = ""
    if language not in (None, "Korean"):
        note = f"WER splits words at white space, which {language} does not put between them; chrF suits it better."
    return Metric("WER", errors, _ratio, sign=-1, note=note)


def _bleu(language: str | None) -> Metric:
    bleu = import_extra("sacrebleu", "metrics", "BLEU").BLEU

    def with_tokenizer(tokenizer: str, more: str = "") -> Metric:
        reason = f", since references are in {language}" if language else ""
        note = f"BLEU uses sacrebleu's {tokenizer} tokenizer{reason}.{more}"
        return _from_sacrebleu("BLEU", bleu(tokenize=tokenizer), note)

    if language is None:
        return with_tokenizer("13a")
    if language not in _MECAB_CODES:
        return with_tokenizer("zh" if language == "Chinese" else "char")
    code = _MECAB_CODES[language]
    try:
        return with_tokenizer(f"{code}-mecab")
    except RuntimeError:  # this is how sacrebleu says that MeCab is not installed
        return with_tokenizer("char", f" The usual one, {code}-mecab, needs sacrebleu's own {code} extra.")


def _from_sacrebleu(name: str, scorer: Any, note: str = "") -> Metric:
    # These methods are private, but sacrebleu has no public way to get a row's counts, and the corpus score is not the
    # mean of the rows' scores.
    return Metric(
        name,
        lambda output, reference: scorer._extract_corpus_statistics([output], [[reference]])[0],
        lambda sums: scorer._compute_score_from_stats([round(total) for total in sums]).score,
        note=note,
    )


def _ratio(sums: Sequence[float]) -> float:
    return sums[0] / sums[1]


def words(text: str) -> list[str]:
    """Split a text at white space. In the scripts above, each character counts as a word."""
    return _WORD.findall(text)


def language_of(texts: Iterable[str]) -> str | None:
    """Name the commonest of these languages, if at least a tenth of the texts are in one of them."""
    counts = Counter(map(_language, texts))
    total = counts.total()
    del counts[None]
    if not counts or counts.total() < _SMALLEST_SHARE * total:
        return None
    return counts.most_common(1)[0][0]


def _language(text: str) -> str | None:
    if 2 * len(_CHARACTER.findall(text)) <= len(words(text)):
        return None
    return next(name for name, script in _SCRIPTS.items() if re.search(f"[{script}]", text))

"""A capture knows the whole prompt that a tokenizer cut off, however the tokenizer was called."""

import copy

import pytest
import torch
import transformers as tf

import beamviz
from tests.support import stand_in

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")
LONG, OTHER, SHORT = "Two dogs play in the snow.", "A cat sleeps on the warm roof.", "Hi"
RANDOM = ["untrained_weights"]  # which is true of the model here, and is not what these tests are about
CUT = {"truncation": True, "max_length": 12, "return_tensors": "pt"}
TOKENIZERS = {"fast": copy.deepcopy(stand_in.TOKENIZER), "slow": tf.ByT5Tokenizer()}
TOKENIZERS["fast"].pad_token = TOKENIZERS["fast"].eos_token


def captured(tokenizer, tokenize, context=64):
    """Run a model on each of the batches that `tokenize` gives, and return the runs."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 400, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": context}
    model = tf.GPT2LMHeadModel(tf.GPT2Config(bos_token_id=None, eos_token_id=None, **sizes)).eval()
    with beamviz.capture(tokenizer) as runs:
        for batch in tokenize():
            model.generate(**batch, max_new_tokens=1)
    return runs


def whole_prompts(tokenizer, tokenize):
    """List, for each row, the texts that the capture saw being cut down to it."""
    return [sorted(map(list, run.record.prompt.captured.whole_prompts)) for run in captured(tokenizer, tokenize)]


@pytest.mark.parametrize("tokenizer", TOKENIZERS.values(), ids=TOKENIZERS)
def test_every_way_to_call_a_tokenizer(tokenizer):
    def tokenize():
        return [
            tokenizer(LONG, **CUT),
            tokenizer(SHORT, OTHER, **CUT),
            tokenizer([(OTHER, LONG)], **CUT),
            {"input_ids": tokenizer.encode(OTHER, add_special_tokens=False, **CUT)},
            tokenizer([SHORT, LONG[1:]], padding="max_length", padding_side="left", **CUT),
        ]

    assert whole_prompts(tokenizer, tokenize) == [
        [tokenizer.encode(LONG)],
        [tokenizer.encode(SHORT, OTHER)],
        [tokenizer.encode(OTHER, LONG)],
        [tokenizer.encode(OTHER, add_special_tokens=False)],
        [],
        [tokenizer.encode(LONG[1:])],
    ]


def test_a_text_that_just_fits_or_is_split_on_purpose_was_not_cut_off():
    tokenizer = TOKENIZERS["fast"]

    def tokenize():
        parts = tokenizer(OTHER[:24], return_overflowing_tokens=True, **CUT)
        return [tokenizer(LONG[:12], **CUT), {"input_ids": parts["input_ids"]}]

    assert whole_prompts(tokenizer, tokenize) == [[], [], []]


def test_texts_that_are_cut_down_to_the_same_tokens():
    tokenizer, texts = TOKENIZERS["fast"], [LONG + "1", LONG + "2"]
    first, second = map(tokenizer.encode, texts)

    def ahead():
        return [tokenizer(text, **CUT) for text in texts]

    def in_slices():
        return [{"input_ids": row} for row in tokenizer(texts, **CUT)["input_ids"].split(1)]

    assert whole_prompts(tokenizer, lambda: (tokenizer(text, **CUT) for text in texts)) == [[first], [second]]
    assert whole_prompts(tokenizer, lambda: [tokenizer(texts, **CUT)]) == [[first], [second]]
    assert whole_prompts(tokenizer, ahead) == whole_prompts(tokenizer, in_slices) == [[first, second]] * 2
    report = captured(tokenizer, ahead).report(ignore=RANDOM, progress=False)
    assert "0 passed, 0 failed, 2 not checked" in str(report)
    assert "unknown which of them this call was given" in str(report)


def test_a_prompt_that_had_to_be_cut_off_is_not_checked_and_says_why():
    tokenizer = TOKENIZERS["fast"]
    runs = captured(tokenizer, lambda: [tokenizer(LONG, **CUT)], context=16)
    report = runs.report(ignore=RANDOM, progress=False)
    assert "0 passed, 0 failed, 1 not checked" in str(report)
    assert "does not fit the model's context of 16" in str(report)
    assert runs.report(expected=lambda text: True, ignore=RANDOM, progress=False).ok

"""A capture knows the whole prompt that a tokenizer cut off, however the tokenizer was called."""

import copy

import pytest
import torch
import transformers as tf

import beamviz
from tests.support import stand_in

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.NoticeWarning")
LONG, OTHER, SHORT = "Two dogs play in the snow.", "A cat sleeps on the warm roof.", "Hi"
CUT = {"truncation": True, "max_length": 12, "return_tensors": "pt"}
TOKENIZERS = {"fast": copy.deepcopy(stand_in.TOKENIZER), "slow": tf.ByT5Tokenizer()}
TOKENIZERS["fast"].pad_token = TOKENIZERS["fast"].eos_token


def whole_prompts(tokenizer, tokenize):
    """Run a model on each of the batches that `tokenize` returns, and list what the capture saw being cut off."""
    torch.manual_seed(0)
    config = tf.GPT2Config(vocab_size=400, n_embd=8, n_layer=1, n_head=1, bos_token_id=None, eos_token_id=None)
    model = tf.GPT2LMHeadModel(config).eval()
    with beamviz.capture(tokenizer) as runs:
        for batch in tokenize():
            model.generate(**batch, max_new_tokens=1)
    return [list(run.record.prompt.captured.whole_ids) for run in runs]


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
        tokenizer.encode(LONG),
        tokenizer.encode(SHORT, OTHER),
        tokenizer.encode(OTHER, LONG),
        tokenizer.encode(OTHER, add_special_tokens=False),
        [],
        tokenizer.encode(LONG[1:]),
    ]


def test_a_text_that_just_fits_or_is_split_on_purpose_was_not_cut_off():
    tokenizer = TOKENIZERS["fast"]

    def tokenize():
        parts = tokenizer(OTHER[:24], return_overflowing_tokens=True, **CUT)
        return [tokenizer(LONG[:12], **CUT), {"input_ids": parts["input_ids"]}]

    assert whole_prompts(tokenizer, tokenize) == [[], [], []]

"""Every architecture that transformers generates with can be run, forked, resumed, and run in a batch of searches.

By default only a fixed share of them is tested. ``BEAMVIZ_SWEEP=all`` tests them all.
"""

import os
import zlib

import pytest
import torch

from beamviz import Search, run_all
from tests.support import architectures, tiny

#: Architectures with an unusual cache or unusual inputs, which are always tested.
ODD = (
    "RecurrentGemma",
    "MiniMaxFor",
    "XLNet",
    "XLMWith",
    "Rwkv",
    "Reformer",
    "Jamba",
    "Mllama",
    "Qwen2VL",
    "Moonshine",
    "UnlimitedOcr",
)
NAMES = [
    name
    for name in architectures.ALL
    if os.environ.get("BEAMVIZ_SWEEP") == "all" or name.startswith(ODD) or zlib.crc32(name.encode()) % 8 == 0
]
PATHS = []
pytestmark = pytest.mark.more


def generated(model, inputs, width):
    output = model.generate(**inputs, num_beams=width, **SETTINGS, return_dict_in_generate=True, output_scores=True)
    return tuple(output.sequences[0, -len(output.scores) :].tolist())


SETTINGS = {"max_new_tokens": 7, "min_new_tokens": 7, "do_sample": False, "forced_eos_token_id": None}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NAMES)
def test_run_fork_and_resume(name, tmp_path):
    expected = {}
    try:
        model = architectures.build(name)
        inputs = architectures.inputs(model)
        for width in (1, 4):
            expected[width] = generated(model, inputs, width)
    except Exception as error:  # nothing of beamviz has run yet
        if name.startswith(ODD[:2]):
            raise
        if not expected:
            pytest.skip(f"no tiny {name} that generate runs: {error!r:.100}")
    for width, tokens in expected.items():
        search = Search(model, inputs, num_beams=width, **SETTINGS)
        for _ in range(3):
            search.step()
        with torch.no_grad():
            generated(model, inputs, width)  # another use of the model must not disturb the search
        assert search.run().results[0].tokens == tokens
        tiny.assert_debuggable(search, model, tmp_path)
        if width == 1:  # a text is scored as the search would have scored it
            rival = search.steps[3].candidates[1]
            wanted = search.fork(node=rival.key).run().results[0]
            assert search.why_not(list(wanted.tokens)).sums[-1] == pytest.approx(wanted.log_prob, abs=2e-3)
    if "input_ids" in inputs:
        prompts = [inputs, {"input_ids": torch.tensor([[12, 6]])}, {"input_ids": torch.arange(4, 19)[None]}]
        batch = run_all(Search(model, prompt, **SETTINGS, num_beams=1) for prompt in prompts)
        for search, prompt in zip(batch, prompts, strict=True):
            assert search.results[0].tokens == generated(model, prompt, 1)
    PATHS.append(search.execution.path)


def test_most_take_the_shared_prefix_path():
    if len(PATHS) < 30:
        pytest.skip("needs the sweep to have run before it")
    assert PATHS.count("shared_prefix") >= len(PATHS) / 2

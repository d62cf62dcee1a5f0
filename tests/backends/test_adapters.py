"""PEFT's methods are stepped as their own `generate` runs them, or refused by name."""

import peft
import pytest
import transformers as tf

from beamviz import Search
from beamviz.backends.hf.adapters import foreign_hooks
from tests.support import tiny
from tests.support.models import METHODS, adapted
from tests.support.seeds import more


@pytest.mark.parametrize(
    ("kind", "method"), [("llama", name) for name in METHODS] + [("t5", name) for name in list(METHODS)[:3]]
)
@pytest.mark.parametrize("width", [more(1), 3])
def test_equal_to_its_own_generate(width, kind, method, tmp_path):
    model, settings = adapted(kind, method), {"num_beams": width, "max_new_tokens": 7, "suppress_tokens": [2]}
    search = Search(model, [4, 5, 6], **settings).run()
    tiny.assert_same(search.results, tiny.generated(model, [4, 5, 6], **settings))
    assert tiny.pairs(search) != tiny.pairs(Search(tiny.model(kind), [4, 5, 6], **settings).run())
    tiny.assert_debuggable(search, model, tmp_path)
    wanted = [9, 10, 11, 12]
    forced = Search(model, [4, 5, 6], **settings).fork(force=wanted)
    sums = [forced.step().candidates[0].score for _ in wanted]
    assert search.why_not(wanted, complete=False).sums == pytest.approx(sums, abs=1e-3)


def test_a_method_that_hooks_in_only_during_generate_is_refused_by_name():
    model = adapted("llama", "LoraConfig", alora_invocation_tokens=[5])
    with pytest.raises(ValueError, match="aLoRA is not supported"):
        Search(model, [4, 5, 6], num_beams=1)
    assert not foreign_hooks(model)


@pytest.mark.hub
def test_prompt_tuning_on_a_real_model():
    config = peft.PromptTuningConfig(
        task_type="CAUSAL_LM",
        num_virtual_tokens=8,
        prompt_tuning_init="TEXT",
        prompt_tuning_init_text="A guide for hungry rabbits and horses.",
        tokenizer_name_or_path=tiny.DISTILGPT2,
    )
    model = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(tiny.DISTILGPT2), config).eval()
    search = Search(model, "The best thing to eat is", num_beams=2, max_new_tokens=6).run()
    assert search.results[0].text == " to eat a good amount of"

"""`capture` does not change what a call returns, and each of its searches reproduces the call that was made."""

import random
import threading

import pytest
import torch
import transformers as tf

import beamviz
from beamviz import Search, capture
from tests.support import tiny
from tests.support.models import adapted, llava, qwen, tiny_vision
from tests.support.processors import NoRepeats, Resource
from tests.support.seeds import seeds

pytestmark = pytest.mark.filterwarnings("ignore::beamviz.api.NoticeWarning")
IDS = torch.tensor([[4, 5, 6], [7, 8, 9], [10, 11, 3]])


def assert_results_match_output(runs, output, start, padding=(0, -1)):
    """Assert that each row that the call returned is the matching result of its search, followed only by padding."""
    for search, rows in zip(runs, output.chunk(len(runs)), strict=True):
        rows = rows[:, start:].tolist()
        if search.settings.num_beams > 1:  # generate fills up with copies
            rows = list(map(list, dict.fromkeys(map(tuple, rows))))
        assert len(search.results) >= len(rows)
        for result, row in zip(search.results, rows, strict=False):
            assert list(result.tokens) == row[: len(result.tokens)]
            assert set(row[len(result.tokens) :]) <= {*padding, *search.settings.eos[:1]}


def departures(search):
    return [notice for notice in search.notices if "The search follows" in notice]


def random_call(seed):
    """A model with settings of its own, and a padded batch with keywords that override some of them by None."""
    rng = random.Random(seed)
    model = tiny.build(rng.choice(["gpt2", "llama", "t5", "bart", "bloom", "sliding_mistral"]))
    _, settings = tiny.random_case(seed)
    settings.pop("seed", None)
    if "prefix_allowed_tokens_fn" in settings:  # with enough tokens that generate returns no filler
        settings["prefix_allowed_tokens_fn"] = lambda row, _: list(range(row % 3, tiny.VOCAB - row % 4))
    for name, value in {
        "repetition_penalty": 2.0,
        "no_repeat_ngram_size": 1,
        "top_k": 9,
        "suppress_tokens": [5],
    }.items():
        if rng.random() < 0.3:
            setattr(model.generation_config, name, value)
            settings |= rng.choice([{}, {name: None}])
    most = settings["num_beams"]
    if most == 1 and settings.get("do_sample"):
        most = 4
    settings["num_return_sequences"] = rng.randint(1, most)
    if settings["num_beams"] == 1:
        del settings["num_beams"]
    prompts = [[rng.randrange(3, tiny.VOCAB) for _ in range(rng.randint(1, 6))] for _ in range(rng.randint(1, 4))]
    side = rng.choice(["left", "right"])
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), True, 0, side)
    return model, {"input_ids": ids, "attention_mask": (ids != 0).long()} | settings


@pytest.mark.parametrize("seed", seeds(50, 80))
def test_random_calls(seed):
    model, call = random_call(seed)
    torch.manual_seed(seed)
    expected, after = model.generate(**call), torch.get_rng_state()
    torch.manual_seed(seed)
    with capture() as runs:
        output = model.generate(**call)
    assert torch.equal(output, expected)
    assert len(runs) == len(call["input_ids"])
    assert_results_match_output(runs, output, 1 if model.config.is_encoder_decoder else call["input_ids"].shape[1])
    for search in runs:
        assert search.settings["num_beams"].value == call.get("num_beams", 1)
        assert not departures(search)
        assert search.verify(), search.verify()
    assert torch.equal(torch.get_rng_state(), after)


@pytest.mark.parametrize("settings", [{}, {"do_sample": True}, {"num_beams": 3}, {"num_beams": 3, "do_sample": True}])
def test_a_row_is_debugged_like_any_search(settings, tmp_path):
    model = tiny.model("llama")
    with capture() as runs:
        model.generate(IDS, max_new_tokens=8, suppress_tokens=[2], **settings)
    assert runs[1] is runs[-2] is runs[1:][0]
    tiny.assert_debuggable(runs[1], model, tmp_path)
    free = runs[1].seek(0).fork(repetition_penalty=4.0, do_sample=False).run()
    again = {"num_beams": settings.get("num_beams", 1), "max_new_tokens": 8, "suppress_tokens": [2]}
    tiny.assert_same(free.results, tiny.generated(model, IDS[1].tolist(), repetition_penalty=4.0, **again))


def unchanged(ids, scores):
    """The rows of a batch that has a processor are run again by the model, and not made from the call's scores."""
    return scores


def noisy_in_a_batch(model, strength):
    """Make a model's logits depend on the size of the batch, as rounding does."""

    def hook(module, inputs, logits):
        return logits + strength * (len(logits) > 4) * torch.arange(logits.shape[-1]).mul(7).sin()

    model.lm_head.register_forward_hook(hook)
    return model


@pytest.mark.parametrize("seed", seeds(14, 30))
def test_a_row_that_differs_when_run_alone_still_returns_the_calls_text(seed, tmp_path):
    rng = random.Random(seed)
    model, width = noisy_in_a_batch(tiny.build("gpt2"), rng.choice([0.3, 1, 3])), rng.choice([1, 2, 4])
    settings = {"num_beams": width, "max_new_tokens": 9, "eos_token_id": rng.sample(range(3, 24), 3)}
    settings |= {"num_return_sequences": rng.randint(1, width), "early_stopping": rng.choice([True, False])}
    settings |= rng.choice([{}, {}, {"do_sample": True, "top_k": 6}])
    prompts = torch.randint(3, 24, (5, 3), generator=torch.Generator().manual_seed(seed))
    torch.manual_seed(seed)
    with capture() as runs:
        output = model.generate(prompts, logits_processor=[unchanged], **settings)
    assert_results_match_output(runs, output, 3)
    for search, prompt in zip(runs, prompts, strict=True):
        assert search.figure().data
        assert search.why_not(search.results[0].tokens).verdict == "found"
        if "do_sample" not in settings:
            alone = [tokens for tokens, _ in tiny.generated(model, prompt.tolist(), **settings)]
            assert departures(search) or alone == [result.tokens for result in search.results]
    search.seek(1).fork().save(tmp_path / "saved")
    assert beamviz.load(tmp_path / "saved", model, logits_processor=[unchanged]).run().results == search.run().results


def test_a_notice_says_where_a_row_differs_and_by_how_much():
    model = noisy_in_a_batch(tiny.build("gpt2"), 3.0)
    with capture() as runs:
        output = model.generate(IDS.repeat(2, 1), max_new_tokens=8, suppress_tokens=[2], logits_processor=[unchanged])
    alone = model.generate(
        IDS[:1], max_new_tokens=8, suppress_tokens=[2], return_dict_in_generate=True, output_scores=True
    )
    step = int((alone.sequences[0] != output[0]).nonzero()[0]) - 2
    scores = alone.scores[step - 1][0]
    (notice,) = departures(runs[0])
    assert f"batch of 6 at step {step}:" in notice
    assert f"margin of {float(scores.max() - scores[output[0, step + 2]]):.3g}" in notice
    assert runs[0].verify().step == step
    assert not runs[0].verify()


@pytest.mark.parametrize("width", [1, 3])
def test_code_sees_a_row_at_its_batch_index_and_with_its_original_state(width):
    def by_row(ids, scores):
        return scores.scatter(1, (torch.arange(len(ids)) // width + 12)[:, None], 5.0 if width == 1 else 0.0)

    def first_row_decides(ids, scores, **_):
        return torch.full((len(ids),), ids.shape[1] > 6 and width == 1 and bool(ids[0, 0] == 4))

    processors = [by_row, NoRepeats()] if width == 1 else [by_row]
    code = {"logits_processor": processors, "stopping_criteria": [first_row_decides]}
    with capture() as runs:
        output = tiny.model("gpt2").generate(IDS, num_beams=width, max_new_tokens=8, **code)
    assert_results_match_output(runs, output, 3)
    assert [search.results[0].tokens[0] for search in runs] == [12, 13, 14]
    assert all(search.verify() and not search.notices for search in runs)


@pytest.mark.parametrize("width", [1, 3])
def test_a_call_that_was_stopped_by_outside_state(width):
    def impatient(ids, scores, **_):
        return torch.full((len(ids),), next(clock.ticks) >= 3)

    clock = type("Clock", (), {"ticks": iter(range(99))})  # a class is never copied
    with capture() as runs:
        output = tiny.model("gpt2").generate(
            IDS[:1], num_beams=width, suppress_tokens=[2], stopping_criteria=[impatient]
        )
    clock.ticks = iter(lambda: 0, 1)
    assert_results_match_output(runs, output, 3)
    assert "at step 4: it would have gone on" in departures(runs[0])[0]
    assert len(runs[0].steps) == 4


def test_nothing_stays_patched_and_errors_pass_through():
    def methods():
        closure = [cell.cell_contents for cell in tf.GenerationMixin.generate.__closure__]
        return tf.GenerationMixin.generate, closure, tf.LogitsProcessorList.__call__, tf.GenerationMixin.generate_batch

    original, model = methods(), tiny.model("gpt2")
    with pytest.raises(ValueError, match="not used by the model"), capture() as outer:  # noqa: PT012
        with capture() as inner:
            model.generate(IDS[:1])
            Search(model, [4, 5]).verify()
        model.generate(IDS[:1], nonsense=1)
    assert methods() == original
    model.generate(IDS[:1])
    assert (len(inner), len(outer)) == (1, 2)
    assert "The call raised ValueError" in repr(outer)


def test_a_call_that_cannot_be_stepped_is_listed():
    model = tiny.model("gpt2")
    cache = model(IDS[:1, :2], use_cache=True).to_tuple()[1]
    with capture() as runs:
        assisted = model.generate(IDS[:1], assistant_model=tiny.build("gpt2", seed=1), max_new_tokens=5)
        model.generate(IDS[:1, 2:], attention_mask=torch.ones(1, 3), past_key_values=cache)
        model.generate(IDS[:1], max_new_tokens=5)
    assert len(runs) == 3
    assert runs.to_dataframe().output[0] == runs[2].results[0].text == " ".join(map(str, assisted[0, 3:].tolist()))
    for index, words in enumerate(("assistant_model", "filled cache")):
        assert words in repr(runs)
        with pytest.raises(ValueError, match=f"Run {index} cannot be stepped.*{words}"):
            runs[index]


def test_only_threads_that_start_in_the_block_are_captured():
    model, go, outputs = tiny.model("gpt2"), threading.Event(), []
    earlier_thread = threading.Thread(target=lambda: go.wait() and outputs.append(model.generate(IDS)))
    earlier_thread.start()
    with pytest.warns(beamviz.NoticeWarning, match="running before the block"), capture() as runs:  # noqa: PT031
        go.set()
        earlier_thread.join()
        child = threading.Thread(target=model.generate, args=(IDS[:1],))
        child.start()
        child.join()
    assert len(runs) == 1
    assert "A call was not captured. It came from a thread" in repr(runs)
    assert torch.equal(outputs[0], model.generate(IDS))


def test_what_changes_after_the_call_does_not_reach_its_search():
    model, ids, banned = tiny.build("gpt2"), IDS.clone(), [[7]]
    model.generation_config.repetition_penalty = 3.0
    with capture() as runs:
        output = model.generate(ids, bad_words_ids=banned, max_new_tokens=10**6, eos_token_id=list(range(12, 24)))
    expected = output.clone()
    ids.zero_()
    output.zero_()
    banned[0].append(8)
    model.generation_config.update(repetition_penalty=None, no_repeat_ngram_size=1)
    assert_results_match_output(runs[:3], expected, 3)
    settings = runs[0].settings
    assert [settings.value(name) for name in ("repetition_penalty", "no_repeat_ngram_size", "bad_words_ids")] == [
        3.0,
        None,
        [[7]],
    ]
    with capture() as runs:
        model.generate(IDS, num_beams=2)
    model.lm_head.weight.data[5] *= 2
    with pytest.raises(ValueError, match="changed since the call"):
        runs[0]


@pytest.mark.parametrize("method", ["LoraConfig", "PromptTuningConfig", "PrefixTuningConfig"])
@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_adapters(kind, method):
    model = adapted(kind, method)
    with capture() as runs:
        output = model.generate(input_ids=IDS, num_beams=2, max_new_tokens=6)
    assert_results_match_output(runs, output, 1 if kind == "t5" else 3)
    assert all(search.verify() and not search.notices for search in runs)
    with model.disable_adapter(), capture() as runs:
        model.generate(input_ids=IDS)
    if method == "LoraConfig":
        with pytest.raises(ValueError, match="an adapter was"):
            runs[0].why_not([5])


@pytest.mark.parametrize("make", [llava, qwen])
def test_a_batch_of_images(make):
    model, inputs = tiny_vision(make)
    batch = {name: torch.cat([inputs(seed)[name] for seed in (0, 1)]) for name in inputs(0)}
    with capture() as runs:
        output = model.generate(**batch, max_new_tokens=5)
    assert_results_match_output(runs, output, batch["input_ids"].shape[1])
    assert runs[1].nodes.roots() == Search(model, inputs(1)).nodes.roots()
    assert not departures(runs[1])


def test_the_table_escapes_html():
    words = ["<b>", "$x$", *map(str, range(22))]
    with capture(words) as runs:
        assert "No call was captured" in repr(runs)
        tiny.model("gpt2").generate(torch.tensor([[0, 1]]), attention_mask=torch.ones(1, 2), max_new_tokens=2)
    assert "<b> $x$" in repr(runs)
    assert "&lt;b&gt; $x$" in runs._repr_html_()


ALLOWED = []


def test_code_is_explained_with_the_globals_of_its_call():
    def is_allowed(token):
        return token in ALLOWED

    class Only:
        def __call__(self, ids, scores):
            return scores.masked_fill(~torch.tensor([token in ALLOWED for token in range(24)]), -torch.inf)

    codes = [
        {"logits_processor": [Only()]},
        {"prefix_allowed_tokens_fn": lambda *_: list(filter(is_allowed, range(24)))},
    ]
    with capture() as runs:
        for ALLOWED[:] in ([3, 4], [5, 6]):
            for code in codes:
                tiny.model("gpt2").generate(IDS[:1], max_new_tokens=3, **code)
    assert [search.why_not([5]).verdict == "banned" for search in runs] == [True, True, False, False]
    assert not any(search.notices for search in runs)


def test_code_that_cannot_be_copied_is_named_and_left_alone():
    processor = Resource()
    with capture() as runs:
        tiny.model("gpt2").generate(IDS[:1], max_new_tokens=3, suppress_tokens=[2], logits_processor=[processor])
    with pytest.raises(ValueError, match="Resource keeps state in histories"):
        runs[0]
    assert len(processor.histories[0]) == 2


@pytest.mark.parametrize("settings", [{}, {"num_return_sequences": 3}, {"num_beams": 2}])
def test_a_fork_of_a_sampled_row_keeps_the_calls_random_numbers(settings):
    model, settings = tiny.model("gpt2"), settings | {"do_sample": True, "suppress_tokens": [2]}
    torch.manual_seed(1)
    with capture() as runs:
        model.generate(IDS, max_new_tokens=4, **settings)
    torch.manual_seed(1)
    longer = model.generate(IDS, max_new_tokens=8, **settings)
    for position in (4, 0):
        fork = runs[1].seek(position).fork(max_new_tokens=8).run()
        assert_results_match_output([fork], longer.chunk(3)[1], 3)
    assert fork.verify()

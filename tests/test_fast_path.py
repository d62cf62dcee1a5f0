"""When the shared-prefix path is taken, what it saves, and the discipline about devices."""

import pytest
import torch
import transformers as tf
from torch.overrides import TorchFunctionMode

import beamviz
from beamviz import Search
from beamviz.models.fast import kernels
from beamviz.models.fast.cache import TreeCache
from beamviz.strategies.topk import top_tokens
from tests import tiny
from tests.test_fork import STRATEGIES

RULES = {"no_repeat_ngram_size": 2, "min_new_tokens": 3, "repetition_penalty": 1.2}
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def wide_model(kind="gpt2"):
    """Large enough for its linear layers to be tuned."""
    torch.manual_seed(0)
    if kind == "gpt2":
        config = tf.GPT2Config(
            vocab_size=300, n_embd=256, n_layer=1, n_head=4, bos_token_id=1, eos_token_id=2, initializer_range=0.1
        )
    else:
        config = tf.LlamaConfig(
            vocab_size=300,
            hidden_size=256,
            intermediate_size=300,
            num_hidden_layers=1,
            num_attention_heads=4,
            initializer_range=0.1,
        )
    return tf.AutoModelForCausalLM.from_config(config).eval()


def runner_of(search):
    return search._engine.stepper.session.runner


@pytest.mark.parametrize(
    ("kind", "words"), [("sliding_mistral", "sliding window"), ("bloom", "bloom"), ("mamba", "mamba")]
)
def test_falls_back_and_says_why(kind, words):
    with pytest.warns(UserWarning, match=f"fast=True has no effect.*{words}"):
        assert Search(tiny.model(kind), [4], fast=True).execution.path == "reference"


def test_half_precision_opts_in():
    model = tiny.build("llama").bfloat16()
    assert "fast=True opts in" in Search(model, [4]).execution.reason
    search = Search(model, [4], fast=True).run()
    assert search.execution.path == "shared_prefix"
    assert search.results[0].score == pytest.approx(Search(model, [4]).run().results[0].score, abs=0.2)


def test_a_users_hook_is_honoured():
    model = tiny.build("gpt2")
    assert Search(model, [4]).execution.path == "shared_prefix"

    def steer_last_position(module, inputs, output):
        output[:, -1] += torch.linspace(-2, 2, 32)

    model.transformer.h[0].mlp.register_forward_hook(steer_last_position)
    search = Search(model, [4]).run()
    assert "hook" in search.execution.reason
    assert search.verify()


def test_the_first_use_check_catches_a_wrong_tree(monkeypatch):
    visible = TreeCache.visible
    monkeypatch.setattr(TreeCache, "visible", lambda self, paths: visible(self, paths) | (self.positions > 2))
    assert "first-use check" in Search(tiny.build("llama"), [4]).execution.reason
    assert Search(tiny.build("llama"), [4]).execution.path == "reference"


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("name", kernels.KERNELS)
def test_every_kernel_and_weights_edited_in_place(name, kind, monkeypatch):
    monkeypatch.setenv("BEAMVIZ_KERNELS", name)
    model = wide_model(kind)
    for _ in range(2):
        search = Search(model, [4, 5, 6], max_new_tokens=6).run()
        assert search.execution.path == "shared_prefix"
        assert search.verify()
        for weight in model.parameters():
            weight.data[3] *= -4


@pytest.mark.parametrize(
    "fault", [lambda layer, x: 1 + kernels.KERNELS["plain"](layer, x), lambda layer, x: torch.ops.mkldnn.missing(x)]
)
def test_a_faulty_kernel_is_passed_over(fault, monkeypatch):
    monkeypatch.setenv("BEAMVIZ_KERNELS", "packed")
    monkeypatch.setitem(kernels.KERNELS, "packed", fault)
    search = Search(wide_model(), [4, 5, 6], max_new_tokens=6).run()
    assert search.execution.path == "shared_prefix"
    assert search.verify()


def test_the_cache_holds_the_prompt_once_and_drops_dead_branches():
    model = tiny.model("gpt2")
    prompt = [3 + i % 20 for i in range(120)]
    search = Search(model, prompt, num_beams=8, max_new_tokens=120, min_new_tokens=119).run()
    theirs = model.generate(torch.tensor([prompt]), num_beams=8, max_new_tokens=120, min_new_tokens=119)
    slot_bytes = 2 * 2 * 32 * 4
    assert runner_of(search).cache.nbytes < 8 * (theirs.shape[1] - 1) * slot_bytes / 3
    assert len(runner_of(search).cache.node_keys) < 120 + 8 * 118 / 2


def test_a_fork_runs_only_new_nodes(monkeypatch):
    search = Search(tiny.model("llama"), list(range(3, 23)), max_new_tokens=8, suppress_tokens=[2]).run()
    counts, append = [], TreeCache.append
    monkeypatch.setattr(TreeCache, "append", lambda self, keys, at: counts.append(len(keys)) or append(self, keys, at))
    search.seek(5).fork(repetition_penalty=1.5).run()
    assert counts == [4, 4, 4]


def test_one_copy_of_the_cross_attention_cache():
    search = Search(tiny.model("t5"), list(range(3, 20)), num_beams=6).run()
    assert {layer.keys.shape for layer in runner_of(search)._model_cache.cross_attention_cache.layers} == {
        (1, 4, 17, 8)
    }


@pytest.mark.parametrize("vocab", [5, 3072, 50_257])
def test_chunked_top_tokens(vocab):
    scores = torch.randn(7, vocab, generator=torch.Generator().manual_seed(vocab))
    scores[0, -1], scores[1, :4] = 9, torch.tensor([9.0, 8, 7, 6])
    assert torch.equal(top_tokens(scores, 6), scores.topk(min(6, vocab)).indices)


@pytest.mark.parametrize("levels", [3, 400, 10**6])
@pytest.mark.parametrize("vocab", [4096, 5001])
def test_a_large_vocabulary_breaks_ties_as_generate_does(vocab, levels):
    logits = torch.randint(levels, (17, vocab), generator=torch.Generator().manual_seed(levels)) * (8 / levels)
    logits[0, -1] = 9
    assert Search(lambda ids: logits[ids[:, -1] % 17], [0], eos_token_id=[5, 6], max_new_tokens=8).verify()


@pytest.mark.parametrize("fast", [False, None])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "bart"])
@pytest.mark.parametrize("settings", [{}, {"num_beams": 1}, {"do_sample": True, "seed": 0}, *STRATEGIES])
def test_no_tensor_is_made_off_its_device(settings, kind, fast):
    def make():
        return Search(tiny.model(kind), [4, 5], fast=fast, max_new_tokens=8, **RULES, **settings)

    expected, search = make().run(), make()
    with torch.device("meta"):
        search.run()
    assert tiny.pairs(search) == tiny.pairs(expected)


class HostReads(TorchFunctionMode):
    """Counts reads of whatever derives from the model's weights, which on a GPU would each wait for the device."""

    READS = ("cpu", "item", "tolist", "numpy", "nonzero", "masked_select", "unique", "__bool__", "__int__", "__float__")

    def __init__(self, model):
        super().__init__()
        self.tainted = {id(weight): weight for weight in model.parameters()}
        self.reads = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        inputs = [x for arg in args for x in (arg if isinstance(arg, list | tuple) else [arg])]
        if any(id(x) in self.tainted for x in inputs):
            masks = func.__name__.endswith("etitem__") and any(
                getattr(x, "dtype", None) == torch.bool for x in inputs[1:]
            )
            if func.__name__ in self.READS or masks:
                self.reads.append(func.__name__)
                return result.clone() if func.__name__ == "cpu" else result  # a copy, as it would be from a GPU
            outputs = result if isinstance(result, tuple) else [result]
            self.tainted |= {id(x): x for x in outputs if isinstance(x, torch.Tensor)}
        return result


@pytest.mark.parametrize("fast", [False, None])
@pytest.mark.parametrize("settings", [{}, {"num_beams": 1}, {"do_sample": True}, *STRATEGIES])
def test_one_host_read_per_step(settings, fast):
    model = tiny.model("llama")
    search = Search(model, [4, 5], fast=fast, max_new_tokens=8, **RULES, **settings)
    with HostReads(model) as mode:
        search.step()
        mode.reads.clear()
        search.step(), search.step()
    assert mode.reads == ["cpu", "cpu"]


@cuda
@pytest.mark.parametrize(("dtype", "fast"), [(torch.float32, None), (torch.float32, False), (torch.bfloat16, None)])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "bart"])
def test_parity_on_cuda(kind, dtype, fast):
    model = tiny.build(kind).to("cuda", dtype)
    for seed in range(20):
        prompt, settings = tiny.random_case(seed)
        search = Search(model, prompt, fast=fast, **settings).run()
        tiny.assert_same(search.results, tiny.generated(model, prompt, **settings))


@cuda
def test_keys_and_transfers_on_cuda():
    search = Search(tiny.build("llama").cuda(), [4, 5], max_new_tokens=8, **RULES)
    assert [c.key for c in search.step().candidates] == [
        c.key for c in Search(tiny.model("llama"), [4, 5], **RULES).step().candidates
    ]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        search.step(), search.step()
    assert sum("Memcpy DtoH" in event.name for event in profile.events()) == 2


@cuda
def test_the_map_on_cuda():
    from tensordict import TensorDict

    from beamviz import TensorDictMap

    numbers = torch.arange(5000, device="cuda")
    table = TensorDictMap("k")
    table[TensorDict(k=numbers % 1000, batch_size=[5000])] = TensorDict(v=numbers, batch_size=[5000])
    assert torch.equal(table[TensorDict(k=numbers[:1000], batch_size=[1000])]["v"], numbers[4000:])


def test_an_audit_does_not_choose_kernels_by_timing(monkeypatch):
    monkeypatch.delenv("BEAMVIZ_KERNELS", raising=False)
    offered = []
    race = kernels.Tuner._race
    monkeypatch.setattr(kernels.Tuner, "_race", lambda self, *args: offered.append(self._names) or race(self, *args))
    beamviz.audit(wide_model(), [([4, 5], [6])], max_new_tokens=3, progress=False)
    assert offered
    assert all(len(names) == 1 for names in offered)

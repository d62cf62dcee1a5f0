"""When the shared-prefix path is taken, how much work and memory it saves, and how it uses the device."""

import contextlib
import inspect
import sys
import traceback
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode

import beamviz
from beamviz import Search, TensorDictMap
from beamviz.backends.hf.fingerprint import ModelFingerprint
from beamviz.backends.hf.tree_attention import attention, cuda_graphs, kernels, passes, tuning
from beamviz.search.randomness import Randomness
from beamviz.store.tree import PrefixTree
from beamviz.strategies.topk import top_tokens
from tests.support import tiny
from tests.support.models import wide_model
from tests.support.settings import STRATEGIES

RULES = {"no_repeat_ngram_size": 2, "min_new_tokens": 3, "repetition_penalty": 1.2}
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def runner_of(search):
    return search._branch.stepper.session.runner


@pytest.mark.parametrize(("kind", "words"), [("bloom", "first-use check"), ("mamba", "first-use check|another kind")])
def test_falls_back_and_says_why(kind, words):
    with pytest.warns(UserWarning, match=f"fast=True has no effect.*({words})"):
        assert Search(tiny.model(kind), [4], fast=True).execution.path == "reference"


def test_half_precision_needs_fast_true():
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


def test_the_first_use_check_catches_a_wrong_mask(monkeypatch):
    def without_tree_mask(start, stop, key_positions, sees, columns):
        return attention.DeviceBlock(start, stop, key_positions, None, columns)

    monkeypatch.setattr(passes, "DeviceBlock", without_tree_mask)
    assert "first-use check" in Search(tiny.build("llama"), [4]).execution.reason
    assert Search(tiny.build("llama"), [4]).execution.path == "reference"


def test_the_first_use_check_runs_past_a_long_window():
    mistral, llama = tiny.build("sliding_mistral"), tiny.build("llama")
    mistral.config.sliding_window = llama.config.sliding_window = 40
    search = Search(mistral, [4, 5], max_new_tokens=60, min_new_tokens=60).run()
    assert search.execution.path == "shared_prefix"
    assert search.verify()
    # Llama's mask knows no window, but generate's cache then has one.
    assert "differed" in Search(llama, [4, 5]).execution.reason


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("name", kernels.FLOAT32_KERNELS)
def test_every_kernel_and_weights_edited_in_place(name, kind, monkeypatch):
    monkeypatch.setenv("BEAMVIZ_KERNELS", name)
    model = wide_model(kind)
    for _ in range(2):
        search = Search(model, [4, 5, 6], max_new_tokens=6).run()
        assert search.execution.path == "shared_prefix"
        assert search.verify()
        assert set(runner_of(search).tree_model.tuner.choices.values()) == {name}
        for weight in model.parameters():
            weight.data[3] *= -4


@pytest.mark.parametrize(
    "fault", [lambda layer, x: 1 + kernels.KERNELS["plain"](layer, x), lambda layer, x: torch.ops.mkldnn.missing(x)]
)
def test_a_faulty_kernel_is_not_used(fault, monkeypatch):
    monkeypatch.setenv("BEAMVIZ_KERNELS", "packed")
    monkeypatch.setitem(kernels.KERNELS, "packed", fault)
    search = Search(wide_model(), [4, 5, 6], max_new_tokens=6).run()
    assert search.execution.path == "shared_prefix"
    assert search.verify()
    assert runner_of(search).tree_model.tuner.broken == {"packed"}


def test_choices_are_remembered_and_packing_waits_until_it_pays(monkeypatch, tmp_path):
    def tuner_after(steps):
        search = Search(wide_model(), [4, 5], max_new_tokens=steps, min_new_tokens=steps).run()
        return runner_of(search).tree_model.tuner

    monkeypatch.delenv("BEAMVIZ_KERNELS", raising=False)
    monkeypatch.setattr(tuning, "CHOICES_FILE", tmp_path / "cache" / "kernels.json")
    first = tuner_after(20)
    assert first.choices
    assert not any(layer.packed is not None for layer in first.layers)
    assert tuner_after(2).choices.items() >= first.choices.items()
    assert any(layer.packed is not None for layer in tuner_after(tuning.PACK_AFTER + 5).layers)
    tuning.CHOICES_FILE.write_text("[damaged")
    assert not tuner_after(20).broken


def test_the_cache_holds_the_prompt_once_and_drops_dead_branches():
    model = tiny.model("gpt2")
    prompt = [3 + i % 20 for i in range(120)]
    search = Search(model, prompt, num_beams=8, max_new_tokens=120, min_new_tokens=119).run()
    generated = model.generate(torch.tensor([prompt]), num_beams=8, max_new_tokens=120, min_new_tokens=119)
    slot_bytes = 2 * 2 * 32 * 4
    assert runner_of(search).cache.nbytes < 8 * (generated.shape[1] - 1) * slot_bytes / 3
    assert len(runner_of(search).cache.node_keys) < 120 + 8 * 118 / 2


def test_a_fork_runs_only_new_nodes(passes_run):
    search = Search(tiny.model("llama"), list(range(3, 23)), max_new_tokens=8, suppress_tokens=[2]).run()
    passes_run.clear()
    search.seek(5).fork(repetition_penalty=1.5).run()
    assert passes_run == [4, 4, 4]


def test_one_copy_of_the_cross_attention_cache():
    search = Search(tiny.model("t5"), list(range(3, 20)), num_beams=6).run()
    assert {keys.shape for keys, _ in runner_of(search).cache.cross_attention.values()} == {(1, 4, 17, 8)}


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


class Transfers(TorchFunctionMode):
    """Lists the operations that would move data between host and device, so that they can be counted on a CPU.

    Every tensor is taken to be on the device, unless it was made in one of the files `ON_HOST`.
    """

    #: These handle only host data: the tree and its map, the generator's state, and the check of weights on the CPU.
    ON_HOST = tuple(
        Path(inspect.getfile(owner)).as_posix() for owner in (PrefixTree, TensorDictMap, Randomness, ModelFingerprint)
    )
    READS = ("cpu", "item", "tolist", "numpy", "nonzero", "masked_select", "unique", "equal")
    READS += ("__bool__", "__int__", "__float__", "__index__", "__array__")

    def __init__(self):
        super().__init__()
        self.seen, self._on_host = [], []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result, name = func(*args, **(kwargs or {})), func.__name__
        if any(source_file in file for file in _callers() for source_file in self.ON_HOST):
            self._on_host.append(result)
            return result
        if any(file.endswith("transformers/masking_utils.py") for file in _callers()) and name in self.READS:
            self.seen.append("the model's own read")  # generate makes it too, in some releases
            return result
        indices = [x for arg in args[1:2] for x in (arg if isinstance(arg, tuple) else [arg])]
        indexes_by_mask = name.endswith("etitem__") and any(getattr(x, "dtype", 0) == torch.bool for x in indices)
        if name in self.READS or indexes_by_mask:
            if not any(args[0] is known for known in self._on_host):
                self.seen.append("read")
                if name == "cpu":
                    result = result.clone()
                self._on_host.append(result)
        elif name in ("tensor", "new_tensor") or (name == "to" and args[0].dtype == torch.uint8):
            self.seen.append("upload")
        return result


def _callers():
    files = {frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe())}
    return [file.replace("\\", "/") for file in files]


def transfers(search):
    search.step()
    with Transfers() as mode:
        search.step()
        search.step()
    return mode.seen


@pytest.mark.parametrize("fast", [False, None])
@pytest.mark.parametrize("settings", [{}, {"num_beams": 1}, {"do_sample": True}, *STRATEGIES])
def test_one_host_read_per_step(settings, fast):
    search = Search(tiny.model("llama"), [4, 5], fast=fast, max_new_tokens=8, **RULES, **settings)
    assert transfers(search).count("read") == 2


@pytest.mark.parametrize("kind", ["gpt2", "llama", "t5", "bart"])
@pytest.mark.parametrize(
    "settings", [{}, {"num_beams": 1}, {"num_beams": 1, "do_sample": True, "num_return_sequences": 9}]
)
def test_one_upload_per_step(settings, kind):
    search = Search(tiny.model(kind), [4, 5], max_new_tokens=8, min_new_tokens=8, **settings)
    assert transfers(search) == ["upload", "read"] * 2


def bucketed_search(kind, dtype=torch.float32, **settings):
    """A search that pads its steps to buckets, as it would on a GPU."""
    model = tiny.build(kind).to(dtype)
    search = Search(model, [4, 5, 6], max_new_tokens=12, min_new_tokens=12, num_beams=3, **settings)
    runner_of(search).tree_model.uses_cuda_graphs = True
    runner_of(search).release()
    return search


@pytest.mark.parametrize("kind", ["gpt2", "llama", "sliding_mistral", "t5", "bart"])
def test_the_step_compiles_whole_and_once_for_a_bucket(kind, monkeypatch):
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(cuda_graphs, "recorded", lambda step, *_: torch.compile(step, backend=backend, fullgraph=True))
    assert bucketed_search(kind, fast=True).run().verify()
    assert len(graphs) == 1


def test_cuda_graphs_are_recorded_only_with_fast(monkeypatch):
    recorded = []
    monkeypatch.setattr(cuda_graphs, "recorded", lambda step, *_: recorded.append(step) or step)
    bucketed_search("llama").run().why_not([7, 8], fix=True)
    assert not recorded
    bucketed_search("llama").fork(fast=True).run()
    assert recorded


def faithful_graph(run):
    return run


def graph_with_wrong_logits(run):
    return lambda: 2 * run()


def graph_that_does_nothing(run):
    output = run()
    return lambda: output


def graph_that_cannot_be_recorded(run):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "graph", [faithful_graph, graph_with_wrong_logits, graph_that_does_nothing, graph_that_cannot_be_recorded]
)
def test_a_recorded_step_is_replayed_only_if_it_agrees(graph, dtype, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "recorded", lambda step, *_: step)
    expected = bucketed_search("llama", dtype, fast=True).run()
    monkeypatch.undo()
    monkeypatch.setattr(cuda_graphs, "record", lambda run, _: graph(run))
    search = bucketed_search("llama", dtype, fast=True).run()
    tiny.assert_same(search.results, tiny.pairs(expected), tolerance=max(1e-4, torch.finfo(dtype).eps))
    assert dtype != torch.float32 or search.verify()
    assert runner_of(search).tree_model.uses_cuda_graphs == (graph is faithful_graph)
    assert any(runner_of(search).cache.graphs.values()) == (graph is faithful_graph)


@pytest.mark.parametrize("fails", [False, True])
def test_a_graph_is_recorded_on_its_own_device_and_the_stream_is_restored(fails, monkeypatch):
    """`torch.cuda.graph` is the real one. The streams and the graph below it are simulated."""
    second_gpu = torch.device("cuda", 1)
    streams = ["the user's stream"]
    recorded_on = []

    class Graph:
        def capture_begin(self, *args, **kwargs):
            recorded_on.append(streams[-1])

        def capture_end(self):
            if fails:
                raise RuntimeError("operation failed due to a previous error during capture")

    @contextlib.contextmanager
    def on_stream(stream):
        before = streams[-1]
        streams.append(stream)
        yield
        streams.append(before)

    simulated = {
        "CUDAGraph": Graph,
        "Stream": lambda device="cuda:0": f"a new stream of {device}",
        "stream": on_stream,
        "set_stream": streams.append,
        "current_stream": lambda device=None: streams[-1],
        "device": lambda device: contextlib.nullcontext(),
        "synchronize": lambda: None,
        "empty_cache": lambda: None,
    }
    for name, replacement in simulated.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(torch._C, "_host_emptyCache", lambda: None, raising=False)
    monkeypatch.setattr(torch.cuda.graph, "default_capture_stream", "a stream of cuda:0")
    monkeypatch.setattr(cuda_graphs, "_recording_stream", cuda_graphs._recording_stream.__wrapped__)
    with pytest.raises(RuntimeError, match="during capture") if fails else contextlib.nullcontext():
        cuda_graphs.record(lambda: torch.zeros(1), second_gpu)
    assert recorded_on == ["a new stream of cuda:1"]
    assert streams[-1] == "the user's stream"


@cuda
def test_steps_are_replayed_on_cuda():
    search = Search(tiny.build("llama").cuda(), [4, 5], max_new_tokens=12, min_new_tokens=12).run()
    assert search.verify()
    assert all(runner_of(search).cache.graphs.values())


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
        search.step()
        search.step()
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
    report = beamviz.audit(wide_model(), [([4, 5], [6])], max_new_tokens=3, progress=False)
    assert set(runner_of(report.search(0)).tree_model.tuner.choices.values()) == {"packed"}

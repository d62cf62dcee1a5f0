import functools
import gc
import os

import pytest
from hypothesis import settings

# Notebook kernels inherit these, so that a first download does not change their output.
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("HF_HUB_VERBOSITY", "error")
if "PYTEST_XDIST_WORKER" in os.environ:  # workers that each take every core slow one another tenfold
    os.environ.setdefault("OMP_NUM_THREADS", "1")
pytest.register_assert_rewrite("tests.support.tiny")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.suffix == ".ipynb":
            item.add_marker("hub")


def pytest_collection_finish():
    """Keep the garbage collector from walking the modules of torch and transformers again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_sessionfinish():
    gc.unfreeze()  # an extension reports a leak at exit if its objects are still frozen


@pytest.fixture(scope="session")
def pretrained():
    """Gives (model, tokenizer) by hub name, loaded by transformers alone and only once."""
    import transformers as tf

    @functools.cache
    def load(name):
        seq2seq = tf.AutoConfig.from_pretrained(name).is_encoder_decoder
        auto = tf.AutoModelForSeq2SeqLM if seq2seq else tf.AutoModelForCausalLM
        return auto.from_pretrained(name, dtype="float32"), tf.AutoTokenizer.from_pretrained(name)

    return load


@pytest.fixture(scope="session")
def search_with(pretrained):
    """Gives a Search on a pretrained model."""
    from beamviz import Search

    def make(name, prompt, **options):
        model, tokenizer = pretrained(name)
        return Search(model, prompt, tokenizer, **options)

    return make


@pytest.fixture(scope="session")
def browser():
    from tests.support.lab import chromium, find_chromium

    if find_chromium() is None:
        reason = "no Chromium on the PATH or in BEAMVIZ_CHROMIUM"
        (pytest.fail if os.environ.get("BEAMVIZ_REQUIRE_BROWSER") else pytest.skip)(reason)
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="session")
def lab(browser, tmp_path_factory):
    from tests.support.lab import jupyter_lab

    with jupyter_lab(tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture
def page(browser):
    from tests.support.lab import shut_down_kernel

    page, problems = browser.new_page(viewport={"width": 1500, "height": 1400}), []
    # Notebook 7 raises an error of its own as it starts, with or without a widget.
    page.on("pageerror", lambda error: "reading 'schema'" in str(error) or problems.append(str(error)))
    page.on(
        "dialog", lambda dialog: dialog.accept() if dialog.type == "beforeunload" else problems.append(dialog.message)
    )
    yield page
    shut_down_kernel(page)
    page.close()
    assert problems == []


@pytest.fixture
def passes_run(monkeypatch):
    """The number of tokens in each pass of the shared-prefix path."""
    from beamviz.backends.hf.tree_attention.model import TreeAttentionModel

    counts, forward = [], TreeAttentionModel.forward
    monkeypatch.setattr(
        TreeAttentionModel, "forward", lambda self, ids, *rest: counts.append(len(ids)) or forward(self, ids, *rest)
    )
    return counts


@pytest.fixture(scope="session")
def gguf_file(pretrained, tmp_path_factory):
    """SmolLM2 in float32, for llama-server and Ollama."""
    from tests.support import real_servers

    if not all(map(real_servers.find_program, ("llama-server", "ollama"))):
        (pytest.fail if os.environ.get("BEAMVIZ_REQUIRE_SERVERS") else pytest.skip)("run make servers first")
    path = tmp_path_factory.mktemp("gguf") / "f32.gguf"
    real_servers.write_gguf(*pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), path)
    return path


@pytest.fixture(scope="session")
def ollama(gguf_file):
    """The address of an Ollama that serves that file as "smol", with a short context."""
    from tests.support import real_servers

    with real_servers.ollama(gguf_file, {"smol": "PARAMETER num_ctx 128"}) as url:
        yield url

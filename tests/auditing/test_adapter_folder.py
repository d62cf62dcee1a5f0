"""A PEFT adapter's folder as the model, in Python and on the command line."""

import json
import sys

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import beamviz
from beamviz.backends.hf import loading
from beamviz.cli import app
from tests.auditing.test_chat import GREEDY, answer, assistant, chat_model, json_lines, user
from tests.support import tiny
from tests.support.models import adapted


def save_adapter(folder, *, added_tokens=0):
    """Save a base and a LoRA for it. The tokenizer goes with the base, and also with the adapter if it has grown."""
    base, tokenizer = chat_model()
    base.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    base = tf.AutoModelForCausalLM.from_pretrained(folder / "base")
    if added_tokens:
        tokenizer = tf.AutoTokenizer.from_pretrained(folder / "base")
        tokenizer.add_tokens(["Japan"])
        tokenizer.save_pretrained(folder / "adapter")
        base.resize_token_embeddings(base.config.vocab_size + added_tokens, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += torch.randn_like(weight)
    model.save_pretrained(folder / "adapter", save_embedding_layers=bool(added_tokens))
    return model.eval(), tokenizer


@pytest.mark.parametrize("added_tokens", [0, 8])
def test_an_adapters_folder_writes_what_the_tuned_model_does(added_tokens, tmp_path):
    model, tokenizer = save_adapter(tmp_path, added_tokens=added_tokens)
    expected = answer(model, tokenizer, [user("Japan?")])
    outputs = [
        beamviz.audit(tmp_path / name, [("Japan?", expected)], chat=True, **GREEDY).to_dataframe().output[0]
        for name in ("adapter", "base")
    ]
    assert outputs[0] == expected != outputs[1]


@pytest.mark.parametrize(("kind", "method"), [("t5", "LoraConfig"), ("llama", "PromptTuningConfig")])
def test_other_kinds_of_adapter_leave_a_shared_base_alone(kind, method, tmp_path, monkeypatch):
    model = adapted(kind, method)
    tiny.model(kind).save_pretrained(tmp_path / "base")
    model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    shared = tiny.build(kind)
    key = repr((str(tmp_path / "base"), torch.device("cpu"), False, []))
    monkeypatch.setitem(loading._models_by_name, key, shared)  # as if the base were a hub model that is in use
    assert loading.load_model(tmp_path / "base", device="cpu").model is shared
    settings = {"num_beams": 2, "max_new_tokens": 5}
    search = beamviz.Search(tmp_path / "adapter", [4, 5, 6], device="cpu", **settings).run()
    tiny.assert_same(search.results, tiny.generated(model, [4, 5, 6], **settings))
    assert search._branch.backend.loaded.model.get_base_model() is not shared


def test_the_command_line(tmp_path):
    model, tokenizer = save_adapter(tmp_path)
    inside = answer(model, tokenizer, [user("a")])[-2:]
    rows = [{"messages": [user("a"), assistant(inside)]}, {"prompt": "a", "completion": inside}]
    (tmp_path / "rows.jsonl").write_text(json_lines(rows))
    arguments = ["audit", str(tmp_path / "adapter"), str(tmp_path / "rows.jsonl"), "--chat", "-b", "1", "-n", "5"]
    assert "In 2 rows the output contains the reference" in CliRunner().invoke(app, arguments).stdout
    summary = json.loads(CliRunner().invoke(app, [*arguments, "--match", "contains", "--json"]).stdout)
    assert summary["widths"]["1"]["verdicts"]["found"] == 2


def test_what_cannot_be_loaded_is_refused(tmp_path, monkeypatch):
    save_adapter(tmp_path)
    folder = tmp_path / "adapter"
    config_file, weights_file = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    config, weights = json.loads(config_file.read_text()), load_file(weights_file)

    def refused(cause):
        with pytest.raises(ValueError, match=cause):
            beamviz.audit(folder, [("a", "b")], **GREEDY)

    (folder / "tokenizer_config.json").write_text("{")
    refused("The tokenizer in .* cannot be loaded")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        refused(r'needs peft, .* pip install "\.\[peft\]"')
    save_file({f"other.{name}": weight.clone() for name, weight in weights.items()}, folder / "renamed")
    (folder / "renamed").replace(weights_file)
    refused("missing adapter keys")
    (tmp_path / "empty").mkdir()
    for base, cause in ((str(tmp_path / "empty"), "holds an adapter for .*empty"), (None, "names no base model")):
        config_file.write_text(json.dumps(config | {"base_model_name_or_path": base}))
        refused(cause)
    weights_file.rename(folder / "adapter_model.bin")
    refused("pickle")
